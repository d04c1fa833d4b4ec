"""The scheduler's metrics: its queue, its decisions, and what it counts as granted."""

from collections.abc import Collection, Iterator

from gpuyard import __version__
from gpuyard.cluster.scheduler.extender import Extender
from gpuyard.cluster.scheduler.waiting import Waiter
from gpuyard.cluster.service import in_background
from gpuyard.metrics import families, hami
from gpuyard.metrics.endpoint import Endpoint
from gpuyard.metrics.page import Page, ratio
from gpuyard.metrics.queue import add_timings, add_waiting
from gpuyard.placement.host import IDLE

# The cluster's own figures have no such label.
_NO_NODE = ""


class SchedulerMetrics:
    def __init__(self, extender: Extender, hami_names: Collection[str] = ()) -> None:
        self._extender, self._hami_names = extender, hami_names

    def scrape(self) -> Page:
        page, extender = Page(), self._extender
        page.add(families.BUILD, 1, __version__, "scheduler")
        page.add(families.SOURCE_UP, extender.is_ready, _NO_NODE, "cluster")
        with extender.lock:
            waiters = list(extender.controller.waiting.pods.values())
            add_timings(page, _NO_NODE, extender.timings)
            for result, count in extender.bindings.items():
                page.add(families.BINDINGS, count, result)
            nodes = list(extender.state.fleet.row_of) if extender.is_ready else []
            quotas = list(self._quota_rows()) if nodes and self._hami_names else []
        if extender.is_ready:
            asking = filter(self._asks_for_devices, waiters)
            add_waiting(page, _NO_NODE, [each.created_at for each in asking if each.created_at])
        for name in nodes:
            with extender.lock:  # One at a time, so that decisions go on.
                self._add_node(page, name)
        names = hami.Names(page, self._hami_names)
        for namespace, resource, used, limit in quotas:
            facts = {"namespace": namespace, "quota_name": resource, "limit": str(limit)}
            names.add(facts, resource_quota_used=used, resource_quota_limit=limit)
        return page

    def _asks_for_devices(self, waiter: Waiter) -> bool:
        with self._extender.lock:
            return not waiter.is_valid or bool(waiter.wish.requests)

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
            for grant in () if uid in state.holds else node.grants_of(uid):
                where = name, pod.namespace, pod.name, grant.container, grant.device_id
                page.add(families.POD_MEMORY, grant.memory_bytes, *where)


def start(endpoint: Endpoint, extender: Extender) -> None:
    in_background(endpoint.serve, SchedulerMetrics(extender, endpoint.hami_names).scrape)
