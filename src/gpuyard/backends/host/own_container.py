"""The workload `self`, in Docker or Podman."""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from gpuyard.backends.interface import Unmanaged
from gpuyard.clients.engine.api import Api
from gpuyard.clients.engine.discovery import find_engine
from gpuyard.executors.commands import Command, Completed, LogQuery
from gpuyard.executors.engine import mirror, own_container
from gpuyard.executors.engine.exec import in_container
from gpuyard.executors.engine.group import EngineContainer
from gpuyard.executors.engine.streams import LogReader
from gpuyard.model import checks
from gpuyard.model.names import SELF
from gpuyard.model.secrets import masked
from gpuyard.model.statuses import ContainerStatus, Status
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name


class OwnContainerHandle(Unmanaged):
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

    def logs(self, query: LogQuery) -> Iterator[bytes]:
        reader = LogReader(
            self._api,
            self._member(query.container),
            tail=query.tail,
            since=query.since_epoch_seconds,
            timestamps=query.timestamps,
        )
        batches = reader.read(follow=query.follow, resumable=False)
        return (b"".join(data for _, data in batch) for batch in batches)

    def exec(self, command: Command) -> Completed:
        return in_container(self._api, self._member(command.container), command)

    def inspect(self) -> dict[str, Any]:
        taken = mirror.mirror_of(self._ctx.settings, self._engine, self._found)
        fields = "runtime", "env", "mounts", "devices", "groups"
        found = {
            "status": msgspec.to_builtins(self.status()),
            "engine": {"main": self._found},
            "inherited": {field: getattr(taken, field) for field in fields},
            "state_folder_on_host": taken.paths.on_host(self._ctx.folder.root),
        }
        return {"workload": None, **masked(found), "withheld": taken.withheld}
