"""A job's states, and the only code that writes its record or releases its booking.

    queued -> starting -> running <-> unhealthy -> succeeded, failed or stopped

A restart, a retry, a preemption and a rerun all take a job back to `queued`, as a new attempt.
An array stays `queued` until it ends. Each of its tasks is a job.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import asdict, replace

from gpuyard.backends.host import daemon, repeats
from gpuyard.backends.host.job_store import DEPENDANTS, HOOK_DUE, POSTPONED, STOP, WATCHED, JobFiles
from gpuyard.backends.host.records import Changes, Need, Record
from gpuyard.executors import log_files
from gpuyard.executors.interface import Handle, JobSpec
from gpuyard.ledger import claims
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError, InvalidField, StateError
from gpuyard.model.statuses import (
    ENDED_STATES,
    EVICTIONS,
    PREEMPTED,
    STOPPED,
    ContainerStatus,
    Observation,
    State,
)
from gpuyard.model.text import valid_unicode
from gpuyard.model.usage import GrantUsage
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import boot_id

_LIVE: tuple[State, ...] = ("starting", "running", "unhealthy")
_NEXT: dict[State, tuple[str, ...]] = {
    "queued": ("queued", "starting", *ENDED_STATES),
    **dict.fromkeys(("succeeded", "failed", "stopped"), ("queued",)),
    **dict.fromkeys(_LIVE, ("queued", *_LIVE, *ENDED_STATES)),
}
_LONGEST_MESSAGE = 1000


class LockedJob:
    """A job whose files this process has locked. It has a `lifeline` while it is booked to us."""

    def __init__(
        self, ctx: NodeContext, files: JobFiles, record: Record, lifeline: Lifeline | None = None
    ) -> None:
        self.ctx, self.files, self.record = ctx, files, record
        self.lifeline = lifeline or Lifeline(-1)
        # Its starter watches it for a moment, and tells the ledger more only if it outlasts that.
        self.is_brief = False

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


def create(ctx: NodeContext, record: Record, store_inputs: Callable[[JobFiles], None]) -> LockedJob:
    """Claim the job's name, have `store_inputs` fill its folder, and store it as queued."""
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
        files.clear()
        files.mark_active()
        store_inputs(files)
        files.save(record)
    except BaseException:
        files.remove()
        files.unlock()
        raise
    return LockedJob(ctx, files, record)


def create_task(ctx: NodeContext, files: JobFiles, record: Record, old: Record | None) -> LockedJob:
    """Store a task as queued, in its folder that the caller has locked."""
    if old:
        files.clear()
        record = replace(record, attempt=old.attempt + old.has_run, is_repeat=old.has_run)
    files.mark_active()
    if old:  # Without any record, a crash before its start only makes a task pending again.
        files.save(record, sync=False)
    return LockedJob(ctx, files, record)


def _is_free(files: JobFiles) -> bool:
    """Whether the name can be taken. A process in the foreground leaves nothing to keep."""
    with suppress(StateError):
        old = files.load()
        if old and old.ended and files.is_active:
            return False  # Its hook and its dependants have yet to be seen to.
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
    elif not job.is_brief:
        job.ctx.ledger.update_holder(entry, with_grants=True)
    started = replace(
        _moved(_on_this_boot(record), Observation("starting")),
        entry=entry,
        started_at=record.started_at or time.time(),
    )
    job.files.mark_started()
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
    if job.is_brief:
        job.record = latest
    elif latest != job.record:
        with suppress(StateError):
            # What a power cut loses of this, the next keeper finds out again.
            job.files.save(latest, sync=job.record.state != "starting")
            job.record = latest


def outlast(job: LockedJob) -> None:
    """Store what was left out for a job that might have ended at once."""
    job.is_brief = False
    job.ctx.ledger.update_holder(job.record.entry, with_grants=True)
    with suppress(StateError):
        job.files.save(job.record, sync=False)


def begin_ending(job: LockedJob, end: Observation) -> None:
    """Store why a job is about to be stopped, for the next keeper if this one is killed."""
    if job.record.ending is None:
        job.record = replace(job.record, ending=end)
        with suppress(StateError):
            job.files.save(job.record, sync=False)


def note_warning(job: LockedJob, *, was_warned: bool) -> None:
    job.record = replace(job.record, was_warned=was_warned)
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
    """Put a running job's booking into a ledger that lacks it, or give it a new handle."""
    if handle:
        holder = Holder(lifeline=job.record.entry.id, **asdict(handle))
        job.record = replace(job.record, entry=replace(job.record.entry, holder=holder))
        with suppress(StateError):
            job.files.save(job.record)
    job.ctx.ledger.update_holder(job.record.entry)


def restore(job: LockedJob, ctx: NodeContext, spec: JobSpec | None) -> None:
    """Make a running job's record and booking again, in a state folder that was deleted."""
    files = JobFiles(ctx, job.record.entry.name)
    if files.is_task:  # Its array is lost, so only its booking can be made again.
        job.ctx = ctx
        hold(job)
        return rebook(job)
    if not files.make():
        raise StateError(f"the name {files.name} has been taken since")
    files.mark_active()
    files.mark_started()
    if spec:
        files.store_inputs(spec, stdin=None, sync=True)
    files.save(job.record)
    job.files.unlock()
    job.ctx, job.files = ctx, files
    hold(job)
    return rebook(job)


def finish(job: LockedJob, end: Observation) -> None:
    """End an attempt. The job ends with it, unless it is to run again."""
    job.record = replace(job.record, entry=_as_booked(job))
    is_stopped = job.files.stop_request() is not None
    if end.reason == "postponed":  # Its executor knows that nothing of it has run.
        if not job.record.restarts:
            job.record = replace(job.record, started_at=None, started_boot_seconds=None)
        if not is_stopped:
            with suppress(StateError):
                return postpone(job, end.message)
        end = replace(end, reason="cannot_start")
    if not is_stopped and (again := repeats.after(job.record, end)):
        with suppress(StateError):
            return _requeue(job, again)
    if is_stopped and end.reason == PREEMPTED.reason:
        end = replace(STOPPED, exit_code=end.exit_code, containers=end.containers, ports=())
    if end.state == "stopped" and (message := job.files.stop_message()):
        end = replace(end, message=message, reason=STOPPED.reason)
    ended = replace(_moved(job.record, end), ended_at=end.ended_at or time.time())

    def record_end() -> None:
        with suppress(StateError):  # The next command then finds it gone.
            job.files.save_last(ended)
            retire(job.ctx, job.files, ended)

    before, job.record = job.record, ended
    claims.withdraw(job.lifeline.claim_fds)
    # The supervisor's next pass deletes such an entry, which spares a sweep a transaction a task.
    # But a failure must be counted before the next task can have the room.
    if job.is_brief and end.state != "failed" and job.ctx.ledger.lifelines.give_up(ended.entry.id):
        record_end()
    else:
        _release(job.ctx, before, record_end)
    if ended.detached:  # Only now, so that no waiter waits for the disk.
        job.files.sync_record()
    _clear_up(job)
    return daemon.see_to_ends(job.ctx, is_task=bool(ended.task) and not job.is_brief)


def _release(ctx: NodeContext, record: Record, change_files: Callable[[], None]) -> None:
    """Delete a job's entry, and change its files before anyone else can book the room.

    No pass ever looks at the files of a job that is held or waits for another. So its entry goes
    first, and a crash between the two leaves a job that `reconcile` puts back.
    """
    if record.state == "queued" and (record.needs or record.entry.is_held):
        ctx.ledger.release(record.entry.id)
        change_files()
    else:
        ctx.ledger.release(record.entry.id, change_files, record.usage)


def _as_booked(job: LockedJob) -> Entry:
    """Return the entry with the grants that the ledger has, since shares can be resized."""
    entry = job.record.entry
    # Of a brief job the record knows more than the ledger.
    if not job.is_brief and any(not grant.whole for grant in entry.grants or ()):
        with suppress(StateError):
            if (stored := job.ctx.ledger.read().entries.get(entry.id)) and stored.grants:
                return replace(entry, grants=stored.grants, requests=stored.requests)
    return entry


def retire(ctx: NodeContext, files: JobFiles, record: Record) -> None:
    """Pass a job's end on, and drop what it no longer needs. Safe to repeat after a crash."""
    with state_errors(files.shown_path):
        _tell_dependants(ctx, files, record.state)
        if record.has_hook:
            from gpuyard.backends.host import hooks

            hooks.make_due(ctx, files, record)
        if record.task or record.array:
            from gpuyard.backends.host import task_files

            task_files.note_end(files, record)
    is_forgotten = record.remove_when_ended
    if record.keeps_eviction and record.reason in (*EVICTIONS, STOPPED.reason):
        is_forgotten = False
    # A foreground `run` is still reading the output, and removes the job itself.
    if is_forgotten and not (record.client and record.client.liveness() == "alive"):
        files.remove()
    else:
        files.deactivate()


def _tell_dependants(ctx: NodeContext, files: JobFiles, state: str | None) -> None:
    if files.has(DEPENDANTS):
        from gpuyard.backends.host import news

        news.announce(ctx, files, state or news.REMOVED)


def _clear_up(job: LockedJob) -> None:
    job.let_go()
    if any(not grant.whole for grant in job.record.entry.grants or ()):
        with suppress(GpuyardError):
            shares.discard(job.ctx, job.record.entry.id)
    partitions.sweep(job.ctx)


def postpone(job: LockedJob, cause: str) -> None:
    """Put a job of which nothing has run back in the queue. If this fails, `reconcile` does it."""
    if job.files.is_task:
        with suppress(OSError):
            job.files.origin.write(POSTPONED, job.files.name.encode())
    _requeue(job, repeats.postponed(job.record, cause))


def reopen(job: LockedJob, needs: tuple[Need, ...]) -> None:
    """Store a job that has ended as a new attempt, detached, for the back of the queue.

    Of an array that has not ended, this only begins a new round for its pending tasks.
    """
    record, files = job.record, job.files
    if not record.ended:
        job.record = replace(record, attempt=record.attempt + 1)
        return files.save(job.record)
    retire(job.ctx, files, replace(record, array=None))
    with state_errors(files.shown_path):
        files.save_changes(replace(files.load_changes() or Changes(), hold=None))
        if record.has_hook:
            files.write(HOOK_DUE, b"")
    files.mark_active()
    supervisor = job.ctx.helper_lifeline("supervisor")
    again = repeats.rerun(files.with_changes(record), supervisor, needs)
    job.record = _queued(job.ctx, again)
    return files.save(job.record)


def set_needs(job: LockedJob, needs: tuple[Need, ...]) -> None:
    """Store what a queued job still waits for."""
    entry = replace(job.record.entry, dependencies=len(needs))
    job.record = replace(job.record, needs=needs, entry=entry)
    with job.ctx.ledger.transaction() as ledger:
        if stored := ledger.get(entry.id):
            ledger.put(replace(stored, dependencies=len(needs)))
        job.files.save(job.record)
    job.ctx.ledger.lifelines.wake((stored or entry).holder.lifeline)


def _queued(ctx: NodeContext, again: repeats.Repeat) -> Record:
    """Return the record of a job that waits again, in the place that it had."""
    record = again.record
    entry = replace(
        record.entry,
        holder=Holder(
            lifeline=record.supervisor or ctx.helper_lifeline("supervisor"), durable=True
        ),
        eligible_at=time.time() + again.pause_seconds,
        grants=None,
        granted_at=None,
        weight=None,
        unseen_bytes={},
        idle_since=None,
        measured=None,
        turn=again.turn,
        retries_at=time.time() + again.pause_seconds if again.pause_seconds else 0,
    )
    unmade = (
        ContainerStatus(name=each.name, role=each.role, image=each.image, id="")
        for each in record.containers
    )
    moved = _moved(record, again.seen)
    return replace(moved, entry=entry, notice="", warning="", containers=tuple(unmade), ports=())


def _requeue(job: LockedJob, again: repeats.Repeat) -> None:
    """Give up the booking, and wait again."""
    queued, usage = _queued(job.ctx, again), job.record.usage
    shares.discard(job.ctx, queued.entry.id)
    try:
        job.files.save(queued)
    except StateError:
        # On a full disk, the space that was set aside for its end holds its next attempt.
        if not ((stored := job.files.load()) and stored.state == "queued"):
            job.files.save_last(queued)
    job.files.mark_queued()
    job.record = queued
    claims.withdraw(job.lifeline.claim_fds)
    with suppress(StateError):
        enqueue(job, usage)
    _clear_up(job)
    job.ctx.ledger.lifelines.wake(queued.entry.holder.lifeline)


def store_if_new(job: LockedJob) -> None:
    """Store the record of a task that has none yet."""
    if not job.files.has_record():
        job.files.save(job.record)


def enqueue(job: LockedJob, last_usage: Sequence[GrantUsage] = ()) -> None:
    """Make the ledger agree with a record that says that the job is queued."""
    store_if_new(job)
    with job.ctx.ledger.transaction() as ledger:
        ledger.delete(job.record.entry.id)
        ledger.note_usage(job.record.entry.id, last_usage)
        # Read in here, so that no `hold` comes between.
        ledger.put(job.files.with_changes(job.record).entry)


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
    if record and record.ended and files.is_active:
        retire(ctx, files, replace(record, remove_when_ended=False))
    with state_errors(files.shown_path):
        _tell_dependants(ctx, files, None)
    if record and not record.ended:
        _release(ctx, record, lambda: files.remove(kept=kept))
        with suppress(GpuyardError):
            shares.discard(ctx, record.entry.id)
        partitions.sweep(ctx)
    else:
        files.remove(kept=kept)
