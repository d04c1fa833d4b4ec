"""What the kubelet has given to whom."""

from collections.abc import Iterator

import grpc
from google.protobuf.message import DecodeError
from msgspec import Struct

from gpuyard.cluster.agent import checkpoint, wire

CDI_KIND = "gpuyard.io/grant"
_CALL_SECONDS = 3


class Folders(Struct, frozen=True, kw_only=True):
    """The host's folders that the agent uses. Its pod mounts each in place, but for the root."""

    host_root: str
    kubelet_root: str
    plugin_folder: str
    cdi_folder: str


class Assignment(Struct, frozen=True):
    pod_uid: str
    container: str
    resource: str
    ids: frozenset[str]
    # What our Allocate answered. None if another plugin did.
    cdi_name: str | None
    # The device nodes that another plugin answered.
    nodes: frozenset[str] = frozenset()


def assignments(folders: Folders) -> list[Assignment] | None:
    """List the checkpoint's assignments. None if it is missing, or has an unknown form."""
    if (data := checkpoint.read(folders.plugin_folder)) is None:
        return None
    try:
        return list(map(_assignment, data.pod_device_entries or ()))
    except (UnicodeError, DecodeError):
        return None


def _assignment(entry: checkpoint.Entry) -> Assignment:
    answer = wire.kind_of("Allocation").FromString(entry.alloc_resp or b"")
    own = (each.name for each in answer.cdi_devices if each.name.startswith(f"{CDI_KIND}="))
    ids = frozenset(each for ids in entry.ids_by_numa_node.values() for each in ids)
    nodes = frozenset(each.host_path for each in answer.nodes)
    return Assignment(
        entry.pod_uid, entry.container_name, entry.resource_name, ids, next(own, None), nodes
    )


def _ask(folders: Folders, method: str, reply: str) -> wire.Message | None:
    path, name = (
        f"{folders.kubelet_root}/pod-resources/kubelet.sock",
        f"/v1.PodResourcesLister/{method}",
    )
    try:
        return wire.call(path, name, wire.message("Empty"), reply, _CALL_SECONDS)
    except grpc.RpcError:
        return None


def _by_resource(devices: wire.Message) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for each in devices:
        found.setdefault(each.resource_name, set()).update(each.ids)
    return found


def allocatable(folders: Folders) -> dict[str, set[str]] | None:
    """Return the ids that the kubelet takes for healthy, by resource.

    None if it does not answer.
    """
    reply = _ask(folders, "GetAllocatableResources", "Allocatable")
    return None if reply is None else _by_resource(reply.devices)


def listed(folders: Folders) -> Iterator[tuple[str, str, str, frozenset[str]]]:
    """Yield namespace/pod, container, resource and ids from the pod-resources API.

    That omits init containers.
    """
    reply = _ask(folders, "List", "PodList")
    for pod in reply.pods if reply else ():
        for container in pod.containers:
            for resource, ids in _by_resource(container.devices).items():
                yield f"{pod.namespace}/{pod.name}", container.name, resource, frozenset(ids)
