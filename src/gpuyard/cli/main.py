"""Global options, commands loaded on demand, errors and exit statuses."""

import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import click

from gpuyard import __version__
from gpuyard.cli import suggestions
from gpuyard.cli.common import Options, complete_hosts, die_by_signal, say
from gpuyard.model import errors

_COMMAND_MODULES = {
    "run": "launch",
    "apply": "launch",
    "sbatch": "sbatch",
    "kernel": "kernel",
    "ps": "workloads",
    "get": "workloads",
    "logs": "exec",
    "exec": "exec",
    "inspect": "exec",
    "wait": "waiting",
    "resize": "workloads",
    "stop": "control",
    "hold": "control",
    "release": "control",
    "update": "control",
    "rerun": "control",
    "rm": "workloads",
    "devices": "hardware",
    "top": "top",
    "topology": "hardware",
    "snapshot": "hardware",
    "metrics": "metrics",
    "web": "web",
    "report": "report",
    "doctor": "doctor",
    "selftest": "selftest",
    "cordon": "cordons",
    "uncordon": "cordons",
    "partition": "partitions",
    "images": "images",
    "replay": "replay",
    "kube": "kube",
    "cdi": "admin",
    "setup": "admin",
    "completion": "admin",
}
# These give the workload's status, so a failure of ours needs one that programs rarely use.
_PASS_ON_STATUS = ("run", "exec", "wait")
_BAD_INPUT, _NO_ROOM, _OWN_FAILURE = 2, 75, 125


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        module = import_module(f"gpuyard.cli.{_COMMAND_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMAND_MODULES and not ctx.resilient_parsing:
            meant = suggestions.COMMANDS.get(args[0])
            raise errors.InvalidInput(
                f"there is no command {errors.quote(args[0])}",
                f"Try: gpuyard {meant}" if meant else errors.suggest(args[0], _COMMAND_MODULES),
            )
        return super().resolve_command(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--simulate",
    metavar="HOST|FILE",
    shell_complete=complete_hosts,
    help="Swap the hardware for a built-in host, such as dgx-h100, or for a snapshot.",
)
@click.option("--config", type=click.Path(), metavar="FILE", help="Read settings from this file.")
@click.version_option(__version__, prog_name="gpuyard", message="%(prog)s %(version)s")
@click.pass_context
def gpuyard(context: click.Context, simulate: str | None, config: str | None) -> None:
    """Ask for the GPU you need: gpuyard finds it, reserves it and runs your work there.

    \b
      gpuyard devices
      gpuyard run --gpu-memory 20Gi -- python train.py
      gpuyard ps
    """
    options: Options = context.obj
    options.simulate, options.config = simulate, config
    options.command = context.invoked_subcommand


def run_command_line() -> NoReturn:
    _fill_closed_streams()
    options = Options()
    try:
        status = gpuyard.main(prog_name="gpuyard", standalone_mode=False, obj=options)
        sys.stdout.flush()
    except click.Abort:
        die_by_signal(signal.SIGINT)
    except BrokenPipeError:
        die_by_signal(signal.SIGPIPE)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        status = _BAD_INPUT
    except click.UsageError as error:
        _explain_usage(error)
        status = _BAD_INPUT
    except errors.GpuyardError as error:
        say(error.cause, error.remedy)
        status = _status_for(error, options.command)
    except OSError as error:
        say(
            f"{error.filename}: {error.strerror}"
            if error.filename
            else str(error.strerror or error)
        )
        status = _status_for(error, options.command)
    with suppress(OSError):
        sys.stdout.flush()
    # Tearing the interpreter down takes a tenth of a command's time, and would retry a failed
    # write noisily.
    os._exit(status or 0)


def _explain_usage(error: click.UsageError) -> None:
    if (option := getattr(error, "option_name", None)) in ("--simulate", "--config"):
        say(f"{option} takes a value, and goes before the command", f"Write: gpuyard {option} ...")
    elif context := error.ctx:
        message = error.format_message().replace("\n\t", " ")  # Click lists choices a line each.
        has_format = any(each.name == "output_format" for each in context.command.params)
        if remedy := suggestions.remedy_for_option(
            context.info_name, option, has_format=has_format
        ):
            say(f"{context.info_name} has no option {option}", remedy)
        else:
            say(message, f"See: {context.command_path} --help")
    else:
        say(error.format_message())


def _fill_closed_streams() -> None:
    """Open /dev/null for each closed standard stream, or the next file would take its place."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w" if fd else "r"))  # noqa: SIM115


def _status_for(error: Exception, command: str | None) -> int:
    if isinstance(error, errors.CannotStart) and error.exit_code != _OWN_FAILURE:
        return error.exit_code
    if isinstance(error, errors.NoRoom):
        return _NO_ROOM
    is_bad_input = isinstance(error, errors.InvalidInput | errors.NeverFits)
    if is_bad_input and not isinstance(error, errors.NoDevices):
        return _BAD_INPUT
    return _OWN_FAILURE if command in _PASS_ON_STATUS else 1
