"""Which gang a pod belongs to, by gpuyard's annotations or the coscheduling plugin's labels."""

import re

from msgspec import Struct

from gpuyard.clients.kube.objects import Pod
from gpuyard.model.errors import InvalidField, quote

GANG, GANG_SIZE = "gpuyard.io/gang", "gpuyard.io/gang-size"
# The plugin's code has the first, and its design document the second.
_PLUGIN_PREFIXES = ("pod-group.scheduling.sigs.k8s.io", "pod-group.scheduling.x-k8s.io")
_SPELLINGS = (
    ("annotations", GANG, GANG_SIZE),
    *(("labels", f"{prefix}/name", f"{prefix}/min-available") for prefix in _PLUGIN_PREFIXES),
)
_MOST_MEMBERS = 10_000


class Gang(Struct, frozen=True, gc=False):
    namespace: str
    name: str
    size: int

    @property
    def key(self) -> str:
        """What its members have in common, even if they disagree on its size."""
        return f"{self.namespace}/{self.name}"


def gang_of(pod: Pod) -> Gang | None:
    """Return the pod's gang. Raise if it has half of a gang's terms, or an impossible size."""
    for kind, name_key, size_key in _SPELLINGS:
        given = pod.metadata.annotations if kind == "annotations" else pod.metadata.labels
        name, size = given.get(name_key, "").strip(), given.get(size_key, "").strip()
        # To the plugin, one of its labels alone means no gang.
        if not (name or size) or (kind == "labels" and not (name and size)):
            continue
        if not (name and size):
            present, absent = (name_key, size_key) if name else (size_key, name_key)
            raise InvalidField(f"metadata.{kind}[{absent}]", f"is required beside {present}")
        if not re.fullmatch("[0-9]{1,9}", size) or not 1 <= int(size) <= _MOST_MEMBERS:
            remedy = f"Use a whole number from 1 to {_MOST_MEMBERS}."
            field = f"metadata.{kind}[{size_key}]"
            raise InvalidField(field, f"{quote(size)} is not possible", remedy)
        return Gang(pod.metadata.namespace, name, int(size))
    return None
