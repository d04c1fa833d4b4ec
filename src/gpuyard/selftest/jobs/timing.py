"""Timing work by the monotonic clock, which all processes of a host share."""

import time
from collections.abc import Callable


def step_ends(step: Callable[[], object], begin_at: float, end_at: float) -> list[float]:
    """Repeat a step from now until `end_at`. Return when each ended, in seconds from `begin_at`."""
    ends: list[float] = []
    while not ends or time.monotonic() < end_at:
        step()
        ends.append(round(time.monotonic() - begin_at, 6))
    return ends


def steps_per_second(step: Callable[[], object], seconds: float) -> float:
    """Time whole steps, after one that is not counted."""
    step()
    began_at = time.monotonic()
    ends = step_ends(step, began_at, began_at + seconds)
    return len(ends) / ends[-1]
