"""Device nodes that a container asks for by path. GPUs' nodes come only with a grant."""

import os
import stat
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuyard.hardware.libraries import real_path
from gpuyard.hardware.vendors import Vendor, Vendors
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.parts import DeviceNode, parse_device_node

_DRM_FOLDER = "/dev/dri"


def vendors_of_node(path: str, vendors: Vendors) -> list[str]:
    """Return the vendors whose driver has a node of that name."""
    return [row.name for row in vendors.values() if _is_node_of(path, row)]


def _is_node_of(path: str, vendor: Vendor) -> bool:
    row = vendor.injection
    patterns = [*row.shared_nodes, *row.optional_nodes, *row.optional_own_nodes, row.node or ""]
    patterns += [row.paravirtual.node] if row.paravirtual else []
    starts = (each.partition("{")[0].partition("*")[0] for each in patterns)
    prefixes = (*vendor.node_prefixes, *(x for x in starts if x and not x.startswith(_DRM_FOLDER)))
    return path.startswith(prefixes) and not path.startswith(row.auxiliary_nodes)


def is_gpu_node(path: str, vendors: Vendors) -> bool:
    return f"{path}/".startswith(f"{_DRM_FOLDER}/") or bool(vendors_of_node(path, vendors))


def extra_nodes(texts: Iterable[str], sysroot: str | None, vendors: Vendors) -> list[DeviceNode]:
    """Return the nodes to give, by their paths under the sysroot.

    Folders are expanded and links followed here, since an engine that did so would find GPUs.
    """
    root, found = (sysroot or "").rstrip("/"), {}
    for at, text in enumerate(texts):
        asked = parse_device_node(text, field := f"device_nodes[{at}]")
        if is_gpu_node(asked.host_path, vendors):
            continue
        if not (nodes := list(_nodes_at(asked, root))):
            problem = f"{quote(asked.host_path)} is no device node on this host"
            raise InvalidField(field, problem, "Load its driver, or leave it out.")
        for node in nodes:
            if not is_gpu_node(node.host_path.removeprefix(root), vendors):
                found[node.path] = node
    return list(found.values())


def _nodes_at(asked: DeviceNode, root: str) -> Iterator[DeviceNode]:
    top = real_path(root, asked.host_path)
    inner = (f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)
    for path in (top, *sorted(inner)):
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            continue
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            yield replace(asked, host_path=path, path=asked.path + path.removeprefix(top))
