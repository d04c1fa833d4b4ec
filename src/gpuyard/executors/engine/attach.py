"""Containers in the foreground: their output, stdin, terminal, signals and exit status."""

import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host.handle import Handle
from gpuyard.backends.host.job_store import Charge
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.backends.host.stop import ask_keeper
from gpuyard.clients.engine.api import Stream
from gpuyard.executors import terminal
from gpuyard.executors.engine import logs, objects, streams
from gpuyard.executors.engine.group import ContainerGroup, EngineContainer
from gpuyard.executors.engine.prepare import target_of
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError, NotFound
from gpuyard.model.statuses import EVICTED
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.yard.containers.launching import launch
from gpuyard.yard.containers.starting import hand_over
from gpuyard.yard.job import Job

_PASSED_ON = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run(
    ctx: NodeContext,
    charge: Charge,
    spec: JobSpec,
    inventory: Inventory,
    tell: Callable[[str], None],
) -> int:
    """Gives the exit status. A keeper watches the containers, and stops them if we are killed."""
    target = target_of(spec)
    made: list[ContainerGroup] = []
    attached: list[Stream] = []

    def attach(group: ContainerGroup) -> None:
        made.append(group)
        # Attachment carries any bytes and a terminal, and logs carry on after a restart.
        if target.stdin or target.tty or _is_plain(group):
            attached.append(objects.attach(group, stdin=target.stdin))

    record = launch(ctx, charge, spec, inventory, was_accepted=False, before_start=attach)
    for note in shares.unexpected_notes(record.entry.grants or ()):
        tell(f"its share is booked but not enforced: {note}")
    hand_over(ctx, replace(charge, record=record))
    charge.files.unlock()
    charge.lifeline.close()

    group, job, handle = made[0], Job(ctx, record.entry.name), Handle(ctx, record.entry.name)
    _pass_signals_on(handle, record, group, tell)
    try:
        if attached:
            main = group.main
            streams.relay(
                group.api,
                main.path,
                attached[0],
                streams.frames(attached[0], tty=main.tty),
                stdin=target.stdin,
                has_tty=main.tty,
            )
        if not (attached and _is_plain(group)):
            _print_logs(handle, group.members, time.time() if attached else None)
        exit_code, status = job.wait(), job.status()
    except NotFound:
        raise CannotStart(f"{job.name} was removed while it ran") from None
    if record.remove_when_ended:
        job.remove()
    if exit_code is None:
        raise CannotStart(f"{job.name} has no exit status: {status.message}")
    if status.state == "failed" and (
        len(status.containers) > 1
        or status.containers[0].oom_killed
        or status.message.startswith(EVICTED)
    ):
        tell(status.message)
    return exit_code


def _is_plain(group: ContainerGroup) -> bool:
    return not (group.pause or group.main.liveness) and group.main.restart == "no"


def _pass_signals_on(
    handle: Handle, record: Record, group: ContainerGroup, tell: Callable[[str], None]
) -> None:
    """A container's first process ignores a signal that it has no handler for."""
    interrupts = []

    def pass_on(number: int, _: object) -> None:
        with suppress(EngineError):
            group.api.call("POST", f"{group.main.path}/kill", {"signal": number})

    def stop(number: int, _: object) -> None:
        ask_keeper(handle, record, "")

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:
            ask_keeper(handle, record, "0")
            return
        tell("interrupting; Ctrl-C again kills it")
        (pass_on if _is_plain(group) else stop)(number, None)

    handlers: dict[int, Callable[[int, object], None]] = dict.fromkeys(_PASSED_ON, pass_on)
    handlers |= dict.fromkeys((signal.SIGTERM, signal.SIGHUP), stop)
    for number, handler in (handlers | {signal.SIGINT: interrupt}).items():
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _print_logs(handle: Handle, members: Sequence[EngineContainer], since: float | None) -> None:
    lasting = [member for member in members if member.role != "init"]

    def follow(member: EngineContainer) -> None:
        prefix = f"{member.name} | ".encode() if len(lasting) > 1 else b""
        within_line: set[int] = set()
        for batch in logs.read_log(
            handle.files, handle.latest_record, member.name, follow=True, since=since
        ):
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
