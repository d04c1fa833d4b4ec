"""Histograms of waits and decisions. They are stored, since their processes end before a scrape."""

import os
import struct
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from gpuyard.ledger.folder import StateFolder
from gpuyard.model.errors import StateError

FILE_NAME = "timings-1"
DECISION_BOUNDS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
WAIT_BOUNDS_SECONDS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 48 * 3600)
# Of decisions and then of waits: a count for each bound and for beyond, and the microseconds.
_FIGURES = 12
_FILE = struct.Struct(f"<{2 * _FIGURES}Q")
_MOST_FIGURE = (1 << 64) - 1


class Durations:
    """A histogram."""

    def __init__(self, bounds_seconds: Sequence[float], figures: Sequence[int] = ()) -> None:
        self.bounds_seconds = bounds_seconds
        *self.counts, self.total_microseconds = figures or [0] * _FIGURES

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_seconds, seconds)] += 1
        self.total_microseconds += max(round(seconds * 1e6), 0)


class Timings:
    def __init__(self, stored: bytes = b"") -> None:
        """Read stored figures. A damaged file starts again from nothing, as a counter may."""
        figures = _FILE.unpack(stored) if len(stored) == _FILE.size else ()
        self.decisions = Durations(DECISION_BOUNDS_SECONDS, figures[:_FIGURES])
        self.waits = Durations(WAIT_BOUNDS_SECONDS, figures[_FIGURES:])

    def stored(self) -> bytes:
        both = self.decisions, self.waits
        figures = (x for each in both for x in (*each.counts, each.total_microseconds))
        return _FILE.pack(*(figure & _MOST_FIGURE for figure in figures))


def _path(folder: StateFolder) -> str:
    return f"{folder.path}/ledger/{FILE_NAME}"


def _open(folder: StateFolder, flags: int) -> int:
    return os.open(_path(folder), flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def read(folder: StateFolder) -> Timings | None:
    try:
        with open(_open(folder, os.O_RDONLY), "rb") as file:
            return Timings(file.read(_FILE.size) or b"")
    except FileNotFoundError:
        return Timings()
    except OSError:
        return None


def record(folder: StateFolder, decision_seconds: float, waits_seconds: Sequence[float]) -> None:
    """Add timings, and never fail. Call it inside a transaction, which keeps other writers out."""
    with suppress(OSError, StateError):
        folder.make_file(_path(folder))
        with open(_open(folder, os.O_RDWR), "r+b", buffering=0) as file:
            timings = Timings(file.read(_FILE.size))
            timings.decisions.add(decision_seconds)
            for seconds in waits_seconds:
                timings.waits.add(seconds)
            os.pwrite(file.fileno(), timings.stored(), 0)
