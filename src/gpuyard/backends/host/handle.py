"""The verbs of one of the caller's own workloads on this host."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from gpuyard.backends.host import status, stop
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.job_view import HostJobView, current_record
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.backends.interface import WorkloadHandle
from gpuyard.model import checks
from gpuyard.model.errors import GpuyardError, InvalidField, StateError
from gpuyard.model.statuses import STOPPED, Observation, State, Status
from gpuyard.model.text import valid_unicode
from gpuyard.node.context import NodeContext

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed, LogQuery

_LONGEST_REASON = 500


class HostHandle(WorkloadHandle):
    def __init__(self, ctx: NodeContext, name: str) -> None:
        self.name, self._ctx, self._files = name, ctx, JobFiles(ctx, name)

    def _job(self, container: str | None = None) -> HostJobView:
        if (record := current_record(self._ctx, self._files)) is None:
            raise status.not_found(self._ctx, self.name)
        if container is not None:
            known = [each.name for each in record.containers]
            checks.check_choice(
                container, "container", known or [record.entry.requests[0].container]
            )
        return HostJobView(self._ctx, self.name, record)

    def _one_job(self, container: str | None = None) -> HostJobView:
        """Return the job, or refuse an array."""
        if (job := self._job(container)).first.array:
            remedy = f"Name one of its tasks, as in: {self.name}[0]"
            raise GpuyardError(f"{self.name} is an array", remedy)
        return job

    def _stored_job(self) -> HostJobView:
        """Return the job. A pending task is first made one."""
        if self._files.is_task:
            from gpuyard.backends.host import dependencies

            dependencies.queue_alone(self._ctx, self.name)
        return self._job()

    def check_own(self) -> None:
        if not self._files.exists():
            self._job()

    def status(self) -> Status:
        reconcile(self._ctx)
        return status.get_status(self._ctx, self.name)

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        return self._job().watch(seconds)

    def logs(self, query: "LogQuery") -> Iterator[bytes]:
        job = (self._one_job if query.previous else self._job)(query.container)
        if job.first.array:
            from gpuyard.backends.host import array_handle

            return array_handle.logs(job, query)
        if not query.previous:
            return self._ctx.executor(job.first.backend).logs(job, query)
        from gpuyard.executors import log_files

        query.refuse_times("an earlier attempt's log has no times")
        if query.container:
            raise InvalidField("container", "only the main one's log is kept", "Leave it out.")
        attempt = job.first.attempt - query.previous
        if attempt not in {own for own, _ in log_files.files_in(job.folder).values()}:
            which = "an earlier attempt" if attempt < 1 else f"attempt {attempt}"
            raise GpuyardError(f"{self.name} has no log of {which}")
        return log_files.read(job.folder, attempt, query.tail, lambda: False)

    def exec(self, command: "Command") -> "Completed":
        job = self._one_job(command.container)
        return self._ctx.executor(job.first.backend).exec(job, command)

    def inspect(self) -> dict[str, Any]:
        from gpuyard.model.secrets import masked

        found = {"status": to_builtins(self.status())}
        found["engine"] = self._ctx.executor(self._job().first.backend).inspect(self._files)
        return {"workload": self._files.load_description(), **masked(found)}

    def resize(self, memory: str | None, compute: int | None, container: str | None) -> None:
        from gpuyard.backends.host.resize import resize

        reconcile(self._ctx)
        record = self._one_job().first
        if record.state == "queued":
            remedy = "Wait until it runs, or submit it again with the new size."
            raise GpuyardError(f"{self.name} has not started yet", remedy)
        resize(self._ctx, record.entry, memory, compute, container)

    def stop(self, grace_seconds: float | None) -> None:
        self.stop_because("", grace_seconds)

    def is_array(self) -> bool:
        return self._job().first.array is not None

    def stop_because(self, reason: str, grace_seconds: float | None, *, by: str = "") -> None:
        message = _saying(f"stopped by {by}" if by else STOPPED.message, reason) * bool(
            reason or by
        )
        stop_whole(self._stored_job(), stop.Request(grace_seconds=grace_seconds, message=message))

    def hold(self, reason: str, *, by: str = "") -> None:
        from gpuyard.backends.host import changes

        message = _saying(f"held by {by or 'its owner'}", reason)
        changes.hold(self._ctx, self._files, self._stored_job().first, message, by=by)

    def release(self, *, by: str = "") -> None:
        from gpuyard.backends.host import changes

        changes.hold(self._ctx, self._files, self._stored_job().first, None, by=by)

    def update(self, priority: int | None, time_limit: str | None, *, by: str = "") -> None:
        from gpuyard.backends.host import changes

        record = self._stored_job().first
        changes.update(self._ctx, self._files, record, priority, time_limit, by=by)

    def rerun(self, *, only_failed: bool) -> int:
        from gpuyard.backends.host.rerun import rerun

        reconcile(self._ctx)
        self._job()
        return rerun(self._ctx, self.name, only_failed=only_failed)

    def tasks(self, states: Sequence[State] | None, limit: int | None) -> list[Status]:
        from gpuyard.backends.host import array_handle

        if not (job := self._job()).first.array:
            raise GpuyardError(f"{self.name} is no array")
        return status.of_records(
            self._ctx, list(islice(array_handle.task_records(job, states), limit))
        )

    def remove(self, *, force: bool, grace_seconds: float | None) -> None:
        if self._files.is_task:
            remedy = f"Stop it, or remove them all: gpuyard rm {self._files.origin.name}"
            raise GpuyardError(f"{self.name} is a task, which goes with its array", remedy)
        try:
            is_damaged = self._files.load() is None and self._files.exists()
        except StateError:
            is_damaged = True
        if is_damaged:  # Removing it is the remedy, also for the logs that a failed `apply` left.
            return stop.remove_damaged(self._ctx, self._files)
        job = self._job()
        if force and grace_seconds is not None:
            stop_whole(job, stop.Request(grace_seconds=grace_seconds))
        if not force:
            first = job.first
            if first.is_live or (not first.ended and (first.has_run or self._files.task_ids())):
                state = "is running" if first.is_live else "has begun, and has not ended"
                raise GpuyardError(f"{self.name} {state}", "Stop it first, or add --force.")
            self._ctx.executor(job.first.backend).check(self._files)
        stop_whole(job, stop.Request(may_abandon=force))
        return stop.remove(job, may_abandon=force)


def _saying(what: str, reason: str) -> str:
    return f"{what}: {valid_unicode(reason)[:_LONGEST_REASON]}" if reason else what


def stop_whole(job: HostJobView, request: stop.Request) -> None:
    """Stop a job, or all the tasks of an array."""
    if job.first.array and not job.first.ended:
        from gpuyard.backends.host import array_handle

        return array_handle.stop_all(job, request)
    return stop.stop(job, request)
