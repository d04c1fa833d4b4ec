"""Huawei Ascend, through DCMI.

A chip has four numbers. DCMI takes its board's and its own on that board, programs select it by
its logic id, which is our index, and its node is named after its physical id.
"""

import os
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint
from functools import partial
from itertools import combinations, count

from msgspec.structs import replace

from gpuyard.hardware.ascend import dcmi
from gpuyard.hardware.ascend.chips import Chip
from gpuyard.hardware.binding import Binding, CallFailed, blank_card, checked_count, read_card
from gpuyard.hardware.probe import Detection, DriverError, Probe
from gpuyard.model.devices import Device, Fabric, Link, PciePath
from gpuyard.system.sysfs import read_text

_PCIE_PATHS: dict[int | None, PciePath] = {
    dcmi.PATH_PIX: "pix",
    dcmi.PATH_PXB: "pxb",
    dcmi.PATH_PHB: "phb",
    dcmi.PATH_SYS: "sys",
}
_TOOLKIT_FOLDERS = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest/runtime")


def detect(probe: Probe) -> Detection:
    try:
        library, interface = _start(probe)
    except CallFailed as failure:
        if failure.status == dcmi.NO_DEVICE:
            return Detection("absent", str(failure))
        raise
    listed = _list_boards(library) if interface is dcmi.V1 else _list_flat(library)
    driver_version, cann_version = library.text("get_driver_version", size=256), _cann(probe.root)
    own_version = library.text("get_dcmi_version", size=256) if interface is dcmi.V2 else None
    chips = []
    for address, card in _in_logic_order(list(listed)):
        chip = Chip(library, interface, address)
        card = replace(
            card,
            driver_version=driver_version,
            runtime_version=cann_version,
            library_version=own_version,
        )
        chips.append((chip, card if card.health == "unhealthy" else chip.read(card)))
    if not chips:
        return Detection("absent", "the Ascend driver finds no device")
    reachable = [(chip, card) for chip, card in chips if card.minor_number is not None]
    pairs = combinations(reachable, 2) if probe.wants_links else ()
    links = tuple(filter(None, (_link(*a, *b) for a, b in pairs)))
    return Detection("found", devices=tuple(card for _, card in chips), links=links)


def _start(probe: Probe) -> tuple[Binding, dcmi.Interface]:
    bind = partial(Binding, probe, errors=dcmi.ERRORS, fatal=(dcmi.NO_DEVICE,))
    old, new = bind(dcmi.V1.prefix), bind(dcmi.V2.prefix)
    try:
        old.call("init")
    except CallFailed as failure:
        if failure.status not in (None, dcmi.UNSUPPORTED) or not new.exports("init"):
            raise
        new.call("init")
        return new, dcmi.V2
    return old, dcmi.V1


# The arguments that name a chip, and what listing it has shown. No `selector`, no logic id.
_Listed = tuple[tuple[int, ...], Device]


def _list_boards(library: Binding) -> Iterator[_Listed]:
    boards, total = (c_int * dcmi.MOST_BOARDS)(), c_int()
    library.call("get_card_list", byref(total), boards, len(boards))
    for board in boards[: checked_count(total.value, most=len(boards))]:
        blank = replace(blank_card(library.probe, 0), board_number=board)
        try:
            units = library.require(c_int, "get_device_num_in_card", board).value
            checked_count(units, "chips on a board", dcmi.MOST_CHIPS_ON_BOARD)
        except DriverError as error:
            yield (), replace(blank, health="unhealthy", health_reason=str(error))
            continue
        for unit in (unit for unit in range(units) if _is_npu(library, board, unit)):
            card = replace(blank, chip_number=unit)
            yield (board, unit), read_card(card, [partial(_with_logic_id, library)])


def _with_logic_id(library: Binding, card: Device) -> Device:
    logic_id = c_int()
    library.call("get_device_logic_id", byref(logic_id), card.board_number, card.chip_number)
    return _selectable(card, logic_id.value)


def _list_flat(library: Binding) -> Iterator[_Listed]:
    logic_ids, total = (c_int * (dcmi.MOST_BOARDS * dcmi.MOST_CHIPS_ON_BOARD))(), c_int()
    library.call("get_device_list", logic_ids, byref(total), len(logic_ids))
    for logic_id in logic_ids[: checked_count(total.value, most=len(logic_ids))]:
        if _is_npu(library, logic_id):
            step = partial(_selectable, logic_id=logic_id)
            yield (logic_id,), read_card(blank_card(library.probe, 0), [step])


def _selectable(card: Device, logic_id: int) -> Device:
    if logic_id < 0:
        raise DriverError(f"the driver gives it an impossible logic id, {logic_id}")
    return replace(card, selector=str(logic_id))


def _is_npu(library: Binding, *address: int) -> bool:
    """Whether a unit is an NPU and not a controller.

    One that will not say is kept, so that its fault shows.
    """
    try:
        return library.require(c_uint, "get_device_type", *address).value == dcmi.NPU_UNIT
    except CallFailed:
        return True


def _in_logic_order(listed: list[_Listed]) -> list[_Listed]:
    """Sort the chips by logic id. One that lacks it gets an index that no other has."""
    taken = {card.selector for _, card in listed}
    spare = (index for index in count() if str(index) not in taken)
    numbered = []
    for address, card in listed:
        index = int(card.selector or next(spare))
        numbered.append((address, replace(card, id=f"ascend-unreadable-{index}", index=index)))
    return sorted(numbered, key=lambda each: each[1].index)


def _cann(root: str) -> str | None:
    named = os.environ.get("ASCEND_TOOLKIT_HOME")
    for folder in (named, *_TOOLKIT_FOLDERS) if named else _TOOLKIT_FOLDERS:
        for file in ("version.info", "share/info/runtime/version.info"):
            for line in (read_text(f"{root}{folder}/{file}") or "").splitlines():
                if line.startswith("Version="):
                    return line.partition("=")[2].strip() or None
    return None


def _link(chip: Chip, a: Device, peer: Chip, b: Device) -> Link | None:
    try:
        path = chip.library.number("get_topo_info_by_device_id", *chip.address, *peer.address)
    except CallFailed:
        return None
    fabric: Fabric | None = None
    # The numbers of SIO and UB meant "unknown" to drivers from before either existed.
    if path in (dcmi.PATH_HCCS, dcmi.PATH_HCCS_SWITCH):
        fabric = "hccs"
    elif path == dcmi.PATH_SIO and a.variant in ("a3", "950"):
        fabric = "sio"
    elif path == dcmi.PATH_UB and chip.interface is dcmi.V2:
        fabric = "ub"
    return Link(a=a.id, b=b.id, pcie=_PCIE_PATHS.get(path), fabric=fabric)
