"""What can be asked of a running workload on any backend: its log, and a command beside it."""

import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime

from msgspec import Struct

from gpuyard.executors.output import STDERR, STDOUT, Output
from gpuyard.model import checks
from gpuyard.model.errors import InvalidField

Completed = subprocess.CompletedProcess[bytes]


class LogQuery(Struct, frozen=True):
    follow: bool = False
    tail: int | None = None
    since: datetime | None = None
    timestamps: bool = False
    container: str | None = None
    # How many attempts before the current one.
    previous: int = 0
    # Begin with this attempt, and not with the current one.
    first_attempt: int | None = None

    def __post_init__(self) -> None:
        if self.tail is not None:
            checks.check_integer(self.tail, "tail", 0, 1 << 60)
        if not isinstance(self.since, datetime | None):
            raise InvalidField("since", "is not a datetime")
        if not isinstance(self.previous, bool):
            checks.check_integer(self.previous, "previous", 0, 1 << 30)

    @property
    def since_epoch_seconds(self) -> float | None:
        return max(self.since.timestamp(), 0) if self.since else None

    def refuse_times(self, why: str) -> None:
        if self.since or self.timestamps:
            raise InvalidField("since" if self.since else "timestamps", why, "Leave it out.")


class Command(Struct, frozen=True, kw_only=True):
    words: tuple[str, ...]
    container: str | None = None
    env: Mapping[str, str] = {}
    working_dir: str | None = None
    user: str | None = None
    # Without a terminal's streams, `input` is its stdin and its output is returned.
    on_terminal: bool = False
    stdin: bool = False
    tty: bool = False
    input: bytes | None = None
    # For a terminal that is the caller's own: its keys, and what takes the output as it comes.
    keys: Iterable[bytes] | None = None
    show: Callable[[bytes], object] | None = None

    def exchange(
        self, output: Iterable[list[Output]], feed: Callable[[Iterable[bytes]], None]
    ) -> list[bytes]:
        """Stdout and stderr, unless they are shown. `show` first gets b"", once it has started."""
        if (given := self.keys if self.input is None else [self.input]) is not None:
            threading.Thread(target=feed, args=(given,), daemon=True).start()
        kept = {STDOUT: bytearray(), STDERR: bytearray()}
        if self.show:
            self.show(b"")
        for fd, data in (each for batch in output for each in batch):
            (self.show or kept[fd].extend)(data)
        return list(map(bytes, kept.values()))


def checked_words(command: Sequence[object]) -> tuple[str, ...]:
    words = checks.as_words(command, "command")
    if not words or not words[0]:
        raise InvalidField("command", "is missing", "Say what to run.")
    return words
