"""How far a replay has come, on stderr, once it has taken a while."""

import sys
import time

from gpuyard.cli.common import say

_QUIET_SECONDS, _TERMINAL_SECONDS, _LOG_SECONDS = 2, 0.2, 10
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, runs: int) -> None:
        self._runs, self._due_at = runs, time.monotonic() + _QUIET_SECONDS
        self._is_terminal, self._has_line = sys.stderr.isatty(), False

    def show(self, runs_done: int, rows: int, rows_done: int) -> None:
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + (_TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS)
        text = f"replayed {(runs_done + rows_done / rows) / self._runs:.0%}"
        if self._is_terminal:
            print(f"{_CLEAR_LINE}{text}", end="", file=sys.stderr, flush=True)
            self._has_line = True
        else:
            say(text)

    def clear(self) -> None:
        if self._has_line:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
