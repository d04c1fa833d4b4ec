"""gpustack-runtime's `deployer`, on gpuyard's `Yard`."""

from gpuyard.compat.gpustack.deployer.deployers import (
    DEPLOYERS,
    Deployer,
    DockerDeployer,
    KubernetesDeployer,
    PodmanDeployer,
    usable_deployer,
)
from gpuyard.compat.gpustack.deployer.exec import AsyncLogs, Logs
from gpuyard.compat.gpustack.deployer.plan_fields import (
    Container,
    ContainerCapabilities,
    ContainerCheck,
    ContainerCheckExecution,
    ContainerCheckHTTP,
    ContainerCheckTCP,
    ContainerEnv,
    ContainerExecution,
    ContainerFile,
    ContainerImagePullPolicyEnum,
    ContainerMount,
    ContainerMountModeEnum,
    ContainerPort,
    ContainerPortProtocolEnum,
    ContainerProfileEnum,
    ContainerResources,
    ContainerRestartPolicyEnum,
    ContainerSecurity,
    KubernetesResourceInjectionPolicyEnum,
    WorkloadSecurity,
    WorkloadSecuritySysctl,
)
from gpuyard.compat.gpustack.deployer.plans import (
    DockerWorkloadPlan,
    KubernetesWorkloadPlan,
    PodmanWorkloadPlan,
    WorkloadPlan,
)
from gpuyard.compat.gpustack.deployer.statuses import (
    DockerWorkloadStatus,
    KubernetesWorkloadStatus,
    PodmanWorkloadStatus,
    WorkloadOperationToken,
    WorkloadStatus,
    WorkloadStatusExit,
    WorkloadStatusOperation,
    WorkloadStatusStateEnum,
)
from gpuyard.compat.gpustack.deployer.streams import WorkloadExecStream
from gpuyard.compat.gpustack.errors import OperationError, UnsupportedError

__all__ = [
    "Container",
    "ContainerCapabilities",
    "ContainerCheck",
    "ContainerCheckExecution",
    "ContainerCheckHTTP",
    "ContainerCheckTCP",
    "ContainerEnv",
    "ContainerExecution",
    "ContainerFile",
    "ContainerImagePullPolicyEnum",
    "ContainerMount",
    "ContainerMountModeEnum",
    "ContainerPort",
    "ContainerPortProtocolEnum",
    "ContainerProfileEnum",
    "ContainerResources",
    "ContainerRestartPolicyEnum",
    "ContainerSecurity",
    "DockerDeployer",
    "DockerWorkloadPlan",
    "DockerWorkloadStatus",
    "KubernetesDeployer",
    "KubernetesResourceInjectionPolicyEnum",
    "KubernetesWorkloadPlan",
    "KubernetesWorkloadStatus",
    "OperationError",
    "PodmanDeployer",
    "PodmanWorkloadPlan",
    "PodmanWorkloadStatus",
    "UnsupportedError",
    "WorkloadExecStream",
    "WorkloadNamespace",
    "WorkloadOperationToken",
    "WorkloadPlan",
    "WorkloadSecurity",
    "WorkloadSecuritySysctl",
    "WorkloadStatus",
    "WorkloadStatusExit",
    "WorkloadStatusOperation",
    "WorkloadStatusStateEnum",
    "async_logs_self",
    "async_logs_workload",
    "create_workload",
    "delete_workload",
    "exec_self",
    "exec_workload",
    "get_workload",
    "inspect_self",
    "inspect_workload",
    "list_workloads",
    "logs_self",
    "logs_workload",
    "supported_list",
]
WorkloadNamespace = str


def supported_list() -> list[Deployer]:
    return [each for each in DEPLOYERS if each.is_supported()]


def create_workload(workload: WorkloadPlan) -> None:
    """Start the workload, without waiting until it is ready.

    A changed plan replaces its namesake.
    """
    usable_deployer().create(workload)


def get_workload(name: str, namespace: str | None = None) -> WorkloadStatus | None:
    return usable_deployer().get(name, namespace)


def list_workloads(
    namespace: str | None = None, labels: dict[str, str] | None = None
) -> list[WorkloadStatus]:
    return usable_deployer().list(namespace, labels)


def delete_workload(
    name: str, namespace: str | None = None, grace_period_seconds: int | None = None
) -> WorkloadStatus | None:
    """Delete the workload, and return its status from before."""
    return usable_deployer().delete(name, namespace, grace_period_seconds=grace_period_seconds)


def logs_workload(
    name: str,
    namespace: str | None = None,
    token: str | None = None,
    timestamps: bool = False,
    tail: int | None = None,
    since: int | None = None,
    follow: bool = False,
) -> Logs:
    """Return its log. `since` is in seconds of the epoch, and a negative `tail` means all."""
    return usable_deployer().logs(name, namespace, token, timestamps, tail, since, follow)


async def async_logs_workload(
    name: str,
    namespace: str | None = None,
    token: str | None = None,
    timestamps: bool = False,
    tail: int | None = None,
    since: int | None = None,
    follow: bool = False,
) -> AsyncLogs:
    from asyncio import to_thread

    deployer = await to_thread(usable_deployer)
    return await deployer.async_logs(name, namespace, token, timestamps, tail, since, follow)


def exec_workload(
    name: str,
    namespace: str | None = None,
    token: str | None = None,
    detach: bool = True,
    command: list[str] | None = None,
    args: list[str] | None = None,
) -> WorkloadExecStream | bytes:
    """Run a command and return its output, or a terminal's stream without `detach` or a command."""
    return usable_deployer().exec(name, namespace, token, detach, command, args)


def inspect_workload(name: str, namespace: str | None = None) -> str | None:
    """Return what the engine says as JSON, or the pod as YAML, with secrets masked."""
    return usable_deployer().inspect(name, namespace)


def logs_self(
    timestamps: bool = False,
    tail: int | None = None,
    since: int | None = None,
    follow: bool = False,
) -> Logs:
    return usable_deployer().endoscopic_logs(timestamps, tail, since, follow)


async def async_logs_self(
    timestamps: bool = False,
    tail: int | None = None,
    since: int | None = None,
    follow: bool = False,
) -> AsyncLogs:
    from asyncio import to_thread

    deployer = await to_thread(usable_deployer)
    return await deployer.async_endoscopic_logs(timestamps, tail, since, follow)


def exec_self(
    detach: bool = True, command: list[str] | None = None, args: list[str] | None = None
) -> WorkloadExecStream | bytes:
    return usable_deployer().endoscopic_exec(detach, command, args)


def inspect_self() -> str:
    return usable_deployer().endoscopic_inspect()
