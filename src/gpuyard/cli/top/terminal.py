"""Where Textual meets the terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest

from textual.drivers.linux_driver import LinuxDriver
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpuyard.cli.top.drawing import Line, length


class LenientDriver(LinuxDriver):
    def run_input_thread(self) -> None:
        """Read the keys, and skip bytes that are not UTF-8, which would end the program."""
        while not self.exit_event.is_set():
            with suppress(UnicodeDecodeError):
                super().run_input_thread()


class Canvas(Widget):
    """The whole screen as one widget, which sends only the lines that have changed."""

    ALLOW_SELECT = False

    def __init__(self, draw: Callable[[int, int], list[Line]]) -> None:
        super().__init__()
        self._draw = draw
        self.lines: list[Line] = []

    def redraw(self) -> None:
        width, height = self.size
        before, self.lines = self.lines, self._draw(width, height)[:height] if width else []
        if regions := list(_changes(before, self.lines)):
            self.refresh(*regions)

    def on_resize(self) -> None:
        self.redraw()

    def render_lines(self, crop: Region) -> list[Strip]:
        lines = (self.lines[y] if y < len(self.lines) else [] for y in crop.line_range)
        return [Strip(line).crop_extend(crop.x, crop.right, None) for line in lines]


def _changes(before: Sequence[Line], after: Sequence[Line]) -> Iterator[Region]:
    blank: Line = []
    for y, (old, new) in enumerate(zip_longest(before, after, fillvalue=blank)):
        if old != new:
            yield Region(0, y, max(length(old), length(new), 1), 1)
