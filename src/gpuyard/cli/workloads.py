"""`ps`, `get`, `resize` and `rm`."""

from collections.abc import Sequence
from datetime import datetime

import click

from gpuyard.backends.host import garbage, job_store
from gpuyard.backends.host.pruning import prune, remove_unrecorded
from gpuyard.cli.common import (
    Options,
    format_option,
    name_argument,
    place_options,
    print_json,
    say,
)
from gpuyard.cli.selection import act_on, chosen, label_option, names_argument, nothing_has
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.names import parse_selector
from gpuyard.yard.lookup import find_job, list_everywhere, select


@click.command()
@click.option(
    "-a",
    "--all",
    "include_ended",
    is_flag=True,
    help="Add your ended workloads, and everyone's GPU-hours.",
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
    only_hours: bool,
    since: datetime | None,
    labels: Sequence[str],
    output_format: str,
) -> None:
    """List everyone's running and queued workloads."""
    is_narrowed = bool(labels or options.namespace or options.on)
    if only_hours and is_narrowed:
        remedy = "Leave out --label, --namespace, --on and --context."
        raise InvalidInput("--hours counts all the work of this host", remedy)
    if since and not only_hours:
        raise InvalidInput("--since is for GPU-hours", "Add --hours.")
    ctx = options.reconciled_context()
    simulated = ctx.settings.simulate is not None
    if only_hours:
        hours = ctx.ledger.hours((since - datetime(1970, 1, 1)).days if since else 0)
        if output_format == "json":
            return print_json(hours)
        from gpuyard.cli.workload_tables import print_hours

        return print_hours(hours, simulated=simulated)
    if include_ended:
        prune(ctx, at_once=True)
        garbage.collect(ctx)
    found = list_everywhere(
        ctx, options.on, options.namespace, include_ended=include_ended, warn=say
    )
    found = select(found, options.namespace, parse_selector(labels))
    if output_format == "json":
        return print_json(found)
    from gpuyard.cli.workload_tables import print_statuses

    hours = ctx.ledger.hours() if include_ended and not is_narrowed else []
    return print_statuses(found, hours, simulated=simulated)


@click.command()
@name_argument
@place_options
@format_option
@click.pass_obj
def get(options: Options, name: str, output_format: str) -> None:
    """Show one workload, and why it waits if it does."""
    status = find_job(options.node_context(), name, options.on).status()
    if output_format == "json":
        print_json(status)
    else:
        from gpuyard.cli.workload_tables import print_status

        print_status(status)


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
