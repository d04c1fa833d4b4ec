"""`top`."""

import locale
import math
import os
import shutil
import sys
from typing import TYPE_CHECKING

import click

from gpuyard.cli.common import Options
from gpuyard.cli.hardware import cluster_of, cluster_options

if TYPE_CHECKING:
    from gpuyard.backends.host.overview import Overview
    from gpuyard.cli.top.drawing import Pen
    from gpuyard.cluster.overview import Cluster


@click.command()
@cluster_options
@click.option(
    "--interval",
    "interval_seconds",
    type=click.FloatRange(0.1, 3600),
    default=2,
    metavar="SECONDS",
    help="Time between two looks. Default 2.",
)
@click.option("--once", is_flag=True, help="Print one look as text, as it does into a pipe.")
@click.option("--ascii", "only_ascii", is_flag=True, help="For a font without block characters.")
@click.option("--feed", is_flag=True, hidden=True)
@click.pass_obj
def top(options: Options, interval_seconds: float, once: bool, only_ascii: bool, feed: bool) -> int:
    """Watch GPUs, workloads and the queue; read logs, stop and resize."""
    if feed:
        from gpuyard.cli.top.feed import answer_requests, looks_at_host

        if options.on:
            cluster = cluster_of(options)
            answer_requests(lambda: _overview_of(cluster))
        else:
            answer_requests(looks_at_host(options.node_context()))
        return 0

    if math.isnan(interval_seconds):
        raise click.BadParameter("nan is not a number.", param_hint="'--interval'")
    from gpuyard.cli.top.drawing import Pen

    terminal = os.environ.get("TERM")
    encodings = {name.lower() for name in (locale.getencoding(), sys.stdout.encoding)}
    pen = Pen(
        only_ascii=only_ascii or encodings != {"utf-8"} or terminal == "linux",
        has_colour=not os.environ.get("NO_COLOR"),
    )
    if once or terminal == "dumb" or not (sys.stdin.isatty() and sys.stdout.isatty()):
        _print_once(options, pen)
        return 0
    options.node_context()  # Bad settings are refused before the screen is taken.
    place = cluster_of(options).title if options.on else None
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)  # If exported, they would outlast a resize of the window.
    if not sys.stderr.isatty():
        os.dup2(1, 2)  # Textual draws there.
    from gpuyard.cli.top.app import Top
    from gpuyard.cli.top.children import Children

    app = Top(Children(options), pen, interval_seconds, place)
    # Without the mouse, the terminal's own selection works, and moving it sends nothing.
    app.run(mouse=False)
    return app.return_code or 0


def _print_once(options: Options, pen: "Pen") -> None:
    from gpuyard.backends.host.overview import overview
    from gpuyard.cli.tables import print_lines
    from gpuyard.cli.top.board import Board

    cluster = cluster_of(options) if options.on else None
    board = Board(pen, cluster.title if cluster else None)
    board.take(_overview_of(cluster) if cluster else overview(options.reconciled_context()))
    lines = board.draw_all(shutil.get_terminal_size((120, 24)).columns)
    print_lines("".join(span.text for span in line).rstrip() for line in lines)


def _overview_of(cluster: "Cluster") -> "Overview":
    from gpuyard.cluster.forecast.outlook import with_firm_times

    return with_firm_times(cluster.look()).overview()
