"""Every failure that a caller is meant to handle."""

from collections.abc import Iterable, Mapping


class GpuyardError(Exception):
    """A failure with a cause and, where there is one, a remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class InvalidInput(GpuyardError, ValueError):
    """A flag, setting, file or argument is wrong. Nothing was booked."""


class InvalidField(InvalidInput):
    """Bad input in a named field, which a file reader can turn into a line number."""

    def __init__(self, field: str, problem: str, remedy: str = "") -> None:
        super().__init__(f"{field}: {problem}", remedy)
        self.args = (field, problem, remedy)
        self.field = field
        self.problem = problem

    def under(self, parent: str) -> "InvalidField":
        return InvalidField(f"{parent}.{self.field}", self.problem, self.remedy)


class UnfitImage(InvalidInput):
    """An image is not built for any card that its container could get."""


class Refused(GpuyardError):
    """A request was not granted. `reasons` gives each device's reason, by device id."""

    def __init__(
        self, cause: str, remedy: str = "", reasons: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(cause, remedy)
        self.reasons = dict(reasons or {})


class NoRoom(Refused):
    """The request would fit later, and the caller chose not to wait."""


class NeverFits(Refused):
    """The request would not fit even if this host were idle."""

    container = "main"


class NoDevices(NeverFits):
    """This host has no device that a driver answers for."""


class NotFound(GpuyardError):
    """The caller has no workload of that name."""


class StateError(GpuyardError):
    """The ledger or the owner's files cannot be read or written."""


class Hindered(GpuyardError):
    """A failure whose cause may pass, so that a queued job is tried again."""


class StateHindered(StateError, Hindered):
    """The disk is full, the ledger is locked, or there are too few descriptors."""


class EngineError(GpuyardError):
    """Docker or Podman refused, or does not answer. `status` is its HTTP status, if it gave one."""

    def __init__(self, cause: str, remedy: str = "", status: int | None = None) -> None:
        super().__init__(cause, remedy)
        self.status = status


class ClusterError(GpuyardError):
    """Kubernetes refused, or does not answer. `status` is its HTTP status, if it gave one."""

    def __init__(self, cause: str, remedy: str = "", status: int | None = None) -> None:
        super().__init__(cause, remedy)
        self.status = status


class WaitTimeout(GpuyardError, TimeoutError):
    """A wait ran out of time. The workload is unaffected."""


class CannotStart(GpuyardError):
    """The command cannot be run. `exit_code` is what a shell would give."""

    def __init__(self, cause: str, remedy: str = "", exit_code: int = 125) -> None:
        super().__init__(cause, remedy)
        self.exit_code = exit_code


class StartHindered(CannotStart, Hindered):
    """A start met a missing folder, or the host is short of processes or memory."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a remedy for an unknown word: its nearest known one, or else all of them."""
    from difflib import get_close_matches

    known = list(choices)
    if close := get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else ""


def quote(value: object) -> str:
    """Format a user's value for an error message: escaped, and cut if it is long."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
