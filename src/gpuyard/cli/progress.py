"""Waiting for an array: a progress bar, and at the end its failures."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuyard.cli import phrases
from gpuyard.cli.common import say
from gpuyard.cli.times import format_guess
from gpuyard.model.errors import GpuyardError, NotFound, WaitTimeout
from gpuyard.model.statuses import STOPPED, Status, TaskCounts
from gpuyard.model.workloads import KUBERNETES
from gpuyard.yard.job import Job

_REFRESH_SECONDS = 1
# Without a terminal, as in a log, a line is written this often at most.
_LINE_SECONDS = 30
_MOST_LISTED = 10
_BAR_WIDTH = 20


def wait_for_array(job: Job, status: Status, timeout_seconds: float | None) -> int:
    """Return the array's exit status once it has ended."""
    began_at, first = time.monotonic(), status.tasks or TaskCounts()
    with _display(job.name) as show:
        while not status.ended:
            waited_seconds = time.monotonic() - began_at
            show(status.tasks or first, _time_left(status, first, waited_seconds))
            left_seconds = (
                _REFRESH_SECONDS if timeout_seconds is None else timeout_seconds - waited_seconds
            )
            try:
                exit_code = job.wait(max(min(left_seconds, _REFRESH_SECONDS), 0))
            except WaitTimeout:
                if timeout_seconds is not None and left_seconds <= _REFRESH_SECONDS:
                    raise WaitTimeout(
                        f"{job.name} has not ended after {timeout_seconds:g} s"
                    ) from None
                exit_code = None
            try:
                status = job.status()
            except NotFound:  # --rm removes it at its end.
                if exit_code is None:
                    raise
                return exit_code
    _say_outcome(job, status)
    return 1 if status.exit_code is None else status.exit_code


def _time_left(status: Status, first: TaskCounts, waited_seconds: float) -> str:
    """Estimate it from the tasks that have ended meanwhile, or else take the queue's guess."""
    counts, seconds = status.tasks or first, phrases.array_seconds_left(status)
    if (ended := counts.ended - first.ended) >= max(counts.running, 1):
        seconds = waited_seconds / ended * (counts.total - counts.ended)
    return "" if seconds is None else f"about {format_guess(seconds)} left"


@contextmanager
def _display(name: str) -> Iterator[Callable[[TaskCounts, str], None]]:
    from rich.console import Console

    if not (console := Console(stderr=True)).is_terminal:
        due_at = 0.0

        def write_line(counts: TaskCounts, time_left: str) -> None:
            nonlocal due_at
            if time.monotonic() >= due_at:
                due_at = time.monotonic() + _LINE_SECONDS
                say(f"{name}: {_summary(counts, time_left)}")

        yield write_line
        return
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn(name, markup=False),
        BarColumn(_BAR_WIDTH),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("")

        def draw(counts: TaskCounts, time_left: str) -> None:
            text = _summary(counts, time_left)
            progress.update(bar, total=counts.total, completed=counts.ended, description=text)
            progress.refresh()

        yield draw


def _summary(counts: TaskCounts, time_left: str) -> str:
    return "; ".join(filter(None, [phrases.progress(counts), time_left]))


def first_failures(job: Job, status: Status) -> list[Status]:
    """Return an array's first failed tasks. Only its owner can see those."""
    if status.tasks and status.tasks.failed:
        with suppress(GpuyardError):
            return job.tasks(["failed"], limit=_MOST_LISTED)
    return []


def _say_outcome(job: Job, status: Status) -> None:
    counts = status.tasks or TaskCounts()
    is_explained = status.reason in ("", "error") or status.message == STOPPED.message
    why = "too many failures" if status.reason == "max_failures" else status.message
    say(f"{job.name}: {counts}" + ("" if is_explained else f" ({why})"))
    if not (failed := first_failures(job, status)):
        return
    for task in failed:
        say(f"{task.full_name} failed: {phrases.failure(task)}")
    if (more := counts.failed - len(failed)) > 0:
        say(f"{more:,} more failed; `gpuyard ps --tasks {job.name} --state failed` lists all")
    say(f"for a task's output: gpuyard logs '{failed[0].full_name}'")
    if status.backend != KUBERNETES:
        say(f"to run what has not succeeded: gpuyard rerun {job.name} --failed")
