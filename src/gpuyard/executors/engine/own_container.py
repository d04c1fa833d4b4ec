"""Finding, among an engine's containers, the one that we run in."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote as url_quote

from gpuyard.clients.engine.api import Api, unless_refused
from gpuyard.executors.mirror.paths import OwnMount, Paths, kernel_mounts, mount_under
from gpuyard.model.errors import NotFound, quote
from gpuyard.system.sysfs import read_text

Json = dict[str, Any]
# An engine keeps these in a folder that is named after the container.
_MADE_FOR_IT = ("/run/.containerenv", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf")


def find(api: Api, name: str | None) -> Json:
    """Return what the engine says of gpuyard's own container."""
    if name:
        if (found := _running(api, name)) is None:
            cause = f"mirror_name: no container {quote(name)} runs in the engine at {api.address}"
            raise NotFound(cause, "Give the name or id of the one that gpuyard runs in.")
        return found
    mounts = kernel_mounts()
    root = mount_under("/", mounts)
    layer = re.search(r"upperdir=([^,]+)", root.options if root else "")
    texts = [each.root for path in _MADE_FOR_IT for each in mounts if each.path == path]
    ids = re.findall("[0-9a-f]{64}", " ".join([read_text("/proc/self/cgroup") or "", *texts]))
    host_name = os.uname().nodename

    def candidates() -> Iterator[str]:
        yield from dict.fromkeys([*ids, host_name])
        if layer:
            yield from (each["Id"] for each in api.call("GET", "/containers/json") or ())

    for found in filter(None, (_running(api, each) for each in candidates())):
        # One that joined another's network has that one's name and files, but never its layer.
        its_layer = ((found.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
        if layer and its_layer:
            if its_layer.endswith(layer[1]):
                return found
        elif found["Id"] in ids or (len(host_name) >= 12 and found["Id"].startswith(host_name)):
            return found
    raise NotFound(
        f"mirror is on, but gpuyard is in none of the containers of the engine at {api.address}",
        "Name its container with GPUYARD_MIRROR_NAME, or turn mirror off.",
    )


def _running(api: Api, name: str) -> Json | None:
    with unless_refused():
        found: Json = api.call("GET", f"/containers/{url_quote(os.fsencode(name), safe='')}/json")
        return found if found["State"]["Running"] else None
    return None


def paths_of(found: Json, host_folders: tuple[str, ...]) -> Paths:
    mounts = [
        OwnMount(
            path=os.path.normpath(each["Destination"]),
            host_path=each.get("Source") or None if each["Type"] in ("bind", "volume") else None,
            volume=each.get("Name") if each["Type"] == "volume" else None,
            read_only=not each.get("RW", True),
        )
        for each in found.get("Mounts") or ()
    ]
    # Docker gives the whole volume as the source of a mount that has only a part of it.
    parts = {
        os.path.normpath(each["Target"]): (each.get("VolumeOptions") or {}).get("Subpath")
        for each in found["HostConfig"].get("Mounts") or ()
    }
    for at, each in enumerate(mounts):
        if each.host_path and (part := parts.get(each.path)):
            inner = os.path.join(each.host_path, part)
            mounts[at] = OwnMount(path=each.path, host_path=inner, read_only=each.read_only)
    mounts += [OwnMount(path=path) for path in found["HostConfig"].get("Tmpfs") or ()]
    return Paths(mounts=tuple(mounts), host_folders=host_folders)
