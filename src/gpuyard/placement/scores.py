"""Score steps. Higher is better; a later step only breaks the ties of an earlier one."""

from collections.abc import Callable

from gpuyard.model.requests import Request
from gpuyard.placement.host import Slot, Use

Score = Callable[[Slot, Use, Request], int]


def _fullness_permille(slot: Slot, use: Use, request: Request) -> int:
    """Return the memory plus compute in use once the request is placed."""
    capacity_bytes = slot.capacity_bytes or 1
    memory = 1000 * (use.taken_bytes + request.bytes_of(capacity_bytes)) // capacity_bytes
    return memory + 10 * (use.booked_compute_percent + (request.compute_percent or 0))


def _emptiest(slot: Slot, use: Use, request: Request) -> int:
    """Score a device by how little outside programs hold, which alone tells whole ones apart."""
    return -(100 * use.outside_bytes // (slot.capacity_bytes or 1))


def _binpack(slot: Slot, use: Use, request: Request) -> int:
    if request.whole or slot.is_partition:
        return _emptiest(slot, use, request) + use.busy_siblings
    return _fullness_permille(slot, use, request)


def _spread(slot: Slot, use: Use, request: Request) -> int:
    if request.whole or slot.is_partition:
        return _emptiest(slot, use, request) - use.busy_siblings
    return -_fullness_permille(slot, use, request)


def _numa(slot: Slot, use: Use, request: Request) -> int:
    return int(request.numa_node is not None and slot.device.numa_node == request.numa_node)


def _least_held(slot: Slot, use: Use, request: Request) -> int:
    return -(1000 * use.taken_bytes // (slot.capacity_bytes or 1) + use.booked_compute_percent * 10)


SCORES: dict[str, Score] = {
    "binpack": _binpack,
    "spread": _spread,
    "numa": _numa,
    "largest": lambda slot, use, request: (slot.capacity_bytes or 0) >> 30,
    "smallest": lambda slot, use, request: -((slot.capacity_bytes or 0) >> 30),
    "least-held": _least_held,
    "most-held": lambda slot, use, request: -_least_held(slot, use, request),
}
