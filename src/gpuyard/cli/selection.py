"""Choosing workloads by name and by label."""

from collections.abc import Callable, Sequence

import click

from gpuyard.cli.common import complete_names, say
from gpuyard.model.names import parse_selector
from gpuyard.node.context import NodeContext
from gpuyard.yard.job import Job
from gpuyard.yard.lookup import Target, for_each, named, selected

names_argument = click.argument("names", nargs=-1, metavar="NAME...", shell_complete=complete_names)
label_option = click.option(
    "-l",
    "--label",
    "labels",
    multiple=True,
    metavar="KEY[=VALUE]",
    help="Your workloads with this label. Repeats.",
)


def complete_users(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from pwd import getpwall

    return sorted(each.pw_name for each in getpwall() if each.pw_name.startswith(start))


def chosen(
    ctx: NodeContext,
    on: str | None,
    names: Sequence[str],
    labels: Sequence[str],
    *,
    ended: bool = False,
    user: str | None = None,
) -> list[Target]:
    """List the named workloads, and those that match both the labels and `ended`."""
    targets = named(ctx, names, on, user)
    if labels or ended:
        keys = {each.key for each in targets}
        found = selected(ctx, on, parse_selector(labels), only_ended=ended, warn=say)
        targets += [each for each in found if each.key not in keys]
    return targets


def act_on(ctx: NodeContext, targets: Sequence[Target], act: Callable[[Job], None]) -> int:
    """Act on each workload, say what failed, and return the exit status."""
    failures = for_each(ctx, targets, act)
    for cause, remedy in dict.fromkeys((error.cause, error.remedy) for error in failures):
        say(cause, remedy)
    return 1 if failures else 0


def nothing_has(labels: Sequence[str]) -> tuple[str, str]:
    """Return the cause and the remedy for labels that select nothing."""
    return f"no workload of yours has {' and '.join(labels)}", "`gpuyard get NAME` shows labels."
