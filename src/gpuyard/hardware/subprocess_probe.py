"""Detection in a process of its own, whose crash or hang costs that vendor alone.

No two vendors' libraries ever meet either, though some have the same symbols and file names. The
child writes a line for each step that it begins, and then its result as a line of JSON.
"""

import os
import resource
import select
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import NoReturn

import msgspec
from msgspec import Struct

from gpuyard.hardware.probe import SEE_KERNEL_LOG, Detection, Probe
from gpuyard.hardware.vendors import Vendor
from gpuyard.system.sysfs import list_names

_ANSWER_FD = 3
START_SECONDS = 10
# A hung driver is left alone for this many timeouts, so that it does not stall every look.
_TIMEOUTS_OF_REST = 6


class NoAnswer(Exception):
    def __init__(self, result: Detection) -> None:
        self.result = result


class _Task(Struct):
    vendor: Vendor
    root: bytes
    library_path: bytes
    links: bool
    slow_readings: bool
    timeout_seconds: float


class _Hang(Struct):
    pid: int
    result: Detection
    rests_until: float


_hangs: dict[str, _Hang] = {}


def refuse_if_hung(name: str) -> None:
    # A process that waits in the kernel outlives SIGKILL, and such must not pile up.
    if (hang := _hangs.get(name)) and (_end_of(hang.pid) is None or monotonic() < hang.rests_until):
        raise NoAnswer(hang.result)
    _hangs.pop(name, None)


def has_stuck_child() -> bool:
    return any(_end_of(hang.pid) is None for hang in _hangs.values())


def detect_in_child(probe: Probe, folders: Sequence[str], timeout_seconds: float) -> Detection:
    """Run a detector in a child process. `folders` join the loader's path for its library."""
    refuse_if_hung(name := probe.vendor.name)
    try:
        pid, answer_fd = _start(probe, folders, timeout_seconds)
    except OSError as error:
        reason = f"cannot start {sys.executable or 'Python'} to ask its driver: {error.strerror}"
        raise NoAnswer(Detection("broken", reason)) from None
    try:
        last_line = follow(probe, answer_fd, timeout_seconds)
    finally:
        os.close(answer_fd)
        status = finish(pid)
    if last_line is None or status == -signal.SIGALRM:
        result = probe.timed_out(timeout_seconds)
        _hangs[name] = _Hang(pid, result, monotonic() + _TIMEOUTS_OF_REST * timeout_seconds)
        raise NoAnswer(result)
    if last_line:
        try:
            return msgspec.json.decode(last_line, type=Detection)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise NoAnswer(Detection("broken", f"its library gave garbage: {error}")) from None
    how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    raise NoAnswer(Detection("broken", f"{probe.step} crashed ({how}); {SEE_KERNEL_LOG}"))


def _start(probe: Probe, folders: Sequence[str], timeout_seconds: float) -> tuple[int, int]:
    reader, writer = os.pipe()
    try:
        if can_fork(folders):
            if not (pid := os.fork()):
                _answer(probe, writer, timeout_seconds)
            return pid, reader
        return _spawn(probe, folders, writer, timeout_seconds), reader
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)


def can_fork(folders: Sequence[str]) -> bool:
    """Whether the child can be forked.

    That is far quicker than a new interpreter, but it keeps the loader's path and needs one thread.
    """
    with suppress(OSError):
        return not folders and len(os.listdir("/proc/self/task")) == 1
    return False


def task_for(probe: Probe, timeout_seconds: float) -> bytes:
    task = _Task(
        probe.vendor,
        os.fsencode(probe.root),
        os.fsencode(probe.library_path),
        probe.wants_links,
        probe.wants_slow_readings,
        timeout_seconds,
    )
    return msgspec.json.encode(task)


def probe_of(text: str | bytes) -> tuple[Probe, float]:
    """Decode a probe and its timeout."""
    task = msgspec.json.decode(text, type=_Task)
    root = os.fsdecode(task.root)
    probe = Probe(task.vendor, root, links=task.links, slow_readings=task.slow_readings)
    probe.library_path = os.fsdecode(task.library_path)
    return probe, task.timeout_seconds


def environment(probe: Probe, folders: Sequence[str]) -> dict[str, str]:
    env = {key: text for key, text in os.environ.items() if key not in ("LD_PRELOAD", "LD_AUDIT")}
    given = [env.get("LD_LIBRARY_PATH", "")]
    path = [*folders, *given] if "/" in probe.library_path else [*given, *folders]
    return env | {"LD_LIBRARY_PATH": ":".join(filter(None, path))}


def _spawn(probe: Probe, folders: Sequence[str], writer: int, timeout_seconds: float) -> int:
    words = sys.executable, "-P", "-m", __name__, task_for(probe, timeout_seconds)
    env = environment(probe, folders)
    actions = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_RDWR, 0)]
    return os.posix_spawn(sys.executable or "", words, env, file_actions=actions)


def follow(probe: Probe, fd: int, timeout_seconds: float) -> bytes | None:
    """Read the child's steps, and return its result's line.

    That is empty if the child ends without one, and None if it hangs.
    """
    poller, pending, patience_seconds = select.poll(), b"", timeout_seconds + START_SECONDS
    poller.register(fd, select.POLLIN)
    while poller.poll(min(patience_seconds, 86400) * 1000):
        if not (data := os.read(fd, 1 << 16)):
            return b""
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"{"):
                return line
            probe.begin(line.decode(errors="replace"))
            patience_seconds = timeout_seconds
    return None


def _end_of(pid: int) -> int | None:
    """Return the child's exit code, or None while it lives."""
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # The caller's own SIGCHLD handling has taken it.
        return 0
    return os.waitstatus_to_exitcode(status) if ended else None


def finish(pid: int) -> int | None:
    if (status := _end_of(pid)) is None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        deadline = monotonic() + 1
        while (status := _end_of(pid)) is None and monotonic() < deadline:
            sleep(0.0002)
    return status


def _answer(probe: Probe, fd: int, timeout_seconds: float) -> NoReturn:
    def report(step: str) -> None:
        # So that it ends also when its parent has been killed.
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds + 1)
        os.write(_ANSWER_FD, step.encode(errors="replace") + b"\n")

    try:
        _let_go(fd)
        probe.report_step = report
        result = msgspec.json.encode(probe.run())
        with open(_ANSWER_FD, "wb") as answer:
            answer.write(result + b"\n")
    finally:
        os._exit(0)


def _let_go(answer_fd: int) -> None:
    """Drop the caller's terminal, handlers and files. A held lock would keep a booking alive."""
    signal.set_wakeup_fd(-1)
    fatal = {signal.SIGALRM, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE}
    for number in fatal:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - fatal)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(answer_fd, _ANSWER_FD)
    os.set_inheritable(_ANSWER_FD, False)
    quiet = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(quiet, standard)
    # Replaced and not closed, since the caller's objects may yet close their numbers.
    for fd in map(int, list_names("/proc/self/fd")):
        if fd > _ANSWER_FD:
            os.dup2(quiet, fd)


if __name__ == "__main__":
    _probe, _timeout_seconds = probe_of(sys.argv[1])
    _answer(_probe, 1, _timeout_seconds)
