"""`ps`, `get`, `resize` and `rm`."""

from collections.abc import Sequence
from datetime import datetime
from typing import get_args

import click

from gpuyard.backends.host import garbage, job_store
from gpuyard.backends.host.pruning import prune, remove_unrecorded
from gpuyard.cli.common import (
    Options,
    complete_names,
    format_option,
    name_argument,
    place_options,
    print_json,
    say,
)
from gpuyard.cli.selection import (
    act_on,
    chosen,
    complete_users,
    label_option,
    names_argument,
    nothing_has,
)
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.names import parse_selector
from gpuyard.model.statuses import ENDED_STATES, State
from gpuyard.model.workloads import KUBERNETES
from gpuyard.node.context import NodeContext
from gpuyard.yard.job import Job
from gpuyard.yard.lookup import find_job, list_everywhere, select


@click.command()
@click.option(
    "-a",
    "--all",
    "include_ended",
    is_flag=True,
    help="Add your ended workloads, and everyone's GPU-hours.",
)
@click.option("--mine", is_flag=True, help="Only your own.")
@click.option(
    "-u", "--user", metavar="NAME", shell_complete=complete_users, help="Only this user's."
)
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(get_args(State), case_sensitive=False),
    help="Only those in this state. Repeats.",
)
@click.option(
    "--tasks",
    "array",
    metavar="NAME",
    shell_complete=complete_names,
    help="List this array's tasks instead.",
)
@click.option("--hours", "only_hours", is_flag=True, help="List GPU-hours by user instead.")
@click.option(
    "--since",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="Count the hours from this day, in UTC.",
)
@label_option
@place_options
@format_option
@click.pass_obj
def ps(
    options: Options,
    include_ended: bool,
    mine: bool,
    user: str | None,
    states: Sequence[State],
    array: str | None,
    only_hours: bool,
    since: datetime | None,
    labels: Sequence[str],
    output_format: str,
) -> None:
    """List everyone's running and queued workloads.

    LEFT is what a time limit leaves, or after a ~ an array's estimate.
    """
    is_narrowed = bool(labels or states or array or options.namespace or options.on)
    if only_hours and is_narrowed:
        remedy = "Leave out --label, --state, --tasks, --namespace, --on and --context."
        raise InvalidInput("--hours counts all the work of this host", remedy)
    if since and not only_hours:
        raise InvalidInput("--since is for GPU-hours", "Add --hours.")
    if array is not None:
        if labels or user is not None:
            raise InvalidInput("--tasks is for one array of yours", "Leave out --label and --user.")
        return _list_tasks(options.job(array), states, output_format)
    ctx = options.reconciled_context()
    owner = _owner(ctx, options.on, mine, user) if mine or user is not None else None
    if only_hours:
        return _list_hours(ctx, since, owner, output_format)
    if include_ended:
        prune(ctx, at_once=True)
        garbage.collect(ctx)
    with_ended = include_ended or any(state in ENDED_STATES for state in states)
    found = list_everywhere(ctx, options.on, options.namespace, include_ended=with_ended, warn=say)
    if options.on == KUBERNETES:
        from gpuyard.cli.hardware import cluster_of

        look = cluster_of(options).look(needs_nodes=False)
        from gpuyard.cluster.forecast.outlook import with_firm_times

        found = with_firm_times(look).beside(found)
    found = select(found, options.namespace, parse_selector(labels))
    if owner or states:
        from gpuyard.yard.filters import narrowed

        found = narrowed(found, owner, states)
    if output_format == "json":
        return print_json(found)
    from gpuyard.cli.workload_tables import print_statuses

    hours = ctx.ledger.hours() if include_ended and not (is_narrowed or owner) else []
    return print_statuses(found, hours, simulated=ctx.settings.simulate is not None)


def _owner(ctx: NodeContext, on: str | None, mine: bool, user: str | None) -> str | None:
    from gpuyard.yard.filters import owner_named

    try:
        return owner_named(ctx, on, mine=mine, user=user)
    except InvalidField as error:
        raise InvalidInput(f"--user: {error.problem}", error.remedy) from None


def _list_hours(
    ctx: NodeContext, since: datetime | None, owner: str | None, output_format: str
) -> None:
    hours = ctx.ledger.hours((since - datetime(1970, 1, 1)).days if since else 0)
    hours = [each for each in hours if owner in (None, each.owner)]
    if output_format == "json":
        return print_json(hours)
    from gpuyard.cli.workload_tables import print_hours

    return print_hours(hours, simulated=ctx.settings.simulate is not None)


def _list_tasks(job: Job, states: Sequence[State], output_format: str) -> None:
    tasks = job.tasks(states)
    if output_format == "json":
        return print_json(tasks)
    from gpuyard.cli.workload_tables import print_tasks

    return print_tasks(job.status(), tasks)


@click.command()
@name_argument
@place_options
@format_option
@click.pass_obj
def get(options: Options, name: str, output_format: str) -> None:
    """Show one workload, and why it waits if it does."""
    job = find_job(options.node_context(), name, options.on)
    status = job.status()
    if output_format == "json":
        return print_json(status)
    from gpuyard.cli.progress import first_failures
    from gpuyard.cli.workload_details import print_status

    return print_status(status, first_failures(job, status))


@click.command()
@name_argument
@click.option("--gpu-memory", "memory", metavar="8Gi|25%", help="Its new share of each device.")
@click.option("--gpu-compute", "compute", metavar="PERCENT", help="The same. 0 gives it up.")
@click.option("-c", "--container", metavar="NAME", help="Where several have devices.")
@place_options
@click.pass_obj
def resize(
    options: Options, name: str, memory: str | None, compute: str | None, container: str | None
) -> None:
    """Change a running workload's share, with no restart."""
    from gpuyard.cli.run_flags import number

    job = options.job(name)
    try:
        percent = number(compute and compute.removesuffix("%"))
        job.resize(memory=memory, compute=percent, container=container)
    except InvalidField as error:
        flag = "--container" if error.field == "container" else f"--gpu-{error.field}"
        raise InvalidInput(f"{flag}: {error.problem}", error.remedy) from None


@click.command()
@names_argument
@click.option("-f", "--force", is_flag=True, help="Stop those that are running.")
@click.option("--ended", is_flag=True, help="Your workloads that have ended.")
@label_option
@place_options
@click.pass_obj
def rm(
    options: Options, names: Sequence[str], force: bool, ended: bool, labels: Sequence[str]
) -> int:
    """Forget workloads, and delete their logs and containers."""
    if not names and not ended and not labels:
        raise InvalidInput("no workload is named", "Give a name, --label or --ended.")
    ctx = options.context_for_own_files()
    targets = chosen(ctx, options.on, names, labels, ended=ended)
    if not targets and not ended:
        say(*nothing_has(labels))
    before = set(job_store.garbage(ctx))
    status = act_on(ctx, targets, lambda job: job.remove(force=force))
    if ended and not (names or labels):
        remove_unrecorded(ctx)
    if set(job_store.garbage(ctx)) - before:
        say(
            "the engine has not removed the containers, and their devices are no longer booked",
            "They may still run. They are removed as soon as it answers.",
        )
    return status
