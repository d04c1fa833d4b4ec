"""Stopping and removing one of the caller's own jobs."""

import signal
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host import garbage, lifecycle
from gpuyard.backends.host.job_store import ABANDON, STOP, JobFiles
from gpuyard.backends.host.job_view import CHECK_SECONDS, HostJobView
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.reconcile import settle
from gpuyard.backends.host.records import Record
from gpuyard.model.errors import EngineError, GpuyardError, StateError
from gpuyard.model.statuses import STOPPED
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import STOP_SIGNAL

_LOCK_WAIT_SECONDS = 5


def grace_text(grace_seconds: float | None) -> str:
    return "" if grace_seconds is None else str(grace_seconds)


def stop(job: HostJobView, grace_seconds: float | None, *, may_abandon: bool) -> None:
    """Return once the job has ended.

    With `may_abandon`, containers whose engine is down are given up, and removed later.
    """
    ctx, files = job.ctx, job.folder
    record: Record | None = job.first
    while record and not record.ended:
        if _is_out_of_sight(record):
            raise GpuyardError(
                f"{files.name} was started in another PID namespace",
                f"Stop it from there. If it is gone for good: gpuyard rm --force {files.name}",
            )
        if record.is_live:
            try:
                ctx.executor(record.backend).check(files)
                request(ctx, files, record, grace_text(grace_seconds))
            except EngineError:
                if not may_abandon:
                    raise
                request(ctx, files, record, ABANDON)
        elif _withdraw(ctx, files, record):
            return
        elif record.client and record.entry.id not in {e.id for e in ctx.ledger.read().bookings()}:
            record.client.send(signal.SIGTERM)
            record.client.send(signal.SIGCONT)
        job.pause(record, CHECK_SECONDS)
        settle(ctx, files)
        record = job.record()


def _is_out_of_sight(record: Record) -> bool:
    process = record.entry.holder.main or (None if record.is_live else record.client)
    return bool(process and not process.is_local and process.liveness() == "unknown")


def request(ctx: NodeContext, files: JobFiles, record: Record, text: str) -> None:
    """Ask the job's keeper to stop it. A file says so, since the job may have no keeper yet."""
    old = files.stop_request()
    if old is not None and not (text and (not old or _seconds(text) < _seconds(old))):
        return
    with state_errors(files.shown_path), suppress(FileNotFoundError):
        try:
            files.write(STOP, text.encode())
        except OSError:  # On a full disk its own grace period applies.
            files.write(STOP, b"")
    ctx.ledger.lifelines.wake(record.entry.id)
    if steward := record.entry.holder.steward:
        steward.send(STOP_SIGNAL)
        steward.send(signal.SIGCONT)


def _seconds(text: str) -> float:
    return -1 if text == ABANDON else float(text)


def _withdraw(ctx: NodeContext, files: JobFiles, first: Record) -> bool:
    """Take the job out of the queue, if no process is waiting for it or starting it."""
    with files.locked() as is_ours:
        record = files.load_of(first.entry.id) if is_ours else None
        if record is None or record.state != "queued":
            return False
        end = replace(STOPPED, exit_code=record.exit_code)
        if record.started_at is None:
            end = replace(end, message=f"{end.message} before it started")
        else:  # The attempt that it waited for never comes, so the one before is its last.
            record = replace(record, attempt=record.attempt - 1)
        supervisor = ctx.ledger.read().entries.get(record.entry.id, record.entry).holder.lifeline
        lifecycle.finish(LockedJob(ctx, files, record), end)
        ctx.ledger.lifelines.wake(supervisor)
        return True


def remove(job: HostJobView, *, may_abandon: bool, keeps_logs: bool = False) -> None:
    """Stop the job and delete it. Another command that does the same is no failure.

    With `keeps_logs`, its logs stay for the job that takes its name.
    """
    ctx, files = job.ctx, job.folder
    if not (may_abandon and _is_out_of_sight(job.first)):
        stop(job, None, may_abandon=may_abandon)
    if keeps_logs and (record := job.record()) and record.started_at:
        with suppress(GpuyardError, OSError):  # An engine that is down has no log to give.
            ctx.executor(record.backend).save_log(job, record.attempt)
    with files.locked(_LOCK_WAIT_SECONDS if job.record() else 0) as is_ours:
        if record := job.record():
            if not is_ours:
                raise GpuyardError(f"{files.name} is still in use", "Stop it first.")
            lifecycle.remove(ctx, files, record, keeps_logs=keeps_logs)
    garbage.collect(ctx, wait=True)


def remove_damaged(ctx: NodeContext, files: JobFiles) -> None:
    """Delete a job whose record is missing or cannot be read."""
    with files.locked(_LOCK_WAIT_SECONDS) as is_ours:
        record = None
        with suppress(StateError):
            record = files.load()  # A submitter may have stored one while we waited.
        if is_ours and record is None:
            lifecycle.remove(ctx, files, None)
        elif files.exists():
            raise StateError(f"{files.name} is still in use", "Stop it first.")
    garbage.collect(ctx, wait=True)
