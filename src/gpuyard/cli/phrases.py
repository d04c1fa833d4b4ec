"""The few words in which `ps`, `get`, `top` and `wait` say how a workload stands."""

import re
import shlex
from collections.abc import Callable

from gpuyard.cli.tables import UNKNOWN, format_labels, shortened
from gpuyard.cli.times import expected_start, format_guess, format_minutes, seconds_until
from gpuyard.executors import LEASE
from gpuyard.model.requests import Grant, Request
from gpuyard.model.statuses import EVICTIONS, STOPPED, Status, TaskCounts
from gpuyard.model.units import format_bytes
from gpuyard.model.workloads import KUBERNETES

_LONGEST_COMMAND = 40
_LONGEST_DEVICES = 24
_MOST_AWAITED = 3


def share(grant: Grant) -> str:
    if grant.whole:
        return "whole"
    memory = format_bytes(grant.memory_bytes or 0)
    compute = f", {grant.compute_percent}%{' strict' * grant.strict_compute}"
    return memory + compute if grant.compute_percent else memory


def use(grant: Grant) -> str:
    if grant.memory_used_bytes is None:
        return UNKNOWN
    memory, percent = format_bytes(grant.memory_used_bytes), grant.compute_used_percent
    return memory if percent is None else f"{memory}, {percent:.0f}%"


def devices(status: Status) -> str:
    labels = dict.fromkeys(grant.device_label for grant in status.grants)
    listed = format_labels(labels) or UNKNOWN
    return listed if len(listed) <= _LONGEST_DEVICES else f"{len(labels)} devices"


def wanted(status: Status) -> str:
    """Say what a waiter asks for, since it may be CPUs or RAM that hold it up."""
    cpus = status.cpus and f"{status.cpus:g} CPU{'s' * (status.cpus != 1)}"
    memory = status.memory_bytes and f"{format_bytes(status.memory_bytes)} of RAM"
    of_host = [each for each in (cpus, memory) if each]
    is_left_out = of_host and status.request == Request(count=0).describe()
    return ", ".join(of_host if is_left_out else [status.request, *of_host])


def progress(counts: TaskCounts) -> str:
    """Say how far an array has come, with what matters most first."""
    parts = (counts.failed, "failed"), (counts.stopped, "stopped"), (counts.running, "running")
    facts = (f"{count:,} {state}" for count, state in parts if count)
    return ", ".join([f"{counts.ended:,}/{counts.total:,} done", *facts])


def start(status: Status) -> str:
    epoch_seconds = status.starts_at.timestamp() if status.starts_at else None
    return expected_start(epoch_seconds, is_firm=status.start_is_firm)


def array_seconds_left(status: Status) -> float | None:
    """Estimate the time to an array's end, once a task's end gives ground to."""
    if status.tasks and status.ends_at and status.tasks.ended:
        return seconds_until(status.ends_at)
    return None


def time_left(status: Status, format_seconds: Callable[[float], str]) -> str:
    """Say what a time limit leaves of a workload that runs, or estimate it for an array.

    One job's end is not guessed at, since it would be read as a limit.
    """
    if not status.ends_at or status.state == "queued" or status.ended:
        return ""
    if status.tasks:
        seconds = array_seconds_left(status)
        return "" if seconds is None else f"~{format_guess(seconds)}"
    return format_seconds(seconds_until(status.ends_at)) if status.end_is_firm else ""


def idle_time(status: Status) -> str:
    return format_minutes(-seconds_until(status.idle_since)) if status.idle_since else ""


def first_sentence(message: str) -> str:
    """Cut a message to its cause, which fits in a row. `get` shows the remedy too."""
    return re.split(r"\. (?=[A-Z])", message)[0]


def failure(task: Status) -> str:
    why = first_sentence(task.message) or f"exit status {task.exit_code}"
    return f"{why} ({shortened(task.task, _LONGEST_COMMAND)})" if task.task else why


def parking(status: Status) -> str:
    """Say why a workload is out of the queue's order, if it is held or waits for others."""
    if status.reason == "held":
        return status.message if status.message.startswith("held") else "held"
    if status.reason != "dependency" or status.ended:
        return ""
    more = len(status.after) - _MOST_AWAITED
    awaited = ", ".join(status.after[:_MOST_AWAITED]) + f" and {more:,} more" * (more > 0)
    return f"waits for {awaited or 'other work'}"


def place(status: Status) -> str:
    """Say where a waiter stands and when it starts, or else why it has no place."""
    if parked := parking(status):
        return parked
    again = status.reason.replace("_", " ")
    when, stands = start(status), ""
    if status.queue_position:
        stands = f"#{status.queue_position}" + f", starts {when}" * bool(when)
    if status.backend == KUBERNETES:  # A start is seldom known there, so it says why too.
        return ": ".join(filter(None, [stands, status.message]))
    if stands:
        return f"{again}, {stands}" if again else stands
    return "preempted" if status.reason == "preempted" else first_sentence(status.message)


def activity(status: Status) -> str:
    """Say what a workload that has left the queue runs, or what is wrong with it."""
    is_cut_short = status.reason in (*EVICTIONS, "shutdown") or not status.started_at
    has_reason = status.state == "stopped" and status.message != STOPPED.message
    if status.message and (is_cut_short or has_reason or not status.ended):
        return first_sentence(status.message)
    if status.backend == LEASE:
        return "lease" + f" of pid {status.pid}" * bool(status.pid and not status.ended)
    images = [each.image.rpartition("/")[2] for each in status.containers if each.role == "main"]
    ports = [f"{port.host_port}->{port.container_port}" for port in status.ports]
    words = [*images[:1], *ports, *map(shlex.quote, status.command or ())]
    command = shortened(status.task or " ".join(words), _LONGEST_COMMAND)
    return f"exit {status.exit_code}: {command}" if status.exit_code else command
