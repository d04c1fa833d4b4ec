"""What `report` prints: tables, JSON, CSV for spreadsheets, and traces for `replay --jobs`."""

import csv
import io
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import astuple

from gpuyard.cli.common import print_json, say
from gpuyard.cli.tables import format_labels, print_lines, print_notes, print_table
from gpuyard.inputs.job_traces import TraceJob
from gpuyard.inputs.rules import groups_of
from gpuyard.ledger.history import HOUR_SECONDS, KEPT_DAYS, Ended
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.ledger.periods import Period, Totals
from gpuyard.model.requests import MOST_DEVICES
from gpuyard.model.text import printable
from gpuyard.model.units import format_bytes, format_rough_duration
from gpuyard.model.workloads import PRIORITY_LIMIT

# Where a spreadsheet could begin a formula: in a cell, or after what its locale splits cells at.
_FORMULA = re.compile(r"(^|[;,])(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_LONGEST_LIMIT_SECONDS = 1e9


class Booking(Struct, frozen=True, kw_only=True):
    """A row of `--jobs`. Of merged jobs, the wait is the mean and the peak is the highest."""

    name: str
    user: str
    jobs: int
    cards: tuple[str, ...]
    began_at: datetime
    ended_at: datetime | None
    wait_seconds: float
    booked_memory_bytes: int
    peak_memory_bytes: int | None
    utilization_percent: float | None


def warn_if_forgotten(since: float, *, is_cluster: bool) -> None:
    if since < time.time() - KEPT_DAYS * DAY_SECONDS - HOUR_SECONDS:
        remedy = "" if is_cluster else "`gpuyard ps --hours` goes further back."
        say(f"the history is kept for {KEPT_DAYS} days", remedy)


def print_users(period: Period, output_format: str, *, simulated: bool) -> None:
    users, total = period.by_user(), period.total()
    if output_format == "json":
        return print_json(_bounds(period) | {"users": users, "total": total})
    if output_format == "csv":
        return _print_csv(Totals, users)
    span = f"{_local(period.since)} to {_local(period.until)} {time.strftime('%Z')}"
    span += ", on simulated hardware" * simulated
    if not users:
        return print_lines([f"Nothing ran from {span}."])
    headers = "USER", "JOBS", "GPU-HOURS", "USED", "UTILIZATION", "PEAK MEMORY"
    rows = map(_user_row, [*users, total] if len(users) > 1 else users)
    print_table((*headers, "MEAN WAIT", "LONGEST WAIT"), rows)
    notes = [f"From {span}."]
    if total.measured_gpu_hours < 0.99 * total.booked_gpu_hours:
        percent = 100 * total.measured_gpu_hours / total.booked_gpu_hours
        notes.append(f"Use was measured for {percent:.0f}% of these hours.")
    return print_notes(notes)


def _user_row(totals: Totals) -> list[str]:
    waits = totals.mean_wait_seconds, totals.longest_wait_seconds
    return [
        totals.user or "(all)",
        f"{totals.jobs:,}",
        f"{totals.booked_gpu_hours:,.2f}",
        _known(totals.used_gpu_hours, "{:,.2f}"),
        _known(totals.utilization_percent, "{:.0f}%"),
        _known(totals.peak_memory_percent, "{:.0f}%"),
        *("-" if seconds is None else format_rough_duration(seconds) for seconds in waits),
    ]


def print_jobs(period: Period, output_format: str) -> None:
    bookings = [_booking(row, has_ended=True) for row in period.ended if row.count]
    bookings += (_booking(row, has_ended=False) for row in period.running)
    bookings.sort(key=lambda booking: booking.began_at)
    if output_format == "json":
        return print_json(_bounds(period) | {"jobs": bookings})
    if output_format == "csv":
        return _print_csv(Booking, bookings)
    headers = "NAME", "USER", "CARDS", "BEGAN", "RAN", "WAITED", "PEAK MEMORY", "UTILIZATION"
    return print_table(headers, map(_booking_row, bookings))


def _booking(row: Ended, *, has_ended: bool) -> Booking:
    busy = row.busy
    return Booking(
        name=row.name,
        user=row.user,
        jobs=row.count,
        cards=tuple(row.cards.values()),
        began_at=datetime.fromtimestamp(row.began_at, UTC),
        ended_at=datetime.fromtimestamp(row.ended_at, UTC) if has_ended else None,
        wait_seconds=round(row.wait_seconds / row.count, 3),
        booked_memory_bytes=row.booked_memory_bytes,
        peak_memory_bytes=row.peak_memory_bytes,
        utilization_percent=round(100 * min(busy.total / busy.gpu_seconds, 1), 1)
        if busy.gpu_seconds
        else None,
    )


def _booking_row(booking: Booking) -> list[str]:
    return [
        booking.name if booking.jobs == 1 else f"{booking.name} ({booking.jobs:,} jobs)".strip(),
        booking.user,
        format_labels(booking.cards),
        _local(booking.began_at.timestamp()),
        format_rough_duration((booking.ended_at - booking.began_at).total_seconds())
        if booking.ended_at
        else "running",
        format_rough_duration(booking.wait_seconds),
        "-" if booking.peak_memory_bytes is None else format_bytes(booking.peak_memory_bytes),
        _known(booking.utilization_percent, "{:.0f}%"),
    ]


def print_trace(period: Period) -> None:
    """Print the jobs that started in the period and have ended, and say what it loses."""
    rows = [row for row in period.ended if row.count and row.began_at >= period.since]
    rows.sort(key=_submitted_at)
    _print_csv(TraceJob, _trace(rows))
    for count, note in (
        (len(period.running), "still run, and are left out"),
        (sum(row.count for row in rows if row.is_share), "had shares, and count as whole cards"),
        (sum(row.count for row in rows if row.count > 1), "were merged, and have mean times"),
    ):
        if count:
            say(f"{count:,} of the jobs {note}")


def _submitted_at(row: Ended) -> float:
    return max(row.began_at - row.wait_seconds / row.count, 0)


def _trace(rows: Sequence[Ended]) -> Iterator[TraceJob]:
    number, origin = 0, _submitted_at(rows[0]) if rows else 0
    for row in rows:
        span_seconds = row.ended_at - row.began_at
        seconds = min(row.run_seconds / row.count, span_seconds)
        limit_seconds = row.time_limit_seconds or 0
        for at in range(row.count):
            number += 1
            later_seconds = (span_seconds - seconds) * at / max(row.count - 1, 1)
            yield TraceJob(
                job=f"{row.name or 'job'}#{number}",
                user=row.user.removeprefix("uid "),
                submit_s=round(_submitted_at(row) - origin + later_seconds, 3),
                duration_s=round(seconds, 3),
                gpus=min(len(row.cards) if row.count == 1 else row.devices, MOST_DEVICES),
                time_limit_s=limit_seconds
                if 0.001 <= limit_seconds < _LONGEST_LIMIT_SECONDS
                else None,
                priority=max(min(row.priority, PRIORITY_LIMIT), -PRIORITY_LIMIT),
                preemptible=row.preemptible,
                groups=() if row.owner else groups_of(row.uid, 0),
            )


def _print_csv(kind: type[Struct], rows: Iterable[Struct]) -> None:
    stream = io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="")
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(kind.__struct_fields__)
    writer.writerows(map(_cell, astuple(row)) for row in rows)
    stream.detach().flush()


def _cell(value: object) -> object:
    if isinstance(value, tuple):  # With commas or a dash, cards would be read as a number or date.
        value = "|".join(value)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").removesuffix(".")
    return str(value).lower() if isinstance(value, bool) else value


def _bounds(period: Period) -> dict[str, object]:
    return {key: datetime.fromtimestamp(getattr(period, key), UTC) for key in ("since", "until")}


def _local(epoch_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(epoch_seconds))


def _known(value: float | None, style: str) -> str:
    return "-" if value is None else style.format(value)
