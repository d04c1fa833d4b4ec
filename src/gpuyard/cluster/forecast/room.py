"""A node's room, and whether a pending pod fits it."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from gpuyard.backends.kubernetes.annotations import Holding
from gpuyard.backends.kubernetes.naming import OWN_PREFIX
from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import wish_of
from gpuyard.cluster.node_cards import NodeCards
from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.membership import gang_of
from gpuyard.cluster.scheduler.nodes import (
    Amounts,
    amounts_of,
    left_of,
    shared_amounts,
    uncounted_resources,
)
from gpuyard.model.requests import Grant, Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import IDLE, Host, Use
from gpuyard.placement.refusal import Refusal


class Waiter:
    """A pending pod. One that cannot mean anything raises."""

    def __init__(self, key: int, owner: str, pod: Pod, config: Config) -> None:
        self.key, self.owner, self.pod, self._config = key, owner, pod, config
        self.wish, self.gang = wish_of(pod, config), gang_of(pod)
        amounts = amounts_of(pod, frozenset())
        self.amounts = {k: v for k, v in amounts.items() if v and not k.startswith(OWN_PREFIX)}
        spec, nominated = pod.spec, pod.status.nominated_node_name
        # Equal for pods that the same nodes admit, and for those that also fit the same room.
        self.terms = repr((spec.node_selector, spec.affinity.node_affinity, spec.tolerations))
        self.terms += nominated
        self.shape: Hashable = self.terms, self.wish.requests, repr((self.wish.types, self.amounts))

    @cached_property
    def other_amounts(self) -> Amounts:
        """Its amounts without those of devices, for a node where grants count them."""
        rows, uncounted = self._config.rows.values(), uncounted_resources(self._config)
        return {
            name: amount
            for name, amount in self.amounts.items()
            if name not in uncounted and not any(row.is_device_resource(name) for row in rows)
        }

    @property
    def is_judged_whole(self) -> bool:
        """Whether nothing that the forecast leaves out is likely to keep it from a node."""
        spec = self.pod.spec
        has_claim = spec.resource_claims or any(x.persistent_volume_claim for x in spec.volumes)
        has_peers = spec.affinity.pod_affinity.required or matching.minds_neighbours(self.pod)
        is_known = spec.scheduler_name in ("", "default-scheduler", self._config.scheduler_name)
        return is_known and not (self.gang or has_claim or has_peers)


class Holder(NamedTuple):
    grants: Sequence[Grant]
    amounts: Amounts
    # None for one that never ends.
    ends_at: float | None = None
    end_is_firm: bool = False


class _Free(NamedTuple):
    uses: dict[str, Use]
    amounts: Amounts
    idle_devices: int
    # The most that a share could get of any one device.
    share_bytes: float


class Room:
    def __init__(self, cards: NodeCards) -> None:
        self._cards, self.name = cards, cards.name
        self.holders: dict[int, Holder] = {}
        # Whether an end that was only a guess has freed anything here.
        self.is_doubted = False
        self._free: _Free | None = None

    @cached_property
    def _host(self) -> Host:
        return self._cards.host()

    def emptied(self) -> "Room":
        """Return it with only the holders that never end."""
        empty = Room(self._cards)
        empty._host = self._host
        empty.holders = {key: each for key, each in self.holders.items() if each.ends_at is None}
        return empty

    def add(self, key: int, holder: Holder) -> None:
        self.holders[key], self._free = holder, None

    def remove(self, key: int) -> Holder:
        self._free = None
        return self.holders.pop(key)

    def _left(self) -> _Free:
        if self._free is None:
            uses = dict(self._cards.outside().outside)
            for key, holder in self.holders.items():
                self._host.book(uses, holder.grants, str(key))
            total = shared_amounts(tuple(self._cards.node.status.allocatable.items()))
            slots = [(x.capacity_bytes, uses.get(x.device.id, IDLE)) for x in self._host.slots]
            sizes = ((size or 0) - use.taken_bytes for size, use in slots if not use.booked_whole)
            self._free = _Free(
                uses=uses,
                amounts=left_of(total, (each.amounts for each in self.holders.values())),
                idle_devices=sum(use.idle for _, use in slots),
                share_bytes=max(sizes, default=0),
            )
        return self._free

    def admits(self, pod: Pod) -> bool:
        """Whether the pod may go here at all, by its selectors, tolerations and nomination."""
        node = self._cards.node
        return pod.status.nominated_node_name in ("", self.name) and matching.admits(
            pod, self.name, node.metadata.labels, node.spec.all_taints
        )

    def may_fit(self, waiter: Waiter) -> bool:
        """A quick test, which rules out most nodes of a busy cluster."""
        free, devices = self._left(), self._cards.devices

        def may_get(request: Request) -> bool:
            if devices and request.vendor in devices.paused:
                return False
            if request.whole:
                return free.idle_devices >= (request.count or 1)
            is_shared = devices.mode == "shared" if devices else not self._cards.counted
            return is_shared and free.share_bytes >= (request.memory_bytes or 1)

        wanted = waiter.amounts if self._cards.counted else waiter.other_amounts
        return all(map(may_get, waiter.wish.requests)) and all(
            amount <= free.amounts.get(name, 0) for name, amount in wanted.items()
        )

    def grants_for(self, waiter: Waiter) -> Sequence[Grant]:
        """Return what a waiter that may fit would get, or nothing."""
        uses, wish = self._left().uses, waiter.wish
        if self._cards.counted:  # A vendor's plugin gives any of a resource's devices.
            return [
                Holding(whole=True).as_grant(device_id)
                for name, devices in self._cards.counted.items()
                for device_id in [x.id for x in devices if x.id not in uses][
                    : waiter.amounts.get(name, 0)
                ]
            ]
        requests = wish.requests
        if wish.types:
            requests = wish.among((x.vendor, x.name) for x in self._cards.inventory.walk())
        placed = place_together(self._host, uses, requests)
        return () if isinstance(placed, Refusal) else placed
