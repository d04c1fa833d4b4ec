"""gpustack-runtime's `detector`, on gpuyard's inventory."""

from collections.abc import Iterator
from functools import cached_property

from gpuyard.compat.gpustack import envs, settings
from gpuyard.compat.gpustack.detector import translation
from gpuyard.compat.gpustack.detector.types import (
    USAGE_FIELDS,
    Device,
    DeviceMemoryStatusEnum,
    Devices,
    ManufacturerEnum,
    Topology,
)
from gpuyard.compat.gpustack.errors import OperationError, translating_errors
from gpuyard.compat.gpustack.vendors import NAMES
from gpuyard.hardware.detection import read_host
from gpuyard.model.units import parse_ranges

__all__ = [
    "Device",
    "DeviceMemoryStatusEnum",
    "Devices",
    "ManufacturerEnum",
    "Topology",
    "available_backends",
    "available_manufacturers",
    "backend_to_manufacturer",
    "detect_backend",
    "detect_devices",
    "expand_mig_devices",
    "filter_devices_by_manufacturer",
    "get_devices_topologies",
    "group_devices_by_manufacturer",
    "manufacturer_to_backend",
    "reduce_devices_distances",
    "str_range_to_list",
    "supported_list",
    "supported_manufacturers",
]


class _Look:
    """One look at the host."""

    def __init__(self, *, usage: bool = False, links: bool = False) -> None:
        with translating_errors():
            self._settings, self._usage = settings.current(), usage
            self.inventory = read_host(self._settings, links=links, slow_readings=usage or links)

    @cached_property
    def _allowed(self) -> list[ManufacturerEnum]:
        forced = envs.read("DETECT")
        return [each for each in available_manufacturers() if forced in ("Auto", each)]

    def manufacturers(self, only: ManufacturerEnum | None = None) -> list[ManufacturerEnum]:
        present = {card.vendor for card in self.inventory.devices}
        return [each for each in self._allowed if each in present and only in (None, each)]

    def devices(self, fast: bool, only: ManufacturerEnum | None) -> Devices:
        for state in self.inventory.vendors:
            if state.state == "broken" and state.vendor in self._allowed:
                if envs.read("DETECT") == state.vendor:
                    raise OperationError(f"{state.vendor}: {state.reason}")
                envs.warn_once(f"{state.vendor} devices are left out: {state.reason}")
        root = (self._settings.sysroot or "").rstrip("/")
        return [
            device
            for vendor in self.manufacturers(only)[: 1 if fast else None]
            for device in translation.devices_of(self.inventory, vendor, root, usage=self._usage)
        ]


class Detector:
    def __init__(self, manufacturer: ManufacturerEnum) -> None:
        self.manufacturer = manufacturer

    @property
    def name(self) -> str:
        return str(self.manufacturer)

    @property
    def backend(self) -> str:
        return manufacturer_to_backend(self.manufacturer)

    def is_supported(self) -> bool:
        return self.manufacturer in supported_manufacturers()

    def detect(self, usage: bool = True) -> Devices | None:
        return detect_devices(manufacturer=self.manufacturer, usage=usage) or None

    def detect_info(self) -> Devices | None:
        return self.detect(usage=False)

    def detect_usage(self, devices: Devices | None = None) -> Devices | None:
        """Refresh `devices` and their instances in place, matched by UUID."""
        fresh = self.detect()
        if devices is None:
            return fresh
        by_uuid = {each["uuid"]: each for each in _with_instances(fresh or [])}
        for each in _with_instances(devices):
            if now := by_uuid.get(each["uuid"]):
                each.update({name: now[name] for name in (*USAGE_FIELDS, "memory_status")})
        return devices

    def get_topology(self, devices: Devices | None = None) -> Topology | None:
        return next(iter(get_devices_topologies(devices, manufacturer=self.manufacturer)), None)


def _with_instances(devices: Devices) -> Iterator[dict[str, object]]:
    for device in devices:
        yield vars(device)
        yield from (device.appendix or {}).get("mig_devices", ())


def available_manufacturers() -> list[ManufacturerEnum]:
    return list(map(ManufacturerEnum, NAMES))


def available_backends() -> list[str]:
    return [names.backend for names in NAMES.values()]


def supported_manufacturers() -> list[ManufacturerEnum]:
    return _Look().manufacturers()


def supported_list() -> list[Detector]:
    return list(map(Detector, supported_manufacturers()))


def manufacturer_to_backend(manufacturer: ManufacturerEnum) -> str:
    return NAMES[manufacturer].backend if manufacturer in NAMES else "unknown"


def backend_to_manufacturer(backend: str) -> ManufacturerEnum:
    return ManufacturerEnum(next((x for x in NAMES if NAMES[x].backend == backend), "unknown"))


def detect_backend(
    fast: bool = True, manufacturer: ManufacturerEnum | None = None
) -> str | list[str]:
    backends = list(map(manufacturer_to_backend, _Look().manufacturers(manufacturer)))
    if manufacturer:
        return "".join(backends)
    return backends[0] if fast and backends else backends


def detect_devices(
    fast: bool = True, manufacturer: ManufacturerEnum | None = None, usage: bool = True
) -> Devices:
    """Return the host's devices. `fast` gives only those of the first vendor that has any."""
    return _Look(usage=usage).devices(fast, manufacturer)


def get_devices_topologies(
    devices: Devices | None = None, fast: bool = True, manufacturer: ManufacturerEnum | None = None
) -> list[Topology]:
    look = _Look(links=True)
    groups = group_devices_by_manufacturer(devices or look.devices(fast, manufacturer))
    return [translation.topology_of(look.inventory, group) for group in groups.values()]


def group_devices_by_manufacturer(devices: Devices | None) -> dict[ManufacturerEnum, Devices]:
    makers = dict.fromkeys(device.manufacturer for device in devices or ())
    return {each: filter_devices_by_manufacturer(devices, each) for each in makers}


def filter_devices_by_manufacturer(
    devices: Devices | None, manufacturer: ManufacturerEnum
) -> Devices:
    return [device for device in devices or () if device.manufacturer == manufacturer]


def expand_mig_devices(devices: Devices | None) -> Devices:
    """Replace each card by its MIG instances. A card that has none stays."""

    def instances(card: Device) -> Devices:
        listed = (card.appendix or {}).get("mig_devices") or ()
        return [Device(card.manufacturer, **fields) for fields in listed]

    return [device for card in devices or () for device in instances(card) or [card]]


def reduce_devices_distances(devices_distances: list[list[int]]) -> dict[int, list[int]]:
    """Return for each device the others, nearest first."""
    return {
        at: sorted((to for to in range(len(row)) if to != at), key=row.__getitem__)
        for at, row in enumerate(devices_distances)
    }


def str_range_to_list(str_range: str) -> list[int]:
    return sorted(set(parse_ranges(str_range.replace(" ", ""))))
