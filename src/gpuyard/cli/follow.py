"""The foreground for a workload that must run detached, since it may run more than once or later.

Its output is its log, and a signal that would end this process stops it first.
"""

import signal
import sys
import time
from collections.abc import Callable

from gpuyard.backends.interface import WorkloadHandle
from gpuyard.cli.common import die_by_signal, say
from gpuyard.cli.waiting import exit_status_of
from gpuyard.executors.commands import LogQuery
from gpuyard.model.workloads import KUBERNETES
from gpuyard.yard.job import Job

_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_LOOK_SECONDS = 0.3


class _Interrupted(BaseException):
    pass


def follow(handle: WorkloadHandle, log: LogQuery | None, *, removes: bool) -> int:
    """Print that log, if any, and return the workload's exit status."""
    job = Job(handle)
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # A closing terminal hangs up twice, which must not cost the job its grace period.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise _Interrupted

    _on_signals(interrupt)
    try:
        exit_code = _wait(handle, log)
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


def _wait(handle: WorkloadHandle, log: LogQuery | None) -> int:
    job, told_attempt, looked_at = Job(handle), 1, time.monotonic()
    # Its submission has said why, if it ended at once.
    has_ended_at_once = next(handle.watch(0)).reason == "dependency"
    for chunk in handle.logs(log) if log else ():
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        if not chunk and time.monotonic() - looked_at >= _LOOK_SECONDS:
            seen, looked_at = next(handle.watch(0)), time.monotonic()
            # A pause before a retry can be minutes long.
            if seen.reason == "retrying" and seen.attempt > told_attempt:
                told_attempt = seen.attempt
                say(seen.message)
    exit_code, status = exit_status_of(job, None), job.status()
    if not (status.tasks or status.reason in ("", "error") or has_ended_at_once):
        say(status.message)
    return exit_code
