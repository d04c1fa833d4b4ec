"""Starting the user's programs from inside a job, as if no Python stood before them."""

import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from subprocess import Popen

STEP_NAME = "srun"
_PASSED_ON = {
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH")
}


def say(message: str) -> None:
    print(f"gpuyard: {message}", file=sys.stderr, flush=True)


def inherited_env() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python gives itself under the C locale."""
    env = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    with open("/proc/self/environ", "rb") as file:
        for entry in file.read().split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                env["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return env


def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise OSError(error.errno, error.strerror, command[0]) from None


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def end_as(return_code: int) -> NoReturn:
    """Exit with the status that a shell gives for a child's end."""
    sys.exit(128 - return_code if return_code < 0 else return_code)


class Children:
    """Starts processes, and takes the signals that are meant for them from then on."""

    def __init__(self) -> None:
        self._awaited = _PASSED_ON | {signal.SIGCHLD}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)

    def start(self, command: Sequence[str], env: Mapping[str, str], **how: Any) -> "Popen[bytes]":
        from subprocess import Popen

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        return Popen(command, env=env, close_fds=False, preexec_fn=unblock, **how)

    def next_signal(self) -> int | None:
        """Wait for a signal to pass on. None if there is none, as when a child has ended."""
        from gpuyard.system import procfs

        received = signal.sigwaitinfo(self._awaited)
        if received.si_signo == signal.SIGTERM:
            # A keeper that stops a job sends it to every process, and none should get it twice.
            sender = procfs.stat(received.si_pid)
            return None if sender and sender.is_helper else signal.SIGTERM
        return None if received.si_signo == signal.SIGCHLD else received.si_signo
