"""Stopping and removing one of the caller's own workloads."""

import os
import signal
from contextlib import suppress

from gpuyard.backends.host.handle import CHECK_SECONDS, Handle
from gpuyard.backends.host.job_store import ABANDON, STOP
from gpuyard.backends.host.reconcile import settle, sweep
from gpuyard.backends.host.records import Record
from gpuyard.executors.process import signals
from gpuyard.ledger.folder import state_errors
from gpuyard.model.errors import EngineError, GpuyardError
from gpuyard.node import partitions
from gpuyard.system.procfs import ProcessId
from gpuyard.system.sysfs import read_text


def stop(handle: Handle, first: Record, grace_seconds: float | None, *, may_abandon: bool) -> None:
    """With `may_abandon`, containers whose engine is down are given up, and removed later."""
    record: Record | None = first
    told: tuple[str, ProcessId] | None = None
    while record and not record.ended and record.entry.id == first.entry.id:
        steward = record.entry.holder.steward
        if record.is_live and record.backend != "local":
            try:
                ping(handle, record)
                ask_keeper(handle, record, "" if grace_seconds is None else str(grace_seconds))
            except EngineError:
                if not may_abandon:
                    raise
                if record.if_cut_short:
                    return
                ask_keeper(handle, record, ABANDON)
        elif steward and not steward.is_local and steward.liveness() == "unknown":
            raise GpuyardError(
                f"{handle.name} was started in another PID namespace",
                f"Stop it from there. If it is gone for good: gpuyard rm --force {handle.name}",
            )
        elif record.state == "queued" and _withdraw(handle):
            return
        elif steward and told != (record.state, steward):
            told = record.state, steward
            _tell_to_stop(handle, record, steward, grace_seconds)
        handle.pause(record, CHECK_SECONDS)
        settle(handle.ctx, handle.files)
        record = handle.files.load()


def remove(handle: Handle, record: Record | None, *, may_abandon: bool) -> None:
    steward = record and record.entry.holder.steward
    if record and not (may_abandon and steward and not steward.is_local):
        stop(handle, record, None, may_abandon=may_abandon)
    with handle.files.locked(wait_seconds=0 if _is_another(handle, record) else 5) as is_ours:
        if _is_another(handle, record):
            return
        if is_ours:
            handle.files.remove()
            if record and not record.ended:
                handle.ctx.ledger.release(record.entry.id)
        elif os.path.exists(handle.files.path):
            raise GpuyardError(f"{handle.name} is still in use", "Stop it first.")
    sweep(handle.ctx, wait=True)
    partitions.sweep(handle.ctx)


def _is_another(handle: Handle, record: Record | None) -> bool:
    """Whether another command has replaced it meanwhile."""
    latest = record and handle.files.load()
    return bool(record and latest and latest.entry.id != record.entry.id)


def ping(handle: Handle, record: Record) -> None:
    if record.backend != "local":
        from gpuyard.yard.containers import debris

        if deployment := debris.load(handle.files):
            deployment.api.ping()


def ask_keeper(handle: Handle, record: Record, text: str) -> None:
    """A file and not a signal, since its submitter may still be starting the containers."""
    old = read_text(f"{handle.files.path}/{STOP}")
    if old is None or (text and (text == ABANDON or not old or _seconds(text) < _seconds(old))):
        with state_errors(handle.files.shown_path), suppress(FileNotFoundError):
            handle.files.write(STOP, text.encode())
        handle.ctx.ledger.lifelines.wake(record.entry.id)


def _seconds(text: str) -> float:
    return -1 if text == ABANDON else float(text)


def _withdraw(handle: Handle) -> bool:
    """Take it out of the queue, if no process is waiting for it or starting it."""
    with handle.files.locked() as is_ours:
        record = handle.files.load() if is_ours else None
        if record is None or record.state != "queued":
            return False
        handle.files.finish(record, "stopped", None, "stopped on request before it started")
        handle.ctx.ledger.release(record.entry.id)
        handle.ctx.ledger.lifelines.wake(handle.ctx.supervisor_lifeline)
        return True


def _tell_to_stop(handle: Handle, record: Record, steward: ProcessId, grace: float | None) -> None:
    if grace is not None:
        with suppress(OSError):  # On a full disk its own grace period applies.
            handle.files.write(STOP, str(grace).encode())
    steward.send(signals.STOP if record.state == "running" else signal.SIGTERM)
    steward.send(signal.SIGCONT)
