"""`kernel`: a Jupyter kernel that takes GPUs when it starts."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from gpuyard.backends.interface import Submission
from gpuyard.cli import launch, starting
from gpuyard.cli.common import Options, say
from gpuyard.cli.run_flags import naming_flags
from gpuyard.jupyter import kernel_spec
from gpuyard.jupyter.kernel import REFUSAL_VARIABLE
from gpuyard.model.errors import GpuyardError, NoRoom, Refused
from gpuyard.model.requests import Gpus

_RUN_OPTIONS = [
    option
    for option in launch.run.params
    if option.name in (*Gpus.__struct_fields__, "priority", "time_limit", "cpus", "memory_limit")
]
# At a restart, the kernel that was killed may hold its devices for a moment longer.
_PAUSES_SECONDS = (0.5, 1, 2)


def _run_options(command: click.Command) -> click.Command:
    command.params += _RUN_OPTIONS
    return command


@click.group()
def kernel() -> None:
    """Jupyter kernels that take GPUs when they start."""


@_run_options
@kernel.command()
@click.option("--python", metavar="PATH", help="One with ipykernel. Default: python on PATH.")
@click.option("--name", metavar="NAME", help="For Jupyter. Default: gpuyard and the request.")
@click.option("--display-name", metavar="TEXT", help="What Jupyter's menus show.")
@click.option("--prefix", type=click.Path(), help="Install under this, and not for you alone.")
@click.option("--wait", is_flag=True, help="Wait in the queue when there is no room.")
@click.pass_context
def install(
    context: click.Context,
    /,
    python: str | None,
    name: str | None,
    display_name: str | None,
    prefix: str | None,
    wait: bool,
    **flags: Any,
) -> None:
    """Add a kernel to Jupyter that runs your Python as `gpuyard run` would.

    It holds its GPUs from its start to its shutdown. If there is no room, each cell says why.
    """
    command = kernel_spec.command_for(python)
    given = list(_given_flags(context, flags))
    _planned(context, given, command)
    request = " ".join(flag.removeprefix("--") for flag in given) or "gpus=1"
    start = [*_global_flags(context.obj), "kernel", "start", *(["--wait"] if wait else [])]
    folder = kernel_spec.install(
        # Not Python first: an editor would take it for the one that runs the notebook.
        ["/usr/bin/env", sys.executable, "-P", "-m", "gpuyard", *start, *given, "--", *command],
        python=command[0],
        name=name or kernel_spec.name_for(request),
        display_name=display_name or f"Python ({request})",
        prefix=prefix,
    )
    say(f"installed in {folder}, for {command[0]}")
    click.echo(os.path.basename(folder))


def _planned(
    context: click.Context, words: Sequence[str], command: Sequence[str]
) -> tuple[Submission, starting.AfterStart]:
    flags = launch.run.make_context("run", [*words, "--", *command], context).params
    with naming_flags(flags):
        return launch.submission_for(context.obj, flags)


def _given_flags(context: click.Context, flags: Mapping[str, Any]) -> Iterator[str]:
    for option in _RUN_OPTIONS:
        if context.get_parameter_source(option.name or "") == ParameterSource.COMMANDLINE:
            flag, value = max(option.opts, key=len), flags[option.name or ""]
            for each in value if option.multiple else [value]:
                yield flag if each is True else f"{flag}={each}"


def _global_flags(options: Options) -> Iterator[str]:
    """Yield those that were given, for a kernel that starts in another folder."""
    for flag, value in (("--simulate", options.simulate), ("--config", options.config)):
        if value:
            yield f"{flag}={os.path.abspath(value) if os.path.exists(value) else value}"


@_run_options
@kernel.command(hidden=True)
@click.option("--wait", is_flag=True)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_context
def start(context: click.Context, /, wait: bool, command: Sequence[str], **flags: Any) -> int:
    """Run a kernel for Jupyter. Installed kernels have this command line, so it must stay."""
    words = [*_given_flags(context, flags), *([] if wait else ["--no-wait"])]
    if notebook := os.environ.get("JPY_SESSION_NAME"):
        words.append(f"--annotation=notebook={notebook}")

    def run() -> int:
        try:
            planned = _planned(context, words, command)
        except GpuyardError as error:
            _refuse_cells(command, error.cause, error.remedy)
        return starting.start(*planned)

    for seconds in _PAUSES_SECONDS:
        with suppress(NoRoom):
            return run()
        time.sleep(seconds)
    try:
        return run()
    except Refused as error:
        _refuse_cells(command, error.cause, "`gpuyard ps` in a terminal shows who holds what.")


def _refuse_cells(command: Sequence[str], cause: str, remedy: str) -> NoReturn:
    """Become a kernel that only says why. Jupyter shows nothing of a kernel that fails to start."""
    say(cause, remedy)
    lines = f"gpuyard has no GPU for this kernel: {cause}", remedy, "Restart it to try again."
    env = launch.shells_env() | {REFUSAL_VARIABLE: "\n".join(filter(None, lines))}
    os.execve(command[0], list(command), env)
