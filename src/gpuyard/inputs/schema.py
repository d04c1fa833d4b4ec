"""The conversion of nodes into typed structs. Each mistake gets its line, field and a remedy."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar, cast

from msgspec import Struct, inspect

from gpuyard.inputs.nodes import Node, located
from gpuyard.model.errors import InvalidField, quote, suggest

T = TypeVar("T", bound=Struct)

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_EXPECTED: dict[type, str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.StrType: "a single value",
    inspect.DictType: "a mapping such as {NAME: value}",
    inspect.ListType: "a list such as [first, second]",
    inspect.VarTupleType: "a list such as [first, second]",
}
# Keys that only hold anchors, as in Compose files, or that point an editor at a schema.
IGNORED_PREFIXES = ("x-", "$schema")


@contextmanager
def locating(root: Node, source: str) -> Iterator[None]:
    """Give the field errors raised inside their place in the file."""
    try:
        yield
    except InvalidField as error:
        raise located(source, root.line_of(error.field), error.cause, error.remedy) from None


# Inspecting a type interns strings, and a caller that polls would churn the interpreter's table.
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def build(kind: type[T], root: Node) -> T:
    return cast(T, _convert(root, _type_info(kind), ""))


def _convert(node: Node, info: inspect.Type, field: str) -> object:
    options = info.types if isinstance(info, inspect.UnionType) else (info,)
    value = node.value
    for option in options:
        if value is None and isinstance(option, inspect.NoneType):
            return None
        if isinstance(value, str) and (scalar := read_scalar(value, option)) is not None:
            return scalar
        if isinstance(value, list) and isinstance(option, inspect.CollectionType):
            return tuple(
                _convert(item, option.item_type, f"{field}[{at}]") for at, item in enumerate(value)
            )
        if isinstance(value, dict) and isinstance(option, inspect.DictType):
            return {k: _convert(v, option.value_type, f"{field}.{k}") for k, v in value.items()}
        if isinstance(value, dict) and isinstance(option, inspect.StructType):
            return _struct(value, option, field)
    raise _mismatch(value, options, field)


def read_scalar(text: str, info: inspect.Type) -> object:
    if isinstance(info, inspect.StrType):
        return text
    word = text.strip().lower()
    if isinstance(info, inspect.BoolType):
        return _BOOLEANS.get(word)
    if isinstance(info, inspect.LiteralType):
        return next((each for each in info.values if str(each).lower() == word), None)
    if isinstance(info, inspect.IntType) and re.fullmatch(r"[-+]?[0-9]{1,20}(\.0*)?", word):
        return int(word.partition(".")[0])
    if isinstance(info, inspect.FloatType) and re.fullmatch(
        r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?", word
    ):
        return float(word)
    return None


def _struct(given: Mapping[str, Node], info: inspect.StructType, parent: str) -> object:
    fields = {field.name: field for field in info.fields}
    prefix = f"{parent}." if parent else ""
    values: dict[str, Any] = {}
    for name, node in given.items():
        if name.startswith(IGNORED_PREFIXES):
            continue
        if name not in fields:
            raise InvalidField(prefix + name[:80], "unknown field", suggest(name[:80], fields))
        if node.value is not None or fields[name].required:
            values[name] = _convert(node, fields[name].type, prefix + name)
    for name, field in fields.items():
        if field.required and name not in values:
            raise InvalidField(prefix + name, "is missing", "Add it.")
    try:
        return cast(Callable[..., object], info.cls)(**values)
    except InvalidField as error:
        raise (error.under(parent) if parent else error) from None


def _mismatch(value: object, options: tuple[inspect.Type, ...], field: str) -> InvalidField:
    found = {list: "a list", dict: "a mapping", type(None): "nothing"}.get(type(value))
    expected: list[str] = []
    for option in options:
        if isinstance(option, inspect.LiteralType):
            expected += map(repr, option.values)
        elif isinstance(option, inspect.StructType):
            names = ", ".join(each.name for each in option.fields[:3])
            expected.append(f"a mapping of fields such as {names}")
        elif type(option) in _EXPECTED:
            expected.append(_EXPECTED[type(option)])
    remedy = f"Write {' or '.join(dict.fromkeys(expected))}."
    if any(isinstance(option, inspect.StrType) for option in options):
        remedy += ' Put text in quotes if it is empty or has ": " in it.'
    return InvalidField(field or "top level", f"{found or quote(value)} is not valid here", remedy)


def check_version(root: Node, newest: int) -> None:
    """Refuse a newer file.

    Call it before `build`, which would take new fields for misspelt ones.
    """
    given = root.value.get("version") if isinstance(root.value, dict) else None
    version = (
        read_scalar(given.value, inspect.IntType()) if given and isinstance(given.value, str) else 0
    )
    if isinstance(version, int) and version > newest:
        raise InvalidField(
            "version", f"{version} is newer than this gpuyard reads ({newest})", "Upgrade gpuyard."
        )
