"""The host's side of a job that runs while its `gpuyard run` waits."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from gpuyard.backends.host import daemon, keeper, launch, lifecycle, records, stop
from gpuyard.backends.host.job_view import HostJobView
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.executors.interface import Handle, JobSpec, Launch, Task
from gpuyard.model.errors import StateError
from gpuyard.model.statuses import Observation
from gpuyard.node import shares


class HostForeground(HostJobView):
    """An executor's `Foreground`. A keeper that is forked from this process has a copy of it."""

    def __init__(self, job: LockedJob, spec: JobSpec, tell: Callable[[str], None]) -> None:
        super().__init__(job.ctx, job.record.entry.name, job.record)
        self._job, self._spec, self.tell = job, spec, tell

    @property
    def fds(self) -> Sequence[int]:
        return [self.ctx.user_folder.fd, self._job.files.lock_fd, *self._job.lifeline.fds]

    def start(self, begin: Callable[[Launch], Observation]) -> None:
        launch.start(self._job, self._spec, begin, was_queued=False)
        for note in shares.unexpected_notes(self._job.record.entry.grants or ()):
            self.tell(f"its share is booked but not enforced: {note}")

    def keep(self, task: Task, handle: Handle) -> Observation:
        job = self._job
        if job.record.state == "queued":  # It was started by a keeper that has been killed.
            job.record = job.files.load() or job.record
            lifecycle.rebook(job, handle)
        try:
            return keeper.Keeper(job, task).run()
        except Exception as error:
            daemon.log(self.ctx, f"{self.folder.name} could not be watched", error)
            raise

    def hand_over(self) -> None:
        launch.hand_over(self._job)

    def handle(self) -> Handle | None:
        record = self._job.record
        with suppress(StateError):
            record = record if record.is_live else self.folder.load() or record
        return None if record.state == "queued" else records.handle_of(record.entry)

    def notice(self) -> str:
        with suppress(StateError):
            return (self.folder.load() or self._job.record).news
        return ""

    def request_stop(self, grace_seconds: float | None) -> None:
        request = stop.Request(grace_seconds=grace_seconds)
        stop.tell_keeper(self.ctx, self.folder, self._job.record, request)

    def remove(self) -> None:
        if record := self.record():
            stop.stop(job := HostJobView(self.ctx, self.folder.name, record), stop.Request())
            stop.remove(job, may_abandon=False)

    def wait(self) -> Observation:
        return next(seen for seen in self.watch(None) if seen.ended)
