"""Bind steps: which of the devices that passed the filters go together?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from math import comb
from operator import add

from msgspec import Struct

from gpuyard.placement.affinity import Affinity, mask_of

# Enough to try every choice among 8 devices.
_MOST_SETS_TO_LIST = 70
_TAKEN = -(1 << 62)


class Choice(Struct, frozen=True, kw_only=True):
    """A bind step's input: at least `count` candidates, best first, with the required ones."""

    candidates: Sequence[int]
    required: tuple[int, ...]
    count: int
    # Lower is better: each device's scores, negated.
    costs: Mapping[int, tuple[int, ...]]
    idle: int
    affinity: Affinity

    def cost(self, positions: Sequence[int]) -> list[int]:
        return [sum(step) for step in zip(*[self.costs[at] for at in positions], strict=True)]


Binder = Callable[[Choice], Sequence[int]]


def _by_score(choice: Choice) -> Sequence[int]:
    others = [at for at in choice.candidates if at not in choice.required]
    return [*choice.required, *others][: choice.count]


def _by_affinity(choice: Choice) -> Sequence[int]:
    """Choose in the tightest group: by strongest links, then best score, then least damage."""
    affinity = choice.affinity
    _, groups = affinity.tightest_groups(
        mask_of(choice.candidates), mask_of(choice.required), choice.count
    )
    sets = {
        tuple(sorted(found))
        for group in groups
        for found in _promising_sets(choice, [at for at in choice.candidates if group >> at & 1])
    }
    strengths = {positions: affinity.strength(positions) for positions in sets}
    strongest = max(strengths.values())
    return min(
        (positions for positions, strength in strengths.items() if strength == strongest),
        key=lambda positions: (
            choice.cost(positions),
            affinity.damage(mask_of(positions), choice.idle),
            positions,
        ),
    )


def _promising_sets(choice: Choice, members: Sequence[int]) -> Iterator[Sequence[int]]:
    others = [at for at in members if at not in choice.required]
    missing = choice.count - len(choice.required)
    if missing == 1 or comb(len(others), missing) <= _MOST_SETS_TO_LIST:
        for extra in combinations(others, missing):
            yield choice.required + extra
        return
    # Too many to list, so grow a set from each device. Ties go once to the best-connected
    # devices, which fills whole groups, and once to the loneliest, which uses up remnants.
    weights = choice.affinity.weights
    company = {at: sum([weights[at][other] for other in others]) for at in others}
    for sign in (1, -1):
        order = sorted(others, key=lambda at: (choice.costs[at], sign * company[at]))
        yield from _grown_sets(choice, order, missing)


def _grown_sets(choice: Choice, order: Sequence[int], missing: int) -> Iterator[Sequence[int]]:
    weights = choice.affinity.weights
    rows = [[_TAKEN if a == b else weights[a][b] for b in order] for a in order]
    start = [sum(weights[a][b] for a in choice.required) for b in order]
    # Partitions of one card are interchangeable as a starting point.
    seeds = {choice.affinity.card_at[at]: seed for seed, at in reversed(list(enumerate(order)))}
    for latest in seeds.values():
        gains, chosen = start, [order[latest]]
        for _ in range(missing - 1):
            gains = list(map(add, gains, rows[latest]))
            latest = gains.index(max(gains))
            chosen.append(order[latest])
        yield [*choice.required, *chosen]


BINDERS: dict[str, Binder] = {"affinity": _by_affinity, "score": _by_score}
