"""MetaX, through MXSML."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from msgspec.structs import replace

from gpuyard.hardware.binding import Binding, CallFailed, blank_card, checked_count
from gpuyard.hardware.metax import api
from gpuyard.hardware.metax.cards import address_in, read_device, version
from gpuyard.hardware.probe import SEE_KERNEL_LOG, Detection, Probe
from gpuyard.model.devices import Device, Link, PciePath

_NOT_TAKEN = f"the driver has not loaded for it; {SEE_KERNEL_LOG}"
_PCIE_PATHS: dict[int | None, PciePath] = {
    api.SAME_BOARD: "pix",
    api.ONE_SWITCH: "pix",
    api.SEVERAL_SWITCHES: "pxb",
    api.HOST_BRIDGE: "phb",
    api.SAME_NODE: "node",
    api.ACROSS_NODES: "sys",
}
# A card has at most seven, and the header does not say whether they count from 0 or from 1.
_LINK_NUMBERS = range(8)


def detect(probe: Probe) -> Detection:
    library = Binding(probe, "mxSml", errors=api.ERRORS)
    try:
        library.call("Init")
        count = checked_count(library.result("GetDeviceCount"))
    except CallFailed as failure:
        if failure.status != api.NO_DEVICE:
            raise
        count = 0
    limited = _limited_addresses(library)
    if not count:
        if limited:
            where = limited[0] or "one of its cards"
            return Detection("broken", f"the MetaX driver has not loaded for {where}")
        return Detection("absent", "the MetaX driver lists no device")
    numbers = [number for number in range(count) if not _is_split(library, number)]
    runtime = version(library, "GetMacaVersion")
    cards = [
        replace(read_device(library, number), selector=str(ordinal), runtime_version=runtime)
        for ordinal, number in enumerate(numbers)
    ]
    links = tuple(_links(library, cards)) if probe.wants_links else ()
    return Detection("found", "", tuple(_with_limited(probe, cards, limited, count)), links)


def _is_split(library: Binding, number: int) -> bool:
    """Whether a card has virtual functions.

    They are then the devices, and its memory must not count twice.
    """
    info = library.get(api.DeviceInfo, "GetDeviceInfo", number)
    if info is None or info.mode != api.PHYSICAL_FUNCTION:
        return False
    functions = library.get(api.DeviceIds, "GetVirtualDevicesByPhysicalId", number)
    return functions is None or functions.count != 0


def _limited_addresses(library: Binding) -> list[str | None]:
    """List the addresses of the cards that the driver could not start, and does not count."""
    listed = library.get(api.DeviceIds, "GetAllLimitedDevices") or api.DeviceIds()
    numbers = listed.ids[: checked_count(listed.count, "failed cards", api.MOST_LISTED_IDS)]
    infos = (library.get(api.DeviceInfo, "GetLimitedDeviceInfo", number) for number in numbers)
    return [None if info is None else address_in(info) for info in infos]


def _with_limited(
    probe: Probe, cards: Sequence[Device], limited: Sequence[str | None], first_index: int
) -> Iterator[Device]:
    listed = {card.pci_address for card in cards} - {None}
    for card in cards:
        is_limited = card.pci_address in listed.intersection(limited)
        yield replace(card, health="unhealthy", health_reason=_NOT_TAKEN) if is_limited else card
    for index, address in enumerate((x for x in limited if x not in listed), first_index):
        card = blank_card(probe, index)
        yield replace(card, pci_address=address, health="unhealthy", health_reason=_NOT_TAKEN)


def _links(library: Binding, cards: Sequence[Device]) -> Iterator[Link]:
    far_ends = {card.index: list(_far_ends(library, card.index)) for card in cards}
    for a, b in combinations(cards, 2):
        level = library.number("GetDeviceTopology", a.index, b.index)
        count = far_ends[a.index].count(b.pci_address or "")
        yield Link(
            a=a.id,
            b=b.id,
            pcie=_PCIE_PATHS.get(level),
            fabric="metaxlink" if count or level == api.METAXLINK else None,
            fabric_links=count or None,
        )


def _far_ends(library: Binding, number: int) -> Iterator[str]:
    for link in _LINK_NUMBERS:
        end = library.get(api.LinkEnd, "GetMetaXLinkRemoteInfo", number, link)
        if end and (address := address_in(end)):
            yield address
