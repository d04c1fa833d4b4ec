"""Bringing the owner's files back in line with what runs, after any crash."""

from contextlib import suppress

from gpuyard.backends.host import daemon
from gpuyard.backends.host.job_store import Charge, WorkloadFiles
from gpuyard.backends.host.pruning import prune
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.scheduler import release_orphans
from gpuyard.ledger.ledger import View
from gpuyard.ledger.liveness import judge
from gpuyard.model.errors import GpuyardError
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext


def reconcile(ctx: NodeContext) -> View:
    """What every command does first."""
    view = ctx.ledger.read()
    if settle_all(ctx, view):
        view = ctx.ledger.read()
    if release_orphans(ctx, view):
        view = ctx.ledger.read()
    prune(ctx)
    sweep(ctx)
    shares.sweep(ctx)
    partitions.sweep(ctx)
    with suppress(GpuyardError):
        daemon.revive_supervisor(ctx, view)
    return view


def sweep(ctx: NodeContext, *, wait: bool = False) -> None:
    if ctx.files.debris():
        from gpuyard.yard.containers import debris

        debris.sweep(ctx, wait=wait)


def settle_all(ctx: NodeContext, view: View) -> bool:
    """See to each workload that nobody answers for. True if there was any."""
    own = (entry for entry in view.entries.values() if entry.owner_uid == ctx.uid)
    in_order = {e.name for e in own if e.waiting and not e.is_placeholder}
    found = False
    for name in ctx.files.names(active=True):
        if name not in in_order:
            # One workload's damaged files must not keep the owner from the others.
            with suppress(GpuyardError):
                found |= settle(ctx, ctx.files.workload(name))
    return found


def settle(ctx: NodeContext, files: WorkloadFiles) -> bool:
    with files.locked() as is_unattended:
        if not is_unattended:
            return False
        record = files.load()
        if record is None:
            files.remove()
        elif record.ended:
            files.retire(record)
        elif record.is_live and record.backend != "local":
            from gpuyard.yard.containers.starting import recover

            recover(ctx, files, record)
        elif record.is_live:
            _adopt_or_end(ctx, files, record)
        elif record.detached:
            # The booking of a start that was cut short goes with its holder. An engine would
            # keep it, though none of its containers has begun.
            with ctx.ledger.transaction() as ledger:
                if (stored := ledger.entries.get(record.entry.id)) and not ledger.is_orphan(stored):
                    return False
                ledger.delete(record.entry.id)
                ledger.put(record.entry)
        else:
            from gpuyard.backends.host.foreground import ENDED_WHILE_WAITING

            ctx.ledger.release(
                record.entry.id, lambda: files.finish(record, "stopped", None, ENDED_WHILE_WAITING)
            )
    return True


def _adopt_or_end(ctx: NodeContext, files: WorkloadFiles, record: Record) -> None:
    from gpuyard.backends.host.keeper import STATUS_UNKNOWN
    from gpuyard.backends.host.launch import start_keeper

    entry = record.entry
    if judge(entry, ctx.ledger.lifelines.is_held(entry.id)).state == "dead":
        ctx.ledger.release(entry.id, lambda: files.finish(record, "failed", None, STATUS_UNKNOWN))
    elif entry.holder.main and entry.holder.main.is_local:
        with ctx.ledger.transaction() as ledger:
            lifeline = ctx.ledger.hold(ledger.entries.get(entry.id, entry))
        try:
            start_keeper(ctx, Charge(files, record, lifeline), None)
        finally:
            lifeline.close()
