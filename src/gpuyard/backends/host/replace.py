"""Replacing a workload by another of its name, as `apply` does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from msgspec.structs import replace

from gpuyard.backends.host import stop
from gpuyard.backends.host.handle import stop_whole
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.job_view import HostJobView
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.submission import Prepared, prepared_from
from gpuyard.backends.host.waiting import waiting_holder
from gpuyard.backends.interface import Report
from gpuyard.executors.interface import JobSpec
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.turns import Turn
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError
from gpuyard.node.context import NodeContext


@contextmanager
def making_way(
    ctx: NodeContext, name: str, start: Callable[[Prepared], None], report: Report
) -> Iterator[None]:
    """Remove the workload of that name, but for its logs, while its successor is started.

    If that one cannot start, the replaced one is started again through `start`.
    """
    files = JobFiles(ctx, name)
    old, old_spec = files.load(), None
    if old and not old.ended:
        with suppress(GpuyardError):
            # A process may have done its work by now, but a server in containers is missed.
            old_spec = files.load_spec() if old.containers and not old.array else None
            # Only the ledger knows of a resize.
            old = replace(old, entry=ctx.ledger.entry(old.entry.id) or old.entry)

    def remove_old() -> None:
        if old:
            job = HostJobView(ctx, name, old)
            stop_whole(job, stop.Request(may_abandon=not old.containers))
            stop.remove(job, may_abandon=not old.containers, keeps_logs=True)

    with _placeholder(ctx, old.entry) if old and old.is_live else nullcontext():
        try:
            remove_old()
            yield
        except KeyboardInterrupt:
            if old and old_spec:
                remove_old()
                if files.load() is None:
                    report.note(_restore(ctx, old, old_spec, start))
            raise
        except (CannotStart, EngineError) as error:
            if old and old_spec and files.load() is None:
                error.remedy = f"{error.remedy} {_restore(ctx, old, old_spec, start)}".strip()
            raise


@contextmanager
def _placeholder(ctx: NodeContext, old: Entry) -> Iterator[None]:
    """Keep the old workload's devices from other waiters until the new one has been queued."""
    entry_id = os.urandom(8).hex()
    held = tuple(grant.planned_id for grant in old.grants or ())
    entry = replace(
        old,
        id=entry_id,
        requests=tuple(replace(request, device_ids=held) for request in old.requests),
        holder=waiting_holder(entry_id),
        grants=None,
        is_placeholder=True,
        turn=Turn(),
    )
    with ctx.ledger.transaction() as ledger:
        lifeline = ctx.ledger.lifelines.hold(entry.holder.lifeline)
        ledger.put(entry)
    try:
        yield
    finally:
        ctx.ledger.release(entry_id)
        with suppress(OSError):  # A foreground run closes what it does not know.
            lifeline.close()


def _restore(
    ctx: NodeContext, old: Record, spec: JobSpec, start: Callable[[Prepared], None]
) -> str:
    try:
        again = prepared_from(ctx, replace(spec, executor=old.backend), {}, detached=True)
        entry = replace(again.record.entry, requests=old.entry.requests)
        record = replace(again.record, entry=entry, digest=old.digest, terms=old.terms)
        start(replace(again, record=record))
    except GpuyardError as error:
        return f"The previous {old.entry.name} did not start again: {error.cause}"
    return f"The previous {old.entry.name} was started again."
