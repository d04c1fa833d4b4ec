"""The limits file, which the limiter reads. docs/internals.md describes it."""

import re
from collections.abc import Sequence

from msgspec import Struct

from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import Grant

LIMITS_VERSION = 2
# For a whole device beside shares.
_UNLIMITED_BYTES = 1 << 51
_HEAD = r"gpuyard-limits ([12])\nholder (\S+) priority=(-?\d+) strict=([01]) context=(-?\d+)\n"
_DEVICE = r"device (\S+) ([\w-]+) key=(\S+) memory=(\d+) compute=(\d+)(?: units=(\d+)/(\d+))?\n"


class DeviceLimit(Struct, frozen=True):
    vendor: str
    name: str
    key: str
    memory_bytes: int
    compute_percent: int
    # With a mask of compute units: how many it has, and how many the device has. Otherwise 0.
    masked_units: int = 0
    units: int = 0

    def encode(self) -> str:
        units = f" units={self.masked_units}/{self.units}" if self.units else ""
        return (
            f"device {self.vendor} {self.name} key={self.key} "
            f"memory={self.memory_bytes} compute={self.compute_percent}{units}"
        )


class Limits(Struct, frozen=True, kw_only=True):
    """One container's. Devices are in the order in which it sees them."""

    holder: str
    priority: int
    strict: bool
    # None leaves it to the limiter's estimate.
    context_bytes: int | None
    devices: tuple[DeviceLimit, ...]
    # A running workload keeps its version, since its own copy of the limiter reads no newer one.
    version: int = LIMITS_VERSION

    def encode(self) -> bytes:
        from zlib import adler32

        context = -1 if self.context_bytes is None else self.context_bytes
        body = "\n".join(
            [
                f"gpuyard-limits {self.version}",
                f"holder {self.holder} priority={self.priority} strict={self.strict:d} "
                f"context={context}",
                *(device.encode() for device in self.devices),
            ]
        ).encode()
        return b"%b\nend %d\n" % (body, adler32(body))

    @classmethod
    def decode(cls, data: bytes) -> "Limits | None":
        text = data.decode(errors="replace")
        if not (head := re.match(_HEAD, text)):
            return None
        limits = cls(
            version=int(head[1]),
            holder=head[2],
            priority=int(head[3]),
            strict=head[4] == "1",
            context_bytes=None if int(head[5]) < 0 else int(head[5]),
            devices=tuple(
                DeviceLimit(vendor, name, key, *(int(figure or 0) for figure in figures))
                for vendor, name, key, *figures in re.findall(_DEVICE, text)
            ),
        )
        return limits if limits.encode() == data else None


def file_name(device_id: str) -> str:
    """An id comes from a driver or a snapshot, and is no safe name as it is."""
    return re.sub(r"[^A-Za-z0-9-]", "_", device_id)[:90]


def is_share(grant: Grant) -> bool:
    """Nothing but the limiter keeps it from its neighbours."""
    is_limited = grant.memory_bytes is not None and not grant.overbooks
    return is_limited and grant.isolation in ("none", "library")


def device_limits(grants: Sequence[Grant], inventory: Inventory) -> tuple[DeviceLimit, ...]:
    by_id = {device.id: device for device in inventory.walk()}
    return tuple(
        DeviceLimit(
            vendor=device.vendor,
            name=file_name(device.id),
            key=_key(device),
            memory_bytes=(is_share(grant) and grant.memory_bytes) or _UNLIMITED_BYTES,
            compute_percent=0 if grant.compute_units else grant.compute_percent or 0,
            masked_units=_unit_count(grant.compute_units),
            units=(grant.compute_units and device.compute_units) or 0,
        )
        for grant in grants
        if (device := by_id[grant.device_id]).vendor in VENDORS
    )


def _unit_count(ranges: str | None) -> int:
    """How many units a mask such as "0-71,80-87" has."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranges or "")
    return sum(int(last or first) - int(first) + 1 for first, last in spans)


def _key(device: Device) -> str:
    digits = (device.selector or device.id).partition("-")[2].replace("-", "").lower()
    return digits if re.fullmatch(r"([0-9a-f]{16}){1,2}", digits) else "-"
