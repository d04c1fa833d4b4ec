"""The verbs that mean something else for an array than for one job."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.backends.host import arrays, stop
from gpuyard.backends.host.arrays import Array
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.job_view import CHECK_SECONDS, HostJobView
from gpuyard.backends.host.reconcile import settle
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.task_files import BEGUN, ENDS, PENDING
from gpuyard.model.statuses import State

if TYPE_CHECKING:
    from gpuyard.executors.commands import LogQuery


def stop_all(job: HostJobView, request: stop.Request) -> None:
    """Return once no task runs. Those that run share one grace period."""
    ctx, files = job.ctx, job.folder
    # First, so that a task which is just being made sees it, or else is listed below.
    stop.leave(files, request)
    while (record := job.record()) and not record.ended:
        array = Array(ctx, record)
        for name in array.active_tasks():
            if task := (task_folder := JobFiles(ctx, name)).load():
                stop.ask(ctx, task_folder, task, request)
            settle(ctx, task_folder)
        array.mend_states()
        arrays.finish_if_done(ctx, files.name)
        if (record := job.record()) and not record.ended:
            time.sleep(CHECK_SECONDS)
    ctx.ledger.lifelines.wake(job.first.entry.holder.lifeline)


def task_records(job: HostJobView, states: Sequence[State] | None) -> Iterator[Record]:
    """Yield the records of the tasks that have become jobs, in order, or of those in `states`."""
    array = Array(job.ctx, job.first)
    wanted = {ENDS.get(state, BEGUN) for state in states} if states else {BEGUN, *ENDS.values()}
    for position in (at for at in array.made_positions() if array.states[at : at + 1] in wanted):
        record = JobFiles(job.ctx, array.name_at(position)).load()
        if record and (not states or record.state in states):
            yield record


def logs(job: HostJobView, query: "LogQuery") -> Iterator[bytes]:
    """Yield each task's log under its name, in order. A task with no output is left out."""
    ctx, array, ends_line = job.ctx, Array(job.ctx, job.first), True
    for position in _begun_positions(job, follow=query.follow):
        if position is None:
            yield b""
            continue
        name = array.name_at(position)
        if task := JobFiles(ctx, name).load():
            title = f"==> {name} <==\n".encode()
            own = replace(query, follow=query.follow and not task.ended)
            for chunk in ctx.executor(task.backend).logs(HostJobView(ctx, name, task), own):
                if chunk:
                    yield (b"" if ends_line or not title else b"\n") + title + chunk
                    title, ends_line = b"", chunk.endswith(b"\n")
                else:
                    yield chunk


def _begun_positions(job: HostJobView, *, follow: bool) -> Iterator[int | None]:
    """Yield the position of each task that has begun, and None while `follow` waits for one."""
    array, at = Array(job.ctx, job.first), 0
    while follow and not array.record.ended and at < len(array.states):
        if not array.may_begin(at):
            yield at
            at += 1
            continue
        time.sleep(CHECK_SECONDS)
        yield None
        if (record := job.record()) is None:
            return
        array = Array(job.ctx, record)
    made = array.made_positions()
    yield from (x for x in made if x >= at and array.states[x : x + 1] != PENDING)
