"""Following one of the caller's own jobs through its record, without its lock."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress

from gpuyard.backends.host import launch
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.scheduler import Watch, sleep
from gpuyard.executors.interface import Granted, JobSpec
from gpuyard.model.errors import NotFound, StateError
from gpuyard.model.statuses import Observation
from gpuyard.node import shares
from gpuyard.node.context import NodeContext

CHECK_SECONDS = 0.1
_RECONCILE_SECONDS = 2


def current_record(ctx: NodeContext, files: JobFiles, job_id: str | None = None) -> Record | None:
    """Return the record of a job, also of a task that is yet to become one."""
    if not files.is_task:
        return files.load_of(job_id) if job_id else files.load()
    from gpuyard.backends.host.arrays import Array

    try:
        array, position = Array.of_task(ctx, files.name)
    except NotFound:
        if job_id:
            return None
        raise
    record = array.shown_at(position)
    return record if job_id in (None, record.entry.id) else None


class HostJobView:
    """An executor's `JobView` of the job that `first` is a record of."""

    def __init__(self, ctx: NodeContext, name: str, first: Record) -> None:
        self.ctx, self.folder, self.first = ctx, JobFiles(ctx, name), first
        self.id, self.is_detached = first.entry.id, first.detached
        self._reconciled_at = time.monotonic()

    def record(self) -> Record | None:
        """Return its latest record. None once it has been removed, or replaced by another job."""
        self._reconcile_if_due()
        return current_record(self.ctx, self.folder, self.id)

    def observe(self) -> Observation | None:
        record = self.record()
        return record.observation if record else None

    def spec(self) -> JobSpec | None:
        return self.folder.load_spec() if self.is_detached else None

    def granted(self) -> Granted:
        record = self.record() or self.first
        names = {grant.container for grant in record.entry.grants or ()}
        loaded = {name: shares.load(self.ctx, record.entry, name) for name in names}
        on_disk = {name: share for name, share in loaded.items() if share}
        return launch.granted_to(self.ctx, record, self.ctx.inventory(), on_disk)

    def pause(self, record: Record, longest_seconds: float) -> None:
        """Sleep until something may have changed."""
        seconds = min(longest_seconds, _RECONCILE_SECONDS)
        lifeline = record.entry.holder.lifeline
        if record.state == "running" and self.ctx.ledger.lifelines.is_held(lifeline):
            sleep(self.ctx, Watch(lifelines=[lifeline], seconds=seconds))
        else:
            time.sleep(min(seconds, CHECK_SECONDS))

    def _reconcile_if_due(self) -> None:
        if time.monotonic() - self._reconciled_at >= _RECONCILE_SECONDS:
            with suppress(StateError):
                reconcile(self.ctx)
            self._reconciled_at = time.monotonic()

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        """Yield its state now and whenever it may have changed, until the time is up."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        last_record_fd = self.folder.open_last_record()
        try:
            while True:
                record = self.record() or self._last_record(last_record_fd)
                if record.ended:
                    self.ctx.ledger.await_release(self.id)
                yield self._observation(record)
                if (left_seconds := deadline - time.monotonic()) <= 0:
                    return
                self.pause(record, left_seconds)
        finally:
            if last_record_fd is not None:
                os.close(last_record_fd)

    def _observation(self, record: Record) -> Observation:
        if record.array and not record.ended:
            from gpuyard.backends.host import task_files

            if task_files.states(self.folder).strip(task_files.PENDING):
                return Observation("running", was_ready=True)
        return record.observation

    def _last_record(self, fd: int | None) -> Record:
        data = b"" if fd is None else os.pread(fd, os.fstat(fd).st_size, 0).strip()
        if not (data and (record := self.folder.decode(data)).ended):
            raise NotFound(f"{self.folder.name} was removed")
        return record
