"""What HAMi has written on pods and nodes, so that a cluster can move over without draining."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard.backends.kubernetes.annotations import RANGES, Holding
from gpuyard.clients.kube.objects import Pod
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Device, Inventory, normalize_pci_address
from gpuyard.model.requests import Grant, Role
from gpuyard.model.units import MIB

CORDON = "hami.io/device-cordon"
REGISTERS = {name: f"hami.io/node-{name}-register" for name in ("nvidia", "amd")}
AMD_REGISTER = REGISTERS["amd"]
_MIG = "hami.io/vgpu-mig-allocations"
_UNITS = "hami.io/amd-cu-allocated"
_ALLOCATED = {name: key for name, row in VENDORS.items() if (key := row.resources.hami_allocated)}
# With these, a pod would be taken for one that HAMi placed.
PLACED = (*_ALLOCATED.values(), _MIG, _UNITS)
_ENTRY = r"([^,]+),.*,(\d{1,8}),(\d{1,5})"
_SMI_UUID = r"([0-9a-f]{2})[0-9a-f]{6}-0000-1000-8[0-9a-f]([0-9a-f]{2})-([0-9a-f]{12})"

_Ranges = Annotated[str, Meta(pattern=RANGES)]


class Placed(Struct, frozen=True, gc=False):
    """One container's share of one device, which is named as HAMi names it."""

    container: str
    role: Role
    vendor: str
    device: str
    memory_mib: int
    cores: int
    compute_units: str | None


class _Instance(Struct, rename="camel"):
    container_index: int = 0
    device_index: int = 0
    mig_uuid: str = msgspec.field(default="", name="migUUID")


class _Registered(Struct):
    id: str
    index: int = 0
    devmem: int = 0
    type: str = ""
    health: bool = False
    custominfo: dict[str, object] | None = None


def device_id_of(name: str) -> str:
    """Turn HAMi's name for a device into its id.

    AMD SMI's UUID holds the serial number from which a card's id is made.
    """
    match = re.fullmatch(_SMI_UUID, name.lower())
    return f"GPU-{''.join(match.groups())}" if match else name


def placed_on(pod: Pod) -> tuple[Placed, ...]:
    """Read HAMi's placements from a pod. Entries that cannot be read are left out."""
    annotations = pod.metadata.annotations
    if not any(key in annotations for key in PLACED):
        return ()
    instances: dict[tuple[int, int], str] = {}
    with suppress(msgspec.DecodeError, RecursionError):
        listed = msgspec.json.decode(annotations.get(_MIG, "[]"), type=list[_Instance])
        instances = {(each.container_index, each.device_index): each.mig_uuid for each in listed}
    units: Mapping[str, str] = {}
    with suppress(msgspec.DecodeError, RecursionError):
        units = msgspec.json.decode(annotations.get(_UNITS, "{}"), type=dict[str, _Ranges])
    members, found = list(reversed(pod.device_roles().items())), []
    for vendor, key in _ALLOCATED.items():
        parts = annotations.get(key, "").removesuffix(";").split(";")
        # Older releases left init containers out.
        skipped = len(pod.spec.init_containers) if len(parts) <= len(pod.spec.containers) else 0
        for at, ((name, role), part) in enumerate(zip(members[skipped:], parts, strict=False)):
            for position, entry in enumerate(part.split(":")):
                if match := re.fullmatch(_ENTRY, entry):
                    device = instances.get((at, position)) or match[1].partition("[")[0]
                    amounts = int(match[2]), int(match[3]), units.get(device)
                    found.append(Placed(name, role, vendor, device, *amounts))
    return tuple(found)


def addresses_of(node_annotations: Mapping[str, str]) -> dict[str, str]:
    """Return the PCI address of each AMD card, by HAMi's id for it."""
    return {
        each.id: normalize_pci_address(str((each.custominfo or {}).get("pciBDF"))) or ""
        for each in _registered(node_annotations.get(AMD_REGISTER, ""))
    }


def registered_cards(node_annotations: Mapping[str, str]) -> list[Device]:
    """Return the cards that HAMi's plugin has registered on a node, with their memory scaled."""
    return [
        Device(
            id=device_id_of(each.id),
            vendor=vendor,
            index=each.index,
            name=each.type.removeprefix("NVIDIA-"),
            memory_bytes=each.devmem * MIB or None,
            health="healthy" if each.health else "unhealthy",
        )
        for vendor, key in REGISTERS.items()
        for each in _registered(node_annotations.get(key, ""))
    ]


def _registered(text: str) -> list[_Registered]:
    """Read JSON, or the form of older releases: id, slots, memory, cores, type, NUMA, health."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=list[_Registered])
    entries = re.findall(r"([^,:]+),\d+,(\d{1,9}),\d+,([^,]*),-?\d+,(true|false)", text)
    return [
        _Registered(name, at, int(size_mib), model, health == "true")
        for at, (name, size_mib, model, health) in enumerate(entries)
    ]


def _find(
    placed: Placed, inventory: Inventory, addresses: Mapping[str, str]
) -> tuple[Device, Device] | None:
    """Find the device that HAMi names, and its card."""
    wanted, index = device_id_of(placed.device), re.search(r"AMDGPU-(\d{1,4})$", placed.device)
    for card in (card for card in inventory.devices if card.vendor == placed.vendor):
        for device in (each for each in (card, *card.partitions) if each.id == wanted):
            return device, card
        is_at_address = card.pci_address and card.pci_address == addresses.get(placed.device)
        if is_at_address or (index and card.index == int(index[1])):
            return card, card
    return None


def grants_for(
    entries: Sequence[Placed], inventory: Inventory, addresses: Mapping[str, str]
) -> tuple[Grant, ...]:
    grants = []
    for placed in entries:
        if not (found := _find(placed, inventory, addresses)):
            continue
        device, card = found
        percent = placed.cores
        if placed.vendor == "amd":  # It counts compute units, and 0 is the whole card.
            percent = -(-100 * placed.cores // (device.compute_units or 100)) or 100
        holding = Holding(
            memory_bytes=placed.memory_mib * MIB,
            compute_percent=percent or None,
            compute_units=placed.compute_units,
        )
        if percent >= 100 or card.partition_mode or not placed.memory_mib:
            holding = Holding(memory_bytes=device.bookable_bytes, whole=True, card_id=card.id)
        grants.append(holding.as_grant(device.id, placed.container, placed.role))
    return tuple(grants)


def cordoned_ids(node_annotations: Mapping[str, str]) -> set[str]:
    return {device_id_of(each.strip()) for each in node_annotations.get(CORDON, "").split(",")}


def with_cordon(inventory: Inventory, node_annotations: Mapping[str, str]) -> Inventory:
    closed = cordoned_ids(node_annotations)
    cards = (
        replace(card, health="unhealthy", health_reason=f"cordoned by {CORDON}")
        if card.id in closed
        else card
        for card in inventory.devices
    )
    return replace(inventory, devices=tuple(cards))
