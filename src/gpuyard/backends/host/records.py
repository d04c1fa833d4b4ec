"""What is stored of a job for its owner."""

import math
import time

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from gpuyard.executors.interface import Handle
from gpuyard.inputs.settings import ShareTerms
from gpuyard.ledger.entries import Entry
from gpuyard.model.parts import Port
from gpuyard.model.statuses import ENDED_STATES, ContainerStatus, Observation, Reason, State
from gpuyard.model.usage import GrantUsage
from gpuyard.system.procfs import ProcessId, boot_id

RECORD_VERSION = 2
_MOST_NAMED = 3
# Version 1 had no reason, and told of these in its message.
_REASON_IN_MESSAGE: dict[str, Reason] = {
    "stopped for being over its time limit": "time_limit",
    "stopped for being over its share": "over_share",
}


class Need(Struct, frozen=True):
    """A job that another waits for."""

    name: str
    id: str
    # Its failure is as good as its success.
    any_end: bool = False


class ArrayTerms(Struct, frozen=True, kw_only=True):
    # As `parse_array` reads them.
    ids: str
    max_failures: int | None = None
    # Failed tasks that `rerun` has left out. They do not count toward `max_failures` again.
    earlier_failures: int = 0
    # The task that this attempt begins with.
    first_position: int = 0


class TaskPlace(Struct, frozen=True, kw_only=True):
    id: int
    position: int
    # The array's attempt in which it last became pending. `rerun` begins the next.
    round: int


class ScriptStamp(Struct, frozen=True):
    path: str
    size_bytes: int
    checksum: int


class Changes(Struct, frozen=True, kw_only=True):
    """What `hold`, `release` and `update` have set since a job was submitted."""

    priority: int | UnsetType = UNSET
    time_limit_seconds: float | UnsetType | None = UNSET
    # Why it is held, or None once it has been released.
    hold: str | UnsetType | None = UNSET
    # Who alone may end that hold, if not its owner.
    held_by: str | UnsetType = UNSET


class Record(Struct, frozen=True, kw_only=True):
    version: int = RECORD_VERSION
    entry: Entry
    state: State = "queued"
    reason: Reason = ""
    message: str = ""
    exit_code: int | None = None
    attempt: int = 1
    command: tuple[str, ...]
    # Tells `apply` whether a file describes this very workload.
    digest: str = ""
    detached: bool
    # The lifeline of the supervisor that it goes back to, to be started as it was submitted.
    supervisor: str = ""
    # Its foreground `gpuyard run`.
    client: ProcessId | None = None
    remove_when_ended: bool = False
    # A lease with no name is forgotten when it ends, unless its owner has to learn why.
    keeps_eviction: bool = False
    grace_seconds: float
    warn_signal: str | None = None
    # It has had that signal for its time limit.
    was_warned: bool = False
    hold_message: str = ""
    # Those that have yet to end.
    needs: tuple[Need, ...] = ()
    has_hook: bool = False
    array: ArrayTerms | None = None
    task: TaskPlace | None = None
    # Of an array and of its tasks: each has a text, and not only an id.
    has_texts: bool = False
    working_dir: str | None = None
    output: str | None = None
    script: ScriptStamp | None = None
    script_has_changed: bool = False
    retries_left: int = 0
    retries: int = 0
    # An earlier attempt was this very job's, and not that of one which it replaced.
    is_repeat: bool = False
    # The policy by which gpuyard restarts it, where its executor does not.
    restart: str = "no"
    restarts: int = 0
    # Failed starts or short attempts in a row, which set the pause before the next.
    failures: int = 0
    # By the calendar, and as time since the boot named `boot_id`. A restart changes neither.
    started_at: float | None = None
    started_boot_seconds: float | None = None
    boot_id: str = ""
    # Why its keeper has begun to stop it. That is its end, however it then exits.
    ending: Observation | None = None
    ended_at: float | None = None
    was_ready: bool = False
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    terms: ShareTerms = ShareTerms()
    usage: tuple[GrantUsage, ...] = ()
    # Of a device that was booked to it because it began to use it.
    notice: str = ""
    # That it is about to be stopped for being idle.
    warning: str = ""
    containers: tuple[ContainerStatus, ...] = ()
    ports: tuple[Port, ...] = ()

    @property
    def backend(self) -> str:
        return self.entry.backend

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def is_live(self) -> bool:
        """Whether it has left the queue, and not yet ended."""
        return self.state != "queued" and not self.ended

    @property
    def may_start(self) -> bool:
        """Whether it waits only for room."""
        return self.state == "queued" and not (self.array or self.needs or self.entry.is_held)

    @property
    def news(self) -> str:
        """The latest that its keeper has told it."""
        return self.warning or self.notice

    @property
    def has_run(self) -> bool:
        return self.started_at is not None or self.is_repeat

    @property
    def has_rebooted(self) -> bool:
        return self.boot_id not in ("", boot_id())

    @property
    def elapsed_seconds(self) -> float:
        """The time since its start. Only across a reboot does it depend on the calendar."""
        if self.started_boot_seconds is not None and not self.has_rebooted:
            return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started_boot_seconds
        return 0 if self.started_at is None else max(time.time() - self.started_at, 0)

    @property
    def seconds_left(self) -> float:
        """What is left of its time limit."""
        limit_seconds = self.entry.time_limit_seconds
        return math.inf if limit_seconds is None else max(limit_seconds - self.elapsed_seconds, 0)

    @property
    def observation(self) -> Observation:
        return Observation(
            self.state,
            self.message,
            self.exit_code,
            reason=self.reason,
            attempt=self.attempt,
            was_ready=self.was_ready,
            containers=self.containers,
            ports=self.ports,
        )


def with_changes(record: Record, changes: Changes) -> Record:
    entry = record.entry
    if changes.priority is not UNSET:
        entry = replace(entry, priority=changes.priority)
    if changes.time_limit_seconds is not UNSET:
        entry = replace(entry, time_limit_seconds=changes.time_limit_seconds)
    if changes.hold is not UNSET:
        entry = replace(entry, is_held=changes.hold is not None)
        record = replace(record, hold_message=changes.hold or "")
    return replace(record, entry=entry)


def booked(record: Record, booking: Entry) -> Record:
    """Return the record with its booking. Its terms stay its own, since any member writes those."""
    entry = replace(
        record.entry,
        holder=booking.holder,
        eligible_at=booking.eligible_at,
        grants=booking.grants,
        granted_at=booking.granted_at,
        weight=booking.weight,
        unseen_bytes=booking.unseen_bytes,
        turn=booking.turn,
    )
    return replace(record, entry=entry)


def awaited(record: Record) -> str:
    """Say which jobs it still waits for, or nothing."""
    names = [need.name for need in record.needs]
    rest = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return f"it starts after {', '.join(names[:_MOST_NAMED])}{rest}" if names else ""


def handle_of(entry: Entry) -> Handle:
    holder = entry.holder
    return Handle(**{field: getattr(holder, field) for field in Handle.__struct_fields__})


def decode(data: bytes) -> Record:
    """Read a record of this or an earlier version. A newer one comes back as it is."""
    record = msgspec.json.decode(data, type=Record)
    return _from_version_1(record) if record.version == 1 else record


def _from_version_1(record: Record) -> Record:
    holder = record.entry.holder
    reasons = (why for start, why in _REASON_IN_MESSAGE.items() if record.message.startswith(start))
    # It called a job "starting" before its containers were made, when nothing of it could run.
    is_unmade = record.is_live and not (holder.main or holder.engine)
    return replace(
        record,
        version=RECORD_VERSION,
        state="queued" if is_unmade else record.state,
        started_at=None if is_unmade else record.started_at,
        reason=next(reasons, ""),
        boot_id=holder.main.boot_id if holder.main else record.boot_id,
        was_ready=record.was_ready or holder.main is not None,
    )
