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
    def tell(*_: object) -> None:
        with suppress(GpuyardError):
            resize(*size())

    before = signal.signal(signal.SIGWINCH, tell)
    tell()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, before)
