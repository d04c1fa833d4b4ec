"""Lines of styled text. All text passes through `Pen.span`, and none is ever read as markup."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style

from gpuyard.model.text import printable
from gpuyard.model.units import GIB, MIB

Line = list[Segment]
Tone = Literal["plain", "faint", "strong", "chosen", "used", "unused", "outside", "busy", "bad"]
Cell = tuple[str, Tone]
UNKNOWN = "-"
# The terminal's own colours, so that a light theme stays readable.
_STYLES: dict[Tone, Style] = {
    "plain": Style(),
    "faint": Style(dim=True),
    "strong": Style(bold=True),
    "chosen": Style(reverse=True),
    "used": Style(color="green"),
    "unused": Style(color="yellow"),
    "outside": Style(color="magenta"),
    "busy": Style(color="cyan"),
    "bad": Style(color="red", bold=True),
}


class Pen:
    def __init__(self, *, only_ascii: bool = False, has_colour: bool = True) -> None:
        self._only_ascii = only_ascii
        self._styles = {key: x if has_colour else x.without_color for key, x in _STYLES.items()}
        # Used, reserved but unused, outside, free. They differ in shape, for want of colour.
        self.fills = "#=x." if only_ascii else "▇░▞·"
        self.levels = "_.-=+*#" if only_ascii else "▁▂▃▄▅▆▇"
        self.ellipsis = "~" if only_ascii else "…"
        # Nearly every cell is as it was at the last look.
        self.span = lru_cache(4096)(self._span)
        self.wrap = lru_cache(2048)(self._wrap)

    def plain(self, text: str) -> str:
        text = printable(text)
        return text.encode("ascii", "backslashreplace").decode() if self._only_ascii else text

    def _span(
        self, text: str, tone: Tone = "plain", width: int | None = None, right: bool = False
    ) -> Segment:
        text = self.plain(text)
        if width is not None:
            spare = width - cell_len(text)
            if spare < 0:
                text = set_cell_size(text, width - 1) + self.ellipsis if width > 0 else ""
            else:
                text = " " * spare + text if right else text + " " * spare
        return Segment(text, self._styles[tone])

    def _wrap(self, text: str, width: int, tone: Tone = "plain", indent: int = 0) -> list[Line]:
        width = max(width - indent, 2)
        rows = textwrap.wrap(self.plain(text), width, break_on_hyphens=False) or [""]
        parts = (part for row in rows for part in chop_cells(row, width) or [""])
        return [[Segment(" " * indent + part, self._styles[tone])] for part in parts]

    def bar(self, sizes: Sequence[int], width: int) -> Line:
        tones: tuple[Tone, ...] = "used", "unused", "outside", "faint"
        parts = zip(self.fills, apportion(sizes, width), tones, strict=True)
        return [self.span(fill * cells, tone) for fill, cells, tone in parts if cells]

    def ends(self, left: Cell, right: Line, width: int) -> Line:
        return [self.span(*left, max(width - length(right), 0)), *right]


def length(line: Line) -> int:
    return sum(cell_len(span.text) for span in line)


def apportion(sizes: Sequence[int], width: int) -> list[int]:
    """Divide the cells among the sizes, so that a small part shows too."""
    total = sum(sizes)
    if not total:
        return [0] * (len(sizes) - 1) + [width]
    exact = [size * width / total for size in sizes]
    # A sliver is left over when shares are rounded, and is of no use to anyone.
    cells = [max(int(x), size > total // 1000) for x, size in zip(exact, sizes, strict=True)]
    places = range(len(cells))
    while sum(cells) > width:
        cells[max(places, key=cells.__getitem__)] -= 1
    while sum(cells) < width:
        cells[max(places, key=lambda at: exact[at] - cells[at])] += 1
    return cells


def short_size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return UNKNOWN
    if size_bytes < 1000 * MIB:
        return f"{size_bytes // MIB}M" if size_bytes >= MIB else "0"
    return f"{size_bytes / GIB:.{int(size_bytes < 99.9 * GIB)}f}G"


class Column(Struct):
    """Text, or a picture that `draw` makes of a row's number at a width."""

    header: str
    cells: Sequence[Cell] = ()
    draw: Callable[[int, int], Line] | None = None
    right: bool = False
    # When they do not all fit, those of the highest rank go first.
    rank: int = 0
    # What it can be cut to, and what it grows to. Its longest cell, if not given.
    least: int | None = None
    most: int | None = None
    # For names, whose end tells them apart: after a namespace, or a task's id.
    keeps_end: bool = False


class Table:
    """A table that shows as many of its columns as fit."""

    def __init__(self, pen: Pen, columns: Iterable[Column], width: int) -> None:
        self._pen = pen
        sized = []
        for column in columns:
            texts = {column.header, *(text for text, _ in column.cells)}
            most = column.most or max(cell_len(pen.span(text).text) for text in texts)
            sized.append((column, min(column.least or most, most), most))
        while len(sized) > 1 and sum(least + 1 for _, least, _ in sized) - 1 > width:
            last = max(column.rank for column, _, _ in sized)
            sized = [each for each in sized if each[0].rank < last] or sized[:-1]
        self._columns = [column for column, _, _ in sized]
        self.widths = [least for _, least, _ in sized]
        spare = width + 1 - sum(self.widths) - len(sized)
        is_roomy = spare >= 3 * len(sized)
        self._gap = "  " if is_roomy else " "
        spare -= (len(sized) - 1) * is_roomy
        # Those that want least are served first, and the others share what they leave.
        wants = sorted((most - low, at) for at, (_, low, most) in enumerate(sized) if most > low)
        for served, (wanted, at) in enumerate(wants):
            given = max(min(wanted, spare // (len(wants) - served)), 0)
            self.widths[at] += given
            spare -= given

    def header(self) -> Line:
        return self._join(
            [self._pen.span(column.header, "strong", width, column.right)]
            for column, width in zip(self._columns, self.widths, strict=True)
        )

    def row(self, at: int, *, is_chosen: bool = False) -> Line:
        """Draw a row.

        A chosen row's pictures are not reversed, since that inverts their meaning.
        """
        cells = []
        for column, width in zip(self._columns, self.widths, strict=True):
            if column.draw:
                cells.append(column.draw(at, width))
            else:
                text, tone = column.cells[at]
                if column.keeps_end and len(text) > width > 2:
                    head = width // 3
                    text = text[:head] + self._pen.ellipsis + text[head + 1 - width :]
                cells.append(
                    [self._pen.span(text, "chosen" if is_chosen else tone, width, column.right)]
                )
        return self._join(cells, "chosen" if is_chosen else "plain")

    def _join(self, cells: Iterable[Line], tone: Tone = "plain") -> Line:
        gap = self._pen.span(self._gap, tone)
        return [span for cell in cells for span in (gap, *cell)][1:]
