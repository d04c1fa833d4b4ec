"""Bringing back what a crash, a reboot or an upgrade has taken from jobs that are still due."""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host import daemon, job_store
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model.errors import GpuyardError, StateError
from gpuyard.node import partitions
from gpuyard.node.context import NodeContext
from gpuyard.system import procfs


def guarded_bookings(ctx: NodeContext, view: View) -> list[Entry]:
    """List the caller's running jobs that must never lack a keeper."""
    return [e for e in view.bookings() if e.needs_keeper and e.owner_uid == ctx.uid]


def revive_supervisor(ctx: NodeContext, view: View) -> None:
    """See that each of the caller's detached waiters has a supervisor that can start it."""
    own = ctx.helper_lifeline("supervisor")
    _end_outdated_supervisor(ctx)
    orphans = [entry for entry in _orphans(ctx, view) if not lacking_for(ctx, entry)]
    if any(entry.holder.lifeline != own for entry in orphans):
        _adopt(ctx, own)
    if orphans or (guarded_bookings(ctx, view) and not has_supervisor(ctx)):
        daemon.ensure(ctx, "supervisor")


def revive_stranded(ctx: NodeContext) -> None:
    """Call a supervisor for a job that waits by its record alone, since its starter was killed."""
    names = set(job_store.names(ctx, active=True))
    for name in names and names - ctx.ledger.waiting_names(ctx.uid):
        with suppress(StateError):
            if (record := JobFiles(ctx, name).load()) and record.detached and record.may_start:
                return daemon.ensure(ctx, "supervisor")
    return None


def _adopt(ctx: NodeContext, own: str) -> None:
    everyone = ctx.ledger.read(whole=True)
    ids = [entry.id for entry in _orphans(ctx, everyone) if not lacking_for(ctx, entry)]
    with ctx.ledger.transaction() as ledger:
        for entry in filter(None, map(ledger.get, ids)):
            if entry.waiting and entry.holder.lifeline != own:
                ledger.put(replace(entry, holder=replace(entry.holder, lifeline=own)))


def _orphans(ctx: NodeContext, view: View) -> Iterator[Entry]:
    outdated = _outdated(ctx)
    for entry in view.entries.values():
        holder = entry.holder
        is_ours = entry.waiting and holder.durable and entry.owner_uid == ctx.uid
        if is_ours and (holder.lifeline == outdated or view.is_held(holder.lifeline) is False):
            yield entry


def _outdated(ctx: NodeContext) -> str:
    """Name the lifeline of release 0.1's supervisor, of which each user had one."""
    return f"supervisor-{ctx.uid}"


def _end_outdated_supervisor(ctx: NodeContext) -> None:
    """End that supervisor. It cannot read today's ledger, and would go on trying for ever."""
    lifelines = ctx.ledger.lifelines
    if lifelines.is_held(_outdated(ctx)):
        for pid in procfs.holders_of(f"{lifelines.path}/{_outdated(ctx)}", "yard-supervisor"):
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)


def lacking_for(ctx: NodeContext, entry: Entry) -> str:
    """Name what a supervisor of this session could not give a waiter, or return nothing."""
    if entry.holder.lifeline != ctx.helper_lifeline("supervisor"):
        with suppress(StateError):  # Starting it fails with the cause.
            return JobFiles(ctx, entry.name).load_spec().caller.lacking_here()
    return ""


def has_supervisor(ctx: NodeContext) -> bool:
    lifelines = ctx.ledger.lifelines
    return any(map(lifelines.is_held, lifelines.named(f"supervisor-{ctx.uid}-")))


def restore_partitions(job: LockedJob) -> None:
    """Make a running job's partitions again: a reboot ends them, but not its containers."""
    entry = job.record.entry
    if job.record.has_rebooted and entry.holder.engine and partitions.has_places(entry):
        with suppress(GpuyardError):
            partitions.provide(job.ctx, entry, job.ctx.inventory())
