"""What a job in the foreground and a detached one share: their end, and clearing up after it."""

import os
import signal
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.executors.folder import JobFolder
from gpuyard.executors.interface import Task
from gpuyard.executors.process.tree import LINGER_SECONDS, Teardown
from gpuyard.model.statuses import CUT_SHORT_EXIT_CODE, Observation
from gpuyard.system import procfs
from gpuyard.system.procfs import ProcessId, Stat

# There once `exec` has started a process that does not descend from the job.
HAS_GUESTS = "has-guests"
UNKNOWN_END = Observation(
    "failed", "its exit status is unknown: the processes that watched it were killed", reason="lost"
)
_MOST_NAMED = 3


def ended_with(wait_status: int, *, was_cut_short: bool) -> Observation:
    exit_code, message = os.waitstatus_to_exitcode(wait_status), ""
    if exit_code < 0:
        message = f"ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        exit_code = 128 - exit_code
    if was_cut_short:
        # A program that saves its work at SIGTERM exits with 0, but has not finished.
        message = "cut short by SIGTERM to all of its processes, as at a shutdown"
        return Observation("failed", message, exit_code or CUT_SHORT_EXIT_CODE, reason="shutdown")
    if exit_code:
        return Observation("failed", message, exit_code, reason="error")
    return Observation("succeeded", "", 0)


class ProcessTask(Task):
    def __init__(self, job_id: str, folder: JobFolder, main: ProcessId) -> None:
        self._job_id, self._folder, self.main = job_id, folder, main

    @abstractmethod
    def _own_end(self) -> Observation | None:
        """Return how the command itself has ended, if it has."""

    @abstractmethod
    def _own_processes(self) -> Sequence[Stat]:
        """Return the command and all that descend from it, zombies included."""

    def _let_go(self) -> None:
        """End gpuyard's own processes around a job that is gone."""

    def _last_notes(self) -> list[str]:
        """Return what its owner should know of a job that is gone."""
        return []

    def poll(self) -> Observation | None:
        return self._own_end()

    def stop(self, end: Observation, grace_seconds: Callable[[], float]) -> Observation:
        has_ended, teardown = bool(self._own_end()), Teardown(self._processes)
        while True:
            teardown.begin(LINGER_SECONDS if has_ended else 0, grace_seconds())
            own = self._own_end()
            seconds = teardown.advance()
            if seconds is None and own:
                break
            self.wait(seconds or 0.01)
        self._let_go()
        notes = [end.message, *self._last_notes()]
        if has_ended and teardown.signalled:
            notes.append(
                f"processes that it left behind were ended: {_some_of(teardown.signalled)}"
            )
        end = replace(end, message="; ".join(filter(None, notes)))
        return end if end.exit_code is not None else replace(end, exit_code=own.exit_code)

    def send_signal(self, number: int) -> None:
        with suppress(PermissionError):
            self.main.send(number)

    def memory_bytes(self) -> int:
        return sum(procfs.own_memory_bytes(each.pid) for each in self._processes())

    def _processes(self) -> Sequence[Stat]:
        own = self._own_processes()
        if self._folder.has(HAS_GUESTS):
            return list({*own, *procfs.processes_of(self._job_id, None)})
        return own


def _some_of(names_by_pid: dict[int, str]) -> str:
    named = [f"{name} (pid {pid})" for pid, name in names_by_pid.items()]
    rest = len(named) - _MOST_NAMED
    return ", ".join(named[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
