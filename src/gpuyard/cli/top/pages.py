"""What takes the main view's place for a while: details, a log, help."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterable

from gpuyard.cli.top.children import LOG_LINES
from gpuyard.cli.top.drawing import Line, Pen

_LONGEST_LOG_LINE = 2000
_COLOUR_OR_MOVE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
HELP = (
    ("up down j k", "choose a row; also page up, page down, home and end"),
    ("tab", "go to the next list"),
    ("enter", "all about the workload, and in full why it waits"),
    ("l", "follow its log"),
    ("s", "stop it, or take it out of the queue"),
    ("r", "resize its share while it runs"),
    ("c", "every card and partition, and every fault in full"),
    ("/", "show only rows with a text: a name, owner, label or command"),
    ("esc", "go back, or show all rows again"),
    ("q", "go back, or quit"),
    ("", ""),
    ("used", "memory that gpuyard's workloads hold"),
    ("unused", "reserved for them and not in use; nobody else is given it"),
    ("outside", "held by programs that gpuyard did not start"),
    ("free", "what is left for new work"),
    ("kept", "kept for a waiter; work that ends before it starts may use it"),
    ("history", "utilisation, one mark for each look, the newest on the right"),
    ("compute", "the part of a card's time that it uses, and its share"),
    ("left", "what its time limit leaves; after a ~, an array's estimate"),
    ("idle", "for how long none of its GPUs has computed"),
    ("starts", "firm if it follows from time limits alone, and else a guess"),
    ("-", "unknown"),
)


class Page:
    """A scrolling page. `lines` is asked again at each drawing, with the width."""

    def __init__(self, title: str, lines: Callable[[int], list[Line]], *, follows: bool = False):
        self.title = title
        self._lines = lines
        self._follows = self.is_at_end = follows
        self._first = self._last_first = 0

    def move(self, rows: int) -> None:
        self._first = max(min(self._first + rows, self._last_first), 0)
        self.is_at_end = self._follows and self._first == self._last_first

    def draw(self, pen: Pen, width: int, height: int) -> list[Line]:
        lines = self._lines(width)
        self._last_first = max(len(lines) - (height - 1), 0)
        self._first = self._last_first if self.is_at_end else min(self._first, self._last_first)
        shown = lines[self._first : self._first + height - 1]
        place = f"{self._first + 1}-{self._first + len(shown)} of {len(lines)} "
        right = [pen.span(place, "chosen")] if self._last_first else []
        return [pen.ends((f" {self.title}", "chosen"), right, width), *shown]


def two_columns(pen: Pen, rows: Iterable[tuple[str, str]], width: int) -> list[Line]:
    rows = list(rows)
    key_width = min(max(len(key) for key, _ in rows) + 2, width // 3)
    return [
        [pen.span("" if at else key, "strong", key_width), *line]
        for key, text in rows
        for at, line in enumerate(pen.wrap(text, width - key_width))
    ]


class Log:
    """A log's last lines, without colours. Of a progress bar it keeps only the latest state."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._lines: deque[str] = deque(maxlen=LOG_LINES)
        self._unfinished = ""

    def add(self, data: bytes) -> None:
        *lines, rest = (self._unfinished + self._decoder.decode(data)).split("\n")
        self._lines.extend(map(_as_seen, lines[-LOG_LINES:]))
        self._unfinished = rest[-4 * _LONGEST_LOG_LINE :]

    def draw(self, pen: Pen, width: int) -> list[Line]:
        texts = [*self._lines, *filter(None, [_as_seen(self._unfinished)])]
        return [line for text in texts for line in pen.wrap(text, width)]


def _as_seen(line: str) -> str:
    text = _COLOUR_OR_MOVE.sub("", line).rstrip("\r").rpartition("\r")[2].expandtabs()
    return text if len(text) <= _LONGEST_LOG_LINE else f"{text[:_LONGEST_LOG_LINE]}..."
