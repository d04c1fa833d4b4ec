"""From our inventory to gpustack-runtime's devices and topologies."""

import os
import re
from collections.abc import Callable, Iterator
from ipaddress import ip_interface
from typing import Any

from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.detector import types
from gpuyard.compat.gpustack.detector.types import TopologyDistanceEnum as Distance
from gpuyard.hardware import pci
from gpuyard.model.devices import Device, Inventory, Link
from gpuyard.model.units import MIB
from gpuyard.system.sysfs import list_names, read_text

Appendix = dict[str, Any]
_WITH_GFX_TARGETS = ("amd", "hygon")
# The kernel's families, as that library spells them. The first that matches wins.
_GFX_FAMILIES = (
    ("gfx90[29c]", "Raven"),
    ("gfx9", "Arctic Islands"),
    ("gfx1033", "Van Gogh"),
    ("gfx1035", "Yellow Carp"),
    ("gfx1036", "GC 10.3.6"),
    ("gfx10", "Navi"),
    ("gfx1103", "GC 11.0.1"),
    ("gfx110", "GC 11.0.0"),
    ("gfx115", "GC 11.5.0"),
    ("gfx120", "GC 12.0.0"),
)


def devices_of(inventory: Inventory, vendor: str, root: str, *, usage: bool) -> types.Devices:
    """Return a vendor's devices.

    A MIG card lists its instances, and other partitions replace theirs.
    """
    cards = [card for card in inventory.devices if card.vendor == vendor]

    rocm = _rocm_version(root) if vendor == "amd" else None

    def translated(device: Device, card: Device) -> types.Device:
        found = _device(device, device.runtime_version or rocm, usage)
        appendix: Appendix = {"bdf": card.pci_address, "numa": _numa(card)}
        for part in _APPENDICES.get(vendor, ()):
            appendix |= part(device, cards, root)
        if device is not card and card.partition_mode == "mig":
            found.name, found.cores = device.profile or device.name, device.compute_units
            appendix = _instance(device, appendix)
        elif device.partition_mode == "mig":
            instances = [vars(translated(each, card)) for each in card.partitions]
            for each in instances:
                del each["manufacturer"]
            appendix |= {"mig": True, "mig_devices": instances}
        found.appendix = {key: value for key, value in appendix.items() if value is not None}
        return found

    return [
        translated(device, card)
        for card in cards
        for device in (card.partition_mode != "mig" and card.partitions) or [card]
    ]


def _rocm_version(root: str) -> str | None:
    """Return the host's ROCm version. gpuyard needs none, but callers choose their images by it."""
    home = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    paths = (f"{root}{home}/.info/version{suffix}" for suffix in ("", "-rocm", "-dev", "-libs"))
    return next(filter(None, map(read_text, paths)), None)


def _device(device: Device, runtime: str | None, usage: bool) -> types.Device:
    is_gfx = device.vendor in _WITH_GFX_TARGETS
    health = "healthy" if envs.read("DETECT_NO_HEALTH_CHECK") else device.health
    found = types.Device(
        manufacturer=types.ManufacturerEnum(device.vendor),
        index=device.index,
        name=device.name,
        uuid=_uuid(device),
        driver_version=device.driver_version,
        runtime_version=runtime and ".".join(runtime.split(".")[:2]),
        # NVML's number has a third place, which no CUDA release uses.
        runtime_version_original=runtime and runtime + ".0" * (device.vendor == "nvidia"),
        compute_capability=device.architecture if is_gfx else device.compute_capability,
        cores=device.cores or device.compute_units,
        memory=(device.memory_bytes or 0) // MIB,
        memory_status=types.DeviceMemoryStatusEnum(health),
        power=_whole(device.power_limit_watts),
    )
    if usage:
        reading = device.reading
        found.cores_utilization = _whole(reading.utilization_percent)
        found.memory_used = (reading.memory_used_bytes or 0) // MIB
        found.memory_utilization = round(found.memory_used / (found.memory or 1) * 100, 2)
        found.temperature = _whole(reading.temperature_celsius)
        has_tenths = device.vendor == "ascend"
        found.power_used = reading.power_watts if has_tenths else _whole(reading.power_watts)
    return found


def _uuid(device: Device) -> str:
    """Return the UUID as callers have stored it.

    An Ascend die keeps gpustack-runtime's spelling.
    """
    if device.vendor == "ascend" and re.fullmatch("NPU(-[0-9A-F]{8})+", device.id):
        return " ".join(f"{int(word, 16):X}" for word in device.id.split("-")[1:])
    return device.id


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def _numa(card: Device) -> str | None:
    return None if card.numa_node is None else str(card.numa_node)


def _instance(device: Device, of_card: Appendix) -> Appendix:
    return {
        **{key: of_card.get(key) for key in ("arch_family", "bdf", "numa")},
        "sliced": True,
        "mig": True,
        "gpu_instance_id": device.gpu_instance_id,
        "compute_instance_id": device.compute_instance_id,
        "placement": device.place and {"start": device.place.start, "length": device.place.size},
    }


def _minor(device: Device, cards: list[Device], root: str) -> Appendix:
    return {"minor_number": device.minor_number}


def _no_mig(device: Device, cards: list[Device], root: str) -> Appendix:
    return {"mig": False}


def _nvidia(device: Device, cards: list[Device], root: str) -> Appendix:
    cluster, _, clique = (device.fabric_clique or "").partition(".")
    return {
        "arch_family": (device.architecture or "Unknown").replace(" ", "-"),
        "fabric_cluster_uuid": cluster if clique else None,
        "fabric_clique_id": int(clique) if clique.isdecimal() else None,
    }


def _gfx(device: Device, cards: list[Device], root: str) -> Appendix:
    families = (name for start, name in _GFX_FAMILIES if re.match(start, device.architecture or ""))
    is_hive = re.fullmatch("[0-9a-f]{16}", hive := device.fabric_clique or "")
    return {
        "arch_family": next(families, "Unknown"),
        "xgmi_hive_id": int(hive, 16) if is_hive else None,
    }


def _drm(device: Device, cards: list[Device], root: str) -> Appendix:
    names = [os.path.basename(node) for node in (device.render_node or "", *device.device_nodes)]
    if device.pci_address:
        on_bus = list_names(f"{pci.device_folder(root, device.pci_address)}/drm")
        names += on_bus if names[0] in on_bus else []

    def number(prefix: str) -> int | None:
        return next((int(m[1]) for x in names if (m := re.fullmatch(prefix + r"(\d+)", x))), None)

    return {"card_id": number("card"), "renderd_id": number("renderD")}


def _ascend(device: Device, cards: list[Device], root: str) -> Appendix:
    board = device.board_number
    chips = [x.chip_number for x in cards if x.board_number == board and x.chip_number is not None]
    port = ip_interface(device.roce_addresses[0]) if device.roce_addresses else None
    return {
        "arch_family": device.architecture,
        "card_id": board,
        "device_id": device.chip_number,
        "device_id_max": max(chips, default=None),
        "physical_id": device.minor_number,
        "dcmi_version": device.library_version,
        "roce_ip": port and str(port.ip),
        "roce_mask": port and str(port.netmask),
        "roce_gateway": next(iter(device.roce_gateways), None),
    }


_APPENDICES: dict[str, tuple[Callable[[Device, list[Device], str], Appendix], ...]] = {
    "amd": (_gfx, _drm),
    "ascend": (_ascend,),
    "hygon": (_gfx, _drm),
    "iluvatar": (_minor,),
    "metax": (_drm,),
    "nvidia": (_nvidia, _minor, _no_mig),
    "thead": (_minor, _no_mig),
}


def topology_of(inventory: Inventory, devices: types.Devices) -> types.Topology:
    """Return the topology of one vendor's `devices`, in order. An instance is where its card is."""
    card_of = {_uuid(x): card for card in inventory.devices for x in (card, *card.partitions)}
    cards = [card_of.get(device.uuid) for device in devices]
    links = inventory.topology.by_pair()
    cpus = {node.id: node.cpus for node in inventory.topology.numa_nodes}
    found = types.Topology(devices[0].manufacturer, len(devices))
    for at, card in enumerate(cards):
        found.devices_distances[at] = [
            0
            if at == to or (card and card is other)
            else _distance(links.get((card.id, other.id)) if card and other else None)
            for to, other in enumerate(cards)
        ]
        if card:
            near = None if card.numa_node is None else cpus.get(card.numa_node)
            found.devices_cpu_affinities[at] = near or card.cpus or ""
            found.devices_numa_affinities[at] = _numa(card) or ""
            found.appendices[at] = dict(_link_counts(card, inventory))
    return found


def _distance(link: Link | None) -> int:
    if link and link.fabric:
        return Distance.LINK.value
    return Distance[link.pcie.upper() if link and link.pcie else "UNK"].value


def _link_counts(card: Device, inventory: Inventory) -> Iterator[tuple[str, int]]:
    if up := card.fabric_links_up:
        yield "links_count", len(up)
        yield "links_state", sum(is_up << at for at, is_up in enumerate(up))
        yield "links_active_count", sum(up)
    elif own := [x for x in inventory.topology.links if card.id in (x.a, x.b) and x.fabric_links]:
        # Through a switch, the same links lead to every other card.
        total = max if own[0].fabric == "nvswitch" else sum
        yield "links_active_count", total([each.fabric_links or 0 for each in own])
