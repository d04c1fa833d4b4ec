"""A batch script, and the options in its #SBATCH lines."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from gpuyard.inputs.text import read_file
from gpuyard.model.errors import InvalidInput, quote
from gpuyard.slurm.options import SBATCH, Setting

_DIRECTIVE = "#SBATCH"


class Script(NamedTuple):
    # The default name of its job.
    name: str
    text: str
    arguments: Sequence[str] = ()
    settings: Sequence[Setting] = ()
    notes: Sequence[str] = ()
    # The place of its first #PBS or #BSUB line, which Slurm would translate.
    foreign_line: str = ""


def wrapped(command: str) -> Script:
    return Script("wrap", f"#!/bin/sh\n{command}\n")


def read_script(path: str, arguments: Sequence[str]) -> Script:
    """Read a file, a program on PATH, or stdin for `-`."""
    if path == "-":
        return _parsed(_read(path), "stdin", "sbatch", arguments)
    places = [path] if "/" in path else [path, *(f"{x}/{path}" for x in os.get_exec_path())]
    text = _read(next(filter(os.path.exists, places), path))
    return _parsed(text, path, os.path.basename(path), arguments)


def _read(path: str) -> str:
    """Return text that a job gets as UTF-8, whatever the locale."""
    return os.fsdecode(read_file(path).encode())


def _parsed(text: str, title: str, name: str, arguments: Sequence[str]) -> Script:
    if not re.match(r"#![ \t]*\S", text):
        cause = "does not begin with #! and an interpreter" if text.strip() else "is empty"
        raise InvalidInput(f"{title} {cause}", "Make #!/bin/bash its first line, or use --wrap.")
    if "\0" in text:
        raise InvalidInput(f"{title} holds a NUL character", "Save it as UTF-8 text.")
    settings: list[Setting] = []
    notes, foreign_line, is_header = [], "", True
    for number, line in enumerate(text.split("\n"), 1):
        where, bare = f"{title}:{number}", line.strip()
        if is_header and line.startswith(_DIRECTIVE):
            settings += _settings_in(line.removeprefix(_DIRECTIVE), where)
        elif is_header and bare.upper().startswith(_DIRECTIVE):
            notes.append(f"{where}: is a comment, as in Slurm: {_DIRECTIVE} must begin the line")
        elif bare.startswith(_DIRECTIVE):
            notes.append(f"{where}: after a command, {_DIRECTIVE} lines are comments, as in Slurm")
            break
        elif is_header and line.startswith(("#PBS", "#BSUB")):
            foreign_line = foreign_line or where
        elif bare and not bare.startswith("#"):
            is_header = False
    return Script(name, text, arguments, settings, notes, foreign_line)


def _settings_in(line: str, where: str) -> list[Setting]:
    try:
        # A line that was copied from a web page has no-break spaces.
        words = shlex.split(line.replace("\xa0", " "), comments=True)
    except ValueError as error:
        raise InvalidInput(f"{where}: {str(error).lower()}", "Mend the line.") from None
    settings, rest = SBATCH.parse(words, where)
    if rest:
        remedy = "Begin an option with a plain - or --, and put a value with spaces in quotes."
        raise InvalidInput(f"{where}: {quote(rest[0])} is no option", remedy)
    for setting in (each for each in settings if each.name in ("wrap", "help", "usage")):
        raise setting.error("is only for the command line", "Leave it out.")
    return settings
