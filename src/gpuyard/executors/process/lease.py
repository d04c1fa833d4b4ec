"""The executor of leases, which starts nothing: a lease's work is its owner's own processes."""

import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NoReturn

from gpuyard.executors.folder import JobFolder
from gpuyard.executors.interface import Executor, Handle, JobView, Launch, Recovery, Task
from gpuyard.executors.process.tree import Teardown
from gpuyard.hardware.detection import read_host
from gpuyard.inputs.settings import Settings
from gpuyard.model.errors import GpuyardError
from gpuyard.model.statuses import Observation
from gpuyard.system import procfs
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import ProcessId, Stat
from gpuyard.system.sysfs import read_text

if TYPE_CHECKING:
    from gpuyard.executors.commands import LogQuery

# The ids of its devices. Removing the file releases the lease, which a full disk allows.
_DEVICES = "leased"
RELEASED = Observation("succeeded", "", 0)
_CHECK_SECONDS = 0.5


def begin(device_ids: Sequence[str], launch: Launch) -> Observation:
    """Make the calling process the holder of a lease that has been booked."""
    with state_errors(launch.folder.shown_path):
        launch.folder.write(_DEVICES, "\n".join(device_ids).encode())
    launch.commit(Handle(steward=ProcessId.of(os.getpid())), {})
    return Observation("running")


def mark_released(folder: JobFolder) -> None:
    folder.drop(_DEVICES)


class LeaseExecutor(Executor):
    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise GpuyardError("a lease has no command of its own", "Take one with Yard.reserve.")

    prepare = place_of = plan = start = _refuse

    def recover(self, known: Recovery) -> Task:
        return _LeaseTask(known, self.settings)

    def alive(self, job_id: str, handle: Handle) -> bool | None:
        state = handle.steward.liveness() if handle.steward else "dead"
        if state == "alive" or procfs.processes_of(job_id, None):
            return True
        return None if state == "unknown" else False

    def logs(self, job: JobView, query: "LogQuery") -> Iterator[bytes]:
        raise GpuyardError(f"{job.folder.name} is a lease, which has no log of its own")


class _LeaseTask(Task):
    def __init__(self, known: Recovery, settings: Settings) -> None:
        assert known.handle.steward
        self._id, self._owner, self._settings = known.id, known.handle.steward, settings
        self._folder, self._wake_fd = known.folder, known.wake_fd
        self._device_ids = (read_text(f"{known.folder.path}/{_DEVICES}") or "").split()
        self._is_running, self._has_rebooted = True, known.has_rebooted

    def poll(self) -> Observation | None:
        end = None
        # A folder that is gone with the whole state folder says nothing of the lease.
        if os.path.isdir(self._folder.path) and not self._folder.has(_DEVICES):
            end = RELEASED
        elif self._has_rebooted:
            end = Observation("failed", "the host went down while it was held", reason="shutdown")
        elif self._owner.liveness() == "dead" and not procfs.processes_of(self._id, None):
            end = Observation("stopped", "its process ended without releasing it")
        self._is_running = end is None
        return end

    def is_running(self) -> bool:
        return self._is_running

    def wait(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._wake_fd, select.POLLIN)
        with ExitStack() as opened:
            pids = [self._owner.pid] if self._owner.stat() else []
            try:
                for pid in pids or [each.pid for each in procfs.processes_of(self._id, None)]:
                    opened.callback(os.close, fd := os.pidfd_open(pid))
                    poller.register(fd, select.POLLIN)
                    break
                else:
                    seconds = 0 if self._owner.liveness() == "dead" else seconds
            except (OSError, AttributeError):  # It has just ended, or this is before Linux 5.3.
                seconds = min(seconds, _CHECK_SECONDS)
            poller.poll(seconds * 1000)
        with suppress(BlockingIOError):
            os.read(self._wake_fd, 1 << 16)

    def stop(self, end: Observation, grace_seconds: Callable[[], float]) -> Observation:
        """End the processes that got its variables, and those of its owner's on its devices.

        The owner itself is spared unless it uses them, since only then are they not free.
        """
        if self.poll():
            return end
        users = [ProcessId.of(pid) for pid in self._pids_on_devices()]

        def members() -> list[Stat]:
            living = filter(None, (each.stat() for each in users))
            found = {each.pid: each for each in (*living, *procfs.processes_of(self._id, None))}
            return list(found.values())

        teardown = Teardown(members)
        while True:
            teardown.begin(0, grace_seconds())
            if (seconds := teardown.advance()) is None:
                return end
            time.sleep(seconds)

    def _pids_on_devices(self) -> Iterator[int]:
        if self._settings.simulate or not self._owner.stat():
            return
        for device in read_host(self._settings, links=False, slow_readings=False).walk():
            listed = device.reading.processes if device.id in self._device_ids else None
            for pid in (each.pid for each in listed or () if each.name is not None):
                if any(ancestor.pid == self._owner.pid for ancestor in procfs.lineage(pid)):
                    yield pid

    def moved_to(self, folder: JobFolder, wake_fd: int) -> None:
        folder.write(_DEVICES, "\n".join(self._device_ids).encode())
        self._folder, self._wake_fd = folder, wake_fd
