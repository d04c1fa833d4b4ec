"""Named pipes that show who is still there.

A holder keeps its pipe open for reading, as it would hold a file lock, and the kernel lets go
when it dies. Unlike a lock, a pipe also lets any member wake the holder, or sleep until it is
gone. That works between users and PID namespaces, and needs no polling.
"""

import errno
import fcntl
import os
import select
import stat
import termios
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from gpuyard.ledger.folder import StateFolder
from gpuyard.system.sysfs import list_names

GIVEN_UP = ".given-up"
# A holder that has not read for this long after it was woken is stuck.
STUCK_SECONDS = 5


class Lifeline:
    """The held end, and the claims of the booking that it stands for.

    It has no finalizer, so a forked child may close or keep it as it needs.
    """

    def __init__(self, fd: int, claim_fds: Sequence[int] = ()) -> None:
        self.fd, self.claim_fds = fd, list(claim_fds)

    @property
    def fds(self) -> list[int]:
        return [self.fd, *self.claim_fds]

    def drain(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.fd, 1 << 16)

    def wait(self, seconds: float) -> None:
        """Return when woken, or when the time is up."""
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        poller.poll(seconds * 1000)

    def close(self) -> None:
        if self.fd >= 0:
            for fd in self.fds:
                os.close(fd)
            self.fd, self.claim_fds = -1, []


class Lifelines:
    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self.path = folder.make_folder("ledger/holders")

    def hold(self, name: str) -> Lifeline:
        path = f"{self.path}/{name}"
        self._folder.make_pipe(path)
        return Lifeline(os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW))

    def watch(self, name: str) -> int | None:
        """Return a descriptor that polls as an error once the holder is gone, or None if it is."""
        try:
            fd = os.open(f"{self.path}/{name}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT, errno.ELOOP, errno.EISDIR):
                return None
            raise
        if stat.S_ISFIFO(os.fstat(fd).st_mode):
            return fd
        os.close(fd)
        return None

    def is_held(self, name: str) -> bool | None:
        """Whether a process holds the lifeline. None where we may not ask."""
        with suppress(PermissionError), self._opened(name) as fd:
            return fd is not None
        return None

    def give_up(self, name: str) -> bool:
        """Say that its holder, who lives on, is done. A new name needs no room on the disk."""
        with suppress(OSError):
            os.rename(f"{self.path}/{name}", f"{self.path}/{name}{GIVEN_UP}")
            return True
        return False

    def is_given_up(self, name: str) -> bool:
        return os.path.lexists(f"{self.path}/{name}{GIVEN_UP}")

    def named(self, prefix: str) -> list[str]:
        return [name for name in list_names(self.path) if name.startswith(prefix)]

    def wake(self, name: str) -> bool:
        """Wake the holder. False if there is none."""
        with suppress(OSError), self._opened(name) as fd:
            # Not again, so that the pipe's time stays that of the first call that went unanswered.
            if fd is not None and not _is_unread(fd):
                os.write(fd, b"!")
            return fd is not None
        return False

    def is_stuck(self, name: str) -> bool:
        """Whether its holder was woken a while ago, and has still not answered."""
        with suppress(OSError), self._opened(name) as fd:
            if fd is not None and _is_unread(fd):
                return abs(time.time() - os.fstat(fd).st_mtime) > STUCK_SECONDS
        return False

    @contextmanager
    def _opened(self, name: str) -> Iterator[int | None]:
        fd = self.watch(name)
        try:
            yield fd
        finally:
            if fd is not None:
                os.close(fd)


def _is_unread(fd: int) -> bool:
    return any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
