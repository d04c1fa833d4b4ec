"""What the agent and the scheduler share as long-running programs."""

import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger("gpuyard")


def in_background(work: Callable[..., object], *arguments: object) -> None:
    """Run `work` on a thread. If it fails the program ends, rather than go on half blind."""

    def run() -> None:
        try:
            work(*arguments)
        except BaseException:
            log.exception("stopping after an internal error")
            os._exit(1)

    threading.Thread(target=run, daemon=True).start()
