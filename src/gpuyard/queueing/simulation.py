"""A queue on a virtual clock, which does with each schedule what the real host would."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import Standing
from gpuyard.ledger.turns import Turn
from gpuyard.placement.host import IDLE
from gpuyard.queueing.interface import Admission, QueueState, Schedule
from gpuyard.queueing.lineup import kind_of

# How many of each kind of waiter a pass is shown. If it admits them all, another follows.
_MOST_SHOWN = 16
_rank = attrgetter("rank")


class Simulation:
    def __init__(self, state: QueueState) -> None:
        self._start, self._host, self.now = state, state.host, state.now
        self._uses = dict(state.usage.uses)
        self._standings = dict(state.standings)
        self.bookings = {booking.id: booking for booking in state.bookings}
        self.lines: dict[Hashable, list[Entry]] = {}
        for waiter in state.waiters:
            self.lines.setdefault(kind_of(waiter), []).append(waiter)
        # Whether another pass now could not start anything more.
        self.is_settled = False

    def waiters(self) -> Iterator[Entry]:
        for line in self.lines.values():
            yield from line

    def state(self) -> QueueState:
        return replace(
            self._start,
            usage=replace(self._start.usage, uses=self._uses),
            bookings=list(self.bookings.values()),
            waiters=[waiter for line in self.lines.values() for waiter in line[:_MOST_SHOWN]],
            standings=self._standings,
            now=self.now,
        )

    def submit(self, waiter: Entry) -> None:
        insort(self.lines.setdefault(kind_of(waiter), []), waiter, key=_rank)

    def apply(self, plan: Schedule) -> list[Entry]:
        """Store what a pass has changed, and book all that it admits. Return those bookings."""
        for entry in plan.changed:
            if entry.id in self.bookings:
                self.bookings[entry.id] = entry
            else:
                line, at = self._find(entry)
                line[at] = entry
        booked = [self._book(admission) for admission in plan.admitted]
        # A start can change whom room is kept for, and whose work is beyond their cap.
        is_contested = plan.reserved or any(each.preemptible for each in self.bookings.values())
        self.is_settled = not (is_contested and (booked or plan.changed)) and all(
            line[0].id in plan.refused for line in self.lines.values()
        )
        return booked

    def _find(self, waiter: Entry) -> tuple[list[Entry], int]:
        line = self.lines[kind_of(waiter)]
        if line[0].id == waiter.id:
            return line, 0
        at = bisect_left(line, waiter.rank, key=_rank)
        if at == len(line) or line[at].id != waiter.id:
            at = [each.id for each in line].index(waiter.id)
        return line, at

    def _book(self, admission: Admission) -> Entry:
        entry, grants = admission.entry, admission.grants
        line, at = self._find(entry)
        left = line[at].tasks_left or 1
        if left > 1:
            line[at] = replace(line[at], tasks_left=left - 1, turn=line[at].turn.after_task())
        else:
            del line[at]
        if not line:
            del self.lines[kind_of(entry)]
        if entry.tasks_left is not None:
            array_id = entry.array_id or entry.id
            entry = replace(entry, id=f"{entry.id}/{left}", array_id=array_id, tasks_left=None)
        weight = self._host.weigh(grants)
        booking = replace(entry, grants=grants, granted_at=self.now, weight=weight)
        self.bookings[booking.id] = booking
        self._host.book(self._uses, grants, booking.title)
        return booking

    def end(self, booking_id: str, *, requeues: bool = False) -> None:
        booking = self.bookings.pop(booking_id)
        standing = self._standings.get(booking.owner_uid, Standing())
        self._standings[booking.owner_uid] = standing.after(booking, self.now)
        grants = booking.grants or ()
        if all(
            x.whole and not (x.place or x.overbooks) and self._is_alone(x.device_id) for x in grants
        ):
            for grant in grants:
                self._uses[grant.device_id] = self._start.usage.outside.get(grant.device_id, IDLE)
        else:
            self._uses = dict(self._start.usage.outside)
            for other in self.bookings.values():
                self._host.book(self._uses, other.grants or (), other.title)
        if requeues:
            self.submit(replace(booking, grants=None, granted_at=None, weight=None, turn=Turn()))

    def _is_alone(self, device_id: str) -> bool:
        return len(self._uses.get(device_id, IDLE).holders) == 1
