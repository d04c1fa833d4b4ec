"""What placing a pod would make of each of many nodes, and what a policy would charge for that."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.requests import Request
from gpuyard.placement.cluster import fleet as f
from gpuyard.placement.cluster.fleet import FULL, Array, Fleet, Pod
from gpuyard.placement.filters import FILTERS
from gpuyard.placement.host import IDLE

NEVER_BYTES = 1 << 62
# Each outweighs any policy's cost, and those before it.
_APART, _UNLINKED, _SECOND_BEST, _DOUBTFUL = 1e5, 1e6, 1e7, 1e8


class Ask(Struct, frozen=True):
    """A request as each kind of slot would take it."""

    request: Request
    need_bytes: Array
    level: Array
    compute: Array
    # For a partition: the part of it that would go unused, or that it is a poor answer.
    penalty: Array | None
    # Of the kinds that it can use: the least free level that a node needs, and its usual total.
    least_level: int
    typical_level: float


def ask_of(request: Request, fleet: Fleet) -> Ask:
    plain = replace(request, device_ids=(), excluded_ids=(), strict=False)
    rows = []
    for slot in fleet.kinds:
        if not slot or any(FILTERS[step](slot, IDLE, plain) for step in ("selected", "size")):
            rows.append((NEVER_BYTES, 0, 0, 0))
            continue
        capacity = f.capacity_of(slot)
        need = request.bytes_of(capacity)
        if slot.is_partition:
            unused_bytes = capacity - (request.memory_bytes or 0)
            spare = unused_bytes * FULL // (slot.card.memory_bytes or capacity)
            # One that has to be made is kept for those who ask for it, while cards have room.
            is_meant = request.needs_hardware or (request.memory_bytes and not slot.place)
            rows.append((capacity, FULL, 100, spare if is_meant else int(_SECOND_BEST)))
        elif request.whole:
            rows.append((capacity, FULL, 100, 0))
        else:
            borrowed = int(capacity * (request.oversubscription - 1))
            rows.append(
                (need - borrowed, -(-need * FULL // capacity), request.compute_percent or 0, 0)
            )
    need_bytes, level, compute, penalty = np.array(rows).T.copy()
    usable = [row[1] for row in rows if row[0] != NEVER_BYTES] or [FULL + 1]
    # A level is rounded down for a slot and up for a request.
    least = 0 if request.oversubscription > 1 else min(usable) - 1
    typical = (request.count or 1) * sum(usable) / len(usable) * (request.role != "init")
    return Ask(
        request, need_bytes, level, compute, penalty if penalty.any() else None, least, typical
    )


class Rows(Struct):
    """Some nodes, before or after a move. Arrays of slots have a row for each."""

    columns: Array
    cpu: Array
    memory: Array
    kind: Array
    level: Array
    compute: Array
    rows: Array


class Policy(Protocol):
    """A ranking of nodes and slots by cost.

    Lower costs are better. Of equal nodes the first wins.
    """

    def fit_layout(self) -> None:
        """Adapt to the fleet's layout. It is called first, and whenever that has changed."""

    def observe(self, pod: Pod, asks: Sequence[Ask]) -> bool:
        """Learn from a pod, once, before it is placed. True if earlier costs no longer hold."""

    def slot_costs(self, now: Rows, level: Array, compute: Array) -> Array:
        """Return the cost of each slot going to this level and compute."""

    def node_costs(self, before: Rows, after: Rows) -> Array: ...

    def surcharge(self, asks: Sequence[Ask]) -> Array | None:
        """Return for every node the part of the cost that changes too often to be cached."""


def evaluate(
    fleet: Fleet, policy: Policy, pod: Pod, asks: Sequence[Ask], rows: Array
) -> tuple[Array, list[Array]]:
    """Return each node's cost, infinite where the pod cannot fit, and each ask's slots there."""
    columns = fleet.columns.take(rows, 0)
    kind, free_bytes, compute, level = fleet.planes[: f.ISLAND].take(rows, 1)
    before = Rows(columns, columns[:, f.CPU], columns[:, f.MEMORY], kind, level, compute, rows)
    cpu, memory = before.cpu - pod.cpu_millicores, before.memory - pod.memory_bytes
    after = Rows(columns, cpu, memory, kind, level, compute, rows)
    extra = np.where(np.minimum(cpu, memory) < 0, np.inf, 0)
    np.maximum(cpu, 0, out=cpu)
    np.maximum(memory, 0, out=memory)
    untouched_bytes, each_row = free_bytes, np.arange(len(rows))[:, None]
    chosen: list[Array] = []
    for ask in asks:
        count, need_bytes, need_compute = (
            ask.request.count,
            ask.need_bytes.take(kind),
            ask.compute.take(kind),
        )
        fits = (untouched_bytes >= need_bytes) & (compute >= need_compute)
        if ask.request.role == "init" or len(chosen):
            extra[fits.sum(1) < (count or 1)] = np.inf
        if ask.request.role == "init":
            chosen.append(np.zeros((len(rows), 0), int))
            continue
        if len(chosen):
            fits = (free_bytes >= need_bytes) & (after.compute >= need_compute)
        to_level = np.maximum(after.level - ask.level.take(kind), 0)
        to_compute = np.maximum(after.compute - need_compute, 0)
        costs = policy.slot_costs(after, to_level, to_compute)
        penalty = None if ask.penalty is None else ask.penalty.take(kind)
        if not chosen and asks[-1].request.role == "init":
            apart = _APART * _too_full_for_init(asks, kind, untouched_bytes)
            penalty = apart if penalty is None else penalty + apart
        if penalty is not None:
            costs = costs + penalty
        costs = np.where(fits, costs, np.inf)
        slots = costs.argmin(1)[:, None] if count == 1 else costs.argsort(1, "stable")[:, :count]
        taken = np.zeros(fits.shape, bool)
        taken[each_row, slots] = True
        taken &= fits
        # The allocator may arrange several containers better than we did, so it is still asked.
        extra[taken.sum(1) < (count or 1)] += _DOUBTFUL if chosen else np.inf
        if penalty is not None:
            extra += (penalty * taken).sum(1)
        if fleet.has_links and count and count > 1:
            extra[_largest_island(fleet.planes[f.ISLAND].take(rows, 0), fits) < count] += _UNLINKED
        after.level = np.where(taken, to_level, after.level)
        after.compute = np.where(taken, to_compute, after.compute)
        if len(asks) > 1:
            free_bytes = free_bytes - need_bytes * taken
        chosen.append(slots)
    return policy.node_costs(before, after) + extra, chosen


def _too_full_for_init(asks: Sequence[Ask], kind: Array, free_bytes: Array) -> Array:
    """Mark the slots that lack room for an init container.

    One that cannot run where the main container will is charged beside it.
    """
    needs = np.array([ask.need_bytes for ask in asks if ask.request.role == "init"])
    found: Array = free_bytes < np.where(needs < NEVER_BYTES, needs, 0).max(0).take(kind)
    return found


def _largest_island(island: Array, fits: Array) -> Array:
    together: Array = ((island[:, :, None] == island[:, None, :]) & fits[:, None, :]).sum(2).max(1)
    return together
