"""A host's topology: the drivers' links, completed with NUMA nodes, NICs and the PCI tree."""

import os
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.model.devices import Device, Link, Nic, NumaNode, Topology, normalize_pci_address
from gpuyard.model.units import parse_ranges
from gpuyard.system.sysfs import list_names, read_int, read_text


def read_topology(root: str, cards: Sequence[Device], known: Iterable[Link]) -> Topology:
    nics = tuple(_nics(root))
    ends = [(card.id, card.pci_address, card.numa_node) for card in cards]
    ends += [(nic.name, nic.pci_address, nic.numa_node) for nic in nics]
    ancestry = {name: pci.ancestry(root, address) for name, address, _ in ends}
    from_driver = Topology(links=tuple(known)).by_pair()
    links = []
    for position, card in enumerate(cards):
        for name, _, numa_node in ends[position + 1 :]:
            link = from_driver.get((card.id, name), Link(a=card.id, b=name))
            pcie = link.pcie or pci.path_between(
                ancestry[card.id], ancestry[name], card.numa_node, numa_node
            )
            links.append(replace(link, a=card.id, b=name, pcie=pcie))
    roots = {card.id: ancestry[card.id][0] for card in cards if ancestry[card.id]}
    return Topology(
        links=tuple(links), nics=nics, numa_nodes=tuple(_numa_nodes(root)), pcie_roots=roots
    )


def _nics(root: str) -> Iterator[Nic]:
    folder = f"{root}/sys/class/infiniband"
    for name in list_names(folder):
        device = os.path.realpath(f"{folder}/{name}/device")
        address = normalize_pci_address(os.path.basename(device))
        if address is None:
            continue  # Software RDMA has no place on the bus.
        ports = f"{folder}/{name}/ports"
        states = [read_text(f"{ports}/{port}/state") or "" for port in list_names(ports)]
        yield Nic(
            name=name,
            pci_address=address,
            numa_node=pci.numa_node(device),
            active=any(state.endswith(": ACTIVE") for state in states) if states else None,
        )


def _numa_nodes(root: str) -> Iterator[NumaNode]:
    system = f"{root}/sys/devices/system"
    for name in list_names(f"{system}/node"):
        if name.startswith("node") and name[4:].isdecimal():
            cpus = read_text(f"{system}/node/{name}/cpulist") or ""
            socket = None
            if numbers := parse_ranges(cpus):
                socket = read_int(f"{system}/cpu/cpu{numbers[0]}/topology/physical_package_id")
            yield NumaNode(id=int(name[4:]), cpus=cpus, socket=socket)
