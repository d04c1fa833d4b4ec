"""What the rest of a card, and of a node's CPU, is worth to the requests seen.

Each function is a generator that pauses often, so that learning never holds a decision up. That is
also why the packing program has its own small simplex: a library's solver cannot pause.
"""

from collections.abc import Generator
from typing import TypeVar

import numpy as np

from gpuyard.placement.cluster.demand import STEPS
from gpuyard.placement.cluster.fleet import Array

T = TypeVar("T")
Slices = Generator[None, None, T]
_MOST_PIVOTS_PER_SIZE = 6
_MOST_SHAPES = 96
# How much of a card's worth is by prices, which assume a perfect packing. The rest is by chance.
_TRUST_IN_PRICES = 0.8
# A filling that leaves this many percent more is e times less likely to be chosen.
_CHOOSINESS_PERCENT = 10
# A size that is rarer than this among all pods may never come again.
_RARE = 0.002


def _best_fillings(sizes: Array, prices: Array) -> Array:
    """Return for each free percent the most that the sizes which fit in it can fetch."""
    best = np.zeros(STEPS)
    for size, price in zip(sizes.tolist(), prices.tolist(), strict=True):
        while size < STEPS and price > 0:
            np.maximum(best[size:], best[:-size] + price, out=best[size:])
            size, price = 2 * size, 2 * price
    return best


def _pattern(sizes: Array, prices: Array, best: Array) -> Array:
    pattern, free = np.zeros(len(sizes)), STEPS - 1
    while best[free] > 1e-9:
        at = int(np.where(sizes <= free, prices + best[np.maximum(free - sizes, 0)], -1).argmax())
        pattern[at] += 1
        free -= sizes[at]
    return pattern


def packing_prices(sizes: Array, counts: Array) -> Slices[Array]:
    """Work out the cards that one more request of each size would cost, if packed perfectly.

    These are the duals of the cutting-stock program, found by generating its columns.
    """
    inverse = np.diag(1 / (100 // sizes))
    costs = np.ones(len(sizes))
    # Slightly uneven, so that ties cannot make it cycle.
    amounts = inverse @ (counts * (1 + 1e-6 * np.sqrt(sizes)))
    for _ in range(_MOST_PIVOTS_PER_SIZE * len(sizes)):
        prices = costs @ inverse
        if prices.min() < -1e-9:
            column, cost = -1.0 * (np.arange(len(sizes)) == prices.argmin()), 0
        elif (best := _best_fillings(sizes, prices))[-1] > 1 + 1e-6:
            column, cost = _pattern(sizes, prices, best), 1
        else:
            break
        direction = inverse @ column
        at = int(np.where(direction > 1e-9, amounts / np.maximum(direction, 1e-9), np.inf).argmin())
        pivot_row, amount = inverse[at] / direction[at], amounts[at] / direction[at]
        inverse -= np.outer(direction, pivot_row)
        amounts -= direction * amount
        inverse[at], amounts[at], costs[at] = pivot_row, amount, cost
        yield
    prices = np.maximum(costs @ inverse, 0)
    found: Array = prices / max(_best_fillings(sizes, prices)[-1], 1)
    return found


def commonest(first: Array, second: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the distinct pairs and their weights. If there are too many, near ones are merged."""
    for unit in (1, 2, 4, 8, 16, 32, 64):
        pair = first // unit * 1024 + second // unit
        totals = np.bincount(pair, weights)
        if len(present := totals.nonzero()[0]) <= _MOST_SHAPES:
            break
    means = (
        np.bincount(pair, weights * each)[present] / totals[present] for each in (first, second)
    )
    merged_first, merged_second = (np.rint(each).astype(int) for each in means)
    return merged_first, merged_second, totals[present]


def _likely_fillings(memory: Array, compute: Array, counts: Array, pods: float) -> Slices[Array]:
    """Work out for each free memory and compute the percent that arrivals are likely to fill."""
    likely, free = np.zeros((STEPS, STEPS)), np.arange(STEPS)
    left, fits = np.maximum(free - compute[:, None], 0), free >= compute[:, None]
    for step in range(int(memory.min()), STEPS):
        small = memory <= step
        gain = memory[small, None] + likely[step - memory[small, None], left[small]]
        gain *= fits[small]
        weights = (
            counts[small, None] * fits[small] * np.exp((gain - gain.max(0)) / _CHOOSINESS_PERCENT)
        )
        likely[step] = (weights * gain).sum(0) / (weights.sum(0) + _RARE * pods)
        if step % 3 == 0:
            yield
    return likely


def card_worth(memory: Array, compute: Array, counts: Array, pods: float) -> Slices[Array]:
    """Work out the worth, in percent of a card, of each free percent of memory and of compute."""
    sizes = (by_size := np.bincount(memory, counts)).nonzero()[0]
    prices = yield from packing_prices(sizes, by_size[sizes])
    by_price = 100 * _best_fillings(sizes, prices)
    yield
    likely = yield from _likely_fillings(*commonest(memory, compute, counts), pods)
    # Prices know memory alone, so they count for less where compute can be the first to run out.
    trust = _TRUST_IN_PRICES * max(1 - 4 * counts[compute > memory].sum() / counts.sum(), 0)
    worth: Array = trust * by_price[np.minimum.outer(np.arange(STEPS), np.arange(STEPS))]
    return worth + (1 - trust) * likely


def stranded_tenths(cpu: Array, tenths: Array, cpu_steps: int, most_tenths: int) -> Slices[Array]:
    """Work out for each free CPU and GPU the tenths of a card left once the CPU is used up."""
    cpu, tenths, counts = commonest(cpu, tenths, np.ones(len(cpu)))
    stranded, free = np.zeros((cpu_steps, most_tenths)), np.arange(cpu_steps)[:, None]
    weights, left = (free >= cpu) * counts, np.maximum(free - cpu, 0)
    for step in range(int(tenths.min()), most_tenths):
        small = tenths <= step
        own = weights[:, small]
        then = (own * stranded[left[:, small], step - tenths[small]]).sum(1)
        stranded[:, step] = (then + 1e-9 * step) / (own.sum(1) + 1e-9)
        if step % 3 == 0:
            yield
    return stranded
