"""Lengths of time and times to come, as people read them."""

import math
import time
from datetime import datetime

from gpuyard.model.units import format_duration, format_rough_duration

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# Below each length, the step that it is rounded to.
_GUESS_STEPS = (
    *((_MINUTE, 5), (15 * _MINUTE, _MINUTE), (_HOUR, 5 * _MINUTE)),
    *((4 * _HOUR, 30 * _MINUTE), (2 * _DAY, _HOUR), (math.inf, _DAY)),
)
_BOUND_STEPS = (_MINUTE, 1), (_DAY, _MINUTE), (math.inf, _HOUR)


def seconds_until(moment: datetime) -> float:
    return moment.timestamp() - time.time()


def format_guess(seconds: float) -> str:
    """Format an estimate with no more digits than it deserves: 9m59s is `10m`."""
    step = next(step for below, step in _GUESS_STEPS if seconds < below)
    return format_duration(max(round(seconds / step), 1) * step)


def format_bound(seconds: float) -> str:
    """Format the most that something takes. It is rounded up, so that it stays true."""
    step = next(step for below, step in _BOUND_STEPS if seconds < below)
    return format_duration(max(math.ceil(seconds / step), 1) * step)


def format_minutes(seconds: float) -> str:
    """Format a length of time without its seconds, so that it seldom changes on a screen."""
    if seconds < _HOUR:
        return f"{int(seconds // _MINUTE)}m" if seconds >= _MINUTE else "<1m"
    return format_rough_duration(seconds)


def expected_start(epoch_seconds: float | None, *, is_firm: bool) -> str:
    """Say when a waiter starts, and whether that is firm. Empty if nobody can tell."""
    if epoch_seconds is None:
        return ""
    seconds = epoch_seconds - time.time()
    if is_firm:
        return f"within {format_bound(seconds)} (firm)" if seconds > 0 else "now"
    return f"in about {format_guess(seconds)} (a guess)"
