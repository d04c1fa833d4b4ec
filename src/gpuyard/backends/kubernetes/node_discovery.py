"""What a cluster offers, read only when a workload asks for devices."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import DEVICES, NodeDevices
from gpuyard.backends.kubernetes.claims import Slice
from gpuyard.backends.kubernetes.naming import DRA_API, HOSTNAME_LABEL, STAND_IN
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Node, Object, quantity, segment
from gpuyard.model.errors import ClusterError, InvalidField, quote


def allocatable(node: Node, resource: str) -> int:
    return int(quantity(node.status.allocatable.get(resource, 0)) or 0)


def published(node: Node) -> NodeDevices | None:
    with suppress(InvalidField, KeyError):
        return annotations.decode(DEVICES, node.metadata.annotations[DEVICES], NodeDevices)
    return None


class NodeDiscovery:
    """Where the user has said how to ask, what we may not read counts as unknown."""

    def __init__(
        self, api: Api, node: str | None, selector: Mapping[str, str], *, is_needed: bool
    ) -> None:
        self._api, self.pinned, self._selector, self.is_needed = api, node, selector, is_needed

    @contextmanager
    def _unless(self, *statuses: int) -> Iterator[None]:
        try:
            yield
        except ClusterError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                error.remedy = "Say how to ask for GPUs with --cluster-devices, and none is read."
            if error.status not in statuses:
                raise

    @cached_property
    def _pinned_node(self) -> Node | None:
        try:
            return self._api.get(f"/api/v1/nodes/{segment(self.pinned or '')}", Node)
        except ClusterError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                problem = f"the cluster has no node {quote(self.pinned)}"
                raise InvalidField("node", problem, "See: kubectl get nodes") from None
            if error.status != HTTPStatus.FORBIDDEN:
                raise
        return None

    @property
    def hostname(self) -> str:
        """The pinned node's label, which need not be its name."""
        labels = self._pinned_node.metadata.labels if self._pinned_node else {}
        return labels.get(HOSTNAME_LABEL, self.pinned or "")

    @cached_property
    def nodes(self) -> list[Node]:
        if self.pinned and self._pinned_node:
            return [self._pinned_node]
        found: list[Node] = []
        query = {"labelSelector": ",".join(map("=".join, self._selector.items()))}
        with self._unless(*() if self.is_needed else (HTTPStatus.FORBIDDEN,)):
            self._api.list_into("/api/v1/nodes", query, Node, found.append)
        return found

    @cached_property
    def slices(self) -> list[Slice]:
        found: list[Slice] = []
        with self._unless(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            self._api.list_into(f"/apis/{DRA_API}/resourceslices", {}, Slice, found.append)
        names = {node.metadata.name for node in self.nodes}
        return [each for each in found if not names or each.spec.node_name in names]

    def has_runtime_class(self, name: str | None) -> bool:
        with self._unless(HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            path = f"/apis/node.k8s.io/v1/runtimeclasses/{name}"
            return bool(name) and STAND_IN not in self._api.get(path, Object).metadata.labels
        return False
