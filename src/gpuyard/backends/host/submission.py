"""From a workload to a checked entry and record. Nothing is booked or written here."""

import os
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.allocation import allocation_of, allowed_env
from gpuyard.access.edits import Edits, check_extras, edits_for
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.backends.host.scheduler import waiting_holder
from gpuyard.executors.process import plan as local
from gpuyard.hardware.partitioning import may_partition
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model import checks
from gpuyard.model.containers import ImageChoice
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.names import qualify
from gpuyard.model.requests import NO_GPUS, Gpus, Request, Steps
from gpuyard.model.statuses import ContainerStatus
from gpuyard.model.text import valid_unicode
from gpuyard.model.workloads import BACKENDS, Workload
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal
from gpuyard.placement.resolve import check_steps, resolve
from gpuyard.queueing.quotas import place_alone


class Submission(Struct, frozen=True):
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
    """A request that can never fit fails here."""
    placed = place_alone(inventory, ctx.rules(), ctx.uid, requests)
    if isinstance(placed, Refusal) and placed.permanent:
        raise placed.error()
    entry_id = os.urandom(8).hex()
    namespace = namespace or ctx.namespace
    now = time.time()
    supervised = Holder(lifeline=ctx.supervisor_lifeline, durable=True)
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
        if not os.path.exists(ctx.files.workload(name).path):
            return name


def prepare(
    ctx: NodeContext,
    workload: Workload,
    caller: local.Caller,
    *,
    detached: bool,
    remove: bool = False,
    on: str | None = None,
    stdin: bool = False,
    tty: bool = False,
) -> Submission:
    """Check all that can be checked, and change nothing."""
    caller_env, caller = caller.env, caller.without_parents_choices()
    if on is not None:
        checks.check_choice(on, "on", BACKENDS)
    if ctx.settings.mirror:
        from gpuyard.executors.mirror.rules import check_name

        check_name(workload)
    if on == "local" or not (on or any(each.image for _, each, _ in workload.members())):
        local.check(workload, caller)
        spec, backend = JobSpec(workload, caller), "local"
    else:
        from gpuyard.executors.engine.prepare import order_for

        spec, backend = order_for(ctx, workload, caller, on, stdin=stdin, tty=tty)
    submission = submission_of(ctx, spec, backend, caller_env, detached=detached, remove=remove)
    if ctx.settings.runner_images and any(
        "runner:" in x.image for x in submission.record.containers
    ):
        from gpuyard.backends.host.runner_images import resolved

        submission = resolved(ctx, submission)
    gpus, entry = workload.main.gpus, submission.record.entry
    if backend == "local" and gpus and gpus.isolation == "library":
        grants = place_together(Host(submission.inventory), {}, entry.requests)
        if not isinstance(grants, Refusal):
            record = replace(submission.record, entry=replace(entry, grants=grants))
            planned = plan_for(ctx, record, spec, submission.inventory)
            shares.refuse_if_required(gpus, planned.limiter_obstacle)
    return submission


def submission_of(
    ctx: NodeContext,
    spec: JobSpec,
    backend: str,
    caller_env: Mapping[str, str],
    *,
    detached: bool,
    remove: bool = False,
) -> Submission:
    workload, inventory = spec.workload, ctx.inventory()
    requests, waiting = [], []
    for field, container, role in workload.members():
        try:
            request = checked_request(
                ctx,
                container.gpus or NO_GPUS,
                container.name,
                inventory,
                caller_env,
                is_local_process=backend == "local",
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
    record = Record(
        entry=replace(entry, backend=backend, time_limit_seconds=limit_seconds),
        command=tuple(map(valid_unicode, (*main.program("(script)"), *main.args))),
        detached=detached,
        remove_when_ended=remove,
        grace_seconds=ctx.settings.grace_seconds if grace_seconds is None else grace_seconds,
        labels={key: valid_unicode(text) for key, text in workload.labels.items()},
        annotations={key: valid_unicode(text) for key, text in workload.annotations.items()},
        terms=ctx.settings.share_terms(),
        containers=tuple(waiting),
        client=None if detached or backend == "local" else entry.holder.steward,
    )
    return Submission(record, spec, inventory)


def with_digest(submission: Submission) -> Submission:
    spec = submission.spec
    if spec.target:
        place = spec.target["engine"]["address"]
    else:
        place = local.plan(spec.workload, spec.caller, Edits(env={})).working_dir
    # Not of the images that were chosen, which depend on the cards that are free.
    asked = spec.workload.with_images({each.container: each.asked for each in submission.images})
    return replace(submission, record=replace(submission.record, digest=asked.digest(place)))


def plan_for(
    ctx: NodeContext, record: Record, spec: JobSpec, inventory: Inventory
) -> local.LocalPlan:
    """The one plan that a dry run prints and a real run starts."""
    workload, caller, grants = spec.workload, spec.caller, record.entry.grants
    gpus = workload.containers[0].gpus or NO_GPUS
    edits = Edits(env={})
    if grants is not None:
        edits = edits_for(grants, gpus, inventory, ctx.vendors, record.terms.device_variables)
        edits = replace(edits, env=edits.env | allowed_env(record.entry.requests[0]))
    planned = local.plan(workload, caller, edits)
    share = shares.plan_share(ctx, record.entry, record.terms, grants or (), gpus, inventory)
    if not share:
        return planned
    if obstacle := shares.host_obstacle(share, shares.LOADER_SEPARATORS):
        return replace(planned, limiter_obstacle=obstacle)
    # Even if the command itself cannot load the limiter, what it starts may.
    obstacle = local.limiter_obstacle(planned, caller, share)
    planned = local.plan(workload, caller, replace(edits, share=share))
    return replace(planned, limiter_obstacle=obstacle)
