"""The tables of `ps` and `get`."""

import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime

from gpuyard.cli.hardware_tables import SIMULATED_NOTE
from gpuyard.cli.tables import UNKNOWN, print_notes, print_table
from gpuyard.ledger.hours import Hours
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import EVICTIONS, ContainerStatus, Status
from gpuyard.model.units import format_bytes, format_duration, format_rough_duration
from gpuyard.model.usage import GrantUsage

_LONGEST_COMMAND = 40


def _share(grant: Grant) -> str:
    if grant.whole:
        return "whole"
    memory = format_bytes(grant.memory_bytes or 0)
    compute = f", {grant.compute_percent}%{' strict' * grant.strict_compute}"
    return memory + compute if grant.compute_percent else memory


def _use(grant: Grant) -> str:
    if grant.memory_used_bytes is None:
        return UNKNOWN
    memory, percent = format_bytes(grant.memory_used_bytes), grant.compute_used_percent
    return memory if percent is None else f"{memory}, {percent:.0f}%"


def _grant(grant: Grant) -> str:
    facts = [
        grant.device_id,
        _share(grant),
        grant.compute_units and f"compute units {grant.compute_units}",
        grant.memory_used_bytes is not None and f"uses {_use(grant)}",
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


def _duration(status: Status) -> str:
    """Format the time spent running, or so far waiting."""
    end = status.ended_at or datetime.now(UTC)
    return format_rough_duration((end - (status.started_at or status.submitted_at)).total_seconds())


def _first_sentence(message: str) -> str:
    """Cut a message to its cause, which fits in a row. `get` shows the remedy too."""
    return re.split(r"\. (?=[A-Z])", message)[0]


def detail(status: Status) -> str:
    if status.state == "queued" and status.backend == "kubernetes":
        return f"for {status.request}" + f": {status.message}" * bool(status.message)
    if status.state == "queued":
        place = f"#{status.queue_position} " if status.queue_position else "(on hold) "
        return f"{place}for {status.request}"
    if status.state in ("starting", "running", "unhealthy") and status.message:
        return _first_sentence(status.message)
    if status.state == "failed" and (
        status.reason in (*EVICTIONS, "shutdown") or not status.started_at
    ):
        return _first_sentence(status.message)
    images = [each.image.rpartition("/")[2] for each in status.containers if each.role == "main"]
    ports = [f"{port.host_port}->{port.container_port}" for port in status.ports]
    command = " ".join([*images[:1], *ports, *map(shlex.quote, status.command or ())])
    if len(command) > _LONGEST_COMMAND:
        command = f"{command[: _LONGEST_COMMAND - 3]}..."
    return f"exit {status.exit_code}: {command}" if status.exit_code else command


def print_statuses(statuses: Sequence[Status], hours: Sequence[Hours], *, simulated: bool) -> None:
    ordered = sorted(
        statuses, key=lambda s: (not s.ended, s.state == "queued", s.queue_position or 0)
    )
    print_table(
        ("NAME", "OWNER", "STATE", "TIME", "GPUS", "USED", "SHARE", "ISOLATION", "DETAIL"),
        (
            (
                status.full_name,
                status.owner,
                status.state,
                _duration(status),
                ",".join(dict.fromkeys(grant.device_label for grant in status.grants)) or UNKNOWN,
                "/".join(dict.fromkeys(map(_use, status.grants))) or UNKNOWN,
                "/".join(dict.fromkeys(map(_share, status.grants))) or UNKNOWN,
                "/".join(dict.fromkeys(grant.isolation for grant in status.grants)) or UNKNOWN,
                detail(status),
            )
            for status in ordered
        ),
    )
    totals = ", ".join(f"{each.owner} {each.gpu_hours:.2f}" for each in hours)
    print_notes([f"GPU-hours: {totals}"] * bool(hours) + [SIMULATED_NOTE] * simulated)


def print_hours(hours: Sequence[Hours], *, simulated: bool) -> None:
    rows = ((each.owner, f"{each.gpu_hours:.2f}", f"{each.gpus_now:.2f}") for each in hours)
    print_table(("OWNER", "GPU-HOURS", "GPUS-NOW"), rows)
    print_notes([SIMULATED_NOTE] * simulated)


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


def status_rows(status: Status) -> list[tuple[str, str]]:
    def when(moment: datetime | None) -> str | None:
        return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else None

    labels = {grant.device_id: grant.device_label for grant in status.grants}
    first, *further = re.split(r"; (?=devices? )", status.message)
    rows = [
        ("Name", status.full_name),
        ("State", status.state),
        ("Reason", status.reason),
        ("Message", first),
        *(("", reason) for reason in further),
        ("Exit code", status.exit_code),
        ("Attempt", status.attempt if status.attempt > 1 else None),
        ("Queue position", status.queue_position),
        ("Owner", status.owner),
        ("Backend", status.backend),
        ("Node", status.node),
        ("Command", shlex.join(status.command or ())),
        ("Pid", status.pid),
        ("Request", status.request),
        ("Priority", status.priority or None),
        ("Time limit", status.time_limit_seconds and format_duration(status.time_limit_seconds)),
        *((f"GPU {grant.device_label}", _grant(grant)) for grant in status.grants),
        *(
            (f"Use of GPU {labels[x.device_id]}", _usage(x))
            for x in status.usage
            if x.device_id in labels
        ),
        ("Advice", status.advice),
        ("Ports", ", ".join(map(str, status.ports))),
        *((f"Container {each.name}", _container(each)) for each in status.containers),
        ("Labels", ", ".join(map("=".join, status.labels.items()))),
        ("Annotations", ", ".join(map("=".join, status.annotations.items()))),
        ("Submitted", when(status.submitted_at)),
        ("Started", when(status.started_at)),
        ("Ended", when(status.ended_at)),
    ]
    return [(key and f"{key}:", str(value)) for key, value in rows if value not in (None, "")]


def print_status(status: Status) -> None:
    print_table(None, status_rows(status))
    print_notes([SIMULATED_NOTE] if status.simulated else [])
