"""What is stored of a job for its owner."""

import math
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.executors.interface import Handle
from gpuyard.inputs.settings import ShareTerms
from gpuyard.ledger.entries import Entry
from gpuyard.model.parts import Port
from gpuyard.model.statuses import ENDED_STATES, ContainerStatus, Observation, Reason, State
from gpuyard.model.usage import GrantUsage
from gpuyard.system.procfs import ProcessId, boot_id

RECORD_VERSION = 2
# Version 1 had no reason, and told of these in its message.
_REASON_IN_MESSAGE: dict[str, Reason] = {
    "stopped for being over its time limit": "time_limit",
    "stopped for being over its share": "over_share",
}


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
    grace_seconds: float
    # The policy by which gpuyard restarts it, where its executor does not.
    restart: str = "no"
    restarts: int = 0
    # Failed starts or short attempts in a row, which set the pause before the next.
    failures: int = 0
    # Of its first attempt: by the calendar, and as time since the boot named `boot_id`.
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
