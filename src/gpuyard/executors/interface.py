"""What an executor does. It knows no ledger, queue or record: the host backend has those.

A job goes `prepare` -> `plan` -> `start`. Any later process can then `recover` it from its folder
and its `Handle`, and that is how its keeper gets it too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from msgspec import Struct

from gpuyard.access.shares import Share
from gpuyard.executors.caller import Caller
from gpuyard.executors.folder import JobFolder
from gpuyard.inputs.settings import DeviceVariables, Settings
from gpuyard.model.containers import OnProgress
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Observation
from gpuyard.model.workloads import Workload
from gpuyard.system.procfs import ATTEMPT_VARIABLE, WORKLOAD_VARIABLE, ProcessId

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed, LogQuery


class Streams(Struct, frozen=True, kw_only=True):
    """What the submitter wants of a job's input and output."""

    detached: bool = True
    stdin: bool = False
    tty: bool = False
    # A file of the user's that takes the output.
    output: str | None = None


class JobSpec(Struct, frozen=True):
    """All that is needed to start a job. It stays on disk until the job is removed."""

    workload: Workload
    caller: Caller
    # The executor's own choices, as plain data.
    target: dict[str, Any] | None = None
    # The executor's name, once it has chosen between those that it goes by.
    executor: str = ""
    # The submitter's stdin is to be stored in the job's folder.
    stores_stdin: bool = False


class ArrayTask(Struct, frozen=True):
    """Which task of its array a job is."""

    id: int
    text: str

    @property
    def variables(self) -> dict[str, str]:
        from gpuyard.model.arrays import TASK_ID_VARIABLE, TASK_VARIABLE

        return {TASK_ID_VARIABLE: str(self.id), TASK_VARIABLE: self.text}


class Granted(Struct, frozen=True, kw_only=True):
    """One attempt of a job, and what it has been granted. `grants` is None while it would wait."""

    id: str
    name: str
    attempt: int
    grace_seconds: float
    grants: tuple[Grant, ...] | None
    inventory: Inventory
    device_variables: DeviceVariables
    # By container, for those that are to get the limiter.
    shares: dict[str, Share]
    # Variables for a job that can submit jobs of its own.
    env: dict[str, str]
    task: ArrayTask | None = None

    @property
    def identity_env(self) -> dict[str, str]:
        """The variables that tell each of its processes which job, attempt and task it is."""
        own = {WORKLOAD_VARIABLE: self.id, ATTEMPT_VARIABLE: str(self.attempt)}
        return own | self.task.variables if self.task else own


class Plan(Protocol):
    """Exactly what `start` would do."""

    @property
    def shares(self) -> Mapping[str, Share]:
        """By container, the shares whose files must exist before the start."""

    @property
    def obstacles(self) -> Mapping[str, str]:
        """By container, why the limiter will not hold, or "". Left out where that is not known."""

    def describe(self) -> dict[str, Any]:
        """Return the fields of a dry run's plan that the executor knows."""


class Handle(Struct, frozen=True, kw_only=True):
    """Enough for any user's process to tell whether a job is alive."""

    main: ProcessId | None = None
    # gpuyard's own processes above `main`, and the one that is to be signalled at a stop.
    parents: tuple[ProcessId, ...] = ()
    steward: ProcessId | None = None
    # The socket of the engine that runs its containers, and their ids.
    engine: str | None = None
    containers: tuple[str, ...] = ()


class Launch(Struct, frozen=True, kw_only=True):
    """What an executor is given for one start."""

    folder: JobFolder
    # The booking lasts while a copy of the first is open. A byte written to it wakes the keeper.
    held_fds: Sequence[int]
    # Stores the handle, and the obstacles as `Plan` has them. Call it before any of the user's code
    # can run: a failure before it may put the job back in the queue, and one after it never does.
    commit: Callable[[Handle, Mapping[str, str]], None]


class MayHaveStarted(Exception):
    """A start failed, and what it began could not be ended. Its `__cause__` is the failure."""


class JobView(Protocol):
    """A job that has been submitted, for an executor that looks into it."""

    @property
    def folder(self) -> JobFolder: ...

    @property
    def id(self) -> str: ...

    @property
    def is_detached(self) -> bool: ...

    def observe(self) -> Observation | None:
        """Return what was last recorded of it, or None once it has been removed."""

    def spec(self) -> JobSpec | None:
        """Return what it was submitted as. None for one in the foreground."""

    def granted(self) -> Granted:
        """Return its grants, with its shares as they are on disk."""


class Recovery(Struct, frozen=True, kw_only=True):
    """What is on record of a job that has started."""

    id: str
    folder: JobFolder
    handle: Handle
    last: Observation
    started_at: float
    has_rebooted: bool
    grace_seconds: float
    is_detached: bool
    # Readable when someone wants the keeper's attention, and writable to that end.
    wake_fd: int


class Task(ABC):
    """One attempt that has started. `EngineError` from any method means "ask again later"."""

    @abstractmethod
    def poll(self) -> Observation | None:
        """Look at it, and return its end if it has ended. This changes nothing."""

    def advance(self) -> Observation:
        """Do what is due after the latest `poll`, and return its state."""
        return Observation("running")

    @abstractmethod
    def wait(self, seconds: float) -> None:
        """Return when it may have changed, when the keeper is woken, or when the time is up."""

    @abstractmethod
    def stop(self, end: Observation, grace_seconds: Callable[[], float]) -> Observation:
        """End all that is left of it, and return `end` with its exit code and last details.

        The grace period is asked for again and again, since a second `stop` may shorten it.
        """

    def is_running(self) -> bool:
        """Whether any of it ran at the latest `poll`."""
        return True

    def send_signal(self, number: int) -> None:  # noqa: B027
        """Send a signal to its main program alone."""

    def memory_bytes(self) -> int | None:
        """Return the RAM that it uses, where nothing else holds it to its limit."""
        return None

    def tell(self, message: str) -> None:  # noqa: B027
        """Put a line of gpuyard's where its owner reads its output, if that can be done."""

    def moved_to(self, folder: JobFolder, wake_fd: int) -> None:  # noqa: B027
        """Use a new folder and lifeline, since the state folder was deleted and made again."""

    def close(self) -> None:  # noqa: B027
        """Let go of it, whether or not it has ended."""


class Foreground(JobView, Protocol):
    """The host's side of a booked job that runs while its `gpuyard run` waits."""

    @property
    def fds(self) -> Sequence[int]:
        """The descriptors that a forked keeper must keep open."""

    def start(self, begin: Callable[[Launch], Observation]) -> None:
        """Start it through `begin`, which does what `Executor.start` does."""

    def keep(self, task: Task, handle: Handle) -> Observation:
        """Be its keeper in this very process, and return its end."""

    def hand_over(self) -> None:
        """Leave it to the user's keeper."""

    def handle(self) -> Handle | None:
        """Return the stored handle. None if it has not started."""

    def notice(self) -> str:
        """Return the latest message that `Task.tell` was given."""

    def request_stop(self, grace_seconds: float | None) -> None: ...

    def wait(self) -> Observation: ...

    def tell(self, message: str) -> None:
        """Say something to the user."""


class Executor(ABC):
    """Runs jobs in one way. The methods with a body are abilities that an executor may lack."""

    # Its jobs can open no other device, get their share through mounts, and restart by themselves.
    runs_containers: ClassVar[bool] = False

    def __init__(self, name: str, settings: Settings, env: Mapping[str, str]) -> None:
        self.name, self.settings, self.env = name, settings, env

    @abstractmethod
    def prepare(self, workload: Workload, caller: Caller, streams: Streams) -> JobSpec:
        """Check all that can be checked before the wait, and refuse by field. Changes nothing."""

    @abstractmethod
    def place_of(self, spec: JobSpec) -> str:
        """Say where it would run. The same workload in another place is another workload."""

    def detached(self, spec: JobSpec) -> JobSpec:
        """Return the spec by which a job of the foreground can run again with no terminal."""
        return spec

    def image_env(
        self, spec: JobSpec, pull: OnProgress | None, before_pull: Callable[[], object]
    ) -> dict[str, dict[str, str]]:
        """Return the variables that each image sets. With `pull`, first get the missing images."""
        return {}

    @abstractmethod
    def plan(self, spec: JobSpec, granted: Granted) -> Plan:
        """Work out the start. A dry run prints the very plan that a real run starts."""

    @abstractmethod
    def start(self, plan: Any, launch: Launch) -> Observation:
        """Start a plan of its own, detached from this process, and return its first state.

        After any failure but `MayHaveStarted`, nothing of it runs.
        """

    def attach(self, plan: Any, job: Foreground) -> int:
        """Run it on this process's own streams, and return its wait status."""
        raise GpuyardError(f"{self.name} runs nothing in the foreground", "Add --detach.")

    @abstractmethod
    def recover(self, known: Recovery) -> Task:
        """Take up a job that another process started."""

    @abstractmethod
    def alive(self, job_id: str, handle: Handle) -> bool | None:
        """Whether any of a job, perhaps another user's, still runs. None if that is unknown."""

    def check(self, folder: JobFolder) -> None:  # noqa: B027
        """Raise `EngineError` if the job could not be stopped or removed just now."""

    @abstractmethod
    def logs(self, job: JobView, query: "LogQuery") -> Iterator[bytes]:
        """Yield the current attempt's output, and b"" whenever none has come for a moment."""

    def save_log(self, folder: JobFolder, attempt: int) -> None:  # noqa: B027
        """Put the output of an attempt that is over into the folder, as `log_files` has it."""

    def exec(self, job: JobView, command: "Command") -> "Completed":
        raise GpuyardError(f"{self.name} runs no command beside a job")

    def inspect(self, folder: JobFolder) -> dict[str, Any]:
        """Return what whatever runs the job says of it, by container."""
        return {}

    def remove(self, leftovers: bytes) -> None:  # noqa: B027
        """Remove what a `LEFTOVERS` file describes. Safe to repeat."""
