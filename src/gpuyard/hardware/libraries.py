"""The search for a vendor's library. It loads nothing, so an absent vendor costs nothing."""

import os
import re
from collections.abc import Iterable
from functools import cached_property

from gpuyard.hardware.vendors import Library

_TRIPLE = f"{os.uname().machine}-linux-gnu"
# Searched by the loader of Debian and of Red Hat, with no cache to update.
SYSTEM_FOLDERS = (f"/usr/lib/{_TRIPLE}", "/usr/lib64")
HOST_FOLDERS = (*SYSTEM_FOLDERS, f"/usr/lib/{_TRIPLE}/nvidia/current", "/usr/lib")
_MOST_LINKS = 40


def real_path(root: str, path: str) -> str:
    """Follow links as if `root` were `/`, and return the result under `root`.

    A host's absolute links, such as Debian's alternatives, would otherwise lead out of a sysroot.
    """
    if not root:
        return os.path.realpath(path)
    resolved, rest, link_count = "", path.split("/"), 0
    while rest:
        part = rest.pop(0)
        if part == "..":
            resolved = resolved.rpartition("/")[0]
        elif part not in ("", "."):
            step = f"{root}{resolved}/{part}"
            if link_count < _MOST_LINKS and os.path.islink(step):
                target, link_count = os.readlink(step), link_count + 1
                resolved = "" if target.startswith("/") else resolved
                rest[:0] = target.removeprefix(f"{root}/").split("/")
            else:
                resolved += f"/{part}"
    return root + resolved


class Finder:
    """A library search for one detection.

    It covers `root`, where a pod has the host's libraries.
    """

    def __init__(self, root: str) -> None:
        self._root = root

    def find(self, library: Library) -> str | None:
        """Return a name that the loader knows, or else a full path."""
        folders = self._usual(library.folders)
        if not library.skips_loader_path:
            if known := next(filter(self._is_on_loader_path, library.names), None):
                return known
            if self._root:
                folders += [self._root + folder for folder in self.host_folders(library)]
        paths = (f"{folder}/{name}" for folder in folders for name in library.names)
        return next(filter(_exists, map(self._inside_root, paths)), None)

    def host_folders(self, library: Library) -> list[str]:
        """Return each folder that the library may be loaded from, as the host names it."""
        given = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        folders = [x.removeprefix(self._root) for x in given if x.startswith(f"{self._root}/")]
        cache = self._host_loader_cache if self._root else self._loader_cache
        for name in library.names:
            pattern = rb"\0(/[^\0]*)/%s(?=\0)" % re.escape(os.fsencode(name))
            folders += map(os.fsdecode, re.findall(pattern, cache))
        folders += [path for each in library.folders if (path := _expanded(each)).startswith("/")]
        return list(dict.fromkeys([*folders, *HOST_FOLDERS]))

    def _inside_root(self, path: str) -> str:
        """Leave a path as it is unless a link on it leads out of the root."""
        if not (self._root and path.startswith(f"{self._root}/")):
            return path
        real = real_path(self._root, path.removeprefix(self._root))
        return real if _exists(real) and real != os.path.realpath(path) else path

    def folders_needed(self, library: Library) -> list[str]:
        return list(filter(_exists, self._usual((*library.folders, *library.needs_folders))))

    def _usual(self, folders: Iterable[str]) -> list[str]:
        known = [path for each in folders if (path := _expanded(each)).startswith("/")]
        return [root + path for root in dict.fromkeys((self._root, "")) for path in known]

    def _is_on_loader_path(self, name: str) -> bool:
        given = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        return os.fsencode(f"/{name}\0") in self._loader_cache or any(
            _exists(f"{folder}/{name}") for folder in (*given, *SYSTEM_FOLDERS, "/usr/lib")
        )

    @cached_property
    def _loader_cache(self) -> bytes:
        return _read_loader_cache("")

    @cached_property
    def _host_loader_cache(self) -> bytes:
        return _read_loader_cache(self._root)


def _read_loader_cache(root: str) -> bytes:
    try:
        with open(f"{root}/etc/ld.so.cache", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _expanded(folder: str) -> str:
    """Expand a leading variable in a folder's path. Empty if that variable is not set."""
    if not folder.startswith("$"):
        return folder
    name, slash, rest = folder[1:].partition("/")
    value = os.environ.get(name.strip("{}"))
    return value + slash + rest if value else ""


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)
