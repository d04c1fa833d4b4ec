"""The process that looks at the host for `top`: one line of JSON for each line that it reads.

A driver that hangs, crashes or prints cannot reach the screen from here.
"""

import os
import sys
import time
from collections.abc import Callable

from gpuyard.backends.host.overview import Overview, overview
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.hardware.nvidia.session import Session
from gpuyard.model.errors import GpuyardError
from gpuyard.model.text import to_json
from gpuyard.node.context import NodeContext

# The ledger leaves out the dead by itself. This only tidies up after a crash.
_RECONCILE_SECONDS = 30


def looks_at_host(ctx: NodeContext) -> Callable[[], Overview]:
    reconcile_at, session = 0.0, Session()

    def look() -> Overview:
        nonlocal reconcile_at
        if time.monotonic() >= reconcile_at:
            reconcile(ctx)
            reconcile_at = time.monotonic() + _RECONCILE_SECONDS
        found = overview(ctx)
        session.after(found.inventory)
        return found

    return look


def answer_requests(look: Callable[[], Overview]) -> None:
    """Answer each line on stdin with an `Overview`, or the text of an error."""
    with open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        for _ in sys.stdin.buffer:
            try:
                answer = to_json(look())
            except GpuyardError as error:
                answer = to_json(f"{error.cause}. {error.remedy}")
            answers.write(answer + b"\n")
            answers.flush()
