"""Finding, stopping and removing the Jobs of one namespace."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus

from msgspec.structs import replace

from gpuyard.backends.kubernetes.job_manifests import first_pod
from gpuyard.backends.kubernetes.job_status import STOPPED_TASK, OwnJob, job_status
from gpuyard.backends.kubernetes.naming import JOB, STOPPED, WORKLOAD, Json
from gpuyard.backends.kubernetes.pods import LIVE, PATIENCE_SECONDS, Pods
from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.backends.kubernetes.tasks import ATTEMPT_VARIABLE, FAILURES, INDEX, TaskMap
from gpuyard.clients.kube.api import MERGE_PATCH
from gpuyard.model.errors import ClusterError, GpuyardError, InvalidField
from gpuyard.model.statuses import Status

LOOK_SECONDS = 0.5
_AT_ONCE = 16
# By this label a Job's controller knows its pods.
_CONTROLLER = "batch.kubernetes.io/controller-uid"


class Jobs:
    def __init__(self, pods: Pods) -> None:
        self.pods, self._api = pods, pods.api

    def find(self, name: str) -> OwnJob | None:
        return self.pods.get("Job", name, OwnJob)

    def pods_of(
        self, job: OwnJob, *, index: int | None = None, only_live: bool = False
    ) -> list[OwnPod]:
        selector = f"{JOB}={job.metadata.name}" + ("" if index is None else f",{INDEX}={index}")
        found = self.pods.listed("Pod", OwnPod, selector, LIVE if only_live else "")
        return [pod for pod in found if job.metadata.uid in pod.metadata.owner_uids]

    def status(self, job: OwnJob) -> Status:
        """Return its status, with the event that alone tells why no pod can be made."""
        pods = self.pods_of(job, only_live=bool(job.tasks.array))
        status = job_status(job, pods, self.pods.claims(pods, f"{WORKLOAD}={job.metadata.name}"))
        if status.ended or status.message or any(not pod.has_ended for pod in pods):
            return status
        return replace(status, message=self.pods.latest_warning(job, "reason=FailedCreate"))

    def statuses(self, jobs: Sequence[OwnJob]) -> Iterator[Status]:
        """Yield each one's status. An array's ended pods, which may be very many, are not read."""
        live = self.pods.listed("Pod", OwnPod, JOB, LIVE)
        by_name = self.pods.claims(live, WORKLOAD)
        for job in jobs:
            own = [pod for pod in live if job.metadata.uid in pod.metadata.owner_uids]
            with suppress(InvalidField):
                yield job_status(job, own if job.tasks.array else self.pods_of(job), by_name)

    def check(self, manifest: Json) -> None:
        """Raise what the server would refuse of the Job's pods, which it would take in silence."""
        # If a quota is full, the controller tries until there is room.
        if not (answer := self.pods.as_admitted(first_pod(manifest))):
            return
        tasks = TaskMap.of(answer.metadata)
        if tasks.needs_webhook and ATTEMPT_VARIABLE not in answer.spec.containers[0].variables:
            raise InvalidField(
                "each" if tasks.texts else "array",
                "only the webhook of gpuyard's chart can tell a pod more than its index",
                "Number the tasks from 0 with --array 0-N, or install the chart.",
            )

    def create(self, manifests: Sequence[Json]) -> None:
        job = self._api.create(self.pods.path("Job"), manifests[0], OwnJob)
        try:
            self.pods.complete(job, manifests[1:], "Job")
        except BaseException:
            with suppress(GpuyardError):
                self.remove(job, 1)
            raise

    def _patch(self, path: str, change: Json) -> None:
        try:
            self._api.call("PATCH", path, change, content_type=MERGE_PATCH)
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def stop(self, job: OwnJob) -> None:
        """End the Job and keep its logs. Its controller would delete the pods that it ends."""
        meta = job.metadata
        running = [pod for pod in self.pods_of(job, only_live=True) if pod.spec.node_name]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": meta.name, "uid": meta.uid}
        released = {"metadata": {"labels": {_CONTROLLER: None}, "ownerReferences": [owner]}}
        ended = {
            "metadata": {"uid": meta.uid, "annotations": {STOPPED: "asked"}},
            "spec": {"parallelism": 0, "activeDeadlineSeconds": 1},
        }
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda pod: self._patch(pod.path, released), running))
            self._patch(self.pods.path("Job", meta.name), ended)
            list(pool.map(lambda pod: self.pods.stop(pod, "asked"), running))
        self._until_no_pod(job, only_live=True)

    def stop_task(self, job: OwnJob, index: int, pod: OwnPod) -> None:
        """End a task for good: the controller retries none whose pod has used up its retries."""
        change: Json = {"metadata": {"annotations": {f"{STOPPED_TASK}{index}": ""}}}
        most = job.spec.max_failed_indexes
        if most is not None and most < job.spec.completions and index not in job.stopped:
            change["spec"] = {"maxFailedIndexes": most + 1}
        self._patch(self.pods.path("Job", job.metadata.name), change)
        used_up = {FAILURES: str(job.spec.backoff_limit_per_index)}
        self._patch(pod.path, {"metadata": {"annotations": used_up}})
        if pod.spec.node_name:
            self.pods.stop(pod, "asked")
            self.pods.until(pod, is_gone=False)
        else:
            self.pods.delete(pod)

    def remove(self, job: OwnJob, grace_seconds: int | None = None) -> None:
        """Delete the Job, and return when nothing of it is left."""
        self.pods.delete_object("Job", job, propagationPolicy="Background")
        # The garbage collector would come to them too, at 20 a second.
        query = {"labelSelector": f"{JOB}={job.metadata.name}"}
        with suppress(ClusterError):
            body = {"gracePeriodSeconds": grace_seconds}
            self._api.call("DELETE", self.pods.path("Pod"), body, query=query)
        self._until_no_pod(job, only_live=False)
        with suppress(InvalidField):
            self.pods.remove_dependents(job, job.note().dependents)

    def _until_no_pod(self, job: OwnJob, *, only_live: bool) -> None:
        seconds = job.spec.template.spec.termination_grace_period_seconds + PATIENCE_SECONDS
        deadline = time.monotonic() + seconds
        while any(
            x.spec.node_name or not only_live for x in self.pods_of(job, only_live=only_live)
        ):
            if time.monotonic() > deadline:
                cause = f"the Job {job.title} still has pods after {seconds} s"
                raise GpuyardError(cause, "They go once their nodes answer.")
            time.sleep(LOOK_SECONDS)
