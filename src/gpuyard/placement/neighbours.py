"""The NICs, CPUs and memory nearest to granted devices."""

from collections.abc import Sequence

from gpuyard.model.devices import Device, Topology
from gpuyard.model.units import parse_ranges
from gpuyard.placement.affinity import bus_level


def nearest_nics(cards: Sequence[Device], topology: Topology) -> list[str]:
    """Choose one working NIC per card, a different one wherever several are equally near."""
    links = topology.by_pair()
    working = [nic for nic in topology.nics if nic.active is not False]
    chosen: list[str] = []
    for card in {card.id: card for card in cards}.values() if working else ():
        levels = [
            bus_level(links.get((card.id, nic.name)), topology, card.numa_node, nic.numa_node)
            for nic in working
        ]
        near = [
            nic.name for nic, level in zip(working, levels, strict=True) if level == min(levels)
        ]
        # Starting at the card's own turn keeps neighbours' jobs off the same NIC.
        turn = card.index % len(near)
        chosen.append(min(near[turn:] + near[:turn], key=chosen.count))
    return list(dict.fromkeys(chosen))


def nearest_cpus(cards: Sequence[Device], topology: Topology) -> list[int]:
    of_node = {node.id: node.cpus for node in topology.numa_nodes}
    lists = (
        card.cpus if card.numa_node is None else of_node.get(card.numa_node) or card.cpus
        for card in cards
    )
    return sorted({cpu for text in lists for cpu in parse_ranges(text or "")})


def nearest_memory_nodes(cards: Sequence[Device]) -> list[int]:
    return sorted({card.numa_node for card in cards if card.numa_node is not None})
