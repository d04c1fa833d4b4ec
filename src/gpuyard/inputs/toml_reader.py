"""The parser of TOML into nodes."""

import re
import tomllib

from gpuyard.inputs.nodes import Node, located
from gpuyard.inputs.text import MOST_DEPTH, TOO_DEEP

_Path = tuple[str, ...]
_KEY = r"""[\w-]+|"[^"]*"|'[^']*'"""
_HEADER_OR_KEY = re.compile(rf"\s*(\[*)((?:\s*(?:{_KEY})\s*\.?)++)[=\]]")


def parse(text: str, source: str, *, example: str) -> Node:
    """Parse TOML into nodes. A syntax error shows `example`, a right line for this kind of file."""
    try:
        return _node(tomllib.loads(text), _key_lines(text), (), None)
    except RecursionError:
        raise located(source, None, *TOO_DEEP) from None
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        raise located(
            source,
            int(line[1]) if line else None,
            f"not valid TOML: {error}",
            f"Write one key per line, with text in quotes: {example}.",
        ) from None


def _key_lines(text: str) -> dict[_Path, int]:
    """Return the first line of each key, by its full path. tomllib keeps no positions."""
    lines: dict[_Path, int] = {}
    table: _Path = ()
    for number, line in enumerate(text.split("\n"), 1):
        if found := _HEADER_OR_KEY.match(line):
            path = tuple(key.strip("\"'") for key in re.findall(_KEY, found[2])[:MOST_DEPTH])
            if found[1]:
                table = path
            else:
                path = table + path
            for length in range(1, len(path) + 1):
                lines.setdefault(path[:length], number)
    return lines


def _node(value: object, lines: dict[_Path, int], path: _Path, line: int | None) -> Node:
    if len(path) >= MOST_DEPTH:
        raise RecursionError
    line = lines.get(path, line)
    if isinstance(value, dict):
        return Node({k: _node(v, lines, (*path, k), line) for k, v in value.items()}, line)
    if isinstance(value, list):
        return Node([_node(item, lines, (*path, ""), line) for item in value], line)
    return Node(str(value), line)
