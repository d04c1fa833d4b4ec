"""What is free on a host now, and what would be once some of its work had ended."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.model.requests import Grant, Request
from gpuyard.model.units import format_bytes
from gpuyard.placement.allocator import fits, place_together, reject
from gpuyard.placement.host import IDLE, Host, Use
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.estimates import expected_end
from gpuyard.queueing.interface import QueueState
from gpuyard.queueing.quotas import Account, Placed

# Beside the ids of devices, these name what a waiter can be short of.
CORES, MEMORY = "cores", "memory"


class Holding(Struct, frozen=True, eq=False):
    """Room that is taken: by a booking, or by a waiter that this pass admits or promises it to."""

    entry: Entry
    grants: tuple[Grant, ...]
    device_ids: frozenset[str]
    ends_at: float
    end_is_firm: bool

    @classmethod
    def of(
        cls, host: Host, entry: Entry, grants: tuple[Grant, ...], ends_at: float, is_firm: bool
    ) -> "Holding":
        ids = frozenset([device_id for grant in grants for device_id, _ in host.affected(grant)])
        return cls(entry, grants, ids, ends_at, is_firm)


class Space(Struct):
    """One state of the host: what is in use on its devices, and what it has free beside them."""

    host: Host
    uses: dict[str, Use]
    millicores: int
    memory_bytes: int

    def add(self, entry: Entry, grants: Sequence[Grant]) -> None:
        self.host.book(self.uses, grants, entry.title)
        self.millicores -= entry.millicores
        self.memory_bytes -= entry.memory_bytes

    def lacks(self, entry: Entry) -> list[str]:
        """List which of cores and memory are too few for an entry."""
        lacking = [CORES] if entry.millicores > max(self.millicores, 0) else []
        return [*lacking, MEMORY] if entry.memory_bytes > max(self.memory_bytes, 0) else lacking

    def fits(self, entry: Entry) -> bool:
        return not self.lacks(entry) and fits(self.host, self.uses, entry.requests)


class Barrier(Struct, frozen=True):
    """What a waiter may not have, though it may be free."""

    # By device id, CORES or MEMORY: the title of the waiter that it is kept for.
    kept: Mapping[str, str] = {}
    # The owner's cap, if there is one.
    account: Account | None = None

    def place(self, space: Space, waiter: Entry) -> Placed:
        uses = space.uses | {
            key: replace(space.uses.get(key, IDLE), kept_for=title)
            for key, title in self.kept.items()
        }
        placed = place_together(space.host, uses, waiter.requests)
        if self.account:
            placed = self.account.within_cap(uses, waiter.requests, placed)
        if not (waiter.millicores or waiter.memory_bytes) or not (
            rule := self._shortage(space, waiter)
        ):
            return placed
        if not isinstance(placed, Refusal):
            return refusal(space.host, waiter, rule)
        if placed.is_capped:
            return placed
        return replace(placed, rule="; ".join(filter(None, (rule, placed.rule))))

    def _shortage(self, space: Space, waiter: Entry) -> str:
        clauses = []
        for name, wanted, free in (
            (CORES, waiter.millicores, space.millicores),
            (MEMORY, waiter.memory_bytes, space.memory_bytes),
        ):
            if wanted > max(free, 0):
                clauses.append(
                    f"it needs {amount(name, wanted)}, with {amount(name, max(free, 0))} free"
                )
            elif wanted and name in self.kept:
                what = "CPUs are" if name == CORES else "RAM is"
                clauses.append(
                    f"the free {what} kept for {self.kept[name]}, which is ahead in the queue"
                )
        return "; ".join(clauses)


def amount(name: str, size: int) -> str:
    if name == MEMORY:
        return f"{format_bytes(size)} of RAM"
    return f"{size / 1000:g} CPU{'s' * (size != 1000)}"


def refusal(host: Host, waiter: Entry, rule: str, *, permanent: bool = False) -> Refusal:
    """Return a refusal that no single device has a part in."""
    request = waiter.requests[0] if waiter.requests else Request(count=0)
    return Refusal(
        host=host,
        request=request,
        rejections={},
        permanent=permanent,
        rule=rule,
        is_rule_alone=True,
    )


def wants_devices(entry: Entry) -> bool:
    return any(request.count != 0 for request in entry.requests)


def is_scarce(entry: Entry) -> bool:
    """Whether it asks for anything that others may have to wait for."""
    return bool(entry.millicores or entry.memory_bytes) or wants_devices(entry)


def usable_by(host: Host, entry: Entry) -> frozenset[str]:
    """Return the ids of the devices that could serve an entry, with CORES and MEMORY if it asks."""
    return _usable(host, entry.requests, entry.millicores > 0, entry.memory_bytes > 0)


@lru_cache(64)
def _usable(
    host: Host, requests: tuple[Request, ...], wants_cores: bool, wants_memory: bool
) -> frozenset[str]:
    usable = {name for name, wants in ((CORES, wants_cores), (MEMORY, wants_memory)) if wants}
    for request in (request for request in requests if request.count != 0):
        usable |= host.by_id.keys() - reject(host, {}, request).keys()
    return frozenset(usable)


class Room:
    """The host during one pass."""

    def __init__(self, state: QueueState) -> None:
        self.state, self.host, self.now = state, state.host, state.now
        self.space = Space(
            state.host,
            dict(state.usage.uses),
            state.capacity.millicores - sum([entry.millicores for entry in state.bookings]),
            state.capacity.memory_bytes - sum([entry.memory_bytes for entry in state.bookings]),
        )
        self.admitted: list[Holding] = []

    @cached_property
    def booked(self) -> list[Holding]:
        return [
            Holding.of(self.host, entry, entry.grants or (), *expected_end(self.state, entry))
            for entry in self.state.bookings
            if entry.grants or entry.millicores or entry.memory_bytes
        ]

    def admit(self, holding: Holding) -> None:
        self.admitted.append(holding)
        self.space.add(holding.entry, holding.grants)

    @property
    def is_full(self) -> bool:
        uses = self.space.uses
        return all(uses.get(device_id, IDLE).booked_whole for device_id in self.host.by_id)

    def without(self, gone: Collection[Holding], plus: Iterable[Holding] = ()) -> Space:
        """Return the space once those holdings have gone, and these have come."""
        space = replace(self.space, uses=dict(self.space.uses))
        touched: set[str] = set()
        for holding in gone:
            touched |= holding.device_ids
            space.millicores += holding.entry.millicores
            space.memory_bytes += holding.entry.memory_bytes
        outside, gone = self.state.usage.outside, set(gone)
        rebuilt = {key: outside.get(key, IDLE) for key in touched}
        for holding in (*self.booked, *self.admitted):
            if holding not in gone and not touched.isdisjoint(holding.device_ids):
                self.host.book(rebuilt, holding.grants, holding.entry.title)
        for key in touched:
            use = rebuilt[key]
            if use.holders and (excess_bytes := self._excess_bytes.get(key)):
                use = replace(use, booked_bytes=use.booked_bytes + excess_bytes)
            space.uses[key] = use
        for holding in plus:
            space.add(holding.entry, holding.grants)
        return space

    @cached_property
    def _excess_bytes(self) -> dict[str, int]:
        """By device id, what jobs use beyond their shares. It stays until the last has gone."""
        granted: dict[str, Use] = {}
        for holding in self.booked:
            self.host.book(granted, holding.grants, "")
        return {
            key: max(use.booked_bytes - granted.get(key, IDLE).booked_bytes, 0)
            for key, use in self.state.usage.uses.items()
        }
