"""Output from containers: logs and exec."""

import math
import re
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

from gpuyard.clients.engine.api import Api, Stream
from gpuyard.executors.engine.failures import explain
from gpuyard.executors.engine.group import EngineContainer
from gpuyard.executors.output import STDERR, STDOUT, Output, nanoseconds
from gpuyard.model.errors import EngineError, InvalidInput

IDLE_SECONDS = 0.2
_NOT_STARTED = re.compile("OCI runtime exec failed|unable to find (user|group)|Error: ")
_HEADER = struct.Struct(">BxxxI")


def frames(
    stream: Stream, *, tty: bool, idle_seconds: float | None = None
) -> Iterator[list[Output]]:
    """Yield what has come, a batch at a time. Without a terminal, each write has a header."""
    data = b""
    while (chunk := stream.read(idle_seconds)) != b"":
        if chunk is None or tty:
            yield [(STDOUT, chunk)] if chunk else []
            continue
        data, at, batch = data + chunk, 0, []
        while at + _HEADER.size <= len(data):
            fd, size = _HEADER.unpack_from(data, at)
            if (end := at + _HEADER.size + size) > len(data):
                break
            batch.append((STDOUT if fd == STDOUT else STDERR, data[at + _HEADER.size : end]))
            at = end
        data = data[at:]
        yield batch


def relay(
    api: Api,
    path: str,
    stream: Stream,
    output: Iterable[list[Output]],
    *,
    stdin: bool,
    has_tty: bool,
) -> None:
    """Connect it to this process's own streams. `path` is the container's or the exec's."""
    from gpuyard.executors import terminal

    def resize(rows: int, columns: int) -> None:
        api.call("POST", f"{path}/resize", {"h": rows, "w": columns})

    with closing(stream):
        feed = partial(stream.feed, has_tty=has_tty) if stdin else None
        terminal.relay(output, feed, resize if has_tty else None)


class LogReader:
    """One container's log. Each `read` goes on where the one before it ended."""

    def __init__(
        self,
        api: Api,
        member: EngineContainer,
        *,
        tail: int | None,
        since: float | None,
        timestamps: bool,
    ) -> None:
        self._api, self._member = api, member
        self._keeps_stamps = timestamps
        self._query: dict[str, object] = {"stdout": 1, "stderr": 1}
        self._query["tail"] = "all" if tail is None else tail
        if since is not None:
            self._query["since"] = f"{since:.6f}"
        # The latest frame's time, and how many frames have had it. Podman 4 gives whole seconds.
        self._last_stamp, self._last_stamp_count = b"", 0

    def read(self, *, follow: bool, resumable: bool) -> Iterator[list[Output]]:
        """Yield the log's new part.

        An engine ends a followed log at each exit, even before a restart.
        """
        is_stamped = self._keeps_stamps or (resumable and not self._member.tty)
        query = self._query | {"follow": int(follow), "timestamps": int(is_stamped)}
        began = time.time()
        seen_ns = nanoseconds(self._last_stamp) if self._last_stamp else 0
        repeats_left = self._last_stamp_count
        if seen_ns:
            query |= {"tail": "all", "since": seen_ns // 10**9}
        with closing(self._api.open("GET", f"{self._member.path}/logs", query)) as stream:
            for batch in frames(stream, tty=self._member.tty, idle_seconds=IDLE_SECONDS):
                if not is_stamped or self._member.tty:
                    yield batch
                    continue
                while seen_ns and batch:
                    frame_ns = nanoseconds(_stamp(batch[0]))
                    if frame_ns > seen_ns or (frame_ns == seen_ns and not repeats_left):
                        seen_ns = 0
                    else:
                        repeats_left -= frame_ns == seen_ns
                        del batch[0]
                self._note_stamps(batch)
                if not self._keeps_stamps:
                    batch = [(fd, data.partition(b" ")[2]) for fd, data in batch]
                yield batch
        if not self._last_stamp:
            self._query |= {
                "tail": "all",
                "since": f"{time.time() if self._member.tty else began:.6f}",
            }

    def _note_stamps(self, batch: Iterable[Output]) -> None:
        for stamp in map(_stamp, batch):
            if stamp != self._last_stamp:
                self._last_stamp, self._last_stamp_count = stamp, 0
            self._last_stamp_count += 1


def _stamp(output: Output) -> bytes:
    return output[1].partition(b" ")[0]


class Execution:
    """A command started in a running container."""

    def __init__(
        self,
        api: Api,
        member: EngineContainer,
        command: Sequence[str],
        *,
        stdin: bool = False,
        tty_size: tuple[int, int] | None = None,
        env: Mapping[str, str] | None = None,
        working_dir: str | None = None,
        user: str | None = None,
    ) -> None:
        terminal = {"Tty": True, "ConsoleSize": tty_size} if tty_size else {"Tty": False}
        body = {
            "Cmd": list(command),
            "AttachStdin": stdin,
            "AttachStdout": True,
            "AttachStderr": True,
            "Env": [f"{name}={value}" for name, value in (env or {}).items()],
            "WorkingDir": working_dir or "",
            "User": user or "",
        }
        try:
            made = api.call("POST", f"{member.path}/exec", None, body | terminal)
        except UnicodeEncodeError:
            raise InvalidInput("an engine takes only UTF-8 commands and variables") from None
        self._has_tty = bool(tty_size)
        self._api = api
        self.path = f"/exec/{made['Id']}"
        self.stream = api.open("POST", f"{self.path}/start", None, terminal)

    def output(self) -> Iterator[list[Output]]:
        """Yield its output. Engines report a command that did not start as if that were output."""
        batches = frames(self.stream, tty=self._has_tty)
        first = next((batch for batch in batches if batch), [])
        text = b"".join(data for _, data in first)[:1000].decode(errors="replace")
        if _NOT_STARTED.match(text) and not self._api.call("GET", f"{self.path}/json")["Pid"]:
            raise explain(EngineError(" ".join(text.split()), status=500), "the command")
        yield first
        yield from batches

    def exit_code(self, deadline: float = math.inf) -> int:
        """Call once its output has ended. -1 if it still runs at that monotonic time."""
        while (found := self._api.call("GET", f"{self.path}/json"))["Running"]:
            if time.monotonic() > deadline:
                return -1
            time.sleep(0.02)
        return int(found["ExitCode"] or 0)
