"""The process that looks at the host for `top`: one line of JSON for each line that it reads.

A driver that hangs, crashes or prints cannot reach the screen from here.
"""

import os
import sys
import time

from gpuyard.backends.host.overview import overview
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.hardware.nvidia.session import Session
from gpuyard.model.errors import GpuyardError
from gpuyard.model.text import to_json
from gpuyard.node.context import NodeContext

# The ledger leaves out the dead by itself. This only tidies up after a crash.
_RECONCILE_SECONDS = 30


def answer_requests(ctx: NodeContext) -> None:
    """Answer each line on stdin with an `Overview`, or the text of an error."""
    reconcile_at, session = 0.0, Session()
    with open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        for _ in sys.stdin.buffer:
            try:
                if time.monotonic() >= reconcile_at:
                    reconcile(ctx)
                    reconcile_at = time.monotonic() + _RECONCILE_SECONDS
                look = overview(ctx)
                session.after(look.inventory)
                answer = to_json(look)
            except GpuyardError as error:
                answer = to_json(f"{error.cause}. {error.remedy}")
            answers.write(answer + b"\n")
            answers.flush()
