"""`logs`, `exec` and `inspect`."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click

from gpuyard.cli.common import Options, name_argument, place_options, print_json, say
from gpuyard.executors.commands import Command, checked_words
from gpuyard.model.errors import GpuyardError, InvalidInput, quote
from gpuyard.yard.job import execute

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])"
_container_option = click.option(
    "-c", "--container", metavar="NAME", help="Default: the first main container."
)


def _moment(text: str) -> datetime:
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(f"({_SPAN})+", text):
            seconds = sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(_SPAN, text))
            return datetime.now(UTC) - timedelta(seconds=seconds)
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", text):
            return datetime.fromtimestamp(float(text), UTC)
        return datetime.fromisoformat(text).astimezone()
    raise InvalidInput(
        f"--since: {quote(text)} is not a time", "Write 10m, 1h30m or 2026-01-31T12:00."
    )


@click.command()
@name_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the workload ends.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("--since", metavar="10m|TIME", help="Only a container's lines since then.")
@click.option("-t", "--timestamps", is_flag=True, help="Put the time before a container's lines.")
@click.option(
    "-p",
    "--previous",
    count=True,
    help="The attempt before this one. Repeat it to go further back.",
)
@_container_option
@place_options
@click.pass_obj
def logs(
    options: Options,
    name: str,
    follow: bool,
    tail: int | None,
    since: str | None,
    timestamps: bool,
    previous: int,
    container: str | None,
) -> None:
    """Print the output of a container or of a detached job."""
    moment = None if since is None else _moment(since)
    job, is_empty = options.job(name), True
    for chunk in job.logs(
        follow=follow,
        tail=tail,
        since=moment,
        timestamps=timestamps,
        container=container,
        previous=previous,
    ):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        is_empty = False
    with suppress(GpuyardError):
        if is_empty and not (follow or previous) and job.status().state == "queued":
            say(f"{job.name} is queued, and has no output yet", "With --follow, this waits for it.")


class _WithCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Without a "--", the -c of `exec NAME sh -c ...` is not ours.
        ctx.allow_interspersed_args = "--" in args
        return super().parse_args(ctx, args)


@click.command(cls=_WithCommand)
@name_argument
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
@click.option("-i", "--interactive", is_flag=True, help="Pass stdin on.")
@click.option("-t", "--tty", is_flag=True, help="Give it a terminal.")
@click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Set a variable. Repeats.")
@click.option("-w", "--workdir", metavar="FOLDER", help="Run in this folder.")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="Run as this user.")
@_container_option
@place_options
@click.pass_obj
def exec(
    options: Options,
    name: str,
    command: Sequence[str],
    interactive: bool,
    tty: bool,
    env: Sequence[str],
    workdir: str | None,
    user: str | None,
    container: str | None,
) -> int:
    """Run a command in a workload's container, or beside a local job on its devices."""
    from gpuyard.cli.run_flags import environment

    given, passed = environment(env)
    request = Command(
        words=checked_words(command),
        container=container,
        env={key: os.environ[key] for key in passed if key in os.environ} | given,
        working_dir=workdir,
        user=user,
        on_terminal=True,
        stdin=interactive,
        tty=tty,
    )
    return execute(options.job(name), request).returncode


@click.command()
@name_argument
@place_options
@click.option("--format", type=click.Choice(["json"]), expose_value=False, hidden=True)
@click.pass_obj
def inspect(options: Options, name: str) -> None:
    """Print all that is known of a workload as JSON, with secrets masked."""
    print_json(options.job(name).inspect())
