"""Giving an engine an image.

skopeo could do it, but the releases in Debian 12 and its like speak an API that Docker has
dropped. So skopeo writes an archive into a pipe, and that is passed on.
"""

import os
import select
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException

from gpuyard.clients.engine.api import Api, JsonLines
from gpuyard.images.references import Reference
from gpuyard.images.skopeo import End, Steps
from gpuyard.model.errors import EngineError

_CHUNK_BYTES = 1 << 20
# How long one load may keep the others waiting, and how long it waits for skopeo.
_TURN_SECONDS, _QUIET_SECONDS = 0.5, 0.02


def into_engine(address: str, name: Reference, copy_to: Callable[[End], Steps]) -> Steps:
    with ExitStack() as stack:
        reader, writer = os.pipe()
        for fd in (reader, writer):
            stack.callback(os.close, fd)
        connection = stack.enter_context(closing(HTTPConnection("localhost")))
        connection.sock = engine = Api(address).connect()
        engine.settimeout(None)
        connection.putrequest("POST", "/images/load?quiet=1")
        connection.putheader("Content-Type", "application/x-tar")
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders()

        def pass_on(until: float) -> None:
            while time.monotonic() < until and select.select([reader], [], [], _QUIET_SECONDS)[0]:
                chunk = os.read(reader, _CHUNK_BYTES)
                engine.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))

        pipe = End(f"docker-archive:/proc/self/fd/{writer}:{name}", fd=writer)
        # An engine that hangs up has said why. If skopeo fails, the request is never ended.
        with suppress(ConnectionError), closing(copy_to(pipe)) as steps:
            for _ in steps:
                pass_on(time.monotonic() + _TURN_SECONDS)
                yield
            pass_on(float("inf"))
            engine.sendall(b"0\r\n\r\n")
        while not select.select([engine], [], [], 0)[0]:
            yield
        _check_answer(connection)


def _check_answer(connection: HTTPConnection) -> None:
    try:
        answer = connection.getresponse()
        events = JsonLines().feed(answer.read() + b"\n")
    except (HTTPException, OSError) as error:
        raise EngineError(f"the engine broke off: {error}", "See its log.") from None
    complaint = next(filter(None, (x.get("error") or x.get("message") for x in events)), None)
    if complaint or answer.status >= 400:
        raise EngineError(f"the engine refused it: {complaint or answer.reason}", "", answer.status)
