"""`stop`, `hold`, `release`, `update` and `rerun`: changing the course of workloads."""

from collections.abc import Sequence

import click

from gpuyard.cli.common import SECONDS, Command, Options, place_options, say
from gpuyard.cli.selection import (
    act_on,
    chosen,
    complete_users,
    label_option,
    names_argument,
    nothing_has,
)
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.node.context import NodeContext
from gpuyard.yard.job import Job
from gpuyard.yard.lookup import Target, needed_first

_reason_option = click.option("--reason", metavar="TEXT", help="Why, for its owner to read.")


def _target_options(command: Command) -> Command:
    user = click.option(
        "--user",
        metavar="NAME",
        shell_complete=complete_users,
        help="For root: the user whose work is meant.",
    )
    return names_argument(label_option(user(place_options(command))))


def _targets(
    options: Options, names: Sequence[str], labels: Sequence[str], user: str | None
) -> tuple[NodeContext, list[Target]]:
    if not names and not labels:
        raise InvalidInput("no workload is named", "Give a name, or --label.")
    if user and labels:
        raise InvalidInput("only their owner sees labels", "With --user, give names.")
    ctx = options.context_for_own_files()
    if not (targets := chosen(ctx, options.on, names, labels, user=user)):
        say(*nothing_has(labels))
    return ctx, targets


@click.command()
@click.option("--grace", type=SECONDS, metavar="SECONDS", help="Time from SIGTERM to SIGKILL.")
@_reason_option
@_target_options
@click.pass_obj
def stop(
    options: Options,
    names: Sequence[str],
    labels: Sequence[str],
    user: str | None,
    grace: float | None,
    reason: str | None,
) -> int:
    """End workloads, or take them out of the queue. Their logs stay."""
    return act_on(
        *_targets(options, names, labels, user), lambda job: job.stop(grace, reason=reason)
    )


@click.command()
@_reason_option
@_target_options
@click.pass_obj
def hold(
    options: Options,
    names: Sequence[str],
    labels: Sequence[str],
    user: str | None,
    reason: str | None,
) -> int:
    """Keep queued workloads from starting. Of an array, the tasks that run go on."""
    return act_on(*_targets(options, names, labels, user), lambda job: job.hold(reason=reason))


@click.command()
@_target_options
@click.pass_obj
def release(options: Options, names: Sequence[str], labels: Sequence[str], user: str | None) -> int:
    """Let held workloads go on, in the places that they had."""
    return act_on(*_targets(options, names, labels, user), Job.release)


@click.command()
@click.option("--priority", type=int, metavar="N", help="Higher goes first.")
@click.option("--time-limit", metavar="30m|2h|none", help="Counted from its start.")
@_target_options
@click.pass_obj
def update(
    options: Options,
    names: Sequence[str],
    labels: Sequence[str],
    user: str | None,
    priority: int | None,
    time_limit: str | None,
) -> int:
    """Change the priority or the time limit of workloads, queued or running."""
    if priority is None and time_limit is None:
        raise InvalidInput("nothing is to be changed", "Give --priority or --time-limit.")

    def act(job: Job) -> None:
        try:
            job.update(priority=priority, time_limit=time_limit)
        except InvalidField as error:
            flag = f"--{error.field.replace('_', '-')}"
            raise InvalidInput(f"{flag}: {error.problem}", error.remedy) from None

    return act_on(*_targets(options, names, labels, user), act)


@click.command()
@names_argument
@click.option("--failed", is_flag=True, help="Only what has not succeeded.")
@label_option
@place_options
@click.pass_obj
def rerun(options: Options, names: Sequence[str], failed: bool, labels: Sequence[str]) -> int:
    """Queue ended workloads again, with the command, folder and environment that they had.

    They run detached, as a new attempt.
    """

    def act(job: Job) -> None:
        if job.rerun(failed=failed):
            click.echo(job.name)
        else:
            say(f"nothing of {job.name} has failed")

    ctx, targets = _targets(options, names, labels, None)
    return max((act_on(ctx, [each], act) for each in needed_first(ctx, targets)), default=0)
