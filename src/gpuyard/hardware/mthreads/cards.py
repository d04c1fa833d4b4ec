"""One Moore Threads card."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_uint64, c_ulong, c_void_p
from functools import partial

from msgspec.structs import replace

from gpuyard.hardware import binding
from gpuyard.hardware.binding import Binding
from gpuyard.hardware.mthreads import api
from gpuyard.hardware.probe import DriverError
from gpuyard.model.devices import Device, Reading, normalize_pci_address

# These paths go into containers, so nothing else may pass for one.
_NODE = re.compile(r"/dev/(mtgpu[\w.]*|dri/(card|renderD)\d+)", re.ASCII)


def read_device(library: Binding, handle: c_void_p, card: Device) -> Device:
    steps = (_with_identity, _with_nodes, _with_place, _with_load, _with_memory)
    return binding.read_card(card, (partial(step, library, handle) for step in steps))


@contextmanager
def _sub_handle(library: Binding, part: str, owner: c_void_p) -> Iterator[c_void_p | None]:
    """Open a handle to a part of the card, and free it afterwards.

    Older libraries leak what is not freed. A part that is there, but fails, is a fault.
    """
    handle = library.get_vital(c_void_p, f"DeviceInit{part}", owner, unsupported=api.NOT_SUPPORTED)
    try:
        yield handle
    finally:
        if handle:
            library.ask(f"DeviceFree{part}", handle)


def _with_identity(library: Binding, handle: c_void_p, card: Device) -> Device:
    info = library.get(api.PciInfo, "DeviceGetPciInfo", handle)
    address = normalize_pci_address(binding.decode(info.address) or "") if info else None
    uuid = library.text("DeviceGetUUID", handle, size=api.UUID_BYTES)
    if not (uuid or address):
        raise library.last_failure or DriverError("the driver gives it no id")
    return replace(
        card,
        id=uuid or f"{card.vendor}-{address}",
        name=library.text("DeviceGetName", handle, size=api.NAME_BYTES) or card.name,
        pci_address=address,
        cores=library.number("DeviceCountGpuCores", handle) or None,
        partition_mode="mpc" if _is_split(library, handle) else None,
    )


def _is_split(library: Binding, handle: c_void_p) -> bool:
    known = library.get(api.Property, "DeviceGetProperty", handle)
    if known is None or known.bits & api.MPC_TYPE_MASK != api.MPC_PARENT:
        return False
    return library.number("DeviceGetMpcMode", handle) == api.MPC_ENABLED


def _with_nodes(library: Binding, handle: c_void_p, card: Device) -> Device:
    own, primary, render = (
        library.text(f"DeviceGet{kind}Path", handle, size=api.PATH_BYTES)
        for kind in ("Gpu", "Primary", "Render")
    )
    nodes = tuple(filter(None, (own, primary, render)))
    for node in (node for node in nodes if not _NODE.fullmatch(node)):
        raise DriverError(f"the driver names an impossible device node, {node!a}")
    return replace(card, device_nodes=nodes, render_node=render)


def _with_place(library: Binding, handle: c_void_p, card: Device) -> Device:
    card = binding.with_place_on_bus(library.probe, card)
    if card.numa_node is not None:
        return card
    mask = library.get(c_ulong * 4, "DeviceGetMemoryAffinityWithinNode", handle, 4)
    near = binding.set_bits(mask or ())
    return replace(card, numa_node=near[0] if len(near) == 1 else None)


def _with_load(library: Binding, handle: c_void_p, card: Device) -> Device:
    watts = binding.scaled(library.number("DeviceGetPowerUsage", handle), 1000)
    with _sub_handle(library, "Gpu", handle) as gpu:
        reading = Reading(
            utilization_percent=library.number("GpuGetUtilization", gpu) if gpu else None,
            temperature_celsius=library.number("GpuGetTemperature", gpu, kind=c_int)
            if gpu
            else None,
            power_watts=watts,
        )
    return replace(card, reading=reading)


def _with_memory(library: Binding, handle: c_void_p, card: Device) -> Device:
    with _sub_handle(library, "Memory", handle) as memory:
        if not memory:
            return binding.with_ecc_verdict(card, None)
        total = library.get_vital(c_uint64, "MemoryGetTotal", memory, unsupported=api.NOT_SUPPORTED)
        used_bytes = library.number("MemoryGetUsed", memory, kind=c_uint64)
        counter = api.UNCORRECTED, api.SINCE_LOADING, api.IN_DRAM
        errors = library.number("MemoryGetEccErrorCounter", memory, *counter, kind=c_uint64)
    card = replace(
        card,
        memory_bytes=None if total is None else total.value,
        reading=replace(card.reading, memory_used_bytes=used_bytes),
    )
    return binding.with_ecc_verdict(card, errors)
