"""Small kernel files. One that is missing or malformed costs one value, not the device."""

import os


def read_text(path: str) -> str | None:
    # A file object would double the system calls, and a look reads hundreds of these.
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            data = b""
            while part := os.read(fd, 1 << 14):
                data += part
        finally:
            os.close(fd)
    except OSError:
        return None
    return data.decode(errors="replace").strip()


def read_int(path: str, base: int = 10) -> int | None:
    try:
        return int(read_text(path) or "", base)
    except ValueError:
        return None


def read_table(path: str) -> dict[str, int]:
    """Read the numeric rows of a `name value` or `name: value` file."""
    rows = (line.replace(":", " ").split() for line in (read_text(path) or "").splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def list_names(path: str) -> list[str]:
    """List a folder's entries, with `node2` before `node10`."""
    try:
        return sorted(os.listdir(path), key=lambda name: (len(name), name))
    except OSError:
        return []
