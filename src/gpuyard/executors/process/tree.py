"""Ending all of a workload's processes: politely, then by force."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from gpuyard.system.procfs import Stat

# After the command exits, time for the likes of `tee` to finish by themselves.
LINGER_SECONDS = 0.5
_RECHECK_SECONDS = 0.2


class Teardown:
    """Call `begin`, and then `advance` until it gives None."""

    def __init__(self, members: Callable[[], Sequence[Stat]]) -> None:
        self._members = members
        self._ask_at = self._force_at = math.inf
        self._has_asked = False
        # The name of each process that had to be ended, by its pid.
        self.signalled: dict[int, str] = {}

    def begin(self, after_seconds: float, grace_seconds: float) -> None:
        """Set when SIGTERM and SIGKILL are due. A second call can only bring them forward."""
        ask_at = monotonic() + after_seconds
        self._ask_at = min(self._ask_at, ask_at)
        self._force_at = min(self._force_at, ask_at + grace_seconds)

    def advance(self) -> float | None:
        """Send what is due. Gives the seconds until the next call, or None when all are gone."""
        members = self._members()
        if not members:
            return None
        now = monotonic()
        if now >= self._ask_at and not self._has_asked:
            self.signalled = {each.pid: each.name for each in members if not each.exited}
        if now >= self._force_at:
            self._has_asked = True
            _send(members, signal.SIGKILL)
        elif now >= self._ask_at and not self._has_asked:
            # Only once: processes that start after this are the workload's own cleaning up.
            self._has_asked = True
            _send(members, signal.SIGTERM)
            _send(members, signal.SIGCONT)
        due = [at - now for at in (self._ask_at, self._force_at) if at > now]
        return min([_RECHECK_SECONDS, *due])


def _send(members: Sequence[Stat], signal_number: int) -> None:
    for process in members:
        # One that we may not signal keeps the booking until it ends by itself.
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, signal_number)
