"""What long-running programs share: a log, a listening socket and a small HTTP server."""

import logging
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from gpuyard.model.errors import GpuyardError, InvalidInput, quote
from gpuyard.model.text import printable

# The status, the headers and the body.
Reply = tuple[int, Mapping[str, str], bytes]
log = logging.getLogger("gpuyard")
_MOST_CONNECTIONS, _IDLE_SECONDS = 64, 5


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(logging.INFO)


def listen(address: str, option: str) -> socket.socket:
    """Listen on `HOST:PORT`, where an empty host is every interface."""
    host, colon, port = address.rpartition(":")
    host = host.strip("[]")
    if "/" in host or not (
        colon and port.isascii() and port.isdecimal() and len(port) < 6 and int(port) < 65536
    ):
        raise InvalidInput(f"{option}: {quote(address)} is no address", "Write HOST:PORT or :PORT.")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        opened = socket.create_server((host, int(port)), family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError, TypeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise GpuyardError(
            f"{option}: cannot listen on {address}: {why}", "Choose another address."
        ) from None
    # Inherited by each connection. Without it a reply's body waits 40 ms behind its headers.
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return opened


def plain(status: int, text: str) -> Reply:
    return status, {"Content-Type": "text/plain; charset=utf-8"}, f"{text}\n".encode()


class _Server(ThreadingHTTPServer):
    """An HTTP server in which silent clients cost a bounded number of threads and descriptors."""

    def __init__(self, opened: socket.socket, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(("", 0), handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self._room = opened, threading.Semaphore(_MOST_CONNECTIONS)

    def get_request(self) -> tuple[socket.socket, Any]:
        accepted = self.socket.accept()
        self._room.acquire()
        return accepted

    def close_request(self, request: Any) -> None:
        request.close()
        self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), OSError):
            log.warning("cannot answer a request: %r", error)


def answer_gets(
    opened: socket.socket,
    answer: Callable[[str, str], Reply],
    refusal: Callable[[str], Reply | None] = lambda host: None,
) -> None:
    """Serve GET requests for ever. `answer` gets the path and the accepted encodings.

    `refusal` gets the Host header first, and may answer instead.
    """

    class Handler(BaseHTTPRequestHandler):
        timeout = _IDLE_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            refused = refusal(self.headers.get("Host", ""))
            status, headers, body = refused or answer(path, self.headers.get("Accept-Encoding", ""))
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    _Server(opened, Handler).serve_forever(poll_interval=3600)
