"""Turning the system's errors into ours, and carrying a child's failure to its parent."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from gpuyard.model.errors import CannotStart, GpuyardError, StateError, StateHindered
from gpuyard.model.text import valid_unicode

# A shortage of descriptors, processes or memory.
PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)
FULL_DISK_REMEDY = "Free some space there and try again. Running workloads are not affected."


@contextmanager
def state_errors(path: str) -> Iterator[None]:
    try:
        yield
    except GpuyardError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StateHindered(f"the disk that holds {path} is full", FULL_DISK_REMEDY) from None
        if error.errno in PASSING_ERRORS:
            raise StateHindered(f"cannot use {path}: {error.strerror}", "Try again.") from None
        remedy = "Check that folder, or name another with GPUYARD_HOME."
        if isinstance(error, PermissionError):
            remedy = "Ask to join the group that owns it, then log in again; see `gpuyard setup`."
        raise StateError(f"cannot use {path}: {error.strerror or error}", remedy) from None


def encode_failure(error: BaseException) -> bytes:
    known = error if isinstance(error, GpuyardError) else CannotStart(f"a helper failed: {error!r}")
    words = valid_unicode(known.cause)[:1000], valid_unicode(known.remedy)
    return msgspec.json.encode(
        [*words, getattr(known, "exit_code", 125), isinstance(known, StateHindered)]
    )


def decode_failure(data: bytes) -> GpuyardError:
    try:
        cause, remedy, exit_code, passes = msgspec.json.decode(
            data, type=tuple[str, str, int, bool]
        )
    except (msgspec.DecodeError, UnicodeDecodeError):
        last_line = data.decode(errors="replace").strip().rpartition("\n")[2]
        return CannotStart(f"a helper did not start: {last_line}", "Reinstall gpuyard.")
    return StateHindered(cause, remedy) if passes else CannotStart(cause, remedy, exit_code)
