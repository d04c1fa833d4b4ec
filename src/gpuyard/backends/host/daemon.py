"""Starting helper processes that outlive the login."""

import fcntl
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.access.shares import without_limits
from gpuyard.backends.host.job_store import Charge
from gpuyard.executors.process import signals
from gpuyard.ledger import claims
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.folder import state_errors
from gpuyard.ledger.ledger import View
from gpuyard.model.errors import CannotStart, GpuyardError, StateError
from gpuyard.model.statuses import State
from gpuyard.model.text import to_json
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import decode_failure, encode_failure
from gpuyard.system.procfs import KEEPER_NAME, WORKLOAD_VARIABLE

Ready = Callable[[], None]


def close_all_but(kept: Iterable[int]) -> None:
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with suppress(OSError):
            os.close(fd)


def let_go_of(standard_fds: Iterable[int]) -> None:
    """Point them at /dev/null, so that the other end of a pipe does not wait for us."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in standard_fds:
        os.dup2(null, fd)
    if null > 2:
        os.close(null)


def daemonize(name: str, kept_fds: Sequence[int], work: Callable[[Ready], None]) -> None:
    """Fork `work` into a session of its own. Returns when it is ready, or raises its failure."""
    from gpuyard.system import libc

    answer, report = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.HANDLED)
    try:
        pid = os.fork()
    except OSError as error:
        pid, failure = -1, CannotStart(f"cannot start a process: {error.strerror}")
    if pid == 0:
        try:
            libc.set_process_name(name)
            os.setsid()
            if os.fork() == 0:
                close_all_but([report, *kept_fds])
                let_go_of((0, 1, 2))
                os.chdir("/")
                # Replaced rather than closed, so that a later failure cannot hit another file.
                work(lambda: let_go_of([report]))
        except BaseException as error:  # noqa: BLE001 - a forked child must never return
            os.write(report, encode_failure(error))
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(report)
    with open(answer, "rb") as pipe:
        if pid < 0:
            raise failure
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        if message := pipe.read():
            raise decode_failure(message)


def fork_keeper(ctx: NodeContext, charge: Charge, work: Callable[[Ready], None]) -> None:
    from gpuyard.system import libc

    def keep(ready: Ready) -> None:
        libc.set_command_line(f"{KEEPER_NAME} {charge.record.entry.id}")
        for fd in charge.fds:
            os.set_inheritable(fd, False)
        work(ready)

    daemonize(KEEPER_NAME, [ctx.files.fd, *charge.fds], keep)


def release_charge(
    ctx: NodeContext, charge: Charge, state: State, exit_code: int | None, message: str
) -> None:
    """A keeper's last act."""
    record = charge.record
    if any(not grant.whole for grant in record.entry.grants or ()):
        with suppress(StateError):  # It may have been resized.
            record = replace(
                record, entry=ctx.ledger.read().entries.get(record.entry.id, record.entry)
            )

    def record_end() -> None:
        with suppress(StateError):  # The next command then finds it gone.
            charge.files.finish(record, state, exit_code, message)

    claims.withdraw(charge.lifeline.claim_fds)
    view = ctx.ledger.release(charge.record.entry.id, record_end)
    charge.files.unlock()
    charge.lifeline.close()
    with suppress(GpuyardError):
        shares.sweep(ctx)
    partitions.sweep(ctx)
    if view:
        with suppress(GpuyardError):
            revive_supervisor(ctx, view)


def spawn(
    ctx: NodeContext, role: str, kept_fds: Sequence[int], task: object = None, *, wait: bool = True
) -> None:
    """Have a fresh interpreter start the helper. With `wait`, returns when it is ready."""
    import subprocess

    message = to_json([ctx.settings, kept_fds, task])
    env = without_limits(os.environ)
    env.pop(WORKLOAD_VARIABLE, None)
    # As a file, so that it arrives whole even if we exit at once.
    with open(os.memfd_create("task"), "r+b", buffering=0) as stdin:
        stdin.write(message)
        stdin.seek(0)
        try:
            starter = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpuyard.yard.helper_main", role],
                stdin=stdin,
                stdout=subprocess.PIPE if wait else subprocess.DEVNULL,
                stderr=subprocess.PIPE if wait else subprocess.DEVNULL,
                pass_fds=kept_fds,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            raise CannotStart(f"cannot start {sys.executable}: {error.strerror}") from None
    if not wait:
        threading.Thread(target=starter.wait, daemon=True).start()
        return
    stdout, stderr = starter.communicate()
    if starter.returncode:
        raise decode_failure(stdout or stderr)


def take_supervisor_lock(ctx: NodeContext) -> int | None:
    """None if this user's supervisor is running."""
    with state_errors(ctx.files.shown_path):
        fd = os.open(f"{ctx.files.path}/active", os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def ensure_supervisor(ctx: NodeContext) -> None:
    """Call after its entries are in the ledger."""
    lock_fd = take_supervisor_lock(ctx)
    if lock_fd is None:
        ctx.ledger.lifelines.wake(ctx.supervisor_lifeline)
        return
    try:
        spawn(ctx, "supervisor", [lock_fd])
    finally:
        os.close(lock_fd)


def timed_bookings(ctx: NodeContext, view: View) -> list[Entry]:
    """The supervisor stays for these, to replace a keeper that is killed before their time."""
    return [e for e in view.bookings() if e.time_limit_seconds and e.owner_uid == ctx.uid]


def revive_supervisor(ctx: NodeContext, view: View) -> None:
    own = (e for e in view.entries.values() if e.holder.lifeline == ctx.supervisor_lifeline)
    if any(map(view.is_away, own)) or (
        timed_bookings(ctx, view) and not ctx.ledger.lifelines.is_held(ctx.supervisor_lifeline)
    ):
        ensure_supervisor(ctx)
