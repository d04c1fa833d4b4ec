"""Starting a plan through native/parent, which sets the job up and waits for a word to run it."""

import errno
import os
import resource
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NoReturn

from gpuyard.access.shares import NATIVE_FOLDER
from gpuyard.executors.interface import MayHaveStarted
from gpuyard.executors.process import programs
from gpuyard.executors.process.plan import ProcessPlan
from gpuyard.model.errors import CannotStart, GpuyardError, StartHindered, quote
from gpuyard.system import libc, session
from gpuyard.system.failures import PASSING_ERRORS
from gpuyard.system.procfs import ProcessId

PARENT = f"{NATIVE_FOLDER}/parent"
# A key and its value, as native/parent/spec.h reads them.
Word = tuple[str, object]
_UNLIMITED = 2**64 - 1
_FAILURES = {
    "cpus": (
        "none of the CPUs near the granted devices may be used from this login",
        "Run without --pin-cpus.",
    ),
    "memory_nodes": (
        "the memory near the granted devices may not be chosen from this login",
        "Run without --bind-memory.",
    ),
}


def spawn(
    plan: ProcessPlan,
    held_fds: Sequence[int],
    words: Iterable[Word],
    run_parent: Callable[[list[str], dict[str, str], list[int]], None],
    commit: Callable[[list[ProcessId]], None],
) -> None:
    """Return once the job's program runs.

    `run_parent` starts that program with a command, an environment and descriptors to inherit.
    `commit` gets the job's pid and those of its parents. If it raises, nothing of the job runs.
    """
    with ExitStack() as ours:
        try:
            control = _start(plan, held_fds, words, run_parent, ours)
        except OSError as error:
            _fail(plan, "start", error)
        answer = _read_line(control)
        if answer[:1] == ["ready"]:
            commit([ProcessId.of(int(pid)) for pid in answer[1:]])
            try:
                os.write(control, b"!")
                if not (answer := _read_line(control)):
                    return
            except OSError:
                return  # It was killed just now, which its keeper will find.
            except BaseException as interruption:
                raise MayHaveStarted from interruption
    if not answer:
        raise StartHindered(f"{quote(plan.command[0])} was killed before it could start")
    number = int(answer[2])
    _fail(plan, answer[1], OSError(number, os.strerror(number)))


def open_output(plan: ProcessPlan, flags: int = 0) -> int:
    """Open the user's own file for the job's output. What it holds already is kept."""
    path = plan.output.path or ""
    flags |= os.O_WRONLY | os.O_CREAT | os.O_APPEND
    try:
        return os.open(path, flags, 0o666 & ~plan.caller.umask)
    except OSError as error:
        raise StartHindered(f"cannot write to {quote(path)}: {error.strerror}") from None


def _start(
    plan: ProcessPlan,
    held_fds: Sequence[int],
    words: Iterable[Word],
    run_parent: Callable[[list[str], dict[str, str], list[int]], None],
    ours: ExitStack,
) -> int:
    """Start the parent, and return our end of the socket to the job's process."""
    with ExitStack() as theirs:
        control, other_end = libc.socket_pair()
        ours.callback(os.close, control)
        theirs.callback(os.close, other_end)

        def in_memory(data: bytes) -> int:
            theirs.callback(os.close, fd := libc.memory_file("gpuyard"))
            os.pwrite(fd, data, 0)
            return fd

        fds: list[tuple[str, int]] = [("control", other_end), *(("hold", fd) for fd in held_fds)]
        if plan.script:
            fds.append(("script", in_memory(os.fsencode(plan.script))))
        every = (*fds, *words, *_job_words(plan))
        spec = in_memory(os.fsencode("".join(f"{key}\0{value}\0" for key, value in every)))
        # The job's libraries, the limiter among them, are not for the parent.
        env = {name: value for name, value in plan.whole_env.items() if not name.startswith("LD_")}
        run_parent([PARENT, str(spec), plan.job_id], env, [spec, *(fd for _, fd in fds)])
    return control


def _job_words(plan: ProcessPlan) -> Iterator[Word]:
    caller, is_detached = plan.caller, plan.output.detached
    yield from (("word", word) for word in plan.command)
    yield from (("env", f"{name}={value}") for name, value in plan.whole_env.items())
    yield "working_dir", plan.working_dir
    yield "simulated", int(plan.is_simulated)
    yield "unbind_memory", int(caller.was_memory_bound)
    yield from (("cpu", cpu) for cpu in plan.cpus)
    yield from (("memory_node", node) for node in plan.memory_nodes)
    if is_detached or caller.was_pinned:
        yield from (("caller_cpu", cpu) for cpu in caller.cpus)
    if is_detached:
        yield from (("umask", caller.umask), ("niceness", caller.niceness))
        # A helper from another login may have lower hard limits, and cannot raise them.
        for name, (_, own_hard) in session.limits().items():
            hard = min(caller.hard_limits.get(name, own_hard) % 2**64, own_hard % 2**64)
            if name in caller.soft_limits:
                yield _limit(name, min(caller.soft_limits[name] % 2**64, hard), hard)
    yield from (_limit(name.upper(), *limits) for name, limits in plan.ulimits.items())
    # Python ignores these two. In the foreground, what nohup or a shell ignored stays ignored.
    reset = range(1, signal.NSIG) if is_detached else (signal.SIGPIPE, signal.SIGXFSZ)
    yield from (("reset_signal", int(number)) for number in reset)


def _limit(name: str, soft: int, hard: int) -> Word:
    number = getattr(resource, f"RLIMIT_{name}")
    return "limit", f"{number} {soft & _UNLIMITED} {hard & _UNLIMITED} limit_{name.lower()}"


def _read_line(fd: int) -> list[str]:
    """Read the words of the one short line that the job's process has sent, if it has sent one."""
    try:
        return os.read(fd, 256).decode().split()
    except ConnectionError:
        return []


def _fail(plan: ProcessPlan, step: str, error: OSError) -> NoReturn:
    raise _explain(plan, step, error) from None


def _explain(plan: ProcessPlan, step: str, error: OSError) -> GpuyardError:
    program, reason = quote(plan.command[0]), error.strerror
    if step in _FAILURES:
        return CannotStart(*_FAILURES[step])
    if step.startswith("limit_"):
        name = step.removeprefix("limit_")
        return CannotStart(f"the ulimit {name} is more than you may have", "Lower it.")
    if step == "working_dir":  # A network file system may be back in a moment.
        return StartHindered(f"cannot enter {quote(plan.working_dir)}: {reason}")
    if step == "program":
        # It or its interpreter may have gone while the job waited.
        try:
            programs.check(plan.command, plan.working_dir, plan.search_path)
        except CannotStart as cause:
            return cause
        return programs.failure(plan.command[0], error)
    if error.errno == errno.ENOENT:
        return StartHindered(f"{PARENT} is missing", "Install gpuyard again.")
    kind = StartHindered if error.errno in PASSING_ERRORS else CannotStart
    return kind(f"cannot start {program}: {reason}")
