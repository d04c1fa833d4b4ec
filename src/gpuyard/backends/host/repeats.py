"""Whether a job runs again when an attempt has ended, and with what record. This does no I/O."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.backends.host.records import Need, Record
from gpuyard.ledger.turns import Turn
from gpuyard.model.containers import parse_restart
from gpuyard.model.statuses import CRASH_LOOP_FAILURES, EVICTIONS, PREEMPTED, Observation, Reason
from gpuyard.queueing.lineup import overdue_turn

# The pause before another try doubles with each failure in a row, up to these.
_LONGEST_PAUSE_SECONDS, _LONGEST_RETRY_PAUSE_SECONDS = 30, 600
# An attempt that lasted this long was no part of a crash loop.
_STEADY_SECONDS = 60
# The failures that another attempt may not repeat.
_RETRIED = ("error", "lost", "out_of_memory", "time_limit")


class Repeat(NamedTuple):
    record: Record
    # Why it is queued.
    seen: Observation
    pause_seconds: float = 0
    turn: Turn = Turn()


def after(record: Record, end: Observation) -> Repeat | None:
    """Return how a job goes on after that end of an attempt. None if it ends too."""
    if not record.is_live or end.state == "stopped":
        return None
    if end.reason == PREEMPTED.reason:
        return Repeat(_afresh(record), replace(end, state="queued", containers=None))
    if end.reason == "shutdown" and (record.retries or record.entry.preemptible):
        # It is no failure of the job's, so it uses up no retry.
        return Repeat(_afresh(record), _waiting("retrying", "it will run again", end))
    if record.retries_left and end.state == "failed" and end.reason in _RETRIED:
        used = record.retries - record.retries_left + 1
        seen = _waiting("retrying", f"retry {used} of {record.retries} is to come", end)
        again = replace(_afresh(record), retries_left=record.retries_left - 1)
        return Repeat(again, seen, _pause_seconds(used, _LONGEST_RETRY_PAUSE_SECONDS))
    return _restarted(record, end) if _restarts_after(record, end) else None


def postponed(record: Record, cause: str) -> Repeat:
    """Return how a job goes on of which nothing has run, for a cause that may pass."""
    seen = Observation("queued", f"it will be tried again: {cause}", reason="postponed")
    failures = record.failures + 1
    return Repeat(replace(record, failures=failures), seen, _pause_seconds(failures))


def rerun(record: Record, supervisor: str, needs: tuple[Need, ...]) -> Repeat:
    has_run = record.has_run or record.array is not None
    entry = replace(record.entry, arrived_at=time.time(), dependencies=len(needs))
    again = replace(
        _afresh(record),
        entry=entry,
        attempt=record.attempt + has_run,
        is_repeat=has_run,
        detached=True,
        client=None,
        supervisor=supervisor,
        needs=needs,
        retries_left=record.retries,
        restarts=0,
        was_ready=False,
        ended_at=None,
        usage=(),
    )
    return Repeat(again, Observation("queued"))


def _afresh(record: Record) -> Record:
    """Return the record of the next attempt, whose time limit counts from its own start."""
    return replace(
        record,
        attempt=record.attempt + 1,
        is_repeat=True,
        started_at=None,
        started_boot_seconds=None,
        boot_id="",
        was_warned=False,
        failures=0,
    )


def _restarts_after(record: Record, end: Observation) -> bool:
    policy, most_restarts = parse_restart(record.restart)
    if not record.seconds_left or (end.reason in EVICTIONS and end.reason != "out_of_memory"):
        return False
    if policy == "on-failure":
        # A shutdown is no failure of the job's, so it uses up no restart.
        is_spent = 0 < most_restarts <= record.restarts and end.reason != "shutdown"
        return end.state == "failed" and not is_spent
    return policy == "always"


def _restarted(record: Record, end: Observation) -> Repeat:
    is_own_doing = end.reason != "shutdown"
    is_short = time.time() - (record.entry.granted_at or 0) < _STEADY_SECONDS
    failures = (record.failures * is_short + 1) * is_own_doing
    again = replace(
        record,
        attempt=record.attempt + 1,
        is_repeat=True,
        restarts=record.restarts + is_own_doing,
        failures=failures,
    )
    seen = _waiting("restarting", "it will restart", end)
    if failures >= CRASH_LOOP_FAILURES:
        seen = _waiting("crash_loop", "crash loop: it will restart", end)
    # A server that had its cards before a shutdown gets them back, though others have used less.
    turn = Turn() if is_own_doing else overdue_turn(record.entry.arrived_at)
    return Repeat(again, seen, _pause_seconds(failures), turn)


def _waiting(reason: Reason, what: str, end: Observation) -> Observation:
    why = end.message or f"exited with status {end.exit_code}"
    return Observation("queued", f"{what}: {why}", end.exit_code, reason=reason)


def _pause_seconds(failures: int, longest_seconds: float = _LONGEST_PAUSE_SECONDS) -> float:
    return min(float(2 ** min(failures - 1, 10)), longest_seconds) if failures else 0
