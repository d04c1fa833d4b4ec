"""Bringing the owner's files back in line with what runs, after any crash."""

from contextlib import suppress

from gpuyard.ledger.ledger import View
from gpuyard.ledger.liveness import judge
from gpuyard.model.errors import GpuyardError
from gpuyard.yard import helpers, partitions, sharing
from gpuyard.yard.admission import release_orphans
from gpuyard.yard.owner_files import Charge, WorkloadFiles
from gpuyard.yard.pruning import prune
from gpuyard.yard.records import Record
from gpuyard.yard.site import Site


def reconcile(site: Site) -> View:
    """What every command does first."""
    view = site.ledger.read()
    if settle_all(site, view):
        view = site.ledger.read()
    if release_orphans(site, view):
        view = site.ledger.read()
    prune(site)
    sweep(site)
    sharing.sweep(site)
    partitions.sweep(site)
    with suppress(GpuyardError):
        helpers.revive_supervisor(site, view)
    return view


def sweep(site: Site, *, wait: bool = False) -> None:
    if site.files.debris():
        from gpuyard.yard.containers import debris

        debris.sweep(site, wait=wait)


def settle_all(site: Site, view: View) -> bool:
    """See to each workload that nobody answers for. True if there was any."""
    own = (entry for entry in view.entries.values() if entry.owner_uid == site.uid)
    in_order = {e.name for e in own if e.waiting and not e.stands_in}
    found = False
    for name in site.files.names(active=True):
        if name not in in_order:
            # One workload's damaged files must not keep the owner from the others.
            with suppress(GpuyardError):
                found |= settle(site, site.files.workload(name))
    return found


def settle(site: Site, files: WorkloadFiles) -> bool:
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

            recover(site, files, record)
        elif record.is_live:
            _adopt_or_end(site, files, record)
        elif record.detached:
            # The booking of a start that was cut short goes with its holder. An engine would
            # keep it, though none of its containers has begun.
            with site.ledger.transaction() as ledger:
                if (stored := ledger.entries.get(record.entry.id)) and not ledger.is_orphan(stored):
                    return False
                ledger.delete(record.entry.id)
                ledger.put(record.entry)
        else:
            from gpuyard.yard.foreground import ENDED_WHILE_WAITING

            site.ledger.release(
                record.entry.id, lambda: files.finish(record, "stopped", None, ENDED_WHILE_WAITING)
            )
    return True


def _adopt_or_end(site: Site, files: WorkloadFiles, record: Record) -> None:
    from gpuyard.yard.detached import start_keeper
    from gpuyard.yard.keeper import STATUS_UNKNOWN

    entry = record.entry
    if judge(entry, site.ledger.lifelines.is_held(entry.id)).state == "dead":
        site.ledger.release(entry.id, lambda: files.finish(record, "failed", None, STATUS_UNKNOWN))
    elif entry.holder.main and entry.holder.main.is_local:
        with site.ledger.transaction() as ledger:
            lifeline = site.ledger.hold(ledger.entries.get(entry.id, entry))
        try:
            start_keeper(site, Charge(files, record, lifeline), None)
        finally:
            lifeline.close()
