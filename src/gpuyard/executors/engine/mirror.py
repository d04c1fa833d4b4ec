"""What the workloads of Docker and Podman take from our own container."""

import grp
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.edits import Edits
from gpuyard.access.injection import no_runtime_devices
from gpuyard.access.shares import Share
from gpuyard.clients.engine.api import BRIEF_PING_SECONDS, Api, unless_refused
from gpuyard.clients.engine.discovery import Engine
from gpuyard.executors.engine import own_container
from gpuyard.executors.engine.own_container import Json
from gpuyard.executors.engine.plan import EnginePlan, Target
from gpuyard.executors.mirror.paths import (
    OwnMount,
    Paths,
    injected_from,
    is_within,
    kernel_mounts,
    out_of_reach,
)
from gpuyard.executors.mirror.rules import Rules
from gpuyard.hardware.vendors import vendors_of
from gpuyard.inputs.settings import Settings
from gpuyard.model.containers import Container
from gpuyard.model.errors import CannotStart, GpuyardError, InvalidField, quote
from gpuyard.model.parts import Mount
from gpuyard.model.workloads import Workload

_PLAIN_RUNTIMES = ("runc", "crun", "io.containerd.runc.v2")


class Mirror(Struct, frozen=True, kw_only=True):
    """What workloads inherit from gpuyard's own container, kept in the spec for a later start."""

    paths: Paths
    # The host's name for each of our device nodes.
    nodes: dict[str, str]
    runtime: str | None
    env: dict[str, str]
    mounts: list[Json]
    devices: list[Json]
    groups: list[str]
    # By what is not inherited: why.
    withheld: dict[str, str]


def mirror_of(settings: Settings, engine: Engine, found: Json | None = None) -> Mirror:
    api = Api(engine.address)
    found = found or own_container.find(api, settings.mirror_name)
    config, paths = (
        found["HostConfig"],
        own_container.paths_of(found, settings.mirror_host_paths),
    )
    rules, withheld = Rules(settings, paths, _socket_path(engine.address)), {}

    def passes(title: str, why: str) -> bool:
        if why:
            withheld[title] = why
        return not why

    def mount_obstacle(mount: OwnMount) -> str:
        if not mount.host_path:
            return "only gpuyard's own container has it"
        if set(engine.dialect.unsafe_in_mounts) & set(mount.path + mount.host_path):
            return f"{engine.dialect.title} cannot mount a path with such characters"
        return rules.mount(mount)

    runtime = config.get("Runtime") if config.get("Runtime") in engine.runtimes else None
    env = {k: v for k, v in _given_env(api, found) if passes(f"variable {k}", rules.variable(k, v))}
    if runtime and runtime not in _PLAIN_RUNTIMES:
        # Also for vendors whose cards we cannot see, or an image could ask it for all of them.
        env |= no_runtime_devices(vendors_of(settings.vendors).values())
    nodes = {each["PathInContainer"]: each for each in config.get("Devices") or ()}
    spreading = {x["Destination"]: x.get("Propagation") or "" for x in found.get("Mounts") or ()}
    for field in ("DeviceRequests", "DeviceCgroupRules", "Privileged", "CapAdd"):
        passes(field, "a workload has only what it asks for" if config.get(field) else "")
    groups = {name: _group_number(name) for name in config.get("GroupAdd") or ()}
    return Mirror(
        paths=paths,
        nodes={path: each["PathOnHost"] for path, each in nodes.items()},
        runtime=runtime,
        env=env,
        mounts=[
            _mount_request(each, spreading.get(each.path, ""))
            for each in paths.mounts
            if passes(f"mount {each.path}", mount_obstacle(each))
        ],
        devices=[
            each | {"CgroupPermissions": each.get("CgroupPermissions") or "rw"}
            for path, each in nodes.items()
            if passes(f"device {path}", rules.device(path, each["PathOnHost"]))
        ],
        groups=[
            x for name, x in groups.items() if passes(f"group {name}", "" if x else "no number")
        ],
        withheld=withheld,
    )


def _socket_path(address: str) -> str | None:
    return address.removeprefix("unix://") if address.startswith("unix://") else None


def _given_env(api: Api, found: Json) -> Iterator[tuple[str, str]]:
    """Yield the variables that our container was given. Its image's own suit only that image."""
    built_in = None
    with unless_refused():
        built_in = api.call("GET", f"/images/{found['Image']}/json")["Config"].get("Env")
    for text in found["Config"].get("Env") or ():
        name, has_value, value = text.partition("=")
        if has_value and text not in (built_in or ()):
            yield name, value


def _group_number(name: str) -> str:
    """Return the group's number, since another image may lack the name."""
    with suppress(KeyError):
        return name if name.isdecimal() else str(grp.getgrnam(name).gr_gid)
    return ""


def _mount_request(mount: OwnMount, propagation: str) -> Json:
    request = {
        "Type": "volume" if mount.volume else "bind",
        "Source": mount.volume or mount.host_path,
        "Target": mount.path,
        "ReadOnly": mount.read_only,
    }
    # It sees what the host mounts there later, but mounts nothing on the host.
    follows = propagation.endswith(("shared", "slave")) and not mount.volume
    return request | ({"BindOptions": {"Propagation": "rslave"}} if follows else {})


def prepared(settings: Settings, workload: Workload, target: Target) -> tuple[Workload, Target]:
    """Return the workload with the host's paths, and the target with what it inherits."""
    mirror, injection = mirror_of(settings, target.engine), target.injection
    if not (settings.cdi_folders or settings.sysroot):
        seen = filter(None, map(mirror.paths.inside, injection.cdi_folders))
        injection = replace(injection, cdi_folders=tuple(seen))

    def translated(container: Container) -> Container:
        field = workload.field_of(container.name)
        mounts = [
            _on_host(each, mirror.paths, f"{field}.mounts[{at}].host_path")
            for at, each in enumerate(container.mounts)
        ]
        return replace(container, mounts=tuple(mounts))

    workload = replace(
        workload,
        containers=list(map(translated, workload.containers)),
        init_containers=list(map(translated, workload.init_containers)),
    )
    return workload, replace(target, injection=injection, mirror=msgspec.to_builtins(mirror))


def _on_host(mount: Mount, paths: Paths, field: str) -> Mount:
    if not mount.host_path:
        return mount
    path = os.path.normpath(os.path.join(mount.host_path, mount.subpath or ""))
    found = paths.outside(path)
    if not (found and found.host_path):
        raise out_of_reach(field, path)
    if replace(paths, host_folders=()).outside(path):
        try:
            with suppress(PermissionError):
                os.stat(path)
        except OSError:
            raise InvalidField(field, f"{quote(path)} does not exist", "Create it.") from None
    read_only = mount.read_only or found.read_only
    return replace(mount, host_path=found.host_path, subpath=None, read_only=read_only)


def limiter_obstacle(target: Target, share: Share) -> str:
    paths = msgspec.convert(target.mirror, Mirror).paths
    for folder in map(paths.on_host, (share.folder, share.neighbours)):
        if folder is None:
            return "the state folder is on no mount of gpuyard's own container"
        if set(target.engine.dialect.unsafe_in_mounts) & set(folder):
            return f"{target.engine.dialect.title} cannot mount the state folder's path on the host"
    return ""


def mirrored(plan: EnginePlan, target: Target, edits: Mapping[str, Edits]) -> EnginePlan:
    """Return the plan with the host's names for our own files, and with what it inherits."""
    mirror, requests = msgspec.convert(target.mirror, Mirror), dict(plan.requests)
    for member in plan.group.members:
        request = requests[member.engine_name]
        config = _with_host_paths(request["HostConfig"], edits[member.name], mirror)
        own_names = {text.partition("=")[0] for text in request["Env"]}
        env = [f"{name}={value}" for name, value in mirror.env.items() if name not in own_names]
        requests[member.engine_name] = request | {
            "Env": [*env, *request["Env"]],
            "HostConfig": _inheriting(config, mirror),
        }
    address = address_on_host(mirror.paths, target.engine.address)
    return replace(plan, requests=requests, host_address=address)


def _with_host_paths(config: Json, edits: Edits, mirror: Mirror) -> Json:
    ours = dict(edits.mounts)
    for part in edits.share.mounts() if edits.share else ():
        ours |= part
    kernel = kernel_mounts() if edits.mounts else []

    def file_on_host(path: str) -> str:
        return mirror.paths.on_host(path) or injected_from(path, kernel) or _refuse(path)

    def is_images_own(mount: Json) -> bool:
        """Return whether the image has this file, as CUDA images have some of the driver's."""
        source = mount["Source"]
        is_config = ours.get(mount["Target"]) == source and source.endswith((".json", ".icd"))
        return is_config and not (mirror.paths.on_host(source) or injected_from(source, kernel))

    def node_on_host(path: str) -> str:
        found = mirror.nodes.get(path) or mirror.paths.on_host(path)
        # A runtime, CDI and --privileged all keep a node's name.
        return found or (path if is_within(path, "/dev") else _refuse(path))

    return config | {
        "Mounts": [
            x | {"Source": file_on_host(x["Source"])} if ours.get(x["Target"]) == x["Source"] else x
            for x in config.get("Mounts", ())
            if not is_images_own(x)
        ],
        "Devices": [
            each | {"PathOnHost": node_on_host(each["PathOnHost"])}
            for each in config.get("Devices", ())
        ],
    }


def _refuse(path: str) -> str:
    raise CannotStart(
        f"the driver's {path} is in gpuyard's own container, where the engine cannot reach it",
        "Mount the host's / at /host there, and set GPUYARD_SYSROOT=/host.",
    )


def _inheriting(config: Json, mirror: Mirror) -> Json:
    taken = [each["Target"] for each in config["Mounts"]]
    taken += [*config.get("Tmpfs", ()), *(text.split(":")[1] for text in config.get("Binds", ()))]
    if config.get("ShmSize"):
        taken.append("/dev/shm")
    mounts = [x for x in mirror.mounts if not any(is_within(x["Target"], path) for path in taken)]
    nodes = {each["PathInContainer"]: each for each in (*mirror.devices, *config["Devices"])}
    changed = {
        "Mounts": [*mounts, *config["Mounts"]],
        "Devices": list(nodes.values()),
        "GroupAdd": list(dict.fromkeys([*config.get("GroupAdd", ()), *mirror.groups])),
        "Runtime": config.get("Runtime") or mirror.runtime,
    }
    return {key: value for key, value in (config | changed).items() if value or key not in changed}


def address_on_host(paths: Paths, address: str) -> str:
    """Return the host's name for the socket. It may have another engine under our name for it."""
    path = _socket_path(address)
    found = path and paths.on_host(path)
    return f"unix://{found}" if found else address


def addresses_by_hosts(settings: Settings, addresses: Sequence[str]) -> dict[str, str]:
    """Return our engines' addresses, by what the ledger calls them."""
    for address in addresses:
        with suppress(GpuyardError):
            (api := Api(address)).ping(BRIEF_PING_SECONDS)
            paths = own_container.paths_of(own_container.find(api, settings.mirror_name), ())
            return {address_on_host(paths, each): each for each in addresses}
    return {}
