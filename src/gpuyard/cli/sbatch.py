"""`sbatch`."""

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence

import click
from msgspec.structs import replace

from gpuyard.backends.host.backend import HostBackend
from gpuyard.backends.interface import RunOptions, Submission
from gpuyard.cli import launch, starting
from gpuyard.cli.common import Options, complete_files, say
from gpuyard.executors.interface import Streams
from gpuyard.model.errors import InvalidInput
from gpuyard.model.workloads import Workload
from gpuyard.node.context import NodeContext
from gpuyard.slurm import translation, values
from gpuyard.slurm.job_ids import reserved_ids
from gpuyard.slurm.options import SBATCH, Settings, from_variables, merged
from gpuyard.slurm.script import Script, read_script, wrapped
from gpuyard.yard import submit

_BAD_INPUT = 2


class _Sbatch(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Leave every word to Slurm's rules, which also read the script's lines."""
        return super().parse_args(ctx, ["--", *args])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Options that are honoured"):
            flags = " ".join(f"--{name}" for name in sorted(SBATCH.honoured))
            for line in textwrap.wrap(flags, formatter.width - 2, break_on_hyphens=False):
                formatter.write(f"  {line}\n")


@click.command(cls=_Sbatch, context_settings={"ignore_unknown_options": True})
@click.argument(
    "words",
    nargs=-1,
    type=click.UNPROCESSED,
    shell_complete=complete_files,
    metavar="[SCRIPT [ARGUMENTS]...]",
)
@click.pass_context
def sbatch(context: click.Context, words: Sequence[str]) -> int:
    """Submit a Slurm batch script, from a file or stdin, to this host.

    Options are Slurm's, and go before the script or in its #SBATCH lines. The job's id is its
    name for ps, logs, wait and stop. Any option that is not honoured is named.
    """
    given, rest = SBATCH.parse(words)
    if "help" in (flags := merged(given)):
        click.echo(context.get_help())
        return 0
    script, env = _script(flags, rest), launch.shells_env()
    settings = merged(script.settings, from_variables(env), given)
    if refusals := list(_refusals(script, settings)):
        for refusal in refusals:
            say(refusal.cause, refusal.remedy)
        return _BAD_INPUT
    options: Options = context.obj
    ctx = options.node_context()
    with translation.naming_options(settings):
        ids = translation.task_ids(settings)
        with reserved_ids(ctx, 1 + len(ids or ())) as job_id:
            namesakes = _namesakes(ctx, script, settings)
            workload, inherited = translation.translate(script, settings, job_id, env, namesakes)
            how = RunOptions(env=inherited, on="local", streams=Streams(detached=True))
            submission = _planned(ctx, workload, how, is_trial="test-only" in settings)
            for note in _notes(script, settings, workload):
                say(note)
            if "test-only" in settings:
                return starting.print_plan(submission)
            starting.start(submission, lambda _: 0)
    if "parsable" in settings:
        click.echo(job_id)
    elif "quiet" not in settings:
        click.echo(f"Submitted batch job {job_id}")
    return _wait(submission) if "wait" in settings else 0


def _script(flags: Settings, words: Sequence[str]) -> Script:
    if command := values.text_of(flags, "wrap"):
        if words:
            raise flags["wrap"].error("is given beside a script", "Put the command in quotes.")
        return wrapped(command)
    if not words and sys.stdin.isatty():
        raise InvalidInput("no script is given", "Name one, pipe one in, or use --wrap.")
    return read_script(words[0] if words else "-", words[1:])


def _refusals(script: Script, settings: Settings) -> Iterator[InvalidInput]:
    yield from SBATCH.refusals(settings)
    if script.foreign_line and "ignore-pbs" not in settings:
        cause = f"{script.foreign_line}: gpuyard cannot honour #PBS and #BSUB lines"
        yield InvalidInput(cause, "Write them as #SBATCH lines, or add --ignore-pbs.")


def _notes(script: Script, settings: Settings, workload: Workload) -> Iterator[str]:
    yield from script.notes
    yield from SBATCH.notes(settings)
    if "quiet" in settings:
        return
    if workload.preemptible:
        yield settings["requeue"].told("the job is preemptible, and then starts over")
    if workload.main.gpus and workload.main.gpus.count == 0:
        yield "the job asks for no GPU, and will see none"


def _namesakes(ctx: NodeContext, script: Script, settings: Settings) -> list[str]:
    """List the caller's jobs that a singleton has to wait for."""
    if not values.dependencies(settings.get("dependency")).is_singleton:
        return []
    name = translation.job_name(script, settings)
    return [
        f"{each.namespace}/{each.name}"
        for each in HostBackend(ctx).statuses(include_ended=False)
        if each.labels.get(translation.NAME_LABEL) == name
    ]


def _planned(
    ctx: NodeContext, workload: Workload, how: RunOptions, *, is_trial: bool
) -> Submission:
    """Plan the job. The folder of its output is made only once all else is known to be right."""
    if workload.output and not os.path.exists(folder := os.path.dirname(workload.output)):
        without_output = submit.plan(ctx, replace(workload, output=None), how)
        if is_trial:
            return without_output
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            problem = f"--output: cannot make the folder {folder}: {error.strerror}"
            raise InvalidInput(problem, "Name a file that you can write.") from None
    return submit.plan(ctx, workload, how)


def _wait(submission: Submission) -> int:
    from gpuyard.cli.waiting import exit_status_of
    from gpuyard.yard.job import Job

    return exit_status_of(Job(submission.handle()), None)
