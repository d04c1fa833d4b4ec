"""Creating and starting a booked workload: all of it, or nothing."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gpuyard.backends.host.job_store import DEPLOYMENT, Charge, WorkloadFiles
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.clients.engine.api import Unreachable
from gpuyard.executors.engine import objects
from gpuyard.executors.engine.container_state import look
from gpuyard.executors.engine.group import ContainerGroup
from gpuyard.executors.engine.plan import EnginePlan
from gpuyard.executors.engine.prepare import make_mounted_folders, plan_for
from gpuyard.executors.engine.runner import Outlook, TaskRunner
from gpuyard.ledger.entries import Holder
from gpuyard.ledger.folder import state_errors
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import EngineError, GpuyardError, StateError, StateHindered
from gpuyard.model.requests import Grant
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import boot_id
from gpuyard.yard.containers import debris
from gpuyard.yard.postponing import postpone

# For a request that the engine got just before its sender was killed.
_IN_FLIGHT_SECONDS = 0.5
_CUT_SHORT = "its start was cut short"


def launch(
    ctx: NodeContext,
    charge: Charge,
    spec: JobSpec,
    inventory: Inventory,
    *,
    was_accepted: bool,
    before_start: Callable[[ContainerGroup], None] = lambda group: None,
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
        plan = objects.with_new_volumes(plan_for(ctx, record, spec, inventory))
        made = plan.group
        # One that was queued outlives a crash, and so must its volumes.
        _store(files, replace(made, new_volumes=()) if was_accepted else made, sync=False)
        files.save(record)
        for share in plan.shares.values():
            shares.create(ctx, share, in_container=True)
        make_mounted_folders(spec)
        group = objects.create(plan)
        grants = _with_isolation(record.entry.grants or (), spec, plan, group)
        ids = tuple(member.id for member in group.members)
        address = plan.host_address or group.address
        holder = Holder(lifeline=record.entry.id, engine=address, containers=ids)
        entry = replace(record.entry, holder=holder, grants=grants)
        # From here on only the engine can prove that the devices are free.
        with ctx.ledger.transaction() as ledger:
            ledger.put(entry)
        ctx.ledger.keep_backup(entry)
        if was_accepted:  # And from here on it is never tried again.
            _store(files, replace(group, new_volumes=()), sync=True)
            files.save(replace(record, entry=entry))
        record = replace(record, entry=entry)
        before_start(group)
        runner = TaskRunner(group)
        outlook = runner.advance()
        # Ending it is its keeper's job.
        started = reported(record, runner, Outlook("running") if outlook.ended else outlook)
        started = replace(started, if_cut_short=None)
        if was_accepted:  # We are its keeper, and go on even if the disk is full.
            return started
        _store(files, replace(group, new_volumes=()), sync=True)
        files.save(started)
    except BaseException as error:
        with suppress(GpuyardError):
            _undo(ctx, files, record, error, made)
        raise
    return started


def _with_isolation(
    grants: tuple[Grant, ...], spec: JobSpec, plan: EnginePlan, group: ContainerGroup
) -> tuple[Grant, ...]:
    for (_, container, _), member in zip(spec.workload.members(), group.members, strict=True):
        obstacle = plan.obstacles.get(member.name)
        if member.name in plan.shares:
            from gpuyard.executors.engine.programs import limiter_obstacle

            obstacle = limiter_obstacle(group.api, member, plan.shares[member.name])
        shares.refuse_if_required(container.gpus, obstacle)
        grants = shares.with_isolation(grants, member.name, obstacle)
    return grants


def reported(record: Record, runner: TaskRunner, outlook: Outlook) -> Record:
    return replace(
        record,
        state=outlook.state,
        message=outlook.message,
        hopeless=outlook.hopeless,
        boot_id=boot_id(),
        was_ready=record.was_ready or outlook.state == "running",
        containers=runner.statuses,
        ports=record.ports if runner.ports is None else runner.ports,
    )


def _store(files: WorkloadFiles, group: ContainerGroup, *, sync: bool) -> None:
    with state_errors(files.shown_path):
        files.write(DEPLOYMENT, msgspec.json.encode(group), sync=sync)


def resume_after_crash(ctx: NodeContext, files: WorkloadFiles, record: Record) -> Record | None:
    """Gives the record to go on with, if it was queued and has begun. Otherwise it is undone."""
    time.sleep(_IN_FLIGHT_SECONDS)
    if record.if_cut_short == "remove":
        record = replace(record, entry=ctx.ledger.read().entries.get(record.entry.id, record.entry))
    elif record.entry.holder.engine and (group := debris.load(files)):
        group.api.ping(debris.BRIEF_PING_SECONDS)
        if any(look(group.api, member).started_at for member in group.members):
            return replace(record, if_cut_short=None)
    _undo(ctx, files, record, InterruptedError(), None)
    return None


def _undo(
    ctx: NodeContext,
    files: WorkloadFiles,
    record: Record,
    error: BaseException,
    made: ContainerGroup | None,
) -> None:
    is_answered = isinstance(error, GpuyardError) and not isinstance(error, Unreachable)
    is_blameless = isinstance(error, Unreachable | StateHindered | InterruptedError)
    if record.if_cut_short == "fail" and is_blameless and not record.entry.holder.engine:
        # The next attempt clears what this one has made.
        postpone(ctx, files, record, getattr(error, "cause", _CUT_SHORT))
        return
    try:
        if isinstance(error, Unreachable):
            raise error
        with suppress(StateError):
            if group := made or debris.load(files):
                objects.remove(group)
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

    ctx.ledger.release(record.entry.id, end)
    partitions.sweep(ctx)
