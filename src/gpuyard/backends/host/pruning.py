"""Removing the caller's old records, with their logs and containers, as their settings say."""

import os
import time
from contextlib import suppress

from gpuyard.backends.host import job_store, lifecycle
from gpuyard.model.errors import GpuyardError
from gpuyard.model.units import parse_duration
from gpuyard.node.context import NodeContext

_STAMP = "pruned"
# Looking takes time that grows with the history, so few commands do. It is also how long every
# record is kept, for the `wait` or `logs` that follows a run.
_EVERY_SECONDS = 60
_LONGEST_SECONDS = 0.5


def prune(ctx: NodeContext, *, at_once: bool = False) -> None:
    """Remove old ended jobs. Unless `at_once`, stop soon and leave the rest to later commands."""
    most, age = ctx.settings.keep_ended, ctx.settings.keep_ended_for
    if most is None and age is None:
        return
    stamp, now = f"{ctx.user_folder.path}/{_STAMP}", time.time()
    with suppress(OSError):
        if not at_once and 0 <= now - os.stat(stamp).st_mtime < _EVERY_SECONDS:
            return
    oldest = 0 if age is None else now - parse_duration(age, "keep_ended_for")
    due = [
        name
        for at, (ended_at, name) in enumerate(sorted(job_store.ended(ctx), reverse=True))
        if (ended_at < oldest or (most is not None and at >= most))
        and ended_at < now - _EVERY_SECONDS
    ]
    deadline = time.monotonic() + _LONGEST_SECONDS
    for name in reversed(due):
        if not at_once and time.monotonic() > deadline:
            return
        with suppress(GpuyardError), (files := job_store.JobFiles(ctx, name)).locked() as is_ours:
            # Its name may have been taken again since the look.
            if is_ours and (record := files.load()) and record.ended and files.saved_at() < now:
                lifecycle.remove(ctx, files, record)
    with suppress(OSError), open(stamp, "wb"):
        os.utime(stamp)


def remove_unrecorded(ctx: NodeContext) -> None:
    """Remove the folders that hold no job, as a killed submitter or a failed `apply` leaves."""
    for name in job_store.names(ctx, active=False):
        if not (files := job_store.JobFiles(ctx, name)).has_record():
            with files.locked() as is_ours:
                if is_ours and not files.has_record():
                    lifecycle.remove(ctx, files, None)
