"""The program of a workload: the name that it lends, and whether its script changes."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress

from gpuyard.backends.host.records import ScriptStamp
from gpuyard.model.containers import Container

_SCRIPT = r"[^\s=]+\.(py|sh|bash|R|r|jl|ipynb|lua|js|pl|rb)"
_LONGEST_STEM = 24
_COMPARED_BYTES = 1 << 20


def script_in(words: Sequence[str]) -> str | None:
    """Return the word that names what a command runs, if that is a file of the user's."""
    named = (word for word in words if re.fullmatch(_SCRIPT, word) and not word.startswith("-"))
    return next(named, words[0] if words and words[0].startswith(".") else None)


def stem_of(container: Container) -> str:
    """Return the start of a default name, such as `train` for `python train.py --lr 0.1`."""
    words = [*container.command, *container.args]
    image = re.sub(r"[:@].*", "", (container.image or "").rpartition("/")[2])
    module = words[2].rpartition(".")[2] if words[1:2] == ["-m"] and words[2:] else None
    program = os.path.basename(container.command[0]) if container.command else None
    script = os.path.splitext(os.path.basename(script_in(words) or ""))[0]
    stem = re.sub(r"[^a-z0-9]+", "-", (script or module or image or program or "").lower())
    return stem[:_LONGEST_STEM].strip("-") or "job"


def stamp_of(path: str) -> ScriptStamp | None:
    with suppress(OSError, UnicodeEncodeError):
        if os.path.isfile(path.encode()):
            with open(path, "rb") as file:
                checksum = zlib.crc32(file.read(_COMPARED_BYTES))
                return ScriptStamp(path, os.fstat(file.fileno()).st_size, checksum)
    return None


def has_changed(stamp: ScriptStamp | None) -> bool:
    return stamp is not None and stamp_of(stamp.path) != stamp
