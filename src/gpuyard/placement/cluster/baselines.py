"""Other people's policies: HAMi's two, best fit, and FGD (Weng et al., USENIX ATC 2023)."""

from collections.abc import Sequence

import numpy as np

from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.candidates import Ask, Rows, ask_of
from gpuyard.placement.cluster.demand import STEPS, Demand, Relearning, Sample, cells
from gpuyard.placement.cluster.fleet import FULL, Array, Fleet, Pod
from gpuyard.placement.cluster.fragments import CpuSteps, WholeSets, chance_to_fit, single_weights

# HAMi offers each card as this many slots.
_SLOTS_PER_CARD = 10
# FGD heeds the commonest requests, up to this part of them all.
_TYPICAL = 0.95


class _Fixed:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def fit_layout(self) -> None:
        pass

    def observe(self, pod: Pod, asks: Sequence[Ask]) -> bool:
        return False

    def surcharge(self, asks: Sequence[Ask]) -> Array | None:
        return None


class Hami(_Fixed):
    """HAMi's policy: it ranks by used slots, compute and memory before the pod is placed."""

    def __init__(self, fleet: Fleet, *, packs_nodes: bool, packs_devices: bool) -> None:
        super().__init__(fleet)
        self._node_sign, self._device_sign = (-1 if p else 1 for p in (packs_nodes, packs_devices))

    def _fullness(self, rows: Rows) -> Array:
        holders = self._fleet.planes[f.HOLDERS].take(rows.rows, 0)
        used = holders / _SLOTS_PER_CARD + 2 - rows.level / FULL - rows.compute / 100
        found: Array = used * (rows.kind != f.NO_KIND)
        return found

    def slot_costs(self, now: Rows, level: Array, compute: Array) -> Array:
        return self._device_sign * self._fullness(now)

    def node_costs(self, before: Rows, after: Rows) -> Array:
        if after.level is before.level:  # Left to kube-scheduler, which takes the emptiest.
            totals = np.maximum(before.columns[:, f.TOTAL_CPU : f.CARDS], 1)
            found: Array = -(after.cpu / totals[:, 0] + after.memory / totals[:, 1])
            return found
        cards = np.maximum(before.columns[:, f.CARDS], 1)
        fullness: Array = np.round(self._fullness(before).sum(1) / cards, 9)
        return self._node_sign * fullness


class BestFit(_Fixed):
    """Best fit: the least CPU and GPU left, against the largest node, in whole points."""

    def slot_costs(self, now: Rows, level: Array, compute: Array) -> Array:
        return level

    def node_costs(self, before: Rows, after: Rows) -> Array:
        cpu, _, cards = np.maximum(self._fleet.largest, 1)
        found: Array = -np.floor(100 - 50 * (after.cpu / cpu + after.level.sum(1) / (FULL * cards)))
        return found


class Fgd(_Fixed):
    """FGD: the least growth in GPU that a typical request could not use, in whole points.

    The paper's is told every pod beforehand. Unless given them, this one learns as they come.
    """

    def __init__(self, fleet: Fleet, foretold: Sequence[Pod] = ()) -> None:
        super().__init__(fleet)
        self._is_foretold, self._relearning = bool(foretold), Relearning()
        self._demand = Demand(fleet, len(foretold)) if foretold else Demand(fleet)
        asks = {
            pod: [ask_of(r, fleet) for r in pod.requests if r.count != 0] for pod in set(foretold)
        }
        for pod in foretold:
            self._demand.add(pod, asks[pod])

    def observe(self, pod: Pod, asks: Sequence[Ask]) -> bool:
        if self._is_foretold:
            return False
        self._demand.add(pod, asks)
        if is_due := self._relearning.is_due(self._demand.pods):
            self.fit_layout()
        return is_due

    def fit_layout(self) -> None:
        sample = self._demand.sample()
        weights = _typical(sample)
        self._cpu, self._sets = CpuSteps(sample.cpu), WholeSets(self._fleet, sample, weights)
        fits, served = [], []
        for kind, steps in enumerate(sample.steps.astype(int)):
            own = single_weights(sample, weights, kind)
            fits.append(chance_to_fit(steps, STEPS, sample.compute, own))
            by_cpu = chance_to_fit(self._cpu.needed(sample.cpu), self._cpu.count, steps, own)
            served.append(by_cpu / np.maximum(by_cpu[-1], 1e-12))
        # The chance that a request fits a slot, and that the node's CPU then suffices.
        self._fits, self._served = np.ravel(fits), np.array(served)

    def _unusable(self, rows: Rows, level: Array, compute: Array) -> Array:
        served = self._served[rows.kind, self._cpu.reached(rows.cpu)[:, None], level // 10]
        found: Array = level * (1 - served * self._fits.take(cells(rows.kind, level, compute)))
        return found

    def slot_costs(self, now: Rows, level: Array, compute: Array) -> Array:
        idle = now.level == FULL
        sets = [self._sets.usable(now, np.maximum(idle.sum(1) - less, 0)) for less in (0, 1)]
        growth = self._unusable(now, level, compute) - self._unusable(now, now.level, now.compute)
        return _points(growth + idle * (sets[0] - sets[1])[:, None]) + now.level / (2 * FULL)

    def node_costs(self, before: Rows, after: Rows) -> Array:
        first, second = (
            self._unusable(rows, rows.level, rows.compute).sum(1)
            - self._sets.usable(rows, (rows.level == FULL).sum(1))
            for rows in (before, after)
        )
        return _points(second - first)


def _points(growth: Array) -> Array:
    points: Array = -np.floor(100 / (1 + np.exp(np.round(growth, 6) / FULL)))
    return points


def _typical(sample: Sample) -> Array:
    """Return each request's part of the typical ones, which is 0 for a rare one."""
    shapes = np.vstack([sample.cpu, sample.count, sample.compute, sample.steps]).T
    _, shape, counts = np.unique(shapes, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    common = order[: counts[order].cumsum().searchsorted(_TYPICAL * counts.sum()) + 1]
    is_common = np.isin(shape.ravel(), common)
    weights: Array = is_common / max(is_common.sum(), 1) * len(shape) / max(sample.pods, 1)
    return weights
