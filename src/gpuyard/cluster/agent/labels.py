"""The node labels that people select on, as each vendor's own labeller writes them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from gpuyard.cluster import aliases
from gpuyard.hardware.vendors import Vendor, Vendors
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.units import GIB, MIB

Labels = Iterator[tuple[str, object]]
_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
# The kernel's family for each kind of chip. The first pattern that matches counts.
_AMD_FAMILIES = {
    "gfx8..": "VI",
    "gfx90[29c]": "RV",
    "gfx9..": "AI",
    "gfx1033": "VGH",
    "gfx1035": "YC",
    "gfx1036": "GC_10_3_6",
    "gfx1037": "GC_10_3_7",
    "gfx10..": "NV",
    "gfx1103": "GC_11_0_1",
    "gfx110.": "GC_11_0_0",
    "gfx115.": "GC_11_5_0",
    "gfx120.": "GC_12_0_0",
}


def labels_of(inventory: Inventory, rows: Vendors) -> dict[str, str]:
    """Return the labels. A fact that is unknown, or that no label can hold, is left out."""
    found = {}
    for name, labeller in _LABELLERS.items():
        cards = [card for card in inventory.devices if card.vendor == name]
        for key, value in labeller(cards, rows[name]) if cards else ():
            texts = key.partition("/")[2], "" if value is None else str(value)
            if all(re.fullmatch(_VALUE, text, re.ASCII) for text in texts):
                found[key] = str(value)
    return found


def _nvidia(cards: Sequence[Device], vendor: Vendor) -> Labels:
    """Follow GPU Feature Discovery, which describes one model: here, the most common one."""
    yield from _nvidia_devices("nvidia.com/gpu", cards)
    card = _most_common(cards)[0]
    yield "nvidia.com/gpu.family", "-".join((card.architecture or "").lower().split())
    yield from _version("nvidia.com/gpu.compute", card.compute_capability, "major", "minor")
    for key, version, parts in (
        ("nvidia.com/cuda.driver-version", card.driver_version, ("major", "minor", "revision")),
        ("nvidia.com/cuda.runtime-version", card.runtime_version, ("major", "minor")),
    ):
        yield f"{key}.full", version
        yield from _version(key, version, *parts)
    by_resource: dict[str, list[Device]] = {}
    for part in (x for each in cards for x in each.partitions if not x.is_temporary):
        if resource := aliases.profile_resource(part, vendor):
            by_resource.setdefault(resource, []).append(part)
    for resource, parts_of_profile in by_resource.items():
        yield from _nvidia_devices(resource, parts_of_profile)


def _most_common(devices: Sequence[Device]) -> list[Device]:
    ((name, _),) = Counter(device.name for device in devices).most_common(1)
    return [device for device in devices if device.name == name]


def _nvidia_devices(resource: str, devices: Sequence[Device]) -> Labels:
    first, *_ = alike = _most_common(devices)
    yield f"{resource}.product", "-".join(re.sub(r"[^\w. -]", "", first.name).split())
    yield f"{resource}.count", len(alike)
    yield f"{resource}.memory", first.memory_bytes and first.memory_bytes // MIB


def _version(key: str, version: str | None, *parts: str) -> Labels:
    return zip((f"{key}.{part}" for part in parts), (version or "").split("."), strict=False)


def _amd(cards: Sequence[Device], vendor: Vendor) -> Labels:
    """Follow AMD's node labeller, which counts the cards that have each value of a fact."""
    devices = [device for card in cards for device in card.partitions or (card,)]
    facts: dict[str, list[object]] = {
        "product-name": [re.sub("[()]", "", card.name).replace(" ", "_") for card in cards],
        "family": [_amd_family(card) for card in cards],
        "vram": [x.memory_bytes and f"{round(x.memory_bytes / GIB)}G" for x in devices],
        "cu-count": [device.compute_units for device in devices],
    }
    for fact, values in facts.items():
        counts = Counter(filter(None, values))
        for value, count in counts.items():
            yield f"beta.amd.com/gpu.{fact}.{value}", count
            if len(counts) == 1:
                yield f"amd.com/gpu.{fact}", value
                yield f"beta.amd.com/gpu.{fact}", value
            else:
                yield f"amd.com/gpu.{fact}.{value}", count
    yield "amd.com/gpu.driver-version", cards[0].driver_version
    resource, *others = {aliases.profile_resource(device, vendor) for device in devices}
    if resource and not others:
        yield "amd.com/gpu.compute-memory-partition", aliases.profile_in(resource, vendor)


def _amd_family(card: Device) -> str | None:
    chip = card.architecture or ""
    return next((name for x, name in _AMD_FAMILIES.items() if re.fullmatch(x, chip)), None)


_LABELLERS: dict[str, Callable[[Sequence[Device], Vendor], Labels]] = {
    "nvidia": _nvidia,
    "amd": _amd,
}
