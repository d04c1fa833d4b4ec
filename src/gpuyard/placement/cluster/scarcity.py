"""How much of each group of nodes is needed by requests that cannot go just anywhere."""

import numpy as np

from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.demand import Sample
from gpuyard.placement.cluster.fleet import Array, Fleet

_ROUNDS = 30


def eligible_groups(fleet: Fleet, sample: Sample) -> Array:
    """Mark for each request the groups with enough slots of kinds that it can use."""
    slots = np.array([np.bincount(kinds, minlength=len(fleet.kinds)) for kinds in fleet.groups])
    found: Array = (sample.steps > 0).T.astype(float) @ slots.T.astype(float) >= sample.count[
        :, None
    ]
    return found


class Scarcity:
    def __init__(self, eligible: Array, cards: Array, is_present: Array) -> None:
        is_choosy = ~eligible[:, is_present].all(1) & eligible.any(1)
        keys = eligible[is_choosy] @ np.random.default_rng(0).random(eligible.shape[1])
        _, first, same = np.unique(keys, return_index=True, return_inverse=True)
        self._eligible = eligible[is_choosy][first]
        self._parts = np.bincount(same, cards[is_choosy]) / max(cards.sum(), 1e-9)

    def pressure(self, fleet: Fleet) -> Array:
        """Return each group's pressure: 1 if such requests would just fill what is free of it.

        That is with the whole cluster filling up, and with them spread as evenly as they can be.
        """
        groups = self._eligible.shape[1]
        free = np.bincount(fleet.columns[:, f.GROUP], fleet.free_levels, groups) + 1e-6
        flows, wanted = self._eligible * free, self._parts * free.sum()
        pressure = np.zeros(groups)
        for _ in range(_ROUNDS if len(wanted) else 0):
            flows *= (wanted / flows.sum(1))[:, None]
            pressure = flows.sum(0) / free
            flows /= pressure + 1e-9
        return pressure
