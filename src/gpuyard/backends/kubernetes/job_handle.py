"""The verbs of an array in a cluster, of one of its tasks, and of a workload with retries."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from gpuyard.backends.interface import WorkloadHandle
from gpuyard.backends.kubernetes.handle import PodHandle, check_grace, whole_seconds
from gpuyard.backends.kubernetes.job_status import OwnJob, by_index, task_status
from gpuyard.backends.kubernetes.jobs import LOOK_SECONDS, Jobs
from gpuyard.backends.kubernetes.naming import WORKLOAD, dns_label
from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.executors.commands import Command, Completed, LogQuery
from gpuyard.model.errors import CannotStart, GpuyardError, NotFound
from gpuyard.model.names import qualify, split_task, task_name
from gpuyard.model.secrets import masked
from gpuyard.model.statuses import Observation, State, Status


def handle_of(jobs: Jobs, name: str, job: OwnJob) -> WorkloadHandle | None:
    """Return the array, task or retried workload that the name means, if the Job has it."""
    if not (task := split_task(name)):
        return JobHandle(jobs, name) if job.tasks.array else RetriedHandle(jobs, name, 0)
    index = job.tasks.ids.position_of(task[1]) if job.tasks.array else None
    return None if index is None else TaskHandle(jobs, name, index)


def _job(jobs: Jobs, name: str) -> OwnJob:
    job = jobs.find(dns_label((split_task(name) or (name,))[0]))
    if job is None or WORKLOAD not in job.metadata.labels:
        cause = f"there is no workload named {qualify(name, jobs.pods.namespace)}"
        raise NotFound(cause, "`gpuyard ps --all` lists them.")
    return job


def _polled(look: Callable[[], Status], seconds: float | None) -> Iterator[Observation]:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while True:
        now = look()
        was_ready = bool(now.started_at) or now.state == "succeeded"
        yield Observation(now.state, now.message, now.exit_code, now.reason, now.attempt, was_ready)
        if (left_seconds := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(LOOK_SECONDS, left_seconds))


class _Attempt(PodHandle):
    """One pod of a Job, under its task's name."""

    def __init__(self, jobs: Jobs, name: str, pod: OwnPod) -> None:
        super().__init__(jobs.pods, name)
        self._pod = pod

    def pod(self) -> OwnPod:
        return self._pod


class TaskHandle(WorkloadHandle):
    def __init__(self, jobs: Jobs, name: str, index: int) -> None:
        self.name = qualify(name, jobs.pods.namespace)
        self._jobs, self._short_name, self._index = jobs, name, index

    def _look(self) -> tuple[OwnJob, list[OwnPod], Status]:
        job = _job(self._jobs, self._short_name)
        attempts = by_index(self._jobs.pods_of(job, index=self._index)).get(self._index, [])
        by_name = self._jobs.pods.claims(attempts, f"{WORKLOAD}={job.metadata.name}")
        return job, attempts, task_status(job, self._index, attempts, by_name)

    def _latest(self) -> _Attempt:
        _, attempts, status = self._look()
        if not attempts:
            raise GpuyardError(f"{self.name} is {status.state}, and has no pod")
        return _Attempt(self._jobs, self._short_name, attempts[-1])

    def status(self) -> Status:
        return self._look()[2]

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        return _polled(self.status, seconds)

    def logs(self, query: LogQuery) -> Iterator[bytes]:
        _, attempts, _ = self._look()
        if not query.previous:
            return self._logs_from(attempts, query)
        if query.previous >= len(attempts):
            raise GpuyardError(f"{self.name} has no log of that attempt")
        earlier = _Attempt(self._jobs, self._short_name, attempts[-1 - query.previous])
        return earlier.logs(replace(query, previous=0, follow=False))

    def _logs_from(self, attempts: Sequence[OwnPod], query: LogQuery) -> Iterator[bytes]:
        """Yield the latest attempt's log and, to follow it, that of each later one."""
        passed = {pod.metadata.uid for pod in attempts[:-1]}
        is_last = not query.follow
        while True:
            for pod in (each for each in attempts if each.metadata.uid not in passed):
                yield from _Attempt(self._jobs, self._short_name, pod).logs(query)
                passed.add(pod.metadata.uid)
            if is_last:
                return
            yield b""
            _, attempts, status = self._look()
            if not (is_last := status.ended or status.reason == "cannot_start"):
                time.sleep(LOOK_SECONDS)

    def exec(self, command: Command) -> Completed:
        return self._latest().exec(command)

    def inspect(self) -> dict[str, Any]:
        job, _, status = self._look()
        found = self._latest().inspect()
        return found | {
            "workload": job.note().described,
            "status": masked(msgspec.to_builtins(status)),
        }

    def resize(self, memory: str | None, compute: int | None, container: str | None) -> None:
        self._latest().resize(memory, compute, container)

    def stop(self, grace_seconds: float | None) -> None:
        job, attempts, status = self._look()
        if status.ended:
            return
        if not attempts or attempts[-1].has_ended:
            cause = f"{self.name} has no pod now, and a Job cannot leave out one index"
            raise GpuyardError(cause, "Stop it once it has one, or stop the whole array.")
        check_grace(attempts[-1], grace_seconds)
        self._jobs.stop_task(job, self._index, attempts[-1])

    def remove(self, *, force: bool, grace_seconds: float | None) -> None:
        remedy = f"Stop it, or remove them all: gpuyard rm {self.name.partition('[')[0]}"
        raise GpuyardError(f"{self.name} is a task, which goes with its array", remedy)


class RetriedHandle(TaskHandle):
    """A workload with retries, which is the only task of its Job."""

    def status(self) -> Status:
        return self._jobs.status(_job(self._jobs, self._short_name))

    def stop(self, grace_seconds: float | None) -> None:
        JobHandle(self._jobs, self._short_name).stop(grace_seconds)

    def remove(self, *, force: bool, grace_seconds: float | None) -> None:
        JobHandle(self._jobs, self._short_name).remove(force=force, grace_seconds=grace_seconds)


class JobHandle(WorkloadHandle):
    def __init__(self, jobs: Jobs, name: str) -> None:
        self.name, self._jobs, self._short_name = qualify(name, jobs.pods.namespace), jobs, name

    def _job(self) -> OwnJob:
        return _job(self._jobs, self._short_name)

    def is_array(self) -> bool:
        return True

    def status(self) -> Status:
        return self._jobs.status(self._job())

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        for seen in _polled(self.status, seconds):
            # Its Job would try for ever, and never count the task as failed.
            if seen.reason == "cannot_start":
                remedy = f"Remove it with: gpuyard rm --force {self.name}"
                raise CannotStart(f"{self.name} cannot start a task: {seen.message}", remedy)
            yield seen

    def tasks(self, states: Sequence[State] | None, limit: int | None) -> list[Status]:
        job = self._job()
        attempts = by_index(pods := self._jobs.pods_of(job))
        by_name = self._jobs.pods.claims(pods, f"{WORKLOAD}={job.metadata.name}")
        begun = sorted({*attempts, *job.succeeded, *job.failed, *job.stopped})
        found = (task_status(job, index, attempts.get(index, ()), by_name) for index in begun)
        return list(islice((x for x in found if not states or x.state in states), limit))

    def logs(self, query: LogQuery) -> Iterator[bytes]:
        """Yield each task's log under its name, in order. A task with no output is left out."""
        if query.previous:
            self._refuse()
        ends_line = True
        for name, chunks in self._task_logs(query):
            title = f"==> {qualify(name, self._jobs.pods.namespace)} <==\n".encode()
            for chunk in chunks:
                if not chunk:
                    yield chunk
                    continue
                yield (b"" if ends_line or not title else b"\n") + title + chunk
                title, ends_line = b"", chunk.endswith(b"\n")

    def _task_logs(self, query: LogQuery) -> Iterator[tuple[str, Iterator[bytes]]]:
        def name_at(index: int) -> str:
            return task_name(self._short_name, job.tasks.ids.id_at(index))

        job, followed = self._job(), 0
        while query.follow and followed < job.spec.completions and not job.has_ended:
            yield name_at(followed), TaskHandle(self._jobs, name_at(followed), followed).logs(query)
            job, followed = self._job(), followed + 1
        for index, attempts in by_index(self._jobs.pods_of(job)).items():
            if index >= followed:
                yield name_at(index), _Attempt(self._jobs, name_at(index), attempts[-1]).logs(query)

    def inspect(self) -> dict[str, Any]:
        job = self._job()
        path = self._jobs.pods.path("Job", job.metadata.name)
        whole = msgspec.json.decode(self._jobs.pods.api.call("GET", path))
        for meta in (whole["metadata"], whole["spec"]["template"]["metadata"]):
            meta.pop("managedFields", None)
            meta.pop("annotations", None)
        found = {"status": msgspec.to_builtins(self._jobs.status(job)), "engine": {"job": whole}}
        return {"workload": job.note().described, **masked(found)}

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise GpuyardError(
            f"{self.name} is an array", f"Name one of its tasks, as in: {self.name}[0]"
        )

    exec = resize = _refuse

    def stop(self, grace_seconds: float | None) -> None:
        job = self._job()
        if not self._jobs.status(job).ended:
            check_grace(job.spec.template, grace_seconds)
            self._jobs.stop(job)

    def remove(self, *, force: bool, grace_seconds: float | None) -> None:
        job = self._job()
        if not force and any(x.spec.node_name for x in self._jobs.pods_of(job, only_live=True)):
            raise GpuyardError(f"{self.name} is running", "Stop it first, or add --force.")
        self._jobs.remove(job, whole_seconds(grace_seconds))
