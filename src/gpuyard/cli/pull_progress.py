"""A pull's progress on stderr: one line that changes on a terminal, and a few lines elsewhere."""

import sys
import time
from typing import TYPE_CHECKING

from gpuyard.cli.common import say
from gpuyard.model.units import format_bytes

if TYPE_CHECKING:
    from gpuyard.model.containers import Progress

_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 5
_BAR_COLUMNS = 30
_CLEAR_LINE = "\r\x1b[K"


class PullProgress:
    def __init__(self) -> None:
        self._image = ""
        self._shown_at = 0.0
        self._has_bar = False

    def __call__(self, progress: "Progress") -> None:
        is_terminal = sys.stderr.isatty()
        is_due = time.monotonic() - self._shown_at >= (
            _TERMINAL_SECONDS if is_terminal else _LOG_SECONDS
        )
        if progress.finished or progress.image != self._image:
            self.clear()
            say(f"{'pulled' if progress.finished else 'pulling'} {progress.image}")
        elif is_due and progress.total_bytes:
            part = min(progress.done_bytes / progress.total_bytes, 1)
            text = f"{part:.0%} of {format_bytes(progress.total_bytes)}"
            if is_terminal:
                bar = ("#" * int(part * _BAR_COLUMNS)).ljust(_BAR_COLUMNS)
                print(f"{_CLEAR_LINE}[{bar}] {text}", end="", file=sys.stderr, flush=True)
                self._has_bar = True
            else:
                say(f"pulling {progress.image}: {text}")
        else:
            return
        self._image, self._shown_at = progress.image, time.monotonic()

    def clear(self) -> None:
        if self._has_bar:
            self._has_bar = False
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
