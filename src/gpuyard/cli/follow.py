"""The foreground for a workload that must run detached, since it may run more than once or later.

Its output is its log, and a signal that would end this process stops it first.
"""

import signal
import sys
from collections.abc import Callable

from gpuyard.cli.common import die_by_signal, say
from gpuyard.cli.waiting import exit_status_of
from gpuyard.model.workloads import KUBERNETES
from gpuyard.yard.job import Job

_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class _Interrupted(BaseException):
    pass


def follow(job: Job, *, prints_log: bool, removes: bool) -> int:
    """Return the workload's exit status."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # A closing terminal hangs up twice, which must not cost the job its grace period.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise _Interrupted

    _on_signals(interrupt)
    try:
        exit_code = _wait(job, prints_log=prints_log)
    except (_Interrupted, OSError) as error:
        # After a hang-up, clearing the progress bar fails too.
        if not (received or isinstance(error, BrokenPipeError)):
            raise
        number = received[0] if received else signal.SIGPIPE
        _stop(job, removes=removes)
        die_by_signal(number)
    _on_signals(signal.SIG_DFL)
    if removes:
        job.remove()
    return exit_code


def _on_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in (each for each in _ENDING if signal.getsignal(each) != signal.SIG_IGN):
        signal.signal(number, handler)


def _stop(job: Job, *, removes: bool) -> None:
    try:
        say(f"stopping {job.name}; Ctrl-C again kills it")
        job.stop()
        _on_signals(signal.SIG_DFL)
    except _Interrupted:
        _on_signals(signal.SIG_DFL)
        job.stop(0)
    if removes:
        job.remove()
    elif (status := job.status()).tasks and status.backend != KUBERNETES:
        say(f"{job.name}: {status.tasks}", f"To go on with it: gpuyard rerun {job.name} --failed")


def _wait(job: Job, *, prints_log: bool) -> int:
    for chunk in job.logs(follow=True) if prints_log else ():
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    exit_code, status = exit_status_of(job, None), job.status()
    if not status.tasks and status.reason not in ("", "error"):
        say(status.message)
    return exit_code
