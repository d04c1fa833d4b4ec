"""What a backend does. A backend is where work is queued: this host, or a Kubernetes cluster."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from msgspec import Struct

from gpuyard.access.shares import Share
from gpuyard.executors.interface import Streams
from gpuyard.model.containers import ImageChoice, Progress
from gpuyard.model.errors import GpuyardError, InvalidInput
from gpuyard.model.names import SELF
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Observation, State, Status
from gpuyard.model.workloads import Workload

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed, LogQuery

# What `apply` does to a live workload of the same name.
Change = Literal["create", "replace", "update", "none"]


class ClusterPlacement(Struct, frozen=True):
    """Where in a cluster a workload is to run."""

    node: str | None = None
    queue: str | None = None
    node_selector: Mapping[str, str] | None = None


class RunOptions(Struct, frozen=True, kw_only=True):
    """How a workload is submitted, as opposed to what it is."""

    # The caller's environment.
    env: Mapping[str, str]
    # An executor of this host, or Kubernetes. None leaves it to the workload and the settings.
    on: str | None = None
    streams: Streams = Streams()
    no_wait: bool = False
    remove_when_ended: bool = False
    # It comes from a file, and so replaces a live workload of its name that differs from it.
    is_applied: bool = False
    placement: ClusterPlacement = ClusterPlacement()


class Place(Struct, frozen=True):
    """A waiter's place in the queue, and its expected start in seconds since the epoch."""

    position: int | None
    starts_at: float | None
    is_firm: bool


class Report:
    """Hears what a submitter may want to know of a start. This one says nothing."""

    def note(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def pulling(self, progress: Progress) -> None: ...

    def images(self, choices: tuple[ImageChoice, ...]) -> None:
        for choice in choices:
            if choice.image != choice.asked:
                self.note(f"{choice.container} runs {choice.image}: {choice.reason}")
            for warning in choice.warnings:
                self.warning(warning)

    def replacing(self, name: str) -> None:
        """Called once nothing is left that could refuse the new workload beforehand."""
        self.note(f"{name} has changed, and is replaced")

    def waiting(self, name: str, request: str, why: str, place: Place | None = None) -> None: ...


class Plan(Struct, frozen=True, kw_only=True):
    """What a real run would do now.

    `state` is "starting", or "queued" with the reasons: by device id, and as one `message`.
    """

    backend: str
    command: tuple[str, ...]
    working_dir: str
    # For a process, it is laid over the caller's environment, less `unset`.
    env: dict[str, str]
    unset: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    memory_nodes: tuple[int, ...] = ()
    nics: tuple[str, ...] = ()
    script: str | None = None
    ulimits: dict[str, tuple[int, int]] = {}
    share: Share | None = None
    # Why the limiter will not hold the share: nothing if it will, None if none was planned.
    limiter_obstacle: str | None = None
    name: str
    simulated: bool
    state: str
    message: str
    reasons: dict[str, str]
    queue_position: int | None = None
    starts_at: datetime | None = None
    start_is_firm: bool = False
    # Of an array: how many tasks it has. The rest of the plan is of any one of them.
    tasks: int | None = None
    grants: tuple[Grant, ...]
    change: Change
    # In an engine: its address, and the body of each create request, by the container's name there.
    engine: str | None = None
    containers: dict[str, dict[str, Any]] = {}
    # In a cluster, whose address is `engine`: the pod, and then the objects that it will own.
    manifests: tuple[dict[str, Any], ...] = ()
    # For the containers that have a runner image, or one that may not suit their cards.
    images: tuple[ImageChoice, ...] = ()


class WorkloadHandle(ABC):
    """The verbs of one workload. It holds no state, and need not name one that exists."""

    # With its namespace, unless that is the default one.
    name: str

    def check_own(self) -> None:  # noqa: B027
        """Raise `NotFound` unless it is a workload of the caller's."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def watch(self, seconds: float | None) -> Iterator[Observation]:
        """Yield its state now and whenever it may have changed, until the time is up."""

    @abstractmethod
    def logs(self, query: "LogQuery") -> Iterator[bytes]:
        """Yield its output, and b"" whenever none has come for a moment."""

    @abstractmethod
    def exec(self, command: "Command") -> "Completed": ...

    @abstractmethod
    def inspect(self) -> dict[str, Any]:
        """Return its workload, its status and its engine's view, with secrets masked."""

    @abstractmethod
    def resize(self, memory: str | None, compute: int | None, container: str | None) -> None: ...

    @abstractmethod
    def stop(self, grace_seconds: float | None) -> None:
        """Return once it has ended and its devices are free."""

    @abstractmethod
    def remove(self, *, force: bool, grace_seconds: float | None) -> None: ...

    # A backend may lack the abilities below.

    def is_array(self) -> bool:
        return self.status().tasks is not None

    def stop_because(self, reason: str, grace_seconds: float | None, *, by: str = "") -> None:
        """Stop it, and say in its status why, and who asked if that was not its owner."""
        self._lacks("a reason")

    def hold(self, reason: str, *, by: str = "") -> None:
        self._lacks("hold")

    def release(self, *, by: str = "") -> None:
        self._lacks("release")

    def update(self, priority: int | None, time_limit: str | None, *, by: str = "") -> None:
        self._lacks("update")

    def rerun(self, *, only_failed: bool) -> int:
        """Queue it again, and return how many jobs or tasks will run."""
        self._lacks("rerun")

    def tasks(self, states: Sequence[State] | None, limit: int | None) -> list[Status]:
        """Return the statuses of an array's tasks that have begun, or of those in `states`."""
        self._lacks("listing tasks")

    def _lacks(self, what: str) -> NoReturn:
        raise GpuyardError(f"{what} is only for workloads of this host, and {self.name} is not one")


class Unmanaged(WorkloadHandle):
    """The workload `self`. It can be looked into, but its life is not gpuyard's to change."""

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidInput(
            f"{SELF} is gpuyard's own container, which it does not manage",
            "Use get, logs, exec or inspect.",
        )

    watch = resize = stop = remove = _refuse


class Submission(ABC):
    """A workload that has been checked, and of which nothing has been booked or written."""

    # With its namespace, unless that is the default one.
    name: str
    # What would be sent to a cluster, and the images in it. Unlike `preview`, these ask it nothing.
    manifests: Sequence[dict[str, Any]] = ()
    images: tuple[ImageChoice, ...] = ()

    @abstractmethod
    def handle(self) -> WorkloadHandle:
        """Return the workload that it becomes."""

    @abstractmethod
    def change(self) -> Change:
        """Say what starting it would do, or refuse a name that it may not take."""

    @abstractmethod
    def preview(self) -> Plan: ...

    @abstractmethod
    def start(self, change: Change, report: Report) -> int | None:
        """Make that change. A new workload in the foreground runs, and gives its wait status."""


class Backend(ABC):
    @abstractmethod
    def plan(self, workload: Workload, options: RunOptions) -> Submission:
        """Check all that can be checked, and change nothing."""

    @abstractmethod
    def statuses(self, *, include_ended: bool) -> list[Status]: ...

    @abstractmethod
    def find(self, name: str) -> WorkloadHandle | None:
        """Return the workload of that name, if there is one."""
