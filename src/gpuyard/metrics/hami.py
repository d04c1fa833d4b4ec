"""The same facts under HAMi's names, labels and units, for dashboards that were made for it."""

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

from gpuyard.metrics.arrays import folded_workloads
from gpuyard.metrics.page import Family, Page
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import Grant, at_peak
from gpuyard.model.statuses import Status
from gpuyard.model.units import MIB

if TYPE_CHECKING:
    from gpuyard.backends.host.overview import Overview

# Each label's current name, and its legacy one.
Labels = dict[str, str]
_CARD = {
    "node": "nodeid",
    "device_uuid": "deviceuuid",
    "device_index": "deviceidx",
    "device_type": "devicetype",
}
_CORES = _CARD | {"device_cores": "devicecores"}
_OVERVIEW = _CORES | {"device_memory_limit": "devicememorylimit"}
_POD = {"namespace": "podnamespace", "pod": "podname", "device_uuid": "deviceuuid"}
_PLACED = _POD | {"node": "nodename", "container_index": "containeridx"}
_RUNNING = _POD | {"container": "ctrname", "vdevice_index": "vdeviceid"}
_QUOTA = {"namespace": "quotanamespace", "quota_name": "quotaName"}
# By current name, less its prefix: the legacy name, and the labels.
_METRICS: dict[str, tuple[str | None, Labels]] = {
    "gpu_memory_limit_bytes": ("GPUDeviceMemoryLimit", _CARD),
    "gpu_core_limit_ratio": ("GPUDeviceCoreLimit", _CARD),
    "gpu_memory_allocated_bytes": ("GPUDeviceMemoryAllocated", _CORES),
    "gpu_core_allocated_ratio": ("GPUDeviceCoreAllocated", _CARD),
    "gpu_shared_count": ("GPUDeviceSharedNum", _CARD),
    "node_gpu_overview": ("nodeGPUOverview", _OVERVIEW),
    "node_gpu_memory_allocated_ratio": ("nodeGPUMemoryPercentage", _CARD),
    "host_gpu_memory_used_bytes": ("HostGPUMemoryUsage", _CARD),
    "host_gpu_utilization_ratio": ("HostCoreUtilization", _CARD),
    "vgpu_memory_allocated_bytes": ("vGPUMemoryAllocated", _PLACED),
    "vgpu_core_allocated_ratio": ("vGPUCoreAllocated", _PLACED),
    "vgpu_memory_limit_bytes": ("vGPU_device_memory_limit_in_bytes", _RUNNING),
    "vgpu_memory_used_bytes": ("vGPU_device_memory_usage_in_bytes", _RUNNING),
    "container_device_memory_bytes": ("Device_memory_desc_of_container", _RUNNING),
    "container_device_utilization_ratio": ("Device_utilization_desc_of_container", _RUNNING),
    "resource_quota_used": ("QuotaUsed", _QUOTA | {"limit": "limit"}),
    "resource_quota_limit": (None, _QUOTA),
}
_HELP = "As HAMi reports it."


class Names:
    """A writer of samples under HAMi's `current` names, its `legacy` ones, or both."""

    def __init__(self, page: Page, generations: Collection[str]) -> None:
        self._page = page
        self._families: dict[str, list[Family]] = {name: [] for name in _METRICS}
        for name, (legacy, labels) in _METRICS.items():
            if "current" in generations:
                self._families[name].append(Family(f"hami_{name}", _HELP, (*labels, "zone")))
            if "legacy" in generations and legacy:
                self._families[name].append(Family(legacy, _HELP, (*labels.values(), "zone")))

    def add(self, facts: dict[str, str], **values: float | None) -> None:
        for name, value in values.items():
            labels = [facts[key] for key in _METRICS[name][1]]
            for family in self._families[name]:
                self._page.add(family, value, *labels, "vGPU")


def add_host(names: Names, node: str, inventory: Inventory | None, seen: "Overview | None") -> None:
    """Add a host's samples, with those of HAMi's scheduler, since not every mode has one."""
    for card in inventory.devices if inventory else ():
        names.add(
            _facts(node, card),
            gpu_memory_limit_bytes=card.memory_bytes,
            gpu_core_limit_ratio=100,
            host_gpu_memory_used_bytes=card.reading.memory_used_bytes,
            host_gpu_utilization_ratio=card.reading.utilization_percent,
        )
    if not seen:
        return
    sharers: Counter[str] = Counter()
    cores: Counter[str] = Counter()
    for status in folded_workloads(seen):
        _add_containers(names, node, status)
    for status in seen.workloads:
        for grant in at_peak(status.grants):
            sharers[grant.card_id] += 1
            cores[grant.card_id] += _cores(grant)
    for view in (view for view in seen.devices if view.device.id == view.card.id):
        card = view.card
        names.add(
            _facts(node, card),
            gpu_memory_allocated_bytes=view.booked_bytes,
            node_gpu_overview=view.booked_bytes,
            node_gpu_memory_allocated_ratio=(
                view.booked_bytes / card.memory_bytes if card.memory_bytes else None
            ),
            gpu_core_allocated_ratio=cores[card.id],
            gpu_shared_count=sharers[card.id],
        )


def _facts(node: str, card: Device) -> dict[str, str]:
    return {
        "node": node,
        "device_uuid": card.id,
        "device_index": str(card.index),
        "device_type": f"NVIDIA-{card.name}" if card.vendor == "nvidia" else card.name,
        "device_cores": "100",
        "device_memory_limit": str(card.memory_bytes // MIB) if card.memory_bytes else "",
    }


def _cores(grant: Grant) -> int:
    """Return a grant's compute as HAMi counts it, where 0 is a share with no limit."""
    return 100 if grant.whole and grant.device_id == grant.card_id else grant.compute_percent or 0


def _add_containers(names: Names, node: str, status: Status) -> None:
    for position, container in enumerate(dict.fromkeys(each.container for each in status.grants)):
        for index, grant in enumerate(g for g in status.grants if g.container == container):
            facts = {
                "node": node,
                "namespace": status.namespace,
                "pod": status.name,
                "container": container,
                "container_index": str(position),
                "vdevice_index": str(index),
                "device_uuid": grant.device_id,
            }
            names.add(
                facts,
                vgpu_memory_allocated_bytes=grant.memory_bytes,
                vgpu_core_allocated_ratio=_cores(grant),
                vgpu_memory_limit_bytes=grant.memory_bytes,
                vgpu_memory_used_bytes=grant.memory_used_bytes,
                container_device_memory_bytes=grant.memory_used_bytes,
                container_device_utilization_ratio=grant.compute_used_percent,
            )
