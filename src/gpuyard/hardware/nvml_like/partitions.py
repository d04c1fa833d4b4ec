"""The MIG instances that exist, listed under their card."""

from collections.abc import Sequence
from contextlib import suppress
from ctypes import Structure, c_uint, c_ulonglong
from functools import partial
from math import ceil

from msgspec.structs import replace

from gpuyard.hardware.binding import checked_count, read_card
from gpuyard.hardware.nvml_like import abi, readings
from gpuyard.hardware.nvml_like.driver import Driver, Handle, Handles
from gpuyard.hardware.probe import DriverError
from gpuyard.model.devices import Device, partition_index

_MOST_SLOTS = 256


class Attributes(Structure):
    _fields_ = (
        ("compute_units", c_uint),
        ("_engines", c_uint * 5),
        ("slices", c_uint),
        ("_compute_slices", c_uint),
        ("memory_mib", c_ulonglong),
    )


def with_instances(driver: Driver, cards: Sequence[Device], handles: Handles) -> tuple[Device, ...]:
    # Of all cards, so that changing one's mode renumbers nothing.
    slots = 0
    for handle in handles.values() if any(card.partition_mode for card in cards) else ():
        with suppress(DriverError):
            slots = max(slots, _slot_count(driver, handle))

    def with_own(card: Device) -> Device:
        handle = handles[card.index]
        first_index = partition_index(cards[-1].index, card.index, slots, 0)
        found = (
            _instance(driver, handle, slot, replace(card, index=first_index + slot))
            for slot in range(_slot_count(driver, handle))
        )
        return replace(card, partitions=tuple(filter(None, found)))

    return tuple(read_card(card, [with_own]) if card.partition_mode else card for card in cards)


def _slot_count(driver: Driver, handle: Handle) -> int:
    count = driver.require(abi.Number, "DeviceGetMaxMigDeviceCount", handle).value
    return checked_count(count, "MIG instances", _MOST_SLOTS)


def _instance(driver: Driver, parent: Handle, slot: int, card: Device) -> Device | None:
    handle = driver.get(Handle, "DeviceGetMigDeviceHandleByIndex", parent, slot)
    # An empty slot, or an instance destroyed since the call before.
    if not handle or not (uuid := driver.words("DeviceGetUUID", handle)):
        return None
    attributes = driver.get(Attributes, driver.newest("DeviceGetAttributes"), handle)
    _, is_named, profile = (driver.words("DeviceGetName", handle) or "").rpartition("MIG ")
    if not is_named:
        profile = (
            f"{attributes.slices}g{ceil(attributes.memory_mib / 1024)}gb" if attributes else ""
        )
    instance = readings.with_usage(driver, handle, card)
    instance = replace(
        instance,
        id=uuid,
        selector=None,
        name=f"{card.name} MIG {profile or 'instance'}",
        profile=profile or None,
        compute_units=attributes.compute_units if attributes else None,
        cores=None,
        partition_mode=None,
        reading=replace(
            instance.reading,
            temperature_celsius=card.reading.temperature_celsius,
            power_watts=card.reading.power_watts,
        ),
    )
    return read_card(instance, [partial(_with_ids, driver, handle)])


def _with_ids(driver: Driver, handle: Handle, instance: Device) -> Device:
    """Add the GPU and compute instance ids, by which the instance's nodes are found."""
    return replace(
        instance,
        gpu_instance_id=driver.require(abi.Number, "DeviceGetGpuInstanceId", handle).value,
        compute_instance_id=driver.require(abi.Number, "DeviceGetComputeInstanceId", handle).value,
    )
