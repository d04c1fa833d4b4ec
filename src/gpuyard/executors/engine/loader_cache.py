"""Giving a container a loader's cache that lists the mounted driver.

An engine's API has no hooks. So the helper updates the image's cache in a container of its own,
and the result is copied into the workload's container before that starts. It is not mounted,
since ldconfig could then not replace it, and installing any package would fail.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpuyard.access.injection import NO_RUNTIME_DEVICES
from gpuyard.access.loader_cache import CACHE_PATH, COMPAT_CONFIG_PATH, CacheUpdate
from gpuyard.clients.engine.api import Api
from gpuyard.executors.engine import volume

_HELPER = volume.Item(name=".gpuyard-helper", mode=0o555)


def updater_request(image: str, update: CacheUpdate, labels: Mapping[str, str]) -> dict[str, Any]:
    return {
        "Image": image,
        "Entrypoint": [f"/{_HELPER.name}"],
        "Cmd": update.arguments("here"),
        "Env": [f"{name}={value}" for name, value in NO_RUNTIME_DEVICES.items()],
        "User": "0:0",
        "WorkingDir": "/",
        "Labels": dict(labels),
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}},
    }


def run_updater(api: Api, container_id: str) -> dict[str, bytes]:
    """Run a container made from `updater_request`, and return the files that it has written."""
    from gpuyard.executors.engine.programs import open_in_container

    path = f"/containers/{container_id}"
    archive = volume.archive([_HELPER], {_HELPER.name: volume.read_helper()})
    api.call("PUT", f"{path}/archive", {"path": "/"}, archive)
    api.call("POST", f"{path}/start")
    api.call("POST", f"{path}/wait")
    files = {}
    for file_path in (CACHE_PATH, COMPAT_CONFIG_PATH):
        with suppress(FileNotFoundError), open_in_container(api, path, file_path) as (_, file):
            files[file_path] = file.read()
    return files


def copy_into(
    api: Api, container_id: str, request: Mapping[str, Any], files: Mapping[str, bytes]
) -> None:
    """Write the files into the container's own layer, and never into one of its mounts."""
    config = request["HostConfig"]
    if config.get("ReadonlyRootfs"):
        return  # Its plan mounts the cache.
    mounted = [mount["Target"] for mount in config.get("Mounts", ())]
    mounted += [*config.get("Tmpfs", ()), *(text.split(":")[1] for text in config.get("Binds", ()))]
    contents = {
        path.removeprefix("/"): data
        for path, data in files.items()
        if not any(f"{path}/".startswith(f"{target}/") for target in mounted)
    }
    if contents:
        archive = volume.archive([volume.Item(name=x, mode=0o644) for x in contents], contents)
        api.call("PUT", f"/containers/{container_id}/archive", {"path": "/"}, archive)
