"""What the process executor would run, and what it must refuse."""

import math
import os
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access.edits import RESERVED_VARIABLES, Edits, edits_for, laid_over, refuse_variables
from gpuyard.access.inheritance import MEMORY_NODES_VARIABLE, UNPINNED_VARIABLE
from gpuyard.access.shares import LOADER_SEPARATORS, Share, with_libraries
from gpuyard.executors.caller import Caller
from gpuyard.executors.interface import Granted, JobSpec, Streams
from gpuyard.executors.process import programs
from gpuyard.hardware.vendors import Vendors
from gpuyard.model.containers import parse_restart
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.parts import parse_millicores, parse_ulimit
from gpuyard.model.requests import NO_GPUS
from gpuyard.model.units import GIB, format_ranges
from gpuyard.model.workloads import QUEUE_FIELDS, Workload, changed_fields

_HONOURED = (
    *QUEUE_FIELDS,
    *("name", "namespace", "containers", "labels", "annotations", "grace_seconds"),
    *("host_network", "host_ipc", "share_pid", "restart", "cpus", "memory"),
    *("command", "args", "script", "working_dir", "env", "pass_env", "gpus", "ulimits"),
)
# An inline script is an open file in memory. As in native/parent/spec.h.
SCRIPT_FD = 99
_SHOWN_FIELDS = (
    *("command", "working_dir", "env", "unset", "cpus", "memory_nodes", "nics", "script"),
    *("ulimits", "share", "limiter_obstacle"),
)


class Output(Struct, frozen=True, kw_only=True):
    """Where a job's output goes. It is a spec's `target`."""

    detached: bool = True
    log_bytes: int = GIB
    path: str | None = None


class ProcessPlan(Struct, frozen=True, kw_only=True):
    """`env` is laid over the caller's, less `unset`. No `cpus` means the caller's own."""

    container: str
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
    caller: Caller
    output: Output
    job_id: str = ""
    attempt: int = 1
    identity_env: dict[str, str] = {}
    # A simulated host's CPUs and NUMA nodes need not exist here.
    is_simulated: bool = False

    @property
    def shares(self) -> dict[str, Share]:
        return {self.container: self.share} if self.share else {}

    @property
    def obstacles(self) -> dict[str, str]:
        return {} if self.limiter_obstacle is None else {self.container: self.limiter_obstacle}

    @property
    def whole_env(self) -> dict[str, str]:
        return laid_over(self.caller.env, self.env, self.unset) | self.identity_env

    @property
    def search_path(self) -> list[str]:
        return os.get_exec_path(self.caller.env | self.env)

    def describe(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in _SHOWN_FIELDS}


def check(spec: JobSpec, streams: Streams) -> None:
    """Refuse now what would otherwise fail after hours in the queue."""
    _refuse_unsupported(spec.workload, streams)
    planned = with_edits(spec, Edits(env={}))
    if not os.path.isdir(planned.working_dir):
        raise InvalidField(
            "containers[0].working_dir",
            f"{quote(planned.working_dir)} is not a folder",
            "Create it, or name another.",
        )
    programs.check(planned.command, planned.working_dir, planned.search_path)
    if streams.detached and not spec.stores_stdin and programs.reads_stdin(planned.command):
        raise InvalidField(
            "containers[0].command",
            f"{quote(planned.command[0])} reads its script from stdin, and a detached job has none",
            "Name a script, or pipe one in and add -i.",
        )
    if planned.output.path is not None:
        _check_output(planned.output.path, is_detached=streams.detached)


def _check_output(path: str, *, is_detached: bool) -> None:
    existing = path if os.path.exists(path) else os.path.join(os.path.dirname(path), "")
    if os.path.isdir(path) or not os.access(existing, os.W_OK):
        remedy = "Name a file in a folder that exists and that you may write to."
        raise InvalidField("output", f"{quote(path)} cannot be written", remedy)
    # The job's parent must never wait for a reader, since it also stores the exit status.
    if is_detached and existing == path != os.devnull and not os.path.isfile(path):
        remedy = "Name a file, or pipe `gpuyard logs --follow`."
        raise InvalidField("output", f"{quote(path)} is a pipe or a device", remedy)


def _refuse_unsupported(workload: Workload, streams: Streams) -> None:
    """Refuse each field that is not known to be honoured, so that a new one is never dropped."""
    container = workload.containers[0]
    given = [f"containers[0].{name}" for name in changed_fields(container) if name not in _HONOURED]
    given += [name for name in changed_fields(workload) if name not in _HONOURED]
    if len(workload.containers) > 1:
        given.append("containers[1]")
    if given:
        raise InvalidField(
            given[0],
            "the local backend cannot honour this",
            "Leave it out, or name an image: a local workload is one command.",
        )
    if parse_restart(container.restart or workload.restart)[0] != "no" and not streams.detached:
        raise InvalidField("restart", "a local job restarts only when detached", "Add --detach.")
    try:
        refuse_variables(container, RESERVED_VARIABLES)
    except InvalidField as error:
        raise error.under("containers[0]") from None


def plan(spec: JobSpec, granted: Granted, vendors: Vendors) -> ProcessPlan:
    container, edits = spec.workload.main, Edits(env={})
    if granted.grants is not None:
        gpus, form = container.gpus or NO_GPUS, granted.device_variables
        edits = edits_for(granted.grants, gpus, granted.inventory, vendors, form)
        edits = replace(edits, env=edits.env | granted.env)
    share, obstacle = granted.shares.get(container.name), None
    if share and not (obstacle := share.host_obstacle(LOADER_SEPARATORS)):
        # Even if the command itself cannot load the limiter, what it starts may.
        obstacle = _program_obstacle(with_edits(spec, edits), share)
        edits = replace(edits, share=share)
    planned = with_edits(spec, edits)
    if granted.task and (path := planned.output.path):
        from gpuyard.model.arrays import output_of

        output = replace(planned.output, path=output_of(path, granted.task.id))
        planned = replace(planned, output=output)
    return replace(
        planned,
        identity_env=granted.identity_env,
        limiter_obstacle=obstacle,
        job_id=granted.id,
        attempt=granted.attempt,
        is_simulated=granted.inventory.simulated,
    )


def with_edits(spec: JobSpec, edits: Edits) -> ProcessPlan:
    container, caller = spec.workload.main, spec.caller
    output = msgspec.convert(spec.target or {}, Output)
    env = edits.env_with(container.env)
    if edits.cpus:
        env[UNPINNED_VARIABLE] = format_ranges(caller.cpus)
    if edits.memory_nodes:
        env[MEMORY_NODES_VARIABLE] = format_ranges(edits.memory_nodes)
    # Python would hold its output back until it exits, and lose it if it is stopped.
    if (output.detached or output.path) and "PYTHONUNBUFFERED" not in caller.env:
        env.setdefault("PYTHONUNBUFFERED", "1")
    # Or OpenMP, and with it PyTorch and NumPy, would start a thread for each CPU of the host.
    if container.cpus and "OMP_NUM_THREADS" not in caller.env:
        env.setdefault("OMP_NUM_THREADS", str(math.ceil(parse_millicores(container.cpus) / 1000)))
    # Launchers refuse two device variables that disagree, even if one is another vendor's.
    unset = RESERVED_VARIABLES.union(edits.unset).difference(env) if edits.env else ()
    working_dir = caller.working_dir
    if container.working_dir:
        working_dir = os.path.abspath(os.path.join(working_dir, container.working_dir))
        env = {"PWD": working_dir} | env
    if edits.share:
        env |= with_libraries(caller.env | env, edits.share.variables(in_container=False))
    return ProcessPlan(
        container=container.name,
        command=(*container.program(f"/proc/self/fd/{SCRIPT_FD}"), *container.args),
        working_dir=working_dir,
        env=env,
        unset=tuple(name for name in caller.env if name in unset),
        cpus=edits.cpus,
        memory_nodes=edits.memory_nodes,
        nics=edits.nics,
        script=container.script and container.script_text(),
        ulimits={name: parse_ulimit(name, text) for name, text in container.ulimits.items()},
        share=edits.share,
        caller=caller,
        output=output,
    )


def _program_obstacle(planned: ProcessPlan, share: Share) -> str:
    """Say why the limiter will not load in the plan's command, or return nothing."""
    from gpuyard.access import loading

    variables = tuple(share.variables(in_container=False))
    search_path = os.pathsep.join(planned.search_path)
    files = loading.Files(
        loading.open_on_host, search_path, planned.working_dir, variables, is_private=True
    )
    return loading.obstacle(planned.command, files)
