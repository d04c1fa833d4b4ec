"""A deployer is a `Yard`, held to one backend and to the workloads that were made this way."""

import json
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
from msgspec.structs import replace

from gpuyard.backends.kubernetes import contexts
from gpuyard.backends.kubernetes.naming import QUEUE_LABEL
from gpuyard.clients.engine.discovery import find_engine
from gpuyard.compat.gpustack import envs, settings
from gpuyard.compat.gpustack.deployer import statuses
from gpuyard.compat.gpustack.deployer.device_maps import DeviceMaps
from gpuyard.compat.gpustack.deployer.exec import (
    AsyncLogs,
    Logs,
    async_logs_of,
    exec_in,
    log_options,
    logs_of,
)
from gpuyard.compat.gpustack.deployer.names import own_name
from gpuyard.compat.gpustack.deployer.plans import WorkloadPlan
from gpuyard.compat.gpustack.deployer.resources import asks_for_slice
from gpuyard.compat.gpustack.deployer.statuses import WorkloadStatus
from gpuyard.compat.gpustack.deployer.streams import WorkloadExecStream
from gpuyard.compat.gpustack.deployer.translation import in_terms_of, marking_label, to_workload
from gpuyard.compat.gpustack.errors import UnsupportedError, translating_errors
from gpuyard.compat.gpustack.logging import logger
from gpuyard.compat.gpustack.records import checked
from gpuyard.inputs.settings import Settings
from gpuyard.model import checks
from gpuyard.model.errors import GpuyardError, InvalidField, NotFound
from gpuyard.model.names import DEFAULT_NAMESPACE
from gpuyard.model.statuses import Status
from gpuyard.model.workloads import KUBERNETES, Workload
from gpuyard.node.context import NodeContext
from gpuyard.yard.api import Yard
from gpuyard.yard.job import Job

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from gpuyard.clients.kube.objects import Node

Words = list[str]
Statuses = list[WorkloadStatus]
_TRUSTED_SECONDS = 60
# By deployer and the variables that lead to it: when it last answered.
_answered_at: dict[tuple[str | None, ...], float] = {}


class _Yard(Yard):
    """A `Yard` with settings and engine addresses that are not in gpuyard's own variables."""

    def __init__(self, given: Settings) -> None:
        super().__init__()
        self._ctx = NodeContext(given)
        self._ctx.engine_variables = settings.engine_variables()


class Deployer(DeviceMaps):
    """One backend's workloads.

    Whatever `async_mode` says, each call runs on its caller's thread.
    """

    name: ClassVar[str]

    @classmethod
    def is_supported(cls) -> bool:
        return not cls.obstacle()

    @classmethod
    def obstacle(cls) -> str:
        with translating_errors():
            given, env = settings.current(), os.environ | settings.engine_variables()
        chosen = envs.read("DEPLOY").lower() if envs.is_set("DEPLOY") else given.engine
        if chosen not in ("auto", cls.name):
            return f"the settings choose {chosen}"
        key = cls.name, *map(env.get, ("DOCKER_HOST", "CONTAINER_HOST", "KUBECONFIG"))
        if key not in _answered_at or time.monotonic() - _answered_at[key] > _TRUSTED_SECONDS:
            try:
                cls._probe(given)
            except GpuyardError as error:
                return error.cause
            _answered_at[key] = time.monotonic()
        return ""

    @classmethod
    def _probe(cls, given: Settings) -> None:
        find_engine(cls.name, os.environ | settings.engine_variables())

    @cached_property
    def pool(self) -> "ThreadPoolExecutor":
        """Threads for the caller's own use, until `close`."""
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(max(envs.read("DEPLOY_ASYNC_THREADS") or 0, 0) or None)

    def close(self) -> None:
        if pool := vars(self).pop("pool", None):
            pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settings(self, namespace: str | None) -> Settings:
        given = settings.current()
        return replace(given, namespace=namespace or given.namespace or DEFAULT_NAMESPACE)

    def _is_own(self, status: Status) -> bool:
        return marking_label() in status.labels

    def _find(self, name: str, namespace: str | None) -> tuple[Job, Status] | None:
        with suppress(NotFound):
            name = checks.check_name(own_name(name))
            job = _Yard(self._settings(namespace)).job(name, on=self.name)
            return job, job.status()
        return None

    def _own(self, name: str, namespace: str | None) -> tuple[Job, Status] | None:
        found = self._find(name, namespace)
        return found if found and self._is_own(found[1]) else None

    def _container(
        self, name: str, namespace: str | None, token: str | None
    ) -> tuple[Job, str | None]:
        if not (found := self._own(name, namespace)):
            raise NotFound(f"Workload {name} not found")
        job, status = found
        names = (x.name for x in status.containers if statuses.token_of(x, status) == token)
        return job, next(names, token or None)

    def create(self, workload: WorkloadPlan, async_mode: bool | None = None) -> None:
        with translating_errors():
            plan = checked(WorkloadPlan, workload)
            plan.validate_and_default()
            found = self._find(plan.name or "", plan.namespace)
            if found and not self._is_own(found[1]):
                problem = f"{plan.name} is a workload that was not made through this API"
                raise InvalidField("name", problem, "Choose another, or use `gpuyard rm`.")
            self._create(plan, _with_login(self._settings(plan.namespace), plan))

    def _create(self, plan: WorkloadPlan, given: Settings) -> None:
        self._apply(plan, to_workload(plan, "overbook"), given)

    def _apply(self, plan: WorkloadPlan, workload: Workload, given: Settings, **where: Any) -> None:
        if envs.read("DEPLOY_PRINT_CONVERSION"):
            logger.info("%s", msgspec.json.encode(workload.described()).decode())
        with in_terms_of(plan):
            _Yard(given).apply(workload, on=self.name, **where)

    def get(
        self, name: str, namespace: str | None = None, async_mode: bool | None = None
    ) -> WorkloadStatus | None:
        with translating_errors():
            found = self._own(name, namespace)
        return statuses.translated(found[1]) if found else None

    def delete(
        self,
        name: str,
        namespace: str | None = None,
        *,
        grace_period_seconds: int | None = None,
        async_mode: bool | None = None,
    ) -> WorkloadStatus | None:
        with translating_errors():
            if grace_period_seconds is not None:
                checks.check_seconds(grace_period_seconds, "grace_period_seconds")
            if not (found := self._own(name, namespace)):
                return None
            with suppress(NotFound):
                found[0].remove(force=True, grace_seconds=grace_period_seconds)
        return statuses.translated(found[1])

    def list(
        self,
        namespace: str | None = None,
        labels: Mapping[str, str] | None = None,
        async_mode: bool | None = None,
    ) -> Statuses:
        with translating_errors():
            given, wanted = self._settings(namespace), checks.as_mapping(labels or {}, "labels")
            found = _Yard(given).ps(all=True, namespace=given.namespace, on=self.name)
        return [
            statuses.translated(each)
            for each in found
            if self._is_own(each) and wanted.items() <= statuses.labels_of(each).items()
        ]

    def logs(
        self,
        name: str,
        namespace: str | None = None,
        token: str | None = None,
        timestamps: bool = False,
        tail: int | None = None,
        since: int | None = None,
        follow: bool = False,
        async_mode: bool | None = None,
    ) -> Logs:
        with translating_errors():
            return logs_of(
                *self._container(name, namespace, token),
                log_options(timestamps, tail, since, follow),
            )

    async def async_logs(
        self,
        name: str,
        namespace: str | None = None,
        token: str | None = None,
        timestamps: bool = False,
        tail: int | None = None,
        since: int | None = None,
        follow: bool = False,
        async_mode: bool | None = None,
    ) -> AsyncLogs:
        from asyncio import to_thread

        with translating_errors():
            job, container = await to_thread(self._container, name, namespace, token)
            return await async_logs_of(job, container, log_options(timestamps, tail, since, follow))

    def exec(
        self,
        name: str,
        namespace: str | None = None,
        token: str | None = None,
        detach: bool = True,
        command: Words | None = None,
        args: Words | None = None,
        async_mode: bool | None = None,
    ) -> WorkloadExecStream | bytes:
        with translating_errors():
            return exec_in(*self._container(name, namespace, token), detach, command, args)

    def inspect(
        self, name: str, namespace: str | None = None, async_mode: bool | None = None
    ) -> str | None:
        with translating_errors():
            found = self._own(name, namespace)
            return self.describe(found[0]) if found else None

    def describe(self, job: Job) -> str:
        return json.dumps([*job.inspect()["engine"].values()], indent=2)

    def job(self, name: str, namespace: str | None = None) -> Job:
        """Return gpuyard's own view of the workload."""
        with translating_errors():
            return self._container(name, namespace, None)[0]

    def own_job(self) -> Job:
        """Return the container or pod that this program runs in."""
        with translating_errors():
            if not (given := self._settings(None)).mirror:
                raise UnsupportedError(f"this needs {envs.PREFIX}DEPLOY_MIRRORED_DEPLOYMENT=true")
            return _Yard(given).job("self", on=self.name)

    def endoscopic_logs(
        self,
        timestamps: bool = False,
        tail: int | None = None,
        since: int | None = None,
        follow: bool = False,
        async_mode: bool | None = None,
    ) -> Logs:
        with translating_errors():
            options = log_options(timestamps, tail, since, follow)
            return logs_of(self.own_job(), None, options)

    async def async_endoscopic_logs(
        self,
        timestamps: bool = False,
        tail: int | None = None,
        since: int | None = None,
        follow: bool = False,
        async_mode: bool | None = None,
    ) -> AsyncLogs:
        from asyncio import to_thread

        with translating_errors():
            options = log_options(timestamps, tail, since, follow)
            return await async_logs_of(await to_thread(self.own_job), None, options)

    def endoscopic_exec(
        self,
        detach: bool = True,
        command: Words | None = None,
        args: Words | None = None,
        async_mode: bool | None = None,
    ) -> WorkloadExecStream | bytes:
        with translating_errors():
            return exec_in(self.own_job(), None, detach, command, args)

    def endoscopic_inspect(self, async_mode: bool | None = None) -> str:
        with translating_errors():
            return self.describe(self.own_job())


class DockerDeployer(Deployer):
    name = "docker"

    def _create(self, plan: WorkloadPlan, given: Settings) -> None:
        if envs.read("DOCKER_RESOURCE_INJECTION_POLICY") == "CDI":
            given = replace(given, device_access="cdi")
        super()._create(plan, given)


class PodmanDeployer(Deployer):
    name = "podman"


class KubernetesDeployer(Deployer):
    name = KUBERNETES

    @property
    def allowed_mig_devices(self) -> bool:
        """False: a cluster makes instances on demand, so a pod asks for a slice of the card."""
        return False

    @property
    def allowed_runtime_uuid_values(self) -> bool:
        return bool(envs.read("KUBERNETES_RESOURCE_INJECTION_POLICY") != "KDP")

    @classmethod
    def _probe(cls, given: Settings) -> None:
        contexts.current(NodeContext(given), None)[1].api.call("GET", "/version")

    def _settings(self, namespace: str | None) -> Settings:
        if not namespace and envs.is_set("KUBERNETES_NAMESPACE"):
            namespace = envs.read("KUBERNETES_NAMESPACE")
        return super()._settings(namespace)

    def _create(self, plan: WorkloadPlan, given: Settings) -> None:
        own = vars(plan)
        given = replace(given, service_type=str(own.get("service_type", given.service_type)))
        policy = own.get("resource_injection_policy")
        policy = policy or envs.read("KUBERNETES_RESOURCE_INJECTION_POLICY")
        node = envs.read("KUBERNETES_NODE_NAME")
        has_slice = any(asks_for_slice(each.resources) for each in plan.containers or ())
        offered = _offered_resources(given, node) if has_slice else set()
        translate = partial(to_workload, plan, in_cluster=True, offered=offered)
        workload = translate("overbook")
        if not (node or given.mirror) and _depends_on_its_node(workload):
            node = _nearest_node(given)
        if any(each.gpus and each.gpus.overbook for _, each, _ in workload.members()):
            if policy == "KDP" or (policy == "Auto" and _books_named_cards(given, node)):
                workload = translate("count" if policy == "KDP" else "wait")
            else:
                given = replace(given, cluster_devices="variables")
        self._apply(plan, workload, given, node=node, queue=workload.labels.get(QUEUE_LABEL))

    def describe(self, job: Job) -> str:
        import yaml

        return yaml.safe_dump(job.inspect()["engine"]["pod"], sort_keys=False)


DEPLOYERS = DockerDeployer(), KubernetesDeployer(), PodmanDeployer()


def usable_deployer() -> Deployer:
    reasons = []
    for deployer in DEPLOYERS:
        if not (obstacle := deployer.obstacle()):
            return deployer
        reasons.append(f"{deployer.name}: {obstacle}")
    raise UnsupportedError(f"No available deployer ({'; '.join(reasons)})")


def _depends_on_its_node(workload: Workload) -> bool:
    return workload.host_network or any(
        (each.gpus and (each.gpus.devices or each.gpus.count == "all"))
        or any(mount.host_path for mount in each.mounts)
        for _, each, _ in workload.members()
    )


def _nodes(given: Settings, only: str | None = None) -> "list[Node]":
    from gpuyard.backends.kubernetes.node_discovery import NodeDiscovery

    return NodeDiscovery(
        contexts.current(NodeContext(given), None)[1].api, only, {}, is_needed=False
    ).nodes


def _offered_resources(given: Settings, node: str | None) -> set[str]:
    from gpuyard.backends.kubernetes.node_discovery import allocatable

    nodes = _nodes(given, node)
    return {name for each in nodes for name in each.status.allocatable if allocatable(each, name)}


def _books_named_cards(given: Settings, node: str | None) -> bool:
    """Return whether our own agent serves the node. Only it says which card an index means."""
    from gpuyard.backends.kubernetes.node_discovery import published

    return any(x and x.mode == "shared" for x in map(published, _nodes(given, node)))


def _nearest_node(given: Settings) -> str | None:
    """Return this host if it is a node, or else the first node."""
    names = [node.metadata.name for node in _nodes(given)]
    return own if (own := socket.gethostname().lower()) in names else next(iter(names), None)


def _with_login(given: Settings, plan: WorkloadPlan) -> Settings:
    """Return the settings with the registry login that a container's variables may hold."""
    env = {x.name: x.value for each in plan.containers or () for x in each.envs or ()}
    start = f"{envs.PREFIX}DEPLOY_DEFAULT_CONTAINER_REGISTRY_"
    user, password = env.get(f"{start}USERNAME"), env.get(f"{start}PASSWORD")
    return replace(given, registry_user=user, registry_password=password) if user else given
