"""Room that is kept for a waiter, and who may use it meanwhile.

A later job may if it is expected to end before the waiter starts, or if both fit then.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.turns import Turn
from gpuyard.model.requests import Steps
from gpuyard.placement.allocator import place_together, reject
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.estimates import SHORT_SECONDS, limit_of
from gpuyard.queueing.interface import Expectation
from gpuyard.queueing.lineup import MOST_DELAYS
from gpuyard.queueing.preemption import outranks
from gpuyard.queueing.quotas import Accounts
from gpuyard.queueing.room import CORES, MEMORY, Holding, Room, Space, usable_by

# After this many delays, only jobs that are guessed to take at most this long may pass a waiter.
_DELAYS_TO_BE_WARY = 3
_WARY_SECONDS = 3 * 3600

# Whether the waiter could start once these holdings had ended.
_StartsWithout = Callable[[Sequence[Holding]], bool]


class Deadline(Struct, kw_only=True):
    """When a waiter is expected to start, which those that pass it must not put off."""

    waiter: Entry
    now: float
    starts_at: float
    is_firm: bool

    @property
    def trusts_guesses(self) -> bool:
        return self.waiter.turn.delays < MOST_DELAYS and not self.waiter.is_placeholder

    def is_met_by(self, entry: Entry, ends_at: float) -> bool:
        if limit_of(entry) is not None:
            return ends_at <= self.starts_at
        is_wary = self.waiter.turn.delays >= _DELAYS_TO_BE_WARY
        if not self.trusts_guesses or (is_wary and ends_at > self.now + _WARY_SECONDS):
            return False
        # A start that is itself a guess is not known to within minutes.
        return ends_at <= self.starts_at or (
            not self.is_firm and ends_at < self.now + SHORT_SECONDS
        )


class Reservation(Deadline, kw_only=True):
    # What the waiter is to have, and the host at its start with that in place.
    promise: Holding
    then: Space
    # All that could serve it.
    usable: frozenset[str]
    # Others are giving way to it, so nobody may borrow its room.
    is_held: bool = False
    # How many waiters the pass had admitted before its turn.
    admitted_before: int

    @property
    def _keeps_all(self) -> bool:
        """Whether it keeps all that could serve it, since nobody knows what will be free first."""
        return not (self.trusts_guesses or self.is_firm or self.is_held)

    @property
    def device_ids(self) -> frozenset[str]:
        return self.usable - {CORES, MEMORY} if self._keeps_all else self.promise.device_ids

    def binds(self, entry: Entry) -> bool:
        """Whether an entry has to respect it. One that could preempt its waiter need not."""
        return self.is_held or self.waiter.is_placeholder or not outranks(entry, self.waiter)

    def bars(self, entry: Entry, ends_at: float) -> frozenset[str]:
        """Return the devices, CORES and MEMORY that an entry may not take until that time."""
        if not self.is_held and self.is_met_by(entry, ends_at):
            return frozenset()
        if self._keeps_all:
            return self.usable
        barred = self.promise.device_ids
        if len(requests := [request for request in entry.requests if request.count != 0]) == 1:
            barred = barred.intersection(reject(self.then.host, self.then.uses, requests[0]))
        return barred | self.usable.intersection(self.then.lacks(entry))

    def expectation(self) -> Expectation:
        return Expectation(
            position=self.admitted_before + 1,
            starts_at=self.starts_at,
            start_is_firm=self.is_firm,
            ends_at=self.promise.ends_at,
            end_is_firm=self.is_firm and limit_of(self.waiter) is not None,
            device_ids=tuple(grant.device_id for grant in self.promise.grants),
        )

    def note(self, admitted: Holding) -> None:
        if self.is_held or admitted.ends_at > self.starts_at:
            self.then.add(admitted.entry, admitted.grants)


def reserve(
    room: Room,
    waiter: Entry,
    seconds: float,
    gone: Sequence[Holding],
    promised: Sequence[Holding],
) -> Reservation | None:
    """Keep the room that is expected to be free first. `gone` is what the waiter can have at will.

    Nothing is kept if faults or outside programs are in its way, since that would not help.
    """

    def space_without(ended: Sequence[Holding]) -> Space:
        real = [holding for holding in ended if holding not in promised]
        return room.without([*gone, *real], [x for x in promised if x not in ended])

    def starts_without(ended: Sequence[Holding]) -> bool:
        return space_without(ended).fits(waiter)

    usable = usable_by(room.host, waiter)
    in_the_way = [
        holding
        for holding in (*room.booked, *room.admitted, *promised)
        if holding not in gone and _competes(holding, usable)
    ]
    if (ended := _first_to_end(in_the_way, starts_without)) is None:
        return None
    then = space_without(ended)
    # Of what is free then, it takes what is busy now, which leaves the most for others.
    steps = Steps(scores=("most-held",), bind="score")
    requests = [replace(x, steps=replace(steps, filters=x.steps.filters)) for x in waiter.requests]
    placed = place_together(room.host, then.uses, requests, room.space.uses)
    if isinstance(placed, Refusal):  # Its containers fit only as its own steps place them.
        placed = place_together(room.host, then.uses, waiter.requests)
    assert not isinstance(placed, Refusal)
    then.add(waiter, placed)
    starts_at = ended[-1].ends_at if ended else room.now
    return Reservation(
        waiter=_with_delays(room, waiter, in_the_way, starts_without),
        now=room.now,
        starts_at=starts_at,
        is_firm=all(holding.end_is_firm for holding in ended),
        promise=Holding.of(room.host, waiter, placed, starts_at + seconds, False),
        then=then,
        usable=usable,
        admitted_before=len(room.admitted),
    )


def wait_for_cap(room: Room, waiter: Entry) -> Deadline | None:
    """Return when enough of its owner's other work will have ended for a waiter to start."""
    own = [
        holding
        for holding in (*room.booked, *room.admitted)
        if holding.entry.owner_uid == waiter.owner_uid and not holding.entry.preemptible
    ]

    def starts_without(ended: Sequence[Holding]) -> bool:
        left = [replace(x.entry, grants=x.grants) for x in own if x not in ended]
        return Accounts(room.host, room.state.rules, left)[waiter.owner_uid].has_room_for(waiter)

    if not (ended := _first_to_end(own, starts_without)):
        return None
    return Deadline(
        waiter=_with_delays(room, waiter, own, starts_without),
        now=room.now,
        starts_at=ended[-1].ends_at,
        is_firm=all(holding.end_is_firm for holding in ended),
    )


def _competes(holding: Holding, usable: frozenset[str]) -> bool:
    return (
        not usable.isdisjoint(holding.device_ids)
        or (CORES in usable and holding.entry.millicores > 0)
        or (MEMORY in usable and holding.entry.memory_bytes > 0)
    )


def _first_to_end(
    holdings: Sequence[Holding], starts_without: _StartsWithout
) -> list[Holding] | None:
    """Return the holdings that will have ended when the waiter can start. None if it never can."""
    by_end = sorted(holdings, key=lambda holding: holding.ends_at)
    counts = range(len(by_end) + 1)
    count = bisect_left(counts, True, key=lambda count: starts_without(by_end[:count]))
    if count > len(by_end):
        return None
    return [each for each in by_end if count and each.ends_at <= by_end[count - 1].ends_at]


def _with_delays(
    room: Room, waiter: Entry, in_the_way: Sequence[Holding], starts_without: _StartsWithout
) -> Entry:
    """Count a delay if only jobs that were booked since the last one keep the waiter out."""
    turn = waiter.turn
    if turn.passed_at is None or turn.delays >= MOST_DELAYS:
        return waiter
    passers = [
        holding
        for holding in in_the_way
        if (granted_at := holding.entry.granted_at) is not None
        and turn.counted_until < granted_at <= room.now
        and holding.entry.priority <= waiter.priority
        and not outranks(holding.entry, waiter)
    ]
    if not (passers and starts_without(passers)):
        return waiter
    counted = replace(turn, delays=turn.delays + 1, counted_until=_last_booked_at(room))
    return replace(waiter, turn=counted)


def as_passed(room: Room, turn: Turn) -> Turn:
    """Return the turn of a waiter that is passed for the first time."""
    return replace(turn, passed_at=room.now, delays=0, counted_until=_last_booked_at(room))


def _last_booked_at(room: Room) -> float:
    times = (booking.granted_at or 0 for booking in room.state.bookings)
    return max((granted_at for granted_at in times if granted_at <= room.now), default=0)
