"""The executor that runs a workload as containers in Docker or Podman."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from gpuyard.clients.engine.api import BRIEF_PING_SECONDS, Api, filters, unless_refused
from gpuyard.clients.engine.discovery import candidates
from gpuyard.executors.caller import Caller
from gpuyard.executors.engine import images, objects, prepare, task
from gpuyard.executors.engine.group import ID_LABEL, LASTING_LABEL, ContainerGroup, load_group
from gpuyard.executors.engine.plan import EnginePlan
from gpuyard.executors.folder import JobFolder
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
from gpuyard.model.containers import OnProgress
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.statuses import Observation
from gpuyard.model.workloads import Workload

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed, LogQuery


class EngineExecutor(Executor):
    runs_containers = True

    def prepare(self, workload: Workload, caller: Caller, streams: Streams) -> JobSpec:
        if streams.output:
            remedy = "Leave it out, and run: gpuyard logs -f NAME > FILE"
            raise InvalidField("output", "an engine keeps its containers' logs itself", remedy)
        return prepare.spec_for(self.name, self.settings, self.env, workload, caller, streams)

    def place_of(self, spec: JobSpec) -> str:
        return prepare.target_of(spec).engine.address

    def detached(self, spec: JobSpec) -> JobSpec:
        return replace(spec, target={**(spec.target or {}), "stdin": False})

    def image_env(
        self, spec: JobSpec, pull: OnProgress | None, before_pull: Callable[[], object]
    ) -> dict[str, dict[str, str]]:
        found, api = prepare.images_here(spec), Api(self.place_of(spec))
        if pull and (missing := prepare.images_to_pull(spec, found)):
            before_pull()
            found |= {x: images.pull(api, x, self.settings, os.environ, pull) for x in missing}
        return found

    def plan(self, spec: JobSpec, granted: Granted) -> EnginePlan:
        return prepare.plan_for(spec, granted)

    def start(self, plan: EnginePlan, launch: Launch) -> Observation:
        return task.start(plan, launch)

    def attach(self, plan: EnginePlan, job: Foreground) -> int:
        from gpuyard.executors.engine import attach

        return (attach.run(plan, job) & 0xFF) << 8

    def recover(self, known: Recovery) -> Task:
        return task.EngineTask(known)

    def alive(self, job_id: str, handle: Handle) -> bool | None:
        # Any member can write the ledger, so only an engine that this user would use is asked.
        with suppress(GpuyardError):
            own = {address: address for address in candidates("auto", os.environ)}
            if self.settings.mirror:
                from gpuyard.executors.engine.mirror import addresses_by_hosts

                own = addresses_by_hosts(self.settings, list(own))
            if address := own.get(handle.engine or ""):
                (api := Api(address)).ping(BRIEF_PING_SECONDS)
                query = {"all": 1, **filters(label=[f"{ID_LABEL}={job_id}"])}
                return any(
                    each["State"] not in ("exited", "dead") or LASTING_LABEL in each["Labels"]
                    for each in api.call("GET", "/containers/json", query) or ()
                    if each["Id"] in handle.containers
                )
        return None

    def check(self, folder: JobFolder) -> None:
        if group := load_group(folder):
            group.api.ping()

    def logs(self, job: JobView, query: "LogQuery") -> Iterator[bytes]:
        from gpuyard.executors.engine import logs

        return logs.across_attempts(job, query)

    def save_log(self, folder: JobFolder, attempt: int) -> None:
        from gpuyard.executors.engine import logs

        logs.copy_out(folder, attempt)

    def exec(self, job: JobView, command: "Command") -> "Completed":
        from gpuyard.executors.engine import exec

        return exec.in_job(job, command)

    def inspect(self, folder: JobFolder) -> dict[str, Any]:
        found = {}
        if group := load_group(folder):
            for member in (each for each in group.everyone if each.id):
                with unless_refused():
                    found[member.name] = group.api.call("GET", f"{member.path}/json")
        return found

    def remove(self, leftovers: bytes) -> None:
        group = msgspec.json.decode(leftovers, type=ContainerGroup)
        group.api.ping(BRIEF_PING_SECONDS)
        objects.remove(group)
