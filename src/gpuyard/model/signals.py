"""The signal that warns a job of its end."""

import re
from typing import NamedTuple

from gpuyard.model.errors import InvalidField, quote

# A preempted job gets at most this long after its warning, and again after SIGTERM.
LONGEST_NOTICE_SECONDS = 300
_NAMES = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH")


class WarnSignal(NamedTuple):
    number: int
    # How long before the end it is sent, if that was given.
    lead_seconds: int | None


def parse_warn_signal(text: str) -> WarnSignal:
    """Read `USR1`, `SIGUSR1@120` or `10@120`."""
    from signal import Signals

    numbers = {name: int(Signals[f"SIG{name}"]) for name in _NAMES}
    numbers |= {str(number): number for number in numbers.values()}
    match = re.fullmatch(r"(?:SIG)?(\w+)(?:@([0-9]{1,7})S?)?", text.strip().upper())
    if not match or match[1] not in numbers:
        remedy = f"Write USR1, or USR1@120 for 120 s ahead. The signals: {', '.join(_NAMES)}."
        raise InvalidField("warn_signal", f"{quote(text)} is not a signal that can warn", remedy)
    return WarnSignal(numbers[match[1]], None if match[2] is None else int(match[2]))


def notice_seconds(warn_signal: str | None, grace_seconds: float) -> float:
    """Return the time from a preempted job's warning to its SIGTERM."""
    if warn_signal is None:
        return 0
    lead_seconds = parse_warn_signal(warn_signal).lead_seconds
    return min(grace_seconds if lead_seconds is None else lead_seconds, LONGEST_NOTICE_SECONDS)
