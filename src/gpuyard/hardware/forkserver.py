"""A fork server for each vendor, so that repeated detection starts no new interpreter.

A fork server is a child that runs each of one vendor's detections in a fork of itself. It
never loads the library, so it holds no device open, and a new driver is met by the next detection.
It reads a task per line, and writes empty lines while it works and then a line of JSON.
"""

import gc
import os
import select
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from time import monotonic

import msgspec
from msgspec import Struct

from gpuyard.hardware import subprocess_probe
from gpuyard.hardware.probe import Detection, Probe
from gpuyard.system import procfs
from gpuyard.system.sysfs import list_names

IDLE_SECONDS = 90
_SIGN_OF_LIFE_SECONDS = 1


class _Answer(Struct):
    result: Detection
    has_answered: bool


class _ForkServer:
    def __init__(self, env: dict[str, str], circumstances: object) -> None:
        self.circumstances = circumstances
        # By descriptor. A caller may close them all, and then open other files under their numbers.
        self._inodes: dict[int, int] = {}
        self._process: procfs.Stat | None = None
        try:
            # Its end stays open here too, or a task for one that has ended would raise SIGPIPE.
            its_tasks, self._tasks = self._pipe()
            self._answers, its_answers = self._pipe()
            words = sys.executable, "-P", "-m", __name__, str(IDLE_SECONDS)
            actions = [
                (os.POSIX_SPAWN_DUP2, its_tasks, 0),
                (os.POSIX_SPAWN_DUP2, its_answers, 1),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_RDWR, 0),
            ]
            # A group of its own keeps the terminal's signals from it.
            pid = os.posix_spawn(
                sys.executable or "", words, env, file_actions=actions, setpgroup=0, setsigmask=()
            )
        except OSError:
            self.close()
            raise
        self._process = procfs.stat(pid)
        os.close(its_answers)
        del self._inodes[its_answers]

    def _pipe(self) -> tuple[int, int]:
        ends = os.pipe()
        self._inodes |= {fd: os.fstat(fd).st_ino for fd in ends}
        return ends

    def _owns(self, fd: int) -> bool:
        with suppress(OSError):
            return os.fstat(fd).st_ino == self._inodes[fd]
        return False

    def ask(self, probe: Probe, timeout_seconds: float) -> _Answer | None:
        if not all(map(self._owns, self._inodes)):
            return None
        with suppress(OSError, msgspec.DecodeError):
            os.write(self._tasks, subprocess_probe.task_for(probe, timeout_seconds) + b"\n")
            patience_seconds = timeout_seconds + subprocess_probe.START_SECONDS
            if line := subprocess_probe.follow(probe, self._answers, patience_seconds):
                return msgspec.json.decode(line, type=_Answer)
        return None

    def close(self) -> None:
        for fd in filter(self._owns, self._inodes):
            os.close(fd)

    def end(self) -> None:
        self.close()
        # If the caller has reaped it, its pid may be another's by now.
        own = self._process
        if own and (now := procfs.stat(own.pid)) and now.start_ticks == own.start_ticks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(own.pid, signal.SIGKILL)
                subprocess_probe.finish(own.pid)


# By vendor. One is taken out while it is asked, so that threads need no lock.
_waiting: dict[str, _ForkServer] = {}


def detect_again(probe: Probe, folders: Sequence[str], timeout_seconds: float) -> Detection:
    """Detect through the vendor's fork server, or in a new process if that server fails."""
    name = probe.vendor.name
    subprocess_probe.refuse_if_hung(name)
    env = subprocess_probe.environment(probe, folders)
    env.pop(procfs.WORKLOAD_VARIABLE, None)
    # The loader remembers which folders did not exist.
    present = list(filter(os.path.isdir, env["LD_LIBRARY_PATH"].split(":")))
    circumstances = env, present, os.getresuid(), os.getgroups(), _working_folder()
    server, answer = _waiting.pop(name, None), None
    try:
        if server and server.circumstances == circumstances:
            answer = server.ask(probe, timeout_seconds)
        if answer is None:
            if server:
                server.end()
            server = None
            with suppress(OSError):
                server = _ForkServer(env, circumstances)
                answer = server.ask(probe, timeout_seconds)
    finally:
        if server and not (answer and _waiting.setdefault(name, server) is server):
            server.end()
    if answer is None:
        return subprocess_probe.detect_in_child(probe, folders, timeout_seconds)
    if not answer.has_answered:
        raise subprocess_probe.NoAnswer(answer.result)
    return answer.result


def _working_folder() -> str:
    with suppress(OSError):
        return os.getcwd()
    return ""


def end_all() -> None:
    while _waiting:
        _waiting.popitem()[1].end()


def _disown_all() -> None:
    while _waiting:
        _waiting.popitem()[1].close()


os.register_at_fork(after_in_child=_disown_all)


def _serve(idle_seconds: float) -> None:
    for fd in set(map(int, list_names("/proc/self/fd"))) - {0, 1, 2}:
        with suppress(OSError):
            os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while True:
        if select.select([0], [], [], idle_seconds)[0]:
            if not (task := sys.stdin.buffer.readline()):
                return
            sys.stdout.buffer.write(msgspec.json.encode(_look(task)) + b"\n")
            sys.stdout.buffer.flush()
        # Its successor would not know of a look that is stuck in the kernel, and add another.
        elif not subprocess_probe.has_stuck_child():
            return


def _look(task: bytes) -> _Answer:
    probe, timeout_seconds = subprocess_probe.probe_of(task)
    shown_at = monotonic()

    def show_life(_: str) -> None:
        nonlocal shown_at
        if monotonic() - shown_at > _SIGN_OF_LIFE_SECONDS:
            shown_at = monotonic()
            os.write(1, b"\n")

    probe.report_step = show_life
    import_module(f"gpuyard.hardware.{probe.vendor.detector}")
    gc.freeze()  # Or a collection in each fork would copy every page.
    try:
        return _Answer(
            subprocess_probe.detect_in_child(probe, (), timeout_seconds), has_answered=True
        )
    except subprocess_probe.NoAnswer as failure:
        return _Answer(failure.result, has_answered=False)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
    os._exit(0)
