"""A job's states, and the only code that writes its record or releases its booking.

    queued -> starting -> running <-> unhealthy -> succeeded, failed or stopped

From any live state a job can go back to `queued`, as a new attempt.
"""

import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import asdict, replace

from gpuyard.backends.host.job_store import STOP, WATCHED, JobFiles
from gpuyard.backends.host.records import Record
from gpuyard.executors import log_files
from gpuyard.executors.interface import Handle, JobSpec
from gpuyard.ledger import claims
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.containers import parse_restart
from gpuyard.model.errors import GpuyardError, InvalidField, StateError
from gpuyard.model.statuses import (
    CRASH_LOOP_FAILURES,
    ENDED_STATES,
    EVICTIONS,
    Observation,
    Reason,
    State,
)
from gpuyard.model.text import valid_unicode
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import boot_id

_LIVE: tuple[State, ...] = ("starting", "running", "unhealthy")
_NEXT: dict[State, tuple[str, ...]] = {
    "queued": ("queued", "starting", "failed", "stopped"),
    **dict.fromkeys(_LIVE, ("queued", *_LIVE, *ENDED_STATES)),
}
_LONGEST_MESSAGE = 1000
# The pause before another try doubles with each failure in a row.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 30
# An attempt that lasted this long was no part of a crash loop.
_STEADY_SECONDS = 60


class LockedJob:
    """A job whose files this process has locked. It has a `lifeline` while it is booked to us."""

    def __init__(
        self, ctx: NodeContext, files: JobFiles, record: Record, lifeline: Lifeline | None = None
    ) -> None:
        self.ctx, self.files, self.record = ctx, files, record
        self.lifeline = lifeline or Lifeline(-1)

    def let_go(self) -> None:
        self.files.unlock()
        self.lifeline.close()


def _moved(record: Record, seen: Observation) -> Record:
    """Return the record in the observed state. A move that the table lacks is a bug."""
    if seen.state not in _NEXT.get(record.state, ()):
        raise AssertionError(f"{record.entry.name} cannot go from {record.state} to {seen.state}")
    return replace(
        record,
        state=seen.state,
        reason=seen.reason,
        message=valid_unicode(seen.message)[:_LONGEST_MESSAGE],
        exit_code=seen.exit_code,
        ending=record.ending if seen.state in _LIVE else None,
        was_ready=record.was_ready or seen.state == "running",
        containers=record.containers if seen.containers is None else seen.containers,
        ports=record.ports if seen.ports is None else seen.ports,
    )


def create(ctx: NodeContext, record: Record, spec: JobSpec, stdin: bytes | None) -> LockedJob:
    """Claim the job's name, and store it as queued."""
    files = JobFiles(ctx, record.entry.name)
    if not (files.make() and _is_free(files)):
        files.unlock()
        raise InvalidField(
            "name",
            f"you already have a workload named {files.name}",
            f"Choose another name, or remove that one: gpuyard rm {files.name}",
        )
    # The logs of a job that this one replaces are its earlier attempts.
    record = replace(record, attempt=log_files.latest_attempt(files) + 1)
    try:
        files.activate(spec, keeps_spec=record.detached, stdin=stdin)
        files.save(record)
    except BaseException:
        files.remove()
        files.unlock()
        raise
    return LockedJob(ctx, files, record)


def _is_free(files: JobFiles) -> bool:
    """Whether the name can be taken. A process in the foreground leaves nothing to keep."""
    with suppress(StateError):
        old = files.load()
        return old is None or (old.ended and not old.detached and not old.containers)
    return False


def commit(job: LockedJob, handle: Handle, obstacles: Mapping[str, str]) -> None:
    """Store the handle of a job that is about to run. From here on it is never started again."""
    record, entry = job.record, job.record.entry
    grants = shares.with_obstacles(entry.grants or (), obstacles)
    entry = replace(entry, grants=grants, holder=Holder(lifeline=entry.id, **asdict(handle)))
    if handle.engine:  # From here on only the engine can prove that the devices are free.
        with job.ctx.ledger.transaction() as ledger:
            ledger.put(entry)
        job.ctx.ledger.keep_backup(entry)
    else:
        job.ctx.ledger.update_holder(entry, with_grants=True)
    started = replace(
        _moved(_on_this_boot(record), Observation("starting")),
        entry=entry,
        started_at=record.started_at or time.time(),
    )
    job.files.save(started)
    job.record = started


def _on_this_boot(record: Record) -> Record:
    """Return the record with its elapsed time counted by this boot's clock."""
    boot_seconds = time.clock_gettime(time.CLOCK_BOOTTIME) - record.elapsed_seconds
    return replace(record, boot_id=boot_id(), started_boot_seconds=boot_seconds)


def publish(job: LockedJob, seen: Observation, record: Record | None = None) -> None:
    """Store the state of a live job, on `record` if that has more. A full disk is no failure."""
    latest = _moved(record or job.record, seen)
    if latest.has_rebooted:
        latest = _on_this_boot(latest)
    if latest != job.record:
        with suppress(StateError):
            # What a power cut loses of this, the next keeper finds out again.
            job.files.save(latest, sync=job.record.state != "starting")
            job.record = latest


def begin_ending(job: LockedJob, end: Observation) -> None:
    """Store why a job is about to be stopped, for the next keeper if this one is killed."""
    if job.record.ending is None:
        job.record = replace(job.record, ending=end)
        with suppress(StateError):
            job.files.save(job.record, sync=False)


def mark_watched(job: LockedJob) -> None:
    if not job.files.has(WATCHED):
        with suppress(OSError):
            job.files.write(WATCHED, b"")


def call_off(job: LockedJob) -> None:
    """Have the keeper stop and remove a job whose start has failed, but may have taken effect."""
    with suppress(OSError, StateError):
        job.files.write(STOP, b"0")
        job.record = replace(job.record, remove_when_ended=True)
        job.files.save(job.record)


def hold(job: LockedJob) -> None:
    """Take the lifeline of a booking that another process made."""
    ledger, entry = job.ctx.ledger, job.record.entry
    with suppress(StateError):
        job.lifeline = ledger.hold_again(entry)
    if job.lifeline.fd < 0:  # A damaged ledger is no reason to leave it unwatched.
        job.lifeline = ledger.hold(entry)


def rebook(job: LockedJob, handle: Handle | None = None) -> None:
    """Put a running job's booking into a ledger that has lost it, or give it a new handle."""
    if handle:
        holder = Holder(lifeline=job.record.entry.id, **asdict(handle))
        job.record = replace(job.record, entry=replace(job.record.entry, holder=holder))
        with suppress(StateError):
            job.files.save(job.record)
    job.ctx.ledger.update_holder(job.record.entry)


def restore(job: LockedJob, ctx: NodeContext, spec: JobSpec | None) -> None:
    """Make a running job's record and booking again, in a state folder that was deleted."""
    files = JobFiles(ctx, job.record.entry.name)
    if not files.make():
        raise StateError(f"the name {files.name} has been taken since")
    files.activate(spec, keeps_spec=job.record.detached, stdin=None)
    files.save(job.record)
    job.files.unlock()
    job.ctx, job.files = ctx, files
    hold(job)
    rebook(job)


def finish(job: LockedJob, end: Observation) -> None:
    """End an attempt. The job ends with it, unless its policy is to restart."""
    job.record = replace(job.record, entry=_as_booked(job))
    if end.reason == "postponed":  # Its executor knows that nothing of it has run.
        if not job.record.restarts:
            job.record = replace(job.record, started_at=None, started_boot_seconds=None)
        if job.files.stop_request() is None:
            with suppress(StateError):
                return postpone(job, end.message)
        end = replace(end, reason="cannot_start")
    if _restarts_after(job, end):
        with suppress(StateError):
            return _restart(job, end)
    ended = replace(_moved(job.record, end), ended_at=end.ended_at or time.time())

    def record_end() -> None:
        with suppress(StateError):  # The next command then finds it gone.
            job.files.save_last(ended)
            retire(job.files, ended)

    job.record = ended
    claims.withdraw(job.lifeline.claim_fds)
    job.ctx.ledger.release(ended.entry.id, record_end)
    if ended.detached:  # Only now, so that no waiter waits for the disk.
        job.files.sync_record()
    return _clear_up(job)


def _as_booked(job: LockedJob) -> Entry:
    """Return the entry with the grants that the ledger has, since shares can be resized."""
    entry = job.record.entry
    if any(not grant.whole for grant in entry.grants or ()):
        with suppress(StateError):
            if (stored := job.ctx.ledger.read().entries.get(entry.id)) and stored.grants:
                return replace(entry, grants=stored.grants, requests=stored.requests)
    return entry


def retire(files: JobFiles, record: Record) -> None:
    """Drop what an ended job no longer needs, which with `--rm` is all of it."""
    # A foreground `run` is still reading the output, and removes the job itself.
    if record.remove_when_ended and not (record.client and record.client.liveness() == "alive"):
        files.remove()
    else:
        files.deactivate()


def _clear_up(job: LockedJob) -> None:
    job.let_go()
    if any(not grant.whole for grant in job.record.entry.grants or ()):
        with suppress(GpuyardError):
            shares.discard(job.ctx, job.record.entry.id)
    partitions.sweep(job.ctx)


def _restarts_after(job: LockedJob, end: Observation) -> bool:
    record = job.record
    policy, most_restarts = parse_restart(record.restart)
    if not record.is_live or end.state == "stopped" or end.reason in EVICTIONS:
        return False
    if job.files.stop_request() is not None or not record.seconds_left:
        return False
    if policy == "on-failure":
        # A shutdown is no failure of the job's, so it uses up no restart.
        is_spent = 0 < most_restarts <= record.restarts and end.reason != "shutdown"
        return end.state == "failed" and not is_spent
    return policy == "always"


def _restart(job: LockedJob, end: Observation) -> None:
    record = job.record
    is_own_doing = end.reason != "shutdown"
    is_short = time.time() - (record.entry.granted_at or 0) < _STEADY_SECONDS
    failures = (record.failures * is_short + 1) * is_own_doing
    reason: Reason = "crash_loop" if failures >= CRASH_LOOP_FAILURES else "restarting"
    why = end.message or f"exited with status {end.exit_code}"
    again = replace(
        record,
        attempt=record.attempt + 1,
        restarts=record.restarts + is_own_doing,
        failures=failures,
    )
    message = f"{'crash loop: ' * (reason == 'crash_loop')}it will restart: {why}"
    _requeue(job, again, Observation("queued", message, end.exit_code, reason=reason))


def postpone(job: LockedJob, cause: str) -> None:
    """Put a job of which nothing has run back in the queue. If this fails, `reconcile` does it."""
    record = replace(job.record, failures=job.record.failures + 1)
    _requeue(
        job, record, Observation("queued", f"it will be tried again: {cause}", reason="postponed")
    )


def _requeue(job: LockedJob, record: Record, seen: Observation) -> None:
    """Give up the booking and wait again, in the place that the job had, after a pause."""
    pause_seconds = _FIRST_PAUSE_SECONDS * 2 ** min(max(record.failures - 1, 0), 10)
    entry = replace(
        record.entry,
        holder=Holder(
            lifeline=record.supervisor or job.ctx.helper_lifeline("supervisor"), durable=True
        ),
        grants=None,
        granted_at=None,
        weight=None,
        unseen_bytes={},
        retries_at=time.time() + min(pause_seconds, _LONGEST_PAUSE_SECONDS),
    )
    queued = replace(_moved(record, seen), entry=entry, notice="")
    shares.discard(job.ctx, entry.id)
    try:
        job.files.save(queued)
    except StateError:
        if not ((stored := job.files.load()) and stored.state == "queued"):
            raise
    job.files.drop(WATCHED)
    job.record = queued
    claims.withdraw(job.lifeline.claim_fds)
    with suppress(StateError):
        enqueue(job)
    _clear_up(job)


def enqueue(job: LockedJob) -> None:
    """Make the ledger agree with a record that says that the job is queued."""
    with job.ctx.ledger.transaction() as ledger:
        ledger.delete(job.record.entry.id)
        ledger.put(job.record.entry)


def cancel(job: LockedJob) -> None:
    """Take back a submission that has failed. The logs that it took over stay for the next."""
    for name, (attempt, _) in log_files.files_in(job.files).items():
        if attempt == job.record.attempt:
            job.files.drop(name)
    booked = job.record if job.record.entry.grants is not None else None
    remove(job.ctx, job.files, booked, keeps_logs=True)


def remove(
    ctx: NodeContext, files: JobFiles, record: Record | None, *, keeps_logs: bool = False
) -> None:
    """Delete a job whose files the caller has locked, and release whatever it has booked."""
    kept = frozenset(log_files.files_in(files) if keeps_logs else ())
    if record and not record.ended:
        ctx.ledger.release(record.entry.id, lambda: files.remove(kept=kept))
        with suppress(GpuyardError):
            shares.discard(ctx, record.entry.id)
        partitions.sweep(ctx)
    else:
        files.remove(kept=kept)
