"""Telling a container's dynamic loader of the mounted driver, through gpuyard's helper.

Triton and `ctypes.util.find_library` ask `ldconfig -p`, which lists only what the cache has.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath

from msgspec import Struct

from gpuyard.access.shares import NATIVE_FOLDER
from gpuyard.hardware.libraries import SYSTEM_FOLDERS

CACHE_PATH = "/etc/ld.so.cache"
# As in native/loader_cache.h.
COMPAT_CONFIG_PATH = "/etc/ld.so.conf.d/00-gpuyard-compat.conf"
HELPER_SOURCE = f"{NATIVE_FOLDER}/helper"
HOOK_NAME = "gpuyard-helper"


class CacheUpdate(Struct, frozen=True, kw_only=True):
    library_names: tuple[str, ...]
    driver_version: str
    # Where an image may have a newer driver library. Empty if these cards cannot use one.
    compat_folder: str = ""

    def arguments(self, mode: str) -> list[str]:
        """Return the helper's. `mode` is `here` inside the container, or `hook` on the host."""
        places = SYSTEM_FOLDERS[0], self.compat_folder
        return ["register-driver", mode, *places, self.driver_version, *self.library_names]


def hook_path(folders: Iterable[str]) -> str | None:
    """Choose where the helper goes for runtimes to run it. None if no folder is fit.

    Root runs it, so nobody else may be able to replace it. And /run often forbids programs.
    """
    if not os.path.exists(HELPER_SOURCE):
        return None
    fit = (folder for folder in map(os.path.abspath, folders) if _can_hold_a_hook(folder))
    return next((f"{folder}/{HOOK_NAME}" for folder in fit), None)


def _can_hold_a_hook(folder: str) -> bool:
    names = PurePath(folder), PurePath(os.path.realpath(folder))
    existing = [path for name in names for path in (name, *name.parents) if os.path.exists(path)]
    for found in map(os.stat, existing):
        is_open = found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX
        if is_open or found.st_uid not in (0, os.geteuid()):
            return False
    return os.access(existing[0], os.W_OK) and not os.statvfs(existing[0]).f_flag & os.ST_NOEXEC


def install_hook(path: str) -> None:
    """Copy the helper there, so that a spec outlasts the Python environment that wrote it."""
    with open(HELPER_SOURCE, "rb") as file:
        write_if_changed(path, file.read(), 0o755)


def write_if_changed(path: str, data: bytes, mode: int) -> None:
    """Replace the file in one step, so that an engine never sees half of it."""
    with suppress(OSError):
        found = os.lstat(path)
        if (found.st_uid, found.st_mode) == (os.geteuid(), stat.S_IFREG | mode):
            with open(path, "rb") as old:
                if old.read() == data:
                    return
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft, "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
