"""How much of a node's free GPU the next request could use: FGD's measure, as tables."""

import numpy as np

from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.candidates import Rows
from gpuyard.placement.cluster.demand import STEPS, Sample
from gpuyard.placement.cluster.fleet import FULL, Array, Fleet

_MOST_CPU_STEPS = 64


class CpuSteps:
    """Free CPU, by which of the requests seen it would still serve."""

    def __init__(self, cpu: Array) -> None:
        self._bounds = np.unique(cpu)
        if len(self._bounds) > _MOST_CPU_STEPS:
            ends = np.linspace(0, len(cpu) - 1, _MOST_CPU_STEPS).astype(int)
            self._bounds = np.unique(np.sort(cpu)[ends])
        self.count = len(self._bounds) + 1

    def needed(self, cpu: Array) -> Array:
        return self._bounds.searchsorted(cpu, "left") + 1

    def reached(self, cpu: Array) -> Array:
        return self._bounds.searchsorted(cpu, "right")


def chance_to_fit(first: Array, first_steps: int, second: Array, weights: Array) -> Array:
    """Return for each pair of free amounts the weight of the requests that fit in both."""
    counts = np.bincount(first * STEPS + second, weights, first_steps * STEPS)
    chance: Array = counts.reshape(first_steps, STEPS).cumsum(0).cumsum(1)
    return chance


def single_weights(sample: Sample, weights: Array, kind: int) -> Array:
    """Return the weights of the requests that take cards one by one and can use this kind."""
    steps = sample.steps[kind]
    found: Array = weights * ((steps > 0) & ((sample.count == 1) | (steps < 100)))
    return found


class WholeSets:
    """The use of a node's idle cards to requests for several whole ones."""

    def __init__(self, fleet: Fleet, sample: Sample, weights: Array) -> None:
        several = (sample.count > 1) & (sample.steps.max(0, initial=0) == 100)
        sample, weights = sample.where(several), weights[several]
        self._cpu, width = CpuSteps(sample.cpu), fleet.planes.shape[2]
        self._table = np.zeros((len(fleet.groups), self._cpu.count, width + 2))
        at = self._cpu.needed(sample.cpu), np.minimum(sample.count, width + 1)
        for table, kinds in zip(self._table, fleet.groups, strict=True):
            np.add.at(table, at, weights * sample.steps[list(set(kinds))].any(0))
        self._table = self._table.cumsum(1).cumsum(2) * np.arange(width + 2) * FULL

    def usable(self, rows: Rows, idle_cards: Array) -> Array:
        found: Array = self._table[
            rows.columns[:, f.GROUP], self._cpu.reached(rows.cpu), idle_cards
        ]
        return found
