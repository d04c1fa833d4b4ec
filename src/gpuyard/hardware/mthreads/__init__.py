"""Moore Threads, through MTML.

The vendor's Python binding is not used, since it cannot load a library by its path.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_uint, c_void_p
from itertools import combinations

from msgspec.structs import replace

from gpuyard.hardware.binding import Binding, CallFailed, blank_card, checked_count
from gpuyard.hardware.mthreads import api
from gpuyard.hardware.mthreads.cards import read_device
from gpuyard.hardware.probe import Detection, Probe
from gpuyard.model.devices import Device, Link, PciePath

_PCIE_PATHS: dict[int | None, PciePath] = {
    api.SAME_BOARD: "pix",
    api.ONE_SWITCH: "pix",
    api.SEVERAL_SWITCHES: "pxb",
    api.HOST_BRIDGE: "phb",
    api.SAME_NODE: "node",
    api.ACROSS_NODES: "sys",
}
_MOST_LINKS = 64


def detect(probe: Probe) -> Detection:
    library = Binding(probe, "mtml", errors=api.ERRORS)
    try:
        session = library.require(c_void_p, "LibraryInit")
    except CallFailed as failure:
        if failure.status != api.DRIVER_NOT_LOADED:
            raise
        return Detection("absent", "the Moore Threads driver is not loaded")
    with ExitStack() as held:
        held.callback(library.ask, "LibraryShutDown", session)
        return _read_cards(library, session, held)


def _read_cards(library: Binding, session: c_void_p, held: ExitStack) -> Detection:
    count = checked_count(library.require(c_uint, "LibraryCountDevice", session).value)
    if not count:
        return Detection("absent", "the Moore Threads driver lists no device")
    version = None
    if system := library.get(c_void_p, "LibraryInitSystem", session):
        held.callback(library.ask, "LibraryFreeSystem", system)
        version = library.text("SystemGetDriverVersion", system, size=api.VERSION_BYTES)
    cards, handles = [], {}
    for index in range(count):
        card = blank_card(library.probe, index)
        card = replace(card, selector=str(index), driver_version=version)
        if handle := library.get(c_void_p, "LibraryInitDeviceByIndex", session, index):
            held.callback(library.ask, "LibraryFreeDevice", handle)
            handles[index] = handle
            cards.append(read_device(library, handle, card))
        else:
            reason = str(library.last_failure or "the driver gives no handle for it")
            cards.append(replace(card, health="unhealthy", health_reason=reason))
    links: tuple[Link, ...] = ()
    if library.probe.wants_links:
        for index, handle in handles.items():
            cards[index] = replace(cards[index], fabric_links_up=_links_up(library, handle))
        links = tuple(_links(library, cards, handles))
    return Detection("found", "", tuple(cards), links)


def _links(
    library: Binding, cards: Sequence[Device], handles: Mapping[int, c_void_p]
) -> Iterator[Link]:
    peers = {index: Counter(_peer_ids(library, x, cards[index])) for index, x in handles.items()}
    for a, b in combinations(handles, 2):
        count = peers[a][cards[b].id]
        yield Link(
            a=cards[a].id,
            b=cards[b].id,
            pcie=_PCIE_PATHS.get(library.number("DeviceGetTopologyLevel", handles[a], handles[b])),
            fabric="mtlink" if count else None,
            fabric_links=count or None,
        )


def _links_up(library: Binding, handle: c_void_p) -> tuple[bool, ...]:
    """Return whether each MTLink is up. A downgraded one still carries data."""
    spec = library.get(api.LinkSpec, "DeviceGetMtLinkSpec", handle)
    return tuple(
        library.number("DeviceGetMtLinkState", handle, link) in (api.LINK_UP, api.LINK_DOWNGRADED)
        for link in range(spec.count if spec and spec.count <= _MOST_LINKS else 0)
    )


def _peer_ids(library: Binding, handle: c_void_p, card: Device) -> Iterator[str | None]:
    """Yield the id of the card at the far end of each MTLink that is up."""
    for link in (link for link, is_up in enumerate(card.fabric_links_up) if is_up):
        # Not freed: it may be the very handle that is held for that card.
        peer = library.get(c_void_p, "DeviceGetMtLinkRemoteDevice", handle, link)
        yield library.text("DeviceGetUUID", peer, size=api.UUID_BYTES) if peer else None
