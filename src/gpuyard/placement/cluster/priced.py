"""Our policy: take the move that uses up the least of what the cluster is worth to later pods."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.candidates import Ask, Rows
from gpuyard.placement.cluster.demand import STEPS, Demand, Relearning, Sample, cells
from gpuyard.placement.cluster.fleet import FULL, Array, Fleet, Pod
from gpuyard.placement.cluster.fragments import WholeSets, chance_to_fit, single_weights
from gpuyard.placement.cluster.scarcity import Scarcity, eligible_groups
from gpuyard.placement.cluster.value import Slices, card_worth, stranded_tenths

# What each part of a move's cost weighs beside a thousandth of a card's worth: GPU stranded for
# want of CPU or memory, a lower chance that the next request fits, a model in demand, room left.
_STRANDING, _FITTING, _SCARCITY, _TIGHTNESS = 0.3, 0.03, 0.3, 0.00003
# Keeping nodes idle narrows every other choice, which pays only if much demand needs them.
_LEAST_SETS, _MOST_SETS = 0.01, 0.6
_MOST_PRESSURE = 1.5
_CPU_STEPS = 128
_MOST_CARDS = 16
_REPRICE_PODS = 64
# Learning goes a slice with each decision. A small cluster would be full before the first was done.
_EARLY_PODS, _EARLY_SLICES = 128, 12


class _Tables(Struct, frozen=True):
    """What the policy has learnt.

    `worth` and `value` are by cell, in thousandths of a card of the usual size.
    """

    worth: Array
    value: Array
    stranded: Array
    cpu_unit: float
    memory_unit: float
    sets: WholeSets
    scarcity: Scarcity


class Priced:
    _tables: _Tables

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._demand, self._relearning = fleet, Demand(fleet), Relearning()
        self._learning: Slices[_Tables] | None = None
        self._prices: Array | None = None

    def observe(self, pod: Pod, asks: Sequence[Ask]) -> bool:
        self._demand.add(pod, asks)
        has_changed = False
        if not self._learning and self._relearning.is_due(self._demand.pods):
            self._learning = self._learn(self._demand.sample())
        if self._learning:
            try:
                for _ in range(_EARLY_SLICES if self._demand.pods < _EARLY_PODS else 1):
                    next(self._learning)
            except StopIteration as done:
                self._tables, self._learning, has_changed = done.value, None, True
        if has_changed or self._demand.pods % _REPRICE_PODS == 0:
            pressure = self._tables.scarcity.pressure(self._fleet)
            prices = _SCARCITY * np.minimum(pressure, _MOST_PRESSURE) ** 2
            self._prices = prices if prices.any() else None
        return has_changed

    def fit_layout(self) -> None:
        """Reset the tables to the fleet's shape. Until they are learnt, every percent is alike."""
        self._learning, self._prices, self._relearning = None, None, Relearning()
        sample = self._demand.sample()
        learning = self._learn(sample.where(np.zeros(len(sample.cpu), bool)))
        try:
            while True:
                next(learning)
        except StopIteration as done:
            self._tables = done.value

    def _learn(self, sample: Sample) -> Slices[_Tables]:
        fleet = self._fleet
        yield
        eligible, cards = eligible_groups(fleet, sample), sample.cards
        yield
        supply = np.bincount(
            fleet.columns[:, f.GROUP], fleet.columns[:, f.CARDS], len(fleet.groups)
        )
        # A request counts by its size, and by how little of the cluster it can use.
        weights = cards / max(cards.sum(), 1e-9) * supply.sum() / np.maximum(eligible @ supply, 1)
        yield
        scarcity = Scarcity(eligible, cards, supply > 0)
        yield
        several = cards[sample.count > 1].sum() / max(cards.sum(), 1e-9)
        sets = WholeSets(fleet, sample, (_LEAST_SETS + _MOST_SETS * several**2) * weights)
        worth, value = yield from self._slot_tables(sample, weights)
        cpu_unit = max(int(fleet.largest[0]), 1) / _CPU_STEPS
        tenths = 10 * min(fleet.planes.shape[2], _MOST_CARDS) + 2
        stranded, memory_unit = np.zeros((_CPU_STEPS + 2, tenths)), 1.0
        if len(cards) and (sample.cpu.any() or sample.memory.any()):
            # Memory counts as the CPU that usually comes with it.
            cpu = (
                sample.cpu
                if sample.cpu.any()
                else sample.memory * (fleet.largest[0] / max(fleet.largest[1], 1))
            )
            memory_unit = max(cpu_unit * sample.memory.sum(dtype=float) / max(cpu.sum(), 1), 1.0)
            cpu_steps, card_tenths = (
                np.clip(np.rint(x), 1, 1000).astype(int) for x in (cpu / cpu_unit, 10 * cards)
            )
            stranded = yield from stranded_tenths(cpu_steps, card_tenths, _CPU_STEPS + 2, tenths)
        return _Tables(
            worth, value, 100 * _STRANDING * stranded, cpu_unit, memory_unit, sets, scarcity
        )

    def _slot_tables(self, sample: Sample, weights: Array) -> Slices[tuple[Array, Array]]:
        kinds = self._fleet.kinds
        worth, value = np.zeros((2, len(kinds), STEPS, STEPS))
        free = 10.0 * np.arange(STEPS)[:, None]
        cards = {at: slot for at, slot in enumerate(kinds) if slot and not slot.is_partition}
        sizes = [slot.capacity_bytes for slot in cards.values() if slot.capacity_bytes]
        by_capacity: dict[int | None, Array] = {}
        for kind, slot in cards.items():
            if (capacity := slot.capacity_bytes) not in by_capacity:
                steps = (
                    sample.steps[[k for k in cards if cards[k].capacity_bytes == capacity]]
                    .max(0)
                    .astype(int)
                )
                by_capacity[capacity] = free + np.zeros(STEPS)
                if (own := steps > 0).any():
                    learnt = card_worth(
                        steps[own], sample.compute[own], sample.count[own], sample.pods
                    )
                    by_capacity[capacity] = 10 * (yield from learnt)
            yield
            worth[kind] = by_capacity[capacity]
            own_weights = single_weights(sample, weights, kind)
            fits = chance_to_fit(sample.steps[kind].astype(int), STEPS, sample.compute, own_weights)
            size = capacity / float(np.median(sizes)) if capacity else 1
            value[kind] = size * (worth[kind] + _FITTING * fits * free)
        return worth.ravel(), value.ravel()

    def slot_costs(self, now: Rows, level: Array, compute: Array) -> Array:
        value = self._tables.value
        before, after = cells(now.kind, now.level, now.compute), cells(now.kind, level, compute)
        costs: Array = value.take(before) - value.take(after) + _TIGHTNESS * level
        return costs

    def node_costs(self, before: Rows, after: Rows) -> Array:
        costs: Array = self._value(before) - self._value(after) + _TIGHTNESS * after.level.sum(1)
        return costs

    def _value(self, rows: Rows) -> Array:
        tables, at = self._tables, cells(rows.kind, rows.level, rows.compute)
        cpu = np.minimum(rows.cpu / tables.cpu_unit, rows.memory / tables.memory_unit)
        stranded = _between(tables.stranded, cpu, tables.worth.take(at).sum(1) / 100)
        sets = tables.sets.usable(rows, (rows.level == FULL).sum(1))
        value: Array = tables.value.take(at).sum(1) + sets - stranded
        return value

    def surcharge(self, asks: Sequence[Ask]) -> Array | None:
        if self._prices is None or not asks:
            return None
        prices = self._prices * sum(ask.typical_level for ask in asks)
        return prices.take(self._fleet.columns[:, f.GROUP])


def _between(table: Array, x: Array, y: Array) -> Array:
    """Read a table between its entries."""
    height, width = table.shape
    x, y = np.minimum(np.maximum(x, 0), height - 2), np.minimum(y, width - 2)
    row, column = x.astype(int), y.astype(int)
    a, b, c, d = table.take(row * width + column + np.array([[0], [1], [width], [width + 1]]))
    down = x - row
    low, high = a + down * (c - a), b + down * (d - b)
    found: Array = low + (y - column) * (high - low)
    return found
