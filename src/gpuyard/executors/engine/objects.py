"""Making and removing a workload's containers and volumes."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuyard.access.loader_cache import CACHE_PATH, CacheUpdate
from gpuyard.clients.engine.api import Api, Query, Stream, filters, unless_refused
from gpuyard.clients.engine.dialects import DIALECTS
from gpuyard.executors.engine import loader_cache, volume
from gpuyard.executors.engine.failures import explain, is_about_a_port
from gpuyard.executors.engine.group import ID_LABEL, PAUSE, ContainerGroup, EngineContainer, suffix
from gpuyard.executors.engine.plan import EnginePlan
from gpuyard.model.errors import EngineError

T = TypeVar("T")
_GONE = 404
_REMOVE = {"force": 1, "v": 1}


def _volume_exists(api: Api, name: str) -> bool:
    with unless_refused():
        api.call("GET", f"/volumes/{name}")
        return True
    return False


def with_new_volumes(plan: EnginePlan) -> EnginePlan:
    mounts = (m for r in plan.requests.values() for m in r["HostConfig"].get("Mounts", ()))
    named = {mount["Source"] for mount in mounts if mount["Type"] == "volume"} - {plan.volume_name}
    new = tuple(name for name in sorted(named) if not _volume_exists(plan.group.api, name))
    return replace(plan, group=replace(plan.group, new_volumes=new))


def create(plan: EnginePlan) -> ContainerGroup:
    """Create every container before any starts, so that a refusal comes before any work."""
    group = plan.group
    caches = _updated_caches(plan)
    place = _fill_volume(plan, caches) if plan.volume_items else ""

    def created(member: EngineContainer) -> EngineContainer:
        request = plan.requests[member.engine_name]
        mounts = [
            mount
            | {"Source": re.sub(rf"^{re.escape(volume.PLACE)}", lambda _: place, mount["Source"])}
            for mount in request["HostConfig"].get("Mounts", ())
        ]
        body = request | {"HostConfig": request["HostConfig"] | {"Mounts": mounts}}
        container_id = _create(group.api, member.engine_name, body, member.name)
        if member.name in caches:
            loader_cache.copy_into(group.api, container_id, body, caches[member.name])
        return replace(member, id=container_id)

    pause = group.pause and created(group.pause)
    return replace(group, pause=pause, members=tuple(map(created, group.members)))


def _create(api: Api, engine_name: str, body: dict[str, Any], name: str) -> str:
    try:
        return str(api.call("POST", "/containers/create", {"name": engine_name}, body)["Id"])
    except EngineError as error:
        raise explain(error, _title(name)) from None


def _updated_caches(plan: EnginePlan) -> dict[str, dict[str, bytes]]:
    """Return the loader's files with the driver in them, by container and path."""
    api, name = plan.group.api, f"loader-cache{suffix(plan.group.id)}"
    by_source: dict[tuple[str, CacheUpdate], dict[str, bytes]] = {}
    caches = {}
    for member in (each for each in plan.group.members if each.name in plan.cache_updates):
        source = member.image, plan.cache_updates[member.name]
        if source not in by_source:
            request = loader_cache.updater_request(*source, plan.labels)
            updater = _create(api, name, request, member.name)
            try:
                by_source[source] = loader_cache.run_updater(api, updater)
            except EngineError as error:
                raise explain(error, _title(member.name)) from None
            api.call("DELETE", f"/containers/{updater}", _REMOVE)
        caches[member.name] = by_source[source]
    return caches


def _fill_volume(plan: EnginePlan, caches: Mapping[str, Mapping[str, bytes]]) -> str:
    """Create the volume, fill it through a container that never starts, and return its path."""
    api, group = plan.group.api, plan.group
    made = api.call(
        "POST", "/volumes/create", None, {"Name": plan.volume_name, "Labels": plan.labels}
    )
    mount = {"Type": "volume", "Source": plan.volume_name, "Target": volume.MOUNT_PATH}
    body = {
        "Image": group.main.image,
        "Entrypoint": ["none"],
        "User": "0:0",
        "Labels": plan.labels,
        "HostConfig": {"Mounts": [mount], "NetworkMode": "none"},
    }
    loader = _create(api, f"loader{suffix(group.id)}", body, group.main.name)
    contents = {
        volume.cache_bind(name).item.name: files.get(CACHE_PATH, b"")
        for name, files in caches.items()
    }
    if volume.HELPER.item in plan.volume_items:
        contents[volume.HELPER.item.name] = volume.read_helper()
    archive = volume.archive(plan.volume_items, contents)
    api.call("PUT", f"/containers/{loader}/archive", {"path": volume.MOUNT_PATH}, archive)
    api.call("DELETE", f"/containers/{loader}", _REMOVE)
    return str(made["Mountpoint"])


def start(group: ContainerGroup, member: EngineContainer) -> None:
    _starting(group, member, lambda api: api.call("POST", f"{member.path}/start"))


def attach(group: ContainerGroup, *, stdin: bool) -> Stream:
    """Attach to the main container before its start. Podman does half of the starting for it."""
    main, query = group.main, {"stream": 1, "stdout": 1, "stderr": 1, "stdin": int(stdin)}
    return _starting(group, main, lambda api: api.open("POST", f"{main.path}/attach", query))


def _starting(group: ContainerGroup, member: EngineContainer, request: Callable[[Api], T]) -> T:
    retries = DIALECTS[group.engine].port_retries
    while True:
        try:
            return request(group.api)
        except EngineError as error:
            if not (retries and is_about_a_port(error.cause)):
                raise explain(error, _title(member.name)) from None
        retries -= 1
        group.api.call("GET", "/info")


def _title(name: str) -> str:
    return "the workload" if name == PAUSE else f"container {name}"


def listed(api: Api, workload_id: str, known_ids: Iterable[str]) -> list[dict[str, Any]]:
    """List the workload's containers. The label is not enough, since a committed image keeps it."""
    found = api.call("GET", "/containers/json", {"all": 1, **_labelled(workload_id)})
    return [
        container
        for container in found or ()
        if container["Id"] in known_ids
        or any(name.endswith(suffix(workload_id)) for name in container.get("Names") or ())
    ]


def _labelled(workload_id: str) -> dict[str, object]:
    return filters(label=[f"{ID_LABEL}={workload_id}"])


def remove(group: ContainerGroup) -> None:
    """Remove its containers and volumes. Safe to repeat, and after a start that was cut short."""
    api = group.api
    found = listed(api, group.id, [member.id for member in group.everyone])
    # Podman keeps a container whose namespaces another has joined.
    for container in sorted(found, key=lambda each: PAUSE in each["Labels"].values()):
        path = f"/containers/{container['Id']}"
        with unless_refused():  # Podman would otherwise wait out the grace period.
            api.call("POST", f"{path}/kill")
        _delete(api, path, _REMOVE)
    for each in api.call("GET", "/volumes", _labelled(group.id)).get("Volumes") or ():
        _delete(api, f"/volumes/{each['Name']}")
    for name in group.new_volumes:
        with unless_refused():  # Someone else has begun to use it.
            api.call("DELETE", f"/volumes/{name}")


def _delete(api: Api, path: str, query: Query = None) -> None:
    try:
        api.call("DELETE", path, query)
    except EngineError as error:
        if error.status != _GONE and "already in progress" not in error.cause:
            raise
