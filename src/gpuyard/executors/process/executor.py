"""The executor that runs a workload as a process on this host."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from gpuyard.access.edits import Edits
from gpuyard.access.shares import with_libraries
from gpuyard.executors.caller import Caller
from gpuyard.executors.interface import (
    Executor,
    Foreground,
    Granted,
    Handle,
    JobSpec,
    JobView,
    Launch,
    Recovery,
    Streams,
    Task,
)
from gpuyard.executors.process import plan as plans
from gpuyard.executors.process import programs
from gpuyard.executors.process.plan import Output, ProcessPlan
from gpuyard.executors.process.task import HAS_GUESTS
from gpuyard.hardware.vendors import vendors_of
from gpuyard.model.containers import Container
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.statuses import Observation
from gpuyard.model.units import parse_bytes
from gpuyard.model.workloads import Workload
from gpuyard.system import procfs
from gpuyard.system.failures import state_errors

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed, LogQuery


class ProcessExecutor(Executor):
    def prepare(self, workload: Workload, caller: Caller, streams: Streams) -> JobSpec:
        output = Output(
            detached=streams.detached,
            log_bytes=parse_bytes(self.settings.log_size, "log_size"),
            path=streams.output and os.path.join(caller.working_dir, streams.output),
        )
        # With -dit, as typed for Docker, stdin is the terminal, and nobody means to store that.
        stores_stdin = streams.detached and streams.stdin and not os.isatty(0)
        spec = JobSpec(workload, caller, msgspec.to_builtins(output), self.name, stores_stdin)
        plans.check(spec, streams)
        return spec

    def place_of(self, spec: JobSpec) -> str:
        return plans.with_edits(spec, Edits(env={})).working_dir

    def detached(self, spec: JobSpec) -> JobSpec:
        return replace(spec, target={**(spec.target or {}), "detached": True})

    def plan(self, spec: JobSpec, granted: Granted) -> ProcessPlan:
        return plans.plan(spec, granted, vendors_of(self.settings.vendors))

    def start(self, plan: ProcessPlan, launch: Launch) -> Observation:
        from gpuyard.executors.process import detached

        detached.start(plan, launch)
        return Observation("running")

    def attach(self, plan: ProcessPlan, job: Foreground) -> int:
        from gpuyard.executors.process import job_control

        return job_control.run(plan, job)

    def recover(self, known: Recovery) -> Task:
        from gpuyard.executors.process.detached import DetachedTask

        return DetachedTask(known)

    def alive(self, job_id: str, handle: Handle) -> bool | None:
        states = {each.liveness() for each in (handle.main, *handle.parents) if each}
        if "alive" in states or procfs.processes_of(job_id, handle.main):
            return True
        return None if "unknown" in states else False

    def logs(self, job: JobView, query: "LogQuery") -> Iterator[bytes]:
        query.refuse_times("a local job's log has no times")
        if not job.is_detached:
            raise GpuyardError(
                f"{job.folder.name} has no log: in the foreground, output goes to the terminal",
                "Start it with --detach to keep one.",
            )
        return _log(job, query)

    def exec(self, job: JobView, command: "Command") -> "Completed":
        """Run it with the job's devices and, where they were kept, its environment and folder."""
        import subprocess

        state = (job.observe() or Observation("stopped")).state
        if state not in ("starting", "running"):  # The command runs before its record says so.
            raise GpuyardError(f"{job.folder.name} is {state}, not running")
        if command.user:
            raise InvalidField("user", "the local backend cannot honour this", "Leave it out.")
        with state_errors(job.folder.shown_path):
            job.folder.write(HAS_GUESTS, b"")
        spec, granted = job.spec(), job.granted()
        planned = self.plan(spec or _own_spec(granted), granted)
        env = planned.whole_env | dict(command.env)
        share = planned.share
        env |= with_libraries(env, share.variables(in_container=False) if share else {})
        is_piped = not command.on_terminal
        try:
            result = subprocess.run(
                command.words,
                env=env,
                cwd=command.working_dir or planned.working_dir,
                input=command.input or b"" if is_piped else None,
                capture_output=is_piped,
                check=False,
            )
        except OSError as error:
            if error.filename != command.words[0]:
                raise GpuyardError(f"cannot enter {error.filename}: {error.strerror}") from None
            raise programs.failure(command.words[0], error) from None
        if result.returncode < 0:
            result.returncode = 128 - result.returncode
        return result


def _own_spec(granted: Granted) -> JobSpec:
    """Stand in for the spec of a job in the foreground, which is not stored."""
    name = next((grant.container for grant in granted.grants or ()), "main")
    workload = Workload(containers=[Container(name=name, command=["true"])])
    return JobSpec(workload, Caller.current().without_parents_choices(), {"detached": False})


def _log(job: JobView, query: "LogQuery") -> Iterator[bytes]:
    """Yield the current attempt's log and, when following, those of the attempts after it."""
    from gpuyard.executors import log_files

    seen, tail = job.observe(), query.tail
    if seen is None:
        return
    attempt = query.first_attempt or log_files.attempt_to_show(seen)

    def may_grow() -> bool:
        now = job.observe() if query.follow else None
        return bool(now and not now.ended and now.attempt == attempt)

    while True:
        yield from log_files.read(job.folder, attempt, tail, may_grow)
        if not (query.follow and (now := job.observe()) and now.attempt > attempt):
            return
        attempt, tail = attempt + 1, None
