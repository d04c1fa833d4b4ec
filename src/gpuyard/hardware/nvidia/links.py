"""NVLink, NVSwitch and PCIe distance between each pair of cards."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations

import pynvml

from gpuyard.hardware import pci
from gpuyard.hardware.nvidia.driver import NOT_OFFERED, Driver, Handle
from gpuyard.model.devices import Device, Fabric, Link, PciePath, normalize_pci_address
from gpuyard.system.sysfs import read_text

_PCIE_PATHS: dict[int, PciePath] = {
    0: "pix",
    10: "pix",
    20: "pxb",
    30: "phb",
    40: "node",
    50: "sys",
}
_SWITCH = "switch"
_NVSWITCH_PCI_CLASS = "0x0680"


def read_links(
    driver: Driver, cards: Sequence[Device], handles: Mapping[str, Handle]
) -> tuple[Link, ...]:
    far_ends: dict[str, Counter[str | None]] = {}
    for card_id, handle in handles.items():
        with suppress(pynvml.NVMLError):
            far_ends[card_id] = _far_ends(driver, handle)
    links = []
    for a, b in combinations([card for card in cards if card.id in far_ends], 2):
        with suppress(pynvml.NVMLError):
            pair = handles[a.id], handles[b.id]
            fabric: Fabric = "nvlink"
            count = far_ends[a.id][b.pci_address] if b.pci_address else 0
            if not count:
                fabric, count = "nvswitch", min(far_ends[a.id][_SWITCH], far_ends[b.id][_SWITCH])
                # Switches can be partitioned, so being attached to one is not enough.
                if count and driver.ask(
                    "DeviceGetP2PStatus", *pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
                ):
                    count = 0
            links.append(
                Link(
                    a=a.id,
                    b=b.id,
                    pcie=_PCIE_PATHS.get(driver.ask("DeviceGetTopologyCommonAncestor", *pair)),
                    fabric=fabric if count else None,
                    fabric_links=count or None,
                )
            )
    return tuple(links)


def links_up(driver: Driver, handle: Handle) -> tuple[bool, ...]:
    """Return whether each NVLink is up. Placement does not need this, so a launch skips it."""
    if not (driver.probe.wants_links and driver.probe.wants_slow_readings):
        return ()
    field = pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT
    values = driver.ask("DeviceGetFieldValues", handle, [field])
    if not values or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return ()
    count = min(values[0].value.uiVal, pynvml.NVML_NVLINK_MAX_LINKS)
    return tuple(bool(driver.ask("DeviceGetNvLinkState", handle, link)) for link in range(count))


def _far_ends(driver: Driver, handle: Handle) -> Counter[str | None]:
    """Count the active links by where they end: a PCI address, or a switch, which names no peer."""
    ends: Counter[str | None] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not driver.ask("DeviceGetNvLinkState", handle, link):
            if driver.last_error == pynvml.NVML_ERROR_INVALID_ARGUMENT:
                break
            continue
        kind = driver.ask("DeviceGetNvLinkRemoteDeviceType", handle, link)
        kind_is_unoffered = driver.last_error in NOT_OFFERED
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends[_SWITCH] += 1
        elif remote := driver.ask("DeviceGetNvLinkRemotePciInfo", handle, link):
            address = normalize_pci_address(remote.busId)
            ends[_SWITCH if kind_is_unoffered and _is_switch(driver, address) else address] += 1
    return ends


def _is_switch(driver: Driver, address: str | None) -> bool:
    folder = pci.device_folder(driver.probe.root, address or "")
    return (read_text(f"{folder}/class") or "").startswith(_NVSWITCH_PCI_CLASS)
