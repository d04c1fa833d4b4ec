"""The ids that the kubelet is offered under each resource."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster import aliases
from gpuyard.cluster.agent.kubelet import Assignment
from gpuyard.cluster.agent.plugin import Offer
from gpuyard.cluster.agent.pods import Scene
from gpuyard.cluster.config import Config
from gpuyard.ledger.entries import Entry
from gpuyard.model.requests import Request, Steps
from gpuyard.model.units import MIB
from gpuyard.placement.allocator import reject
from gpuyard.placement.host import Host, Uses

_SMALLEST = Request(
    memory_bytes=MIB, steps=Steps(filters=("compute-left",)), may_make_partitions=True
)


def offers_of(
    scene: Scene, config: Config, closed: Collection[str], withdrawn: Collection[str]
) -> dict[str, list[Offer]]:
    """Return the ids by resource. Those of `closed` cards are unhealthy."""
    offers: dict[str, list[Offer]] = {}
    for resource, name, card_id, numa_node in _ids(scene, config):
        own = offers.setdefault(resource, [])
        if name not in withdrawn:
            own.append((name, card_id not in closed, numa_node))
    return offers


def _ids(scene: Scene, config: Config) -> Iterator[tuple[str, str, str, int | None]]:
    """Yield the resource, the id, the card's id and its NUMA node.

    Only the extender can keep one card from being given under two names, so only the shared mode
    has aliases. NVIDIA's have the ids of its own plugin, which running pods may hold.
    """
    for name, card in scene.cards.by_slot_id.items():
        yield config.rows[card.vendor].resources.count, name, card.id, card.numa_node
    for slot in scene.host.slots if config.mode == "shared" else ():
        if not (vendor := config.rows.get(slot.card.vendor)):
            continue
        if resource := aliases.profile_resource(slot.device, vendor):
            name = slot.device.id if slot.is_partition else f"{slot.device.id}::whole"
            yield resource, name, slot.card.id, slot.card.numa_node
        replica = vendor.resources.replica or ""
        if aliases.is_alias(replica, vendor) and not slot.card.partition_mode:
            for at in range(config.split_count):
                yield replica, f"{slot.card.id}::{at}", slot.card.id, slot.card.numa_node


class FullCards:
    """Withdraws the free slots of a card that running pods have filled.

    cluster-autoscaler and other schedulers take a free slot for room. A card must have been full
    for a while, since the kubelet takes up to 10 s to tell the cluster of slots that return.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._full_since: dict[str, float] = {}

    def lasting(
        self, host: Host, uses: Uses, entries: Sequence[Entry], pods: Mapping[str, Pod]
    ) -> set[str]:
        """Take a new look, and return the cards that have been full for long enough."""
        full = {grant.card_id for entry in entries for grant in entry.grants or ()}
        for entry in entries:
            if entry.id not in pods or pods[entry.id].status.phase != "Running":
                full -= {grant.card_id for grant in entry.grants or ()}
        rejected = reject(host, uses, _SMALLEST) if full else {}
        full -= {slot.card.id for slot in host.slots if slot.device.id not in rejected}
        now, seconds = time.monotonic(), self._config.autoscaler.full_after_seconds
        self._full_since = {card_id: self._full_since.get(card_id, now) for card_id in full}
        return {card_id for card_id, since in self._full_since.items() if now >= since + seconds}


def free_slots(
    scene: Scene, card_ids: Collection[str], assigned: Sequence[Assignment], config: Config
) -> set[str]:
    """Return the slots of these cards that no live pod has.

    Ids that another plugin gave count against the node too, so each keeps one slot listed. So does
    a vendor with none in use, since the autoscaler takes a node without any for a broken one.
    """
    found: set[str] = set()
    for vendor in {card.vendor for card in scene.cards.by_slot_id.values()}:
        resource = config.rows[vendor].resources.count
        taken = {name for each in assigned if each.resource == resource for name in each.ids}
        free = [
            name
            for name, card in scene.cards.by_slot_id.items()
            if card.vendor == vendor and card.id in card_ids and name not in taken
        ]
        found.update(free[len(taken - scene.cards.by_slot_id.keys()) if taken else 1 :])
    return found
