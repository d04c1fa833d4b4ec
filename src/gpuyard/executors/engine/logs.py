"""A container's log, followed from the queue and through restarts."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.clients.engine.api import Unreachable
from gpuyard.executors import log_files
from gpuyard.executors.commands import LogQuery
from gpuyard.executors.engine.group import load_group
from gpuyard.executors.engine.streams import IDLE_SECONDS, LogReader
from gpuyard.executors.folder import LEFTOVERS, JobFolder
from gpuyard.executors.interface import JobView
from gpuyard.executors.output import STDOUT, Output
from gpuyard.model.errors import EngineError
from gpuyard.model.statuses import Observation


def across_attempts(job: JobView, query: LogQuery) -> Iterator[bytes]:
    """Yield the latest attempt's output and, when following, that of the attempts after it."""
    if (seen := job.observe()) is None:
        return
    attempt = query.first_attempt or log_files.attempt_to_show(seen)
    while seen:
        is_over = attempt < seen.attempt or (seen.ended and not _has_containers(job, seen))
        if is_over:
            yield from log_files.read(job.folder, attempt, query.tail, lambda: False)
        else:
            yield from map(_joined, read(job, query, attempt))
        seen = job.observe()
        if not (query.follow and seen and seen.attempt > attempt):
            return
        attempt, query = attempt + 1, replace(query, tail=None)


def _has_containers(job: JobView, seen: Observation) -> bool:
    return job.folder.has(LEFTOVERS) and any(x.state != "waiting" for x in seen.containers or ())


def copy_out(folder: JobFolder, attempt: int) -> None:
    if group := load_group(folder):
        reader = LogReader(group.api, group.main, tail=None, since=None, timestamps=False)
        log_files.drop_oldest(folder, attempt + 1)
        log_files.save(folder, attempt, map(_joined, reader.read(follow=False, resumable=False)))


def _joined(batch: list[Output]) -> bytes:
    return b"".join([data for _, data in batch])


def read(job: JobView, query: LogQuery, attempt: int | None = None) -> Iterator[list[Output]]:
    """Yield the output in batches, and an empty one whenever none has come for a moment."""
    follow = query.follow
    while seen := job.observe():
        if attempt and seen.attempt > attempt:  # It has come and gone between two looks.
            yield from _saved(job.folder, attempt)
            return
        if not (follow and seen.state == "queued"):
            break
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
    read_start, has_read, attempt = None, False, seen.attempt
    while seen:
        status = seen.container(member.name)
        if seen.attempt != attempt:  # Its containers stay until the next attempt starts.
            status = replace(status, state="exited")
        is_done = seen.ended or seen.attempt != attempt
        is_last = not follow or is_done or (member.role == "init" and status.state == "exited")
        is_news = status.state == "running" or status.started_at != read_start
        if status.state != "waiting" and (is_last or is_news):
            is_first, read_start = not has_read, status.started_at
            has_read = True
            try:
                yield from reader.read(follow=not is_last, resumable=follow)
            except EngineError as error:
                if error.status == 404 and follow:
                    yield from _saved(job.folder, attempt) if is_first else ()
                    return
                if is_last or not isinstance(error, Unreachable):
                    raise
        if is_last:
            return
        yield _idle()
        seen = job.observe()


def _saved(folder: JobFolder, attempt: int) -> Iterator[list[Output]]:
    return ([(STDOUT, chunk)] for chunk in log_files.read(folder, attempt, None, lambda: False))


def _idle() -> list[Output]:
    time.sleep(IDLE_SECONDS / 4)
    return []
