"""Whether this process may be part of a shutdown, which it only knows by its own SIGTERM."""

import signal
import time

# What ends this soon after a shutdown's SIGTERM was cut short by it. systemd waits 90 s.
SHUTDOWN_SECONDS = 300
_terminated_at: list[float] = []


def note_sigterm() -> None:
    """Remember a SIGTERM that this process outlives. Its forks remember it too."""
    _terminated_at[:] = [time.monotonic()]


def may_be_under_way() -> bool:
    is_recent = any(time.monotonic() - at < SHUTDOWN_SECONDS for at in _terminated_at)
    return is_recent or signal.SIGTERM in signal.sigpending()
