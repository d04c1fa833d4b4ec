"""What is stored of a workload for its owner: its state, and all that is needed to start it."""

import math
import time
from typing import Any, Literal

from msgspec import Struct

from gpuyard.executors.process.plan import Caller
from gpuyard.inputs.settings import ShareTerms
from gpuyard.ledger.entries import Entry
from gpuyard.model.parts import Port
from gpuyard.model.statuses import ENDED_STATES, ContainerStatus, State
from gpuyard.model.usage import GrantUsage
from gpuyard.model.workloads import Workload
from gpuyard.system.procfs import ProcessId

RECORD_VERSION = 1


class Record(Struct, frozen=True, kw_only=True):
    version: int = RECORD_VERSION
    entry: Entry
    state: State = "queued"
    message: str = ""
    exit_code: int | None = None
    command: tuple[str, ...]
    # Tells `apply` whether a file describes this very workload.
    digest: str = ""
    detached: bool
    remove_when_ended: bool = False
    grace_seconds: float
    started_at: float | None = None
    ended_at: float | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    terms: ShareTerms = ShareTerms()
    usage: tuple[GrantUsage, ...] = ()
    # Of a device that was booked to it because it began to use it.
    notice: str = ""
    # The rest is of workloads in an engine.
    containers: tuple[ContainerStatus, ...] = ()
    ports: tuple[Port, ...] = ()
    was_ready: bool = False
    hopeless: bool = False
    boot_id: str = ""
    # Set while its containers are being made: what becomes of it if that never finishes. One that
    # had been queued fails only if it may have begun.
    if_cut_short: Literal["remove", "fail"] | None = None
    # Its foreground `gpuyard run`.
    client: ProcessId | None = None

    @property
    def backend(self) -> str:
        return self.entry.backend

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def is_live(self) -> bool:
        """It has left the queue, and not yet ended."""
        return self.state != "queued" and not self.ended

    @property
    def seconds_left(self) -> float:
        """Of its time limit, which counts from its start."""
        if self.entry.time_limit_seconds is None or self.started_at is None:
            return math.inf
        return max(self.started_at + self.entry.time_limit_seconds - time.time(), 0)

    @property
    def is_deployed(self) -> bool:
        return self.state != "queued" and not self.if_cut_short


class JobSpec(Struct, frozen=True):
    """All that is needed to start a workload. On disk only while a detached one needs it."""

    workload: Workload
    caller: Caller
    # An engine's `Target`, kept as plain data so that local workloads need not import it.
    target: dict[str, Any] | None = None
