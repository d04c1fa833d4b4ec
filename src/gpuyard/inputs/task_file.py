"""The file of `--each`: one task for each line."""

from gpuyard.inputs.text import decode, read_bytes
from gpuyard.model.arrays import check_texts
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.units import MIB

MOST_TASK_FILE_BYTES = 256 * MIB


def read_tasks(path: str) -> list[str]:
    """Return the lines that are not blank, without the space around them. `-` reads stdin."""
    text = decode(read_bytes(path, MOST_TASK_FILE_BYTES), path)
    # Files that were joined with `cat` have a byte order mark at the start of each.
    lines = text.replace("\n\ufeff", "\n").split("\n")
    if not (tasks := list(filter(None, map(str.strip, lines)))):
        raise InvalidField("each", f"{quote(path)} has no task", "Write one on each line.")
    check_texts(tasks, "each")
    return tasks
