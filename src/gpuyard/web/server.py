"""The page's files and its one feed, over HTTP."""

import gzip
import ipaddress
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable
from importlib.resources import files
from urllib.parse import unquote, urlsplit

import msgspec

from gpuyard.model.errors import GpuyardError, StateError
from gpuyard.model.text import to_json
from gpuyard.system.serving import Reply, answer_gets, log, plain
from gpuyard.web.dashboard import Reading

REFRESH_SECONDS = 3
# After a look, the server rests at least this many times as long as the look has computed.
_REST_FACTOR = 5
_PATIENCE_SECONDS = 10
_TYPES = {
    "css": "text/css",
    "html": "text/html",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# The browser loads only our own files, and refuses to turn any text into markup.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_SEE_OUTPUT = "the output of `gpuyard web` says why."


class Feed:
    """The latest look, which all pages share. Nothing is read while no page is open."""

    def __init__(self, look: Callable[[], Reading]) -> None:
        self._look, self._lock = look, threading.Lock()
        self._reading: Reading | None = None
        # By node: the body, and the same packed.
        self._bodies: dict[str, tuple[bytes, bytes]] = {}
        self._stale_at, self._problem = 0.0, ""

    def reply(self, encodings: str, node: str = "") -> Reply:
        headers = _HEADERS | {"Content-Type": "application/json"}
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            return 503, headers, to_json({"error": "a driver or the cluster is slow."})
        try:
            if time.monotonic() >= self._stale_at:
                self._renew()
            # Every page asks again as this look goes stale, and so they all meet at the next.
            headers["Next-Look-Seconds"] = f"{max(self._stale_at - time.monotonic(), 0):.3f}"
            status, (body, packed) = 200 if self._reading else 503, self._bodies_for(node)
            if "gzip" in encodings:
                return status, headers | {"Content-Encoding": "gzip"}, packed
            return status, headers, body
        finally:
            self._lock.release()

    def _bodies_for(self, node: str) -> tuple[bytes, bytes]:
        reading = self._reading
        node = node if reading and node in reading.past_by_node else ""
        if reading and node not in self._bodies:
            self._bodies[node] = _plain_and_packed(reading.for_node(node))
        return self._bodies[node]

    def _renew(self) -> None:
        began_at, problem = time.process_time(), ""
        self._reading, self._bodies = None, {}
        try:
            self._reading = self._look()
        except Exception as error:  # noqa: BLE001 - the page says so, and the next look may work
            problem = str(error) if isinstance(error, GpuyardError) else repr(error)
            # Other errors can name the starter's own files, such as a kubeconfig.
            shown = f"{error.cause}. {error.remedy}" if isinstance(error, StateError) else ""
            self._bodies[""] = _plain_and_packed({"error": shown or _SEE_OUTPUT})
        if problem != self._problem:
            log.warning("%s", problem.replace("\n", ". ") or "the figures can be read again")
        self._problem = problem
        rest_seconds = max(REFRESH_SECONDS, (time.process_time() - began_at) * _REST_FACTOR)
        self._stale_at = time.monotonic() + rest_seconds


def _plain_and_packed(value: object) -> tuple[bytes, bytes]:
    return (body := to_json(value)), gzip.compress(body, 3)


class OwnHosts(msgspec.Struct, frozen=True):
    """The names under which the page is served.

    A site that points its own name at this address could otherwise read the page through a
    visitor's browser. It cannot do that with a number, so those are safe.
    """

    names: frozenset[str]
    is_on_loopback: bool

    @classmethod
    def of(cls, opened: socket.socket, given: Iterable[str]) -> "OwnHosts":
        is_on_loopback = ipaddress.ip_address(opened.getsockname()[0]).is_loopback
        names = ["localhost", *given]
        if not is_on_loopback:
            names += socket.gethostname(), socket.gethostname().partition(".")[0], socket.getfqdn()
        return cls(frozenset(filter(None, map(host_in, names))), is_on_loopback)

    def refusal(self, header: str) -> Reply | None:
        name = host_in(header)
        try:
            is_own = ipaddress.ip_address(name).is_loopback or not self.is_on_loopback
        except ValueError:
            is_own = False
        if is_own or name in self.names:
            return None
        return plain(403, "gpuyard web does not answer to that name. Add it with --allow-host.")


def host_in(address: str) -> str:
    """Return the host of `HOST` or `HOST:PORT`. It is empty for anything else."""
    try:
        parts = urlsplit(f"//{address}")
    except ValueError:
        return ""
    is_plain = parts.netloc == address and "@" not in address
    return (parts.hostname or "").removesuffix(".") * is_plain


def serve(opened: socket.socket, hosts: OwnHosts, look: Callable[[], Reading]) -> None:
    feed, replies = Feed(look), {}
    for file in (files("gpuyard.web") / "static").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            headers = _HEADERS | {"Content-Type": f"{kind}; charset=utf-8"}
            replies[f"/{file.name}".removesuffix("index.html")] = 200, headers, file.read_bytes()

    def answer(path: str, encodings: str) -> Reply:
        if found := re.fullmatch(r"(?:/nodes/([^/]+))?/dashboard\.json", path):
            return feed.reply(encodings, unquote(found[1] or ""))
        return replies.get(path) or plain(404, "not found")

    answer_gets(opened, answer, hosts.refusal)
