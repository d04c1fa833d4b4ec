"""Letting go of descriptors, for a process that outlives whoever opened them."""

import os
from collections.abc import Iterable
from contextlib import suppress


def close_all_but(kept: Iterable[int]) -> None:
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with suppress(OSError):
            os.close(fd)


def point_at_null(fds: Iterable[int]) -> None:
    """Replace them with /dev/null, so that the other end of a pipe does not wait for us."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    if null > 2:
        os.close(null)
