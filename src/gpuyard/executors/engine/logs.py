"""A container's log, followed from the queue and through restarts."""

import time
from collections.abc import Iterator

from gpuyard.clients.engine.api import Unreachable
from gpuyard.executors.commands import LogQuery
from gpuyard.executors.engine.group import load_group
from gpuyard.executors.engine.streams import IDLE_SECONDS, LogReader
from gpuyard.executors.interface import JobView
from gpuyard.executors.output import Output
from gpuyard.model.errors import EngineError


def read(job: JobView, query: LogQuery) -> Iterator[list[Output]]:
    """Yield the output in batches, and an empty one whenever none has come for a moment."""
    follow = query.follow
    while (seen := job.observe()) and follow and seen.state == "queued":
        yield _idle()
    group = load_group(job.folder) if seen and seen.state != "queued" else None
    if seen is None or group is None:
        return
    member = group.named(query.container)
    if query.container is None and seen.container(member.name).state == "waiting":
        failed = (s.name for s in seen.containers or () if s.role == "init" and s.exit_code)
        member = group.named(next(failed, None))
    group.api.ping()  # Later outages are waited out, as the workload waits them out.
    reader = LogReader(
        group.api,
        member,
        tail=query.tail,
        since=query.since_epoch_seconds,
        timestamps=query.timestamps,
    )
    read_start = None
    while seen:
        status = seen.container(member.name)
        is_last = not follow or seen.ended or (member.role == "init" and status.state == "exited")
        is_news = status.state == "running" or status.started_at != read_start
        if status.state != "waiting" and (is_last or is_news):
            read_start = status.started_at
            try:
                yield from reader.read(follow=not is_last, resumable=follow)
            except EngineError as error:
                if error.status == 404 and follow:
                    return
                if is_last or not isinstance(error, Unreachable):
                    raise
        if is_last:
            return
        yield _idle()
        seen = job.observe()


def _idle() -> list[Output]:
    time.sleep(IDLE_SECONDS / 4)
    return []
