"""The files of a driver that must match the kernel's, and their places in a container."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape, glob

from msgspec import Struct

from gpuyard.hardware.libraries import SYSTEM_FOLDERS, real_path
from gpuyard.hardware.vendors.rows import DriverFiles
from gpuyard.system.sysfs import list_names

_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/usr/sbin", "/bin")
_CONFIG_FOLDERS = ("/etc", "/usr/local/share", "/usr/share")
_ELF_32 = b"\x7fELF\x01"


class Installation(Struct, frozen=True, kw_only=True):
    # The host's path, under the sysroot, by the path in a container.
    mounts: dict[str, str] = {}
    # The names by which programs load its libraries, all in the first of `SYSTEM_FOLDERS`.
    library_names: tuple[str, ...] = ()


def find_installation(
    row: DriverFiles,
    version: str,
    root: str,
    searched: Sequence[str],
    *,
    required: str,
    any_version: bool = False,
) -> Installation:
    """Collect a driver's files from the searched folders. Empty if `required` is in none.

    `any_version` is for a folder that holds only the driver, under names without its version.
    """
    suffix = ".so.1" if any_version else f".so.{version}"
    folders = [each for each in searched if _libraries_in(root, each, [f"lib*{suffix}"])]
    patterns = ["lib*.so*"] if any_version else [f"lib*{suffix}", *row.other_libraries]
    files: dict[str, str] = {}
    for folder in reversed(folders):
        files |= _libraries_in(root, folder, patterns)
    if required + suffix not in files:
        return Installation()
    loadable = _loadable_names(files, row, root, folders)
    mounts = {f"{SYSTEM_FOLDERS[0]}/{name}": source for name, source in files.items()}
    for folder in SYSTEM_FOLDERS:
        mounts |= {f"{folder}/{name}": source for name, source in loadable.items()}
    for plugin_folder in row.plugin_folders:
        inner = [f"{folder}/{plugin_folder}" for folder in folders]
        plugins = {k: v for x in inner for k, v in _libraries_in(root, x, patterns).items()}
        for name, source in _loadable_names(plugins, row, root, inner).items():
            mounts |= {f"{folder}/{plugin_folder}/{name}": source for folder in SYSTEM_FOLDERS}
    mounts |= dict(_companions(row, version, root, folders))
    return Installation(mounts=dict(sorted(mounts.items())), library_names=tuple(sorted(loadable)))


def _libraries_in(root: str, folder: str, patterns: Sequence[str]) -> dict[str, str]:
    """Return the real file of each matching name, leaving out the driver's 32-bit copies."""
    names = list_names(real_path(root, folder))
    matching = (name for name in names if any(fnmatchcase(name, each) for each in patterns))
    sources = {name: real_path(root, f"{folder}/{name}") for name in matching}
    return {name: source for name, source in sources.items() if _is_native_file(source)}


def _is_native_file(path: str) -> bool:
    """Whether a file is there and not 32-bit. An unreadable one counts: the engine may mount it."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(_ELF_32)) != _ELF_32
    return os.path.isfile(path)


def _loadable_names(
    files: dict[str, str], row: DriverFiles, root: str, folders: Sequence[str]
) -> dict[str, str]:
    """Return each library under the names of its links, such as libcuda.so.1, or else its own."""
    stems = {_stem(name) for name in files}
    links = [
        (name, real_path(root, f"{folder}/{name}"))
        for folder in folders
        for name in list_names(real_path(root, folder))
        if _stem(name) in stems
    ]
    found: dict[str, str] = {}
    for file, source in files.items():
        names = [name for name, target in links if target == source and name != file]
        names += row.library_aliases.get(_stem(file), ())
        # A file whose only link is the linker's `.so` is loaded by its own name.
        if all(name.endswith(".so") for name in names):
            names.append(file)
        found |= dict.fromkeys(names, source)
    return found


def _stem(name: str) -> str:
    return re.split(r"\.so\b", name, maxsplit=1)[0]


def _companions(
    row: DriverFiles, version: str, root: str, folders: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield the programs, configuration files, firmware and sockets that the host has.

    An installation in a folder of its own, as on GKE, keeps them beside its libraries.
    """
    prefixes = [os.path.dirname(folder) for folder in folders]
    program_folders = (*_PROGRAM_FOLDERS, *folders, *(f"{prefix}/bin" for prefix in prefixes))
    wanted = {f"/usr/bin/{x}": [f"{f}/{x}" for f in program_folders] for x in row.programs}
    for place, names in row.configs.items():
        for name in names:
            wanted[f"{place}/{name}"] = [f"{x}/{name}" for x in (*_CONFIG_FOLDERS, *prefixes)]
    for pattern in row.host_files:
        folder, name = os.path.split(pattern.format(version=version))
        for path in glob(f"{escape(real_path(root, folder))}/{name}"):
            inside = f"{folder}/{os.path.basename(path)}"
            wanted[inside] = [inside]
    for inside, candidates in wanted.items():
        sources = (real_path(root, path) for path in candidates)
        if source := next(filter(os.path.exists, sources), None):
            yield inside, source
