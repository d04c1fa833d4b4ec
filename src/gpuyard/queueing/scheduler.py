"""One pass over the queue, as a pure function that every waiting process evaluates alike.

Waiters take their turns in the order of `lineup`. One that does not fit preempts if it may. If not,
the first such waiter has room kept for it, which later ones may only backfill or borrow.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.turns import Turn
from gpuyard.model.requests import Grant
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.backfill import Deadline, Reservation, as_passed, reserve, wait_for_cap
from gpuyard.queueing.estimates import LATE_SECONDS, expected_seconds, is_short, limit_of
from gpuyard.queueing.fair_share import FairShare
from gpuyard.queueing.interface import Admission, Expectation, QueueState, Schedule
from gpuyard.queueing.lineup import OVERDUE_SECONDS, Line, Lineup, Tier, is_overdue
from gpuyard.queueing.preemption import Claims, choose_victims, outranks
from gpuyard.queueing.quotas import Account, Accounts, Placed
from gpuyard.queueing.room import (
    CORES,
    MEMORY,
    Barrier,
    Holding,
    Room,
    amount,
    is_scarce,
    refusal,
    usable_by,
    wants_devices,
)

MOST_TASKS_A_PASS = 64
_MOST_RESERVATIONS = 8
_MOST_SHORT_LINES = 16


def schedule(state: QueueState) -> Schedule:
    """Decide who starts now, who waits and why, and who gives way."""
    return _Pass(state).run() if state.waiters else Schedule()


class _Pass:
    def __init__(self, state: QueueState) -> None:
        self._state, self._host, self._now = state, state.host, state.now
        self._room = Room(state)
        self._claims = Claims(self._room)
        # By whether they count preemptible work.
        self._accounts = {
            counts: Accounts(state.host, state.rules, state.bookings, with_preemptible=counts)
            for counts in (False, True)
        }
        self._fair_share = FairShare(state, self._accounts[False])
        lenders = {each for booking in state.bookings for each in booking.turn.borrowed_from}
        self._lineup = Lineup(state.waiters, lenders, self._fair_share, state.now)
        self._short_lines = [
            x for x in self._lineup.lines if is_short(x.waiters[0]) and is_scarce(x.waiters[0])
        ]
        # By array id.
        self._tasks = Counter(booking.array_id for booking in state.bookings if booking.array_id)
        self._reservations: list[Reservation] = []
        # By uid: the first waiter that their cap holds back.
        self._capped: dict[int, Deadline | None] = {}
        # The first waiter of each line that waits for room, in the order of their turns.
        self._blocked: list[Entry] = []
        # What has been refused since the room last changed.
        self._refusals: dict[Hashable, Refusal] = {}
        self._admitted: list[Admission] = []
        self._refused: dict[str, Refusal] = {}
        self._changed: dict[str, Entry] = {}

    def run(self) -> Schedule:
        for line in self._lineup:
            self._serve(line)
        self._note_passes()
        kept = {
            device_id: reservation.waiter.id
            for reservation in reversed(self._reservations)
            for device_id in sorted(reservation.device_ids)
        }
        reserved: dict[str, Expectation] = {}
        for reservation in self._reservations:
            reserved.setdefault(reservation.waiter.id, reservation.expectation())
        return Schedule(
            admitted=self._admitted,
            refused=self._refused,
            changed=list(self._changed.values()),
            kept=kept,
            reserved=reserved,
            valid_until=min(
                (at for at in self._moments() if self._now < at < math.inf), default=None
            ),
        )

    def _serve(self, line: Line) -> None:
        """Give the first waiter of a line its turn."""
        waiter, is_held = line.waiters[0], self._lineup.tier(line) == Tier.ROOM_IS_HELD
        if hindrance := self._hindrance(waiter):
            self._refuse(line, hindrance)
            return
        seconds = expected_seconds(self._state, waiter)
        if is_held:
            self._serve_held(line, seconds)
            return
        barrier = self._barrier(line, self._now + seconds)
        placed = self._place(waiter, barrier)
        if isinstance(placed, Refusal) and waiter.preemptible and barrier.kept:
            placed = self._place(waiter, self._barrier(line, math.inf, borrows=True))
        if not isinstance(placed, Refusal):
            if behind := self._behind_capped(waiter, seconds):
                self._refuse(line, behind)
            elif not self._stands_aside(line):
                self._admit(line, placed, seconds)
        elif placed.is_capped and waiter.preemptible:
            self._lineup.send_beyond_cap(line)
        elif placed.is_capped or not self._preempt(line, seconds):
            self._keep_room(line, placed, seconds)
            self._refuse(line, placed)

    def _hindrance(self, waiter: Entry) -> Refusal | None:
        """Return what holds a waiter back whatever is free."""
        capacity, most = self._state.capacity, waiter.max_parallel
        for name, wanted, whole in (
            (CORES, waiter.millicores, capacity.millicores),
            (MEMORY, waiter.memory_bytes, capacity.memory_bytes),
        ):
            if wanted > whole:
                rule = f"it needs {amount(name, wanted)}, and the host has {amount(name, whole)}"
                return refusal(self._host, waiter, rule, permanent=True)
        if most is not None and self._tasks[waiter.array_id or waiter.id] >= most:
            rule = f"at most {most} of its tasks may run at once"
            return refusal(self._host, waiter, rule)
        return None

    def _account(self, line: Line) -> Account | None:
        waiter = line.waiters[0]
        account = self._accounts[waiter.preemptible][waiter.owner_uid]
        is_capped = account.allowance.is_capped and wants_devices(waiter)
        return account if is_capped and not line.is_beyond_cap else None

    def _barrier(
        self, line: Line, ends_at: float, *, borrows: bool = False, preempts: bool = False
    ) -> Barrier:
        """Return what is closed to a line's first waiter.

        One that borrows respects only held room. One that preempts counts that room as taken.
        """
        waiter = line.waiters[0]
        kept: dict[str, str] = {}
        for reservation in reversed(self._reservations):
            is_closed = reservation.is_held or reservation.waiter.is_placeholder
            is_ignored = (borrows and not is_closed) or (preempts and reservation.is_held)
            if not is_ignored and reservation.binds(waiter):
                kept |= dict.fromkeys(reservation.bars(waiter, ends_at), reservation.waiter.title)
        return Barrier(kept, self._account(line))

    def _place(self, waiter: Entry, barrier: Barrier) -> Placed:
        asked = waiter.requests, waiter.millicores, waiter.memory_bytes
        key = asked, barrier.account, frozenset(barrier.kept.items())
        placed = self._refusals.get(key) or barrier.place(self._room.space, waiter)
        if isinstance(placed, Refusal):
            self._refusals[key] = placed
        return placed

    def _behind_capped(self, waiter: Entry, seconds: float) -> Refusal | None:
        """Refuse a waiter that would put off an earlier one of its owner's, by filling the cap."""
        ahead = self._capped.get(waiter.owner_uid)
        if not ahead or waiter.preemptible or not wants_devices(waiter):
            return None
        if ahead.is_met_by(waiter, self._now + seconds):
            return None
        rule = f"behind its owner's {ahead.waiter.name}, which waits for room under their cap"
        return self._accounts[False][waiter.owner_uid].refuse(waiter.requests, rule)

    def _stands_aside(self, line: Line) -> bool:
        """Let a short job go before a preemptible one that it might preempt at once."""
        waiter = line.waiters[0]
        if not waiter.preemptible or waiter.is_placeholder or not is_scarce(waiter):
            return False
        rivals = (
            rival
            for rival in self._short_lines
            if not rival.is_done
            and rival.is_beyond_cap <= line.is_beyond_cap
            and outranks(rival.waiters[0], waiter)
        )
        for rival in islice(rivals, _MOST_SHORT_LINES):
            short = rival.waiters[0]
            barrier = self._barrier(rival, self._now + expected_seconds(self._state, short))
            space = self._room.without(self._claims.of(short, rival.is_beyond_cap))
            if not (self._hindrance(short) or isinstance(barrier.place(space, short), Refusal)):
                rival.followers.append(line)
                return True
        return False

    def _admit(self, line: Line, grants: tuple[Grant, ...], seconds: float) -> None:
        waiter, ends_at = line.waiters[0], self._now + seconds
        is_firm = limit_of(waiter) is not None
        holding = Holding.of(self._host, waiter, grants, ends_at, is_firm)
        passed = tuple(
            reservation.waiter.id
            for reservation in self._reservations
            if (waiter.preemptible or is_firm) and self._takes_from(reservation, holding)
        )
        lenders = passed if waiter.preemptible else ()
        has_preempted = line.tasks_held > 0 and is_short(waiter)
        turn = Turn(
            expected_seconds=0 if is_firm else seconds,
            went_ahead=has_preempted or bool(passed and not lenders),
            borrowed_from=lenders,
        )
        self._admitted.append(Admission(replace(waiter, turn=turn), grants))
        self._room.admit(holding)
        for reservation in self._reservations:
            if reservation.waiter.id not in lenders:
                reservation.note(holding)
        self._count(line, grants)

    @staticmethod
    def _takes_from(reservation: Reservation, holding: Holding) -> bool:
        barred = reservation.bars(holding.entry, math.inf)
        return not reservation.is_held and (
            not barred.isdisjoint(holding.device_ids)
            or (CORES in barred and holding.entry.millicores > 0)
            or (MEMORY in barred and holding.entry.memory_bytes > 0)
        )

    def _count(self, line: Line, grants: tuple[Grant, ...]) -> None:
        """Count what a line's first waiter has been given or promised, and move the line on."""
        waiter = line.waiters[0]
        self._refusals.clear()
        self._fair_share.add(waiter, self._host.weigh(grants))
        for counts_preemptible in {True, waiter.preemptible}:
            self._accounts[counts_preemptible][waiter.owner_uid].add(grants)
        self._tasks[waiter.array_id or waiter.id] += 1
        line.tasks_served += 1
        if line.tasks_served >= min(waiter.tasks_left or 1, MOST_TASKS_A_PASS):
            line.waiters.popleft()
            line.tasks_served = line.tasks_held = 0
        if line.waiters:
            self._lineup.put_back(line)
        else:
            self._lineup.finish(line)

    def _refuse(self, line: Line, why: Refusal) -> None:
        # An array may be refused after some of its tasks were admitted or had room held.
        if line.waiters[0].id in self._refused:
            line.waiters.popleft()
        self._refused |= dict.fromkeys([waiter.id for waiter in line.waiters], why)
        self._lineup.finish(line)

    def _change(self, entry: Entry, turn: Turn) -> None:
        if turn != self._turn(entry):
            self._changed[entry.id] = replace(entry, turn=turn)

    def _turn(self, entry: Entry) -> Turn:
        return self._changed.get(entry.id, entry).turn

    def _promised(self) -> list[Holding]:
        return [reservation.promise for reservation in self._reservations if reservation.is_held]

    def _preempt(self, line: Line, seconds: float) -> bool:
        """Have others give way to a line's first waiter, if it may and then fits."""
        waiter, claims = line.waiters[0], self._claims
        if not claims.exist or waiter.is_placeholder:
            return False
        candidates = claims.of(waiter, line.is_beyond_cap)
        if not (candidates or claims.on_leaving(waiter, line.is_beyond_cap)):
            return False
        notice_seconds = max(each.entry.notice_seconds for each in (*candidates, *claims.leaving))
        if self._behind_capped(waiter, notice_seconds + seconds):
            return False
        barrier = self._barrier(line, self._now + notice_seconds + seconds, preempts=True)
        promised = self._promised()
        victims = choose_victims(self._room, waiter, barrier, candidates, claims.leaving, promised)
        if victims is None:
            return False
        space = self._room.without([*claims.leaving, *victims], promised)
        if isinstance(placed := barrier.place(space, waiter), Refusal):
            return False
        claims.dismiss(victims)
        for booking in (victim.entry for victim in victims):
            leaves_by = self._now + booking.notice_seconds
            self._change(
                booking, replace(booking.turn, gives_way_to=waiter.id, leaves_by=leaves_by)
            )
        held, turn = self._hold(line, placed, seconds), self._turn(waiter)
        ids = held.promise.device_ids.union(turn.room_ids if line.tasks_held else ())
        turn = replace(
            turn,
            room_until=max(
                held.starts_at + LATE_SECONDS, turn.room_until if line.tasks_held else 0
            ),
            # Each task that is booked counts it down, also one that needed nobody to give way.
            room_tasks=line.tasks_served + 1,
            room_ids=tuple(sorted(ids)),
            barred_ids=tuple(sorted(barrier.kept.keys() - {CORES, MEMORY})),
        )
        self._change(waiter, turn)
        line.tasks_held = turn.room_tasks
        self._count(line, placed)
        return True

    def _serve_held(self, line: Line, seconds: float) -> None:
        """Start a waiter that others give way to, or go on holding their room for it."""
        waiter, turn = line.waiters[0], line.waiters[0].turn
        others = {
            device_id
            for each in self._lineup.lines
            if each.waiters and not each.is_done and self._lineup.tier(each) == Tier.ROOM_IS_HELD
            for device_id in each.waiters[0].turn.room_ids
        }
        barred = others.union(turn.barred_ids).difference(turn.room_ids)
        account = None if waiter.preemptible else self._account(line)
        kept = {**dict.fromkeys(barred, "another job"), **self._barrier(line, math.inf).kept}
        placed = Barrier(kept, account).place(self._room.space, waiter)
        if not isinstance(placed, Refusal):
            line.tasks_held += 1
            self._admit(line, placed, seconds)
            return
        kept = dict.fromkeys(self._host.by_id.keys() - turn.room_ids, "another job")
        soon = self._room.without(self._claims.leaving, self._promised())
        placed = Barrier(kept, account).place(soon, waiter)
        if isinstance(placed, Refusal):  # Its room is lost, so it takes an ordinary turn.
            line.waiters[0] = replace(waiter, turn=replace(turn, room_tasks=line.tasks_held))
            self._change(waiter, line.waiters[0].turn)
            self._lineup.put_back(line)
            return
        self._hold(line, placed, seconds)
        line.tasks_held += 1
        self._count(line, placed)

    def _hold(self, line: Line, grants: tuple[Grant, ...], seconds: float) -> Reservation:
        """Hold room that leaving bookings still have."""
        waiter, leaving = line.waiters[0], self._claims.leaving
        ids = Holding.of(self._host, waiter, grants, 0, False).device_ids
        awaited = [x.entry for x in leaving if x.device_ids & ids] or [x.entry for x in leaving]
        starts_at = max([self._now, *(self._turn(booking).leaves_by for booking in awaited)])
        promise = Holding(waiter, grants, ids, starts_at + seconds, False)
        for earlier in self._reservations:
            earlier.note(promise)
        held = Reservation(
            waiter=waiter,
            now=self._now,
            starts_at=starts_at,
            is_firm=True,
            promise=promise,
            then=self._room.without(leaving, [*self._promised(), promise]),
            usable=usable_by(self._host, waiter),
            is_held=True,
            admitted_before=len(self._room.admitted),
        )
        self._reservations.append(held)
        names = ", ".join(booking.title for booking in awaited[:3]) or "others"
        names += f" and {len(awaited) - 3} more" if len(awaited) > 3 else ""
        rule = f"{names} must give way first"
        self._refused.setdefault(waiter.id, refusal(self._host, waiter, rule))
        return held

    def _keep_room(self, line: Line, why: Refusal, seconds: float) -> None:
        """Keep room for a refused waiter, unless all that it could use is an earlier one's."""
        waiter, uid = line.waiters[0], line.waiters[0].owner_uid
        if why.permanent or line.is_beyond_cap:
            return
        self._blocked.append(waiter)
        deadline: Deadline | None = None
        if why.is_capped:
            has_others = len(self._lineup.lines) > 1
            if uid not in self._capped and has_others:
                deadline = self._capped[uid] = wait_for_cap(self._room, waiter)
        elif self._deserves_reservation(waiter):
            gone = [*self._claims.leaving, *self._claims.of(waiter)]
            promised = [each.promise for each in self._reservations if each.binds(waiter)]
            if deadline := reserve(self._room, waiter, seconds, gone, promised):
                self._reservations.append(deadline)
        if deadline and deadline.waiter is not waiter:
            counted = deadline.waiter.turn
            turn = self._turn(waiter)
            self._change(
                waiter, replace(turn, delays=counted.delays, counted_until=counted.counted_until)
            )

    def _deserves_reservation(self, waiter: Entry) -> bool:
        is_contested = self._claims.exist or waiter.millicores or waiter.memory_bytes
        if not (is_contested and len(self._lineup.lines) > 1) and self._room.is_full:
            return False
        earlier = [each for each in self._reservations if not each.is_held and each.binds(waiter)]
        if not earlier or waiter.is_placeholder:
            return True
        if len(earlier) >= _MOST_RESERVATIONS:
            return False
        if is_overdue(waiter, self._now):
            return True
        return bool(usable_by(self._host, waiter).difference(*(each.usable for each in earlier)))

    def _deadlines(self) -> list[Deadline]:
        return [*self._reservations, *filter(None, self._capped.values())]

    def _note_passes(self) -> None:
        """Note when each user's next waiter, and each that has a deadline, is first passed."""
        passers = [each.entry for each in self._room.admitted if is_scarce(each.entry)]
        if not passers:
            return
        with_deadline = {deadline.waiter.id for deadline in self._deadlines()}
        served: set[tuple[int, int]] = set()
        idle = None
        for waiter in self._blocked:
            own = waiter.owner_uid, waiter.priority
            if own in served and waiter.id not in with_deadline:
                continue
            turn = self._turn(waiter)
            if turn.passed_at is None and _is_passed(waiter, passers):
                idle = idle or self._room.without([*self._room.booked, *self._room.admitted])
                if not idle.fits(waiter):
                    continue
                self._change(waiter, as_passed(self._room, turn))
            served.add(own)

    def _moments(self) -> Iterator[float]:
        """Yield the times at which the answer could change by itself."""
        for booking in (holding.entry for holding in self._claims.leaving):
            yield self._turn(booking).leaves_by + LATE_SECONDS
        if not (deadlines := self._deadlines()):
            return
        yield from (each.ends_at for each in self._room.booked if not each.end_is_firm)
        uids = {waiter.owner_uid for waiter in self._blocked}
        for waiter in self._blocked:
            if (passed_at := self._turn(waiter).passed_at) is not None:
                yield passed_at + OVERDUE_SECONDS
        for waiter in (deadline.waiter for deadline in deadlines):
            yield self._turn(waiter).room_until
            yield from (self._fair_share.overtakes_at(uid, waiter.owner_uid) for uid in uids)


def _is_passed(waiter: Entry, admitted: Sequence[Entry]) -> bool:
    """Whether any of them is another user's, or came after it."""
    return any(each.owner_uid != waiter.owner_uid or each.rank > waiter.rank for each in admitted)
