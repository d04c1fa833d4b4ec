"""From a workload and its edits to the requests that an engine gets. Nothing here does I/O."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.edits import Edits
from gpuyard.access.injection import NO_RUNTIME_DEVICES, ContainerEdits, InjectionMethod
from gpuyard.access.loader_cache import CACHE_PATH, CacheUpdate
from gpuyard.access.shares import Share, with_libraries
from gpuyard.clients.engine.discovery import Engine
from gpuyard.executors.containers import SCRIPT_PATH, other_runtime
from gpuyard.executors.engine import volume
from gpuyard.executors.engine.group import (
    HELPER_PATH,
    ID_LABEL,
    LASTING_LABEL,
    PAUSE,
    ContainerGroup,
    EngineContainer,
    suffix,
)
from gpuyard.model.containers import Container, parse_restart
from gpuyard.model.names import OWN_LABEL_PREFIX, split
from gpuyard.model.parts import parse_millicores, parse_ports, parse_security_option, parse_ulimit
from gpuyard.model.requests import Role
from gpuyard.model.units import format_ranges, parse_bytes
from gpuyard.model.workloads import Workload

Json = dict[str, Any]
# An engine's own "always" would bring a stopped container back, with no booking.
_POLICIES = {"no": "no", "on-failure": "on-failure", "always": "unless-stopped"}
# Any other was an administrator's choice, and is left alone.
_FILE_LOG_DRIVERS = ("", "none", "json-file", "k8s-file")
_LONGEST_HOST_NAME = 63
_TMPFS_OPTIONS = "exec,mode=1777"


class Target(Struct, frozen=True, kw_only=True):
    """An engine, and the submitter's choices for it, kept for a workload that starts later."""

    engine: Engine
    injection: InjectionMethod = msgspec.field(name="means")
    bind_address: str = ""
    log_bytes: int
    # Of /dev/shm, where the workload gives no size. 0 leaves it to the engine.
    default_shm_bytes: int = 0
    stdin: bool = False
    tty: bool = False
    # What workloads take from gpuyard's own container, as `mirror.py` stores it.
    mirror: Json | None = None


class Identity(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    grace_seconds: float
    env: dict[str, str] = {}

    @property
    def labels(self) -> dict[str, str]:
        return {ID_LABEL: self.id, f"{OWN_LABEL_PREFIX}name": self.name}

    @property
    def plain_name(self) -> str:
        """Its name without a task's brackets, which no container or host may have."""
        return self.name.replace("[", "-").removesuffix("]")

    def engine_name(self, part: str) -> str:
        return f"{self.plain_name.replace('/', '.')}-{part}{suffix(self.id)}"


class EnginePlan(Struct, frozen=True, kw_only=True):
    group: ContainerGroup
    # The body of each create request, by the container's name in the engine.
    requests: dict[str, Json]
    volume_name: str
    volume_items: tuple[volume.Item, ...]
    labels: dict[str, str]
    # By container. Their files must exist before it does.
    shares: dict[str, Share] = {}
    # By container: what its loader has to learn of the mounted driver.
    cache_updates: dict[str, CacheUpdate] = {}
    # By container: why this host cannot give it the limiter.
    obstacles: dict[str, str] = {}
    # The host's name for the engine, where gpuyard has it under another.
    host_address: str | None = None
    # Missing folders of the host that are mounted, and that are to be made as this user.
    folders_to_make: tuple[str, ...] = ()
    # Whether a foreground run passes its stdin on, and gives it a terminal.
    stdin: bool = False
    tty: bool = False

    def describe(self) -> Json:
        main = self.requests[self.group.main.engine_name]
        return {
            "command": (*main.get("Entrypoint", ()), *main.get("Cmd", ())),
            "working_dir": main.get("WorkingDir", ""),
            "env": dict(text.split("=", 1) for text in main["Env"]),
            "engine": self.group.address,
            "containers": self.requests,
        }


def plan(
    workload: Workload, who: Identity, target: Target, edits: Mapping[str, ContainerEdits]
) -> EnginePlan:
    members, requests, caches = [], {}, []
    updates = {name: each.cache_update for name, each in edits.items() if each.cache_update}
    for field, container, role in workload.members():
        member = _member(container, role, workload, who, target, field.startswith("init_"))
        members.append(member)
        requests[member.engine_name] = _merged(
            _common(member, workload, who, target),
            _process(container, member, workload, target),
            _limits(container),
            _mounts(container, workload),
            _devices(_without_covered(edits[container.name], container), target.engine),
            {"Env": _env(_variables(container, edits[container.name]), who)},
        )
        if container.name in updates and _needs_mounted_cache(container):
            caches.append(cache := volume.cache_bind(container.name))
            mounted = {"HostConfig": {"Mounts": [_from_volume(cache)]}}
            requests[member.engine_name] = _merged(requests[member.engine_name], mounted)
    pause = None
    if len(members) > 1:
        lasts = any(each.restart != "no" for each in members if each.role == "main")
        pause = EngineContainer(
            name=PAUSE,
            role="sidecar",
            image=workload.main.image or "",
            engine_name=who.engine_name(PAUSE),
            restart="always" if lasts else "no",
        )
        joined = _joining(workload, pause)
        requests = {name: _merged(request, joined) for name, request in requests.items()}
        requests = {pause.engine_name: _pause(pause, workload, who, target)} | requests
    name, items = who.engine_name("_files"), volume.items_of(workload, with_helper=bool(pause))
    items += tuple(cache.item for cache in caches)
    owner = (pause or members[0]).engine_name
    # Also mounted whole, or the engine would count it as unused and prune it.
    whole = {"Type": "volume", "Source": name, "Target": volume.MOUNT_PATH, "ReadOnly": True}
    mounted = {"HostConfig": {"Mounts": [whole] if items else []}}
    requests[owner] = _merged(requests[owner], _namespaces(workload, who, target), mounted)
    engine = target.engine
    return EnginePlan(
        group=ContainerGroup(
            id=who.id,
            engine=engine.name,
            address=engine.address,
            members=tuple(members),
            pause=pause,
        ),
        requests=requests,
        volume_name=name,
        volume_items=items,
        labels=who.labels,
        shares={name: each.share for name, each in edits.items() if each.share},
        cache_updates=updates,
    )


def _needs_mounted_cache(container: Container) -> bool:
    """Return whether its root is read-only, so takes no copy, and /etc is not the user's own."""
    own_paths = {each.path for each in container.mounts} | {each.path for each in container.files}
    return container.read_only_root and not own_paths & {"/etc", CACHE_PATH}


def _merged(*parts: Json) -> Json:
    """Merge mappings and join lists. What is empty is left to the engine."""
    result: Json = {}
    for key, value in (item for part in parts for item in part.items()):
        if key == "HostConfig":
            result[key] = _merged(result.get(key, {}), value)
        elif isinstance(value, list) and value:
            result[key] = [*result.get(key, ()), *value]
        elif value or (value == 0 and value is not False):
            result[key] = value
    return result


def _member(
    container: Container,
    role: Role,
    workload: Workload,
    who: Identity,
    target: Target,
    awaited: bool,
) -> EngineContainer:
    default = {"init": "no", "sidecar": "always", "main": workload.restart}[role]
    restart, most_restarts = parse_restart(container.restart or default)
    return EngineContainer(
        name=container.name,
        role=role,
        image=container.image or "",
        engine_name=who.engine_name(container.name),
        awaited=awaited,
        restart=restart,
        most_restarts=most_restarts,
        readiness=container.readiness,
        liveness=container.liveness,
        tty=target.tty and container is workload.main,
    )


def _variables(container: Container, edits: Edits) -> dict[str, str]:
    env = edits.env_with(container.env)
    return env | with_libraries(
        env, edits.share.variables(in_container=True) if edits.share else {}
    )


def _env(variables: Mapping[str, str], who: Identity) -> list[str]:
    return [f"{name}={value}" for name, value in {**variables, **who.env}.items()]


def _common(member: EngineContainer, workload: Workload, who: Identity, target: Target) -> Json:
    files = target.engine.dialect.log_files
    rotation = {"max-size": str(max(target.log_bytes // files, 1)), "max-file": str(files)}
    keeps_files = target.engine.log_driver in _FILE_LOG_DRIVERS
    own = {f"{OWN_LABEL_PREFIX}container": member.name}
    if member.restart != "no":
        own[LASTING_LABEL] = member.restart
    return {
        "Image": member.image,
        "Labels": {**workload.labels, **who.labels, **own},
        # An image's own check would mean something else on each engine.
        "Healthcheck": {"Test": ["NONE"]},
        "StopTimeout": math.ceil(who.grace_seconds),
        "HostConfig": {
            "RestartPolicy": {
                "Name": _POLICIES[member.restart],
                "MaximumRetryCount": member.most_restarts,
            },
            "Runtime": other_runtime(workload),
            "LogConfig": keeps_files and {"Type": "json-file", "Config": rotation},
            **target.engine.dialect.host_config,
        },
    }


def _process(
    container: Container, member: EngineContainer, workload: Workload, target: Target
) -> Json:
    account = container.user or workload.user, container.group or workload.group
    has_stdin = target.stdin and container is workload.main
    options = (parse_security_option(text, "") for text in container.security_options)
    return {
        "Entrypoint": list(container.program(SCRIPT_PATH)),
        "Cmd": list(container.args),
        "WorkingDir": container.working_dir,
        "User": ":".join(filter(None, account)),
        "Tty": member.tty,
        **dict.fromkeys(("OpenStdin", "AttachStdin", "StdinOnce"), has_stdin),
        "HostConfig": {
            "GroupAdd": [*workload.extra_groups, *container.extra_groups],
            "ReadonlyRootfs": container.read_only_root,
            "Tmpfs": _tmpfs(container),
            "Init": container.init,
            "SecurityOpt": [f"{name}={value}" for name, value in options],
            "CapAdd": [name.upper() for name in container.cap_add],
            "CapDrop": [name.upper() for name in container.cap_drop],
            "Privileged": container.privileged,
        },
    }


def _tmpfs(container: Container) -> dict[str, str]:
    """Return each one's mount options. /tmp stays writable under a read-only root."""
    found = {}
    if container.read_only_root and all(mount.path != "/tmp" for mount in container.mounts):
        found["/tmp"] = _TMPFS_OPTIONS
    for mount in (each for each in container.mounts if each.tmpfs):
        size = mount.size and f"size={parse_bytes(mount.size, 'size')}"
        options = _TMPFS_OPTIONS, size, "ro" if mount.read_only else None
        found[mount.path] = ",".join(filter(None, options))
    return found


def _limits(container: Container) -> Json:
    memory_bytes = container.memory and parse_bytes(container.memory, "memory")
    ulimits = {name: parse_ulimit(name, text) for name, text in container.ulimits.items()}
    return {
        "HostConfig": {
            "NanoCpus": container.cpus and parse_millicores(container.cpus) * 1_000_000,
            "Memory": memory_bytes,
            "MemorySwap": memory_bytes,
            "Ulimits": [{"Name": k, "Soft": v[0], "Hard": v[1]} for k, v in ulimits.items()],
        }
    }


def _bind(source: str, path: str, read_only: bool = True) -> Json:
    return {"Type": "bind", "Source": source, "Target": path, "ReadOnly": read_only}


def _from_volume(bind: volume.Bind) -> Json:
    return _bind(f"{volume.PLACE}/{bind.item.name}", bind.path, bind.read_only)


def _mounts(container: Container, workload: Workload) -> Json:
    mounts = {bind.path: _from_volume(bind) for bind in volume.binds_of(container, workload)}
    binds = []
    for mount in (each for each in container.mounts if not (each.volume or each.tmpfs)):
        source = "/".join(filter(None, [mount.host_path, mount.subpath]))
        if mount.relabel or mount.create:  # Only this older form can ask for either.
            options = "z," * mount.relabel + ("ro" if mount.read_only else "rw")
            binds.append(f"{source}:{mount.path}:{options}")
            continue
        mounts[mount.path] = _bind(source, mount.path, mount.read_only)
        if mount.engine_volume:
            mounts[mount.path] |= {"Type": "volume", "Source": mount.engine_volume}
    return {"HostConfig": {"Mounts": list(mounts.values()), "Binds": binds}}


def _without_covered(edits: ContainerEdits, container: Container) -> ContainerEdits:
    """Drop the driver's files where the user mounts their own, such as a Vulkan ICD.

    Libraries stay inside a mounted folder, since nothing would run without them.
    """
    own_paths = [each.path for each in container.mounts] + [each.path for each in container.files]
    own_folders = tuple(f"{path}/" for path in own_paths)
    mounts = {
        path: source
        for path, source in edits.mounts.items()
        if path not in own_paths and (".so" in path or not path.startswith(own_folders))
    }
    return replace(edits, mounts=mounts)


def _devices(edits: ContainerEdits, engine: Engine) -> Json:
    nodes = [
        {"PathOnHost": source, "PathInContainer": path, "CgroupPermissions": "rw"}
        for path, source in edits.nodes.items()
    ]
    nodes += [
        {"PathOnHost": x.host_path, "PathInContainer": x.path, "CgroupPermissions": x.permissions}
        for x in edits.extra_nodes
        if x.path not in edits.nodes
    ]
    names = list(edits.cdi_devices)
    read_only, writable = edits.share.mounts() if edits.share else ({}, {})
    mounts = [_bind(source, path) for path, source in (edits.mounts | read_only).items()]
    mounts += [_bind(source, path, read_only=False) for path, source in writable.items()]
    annotation = edits.groups and engine.rootless and engine.dialect.keep_groups_annotation
    return {
        "HostConfig": {
            "Devices": nodes,
            "DeviceRequests": names and [{"Driver": "cdi", "DeviceIDs": names}],
            "Mounts": mounts,
            "GroupAdd": [] if annotation else [str(group) for group in edits.groups],
            "Annotations": annotation and {annotation: "1"},
            "Runtime": edits.runtime,
            "CpusetCpus": format_ranges(edits.cpus),
            "CpusetMems": format_ranges(edits.memory_nodes),
        }
    }


def _pause(pause: EngineContainer, workload: Workload, who: Identity, target: Target) -> Json:
    """Return the pause container's request.

    It runs the helper in an image that is needed anyway.
    """
    return _merged(
        _common(pause, workload, who, target),
        {
            "Entrypoint": [HELPER_PATH, "hold"],
            "Env": _env(NO_RUNTIME_DEVICES, who),
            "WorkingDir": "/",
            "User": "65534:65534",
            "StopSignal": "SIGTERM",
            "HostConfig": {
                "IpcMode": "shareable",
                "Mounts": [_from_volume(volume.HELPER)],
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges"],
            },
        },
    )


def _namespaces(workload: Workload, who: Identity, target: Target) -> Json:
    """Return the network and IPC fields, for the container that owns those namespaces."""
    bindings: dict[str, list[Json]] = {}
    for _, container, _ in () if workload.host_network else workload.members():
        for port in (each for text in container.ports for each in parse_ports(text, "ports")):
            bindings.setdefault(f"{port.container_port}/{port.protocol}", []).append(
                {
                    "HostIp": port.address or target.bind_address,
                    "HostPort": str(port.host_port or ""),
                }
            )
    name, network = split(who.plain_name)[1][-_LONGEST_HOST_NAME:], workload.network
    shm_bytes = target.default_shm_bytes
    if workload.shm_size:
        shm_bytes = parse_bytes(workload.shm_size, "shm_size")
    # The container's own name has a suffix, and its neighbours will ask for the workload's.
    endpoints = {} if network in (None, "none") else {network: {"Aliases": [name]}}
    return {
        "Hostname": not workload.host_network and name,
        "NetworkingConfig": endpoints and {"EndpointsConfig": endpoints},
        "ExposedPorts": {key: {} for key in bindings},
        "HostConfig": {
            "PortBindings": bindings,
            "NetworkMode": "host" if workload.host_network else network,
            "IpcMode": workload.host_ipc and "host",
            "ShmSize": None if workload.host_ipc else shm_bytes or None,
            "Sysctls": dict(workload.sysctls),
        },
    }


def _joining(workload: Workload, pause: EngineContainer) -> Json:
    shared = f"container:{pause.engine_name}"
    return {
        "HostConfig": {
            "NetworkMode": "host" if workload.host_network else shared,
            "IpcMode": "host" if workload.host_ipc else shared,
            "PidMode": workload.share_pid and shared,
        }
    }
