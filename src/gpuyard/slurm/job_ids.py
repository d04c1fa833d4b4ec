"""Job ids. Scripts calculate with them, so they are numbers."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors

_NEXT_ID = "next-job-id"
# 2026-01-01, in seconds since the epoch.
_ORIGIN = 1_767_225_600


@contextmanager
def reserved_ids(ctx: NodeContext, count: int) -> Iterator[int]:
    """Yield the first of `count` new ids, and keep the user's other submissions waiting.

    Ids keep up with the clock. So they go on rising if the counter is lost, and two users' jobs
    rarely share one, from which programs derive a port or a file's name.
    """
    with state_errors(ctx.user_folder.shown_path):
        fd = os.open(f"{ctx.user_folder.path}/{_NEXT_ID}", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        with state_errors(ctx.user_folder.shown_path):
            # Unlike flock's, this lock does not pass to the helpers that a submission forks.
            fcntl.lockf(fd, fcntl.LOCK_EX)
            stored = os.read(fd, 20).strip()
            first = max(int(stored) if stored.isdigit() else 1, int(time.time()) - _ORIGIN)
            os.pwrite(fd, b"%-20d" % (first + count), 0)
        yield first
    finally:
        os.close(fd)
