"""The HTTP endpoint `/metrics`."""

import gzip
import socket
from collections.abc import Callable

from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gpuyard.metrics.page import Page
from gpuyard.system.serving import Reply, answer_gets, plain


class Endpoint(Struct, frozen=True):
    opened: socket.socket
    hami_names: tuple[str, ...]

    def serve(self, scrape: Callable[[], Page]) -> None:
        def answer(path: str, encodings: str) -> Reply:
            if path != "/metrics":
                return plain(200 if path == "/" else 404, "gpuyard's metrics are at /metrics")
            headers, text = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}, scrape().text()
            if "gzip" in encodings:
                return 200, headers | {"Content-Encoding": "gzip"}, gzip.compress(text, 1)
            return 200, headers, text

        answer_gets(self.opened, answer)
