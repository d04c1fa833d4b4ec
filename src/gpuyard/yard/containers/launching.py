"""Creating and starting a booked workload: all of it, or nothing."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gpuyard.backends.engine import objects
from gpuyard.backends.engine.api import Unreachable
from gpuyard.backends.engine.deployment import Deployment
from gpuyard.backends.engine.observing import look
from gpuyard.backends.engine.pilot import Outlook, Pilot
from gpuyard.backends.engine.plan import EnginePlan
from gpuyard.ledger.entries import Holder
from gpuyard.ledger.folder import state_errors
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import EngineError, GpuyardError, StateError, StateHindered
from gpuyard.model.requests import Grant
from gpuyard.system.procfs import boot_id
from gpuyard.yard import partitions, sharing
from gpuyard.yard.containers import debris
from gpuyard.yard.containers.preparing import make_mounted_folders, plan_for
from gpuyard.yard.owner_files import DEPLOYMENT, Charge, WorkloadFiles
from gpuyard.yard.postponing import postpone
from gpuyard.yard.records import Order, Record
from gpuyard.yard.site import Site

# For a request that the engine got just before its sender was killed.
_IN_FLIGHT_SECONDS = 0.5
_CUT_SHORT = "its start was cut short"


def launch(
    site: Site,
    charge: Charge,
    order: Order,
    inventory: Inventory,
    *,
    was_accepted: bool,
    before_start: Callable[[Deployment], None] = lambda deployment: None,
) -> Record:
    """A failure leaves nothing, except of one that its owner knows as queued."""
    files = charge.files
    record = replace(
        charge.record,
        state="starting",
        started_at=time.time(),
        if_cut_short="fail" if was_accepted else "remove",
    )
    made = None
    try:
        if was_accepted and (earlier := debris.load(files)):
            objects.remove(earlier)
        plan = objects.with_new_volumes(plan_for(site, record, order, inventory))
        made = plan.deployment
        # One that was queued outlives a crash, and so must its volumes.
        _store(files, replace(made, new_volumes=()) if was_accepted else made, sync=False)
        files.save(record)
        for share in plan.shares.values():
            sharing.create(site, share, in_container=True)
        make_mounted_folders(order)
        deployment = objects.create(plan)
        grants = _with_isolation(record.entry.grants or (), order, plan, deployment)
        ids = tuple(member.id for member in deployment.members)
        address = plan.host_address or deployment.address
        holder = Holder(lifeline=record.entry.id, engine=address, containers=ids)
        entry = replace(record.entry, holder=holder, grants=grants)
        # From here on only the engine can prove that the devices are free.
        with site.ledger.transaction() as ledger:
            ledger.put(entry)
        site.ledger.keep_receipt(entry)
        if was_accepted:  # And from here on it is never tried again.
            _store(files, replace(deployment, new_volumes=()), sync=True)
            files.save(replace(record, entry=entry))
        record = replace(record, entry=entry)
        before_start(deployment)
        pilot = Pilot(deployment)
        outlook = pilot.advance()
        # Ending it is its keeper's job.
        started = reported(record, pilot, Outlook("running") if outlook.ended else outlook)
        started = replace(started, if_cut_short=None)
        if was_accepted:  # We are its keeper, and go on even if the disk is full.
            return started
        _store(files, replace(deployment, new_volumes=()), sync=True)
        files.save(started)
    except BaseException as error:
        with suppress(GpuyardError):
            _undo(site, files, record, error, made)
        raise
    return started


def _with_isolation(
    grants: tuple[Grant, ...], order: Order, plan: EnginePlan, deployment: Deployment
) -> tuple[Grant, ...]:
    for (_, container, _), member in zip(order.workload.members(), deployment.members, strict=True):
        obstacle = plan.obstacles.get(member.name)
        if member.name in plan.shares:
            from gpuyard.backends.engine.programs import limiter_obstacle

            obstacle = limiter_obstacle(deployment.api, member, plan.shares[member.name])
        sharing.refuse_if_required(container.gpus, obstacle)
        grants = sharing.with_isolation(grants, member.name, obstacle)
    return grants


def reported(record: Record, pilot: Pilot, outlook: Outlook) -> Record:
    return replace(
        record,
        state=outlook.state,
        message=outlook.message,
        hopeless=outlook.hopeless,
        boot_id=boot_id(),
        was_ready=record.was_ready or outlook.state == "running",
        containers=pilot.statuses,
        ports=record.ports if pilot.ports is None else pilot.ports,
    )


def _store(files: WorkloadFiles, deployment: Deployment, *, sync: bool) -> None:
    with state_errors(files.shown_path):
        files.write(DEPLOYMENT, msgspec.json.encode(deployment), sync=sync)


def resume_after_crash(site: Site, files: WorkloadFiles, record: Record) -> Record | None:
    """Gives the record to go on with, if it was queued and has begun. Otherwise it is undone."""
    time.sleep(_IN_FLIGHT_SECONDS)
    if record.if_cut_short == "remove":
        record = replace(
            record, entry=site.ledger.read().entries.get(record.entry.id, record.entry)
        )
    elif record.entry.holder.engine and (deployment := debris.load(files)):
        deployment.api.ping(debris.BRIEF_PING_SECONDS)
        if any(look(deployment.api, member).started_at for member in deployment.members):
            return replace(record, if_cut_short=None)
    _undo(site, files, record, InterruptedError(), None)
    return None


def _undo(
    site: Site, files: WorkloadFiles, record: Record, error: BaseException, made: Deployment | None
) -> None:
    is_answered = isinstance(error, GpuyardError) and not isinstance(error, Unreachable)
    is_blameless = isinstance(error, Unreachable | StateHindered | InterruptedError)
    if record.if_cut_short == "fail" and is_blameless and not record.entry.holder.engine:
        # The next attempt clears what this one has made.
        postpone(site, files, record, getattr(error, "cause", _CUT_SHORT))
        return
    try:
        if isinstance(error, Unreachable):
            raise error
        with suppress(StateError):
            if deployment := made or debris.load(files):
                objects.remove(deployment)
    except EngineError:
        if record.entry.holder.engine:
            return  # It may be running. The next command tries again.
        is_answered = False
    if is_answered:
        files.drop(DEPLOYMENT)
    else:
        files.discard_deployment(unsure=True)

    def end() -> None:
        if record.if_cut_short == "remove":
            files.remove()
        else:
            why = getattr(error, "cause", f"{_CUT_SHORT}, and it may have begun")
            files.finish(record, "failed", getattr(error, "exit_code", 125), why)

    site.ledger.release(record.entry.id, end)
    partitions.sweep(site)
