"""Waiting for an array: a progress bar, and at the end its failures."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuyard.cli.common import say
from gpuyard.model.errors import GpuyardError, NotFound, WaitTimeout
from gpuyard.model.statuses import Status, TaskCounts
from gpuyard.model.units import format_rough_duration
from gpuyard.yard.job import Job

_REFRESH_SECONDS = 1
# Without a terminal, as in a log, a line is written this often at most.
_LINE_SECONDS = 30
_MOST_LISTED = 10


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
    counts = status.tasks or first
    if (ended := counts.ended - first.ended) >= max(counts.running, 1):
        seconds = waited_seconds / ended * (counts.total - counts.ended)
    elif status.ends_at:
        seconds = status.ends_at.timestamp() - time.time()
    else:
        return ""
    return f"about {format_rough_duration(max(seconds, 1))} left"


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

    columns = TextColumn(name, markup=False), BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("")

        def draw(counts: TaskCounts, time_left: str) -> None:
            text = _summary(counts, time_left)
            progress.update(bar, total=counts.total, completed=counts.ended, description=text)
            progress.refresh()

        yield draw


def _summary(counts: TaskCounts, time_left: str) -> str:
    return "; ".join(filter(None, [f"{counts.ended:,}/{counts.total:,}", str(counts), time_left]))


def _say_outcome(job: Job, status: Status) -> None:
    counts = status.tasks or TaskCounts()
    is_explained = status.reason in ("", "error")
    say(f"{job.name}: {counts}" + ("" if is_explained else f" ({status.message})"))
    if not counts.failed:
        return
    failed = []
    with suppress(GpuyardError):
        failed = job.tasks(["failed"], limit=_MOST_LISTED)
    for task in failed:
        say(f"{task.full_name} failed: {task.message or f'exit status {task.exit_code}'}")
    more = f"{counts.failed - len(failed):,} more failed. " * (counts.failed > len(failed))
    example = f"`gpuyard logs '{failed[0].full_name}'` has its output, and " if failed else ""
    say(f"{more}{example}`gpuyard rerun {job.name} --failed` runs them again")
