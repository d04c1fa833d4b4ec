"""Admission: refuse what cannot mean anything, fill in the rest, and send the pod to us."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from gpuyard.backends.kubernetes.annotations import GRANT
from gpuyard.clients.kube.objects import Pod, quantity
from gpuyard.cluster import dialect, hami
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler.admission import ClusterView
from gpuyard.cluster.scheduler.quotas import least_charge
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.requests import Request

Patch = dict[str, object]
IGNORE_LABEL = "hami.io/webhook"
_TAKEN_OVER = ("", "default-scheduler", "hami-scheduler")
_HAMIS_OWN = (
    "hami.io/",
    "nvidia.com/vgpu-mode",
    *(
        f"{vendor.resources.type_filter.partition('/')[0]}/{word}-"
        for vendor in VENDORS.values()
        for word in ("use", "nouse")
    ),
)
_MOST_WARNINGS = 16
_SHM_PATH, _SHM_VOLUME = "/dev/shm", "gpuyard-shm"


class _Asked(Struct):
    uid: str
    operation: str = "CREATE"
    namespace: str = ""
    object: Raw = Raw(b"null")


class _Named(Struct, rename="camel"):
    name: str = ""
    mount_path: str = ""


class _Mounting(Struct, rename="camel"):
    volume_mounts: list[_Named] | None = None


class _Storage(Struct, rename="camel"):
    """The fields of a pod's spec that decide its /dev/shm."""

    containers: list[_Mounting] = []
    init_containers: list[_Mounting] = []
    volumes: list[_Named] | None = None
    host_ipc: bool = field(default=False, name="hostIPC")


class _StoredPod(Struct):
    spec: _Storage = field(default_factory=_Storage)


class Review(Struct):
    request: _Asked


def review(given: Review, config: Config, cluster: ClusterView) -> dict[str, Any]:
    response: dict[str, object] = {"uid": given.request.uid, "allowed": True}
    try:
        if given.request.operation == "CREATE":
            pod = msgspec.json.decode(given.request.object, type=Pod)
            pod.metadata.namespace = given.request.namespace or pod.metadata.namespace
            storage = msgspec.json.decode(given.request.object, type=_StoredPod).spec
            patches, warnings = _admit(pod, storage, config, cluster)
            response["warnings"] = [f"gpuyard: {each}" for each in warnings[:_MOST_WARNINGS]]
            if patches:
                response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patches)}
    except (GpuyardError, msgspec.DecodeError) as error:
        code = 403 if type(error) is GpuyardError else 400
        response |= {
            "allowed": False,
            "status": {"code": code, "message": str(error).replace("\n", ". ")},
        }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def _admit(
    pod: Pod, storage: _Storage, config: Config, cluster: ClusterView
) -> tuple[list[Patch], list[str]]:
    if pod.metadata.labels.get(IGNORE_LABEL) == "ignore":
        return [], []
    copied = [key for key in (GRANT, *hami.PLACED) if key in pod.metadata.annotations]
    patches: list[Patch] = [
        {"op": "remove", "path": f"/metadata/annotations/{_escaped(key)}"} for key in copied
    ]
    warnings = [f"{key} was removed, since only the scheduler writes it" for key in copied]
    wish = dialect.wish_of(pod, config)
    if not wish.requests:
        return patches, warnings
    has_share = any(each.needs_hardware or not each.whole for each in wish.requests)
    if pod.spec.scheduler_name not in (*_TAKEN_OVER, config.scheduler_name):
        if has_share:
            warnings.append("another scheduler grants no share: it gives whole cards, or none")
        return patches, warnings
    if pod.spec.node_name and has_share:
        remedy = "Use a nodeSelector on kubernetes.io/hostname."
        raise InvalidField("spec.nodeName", "skips the scheduler, which grants shares", remedy)
    if over := cluster.excess(pod, least_charge(wish.requests)):
        raise GpuyardError(over)
    if not pod.spec.node_name:
        patches.append({"op": "add", "path": "/spec/schedulerName", "value": config.scheduler_name})
    patches += [*_filled_in(pod, wish.requests, config), *_shared_memory(storage)]
    return patches, [*warnings, *_warnings(pod, config, copied)]


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _shared_memory(spec: _Storage) -> Iterator[Patch]:
    """Replace the runtime's /dev/shm of 64 MiB, in which NCCL and DataLoaders fail.

    Every container gets the volume, since they all shared the one that it replaces.
    """
    groups = {"containers": spec.containers, "initContainers": spec.init_containers}
    mounts = {
        f"/spec/{group}/{at}/volumeMounts": container.volume_mounts or []
        for group, containers in groups.items()
        for at, container in enumerate(containers)
    }
    paths = {mount.mount_path.rstrip("/") for each in mounts.values() for mount in each}
    is_name_taken = any(volume.name == _SHM_VOLUME for volume in spec.volumes or ())
    if spec.host_ipc or paths & {_SHM_PATH, "/dev"} or is_name_taken:
        return
    volume = {"name": _SHM_VOLUME, "emptyDir": {"medium": "Memory"}}
    yield _appending("/spec/volumes", volume, is_first=not spec.volumes)
    for path, given in mounts.items():
        yield _appending(path, {"name": _SHM_VOLUME, "mountPath": _SHM_PATH}, is_first=not given)


def _appending(path: str, item: object, *, is_first: bool) -> Patch:
    if is_first:
        return {"op": "add", "path": path, "value": [item]}
    return {"op": "add", "path": f"{path}/-", "value": item}


def _filled_in(pod: Pod, requests: Sequence[Request], config: Config) -> Iterator[Patch]:
    """Yield patches for the count, which makes the kubelet call the agent, and memory in MiB."""
    for place, container, _ in pod.members():
        given = container.resources
        changed = {}
        for request in (each for each in requests if each.container == container.name):
            names = config.rows[request.vendor or ""].resources
            if names.count not in given.limits:
                changed[names.count] = str(request.count)
            size = int(quantity(given.limits.get(names.memory, 0)) or 0)
            if (size_mib := dialect.as_mib(size)) <= dialect.MOST_MIB < size:
                changed[names.memory] = str(size_mib)
        path = "/" + place.replace(".", "/").replace("[", "/").rstrip("]")
        for kind, amounts in (("limits", given.limits), ("requests", given.requests)):
            if changed:
                yield {"op": "add", "path": f"{path}/resources/{kind}", "value": amounts | changed}


def _warnings(pod: Pod, config: Config, removed: Sequence[str]) -> Iterator[str]:
    known = {*dialect.honoured_annotations(), *removed}
    for key in pod.metadata.annotations:
        if key.startswith(_HAMIS_OWN) and key not in known:
            yield f"the annotation {key} is not honoured"
    for mode in sorted(dialect.modes_of(pod.metadata.annotations).difference(dialect.MODES)):
        yield f"{mode[:20]!r} in the annotation {dialect.MODE} is not honoured"
    for place, container, _ in pod.members():
        if container.variables.get("CUDA_DISABLE_CONTROL", "").lower() == "true":
            yield f"{place}: CUDA_DISABLE_CONTROL is not honoured"
        for vendor in config.rows.values():
            given, names = dialect.amounts_of(place, container, vendor, config), vendor.resources
            if given and given.memory_bytes and given.memory_percent:
                yield f"{place}: {names.memory_percent} is ignored beside {names.memory}"
            if given and (given.compute_percent or 0) > 100:
                yield f"{place}: {names.compute} above 100 counts as 100"
