"""The foreground for a workload that must run detached, since it may run more than once or later.

Its output is its log, and a signal that would end this process stops it first.
"""

import signal
import sys

from gpuyard.cli.common import die_by_signal, say
from gpuyard.cli.waiting import exit_status_of
from gpuyard.yard.job import Job

_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class _Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def follow(job: Job, *, prints_log: bool, removes: bool) -> int:
    """Return the workload's exit status."""

    def interrupt(number: int, _: object) -> None:
        raise _Interrupted(number)

    for number in (each for each in _ENDING if signal.getsignal(each) != signal.SIG_IGN):
        signal.signal(number, interrupt)
    try:
        exit_code = _wait(job, prints_log=prints_log)
    except (_Interrupted, BrokenPipeError) as error:
        number = getattr(error, "number", signal.SIGPIPE)
        say(f"stopping {job.name}; Ctrl-C again kills it")
        try:
            job.stop()
        except _Interrupted:
            job.stop(0)
        if removes:
            job.remove()
        die_by_signal(number)
    if removes:
        job.remove()
    return exit_code


def _wait(job: Job, *, prints_log: bool) -> int:
    for chunk in job.logs(follow=True) if prints_log else ():
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    exit_code, status = exit_status_of(job, None), job.status()
    if not status.tasks and status.reason not in ("", "error"):
        say(status.message)
    return exit_code
