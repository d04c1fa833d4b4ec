"""Why a pod fits nowhere, and why what is free cannot be used."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.candidates import NEVER_BYTES, ask_of
from gpuyard.placement.cluster.fleet import FULL, Array, Fleet, Pod

# In the order of testing. A node's reason is the first test that it fails.
REASONS = ("kind", "gpu", "cpu", "memory", "fits")
_MOST_PODS = 500


def tests_passed(fleet: Fleet, pod: Pod) -> Array:
    """Count for each node the tests that the pod passes, which is the position of its reason."""
    kind, free_bytes, compute = fleet.planes[: f.LEVEL]
    has_kind = has_gpu = fleet.columns[:, f.CPU] >= 0
    for ask in (ask_of(request, fleet) for request in pod.requests if request.count != 0):
        need_bytes, count = ask.need_bytes.take(kind), ask.request.count or 1
        fits = (free_bytes >= need_bytes) & (compute >= ask.compute.take(kind))
        has_kind = has_kind & ((need_bytes < NEVER_BYTES).sum(1) >= count)
        has_gpu = has_gpu & (fits.sum(1) >= count)
    has_cpu = has_gpu & (fleet.columns[:, f.CPU] >= pod.cpu_millicores)
    has_memory = has_cpu & (fleet.columns[:, f.MEMORY] >= pod.memory_bytes)
    passed: Array = np.sum([has_kind, has_gpu, has_cpu, has_memory], 0)
    return passed


def why_refused(fleet: Fleet, pod: Pod) -> str:
    """Return the reason of the node that came nearest to fitting the pod."""
    return REASONS[min(int(tests_passed(fleet, pod).max(initial=0)), REASONS.index("memory"))]


def stranded_cards(fleet: Fleet, refused: Iterable[Pod]) -> dict[str, float]:
    """Sum the free GPU by reason. Each node's is that of the refused pod nearest to using it."""
    wanting = Counter(pod for pod in refused if pod.requests).most_common(_MOST_PODS)
    passed = np.full(len(fleet.columns), 0 if wanting else REASONS.index("fits"))
    for pod, _ in wanting:
        passed = np.maximum(passed, tests_passed(fleet, pod))
    levels = np.bincount(passed, fleet.free_levels, len(REASONS))
    return dict(zip(REASONS, (levels / FULL).tolist(), strict=True))
