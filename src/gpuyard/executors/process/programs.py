"""Whether a command can be run on this host, and the error that says why not."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile

from gpuyard.model.errors import CannotStart, quote

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
# The kernel reads this much of a script's first line, and follows this many interpreters.
_FIRST_LINE_BYTES, _MOST_INTERPRETERS = 256, 5
_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")


def check(command: Sequence[str], working_dir: str, search_path: Sequence[str]) -> None:
    """Raise what starting `command` would run into, so that nobody waits in the queue for it."""
    program, *arguments = command
    path = _find(program, working_dir, search_path)
    if path is None:
        raise _not_found(program)
    _check_file(quote(program), path, working_dir, search_path, 0)
    # A shell takes a carriage return for part of a word, whichever way it is given the script.
    for script in arguments[:1] if os.path.basename(program) in _SHELLS else ():
        if _first_line(os.path.join(working_dir, script)).endswith("\r\n"):
            raise _windows_line_ends(quote(script))


def _check_first_line(
    title: str, text: str, working_dir: str, search_path: Sequence[str], depth: int
) -> None:
    """Raise if the script that begins with `text` names an interpreter that cannot be run."""
    line = text.partition("\n")[0]
    if line.startswith("\ufeff#!"):
        cause = f"{title} begins with a byte order mark, which hides its #! line"
        raise CannotStart(cause, "Save it as UTF-8 without one.", _NOT_EXECUTABLE)
    words = re.findall(r"[^ \t]+", line[2:]) if line.startswith("#!") else []
    if line.endswith("\r"):
        raise _windows_line_ends(title)
    if not words or depth >= _MOST_INTERPRETERS:
        return
    needed = {words[0]: _find(os.path.join(".", words[0]), working_dir, ())}
    through_env = words[1:] if os.path.basename(words[0]) == "env" else []
    # With options or assignments, only `env` itself knows what it will look for, and where.
    if len(through_env) == 1 and not re.search("^-|=", through_env[0]):
        needed[through_env[0]] = _find(through_env[0], working_dir, search_path)
    for name, path in needed.items():
        if path is None:
            cause = f"{title} needs {quote(name)}, which does not exist"
            raise CannotStart(cause, "Install it, or mend the first line.", _NOT_FOUND)
        _check_file(quote(name), path, working_dir, search_path, depth + 1)


def _find(program: str, working_dir: str, search_path: Sequence[str]) -> str | None:
    """Return the file that would be run. One that is not executable counts if it is alone."""
    if "/" in program:
        path = os.path.join(working_dir, program)
        return path if os.path.exists(path) else None
    # Not `shutil.which`: importing that module costs every run 2% of its time.
    paths = (os.path.join(working_dir, folder, program) for folder in search_path)
    files = list(filter(os.path.isfile, paths))
    return next((path for path in files if os.access(path, os.X_OK)), files[0] if files else None)


def _check_file(
    title: str, path: str, working_dir: str, search_path: Sequence[str], depth: int
) -> None:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        raise _not_executable(title, "Permission denied")
    _check_first_line(title, _first_line(path), working_dir, search_path, depth)


def _first_line(path: str) -> str:
    """Empty for a binary, and for what is not a readable file."""
    head = b""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            head = file.readline(_FIRST_LINE_BYTES)
    return "" if b"\0" in head else os.fsdecode(head)


def reads_stdin(command: Sequence[str]) -> bool:
    """Whether the command is an interpreter that takes its script from stdin."""
    name, arguments = os.path.basename(command[0]), command[1:]
    if re.fullmatch(r"python[0-9.]*", name):
        rest = dropwhile(lambda word: re.fullmatch(r"-[bBdEIOPqsSuv]+", word), arguments)
        return next(rest, "-") == "-"
    options = list(takewhile(lambda word: re.fullmatch(r"-[a-zA-Z]+|--login", word), arguments))
    letters = "".join(word for word in options if word != "--login")
    return name in _SHELLS and "c" not in letters and ("s" in letters or options == list(arguments))


def failure(program: str, error: OSError) -> CannotStart:
    """Return the error for a program that the kernel would not start."""
    if isinstance(error, FileNotFoundError):
        return _not_found(program)
    return _not_executable(quote(program), error.strerror or str(error))


def _not_found(program: str) -> CannotStart:
    remedy = "Check its spelling and PATH."
    if " " in program:
        remedy = "Give the program and each argument as separate words, or use: sh -c '...'"
    elif "/" not in program and os.path.isfile(program):
        start = "python " if program.endswith(".py") else "./"
        remedy = f"For the file in this folder, write: {start}{program}"
    elif "=" in program:
        remedy = "Set a variable with --env, before the command."
    elif not program.startswith((".", "/", "~")) and ("/" in program or ":" in program):
        remedy = "Check its spelling. If it is an image, name it with --image."
    return CannotStart(f"{quote(program)}: command not found", remedy, _NOT_FOUND)


def _windows_line_ends(title: str) -> CannotStart:
    return CannotStart(f"{title} has Windows line endings", "Convert it with dos2unix.", _NOT_FOUND)


def _not_executable(title: str, reason: str) -> CannotStart:
    remedy = "Make it executable, or name its interpreter first."
    return CannotStart(f"{title} cannot be run: {reason}", remedy, _NOT_EXECUTABLE)
