"""Choosing workloads by name and by label."""

from collections.abc import Sequence

import click

from gpuyard.cli.common import complete_names, say
from gpuyard.model.names import parse_selector
from gpuyard.node.context import NodeContext
from gpuyard.yard.lookup import Target, named, selected

names_argument = click.argument("names", nargs=-1, metavar="NAME...", shell_complete=complete_names)
label_option = click.option(
    "-l",
    "--label",
    "labels",
    multiple=True,
    metavar="KEY[=VALUE]",
    help="Your workloads with this label. Repeats.",
)


def chosen(
    ctx: NodeContext,
    on: str | None,
    names: Sequence[str],
    labels: Sequence[str],
    *,
    ended: bool = False,
) -> list[Target]:
    """List the named workloads, and those that match both the labels and `ended`."""
    targets = named(ctx, names, on)
    if labels or ended:
        keys = {each.key for each in targets}
        found = selected(ctx, on, parse_selector(labels), only_ended=ended, warn=say)
        targets += [each for each in found if each.key not in keys]
    return targets


def nothing_has(labels: Sequence[str]) -> tuple[str, str]:
    """Return the cause and the remedy for labels that select nothing."""
    return f"no workload of yours has {' and '.join(labels)}", "`gpuyard get NAME` shows labels."
