"""Handing a workload's containers to a keeper."""

from contextlib import suppress

from msgspec.structs import replace

from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError
from gpuyard.yard import helpers, partitions
from gpuyard.yard.containers.launching import launch, resume_after_crash
from gpuyard.yard.owner_files import Charge, WorkloadFiles
from gpuyard.yard.records import Order, Record
from gpuyard.yard.site import Site


def start_now(site: Site, charge: Charge, order: Order, inventory: Inventory) -> None:
    """In the submitter, which so gets the engine's errors and need not wait for a keeper."""
    record = launch(site, charge, order, inventory, was_accepted=False)
    hand_over(site, replace(charge, record=record))


def start_queued(site: Site, charge: Charge, order: Order, inventory: Inventory) -> None:
    """In its keeper, so that a slow engine holds up no other waiter."""

    def keep(ready: helpers.Ready) -> None:
        ready()
        with suppress(GpuyardError):  # Its record says what went wrong.
            record = launch(site, charge, order, inventory, was_accepted=True)
            _watch(site, replace(charge, record=record), lambda: None)

    helpers.fork_keeper(site, charge, keep)


def hand_over(site: Site, charge: Charge) -> None:
    """If no keeper comes of this, the next command starts one."""

    def keep(ready: helpers.Ready) -> None:
        ready()
        _watch(site, charge, lambda: None)

    with suppress(GpuyardError):
        if site.may_fork:
            helpers.fork_keeper(site, charge, keep)
        else:
            helpers.spawn(site, "keeper", charge.fds, (charge.record, None), wait=False)


def adopt(site: Site, charge: Charge) -> None:
    """Returns once the record says what the engine does."""
    if site.may_fork:
        helpers.fork_keeper(site, charge, lambda ready: _watch(site, charge, ready))
    else:
        helpers.spawn(site, "keeper", charge.fds, (charge.record, None))


def recover(site: Site, files: WorkloadFiles, record: Record) -> None:
    """For a workload that has begun, and that no process answers for."""
    if record.if_cut_short:
        if (resumed := resume_after_crash(site, files, record)) is None:
            return
        record = resumed
    with site.ledger.transaction() as ledger:
        lifeline = site.ledger.hold(ledger.entries.get(record.entry.id, record.entry))
    try:
        if partitions.has_places(record.entry):
            with suppress(GpuyardError):  # A reboot ends partitions, but not containers.
                partitions.provide(site, record.entry, site.look())
        adopt(site, Charge(files, record, lifeline))
    finally:
        lifeline.close()


def _watch(site: Site, charge: Charge, ready: helpers.Ready) -> None:
    from gpuyard.yard.containers.keeper import ContainerKeeper

    ContainerKeeper(site, charge).watch(ready)
