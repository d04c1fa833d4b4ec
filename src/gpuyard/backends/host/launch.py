"""Starting a booked job through its executor: all of it, or nothing."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.access.allocation import allowed_env
from gpuyard.access.shares import Share
from gpuyard.backends.host import daemon, garbage, lifecycle, programs
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.records import Record
from gpuyard.executors.interface import Granted, Handle, JobSpec, Launch, MayHaveStarted, Plan
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError, Hindered
from gpuyard.model.requests import NO_GPUS
from gpuyard.model.statuses import Observation
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext

_HANDOVER_SECONDS = 3


def granted_to(
    ctx: NodeContext, record: Record, inventory: Inventory, by_container: dict[str, Share]
) -> Granted:
    entry, task = record.entry, None
    if record.task:
        from gpuyard.backends.host.arrays import task_of

        task = task_of(ctx, record)
    return Granted(
        id=entry.id,
        name=entry.name,
        attempt=record.attempt,
        grace_seconds=record.grace_seconds,
        grants=entry.grants,
        inventory=inventory,
        device_variables=record.terms.device_variables,
        shares=by_container,
        env=allowed_env(entry.requests[0]),
        task=task,
    )


def plan_for(ctx: NodeContext, record: Record, spec: JobSpec, inventory: Inventory) -> Plan:
    """Return the one plan that a dry run prints and a real run starts."""
    planned = {}
    for _, container, _ in spec.workload.members():
        own = [grant for grant in record.entry.grants or () if grant.container == container.name]
        gpus = container.gpus or NO_GPUS
        if share := shares.plan_share(ctx, record.entry, record.terms, own, gpus, inventory):
            planned[container.name] = share
    return ctx.executor(record.backend).plan(spec, granted_to(ctx, record, inventory, planned))


def refuse_unenforced(spec: JobSpec, obstacles: Mapping[str, str]) -> None:
    for _, container, _ in spec.workload.members():
        shares.refuse_if_required(container.gpus, obstacles.get(container.name))


def prepared(job: LockedJob, spec: JobSpec, inventory: Inventory, *, was_queued: bool) -> Plan:
    """Make a booked job's partitions and the files of its shares, and return its plan."""
    ctx = job.ctx
    try:
        entry, inventory = partitions.provide(ctx, job.record.entry, inventory)
        has_changed = programs.has_changed(job.record.script)
        job.record = replace(job.record, entry=entry, script_has_changed=has_changed)
        plan = plan_for(ctx, job.record, spec, inventory)
        for share in plan.shares.values():
            shares.create(ctx, share, in_container=ctx.executor(entry.backend).runs_containers)
    except BaseException as error:
        _undo(job, error, was_queued=was_queued)
        raise
    return plan


def start(
    job: LockedJob, spec: JobSpec, begin: Callable[[Launch], Observation], *, was_queued: bool
) -> None:
    """Start a prepared job through `begin`, and record its first state.

    A failure leaves nothing, except of a job that its owner knows as queued.
    """

    def commit(handle: Handle, obstacles: Mapping[str, str]) -> None:
        refuse_unenforced(spec, obstacles)
        lifecycle.commit(job, handle, obstacles)

    try:
        first = begin(Launch(folder=job.files, held_fds=job.lifeline.fds, commit=commit))
    except MayHaveStarted as doubt:
        if not was_queued:  # Its submitter is told that it failed, so it must not go on.
            lifecycle.call_off(job)
        hand_over(job)
        raise doubt.__cause__ or doubt from None
    except BaseException as error:
        _undo(job, error, was_queued=was_queued)
        raise
    lifecycle.publish(job, first)


def start_detached(
    job: LockedJob, spec: JobSpec, inventory: Inventory, *, was_queued: bool
) -> None:
    """Start a booked job. The caller then has to `hand_over`, unless this fails."""
    plan = prepared(job, spec, inventory, was_queued=was_queued)
    executor = job.ctx.executor(job.record.backend)
    start(job, spec, lambda launch: executor.start(plan, launch), was_queued=was_queued)


def call_helpers(job: LockedJob) -> None:
    """Have the keeper take a job that is not locked. If that fails, the next command does it."""
    with suppress(GpuyardError):
        daemon.ensure(job.ctx, "keeper")
        if job.record.entry.needs_keeper:
            daemon.ensure(job.ctx, "supervisor")  # It replaces a keeper that is killed.


def hand_over(job: LockedJob) -> None:
    """Leave a started job to the keeper."""
    job.files.unlock()
    call_helpers(job)
    if job.lifeline.claim_fds and job.record.entry.holder.engine:
        # No process of a container's can hold its claims.
        job.files.wait_until_watched()
    elif job.ctx.may_fork and job.record.detached:
        # Until then nobody could restore it, if the next command deleted the state folder.
        job.files.wait_until_watched(_HANDOVER_SECONDS)
    job.lifeline.close()


def _undo(job: LockedJob, error: BaseException, *, was_queued: bool) -> None:
    with suppress(GpuyardError):
        if was_queued and isinstance(error, Hindered) and job.record.state == "queued":
            # The next start clears whatever this one has made.
            lifecycle.postpone(job, error.cause)
            return
        job.files.discard_leftovers(unsure=True)
        if was_queued:
            why = error.cause if isinstance(error, GpuyardError) else f"gpuyard failed: {error!r}"
            exit_code = getattr(error, "exit_code", 125)
            lifecycle.finish(job, Observation("failed", why, exit_code, reason="cannot_start"))
        else:
            lifecycle.cancel(job)
        if not isinstance(error, Hindered):
            garbage.collect(job.ctx)
    job.let_go()
