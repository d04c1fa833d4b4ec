"""Starting a plan as a child process."""

import errno
import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

from msgspec import Struct

from gpuyard.access.edits import laid_over
from gpuyard.executors.process import programs
from gpuyard.executors.process.plan import SCRIPT_FD, Caller, LocalPlan
from gpuyard.model.errors import CannotStart, GpuyardError, quote
from gpuyard.system import libc
from gpuyard.system.failures import decode_failure, encode_failure
from gpuyard.system.procfs import WORKLOAD_VARIABLE

# Above the descriptors that shell scripts redirect by number.
_LOWEST_HELD_FD = 100


class Launch(Struct, frozen=True, kw_only=True):
    plan: LocalPlan
    caller: Caller
    workload_id: str
    # Left open in the workload, so that its booking outlives whoever started it.
    held_fds: Sequence[int]
    # Where a detached workload writes. None keeps the caller's terminal, group and signals.
    log_fd: int | None
    blocked_signals: Iterable[int] = ()
    # A simulated host's CPUs and NUMA nodes need not exist here.
    is_simulated: bool = False


def start(launch: Launch, before_exec: Callable[[], None]) -> int:
    """Give the pid once the command runs. `before_exec` is called in the child."""
    errors, report = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _become(launch, before_exec)
        except BaseException as error:  # noqa: BLE001 - a forked child must never return
            os.write(report, encode_failure(_explain(error, launch)))
        finally:
            os._exit(125)
    os.close(report)
    with open(errors, "rb") as pipe:
        message = pipe.read()
    if message:
        os.waitpid(pid, 0)
        raise decode_failure(message)
    return pid


def _explain(error: BaseException, launch: Launch) -> GpuyardError:
    plan = launch.plan
    if isinstance(error, GpuyardError):
        return error
    if not isinstance(error, OSError):
        return CannotStart(f"{quote(plan.command[0])} did not start: {error!r}")
    # The program or its interpreter may have gone while the job waited.
    try:
        search_path = os.get_exec_path(launch.caller.env | plan.env)
        programs.check(plan.command, plan.working_dir, search_path)
    except CannotStart as cause:
        return cause
    return programs.failure(plan.command[0], error)


def _become(launch: Launch, before_exec: Callable[[], None]) -> NoReturn:
    plan = launch.plan
    if launch.log_fd is not None:
        os.setsid()
        os.dup2(launch.log_fd, 1)
        os.dup2(launch.log_fd, 2)
    try:
        os.chdir(plan.working_dir)
    except OSError as error:
        raise CannotStart(f"cannot enter {quote(plan.working_dir)}: {error.strerror}") from None
    before_exec()
    for fd in launch.held_fds:
        _hold(fd)
    if launch.log_fd is not None:
        _inherit_from(launch.caller)
    if launch.log_fd is not None or launch.caller.was_pinned:
        with suppress(OSError):
            os.sched_setaffinity(0, launch.caller.cpus)
    if launch.caller.was_memory_bound:
        libc.unbind_memory()
    if plan.script:
        os.dup2(os.memfd_create("script"), SCRIPT_FD)
        os.pwrite(SCRIPT_FD, os.fsencode(plan.script), 0)
    for name, limits in plan.ulimits.items():
        try:
            resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), limits)
        except (OSError, ValueError):
            raise CannotStart(f"the ulimit {name} is more than you may have", "Lower it.") from None
    _pin(launch)
    _restore_signals(launch)
    env = laid_over(launch.caller.env, plan.env, plan.unset) | {
        WORKLOAD_VARIABLE: launch.workload_id
    }
    try:
        os.execvpe(plan.command[0], plan.command, env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no "#!" line, which shells and execvp(3) hand to sh.
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *plan.command], env)


def _hold(fd: int) -> None:
    try:
        fcntl.fcntl(fd, fcntl.F_DUPFD, _LOWEST_HELD_FD)
    except OSError:
        os.set_inheritable(fd, True)


def _inherit_from(caller: Caller) -> None:
    """As far as the helper's own limits allow: it may have been started from another login."""
    os.umask(caller.umask)
    for name, soft in caller.soft_limits.items():
        limit = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(limit)[1]
        fits = hard == resource.RLIM_INFINITY or 0 <= soft <= hard
        resource.setrlimit(limit, (soft if fits else hard, hard))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, caller.niceness)


def _pin(launch: Launch) -> None:
    if launch.plan.cpus:
        try:
            os.sched_setaffinity(0, launch.plan.cpus)
        except OSError:
            if not launch.is_simulated:
                raise CannotStart(
                    "none of the CPUs near the granted devices may be used from this login",
                    "Run without --pin-cpus.",
                ) from None
    nodes = launch.plan.memory_nodes
    if nodes and not libc.bind_memory(nodes) and not launch.is_simulated:
        raise CannotStart(
            "the memory near the granted devices may not be chosen from this login",
            "Run without --bind-memory.",
        )


def _restore_signals(launch: Launch) -> None:
    """Undo Python's handlers. In the foreground, what nohup or a shell ignored stays ignored."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        inherited = launch.log_fd is None and number not in (signal.SIGPIPE, signal.SIGXFSZ)
        if not (inherited and signal.getsignal(number) == signal.SIG_IGN):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, launch.blocked_signals)
