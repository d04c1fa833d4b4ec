"""Sanity checks on a driver's figures. An impossible one is blanked, and the device says so."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from gpuyard.model.devices import Device

_MOST_MEMORY_BYTES = 1 << 44
# An id ends up in variables, CDI names and file names.
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/#-]{0,127}")


def validated(cards: Iterable[Device]) -> tuple[Device, ...]:
    ids: set[str] = set()
    return tuple(_validated(card, ids) for card in cards)


def _validated(device: Device, ids: set[str]) -> Device:
    if device.id in ids or not _ID.fullmatch(device.id):
        problem = "another device's id" if device.id in ids else "an impossible id"
        device = _unhealthy(device, f"the driver gives it {problem}, {device.id[:64]!a}")
        device = replace(device, id=f"{device.vendor}-unreadable-{device.index}")
    ids.add(device.id)
    if device.memory_bytes is not None and not 0 < device.memory_bytes <= _MOST_MEMORY_BYTES:
        reason = f"the driver reports an impossible memory size, {device.memory_bytes} bytes"
        device = replace(_unhealthy(device, reason), memory_bytes=None)
    if not 0 <= (device.reserved_bytes or 0) < (device.memory_bytes or 1):
        device = replace(device, reserved_bytes=None)
    if device.power_limit_watts is not None and not 0 < device.power_limit_watts <= 20_000:
        device = replace(device, power_limit_watts=None)
    for field, what, least, most in (
        ("memory_used_bytes", "memory use", 0, 2 * (device.memory_bytes or _MOST_MEMORY_BYTES)),
        ("utilization_percent", "utilisation", 0, 100),
        ("temperature_celsius", "temperature", -60, 200),
        ("power_watts", "power draw", 0, 20_000),
    ):
        if (value := getattr(device.reading, field)) is not None and not least <= value <= most:
            device = replace(device, reading=replace(device.reading, **{field: None}))
            if device.health != "unhealthy":
                reason = f"the driver reports an impossible {what}, {value}"
                device = replace(device, health="unknown", health_reason=reason)
    if device.partitions:
        device = replace(device, partitions=tuple(_validated(x, ids) for x in device.partitions))
    return device


def _unhealthy(device: Device, reason: str) -> Device:
    if device.health == "unhealthy":
        return device
    return replace(device, health="unhealthy", health_reason=reason)
