"""From a workload to a checked entry and record. Nothing is booked or written here."""

import os
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard import executors
from gpuyard.access.allocation import allocation_of
from gpuyard.access.edits import check_extras
from gpuyard.backends.host import launch
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.scheduler import waiting_holder
from gpuyard.backends.interface import Change, RunOptions
from gpuyard.executors.caller import Caller
from gpuyard.executors.interface import JobSpec
from gpuyard.hardware.partitioning import may_partition
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.containers import ImageChoice
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.names import qualify
from gpuyard.model.requests import NO_GPUS, Gpus, Request, Steps
from gpuyard.model.statuses import ContainerStatus
from gpuyard.model.text import valid_unicode
from gpuyard.model.workloads import Workload
from gpuyard.node.context import NodeContext
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal
from gpuyard.placement.resolve import check_steps, resolve
from gpuyard.queueing.quotas import place_alone


class Prepared(Struct, frozen=True):
    """A job that has been checked against this host, and not yet stored."""

    record: Record
    spec: JobSpec
    inventory: Inventory
    images: tuple[ImageChoice, ...] = ()


def checked_request(
    ctx: NodeContext,
    gpus: Gpus,
    container: str,
    inventory: Inventory,
    caller_env: Mapping[str, str],
    *,
    is_local_process: bool = False,
) -> Request:
    """Resolve `gpus` on this host, within the devices that the caller's variables leave it."""
    settings = ctx.settings
    steps = Steps(
        filters=settings.filters, scores=(*settings.scores, settings.policy), bind=settings.bind
    )
    try:
        check_steps(steps)
    except InvalidField as error:
        remedy = f"{error.remedy} It comes from config.toml or GPUYARD_{error.field.upper()}."
        raise InvalidInput(f"the setting {error.cause}", remedy) from None
    request = resolve(gpus, container, inventory, steps)
    if request.overbook and not ctx.rules().of(ctx.uid).may_overbook:
        remedy = "Leave it out, or ask the administrator."
        raise InvalidField("overbook", "this server's rules forbid it", remedy)
    is_free_to_choose = request.count != 0 and not request.device_ids
    if is_free_to_choose and (
        allowed := allocation_of(caller_env, inventory, ctx.vendors, request.vendor)
    ):
        request = replace(request, device_ids=allowed.device_ids, narrowed_by=allowed.variable)
    if is_local_process and any(device.needs_container for device in inventory.walk()):
        request = replace(request, is_local_process=True)
    check_extras(gpus, inventory)
    if request.needs_hardware:
        return replace(request, may_make_partitions=may_partition(settings, ctx.uid))
    if request.whole or gpus.isolation == "none":
        return request
    return replace(
        request,
        oversubscription=settings.memory_oversubscription,
        strict_compute=gpus.strict_compute or settings.strict_compute,
    )


def new_entry(
    ctx: NodeContext,
    requests: Sequence[Request],
    inventory: Inventory,
    *,
    name: str | None,
    namespace: str | None = None,
    kind: str,
    priority: int,
    detached: bool,
) -> Entry:
    """Return a waiting entry, or refuse requests that can never fit."""
    placed = place_alone(inventory, ctx.rules(), ctx.uid, requests)
    if isinstance(placed, Refusal) and placed.permanent:
        raise placed.error()
    entry_id = os.urandom(8).hex()
    namespace = namespace or ctx.namespace
    now = time.time()
    supervised = Holder(lifeline=ctx.helper_lifeline("supervisor"), durable=True)
    return Entry(
        id=entry_id,
        # Not from the command: everyone can read the name.
        name=qualify(name, namespace) if name else _unused_name(ctx, kind, namespace),
        owner_uid=ctx.uid,
        priority=priority,
        arrived_at=now,
        requests=tuple(requests),
        holder=supervised if detached else waiting_holder(entry_id),
        passes_left=ctx.settings.max_passes,
        yields_until=now + ctx.settings.max_pass_seconds,
    )


def _unused_name(ctx: NodeContext, kind: str, namespace: str) -> str:
    while True:
        name = qualify(f"{kind}-{os.urandom(3).hex()}", namespace)
        if not JobFiles(ctx, name).exists():
            return name


def prepare(ctx: NodeContext, workload: Workload, options: RunOptions) -> Prepared:
    """Check all that can be checked, and change nothing."""
    if ctx.settings.mirror:
        from gpuyard.executors.mirror.rules import check_name

        check_name(workload)
    name = options.on or executors.default_name(ctx.settings, has_image=workload.has_image)
    caller = Caller.current(options.env).without_parents_choices()
    spec = ctx.executor(name).prepare(workload, caller, options.streams)
    prepared = prepared_from(ctx, spec, options.env, detached=options.streams.detached)
    record = replace(prepared.record, remove_when_ended=options.remove_when_ended)
    if any(each.gpus and each.gpus.isolation == "library" for _, each, _ in workload.members()):
        grants = place_together(Host(prepared.inventory), {}, record.entry.requests)
        if not isinstance(grants, Refusal):
            booked = replace(record, entry=replace(record.entry, grants=grants))
            plan = launch.plan_for(ctx, booked, spec, prepared.inventory)
            launch.refuse_unenforced(spec, plan.obstacles)
    return replace(prepared, record=record)


def prepared_from(
    ctx: NodeContext, spec: JobSpec, caller_env: Mapping[str, str], *, detached: bool
) -> Prepared:
    workload, inventory = spec.workload, ctx.inventory()
    runs_containers = ctx.executor(spec.executor).runs_containers
    requests, waiting = [], []
    for field, container, role in workload.members():
        try:
            request = checked_request(
                ctx,
                container.gpus or NO_GPUS,
                container.name,
                inventory,
                caller_env,
                is_local_process=not runs_containers,
            )
        except InvalidField as error:
            raise error.under(f"{field}.gpus") from None
        requests.append(replace(request, role=role))
        if container.image:
            waiting.append(
                ContainerStatus(name=container.name, role=role, image=container.image, id="")
            )
    entry = new_entry(
        ctx,
        [request for request in requests if request.count != 0] or requests[-1:],
        inventory,
        name=workload.name,
        namespace=workload.namespace,
        kind="job",
        priority=workload.priority,
        detached=detached,
    )
    main, grace_seconds = workload.main, workload.grace_seconds
    limit_seconds = workload.time_limit_seconds
    if any(request.count != 0 for request in requests):
        limit_seconds = ctx.rules().of(ctx.uid).time_limit_seconds(limit_seconds)
    restart = "no" if runs_containers else main.restart or workload.restart
    record = Record(
        entry=replace(
            entry,
            backend=spec.executor,
            time_limit_seconds=limit_seconds,
            may_restart=restart != "no",
        ),
        command=tuple(map(valid_unicode, (*main.program("(script)"), *main.args))),
        detached=detached,
        supervisor=entry.holder.lifeline if detached else "",
        restart=restart,
        grace_seconds=ctx.settings.grace_seconds if grace_seconds is None else grace_seconds,
        labels={key: valid_unicode(text) for key, text in workload.labels.items()},
        annotations={key: valid_unicode(text) for key, text in workload.annotations.items()},
        terms=ctx.settings.share_terms(),
        containers=tuple(waiting),
        client=entry.holder.steward,
    )
    return Prepared(record, spec, inventory)


def with_digest(ctx: NodeContext, prepared: Prepared) -> Prepared:
    place = ctx.executor(prepared.record.backend).place_of(prepared.spec)
    # Not of the images that were chosen, which depend on the cards that are free.
    asked = prepared.spec.workload.with_images({x.container: x.asked for x in prepared.images})
    return replace(prepared, record=replace(prepared.record, digest=asked.digest(place)))


def change_by(ctx: NodeContext, new: Record) -> Change:
    """Say what applying a record would do to a live workload of its name."""
    old = JobFiles(ctx, new.entry.name).load() if new.digest else None
    if old is None or old.ended:
        return "create"
    if not old.digest:
        raise InvalidField(
            "name",
            f"{new.entry.name} is {old.state}, and came from `run`, not from a file",
            "Choose another name, or stop that one first.",
        )
    return "none" if old.digest == new.digest else "replace"
