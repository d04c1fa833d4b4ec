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
# Why a workload is in its state, for programs. Its message says the same to people.
Reason = Literal[
    "",
    "cannot_start",
    "client_killed",
    "crash_loop",
    "dependency",
    "error",
    "held",
    "idle",
    "lost",
    "max_failures",
    "out_of_memory",
    "outside_grant",
    "over_share",
    "postponed",
    "preempted",
    "requested",
    "restarting",
    "retrying",
    "shutdown",
    "time_limit",
]
# The reasons for which gpuyard itself stops a workload.
EVICTIONS = ("time_limit", "over_share", "outside_grant", "out_of_memory", "idle")
# After this many failures in a row, waiting for a workload to become ready is no use.
CRASH_LOOP_FAILURES = 4
# As timeout(1) gives.
OVERDUE_EXIT_CODE = 124
# For a workload that was ended before it was done, and exited with 0: the status of SIGTERM.
CUT_SHORT_EXIT_CODE = 143


class ContainerStatus(Struct, frozen=True, kw_only=True):
    """One container's status. `exit_code`, `oom_killed` and `ended_at` are of its latest exit."""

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


class Observation(Struct, frozen=True):
    """A workload's state as whatever runs it sees it. None leaves a list as it last was."""

    state: State
    message: str = ""
    exit_code: int | None = None
    reason: Reason = ""
    attempt: int = 1
    was_ready: bool = False
    containers: tuple[ContainerStatus, ...] | None = None
    ports: tuple[Port, ...] | None = None
    # Where the end is known to have come before it was seen.
    ended_at: float | None = None

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    def container(self, name: str) -> ContainerStatus:
        return next(status for status in self.containers or () if status.name == name)


STOPPED = Observation("stopped", "stopped on request", reason="requested")
PREEMPTED = Observation("failed", "it gave way to other work", reason="preempted")
CLIENT_KILLED = Observation("failed", "its `gpuyard run` was killed", reason="client_killed")


def evicted(reason: Reason, what: str, exit_code: int | None = None) -> Observation:
    return Observation("failed", f"stopped for being {what}", exit_code, reason)


def overdue(time_limit_seconds: float) -> Observation:
    what = f"over its time limit of {format_duration(time_limit_seconds)}"
    return evicted("time_limit", what, OVERDUE_EXIT_CODE)


class TaskCounts(Struct, frozen=True, kw_only=True):
    """How many of an array's tasks are in each state."""

    queued: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0
    stopped: int = 0

    def __str__(self) -> str:
        counts = ((getattr(self, state), state) for state in self.__struct_fields__)
        return ", ".join(f"{count:,} {state}" for count, state in counts if count)

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.stopped

    @property
    def total(self) -> int:
        return self.queued + self.running + self.ended


class Status(Struct, frozen=True, kw_only=True):
    """A workload now. Of another user's, only what the ledger holds is known."""

    name: str
    state: State
    reason: Reason = ""
    message: str = ""
    exit_code: int | None = None
    attempt: int = 1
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
    preemptible: bool = False
    queue_position: int | None = None
    # A waiter's expected start. It is firm if it follows from time limits alone.
    starts_at: datetime | None = None
    start_is_firm: bool = False
    # The ids of the devices on which it is expected, and of those that are kept for it now.
    expected_devices: tuple[str, ...] = ()
    kept_devices: tuple[str, ...] = ()
    # When it is expected to end, and whether a time limit says so. Of an array, its last task.
    ends_at: datetime | None = None
    end_is_firm: bool = False
    # Since when none of its devices has computed.
    idle_since: datetime | None = None
    # The workloads that it still waits for.
    after: tuple[str, ...] = ()
    # Of an array, and of one of its tasks: the array's name.
    tasks: TaskCounts | None = None
    array: str | None = None
    # Of a task that came from a line: that text.
    task: str | None = None
    # What is booked of the host for it, or for each task, and how far that is enforced.
    cpus: float | None = None
    memory_bytes: int | None = None
    enforcement: str = ""
    command: tuple[str, ...] | None = None
    working_dir: str | None = None
    log_path: str | None = None
    # Set once its `on_end` command has printed anything, or failed.
    hook_log_path: str | None = None
    # The file that it runs, if that has changed between its submission and its start.
    changed_script: str | None = None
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
        """Its name, with its namespace unless that is the default one."""
        return join(self.namespace, self.name)
