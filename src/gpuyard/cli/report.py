"""`report`."""

import time
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from gpuyard.cli.common import Options, say
from gpuyard.cli.hardware import cluster_of, cluster_options
from gpuyard.model.errors import InvalidField, InvalidInput, quote, suggest
from gpuyard.model.units import parse_duration

if TYPE_CHECKING:
    from gpuyard.ledger.periods import Period

_WEEK_SECONDS = 7 * 86400
_EXAMPLES = "Write a time ago, such as 7d or 12h, or a local one, such as 2026-03-01T09:30."


@click.command()
@click.option(
    "--since", metavar="7d|DATE", help="A time ago, or a local date or time. Default: 7d."
)
@click.option(
    "--until", metavar="1d|DATE", help="The same, with all of a date's day. Default: now."
)
@click.option("-u", "--user", metavar="NAME", help="Only this user's, as the report names them.")
@click.option("--jobs", "lists_jobs", is_flag=True, help="List each booking instead of each user.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json", "csv", "trace"]),
    default="table",
    help="`trace` is for `replay --jobs`.",
)
@cluster_options
@click.pass_obj
def report(
    options: Options,
    since: str | None,
    until: str | None,
    user: str | None,
    lists_jobs: bool,
    output_format: str,
) -> None:
    """Sum up GPU-hours, their use and waiting time by user."""
    from gpuyard.cli import report_tables

    now = time.time()
    until_at = now if until is None else min(_moment(until, "--until", now, is_end=True), now)
    since_at = until_at - _WEEK_SECONDS if since is None else _moment(since, "--since", now)
    if since_at >= until_at:
        end = "now" if until_at == now else "--until"
        raise InvalidInput(f"--since is not before {end}", _EXAMPLES)
    read = _of_cluster if options.on else _of_host
    period, is_simulated = read(options, max(since_at, 0), max(until_at, 0))
    report_tables.warn_if_forgotten(since_at, is_cluster=bool(options.on))
    if user is not None:
        period = _of_user(period, user)
    if output_format == "trace":
        report_tables.print_trace(period)
    elif lists_jobs:
        report_tables.print_jobs(period, output_format)
    else:
        report_tables.print_users(period, output_format, simulated=is_simulated)


def _of_host(options: Options, since: float, until: float) -> tuple["Period", bool]:
    """Return the period, and whether its hardware is simulated."""
    from gpuyard.ledger.periods import read_period

    ctx = options.reconciled_context()
    return read_period(ctx.folder, since, until), bool(ctx.settings.simulate)


def _of_cluster(options: Options, since: float, until: float) -> tuple["Period", bool]:
    cluster = cluster_of(options)
    from gpuyard.cluster.history import without_history

    nodes = cluster.nodes()
    history = cluster.history(nodes, since)
    for problem in filter(None, (*history.problems, without_history(nodes))):
        say(problem)
    return history.period(nodes, since, until), any(x.inventory.simulated for x in nodes.values())


def _of_user(period: "Period", user: str) -> "Period":
    """Keep one user's rows. No account is looked up, since the history outlasts accounts."""
    names = user, f"uid {user}"
    ended, running = (
        [x for x in rows if x.user in names] for rows in (period.ended, period.running)
    )
    if not (ended or running) and (others := sorted({row.user for row in period.rows()})):
        say(f"the period has nothing of {quote(user)}", suggest(user, others))
    return replace(period, ended=ended, running=running)


def _moment(text: str, option: str, now: float, *, is_end: bool = False) -> float:
    text = text.strip()
    try:
        if not text[:4].isdecimal() or "-" not in text:
            return now - parse_duration(text, option)
        moment = datetime.fromisoformat(text)
        is_whole_day = is_end and len(text) == len("2026-03-01")
        return (moment + timedelta(days=is_whole_day)).timestamp()
    except (ValueError, OverflowError):
        raise InvalidField(option, f"{quote(text)} is not a time", _EXAMPLES) from None
