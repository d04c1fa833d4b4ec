"""What the local backend would run, and what it must refuse."""

import os
import re
import resource
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.edits import RESERVED_VARIABLES, Edits, refuse_variables
from gpuyard.access.inheritance import (
    MEMORY_NODES_VARIABLE,
    UNPINNED_VARIABLE,
    without_parents_choices,
)
from gpuyard.access.shares import Share, with_libraries
from gpuyard.executors.process import programs
from gpuyard.model.errors import CannotStart, InvalidField, quote
from gpuyard.model.parts import parse_ulimit
from gpuyard.model.units import format_ranges, parse_ranges
from gpuyard.model.workloads import Workload, changed_fields

_CARRIED_LIMITS = ("NOFILE", "MEMLOCK", "STACK", "CORE", "NPROC", "AS", "CPU", "FSIZE")
_HONOURED = (
    *("name", "namespace", "containers", "labels", "annotations", "priority", "grace_seconds"),
    *("host_network", "host_ipc", "share_pid", "time_limit"),
    *("command", "args", "script", "working_dir", "env", "pass_env", "gpus", "ulimits"),
)
# An inline script is an open file in memory, just below the lifeline.
SCRIPT_FD = 99
_CPU_RANGES = r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*"


class Caller(Struct, frozen=True, kw_only=True):
    """What a child of the submitting process would inherit, kept for a job that starts later."""

    env: dict[str, str]
    working_dir: str
    umask: int
    soft_limits: dict[str, int]
    cpus: tuple[int, ...]
    niceness: int
    # It runs in a job with --pin-cpus or --bind-memory, which a new job has to undo.
    was_pinned: bool = False
    was_memory_bound: bool = False

    @classmethod
    def current(cls, env: Mapping[str, str] | None = None) -> "Caller":
        try:
            working_dir = os.getcwd()
        except FileNotFoundError:
            raise CannotStart("the current folder no longer exists", "Change to one.") from None
        return cls(
            env=dict(os.environ if env is None else env),
            working_dir=working_dir,
            umask=_umask(),
            soft_limits={
                name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
                for name in _CARRIED_LIMITS
            },
            cpus=tuple(sorted(os.sched_getaffinity(0))),
            niceness=os.getpriority(os.PRIO_PROCESS, 0),
        )

    def without_parents_choices(self) -> "Caller":
        """The caller as it would be if gpuyard had chosen nothing for the job that it runs in."""
        unpinned = self.env.get(UNPINNED_VARIABLE, "")
        was_pinned = bool(re.fullmatch(_CPU_RANGES, unpinned))
        return replace(
            self,
            env=without_parents_choices(self.env),
            cpus=tuple(parse_ranges(unpinned)) if was_pinned else self.cpus,
            was_pinned=was_pinned,
            was_memory_bound=MEMORY_NODES_VARIABLE in self.env,
        )


def _umask() -> int:
    # os.umask can only read it by changing it, which other threads would see.
    with open("/proc/self/status", "rb") as status:
        return next((int(row.split()[1], 8) for row in status if row.startswith(b"Umask:")), 0o022)


class LocalPlan(Struct, frozen=True, kw_only=True):
    """`env` is laid over the caller's, less `unset`. No `cpus` means the caller's own."""

    backend: str = "local"
    command: tuple[str, ...]
    working_dir: str
    env: dict[str, str]
    unset: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    memory_nodes: tuple[int, ...] = ()
    nics: tuple[str, ...] = ()
    script: str | None = None
    ulimits: dict[str, tuple[int, int]] = {}
    share: Share | None = None
    # Why the limiter will not hold the share: nothing if it will, None if none was planned.
    limiter_obstacle: str | None = None


def check(workload: Workload, caller: Caller) -> None:
    """Fail now, and not after hours in the queue."""
    _refuse_unsupported(workload)
    planned = plan(workload, caller, Edits(env={}))
    if not os.path.isdir(planned.working_dir):
        raise InvalidField(
            "containers[0].working_dir",
            f"{quote(planned.working_dir)} is not a folder",
            "Create it, or name another.",
        )
    programs.check(planned.command, planned.working_dir, os.get_exec_path(caller.env | planned.env))


def _refuse_unsupported(workload: Workload) -> None:
    """Fields are refused unless known to be honoured, so that a new one is never dropped."""
    container = workload.containers[0]
    given = [f"containers[0].{name}" for name in changed_fields(container) if name not in _HONOURED]
    given += [name for name in changed_fields(workload) if name not in _HONOURED]
    if len(workload.containers) > 1:
        given.append("containers[1]")
    if given:
        raise InvalidField(
            given[0],
            "the local backend cannot honour this",
            "Leave it out, or name an image: a local workload is one command, run once.",
        )
    try:
        refuse_variables(container, RESERVED_VARIABLES)
    except InvalidField as error:
        raise error.under("containers[0]") from None


def plan(workload: Workload, caller: Caller, edits: Edits) -> LocalPlan:
    container = workload.containers[0]
    env = edits.env_with(container.env)
    if edits.cpus:
        env[UNPINNED_VARIABLE] = format_ranges(caller.cpus)
    if edits.memory_nodes:
        env[MEMORY_NODES_VARIABLE] = format_ranges(edits.memory_nodes)
    # Launchers refuse two device variables that disagree, even if one is another vendor's.
    unset = RESERVED_VARIABLES.union(edits.unset).difference(env) if edits.env else ()
    working_dir = caller.working_dir
    if container.working_dir:
        working_dir = os.path.abspath(os.path.join(working_dir, container.working_dir))
        env = {"PWD": working_dir} | env
    if edits.share:
        env |= with_libraries(caller.env | env, edits.share.variables(in_container=False))
    return LocalPlan(
        share=edits.share,
        command=(*container.program(f"/proc/self/fd/{SCRIPT_FD}"), *container.args),
        working_dir=working_dir,
        env=env,
        unset=tuple(name for name in caller.env if name in unset),
        cpus=edits.cpus,
        memory_nodes=edits.memory_nodes,
        nics=edits.nics,
        script=container.script and container.script_text(),
        ulimits={name: parse_ulimit(name, text) for name, text in container.ulimits.items()},
    )


def limiter_obstacle(planned: LocalPlan, caller: Caller, share: Share) -> str:
    """Why the limiter will not load in its command, or nothing."""
    from gpuyard.access import loading

    search_path = os.pathsep.join(os.get_exec_path(caller.env | planned.env))
    command: Sequence[str] = planned.command
    if planned.script and command[0].endswith(f"/{SCRIPT_FD}"):
        command = planned.script.partition("\n")[0].removeprefix("#!").split()
    variables = tuple(share.variables(in_container=False))
    files = loading.Files(
        loading.open_on_host, search_path, planned.working_dir, variables, is_private=True
    )
    return loading.obstacle(command, files)
