"""Health checks. The helper makes the connection inside the container, and HTTP is spoken here.

So they need nothing of the image, and reach a container that the host's network does not.
"""

import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from gpuyard.clients.engine.api import Api
from gpuyard.executors.engine.group import HELPER_PATH, EngineContainer
from gpuyard.executors.engine.streams import IDLE_SECONDS, Execution, frames
from gpuyard.executors.output import STDOUT
from gpuyard.model.errors import EngineError
from gpuyard.model.parts import Check

_TIMED_OUT = 142
# Beyond a check's own timeout, for the engine to start the helper.
_MARGIN_SECONDS = 5
_LONGEST_REASON = 200
# Until a container is first ready it is asked this often, whatever the interval.
_STARTING_INTERVAL_SECONDS = 0.5


def probe(api: Api, member: EngineContainer, check: Check) -> str:
    """Run the check, and return why it fails, or "". A failure of the engine raises instead."""
    limit_ms = str(round(check.timeout_seconds * 1000))
    deadline = time.monotonic() + check.timeout_seconds + _MARGIN_SECONDS
    port = check.tcp or check.http or check.https
    mode = "limit" if check.exec else "connect" if check.tcp else "relay"
    words = check.exec or _socket_addresses(check.host, port or 0)
    execution = Execution(api, member, [HELPER_PATH, mode, limit_ms, *words], stdin=mode == "relay")
    said = bytearray()
    with closing(execution.stream):
        answer = _ask(execution, check, deadline, said) if mode == "relay" else None
        if answer is not None:
            return "" if 200 <= answer < 400 else f"{check.path} answers with status {answer}"
        for batch in frames(execution.stream, tty=False, idle_seconds=IDLE_SECONDS):
            said += b"".join(data for _, data in batch)[: _LONGEST_REASON - len(said)]
            if time.monotonic() > deadline:
                break
    code = execution.exit_code(deadline)
    reason = " ".join(said.decode(errors="replace").split())
    if code in (-1, _TIMED_OUT):
        return f"no answer within {check.timeout_seconds:g} s"
    if check.exec:
        return f"{check.exec[0]} exits with status {code}: {reason}".rstrip(": ") if code else ""
    return f"port {port}: {reason}" if code or mode == "relay" else ""


def _socket_addresses(host: str | None, port: int) -> list[str]:
    """Return the addresses as the kernel takes them, which spares the helper all parsing."""
    found = []
    for address in ("127.0.0.1", "::1") if host in (None, "localhost") else (str(host),):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        packed = socket.inet_pton(family, address)
        body = bytes(4) + packed + bytes(4) if ":" in address else packed + bytes(8)
        found.append((family.to_bytes(2, sys.byteorder) + struct.pack(">H", port) + body).hex())
    return found


def _ask(execution: Execution, check: Check, deadline: float, said: bytearray) -> int | None:
    """Return the HTTP status.

    As on Kubernetes, it verifies no certificate and follows no redirect.
    """
    import http.client
    import ssl

    near, far = socket.socketpair()
    near.settimeout(deadline - time.monotonic())
    outgoing = iter(lambda: far.recv(1 << 16), b"")
    carriers = [
        threading.Thread(target=execution.stream.feed, args=(outgoing,), daemon=True),
        threading.Thread(target=_receive, args=(far, execution, said), daemon=True),
    ]
    for carrier in carriers:
        carrier.start()
    connection = http.client.HTTPConnection(check.host or "localhost", check.http or check.https)
    try:
        connection.sock = near
        if check.https:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection.sock = context.wrap_socket(near, server_hostname="localhost")
        connection.request("GET", check.path, headers={"Connection": "close", **check.headers})
        with connection.getresponse() as response:
            return response.status
    except (OSError, http.client.HTTPException) as error:
        said += b"" if said else f"no HTTP answer ({error})".encode()[:_LONGEST_REASON]
        return None
    finally:
        connection.close()
        near.close()
        for carrier in carriers:
            carrier.join(max(deadline - time.monotonic(), 0))
        far.close()


def _receive(far: socket.socket, execution: Execution, said: bytearray) -> None:
    with suppress(OSError, ValueError):
        for fd, data in (each for batch in frames(execution.stream, tty=False) for each in batch):
            if fd == STDOUT:
                far.sendall(data)
            else:
                said += data[:_LONGEST_REASON]
        far.shutdown(socket.SHUT_WR)


class Prober(threading.Thread):
    """One check of one attempt of a container, on a thread, so that a slow one delays nothing."""

    def __init__(
        self,
        api: Api,
        member: EngineContainer,
        check: Check,
        *,
        eager: bool,
        notify: Callable[[], None],
    ) -> None:
        super().__init__(daemon=True)
        self._api, self._member, self._check = api, member, check
        self._is_eager, self._notify = eager, notify
        self._cancelled = threading.Event()
        # None until it has passed once, or failed `retries` times in a row.
        self.passing: bool | None = None
        self.reason = ""

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self) -> None:
        check, failures = self._check, 0
        seconds = check.delay_seconds
        while not self._cancelled.wait(seconds):
            before = self.passing, self.reason
            with suppress(EngineError):
                self.reason = probe(self._api, self._member, check)
                failures = failures + 1 if self.reason else 0
                if not 0 < failures < check.retries:
                    self.passing = not failures
            self._is_eager &= not self.passing
            seconds = check.interval_seconds
            if self._is_eager:
                # Slower as a long start drags on, since each probe is a process.
                seconds = min(seconds, _STARTING_INTERVAL_SECONDS * (1 + failures / 10), 2)
            if (self.passing, self.reason) != before:
                self._notify()
