"""The fields of a gpustack-runtime plan, as data that `translation.py` reads."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.records import Record


class ContainerMountModeEnum(StrEnum):
    RWO = "ReadWriteOnce"
    ROX = "ReadOnlyMany"
    RWX = "ReadWriteMany"


class ContainerPortProtocolEnum(StrEnum):
    TCP = "TCP"
    UDP = "UDP"
    SCTP = "SCTP"


class ContainerImagePullPolicyEnum(StrEnum):
    ALWAYS = "Always"
    IF_NOT_PRESENT = "IfNotPresent"
    NEVER = "Never"


class ContainerProfileEnum(StrEnum):
    RUN = "Run"
    INIT = "Init"


class ContainerRestartPolicyEnum(StrEnum):
    ALWAYS = "Always"
    ON_FAILURE = "OnFailure"
    NEVER = "Never"


class KubernetesWorkloadServiceTypeEnum(StrEnum):
    CLUSTER_IP = "ClusterIP"
    NODE_PORT = "NodePort"
    LOAD_BALANCER = "LoadBalancer"


class KubernetesResourceInjectionPolicyEnum(StrEnum):
    AUTO = "Auto"
    ENV = "Env"
    KDP = "KDP"


class Named:
    name: str | None

    @property
    def name_rfc1123_guard(self) -> str:
        """The name that it has in a cluster."""
        from gpuyard.backends.kubernetes.naming import dns_label

        return dns_label(self.name or "")


@dataclass
class ContainerCapabilities:
    add: list[str] | None = None
    drop: list[str] | None = None


@dataclass
class ContainerSecurity:
    run_as_user: int | None = None
    run_as_group: int | None = None
    readonly_rootfs: bool = False
    privileged: bool = False
    capabilities: ContainerCapabilities | None = None


@dataclass
class ContainerExecution(ContainerSecurity):
    working_dir: str | None = None
    command: list[str] | None = None
    command_script: str | None = None
    args: list[str] | None = None


def _entry(key: str) -> property:
    return property(
        lambda resources: resources.get(key),
        lambda resources, value: resources.update({key: value}),
        lambda resources: resources.pop(key, None),
    )


class ContainerResources(dict[str, str | float | None], Record):
    """`cpu`, `memory`, and keys whose value names devices: "all", or indexes such as "0,1"."""

    cpu = _entry("cpu")
    memory = _entry("memory")


@dataclass
class ContainerEnv:
    name: str
    value: str


@dataclass
class ContainerFile:
    """A file in a container. Without content, it is the host's file of that path."""

    path: str
    mode: int = 0o644
    content: str | None = None


@dataclass
class ContainerMount:
    """A mount in a container. Without a volume, it is the host's folder of that path."""

    path: str
    mode: ContainerMountModeEnum = ContainerMountModeEnum.RWX
    volume: str | None = None
    subpath: str | None = None


@dataclass
class ContainerPort:
    internal: int
    external: int | None = None
    protocol: ContainerPortProtocolEnum = ContainerPortProtocolEnum.TCP


@dataclass
class ContainerCheckExecution:
    command: list[str]


@dataclass
class ContainerCheckTCP:
    port: int
    host: str | None = None


@dataclass
class ContainerCheckHTTP:
    port: int
    host: str | None = None
    headers: dict[str, str] | None = None
    path: str | None = None


@dataclass
class ContainerCheck:
    """A health check, with times in seconds. With `teardown`, a failure restarts the container."""

    delay: int | None
    interval: int | None
    timeout: int | None
    retries: int | None
    teardown: bool = True
    execution: ContainerCheckExecution | None = None
    tcp: ContainerCheckTCP | None = None
    http: ContainerCheckHTTP | None = None
    https: ContainerCheckHTTP | None = None


@dataclass
class Container(Named):
    image: str
    name: str
    image_pull_policy: ContainerImagePullPolicyEnum = field(
        default_factory=partial(envs.read, "DEPLOY_IMAGE_PULL_POLICY")
    )
    profile: ContainerProfileEnum = ContainerProfileEnum.RUN
    restart_policy: ContainerRestartPolicyEnum | None = None
    execution: ContainerExecution | None = None
    envs: list[ContainerEnv] | None = None
    resources: ContainerResources | None = None
    files: list[ContainerFile] | None = None
    mounts: list[ContainerMount] | None = None
    ports: list[ContainerPort] | None = None
    checks: list[ContainerCheck] | None = None


@dataclass
class WorkloadSecuritySysctl:
    name: str
    value: str


@dataclass
class WorkloadSecurity:
    run_as_user: int | None = None
    run_as_group: int | None = None
    fs_group: int | None = None
    sysctls: list[WorkloadSecuritySysctl] | None = None


@dataclass
class PlanFields(WorkloadSecurity, Record, Named):
    """The fields that every kind of plan has."""

    namespace: str | None = None
    name: str | None = None
    labels: dict[str, str] | None = None
    instance_type: str | None = None
    host_network: bool = False
    host_ipc: bool | None = None
    pid_shared: bool = False
    shm_size: int | str | None = None
    containers: list[Container] | None = None
    termination_grace_period_seconds: int = 30
