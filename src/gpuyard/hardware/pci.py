"""The PCI bus, as sysfs shows it."""

import os
from collections.abc import Collection

from gpuyard.model.devices import PciePath
from gpuyard.system.sysfs import list_names, read_int, read_text


def device_folder(root: str, address: str) -> str:
    return f"{root}/sys/bus/pci/devices/{address}"


def addresses_by_vendor(root: str, vendor_ids: Collection[int]) -> dict[int | None, list[str]]:
    """Return PCI addresses by vendor id. Those of other vendors may be left out."""
    found: dict[int | None, list[str]] = {}
    for address in _candidates(root, vendor_ids):
        vendor_id = read_int(f"{device_folder(root, address)}/vendor", 16)
        found.setdefault(vendor_id, []).append(address)
    return found


def _candidates(root: str, vendor_ids: Collection[int]) -> list[str]:
    """List the addresses that may be these vendors'.

    A server has hundreds of functions. One file in procfs lists them all, though without domains.
    """
    folder, wanted = f"{root}/sys/bus/pci/devices", {f"{each:04x}" for each in vendor_ids}
    lines = (read_text(f"{root}/proc/bus/pci/devices") or "").splitlines()
    if not lines:
        return list_names(folder)
    places = {int(line[:4], 16) for line in lines if line[5:9] in wanted}
    ends = tuple(f":{at >> 8:02x}:{at >> 3 & 31:02x}.{at & 7}" for at in places)
    return [name for name in list_names(folder) if name.endswith(ends)] if ends else []


def class_of(root: str, address: str) -> str:
    return read_text(f"{device_folder(root, address)}/class") or ""


def numa_node(folder: str) -> int | None:
    node = read_int(f"{folder}/numa_node")
    return node if node is not None and node >= 0 else None


def ancestry(root: str, address: str | None) -> tuple[str, ...]:
    """Return the host bridge, each bridge below it, then the device. Empty if sysfs lacks it."""
    if address is None:
        return ()
    parts = os.path.realpath(device_folder(root, address)).removeprefix(root).split("/")
    for at, part in enumerate(parts):
        if part.startswith("pci") and ":" in part:
            return tuple(parts[at:])
    return ()


def path_between(
    a: tuple[str, ...], b: tuple[str, ...], numa_a: int | None, numa_b: int | None
) -> PciePath | None:
    # Two branches of a tree never meet again, so the equal steps are the leading ones.
    shared = sum(step_a == step_b for step_a, step_b in zip(a, b, strict=False))
    if shared == 1:
        return "phb"
    if shared > 1:
        # Under one switch, each has only a downstream port and itself left.
        return "pix" if max(len(a), len(b)) - shared <= 2 else "pxb"
    if numa_a is not None and numa_b is not None:
        return "node" if numa_a == numa_b else "sys"
    # Hosts with one NUMA node report none for any device.
    return "node" if a and b and numa_a == numa_b else None
