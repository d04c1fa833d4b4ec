"""Tables for people. Every cell is plain text, whoever wrote it."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuyard.model.text import printable

UNKNOWN = "-"
_COLOURS = {
    "green": ("healthy", "running", "succeeded", "ok"),
    "yellow": ("queued", "starting", "cordoned", "warning", "unchecked"),
    "red": ("unhealthy", "failed", "problem"),
}
_STYLES = {word: colour for colour, words in _COLOURS.items() for word in words}
# Wide enough that no cell is ever folded, which would break `grep` and `awk`.
_UNLIMITED_COLUMNS = 1 << 16


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[str]]) -> None:
    """Print a table with columns two spaces apart, or one where that makes it fit."""
    table = Table(*headers or (), box=None, pad_edge=False, show_header=headers is not None)
    for row in rows:
        table.add_row(*(Text(printable(cell), style=_STYLES.get(cell, "")) for cell in row))
    console = Console(width=_UNLIMITED_COLUMNS, highlight=False, markup=False, emoji=False)
    if 0 < console.measure(table).maximum - Console().width < len(table.columns):
        table.padding = (0, 1, 0, 0)
    with console.capture() as captured:
        console.print(table)
    print_lines(line.rstrip() for line in captured.get().splitlines())


def print_notes(notes: Iterable[str]) -> None:
    if lines := [printable(note) for note in notes]:
        print_lines(["", *lines])


def print_lines(lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, errors="backslashreplace"))
    sys.stdout.buffer.flush()
