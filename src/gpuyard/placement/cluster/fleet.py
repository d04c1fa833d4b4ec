"""A cluster's nodes and what is booked on them, mirrored in arrays that a policy can rank."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpuyard.model.requests import Grant, Request, at_peak
from gpuyard.placement.host import IDLE, Host, Slot, Use

Array = NDArray[Any]
# A node's columns. CPU and MEMORY are what is free.
CPU, MEMORY, GROUP, TASKS, TOTAL_CPU, TOTAL_MEMORY, CARDS = range(7)
# A slot's planes. BYTES, COMPUTE and LEVEL are what is free, LEVEL in thousandths of the slot.
KIND, BYTES, COMPUTE, LEVEL, ISLAND, HOLDERS = range(6)
FULL = 1000
# The kind of a slot that does not exist or is out of service.
NO_KIND = 0
_UNKNOWN_CAPACITY_BYTES = 1 << 50


class Pod(Struct, frozen=True, kw_only=True, cache_hash=True):
    """What a pod asks for. Equal ones are placed alike, whatever their names."""

    cpu_millicores: int = 0
    memory_bytes: int = 0
    requests: tuple[Request, ...] = ()


class Node(Struct, frozen=True, kw_only=True):
    name: str
    cpu_millicores: int
    memory_bytes: int
    host: Host
    # What programs outside the cluster's view hold, by device id.
    outside: Mapping[str, Use] = {}


class Booked(Struct, frozen=True):
    pod: Pod
    grants: tuple[Grant, ...]


class Fleet:
    def __init__(self) -> None:
        self.nodes: list[Node | None] = []
        self.row_of: dict[str, int] = {}
        self.uses: list[dict[str, Use]] = []
        self._booked: list[dict[str, Booked]] = []
        self._row_of_pod: dict[str, int] = {}
        # One slot that stands for each kind, and for each group of nodes its kinds with repeats.
        self.kinds: list[Slot | None] = [None]
        self.groups: list[tuple[int, ...]] = [()]
        self._kind_of: dict[object, int] = {}
        self.columns: Array = np.zeros((0, CARDS + 1), np.int64)
        self.planes: Array = np.zeros((HOLDERS + 1, 0, 1), np.int64)
        # When each node last changed, by `clock`.
        self.changed_at: Array = np.zeros(0, np.int64)
        self.clock = 0
        # Rises when a new kind or group appears, or a node wider than any before.
        self.layout = 0
        self.has_links = False
        # The most CPU, memory and slots that any node has had.
        self.largest: Array = np.zeros(3, np.int64)
        # For each node: its slots' free levels together, the most of one, and its state's hash.
        self._summaries: Array = np.zeros((3, 0), np.int64)

    def set_node(self, node: Node) -> None:
        """Add it, or take its new devices and health. Its pods stay booked."""
        row = self.row_of.get(node.name)
        if row is None:
            row = self.nodes.index(None) if len(self.row_of) < len(self.nodes) else len(self.nodes)
            self.row_of[node.name] = row
        if row == len(self.nodes):
            self.nodes.append(None)
            self.uses.append({})
            self._booked.append({})
        self.nodes[row] = node
        slots = node.host.slots
        self._make_room(row + 1, len(slots))
        kinds = [self._kind(slot) for slot in slots]
        if (group := tuple(sorted(filter(None, kinds)))) not in self.groups:
            self.groups.append(group)
            self.layout += 1
        self.planes[:, row] = 0
        self.planes[KIND, row, : len(slots)] = kinds
        self.planes[ISLAND, row, : len(slots)] = islands = _islands(node.host)
        self.has_links |= any(islands.count(each) > 1 for each in islands)
        self.columns[row, GROUP:] = (
            self.groups.index(group),
            0,
            node.cpu_millicores,
            node.memory_bytes,
            len(group),
        )
        self.largest = np.maximum(self.largest, self.columns[row, TOTAL_CPU:])
        self._recount(row)

    def remove_node(self, name: str) -> None:
        """Remove a node and its pods. Safe to repeat."""
        if (row := self.row_of.pop(name, None)) is not None:
            for pod_name in self._booked[row]:
                del self._row_of_pod[pod_name]
            self.nodes[row], self.uses[row], self._booked[row] = None, {}, {}
            self.planes[:, row] = self.columns[row] = 0
            self.columns[row, CPU] = -1
            self._touch(row)

    def book(self, pod_name: str, node_name: str, pod: Pod, grants: Sequence[Grant]) -> None:
        """Book a pod's grants unchecked, since a pod that runs must count even if it overlaps."""
        self.release(pod_name)
        row = self._row_of_pod[pod_name] = self.row_of[node_name]
        self._booked[row][pod_name] = Booked(pod, tuple(grants))
        host = self.node_at(row).host
        host.book(self.uses[row], grants, pod_name)
        if any(grant.place or grant.device_id not in host.by_id for grant in grants):
            return self._recount(row)
        self.columns[row, :GROUP] -= pod.cpu_millicores, pod.memory_bytes
        self.columns[row, TASKS] += len(at_peak(grants))
        for grant in grants:
            self._mirror(row, host.by_id[grant.device_id])
        return self._touch(row)

    def release(self, pod_name: str) -> None:
        """Release a pod's booking, if it has one."""
        if (row := self._row_of_pod.pop(pod_name, None)) is not None:
            del self._booked[row][pod_name]
            self._recount(row)

    def node_at(self, row: int) -> Node:
        node = self.nodes[row]
        assert node is not None
        return node

    @property
    def free_levels(self) -> Array:
        found: Array = self._summaries[0]
        return found

    def has_room(self, rows: Array, pod: Pod, level: int) -> Array:
        """Mark the nodes where the pod might fit. It is a quick test that misses none."""
        cpu, memory = self.columns[:, CPU].take(rows), self.columns[:, MEMORY].take(rows)
        found: Array = (cpu >= pod.cpu_millicores) & (memory >= pod.memory_bytes)
        found &= self._summaries[1].take(rows) >= level
        return found

    def distinct(self, rows: Array) -> tuple[Array, Array]:
        """Return one node of each distinct state, and for each row which of them it matches."""
        _, first, same = np.unique(self._summaries[2].take(rows), True, True)
        return rows[first], same

    def _recount(self, row: int) -> None:
        node, booked = self.node_at(row), self._booked[row]
        self.uses[row] = dict(node.outside)
        for name, each in booked.items():
            node.host.book(self.uses[row], each.grants, name)
        self.columns[row, CPU] = node.cpu_millicores - sum(
            b.pod.cpu_millicores for b in booked.values()
        )
        self.columns[row, MEMORY] = node.memory_bytes - sum(
            b.pod.memory_bytes for b in booked.values()
        )
        self.columns[row, TASKS] = sum(len(at_peak(each.grants)) for each in booked.values())
        for slot in node.host.slots:
            self._mirror(row, slot)
        self._touch(row)

    def _mirror(self, row: int, slot: Slot) -> None:
        """Copy a slot's use into the arrays, never as less free than the allocator would find."""
        use, whole_bytes = self.uses[row].get(slot.device.id, IDLE), capacity_of(slot)
        if self.planes[KIND, row, slot.position] == NO_KIND:
            return
        free = whole_bytes, 100, FULL
        if use.booked_whole or slot.is_crowded(use):
            free = -_UNKNOWN_CAPACITY_BYTES, 0, 0
        elif not use.idle:
            free_bytes = min(whole_bytes - use.taken_bytes, whole_bytes - 1)
            free = (
                free_bytes,
                min(max(slot.compute_percent - use.booked_compute_percent, 0), 100),
                max(free_bytes, 0) * FULL // whole_bytes,
            )
        self.planes[BYTES:ISLAND, row, slot.position] = free
        self.planes[HOLDERS, row, slot.position] = len(use.holders)

    def _touch(self, row: int) -> None:
        self.clock += 1
        self.changed_at[row] = self.clock
        levels = self.planes[LEVEL, row].tolist()
        state = blake2b(self.columns[row].tobytes() + self.planes[:, row].tobytes(), digest_size=7)
        self._summaries[:, row] = sum(levels), max(levels), int.from_bytes(state.digest())

    def _kind(self, slot: Slot) -> int:
        device = slot.device
        if device.partition_mode or "unhealthy" in (device.health, slot.card.health):
            return NO_KIND
        sort = slot.is_partition, slot.shares_memory, slot.place is None, slot.card.layout is None
        key = device.vendor, device.name, slot.capacity_bytes, sort
        if key not in self._kind_of:
            self._kind_of[key] = len(self.kinds)
            self.kinds.append(slot)
            self.layout += 1
        return self._kind_of[key]

    def _make_room(self, rows: int, width: int) -> None:
        _, have_rows, have_width = self.planes.shape
        more_rows = max(have_rows // 4, 16) if rows > have_rows else 0
        if more_rows or width > have_width:
            self.planes = np.pad(
                self.planes, ((0, 0), (0, more_rows), (0, max(width - have_width, 0)))
            )
            self.columns = np.pad(self.columns, ((0, more_rows), (0, 0)))
            self.columns[have_rows:, CPU] = -1
            self.changed_at = np.pad(self.changed_at, (0, more_rows))
            self._summaries = np.pad(self._summaries, ((0, 0), (0, more_rows)))
            self.layout += width > have_width


def capacity_of(slot: Slot) -> int:
    return slot.capacity_bytes or _UNKNOWN_CAPACITY_BYTES


def _islands(host: Host) -> list[int]:
    """Number the slots so that those connected by NVLink or XGMI share a number."""
    island = {slot.device.id: slot.position + 1 for slot in host.slots}
    for link in host.inventory.topology.links:
        if link.fabric and link.a in island and link.b in island:
            old, new = island[link.b], island[link.a]
            island = {key: new if value == old else value for key, value in island.items()}
    return list(island.values())
