"""Devices and topologies in gpustack-runtime's shape. Memory is in MiB."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any

from gpuyard.compat.gpustack.records import Record


class ManufacturerEnum(StrEnum):
    AMD = "amd"
    ASCEND = "ascend"
    CAMBRICON = "cambricon"
    HYGON = "hygon"
    ILUVATAR = "iluvatar"
    METAX = "metax"
    MTHREADS = "mthreads"
    NVIDIA = "nvidia"
    THEAD = "thead"
    UNKNOWN = "unknown"


class DeviceMemoryStatusEnum(StrEnum):
    HEALTHY = "healthy"
    UNHEALTHY = "unhealthy"
    UNKNOWN = "unknown"


class TopologyDistanceEnum(IntEnum):
    SELF = 0
    LINK = 5
    PIX = 10
    PXB = 20
    PHB = 30
    NODE = 40
    SYS = 50
    UNK = 100


@dataclass
class Device(Record):
    manufacturer: ManufacturerEnum = ManufacturerEnum.UNKNOWN
    index: int = 0
    name: str = ""
    uuid: str = ""
    driver_version: str | None = None
    runtime_version: str | None = None
    runtime_version_original: str | None = None
    compute_capability: str | None = None
    cores: int | None = None
    cores_utilization: int | float | None = 0
    memory: int = 0
    memory_used: int = 0
    memory_utilization: float = 0
    memory_status: DeviceMemoryStatusEnum = DeviceMemoryStatusEnum.UNKNOWN
    temperature: int | float | None = None
    power: int | float | None = None
    power_used: int | float | None = None
    appendix: dict[str, Any] | None = None


Devices = list[Device]
USAGE_FIELDS = "cores_utilization", "memory_used", "memory_utilization", "temperature", "power_used"
_LABELS = {each.value: each.name for each in TopologyDistanceEnum} | {0: "X", 100: "N/A"}


@dataclass
class Topology(Record):
    manufacturer: ManufacturerEnum
    devices_distances: list[list[int]]
    devices_cpu_affinities: list[str]
    devices_numa_affinities: list[str]
    appendices: list[dict[str, Any]]

    def __init__(self, manufacturer: ManufacturerEnum, devices_count: int) -> None:
        places = range(devices_count)
        self.manufacturer = manufacturer
        self.devices_distances = [[0 for _ in places] for _ in places]
        self.devices_cpu_affinities = ["" for _ in places]
        self.devices_numa_affinities = ["" for _ in places]
        self.appendices = [{} for _ in places]

    def stringify(self) -> list[list[str]]:
        """Return a row for each device: its distances, its CPUs and its NUMA node."""
        columns = self.devices_distances, self.devices_cpu_affinities, self.devices_numa_affinities
        return [
            [*(_LABELS.get(each, "N/A") for each in distances), cpus or "N/A", node or "N/A"]
            for distances, cpus, node in zip(*columns, strict=True)
        ]

    def get_affinities(
        self, device_indexes: list[int] | int, deduplicate: bool = True
    ) -> tuple[list[str], list[str]]:
        """Return the devices' CPUs and NUMA nodes. An empty list means every device."""
        given = [device_indexes] if isinstance(device_indexes, int) else device_indexes
        places = sorted(set(given or range(len(self.devices_distances))))

        def chosen(values: list[str]) -> list[str]:
            found = [values[at] for at in places]
            return list(dict.fromkeys(found)) if deduplicate else found

        return chosen(self.devices_cpu_affinities), chosen(self.devices_numa_affinities)
