"""Dataclasses to and from plain data, with whatever is wrong refused by name."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Self, TypeVar, cast, get_args, get_origin, get_type_hints

from gpuyard.compat.gpustack.errors import translating_errors
from gpuyard.model.errors import InvalidField, InvalidInput, quote, suggest

T = TypeVar("T")
_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
}


class Scalar(str):
    """A value from a file, whose field decides whether it is text, a number or a flag."""


def checked(kind: type[T], value: object) -> T:
    """Return a new `kind`, checked, from an instance or from its plain data."""
    return cast(T, _convert(kind, value, ""))


def _convert(hint: Any, value: object, field: str) -> object:
    options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    if hint is Any or (value is None and NoneType in options):
        return value
    expected = []
    for option in (each for each in options if each is not NoneType):
        kind, inner = get_origin(option) or option, get_args(option)
        if issubclass(kind, Enum):
            return _member(kind, value, field)
        if kind is list and isinstance(value, list | tuple):
            return [_convert(inner[0], x, f"{field}[{at}]") for at, x in enumerate(value)]
        if issubclass(kind, dict) and isinstance(value, Mapping):
            own = inner[1] if inner else get_args(kind.__orig_bases__[0])[1]
            return kind(
                (_convert(str, k, field), _convert(own, x, f"{field}.{k}"))
                for k, x in value.items()
            )
        if is_dataclass(kind) and isinstance(value, Mapping | kind):
            return _record(kind, value, field)  # type: ignore[arg-type]
        if (scalar := _scalar(kind, value)) is not None:
            return scalar
        expected.append(_EXPECTED.get(kind, "a mapping"))
    found = "nothing" if value is None else quote(value)
    remedy = f"Give {' or '.join(expected)}."
    raise InvalidField(field or "top level", f"{found} is not valid here", remedy)


def _member(kind: type[Enum], value: object, field: str) -> Enum:
    for member in kind:
        if value == member.value:
            return member
    remedy = f"Choose from: {', '.join(str(member.value) for member in kind)}."
    raise InvalidField(field, f"{quote(value)} is unknown", remedy)


def _scalar(kind: type, value: object) -> object:
    if isinstance(value, Scalar):
        from msgspec.inspect import type_info

        from gpuyard.inputs.schema import read_scalar

        if kind is int and re.fullmatch("0o?[0-7]+", value):  # A file's mode.
            return int(value, 8)
        return read_scalar(str(value), type_info(kind)) if kind in _EXPECTED else None
    accepted = (int, float) if kind is float else kind
    is_of_kind = isinstance(value, accepted) and isinstance(value, bool) == (kind is bool)
    return value if is_of_kind and kind in _EXPECTED else None


def _record(kind: type, value: object, parent: str) -> object:
    if isinstance(value, Mapping):
        given = dict(value)
    else:  # A caller's own subclass, or a private note on an instance, is no mistake.
        kind, given = type(value), {k: x for k, x in vars(value).items() if k[0] != "_"}
    known, prefix = {each.name: each for each in fields(kind)}, f"{parent}." * bool(parent)
    for name in (str(each)[:80] for each in given if each not in known):
        raise InvalidField(prefix + name, "unknown field", suggest(name, known))
    values = {}
    for name, each in known.items():
        has_default = each.default is not MISSING or each.default_factory is not MISSING
        hint = _hints(kind)[name]
        if given.get(name) is not None:
            values[name] = _convert(hint, given[name], prefix + name)
        elif NoneType in get_args(hint) and (name in given or not has_default):
            values[name] = None
        elif not has_default:
            raise InvalidField(prefix + name, "is missing", "Add it.")
        else:
            factory = each.default_factory
            values[name] = each.default if factory is MISSING else factory()
    # Not every constructor takes its class's fields.
    record: object = object.__new__(kind)
    vars(record).update(values)
    return record


def plain(value: object, *, enums_as_values: bool = True, sparse: bool = False) -> Any:
    """Return the value as plain data. `sparse` leaves out the fields that are None or empty."""

    def inner(part: object) -> Any:
        return plain(part, enums_as_values=enums_as_values, sparse=sparse)

    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {k: inner(x) for k, x in value.items() if not (sparse and x in (None, [], {}))}
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    return value.value if enums_as_values and isinstance(value, Enum) else value


class Record:
    """What the package dataclasses-json gives a dataclass."""

    def to_dict(self, encode_json: bool = False) -> dict[str, Any]:
        return cast(dict[str, Any], plain(self, enums_as_values=encode_json))

    def to_json(self, **options: Any) -> str:
        return json.dumps(plain(self), **options)

    @classmethod
    def from_dict(cls, kvs: Mapping[str, Any], *, infer_missing: bool = False) -> Self:
        with translating_errors():
            return checked(cls, kvs)

    @classmethod
    def from_json(cls, s: str | bytes, *, infer_missing: bool = False, **options: Any) -> Self:
        with translating_errors():
            try:
                data = json.loads(s.removeprefix("\ufeff") if isinstance(s, str) else s, **options)
            except (ValueError, RecursionError) as error:
                raise InvalidInput(f"this is not JSON: {error}") from None
            return checked(cls, data)
