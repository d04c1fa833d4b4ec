"""Container Device Interface specs: those that the host has, and our own."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from gpuyard.access.edits import Edits
from gpuyard.access.host_files import HostFiles
from gpuyard.access.loader_cache import HOOK_NAME, CacheUpdate, install_hook, write_if_changed
from gpuyard.access.selectors import instance_selector
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import CannotStart, GpuyardError
from gpuyard.system.sysfs import list_names

FOLDERS = ("/etc/cdi", "/var/run/cdi")
# The first with `hostPath` and with names that start with a digit.
_VERSION = "0.5.0"


class _Path(Struct, rename="camel"):
    path: str = ""
    host_path: str = ""


class _Edits(Struct, rename="camel"):
    device_nodes: list[_Path] | None = None
    mounts: list[_Path] | None = None
    hooks: list[_Path] | None = None


class _Device(Struct, rename="camel"):
    name: str | int
    container_edits: _Edits


class Spec(Struct, rename="camel"):
    kind: str
    devices: list[_Device]
    container_edits: _Edits | None = None

    @property
    def is_stale(self) -> bool:
        """Whether it names a library or a hook that is gone, as after a driver upgrade."""
        common = self.container_edits or _Edits()
        paths = [mount.host_path for mount in common.mounts or ()]
        paths += [hook.path for hook in common.hooks or () if hook.path.endswith(HOOK_NAME)]
        return not all(map(os.path.exists, paths))

    def host_paths(self) -> list[str]:
        """List the host's path of every node and mount that it names."""
        edits = (self.container_edits, *(entry.container_edits for entry in self.devices))
        named = (
            x for each in edits if each for x in (each.device_nodes or []) + (each.mounts or [])
        )
        return list(dict.fromkeys(each.host_path or each.path for each in named))


def spec_paths(folders: Iterable[str]) -> list[str]:
    paths = (f"{folder}/{name}" for folder in folders for name in sorted(list_names(folder)))
    return [path for path in paths if path.endswith((".json", ".yaml"))]


def read_spec(path: str) -> Spec | None:
    import yaml

    failures = OSError, UnicodeDecodeError, yaml.YAMLError, msgspec.DecodeError
    with suppress(*failures), open(path, "rb") as file:
        if path.endswith(".json"):
            return msgspec.json.decode(file.read(), type=Spec)
        return msgspec.convert(yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), Spec)
    return None


def read_specs(folders: Iterable[str], kind: str) -> Iterator[tuple[str, Spec]]:
    """Yield each spec of a kind with its path. Unreadable ones are skipped, as by engines."""
    for path in spec_paths(folders):
        if (spec := read_spec(path)) and spec.kind == kind:
            yield path, spec


def name_in(
    specs: Iterable[Spec], device: Device, inventory: Inventory, host: HostFiles
) -> str | None:
    """Name the entry that opens this device and no other. Its nodes decide, never an index."""
    own = set(host.node_names(device))
    peers = (each for each in inventory.walk() if each.vendor == device.vendor)
    foreign: set[str] = set()
    for peer in peers:
        with suppress(CannotStart):  # A lost card's nodes may have no name.
            foreign.update(set(host.node_names(peer)) - own)
    # Such partitions have their card's nodes, and differ only in the file that is mounted.
    folders = host.vendors[device.vendor].injection.config_folders
    configs = set(host.config_mounts(device).values())
    found = []
    for spec in specs:
        for entry in spec.devices:
            sources = (mount.host_path for mount in entry.container_edits.mounts or ())
            mounted = {x for x in sources if os.path.dirname(x).removeprefix(host.root) in folders}
            if mounted != configs:
                continue
            nodes = {node.path for node in entry.container_edits.device_nodes or ()}
            if not nodes & foreign and ((own and own <= nodes) or entry.name == device.id):
                found.append((entry.name != device.id, f"{spec.kind}={entry.name}"))
    return min(found)[1] if found else None


def _edits(nodes: Mapping[str, str]) -> dict[str, Any]:
    return {"deviceNodes": [{"path": path, "hostPath": source} for path, source in nodes.items()]}


def _mounts(sources: Mapping[str, str], access: str) -> list[dict[str, Any]]:
    options = [access, "nosuid", "nodev", "bind"]
    return [
        {"hostPath": s, "containerPath": path, "options": options} for path, s in sources.items()
    ]


def _hooks(update: CacheUpdate | None, helper: str | None) -> dict[str, Any]:
    if not (update and helper):
        return {}
    arguments = [HOOK_NAME, *update.arguments("hook")]
    return {"hooks": [{"hookName": "createContainer", "path": helper, "args": arguments}]}


def spec_of(
    edits: Edits, qualified_name: str, update: CacheUpdate | None = None, helper: str | None = None
) -> dict[str, Any]:
    """Build a spec whose one device has all a container's edits. `helper` is from `hook_path`."""
    kind, _, name = qualified_name.partition("=")
    read_only, writable = edits.share.mounts() if edits.share else ({}, {})
    # Older runtimes cannot add groups, so the container's own copy of a node is open to all.
    nodes = [each | {"fileMode": 0o666} for each in _edits(edits.nodes)["deviceNodes"]]
    own = {
        "env": [f"{variable}={value}" for variable, value in edits.env.items()],
        "deviceNodes": nodes,
        "mounts": _mounts(edits.mounts | read_only, "ro") + _mounts(writable, "rw"),
        **_hooks(update, helper),
    }
    return {
        "cdiVersion": _VERSION,
        "kind": kind,
        "devices": [{"name": name, "containerEdits": own}],
    }


def _nodes_if_usable(device: Device, host: HostFiles) -> dict[str, str]:
    try:
        return host.own_nodes(device)
    except CannotStart:
        if device.health != "unhealthy":
            raise
    return {}


def _partition_edits(device: Device, host: HostFiles) -> dict[str, Any]:
    env = [f"{name}={value}" for name, value in instance_selector(device, host.vendors).items()]
    both = {"env": env, "mounts": _mounts(host.config_mounts(device), "ro")}
    return {key: value for key, value in both.items() if value}


def generate(
    inventory: Inventory, host: HostFiles, helper: str | None = None
) -> list[dict[str, Any]]:
    """Build a spec per vendor, in which each device has its index and its id as names.

    `helper` is from `hook_path`. Without it, the loader's cache is left as the image has it.
    """
    specs = []
    for vendor in host.vendors.values():
        devices = [d for d in inventory.walk() if d.vendor == vendor.name and not d.partition_mode]
        nodes = {device.id: _nodes_if_usable(device, host) for device in devices}
        devices = [device for device in devices if nodes[device.id]]
        named = {
            name: _edits(nodes[device.id]) | _partition_edits(device, host)
            for device in devices
            for name in (str(device.index), device.id)
        }
        if not named:
            continue
        if together := [nodes[device.id] for device in devices if not device.serves_alone]:
            named["all"] = _edits({path: x for each in together for path, x in each.items()})
        row = vendor.injection
        env = [f"{row.runtime_variable}={row.runtime_none}"] if row.runtime_variable else []
        mounts, update = host.driver(devices)
        specs.append(
            {
                "cdiVersion": _VERSION,
                "kind": row.cdi_kind,
                "devices": [{"name": k, "containerEdits": v} for k, v in named.items()],
                "containerEdits": {
                    "env": env,
                    **_edits(host.shared_nodes(vendor.name)),
                    "mounts": _mounts(mounts, "ro"),
                    **_hooks(update, helper),
                },
            }
        )
    return specs


def write(spec: Mapping[str, Any], folder: str) -> str:
    """Give the path."""
    path = f"{folder}/gpuyard-{spec['kind'].replace('/', '-')}.json"
    for other, _ in read_specs([folder], spec["kind"]):
        if other != path:
            raise GpuyardError(
                f"{other} already defines {spec['kind']}, and engines would then use neither",
                "Remove it, or choose another folder with --output.",
            )
    try:
        save(spec, path)
    except OSError as error:
        remedy = "Run this with sudo, or choose another folder with --output."
        raise GpuyardError(f"cannot write {path}: {error.strerror}", remedy) from None
    return path


def save(spec: Mapping[str, Any], path: str) -> None:
    """Write the spec, after the helper that its hook names."""
    parts = spec.get("containerEdits", {}), *(each["containerEdits"] for each in spec["devices"])
    for hook in (hook for part in parts for hook in part.get("hooks", ())):
        if hook["path"].endswith(f"/{HOOK_NAME}"):
            install_hook(hook["path"])
    write_if_changed(path, msgspec.json.format(msgspec.json.encode(spec)) + b"\n", 0o644)
