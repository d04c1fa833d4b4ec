"""The errors that this API's callers catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuyard.model.errors import GpuyardError, InvalidInput


class UnsupportedError(Exception):
    """The error for when no engine or cluster answers."""


class OperationError(Exception):
    """Any other failure. Its `__context__` is gpuyard's own error."""


class InvalidValue(OperationError, ValueError):
    """A plan, an argument or a setting is wrong."""


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except GpuyardError as error:
        kind = InvalidValue if isinstance(error, InvalidInput) else OperationError
        # GPUStack shows an error's `__cause__` after it, which would say everything twice.
        raise kind(str(error))  # noqa: B904
