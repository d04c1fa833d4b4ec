"""The backend that runs workloads as pods, in one namespace of one cluster."""

from functools import cached_property

from gpuyard.backends.interface import Backend, RunOptions, Submission, WorkloadHandle
from gpuyard.backends.kubernetes import contexts
from gpuyard.backends.kubernetes.handle import PodHandle
from gpuyard.backends.kubernetes.naming import WORKLOAD, dns_label
from gpuyard.backends.kubernetes.pods import Pods
from gpuyard.model.names import split_task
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
        from gpuyard.backends.kubernetes import submission

        return submission.prepare(self._ctx, workload, options)

    def statuses(self, *, include_ended: bool) -> list[Status]:
        found = self._pods.statuses()
        if self._pods.has_job():
            from gpuyard.backends.kubernetes.job_status import OwnJob
            from gpuyard.backends.kubernetes.jobs import Jobs

            found += Jobs(self._pods).statuses(self._pods.listed("Job", OwnJob, WORKLOAD))
        return [each for each in found if include_ended or not each.ended]

    def find(self, name: str) -> WorkloadHandle | None:
        task = split_task(name)
        if not task and (handle := PodHandle(self._pods, name)).exists():
            return handle
        if not self._pods.has_job(job_name := dns_label(task[0] if task else name)):
            return None
        from gpuyard.backends.kubernetes.job_handle import handle_of
        from gpuyard.backends.kubernetes.jobs import Jobs

        job = (jobs := Jobs(self._pods)).find(job_name)
        return handle_of(jobs, name, job) if job else None

    def handle(self, name: str) -> WorkloadHandle:
        """Return the workload of that name. One that does not exist says so when it is used."""
        return self.find(name) or PodHandle(self._pods, name)
