"""A trace of one server's jobs, in CSV."""

import unicodedata

from msgspec import Struct, inspect

from gpuyard.inputs.csv_rows import Row, read_rows
from gpuyard.inputs.schema import read_scalar
from gpuyard.model.errors import InvalidInput, quote
from gpuyard.model.requests import MOST_DEVICES
from gpuyard.model.workloads import PRIORITY_LIMIT

_REQUIRED = "job", "user", "submit_s", "duration_s", "gpus"
_OPTIONAL = "time_limit_s", "priority", "preemptible", "groups"
_MOST_SECONDS = 9e9


class TraceJob(Struct, frozen=True):
    job: str
    user: str
    submit_s: float
    duration_s: float
    gpus: int
    time_limit_s: float | None = None
    priority: int = 0
    preemptible: bool = False
    # Its user's groups, for the rules.
    groups: tuple[str, ...] = ()


def read_jobs(path: str) -> list[TraceJob]:
    jobs = []
    # A user spelt in two ways would have two shares.
    spellings: dict[str, str] = {}
    for row in read_rows(path, _REQUIRED, _OPTIONAL):
        jobs.append(job := _job(row))
        key = unicodedata.normalize("NFKC", job.user).casefold().rstrip(".")
        if (earlier := spellings.setdefault(key, job.user)) != job.user:
            problem = f"{quote(job.user)} is nearly the same as {quote(earlier)} above"
            raise row.error("user", problem, "Spell them alike, or make them clearly different.")
    if not jobs:
        raise InvalidInput(f"{path} lists no job", "Add a row for each job below the header.")
    return jobs


def _job(row: Row) -> TraceJob:
    if not row.text("user"):
        raise row.error("user", "is empty", "Write who submitted it.")
    if not row.text("user").isprintable():
        raise row.error(
            "user",
            f"{quote(row.text('user'))} is not plain text",
            "Leave out tabs and invisible characters.",
        )
    flag = row.text("preemptible") or "false"
    if (preemptible := read_scalar(flag.removesuffix(".0"), inspect.BoolType())) is None:
        raise row.error("preemptible", f"{quote(flag)} is not possible", "Write true or false.")
    limit_seconds = _seconds(row, "time_limit_s") if row.text("time_limit_s") else None
    if limit_seconds == 0:
        raise row.error("time_limit_s", "is 0", "Leave it empty for no limit.")
    return TraceJob(
        job=row.text("job"),
        user=row.text("user"),
        submit_s=_seconds(row, "submit_s"),
        duration_s=_seconds(row, "duration_s"),
        gpus=row.number("gpus", MOST_DEVICES),
        time_limit_s=limit_seconds,
        priority=row.optional("priority", -PRIORITY_LIMIT, PRIORITY_LIMIT) or 0,
        preemptible=bool(preemptible),
        groups=tuple(filter(None, map(str.strip, row.text("groups").split("|")))),
    )


def _seconds(row: Row, column: str) -> float:
    if (seconds := row.decimal(column)) is None:
        raise row.error(column, "is empty", "Write a number of seconds.")
    if seconds > _MOST_SECONDS:
        raise row.error(column, f"{quote(row.text(column))} is too large", "Write it in seconds.")
    return seconds
