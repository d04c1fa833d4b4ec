"""A node's cards and who holds them, as far as the Node and its pods tell. No I/O."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import HOLDERS, NodeDevices, NodeHolders
from gpuyard.backends.kubernetes.node_discovery import allocatable, published
from gpuyard.clients.kube.objects import Node, Pod
from gpuyard.cluster import aliases, hami
from gpuyard.hardware.vendors import Vendors
from gpuyard.model.devices import Device, Inventory, partition_index
from gpuyard.model.errors import InvalidField
from gpuyard.model.names import join
from gpuyard.model.requests import Grant
from gpuyard.model.units import MIB
from gpuyard.placement.host import Host, Sharing, Usage, Use

_MOST_SLOTS = 1024
# Where a MIG instance can start.
_PLACES = 8


def sharing_of(devices: NodeDevices) -> Sharing:
    return Sharing(
        memory_scaling=devices.memory_scaling,
        compute_scaling=devices.compute_scaling,
        most_holders=devices.split_count,
    )


class NodeCards:
    """A node of an agent, of HAMi or of a vendor's plugin.

    A vendor's plugin tells only how many devices it has, so those are numbered `#0` and up, and
    pods are shown on them in turn.
    """

    def __init__(self, node: Node, rows: Vendors) -> None:
        self.node, self.name, given = node, node.metadata.name, node.metadata.annotations
        self._addresses = hami.addresses_of(given)
        self.holders = NodeHolders(version=annotations.VERSION)
        # By resource: the devices of a vendor's plugin, and those that no pod is shown on yet.
        self.counted: dict[str, list[Device]] = {}
        self._unshown: dict[str, Iterator[Device]] = {}
        self.devices = published(node)
        if self.devices:
            self.inventory = hami.with_cordon(self.devices.inventory(), given)
            with suppress(InvalidField, KeyError):
                self.holders = annotations.decode(HOLDERS, given[HOLDERS], NodeHolders)
        else:
            cards = hami.registered_cards(given) or self._counted(node, rows)
            self.inventory = Inventory(devices=tuple(cards))

    def _counted(self, node: Node, rows: Vendors) -> list[Device]:
        cards: list[Device] = []
        labels = node.metadata.labels
        for resource in node.status.allocatable:
            others = (row for row in rows.values() if resource in row.resources.other_counts)
            if not (vendor := aliases.vendor_of(resource, rows) or next(others, None)):
                continue
            model = labels.get(f"{resource}.product") or labels.get(
                vendor.resources.model_label or ""
            )
            size_mib = labels.get(f"{resource}.memory", "")
            own = [
                Device(
                    id=f"{self.name}#{index}",
                    vendor=vendor.name,
                    index=index,
                    name=model or resource,
                    memory_bytes=int(size_mib) * MIB if size_mib.isdecimal() else None,
                    health="healthy",
                )
                for index in range(
                    len(cards), len(cards) + min(allocatable(node, resource), _MOST_SLOTS)
                )
            ]
            cards += own
            self.counted[resource], self._unshown[resource] = own, iter(own)
        return cards

    def host(self) -> Host:
        """Return it as placement sees it."""
        return Host(self.inventory, sharing_of(self.devices) if self.devices else Sharing())

    def label(self, device: Device) -> str:
        return device.id if self._unshown else f"{self.name}:{self.inventory.label(device)}"

    def holder_keys(self, pod: Pod) -> list[str]:
        """Return the keys under which the agent has booked the pod, or its claims."""
        if pod.local_uid in self.holders.holders or not pod.spec.resource_claims:
            return [pod.local_uid] * (pod.local_uid in self.holders.holders)
        names = {name for _, each, _ in pod.members() for name, _ in pod.claims_of(each)}
        booked = {join(pod.metadata.namespace, name) for name in names}
        return [key for key, holder in self.holders.holders.items() if holder.name in booked]

    def idle_since(self, keys: Sequence[str]) -> int | None:
        """Return since when all of these holders have been idle."""
        times = [self.holders.holders[key].idle_since for key in keys]
        return max(filter(None, times)) if times and all(times) else None

    def held(self, keys: Sequence[str]) -> list[Grant]:
        holdings = (x for key in keys for x in self.holders.holders[key].devices.items())
        return [holding.as_grant(device_id) for device_id, holding in holdings]

    def with_use(self, keys: Sequence[str], grants: Sequence[Grant]) -> list[Grant]:
        """Return those holders' grants with their use. Of several on a device, the last has all."""
        used = {k: v for key in keys for k, v in self.holders.holders[key].used_bytes.items()}
        last = {grant.device_id: grant for grant in grants}
        return [
            replace(x, memory_used_bytes=used[x.device_id] * (x is last[x.device_id]))
            if x.device_id in used
            else x
            for x in grants
        ]

    def given_by_another(self, pod: Pod) -> Sequence[Grant]:
        """Return what HAMi or a vendor's plugin has given a pod. Call it once for each."""
        if placed := hami.placed_on(pod):
            return hami.grants_for(placed, self.inventory, self._addresses)
        return [
            annotations.Holding(memory_bytes=device.memory_bytes, whole=True).as_grant(device.id)
            for resource, devices in self._unshown.items()
            for device in islice(devices, int(pod.requested(resource)))
        ]

    def add_partitions(self, grants: Sequence[Grant]) -> None:
        """Add the partitions that were made for these grants, which a Node does not list."""
        cards = {card.id: card for card in self.inventory.devices}
        for grant in grants:
            card = cards.get(grant.card_id)
            if not (grant.place and card and card.layout):
                continue
            is_listed = any(each.id == grant.device_id for each in card.partitions)
            for profile in card.layout.profiles:
                if profile.name == grant.place.profile and not is_listed:
                    index = partition_index(len(cards) - 1, card.index, _PLACES, grant.place.start)
                    made = replace(card.partition(profile), id=grant.device_id, index=index)
                    cards[card.id] = replace(card, partitions=(*card.partitions, made))
        self.inventory = replace(self.inventory, devices=tuple(cards.values()))

    def outside(self) -> Usage:
        sizes, working = self.holders.outside_bytes, self.holders.outside_work
        uses = {
            key: Use(
                outside_bytes=sizes.get(key, 0),
                outside_holders=("a program on the node",) * (key in working),
            )
            for key in {*sizes, *working}
        }
        return Usage(outside=uses)
