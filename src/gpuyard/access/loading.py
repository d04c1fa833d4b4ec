"""Whether a program's loader will load the limiter, read from the program itself."""

import os
import re
import shlex
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO

from msgspec import Struct

from gpuyard.model.errors import quote

# Gives a regular file's mode and content, which can only be read forwards, or raises OSError.
Opener = Callable[[str], AbstractContextManager[tuple[int, IO[bytes]]]]
# Beside a file's mode: it has capabilities, which its caller lacks.
_RAISES_CAPABILITIES = 1 << 20
_MACHINES = {"x86_64": 62, "aarch64": 183}
_HEAD_BYTES = 4096
_PT_INTERP = 3
_MOST_INTERPRETERS = 6
_USER_CHANGERS = ("setpriv", "runuser", "gosu", "su-exec", "chroot")
_ENV_OPTIONS = {"--ignore-environment": "i", "--unset": "u", "--chdir": "C", "--split-string": "S"}


class Files(Struct, frozen=True):
    open: Opener
    search_path: str
    working_dir: str
    # The loader's variables that name the limiter. In a container, a file may do that instead.
    variables: tuple[str, ...]
    # The limiter lies where only its owner can read it.
    is_private: bool = False


@contextmanager
def open_on_host(path: str) -> Iterator[tuple[int, IO[bytes]]]:
    if not os.path.isfile(path):
        raise FileNotFoundError(path)
    with open(path, "rb") as file:
        mode = os.fstat(file.fileno()).st_mode
        with suppress(OSError):
            if os.getuid() and os.getxattr(file.fileno(), "security.capability"):
                mode |= _RAISES_CAPABILITIES
        yield mode, file


def obstacle(command: Sequence[str], files: Files) -> str:
    """Why the limiter will not load in this command, or nothing. Scripts are followed."""
    for _ in range(_MOST_INTERPRETERS):
        if files.is_private and os.path.basename(command[0]) in _USER_CHANGERS:
            return f"{quote(command[0])} changes its user or root, and so cannot read the limiter"
        found = _read_program(command[0], files)
        if isinstance(found, str):
            return found and f"{quote(command[0])} {found}"
        command = found or command
        if os.path.basename(command[0]) == "env":
            command, dropped = _through_env(list(command[1:]), files.variables)
            if dropped:
                return "`env` removes the variable that loads the limiter"
    return f"{quote(command[0])} has too many interpreters"


def _through_env(words: list[str], variables: Sequence[str]) -> tuple[list[str], bool]:
    """The command that `env` runs, and whether it loses one of the variables on the way."""
    dropped = False
    while words and (words[0].startswith("-") or "=" in words[0]):
        word = words.pop(0)
        name, _, value = word.partition("=")
        if not word.startswith("-"):
            dropped |= name in variables and f"${{{name}}}" not in value
            continue
        if word.startswith("--"):
            letters = next((_ENV_OPTIONS[o] for o in _ENV_OPTIONS if o.startswith(name)), "")
            letters = "" if word == "--" else letters + value * bool(letters)
        else:
            letters = word[1:] or "i"
        flags, option, value = re.findall(r"(?s)([^uCS]*)(.?)(.*)", letters)[0]
        value = value or (words.pop(0) if option and words else "")
        dropped |= ("i" in flags and bool(variables)) or (option == "u" and value in variables)
        if option == "S":
            with suppress(ValueError):
                words[:0] = shlex.split(value)
    return words or ["sh"], dropped


def _read_program(program: str, files: Files) -> str | list[str]:
    """What is wrong with it, or else the command that interprets it, which is empty for `env`."""
    folders = [""] if "/" in program else files.search_path.split(":")
    for path in (os.path.join(files.working_dir, folder, program) for folder in folders):
        with suppress(OSError), files.open(path) as (mode, file):
            if not mode & 0o111:
                continue
            head = file.read(_HEAD_BYTES)
            if not head.startswith(b"\x7fELF"):
                line = head[2:].partition(b"\n")[0] if head.startswith(b"#!") else b""
                return os.fsdecode(line).split() or ["/bin/sh"]
            if files.variables and mode & (stat.S_ISUID | stat.S_ISGID):
                return "changes its user, and so ignores the variable that loads the limiter"
            if files.variables and mode & _RAISES_CAPABILITIES:
                return "has file capabilities, and so ignores the variable that loads the limiter"
            if os.path.basename(program) == "env":
                return []
            with suppress(struct.error):
                return _judge_elf(head, file)
    return "was not found or could not be read, so the limiter may not load in it"


def _judge_elf(head: bytes, file: IO[bytes]) -> str:
    machine, table, size, count = struct.unpack_from("=18xH12xQ14xHH", head)
    if head[4] != 2 or machine != _MACHINES.get(os.uname().machine):
        return "is for another architecture"
    for at in range(count):
        kind, offset, length = struct.unpack_from("=I4xQ16xQ", head, table + at * size)
        if kind == _PT_INTERP:
            if offset > len(head):
                file.seek(offset)
            loader = (head[offset:] + file.read(min(length, _HEAD_BYTES)))[:length]
            libc = "musl" if b"ld-musl" in loader else "another libc"
            return "" if b"ld-linux" in loader else f"uses {libc}, and the limiter needs glibc"
    return "is statically linked, and so cannot load the limiter"
