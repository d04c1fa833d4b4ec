"""What a path of our own container is called outside it."""

import os
import re
from collections.abc import Iterable

from msgspec import Struct

from gpuyard.model.errors import InvalidField, quote
from gpuyard.system.sysfs import read_text


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))


class KernelMount(Struct, frozen=True):
    """A line of mountinfo. `root` is the mounted folder's path in its own file system."""

    device: str
    root: str
    path: str
    options: str


def kernel_mounts() -> list[KernelMount]:
    found = []
    for line in (read_text("/proc/self/mountinfo") or "").split("\n"):
        words = [re.sub(r"\\([0-7]{3})", lambda x: chr(int(x[1], 8)), w) for w in line.split(" ")]
        if len(words) >= 10:
            found.append(KernelMount(words[2], words[3], words[4], words[-1]))
    return found


def mount_under(path: str, mounts: Iterable[KernelMount]) -> KernelMount | None:
    """Return the mount that holds the path. Of several at one place, the last covers the others."""
    holding = [each for each in mounts if is_within(path, each.path)]
    return max(reversed(holding), key=lambda each: len(each.path), default=None)


class OwnMount(Struct, frozen=True, kw_only=True):
    """A mount of our container. Without a host path or a volume, no other can mount it."""

    path: str
    host_path: str | None = None
    # An engine's volume, or a pod's claim.
    volume: str | None = None
    subpath: str = ""
    read_only: bool = False


class Paths(Struct, frozen=True, kw_only=True):
    mounts: tuple[OwnMount, ...]
    # Folders that are the host's as they are written, unless a mount says otherwise.
    host_folders: tuple[str, ...] = ()

    def outside(self, path: str) -> OwnMount | None:
        """Return where the path is outside the container, as if that very path had been mounted."""
        real = os.path.realpath(path)
        holding = [(os.path.realpath(each.path), each) for each in self.mounts]
        holding = [pair for pair in holding if is_within(real, pair[0])]
        if not holding:
            is_hosts = any(is_within(os.path.normpath(path), x) for x in self.host_folders)
            return OwnMount(path=path, host_path=path) if is_hosts else None
        top, mount = max(holding, key=lambda pair: len(pair[0]))
        return OwnMount(
            path=real,
            host_path=mount.host_path and moved(real, top, mount.host_path),
            volume=mount.volume,
            subpath=moved(real, top, f"/{mount.subpath}").lstrip("/"),
            read_only=mount.read_only,
        )

    def on_host(self, path: str) -> str | None:
        found = self.outside(path)
        return found.host_path if found else None

    def inside(self, host_path: str) -> str | None:
        for mount in self.mounts:
            if mount.host_path and is_within(host_path, mount.host_path):
                return moved(host_path, mount.host_path, mount.path)
        return None


def out_of_reach(field: str, path: str) -> InvalidField:
    return InvalidField(
        field,
        f"{quote(path)} is on no mount of gpuyard's own container that a workload can share",
        "Mount it there. If it is the host's own path, add it to mirror_host_paths.",
    )


def injected_from(path: str, mounts: Iterable[KernelMount]) -> str | None:
    """Return the host's name for what a vendor's runtime or CDI mounted, which no engine lists."""
    real = os.path.realpath(path)
    mount = mount_under(real, mounts)
    if mount is None or mount.path == "/":
        return None
    # One ends in the other where the host has /usr apart, or its root in a subvolume.
    is_same = mount.path.endswith(mount.root.rstrip("/")) or mount.root.endswith(mount.path)
    return real if is_same else moved(real, mount.path, mount.root)
