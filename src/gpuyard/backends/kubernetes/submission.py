"""From a workload to its manifests, and from those to a pod."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.access.injection import NO_RUNTIME_DEVICES
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.interface import Change, Plan, Report, RunOptions, Submission, WorkloadHandle
from gpuyard.backends.kubernetes import contexts, manifests, previous_log, validate
from gpuyard.backends.kubernetes.device_requests import (
    MODES,
    Asked,
    ask,
    beside,
    by_resources,
    narrowed,
    pooled,
)
from gpuyard.backends.kubernetes.handle import PodHandle
from gpuyard.backends.kubernetes.naming import (
    HOSTNAME_LABEL,
    QUEUE_LABEL,
    WORKLOAD,
    Json,
    dns_label,
)
from gpuyard.backends.kubernetes.node_discovery import NodeDiscovery
from gpuyard.backends.kubernetes.pods import Pods
from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.clients.kube.retry import PassingFailure
from gpuyard.executors.commands import LogQuery
from gpuyard.images.names import full_name, registry_of
from gpuyard.inputs.settings import Settings
from gpuyard.model import checks
from gpuyard.model.containers import Container, ImageChoice
from gpuyard.model.errors import (
    ClusterError,
    GpuyardError,
    InvalidField,
    NeverFits,
    NoRoom,
    NotFound,
)
from gpuyard.model.names import qualify
from gpuyard.model.workloads import KUBERNETES, Workload
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name

if TYPE_CHECKING:
    from gpuyard.backends.kubernetes.job_status import OwnJob
    from gpuyard.backends.kubernetes.jobs import Jobs

_DEFAULT_REGISTRY = "docker.io"
_DECISION_SECONDS = 30
# A scheduler may count a pod for a moment after it has gone, and backs off for up to 10 s.
_HANDOVER_SECONDS = 12


@dataclass(frozen=True, kw_only=True)
class PodSubmission(Submission):
    """The manifests that a dry run prints are the very ones that a real run sends."""

    ctx: NodeContext
    options: RunOptions
    # `name` has the namespace too.
    name: str
    short_name: str
    owner: str
    place: contexts.Place
    pods: Pods
    manifests: list[Json]
    digest: str
    images: tuple[ImageChoice, ...]
    is_array: bool

    @cached_property
    def jobs(self) -> "Jobs":
        from gpuyard.backends.kubernetes.jobs import Jobs

        return Jobs(self.pods)

    @cached_property
    def namesake(self) -> "OwnPod | OwnJob | None":
        name = dns_label(self.short_name)
        return self.pods.find(name) or (self.jobs.find(name) if self.pods.has_job(name) else None)

    def remove_namesake(self) -> None:
        if isinstance(old := self.namesake, OwnPod):
            self.pods.remove(old)
        elif old:
            self.jobs.remove(old)

    def handle(self) -> WorkloadHandle:
        return PodHandle(self.pods, self.short_name)

    def change(self) -> Change:
        return _change(self, self.namesake)

    def preview(self) -> Plan:
        return _plan(self)

    def start(self, change: Change, report: Report) -> int | None:
        report.images(self.images)
        _start(self, change, report)
        streams = self.options.streams
        if streams.detached or change == "none":
            return None
        from gpuyard.backends.kubernetes import attach

        exit_code = attach.run(
            PodHandle(self.pods, self.short_name),
            stdin=streams.stdin,
            tty=streams.tty,
            remove=self.options.remove_when_ended,
            tell=report.note,
        )
        return (exit_code & 0xFF) << 8


@dataclass(frozen=True, kw_only=True)
class JobSubmission(PodSubmission):
    """An array, or a workload with retries. The command line follows it in the foreground."""

    def handle(self) -> WorkloadHandle:
        from gpuyard.backends.kubernetes.job_handle import JobHandle, RetriedHandle

        name = self.short_name
        return JobHandle(self.jobs, name) if self.is_array else RetriedHandle(self.jobs, name, 0)

    def change(self) -> Change:
        change = super().change()
        if change != "none":
            self.jobs.check(self.manifests[0])
        return change

    def start(self, change: Change, report: Report) -> None:
        report.images(self.images)
        contexts.remember(self.ctx, self.place)
        if self.namesake and change == "none":
            self.pods.complete(self.namesake, self.manifests[1:], "Job")
            return
        self.pods.check(self.manifests, replacing=self.namesake is not None)
        if change == "replace":
            report.replacing(self.name)
        self.remove_namesake()
        self.jobs.create(self.manifests)


def prepare(ctx: NodeContext, workload: Workload, options: RunOptions) -> PodSubmission:
    """Check all that can be checked, and change nothing."""
    settings, env, streams = ctx.settings, options.env, options.streams
    node, queue = options.placement.node, options.placement.queue
    selector = checks.as_mapping(options.placement.node_selector or {}, "node_selector")
    if streams.detached and (options.remove_when_ended or streams.stdin):
        problem = "in a cluster, --rm and -i need the foreground"
        raise InvalidField("detach", problem, "Leave one out.")
    is_job = bool(workload.array or workload.tasks or workload.retries)
    if is_job and options.no_wait:
        problem = "a Job makes its pods in its own time"
        raise InvalidField("no_wait", problem, "Leave it out.")
    if streams.output:
        remedy = "Leave it out, and run: gpuyard logs -f NAME > FILE"
        raise InvalidField("output", "a node keeps its pods' logs itself", remedy)
    for field, given in (("node", node), ("queue", queue)):
        if given is not None and not checks.as_text(given, field):
            raise InvalidField(field, "is empty", "Give it a value, or leave it out.")
    if queue and workload.labels.get(QUEUE_LABEL, queue) != queue:
        raise InvalidField("queue", f"differs from the label {QUEUE_LABEL}", "Keep one of the two.")
    if options.no_wait and (queue or QUEUE_LABEL in workload.labels):
        problem = "a queue admits a pod in its own time"
        raise InvalidField("no_wait", problem, "Keep one of the two.")
    if node and HOSTNAME_LABEL in selector:
        raise InvalidField("node", f"is given beside the selector {HOSTNAME_LABEL}", "Keep one.")
    mirror = None
    if settings.mirror:
        from gpuyard.backends.kubernetes.mirror import PodMirror

        mirror = PodMirror(ctx, workload.namespace or settings.namespace)
        workload, own_node = mirror.prepared(workload)
        node = node or (None if selector else own_node)
    validate.check(workload)
    workload = replace(
        workload,
        containers=_with_registry(workload.containers, settings),
        init_containers=_with_registry(workload.init_containers, settings),
    )
    place, pods = contexts.current(ctx, workload.namespace or settings.namespace)
    discovery = NodeDiscovery(
        pods.api, node, selector, is_needed=settings.cluster_devices == "auto"
    )
    written = workload
    images: tuple[ImageChoice, ...] = ()
    if settings.runner_images and any(
        "runner:" in (x.image or "") for _, x, _ in written.members()
    ):
        from gpuyard.backends.kubernetes.runner_images import resolved

        here = mirror.pod["spec"].get("nodeName") if mirror else os.uname().nodename
        workload, images = resolved(ctx, written, discovery, is_here=node == here)
    setting = manifests.Setting(
        name=workload.name or f"job-{os.urandom(3).hex()}",
        namespace=place.namespace,
        owner=user_name(ctx.uid),
        digest="",
        grace_seconds=settings.grace_seconds
        if workload.grace_seconds is None
        else workload.grace_seconds,
        asked=_asked(ctx, workload, discovery),
        passed={
            each.name: {x: env[x] for x in each.pass_env if x in env and x not in each.env}
            for _, each, _ in workload.members()
        },
        node=node,
        hostname=discovery.hostname if node else "",
        node_selector=selector,
        queue=queue,
        service_type=settings.service_type,
        login=_login(workload, settings),
        inherits_shm=any(x["mountPath"] == "/dev/shm" for x in (mirror.mounts if mirror else ())),
        stdin=streams.stdin,
        tty=streams.tty,
    )
    # Not of how devices are asked for, which may change with the cluster's nodes.
    where = [node, queue, sorted(selector.items()), setting.passed]
    where += [settings.service_type] * (settings.service_type != "ClusterIP")
    digest = written.digest(ascii(where)) if options.is_applied else ""
    planned = manifests.plan(workload, replace(setting, digest=digest))
    if mirror:
        mirror.add_to(planned[0], node)
    if is_job:
        from gpuyard.backends.kubernetes.job_manifests import as_job

        planned = as_job(workload, planned)
    return (JobSubmission if is_job else PodSubmission)(
        is_array=bool(workload.array or workload.tasks),
        ctx=ctx,
        options=options,
        name=qualify(setting.name, place.namespace),
        short_name=setting.name,
        owner=setting.owner,
        place=place,
        pods=pods,
        manifests=planned,
        digest=digest,
        images=images,
    )


def _with_registry(containers: Sequence[Container], settings: Settings) -> list[Container]:
    return [
        replace(each, image=full_name(each.image or "", settings.registry)) for each in containers
    ]


def _asked(ctx: NodeContext, workload: Workload, discovery: NodeDiscovery) -> Mapping[str, Asked]:
    mode = ctx.settings.cluster_devices
    checks.check_choice(mode, "cluster_devices", ["auto", *MODES])
    found = {}
    for field, container, _ in workload.members():
        try:
            if container.gpus and container.gpus.count != 0:
                own = ask(container.gpus, mode, discovery, ctx.vendors)
                own = beside(own, container.cluster_resources, ctx.vendors)
                found[container.name] = narrowed(own, ctx.vendors) if container.privileged else own
            elif asked := by_resources(container.cluster_resources, discovery, ctx.vendors):
                found[container.name] = asked
        except InvalidField as error:
            raise (error if error.field == "node" else error.under(f"{field}.gpus")) from None
        except NeverFits as error:
            error.container = container.name
            raise
    return pooled(found, workload.main.name, ctx.vendors)


def _login(workload: Workload, settings: Settings) -> tuple[str, str, str] | None:
    """Return the settings' login, if it is used. Those of `docker login` are not for a cluster."""
    registry = registry_of(full_name("x", settings.registry))
    is_used = any(registry_of(each.image or "") == registry for _, each, _ in workload.members())
    if not (settings.registry_user and is_used):
        return None
    return registry or _DEFAULT_REGISTRY, settings.registry_user, settings.registry_password or ""


def _change(submission: PodSubmission, old: "OwnPod | OwnJob | None") -> Change:
    if old is None:
        return "create"
    if WORKLOAD not in old.metadata.labels:
        raise InvalidField(
            "name", f"the pod {old.title} exists, and is not gpuyard's", "Choose another."
        )
    if not submission.digest or old.note().owner != submission.owner:
        name = submission.name
        remedy = f"Choose another name, or remove that one: gpuyard rm --on kubernetes {name}"
        raise InvalidField(
            "name", f"{old.note().owner} already has a workload named {name}", remedy
        )
    if old.has_ended or old.metadata.deletion_timestamp:
        return "create"
    if not (digest := old.note().digest):
        problem = f"{submission.short_name} is live, and came from `run`, not from a file"
        raise InvalidField("name", problem, "Choose another name, or stop that one first.")
    return "none" if digest == submission.digest else "replace"


def _plan(submission: PodSubmission) -> Plan:
    spec = submission.manifests[0]["spec"]
    main = spec.get("template", {"spec": spec})["spec"]["containers"][0]
    return Plan(
        backend=KUBERNETES,
        name=submission.name,
        command=(*main.get("command", ()), *main.get("args", ())),
        working_dir=main.get("workingDir", ""),
        env={each["name"]: each["value"] for each in main.get("env", ()) if "value" in each},
        simulated=False,
        state="queued",
        message="the cluster decides where and when it starts",
        reasons={},
        grants=(),
        change=submission.change(),
        tasks=spec["completions"] if submission.is_array else None,
        engine=submission.pods.api.address,
        manifests=tuple(submission.manifests),
        images=submission.images,
    )


def _start(submission: PodSubmission, change: Change, report: Report) -> None:
    ctx, pods, old = submission.ctx, submission.pods, submission.namesake
    if old and change == "none":
        contexts.remember(ctx, submission.place)
        expected = set(old.note().dependents)
        pods.complete(
            old,
            [x for x in submission.manifests[1:] if (x["kind"], x["metadata"]["name"]) in expected],
        )
        return
    _check_variables(pods, submission.manifests[0])
    if old or len(submission.manifests) > 1:
        pods.check(submission.manifests, replacing=old is not None)
    saved_log = None
    if old:
        if change == "replace":
            report.replacing(submission.name)
        saved_log = _final_log(submission, old) if isinstance(old, OwnPod) else None
        submission.remove_namesake()
    try:
        pod = pods.create(submission.manifests)
    except PassingFailure:
        contexts.remember(ctx, submission.place)  # So that `ps` finds a pod whose answer was lost.
        raise
    try:
        contexts.remember(ctx, submission.place)
        if saved_log:
            try:
                pods.complete(pod, [saved_log])
            except (ClusterError, InvalidField) as error:
                report.warning(f"the previous log of {submission.name} is not kept: {error.cause}")
        if submission.options.no_wait:
            _await_a_node(pods, pod, is_replacement=change == "replace")
    except BaseException:
        with suppress(GpuyardError):
            pods.remove(pod, 1)
        raise
    if JobFiles(ctx, ctx.key_of(submission.short_name)).exists():
        report.note(
            f"this host has a {submission.short_name} too, so reach this one with --on kubernetes"
        )


def _check_variables(pods: Pods, manifest: Json) -> None:
    """Refuse a pod that names devices by a variable that the chart's webhook would empty."""
    named = {
        (container["name"], each["name"]): each.get("value")
        for container in (
            *manifest["spec"].get("initContainers", ()),
            *manifest["spec"]["containers"],
        )
        for each in container.get("env", ())
        if each.get("value") != NO_RUNTIME_DEVICES.get(each["name"], each.get("value"))
    }
    if named and (answer := pods.as_admitted(manifest)):
        for container, variable in named:
            if answer.container(container).variables.get(variable) != named[container, variable]:
                problem = f"gpuyard's chart hides the devices that {variable} names on that node"
                raise InvalidField(
                    "cluster_devices", problem, "Leave it at auto, which books them."
                )


def _final_log(submission: PodSubmission, old: OwnPod) -> Json | None:
    """End a pod that is being replaced, and return the Secret for its log, if it has one."""
    if not any(old.observed(each.name).has_log for _, each, _ in old.members()):
        return None
    with suppress(ClusterError, NotFound):  # A node that is down has no log to give.
        if not (old.has_ended or old.metadata.deletion_timestamp):
            submission.pods.stop(old, "asked")
            submission.pods.until(old, is_gone=False)
        chunks = submission.handle().logs(LogQuery(tail=previous_log.MOST_LINES + 1))
        return previous_log.manifest(old.metadata.name, chunks)
    return None


def _await_a_node(pods: Pods, pod: OwnPod, *, is_replacement: bool) -> None:
    why = f"no scheduler placed it within {_DECISION_SECONDS} s"
    for now in filter(None, pods.follow(pod, _DECISION_SECONDS)):
        if now.spec.node_name:
            return
        scheduled = now.condition("PodScheduled")
        # Its claims come a moment after it.
        if (
            scheduled.reason in ("Unschedulable", "SchedulingGated")
            and "could not find ResourceClaim" not in scheduled.message
        ):
            why = scheduled.message
            later = pods.follow(now, _HANDOVER_SECONDS * is_replacement)
            if any(each and each.spec.node_name for each in later):
                return
            break
    raise NoRoom(
        f"no room now for {pod.note().request} ({why})", "Try again later, or let it wait."
    )
