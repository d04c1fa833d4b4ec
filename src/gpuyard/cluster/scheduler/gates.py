"""Quotas for the pods of other schedulers, which the webhook holds back with a scheduling gate."""

import numpy as np

from gpuyard.cluster.scheduler.actions import Action, LiftGate, Report, Target
from gpuyard.cluster.scheduler.quotas import GATE, Charge, Traits
from gpuyard.cluster.scheduler.state import State
from gpuyard.cluster.scheduler.ungranted import most_charge, whole_requests
from gpuyard.cluster.scheduler.waiting import Waiter, Waiting
from gpuyard.placement.cluster.fleet import KIND


class Gates:
    """Until such a pod has a node, it is charged for the largest cards that it could get."""

    def __init__(self, state: State, waiting: Waiting, actions: list[Action]) -> None:
        self._state, self._waiting, self._actions = state, waiting, actions
        self._charged: dict[str, tuple[Traits, Charge]] = {}
        # For those that are held back: what they would be charged, and the hardware it rests on.
        self._refused: dict[str, tuple[Charge, int]] = {}

    def look(self) -> None:
        """Lift the gates that quotas have room for, by priority and then by age."""
        state, pods = self._state, self._waiting.pods
        for uid in [uid for uid in self._charged if uid not in pods or pods[uid].is_ours]:
            self.forget(uid)
        self._refused = {uid: each for uid, each in self._refused.items() if uid in pods}
        gated = []
        for waiter in (each for uid, each in pods.items() if uid not in self._charged):
            if any(gate.name == GATE for gate in waiter.pod.spec.scheduling_gates):
                gated.append(waiter)
            elif state.quotas.limit(waiter.pod.metadata.namespace) and _is_let_through(waiter):
                self._charge(waiter, self._most_charge(waiter))
        for waiter in sorted(gated, key=lambda each: (-each.pod.spec.priority, each.created_at)):
            # A pod that another gate holds, such as a queue's, would keep its quota from others.
            if len(waiter.pod.spec.scheduling_gates) == 1:
                self._admit(waiter)

    def _admit(self, waiter: Waiter) -> None:
        state, target = self._state, Target.of(waiter.pod)
        charge, seen = self._refused.get(waiter.uid, ((), -1))
        if seen != state.lasting_changes:
            charge = self._most_charge(waiter)
        if excess := state.quotas.excess(waiter.traits, charge, state.quotas.used):
            if waiter.uid not in self._refused:
                message = f"{excess}, for the largest cards of the nodes that it could run on"
                self._actions.append(Report(target, "GpuQuotaExceeded", message))
            self._refused[waiter.uid] = charge, state.lasting_changes
        else:
            self._charge(waiter, charge)
            self._actions.append(LiftGate(target))

    def _most_charge(self, waiter: Waiter) -> Charge:
        state, fleet = self._state, self._state.fleet
        rows = [row for name, row in fleet.row_of.items() if state.nodes[name].admits(waiter.pod)]
        kinds = (fleet.kinds[kind] for kind in np.unique(fleet.planes[KIND, rows]).tolist())
        return most_charge(whole_requests(waiter.pod, state.config), filter(None, kinds))

    def _charge(self, waiter: Waiter, charge: Charge) -> None:
        self._charged[waiter.uid] = waiter.traits, charge
        self._state.quotas.used.add(waiter.traits, charge)

    def forget(self, uid: str) -> None:
        if charged := self._charged.pop(uid, None):
            self._state.quotas.used.add(*charged, -1)
            self._state.note_change()

    def end(self) -> None:
        for uid in list(self._charged):
            self.forget(uid)


def _is_let_through(waiter: Waiter) -> bool:
    return not (waiter.is_ours or waiter.pod.spec.scheduling_gates)
