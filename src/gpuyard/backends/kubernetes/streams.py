"""A pod's logs, and commands and terminals in it."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any

import httpx2
from httpx2.websockets import HTTPXWSException

from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Pod
from gpuyard.clients.kube.retry import PassingFailure, Retry
from gpuyard.executors.engine.failures import start_failure
from gpuyard.executors.output import STDERR, STDOUT, Output, nanoseconds
from gpuyard.model.errors import ClusterError, InvalidInput

# A followed log is asked for again after this much silence, which may be a dead connection.
_QUIET_SECONDS = 60
# Stdout and stderr are stamped apart, so their lines can be a little out of order.
_DISORDER_NS = 10**8
_REMEMBERED_LINES = 8192
# The kubelet answers so, with status 200 and no stamp, for a container that it has removed.
_NO_LOG, _GONE = b"unable to retrieve container logs", 410
_STDIN, _OUTCOME, _RESIZE, _CLOSE = 0, 3, 4, 255
# The first can close stdin.
_PROTOCOLS = ["v5.channel.k8s.io", "v4.channel.k8s.io"]


def _time_text(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(int(epoch_seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class LogReader:
    """One container's log. Each `read` goes on where the one before it ended."""

    def __init__(
        self,
        api: Api,
        pod: Pod,
        container: str,
        *,
        tail: int | None,
        since: float | None,
        timestamps: bool,
    ) -> None:
        self._api, self._path, self._keeps_stamps = api, f"{pod.path}/log", timestamps
        self._container, self._tail = container, tail
        # The server takes whole seconds, and lines are skipped up to the nanosecond.
        self._seen_ns = int((since or 0) * 1e9)
        # Stamps alone do not tell lines apart: a runtime may give many lines the same one.
        self._given_hashes: deque[int] = deque(maxlen=_REMEMBERED_LINES)

    def read(self, *, follow: bool, previous: bool = False) -> Iterator[bytes]:
        patience = Retry()
        while True:
            try:
                for lines in self._new_lines(follow, previous):
                    patience = Retry()
                    yield b"".join(
                        lines if self._keeps_stamps else (x.partition(b" ")[2] for x in lines)
                    )
                return
            except PassingFailure as failure:
                patience.wait_or_raise(failure)

    def read_previous(self) -> Iterator[bytes]:
        """Yield the log of the attempt before the latest, if the node still has it."""
        try:
            yield from self.read(follow=False, previous=True)
        except ClusterError as error:
            if error.status is None or isinstance(error, PassingFailure):
                raise

    def _new_lines(self, follow: bool, previous: bool) -> Iterator[list[bytes]]:
        query = {"container": self._container, "timestamps": "true"}
        query |= {
            key: "true" for key, is_on in (("follow", follow), ("previous", previous)) if is_on
        }
        if self._tail is not None:
            query["tailLines"] = str(self._tail)
        if self._seen_ns:
            query["sinceTime"] = _time_text(max(self._seen_ns - _DISORDER_NS, 0) / 1e9)
        began_ns = time.time_ns()
        chunks = self._api.stream(self._path, query, _QUIET_SECONDS if follow else None)
        try:
            for lines in filter(None, self._unseen(_whole_lines(chunks))):
                self._note(lines)
                yield lines
        except ClusterError:
            if self._tail == 0:  # No earlier line is owed, and the later ones must not be missed.
                self._end_tail(began_ns)
            raise
        self._end_tail(began_ns)

    def _end_tail(self, began_ns: int) -> None:
        if self._tail is not None:
            self._tail, self._seen_ns = None, max(began_ns, self._seen_ns)

    def _note(self, lines: list[bytes]) -> None:
        self._given_hashes.extend(map(hash, lines))
        self._tail, self._seen_ns = None, max(self._seen_ns, _stamp_ns(max(lines)))

    def _unseen(self, batches: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
        """Yield all that follows the last line given.

        Until that shows, yield only what is stamped later.
        """
        seen_ns, last = self._seen_ns, self._given_hashes[-1] if self._given_hashes else 0
        repeats = self._given_hashes.count(last)
        for lines in batches if seen_ns else ():
            kept = []
            for at, line in enumerate(lines):
                if _stamp_ns(line) > seen_ns:
                    kept.append(line)
                elif repeats and hash(line) == last and not (repeats := repeats - 1):
                    yield kept + lines[at + 1 :]
                    yield from batches
                    return
            yield kept
            if _stamp_ns(lines[-1]) > seen_ns + 10**9:
                break
        yield from batches


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield whole lines. What a broken connection leaves of one is dropped, and read again."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if lines:
            yield [line + b"\n" for line in lines]
    if rest.startswith(_NO_LOG):
        raise ClusterError("the node no longer has that log", status=_GONE)
    if rest:
        yield [rest]


def _stamp_ns(line: bytes) -> int:
    with suppress(ValueError):
        return nanoseconds(line[:40].partition(b" ")[0])
    return 0


class Channels:
    """An `exec` or an `attach`. Each message of its WebSocket starts with a channel's number."""

    def __init__(
        self,
        api: Api,
        pod: Pod,
        container: str,
        command: Sequence[str],
        *,
        stdin: bool,
        tty: bool,
        output: bool = True,
    ) -> None:
        wanted = {"stdin": stdin, "tty": tty, "stdout": output, "stderr": output and not tty}
        query = [("container", container), *((key, "true") for key in wanted if wanted[key])]
        query += [("command", word) for word in command]
        self._opened, self._has_tty, self._sending = ExitStack(), tty, threading.Lock()
        self._outcome: Mapping[str, Any] | None = None
        try:
            opening = api.websocket(
                f"{pod.path}/{'exec' if command else 'attach'}", query, _PROTOCOLS
            )
            self._socket = self._opened.enter_context(opening)
        except UnicodeEncodeError:
            raise InvalidInput("Kubernetes takes only UTF-8 commands and variables") from None
        if stdin and not tty and self._socket.subprotocol != _PROTOCOLS[0]:
            self.close()
            raise ClusterError(
                "this cluster cannot pass on the end of stdin", "That needs Kubernetes 1.30."
            )

    def close(self) -> None:
        with suppress(ClusterError):
            self._opened.close()

    def _send(self, channel: int, data: bytes) -> bool:
        from wsproto.utilities import ProtocolError

        with self._sending, suppress(HTTPXWSException, ProtocolError, httpx2.HTTPError):
            self._socket.send_bytes(bytes([channel]) + data)
            return True
        return False

    def feed(self, chunks: Iterable[bytes]) -> None:
        """Send its stdin, and then the end of that. The command may have ended already."""
        with suppress(OSError):
            for chunk in chunks:
                for at in range(0, len(chunk), 1 << 15):
                    if not self._send(_STDIN, chunk[at : at + (1 << 15)]):
                        return
        self._send(*(_STDIN, b"\x04") if self._has_tty else (_CLOSE, bytes([_STDIN])))

    def resize(self, rows: int, columns: int) -> None:
        self._send(_RESIZE, json.dumps({"Width": columns, "Height": rows}).encode())

    def output(self) -> Iterator[list[Output]]:
        with suppress(HTTPXWSException):
            while self._outcome is None:
                message = self._socket.receive_bytes()
                if message[1:] and message[0] in (STDOUT, STDERR):
                    yield [(message[0], message[1:])]
                elif message[1:] and message[0] == _OUTCOME:
                    self._outcome = json.loads(message[1:])

    def exit_code(self) -> int:
        """Call once its output has ended."""
        if self._outcome is None:
            raise ClusterError("the connection to the command broke", "It may still be running.")
        if self._outcome.get("status") == "Success":
            return 0
        for cause in (self._outcome.get("details") or {}).get("causes") or ():
            if cause.get("reason") == "ExitCode":
                return int(cause["message"])
        raise start_failure(" ".join(self._outcome.get("message", "").split()), "the command")
