"""Reaching into a workload's containers: logs, exec and inspect."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from gpuyard.backends.host.job_store import WorkloadFiles
from gpuyard.backends.host.records import Record
from gpuyard.clients.engine.api import Unreachable, unless_refused
from gpuyard.executors.engine.group import ContainerGroup, EngineContainer
from gpuyard.executors.engine.streams import IDLE_SECONDS, LogReader
from gpuyard.executors.output import Output
from gpuyard.model.errors import EngineError, GpuyardError
from gpuyard.model.statuses import ContainerStatus
from gpuyard.yard.containers import debris


def member_of(group: ContainerGroup, name: str | None) -> EngineContainer:
    return next((each for each in group.members if each.name == name), group.main)


def _status(record: Record, member: EngineContainer) -> ContainerStatus:
    return next(status for status in record.containers if status.name == member.name)


def read_log(
    files: WorkloadFiles,
    latest: Callable[[], Record | None],
    container: str | None,
    *,
    follow: bool,
    tail: int | None = None,
    since: float | None = None,
    timestamps: bool = False,
) -> Iterator[list[Output]]:
    """An empty batch comes whenever nothing else has for a moment."""
    while (record := latest()) and follow and not record.ended and not record.is_deployed:
        yield _idle()
    group = debris.load(files) if record and not record.if_cut_short else None
    if record is None or group is None:
        return
    member = member_of(group, container)
    if container is None and _status(record, member).state == "waiting":
        failed = (s.name for s in record.containers if s.role == "init" and s.exit_code)
        member = member_of(group, next(failed, None))
    group.api.ping()  # Later outages are waited out, as the workload waits them out.
    reader = LogReader(group.api, member, tail=tail, since=since, timestamps=timestamps)
    read_attempt = None
    while record:
        status = _status(record, member)
        is_last = not follow or record.ended or (member.role == "init" and status.state == "exited")
        is_news = status.state == "running" or status.started_at != read_attempt
        if status.state != "waiting" and (is_last or is_news):
            read_attempt = status.started_at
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
        record = latest()


def _idle() -> list[Output]:
    time.sleep(IDLE_SECONDS / 4)
    return []


def running_member(
    files: WorkloadFiles, record: Record, container: str | None
) -> tuple[ContainerGroup, EngineContainer]:
    group = debris.load(files) if record.is_deployed and not record.ended else None
    if group is None:
        raise GpuyardError(f"{files.name} is {record.state}, not running")
    member = member_of(group, container)
    if (state := _status(record, member).state) != "running":
        raise GpuyardError(f"container {member.name} of {files.name} is {state}, not running")
    return group, member


def engine_view(files: WorkloadFiles) -> dict[str, Any]:
    """By container name."""
    if (group := debris.load(files)) is None:
        return {}
    found = {}
    for member in (each for each in group.everyone if each.id):
        with unless_refused():
            found[member.name] = group.api.call("GET", f"{member.path}/json")
    return found
