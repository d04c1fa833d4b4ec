"""All that is known of one workload, as `get` and `top` show it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from gpuyard.cli import phrases
from gpuyard.cli.hardware_tables import SIMULATED_NOTE
from gpuyard.cli.tables import print_notes, print_table
from gpuyard.cli.times import format_guess
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import ContainerStatus, Status
from gpuyard.model.units import format_bytes, format_duration, format_rough_duration
from gpuyard.model.usage import GrantUsage

# A row with no value is left out.
_Rows = Iterator[tuple[str, object]]


def _grant(grant: Grant) -> str:
    facts = [
        grant.device_id,
        phrases.share(grant),
        grant.compute_units and f"compute units {grant.compute_units}",
        grant.memory_used_bytes is not None and f"uses {phrases.use(grant)}",
        f"isolation: {grant.isolation}" + f" ({grant.isolation_note})" * bool(grant.isolation_note),
    ]
    return "; ".join(str(fact) for fact in facts if fact)


def _usage(usage: GrantUsage) -> str:
    peak_bytes, percent = usage.peak_memory_bytes, usage.mean_utilization_percent
    facts = [
        peak_bytes is not None and f"peak {format_bytes(peak_bytes)}",
        percent is not None and f"mean utilisation {percent:.0f}%",
        usage.refusals and f"allocations refused: {usage.refusals}",
    ]
    return "; ".join(str(fact) for fact in facts if fact)


def _container(status: ContainerStatus) -> str:
    facts = [
        status.image,
        status.role != "main" and status.role,
        status.state,
        status.state == "running" and not status.ready and "not ready",
        status.exit_code is not None
        and f"{'last ' * (status.state != 'exited')}exit {status.exit_code}",
        status.oom_killed and "out of memory",
        status.restarts and f"restarts: {status.restarts}",
        status.message,
    ]
    return ", ".join(str(fact) for fact in facts if fact)


def _when(moment: datetime | None) -> str | None:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else None


def _state_rows(status: Status, failures: Sequence[Status]) -> _Rows:
    yield "Name", status.full_name
    yield "State", status.state
    yield "Reason", status.reason
    if status.tasks:
        yield "Tasks", f"{status.tasks} (of {status.tasks.total:,})"
        for at, task in enumerate(failures):
            yield "" if at else "Failed", f"{task.full_name}: {phrases.failure(task)}"
        if failures and (more := status.tasks.failed - len(failures)) > 0:
            yield "", f"{more:,} more; see: gpuyard ps --tasks {status.full_name} --state failed"
    # Of an array that runs, these only say why its next task waits.
    if status.reason or not (status.tasks and status.state == "running"):
        for at, reason in enumerate(re.split(r"; (?=devices? )", status.message)):
            yield "" if at else "Message", reason
    yield "Exit code", status.exit_code
    yield "Attempt", status.attempt if status.attempt > 1 else None
    if status.changed_script:
        yield "Script", f"{status.changed_script} changed after it was submitted"


def _queue_rows(status: Status) -> _Rows:
    yield "Waits for", ", ".join(status.after)
    yield "Queue position", status.queue_position
    yield "Next task starts" if status.tasks else "Starts", phrases.start(status)
    if count := len(status.kept_devices):
        yield "Kept for it", f"{count} device{'s' * (count > 1)}"
    if (seconds := phrases.array_seconds_left(status)) is not None:
        yield "Time left", f"about {format_guess(seconds)}"
    else:
        yield "Time left", phrases.time_left(status, format_rough_duration)
    yield "GPUs idle for", phrases.idle_time(status)


def _submission_rows(status: Status) -> _Rows:
    each = ", per task" * bool(status.tasks)
    yield "Owner", status.owner
    yield "Array", status.array
    yield "Task", status.task
    yield "Backend", status.backend
    yield "Node", status.node
    yield "Command", shlex.join(status.command or ())
    yield "Folder", status.working_dir
    yield "Logs" if status.tasks else "Log", status.log_path
    yield "Hook's log", status.hook_log_path
    yield "Pid", status.pid
    yield "Request", status.request + each
    yield "CPUs", status.cpus and f"{status.cpus:g}{each}"
    yield "RAM", status.memory_bytes and format_bytes(status.memory_bytes) + each
    yield "Enforcement", status.enforcement
    yield "Priority", status.priority or None
    yield "Preemptible", "yes" * status.preemptible
    limit_seconds = status.time_limit_seconds
    yield "Time limit", limit_seconds and format_duration(limit_seconds) + each


def _device_rows(status: Status) -> _Rows:
    if status.tasks:  # Hundreds of its tasks may run, each with a grant.
        yield "GPUs", phrases.devices(status) if status.grants else None
        return
    for grant in status.grants:
        yield f"GPU {grant.device_label}", _grant(grant)
    labels = {grant.device_id: grant.device_label for grant in status.grants}
    for usage in (each for each in status.usage if each.device_id in labels):
        yield f"Use of GPU {labels[usage.device_id]}", _usage(usage)
    yield "Advice", status.advice


def status_rows(status: Status, failures: Sequence[Status] = ()) -> list[tuple[str, str]]:
    """Return each fact with its title. `failures` are the first failed tasks of an array."""
    rows = [
        *_state_rows(status, failures),
        *_queue_rows(status),
        *_submission_rows(status),
        *_device_rows(status),
        ("Ports", ", ".join(map(str, status.ports))),
        *(
            (f"Container {x.name}", x.image if status.tasks else _container(x))
            for x in status.containers
        ),
        ("Labels", ", ".join(map("=".join, status.labels.items()))),
        ("Annotations", ", ".join(map("=".join, status.annotations.items()))),
        ("Submitted", _when(status.submitted_at)),
        ("Started", _when(status.started_at)),
        ("Ended", _when(status.ended_at)),
    ]
    return [(key and f"{key}:", str(value)) for key, value in rows if value not in (None, "")]


def print_status(status: Status, failures: Sequence[Status]) -> None:
    print_table(None, status_rows(status, failures))
    print_notes([SIMULATED_NOTE] if status.simulated else [])
