"""What the webhook may ask about the cluster."""

import threading

from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.scheduler.nodes import NodeState
from gpuyard.cluster.scheduler.quotas import Charge, traits_of
from gpuyard.cluster.scheduler.state import State


class ClusterView:
    def __init__(self, state: State, lock: threading.Lock) -> None:
        self._state, self._lock = state, lock

    def excess(self, pod: Pod, charge: Charge) -> str:
        """Say which quota the pod's charge would exceed, or return nothing."""
        with self._lock:
            quotas, traits = self._state.quotas, traits_of(pod)
            if not quotas.limits_on(traits):
                return ""
            return quotas.excess(traits, charge, quotas.used, self._state.without_holds())

    def has_quota(self, pod: Pod) -> bool:
        with self._lock:
            return bool(self._state.quotas.limits_on(traits_of(pod)))

    def nodes_for(self, pod: Pod) -> list[NodeState]:
        """List the nodes that the pod's node selector, required affinity and tolerations allow."""
        with self._lock:
            return [node for node in self._state.nodes.values() if node.admits(pod)]

    def nodes(self) -> list[NodeState]:
        with self._lock:
            return list(self._state.nodes.values())

    def node(self, name: str) -> NodeState | None:
        node = self._state.nodes.get(name)
        return node if node and node.uid else None

    def vendors(self) -> set[str]:
        """Return the vendors whose devices any agent has offered."""
        with self._lock:
            return {slot.device.vendor for slot in self._state.fleet.kinds if slot}

    def counts_cards(self, pod: Pod, vendor: str) -> bool:
        """Whether every node with the vendor's devices that the pod could use has an agent."""
        resource = self._state.config.rows[vendor].resources.count
        return all(node.host for node in self.nodes_for(pod) if node.allocatable.get(resource))
