"""Tables for people. Every cell is plain text, whoever wrote it.

They are laid out here, since rich takes 2 ms a row and a queue can have 10,000.
"""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from shutil import get_terminal_size

from click import style

from gpuyard.model.text import printable
from gpuyard.model.units import format_ranges

UNKNOWN = "-"
_COLOURS = {
    "green": ("healthy", "running", "succeeded", "ok"),
    "yellow": ("queued", "starting", "cordoned", "kept", "warning", "unchecked"),
    "red": ("unhealthy", "failed", "problem"),
}
_STYLED = {word: style(word, fg=colour) for colour, words in _COLOURS.items() for word in words}
_ELLIPSIS = "..."
_SHORTEST_CUT = 12


class _Column:
    def __init__(self, texts: Iterable[str]) -> None:
        self.cells = list(map(printable, texts))
        self.width = max(map(_width, self.cells))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def format_labels(labels: Collection[str]) -> str:
    """Join the labels of devices, as ranges if they are numbers, or the numbers of one node."""
    if all(label.isdecimal() for label in labels):
        return format_ranges(map(int, labels))
    nodes, _, numbers = zip(*(label.rpartition(":") for label in labels), strict=True)
    if len(labels) > 2 and len(set(nodes)) == 1 and all(each.isdecimal() for each in numbers):
        return f"{nodes[0]}:{format_ranges(map(int, numbers))}"
    return ",".join(labels)


def shortened(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    if text.isascii():
        return text[: width - len(_ELLIPSIS)] + _ELLIPSIS
    from rich.cells import set_cell_size

    return set_cell_size(text, width - len(_ELLIPSIS)) + _ELLIPSIS


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    """Print a table. No cell is ever folded, which would break `grep` and `awk`."""
    _print_columns(_columns(headers, rows), has_header=headers is not None)


def print_fitted_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    optional: Sequence[str],
    last_width: int,
) -> None:
    """Print a table that fits the terminal, or all of it into a pipe or a file.

    The `optional` columns go, empty ones first, until the last has `last_width`. Then that is cut.
    """
    *others, last = _columns(headers, rows)
    if sys.stdout.isatty():
        spare = [others[headers.index(header)] for header in optional]
        spare.sort(key=lambda column: any(cell != UNKNOWN for cell in column.cells[1:]))
        room = get_terminal_size().columns - sum(column.width + 1 for column in others)
        for column in spare:
            if room < min(last.width, last_width):
                others.remove(column)
                room += column.width + 1
        last = _Column(shortened(cell, max(room, _SHORTEST_CUT)) for cell in last.cells)
    _print_columns([*others, last], has_header=True)


def _columns(headers: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> list[_Column]:
    lines = [headers, *rows] if headers else rows
    return [_Column(texts) for texts in zip_longest(*lines, fillvalue="")]


def _print_columns(columns: Sequence[_Column], *, has_header: bool) -> None:
    """Print the columns two spaces apart, or one where that makes them fit."""
    excess = sum(column.width + 2 for column in columns) - 2 - get_terminal_size().columns
    gap = " " if 0 < excess < len(columns) else "  "
    has_colour = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    styled = _STYLED if has_colour else {}
    padded = (
        [styled.get(cell, cell) + " " * (column.width - _width(cell)) for cell in column.cells]
        for column in columns
    )
    lines = [gap.join(cells).rstrip() for cells in zip(*padded, strict=True)]
    if has_header and has_colour:
        lines[0] = style(lines[0], bold=True)
    print_lines(lines)


def print_notes(notes: Iterable[str]) -> None:
    if lines := [printable(note) for note in notes]:
        print_lines(["", *lines])


def print_lines(lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, errors="backslashreplace"))
    sys.stdout.buffer.flush()
