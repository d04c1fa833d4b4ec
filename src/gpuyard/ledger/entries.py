"""What the ledger stores. Every member can write it, so nothing here is run or signalled."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

from gpuyard.ledger.turns import Turn
from gpuyard.model.requests import Grant, Request
from gpuyard.model.statuses import TaskCounts
from gpuyard.model.usage import GrantUsage
from gpuyard.system.procfs import ProcessId, user_name

# Becomes a file name, so it is checked whenever it is read.
Token = Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,64}\Z")]
EpochSeconds = Annotated[float, Meta(ge=0, le=1e11)]
_MOST_COUNT = 1 << 62
Count = Annotated[int, Meta(ge=0, le=_MOST_COUNT)]


class Holder(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How anyone can tell whether an entry's owner is still there."""

    lifeline: Token
    # A detached waiter keeps its place while its supervisor is away.
    durable: bool = False
    # The process that answers for the entry: a waiting command, a keeper or a lease's owner.
    steward: ProcessId | None = None
    main: ProcessId | None = None
    # gpuyard's own processes above `main`.
    parents: tuple[ProcessId, ...] = ()
    # The socket of the engine that runs its containers, and their ids.
    engine: str | None = None
    containers: tuple[Token, ...] = ()
    # Of a pod, whose UID is the entry's id: where the kubelet has a folder for each of its pods.
    pods_folder: str | None = None
    # Of a DRA claim, whose UID is the entry's id: the pods that use it.
    pods: tuple[Token, ...] = ()

    @property
    def first(self) -> ProcessId | None:
        """The process whose life it chiefly depends on: a job's command, or a lease's owner."""
        return self.main or self.steward

    @property
    def processes(self) -> list[ProcessId]:
        return [process for process in (self.steward, self.main, *self.parents) if process]


class Measured(Struct, frozen=True, omit_defaults=True):
    """What a booking has used of all its devices together. None means that it is not known."""

    mean_utilization_percent: Annotated[float, Meta(ge=0, le=100)] | None = None
    peak_memory_bytes: Count | None = None

    @classmethod
    def of(cls, usage: Sequence[GrantUsage]) -> "Measured":
        means = [x for each in usage if (x := each.mean_utilization_percent) is not None]
        peaks = [x for each in usage if (x := each.peak_memory_bytes) is not None]
        # A driver's reading or a job's counter may be wild, and one bad entry stops the ledger.
        return cls(
            max(min(sum(means) / len(means), 100), 0) if means else None,
            max(min(sum(peaks), _MOST_COUNT), 0) if peaks else None,
        )


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A workload or lease: waiting while `grants` is None, and booked after."""

    id: Token
    # With its namespace, unless that is the default one.
    name: str
    backend: str = "local"
    owner_uid: int
    # Of a pod: who submitted it, or else its namespace.
    owner: str = ""
    priority: int = 0
    arrived_at: EpochSeconds
    requests: tuple[Request, ...]
    holder: Holder
    # After a start that failed, it stands aside until then.
    retries_at: EpochSeconds = 0
    # When a hold, a dependency or an earlier attempt last ended. Its wait counts from then.
    eligible_at: EpochSeconds = 0
    grants: tuple[Grant, ...] | None = None
    granted_at: EpochSeconds | None = None
    # Keeps a workload's devices while it is replaced, whenever no other entry has its name.
    is_placeholder: bool = field(default=False, name="stands_in")
    # By device id: memory of unseen outside programs when it was booked.
    unseen_bytes: dict[str, int] = {}
    time_limit_seconds: float | None = None
    # Its keeper has something to do when it ends: a restart, a retry or a hook.
    may_restart: bool = False
    # What its grants count as in GPU-hours.
    weight: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    preemptible: bool = False
    # How long it may take to leave once it is told to give way, or its time is up.
    notice_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 0
    # What it takes of the host, beside its devices.
    millicores: Count = 0
    memory_bytes: Count = 0
    is_held: bool = False
    # How many workloads it still waits for.
    dependencies: Count = 0
    # Of an array, which never stops waiting: how many tasks it has yet to become, and their states.
    tasks_left: Count | None = None
    tasks: TaskCounts | None = None
    # Of a task: its array's id.
    array_id: Token | None = None
    # Of an array and of its tasks: how many of those may be booked at once.
    max_parallel: Count | None = None
    idle_since: EpochSeconds | None = None
    # Its use until a few minutes ago, for the history.
    measured: Measured | None = None
    turn: Turn = Turn()

    @property
    def gpus(self) -> float:
        return len({x.card_id for x in self.grants or ()}) if self.weight is None else self.weight

    @property
    def needs_keeper(self) -> bool:
        """Whether something is due for it that cannot wait for its owner's next command."""
        return (
            bool(self.time_limit_seconds or self.array_id) or self.may_restart or self.preemptible
        )

    @property
    def title(self) -> str:
        return f"{self.name} ({user_name(self.owner_uid)})"

    @property
    def waiting(self) -> bool:
        return self.grants is None

    @property
    def is_parked(self) -> bool:
        """Whether it waits for something other than room, and so has no place in the queue."""
        return self.is_held or self.dependencies > 0 or self.tasks_left == 0

    @property
    def pod_uids(self) -> tuple[str, ...]:
        return (self.holder.pods or (self.id,)) if self.holder.pods_folder else ()

    @property
    def identity(self) -> tuple[int, str]:
        return self.owner_uid, self.name

    @property
    def rank(self) -> tuple[bool, int, float, str]:
        return not self.is_placeholder, -self.priority, self.arrived_at, self.id
