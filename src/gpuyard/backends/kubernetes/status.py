"""A pod as a workload's status. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import field
from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations, claims
from gpuyard.backends.kubernetes.naming import (
    DRA_DRIVER,
    OWN_PREFIX,
    QUEUE_LABEL,
    STOPPED,
    Note,
    dra_device_id,
    dra_device_name,
    is_mig,
)
from gpuyard.backends.kubernetes.pooling import as_used, pool_of
from gpuyard.backends.kubernetes.usage import usage_of, used_grants
from gpuyard.clients.kube.objects import Pod, PodStatus, Wire
from gpuyard.executors.engine.failures import start_failure
from gpuyard.model.errors import CannotStart, InvalidField
from gpuyard.model.requests import Grant, Role
from gpuyard.model.statuses import (
    CUT_SHORT_EXIT_CODE,
    ContainerStatus,
    Observation,
    Reason,
    Status,
    overdue,
)
from gpuyard.model.usage import GrantUsage, advice_for
from gpuyard.model.workloads import KUBERNETES

_NO_IMAGE = ("ErrImageNeverPull", "InvalidImageName")
_REFUSED = "(?i)not found|unknown|denied|unauthorized|forbidden"
# What kube-scheduler adds to nearly every refusal: that two ways to make room have not worked.
_NO_NEWS = r" no new claims to deallocate,?| preemption: 0/\d+ nodes are available:.*"
_SETTLING_SECONDS = 60
# Fewer than on a host, since the kubelet pauses 10 s before the third try and 20 s before the next.
_CRASH_LOOP_FAILURES = 3
_USUAL_WAITS = ("", "ContainerCreating", "PodInitializing")
# It repeats the pod's variables.
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class _Phase(Wire, kw_only=True):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _State(Wire, kw_only=True):
    waiting: _Phase | None = None
    running: _Phase | None = None
    terminated: _Phase | None = None


class Observed(Wire, kw_only=True):
    name: str = ""
    container_id: str = field(default="", name="containerID")
    state: _State = field(default_factory=_State)
    last_state: _State = field(default_factory=_State)
    ready: bool = False
    restart_count: int = 0

    @property
    def latest_end(self) -> _Phase | None:
        """A container that never ran is given an end too, when its pod is rejected or stopped."""
        ended = self.state.terminated or self.last_state.terminated
        return ended if ended and ended.reason != "ContainerStatusUnknown" else None

    @property
    def has_log(self) -> bool:
        return bool(self.state.running or self.latest_end)


class _Condition(Wire, kw_only=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class _FullStatus(PodStatus, kw_only=True):
    message: str = ""
    conditions: list[_Condition] = []
    container_statuses: list[Observed] = []
    init_container_statuses: list[Observed] = []


class OwnPod(Pod, kw_only=True):
    status: _FullStatus = field(default_factory=_FullStatus)

    def note(self) -> Note:
        return Note.on(self)

    def observed(self, name: str) -> Observed:
        every = (*self.status.init_container_statuses, *self.status.container_statuses)
        return next((each for each in every if each.name == name), Observed())

    def condition(self, kind: str) -> _Condition:
        return next((each for each in self.status.conditions if each.type == kind), _Condition())

    def lasting_failure(self) -> str:
        """Return why a container cannot be made, unless the next try may well succeed."""
        moments = (self.condition(x).last_transition_time for x in ("PodScheduled", "Initialized"))
        since = max(filter(None, moments), default=datetime.now(UTC))
        # Its Secrets and ConfigMaps come a moment after it.
        is_settled = (datetime.now(UTC) - since).total_seconds() > _SETTLING_SECONDS
        for _, container, _ in self.members():
            waiting = self.observed(container.name).state.waiting or _Phase()
            is_refused = waiting.reason == "ImagePullBackOff" and re.search(
                _REFUSED, waiting.message
            )
            if waiting.reason in _NO_IMAGE or (
                is_refused and (is_settled or not self.spec.image_pull_secrets)
            ):
                return f"cannot pull {container.image}: {waiting.message or waiting.reason}"
            if waiting.reason == "CreateContainerConfigError" and is_settled:
                return f"cannot make container {container.name}: {waiting.message}"
        return ""

    def start_failure(self) -> CannotStart | None:
        for _, container, _ in self.members():
            if (ended := self.observed(container.name).latest_end) and ended.reason == "StartError":
                return start_failure(" ".join(ended.message.split()), f"container {container.name}")
        return None


def _container(pod: OwnPod, own_name: str, image: str, name: str, role: Role) -> ContainerStatus:
    seen = pod.observed(own_name)
    ended, waiting = seen.latest_end, seen.state.waiting
    status = ContainerStatus(
        name=name,
        role=role,
        image=image,
        id=seen.container_id.partition("//")[2],
        ready=seen.ready and bool(seen.state.running),
        restarts=seen.restart_count,
    )
    if waiting and waiting.reason not in (*_USUAL_WAITS, "CrashLoopBackOff"):
        status = replace(status, message=f"{waiting.reason}: {waiting.message}".rstrip(": "))
    if ended:
        failure = start_failure(ended.message, "it") if ended.reason == "StartError" else None
        policy = "Always" if role == "sidecar" else pod.spec.restart_policy
        restarts = (policy == "Always" and role != "init") or (
            policy != "Never" and ended.exit_code
        )
        status = replace(
            status,
            state="restarting" if restarts and not pod.has_ended else "exited",
            exit_code=failure.exit_code if failure else ended.exit_code,
            oom_killed=ended.reason == "OOMKilled",
            message=failure.cause if failure else status.message,
            started_at=None if failure else ended.started_at,
            ended_at=ended.finished_at,
        )
    if seen.state.running:
        return replace(status, state="running", started_at=seen.state.running.started_at)
    return status


def _describe_exit(each: ContainerStatus) -> str:
    title = f"{'init ' * (each.role == 'init')}container {each.name}"
    if each.oom_killed:
        return f"{title} ran out of memory and was killed (status {each.exit_code})"
    return f"{title} exited with status {each.exit_code}" + f": {each.message}" * bool(each.message)


def first_failure(containers: tuple[ContainerStatus, ...]) -> ContainerStatus | None:
    failed = [x for x in containers if x.role != "sidecar" and x.state == "exited" and x.exit_code]
    return min(
        failed,
        key=lambda x: (x.ended_at or datetime.now(UTC), x.exit_code in (137, 143)),
        default=None,
    )


def _ended(pod: OwnPod, containers: tuple[ContainerStatus, ...]) -> Observation:
    failure, mains = first_failure(containers), [each for each in containers if each.role == "main"]
    exit_code = failure.exit_code if failure else mains[0].exit_code
    how = pod.metadata.annotations.get(STOPPED)
    if how == "asked":
        return Observation("stopped", "", exit_code, "requested")
    if not how and pod.status.reason == "DeadlineExceeded" and pod.spec.active_deadline_seconds:
        return overdue(pod.spec.active_deadline_seconds)
    # A program that saves its work at SIGTERM exits with 0, but has not finished.
    if (disruption := pod.condition("DisruptionTarget")).status == "True":
        cut_short = CUT_SHORT_EXIT_CODE if exit_code == 0 else exit_code
        return Observation(
            "failed", f"{disruption.reason}: {disruption.message}", cut_short, "shutdown"
        )
    if pod.status.phase == "Succeeded" or (how and not failure):
        return Observation("succeeded", "", 0)
    theirs = "" if how else ": ".join(filter(None, [pod.status.reason, pod.status.message]))
    if not (theirs or failure) and exit_code == 0:  # Only an injected container has failed.
        return Observation("succeeded", "", 0)
    message = theirs or (_describe_exit(failure) if failure else "its pod failed")
    reason: Reason = "out_of_memory" if failure and failure.oom_killed else "error"
    return Observation(
        "failed", message, CUT_SHORT_EXIT_CODE if exit_code == 0 else exit_code, reason
    )


def _live(pod: OwnPod, containers: tuple[ContainerStatus, ...]) -> Observation:
    if not pod.spec.node_name:
        scheduled, queue = pod.condition("PodScheduled"), pod.metadata.labels.get(QUEUE_LABEL)
        if pod.spec.scheduling_gates:
            gates = ", ".join(gate.name for gate in pod.spec.scheduling_gates)
            return Observation("queued", f"held by {gates}" + f", in queue {queue}" * bool(queue))
        return Observation("queued", re.sub(_NO_NEWS, "", scheduled.message))
    for each in containers:
        if each.state == "restarting" and (each.exit_code or each.restarts):
            message = f"crash loop: {_describe_exit(each)}; restarts: {each.restarts}"
            is_lasting = each.restarts + 1 >= _CRASH_LOOP_FAILURES
            return Observation(
                "unhealthy", message, reason="crash_loop" if is_lasting else "restarting"
            )
    if failure := first_failure(containers):
        return Observation("unhealthy", _describe_exit(failure))
    lasting = [each for each in containers if each.role != "init" and each.state != "exited"]
    if all(each.state == "exited" for each in containers if each.role == "main"):
        others = any(pod.observed(each.name).state.running for each in pod.spec.containers)
        return Observation(
            "running", "it has ended, but an injected container keeps its pod" * others
        )
    if not (late := next((each for each in lasting if not each.ready), None)):
        return Observation("running", "")
    message = pod.lasting_failure() or next(
        (each.message for each in containers if each.message), ""
    )
    changed_at = pod.condition("Ready").last_transition_time
    if late.state == "running" and changed_at and late.started_at and changed_at > late.started_at:
        return Observation("unhealthy", f"container {late.name} is no longer ready")
    return Observation("starting", message, reason="cannot_start" if pod.lasting_failure() else "")


def _grants(pod: OwnPod, note: Note, by_name: Mapping[str, claims.Claim]) -> Iterator[Grant]:
    found: list[Grant] = []
    with suppress(InvalidField):
        found += as_used(annotations.grants_of(pod) or (), pool_of(pod.metadata.annotations))
    for _, container, role in pod.members():
        for claim in filter(None, (by_name.get(name) for name, _ in pod.claims_of(container))):
            for result in claim.results:
                holding = annotations.Holding(whole=True)
                if claim.is_share(result):
                    memory_bytes, percent = map(result.consumed, (claims.MEMORY, claims.COMPUTE))
                    holding = annotations.Holding(
                        memory_bytes=memory_bytes, compute_percent=percent
                    )
                device_id = (
                    dra_device_id(result.device) if result.driver == DRA_DRIVER else result.device
                )
                found.append(holding.as_grant(device_id, container.name, role))
    for grant in found or used_grants(pod):
        name, role = note.containers.get(grant.container, (grant.container, grant.role))
        grant = replace(
            grant,
            container=name,
            role=role,
            device_label=f"{pod.spec.node_name}:{grant.device_id[4:12]}",
        )
        if not grant.whole:
            grant = replace(grant, isolation="library", isolation_note="for programs with glibc")
        is_partition = grant.card_id != grant.device_id or is_mig(grant.device_id)
        yield replace(grant, isolation="hardware") if is_partition else grant


def _usage(pod: OwnPod, note: Note, grants: Sequence[Grant]) -> Iterator[GrantUsage]:
    """Yield the agent's figures, under the names that the grants have. DRA respells an id."""
    ids = {dra_device_name(grant.device_id): grant.device_id for grant in grants}
    for usage in (each for each in usage_of(pod) if each.container in note.containers):
        device_id = ids.get(dra_device_name(usage.device_id), usage.device_id)
        yield replace(usage, container=note.containers[usage.container][0], device_id=device_id)


def status_of(pod: OwnPod, note: Note, claims_by_name: Mapping[str, claims.Claim]) -> Status:
    images = {container.name: container.image for _, container, _ in pod.members()}
    containers = tuple(
        _container(pod, own, images.get(own, ""), *known) for own, known in note.containers.items()
    )
    seen = _ended(pod, containers) if pod.has_ended else _live(pod, containers)
    message = seen.message
    meta, hidden = pod.metadata, (*note.hidden, _LAST_APPLIED)
    if not pod.has_ended and (meta.deletion_timestamp or STOPPED in meta.annotations):
        message = "it is being stopped"
    ends = (each.ended_at for each in containers if each.ended_at)
    submitted_at = datetime.fromisoformat(meta.creation_timestamp or "")
    grants = tuple(_grants(pod, note, claims_by_name))
    usage = tuple(_usage(pod, note, grants))
    return Status(
        name=note.name,
        namespace=meta.namespace,
        backend=KUBERNETES,
        node=pod.spec.node_name or None,
        state=seen.state,
        reason=seen.reason,
        message=message,
        exit_code=seen.exit_code,
        grants=grants,
        usage=usage,
        advice=advice_for(grants, usage, succeeded=seen.state == "succeeded"),
        owner=note.owner,
        request=note.request,
        # Stopping a pod shortens its deadline.
        time_limit_seconds=None
        if STOPPED in meta.annotations
        else pod.spec.active_deadline_seconds,
        command=note.command,
        ports=note.ports,
        restarts=sum(each.restarts for each in containers),
        containers=containers,
        labels={k: v for k, v in meta.labels.items() if not k.startswith(OWN_PREFIX)},
        annotations={
            k: v
            for k, v in meta.annotations.items()
            if not k.startswith(OWN_PREFIX) and k not in hidden
        },
        submitted_at=submitted_at,
        started_at=min((each.started_at for each in containers if each.started_at), default=None),
        ended_at=max(ends, default=submitted_at) if pod.has_ended else None,
    )
