"""Who gives way to whom, and the choice of the fewest and cheapest victims."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import combinations

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import is_job
from gpuyard.placement.allocator import reject
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.estimates import is_leaving, is_short
from gpuyard.queueing.quotas import Accounts
from gpuyard.queueing.room import Barrier, Holding, Room, usable_by

# Among this many candidates every set is compared.
_MOST_TO_COMPARE = 8
# What stopping and starting again is taken to cost, beside the work done so far.
_RESTART_SECONDS = 60

_Suffices = Callable[[Collection[Holding]], bool]


def outranks(waiter: Entry, other: Entry) -> bool:
    """Whether `other` gives way to a waiter for its priority or its short time limit.

    Of two preemptible jobs at most one outranks the other, or they would take turns for ever.
    """
    if not other.preemptible:
        return False
    if waiter.preemptible:
        return (waiter.priority, is_short(waiter)) > (other.priority, is_short(other))
    return waiter.priority > other.priority or is_short(waiter)


class Claims:
    """The bookings that waiters may have the room of."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self.exist = any(x.preemptible and is_job(x) for x in room.state.bookings)
        preemptible = [
            holding
            for holding in (room.booked if self.exist else ())
            if holding.entry.preemptible and is_job(holding.entry)
        ]
        self.leaving = [each for each in preemptible if is_leaving(each.entry, room.now)]
        # One that was asked to go and is late is not counted on again.
        self._staying = [each for each in preemptible if not each.entry.turn.gives_way_to]
        self._preemptible = self._staying + self.leaving

    @cached_property
    def _beyond_cap(self) -> set[Holding]:
        """The newest preemptible bookings of users who hold more than their caps."""
        state = self._room.state
        accounts, beyond = Accounts(state.host, state.rules, state.bookings), set()
        for holding in sorted(self._preemptible, key=self._seniority):
            account = accounts[holding.entry.owner_uid]
            if account.has_room_for(holding.entry):
                account.add(holding.grants)
            else:
                beyond.add(holding)
        return beyond

    @staticmethod
    def _seniority(holding: Holding) -> tuple[bool, float, str]:
        entry = holding.entry
        return bool(entry.turn.gives_way_to), entry.granted_at or 0, entry.id

    def _gives_way(self, holding: Holding, waiter: Entry, is_beyond_cap: bool) -> bool:
        booking = holding.entry
        if holding in self._beyond_cap:
            return not is_beyond_cap or outranks(waiter, booking)
        has_lent = waiter.id in booking.turn.borrowed_from and not outranks(booking, waiter)
        return not is_beyond_cap and (has_lent or outranks(waiter, booking))

    def of(self, waiter: Entry, is_beyond_cap: bool = False) -> list[Holding]:
        """List the bookings that a waiter may preempt."""
        return [each for each in self._staying if self._gives_way(each, waiter, is_beyond_cap)]

    def on_leaving(self, waiter: Entry, is_beyond_cap: bool) -> bool:
        """Whether a waiter has a right to the room of a booking that is going anyway."""
        return any(self._gives_way(each, waiter, is_beyond_cap) for each in self.leaving)

    def dismiss(self, victims: Sequence[Holding]) -> None:
        self.leaving += victims
        self._staying = [each for each in self._staying if each not in victims]


def choose_victims(
    room: Room,
    waiter: Entry,
    barrier: Barrier,
    candidates: Sequence[Holding],
    leaving: Sequence[Holding],
    promised: Sequence[Holding],
) -> Sequence[Holding] | None:
    """Return who must go, beside those that are leaving, for a waiter to fit. None if it cannot."""
    soon = room.without(leaving, promised)
    usable = usable_by(room.host, waiter) - barrier.kept.keys()
    is_host_short = bool(soon.lacks(waiter))
    candidates = [x for x in candidates if is_host_short or not usable.isdisjoint(x.device_ids)]
    widest = max(waiter.requests, key=lambda request: request.count or 0, default=None)
    busy = reject(room.host, soon.uses, widest).keys() if widest else {}.keys()

    def suffices(victims: Collection[Holding]) -> bool:
        opened = (usable - busy).union(*(usable & victim.device_ids for victim in victims))
        if widest and len(opened) < (widest.count or 0):
            return False
        space = room.without([*leaving, *victims], promised)
        if barrier.kept or barrier.account:
            return not isinstance(barrier.place(space, waiter), Refusal)
        return space.fits(waiter)

    def cost(victims: Collection[Holding]) -> tuple[int, int, float]:
        lost = (
            (x.entry.gpus + 0.01) * (room.now - (x.entry.granted_at or 0) + _RESTART_SECONDS)
            for x in victims
        )
        return len(victims), max((x.entry.priority for x in victims), default=0), sum(lost)

    if not suffices(candidates):
        return None
    if suffices(()):
        return ()
    candidates = sorted(candidates, key=lambda each: (cost([each]), each.entry.id))
    if len(candidates) <= _MOST_TO_COMPARE:
        return _fewest(candidates, suffices, cost)
    return min((_fewest(x, suffices, cost) for x in _pools(candidates, suffices)), key=cost)


def _pools(candidates: Sequence[Holding], suffices: _Suffices) -> list[Sequence[Holding]]:
    """Narrow many candidates down to smaller sets that suffice: those of one card, or of a few."""
    by_card: dict[str, list[Holding]] = {}
    for holding in candidates:
        for card_id in dict.fromkeys(grant.card_id for grant in holding.grants):
            by_card.setdefault(card_id, []).append(holding)
    needed = list(candidates)
    for on_card in sorted(by_card.values(), key=len)[::-1]:
        if suffices(rest := [each for each in needed if each not in on_card]):
            needed = rest
    return [*filter(suffices, by_card.values()), needed, candidates]


def _fewest(
    candidates: Sequence[Holding],
    suffices: _Suffices,
    cost: Callable[[Collection[Holding]], tuple[int, int, float]],
) -> Sequence[Holding]:
    """Choose among candidates that suffice together, and come cheapest first."""
    if len(candidates) <= _MOST_TO_COMPARE:
        for count in range(1, len(candidates)):
            for victims in sorted(combinations(candidates, count), key=cost):
                if suffices(victims):
                    return victims
        return candidates
    # Too many to compare. Spare whoever can be spared, first the important, small and costly.
    needed = list(candidates)
    for spared in sorted(
        candidates, key=lambda each: (-cost([each])[1], _size(each), -cost([each])[2])
    ):
        if suffices(rest := [each for each in needed if each is not spared]):
            needed = rest
    return needed


def _size(holding: Holding) -> tuple[float, int, int]:
    return holding.entry.gpus, holding.entry.memory_bytes, holding.entry.millicores
