"""From a workload to a checked entry and record. Nothing is booked or written here."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from gpuyard import executors
from gpuyard.access.allocation import allocation_of
from gpuyard.access.edits import check_extras
from gpuyard.backends.host import launch, programs
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.records import ArrayTerms, Record
from gpuyard.backends.host.scheduler import host_capacity
from gpuyard.backends.host.waiting import waiting_holder
from gpuyard.backends.interface import Change, RunOptions
from gpuyard.executors.caller import Caller
from gpuyard.executors.interface import JobSpec
from gpuyard.hardware.partitioning import may_partition
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.containers import ImageChoice
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.names import qualify
from gpuyard.model.parts import parse_millicores
from gpuyard.model.requests import NO_GPUS, Gpus, Request, Steps
from gpuyard.model.statuses import ContainerStatus, TaskCounts
from gpuyard.model.text import valid_unicode
from gpuyard.model.units import format_bytes, parse_bytes
from gpuyard.model.workloads import Workload, parse_time_limit
from gpuyard.node.context import NodeContext
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal
from gpuyard.placement.resolve import check_steps, resolve
from gpuyard.queueing.quotas import place_alone

if TYPE_CHECKING:
    from gpuyard.backends.host.hooks import Hook


class Prepared(Struct, frozen=True):
    """A job that has been checked against this host, and not yet stored."""

    record: Record
    spec: JobSpec
    inventory: Inventory
    images: tuple[ImageChoice, ...] = ()
    # An array's texts and the hook, which are stored apart from the spec.
    texts: Sequence[str] = ()
    hook: "Hook | None" = None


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
    check_overbooking(ctx, [request])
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
    stem: str,
    priority: int,
    detached: bool,
    preemptible: bool = False,
) -> Entry:
    """Return a waiting entry, or refuse requests that can never fit."""
    check_priority(ctx, priority)
    check_can_fit(ctx, inventory, requests, preemptible=preemptible)
    entry_id = os.urandom(8).hex()
    namespace = namespace or ctx.namespace
    supervised = Holder(lifeline=ctx.helper_lifeline("supervisor"), durable=True)
    return Entry(
        id=entry_id,
        name=qualify(name, namespace) if name else _unused_name(ctx, stem, namespace),
        owner_uid=ctx.uid,
        priority=priority,
        arrived_at=time.time(),
        requests=tuple(requests),
        holder=supervised if detached else waiting_holder(entry_id),
        preemptible=preemptible,
    )


def check_can_fit(
    ctx: NodeContext, inventory: Inventory, requests: Sequence[Request], *, preemptible: bool
) -> None:
    placed = place_alone(inventory, ctx.rules(), ctx.uid, requests, preemptible=preemptible)
    if isinstance(placed, Refusal) and placed.permanent:
        raise placed.error()


def check_overbooking(ctx: NodeContext, requests: Sequence[Request]) -> None:
    if any(each.overbook for each in requests) and not ctx.rules().of(ctx.uid).may_overbook:
        remedy = "Leave it out, or ask the administrator."
        raise InvalidField("overbook", "this server's rules forbid it", remedy)


def check_priority(ctx: NodeContext, priority: int) -> None:
    most = ctx.rules().of(ctx.uid).max_priority
    # The default is always possible, or a negative limit would refuse a plain `run`.
    if most is not None and priority > max(most, 0):
        problem = f"is more than the {max(most, 0)} that you may have"
        raise InvalidField("priority", problem, "Lower it, or ask the administrator.")


def allowed_time_limit(
    ctx: NodeContext, asked: str | None, requests: Sequence[Request]
) -> float | None:
    """Return the time limit in seconds under the rules, which leave work with no device alone."""
    seconds = None if asked is None else parse_time_limit(asked)
    if all(request.count == 0 for request in requests):
        return seconds
    is_unlimited = asked is not None and seconds is None
    return ctx.rules().of(ctx.uid).time_limit_seconds(math.inf if is_unlimited else seconds)


def _unused_name(ctx: NodeContext, stem: str, namespace: str) -> str:
    while True:
        name = qualify(f"{stem}-{os.urandom(3).hex()}", namespace)
        if not JobFiles(ctx, name).exists():
            return name


def prepare(ctx: NodeContext, workload: Workload, options: RunOptions) -> Prepared:
    """Check all that can be checked, and change nothing."""
    if ctx.settings.mirror:
        from gpuyard.executors.mirror.rules import check_name

        check_name(workload)
    name = options.on or executors.default_name(ctx.settings, has_image=workload.has_image)
    caller = Caller.current(options.env).without_parents_choices()
    streams, texts = options.streams, workload.tasks
    if not streams.detached and (field := workload.needs_detaching()):
        raise InvalidField(field, "is only for a detached job", "Add --detach.")
    if options.no_wait and (workload.after or workload.after_any):
        raise InvalidField("no_wait", "is given beside a dependency", "Keep one of them.")
    if texts:
        workload = replace(workload, tasks=(), array=f"0-{len(texts) - 1}")
    spec = ctx.executor(name).prepare(workload, caller, streams)
    prepared = prepared_from(ctx, spec, options.env, detached=streams.detached)
    record = replace(
        prepared.record,
        remove_when_ended=options.remove_when_ended,
        has_texts=bool(texts),
        output=streams.output and valid_unicode(os.path.join(caller.working_dir, streams.output)),
    )
    if command := ctx.settings.on_end if workload.on_end is None else workload.on_end:
        from gpuyard.backends.host.hooks import hook_for

        prepared = replace(prepared, hook=hook_for(command, caller))
        record = replace(record, has_hook=True, entry=replace(record.entry, may_restart=True))
    if workload.after or workload.after_any:
        from gpuyard.backends.host import dependencies

        needs = dependencies.resolve(ctx, workload, record.entry.name)
        record = replace(record, needs=needs, entry=replace(record.entry, dependencies=len(needs)))
    if any(each.gpus and each.gpus.isolation == "library" for _, each, _ in workload.members()):
        grants = place_together(Host(prepared.inventory), {}, record.entry.requests)
        if not isinstance(grants, Refusal):
            booked = replace(record, entry=replace(record.entry, grants=grants))
            plan = launch.plan_for(ctx, booked, spec, prepared.inventory)
            launch.refuse_unenforced(spec, plan.obstacles)
    return replace(prepared, record=record, texts=texts)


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
        stem=programs.stem_of(workload.main),
        priority=workload.priority,
        detached=detached,
        preemptible=workload.preemptible,
    )
    main, grace_seconds = workload.main, workload.grace_seconds
    grace_seconds = ctx.settings.grace_seconds if grace_seconds is None else grace_seconds
    restart = "no" if runs_containers else main.restart or workload.restart
    entry = replace(
        _with_host_resources(entry, workload, are_limits=runs_containers),
        backend=spec.executor,
        time_limit_seconds=allowed_time_limit(ctx, workload.time_limit, requests),
        notice_seconds=grace_seconds,
        may_restart=restart != "no" or workload.retries > 0,
    )
    if workload.preemptible:
        from gpuyard.model.signals import LONGEST_NOTICE_SECONDS, notice_seconds

        seconds = notice_seconds(workload.warn_signal, grace_seconds)
        entry = replace(entry, notice_seconds=seconds + min(grace_seconds, LONGEST_NOTICE_SECONDS))
    array = None
    if ids := workload.task_ids():
        array = ArrayTerms(ids=workload.array or "", max_failures=workload.max_failures)
        counts = TaskCounts(queued=len(ids))
        entry = replace(entry, tasks_left=len(ids), tasks=counts, max_parallel=ids.max_parallel)
    working_dir = script = None
    if not runs_containers:
        working_dir = os.path.normpath(
            os.path.join(spec.caller.working_dir, main.working_dir or "")
        )
        if path := programs.script_in([*main.command, *main.args]):
            script = programs.stamp_of(os.path.join(working_dir, path))
    record = Record(
        entry=entry,
        command=tuple(map(valid_unicode, (*main.program("(script)"), *main.args))),
        detached=detached,
        supervisor=entry.holder.lifeline if detached else "",
        restart=restart,
        retries=workload.retries,
        retries_left=workload.retries,
        grace_seconds=grace_seconds,
        warn_signal=workload.warn_signal,
        array=array,
        working_dir=working_dir and valid_unicode(working_dir),
        script=script,
        labels={key: valid_unicode(text) for key, text in workload.labels.items()},
        annotations={key: valid_unicode(text) for key, text in workload.annotations.items()},
        terms=ctx.settings.share_terms(),
        containers=tuple(waiting),
        client=entry.holder.steward,
    )
    return Prepared(record, spec, inventory)


def _with_host_resources(entry: Entry, workload: Workload, *, are_limits: bool) -> Entry:
    """Book the CPUs and RAM that the lasting containers name. A limit may exceed the host."""
    lasting = [container for _, container, role in workload.members() if role != "init"]
    millicores = sum(parse_millicores(each.cpus) for each in lasting if each.cpus)
    memory_bytes = sum(parse_bytes(each.memory, "memory") for each in lasting if each.memory)
    most = host_capacity()
    if millicores > most.millicores and not are_limits:
        problem = f"this host has only {most.millicores // 1000}"
        raise InvalidField("containers[0].cpus", problem, "Ask for fewer.")
    if memory_bytes > most.memory_bytes and not are_limits:
        problem = f"this host has only {format_bytes(most.memory_bytes, round_down=True)} of RAM"
        raise InvalidField("containers[0].memory", problem, "For GPU memory, write --gpu-memory.")
    return replace(
        entry,
        millicores=min(millicores, most.millicores),
        memory_bytes=min(memory_bytes, most.memory_bytes),
    )


def with_digest(ctx: NodeContext, prepared: Prepared) -> Prepared:
    return replace(prepared, record=replace(prepared.record, digest=_digest(ctx, prepared)))


def _digest(ctx: NodeContext, prepared: Prepared, **other_fields: object) -> str:
    place = ctx.executor(prepared.record.backend).place_of(prepared.spec)
    # Not of the images that were chosen, which depend on the cards that are free.
    asked = prepared.spec.workload.with_images({x.container: x.asked for x in prepared.images})
    if prepared.texts:
        asked = replace(asked, array=None, tasks=prepared.texts)
    return replace(asked, **other_fields).digest(place)


def change_by(ctx: NodeContext, prepared: Prepared) -> Change:
    """Say what applying a workload would do to a live one of its name."""
    new, files = prepared.record.entry, JobFiles(ctx, prepared.record.entry.name)
    old = files.load() if prepared.record.digest else None
    if old is None or old.ended:
        return "create"
    if not old.digest:
        raise InvalidField(
            "name",
            f"{new.name} is {old.state}, and came from `run`, not from a file",
            "Choose another name, or stop that one first.",
        )
    first = files.load_description() or {}
    terms = {"priority": first.get("priority", 0), "time_limit": first.get("time_limit")}
    if old.digest != _digest(ctx, prepared, **terms):
        return "replace"
    # An equal file changes nothing, even if the rules' default time limit has changed since.
    if old.digest == prepared.record.digest and not files.load_changes():
        return "none"
    is_same = (old.entry.priority, old.entry.time_limit_seconds) == (
        new.priority,
        new.time_limit_seconds,
    )
    return "none" if is_same else "update"
