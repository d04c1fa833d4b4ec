"""One look at a cluster: every card, and every pod that holds or waits for one.

What the caller may not read is left out. An agent's node still names the holders of its cards.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from gpuyard.backends.host.overview import DeviceView, Overview, device_views
from gpuyard.backends.host.queue_status import moment
from gpuyard.backends.kubernetes import annotations, contexts
from gpuyard.backends.kubernetes.job_status import OwnJob, job_status, task_status
from gpuyard.backends.kubernetes.naming import WORKLOAD, Note, collection
from gpuyard.backends.kubernetes.pods import LIVE, Pods
from gpuyard.backends.kubernetes.status import OwnPod, status_of
from gpuyard.backends.kubernetes.tasks import index_of
from gpuyard.clients.kube.objects import Node, Object, Pod, quantity
from gpuyard.cluster import dialect
from gpuyard.cluster.config import Config
from gpuyard.cluster.node_cards import NodeCards
from gpuyard.model import names
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import ClusterError, InvalidField
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Status
from gpuyard.model.workloads import KUBERNETES
from gpuyard.node.context import NodeContext
from gpuyard.placement.host import Host

if TYPE_CHECKING:
    from gpuyard.cluster.history import ClusterHistory

T = TypeVar("T", bound=Object)
# The fields of a status that only a look at the whole cluster can give.
_OF_A_LOOK = "queue_position", "idle_since", "starts_at", "start_is_firm", "ends_at", "end_is_firm"


class Cluster:
    """The cluster of the kubeconfig's current context, or of the settings' one."""

    def __init__(self, ctx: NodeContext) -> None:
        place, self._pods = contexts.current(ctx, ctx.settings.namespace)
        self._vendors, self.title = ctx.settings.vendors, place.context or "this cluster"

    def _list_nodes(self) -> list[Node]:
        nodes: list[Node] = []
        self._pods.api.list_into("/api/v1/nodes", {}, Node, nodes.append)
        return nodes

    def nodes(self) -> dict[str, NodeCards]:
        rows = Config(vendors=self._vendors).rows
        return {node.metadata.name: NodeCards(node, rows) for node in self._list_nodes()}

    def history(self, nodes: Mapping[str, NodeCards], since: float) -> "ClusterHistory":
        from gpuyard.cluster.history import ClusterHistory

        return ClusterHistory.read(self._pods.api, nodes, since)

    def look(self, *, needs_nodes: bool = True) -> "Look":
        nodes: list[Node] = []
        try:
            nodes = self._list_nodes()
        except ClusterError as error:
            if needs_nodes or error.status != HTTPStatus.FORBIDDEN:
                raise
        pods, are_all = _everywhere(self._pods, "Pod", OwnPod, {"fieldSelector": LIVE})
        jobs, _ = _everywhere(self._pods, "Job", OwnJob, {"labelSelector": WORKLOAD})
        return Look(Config(vendors=self._vendors), nodes, pods, jobs, has_all_pods=are_all)


def _everywhere(
    pods: Pods, kind: str, shape: type[T], query: dict[str, str]
) -> tuple[list[T], bool]:
    """List the objects of all namespaces, or else of the caller's own. Say if they are all."""
    own = collection(kind, pods.namespace)
    for path in (own.replace(f"/namespaces/{pods.namespace}/", "/"), own):
        found: list[T] = []
        try:
            pods.api.list_into(path, query, shape, found.append)
            return found, path != own
        except ClusterError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
    return [], False


class Look:
    def __init__(
        self,
        config: Config,
        nodes: Sequence[Node],
        pods: Sequence[OwnPod],
        jobs: Sequence[OwnJob],
        *,
        has_all_pods: bool = True,
    ) -> None:
        self.has_all_pods = has_all_pods
        self.nodes = {x.metadata.name: NodeCards(x, config.rows) for x in nodes}
        splits = Counter(x.devices.split_count for x in self.nodes.values() if x.devices)
        self.config = replace(config, split_count=max(splits, key=splits.__getitem__, default=10))
        self._jobs = {job.metadata.uid: job for job in jobs if not job.has_ended}
        self._shown: set[tuple[str, str]] = set()
        oldest_first = sorted(pods, key=lambda pod: pod.metadata.creation_timestamp or "")
        found = [(pod, self._of_pod(pod)) for pod in oldest_first]
        # Each pod and each other holder, with the tasks of an array one by one.
        self.statuses = [*(status for _, status in found if status), *self._other_holders()]
        # The pods of the first of those, and the pods that have nothing to do with devices.
        self.pods = [pod for pod, status in found if status]
        self.other_pods = [pod for pod, status in found if not status]
        self._by_node: dict[str | None, list[Status]] = {}
        for status in self.statuses:
            self._by_node.setdefault(status.node, []).append(status)
        for node in self.nodes.values():
            node.add_partitions([g for x in self._by_node.get(node.name, ()) for g in x.grants])
        self.statuses = list(map(self._labelled, self.statuses))
        self.arrays = list(self._arrays(pods))

    def _of_pod(self, pod: OwnPod) -> Status | None:
        """Return the pod's status, or None if it neither holds nor asks for a device."""
        node = self.nodes.get(pod.spec.node_name)
        keys = node.holder_keys(pod) if node else []
        request = self._request_of(pod)
        if not (request or keys):
            return None
        status = self._as_workload(pod) or _as_any_pod(pod, request or "its devices")
        grants: Sequence[Grant] = status.grants
        if node:
            # A claim that several pods use is booked once.
            unshown = [key for key in keys if (node.name, key) not in self._shown]
            self._shown.update((node.name, key) for key in keys)
            grants = grants or node.held(unshown) or ([] if keys else node.given_by_another(pod))
            grants = node.with_use(keys, grants)
            status = replace(status, idle_since=moment(node.idle_since(keys)))
        return replace(status, grants=tuple(grants), priority=pod.spec.priority)

    def _request_of(self, pod: Pod) -> str:
        limits = [
            x for _, each, _ in pod.members() for x in each.resources.limits.items() if "/" in x[0]
        ]
        if not limits:
            return "the devices of its claims" * bool(pod.spec.resource_claims)
        with suppress(InvalidField):
            if requests := list(dialect.requests_of(pod, self.config)):
                return "; ".join(each.describe() for each in requests)
        rows = self.config.rows.values()
        named = (
            x for x in limits if quantity(x[1]) and any(r.is_device_resource(x[0]) for r in rows)
        )
        return "; ".join(f"{amount} {name}" for name, amount in named)

    def _as_workload(self, pod: OwnPod) -> Status | None:
        job = next(filter(None, map(self._jobs.get, pod.metadata.owner_uids)), None)
        with suppress(InvalidField):
            if job:
                return task_status(job, index_of(pod.metadata), [pod], {})
            if not pod.metadata.owner_uids:
                return status_of(pod, pod.note(), {})
        return None

    def _other_holders(self) -> Iterator[Status]:
        """Yield the local jobs on nodes, and the pods that the caller may not read."""
        for node in self.nodes.values():
            for key, holder in node.holders.holders.items():
                if (node.name, key) not in self._shown:
                    namespace, name = names.split(holder.name)
                    since = moment(holder.since or None)
                    yield Status(
                        name=name,
                        namespace=namespace,
                        backend="local" if holder.owner else KUBERNETES,
                        node=node.name,
                        state="running",
                        grants=tuple(node.with_use([key], node.held([key]))),
                        owner=holder.owner or namespace,
                        request="",
                        submitted_at=since or datetime.now(UTC),
                        started_at=since,
                        idle_since=moment(holder.idle_since),
                    )

    def _arrays(self, pods: Sequence[OwnPod]) -> Iterator[Status]:
        for uid, job in self._jobs.items():
            with suppress(InvalidField):
                if job.tasks.array and self._request_of(job.spec.template):
                    status = job_status(job, [x for x in pods if uid in x.metadata.owner_uids], {})
                    key = status.namespace, status.name
                    tasks = (x for x in self.statuses if (x.namespace, x.array) == key)
                    yield replace(status, grants=tuple(g for task in tasks for g in task.grants))

    def _labelled(self, status: Status) -> Status:
        if not (node := self.nodes.get(status.node or "")):
            return status
        labels = {device.id: node.label(device) for device in node.inventory.walk()}
        grants = (
            replace(x, device_label=labels.get(x.device_id, node.name)) for x in status.grants
        )
        return replace(status, grants=tuple(grants))

    def queue(self) -> list[Status]:
        """Return the waiters in the order in which a scheduler tries them."""
        pods = (x for x in self.statuses if x.state == "queued" and not x.array)
        arrays = (x for x in self.arrays if x.tasks and x.tasks.queued)
        ordered = sorted((*pods, *arrays), key=lambda x: (-x.priority, x.submitted_at))
        return [replace(x, queue_position=at) for at, x in enumerate(ordered, 1)]

    def views(self) -> Iterator[tuple[NodeCards, DeviceView]]:
        """Yield each card and partition with its node, which may share its ids with another."""
        for node in self.nodes.values():
            own = self._by_node.get(node.name, ())
            is_read = node.devices and not node.devices.simulated
            for view in device_views(Host(node.inventory), node.outside(), own):
                memory = view.memory
                # An agent names only the devices that have outside use.
                if is_read and not view.device.unified_memory:
                    memory = replace(memory, outside_bytes=memory.outside_bytes or 0)
                yield node, replace(view, label=node.label(view.device), memory=memory)

    @cached_property
    def _id_counts(self) -> Counter[str]:
        return Counter(x.id for node in self.nodes.values() for x in node.inventory.walk())

    def unique_id(self, node: str | None, device_id: str) -> str:
        """Return a device's id, with its node's name before it if several nodes have it."""
        return f"{node}/{device_id}" if self._id_counts[device_id] > 1 else device_id

    def overview(self) -> Overview:
        """Return it all, with unique ids."""
        unique = self.unique_id

        def device_on(node: str, device: Device) -> Device:
            partitions = tuple(device_on(node, each) for each in device.partitions)
            reason = device.health_reason and f"{device.health_reason} (on {node})"
            return replace(
                device, id=unique(node, device.id), partitions=partitions, health_reason=reason
            )

        def grant_on(node: str | None, x: Grant) -> Grant:
            return replace(x, device_id=unique(node, x.device_id), card_id=unique(node, x.card_id))

        views = [
            replace(x, device=device_on(node.name, x.device), card=device_on(node.name, x.card))
            for node, x in self.views()
        ]
        return Overview(
            inventory=Inventory(
                simulated=any(node.inventory.simulated for node in self.nodes.values()),
                devices=tuple(view.device for view in views if view.device.id == view.card.id),
            ),
            devices=tuple(views),
            workloads=tuple(
                replace(x, grants=tuple(grant_on(x.node, grant) for grant in x.grants))
                for x in self.statuses
                if x.state != "queued"
            ),
            queue=tuple(self.queue()),
            arrays=tuple(self.arrays),
        )

    def beside(self, own: Sequence[Status]) -> list[Status]:
        """Return what `ps` lists: these of the caller's namespace, and all else with devices."""
        running = (x for x in self.statuses if x.state != "queued" and not x.array)
        found = {_key(status): status for status in (*running, *self.arrays, *self.queue())}
        for status in own:
            # It has its claims, which this look has not read.
            seen = found.get(_key(status), status)
            grants = seen.grants
            if status.grants and not status.tasks:
                used = {(x.container, x.device_id): x.memory_used_bytes for x in grants}
                grants = tuple(
                    replace(x, memory_used_bytes=used.get((x.container, x.device_id)))
                    for x in self._labelled(status).grants
                )
            of_look = {name: getattr(seen, name) for name in _OF_A_LOOK}
            found[_key(status)] = replace(status, grants=grants, **of_look)
        return sorted(found.values(), key=lambda status: status.submitted_at)


def _key(status: Status) -> tuple[str, str | None]:
    """Tell statuses apart. A local job may have a pod's name, and so may another node's."""
    return status.full_name, None if status.backend == KUBERNETES else status.node


def _as_any_pod(pod: OwnPod, request: str) -> Status:
    """Return the status of a pod that gpuyard did not make. Its namespace stands for its owner."""
    note = Note(
        version=annotations.VERSION,
        name=pod.metadata.name,
        owner=pod.metadata.namespace,
        request=request,
        containers={each.name: (each.name, role) for _, each, role in pod.members()},
    )
    return replace(status_of(pod, note, {}), command=None, annotations={})
