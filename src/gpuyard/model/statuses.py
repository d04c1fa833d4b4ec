"""A workload as it is reported back."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from gpuyard.model.names import DEFAULT_NAMESPACE, join
from gpuyard.model.parts import Port
from gpuyard.model.requests import Grant, Role
from gpuyard.model.units import format_duration
from gpuyard.model.usage import GrantUsage

State = Literal["queued", "starting", "running", "unhealthy", "succeeded", "failed", "stopped"]
ENDED_STATES = ("succeeded", "failed", "stopped")
# How the message of a workload that passed its grant or its time limit begins.
EVICTED = "stopped for being "
# As timeout(1) gives.
OVERDUE_EXIT_CODE = 124


def overdue_message(time_limit_seconds: float) -> str:
    return f"{EVICTED}over its time limit of {format_duration(time_limit_seconds)}"


class ContainerStatus(Struct, frozen=True, kw_only=True):
    """`exit_code`, `oom_killed` and `ended_at` are of the latest attempt that has ended."""

    name: str
    role: Role
    image: str
    id: str
    state: Literal["waiting", "running", "restarting", "paused", "exited"] = "waiting"
    ready: bool = False
    restarts: int = 0
    exit_code: int | None = None
    oom_killed: bool = False
    message: str = ""
    started_at: datetime | None = None
    ended_at: datetime | None = None


class Status(Struct, frozen=True, kw_only=True):
    """A workload now. Of another user's, only what the ledger holds is known."""

    name: str
    state: State
    message: str = ""
    exit_code: int | None = None
    grants: tuple[Grant, ...] = ()
    # What it has used of them so far, and what to ask for next time. Only its owner has these.
    usage: tuple[GrantUsage, ...] = ()
    advice: str = ""
    namespace: str = DEFAULT_NAMESPACE
    backend: str = "local"
    # In a cluster, once it has one.
    node: str | None = None
    owner: str
    request: str
    priority: int = 0
    time_limit_seconds: float | None = None
    queue_position: int | None = None
    command: tuple[str, ...] | None = None
    pid: int | None = None
    ports: tuple[Port, ...] = ()
    restarts: int = 0
    containers: tuple[ContainerStatus, ...] = ()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    submitted_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    simulated: bool = False

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def full_name(self) -> str:
        """With its namespace, unless that is the default one."""
        return join(self.namespace, self.name)
