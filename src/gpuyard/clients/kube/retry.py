"""Which failures of a call are worth another try, and when."""

import ssl
import time

import httpx2

from gpuyard.model.errors import ClusterError

_PAUSES_SECONDS = (0, 0.1, 0.2, 0.4, 0.8, 1.6)
# A server that asks for more than this is reported, so that no command seems to hang.
_MOST_ASKED_SECONDS = 8
_BREAKS = (
    ConnectionResetError,
    BrokenPipeError,
    ssl.SSLEOFError,
    ssl.SSLSyscallError,
    ssl.SSLZeroReturnError,
)


class PassingFailure(ClusterError):
    """The connection broke, or the server asked to be called again."""

    asked_seconds = 0


def has_broken(error: Exception) -> bool:
    """Return whether a connection broke. A refusal, a bad certificate or a timeout would recur."""
    # The transport's own error is the cause, and holds the system's.
    wrapped = error.__cause__.args if error.__cause__ else ()
    return isinstance(error, httpx2.RemoteProtocolError) or any(
        isinstance(each, _BREAKS) for each in wrapped
    )


def as_asked(refusal: ClusterError, response: httpx2.Response) -> ClusterError:
    """Return the refusal, as a passing one if the server says when to call again."""
    asked = response.headers.get("Retry-After", "")
    is_busy = response.status_code == httpx2.codes.TOO_MANY_REQUESTS or response.is_server_error
    if not (is_busy and asked.isdecimal() and len(asked) < 10):
        return refusal
    failure = PassingFailure(refusal.cause, status=refusal.status)
    failure.asked_seconds = int(asked)
    return failure


class Retry:
    """The tries of one call, and the pauses between them."""

    def __init__(self) -> None:
        self._pauses_seconds, self._asked_seconds = iter(_PAUSES_SECONDS), 0

    def wait_or_raise(self, failure: PassingFailure) -> None:
        pause_seconds = next(self._pauses_seconds, None)
        self._asked_seconds += failure.asked_seconds
        if pause_seconds is None or self._asked_seconds > _MOST_ASKED_SECONDS:
            raise failure
        time.sleep(max(pause_seconds, failure.asked_seconds))
