"""A text file, however an editor saved it."""

import io
import json
import sys

from gpuyard.model.errors import InvalidInput
from gpuyard.model.units import MIB, format_bytes

MOST_FILE_BYTES = MIB
MOST_DEPTH = 64
TOO_DEEP = f"nested more than {MOST_DEPTH} deep", "Flatten it."


def read_file(path: str) -> str:
    """Return the text of `path`, or of stdin for `-`, with Unix line ends."""
    return decode(read_bytes(path, MOST_FILE_BYTES), path)


def read_bytes(path: str, most_bytes: int) -> bytes:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(most_bytes + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(most_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInput(f"cannot read {path}: {reason}", "Check the path.") from None
    if len(data) > most_bytes:
        cause = f"{path} is larger than {format_bytes(most_bytes)}"
        raise InvalidInput(cause, "Check that this is the right file.")
    return data


def decode(data: bytes, path: str) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte order mark, to text with Unix line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InvalidInput(
            f"{path}:{line}: not valid {error.encoding.upper()}", "Save the file as UTF-8."
        ) from None
