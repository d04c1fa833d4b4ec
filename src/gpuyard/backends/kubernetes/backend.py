"""The backend that runs workloads as pods, in one namespace of one cluster."""

from functools import cached_property

from gpuyard.backends.interface import Backend, RunOptions, Submission, WorkloadHandle
from gpuyard.backends.kubernetes import contexts, submission
from gpuyard.backends.kubernetes.handle import PodHandle
from gpuyard.backends.kubernetes.pods import Pods
from gpuyard.model.statuses import Status
from gpuyard.model.workloads import Workload
from gpuyard.node.context import NodeContext


class KubernetesBackend(Backend):
    """A cluster, connected to at first use. No `place` means the kubeconfig's current context."""

    def __init__(
        self, ctx: NodeContext, place: contexts.Place | None, namespace: str | None
    ) -> None:
        self._ctx, self._place, self._namespace = ctx, place, namespace

    @cached_property
    def _pods(self) -> Pods:
        if self._place:
            return contexts.enter(self._place)
        return contexts.current(self._ctx, self._namespace)[1]

    @property
    def namespace(self) -> str:
        return self._pods.namespace

    @property
    def title(self) -> str:
        return f"{self.namespace} at {self._pods.api.address}"

    def plan(self, workload: Workload, options: RunOptions) -> Submission:
        return submission.prepare(self._ctx, workload, options)

    def statuses(self, *, include_ended: bool) -> list[Status]:
        return [each for each in self._pods.statuses() if include_ended or not each.ended]

    def find(self, name: str) -> WorkloadHandle | None:
        return handle if (handle := self.handle(name)).exists() else None

    def handle(self, name: str) -> PodHandle:
        return PodHandle(self._pods, name)
