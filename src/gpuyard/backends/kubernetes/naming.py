"""How a workload is recognised in a cluster. Its pod carries all that we know of it."""

import re
from typing import Any
from zlib import crc32

from gpuyard.backends.kubernetes.annotations import Versioned, decode
from gpuyard.clients.kube.objects import Object, segment
from gpuyard.model.parts import Port
from gpuyard.model.requests import Role

Json = dict[str, Any]
OWN_PREFIX = "gpuyard.io/"
# A label with the pod's name, and an annotation with the note.
WORKLOAD = "gpuyard.io/workload"
# A label of a Job's pods, with its name.
JOB = "gpuyard.io/job"
STOPPED = "gpuyard.io/stopped"
# A label of a RuntimeClass that exists only for pods to name. No node need have its handler.
STAND_IN = "gpuyard.io/stand-in"
QUEUE_LABEL, HOSTNAME_LABEL = "kueue.x-k8s.io/queue-name", "kubernetes.io/hostname"
DRA_DRIVER, DRA_API = "gpu.gpuyard.io", "resource.k8s.io/v1"
_MOST_CHARACTERS = 63


class Note(Versioned, frozen=True, kw_only=True):
    name: str
    owner: str
    # Empty for a workload that came from `run`.
    digest: str = ""
    request: str
    # By the pod's name for each container: the workload's name for it, and its role.
    containers: dict[str, tuple[str, Role]]
    ports: tuple[Port, ...] = ()
    # The kind and name of each other object.
    dependents: tuple[tuple[str, str], ...] = ()
    # Annotations that are ours, though their keys are not.
    hidden: tuple[str, ...] = ()
    # Both with secrets masked.
    command: tuple[str, ...] = ()
    described: Any = None

    @classmethod
    def on(cls, found: Object) -> "Note":
        """Read the note of a pod or a Job. It raises `InvalidField` if there is none."""
        return decode(WORKLOAD, found.metadata.annotations.get(WORKLOAD, ""), cls)


def dns_label(name: str) -> str:
    """Return a name that every kind of object can have: the name itself, if it is one."""
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) and len(name) <= _MOST_CHARACTERS:
        return name
    stem = re.sub("[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[: _MOST_CHARACTERS - 9]
    return f"{stem.rstrip('-') or 'w'}-{crc32(name.encode()):08x}"


def api_version(kind: str) -> str:
    return DRA_API if kind.startswith("ResourceClaim") else "batch/v1" if kind == "Job" else "v1"


def collection(kind: str, namespace: str) -> str:
    version = api_version(kind)
    api = f"apis/{version}" if "/" in version else f"api/{version}"
    return f"/{api}/namespaces/{segment(namespace)}/{kind.lower()}s"


def dra_device_name(device_id: str) -> str:
    """Return the device's name in a ResourceSlice. A usual id can be read back from it."""
    is_usual = re.fullmatch(r"(GPU|MIG)-[0-9a-fp-]+(-\d+g\.\d+gb-at-\d+)?", device_id)
    return dns_label(device_id.lower().replace(".", "-") if is_usual else device_id)


def dra_device_id(name: str) -> str:
    if not name.startswith(("gpu-", "mig-")):
        return name
    return name[:3].upper() + re.sub(r"g-(?=\d+gb-at-)", "g.", name[3:])


def is_mig(device_id: str) -> bool:
    """Return whether the id is of a MIG instance, or of the place of one."""
    return device_id.startswith("MIG-") or "gb-at-" in device_id
