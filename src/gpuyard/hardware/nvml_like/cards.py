"""Each card's facts."""

import ctypes
import os
import stat
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gpuyard.hardware.binding import blank_card, decode, read_card, set_bits, with_place_on_bus
from gpuyard.hardware.nvml_like import abi, readings
from gpuyard.hardware.nvml_like.driver import Driver, Handle, Handles
from gpuyard.hardware.probe import DriverError
from gpuyard.model.devices import Device
from gpuyard.model.units import format_ranges
from gpuyard.system.sysfs import list_names

NODE_SCOPE = 0
_MASK_WORDS = 64


def read_cards(driver: Driver, count: int) -> tuple[list[Device], Handles]:
    version = driver.words("SystemGetDriverVersion")
    runtime = driver.number(driver.newest(f"SystemGet{driver.api.runtime_word}DriverVersion"))
    node_numbers = _node_numbers(driver)
    cards: list[Device] = []
    handles: dict[int, Handle] = {}
    for index in range(count):
        handle = Handle()
        card = replace(
            blank_card(driver.probe, index),
            selector=str(index),
            board_number=index if driver.api.numbered_nodes else None,
            driver_version=version,
            runtime_version=f"{runtime // 1000}.{runtime % 1000 // 10}" if runtime else None,
        )
        steps = (
            partial(_with_identity, driver, handle),
            partial(_with_facts, driver, handle),
            partial(with_place_on_bus, driver.probe),
            partial(_with_node_number, node_numbers),
            partial(_with_board, driver, handle, handles),
            partial(readings.with_usage, driver, handle),
            partial(readings.with_health, driver, handle),
        )
        cards.append(read_card(card, steps))
        if handle:
            handles[index] = handle
    return cards, handles


def _with_identity(driver: Driver, handle: Handle, card: Device) -> Device:
    """Add the card's id and minor number, and fill in `handle`."""
    driver.call(driver.newest("DeviceGetHandleByIndex"), card.index, ctypes.byref(handle))
    uuid = ctypes.create_string_buffer(abi.TEXT_BYTES)
    driver.call("DeviceGetUUID", handle, uuid, len(uuid))
    return replace(
        card,
        id=decode(uuid.raw) or "",
        minor_number=driver.number("DeviceGetMinorNumber", handle),
    )


def _with_facts(driver: Driver, handle: Handle, card: Device) -> Device:
    major, mig_mode = ctypes.c_int(), abi.Number()
    capability = f"DeviceGet{driver.api.runtime_word}ComputeCapability"
    minor = driver.number(capability, handle, ctypes.byref(major))
    if driver.api.has_mig:
        driver.number("DeviceGetMigMode", handle, ctypes.byref(mig_mode))
    nodes = _mask(driver, "DeviceGetMemoryAffinity", handle, NODE_SCOPE)
    limit_watts = readings.watts(driver, "DeviceGetPowerManagementLimit", handle)
    return replace(
        card,
        name=driver.words("DeviceGetName", handle) or card.name,
        pci_address=driver.pci_address("DeviceGetPciInfo", handle),
        numa_node=nodes[0] if len(nodes) == 1 else None,
        cpus=format_ranges(_mask(driver, "DeviceGetCpuAffinity", handle)) or None,
        compute_capability=None if minor is None else f"{major.value}.{minor}",
        cores=driver.number("DeviceGetNumGpuCores", handle) or None,
        power_limit_watts=limit_watts
        or readings.watts(driver, "DeviceGetPowerManagementDefaultLimit", handle),
        partition_mode="mig" if mig_mode.value else None,
    )


def _mask(driver: Driver, function: str, handle: Handle, *scope: int) -> list[int]:
    words = (ctypes.c_ulong * _MASK_WORDS)()
    return set_bits(words) if driver.ask(function, handle, _MASK_WORDS, words, *scope) else []


def _node_numbers(driver: Driver) -> dict[int, int]:
    """Return the number in each device node's name, by its minor number."""
    if not driver.api.numbered_nodes:
        return {}
    folder, start = os.path.split(driver.probe.root + driver.api.numbered_nodes)
    found = {}
    for name in list_names(folder):
        if name.startswith(start) and (number := name.removeprefix(start)).isdecimal():
            with suppress(OSError):
                if stat.S_ISCHR((node := os.stat(f"{folder}/{name}")).st_mode):
                    found[os.minor(node.st_rdev)] = int(number)
    return found


def _with_node_number(numbers: dict[int, int], card: Device) -> Device:
    """Add the number in the name of the card's node.

    It equals the index only until an earlier card drops out. Then the index names a neighbour's
    node.
    """
    if card.minor_number is None:
        return card
    if card.minor_number in numbers:
        return replace(card, board_number=numbers[card.minor_number])
    if card.index in numbers.values():
        raise DriverError(f"no device node has its minor number, {card.minor_number}")
    return card


def _with_board(driver: Driver, handle: Handle, earlier: Handles, card: Device) -> Device:
    """Add the chip's board and its position there. A board has the index of its first chip."""
    call = driver.api.chip_position_call
    if call is None or (position := driver.own.number(call, handle)) is None:
        return card
    for index, other in earlier.items():
        with suppress(DriverError):  # It is the other card that is lost.
            if driver.number("DeviceOnSameBoard", other, handle):
                return replace(card, board_number=index, chip_number=position)
    return replace(card, board_number=card.index, chip_number=position)
