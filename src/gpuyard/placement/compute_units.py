"""Which of a device's compute units a share gets, where a mask confines it to them."""

from gpuyard.model.devices import Device
from gpuyard.model.units import format_ranges, parse_ranges


def as_bits(ranges: str | None) -> int:
    return sum(1 << unit for unit in set(parse_ranges(ranges or "")))


def choose(device: Device, percent: int, booked_bits: int) -> str | None:
    """Choose the lowest long enough free run, else the lowest free groups. None if too few."""
    size = device.compute_unit_group or 1
    groups = (device.compute_units or 0) // size
    wanted = max(groups * percent // 100, 1)
    free = [at for at in range(groups) if not booked_bits >> at * size & (1 << size) - 1]
    if len(free) < wanted:
        return None
    runs = (free[at : at + wanted] for at in range(len(free) - wanted + 1))
    chosen = next((run for run in runs if run[-1] - run[0] < wanted), free[:wanted])
    return format_ranges(group * size + unit for group in chosen for unit in range(size))
