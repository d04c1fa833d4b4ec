"""A /dev/shm for GPU pods. The runtime's has 64 MiB, in which NCCL and DataLoaders fail."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from gpuyard.cluster.scheduler.patches import Asked, Patch, appending

_PATH, _VOLUME = "/dev/shm", "gpuyard-shm"


class _Named(Struct, rename="camel"):
    name: str = ""
    mount_path: str = ""


class _Mounting(Struct, rename="camel"):
    volume_mounts: list[_Named] | None = None


class _Storage(Struct, rename="camel"):
    containers: list[_Mounting] = []
    init_containers: list[_Mounting] = []
    volumes: list[_Named] | None = None
    host_ipc: bool = field(default=False, name="hostIPC")


class _Pod(Struct):
    spec: _Storage = field(default_factory=_Storage)


def shared_memory(asked: Asked) -> Iterator[Patch]:
    """Give every container the volume, since they all shared the one that it replaces."""
    spec = msgspec.json.decode(asked.object, type=_Pod).spec
    groups = {"containers": spec.containers, "initContainers": spec.init_containers}
    mounts = {
        f"/spec/{group}/{at}/volumeMounts": container.volume_mounts or []
        for group, containers in groups.items()
        for at, container in enumerate(containers)
    }
    paths = {mount.mount_path.rstrip("/") for each in mounts.values() for mount in each}
    is_name_taken = any(volume.name == _VOLUME for volume in spec.volumes or ())
    if spec.host_ipc or paths & {_PATH, "/dev"} or is_name_taken:
        return
    volume = {"name": _VOLUME, "emptyDir": {"medium": "Memory"}}
    yield appending("/spec/volumes", volume, is_first=not spec.volumes)
    for path, given in mounts.items():
        yield appending(path, {"name": _VOLUME, "mountPath": _PATH}, is_first=not given)
