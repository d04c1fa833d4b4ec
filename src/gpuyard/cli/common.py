"""What the commands share."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

from gpuyard.backends import PLACES
from gpuyard.inputs.settings import Settings, load_settings
from gpuyard.model.checks import check_name
from gpuyard.model.errors import GpuyardError, InvalidField, StateError
from gpuyard.model.text import printable, to_json
from gpuyard.model.units import parse_duration

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from gpuyard.node.context import NodeContext
    from gpuyard.yard.job import Job

Command = TypeVar("Command", bound=Callable[..., Any])
_FOR_UNENDED = ("stop", "hold", "release", "update", "resize", "exec")
_MOST_SECONDS = 1e9


class _Seconds(click.ParamType[float]):
    name = "seconds"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        """Read a number of seconds, or a length of time such as 5m."""
        with suppress(InvalidField):
            return min(parse_duration(value, ""), _MOST_SECONDS)
        with suppress(ValueError):
            if 0 <= float(value) <= _MOST_SECONDS:
                return float(value)
        raise click.BadParameter("give seconds, or a time such as 5m", ctx, param)


SECONDS = _Seconds()


class Options:
    """The global options. Settings are read when a command needs them, so `--help` always works."""

    simulate: str | None = None
    config: str | None = None
    namespace: str | None = None
    on: str | None = None
    context: str | None = None
    cluster_devices: str | None = None
    command: str | None = None

    def settings(self) -> Settings:
        return load_settings(
            self.config,
            simulate=self.simulate,
            namespace=self.namespace,
            context=self.context,
            cluster_devices=self.cluster_devices,
        )

    def node_context(self) -> "NodeContext":
        from gpuyard.node.context import NodeContext

        return NodeContext(self.settings(), may_fork=True)

    def reconciled_context(self) -> "NodeContext":
        from gpuyard.backends.host.reconcile import reconcile

        ctx = self.node_context()
        reconcile(ctx)
        return ctx

    def context_for_own_files(self) -> "NodeContext":
        """Return a context even if the ledger is damaged, so that `logs` and `stop` still work."""
        with suppress(StateError):
            return self.reconciled_context()
        return self.node_context()

    def job(self, name: str) -> "Job":
        from gpuyard.yard.lookup import find_job

        return find_job(self.context_for_own_files(), name, self.on)


format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json"]),
    default="table",
    help="Print for people or for programs.",
)


def _keep(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None and not context.resilient_parsing:
        if parameter.name == "context":
            context.obj.on = context.obj.on or "kubernetes"
        is_name = parameter.name == "namespace"
        setattr(
            context.obj,
            parameter.name or "",
            check_name(value, "--namespace") if is_name else value,
        )


def kept_option(name: str, **details: Any) -> Callable[[Command], Command]:
    """Declare an option that goes to `Options`, and not to the command."""
    return click.option(name, expose_value=False, callback=_keep, **details)


def place_options(command: Command) -> Command:
    """Add the options that say where workloads are."""
    for option in (
        kept_option(
            "--context", metavar="NAME", help="A kubeconfig's context. It implies --on kubernetes."
        ),
        kept_option(
            "--namespace",
            metavar="NAME",
            help="Workloads of one name in two namespaces are two workloads.",
        ),
        kept_option(
            "--on",
            type=click.Choice(PLACES),
            help="By default, work starts on this host, and is also looked for in your clusters.",
        ),
    ):
        command = option(command)
    return command


def say(message: str, remedy: str = "") -> None:
    """Print a message to stderr, since only results go to stdout."""
    lines = [f"gpuyard: {message}", remedy] if remedy else [f"gpuyard: {message}"]
    with suppress(OSError):
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def print_json(value: object, *, one_line: bool = False) -> None:
    sys.stdout.buffer.write(to_json(value, indent=None if one_line else 2) + b"\n")
    sys.stdout.buffer.flush()


def die_by_signal(number: int) -> NoReturn:
    """End this process by a signal.

    A shell treats that differently from exit status 128 + N: Ctrl-C then ends its loop.
    """
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def _options_so_far(context: click.Context) -> Options:
    options, given = Options(), context.find_root().params
    options.simulate, options.config = given.get("simulate"), given.get("config")
    return options


def complete_hosts(
    context: click.Context, parameter: click.Parameter, start: str
) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS

    hosts = [CompletionItem(name) for name in BUILTIN_HOSTS if name.startswith(start)]
    return hosts or [CompletionItem(start, type="file")]


def complete_files(
    context: click.Context, parameter: click.Parameter, start: str
) -> list["CompletionItem"]:
    return click.Path().shell_complete(context, parameter, start)


def complete_names(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from gpuyard.backends.host import job_store

    with suppress(GpuyardError):
        ctx = _options_so_far(context).node_context()
        names = job_store.names(ctx, active=context.info_name in _FOR_UNENDED)
        return sorted(name for name in names if name.startswith(start))
    return []


def complete_devices(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from gpuyard.hardware.detection import read_host

    with suppress(GpuyardError):
        host = read_host(_options_so_far(context).settings(), links=False, slow_readings=False)
        words = [device.id if start[:1].isupper() else host.label(device) for device in host.walk()]
        return [word for word in words if word.startswith(start)]
    return []


name_argument = click.argument("name", shell_complete=complete_names)
