"""Simulated hosts, from the makers' published specifications. Ids and addresses are made up."""

import uuid
import zlib
from collections.abc import Callable, Sequence
from itertools import combinations

from msgspec.structs import replace

from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import (
    Device,
    Fabric,
    Instance,
    Inventory,
    Layout,
    Link,
    Nic,
    NumaNode,
    PciePath,
    Place,
    Profile,
    Reading,
    Topology,
    VendorState,
    partition_index,
)
from gpuyard.model.units import MIB

_IDLE = Reading(memory_used_bytes=0, utilization_percent=0, processes=())
_NUMA_NODES = (
    NumaNode(id=0, cpus="0-55,112-167", socket=0),
    NumaNode(id=1, cpus="56-111,168-223", socket=1),
)


def _nvidia(name: str, memory_mib: int, chip: tuple[str, str], cores: int, watts: int) -> Device:
    return Device(
        id="",
        vendor="nvidia",
        index=0,
        name=name,
        memory_bytes=memory_mib * MIB,
        architecture=chip[0],
        compute_capability=chip[1],
        cores=cores,
        power_limit_watts=watts,
        driver_version="580.95.05",
        runtime_version="13.0",
    )


def _amd(name: str, memory_mib: int, target: str, compute_units: int, watts: int) -> Device:
    return Device(
        id="",
        vendor="amd",
        index=0,
        name=name,
        memory_bytes=memory_mib * MIB,
        architecture=target,
        compute_units=compute_units,
        power_limit_watts=watts,
    )


_H100 = _nvidia("NVIDIA H100 80GB HBM3", 81559, ("Hopper", "9.0"), 16896, 700)
_A100_PCIE = _nvidia("NVIDIA A100 80GB PCIe", 81920, ("Ampere", "8.0"), 6912, 300)
_L40S = _nvidia("NVIDIA L40S", 46068, ("Ada Lovelace", "8.9"), 18176, 350)
_L4 = _nvidia("NVIDIA L4", 23034, ("Ada Lovelace", "8.9"), 7424, 72)
_MI300X = replace(_amd("AMD Instinct MI300X", 196592, "gfx942", 304, 750), compute_unit_group=8)
_MI210 = replace(_amd("AMD Instinct MI210", 65520, "gfx90a", 104, 300), compute_unit_group=1)
_910B = Device(
    id="",
    vendor="ascend",
    index=0,
    name="910B3",
    memory_bytes=65536 * MIB,
    memory_kind="HBM",
    architecture="Ascend910B3",
    variant="910b",
)
# Each MIG profile's memory slices and where they can start, as `nvidia-smi mig -lgipp` gives them.
_MIG_PLACES = {
    "1g.10gb": (1, (0, 1, 2, 3, 4, 5, 6)),
    "1g.20gb": (2, (0, 2, 4, 6)),
    "2g.20gb": (2, (0, 2, 4)),
    "3g.40gb": (4, (0, 4)),
    "4g.40gb": (4, (0,)),
    "7g.80gb": (8, (0,)),
}
# Their MiB and SMs.
_A100_SIZES = (9728, 14), (19968, 14), (19968, 28), (40192, 42), (40192, 56), (80896, 98)
_H100_SIZES = (9984, 16), (20096, 26), (20096, 32), (40448, 60), (40448, 64), (81152, 132)
# Profile, GPU instance id and start of the usual mixed layout.
_A100_INSTANCES = ("3g.40gb", 2, 4), ("2g.20gb", 3, 0), ("1g.10gb", 9, 2), ("1g.10gb", 10, 3)


def _stable_bits(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode()) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128


def _cards(models: Sequence[Device]) -> list[Device]:
    """Make a card of each model: the first half on NUMA node 0, and the rest on node 1."""
    cards: list[Device] = []
    for position, model in enumerate(models):
        index = sum(card.vendor == model.vendor for card in cards)
        bits = _stable_bits(model.name, position)
        node = _NUMA_NODES[2 * position // len(models)]
        card = replace(
            model,
            id=f"GPU-{uuid.UUID(int=bits)}",
            index=index,
            health="healthy",
            pci_address=f"0000:{0x18 + 0x1C * position:02x}:00.0",
            numa_node=node.id,
            cpus=node.cpus,
            minor_number=index,
            reading=_IDLE,
        )
        if model.vendor == "amd":
            card = _on_render_node(replace(card, id=f"GPU-{bits >> 64:016x}"), 128 + 8 * index)
        if model.vendor == "ascend":
            card = replace(card, id=f"NPU-{bits >> 64:016X}", selector=str(index))
        cards.append(card)
    return cards


def _on_render_node(device: Device, minor: int) -> Device:
    return replace(device, minor_number=minor, render_node=f"/dev/dri/renderD{minor}")


def _host(
    cards: Sequence[Device],
    fabric: tuple[Fabric, int] | None = None,
    linked: Sequence[tuple[int, int]] | None = None,
    *,
    cards_per_switch: int = 1,
    nics: bool = False,
) -> Inventory:
    """Build a host in which each card's NIC shares its switch.

    `linked` lists the pairs on the fabric, by default all.
    """

    def pcie(a: int, b: int) -> PciePath:
        if a // cards_per_switch == b // cards_per_switch:
            return "pix"
        return "node" if cards[a].numa_node == cards[b].numa_node else "sys"

    links = []
    for a, b in combinations(range(len(cards)), 2):
        link = Link(a=cards[a].id, b=cards[b].id, pcie=pcie(a, b))
        if fabric and (linked is None or (a, b) in linked):
            link = replace(link, fabric=fabric[0], fabric_links=fabric[1])
        links.append(link)
    adapters = [
        Nic(
            name=f"mlx5_{at}",
            pci_address=f"0000:{0x17 + 0x1C * at:02x}:00.0",
            numa_node=card.numa_node,
            active=True,
        )
        for at, card in enumerate(cards if nics else ())
    ]
    links += [
        Link(a=card.id, b=nic.name, pcie=pcie(a, b))
        for a, card in enumerate(cards)
        for b, nic in enumerate(adapters)
    ]
    roots = {
        card.id: f"pci0000:{0x15 + 0x1C * (at - at % cards_per_switch):02x}"
        for at, card in enumerate(cards)
    }
    present = {card.vendor for card in cards}
    return Inventory(
        simulated=True,
        vendors=tuple(
            VendorState(vendor=name, state="found")
            if name in present
            else VendorState(vendor=name, state="absent", reason="not in this simulated host")
            for name in VENDORS
        ),
        devices=tuple(cards),
        topology=Topology(
            links=tuple(links), nics=tuple(adapters), numa_nodes=_NUMA_NODES, pcie_roots=roots
        ),
    )


def _in_mig_mode(
    card: Device, sizes: Sequence[tuple[int, int]], made: Sequence[tuple[str, int, int]] = ()
) -> Device:
    profiles = {
        name: Profile(
            name=name, memory_bytes=mib * MIB, compute_units=sms, size=size, starts=starts
        )
        for (name, (size, starts)), (mib, sms) in zip(_MIG_PLACES.items(), sizes, strict=True)
    }
    reading = replace(_IDLE, utilization_percent=None)
    partitions = tuple(
        replace(
            card.partition(profiles[name]),
            id=f"MIG-{uuid.UUID(int=_stable_bits(card.id, slot))}",
            index=partition_index(0, 0, 7, slot),
            gpu_instance_id=instance_id,
            compute_instance_id=0,
            reading=reading,
        )
        for slot, (name, instance_id, _) in enumerate(made)
    )
    instances = tuple(
        Instance(
            gpu_instance_id=number, place=Place(profile=name, start=at, size=profiles[name].size)
        )
        for name, number, at in made
    )
    layout = Layout(profiles=tuple(profiles.values()), instances=instances)
    return replace(
        card, partition_mode="mig", partitions=partitions, layout=layout, reading=reading
    )


def _in_cpx_mode(card: Device) -> Device:
    partitions = tuple(
        replace(
            _on_render_node(card, 128 + 8 * card.index + slot),
            id=f"{card.id}-p{slot}",
            index=partition_index(7, card.index, 8, slot),
            name=f"{card.name} partition {slot} (cpx_nps4)",
            selector=str(8 * card.index + slot),
            memory_bytes=24574 * MIB,
            compute_units=38,
            compute_unit_group=1,
            profile="cpx",
        )
        for slot in range(8)
    )
    return replace(
        card, partition_mode="cpx", partitions=partitions, minor_number=None, render_node=None
    )


BUILTIN_HOSTS: dict[str, Callable[[], Inventory]] = {
    "dgx-h100": lambda: _host(_cards([_H100] * 8), ("nvswitch", 18), nics=True),
    "pcie-pairs": lambda: _host(
        _cards([_A100_PCIE] * 8),
        ("nvlink", 12),
        [(0, 2), (1, 3), (4, 5), (6, 7)],
        cards_per_switch=4,
    ),
    "a100-mig": lambda: _host(
        [_in_mig_mode(_cards([_A100_PCIE])[0], _A100_SIZES, _A100_INSTANCES)]
    ),
    "a100-mig-empty": lambda: _host([_in_mig_mode(_cards([_A100_PCIE])[0], _A100_SIZES)]),
    "h100-mig-empty": lambda: _host([_in_mig_mode(x, _H100_SIZES) for x in _cards([_H100] * 2)]),
    "mi300x": lambda: _host(_cards([_MI300X] * 8), ("xgmi", 1), nics=True),
    "mi300x-cpx": lambda: _host(
        [*map(_in_cpx_mode, _cards([_MI300X] * 8))], ("xgmi", 1), nics=True
    ),
    "ascend-910b": lambda: _host(_cards([_910B] * 8), ("hccs", 1)),
    "mixed": lambda: _host(_cards([_L40S, _L40S, _L4, _MI210, _MI210]), ("xgmi", 3), [(3, 4)]),
}
