"""A Job and its pods as the status of an array, and of each task. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property

from msgspec import field
from msgspec.structs import replace

from gpuyard.backends.kubernetes import claims
from gpuyard.backends.kubernetes.naming import OWN_PREFIX, QUEUE_LABEL, STOPPED, Note
from gpuyard.backends.kubernetes.status import OwnPod, status_of
from gpuyard.backends.kubernetes.tasks import FAILURES, TaskMap, attempt_of, count_of, index_of
from gpuyard.clients.kube.objects import Object, Pod, Wire
from gpuyard.model.names import task_name
from gpuyard.model.statuses import Reason, Status, TaskCounts
from gpuyard.model.workloads import KUBERNETES

# Followed by an index, on a Job: that task was stopped on request.
STOPPED_TASK = "gpuyard.io/stopped-"
_BATCH = "batch.kubernetes.io/"
Claims = Mapping[str, claims.Claim]


class _Condition(Wire, kw_only=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class _JobSpec(Wire, kw_only=True):
    completions: int = 1
    backoff_limit_per_index: int = 0
    max_failed_indexes: int | None = None
    suspend: bool = False
    template: Pod = field(default_factory=Pod)


class _JobStatus(Wire, kw_only=True):
    completed_indexes: str = ""
    failed_indexes: str = ""
    start_time: datetime | None = None
    conditions: list[_Condition] = field(default_factory=list)


class OwnJob(Object, kw_only=True, dict=True, gc=True):
    spec: _JobSpec = field(default_factory=_JobSpec)
    status: _JobStatus = field(default_factory=_JobStatus)

    def note(self) -> Note:
        return Note.on(self)

    @property
    def title(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def end(self) -> _Condition | None:
        true = (each for each in self.status.conditions if each.status == "True")
        return next((each for each in true if each.type in ("Complete", "Failed")), None)

    @property
    def has_ended(self) -> bool:
        """Whether it will start no more pods."""
        return self.end is not None or STOPPED in self.metadata.annotations

    @cached_property
    def tasks(self) -> TaskMap:
        return TaskMap.of(self.metadata)

    @cached_property
    def succeeded(self) -> set[int]:
        return _indexes(self.status.completed_indexes)

    @cached_property
    def stopped(self) -> set[int]:
        keys = (key for key in self.metadata.annotations if key.startswith(STOPPED_TASK))
        given = (key.removeprefix(STOPPED_TASK) for key in keys)
        return {int(each) for each in given if each.isdecimal()} - self.succeeded

    @cached_property
    def failed(self) -> set[int]:
        return _indexes(self.status.failed_indexes) - self.stopped


def _indexes(text: str) -> set[int]:
    parts = (part.partition("-") for part in text.split(",") if part)
    return {x for first, _, last in parts for x in range(int(first), int(last or first) + 1)}


def by_index(pods: Iterable[OwnPod]) -> dict[int, list[OwnPod]]:
    """Return each task's pods, oldest first, in the order of the tasks."""
    found: dict[int, list[OwnPod]] = {}
    for pod in sorted(pods, key=lambda x: (index_of(x.metadata), attempt_of(x.metadata))):
        found.setdefault(index_of(pod.metadata), []).append(pod)
    return found


def _waiting(job: OwnJob) -> Status:
    """Return the status of the Job, or of a task, for which nothing has begun."""
    note, meta = job.note(), job.metadata
    queue = meta.labels.get(QUEUE_LABEL)
    held = f"held in queue {queue}" if queue else "its Job is suspended"
    return Status(
        name=note.name,
        namespace=meta.namespace,
        backend=KUBERNETES,
        state="queued",
        message=held if job.spec.suspend else "",
        owner=note.owner,
        request=note.request,
        time_limit_seconds=job.spec.template.spec.active_deadline_seconds,
        command=note.command,
        ports=note.ports,
        labels={k: v for k, v in meta.labels.items() if not k.startswith(OWN_PREFIX)},
        submitted_at=datetime.fromisoformat(meta.creation_timestamp or ""),
        array=note.name if job.tasks.array else None,
    )


def task_status(job: OwnJob, index: int, attempts: Sequence[OwnPod], by_name: Claims) -> Status:
    """Return a task's status. The Job's word counts, since its pods may have been removed."""
    status = waiting = _waiting(job)
    pod = attempts[-1] if attempts else None
    if pod:
        status = status_of(pod, pod.note(), by_name)
        status = replace(
            status,
            annotations={k: v for k, v in status.annotations.items() if not k.startswith(_BATCH)},
            # Stopping a task sets its failures to the limit.
            attempt=len(attempts) if index in job.stopped else attempt_of(pod.metadata),
            labels=waiting.labels,
            submitted_at=waiting.submitted_at,
            array=waiting.array,
        )
    if job.tasks.array:
        status = replace(status, name=task_name(waiting.name, job.tasks.ids.id_at(index)))
    if pod and (not pod.has_ended or status.state in ("succeeded", "stopped")):
        return status
    if index in job.succeeded:
        return replace(status, state="succeeded", reason="", message="", exit_code=0)
    if index in job.failed:
        return (
            status
            if pod
            else replace(
                status, state="failed", reason="error", message="its pod is gone", exit_code=1
            )
        )
    if index in job.stopped or job.has_ended:
        return replace(status, state="stopped", reason="requested", message="")
    if not pod:
        return status
    is_disrupted = pod.condition("DisruptionTarget").status == "True"
    if not is_disrupted and count_of(pod.metadata, FAILURES) >= job.spec.backoff_limit_per_index:
        return status
    return replace(
        waiting,
        name=status.name,
        reason="preempted" if is_disrupted else "retrying",
        message=f"it will run again: {status.message}",
        attempt=status.attempt + 1,
    )


def job_status(job: OwnJob, pods: Sequence[OwnPod], by_name: Claims) -> Status:
    """Return the status of an array from its live pods, or of one job from all of its pods."""
    attempts = by_index(pods)
    if not job.tasks.array:
        return task_status(job, 0, attempts.get(0, ()), by_name)
    live = [
        task_status(job, at, own, by_name) for at, own in attempts.items() if not own[-1].has_ended
    ]
    running = [each for each in live if each.node]
    stopped = len(job.stopped - {at for at, own in attempts.items() if not own[-1].has_ended})
    counts = TaskCounts(
        running=len(running), succeeded=len(job.succeeded), failed=len(job.failed), stopped=stopped
    )
    left = max(job.spec.completions - counts.total, 0)
    is_stopped = STOPPED in job.metadata.annotations
    counts = replace(counts, stopped=stopped + left) if is_stopped else replace(counts, queued=left)
    has_begun = bool(running or counts.ended)
    status = _waiting(job)
    telling = max(live, key=lambda x: (x.reason == "cannot_start", bool(x.message)), default=status)
    status = replace(
        status,
        state="running" if has_begun else "queued",
        reason=telling.reason if telling.reason == "cannot_start" else "",
        message=status.message or telling.message,
        grants=tuple(grant for each in running for grant in each.grants),
        started_at=job.status.start_time if has_begun else None,
        tasks=counts,
    )
    return _ended(job, status, counts) if job.has_ended and not running else status


def _ended(job: OwnJob, status: Status, counts: TaskCounts) -> Status:
    end = job.end or _Condition()
    ended_at = end.last_transition_time or status.started_at or status.submitted_at
    status = replace(status, ended_at=ended_at, reason="", message="", exit_code=1)
    if counts.succeeded == counts.total:
        return replace(status, state="succeeded", exit_code=0)
    if STOPPED in job.metadata.annotations or not (counts.failed or counts.queued):
        message = f"{counts.stopped:,} of its tasks were stopped"
        return replace(status, state="stopped", reason="requested", message=message)
    is_halted = end.reason == "MaxFailedIndexesExceeded" and counts.queued
    reason: Reason = "max_failures" if is_halted else "error"
    facts = [
        f"{counts.failed:,} of {counts.total:,} tasks failed" if counts.failed else end.message
    ]
    facts += [f"{counts.queued:,} did not run to their end"] * bool(counts.queued)
    return replace(status, state="failed", reason=reason, message=", and ".join(facts))
