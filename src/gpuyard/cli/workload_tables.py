"""The tables of `ps`."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from gpuyard.cli import phrases
from gpuyard.cli.hardware_tables import SIMULATED_NOTE
from gpuyard.cli.tables import UNKNOWN, print_fitted_table, print_notes, print_table
from gpuyard.executors import LEASE
from gpuyard.ledger.hours import Hours
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import STOPPED, Status, TaskCounts
from gpuyard.model.units import format_bytes, format_rough_duration

_HEADERS = "NAME", "OWNER", "STATE", "TIME", "LEFT", "GPUS", "USED", "SHARE", "ISOLATION", "DETAIL"
# In the order in which a narrow terminal does without them.
_OPTIONAL = "ISOLATION", "SHARE", "USED"
# Enough for a waiter's place and start, or for an array's counts.
_DETAIL_WIDTH = 36


def _duration(status: Status) -> str:
    """Format the time spent running, or so far waiting."""
    is_waiting = status.state == "queued" and not status.tasks
    since = status.submitted_at if is_waiting else status.started_at or status.submitted_at
    return format_rough_duration(((status.ended_at or datetime.now(UTC)) - since).total_seconds())


def _uses(grants: Sequence[Grant]) -> str:
    if len(uses := dict.fromkeys(map(phrases.use, grants))) <= 2:
        return "/".join(uses)
    return f"up to {format_bytes(max(grant.memory_used_bytes or 0 for grant in grants))}"


def _of_array(status: Status, counts: TaskCounts) -> list[str]:
    if status.ended:
        is_plain = (
            status.reason in ("", "error", "max_failures") or status.message == STOPPED.message
        )
        return [str(counts), "" if is_plain else phrases.first_sentence(status.message)]
    if counts.running:
        return [phrases.progress(counts), phrases.parking(status)]
    return [phrases.progress(counts), phrases.place(status)]


def _detail(status: Status) -> str:
    marks = ["preemptible" * (status.preemptible and not status.ended)]
    if status.idle_since:
        marks.insert(0, f"idle {phrases.idle_time(status)}")
    if status.tasks:
        parts = [*_of_array(status, status.tasks), *marks]
    elif status.state == "queued":
        lease = "a lease of " * (status.backend == LEASE)
        parts = [phrases.place(status), *marks, f"wants {lease}{phrases.wanted(status)}"]
    else:
        parts = [*marks, phrases.activity(status)]
    return "; ".join(filter(None, parts))


def _row(status: Status) -> tuple[str, ...]:
    grants = status.grants
    job_name = status.labels.get("job-name")  # A batch job's own name is a number.
    return (
        f"{status.full_name} ({job_name})" if job_name else status.full_name,
        status.owner,
        status.state,
        _duration(status),
        phrases.time_left(status, format_rough_duration) or UNKNOWN,
        phrases.devices(status),
        _uses(grants) or UNKNOWN,
        "/".join(dict.fromkeys(map(phrases.share, grants))) or UNKNOWN,
        "/".join(dict.fromkeys(grant.isolation for grant in grants)) or UNKNOWN,
        _detail(status),
    )


def _rank(status: Status) -> tuple[int, float]:
    """Put what has ended first, then what runs, then the waiters in the order of their turns."""
    if status.state != "queued":
        return int(not status.ended), 0
    return 2, status.queue_position or math.inf


def _print_rows(statuses: Sequence[Status], notes: Sequence[str], *, simulated: bool) -> None:
    print_fitted_table(_HEADERS, map(_row, statuses), _OPTIONAL, _DETAIL_WIDTH)
    print_notes([*notes, *[SIMULATED_NOTE] * simulated])


def print_statuses(statuses: Sequence[Status], hours: Sequence[Hours], *, simulated: bool) -> None:
    totals = ", ".join(f"{each.owner} {each.gpu_hours:.2f}" for each in hours)
    notes = [f"GPU-hours: {totals}"] * bool(hours)
    _print_rows(sorted(statuses, key=_rank), notes, simulated=simulated)


def print_tasks(array: Status, tasks: Sequence[Status]) -> None:
    note = f"{array.full_name}: {array.tasks}. A task is listed once it has begun."
    _print_rows(tasks, [note], simulated=array.simulated)


def print_hours(hours: Sequence[Hours], *, simulated: bool) -> None:
    rows = ((each.owner, f"{each.gpu_hours:.2f}", f"{each.gpus_now:.2f}") for each in hours)
    print_table(("OWNER", "GPU-HOURS", "GPUS-NOW"), rows)
    print_notes([SIMULATED_NOTE] * simulated)
