"""The annotation in which a node's agent keeps what a pod has used of its grants."""

from collections.abc import Sequence
from contextlib import suppress

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube.objects import Pod
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant
from gpuyard.model.usage import GrantUsage

USAGE = "gpuyard.io/usage"
_MOST = 1 << 62


class _PodUsage(annotations.Versioned, frozen=True, kw_only=True):
    # So that a copy on another pod says nothing.
    pod_uid: str
    # Each names a container as the pod does, and a device as its grant does.
    usage: tuple[GrantUsage, ...]
    # The grants themselves, since a DRA claim loses them at the end, and a plain pod shows none.
    containers: dict[str, dict[str, annotations.Holding]]

    def __post_init__(self) -> None:
        for usage in self.usage:
            sizes = usage.peak_memory_bytes, usage.wanted_bytes, usage.device_bytes
            if not all(0 <= (n or 0) <= _MOST for n in (*sizes, usage.samples, usage.refusals)):
                raise ValueError("a figure is out of range")
            if not 0 <= round(usage.mean_utilization_percent or 0) <= 100:
                raise ValueError("a utilisation is out of range")


def encode_usage(pod: Pod, usage: Sequence[GrantUsage], grants: Sequence[Grant]) -> str:
    containers: dict[str, dict[str, annotations.Holding]] = {}
    for grant in grants:
        containers.setdefault(grant.container, {})[grant.device_id] = annotations.Holding.of(grant)
    return annotations.encode(
        _PodUsage(
            version=annotations.VERSION,
            pod_uid=pod.metadata.uid,
            usage=tuple(usage),
            containers=containers,
        )
    )


def _read(pod: Pod) -> _PodUsage | None:
    """Return the pod's annotation, unless it is damaged or another pod's.

    Without the chart's policy its owner can write it, so it is shown and never acted on.
    """
    if text := pod.metadata.annotations.get(USAGE):
        with suppress(InvalidField):
            found = annotations.decode(USAGE, text, _PodUsage)
            return found if found.pod_uid == pod.metadata.uid else None
    return None


def usage_of(pod: Pod) -> tuple[GrantUsage, ...]:
    return found.usage if (found := _read(pod)) else ()


def used_grants(pod: Pod) -> list[Grant]:
    """Return the grants that its figures are of."""
    found, roles = _read(pod), pod.device_roles()
    return [
        holding.as_grant(device_id, name, roles[name])
        for name, devices in (found.containers.items() if found else ())
        if name in roles
        for device_id, holding in devices.items()
    ]
