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
_MOST_COPIES = 10_000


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


def most_copies(fleet: Fleet, pod: Pod, *, is_idle: bool = False) -> Array:
    """Return for each node a number of such pods that its devices cannot exceed."""
    kind, free_bytes, compute = fleet.planes[: f.LEVEL]
    if is_idle:
        sizes = np.array([f.capacity_of(slot) if slot else 0 for slot in fleet.kinds])
        free_bytes, compute = sizes.take(kind), np.full_like(compute, 100)
    most = np.full(len(kind), _MOST_COPIES)
    # The arrays show at most 100 percent, though a card's compute may be booked several times.
    scaling = max((-(-slot.compute_percent // 100) for slot in fleet.kinds if slot), default=1)
    for ask in (ask_of(request, fleet) for request in pod.requests):
        by_memory = np.maximum(free_bytes, 0) // np.maximum(ask.need_bytes.take(kind), 1)
        need_compute, count = ask.compute.take(kind), ask.request.count or 1
        by_compute = scaling * compute // np.maximum(need_compute, 1)
        each = np.where(need_compute, np.minimum(by_memory, by_compute), by_memory)
        most = np.minimum(most, each.sum(1) // count * ((each > 0).sum(1) >= count))
    return most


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
