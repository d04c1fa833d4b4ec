"""The workload `self`, in a cluster."""

import math
from collections.abc import Iterator
from typing import Any

from gpuyard.backends.interface import Unmanaged
from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.handle import PodHandle
from gpuyard.backends.kubernetes.mirror import PodMirror
from gpuyard.backends.kubernetes.naming import WORKLOAD, Note
from gpuyard.backends.kubernetes.pods import Pods
from gpuyard.backends.kubernetes.status import OwnPod, status_of
from gpuyard.model.errors import NotFound
from gpuyard.model.names import SELF
from gpuyard.model.secrets import masked
from gpuyard.model.statuses import Status
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name


class OwnPodHandle(Unmanaged, PodHandle):
    def __init__(self, ctx: NodeContext) -> None:
        self._mirror = PodMirror(ctx, ctx.settings.namespace)
        meta = self._mirror.pod["metadata"]
        self.name, self._owner = SELF, user_name(ctx.uid)
        self.pods, self._pod_name = Pods(self._mirror.api, meta["namespace"]), meta["name"]

    def _noted(self, pod: OwnPod | None) -> OwnPod:
        """Return a copy with the note that a workload's pod has. Our own container comes first."""
        if pod is None:
            raise NotFound(f"gpuyard's own pod, {self._pod_name}, is gone")
        own = self._mirror.container["name"]
        others = {x.name: (x.name, role) for _, x, role in pod.members() if x.name != own}
        note = Note(
            version=annotations.VERSION,
            name=SELF,
            owner=self._owner,
            request="",
            containers={own: (own, "main"), **others},
        )
        pod.metadata.annotations[WORKLOAD] = annotations.encode(note)
        return pod

    def pod(self) -> OwnPod:
        return self._noted(self.pods.find(self._pod_name))

    def status(self) -> Status:
        return next(self.changes(self.pod()))[1]

    def changes(self, pod: OwnPod, seconds: float = math.inf) -> Iterator[tuple[OwnPod, Status]]:
        for now in map(self._noted, self.pods.follow(pod, seconds)):
            yield now, status_of(now, now.note(), {})

    def inspect(self) -> dict[str, Any]:
        fields = "runtime", "env", "mounts", "devices", "groups", "pull_secrets"
        inherited = masked({field: getattr(self._mirror, field) for field in fields})
        return super().inspect() | {"inherited": inherited, "withheld": self._mirror.withheld}
