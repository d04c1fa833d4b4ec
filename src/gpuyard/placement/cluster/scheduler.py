"""Choosing a node. A pod's costs are kept, and worked out again only for nodes that changed."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.requests import Grant, Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.baselines import BestFit, Fgd, Hami
from gpuyard.placement.cluster.candidates import Ask, Policy, ask_of, evaluate
from gpuyard.placement.cluster.fleet import Array, Fleet, Pod
from gpuyard.placement.cluster.priced import Priced
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal

DEFAULT_POLICY = "priced"
POLICIES: dict[str, Callable[[Fleet], Policy]] = {
    "priced": Priced,
    "binpack": lambda fleet: Hami(fleet, packs_nodes=True, packs_devices=True),
    "spread": lambda fleet: Hami(fleet, packs_nodes=False, packs_devices=False),
    "hami": lambda fleet: Hami(fleet, packs_nodes=True, packs_devices=False),
    "fgd": Fgd,
    "bestfit": BestFit,
}
_MOST_KEPT, _MOST_ALLOCATED = 256, 4
# With more stale nodes than this, it pays to rule out those without room first.
_MANY_NODES = 64


class Placement(Struct, frozen=True):
    node: str
    grants: tuple[Grant, ...]


class _Kept(Struct):
    asks: Sequence[Ask]
    costs: Array
    # The slot for a pod's only device.
    slots: Array
    # By the fleet's clock.
    fresh_at: int = -1


class Scheduler:
    """A chooser of nodes. Its caller does the booking, so several can share one fleet."""

    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self._fleet, self._policy = fleet, policy
        self._kept: dict[Pod, _Kept] = {}
        # For the latest pods, by row: the fleet's clock, and what the allocator gave.
        self._allocated: dict[Pod, dict[int, tuple[int, tuple[Grant, ...] | None]]] = {}
        self._layout = self._rows = -1

    def observe(self, pod: Pod) -> None:
        """Let the policy learn from it."""
        if self._policy.observe(pod, self._kept_for(pod).asks):
            self._allocated = {}
            for each in self._kept.values():
                each.fresh_at = -1

    def choose(
        self, pod: Pod, candidates: Collection[str] | None = None, *, is_new: bool = True
    ) -> Placement | None:
        """Return the best placement, or None if no candidate fits. A retried pod is not new."""
        if is_new:
            self.observe(pod)
        fleet, kept = self._fleet, self._kept_for(pod)
        if not fleet.row_of:
            return None
        costs = self._costs(pod, kept)
        while costs[row := int(costs.argmin())] < np.inf:
            name = fleet.node_at(row).name
            # The best of all is usually a candidate, which saves looking each of them up.
            if candidates is not None and name not in candidates:
                costs, candidates = self._among(costs, candidates), None
            elif (grants := self._grants(pod, kept, row)) is not None:
                return Placement(name, grants)
            else:
                costs[row] = kept.costs[row] = np.inf
        return None

    def rank(self, pod: Pod, candidates: Collection[str]) -> Iterator[tuple[float, Placement]]:
        """Yield a placement on every candidate that fits, with its cost, cheapest first."""
        fleet, kept = self._fleet, self._kept_for(pod)
        costs = self._among(self._costs(pod, kept), candidates)
        listed = costs.tolist()
        for row in costs.argsort(kind="stable")[: np.isfinite(costs).sum()].tolist():
            if (grants := self._grants(pod, kept, row)) is not None:
                yield listed[row], Placement(fleet.node_at(row).name, grants)

    def _grants(self, pod: Pod, kept: _Kept, row: int) -> tuple[Grant, ...] | None:
        """Return the allocator's answer, which holds for the same pod until the node changes."""
        known = self._allocated[pod] = self._allocated.pop(pod, {})
        if len(self._allocated) > _MOST_ALLOCATED:
            del self._allocated[next(iter(self._allocated))]
        changed_at = self._fleet.changed_at.item(row)
        if row not in known or known[row][0] != changed_at:
            known[row] = changed_at, self._allocate(pod, kept, row)
        return known[row][1]

    def _costs(self, pod: Pod, kept: _Kept) -> Array:
        self._refresh(pod, kept)
        surcharge = self._policy.surcharge(kept.asks)
        return kept.costs if surcharge is None else kept.costs + surcharge

    def _among(self, costs: Array, names: Collection[str]) -> Array:
        rows = np.array([x for x in map(self._fleet.row_of.get, names) if x is not None], int)
        found = np.full(len(costs), np.inf)
        found[rows] = costs.take(rows)
        return found

    def _kept_for(self, pod: Pod) -> _Kept:
        fleet = self._fleet
        if self._layout != fleet.layout:
            self._policy.fit_layout()
            self._allocated = {}
        if (self._layout, self._rows) != (fleet.layout, len(fleet.columns)):
            self._kept, self._layout, self._rows = {}, fleet.layout, len(fleet.columns)
        kept = self._kept.pop(pod, None)
        if kept is None:
            requests = sorted(
                (r for r in pod.requests if r.count != 0), key=lambda r: r.role == "init"
            )
            size = len(fleet.columns)
            kept = _Kept(
                [ask_of(each, fleet) for each in requests], np.empty(size), np.zeros(size, np.int16)
            )
            if len(self._kept) >= _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        self._kept[pod] = kept
        return kept

    def _refresh(self, pod: Pod, kept: _Kept) -> None:
        fleet = self._fleet
        rows = (fleet.changed_at > kept.fresh_at).nonzero()[0]
        kept.fresh_at, alike = fleet.clock, None
        if len(rows) > _MANY_NODES:
            kept.costs[rows] = np.inf
            rows = stale = rows[
                fleet.has_room(rows, pod, min([a.least_level for a in kept.asks], default=0))
            ]
            rows, alike = fleet.distinct(rows)
        if not len(rows):
            return
        costs, chosen = evaluate(fleet, self._policy, pod, kept.asks, rows)
        slots = chosen[0][:, 0] if chosen and chosen[0].size else np.zeros(len(rows), int)
        if alike is not None:
            rows, costs, slots = stale, costs[alike], slots[alike]
        kept.costs[rows], kept.slots[rows] = costs, slots

    def _allocate(self, pod: Pod, kept: _Kept, row: int) -> tuple[Grant, ...] | None:
        """Have the allocator place the pod on a node, on the policy's slots if its rules allow."""
        fleet = self._fleet
        if not kept.asks:
            return ()
        host, wished = fleet.node_at(row).host, [ask.request for ask in kept.asks]
        if not all(_is_for_allocator(each, host) for each in wished):
            chosen: Sequence[Sequence[int]] = [[kept.slots[row]]]
            if len(wished) > 1 or wished[0].count != 1:
                _, slots = evaluate(fleet, self._policy, pod, kept.asks, np.array([row]))
                chosen = [each[0].tolist() for each in slots]
            wished = [self._narrowed(x, row, at) for x, at in zip(wished, chosen, strict=True)]
        for requests in (wished, pod.requests):
            placed = place_together(host, fleet.uses[row], requests)
            if not isinstance(placed, Refusal):
                return placed
        return None

    def _narrowed(self, request: Request, row: int, chosen: Sequence[int]) -> Request:
        """Narrow a request to the chosen slots and, on a linked node, those in the same state."""
        host = self._fleet.node_at(row).host
        slots, is_linked = host.slots, bool(host.inventory.topology.links)
        if not chosen or _is_for_allocator(request, host):
            return request
        if any(slots[at].place for at in chosen if at < len(slots)):
            # Where a partition is made is for the allocator's rule to say.
            return replace(request, device_ids=tuple(host.planned))
        if is_linked:
            states = self._fleet.planes[: f.LEVEL, row].T.tolist()
            chosen = [at for at in range(len(slots)) if states[at] == states[chosen[0]]]
        return replace(
            request, device_ids=tuple(slots[at].device.id for at in chosen if at < len(slots))
        )


def _is_for_allocator(request: Request, host: Host) -> bool:
    """Whether its ids or the host's links choose its devices, whatever the policy wishes."""
    if request.device_ids or request.count is None:
        return True
    return request.count > 1 and bool(host.inventory.topology.links)
