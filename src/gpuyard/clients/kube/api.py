"""Calls to the API server. A failure gives the server's own reason."""

import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Generic, TypeVar
from urllib.parse import urlencode

import httpx2
import msgspec
from msgspec import Raw, Struct, field

from gpuyard.clients.kube.objects import Object, segment
from gpuyard.clients.kube.retry import PassingFailure, Retry, as_asked, has_broken
from gpuyard.model.errors import ClusterError

if TYPE_CHECKING:
    from httpx2.websockets import WebSocketSession

T = TypeVar("T", bound=Object)
_log = logging.getLogger(__name__)
_PAGE_ITEMS = 500
_WATCH_SECONDS = 300
_GONE, _TOO_MANY = 410, 429
_MOST_BACKOFF_SECONDS = 8
_MOST_MESSAGE_CHARACTERS = 1024
_UNSURE = "The change may have been made all the same."
MERGE_PATCH = "application/merge-patch+json"


class _Place(Struct):
    version: str = field(default="", name="resourceVersion")
    next_page: str = field(default="", name="continue")


class _Page(Struct):
    metadata: _Place
    items: list[Raw] | None = None


class _Change(Struct):
    type: str
    object: Raw


class _Status(Struct):
    message: str = ""
    code: int | None = None


class Follower(Struct, Generic[T], frozen=True, kw_only=True):
    kind: type[T]
    changed: Callable[[T], None]
    gone: Callable[[T], None]
    # After each full listing, with the UIDs in it. Any other has gone meanwhile.
    listed: Callable[[set[str]], None]


class Api:
    """A cluster's API server. It is safe to share between threads."""

    def __init__(self, client: httpx2.Client) -> None:
        self._client, self.address = client, str(client.base_url)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except httpx2.LocalProtocolError:  # Its text would show the token.
            raise ClusterError("the token cannot be sent", "Look for a line break in it.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, msgspec.DecodeError) as error:
            cause = f"the cluster at {self.address} does not answer: "
            kind = PassingFailure if has_broken(error) else ClusterError
            raise kind(cause + (str(error) or type(error).__name__)) from None

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = "application/json",
        query: Mapping[str, str | int] | None = None,
    ) -> bytes:
        """Send a request.

        A change is sent again only if the server is known not to have made it.
        """
        content = None if body is None else msgspec.json.encode(body)
        headers, patience = {"Content-Type": content_type}, Retry()
        while True:
            try:
                with self._failures():
                    response = self._client.request(
                        method, path, params=query, content=content, headers=headers
                    )
                _check(response)
                return response.content
            except PassingFailure as failure:
                if method == "GET" or "dryRun" in (query or ()) or failure.status == _TOO_MANY:
                    patience.wait_or_raise(failure)
                elif failure.status is None:
                    raise PassingFailure(failure.cause, _UNSURE) from None
                else:
                    raise

    def get(self, path: str, kind: type[T]) -> T:
        with self._failures():
            return msgspec.json.decode(self.call("GET", path), type=kind)

    def create(self, path: str, body: object, kind: type[T]) -> T:
        with self._failures():
            return msgspec.json.decode(self.call("POST", path, body), type=kind)

    def list_into(
        self, path: str, query: Mapping[str, str], kind: type[T], take: Callable[[T], None]
    ) -> str:
        """List page by page into `take`, and return the version from which a watch goes on."""
        place = _Place()
        while True:
            paging = {"limit": str(_PAGE_ITEMS), "continue": place.next_page}
            with self._failures():
                data = self.call("GET", path, query={**query, **paging})
                page = msgspec.json.decode(data, type=_Page)
                for item in page.items or ():
                    take(msgspec.json.decode(item, type=kind))
            if not (place := page.metadata).next_page:
                return place.version

    def stream(
        self, path: str, query: Mapping[str, str], quiet_seconds: float | None
    ) -> Iterator[bytes]:
        """Yield the answer's chunks until it ends, or has been silent for `quiet_seconds`."""
        timeout = httpx2.Timeout(30, connect=5, read=quiet_seconds)
        with (
            self._failures(),
            suppress(httpx2.ReadTimeout),
            self._client.stream("GET", path, params=query, timeout=timeout) as response,
        ):
            _check(response)
            yield from response.iter_bytes()

    @contextmanager
    def websocket(
        self, path: str, query: list[tuple[str, str]], protocols: list[str]
    ) -> Iterator["WebSocketSession"]:
        from httpx2.websockets import WebSocketUpgradeError

        path = f"{path}?{urlencode(query)}"
        try:
            with (
                self._failures(),
                self._client.websocket(
                    path, subprotocols=protocols, keepalive_ping_timeout_seconds=None
                ) as opened,
            ):
                yield opened
        except WebSocketUpgradeError as error:
            # Its body is gone. Without the upgrade the server refuses again, with its reason.
            self.call("GET", path)
            raise _refusal(b"", error.response.status_code) from None

    def watch(
        self,
        path: str,
        query: Mapping[str, str],
        kind: type[T],
        version: str,
        seconds: float = math.inf,
    ) -> Iterator[tuple[str, T]]:
        """Yield changes for some minutes at most.

        A version that is too old raises with status 410.
        """
        query = {
            **query,
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(math.ceil(min(seconds, _WATCH_SECONDS))),
        }
        rest = b""
        with self._failures():
            for chunk in self.stream(path, query, min(seconds, _WATCH_SECONDS + 30)):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    change = msgspec.json.decode(line, type=_Change)
                    if change.type == "ERROR":
                        raise _refusal(bytes(change.object), 500)
                    if change.type == "BOOKMARK":  # Its other fields may be null.
                        mark = msgspec.json.decode(change.object, type=Object)
                        yield change.type, kind(metadata=mark.metadata)
                    else:
                        yield change.type, msgspec.json.decode(change.object, type=kind)

    def follow(
        self, path: str, query: Mapping[str, str], follower: Follower[T], stop: threading.Event
    ) -> None:
        """List and watch until stopped, through every failure."""
        version, failures = "", 0
        while not stop.is_set():
            try:
                version = version or self._list_for(path, query, follower)
                for change, found in self.watch(path, query, follower.kind, version):
                    version, failures = found.metadata.resource_version, 0
                    if change != "BOOKMARK":
                        (follower.gone if change == "DELETED" else follower.changed)(found)
            except ClusterError as error:
                version, failures = "", failures + 1
                if error.status != _GONE and failures.bit_count() == 1:
                    _log.warning("cannot follow %s: %s", path, error.cause)
            stop.wait(min(0.1 * 2 ** min(failures, 10), _MOST_BACKOFF_SECONDS))

    def _list_for(self, path: str, query: Mapping[str, str], follower: Follower[T]) -> str:
        uids: set[str] = set()

        def take(found: T) -> None:
            uids.add(found.metadata.uid)
            follower.changed(found)

        version = self.list_into(path, query, follower.kind, take)
        follower.listed(uids)
        return version

    def warn(self, about: Mapping[str, str], reason: str, message: str, host: str) -> None:
        """Record an event. `about` is a reference to an object."""
        from time import time_ns

        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{time_ns():x}"},
            "involvedObject": {"apiVersion": "v1", **about},
            "type": "Warning",
            "reason": reason,
            "message": message[:_MOST_MESSAGE_CHARACTERS],
            "source": {"component": "gpuyard", "host": host},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        namespace = segment(about.get("namespace", "default"))
        self.call("POST", f"/api/v1/namespaces/{namespace}/events", event)


def _check(response: httpx2.Response) -> None:
    if not response.is_success:
        raise as_asked(_refusal(response.read(), response.status_code), response)


def _refusal(body: bytes, status: int) -> ClusterError:
    try:
        found = msgspec.json.decode(body, type=_Status)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = _Status(body[:200].decode(errors="replace"))
    reason = " ".join(found.message.split()) or f"HTTP status {status}"
    return ClusterError(f"Kubernetes refused: {reason}", status=found.code or status)
