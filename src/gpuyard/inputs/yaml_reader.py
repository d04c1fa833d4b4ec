"""The parser of YAML and JSON into nodes, within limits that are checked while parsing."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpuyard.inputs.nodes import Node, located
from gpuyard.inputs.text import MOST_DEPTH, MOST_FILE_BYTES, TOO_DEEP
from gpuyard.model.errors import InvalidInput, quote

_NULLS = ("", "~", "null", "Null", "NULL")
_MOST_EXPANDED_BYTES = 2 * MOST_FILE_BYTES
_JSON_TOKENS = r'"(?:[^"\\\n]|\\.)*+"?(\s*:)?|\t'


def parse(text: str, source: str) -> Node:
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        return _Composer(yaml.parse(_json_as_yaml(text), loader), source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, and has a limit too.
            raise located(source, line, *TOO_DEEP) from None
        remedy = "Check the indentation, brackets and quotes there. Indent with spaces, not tabs."
        if error.context and error.context_mark and error.context_mark.line + 1 != line:
            remedy = f"This is {error.context} from line {error.context_mark.line + 1}. {remedy}"
        raise located(source, line, f"not valid YAML or JSON: {error.problem}", remedy) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise located(
            source, line, error.reason, "Remove it, or check that this is text."
        ) from None


def _json_as_yaml(text: str) -> str:
    """Respell what JSON allows and YAML 1.1 does not: tabs and escaped surrogate pairs."""
    if not text.lstrip().startswith("{"):
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def respell(match: re.Match[str]) -> str:
        if match[0] == "\t":
            return " "
        colon = match[1] or ""
        value = json.loads(match[0].removesuffix(colon))
        escaped = (
            char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}"
            for char in value
        )
        return '"' + "".join(escaped) + '"' + (":" + "\n" * colon.count("\n") if colon else "")

    return re.sub(_JSON_TOKENS, respell, text)


class _Composer:
    """A builder of nodes from parser events. Each alias is charged its expanded size and depth."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._deepest = 0
        self._expanded_bytes = 0

    def document(self) -> Node:
        found: Node | None = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), depth=1)
                if node.value is not None and found:
                    raise self._error(event, "a second document starts", "Keep one per file.")
                if node.value is not None:
                    found = node
        if found is None:
            raise InvalidInput(f"{self._source} is empty", "Check that this is the right file.")
        return found

    def _error(self, event: Any, cause: str, remedy: str) -> InvalidInput:
        return located(self._source, event.start_mark.line + 1, cause, remedy)

    def _charge(self, event: Any, size_bytes: int, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MOST_DEPTH:
            raise self._error(event, *TOO_DEEP)
        self._expanded_bytes += size_bytes
        if self._expanded_bytes > _MOST_EXPANDED_BYTES:
            raise self._error(event, "aliases expand to more than 2 MiB", "Use fewer aliases.")

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event, f"unknown alias {quote(event.anchor)}", "Define its anchor before it."
                )
            node, size_bytes, height = self._anchors[event.anchor]
            self._charge(event, size_bytes, depth + height)
            return node
        before_bytes, deepest_before, self._deepest = self._expanded_bytes, self._deepest, 0
        is_scalar = isinstance(event, yaml.ScalarEvent)
        self._charge(event, 1 + len(event.value) if is_scalar else 1, depth - is_scalar)
        if is_scalar:
            is_null = not event.style and not event.tag and event.value in _NULLS
            node = Node(None if is_null else event.value, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._members()], line)
        else:
            node = Node(self._mapping(depth), line)
        if event.anchor:
            size_bytes = self._expanded_bytes - before_bytes
            self._anchors[event.anchor] = node, size_bytes, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._members():
            key = self._node(event, depth + 1).value
            if not isinstance(key, str):
                raise self._error(event, "a key is not text", "Put it in quotes.")
            if key in own:
                raise self._error(event, f"{quote(key)} is given twice", "Remove one of them.")
            value = self._node(next(self._events), depth + 1).value
            if key != "<<":
                own[key] = Node(value, event.start_mark.line + 1)
                continue
            for part in [each.value for each in value] if isinstance(value, list) else [value]:
                if not isinstance(part, dict):
                    raise self._error(event, "'<<' needs a mapping", "Point it at one: <<: *name.")
                merged = part | merged
        return merged | own
