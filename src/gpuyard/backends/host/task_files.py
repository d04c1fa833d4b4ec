"""An array's two files of tasks: the text of each, and a byte for the state of each.

A task becomes a job with a folder of its own only when its turn comes. Its record is the truth,
and its byte is an index of that, by which a million tasks are counted in a millisecond.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate

from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.records import Record
from gpuyard.executors.folder import JobFolder
from gpuyard.model.statuses import TaskCounts
from gpuyard.system.failures import state_errors

_TEXTS, _STATES = "task-texts", "task-states"
# A task that is no job yet, and one that is a job which has not ended.
PENDING, BEGUN = b"\0", b"b"
ENDS = {"succeeded": b"s", "failed": b"f", "stopped": b"x"}
_OFFSETS = struct.Struct("<2Q")


def create(folder: JobFolder, count: int, texts: Sequence[str]) -> None:
    """Store an array's tasks. The texts follow a table of where each begins and ends."""
    with state_errors(folder.shown_path):
        folder.write(_STATES, bytes(count), sync=True)
        if texts:
            encoded = os.fsencode("\0".join(texts)).split(b"\0")
            offsets = accumulate(map(len, encoded), initial=8 * (count + 1))
            table = struct.pack(f"<{count + 1}Q", *offsets)
            folder.write(_TEXTS, table + b"".join(encoded), sync=True)


def text_at(folder: JobFolder, position: int) -> str:
    with state_errors(folder.shown_path), open(f"{folder.path}/{_TEXTS}", "rb", 0) as file:
        try:
            start, end = _OFFSETS.unpack(os.pread(file.fileno(), _OFFSETS.size, 8 * position))
        except struct.error as error:
            raise folder.damaged(_TEXTS, error) from None
        return os.fsdecode(os.pread(file.fileno(), max(end - start, 0), start))


def states(folder: JobFolder) -> bytes:
    with state_errors(folder.shown_path), open(f"{folder.path}/{_STATES}", "rb", 0) as file:
        return file.read()


def set_state(folder: JobFolder, position: int, state: bytes) -> None:
    with state_errors(folder.shown_path), open(f"{folder.path}/{_STATES}", "r+b", 0) as file:
        os.pwrite(file.fileno(), state, position)


def note_end(files: JobFiles, record: Record) -> None:
    """Enter a task's end. At an array's, the tasks that never began count as stopped."""
    if record.task:
        set_state(files.origin, record.task.position, ENDS[record.state])
    else:
        change_states(files, [PENDING], ENDS["stopped"])


def change_states(folder: JobFolder, old: Sequence[bytes], new: bytes) -> int:
    """Change every task in one of the `old` states, and return how many there were.

    Other processes may be setting other tasks' bytes, so only these are written.
    """
    count = 0
    with state_errors(folder.shown_path), open(f"{folder.path}/{_STATES}", "r+b", 0) as file:
        for run in re.finditer(b"[%b]+" % b"".join(old), file.read()):
            count += os.pwrite(file.fileno(), new * len(run[0]), run.start())
        os.fsync(file.fileno())
    return count


def positions(states: bytes, state: bytes) -> Iterator[int]:
    at = -1
    while (at := states.find(state, at + 1)) >= 0:
        yield at


def counted(states: bytes, running: int) -> TaskCounts:
    """Count the tasks. `running` of those that have not ended hold their devices."""
    # The pending ones are mostly a long tail, which need not be searched three times.
    head = states.rstrip(PENDING)
    ended = {state: head.count(byte) for state, byte in ENDS.items()}
    unended = len(states) - sum(ended.values())
    return TaskCounts(queued=max(unended - running, 0), running=min(running, unended), **ended)
