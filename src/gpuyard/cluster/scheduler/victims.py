"""Which pods may stand in a claim's way: those that it may preempt, and those that it waits for."""

import time
from collections.abc import Collection, Mapping
from typing import Protocol

from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.claims import Claim
from gpuyard.cluster.scheduler.nodes import NodeState, Resident, times_within
from gpuyard.cluster.scheduler.state import State
from gpuyard.cluster.scheduler.waiting import Waiter

# Nobody is evicted on older word from kube-scheduler than this.
FRESH_SECONDS = 60


class Removal(Protocol):
    # Of equal victims, whether the younger goes.
    spares_older: bool

    def unit_of(self, uid: str) -> frozenset[str] | None:
        """Return the pod and all that must go with it. None if it stays."""

    def required_on(self, member: Waiter, node: NodeState) -> Collection[str] | None:
        """Return the pods that must go whatever the cards need. None if none may go for it."""

    def allows(self, uids: Collection[str]) -> bool:
        """Whether all of these may go together."""


def is_fresh(member: Waiter) -> bool:
    return member.heard_at is not None and time.monotonic() < member.heard_at + FRESH_SECONDS


class Preemption:
    """Pods of lower priority, within their budgets. A running gang goes whole."""

    spares_older = True

    def __init__(self, state: State, claim: Claim, spared: Mapping[str, float]) -> None:
        self._state, self._claim, self._spared = state, claim, spared
        self._units: dict[str, frozenset[str] | None] = {}
        # A member must not lose the pods that it has to be near.
        affinities = {x.shape: x.pod.spec.affinity.pod_affinity for x in claim.members}.values()
        self._needed = [term.label_selector for each in affinities for term in each.required]
        self.has_met_budget = False
        # Whether a pod was passed over because it is being bound, which is over in a moment.
        self.has_met_binding = False

    def _may_evict(self, uid: str) -> bool:
        state, claim, pod = self._state, self._claim, self._state.residents[uid]
        if pod.priority >= claim.priority or not claim.may_preempt:
            return False
        self.has_met_binding |= uid in state.reserved
        if uid in state.holds or uid in state.reserved or state.is_leaving(uid):
            return False
        if uid in self._spared or (pod.gang and pod.gang.key == claim.key):
            return False
        return not any(matching.selects(selector, pod.labels) for selector in self._needed)

    def unit_of(self, uid: str) -> frozenset[str] | None:
        if not self._may_evict(uid):
            return None
        if uid not in self._units:
            unit = self._with_gang(uid)
            is_allowed = all(map(self._may_evict, unit)) and self.allows(unit)
            self._units[uid] = unit if is_allowed else None
        return self._units[uid]

    def _with_gang(self, uid: str) -> frozenset[str]:
        if not (gang := self._state.residents[uid].gang):
            return frozenset([uid])
        members = self._state.placed_members(gang)
        by_age = sorted(members, key=lambda each: (members[each].created_at or 0, each))
        return frozenset([uid] if uid in by_age[gang.size :] else by_age)

    def required_on(self, member: Waiter, node: NodeState) -> Collection[str] | None:
        """Allow only the nodes that kube-scheduler has passed, or would pass without its victims.

        Its victims can be exchanged for others where a lack of resources is all that it saw.
        """
        if not is_fresh(member):
            return None
        has_room = times_within(member.amounts, self._state.free_on(node))
        if (given := member.victims.get(node.name)) is None:
            return () if has_room and node.name not in member.barred else None
        if not (has_room or matching.minds_neighbours(member.pod)):
            return ()
        return [uid for uid in given if uid in node.pods]

    def allows(self, uids: Collection[str]) -> bool:
        is_allowed = self._state.budgets.allow(map(self._state.residents.__getitem__, uids))
        self.has_met_budget |= not is_allowed
        return is_allowed


class Overtaking:
    """Pods that came after a gang and do not outrank it, beside those that it could preempt.

    A gang that only these keep waiting would starve if more of them took the room that is freed.
    """

    # The same ones are waited for at every look, though new ones keep coming.
    spares_older = False

    def __init__(self, state: State, claim: Claim, preemption: Preemption) -> None:
        self._state, self._claim, self._preemption = state, claim, preemption

    def has_overtaken(self, uid: str, pod: Resident) -> bool:
        state, claim = self._state, self._claim
        if pod.priority > claim.priority or (pod.created_at or 0) <= claim.since:
            return False
        is_own = pod.gang and pod.gang.key == claim.key
        return not (is_own or uid in state.holds or state.is_leaving(uid))

    def unit_of(self, uid: str) -> frozenset[str] | None:
        if self.has_overtaken(uid, self._state.residents[uid]):
            return frozenset([uid])
        return self._preemption.unit_of(uid)

    def required_on(self, member: Waiter, node: NodeState) -> Collection[str] | None:
        return None if node.name in member.barred else ()

    def allows(self, uids: Collection[str]) -> bool:
        residents = self._state.residents
        return self._preemption.allows([x for x in uids if not self.has_overtaken(x, residents[x])])
