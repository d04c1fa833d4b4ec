"""A detached job, whose parent in native/parent stores its exit status and its output."""

import os
import select
import signal
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.executors import log_files
from gpuyard.executors.folder import STDIN, JobFolder
from gpuyard.executors.interface import Handle, Launch, Recovery
from gpuyard.executors.process.plan import ProcessPlan
from gpuyard.executors.process.spawn import Word, open_output, spawn
from gpuyard.executors.process.task import UNKNOWN_END, ProcessTask, ended_with
from gpuyard.model.statuses import Observation
from gpuyard.model.text import printable
from gpuyard.model.units import format_bytes
from gpuyard.system import procfs
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import ProcessId, Stat
from gpuyard.system.shutdown import SHUTDOWN_SECONDS

_STATE, _PIPE = "exit", "output.pipe"
# As in native/parent/parent.c.
_LET_GO, _STATE_FORMAT = signal.SIGUSR2, struct.Struct("=9q")
# Without a parent nothing announces the job's end, and nothing announces the standby's.
_ORPHAN_CHECK_SECONDS = 0.1
# A shutdown's SIGTERM may end the job before its parents have taken theirs.
_SIGNAL_LAG_SECONDS = 10


class _State(NamedTuple):
    has_begun: int = 0
    has_ended: int = 0
    wait_status: int = 0
    ended_at_ns: int = 0
    ended_boot_ns: int = 0
    standby_terminated_boot_ns: int = 0
    parent_terminated_boot_ns: int = 0
    is_finished: int = 0
    unwritten_bytes: int = 0

    @property
    def was_cut_short(self) -> bool:
        first_ns = min(self.standby_terminated_boot_ns, self.parent_terminated_boot_ns)
        if not (first_ns and self.has_ended):
            return bool(first_ns)
        return -_SIGNAL_LAG_SECONDS < (self.ended_boot_ns - first_ns) / 1e9 < SHUTDOWN_SECONDS

    @property
    def awaits_standby(self) -> bool:
        """Whether the standby may have a shutdown's SIGTERM that it has not had time to store."""
        if not (self.has_ended and self.parent_terminated_boot_ns) or self.was_cut_short:
            return False
        since_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - self.parent_terminated_boot_ns
        return since_ns / 1e9 < _SIGNAL_LAG_SECONDS


def start(plan: ProcessPlan, launch: Launch) -> None:
    import subprocess

    def commit(pids: list[ProcessId]) -> None:
        launch.commit(Handle(main=pids[0], parents=tuple(pids[1:])), plan.obstacles)

    with ExitStack() as opened:
        with state_errors(launch.folder.shown_path):
            stdin, stdout, parents_fds = _open_files(plan, launch.folder, opened)

        def run_parent(command: list[str], env: dict[str, str], fds: list[int]) -> None:
            # It forks and exits at once.
            subprocess.run(
                command,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stdout,
                pass_fds=[*fds, *parents_fds.values()],
                cwd="/",
                start_new_session=True,
                check=False,
            )

        words: list[Word] = [*parents_fds.items(), ("log_bytes", plan.output.log_bytes)]
        if not plan.output.path:
            words.append(("log_name", log_files.name_of(plan.attempt)))
        spawn(plan, launch.held_fds, words, run_parent, commit)


def _open_files(
    plan: ProcessPlan, folder: JobFolder, opened: ExitStack
) -> tuple[int, int, dict[str, int]]:
    """Return the job's stdin and stdout, and the parent's descriptors by their keys."""

    def open_fd(path: str, flags: int) -> int:
        opened.callback(os.close, fd := os.open(os.path.join(folder.path, path), flags, 0o666))
        return fd

    # Written now, so that the exit status needs no room on a disk that has filled since.
    folder.write(_STATE, _STATE_FORMAT.pack(*_State()))
    folder.drop(_PIPE)
    os.mkfifo(f"{folder.path}/{_PIPE}")
    # A job that changes its user must still be able to open /dev/stderr. The folder is closed.
    os.chmod(f"{folder.path}/{_PIPE}", 0o622)
    fds = {"state": open_fd(_STATE, os.O_RDWR), "pipe": open_fd(_PIPE, os.O_RDWR | os.O_NONBLOCK)}
    log_files.drop_oldest(folder, plan.attempt)
    if path := plan.output.path:
        opened.callback(os.close, fd := open_output(plan, os.O_NONBLOCK))
        os.set_blocking(fd, True)
        fds["log_file"] = fd
        folder.drop(log_files.name_of(plan.attempt))
        os.symlink(path, f"{folder.path}/{log_files.name_of(plan.attempt)}")
    else:
        fds["log_folder"] = open_fd(".", os.O_RDONLY | os.O_DIRECTORY)
    stored = f"{folder.origin.path}/{STDIN}"
    stdin = open_fd(stored if os.path.exists(stored) else os.devnull, os.O_RDONLY)
    return stdin, open_fd(_PIPE, os.O_WRONLY), fds


class DetachedTask(ProcessTask):
    """Also for a job that has lost its parents, whose exit status nobody then learns."""

    def __init__(self, known: Recovery) -> None:
        assert known.handle.main
        super().__init__(known.id, known.folder, known.handle.main)
        self._parents, self._wake_fds = known.handle.parents, [known.wake_fd]
        self._has_rebooted = known.has_rebooted
        # Kept open, so that the exit status outlasts a state folder that is deleted.
        self._state_fd = -1
        with state_errors(known.folder.shown_path), suppress(FileNotFoundError):
            self._state_fd = os.open(f"{known.folder.path}/{_STATE}", os.O_RDONLY)

    def _state(self) -> _State:
        with suppress(OSError, struct.error):
            return _State(*_STATE_FORMAT.unpack(os.pread(self._state_fd, _STATE_FORMAT.size, 0)))
        return _State()

    def _living_parents(self) -> list[ProcessId]:
        return [parent for parent in self._parents if parent.stat()]

    def _own_end(self) -> Observation | None:
        # In this order, since a parent stores the status before it exits.
        parents = [stat for parent in self._parents if (stat := parent.stat())]
        is_there = parents or self.main.stat()
        state = self._state()
        if state.has_ended and not state.has_begun:
            return Observation("failed", "its start was cut short", 125, reason="postponed")
        # One that sleeps has taken all of its signals.
        if state.awaits_standby and any(parent.state != "S" for parent in parents):
            return None
        if state.has_ended:
            end = ended_with(state.wait_status, was_cut_short=state.was_cut_short)
            return replace(end, ended_at=state.ended_at_ns / 1e9)
        if is_there:
            return None
        if self._has_rebooted or state.was_cut_short:
            return Observation("failed", "the host went down while it ran", reason="shutdown")
        return UNKNOWN_END

    def _own_processes(self) -> Sequence[Stat]:
        if self._state().is_finished:
            return []
        if not (parents := self._living_parents()):
            return procfs.processes_of(self._job_id, self.main)
        return procfs.descendants([parent.pid for parent in parents], procfs.all_processes())

    def _let_go(self) -> None:
        while not self._state().is_finished and (parents := self._living_parents()):
            for parent in parents:
                parent.send(_LET_GO)
            self.wait(_ORPHAN_CHECK_SECONDS)
        self._folder.drop(_PIPE)

    def _last_notes(self) -> list[str]:
        lost = self._state().unwritten_bytes
        return [f"its output file did not take {format_bytes(lost)} of its output"] if lost else []

    def wait(self, seconds: float) -> None:
        if not self._living_parents() or self._state().awaits_standby:
            seconds = min(seconds, _ORPHAN_CHECK_SECONDS)
        poller = select.poll()
        for fd in self._wake_fds:
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll(seconds * 1000):
            with suppress(BlockingIOError):
                os.read(fd, 1 << 16)

    def moved_to(self, folder: JobFolder, wake_fd: int) -> None:
        # The parents go on writing to the lifeline that they have.
        self._folder, self._wake_fds = folder, [self._wake_fds[0], wake_fd]

    def tell(self, message: str) -> None:
        with suppress(OSError):
            fd = os.open(f"{self._folder.path}/{_PIPE}", os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fd, f"gpuyard: {printable(message)}\n".encode())
            finally:
                os.close(fd)

    def close(self) -> None:
        if self._state_fd >= 0:
            os.close(self._state_fd)
            self._state_fd = -1
