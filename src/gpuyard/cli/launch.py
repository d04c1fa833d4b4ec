"""`run` and `apply`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from gpuyard.backends.interface import ClusterPlacement, RunOptions, Submission
from gpuyard.cli.common import (
    Command,
    Options,
    complete_devices,
    complete_files,
    complete_names,
    kept_option,
    place_options,
    say,
)
from gpuyard.cli.docker_flags import with_positional_image
from gpuyard.cli.run_flags import naming_flags, pairs, workload_of
from gpuyard.cli.starting import AfterStart, print_plan, start
from gpuyard.executors.interface import Streams
from gpuyard.model.containers import PULL_POLICIES
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.requests import ISOLATION_CHOICES
from gpuyard.model.workloads import KUBERNETES, Workload
from gpuyard.placement.resolve import POLICIES
from gpuyard.yard import submit

if TYPE_CHECKING:
    from gpuyard.inputs.nodes import Node
    from gpuyard.inputs.workload_file import Reading

_SCRIPT_HEAD_BYTES = 8192


def _start_options(command: Command) -> Command:
    for option in reversed(
        (
            click.option(
                "-d", "--detach", is_flag=True, help="Run in the background; print the name."
            ),
            click.option("--no-wait", is_flag=True, help="Exit 75 instead of waiting for room."),
            click.option("--dry-run", is_flag=True, help="Print the plan as JSON; book nothing."),
            click.option("--format", type=click.Choice(["json"]), expose_value=False, hidden=True),
            place_options,
            click.option("--node", metavar="NAME", help="In a cluster: run on this node."),
            click.option(
                "--node-selector",
                multiple=True,
                metavar="KEY=VALUE",
                help="Or on one with this label.",
            ),
            click.option("--queue", metavar="NAME", help="In a cluster: wait in this Kueue queue."),
            kept_option(
                "--cluster-devices",
                type=click.Choice(["auto", "shares", "plugin", "dra", "variables"]),
                help="How a cluster is asked for GPUs.",
            ),
        )
    ):
        command = option(command)
    return command


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Also read Docker's `--privileged=true`, and note whether `--` precedes the command."""
        try:
            rest = super().parse_args(ctx, list(args))
        except click.BadOptionUsage as error:
            flag = error.option_name
            meanings = {f"{flag}=true": [flag], f"{flag}=false": []}
            at = next((at for at, word in enumerate(args) if word in meanings), None)
            if at is None:
                raise
            return self.parse_args(ctx, [*args[:at], *meanings[args[at]], *args[at + 1 :]])
        options = args[: len(args) - len(ctx.params.get("command") or ())]
        ctx.params["has_separator"] = options[-1:] == ["--"]
        return rest


class _Suggestions(click.Choice[str]):
    """Choices that are only offered, as for completion. Any other value passes."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return value


@click.command(cls=_Run, context_settings={"allow_interspersed_args": False})
@click.option(
    "--gpus", "count", metavar="N|all|device=0,1", help="Devices. Default 1; 0 hides all."
)
@click.option("--gpu-memory", "memory", metavar="8Gi|25%", help="A share of each device.")
@click.option(
    "--gpu-compute",
    "compute",
    metavar="PERCENT",
    help="A share of each device's compute. Alone, it takes as much of the memory.",
)
@click.option("--strict-compute", is_flag=True, help="Never use more, even of an idle device.")
@click.option("--overbook", is_flag=True, help="Take the named devices even if others hold them.")
@click.option(
    "--isolation",
    type=click.Choice(ISOLATION_CHOICES),
    default="auto",
    help="hardware: a MIG instance, made if need be. "
    "library: refuse to run unless the share is enforced. none: only book it.",
)
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="ID",
    shell_complete=complete_devices,
    help="Choose only among these: index, UUID or its prefix, or PCI address. "
    "A /dev path gives a container that node. Repeats.",
)
@click.option(
    "--include-device",
    "include",
    multiple=True,
    metavar="ID",
    shell_complete=complete_devices,
    help="A device that must be among those granted. Repeats.",
)
@click.option("--vendor", metavar="NAME", help="Choose only this vendor's devices.")
@click.option("--model", metavar="TEXT", help="Choose only devices with this in their name.")
@click.option("--policy", type=click.Choice(POLICIES), help="Fill cards, or spread over them.")
@click.option("--numa-node", type=int, metavar="N", help="Prefer this NUMA node's devices.")
@click.option("--strict", is_flag=True, help="Wait for devices as close as this host allows.")
@click.option("--nics", is_flag=True, help="Point NCCL at the nearest RDMA NICs.")
@click.option("--pin-cpus", is_flag=True, help="Run on the CPUs of the devices' NUMA nodes.")
@click.option("--bind-memory", is_flag=True, help="Take RAM only from those NUMA nodes.")
@click.option("--name", metavar="NAME", help="A name for ps, logs and stop.")
@click.option("--priority", type=int, default=0, metavar="N", help="Higher goes first. Default 0.")
@click.option("--time-limit", metavar="30m|2h|none", help="Stop it this long after it starts.")
@click.option("--preemptible", is_flag=True, help="Use spare cards, give way, and run again.")
@click.option(
    "--warn-signal", metavar="USR1[@SECONDS]", help="Sent before a time limit or preemption."
)
@click.option("--cpus", metavar="N", help="Book this many CPUs. A container is limited to them.")
@click.option(
    "-m", "--memory", "memory_limit", metavar="SIZE", help="Book this much RAM, and no more."
)
@click.option("--array", metavar="0-199[:STEP][%N]", help="A task for each id, N of them at once.")
@click.option("--each", type=click.Path(), metavar="FILE", help="A task for each line; - is stdin.")
@click.option("--max-parallel", type=int, metavar="N", help="At most this many tasks at once.")
@click.option("--max-failures", type=int, metavar="N", help="Start no more once N tasks failed.")
@click.option("--retries", type=int, default=0, metavar="N", help="Try again after a failure.")
@click.option(
    "--after",
    multiple=True,
    shell_complete=complete_names,
    metavar="NAME|KEY=VALUE",
    help="Once that has succeeded.",
)
@click.option(
    "--after-any",
    multiple=True,
    shell_complete=complete_names,
    metavar="NAME|KEY=VALUE",
    help="Once that has ended.",
)
@click.option("--on-end", metavar="COMMAND", help="Run this in a shell when it has ended.")
@_start_options
@click.option(
    "-l", "--label", multiple=True, metavar="KEY=VALUE", help="For ps, wait, stop and rm."
)
@click.option("--annotation", multiple=True, metavar="KEY=VALUE", help="Shown in its status.")
@click.option(
    "-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Set a variable, or pass yours on."
)
@click.option(
    "--env-file",
    multiple=True,
    shell_complete=complete_files,
    metavar="FILE",
    help="The same, from a .env file.",
)
@click.option("-w", "--workdir", type=click.Path(), metavar="FOLDER", help="Run in this folder.")
@click.option("--output", type=click.Path(), metavar="FILE", help="Add its output to this file.")
@click.option("--rm", "remove", is_flag=True, help="Forget the workload when it ends.")
@click.option("--grace", type=float, metavar="SECONDS", help="Time from SIGTERM to SIGKILL.")
@click.option("--ulimit", multiple=True, metavar="NAME=SOFT[:HARD]", help="A resource limit.")
@click.option("--restart", default="no", metavar="always|on-failure[:N]", help="When to restart.")
@click.option("-i", "--interactive", is_flag=True, help="Pass stdin on; with -d, store it.")
@click.option("--image", metavar="IMAGE", help="Run in a container. All options below are for one.")
@click.option("--entrypoint", metavar="PROGRAM", help="In place of the image's.")
@click.option("--pull", type=click.Choice(PULL_POLICIES), default="missing", help="When to pull.")
@click.option("-t", "--tty", is_flag=True, help="Give it a terminal.")
@click.option("-v", "--volume", multiple=True, metavar="SOURCE:PATH[:ro]", help="Mount it.")
@click.option("--mount", multiple=True, metavar="type=bind,src=..,dst=..", help="The same.")
@click.option("--tmpfs", multiple=True, metavar="PATH[:size=1g]", help="Mount memory.")
@click.option("-p", "--publish", multiple=True, metavar="[IP:]HOST:PORT", help="Publish a port.")
@click.option("--shm-size", metavar="SIZE", help="Of /dev/shm. With GPUs, large by default.")
@click.option("-u", "--user", metavar="USER[:GROUP]", help="Run as this user.")
@click.option("--group-add", multiple=True, metavar="GROUP", help="A further group.")
@click.option("--read-only", is_flag=True, help="A read-only root, apart from /tmp.")
@click.option("--cap-add", multiple=True, metavar="NAME", help="Add a capability.")
@click.option("--cap-drop", multiple=True, metavar="NAME", help="Drop a capability.")
@click.option("--privileged", is_flag=True, help="All capabilities and all device nodes.")
@click.option("--sysctl", multiple=True, metavar="NAME=VALUE", help="A kernel setting.")
@click.option("--security-opt", multiple=True, metavar="OPTION", help="As seccomp=unconfined.")
@click.option("--init", is_flag=True, help="A first process that reaps and passes signals on.")
@click.option("--runtime", metavar="NAME", help="An OCI runtime. A GPU vendor's is not needed.")
@click.option(
    "--network",
    "--net",
    type=_Suggestions(["host", "bridge", "none"]),
    metavar="host|none|NAME",
    help="The host's, none, or one of the engine's.",
)
@click.option(
    "--ipc", type=click.Choice(["host", "private"]), help="Share the host's, and its /dev/shm."
)
@click.argument(
    "command",
    nargs=-1,
    type=click.UNPROCESSED,
    shell_complete=complete_files,
    metavar="-- COMMAND...",
)
@click.pass_obj
def run(options: Options, /, **flags: Any) -> int:
    """Run a command or a container on GPUs that have room, waiting for them if need be.

    Without --gpu-memory and --gpu-compute, it gets whole devices. What follows `docker run`
    can be pasted: OPTIONS IMAGE ARGUMENTS.
    """
    if not flags["has_separator"]:
        flags = with_positional_image(flags, on=options.on)
    if not flags["command"] and not flags["image"]:
        raise InvalidInput("no command is given", "Put it after --, as in: run -- python train.py")
    _point_to_sbatch(flags["command"], flags["workdir"])
    with naming_flags(flags):
        submission, after_start = submission_for(options, flags)
        return print_plan(submission) if flags["dry_run"] else start(submission, after_start)


def _point_to_sbatch(command: Sequence[str], folder: str | None) -> None:
    """Say so if the command is a batch script, or an interpreter that is given one."""
    for word in command[:3]:
        if os.path.isfile(path := os.path.join(folder or "", word)):
            with suppress(OSError), open(path, "rb") as file:
                if b"\n#SBATCH" in file.read(_SCRIPT_HEAD_BYTES):
                    say(f"run ignores the #SBATCH lines of {word}; `gpuyard sbatch` honours them")


def submission_for(options: Options, flags: dict[str, Any]) -> tuple[Submission, AfterStart]:
    """Plan what the flags of `run` ask for."""

    def inventory() -> Inventory | None:
        is_for_cluster = (options.on or options.settings().engine) == KUBERNETES
        return None if is_for_cluster else options.node_context().inventory()

    workload = workload_of(flags, inventory)
    streams = Streams(
        detached=flags["detach"],
        stdin=flags["interactive"],
        tty=flags["tty"],
        output=flags["output"],
    )
    how = _run_options(options, flags, streams, flags["no_wait"])
    return _planned(options, workload, replace(how, remove_when_ended=flags["remove"]))


@click.command()
@click.option(
    "-f",
    "--file",
    "path",
    required=True,
    type=click.Path(allow_dash=True, readable=False),
    metavar="FILE",
    help="A workload, as YAML or JSON; - reads stdin.",
)
@_start_options
@click.pass_obj
def apply(
    options: Options, /, path: str, detach: bool, no_wait: bool, dry_run: bool, **flags: Any
) -> int:
    """Run the workload that a file describes.

    If it is already queued or running, nothing changes. A changed file replaces it.
    A plan of gpustack-runtime is read too.
    """
    from gpuyard.inputs.workload_file import opened_workload

    def as_plan(root: "Node") -> "Reading | None":
        from gpuyard.compat.gpustack.deployer.files import plan_in

        return plan_in(root, in_cluster=(options.on or options.settings().engine) == "kubernetes")

    with opened_workload(path, as_plan) as workload:
        if options.namespace and workload.namespace not in (None, options.namespace):
            problem = f"is {workload.namespace}, but --namespace is {options.namespace}"
            raise InvalidField("namespace", problem, "Keep one of the two.")
        how = replace(
            _run_options(options, flags, Streams(detached=detach), no_wait), is_applied=True
        )
        submission, after_start = _planned(options, workload, how)
    return print_plan(submission) if dry_run else start(submission, after_start)


def _planned(
    options: Options, workload: Workload, how: RunOptions
) -> tuple[Submission, AfterStart]:
    """Return the submission, and what this command does once a detached workload is submitted."""
    is_array = workload.needs_detaching() in ("array", "each", "tasks")
    if is_array and "%a" in (how.streams.output or ""):
        raise InvalidField("output", "%a is Slurm's pattern", "Write {task} for a task's id.")
    if how.streams.detached:
        return submit.plan(options.node_context(), workload, how), _print_name
    if not (field := workload.needs_detaching()):
        return submit.plan(options.node_context(), workload, how), _wait_for_namesake
    if how.streams.stdin or how.streams.tty:
        raise InvalidField(field, "leaves no terminal or stdin to pass on", "Leave out -i and -t.")

    def follow(submission: Submission) -> int:
        from gpuyard.cli import follow
        from gpuyard.executors.commands import LogQuery

        # An applied workload's earlier attempts may be those of one that it has replaced.
        log = LogQuery(follow=True, first_attempt=None if how.is_applied else 1)
        prints_log = not (is_array or how.streams.output or workload.output)
        handle = submission.handle()
        return follow.follow(handle, log if prints_log else None, removes=how.remove_when_ended)

    detached = replace(how, streams=replace(how.streams, detached=True), remove_when_ended=False)
    return submit.plan(options.node_context(), workload, detached), follow


def _print_name(submission: Submission) -> int:
    click.echo(submission.name)
    return 0


def _wait_for_namesake(submission: Submission) -> int:
    """Wait for the workload that a foreground `apply` has found running."""
    from gpuyard.cli.waiting import exit_status_of
    from gpuyard.yard.job import Job

    return exit_status_of(Job(submission.handle()), None)


def _run_options(
    options: Options, flags: dict[str, Any], streams: Streams, no_wait: bool
) -> RunOptions:
    selector = pairs(flags["node_selector"], "node_selector") or None
    return RunOptions(
        env=shells_env(),
        on=options.on,
        streams=streams,
        no_wait=no_wait,
        placement=ClusterPlacement(flags["node"], flags["queue"], selector),
    )


def shells_env() -> dict[str, str]:
    """Return the environment that the shell gave us: under the C locale Python edits its own."""
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        env = {name: value for name, equals, value in pairs if equals and name in os.environ}
    # glibc cuts this one apart in place, and gives the program a whole copy.
    if "GLIBC_TUNABLES" in env:
        env["GLIBC_TUNABLES"] = os.environ["GLIBC_TUNABLES"]
    return env
