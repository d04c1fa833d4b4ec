"""Requests to an engine's socket.

Each is HTTP/1.0 on a connection of its own, so a body is plain bytes until the end: a stream can
be polled, half-closed or dropped, and no connection crosses a fork or a thread.
"""

import select
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

import msgspec

from gpuyard.model.errors import EngineError, Hindered

PING_SECONDS = 3.0
# An engine may take long over a request, so after this silence it is asked if it is alive.
_SILENCE_SECONDS = 1
_LONGEST_REQUEST_SECONDS = 600
_CHUNK_BYTES = 1 << 16
Query = Mapping[str, object] | None
# Tidying up must not make every command wait long for a hung engine.
BRIEF_PING_SECONDS = 1


class Unreachable(EngineError, Hindered):
    def __init__(self, address: str, problem: str, remedy: str = "") -> None:
        super().__init__(
            f"the container engine at {address} {problem}",
            remedy or "Start Docker or Podman's socket, or set DOCKER_HOST or CONTAINER_HOST.",
        )
        self.args = (address, problem, remedy)
        self.problem = problem


class Stream:
    """A response. What came with its headers is kept, and is read first."""

    def __init__(self, connection: socket.socket, head: bytes, early: bytes) -> None:
        self.socket = connection
        first, *rows = head.decode("latin-1").split("\r\n")
        code = first.partition(" ")[2][:3]
        self.status = int(code) if code.isdecimal() else 500
        pairs = (row.partition(":") for row in rows)
        self.headers = {name.lower(): value.strip() for name, _, value in pairs}
        self._early = early

    def read(self, wait_seconds: float | None = None) -> bytes | None:
        """Return the next chunk: empty at the end, and None if nothing came in time."""
        if self._early:
            early, self._early = self._early, b""
            return early
        if not _is_readable(self.socket, wait_seconds):
            return None
        try:
            return self.socket.recv(_CHUNK_BYTES)
        except OSError:
            return b""

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self.read():
            yield chunk

    def feed(self, chunks: Iterable[bytes], *, has_tty: bool = False) -> None:
        """Send a command's stdin, and then its end. The command may have ended already."""
        with suppress(OSError):
            for chunk in chunks:
                self.socket.sendall(chunk)
        with suppress(OSError):
            if has_tty:
                self.socket.sendall(b"\x04")
            else:
                self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.socket.close()


def _is_readable(connection: socket.socket, seconds: float | None) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(None if seconds is None else max(seconds, 0) * 1000))


class Api:
    """An engine's API. Paths carry no version, since our fields mean the same in all since 1.41."""

    def __init__(self, address: str) -> None:
        self.address = address

    def ping(self, seconds: float = PING_SECONDS) -> Mapping[str, str]:
        with closing(self._exchange(b"GET /_ping HTTP/1.0\r\n\r\n", seconds)) as answer:
            if answer.status != 200:
                raise Unreachable(self.address, f"answers a ping with status {answer.status}")
            return answer.headers

    def call(self, method: str, path: str, query: Query = None, body: object = None) -> Any:
        with closing(self.open(method, path, query, body)) as answer:
            data = self._body(answer)
        try:
            return msgspec.json.decode(data.decode(errors="replace")) if data.strip() else None
        except msgspec.DecodeError:
            raise Unreachable(self.address, "broke off its answer") from None

    def open(
        self,
        method: str,
        path: str,
        query: Query = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Stream:
        """Send a request, and return its answer as a stream.

        `body` is a tar archive if bytes, or JSON.
        """
        fields = {"Host": "localhost", "Content-Type": "application/x-tar", **(headers or {})}
        if not isinstance(body, bytes):
            body = b"" if body is None else msgspec.json.encode(body)
            fields["Content-Type"] = "application/json"
        fields["Content-Length"] = str(len(body))
        target = f"{path}?{urlencode(query)}" if query else path
        rows = [f"{method} {target} HTTP/1.0", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        answer = self._exchange("\r\n".join(rows).encode() + body, None)
        if answer.status >= 400:
            with closing(answer):
                raise EngineError(_message(self._body(answer)), status=answer.status)
        return answer

    def _exchange(self, request: bytes, seconds: float | None) -> Stream:
        connection = None
        try:
            connection = self.connect(seconds or PING_SECONDS)
            connection.sendall(request)
            data = b""
            while b"\r\n\r\n" not in data:
                if seconds is None:
                    self._await(connection)
                if not (chunk := connection.recv(_CHUNK_BYTES)):
                    raise Unreachable(self.address, "closed the connection")
                data += chunk
            connection.settimeout(None)
            head, _, early = data.partition(b"\r\n\r\n")
            return Stream(connection, head, early)
        except BaseException as error:
            if connection:
                connection.close()
            if isinstance(error, OSError):
                raise self._unreachable(error) from None
            raise

    def connect(self, seconds: float = PING_SECONDS) -> socket.socket:
        scheme, _, place = self.address.partition("://")
        if scheme == "tcp":
            host, _, port = place.rpartition(":")
            return socket.create_connection((host.strip("[]"), int(port)), seconds)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(seconds)
            connection.connect(place)
        except OSError:
            connection.close()
            raise
        return connection

    def _unreachable(self, error: OSError) -> Unreachable:
        if isinstance(error, TimeoutError | BlockingIOError):
            return Unreachable(self.address, "does not answer", "It seems hung; restart it.")
        if isinstance(error, PermissionError):
            remedy = "Ask to join the group that owns the socket, or use a rootless engine."
            return Unreachable(self.address, "is not open to you", remedy)
        return Unreachable(self.address, f"is not running ({error.strerror or error})")

    def _await(self, connection: socket.socket) -> None:
        for _ in range(_LONGEST_REQUEST_SECONDS // _SILENCE_SECONDS):
            if _is_readable(connection, _SILENCE_SECONDS):
                return
            self.ping()
        raise Unreachable(self.address, f"has not finished in {_LONGEST_REQUEST_SECONDS} s")

    def _body(self, answer: Stream) -> bytes:
        chunks = []
        while (chunk := answer.read(0)) != b"":
            if chunk is None:
                self._await(answer.socket)
            else:
                chunks.append(chunk)
        return b"".join(chunks)


def _message(body: bytes) -> str:
    text = body.decode(errors="replace")
    with suppress(msgspec.DecodeError, KeyError, TypeError):
        text = str(msgspec.json.decode(text)["message"])
    return " ".join(text.split())


@contextmanager
def unless_refused() -> Iterator[None]:
    """Ignore a refusal, where the effect is checked afterwards.

    An unreachable engine still raises.
    """
    try:
        yield
    except EngineError as error:
        if error.status is None:
            raise


def filters(**wanted: list[str]) -> dict[str, object]:
    return {"filters": msgspec.json.encode(wanted).decode()}


class JsonLines:
    """A parser that turns the chunks of a stream of events into objects."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[dict[str, Any]]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        found = []
        for line in lines:
            with suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(line.decode(errors="replace"), type=dict))
        return found
