"""Starting the user's keeper and supervisor, which outlive the login, and their log of failures.

Each holds a lifeline that is named after its role, its user and its session. Whoever finds that
lifeline free takes it, and hands it to a new process.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Literal, NoReturn

import msgspec

from gpuyard.access.shares import without_limits
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError, StartHindered
from gpuyard.model.text import printable, to_json
from gpuyard.node.context import NodeContext
from gpuyard.node.user_folder import HELPER_LOG, HOOKS, NEWS
from gpuyard.system import descriptors, session, shutdown
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import WORKLOAD_VARIABLE
from gpuyard.system.sysfs import list_names

# Each is a module of this package with `serve(ctx, lifeline)`.
Role = Literal["keeper", "supervisor"]
# An idle helper stays this long, so that a loop of short jobs does not start one for each.
LINGER_SECONDS = 2
_LOG_BYTES = 1 << 18
# Python's default. A command puts collections off, which only suits a process that ends soon.
_ALLOCATIONS_PER_COLLECTION = 700
_log_lock = threading.Lock()
_last_logged = [""]
_roles: set[Role] = set()


def ensure(ctx: NodeContext, role: Role) -> None:
    """Have this session's helper look for work, starting it if it is not running."""
    name, lifelines = ctx.helper_lifeline(role), ctx.ledger.lifelines
    if lifelines.wake(name):
        return
    with ctx.ledger.transaction():
        lifeline = take(ctx, role)
    if lifeline:
        start(ctx, role, lifeline)


def is_serving(role: Role) -> bool:
    """Whether this very process is that helper."""
    return role in _roles


def see_to_ends(ctx: NodeContext, *, is_task: bool = False) -> None:
    """Call the helpers that go on from a job's end: with its array, its dependants or its hook."""
    folder, lifelines = ctx.user_folder.path, ctx.ledger.lifelines
    if is_task or list_names(f"{folder}/{NEWS}"):
        for name in lifelines.named(f"supervisor-{ctx.uid}-"):
            lifelines.wake(name)
    if list_names(f"{folder}/{HOOKS}") and not shutdown.may_be_under_way():
        with suppress(GpuyardError):
            ensure(ctx, "keeper")


def serve_until_idle(
    ctx: NodeContext,
    role: Role,
    lifeline: Lifeline,
    serve: Callable[[Lifeline], bool],
    has_work: Callable[[], bool],
) -> None:
    """Call `serve` again and again. It says False once it has been idle for long enough."""
    while serve(lifeline) or (lifeline := _retaken(ctx, role, lifeline, has_work)).fd >= 0:
        pass


def _retaken(
    ctx: NodeContext, role: Role, lifeline: Lifeline, has_work: Callable[[], bool]
) -> Lifeline:
    """Let go, and only then look for work.

    Whoever finds the lifeline free starts another helper, and whoever found it held has already
    left their work where this look finds it.
    """
    lifeline.close()
    if not has_work():
        return lifeline
    with ctx.ledger.transaction():
        return take(ctx, role) or lifeline


def take(ctx: NodeContext, role: Role) -> Lifeline | None:
    """Take a helper's lifeline, or else wake whoever has it. Call inside a transaction."""
    name = ctx.helper_lifeline(role)
    with state_errors(ctx.folder.root):
        return None if ctx.ledger.lifelines.wake(name) else ctx.ledger.lifelines.hold(name)


def start(ctx: NodeContext, role: Role, lifeline: Lifeline) -> None:
    """Hand the lifeline to a new helper. This does not wait for it."""
    try:
        if role == "supervisor" and shutdown.may_be_under_way():
            return  # The shutdown has not seen it, so it would start the queue.
        if ctx.may_fork and threading.active_count() == 1:
            _fork(ctx, role, lifeline)
        else:
            spawn(ctx, role, lifeline.fd)
    except OSError as error:
        raise StartHindered(f"cannot start a {role}: {error.strerror}") from None
    finally:
        lifeline.close()


def _fork(ctx: NodeContext, role: Role, lifeline: Lifeline) -> None:
    from gpuyard.system import libc  # Most commands start no helper, and ctypes is slow to load.

    kept_fds = [ctx.user_folder.fd, lifeline.fd]
    if pid := os.fork():
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        return
    try:
        libc.set_process_name(f"yard-{role}")
        os.setsid()
        # Before the next fork, which would lose a SIGTERM that is pending.
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if os.fork() == 0:
            descriptors.close_all_but(kept_fds)
            _serve(ctx, role, lifeline)
    finally:
        os._exit(0)


def spawn(ctx: NodeContext, role: Role, lifeline_fd: int | None) -> None:
    """Start a helper in a fresh interpreter. Without a lifeline, it takes its own."""
    import subprocess

    from gpuyard.system import libc

    env = without_limits(os.environ)
    env.pop(WORKLOAD_VARIABLE, None)
    # As a file, so that it arrives whole even if we exit at once.
    with open(libc.memory_file("helper"), "r+b", buffering=0) as stdin:
        stdin.write(to_json([ctx.settings, lifeline_fd, ctx.session_key]))
        stdin.seek(0)
        starter = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, role],
            stdin=stdin,
            stdout=subprocess.PIPE if _is_in_a_job() else subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[] if lifeline_fd is None else [lifeline_fd],
            env=env,
            start_new_session=True,
        )
    if starter.stdout:
        starter.communicate()
    else:
        threading.Thread(target=starter.wait, daemon=True).start()


def _is_in_a_job() -> bool:
    """Whether a helper must have its name before we go on, or be ended as a job's leftover."""
    return WORKLOAD_VARIABLE in os.environ


def _serve(ctx: NodeContext, role: Role, lifeline: Lifeline) -> NoReturn:
    from gpuyard.system import libc

    try:
        libc.set_command_line(f"yard-{role}")
        descriptors.point_at_null((0, 1, 2))
        os.chdir("/")
        session.lift_soft_limits()
        # It serves many callers, so nothing that was chosen for the first may pass to the others.
        libc.unbind_memory()
        libc.use_one_heap()
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        ctx.may_fork = False
        _roles.add(role)
        import_module(f"gpuyard.backends.host.{role}").serve(ctx, lifeline)
        for thread in threading.enumerate():
            if not (thread.daemon or thread is threading.current_thread()):
                thread.join()
    except Exception as error:  # noqa: BLE001 - nobody else is left to tell
        log(ctx, f"the {role} has ended", error)
    finally:
        os._exit(0)


def log(ctx: NodeContext, what: str, error: BaseException) -> None:
    """Add a failure to the user's log, which `doctor` reads. A repeat of the last is left out."""
    is_expected = isinstance(error, GpuyardError)
    line = printable(f"{what}: {error.cause if isinstance(error, GpuyardError) else repr(error)}")
    with _log_lock, suppress(OSError):
        # A new file would keep whoever deletes the state folder from finishing.
        if line == _last_logged[0] or ctx.user_folder.is_deleted:
            return
        import logging.handlers

        path = f"{ctx.user_folder.path}/{HELPER_LOG}"
        handler = logging.handlers.RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=1)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        trace = None if is_expected else (type(error), error, error.__traceback__)
        handler.handle(logging.makeLogRecord({"msg": line, "exc_info": trace}))
        handler.close()
        _last_logged[0] = line


def _main(role: Role) -> None:
    import json

    from gpuyard.system import libc

    libc.set_process_name(f"yard-{role}")
    settings, lifeline_fd, session_key = json.load(sys.stdin)
    if lifeline_fd is not None and not os.fstat(lifeline_fd).st_nlink:
        return  # A program has deleted its state folder while we loaded, and we must not make it.
    ctx = NodeContext(msgspec.convert(settings, Settings), may_fork=True)
    if lifeline_fd is None:
        ensure(ctx, role)
    else:
        # It answers for the lifeline's session, even if its starter's has changed since, as it
        # does with an upgrade. Under another name it would find no waiter of its own, and end.
        ctx.session_key = session_key
        os.set_inheritable(lifeline_fd, False)
        start(ctx, role, Lifeline(lifeline_fd))


if __name__ == "__main__":
    _main("keeper" if sys.argv[1] == "keeper" else "supervisor")
