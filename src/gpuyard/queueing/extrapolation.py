"""Rough start times for a long queue, without placing anything.

Jobs go in the order of fair share. Each waits for a lane, of which there are as many as jobs of its
shape fit at once, and until the work ahead of it could have been done.
"""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence

from msgspec import Struct

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.standings import charge
from gpuyard.placement.allocator import reject
from gpuyard.placement.host import Slot
from gpuyard.queueing.estimates import expected_seconds
from gpuyard.queueing.fair_share import FairShare
from gpuyard.queueing.interface import QueueState
from gpuyard.queueing.quotas import Accounts
from gpuyard.queueing.room import CORES, MEMORY, Holding, Room

# Arrays take their turns in batches, about this many in all.
_BATCHES = 128
_MOST_LANES = 256


class Batch(Struct, frozen=True):
    """A waiter, or some tasks of an array. The times are None if it cannot start as things are."""

    waiter: Entry
    tasks: int
    starts_at: float | None
    ends_at: float | None


class _Shape(Struct):
    seconds: float
    # What each job adds to its owner's use.
    use: float
    # When each lane is free, as a heap. None if it needs none, and empty if it cannot start.
    lanes: list[float] | None
    # By resource, the part of it that each job takes.
    parts: list[tuple[Hashable, float]]
    not_before: float


def extrapolate(state: QueueState, lines: Iterable[Sequence[Entry]]) -> Iterator[Batch]:
    """Yield the waiters in the order of their turns. Each line is of one kind."""
    model = _Model(state)
    queues: dict[tuple[bool, int, int], list[tuple[Entry, _Shape]]] = {}
    for line in lines:
        first, shape = line[0], model.shape_of(line[0])
        key = not first.is_placeholder, -first.priority, first.owner_uid
        queues.setdefault(key, []).extend([(waiter, shape) for waiter in line])
    tasks = sum([waiter.tasks_left or 0 for queue in queues.values() for waiter, _ in queue])
    heap = []
    for (is_ordinary, rank, uid), queue in queues.items():
        queue.sort(key=lambda item: (item[0].arrived_at, item[0].id))
        order = is_ordinary, rank, model.fair_share.use(uid), queue[0][0].arrived_at, uid
        heap.append((*order, deque(queue), 0))
    heapq.heapify(heap)
    while heap:
        is_ordinary, rank, use, _, uid, rest, done = heap[0]
        waiter, shape = rest[0]
        count = 1
        if left := (waiter.tasks_left or 1) - done - 1:
            count = min(left + 1, tasks // _BATCHES + 1)
            width = len(shape.lanes or ()) or 1
            count -= count % width if count > width else 0
        yield Batch(waiter, count, *model.run(shape, count))
        done += count
        if count > left:
            rest.popleft()
            done = 0
        if rest:
            order = is_ordinary, rank, use + count * shape.use, rest[0][0].arrived_at, uid
            heapq.heapreplace(heap, (*order, rest, done))
        else:
            heapq.heappop(heap)


class _Model:
    def __init__(self, state: QueueState) -> None:
        self._state, self._now, self._held = state, state.now, Room(state).booked
        self._accounts = Accounts(state.host, state.rules, ())
        self.fair_share = FairShare(state, self._accounts)
        self._lanes: dict[Hashable, list[float]] = {}
        # By resource: when the work so far would be done, if it could be spread evenly.
        self._clocks: dict[Hashable, float] = {}

    def run(self, shape: _Shape, count: int) -> tuple[float | None, float | None]:
        """Run that many jobs. Return when the first starts and when the last ends."""
        lanes, seconds, clocks = shape.lanes, shape.seconds, self._clocks
        if lanes is None:
            return self._now, self._now + seconds
        if not lanes:
            return None, None
        earliest = shape.not_before
        for resource, part in shape.parts:
            earliest = max(earliest, clocks[resource] - (1 - part) * seconds)
            clocks[resource] += count * part * seconds
        starts_at = max(lanes[0], earliest)
        rounds, rest = divmod(count - 1, len(lanes))
        if rounds:
            lanes[:] = [max(free_at, earliest) + rounds * seconds for free_at in lanes]
        for _ in range(rest + 1):
            heapq.heapreplace(lanes, ends_at := max(lanes[0], earliest) + seconds)
        return starts_at, ends_at

    def shape_of(self, waiter: Entry) -> _Shape:
        capacity, seconds = self._state.capacity, expected_seconds(self._state, waiter)
        allowance = self._accounts[waiter.owner_uid].allowance
        # How many fit at once, by each thing that limits them, and who has that now.
        limits: list[tuple[float, Hashable, list[float]]] = []
        parts: list[tuple[Hashable, float]] = []
        for name, field in ((CORES, "millicores"), (MEMORY, "memory_bytes")):
            if wanted := getattr(waiter, field):
                whole = max(getattr(capacity, field), 1)
                held = [(x, getattr(x.entry, field) / whole) for x in self._held]
                limits.append((whole // wanted, name, [x.ends_at for x, part in held if part]))
                parts.append((self._clock(name, held), wanted / whole))
        gpus = 0.0
        if requests := [request for request in waiter.requests if request.count != 0]:
            slots, count, per_device = self._devices_for(waiter)
            if len(slots) < (requests[0].count or 1):
                return _Shape(seconds, 0, [], [], self._now)
            ids = frozenset(slot.device.id for slot in slots)
            part = min(count / (len(slots) * per_device), 1)
            gpus = part * len({slot.card.id for slot in slots})
            there = [holding for holding in self._held if holding.device_ids & ids]
            ends = [holding.ends_at for holding in there]
            if per_device == 1:
                ends = sorted(self._free_at(device_id, there) for device_id in ids)
                ends = ends[count - 1 :: count] or ends[-1:]
            limits.append((max(len(slots) * per_device // count, 1), (ids, per_device), ends))
            parts.append((self._clock(ids, [(x, _part_of(x, ids)) for x in there]), part))
        shared = self._lanes_for(limits)
        if gpus and allowance.devices is not None and not waiter.preemptible:
            own = [x.ends_at for x in self._held if x.entry.owner_uid == waiter.owner_uid]
            limits.append((allowance.devices // gpus, waiter.owner_uid, own))
        if waiter.max_parallel is not None:
            array_id = waiter.array_id or waiter.id
            own = [x.ends_at for x in self._held if x.entry.array_id == array_id]
            limits.append((waiter.max_parallel, array_id, own))
        # It does not fit now, so something has to end first.
        first_end = min((holding.ends_at for holding in self._held), default=self._now)
        not_before = max(first_end, shared[0]) if shared else self._now
        use = charge(waiter, gpus) * seconds / allowance.weight
        return _Shape(seconds, use, self._lanes_for(limits), parts, not_before)

    def _devices_for(self, waiter: Entry) -> tuple[list[Slot], int, int]:
        """Return the devices that could serve it, how many it needs, and how many fit on one."""
        host = self._state.host
        requests = [request for request in waiter.requests if request.count != 0]
        request = requests[0]
        rejected = reject(host, self._state.usage.outside, request)
        slots = [slot for slot in host.slots if slot.device.id not in rejected]
        count = sum(each.count or len(slots) for each in requests if each.role != "init")
        least_bytes = min((slot.capacity_bytes or 0 for slot in slots), default=0)
        # Partitions that are yet to be made overlap, so only those of one size are counted.
        slots = [slot for slot in slots if not slot.place or slot.capacity_bytes == least_bytes]
        if request.whole or not slots or slots[0].is_partition:
            return slots, count or 1, 1
        by_memory = least_bytes // max(request.bytes_of(least_bytes), 1)
        return slots, count or 1, max(min(by_memory, 100 // (request.compute_percent or 1)), 1)

    def _free_at(self, device_id: str, holdings: Sequence[Holding]) -> float:
        return max((x.ends_at for x in holdings if device_id in x.device_ids), default=self._now)

    def _clock(self, resource: Hashable, held: Iterable[tuple[Holding, float]]) -> Hashable:
        """Start a resource's clock, given the part of it that each holding has."""
        if resource not in self._clocks:
            work = sum(part * (holding.ends_at - self._now) for holding, part in held)
            self._clocks[resource] = self._now + work
        return resource

    def _lanes_for(
        self, limits: Sequence[tuple[float, Hashable, list[float]]]
    ) -> list[float] | None:
        if not limits:
            return None
        most, name, ends = min(limits, key=lambda limit: limit[0])
        width = min(math.floor(most), _MOST_LANES)
        if (name, width) not in self._lanes:
            padded = [self._now] * width + sorted(ends)
            self._lanes[name, width] = padded[len(padded) - width :]
        return self._lanes[name, width]


def _part_of(holding: Holding, device_ids: frozenset[str]) -> float:
    """Return how much of those devices a holding has."""
    there = len(holding.device_ids & device_ids) / len(device_ids)
    if all(grant.whole for grant in holding.grants):
        return there
    return there * holding.entry.gpus / len(holding.device_ids)
