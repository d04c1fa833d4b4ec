"""`selftest`."""

import os
import shutil
import signal
import sys
import time

import click

from gpuyard.cli.common import Options, complete_devices, format_option, print_json, say
from gpuyard.model.errors import InvalidInput, quote
from gpuyard.model.requests import Gpus
from gpuyard.model.units import parse_duration


@click.command()
@click.option("--only", multiple=True, metavar="STEP", help="Run these steps, such as 'torch-*'.")
@click.option("--skip", multiple=True, metavar="STEP", help="Leave these steps out.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="ID",
    shell_complete=complete_devices,
    help="Choose among these cards.",
)
@click.option(
    "--gpus",
    type=click.IntRange(1, 2),
    default=1,
    help="With 2, ranks that wait for each other get a card each. Default: 1.",
)
@click.option(
    "--python",
    envvar="TORCH_PYTHON",
    metavar="PROGRAM",
    help="The Python that has the frameworks. Default: TORCH_PYTHON, or else gpuyard's own.",
)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="The archive, or a folder for it. Default: gpuyard-selftest-TIME.tar.gz.",
)
@click.option(
    "--window", default="3s", metavar="TIME", help="How long a rate is measured. Default: 3s."
)
@click.option(
    "--wait", default="1m", metavar="TIME", help="How long to wait for a card. Default: 1m."
)
@click.option("--time-limit", default="8m", metavar="TIME", help="For all steps. Default: 8m.")
@format_option
@click.pass_obj
def selftest(
    options: Options,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    devices: tuple[str, ...],
    gpus: int,
    python: str | None,
    output: str | None,
    window: str,
    wait: str,
    time_limit: str,
    output_format: str,
) -> int:
    """Prove gpuyard on an NVIDIA card of this host.

    It books the card, needs no network, and writes a masked archive of what it found. The exit
    status is 1 if a step fails or there is no card.
    """
    from gpuyard.cli.tables import print_notes, print_table
    from gpuyard.selftest import results, steps
    from gpuyard.selftest.runner import JobSpec, SelfTest
    from gpuyard.selftest.trial import Terms

    order = JobSpec(
        steps=steps.selected(only, skip),
        terms=Terms(python=_program(python), window_seconds=parse_duration(window, "--window")),
        gpus=Gpus(count=gpus, devices=devices),
        config=options.config or os.environ.get("GPUYARD_CONFIG"),
        archive_path=_archive_path(output),
        wait_seconds=parse_duration(wait, "--wait"),
        limit_seconds=parse_duration(time_limit, "--time-limit"),
    )
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    test = SelfTest(options.settings(), order, say)
    try:
        test.run()
    except KeyboardInterrupt:
        say(f"interrupted; what it found so far is in {order.archive_path}")
        raise
    if output_format == "json":
        print_json(test.report)
    else:
        if test.report.steps:
            print_table(results.HEADERS, results.table_rows(test.report))
        print_notes(results.summary_lines(test.report))
    say(f"the archive is {order.archive_path}")
    return int(not test.report.ok)


def _program(python: str | None) -> str:
    """Return a Python's full path. Links are not followed, since a virtual environment's is one."""
    if not (found := shutil.which(python or sys.executable)):
        raise InvalidInput(
            f"there is no Python {quote(python)}", "Check --python and TORCH_PYTHON."
        )
    return os.path.abspath(found)


def _archive_path(output: str | None) -> str:
    name = time.strftime("gpuyard-selftest-%Y%m%d-%H%M%S.tar.gz")
    path = os.path.join(output or "", name) if not output or os.path.isdir(output) else output
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise InvalidInput(f"cannot write {quote(path)}", "Name another place with --output.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidInput(f"{quote(path)} is not a file", "Name a file or folder with --output.")
    return path
