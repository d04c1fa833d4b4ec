"""Arrays: one workload that runs once for each of many tasks."""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec import Struct

from gpuyard.model.errors import InvalidField, quote

MOST_TASKS = 1_000_000
# The kernel takes 128 KiB for one variable.
MOST_TASK_CHARACTERS = 30_000
TASK_ID_VARIABLE, TASK_VARIABLE = "GPUYARD_TASK_ID", "GPUYARD_TASK"
# In an array's `output`, this stands for each task's id.
TASK_PLACEHOLDER = "{task}"
_PART = r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?"
_EXAMPLE = "Write 0-199, 0-199:10 for every tenth, 1,5,10-12, or 0-199%8 for eight at once."


class TaskIds(Struct, frozen=True):
    """An array's task ids in rising order, without listing them."""

    ranges: tuple[range, ...]
    # What followed `%`.
    max_parallel: int | None = None

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def id_at(self, position: int) -> int:
        ends = list(accumulate(map(len, self.ranges)))
        at = bisect_right(ends, position)
        return self.ranges[at][position - ends[at]]

    def position_of(self, task_id: int) -> int | None:
        before = 0
        for ids in self.ranges:
            if task_id in ids:
                return before + ids.index(task_id)
            before += len(ids)
        return None


def parse_array(text: str) -> TaskIds:
    """Read Slurm's form: `FIRST[-LAST[:STEP]]`, several joined by commas, then `%AT_ONCE`."""
    listed, has_limit, limit = "".join(text.split()).partition("%")
    parts = [re.fullmatch(_PART, part) for part in listed.split(",")]
    if not all(parts) or (has_limit and not re.fullmatch(r"0*[1-9][0-9]{0,6}", limit)):
        raise InvalidField("array", f"{quote(text)} is not a range of tasks", _EXAMPLE)
    ranges = []
    for part in filter(None, parts):
        first, last, step = int(part[1]), int(part[2] or part[1]), int(part[3] or 1)
        if last < first or step < 1:
            problem = "runs backwards" if step else "has a step of 0"
            raise InvalidField("array", f"{quote(part[0])} {problem}", _EXAMPLE)
        ranges.append(range(first, last + 1, step))
    ranges.sort(key=lambda ids: ids.start)
    for earlier, later in pairwise(ranges):
        if later.start <= earlier[-1]:
            problem = f"its ranges overlap at task {later.start}"
            raise InvalidField("array", problem, "Name each task once.")
    ids = TaskIds(tuple(ranges), int(limit) if has_limit else None)
    _check_count(len(ids), "array")
    return ids


def output_of(path: str, task_id: int) -> str:
    return path.replace(TASK_PLACEHOLDER, str(task_id))


def _check_count(count: int, field: str) -> None:
    if count > MOST_TASKS:
        problem = f"has {count:,} tasks, and the most is {MOST_TASKS:,}"
        raise InvalidField(field, problem, "Split it, or have each task do more.")


def check_texts(texts: Sequence[Any], field: str) -> None:
    """Refuse texts that no variable can hold. No step here is per text, so a million are quick."""
    _check_count(len(texts), field)
    try:
        joined = os.fsencode("".join(texts))
    except TypeError:
        raise InvalidField(field, "holds something other than text", "Use strings.") from None
    except UnicodeEncodeError:
        raise InvalidField(field, "holds half of a surrogate pair", "Leave it out.") from None
    if b"\0" in joined:
        raise InvalidField(field, "holds a NUL character", "Use plain text, saved as UTF-8.")
    if max(map(len, texts), default=0) > MOST_TASK_CHARACTERS:
        problem = f"has a task of more than {MOST_TASK_CHARACTERS:,} characters"
        raise InvalidField(field, problem, "Put the data in files, and list their names.")
