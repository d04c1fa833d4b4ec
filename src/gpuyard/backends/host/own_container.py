"""The workload `self`, in Docker or Podman."""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import msgspec

from gpuyard.backends.kubernetes import contexts
from gpuyard.clients.engine.api import Api
from gpuyard.clients.engine.discovery import find_engine
from gpuyard.executors.engine import mirror, own_container
from gpuyard.executors.engine.group import EngineContainer
from gpuyard.executors.engine.streams import LogReader
from gpuyard.model import checks
from gpuyard.model.errors import InvalidInput
from gpuyard.model.secrets import masked
from gpuyard.model.statuses import ContainerStatus, Status
from gpuyard.model.workloads import KUBERNETES
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name
from gpuyard.yard.job import Job
from gpuyard.yard.lookup import SELF
from gpuyard.yard.reaching import Command, Completed, in_member


def own_job(ctx: NodeContext, on: str | None) -> Job:
    where = on if on and on != "local" else ctx.settings.engine
    if where == KUBERNETES or (where == "auto" and "KUBERNETES_SERVICE_HOST" in os.environ):
        contexts.require_libraries()
        from gpuyard.backends.kubernetes.own_pod import OwnPodJob

        return OwnPodJob(ctx)
    return OwnContainerJob(ctx, where)


class Unmanaged(Job):
    """It can be looked into, but its life is not gpuyard's to change."""

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidInput(
            f"{SELF} is gpuyard's own container, which it does not manage",
            "Use get, logs, exec or inspect.",
        )

    wait = wait_until_running = resize = stop = remove = _refuse


class OwnContainerJob(Unmanaged):
    def __init__(self, ctx: NodeContext, wanted_engine: str) -> None:
        self.name, self._ctx = SELF, ctx
        self._engine = find_engine(wanted_engine, os.environ | ctx.engine_variables)
        self._api = Api(self._engine.address)
        self._found = own_container.find(self._api, ctx.settings.mirror_name)

    def _member(self, container: str | None = None) -> EngineContainer:
        found = self._found
        if container is not None:
            checks.check_choice(container, "container", ["main"])
        return EngineContainer(
            name="main",
            role="main",
            image=found["Config"]["Image"],
            engine_name=found["Name"].lstrip("/"),
            id=found["Id"],
            tty=bool(found["Config"].get("Tty")),
        )

    def status(self) -> Status:
        found, member = self._found, self._member()
        started_at = datetime.fromisoformat(found["State"]["StartedAt"])
        container = ContainerStatus(
            name=member.name,
            role=member.role,
            image=member.image,
            id=member.id,
            state="running",
            ready=True,
            restarts=found.get("RestartCount") or 0,
            started_at=started_at,
        )
        return Status(
            name=SELF,
            state="running",
            message=f"gpuyard's own container, {member.engine_name}",
            backend=self._engine.name,
            owner=user_name(self._ctx.uid),
            request="",
            restarts=container.restarts,
            containers=(container,),
            labels=found["Config"].get("Labels") or {},
            submitted_at=datetime.fromisoformat(found["Created"]),
            started_at=started_at,
        )

    def _log_chunks(
        self,
        follow: bool,
        tail: int | None,
        since: datetime | None,
        timestamps: bool,
        container: str | None,
    ) -> Iterator[bytes]:
        seconds = max(since.timestamp(), 0) if since else None
        member = self._member(container)
        reader = LogReader(self._api, member, tail=tail, since=seconds, timestamps=timestamps)
        batches = reader.read(follow=follow, resumable=False)
        return (b"".join(data for _, data in batch) for batch in batches)

    def _execute(self, command: Command) -> Completed:
        return in_member(self._api, self._member(command.container), command)

    def inspect(self) -> dict[str, Any]:
        mirror = mirror.mirror_of(self._ctx, self._engine, self._found)
        inherited = {
            x: getattr(mirror, x) for x in ("runtime", "env", "mounts", "devices", "groups")
        }
        found = {
            "status": msgspec.to_builtins(self.status()),
            "engine": {"main": self._found},
            "inherited": inherited,
            "state_folder_on_host": mirror.paths.on_host(self._ctx.folder.root),
        }
        return {"workload": None, **masked(found), "withheld": mirror.withheld}
