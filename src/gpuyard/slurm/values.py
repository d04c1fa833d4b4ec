"""The values of Slurm's options, in its own forms."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuyard.model.errors import quote
from gpuyard.slurm.options import Setting, Settings

_MIB_OF_UNIT = {"K": 1 / 1024, "": 1, "M": 1, "G": 1 << 10, "T": 1 << 20}
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gres")


class GpuCount(NamedTuple):
    number: int
    model: str | None
    setting: Setting


class Dependencies(NamedTuple):
    after: list[str]
    after_any: list[str]
    is_singleton: bool


def text_of(settings: Settings, name: str) -> str | None:
    return settings[name].value if name in settings else None


def count_of(settings: Settings, name: str) -> int | None:
    if (text := text_of(settings, name)) is None:
        return None
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text):
        raise settings[name].invalid("a count", "Write a whole number from 1.")
    return int(text)


def choice_of(settings: Settings, name: str, *choices: str) -> str | None:
    if (text := text_of(settings, name)) is not None and text.lower() not in choices:
        raise settings[name].invalid("honoured here", f"Write {' or '.join(choices)}.")
    return text and text.lower()


def is_unbound(settings: Settings) -> bool:
    """Whether --gpu-bind shows every task all GPUs. No other binding can be asked for by it."""
    return choice_of(settings, "gpu-bind", "none") is not None


def check_one_node(settings: Settings) -> None:
    if not re.fullmatch(r"1(-[0-9]+)?", text := text_of(settings, "nodes") or "1"):
        problem = f"asks for {quote(text)} nodes, and there is one host"
        raise settings["nodes"].error(problem, "Write --nodes=1.")


def time_limit(setting: Setting) -> str:
    """Return it in whole minutes, rounded up as Slurm rounds it, or `none`."""
    text = setting.value or ""
    if text.upper() in ("-1", "INFINITE", "UNLIMITED"):
        return "none"
    match = re.fullmatch(r"(?:([0-9]{1,7})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not match:
        remedy = "Write MINUTES[:SECONDS], HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]."
        raise setting.invalid("a time", remedy)
    numbers = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(map(math.prod, zip(numbers, units, strict=False)))
    return f"{math.ceil(seconds / 60)}m" if seconds else "none"


def memory_mib(setting: Setting) -> int:
    match = re.fullmatch(r"([0-9]{1,12})(?:([KMGT])(?:I?B)?)?", (setting.value or "").upper())
    if not match:
        raise setting.invalid("a size", "Write a whole number of MiB, or add K, M, G or T.")
    return math.ceil(int(match[1]) * _MIB_OF_UNIT[match[2] or ""])


def gpu_count(setting: Setting) -> GpuCount:
    """Read `[TYPE:]N`, or for --gres `gpu[:TYPE][:N]` or `none`."""
    text = setting.value or ""
    if setting.name != "gres":
        match = re.fullmatch(r"(?:([^:,]+):)?([0-9]{1,4})", text)
        remedy = "Write 2, or a100:2. A job has GPUs of one type."
    elif text.lower() == "none":
        return GpuCount(0, None, setting)
    else:
        match = re.fullmatch(r"(?:gres[:/])?gpu(?::([^:,]+))??(?::([0-9]{1,4}))?", text)
        remedy = "Write gpu:2, or gpu:a100:2. For a part of one, add --gpu-memory or --gpu-compute."
    if not match:
        raise setting.invalid("a number of GPUs", remedy)
    return GpuCount(int(match[2] or 1), match[1] and match[1].replace("_", " "), setting)


def total_gpus(settings: Settings) -> GpuCount | None:
    """Return what the options that count all of a job's or step's GPUs agree on."""
    counts = [gpu_count(settings[name]) for name in _GPU_OPTIONS if name in settings]
    counts.sort(key=lambda count: count.model is None)
    for other in counts[1:]:
        if other.number != counts[0].number or other.model not in (None, counts[0].model):
            raise other.setting.error(f"differs from --{counts[0].setting.name}", "Keep one.")
    return counts[0] if counts else None


def dependencies(setting: Setting | None) -> Dependencies:
    names: dict[str, list[str]] = {"afterok": [], "afterany": []}
    if setting is None:
        return Dependencies([], [], False)
    if "?" in (text := setting.value or ""):
        raise setting.error("gpuyard cannot wait for just one of several", "Join them by commas.")
    for part in (each for each in text.split(",") if each != "singleton"):
        kind, *ids = ["afterany", part] if part[:1].isdecimal() else part.split(":")
        if kind not in names:
            problem = f"gpuyard cannot honour {quote(kind)}"
            raise setting.error(problem, "Use afterok, afterany or singleton.")
        if not ids or not all(ids):
            raise setting.error(f"{quote(part)} lacks a job's id", "Did that submission fail?")
        names[kind] += (re.sub(r"^([0-9]+)_([0-9]+)$", r"\1[\2]", each) for each in ids)
    return Dependencies(names["afterok"], names["afterany"], "singleton" in text.split(","))


def warning(setting: Setting) -> tuple[str, int, bool]:
    """Return --signal's signal, its lead in seconds, and whether it is for the batch script."""
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", (setting.value or "").upper())
    if not match:
        raise setting.invalid("a signal", "Write USR1@120, or B:USR1@120 for the script itself.")
    return match[2], int(match[3] or 60), "B" in (match[1] or "")


def exports(setting: Setting | None, env: Mapping[str, str]) -> tuple[bool, dict[str, str]]:
    """Return whether --export passes the whole environment on, and the variables that it names."""
    if setting is None:
        return True, {}
    passes_all, named = False, {}
    for word in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", setting.value or ""):
        name, has_value, value = _unquoted(word).partition("=")
        if not has_value and name.upper() in ("ALL", "NONE", "NIL"):
            passes_all = name.upper() == "ALL"
        elif not re.fullmatch(r"[A-Za-z_]\w*", name):
            remedy = """Write NAME or NAME=VALUE. Quote a comma twice, as in "LIST='1,2'"."""
            raise setting.error(f"{quote(word)} names no variable", remedy)
        elif has_value or name in env:
            named[name] = _unquoted(value) if has_value else env[name]
    return passes_all, named


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text
