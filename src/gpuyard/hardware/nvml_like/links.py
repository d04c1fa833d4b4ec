"""The fabric and the PCIe distance between each pair of cards."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from msgspec.structs import replace

from gpuyard.hardware.nvml_like import abi
from gpuyard.hardware.nvml_like.driver import Driver, Handle, Handles
from gpuyard.hardware.probe import DriverError
from gpuyard.model.devices import Device, Link

MOST_LINKS = 8
SWITCH_TYPE = 2
OVER_FABRIC = 2
REACHABLE = 0
_SWITCH = "switch"


def with_link_states(driver: Driver, cards: Sequence[Device], handles: Handles) -> list[Device]:
    """Add each card's link states, up to the last link that answers."""
    found = list(cards)
    if not driver.api.fabric:
        return found
    call = f"DeviceGet{driver.api.fabric[1]}State"
    for index, handle in handles.items():
        with suppress(DriverError):
            states = [driver.number(call, handle, link) for link in range(MOST_LINKS)]
            while states and states[-1] is None:
                states.pop()
            found[index] = replace(found[index], fabric_links_up=tuple(map(bool, states)))
    return found


def read_links(driver: Driver, cards: Sequence[Device], handles: Handles) -> tuple[Link, ...]:
    fabric, word = driver.api.fabric or (None, "")
    ends: dict[int, Counter[str]] = {}
    for index, handle in handles.items():
        with suppress(DriverError):
            ends[index] = _far_ends(driver, word, handle, cards[index])
    links = []
    for a, b in combinations([card for card in cards if card.index in ends], 2):
        pair, of_a, of_b = (handles[a.index], handles[b.index]), ends[a.index], ends[b.index]
        with suppress(DriverError):
            level = driver.number("DeviceGetTopologyCommonAncestor", *pair)
            link = Link(a=a.id, b=b.id, pcie=abi.PCIE_PATHS.get(level))
            if of_a or of_b:
                # From both ends, since a link may lead to the same address in another host.
                direct = min(of_a[b.pci_address or ""], of_b[a.pci_address or ""])
                count = direct or min(of_a[_SWITCH], of_b[_SWITCH])
                # Cards with no link of their own may be routed through others.
                status = driver.number("DeviceGetP2PStatus", *pair, OVER_FABRIC)
                if direct or status == REACHABLE or (count and status is None):
                    link = replace(link, fabric=fabric, fabric_links=count or None)
            links.append(link)
    return tuple(links)


def _far_ends(driver: Driver, word: str, handle: Handle, card: Device) -> Counter[str]:
    """Count the active links by where they end: a PCI address, or a switch."""
    ends: Counter[str] = Counter()
    for link in (link for link, is_up in enumerate(card.fabric_links_up) if is_up):
        if driver.number(f"DeviceGet{word}RemoteDeviceType", handle, link) == SWITCH_TYPE:
            ends[_SWITCH] += 1
        else:
            ends[driver.pci_address(f"DeviceGet{word}RemotePciInfo", handle, link) or "?"] += 1
    return ends
