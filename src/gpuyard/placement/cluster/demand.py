"""The latest requests, which is all that a policy may learn from."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.placement.cluster.candidates import Ask
from gpuyard.placement.cluster.fleet import Array, Fleet, Pod

# Levels and compute both go in whole percent into a table, which has a cell for each pair.
STEPS = 101
CELLS = STEPS * STEPS
_REMEMBERED = 8192


class Sample(Struct, frozen=True):
    """An entry for each request for devices. `steps` has a row for each kind of slot."""

    cpu: Array
    memory: Array
    count: Array
    # The percent of the slot's memory, rounded up. 0 where it cannot use that kind.
    steps: Array
    compute: Array
    # Of all pods, those that asked for no device too.
    pods: int

    def where(self, kept: Array) -> "Sample":
        return replace(
            self,
            cpu=self.cpu[kept],
            memory=self.memory[kept],
            count=self.count[kept],
            steps=self.steps[:, kept],
            compute=self.compute[kept],
        )

    @property
    def cards(self) -> Array:
        """Each request's size in cards, on average over the kinds that it can use."""
        usable = np.maximum((self.steps > 0).sum(0), 1)
        cards: Array = self.count * self.steps.sum(0) / usable / 100
        return cards


class Demand:
    def __init__(self, fleet: Fleet, remembered: int = _REMEMBERED) -> None:
        self._fleet = fleet
        self._figures = np.zeros((remembered, 4), np.int64)
        self._levels = np.zeros((remembered, 1), np.int16)
        self._added = self.pods = 0

    def add(self, pod: Pod, asks: Sequence[Ask]) -> None:
        self.pods += 1
        self._widen()
        lasting = [ask for ask in asks if ask.request.role != "init"]
        for ask in lasting:
            at, request = self._added % len(self._figures), ask.request
            compute = 100 if request.whole else request.compute_percent or 0
            share = len(lasting)
            self._figures[at] = (
                pod.cpu_millicores // share,
                pod.memory_bytes // share,
                request.count or 1,
                compute,
            )
            self._levels[at] = ask.level
            self._added += 1

    def _widen(self) -> None:
        """Add a column for each new kind of slot. Earlier requests count as unable to use it."""
        if more := len(self._fleet.kinds) - self._levels.shape[1]:
            self._levels = np.pad(self._levels, ((0, 0), (0, more)))

    def sample(self) -> Sample:
        self._widen()
        size = min(self._added, len(self._figures))
        cpu, memory, count, compute = self._figures[:size].T.copy()
        steps = (self._levels[:size].T + 9) // 10
        for kind, slot in enumerate(self._fleet.kinds):
            if slot and slot.is_partition:  # Nothing is packed into one.
                steps[kind] = 0
        pods = round(self.pods * size / max(self._added, 1))
        return Sample(cpu, memory, count, steps, compute, pods).where(steps.sum(0) > 0)


def cells(kind: Array, level: Array, compute: Array) -> Array:
    found: Array = kind * CELLS + level // 10 * STEPS + compute
    return found


class Relearning:
    """When to learn again: at each doubling of the pods seen, then at a fixed interval."""

    LONGEST_PODS = 2048

    def __init__(self) -> None:
        self._due_at = 1

    def is_due(self, pods: int) -> bool:
        if is_due := pods >= self._due_at:
            self._due_at = pods + min(pods, self.LONGEST_PODS)
        return is_due
