"""The scheduler's metrics: its queue, its decisions, and what it counts as granted."""

import threading
from collections.abc import Collection, Iterator

from gpuyard import __version__
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api, Follower
from gpuyard.cluster.dialect import wish_of
from gpuyard.cluster.scheduler.extender import Extender
from gpuyard.cluster.service import in_background
from gpuyard.metrics import families, hami
from gpuyard.metrics.endpoint import Endpoint
from gpuyard.metrics.page import Page, ratio
from gpuyard.metrics.queue import add_timings, add_waiting
from gpuyard.model.errors import InvalidField
from gpuyard.placement.host import IDLE

# The cluster's own figures have no such label.
_NO_NODE = ""


class SchedulerMetrics:
    def __init__(self, extender: Extender, hami_names: Collection[str] = ()) -> None:
        self._extender, self._hami_names = extender, hami_names
        # By UID, when each pod was made. Many never reach the extender, so they are watched.
        self._waiting: dict[str, float] = {}
        self._has_listed = False
        self.unplaced = Follower(
            kind=objects.Pod, changed=self._changed, gone=self._gone, listed=self._listed
        )

    def _changed(self, pod: objects.Pod) -> None:
        try:
            asks = bool(wish_of(pod, self._extender.config).requests)
        except InvalidField:
            asks = True
        if asks and not pod.has_ended and (created_at := pod.metadata.created_at):
            self._waiting[pod.metadata.uid] = created_at
        else:
            self._gone(pod)

    def _gone(self, pod: objects.Pod) -> None:
        self._waiting.pop(pod.metadata.uid, None)

    def _listed(self, uids: set[str]) -> None:
        self._waiting = {uid: at for uid, at in self._waiting.items() if uid in uids}
        self._has_listed = True

    def scrape(self) -> Page:
        page, extender = Page(), self._extender
        page.add(families.BUILD, 1, __version__, "scheduler")
        page.add(families.SOURCE_UP, extender.is_ready and self._has_listed, _NO_NODE, "cluster")
        if self._has_listed:
            add_waiting(page, _NO_NODE, self._waiting.copy().values())
        with extender.lock:
            add_timings(page, _NO_NODE, extender.timings)
            for result, count in extender.bindings.items():
                page.add(families.BINDINGS, count, result)
            nodes = list(extender.state.fleet.row_of) if extender.is_ready else []
            quotas = list(self._quota_rows()) if nodes and self._hami_names else []
        for name in nodes:
            with extender.lock:  # One at a time, so that decisions go on.
                self._add_node(page, name)
        names = hami.Names(page, self._hami_names)
        for namespace, resource, used, limit in quotas:
            facts = {"namespace": namespace, "quota_name": resource, "limit": str(limit)}
            names.add(facts, resource_quota_used=used, resource_quota_limit=limit)
        return page

    def _quota_rows(self) -> Iterator[tuple[str, str, int, int]]:
        """Yield the namespace, resource, amount used and limit of the tightest of each key."""
        state, tightest = self._extender.state, {}
        every = (limit for _, limits in state.quotas for limit in limits)
        for limit in sorted(every, key=lambda limit: -limit.most):
            tightest[limit.namespace, limit.name.partition(".")[2]] = limit
        credit = state.without_holds()
        for key, limit in tightest.items():
            yield *key, state.quotas.used.under(limit) + credit.under(limit), limit.most

    def _add_node(self, page: Page, name: str) -> None:
        state = self._extender.state
        node, row = state.nodes.get(name), state.fleet.row_of.get(name)
        if not (node and node.host) or row is None:
            return
        # Partitions that could be made overlap, and would count a card several times.
        for slot in (each for each in node.host.slots if not each.place):
            labels, use = (name, slot.device.id), state.fleet.uses[row].get(slot.device.id, IDLE)
            percent = 100 if use.booked_whole else use.booked_compute_percent
            page.add(families.CLUSTER_CAPACITY, slot.capacity_bytes, *labels)
            page.add(families.CLUSTER_MEMORY, use.booked_bytes, *labels)
            page.add(families.CLUSTER_COMPUTE, ratio(percent), *labels)
        for uid, pod in node.pods.items():
            for grant in node.grants_of(uid):
                where = name, pod.namespace, pod.name, grant.container, grant.device_id
                page.add(families.POD_MEMORY, grant.memory_bytes, *where)


def start(endpoint: Endpoint, api: Api, extender: Extender) -> None:
    metrics = SchedulerMetrics(extender, endpoint.hami_names)
    query = {"fieldSelector": "spec.nodeName="}
    in_background(api.follow, "/api/v1/pods", query, metrics.unplaced, threading.Event())
    in_background(endpoint.serve, metrics.scrape)
