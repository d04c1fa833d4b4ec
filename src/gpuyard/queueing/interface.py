"""What the queue's rule is given, and what it answers."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuyard.inputs.rules import Rules
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import Standing
from gpuyard.model.requests import Grant
from gpuyard.placement.host import Host, Usage
from gpuyard.placement.refusal import Refusal


class Capacity(Struct, frozen=True):
    """What the host has beside its devices."""

    millicores: int
    memory_bytes: int


class QueueState(Struct, frozen=True, kw_only=True):
    host: Host
    usage: Usage
    capacity: Capacity
    bookings: Sequence[Entry]
    # Those that can take their turn, placeholders first and then by priority and arrival.
    waiters: Sequence[Entry]
    # By uid. A user who has used nothing may be missing.
    standings: Mapping[int, Standing]
    rules: Rules
    now: float


class Admission(Struct, frozen=True):
    """A waiter that may start now, or one task of it if it is an array."""

    # With the `turn` that its booking is to have.
    entry: Entry
    grants: tuple[Grant, ...]


class Expectation(Struct, frozen=True, kw_only=True):
    """What is foreseen for a waiter, or for a booking, which has only an end."""

    position: int | None = None
    starts_at: float | None = None
    start_is_firm: bool = False
    ends_at: float | None = None
    end_is_firm: bool = False
    device_ids: tuple[str, ...] = ()


class Schedule(Struct, frozen=True, kw_only=True):
    admitted: list[Admission] = []
    # By entry id.
    refused: dict[str, Refusal] = {}
    # Waiters and bookings whose `turn` has changed, to be stored by whoever made the pass.
    changed: list[Entry] = []
    # By device id, the id of the waiter that it is kept for. Some of them may be in use.
    kept: dict[str, str] = {}
    # By entry id, what is foreseen for the waiters that room is kept for. Each has the
    # position of its turn among those of `admitted`.
    reserved: dict[str, Expectation] = {}
    # When the mere passing of time could change the answer.
    valid_until: float | None = None
