"""PodDisruptionBudgets, so that no victim is chosen whose eviction the API server would refuse."""

from collections import Counter
from collections.abc import Iterable

from gpuyard.clients.kube.objects import Budget
from gpuyard.cluster.scheduler.matching import selects
from gpuyard.cluster.scheduler.nodes import Resident


class Budgets:
    def __init__(self) -> None:
        # By namespace and UID.
        self._known: dict[str, dict[str, Budget]] = {}
        self.changes = 0

    def set(self, budget: Budget) -> None:
        known = self._known.setdefault(budget.metadata.namespace, {})
        if old := known.get(budget.metadata.uid):
            self.changes += (old.spec, old.status) != (budget.spec, budget.status)
        known[budget.metadata.uid] = Budget(spec=budget.spec, status=budget.status)

    def remove(self, budget: Budget) -> None:
        self._known.get(budget.metadata.namespace, {}).pop(budget.metadata.uid, None)
        self.changes += 1

    def keep(self, uids: Iterable[str]) -> None:
        kept = frozenset(uids)
        self.changes += 1
        for namespace, known in self._known.items():
            self._known[namespace] = {uid: each for uid, each in known.items() if uid in kept}

    def over(self, pod: Resident) -> dict[str, Budget]:
        """Return the budgets that select the pod, by UID."""
        known = self._known.get(pod.namespace, {})
        return {uid: x for uid, x in known.items() if selects(x.spec.selector, pod.labels)}

    def allow(self, victims: Iterable[Resident]) -> bool:
        """Whether all of these can be evicted. The API server evicts no pod with two budgets."""
        spent: Counter[str] = Counter()
        for budgets in map(self.over, victims):
            for uid, budget in budgets.items():
                spent[uid] += 1
                if len(budgets) > 1 or spent[uid] > budget.status.disruptions_allowed:
                    return False
        return True

    def spend(self, victim: Resident, count: int = 1) -> None:
        """Count an eviction until the watch brings its budget's next status."""
        for budget in self.over(victim).values():
            budget.status.disruptions_allowed -= count
