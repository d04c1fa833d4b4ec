"""Stopping and removing one of the caller's own jobs."""

import signal
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host import daemon, garbage, lifecycle
from gpuyard.backends.host.job_store import ABANDON, STOP, STOP_MESSAGE, JobFiles
from gpuyard.backends.host.job_view import CHECK_SECONDS, HostJobView
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.reconcile import settle
from gpuyard.backends.host.records import Record
from gpuyard.model.errors import EngineError, GpuyardError, StateError
from gpuyard.model.statuses import CUT_SHORT_EXIT_CODE, STOPPED
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import STOP_SIGNAL

_LOCK_WAIT_SECONDS = 5


class Request(Struct, frozen=True, kw_only=True):
    # None is the job's own.
    grace_seconds: float | None = None
    # For its status, in place of the usual one.
    message: str = ""
    # Containers whose engine is down are given up, and removed later.
    may_abandon: bool = False


def stop(job: HostJobView, request: Request) -> None:
    """Return once the job has ended."""
    record: Record | None = job.first
    while record and not record.ended and not (request.may_abandon and _is_out_of_sight(record)):
        if ask(job.ctx, job.folder, record, request):
            return
        job.pause(record, CHECK_SECONDS)
        settle(job.ctx, job.folder)
        record = job.record()


def ask(ctx: NodeContext, files: JobFiles, record: Record, request: Request) -> bool:
    """Ask a job to stop, without waiting. True if it was queued, and has ended by that."""
    if _is_out_of_sight(record):
        raise GpuyardError(
            f"{files.name} was started in another PID namespace",
            f"Stop it from there. If it is gone for good: gpuyard rm --force {files.name}",
        )
    if record.is_live:
        try:
            ctx.executor(record.backend).check(files)
            tell_keeper(ctx, files, record, request)
        except EngineError:
            if not request.may_abandon:
                raise
            tell_keeper(ctx, files, record, request, abandons=True)
    elif not record.ended:
        if _withdraw(ctx, files, record, request):
            return True
        if not record.detached:
            _interrupt_waiter(ctx, files, record, request)
    return False


def _interrupt_waiter(ctx: NodeContext, files: JobFiles, record: Record, request: Request) -> None:
    """End the wait of a foreground `run`, or of a program that asks for a lease."""
    leave(files, request)
    if not record.client:
        ctx.ledger.lifelines.wake(record.entry.holder.lifeline)
    elif record.entry.id not in {entry.id for entry in ctx.ledger.read().bookings()}:
        record.client.send(signal.SIGTERM)
        record.client.send(signal.SIGCONT)


def _is_out_of_sight(record: Record) -> bool:
    process = record.entry.holder.first if record.is_live else record.client
    return bool(process and not process.is_local and process.liveness() == "unknown")


def leave(files: JobFiles, request: Request, *, abandons: bool = False) -> bool:
    """Leave a request in the job's folder. False if one that is as urgent is there already."""
    text = "" if request.grace_seconds is None else str(request.grace_seconds)
    text, old = ABANDON if abandons else text, files.stop_request()
    if old is not None and not (text and (not old or _seconds(text) < _seconds(old))):
        return False
    with state_errors(files.shown_path), suppress(FileNotFoundError):
        try:
            if request.message:
                files.write(STOP_MESSAGE, request.message.encode())
            files.write(STOP, text.encode())
        except OSError:  # On a full disk its own grace period applies.
            files.write(STOP, b"")
    return True


def tell_keeper(
    ctx: NodeContext, files: JobFiles, record: Record, request: Request, *, abandons: bool = False
) -> None:
    """Ask the job's keeper to stop it. A file says so, since the job may have no keeper yet."""
    if leave(files, request, abandons=abandons):
        ctx.ledger.lifelines.wake(record.entry.id)
        # A local job may have a keeper of its own, which waits for signals. A lease's is its owner.
        if record.entry.holder.main and (steward := record.entry.holder.steward):
            steward.send(STOP_SIGNAL)
            steward.send(signal.SIGCONT)


def _seconds(text: str) -> float:
    return -1 if text == ABANDON else float(text)


def _withdraw(ctx: NodeContext, files: JobFiles, first: Record, request: Request) -> bool:
    """Take the job out of the queue, if no process is waiting for it or starting it."""
    with files.locked() as is_ours:
        record = files.load_of(first.entry.id) if is_ours else None
        if record is None or record.state != "queued":
            return False
        end = replace(STOPPED, message=request.message or STOPPED.message)
        if record.has_run:  # The attempt that it waited for never comes, so the one before is last.
            record = replace(record, attempt=record.attempt - 1)
            end = replace(end, exit_code=record.exit_code or CUT_SHORT_EXIT_CODE)
        elif not request.message:
            end = replace(end, message=f"{end.message} before it started")
        supervisor = (ctx.ledger.entry(record.entry.id) or record.entry).holder.lifeline
        lifecycle.finish(LockedJob(ctx, files, record), end)
        ctx.ledger.lifelines.wake(supervisor)
        return True


def remove(job: HostJobView, *, may_abandon: bool, keeps_logs: bool = False) -> None:
    """Delete a job that has been stopped. Another command that does the same is no failure.

    With `keeps_logs`, its logs stay for the job that takes its name.
    """
    ctx, files = job.ctx, job.folder
    if keeps_logs and (record := job.record()) and record.started_at:
        with suppress(GpuyardError, OSError):  # An engine that is down has no log to give.
            ctx.executor(record.backend).save_log(files, record.attempt)
    with files.locked(_LOCK_WAIT_SECONDS if job.record() else 0) as is_ours:
        if record := job.record():
            if not (is_ours and (record.ended or (may_abandon and _is_out_of_sight(record)))):
                raise GpuyardError(f"{files.name} is still in use", "Stop it first.")
            lifecycle.remove(ctx, files, record, keeps_logs=keeps_logs)
    garbage.collect(ctx, wait=True)
    daemon.see_to_ends(ctx)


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
