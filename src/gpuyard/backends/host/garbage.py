"""What removed jobs have left outside their folders, such as containers and volumes.

Removing a job moves its `LEFTOVERS` file into a folder of garbage, in one rename. So however the
remover dies, or if the engine is down, a later command finishes the removal.
"""

import fcntl
import os
import time
from contextlib import suppress

import msgspec

from gpuyard.backends.host import job_store
from gpuyard.model.errors import EngineError
from gpuyard.node.context import NodeContext

# How long after a crash a request that was under way may still make a container.
_UNSURE_SECONDS = 60


class _Owner(msgspec.Struct, frozen=True):
    engine: str
    address: str = ""


def collect(ctx: NodeContext, *, wait: bool = False) -> None:
    """Remove the caller's garbage. With `wait`, also what another process is removing is gone."""
    down: set[_Owner] = set()
    for path in job_store.garbage(ctx):
        with suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                owner = msgspec.json.decode(data := file.read(), type=_Owner)
                if owner in down:
                    continue
                try:
                    ctx.executor(owner.engine).remove(data)
                except EngineError as error:
                    down |= {owner} if error.status is None else set()
                    continue
            is_unsure = path.endswith(job_store.UNSURE)
            if not is_unsure or time.time() - os.stat(path).st_ctime > _UNSURE_SECONDS:
                os.unlink(path)
