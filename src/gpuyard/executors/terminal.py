"""Joining this process's stdin, stdout, stderr and terminal to a container's."""

import os
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby

from gpuyard.executors.output import Output
from gpuyard.model.errors import GpuyardError

Feed = Callable[[Iterable[bytes]], None]
Resize = Callable[[int, int], object]
_SIZE_CHECK_SECONDS = 0.1


def size() -> tuple[int, int]:
    """Return the terminal's rows and columns."""
    for fd in (1, 0, 2):
        with suppress(OSError):
            if (found := os.get_terminal_size(fd)).lines:
                return found.lines, found.columns
    return 24, 80


def write(batch: Iterable[Output]) -> None:
    for fd, run in groupby(batch, key=lambda output: output[0]):
        data = memoryview(b"".join(output[1] for output in run))
        while data:
            data = data[os.write(fd, data) :]


def relay(output: Iterable[list[Output]], feed: Feed | None, resize: Resize | None) -> None:
    """Return when the output ends. It has `feed` if it takes stdin, and `resize` if a terminal."""
    with ExitStack() as undo:
        if resize:
            undo.enter_context(_following_size(resize))
        if resize and feed and os.isatty(0):
            undo.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
        if feed:
            threading.Thread(target=_feed, args=(feed,), daemon=True).start()
        for batch in output:
            write(batch)


def _feed(feed: Feed) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTTIN})
    feed(iter(lambda: os.read(0, 1 << 16), b""))


@contextmanager
def _following_size(resize: Resize) -> Iterator[None]:
    """Pass on the size, now and as it changes.

    It is polled, since Python handles a SIGWINCH that comes just before a wait only after it.
    """
    is_done, told = threading.Event(), (0, 0)

    def tell() -> None:
        nonlocal told
        with suppress(GpuyardError):  # Tried again: the program may not have started yet.
            if (now := size()) != told:
                resize(*now)
                told = now

    def follow() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not is_done.wait(_SIZE_CHECK_SECONDS):
            tell()

    tell()
    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
