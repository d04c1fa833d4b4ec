"""The resources that a node lists beside those of the kubelet's device plugins."""

from collections import Counter
from collections.abc import Collection, Mapping

from gpuyard.backends.kubernetes.annotations import GRANT
from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster import dialect
from gpuyard.cluster.agent.cards import most_partitions
from gpuyard.cluster.autoscaling import MILLI_PER_DEVICE, milli_resource
from gpuyard.cluster.config import Config
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.units import MIB


def listed_resources(
    inventory: Inventory,
    config: Config,
    pods: Mapping[str, Pod],
    booked_uids: Collection[str],
    busy_cards: Collection[str],
) -> dict[str, int]:
    """Return the amounts by resource. `pods` are the node's live ones, by UID.

    None is less than those pods request, since a kubelet that restarts admits them again.
    """
    amounts: Counter[str] = Counter()
    cards = [card for card in inventory.devices if card.vendor in config.rows]
    if config.mode == "shared":
        for card in cards:
            amounts.update(_of_card(card, config))
        # What another scheduler has placed need not fit our amounts, and must not use them up.
        for pod in (each for each in pods.values() if GRANT not in each.metadata.annotations):
            amounts.update({name: int(pod.requested(name)) for name in amounts})
    for vendor in {card.vendor for card in cards} if config.mode != "dra" else ():
        name = config.cards_resource(vendor)
        sound = (x for x in cards if x.vendor == vendor and x.health != "unhealthy")
        held = sum(int(pod.requested(name)) for uid, pod in pods.items() if uid in booked_uids)
        amounts[name] = held + sum(card.id not in busy_cards for card in sound)
    listed = {
        name: max(amount, sum(int(pod.requested(name)) for pod in pods.values()))
        for name, amount in amounts.items()
    }
    # The kubelet would fail a pod for a resource that is listed as 0, but ignores a missing one.
    return {name: amount for name, amount in listed.items() if amount}


def _of_card(card: Device, config: Config) -> dict[str, int]:
    """Return what one card adds, whatever its health."""
    vendor, devices = config.rows[card.vendor], max(most_partitions(card), 1)
    size_bytes = int((card.memory_bytes or 0) * max(config.memory_scaling, 1))
    # A pod names these for each of its devices, so their sums say nothing, and must never bind.
    holders = max(config.split_count, devices, round(config.compute_scaling))
    return {
        milli_resource(vendor): MILLI_PER_DEVICE * devices,
        vendor.resources.memory: size_bytes // MIB,
        dialect.KATALYST_MEMORY: size_bytes,
        vendor.resources.memory_percent: 100 * holders,
        vendor.resources.compute: 100 * holders,
        dialect.PRIORITY: dialect.MOST_PRIORITY * holders,
    }
