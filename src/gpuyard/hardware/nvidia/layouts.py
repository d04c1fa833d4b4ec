"""The MIG profiles of a card, where each can go, and the GPU instances that it has."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

import pynvml

from gpuyard.hardware.nvidia.driver import FATAL, Driver, Handle
from gpuyard.model.devices import Instance, Layout, Place, Profile
from gpuyard.model.units import MIB

NEEDS_PRIVILEGE = "it takes root, or the driver's mig/config capability"
# Far more than any card has of profiles, placements or instances. The driver is told no length.
ROOM = 256
_MOST_SLICES = 64
# The others, such as 1g.10gb+me, also take engines that their place does not account for.
_PLAIN_NAME = re.compile(r"\d+g\.\d+gb")


def read_layout(driver: Driver, card: Handle) -> Layout:
    """Read a card's MIG layout whole or not at all: a missed instance would look like room."""
    try:
        infos = dict(profile_infos(driver, card))
        profiles = (_profile(driver, card, x, infos[x]) for x in infos if _PLAIN_NAME.fullmatch(x))
        instances = (x for name in infos for x in _instances(driver, card, name, infos[name]))
        return Layout(profiles=tuple(filter(None, profiles)), instances=tuple(instances))
    except pynvml.NVMLError as error:
        if error.value in FATAL:
            raise
        return Layout(problem=explain(driver, error))


def explain(driver: Driver, error: Any) -> str:
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return NEEDS_PRIVILEGE
    return f"{driver.probe.step} failed: {error}"


def offered(driver: Driver, function: str, parent: Handle, *more: int) -> Iterator[Any]:
    """Yield the profiles on offer. Their numbers run from 0, with gaps, until one is invalid."""
    for number in range(ROOM):
        try:
            yield driver.call(function, parent, number, *more)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:
                return
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise


def profile_infos(driver: Driver, card: Handle) -> Iterator[tuple[str, Any]]:
    for info in offered(driver, "DeviceGetGpuInstanceProfileInfo", card):
        yield str(info.name).removeprefix("MIG "), info


def listed(driver: Driver, function: str, parent: Handle, profile_id: int, kind: Any) -> list[Any]:
    found, count = (kind * ROOM)(), ctypes.c_uint(ROOM)
    driver.call(function, parent, profile_id, found, ctypes.byref(count))
    return list(found[: min(count.value, ROOM)])


def _profile(driver: Driver, card: Handle, name: str, info: Any) -> Profile | None:
    kind = pynvml.c_nvmlGpuInstancePlacement_t
    places = listed(driver, "DeviceGetGpuInstancePossiblePlacements", card, info.id, kind)
    sizes = {each.size for each in places}
    is_sound = len(sizes) == 1 and all(0 < x.size <= _MOST_SLICES - x.start for x in places)
    if not (is_sound and info.memorySizeMB and info.multiprocessorCount):
        return None
    return Profile(
        name=name,
        memory_bytes=info.memorySizeMB * MIB,
        compute_units=info.multiprocessorCount,
        size=sizes.pop(),
        starts=tuple(sorted({each.start for each in places})),
    )


def _instances(driver: Driver, card: Handle, name: str, info: Any) -> Iterator[Instance]:
    kind = pynvml.c_nvmlGpuInstance_t
    for handle in listed(driver, "DeviceGetGpuInstances", card, info.id, kind):
        try:
            found = driver.call("GpuInstanceGetInfo", handle)
        except pynvml.NVMLError as error:
            if (
                error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT
            ):  # Destroyed since the call before.
                continue
            raise
        place = Place(profile=name, start=found.placement.start, size=found.placement.size)
        yield Instance(gpu_instance_id=found.id, place=place)
