"""A status in gpustack-runtime's shape."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum

from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.deployer import names
from gpuyard.compat.gpustack.deployer.plan_fields import Named
from gpuyard.compat.gpustack.records import Record
from gpuyard.model.names import DEFAULT_NAMESPACE
from gpuyard.model.statuses import ContainerStatus, Status
from gpuyard.model.workloads import KUBERNETES

WorkloadOperationToken = str


class WorkloadStatusStateEnum(StrEnum):
    UNKNOWN = "Unknown"
    PENDING = "Pending"
    INITIALIZING = "Initializing"
    RUNNING = "Running"
    UNHEALTHY = "Unhealthy"
    FAILED = "Failed"
    INACTIVE = "Inactive"


@dataclass
class WorkloadStatusOperation(Record, Named):
    name: str
    token: WorkloadOperationToken


@dataclass
class WorkloadStatusExit(Record):
    """A container's end. `exit_code` is None for one that is kept from starting."""

    name: str
    token: WorkloadOperationToken
    exit_code: int | None = None
    reason: str = ""
    message: str = ""
    started_at: str = ""
    finished_at: str = ""
    restart_count: int = 0


@dataclass
class WorkloadStatus(Record):
    name: str
    created_at: str
    namespace: str | None = None
    labels: dict[str, str] | None = field(default_factory=dict)
    annotations: dict[str, str] | None = field(default_factory=dict)
    state_message: str = ""
    executable: list[WorkloadStatusOperation] | None = field(default_factory=list)
    loggable: list[WorkloadStatusOperation] | None = field(default_factory=list)
    exits: list[WorkloadStatusExit] | None = field(default_factory=list)
    state: WorkloadStatusStateEnum = WorkloadStatusStateEnum.UNKNOWN


class DockerWorkloadStatus(WorkloadStatus):
    pass


class PodmanWorkloadStatus(WorkloadStatus):
    pass


class KubernetesWorkloadStatus(WorkloadStatus):
    pass


_STATES = {
    "queued": "Pending",
    "starting": "Initializing",
    "running": "Running",
    "unhealthy": "Unhealthy",
    "failed": "Failed",
    "succeeded": "Inactive",
    "stopped": "Inactive",
}
_KINDS = {KUBERNETES: KubernetesWorkloadStatus, "podman": PodmanWorkloadStatus}


def token_of(container: ContainerStatus, status: Status) -> str:
    return container.name if status.backend == KUBERNETES else container.id or container.name


def labels_of(status: Status) -> dict[str, str]:
    """Return its labels with the values that the caller gave."""
    originals = names.recorded(status.annotations)
    return {key: originals.get(value, value) for key, value in status.labels.items()}


def translated(status: Status) -> WorkloadStatus:
    originals = names.recorded(status.annotations)

    def original(name: str) -> str:
        return originals.get(name, name)

    def operation(container: ContainerStatus) -> WorkloadStatusOperation:
        return WorkloadStatusOperation(original(container.name), token_of(container, status))

    def shown(given: dict[str, str]) -> dict[str, str]:
        own = f"{envs.read('DEPLOY_LABEL_PREFIX')}/"
        return {key: value for key, value in given.items() if not key.startswith(own)}

    has_namespace = status.backend == KUBERNETES or status.namespace != DEFAULT_NAMESPACE
    return _KINDS.get(status.backend, DockerWorkloadStatus)(
        name=original(status.name),
        created_at=_time(status.submitted_at),
        namespace=status.namespace if has_namespace else None,
        labels=shown(labels_of(status)),
        annotations=shown(status.annotations),
        state_message=status.message,
        executable=[operation(each) for each in status.containers if each.role != "init"],
        loggable=list(map(operation, status.containers)),
        exits=[
            _exit(original(each.name), each, status)
            for each in status.containers
            if each.exit_code is not None or (each.state == "waiting" and each.message)
        ],
        state=WorkloadStatusStateEnum(_state(status)),
    )


def _lacks_image(status: Status) -> bool:
    return status.state == "starting" and status.message.startswith("cannot pull ")


def _state(status: Status) -> str:
    states = {each.state for each in status.containers}
    if _lacks_image(status):  # A kubelet goes on trying, but callers should not go on waiting.
        return "Failed"
    if status.state == "starting" and states <= {"waiting"}:
        return "Pending"
    return "Inactive" if "paused" in states else _STATES[status.state]


def _exit(name: str, container: ContainerStatus, status: Status) -> WorkloadStatusExit:
    reason = "OOMKilled" if container.oom_killed else "Error" if container.exit_code else ""
    if container.exit_code is None and _lacks_image(status):
        reason = "ErrImagePull"
    return WorkloadStatusExit(
        name=name,
        token=token_of(container, status),
        exit_code=container.exit_code,
        reason=reason,
        message=container.message,
        started_at=_time(container.started_at),
        finished_at=_time(container.ended_at),
        restart_count=container.restarts,
    )


def _time(moment: datetime | None) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ") if moment else ""
