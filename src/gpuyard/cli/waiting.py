"""`wait`."""

import time
from collections.abc import Sequence

import click

from gpuyard.cli.common import SECONDS, Options, place_options, say
from gpuyard.cli.selection import chosen, label_option, names_argument, nothing_has
from gpuyard.model.errors import GpuyardError, InvalidInput, NotFound, WaitTimeout
from gpuyard.yard.job import Job
from gpuyard.yard.lookup import Target, named

_OWN_FAILURE = 125


@click.command()
@names_argument
@click.option(
    "--for",
    "goal",
    type=click.Choice(["exit", "running"]),
    default="exit",
    help="Its end, which is the default, or its being ready.",
)
@click.option("--timeout", type=SECONDS, metavar="SECONDS", help="Give up with status 125.")
@label_option
@place_options
@click.pass_obj
def wait(
    options: Options, names: Sequence[str], goal: str, timeout: float | None, labels: Sequence[str]
) -> int:
    """Wait for workloads to end, and exit with their status.

    Of several, each that failed is named, and the first of them gives the status.
    """
    if not names and not labels:
        raise InvalidInput("no workload is named", "Give a name, or --label.")
    if len(names) == 1 and not labels:
        return _wait_for(options.job(names[0]), goal, timeout)
    ctx = options.context_for_own_files()
    for target in named(ctx, names, options.on):
        target.open().status()  # A misspelt name must not take hours to show.
    if not (targets := chosen(ctx, options.on, names, labels)):
        raise NotFound(*nothing_has(labels))
    return _wait_for_all(targets, goal, timeout)


def exit_status_of(job: Job, timeout_seconds: float | None) -> int:
    """Wait for a workload's end, with a progress bar if it is an array."""
    if job.is_array():
        from gpuyard.cli.progress import wait_for_array

        return wait_for_array(job, job.status(), timeout_seconds)
    exit_code = job.wait(timeout_seconds)
    if exit_code is None:
        raise GpuyardError(f"{job.name} has no exit status: {job.status().message}")
    return exit_code


def _wait_for(job: Job, goal: str, timeout_seconds: float | None) -> int:
    if goal == "exit":
        return exit_status_of(job, timeout_seconds)
    if job.wait_until_running(timeout_seconds):
        return 0
    status = job.status()
    cause = f"{job.name} did not become ready: {status.message or status.state}"
    if not status.exit_code:
        raise GpuyardError(cause, f"See: gpuyard logs {job.name}")
    say(cause)
    return status.exit_code


def _wait_for_all(targets: Sequence[Target], goal: str, timeout_seconds: float | None) -> int:
    began, first_failure = time.monotonic(), 0
    for target in targets:
        left_seconds = timeout_seconds and max(timeout_seconds - (time.monotonic() - began), 0)
        try:
            status = _wait_for(target.open(), goal, left_seconds)
            if status and goal == "exit":
                say(f"{target.key} ended with status {status}")
        except WaitTimeout:
            lack = "has not ended" if goal == "exit" else "is not ready"
            raise WaitTimeout(f"{target.key} {lack} after {timeout_seconds:g} s") from None
        except NotFound:
            say(f"{target.key} was removed before its status was read")
            continue
        except GpuyardError as error:
            say(error.cause, error.remedy)
            status = _OWN_FAILURE
        first_failure = first_failure or status
    return first_failure
