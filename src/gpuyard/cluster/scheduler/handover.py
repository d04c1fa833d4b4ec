"""Which pods are left to HAMi or a vendor's plugin, while some nodes have no agent yet."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

from gpuyard.clients.kube.objects import Pod, quantity
from gpuyard.cluster.config import Config
from gpuyard.cluster.marks import AGENT_LABEL
from gpuyard.cluster.scheduler.admission import ClusterView
from gpuyard.cluster.scheduler.nodes import NodeState
from gpuyard.cluster.scheduler.patches import Asked, Patch, requiring
from gpuyard.model.requests import Request, at_peak
from gpuyard.model.units import MIB

HAMI_SCHEDULER = "hami-scheduler"
# About as long as a pod that fits takes to show on its node.
_PLACING_SECONDS = 3


class Handover:
    def __init__(self, config: Config, cluster: ClusterView) -> None:
        self._config, self._cluster = config, cluster
        # Of the latest pods that could go either way: when, whether to HAMi, and their bytes.
        self._sent: deque[tuple[float, bool, int]] = deque()

    def patches(self, asked: Asked, pod: Pod, requests: Sequence[Request]) -> list[Patch] | None:
        """Return the patches for a pod that is passed on, or None for one that is ours.

        A pod that a vendor's plugin or an agent could serve is ours, since the extender places
        it on either. HAMi's nodes take pods from HAMi's scheduler alone.
        """
        name = pod.spec.scheduler_name
        if name == self._config.scheduler_name:
            return None
        if pod.spec.node_name:
            node = self._cluster.node(pod.spec.node_name)
            return [] if node and not node.host else None
        nodes = self._cluster.nodes()
        wanted = self._resources_of(pod)
        theirs = [x for x in nodes if not x.host and _serves(x, wanted) and x.admits(pod)]
        if not theirs:
            return None
        ours = [x for x in nodes if has_vendors(x, requests) and x.admits(pod)]
        hamis = [node for node in theirs if node.has_hami]
        if not ours:
            return []
        if not hamis or name not in ("", "default-scheduler", HAMI_SCHEDULER):
            return None
        if name == HAMI_SCHEDULER or self._hami_has_more_room(asked, requests, ours, hamis):
            # HAMi remembers a node that has moved, and cannot see our grants on it.
            elsewhere: dict[str, object] = {"key": AGENT_LABEL, "operator": "DoesNotExist"}
            return [requiring(asked, "matchExpressions", elsewhere)]
        return None

    def _resources_of(self, pod: Pod) -> dict[str, str]:
        """Return the device resources that the pod names, and what HAMi's nodes list for each."""
        limits = (x for _, each, _ in pod.members() for x in each.resources.limits.items())
        return {
            name: vendor.resources.count if name in vendor.resources.names() else name
            for name, amount in limits
            for vendor in self._config.rows.values()
            if "/" in name and vendor.is_device_resource(name) and quantity(amount)
        }

    def _hami_has_more_room(
        self,
        asked: Asked,
        requests: Sequence[Request],
        ours: list[NodeState],
        hamis: list[NodeState],
    ) -> bool:
        now = time.monotonic()
        while self._sent and self._sent[0][0] < now - _PLACING_SECONDS:
            self._sent.popleft()
        free_bytes = {False: sum(map(_free_bytes, ours)), True: sum(map(_free_bytes, hamis))}
        for _, side, size_bytes in self._sent:
            free_bytes[side] -= size_bytes
        to_hami = free_bytes[True] > free_bytes[False]
        if not asked.dry_run:
            assert ours[0].host
            card_bytes = max(x.memory_bytes or 0 for x in ours[0].host.inventory.devices)
            size_bytes = sum(each.bytes_of(card_bytes) * (each.count or 1) for each in requests)
            self._sent.append((now, to_hami, size_bytes))
        return to_hami


def _serves(node: NodeState, wanted: Mapping[str, str]) -> bool:
    names = wanted.values() if node.has_hami else wanted
    return bool(wanted) and all(map(node.allocatable.get, names))


def has_vendors(node: NodeState, requests: Sequence[Request]) -> bool:
    present = {card.vendor for card in node.host.inventory.devices} if node.host else set()
    return all(each.vendor in present for each in requests)


def _free_bytes(node: NodeState) -> int:
    if not node.host:
        placed = (x for pod in list(node.pods.values()) for x in pod.by_hami if x.role != "init")
        return node.hami_bytes - sum(each.memory_mib for each in placed) * MIB
    holders = node.keys()
    grants = (grant for key in holders for grant in at_peak(node.grants_of(key)))
    sound = (card for card in node.host.inventory.devices if card.health != "unhealthy")
    return sum(x.memory_bytes or 0 for x in sound) - sum(x.memory_bytes or 0 for x in grants)
