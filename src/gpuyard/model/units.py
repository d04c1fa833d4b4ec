"""Sizes, durations, percentages and number ranges, as people write them."""

import re
from collections.abc import Iterable
from itertools import pairwise

from gpuyard.model.errors import InvalidField, quote

MIB = 1 << 20
GIB = 1 << 30
_LARGEST_BYTES = 1 << 60
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_LONGEST_SECONDS = 3650 * 86400
_QUANTITY = r"(\d{0,20})(?:\.(\d{1,20}))?\s*([a-zA-Z%]*)"


def _split(text: str) -> tuple[int, int, str] | None:
    """Split a quantity into numerator, denominator and unit. Integers keep `0.1Gi` exact."""
    match = re.fullmatch(_QUANTITY, text.strip(), re.ASCII)
    if not match or not (match[1] or match[2]):
        return None
    decimals = match[2] or ""
    return int(match[1] + decimals), 10 ** len(decimals), match[3]


def _unit_bytes(unit: str) -> int | None:
    if unit.lower() == "b":
        return 1
    power = "kmgt".find(unit[0].lower()) + 1
    suffix = unit[1:].lower()
    if not power or suffix not in ("", "b", "i", "ib"):
        return None
    # A lone lower-case letter is Docker's spelling, which is binary.
    base = 1024 if suffix.startswith("i") or (not suffix and unit.islower()) else 1000
    return int(base**power)


def parse_bytes(text: str, field: str) -> int:
    """Read `8Gi`, `8 GiB` or `8GB`. A bare number is refused: its unit is ambiguous."""
    example = "Write a size above zero with its unit, such as 8Gi, 512Mi or 8GB."
    parts = _split(" ".join(text.split()))
    if parts is None:
        raise InvalidField(field, f"{quote(text)} is not a size", example)
    numerator, denominator, unit = parts
    if not unit:
        number = text.strip()
        remedy = f"Write {number}Gi or {number}Mi." if numerator else example
        raise InvalidField(field, f"{quote(text)} has no unit", remedy)
    unit_bytes = _unit_bytes(unit)
    if unit_bytes is None:
        raise InvalidField(field, f"{quote(text)} has an unknown unit", example)
    size_bytes = numerator * unit_bytes // denominator
    if not 0 < size_bytes <= _LARGEST_BYTES:
        raise InvalidField(field, f"{quote(text)} is not a possible size", example)
    return size_bytes


def parse_percent(text: str, field: str) -> float:
    parts = _split(" ".join(text.split()))
    if parts is None or parts[2] != "%" or not 0.01 <= parts[0] / parts[1] <= 100:
        raise InvalidField(
            field,
            f"{quote(text)} is not a percentage between 0.01 and 100",
            "Write, for example, 25%.",
        )
    return parts[0] / parts[1]


def format_bytes(size_bytes: int, *, round_down: bool = False) -> str:
    """Format a size for people. Round down one that is on offer, so that asking for it succeeds."""
    for unit, unit_bytes in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB)):
        if size_bytes >= unit_bytes:
            number = size_bytes * 10 // unit_bytes / 10 if round_down else size_bytes / unit_bytes
            return f"{number:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes} B"


def parse_duration(text: str, field: str) -> float:
    """Parse `90s`, `1.5h` or `1d12h` into seconds. A bare number is ambiguous, and is refused."""
    part, word = r"(\d{1,10}(?:\.\d{1,10})?)([dhms])", "".join(text.lower().split())
    parts = re.findall(part, word) if re.fullmatch(f"(?:{part})+", word, re.ASCII) else []
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if not 0 < seconds <= _LONGEST_SECONDS:
        problem = "has no unit" if word.isdecimal() else "is not a possible length of time"
        raise InvalidField(field, f"{quote(text)} {problem}", "Write 90s, 30m, 1h30m or 7d.")
    return seconds


def format_duration(seconds: float) -> str:
    text = ""
    for unit, unit_seconds in _UNIT_SECONDS.items():
        number = round(seconds, 3) if unit == "s" else seconds // unit_seconds
        text += f"{number:g}{unit}" * bool(number)
        seconds -= number * unit_seconds
    return text or "0s"


def format_rough_duration(seconds: float) -> str:
    """Format a length of time by its two largest units, as `2h05m`."""
    whole = max(int(seconds), 0)
    for (unit, unit_seconds), (smaller, smaller_seconds) in pairwise(_UNIT_SECONDS.items()):
        if whole >= unit_seconds:
            count, rest = divmod(whole, unit_seconds)
            return f"{count}{unit}{rest // smaller_seconds:02}{smaller}"
    return f"{whole}s"


def parse_ranges(text: str) -> list[int]:
    """Expand the kernel's list format: `0-2,5` is 0, 1, 2 and 5."""
    numbers: list[int] = []
    for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text):
        numbers.extend(range(int(first), int(last or first) + 1))
    return numbers


def format_ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
