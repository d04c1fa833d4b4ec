"""gpustack-runtime's `deployer.cdi`, on the specs of `gpuyard cdi generate`."""

import json
from pathlib import Path
from typing import Any, Literal

from gpuyard.access import cdi, loader_cache
from gpuyard.access.host_files import HostFiles
from gpuyard.compat.gpustack import settings
from gpuyard.compat.gpustack.detector import (
    Device,
    ManufacturerEnum,
    available_backends,
    available_manufacturers,
    supported_manufacturers,
)
from gpuyard.compat.gpustack.errors import translating_errors
from gpuyard.hardware.detection import read_host
from gpuyard.hardware.vendors import Injection, vendors_of
from gpuyard.system.sysfs import read_text

__all__ = [
    "Config",
    "available_backends",
    "available_manufacturers",
    "dump_config",
    "generate_config",
    "manufacturer_to_cdi_kind",
    "manufacturer_to_runtime_env",
    "supported_manufacturers",
]
Format = Literal["yaml", "json"]


class Config(dict[str, Any]):
    """A spec as plain data."""

    kind = property(lambda spec: spec["kind"])
    devices = property(lambda spec: spec["devices"])
    cdi_version = property(lambda spec: spec["cdiVersion"])
    container_edits = property(lambda spec: spec.get("containerEdits"))
    annotations = property(lambda spec: spec.get("annotations"))

    def stringify(self, _format: Format = "yaml") -> str:
        import yaml

        text = json.dumps(self, indent=2)
        return text if _format == "json" else yaml.safe_dump(json.loads(text), sort_keys=False)


def _injection(manufacturer: ManufacturerEnum) -> Injection | None:
    with translating_errors():
        row = vendors_of(settings.current().vendors).get(manufacturer)
    return row.injection if row else None


def manufacturer_to_cdi_kind(manufacturer: ManufacturerEnum) -> str | None:
    return row.cdi_kind if (row := _injection(manufacturer)) else None


def manufacturer_to_runtime_env(manufacturer: ManufacturerEnum) -> str | None:
    return row.runtime_variable if (row := _injection(manufacturer)) else None


def _spec(manufacturer: ManufacturerEnum, helper: str | None = None) -> Config | None:
    with translating_errors():
        given = settings.current()
        inventory = read_host(given, links=False, slow_readings=False)
        rows = {
            name: row for name, row in vendors_of(given.vendors).items() if name == manufacturer
        }
        specs = cdi.generate(inventory, HostFiles(inventory, given.sysroot, rows), helper)
    return Config(specs[0]) if specs else None


def generate_config(device: Device) -> Config | None:
    if spec := _spec(device.manufacturer):
        own = [each for each in spec.devices if each["name"] in (str(device.index), device.uuid)]
        return Config(spec, devices=[*own, own[0] | {"name": "all"}]) if own else None
    return None


def dump_config(
    manufacturer: ManufacturerEnum, output: Path | None = None, _format: Format = "yaml"
) -> tuple[str | None, str | None]:
    """Return the CDI spec's text, and its file in `output` if that had to be written."""
    # The host's runtime runs the hook, and may not have a container's folder at the same path.
    with translating_errors():
        has_hosts_paths = not settings.current().mirror
    helper = loader_cache.hook_path([str(output)]) if output and has_hosts_paths else None
    if not (spec := _spec(manufacturer, helper)):
        return None, None
    if helper and "hooks" in spec.container_edits:
        loader_cache.install_hook(helper)
    text, name = spec.stringify(_format), f"{spec.kind.replace('/', '-')}.{_format}"
    if not output or read_text(path := f"{output}/{name}") == text.strip():
        return text, None
    draft = Path(f"{path}.new")  # An engine may read the folder at any moment.
    draft.write_text(text)
    draft.replace(path)
    return text, path
