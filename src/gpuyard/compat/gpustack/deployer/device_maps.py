"""The deployers' methods that say what runtimes and frameworks call this host's devices.

They are for callers that build containers themselves. Workloads get their devices from gpuyard.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gpuyard.compat.gpustack import detector, envs, settings
from gpuyard.compat.gpustack.detector import Device, ManufacturerEnum

Values = list[str] | dict[str, str]


class _VendorDevices(NamedTuple):
    manufacturer: ManufacturerEnum
    cdi_kind: str
    backend_variables: list[str]
    by_index: dict[str, Device]


_UNKNOWN = {
    "UNKNOWN_RUNTIME_VISIBLE_DEVICES": _VendorDevices(
        ManufacturerEnum.UNKNOWN, "unknown.com/gpu", ["UNKNOWN_BACKEND_VISIBLE_DEVICES"], {}
    )
}


class DeviceMaps:
    """Lookups of devices. `runtime_env` is a runtime's variable, such as NVIDIA_VISIBLE_DEVICES."""

    @property
    def allowed_mig_devices(self) -> bool:
        """Whether a plan names a MIG card's instances, and not the card."""
        return True

    @property
    def allowed_runtime_uuid_values(self) -> bool:
        return True

    @property
    def allowed_backend_uuid_values(self) -> bool:
        return True

    @cached_property
    def _by_runtime_env(self) -> dict[str, _VendorDevices]:
        devices = detector.detect_devices(fast=False, usage=False)
        if self.allowed_mig_devices:
            devices = detector.expand_mig_devices(devices)
        found = {}
        for vendor, own in detector.group_devices_by_manufacturer(devices).items():
            key = settings.resource_keys()[vendor]
            kind, runtime_env, backend_variables = (
                envs.read(f"DEPLOY_RESOURCE_KEY_MAP_{name}").get(key)
                for name in ("CDI", "RUNTIME_VISIBLE_DEVICES", "BACKEND_VISIBLE_DEVICES")
            )
            if backend_variables:
                by_index = {str(device.index): device for device in own}
                listed = _VendorDevices(vendor, kind, backend_variables, by_index)
                found[runtime_env or backend_variables[0]] = listed
        return found or _UNKNOWN

    def _vendors(self, runtime_envs: list[str]) -> Iterator[_VendorDevices]:
        return (self._by_runtime_env[x] for x in runtime_envs if x in self._by_runtime_env)

    def get_runtime_envs(self) -> list[str]:
        return list(self._by_runtime_env)

    def get_manufacturer(self, runtime_env: str) -> ManufacturerEnum:
        vendor = self._by_runtime_env.get(runtime_env)
        return vendor.manufacturer if vendor else ManufacturerEnum.UNKNOWN

    def get_runtime_visible_devices(self, runtime_env: str, fmt: str = "plain") -> Values:
        """Return `map_runtime_visible_devices` of all the vendor's devices."""
        vendor = self._by_runtime_env.get(runtime_env)
        indexes = list(vendor.by_index) if vendor else []
        return self.map_runtime_visible_devices(runtime_env, indexes or ["all"], fmt)

    def map_runtime_visible_devices(
        self, runtime_env: str, resource_values: list[str], fmt: str = "plain"
    ) -> Values:
        """Return the variable's values ("plain"), CDI names ("cdi") or a pod's resource ("kdp")."""
        if not (vendor := self._by_runtime_env.get(runtime_env)):
            return []
        if fmt not in ("plain", "cdi"):
            return {f"{vendor.cdi_kind}.shared": str(len(resource_values))}
        values = list(resource_values)
        if (
            self.allowed_runtime_uuid_values
            and runtime_env in envs.read("DEPLOY_RUNTIME_VISIBLE_DEVICES_VALUE_UUID")
            and vendor.manufacturer != ManufacturerEnum.ASCEND
        ):
            values = [vendor.by_index[x].uuid if x in vendor.by_index else x for x in values]
        return values if fmt == "plain" else [f"{vendor.cdi_kind}={value}" for value in values]

    def map_backend_visible_devices(
        self, runtime_envs: list[str], resource_values: list[str]
    ) -> dict[str, str]:
        """Return the variables that narrow a container which can open every device."""
        counted_from_zero = envs.read("DEPLOY_BACKEND_VISIBLE_DEVICES_VALUE_ALIGNMENT")
        found = {}
        for vendor in self._vendors(runtime_envs):
            places = {index: str(at) for at, index in enumerate(vendor.by_index)}
            instances = {
                index: device.uuid
                for index, device in vendor.by_index.items()
                if (device.appendix or {}).get("sliced")
            }
            for name in vendor.backend_variables:
                renamed = places if name in counted_from_zero else instances
                found[name] = ",".join(renamed.get(value, value) for value in resource_values)
        return found

    def count_requested_devices(self, runtime_envs: list[str], resource_values: list[str]) -> int:
        if resource_values != ["all"]:
            return len(resource_values)
        return sum(len(self.get_runtime_visible_devices(name)) for name in runtime_envs)

    def map_visible_devices_ordering(self, runtime_envs: list[str]) -> dict[str, str]:
        has_nvidia = ManufacturerEnum.NVIDIA in map(self.get_manufacturer, runtime_envs)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if has_nvidia else {}

    def map_visible_devices_affinities(
        self, runtime_envs: list[str], resource_values: list[str]
    ) -> dict[str, str]:
        """Return an engine's `cpuset_cpus` and `cpuset_mems`, as far as the settings ask."""
        binds_memory = envs.read("DEPLOY_NUMA_AFFINITY")
        if not (binds_memory or envs.read("DEPLOY_CPU_AFFINITY")):
            return {}
        named = [
            device
            for vendor in self._vendors(runtime_envs)
            for index, device in vendor.by_index.items()
            if index in resource_values
        ]
        topologies = detector.get_devices_topologies(named) if named else []
        near = {
            "cpuset_cpus": {x for each in topologies for x in each.devices_cpu_affinities if x},
            "cpuset_mems": {x for each in topologies for x in each.devices_numa_affinities if x},
        }
        if not binds_memory:
            del near["cpuset_mems"]
        return {key: ",".join(sorted(values)) for key, values in near.items() if values}
