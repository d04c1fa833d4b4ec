"""A job in the foreground, where `gpuyard run` stands in for the command before the shell.

Client, keeper and command share the shell's process group and terminal. The client passes on
the signals meant for it alone, stops when the command stops, and ends as the command ended.
"""

import mmap
import os
import signal
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from gpuyard.executors.interface import Foreground, Handle, Launch
from gpuyard.executors.process import signals
from gpuyard.executors.process.plan import ProcessPlan
from gpuyard.executors.process.spawn import open_output, spawn
from gpuyard.executors.process.task import UNKNOWN_END, ProcessTask, ended_with
from gpuyard.hardware.detection import end_forkservers
from gpuyard.model.errors import CannotStart, GpuyardError
from gpuyard.model.statuses import (
    CLIENT_KILLED,
    CUT_SHORT_EXIT_CODE,
    EVICTIONS,
    STOPPED,
    Observation,
)
from gpuyard.system import descriptors, libc, procfs, shutdown
from gpuyard.system.failures import decode_failure, encode_failure
from gpuyard.system.procfs import KEEPER_NAME, ProcessId, Stat

# How soon after a signal to the process group the client's copy of it arrives.
_ECHO_SECONDS = 1
# The `si_code` of a signal that kill(2) sent.
_SI_USER = 0
# Begins the keeper's report of an end, as opposed to that of a failure.
_ENDED = b"="
_ANY_CHANGE = os.WEXITED | os.WSTOPPED | os.WCONTINUED


class _SharedStatus:
    """The job's wait status, in memory that the client shares in case the keeper is killed."""

    def __init__(self) -> None:
        self._digits = mmap.mmap(-1, 8)

    def store(self, wait_status: int) -> None:
        self._digits[:] = b"%08d" % wait_status

    def load(self) -> int | None:
        return int(digits) if (digits := self._digits[:].rstrip(b"\0")) else None


def run(plan: ProcessPlan, job: Foreground) -> int:
    """Run the job and return its wait status. This takes over the process's signals, for good."""
    end_forkservers()
    libc.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.HANDLED)
    answer, report = os.pipe()
    client, reaped = os.getpid(), _SharedStatus()
    if (keeper := os.fork()) == 0:
        _keep(plan, job, client, mask, report, reaped)
    os.close(report)
    descriptors.close_all_but([*job.fds, answer])
    descriptors.point_at_null((0, 1))
    _relay_until_exit(keeper, job)
    with open(answer, "rb") as pipe:
        message = pipe.read()
    if message.startswith(_ENDED):
        wait_status, end = msgspec.json.decode(message[1:], type=tuple[int | None, Observation])
    elif message:
        raise decode_failure(message)
    else:
        wait_status, end = _take_over(job, reaped)
    if end.reason in EVICTIONS:
        job.tell(end.message)
        if end.reason == "time_limit" or not wait_status:
            wait_status = None
    elif end.reason == STOPPED.reason and end.message != STOPPED.message:
        job.tell(end.message)
    if wait_status is None and end.exit_code is None:
        raise CannotStart(f"{job.folder.name} has ended, but {UNKNOWN_END.message}")
    return (end.exit_code or 0) << 8 if wait_status is None else wait_status


def _keep(
    plan: ProcessPlan,
    job: Foreground,
    client: int,
    mask: Iterable[int],
    report: int,
    reaped: _SharedStatus,
) -> NoReturn:
    """Be the job's parent and keeper, in a child of the client."""
    try:
        libc.set_process_name(KEEPER_NAME)
        libc.set_command_line(f"{KEEPER_NAME} {job.id}")
        libc.signal_on_parent_death(signals.CLIENT_GONE)
        libc.adopt_orphans()
        if os.getppid() == client:
            job.start(lambda launch: _start(plan, launch, mask))
            # The job was not there to get these. The client's copies will reach it instead.
            while signal.sigtimedwait(set(signals.FORWARDED) - {signal.SIGTERM}, 0):
                pass
            descriptors.close_all_but([*job.fds, report])
            descriptors.point_at_null((0, 1, 2))
            os.write(report, _ENDED + msgspec.json.encode(_watch(job, client, reaped)))
    except GpuyardError as error:
        os.write(report, encode_failure(error))
    finally:
        os._exit(0)


def _start(plan: ProcessPlan, launch: Launch, mask: Iterable[int]) -> Observation:
    def run_parent(command: list[str], env: dict[str, str], fds: list[int]) -> None:
        for fd in fds:
            os.set_inheritable(fd, True)
        actions = []
        if plan.output.path:
            output = open_output(plan)
            actions = [(os.POSIX_SPAWN_DUP2, output, fd) for fd in (1, 2)]
        os.posix_spawn(command[0], command, env, file_actions=actions)
        for fd in fds:
            os.set_inheritable(fd, False)

    def commit(pids: list[ProcessId]) -> None:
        if signal.SIGTERM in signal.sigpending():  # A shutdown starts nothing.
            raise CannotStart("it got SIGTERM before it started", "", CUT_SHORT_EXIT_CODE)
        launch.commit(Handle(main=pids[0], steward=ProcessId.of(os.getpid())), plan.obstacles)

    # posix_spawn leaves glibc's own two signals ignored.
    words = [("signal_mask", sum(1 << number - 1 for number in mask))]
    words += [("reset_signal", number) for number in signals.OF_LIBC if not _is_ignored(number)]
    spawn(plan, launch.held_fds, words, run_parent, commit)
    return Observation("running")


def _is_ignored(number: int) -> bool:
    with open("/proc/self/status", "rb") as status:
        bits = next(int(row.split()[1], 16) for row in status if row.startswith(b"SigIgn:"))
    return bool(bits >> number - 1 & 1)


def _watch(
    job: Foreground, client: int | None, reaped: _SharedStatus
) -> tuple[int | None, Observation]:
    handle = job.handle()
    assert handle and handle.main
    task = _ChildTask(job, handle.main, client, reaped)
    end = job.keep(task, replace(handle, steward=ProcessId.of(os.getpid())))
    task.signal_client(signal.SIGCONT)
    return task.wait_status, end


def _take_over(job: Foreground, reaped: _SharedStatus) -> tuple[int | None, Observation]:
    """Succeed a keeper that was killed, which made its children the client's."""
    last = job.observe()
    if last and not last.ended and job.handle():
        return _watch(job, None, reaped)
    return reaped.load(), last if last and last.ended else UNKNOWN_END


def _relay_until_exit(keeper: int, job: Foreground) -> None:
    told = ""
    while not os.waitpid(keeper, os.WNOHANG)[0]:
        received = signal.sigwaitinfo(signals.HANDLED)
        number = received.si_signo
        if number == signal.SIGTERM:
            shutdown.note_sigterm()
        if number in signals.RELAYED:
            _stop_as_by(signals.RELAYED[number], job)
        elif number in signals.RELAY_OF and received.si_pid != keeper:
            os.kill(keeper, signals.RELAY_OF[number])
        elif number == signal.SIGCHLD and received.si_code == _SI_USER and job.notice() != told:
            # The keeper has let go of the terminal, and sends this when it has something to say.
            job.tell(told := job.notice())


def _stop_as_by(number: int, job: Foreground) -> None:
    # Raised before the look, so that a SIGCONT that comes after the look cancels it.
    signal.raise_signal(number)
    if _has_resumed(job):
        signal.sigtimedwait([number], 0)
        return
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _has_resumed(job: Foreground) -> bool:
    """Whether the job runs again. Word of its stop stays queued while we are stopped."""
    if (handle := job.handle()) and handle.main:
        return not (found := handle.main.stat()) or found.state in "RSD"
    return False


class _ChildTask(ProcessTask):
    """A job whose parent is this process, which has `signals.HANDLED` blocked.

    `client` is the pid of the job's `gpuyard run`, or None where that is this very process.
    """

    def __init__(
        self, job: Foreground, main: ProcessId, client: int | None, reaped: _SharedStatus
    ) -> None:
        super().__init__(job.id, job.folder, main)
        self._job, self._client, self._reaped = job, client, reaped
        self._has_children = True
        self._request: Observation | None = None
        self._group_signals: dict[int, float] = {}
        self.wait_status = reaped.load()

    def poll(self) -> Observation | None:
        own = self._own_end()
        return CLIENT_KILLED if self._request is CLIENT_KILLED else own or self._request

    def _own_end(self) -> Observation | None:
        if self._client is None and self.main.stat() is None:
            end_forkservers()
        try:
            while child := os.waitid(os.P_ALL, 0, _ANY_CHANGE | os.WNOHANG | os.WNOWAIT):
                self._take_change(child)
        except ChildProcessError:
            self._has_children = False
        if self.wait_status is None:
            return None if self._has_children else UNKNOWN_END
        # A client that has taken over cannot tell a shutdown from a signal that was meant for it.
        # It assumes the shutdown, since unfinished work must never count as a success.
        return ended_with(self.wait_status, was_cut_short=shutdown.may_be_under_way())

    def _own_processes(self) -> Sequence[Stat]:
        end_forkservers()
        if not self._has_children:
            return []
        return procfs.descendants([os.getpid()], procfs.all_processes())

    def wait(self, seconds: float) -> None:
        if received := signal.sigtimedwait(signals.HANDLED, seconds):
            self._handle(received)

    def tell(self, message: str) -> None:
        if self._client is None and message == self._job.notice():
            self._job.tell(message)
        self.signal_client(signal.SIGCHLD)

    def _take_change(self, child: os.waitid_result) -> None:
        is_main = child.si_pid == self.main.pid and self.wait_status is None
        if child.si_code in (os.CLD_STOPPED, os.CLD_CONTINUED):
            # ECHILD if it has exited since, which the next look finds.
            with suppress(ChildProcessError):
                taken = os.waitid(os.P_PID, child.si_pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG)
                if taken and is_main:
                    self._follow_main(taken)
            return
        if is_main:  # Stored while the zombie still holds it for whoever comes after us.
            self.wait_status = child.si_status << 8 * (child.si_code == os.CLD_EXITED)
            self._reaped.store(self.wait_status)
        os.waitpid(child.si_pid, 0)

    def _follow_main(self, change: os.waitid_result) -> None:
        """Have the client stop and resume with the job, since the shell sees only the client."""
        if change.si_code == os.CLD_STOPPED:
            # The shell's SIGCONT would discard our copy, and the client's would then seem new.
            while own_copy := signal.sigtimedwait(procfs.TERMINAL_STOPS, 0):
                self._handle(own_copy)
            self.signal_client(signals.RELAY_OF.get(change.si_status, signal.SIGSTOP))
            if self._client is None:
                os.kill(os.getpid(), signal.SIGSTOP)
        else:
            self.signal_client(signal.SIGCONT)

    def signal_client(self, number: int) -> None:
        if self._client == os.getppid():
            with suppress(ProcessLookupError):
                os.kill(self._client, number)

    def _handle(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if number == signals.STOP:
            self._request = self._request or STOPPED
        elif number == signals.CLIENT_GONE:
            # Whoever killed `gpuyard run` meant the command.
            self._request = CLIENT_KILLED
            self.send_signal(signal.SIGKILL)
        elif number in signals.RELAYED:
            self._relay(signals.RELAYED[number])
        elif number in signals.FORWARDED:
            if self._client is None and received.si_pid:
                self.send_signal(number)
            self._group_signals[number] = time.monotonic()
            if number == signal.SIGTERM:
                shutdown.note_sigterm()

    def _relay(self, number: int) -> None:
        """Pass on a signal of the client's, unless the whole group got it, as with Ctrl-C."""
        # Not counted off, since two that come close together may merge for us or for the client.
        seen_at = self._group_signals.get(number)
        if seen_at is None or time.monotonic() - seen_at > _ECHO_SECONDS:
            self.send_signal(number)
        elif self.wait_status is None and os.getpgid(self.main.pid) == self.main.pid:
            # It made a group of its own. Run bare, it would have been that group's leader.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.main.pid, number)
