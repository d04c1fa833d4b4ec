"""Sweeps in the fault run: preemptible arrays with retries, a hook and a dependant.

Each attempt of a task is a job of its own in the journal, named NAME[TASK]#ATTEMPT.
"""

import shlex
import time
from contextlib import suppress
from pathlib import Path

import gpuyard
from tests.soak.journal import MOST_LINES_APART, note, script

TASKS, _BEATS = 10, 8
KIND = "attempt"
# Every third task fails its first attempt. Each saves its work when it is warned.
_TASK = f"""
set -- "$1[$GPUYARD_TASK_ID]#$GPUYARD_ATTEMPT" "$2" 0
[ $((GPUYARD_TASK_ID % 3)) = 0 -a "$GPUYARD_ATTEMPT" = 1 ] && set -- "$1" "$2" 3
trap 'echo "warned $1" >> "$0"; exit 0' USR1
{script(KIND, "trap 'exit 0' TERM")}
"""
_HOOK = 'trap "" TERM; echo "hook $GPUYARD_NAME $GPUYARD_STATE" >> "$JOURNAL"'


def _may_leave_room(status):
    """Whether an urgent job might start without preempting. A message says why a task waits."""
    return status.tasks.queued and not (status.tasks.running and status.message)


def sweep(yard, journal, name, card_bytes, submit):
    """Submit one batch and wait for it. `submit` takes a job's name and options of `Yard.run`."""
    # On a slow machine, brief tasks end before an urgent job is there to preempt them.
    text = Path(journal).read_text()
    beats = _BEATS if "warned" in text else _BEATS * min(1 + text.count("batch "), 6)
    note(journal, "batch", name, KIND, 1, card_bytes, 0, 0)
    with suppress(gpuyard.GpuyardError):
        array = yard.run(
            ["sh", "-c", _TASK, journal, name, "x " * beats],
            name=name,
            array=f"0-{TASKS - 1}",
            priority=1,
            preemptible=True,
            warn_signal="USR1@1",
            retries=2,
            on_end=f"JOURNAL={shlex.quote(journal)}; {_HOOK}",
        )
        submit(f"{name}-after", after=name, priority=1)
        for at in range(3):
            while _may_leave_room(array.status()):
                time.sleep(0.1)
            submit(f"{name}-urgent{at}", priority=2)
        array.wait()


def losses(journal, statuses, tasks_of, excuses):
    """Yield what is wrong with each batch that is on record. `tasks_of` takes its name."""
    for name in journal.batches.keys() & statuses.keys():
        if (state := statuses[name]["state"]) != "succeeded":
            yield f"{name} is {state}: {statuses[name]['message']}"
            continue
        tasks, ended_at = tasks_of(name), 0
        if len(tasks) != TASKS:
            yield f"{name} has {len(tasks)} tasks on record"
        for task in tasks:
            last = journal.jobs.get(f"{task.name}#{task.attempt}")
            if not (last and last.finished) or f"{task.name}#{task.attempt + 1}" in journal.jobs:
                yield f"{task.name} is said to have succeeded at attempt {task.attempt}"
            ended_at = max(ended_at, last.seen_at if last else 0)
        dependant = journal.jobs.get(f"{name}-after")
        if dependant and dependant.starts and dependant.starts[0] < ended_at:
            yield f"{dependant.name} did not wait"
        is_near_shutdown = any(
            0 < x.began_at - ended_at < MOST_LINES_APART for x in journal.shutdowns
        )
        if not journal.hooks[name] and is_near_shutdown:
            excuses["hook that a shutdown may have ended before its first line"] += 1
        elif journal.hooks[name] != ["succeeded"]:
            yield f"the hook of {name} ran for {journal.hooks[name]}"
