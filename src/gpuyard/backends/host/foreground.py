"""`gpuyard run` in the foreground: it stands in for the command before the shell.

Client, keeper and command share the shell's process group and terminal. The client passes on
the signals meant for it alone, stops when the command stops, and ends as the command ended.
"""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from gpuyard.backends.host import daemon
from gpuyard.backends.host.job_store import Charge, WorkloadFiles
from gpuyard.backends.host.keeper import STATUS_UNKNOWN, Keeper
from gpuyard.backends.host.records import JobSpec
from gpuyard.backends.host.scheduler import wait_for_booking
from gpuyard.backends.host.submission import Submission, plan_for
from gpuyard.executors.process import signals
from gpuyard.executors.process.plan import LocalPlan
from gpuyard.hardware.detection import end_forkservers
from gpuyard.model.errors import CannotStart, StateError
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.placement.refusal import Refusal
from gpuyard.system import libc
from gpuyard.system.failures import decode_failure, encode_failure
from gpuyard.system.procfs import KEEPER_NAME

ENDED_WHILE_WAITING = "its `gpuyard run` ended before its turn came"
# The `si_code` of a signal that kill(2) sent.
_SI_USER = 0


def run(
    ctx: NodeContext,
    submission: Submission,
    *,
    no_wait: bool,
    on_queued: Callable[[Refusal], None],
    tell: Callable[[str], None],
) -> int:
    """Gives the command's wait status. It takes over the process's signals, for good."""
    record, spec = submission.record, submission.spec
    files = ctx.files.workload(record.entry.name)
    files.create(record, spec)
    try:
        booking = wait_for_booking(
            ctx, record.entry, submission.inventory, no_wait=no_wait, on_queued=on_queued
        )
    except KeyboardInterrupt:
        with suppress(StateError):
            files.finish(record, "stopped", None, ENDED_WHILE_WAITING)
        raise
    except BaseException:
        files.remove()
        raise
    charge = Charge(files, replace(record, entry=booking.entry), booking.lifeline)
    if record.backend != "local":
        from gpuyard.executors.engine import attach

        return (attach.run(ctx, charge, spec, booking.inventory, tell) & 0xFF) << 8
    plan = plan_for(ctx, charge.record, spec, booking.inventory)
    if plan.limiter_obstacle:
        tell(f"its share is booked but not enforced: {plan.limiter_obstacle}")

    end_forkservers()
    libc.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.HANDLED)
    answer, report = os.pipe()
    client = os.getpid()
    keeper = os.fork()
    if keeper == 0:
        _keep(ctx, charge, spec, plan, client, mask, report)
    os.close(report)
    _let_go([ctx.files.fd, *charge.fds, answer])
    _relay_until_exit(keeper, files, tell)
    with open(answer, "rb") as pipe:
        message = pipe.read()
    if message[:1].isdigit():
        wait_status, _, eviction = message.decode().partition(" ")
        if eviction:
            tell(eviction)
        return int(wait_status) or (shares.EVICTED_EXIT_CODE << 8 if eviction else 0)
    if message:
        raise decode_failure(message)
    return _take_over(ctx, charge, tell)


def _let_go(kept_fds: Iterable[int]) -> None:
    daemon.close_all_but(kept_fds)
    daemon.let_go_of((0, 1))


def _keep(
    ctx: NodeContext,
    charge: Charge,
    spec: JobSpec,
    plan: LocalPlan,
    client: int,
    mask: Iterable[int],
    report: int,
) -> NoReturn:
    try:
        libc.set_process_name(KEEPER_NAME)
        libc.set_command_line(f"{KEEPER_NAME} {charge.record.entry.id}")
        libc.signal_on_parent_death(signals.CLIENT_GONE)
        if os.getppid() == client:
            keeper = Keeper(ctx, charge, client)
            keeper.launch(spec, plan, mask)
            _let_go([ctx.files.fd, *charge.fds, report])
            daemon.let_go_of([2])
            keeper.watch()
            os.write(report, f"{keeper.wait_status or 0} {keeper.eviction}".encode())
    except CannotStart as error:
        os.write(report, encode_failure(error))
    finally:
        os._exit(0)


def _relay_until_exit(keeper: int, files: WorkloadFiles, tell: Callable[[str], None]) -> None:
    told = ""
    while not os.waitpid(keeper, os.WNOHANG)[0]:
        received = signal.sigwaitinfo(signals.HANDLED)
        number = received.si_signo
        if number in signals.RELAYED:
            _stop_as_by(signals.RELAYED[number], files)
        elif number in signals.RELAY_OF and received.si_pid != keeper:
            os.kill(keeper, signals.RELAY_OF[number])
        elif number == signal.SIGCHLD and received.si_code == _SI_USER:
            # The keeper has let go of the terminal, and sends this when it has something to say.
            with suppress(StateError):
                if (record := files.load()) and record.notice != told:
                    tell(told := record.notice)


def _stop_as_by(number: int, files: WorkloadFiles) -> None:
    # Raised before the look, so that a SIGCONT that comes after the look cancels it.
    signal.raise_signal(number)
    if _has_resumed(files):
        signal.sigtimedwait([number], 0)
        return
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _has_resumed(files: WorkloadFiles) -> bool:
    """The keeper's word of a stop stays queued while we are stopped, so it can be stale."""
    with suppress(StateError):
        if (record := files.load()) and (main := record.entry.holder.main):
            return not (found := main.stat()) or found.state in "RSD"
    return False


def _take_over(ctx: NodeContext, charge: Charge, tell: Callable[[str], None]) -> int:
    """The keeper was killed, which made its children ours."""
    record = charge.files.load()
    if record and record.state == "running":
        keeper = Keeper(ctx, replace(charge, record=record))
        keeper.take_over(as_client=True)
        keeper.watch()
        if keeper.eviction:
            tell(keeper.eviction)
        if keeper.wait_status is not None:
            return keeper.wait_status
    elif record and record.exit_code is not None:
        return record.exit_code << 8
    raise CannotStart(f"{charge.files.name} has ended, but {STATUS_UNKNOWN}")
