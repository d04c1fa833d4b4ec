"""A keeper's part in warnings: the signal before a time limit, and giving way to a waiter."""

import math
import time
from contextlib import suppress

from gpuyard.backends.host import lifecycle
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.records import Record
from gpuyard.executors.interface import Task
from gpuyard.model.errors import StateError
from gpuyard.model.signals import LONGEST_NOTICE_SECONDS, notice_seconds, parse_warn_signal

_DEFAULT_LEAD_SECONDS = 60


def seconds_until_warning(record: Record) -> float:
    """Return the time until the warning of its time limit is due. It may be negative."""
    limit_seconds = record.entry.time_limit_seconds
    if not (record.warn_signal and limit_seconds):
        return math.inf
    lead_seconds: float | None = parse_warn_signal(record.warn_signal).lead_seconds
    if lead_seconds is None:
        lead_seconds = min(_DEFAULT_LEAD_SECONDS, limit_seconds / 2)
    elif lead_seconds >= limit_seconds:  # At its very start, no program has a handler yet.
        lead_seconds = limit_seconds / 2
    return record.seconds_left - lead_seconds


def warn_if_due(job: LockedJob, task: Task) -> None:
    """Send the signal once for each time limit, so again after `update` has raised that."""
    is_due = seconds_until_warning(job.record) <= 0
    if is_due and not job.record.was_warned:
        task.send_signal(parse_warn_signal(job.record.warn_signal or "").number)
    if is_due != job.record.was_warned:
        lifecycle.note_warning(job, was_warned=is_due)


def must_give_way(job: LockedJob) -> bool:
    """Whether a pass has asked for its room. Only the owner's own record makes it preemptible."""
    with suppress(StateError):
        if job.record.entry.preemptible and (stored := job.ctx.ledger.entry(job.record.entry.id)):
            return bool(stored.turn.gives_way_to)
    return False


def give_notice(job: LockedJob, task: Task) -> None:
    """Tell a job that it is preempted, and leave it the time that it has asked for to save."""
    record = job.record
    task.tell("preempted; it will return to the queue")
    if record.warn_signal and task.poll() is None:
        task.send_signal(parse_warn_signal(record.warn_signal).number)
        deadline = time.monotonic() + notice_seconds(record.warn_signal, record.grace_seconds)
        while task.poll() is None and job.files.stop_request() is None:
            if (left_seconds := deadline - time.monotonic()) <= 0:
                return
            task.wait(left_seconds)


def grace_seconds(record: Record) -> float:
    return min(record.grace_seconds, LONGEST_NOTICE_SECONDS)
