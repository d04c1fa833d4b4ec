"""Handing a workload's containers to a keeper."""

from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host import daemon
from gpuyard.backends.host.job_store import Charge, WorkloadFiles
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError
from gpuyard.node import partitions
from gpuyard.node.context import NodeContext
from gpuyard.yard.containers.launching import launch, resume_after_crash


def start_now(ctx: NodeContext, charge: Charge, spec: JobSpec, inventory: Inventory) -> None:
    """In the submitter, which so gets the engine's errors and need not wait for a keeper."""
    record = launch(ctx, charge, spec, inventory, was_accepted=False)
    hand_over(ctx, replace(charge, record=record))


def start_queued(ctx: NodeContext, charge: Charge, spec: JobSpec, inventory: Inventory) -> None:
    """In its keeper, so that a slow engine holds up no other waiter."""

    def keep(ready: daemon.Ready) -> None:
        ready()
        with suppress(GpuyardError):  # Its record says what went wrong.
            record = launch(ctx, charge, spec, inventory, was_accepted=True)
            _watch(ctx, replace(charge, record=record), lambda: None)

    daemon.fork_keeper(ctx, charge, keep)


def hand_over(ctx: NodeContext, charge: Charge) -> None:
    """If no keeper comes of this, the next command starts one."""

    def keep(ready: daemon.Ready) -> None:
        ready()
        _watch(ctx, charge, lambda: None)

    with suppress(GpuyardError):
        if ctx.may_fork:
            daemon.fork_keeper(ctx, charge, keep)
        else:
            daemon.spawn(ctx, "keeper", charge.fds, (charge.record, None), wait=False)


def adopt(ctx: NodeContext, charge: Charge) -> None:
    """Returns once the record says what the engine does."""
    if ctx.may_fork:
        daemon.fork_keeper(ctx, charge, lambda ready: _watch(ctx, charge, ready))
    else:
        daemon.spawn(ctx, "keeper", charge.fds, (charge.record, None))


def recover(ctx: NodeContext, files: WorkloadFiles, record: Record) -> None:
    """For a workload that has begun, and that no process answers for."""
    if record.if_cut_short:
        if (resumed := resume_after_crash(ctx, files, record)) is None:
            return
        record = resumed
    with ctx.ledger.transaction() as ledger:
        lifeline = ctx.ledger.hold(ledger.entries.get(record.entry.id, record.entry))
    try:
        if partitions.has_places(record.entry):
            with suppress(GpuyardError):  # A reboot ends partitions, but not containers.
                partitions.provide(ctx, record.entry, ctx.inventory())
        adopt(ctx, Charge(files, record, lifeline))
    finally:
        lifeline.close()


def _watch(ctx: NodeContext, charge: Charge, ready: daemon.Ready) -> None:
    from gpuyard.yard.containers.keeper import ContainerKeeper

    ContainerKeeper(ctx, charge).watch(ready)
