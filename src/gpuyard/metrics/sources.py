"""Sources of metrics that may hang, such as a driver or a locked ledger. The scrape never does."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from gpuyard.model.errors import GpuyardError
from gpuyard.system.serving import log

T = TypeVar("T")
# A scrape asks two sources, and Prometheus gives it 10 s.
PATIENCE_SECONDS = 4.0
_LATE_ANSWER_LASTS_SECONDS = 120


class _Asking(threading.Thread, Generic[T]):
    def __init__(self, ask: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._ask, self.began_at = ask, monotonic()
        self.answer: T | None = None
        self.problem = ""
        self.is_served = False

    def run(self) -> None:
        try:
            self.answer = self._ask()
        except GpuyardError as error:
            self.problem = str(error).replace("\n", ". ")
        except Exception as error:  # noqa: BLE001 - the rest of the scrape still stands
            self.problem = f"{type(error).__name__}: {error}"


class Source(Generic[T]):
    """Something that may hang when asked. Scrapes share one question, so nothing piles up."""

    def __init__(self, name: str) -> None:
        self.name, self._lock = name, threading.Lock()
        self._asking: _Asking[T] | None = None
        self._late: _Asking[T] | None = None
        self._problem = ""

    def ask(self, question: Callable[[], T]) -> T | None:
        """Return the answer, or None if it fails or hangs. A slow answer comes one scrape late."""
        with self._lock:
            if not (self._asking and self._asking.is_alive()):
                self._late = self._asking if self._asking and not self._asking.is_served else None
                self._asking = _Asking(question)
                self._asking.start()
            asking, late = self._asking, self._late
        asking.join(max(asking.began_at + PATIENCE_SECONDS - monotonic(), 0))
        if asking.is_alive():
            if (
                not late
                or late.is_served
                or monotonic() > late.began_at + _LATE_ANSWER_LASTS_SECONDS
            ):
                self._tell(f"no answer within {PATIENCE_SECONDS:g} s")
                return None
            asking = late
        asking.is_served = True
        self._tell(asking.problem)
        return asking.answer

    def _tell(self, problem: str) -> None:
        if problem and problem != self._problem:
            log.warning("cannot read the %s: %s", self.name, problem)
        elif self._problem and not problem:
            log.info("the %s can be read again", self.name)
        self._problem = problem
