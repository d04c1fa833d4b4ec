"""Checks for the public constructors, which msgspec leaves unvalidated."""

import re
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import TypeGuard

from gpuyard.model.errors import InvalidField, quote, suggest

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"


def is_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(re.fullmatch(NAME_PATTERN, name))


def check_name(name: object, field: str = "name") -> str:
    """Return a valid name, or refuse it. Names become file names, so nothing else may pass."""
    if not is_name(name):
        raise InvalidField(
            field,
            f"{quote(name)} is not a valid name",
            "Use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit.",
        )
    return name


def check_integer(value: object, field: str, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise InvalidField(
            field,
            f"{quote(value)} is not possible",
            f"Use a whole number from {lowest} to {highest}.",
        )


def check_seconds(value: object, field: str, least: float = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= 1e9:
        raise InvalidField(
            field, f"{quote(value)} is not possible", f"Use a number of seconds, {least} or more."
        )


def check_flag(value: object, field: str) -> None:
    if not isinstance(value, bool):
        raise InvalidField(field, f"{quote(value)} is not true or false", "Use true or false.")


def check_text(value: object, field: str) -> None:
    if not isinstance(value, str):
        raise InvalidField(field, f"{quote(value)} is not text", "Put it in quotes.")
    if "\0" in value:
        raise InvalidField(field, "holds a NUL character", "Remove it: no program can receive one.")


def check_choice(value: object, field: str, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise InvalidField(field, f"{quote(value)} is unknown", suggest(str(value), known))


def as_tuple(values: object, field: str) -> tuple[object, ...]:
    """Refuse a string, which would otherwise pass as a list of its letters."""
    if isinstance(values, str | bytes) or not isinstance(values, Sequence):
        raise InvalidField(
            field, f"{quote(values)} is not a list", "Write a list: [first, second]."
        )
    return tuple(values)


def check_kind(value: object, field: str, kind: type) -> None:
    if not isinstance(value, kind):
        name = kind.__name__
        raise InvalidField(field, f"{quote(value)} is not a {name}", f"Use gpuyard.{name}(...).")


def as_text(value: object, field: str, *, numbers: bool = False) -> str:
    if numbers and isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    text = fspath(value) if isinstance(value, PathLike) else value
    check_text(text, field)
    return str(text)


def as_words(values: object, field: str) -> tuple[str, ...]:
    return tuple(as_text(word, field) for word in as_tuple(values, field))


def as_mapping(
    values: object, field: str, key_pattern: str = ".+", *, numbers: bool = False
) -> dict[str, str]:
    if not isinstance(values, Mapping):
        raise InvalidField(field, "is not a mapping", "Map each name to its value.")
    for key in values:
        if not re.fullmatch(key_pattern, as_text(key, field), re.ASCII):
            remedy = "Use letters, digits, dots, dashes and underscores."
            raise InvalidField(field, f"{quote(key)} cannot be a name here", remedy)
    return {k: as_text(v, f"{field}.{k}", numbers=numbers) for k, v in values.items()}


def ip_address(value: object, field: str) -> str:
    import ipaddress

    try:
        return str(ipaddress.ip_address(as_text(value, field)))
    except ValueError:
        remedy = "Write one such as 127.0.0.1."
        raise InvalidField(field, f"{quote(value)} is not an IP address", remedy) from None
