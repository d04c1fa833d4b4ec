"""Containers in the foreground: their output, stdin, terminal, signals and exit status."""

import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from gpuyard.clients.engine.api import Stream
from gpuyard.executors import terminal
from gpuyard.executors.commands import LogQuery
from gpuyard.executors.engine import logs, objects, streams, task
from gpuyard.executors.engine.group import ContainerGroup, EngineContainer
from gpuyard.executors.engine.plan import EnginePlan
from gpuyard.executors.interface import Foreground
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError, NotFound
from gpuyard.model.statuses import EVICTIONS
from gpuyard.system import shutdown

_PASSED_ON = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run(plan: EnginePlan, job: Foreground) -> int:
    """Run the containers and return their exit status. The keeper stops them if we are killed."""
    made: list[ContainerGroup] = []
    attached: list[Stream] = []

    def attach(group: ContainerGroup) -> None:
        made.append(group)
        # Attachment carries any bytes and a terminal, and logs carry on after a restart.
        if plan.stdin or plan.tty or _is_plain(group):
            attached.append(objects.attach(group, stdin=plan.stdin))

    job.start(lambda launch: task.start(plan, launch, attach))
    job.hand_over()
    group, name = made[0], job.folder.name
    _pass_signals_on(job, group)
    try:
        if attached:
            output = streams.frames(attached[0], tty=group.main.tty)
            streams.relay(
                group.api,
                group.main.path,
                attached[0],
                output,
                stdin=plan.stdin,
                has_tty=group.main.tty,
            )
        if not (attached and _is_plain(group)):
            _print_logs(job, group.members, datetime.now(UTC) if attached else None)
        end = job.wait()
    except NotFound:
        raise CannotStart(f"{name} was removed while it ran") from None
    if end.exit_code is None:
        raise CannotStart(f"{name} has no exit status: {end.message}")
    is_plain_failure = len(group.members) == 1 and end.reason not in (*EVICTIONS, "out_of_memory")
    if end.state == "failed" and not is_plain_failure:
        job.tell(end.message)
    return end.exit_code


def _is_plain(group: ContainerGroup) -> bool:
    return not (group.pause or group.main.liveness) and group.main.restart == "no"


def _pass_signals_on(job: Foreground, group: ContainerGroup) -> None:
    """Relay this process's signals.

    A container's first process ignores those it does not handle.
    """
    interrupts = []

    def pass_on(number: int, _: object) -> None:
        with suppress(EngineError):
            group.api.call("POST", f"{group.main.path}/kill", {"signal": number})

    def stop(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            shutdown.note_sigterm()
        job.request_stop(None)

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:
            job.request_stop(0)
            return
        job.tell("interrupting; Ctrl-C again kills it")
        (pass_on if _is_plain(group) else stop)(number, None)

    handlers: dict[int, Callable[[int, object], None]] = dict.fromkeys(_PASSED_ON, pass_on)
    handlers |= dict.fromkeys((signal.SIGTERM, signal.SIGHUP), stop)
    for number, handler in (handlers | {signal.SIGINT: interrupt}).items():
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _print_logs(
    job: Foreground, members: Sequence[EngineContainer], since: datetime | None
) -> None:
    lasting = [member for member in members if member.role != "init"]

    def follow(member: EngineContainer) -> None:
        prefix = f"{member.name} | ".encode() if len(lasting) > 1 else b""
        within_line: set[int] = set()
        for batch in logs.read(job, LogQuery(follow=True, since=since, container=member.name)):
            for fd, data in batch:
                terminal.write([(fd, data if fd in within_line else prefix + data)])
                (within_line.discard if data.endswith(b"\n") else within_line.add)(fd)

    def follow_quietly(member: EngineContainer) -> None:
        with suppress(GpuyardError, OSError):  # The first reader reports it.
            follow(member)

    first = next(member for member in lasting if member.role == "main")
    others = [
        threading.Thread(target=follow_quietly, args=(member,), daemon=True)
        for member in lasting
        if member is not first
    ]
    for thread in others:
        thread.start()
    for member in (*(each for each in members if each.role == "init"), first):
        follow(member)
    for thread in others:
        thread.join()
