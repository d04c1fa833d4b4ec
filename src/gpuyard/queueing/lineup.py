"""The order in which waiters take their turns.

Placeholders come first, then waiters whose room is held. The rest go by priority. Within one, the
overdue come first, and then the users with the least use, each with their jobs as they arrived.
Preemptible work beyond its owner's cap comes last.
"""

import heapq
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from enum import IntEnum

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import HALF_LIFE_SECONDS, LONGEST_SECONDS
from gpuyard.ledger.turns import Turn
from gpuyard.queueing.fair_share import FairShare

# A waiter is overdue after this many delays, or this long after it was first passed.
MOST_DELAYS = 6
OVERDUE_SECONDS = HALF_LIFE_SECONDS
_BLANK = Turn()


class Tier(IntEnum):
    PLACEHOLDER = 0
    ROOM_IS_HELD = 1
    ORDINARY = 2
    BEYOND_CAP = 3


_Key = tuple[Tier, int, bool, float, float, str]


def kind_of(entry: Entry) -> Hashable:
    """Return what waiters have in common if one refusal holds for them all."""
    return (
        entry.owner_uid,
        entry.priority,
        entry.requests,
        entry.time_limit_seconds,
        entry.preemptible,
        entry.millicores,
        entry.memory_bytes,
        entry.array_id if entry.tasks_left is None else entry.id,
        entry.is_placeholder,
    )


def is_overdue(waiter: Entry, now: float) -> bool:
    turn = waiter.turn
    if turn.passed_at is None:
        return False
    return turn.delays >= MOST_DELAYS or now >= turn.passed_at + OVERDUE_SECONDS


def overdue_turn(since: float) -> Turn:
    """Return the turn of a waiter that is to go first in its priority, whatever its owner's use."""
    return Turn(passed_at=since, delays=MOST_DELAYS)


def has_room_held(waiter: Entry, now: float) -> bool:
    return waiter.turn.room_tasks > 0 and now < waiter.turn.room_until < now + LONGEST_SECONDS


class Line:
    """Waiters of one kind, in their order. An array is a line of its own."""

    __slots__ = "followers", "is_beyond_cap", "is_done", "tasks_held", "tasks_served", "waiters"

    def __init__(self, first: Entry) -> None:
        self.waiters = deque([first])
        self.is_beyond_cap = self.is_done = False
        # Of its first waiter: how many tasks this pass has admitted or holds room for, and how
        # many of those have room from others.
        self.tasks_served = self.tasks_held = 0
        # Lines that stand aside until this one has had its turn.
        self.followers: list[Line] = []


class Lineup:
    def __init__(
        self, waiters: Iterable[Entry], lenders: set[str], fair_share: FairShare, now: float
    ) -> None:
        """`lenders` are the ids of the waiters that bookings have borrowed from."""
        self._fair_share, self._now = fair_share, now
        lines: dict[Hashable, Line] = {}
        for waiter in waiters:
            is_plain = waiter.turn == _BLANK and waiter.id not in lenders
            kind = kind_of(waiter) if is_plain else waiter.id
            if line := lines.get(kind):
                line.waiters.append(waiter)
            else:
                lines[kind] = Line(waiter)
        self.lines = list(lines.values())
        # By tier, priority and owner, a heap of lines. One user's use moves all of theirs alike.
        self._own: dict[Hashable, list[tuple[float, str, Line]]] = {}
        self._heap: list[tuple[_Key, int, list[tuple[float, str, Line]]]] = []
        self._pushes = 0
        for line in self.lines:
            self.put_back(line)

    def tier(self, line: Line) -> Tier:
        first = line.waiters[0]
        if first.is_placeholder:
            return Tier.PLACEHOLDER
        if has_room_held(first, self._now) and line.tasks_held < first.turn.room_tasks:
            return Tier.ROOM_IS_HELD
        return Tier.BEYOND_CAP if line.is_beyond_cap else Tier.ORDINARY

    def _is_overdue(self, line: Line) -> bool:
        return not line.tasks_served and is_overdue(line.waiters[0], self._now)

    def _key(self, line: Line) -> _Key:
        first, tier = line.waiters[0], self.tier(line)
        if tier <= Tier.ROOM_IS_HELD:
            return tier, 0, False, first.turn.room_until, first.arrived_at, first.id
        if self._is_overdue(line):
            since = first.turn.passed_at or 0
            return tier, -first.priority, False, since, first.arrived_at, first.id
        use = self._fair_share.use(first.owner_uid)
        return tier, -first.priority, True, use, first.arrived_at, first.id

    def put_back(self, line: Line) -> None:
        first, tier = line.waiters[0], self.tier(line)
        own: list[tuple[float, str, Line]] = []
        if tier > Tier.ROOM_IS_HELD and not self._is_overdue(line):
            own = self._own.setdefault((tier, first.priority, first.owner_uid), own)
        heapq.heappush(own, (first.arrived_at, first.id, line))
        if own[0][2] is line:
            self._push(self._key(line), own)

    def _push(self, key: _Key, own: list[tuple[float, str, Line]]) -> None:
        self._pushes += 1
        heapq.heappush(self._heap, (key, self._pushes, own))

    def finish(self, line: Line) -> None:
        line.is_done = True
        self._release_followers(line)

    def send_beyond_cap(self, line: Line) -> None:
        line.is_beyond_cap = True
        self._release_followers(line)
        self.put_back(line)

    def _release_followers(self, line: Line) -> None:
        while line.followers:
            self.put_back(line.followers.pop())

    def __iter__(self) -> Iterator[Line]:
        """Take out the lines one by one. Those that are put back come again."""
        while self._heap:
            stored, _, own = heapq.heappop(self._heap)
            if not own:
                continue
            # Use only grows during a pass, so a stored key is never too late.
            if (key := self._key(own[0][2])) > stored:
                self._push(key, own)
                continue
            line = heapq.heappop(own)[2]
            if own:
                self._push(key, own)
            yield line
