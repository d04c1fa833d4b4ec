"""One MetaX device: a card, or a virtual function of one."""

from ctypes import byref, c_int, c_uint, create_string_buffer
from functools import partial

from msgspec.structs import replace

from gpuyard.hardware import binding, pci
from gpuyard.hardware.binding import Binding, decode, scaled
from gpuyard.hardware.metax import api
from gpuyard.model.devices import Device, Process, Reading, normalize_pci_address
from gpuyard.system.sysfs import list_names

_MOST_PROCESSES = 4096
# For those that start between the two calls.
_SPARE_PROCESSES = 16


def read_device(library: Binding, number: int) -> Device:
    steps = (_with_identity, _with_place, _with_readings, _with_health)
    card = binding.blank_card(library.probe, number)
    return binding.read_card(card, (partial(step, library) for step in steps))


def address_in(record: api.DeviceInfo | api.LinkEnd | api.Use) -> str | None:
    return normalize_pci_address(decode(record.pci_address) or "")


def version(library: Binding, function: str, *arguments: int) -> str | None:
    text, size = create_string_buffer(api.VERSION_BYTES), c_uint(api.VERSION_BYTES)
    return decode(text.raw) if library.ask(function, *arguments, text, byref(size)) else None


def _with_identity(library: Binding, card: Device) -> Device:
    info = library.require(api.DeviceInfo, "GetDeviceInfo", card.index)
    address = address_in(info)
    return replace(
        card,
        id=decode(info.uuid) or f"{card.vendor}-{address or card.index}",
        name=decode(info.name) or card.name,
        pci_address=address,
        driver_version=version(library, "GetDeviceVersion", card.index, api.DRIVER_VERSION),
    )


def _with_place(library: Binding, card: Device) -> Device:
    """Add the DRM nodes and the NUMA node.

    The library does not name the DRM nodes, and their numbers are not the device's.
    """
    names = list_names(f"{pci.device_folder(library.probe.root, card.pci_address or '')}/drm")
    nodes = tuple(f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD")))
    render_node = next((node for node in nodes if "renderD" in node), None)
    card = replace(card, device_nodes=nodes, render_node=render_node)
    card = binding.with_place_on_bus(library.probe, card)
    if card.numa_node is None and (
        mask := library.get(c_uint * 8, "GetNodeAffinity", card.index, 8)
    ):
        near = binding.set_bits(mask, 32)
        return replace(card, numa_node=near[0] if len(near) == 1 else None)
    return card


def _with_readings(library: Binding, card: Device) -> Device:
    number = card.index
    memory = library.get_vital(api.Memory, "GetMemoryInfo", number, unsupported=api.NOT_SUPPORTED)
    busy_percent = library.number("GetDeviceIpUsage", number, api.XCORE_USAGE, kind=c_int)
    if busy_percent is None:
        busy_percent = library.number("GetDeviceIpUsage", number, api.DLA_USAGE, kind=c_int)
    hundredths = library.number("GetTemperatureInfo", number, api.HOTSPOT_SENSOR, kind=c_int)
    return replace(
        card,
        memory_bytes=memory.total_kib << 10 if memory else None,
        power_limit_watts=scaled(library.number("GetBoardPowerLimit", number), 1000),
        reading=Reading(
            memory_used_bytes=memory.used_kib << 10 if memory else None,
            utilization_percent=busy_percent,
            temperature_celsius=scaled(hundredths, 100),
            power_watts=_power_watts(library, number),
            processes=_processes(library, card),
        ),
    )


def _power_watts(library: Binding, number: int) -> float | None:
    count = c_uint(api.MOST_RAILS)
    rails = library.get(api.Rail * api.MOST_RAILS, "GetBoardPowerInfo", number, byref(count))
    if rails is None or not 0 < count.value <= api.MOST_RAILS:
        return None
    return scaled(sum(rail.milliwatts for rail in rails[: count.value]), 1000)


def _processes(library: Binding, card: Device) -> tuple[Process, ...] | None:
    on_host = library.number("GetNumberOfProcess")
    if on_host is None or on_host > _MOST_PROCESSES:
        return None
    room = on_host + _SPARE_PROCESSES
    count = c_uint(room)
    has_newest = library.exports("GetSingleGpuProcess_v3")
    function = "GetSingleGpuProcess_v3" if has_newest else "GetSingleGpuProcess_v2"
    listed = library.get(api.ProcessInfo * room, function, card.index, byref(count))
    if listed is None or count.value > room:
        return None
    processes = []
    for each in listed[: count.value]:
        # A record has an entry for every die that the process uses, of any card.
        uses = each.uses[: min(each.use_count, api.MOST_USES)]
        sizes = [use.memory_bytes for use in uses if address_in(use) == card.pci_address]
        processes.append(library.probe.process(each.pid, sum(sizes) if sizes else None))
    return tuple(processes)


def _with_health(library: Binding, card: Device) -> Device:
    errors = library.get(api.EccErrors, "GetTotalEccErrors", card.index)
    uncorrected = errors.sram_uncorrected + errors.dram_uncorrected if errors else None
    card = binding.with_ecc_verdict(card, uncorrected)
    if library.number("GetDeviceState", card.index, kind=c_int) != 0:
        return card
    why = library.get(api.UnavailableReason, "GetDeviceUnavailableReason", card.index)
    detail = f": {decode(why.text) or 'no reason given'} (code {why.code})" if why else ""
    return replace(
        card, health="unhealthy", health_reason=f"the driver calls it unavailable{detail}"
    )
