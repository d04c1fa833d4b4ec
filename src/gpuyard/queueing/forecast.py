"""When each waiter will start, if nobody else arrives and every job runs as long as expected.

The head of the queue is played through the real scheduler, and the rest is extrapolated.
"""

import math
from collections.abc import Hashable, Mapping

from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.turns import Turn
from gpuyard.queueing.estimates import expected_end, limit_of
from gpuyard.queueing.extrapolation import extrapolate
from gpuyard.queueing.interface import Expectation, QueueState, Schedule
from gpuyard.queueing.room import CORES, MEMORY
from gpuyard.queueing.scheduler import schedule
from gpuyard.queueing.simulation import Simulation

# The work of playing is counted, not timed, so that every process foresees the same.
# A unit is about what it takes to refuse one kind of waiter.
MOST_WORK = 160
_WORK_OF_A_PASS = 3
_WORK_OF_A_START = 3
_UNSEEN = "/behind"


def forecast(
    state: QueueState, plan: Schedule, behind: Mapping[str, int] = {}, most_work: float = MOST_WORK
) -> dict[str, Expectation]:
    """Return what is foreseen for each waiter, booking and array, by id. `plan` is the state's.

    `behind` says how many more waiters like one stand right behind it, which the state leaves out.
    """
    run = _Forecast(state, behind)
    run.play(plan, most_work)
    run.extrapolate()
    return run.expectations()


class _Forecast:
    def __init__(self, state: QueueState, behind: Mapping[str, int]) -> None:
        self._state, self._simulation = state, Simulation(state)
        self._waiters = {waiter.id: waiter for waiter in state.waiters}
        for waiter_id, count in behind.items():
            if count > 0 and (like := self._waiters.get(waiter_id)):
                # They wait as an array does, but each has a place of its own.
                most = None if like.tasks_left is not None else like.max_parallel
                unseen = replace(like, id=waiter_id + _UNSEEN, tasks_left=count, turn=Turn())
                self._simulation.submit(replace(unseen, max_parallel=most, is_placeholder=False))
        # By booking id: when it ends, and whether that is firm.
        self._ends = {each.id: expected_end(state, each) for each in state.bookings}
        self._found = {
            key: Expectation(ends_at=ends_at, end_is_firm=is_firm)
            for key, (ends_at, is_firm) in self._ends.items()
        }
        # By array id: the same for its last task.
        self._array_ends: dict[str, tuple[float, bool]] = {}
        for booking in (each for each in state.bookings if each.array_id):
            self._note_task(booking.array_id or "", *self._ends[booking.id])
        # Waiters in the order of their turns, each with its number of places.
        self._turns: list[tuple[Entry, int]] = []
        self._placed: set[str] = set()
        self._reserved: dict[str, Expectation] = {}
        # Firm starts on kept room, which hold whatever is guessed of the jobs that pass.
        self._promised: dict[str, Expectation] = {}
        self._never: set[str] = set()
        # What has been freed by the end of a job with no time limit.
        self._doubted: set[Hashable] = set()
        self._has_guessed = False

    def play(self, plan: Schedule, most_work: float) -> None:
        simulation, work = self._simulation, 0
        self._never = {key for key, refusal in plan.refused.items() if refusal.permanent}
        while True:
            self._note_promises(plan)
            self._apply(plan)
            work += _WORK_OF_A_PASS + len(simulation.lines) + _WORK_OF_A_START * len(plan.admitted)
            if not simulation.lines or work > most_work:
                return
            if simulation.is_settled and not self._advance(plan.valid_until):
                self._never |= {waiter.id for waiter in simulation.waiters()}
                return
            plan = schedule(simulation.state())

    def _note_promises(self, plan: Schedule) -> None:
        for key, expected in plan.reserved.items():
            if (waiter := self._waiters.get(key)) and expected.start_is_firm:
                rests_on = *expected.device_ids, CORES, MEMORY, waiter.owner_uid
                is_first = expected.position == 1 or not self._doubted
                if is_first and not self._has_guessed and self._doubted.isdisjoint(rests_on):
                    self._promised.setdefault(key, expected)

    def _apply(self, plan: Schedule) -> None:
        now = self._simulation.now
        for victim in (entry for entry in plan.changed if entry.turn.gives_way_to):
            self._ends[victim.id] = min(self._ends[victim.id], (victim.turn.leaves_by, True))
            if now == self._state.now and victim.id in self._found:
                ends_at, is_firm = self._ends[victim.id]
                self._found[victim.id] = Expectation(ends_at=ends_at, end_is_firm=is_firm)
        for admission, booking in zip(plan.admitted, self._simulation.apply(plan), strict=True):
            waiter = admission.entry
            self._reserved.pop(waiter.id, None)
            is_firm = now == self._state.now or self._follows_from_limits(booking)
            self._has_guessed |= not is_firm
            has_limit = limit_of(booking) is not None
            ends_at = now + (limit_of(booking) or booking.turn.expected_seconds)
            self._ends[booking.id] = ends_at, has_limit
            self._note_task(booking.array_id, ends_at, is_firm and has_limit)
            if waiter.id in self._waiters and waiter.id not in self._found:
                self._found[waiter.id] = Expectation(
                    starts_at=now,
                    start_is_firm=is_firm,
                    ends_at=ends_at,
                    end_is_firm=is_firm and has_limit,
                    device_ids=tuple(grant.device_id for grant in admission.grants),
                )
        turns = [(at + 1, True, each.entry) for at, each in enumerate(plan.admitted)]
        for waiter_id, expected in plan.reserved.items():
            if waiter_id in self._waiters:
                is_sure = not (self._has_guessed or self._doubted)
                unsure = replace(expected, start_is_firm=False, end_is_firm=False)
                self._reserved[waiter_id] = expected if is_sure else unsure
                turns.append((expected.position or 0, False, self._waiters[waiter_id]))
        for _, _, waiter in sorted(turns, key=lambda turn: turn[:2]):
            self._take_turn(waiter, 1)

    def _advance(self, valid_until: float | None) -> bool:
        """Move on to the next time at which anything happens. False if nothing ever does."""
        simulation = self._simulation
        now = min([valid_until or math.inf, *(ends_at for ends_at, _ in self._ends.values())])
        if now == math.inf:
            return False
        simulation.now = now
        for key in [key for key, (ends_at, _) in self._ends.items() if ends_at <= now]:
            booking = simulation.bookings[key]
            if not self._ends.pop(key)[1]:
                self._doubted |= self._resources_of(booking)
            gives_way = bool(booking.turn.gives_way_to) and now >= booking.turn.leaves_by
            simulation.end(key, requeues=gives_way)
        return True

    def _resources_of(self, booking: Entry) -> set[Hashable]:
        host, uid = self._state.host, booking.owner_uid
        resources: set[Hashable] = {
            device_id for grant in booking.grants or () for device_id, _ in host.affected(grant)
        }
        for name, is_used in (
            (CORES, booking.millicores),
            (MEMORY, booking.memory_bytes),
            (booking.array_id, booking.max_parallel),
            (uid, booking.grants and self._state.rules.of(uid).is_capped),
        ):
            if is_used:
                resources.add(name)
        return resources

    def _follows_from_limits(self, booking: Entry) -> bool:
        """Whether a start rests on no guess: of what frees its room, or of whom it passes."""
        passes_on_a_guess = any(
            not (expected.start_is_firm and limit_of(booking))
            for expected in self._reserved.values()
        )
        if self._has_guessed or passes_on_a_guess:
            return False
        return self._doubted.isdisjoint(self._resources_of(booking))

    def _note_task(self, array_id: str | None, ends_at: float, is_firm: bool) -> None:
        if array_id:
            latest, was_firm = self._array_ends.get(array_id, (0, True))
            self._array_ends[array_id] = max(latest, ends_at), was_firm and is_firm

    def _take_turn(self, waiter: Entry, tasks: int) -> None:
        if waiter.id not in self._waiters:
            if waiter.id.endswith(_UNSEEN):
                self._turns.append((waiter, tasks))
        elif waiter.id not in self._placed:
            self._placed.add(waiter.id)
            self._turns.append((waiter, 1))

    def extrapolate(self) -> None:
        simulation = self._simulation
        if not simulation.lines:
            return
        for batch in extrapolate(simulation.state(), simulation.lines.values()):
            waiter, ends_at = batch.waiter, batch.ends_at
            self._take_turn(waiter, batch.tasks)
            if ends_at is None or waiter.id in self._never:
                self._note_task(waiter.array_id or waiter.id, math.inf, False)
                continue
            if waiter.tasks_left is not None or waiter.array_id:
                self._note_task(waiter.array_id or waiter.id, ends_at, False)
            if waiter.id not in self._found and waiter.id in self._waiters:
                guess = self._reserved.get(waiter.id)
                self._found[waiter.id] = guess or Expectation(
                    starts_at=batch.starts_at, ends_at=ends_at
                )

    def expectations(self) -> dict[str, Expectation]:
        found, position, unknown = self._found, 1, Expectation()
        for key, promised in self._promised.items():
            guess = found.get(key, unknown)
            if not guess.start_is_firm and guess.starts_at == promised.starts_at:
                found[key] = replace(guess, start_is_firm=True, end_is_firm=promised.end_is_firm)
        self._turns.sort(key=lambda turn: (not turn[0].is_placeholder, -turn[0].priority))
        for waiter, places in self._turns:
            if waiter.id in self._waiters:
                found[waiter.id] = replace(found.get(waiter.id, unknown), position=position)
            position += places
        for array_id, (ends_at, is_firm) in self._array_ends.items():
            if _UNSEEN not in array_id:
                known = None if ends_at == math.inf else ends_at
                expected = found.get(array_id, unknown)
                found[array_id] = replace(expected, ends_at=known, end_is_firm=is_firm)
        return found
