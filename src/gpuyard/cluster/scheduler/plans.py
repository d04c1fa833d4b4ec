"""Plans: seats that are held for a claim, from the decision until its pods are bound."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from gpuyard.cluster.scheduler.actions import Action, Nominate, Target, Wake
from gpuyard.cluster.scheduler.arrangement import arrange
from gpuyard.cluster.scheduler.chooser import pause
from gpuyard.cluster.scheduler.claims import Claim
from gpuyard.cluster.scheduler.nodes import times_within
from gpuyard.cluster.scheduler.state import BOUND_SECONDS, State
from gpuyard.cluster.scheduler.trial import Seat, Trial
from gpuyard.cluster.scheduler.waiting import Waiter

# keeping: a gang waits for pods that overtook it, and its seats are chosen anew at every look.
# clearing: its seats are fixed, and what is on them is leaving.
# starting: they are free, and kube-scheduler is to bring each member to its own.
Phase = Literal["keeping", "clearing", "starting"]
# Called with why the pod must not be bound, or with nothing when it may.
Proceed = Callable[[str], None]
# kube-scheduler backs off for up to 10 s. A bind call must end before the chart's httpTimeout.
_ARRIVAL_SECONDS, _BINDING_SECONDS = 20, 270


class Plan(Struct, kw_only=True):
    claim: Claim
    seats: dict[str, Seat]
    phase: Phase
    # While it is starting: when that began, and when a member last passed the filter.
    began_at: float = 0
    moved_at: float = 0
    arrived: set[str] = set()
    # The members whose bind call waits for the others'.
    binds: dict[str, Proceed] = {}

    @property
    def is_overdue(self) -> bool:
        now = time.monotonic()
        # Once all have passed the filter, only their volumes are awaited.
        is_stalled = len(self.arrived) < len(self.seats) and now > self.moved_at + _ARRIVAL_SECONDS
        return self.phase == "starting" and (is_stalled or now > self.began_at + _BINDING_SECONDS)

    def yields_to(self, claim: Claim, *, is_fixed: bool) -> bool:
        """Whether the claim may have this plan's room. `is_fixed` says that it has seats."""
        if self.claim.priority != claim.priority:
            return self.claim.priority < claim.priority
        return self.phase == "keeping" and (is_fixed or claim.rank < self.claim.rank)


class Plans:
    def __init__(self, state: State, actions: list[Action]) -> None:
        self._state, self._actions = state, actions
        self.by_key: dict[str, Plan] = {}

    def out_of_the_way(self, claim: Claim, *, is_fixed: bool = False) -> dict[str, str]:
        """Return the nodes of the holds that the claim may ignore, its own too, by UID."""
        return {
            uid: seat.node
            for key, plan in self.by_key.items()
            if key == claim.key or plan.yields_to(claim, is_fixed=is_fixed)
            for uid, seat in plan.seats.items()
            if uid in self._state.holds
        }

    def hold(self, claim: Claim, seats: Mapping[str, Seat], phase: Phase) -> Plan:
        if (old := self.by_key.get(claim.key)) and old.phase != "keeping":
            self.drop(claim.key)
        elif old:
            for uid in old.seats.keys() - seats.keys():
                self._state.unhold(uid)
        plan = self.by_key[claim.key] = Plan(claim=claim, seats={}, phase=phase)
        self._move(plan, seats)
        return plan

    def _move(self, plan: Plan, seats: Mapping[str, Seat]) -> None:
        plan.seats = dict(seats)
        for seat in seats.values():
            self._state.hold(seat.member.pod, seat.node, seat.grants)

    def drop(self, key: str, reason: str = "its room was taken") -> None:
        if plan := self.by_key.pop(key, None):
            for uid in plan.seats:
                self._state.unhold(uid)
            for proceed in plan.binds.values():
                proceed(f"{plan.claim.title} did not start: {reason}")

    def withdraw_nominations(self, key: str, members: Iterable[Waiter]) -> None:
        """Clear the nominated nodes that no plan stands behind. kube-scheduler keeps room there."""
        plan = self.by_key.get(key)
        seats = plan.seats if plan and plan.phase != "keeping" else {}
        for member in (each for each in members if each.nominated):
            if member.uid not in seats or seats[member.uid].node != member.nominated:
                self._actions.append(Nominate(Target.of(member.pod), ""))

    def _again(self, plan: Plan, gone: Mapping[str, str]) -> Trial | None:
        trial = Trial(self._state, {**gone, **self.out_of_the_way(plan.claim, is_fixed=True)})
        return trial if trial.seat_again(plan.seats.values()) else None

    def will_fit(self, plan: Plan) -> bool:
        """Whether its seats will be free once the pods that are leaving have left."""
        is_held = self._state.holds.issuperset(plan.seats)
        return is_held and self._again(plan, self._state.leaving()) is not None

    def start_if_clear(self, plan: Plan) -> None:
        """Call a plan's members once its seats are free, to us and to kube-scheduler."""
        if plan.phase != "clearing" or not self._has_room_for_kube_scheduler(plan.seats.values()):
            return
        if trial := self._again(plan, {}):
            self._move(plan, trial.seats)
            plan.phase, plan.began_at = "starting", time.monotonic()
            plan.moved_at = plan.began_at
            self._actions.extend(Wake(Target.of(x.member.pod)) for x in plan.seats.values())

    def _has_room_for_kube_scheduler(self, seats: Iterable[Seat]) -> bool:
        wanted: dict[str, Counter[str]] = {}
        for seat in seats:
            if pause(self._state.nodes.get(seat.node), seat.member.wish):
                return False
            wanted.setdefault(seat.node, Counter()).update(seat.member.amounts)
        state = self._state
        return all(times_within(x, state.free_on(state.nodes[name])) for name, x in wanted.items())

    def arrive(self, key: str, uid: str, names: Sequence[str]) -> str | None:
        """Return a starting member's node, if that is among those that kube-scheduler offers."""
        plan = self.by_key.get(key)
        if not plan or plan.phase != "starting" or uid not in plan.seats:
            return None
        plan.arrived.discard(uid)
        if earlier := plan.binds.pop(uid, None):
            earlier("kube-scheduler has begun again")
        if plan.seats[uid].node not in names:
            return None
        plan.arrived.add(uid)
        plan.moved_at = time.monotonic()
        return plan.seats[uid].node

    def rearrange(self, key: str, member: Waiter, names: Sequence[str]) -> None:
        """Find other seats for those that are yet to arrive, since one's node was not offered."""
        plan = self.by_key.get(key)
        if not plan or plan.phase != "starting" or member.uid not in plan.seats:
            return
        if not self._state.holds.issuperset(plan.seats):
            return
        gone = self.out_of_the_way(plan.claim, is_fixed=True)
        fixed = [seat for uid, seat in plan.seats.items() if uid in plan.arrived]
        others = [seat.member for uid, seat in plan.seats.items() if uid not in plan.arrived]

        def begin() -> Trial:
            trial = Trial(self._state, gone)
            trial.seat_again(fixed)
            return trial

        own = plan.seats[member.uid].member
        barred, own.barred = own.barred, frozenset(self._state.nodes.keys() - set(names))
        found = arrange(begin, others, {*plan.claim.near, *(seat.node for seat in fixed)})
        own.barred = barred
        if found and found.seats.keys() == plan.seats.keys():
            self._move(plan, found.seats)
            self._state.note_change()

    def join(self, key: str, uid: str, node: str, proceed: Proceed) -> bool:
        """Hold a member's bind call until all have made theirs. False if that is not its seat."""
        plan = self.by_key.get(key)
        if not (plan and uid in plan.arrived and plan.seats[uid].node == node):
            return False
        plan.binds[uid] = proceed
        if len(plan.binds) == len(plan.seats) and self.commit(plan, BOUND_SECONDS):
            for each in plan.binds.values():
                each("")
        return True

    def commit(self, plan: Plan, seconds: float) -> bool:
        """Turn a plan's holds into reservations, or drop it if its room has been taken."""
        is_held = self._state.holds.issuperset(plan.seats)
        if not (is_held and (trial := self._again(plan, {}))):
            self.drop(plan.claim.key, "a member has gone, or its room was taken")
            return False
        for seat in trial.seats.values():
            self._state.reserve(seat.member.pod, seat.node, seat.grants, seconds)
        del self.by_key[plan.claim.key]
        self._state.note_change()
        return True
