"""The verbs of one of the caller's own workloads on this host."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from gpuyard.backends.host import status, stop
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.job_view import HostJobView
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.backends.interface import WorkloadHandle
from gpuyard.model import checks
from gpuyard.model.errors import GpuyardError, InvalidField, StateError
from gpuyard.model.statuses import Observation, Status
from gpuyard.node.context import NodeContext

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed, LogQuery


class HostHandle(WorkloadHandle):
    def __init__(self, ctx: NodeContext, name: str) -> None:
        self.name, self._ctx, self._files = name, ctx, JobFiles(ctx, name)

    def _job(self, container: str | None = None) -> HostJobView:
        if (record := self._files.load()) is None:
            raise status.not_found(self._ctx, self.name, self._ctx.ledger.read())
        if container is not None:
            known = [each.name for each in record.containers]
            checks.check_choice(
                container, "container", known or [record.entry.requests[0].container]
            )
        return HostJobView(self._ctx, self.name, record)

    def check_own(self) -> None:
        if not self._files.exists():
            self._job()

    def status(self) -> Status:
        reconcile(self._ctx)
        return status.get_status(self._ctx, self.name)

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        return self._job().watch(seconds)

    def logs(self, query: "LogQuery") -> Iterator[bytes]:
        job = self._job(query.container)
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
        job = self._job(command.container)
        return self._ctx.executor(job.first.backend).exec(job, command)

    def inspect(self) -> dict[str, Any]:
        from gpuyard.model.secrets import masked

        found = {"status": to_builtins(self.status())}
        found["engine"] = self._ctx.executor(self._job().first.backend).inspect(self._files)
        return {"workload": self._files.load_description(), **masked(found)}

    def resize(self, memory: str | None, compute: int | None, container: str | None) -> None:
        from gpuyard.backends.host.resize import resize

        reconcile(self._ctx)
        record = self._job().first
        if record.state == "queued":
            remedy = "Wait until it runs, or submit it again with the new size."
            raise GpuyardError(f"{self.name} has not started yet", remedy)
        resize(self._ctx, record.entry, memory, compute, container)

    def stop(self, grace_seconds: float | None) -> None:
        stop.stop(self._job(), grace_seconds, may_abandon=False)

    def remove(self, *, force: bool, grace_seconds: float | None) -> None:
        try:
            is_damaged = self._files.load() is None and self._files.exists()
        except StateError:
            is_damaged = True
        if is_damaged:  # Removing it is the remedy, also for the logs that a failed `apply` left.
            return stop.remove_damaged(self._ctx, self._files)
        job = self._job()
        if force and grace_seconds is not None:
            stop.stop(job, grace_seconds, may_abandon=False)
        if not force:
            if job.first.is_live:
                raise GpuyardError(f"{self.name} is running", "Stop it first, or add --force.")
            self._ctx.executor(job.first.backend).check(self._files)
        return stop.remove(job, may_abandon=force)
