"""The extender's view of the cluster: what pods and nodes say, plus its own short reservations."""

import sys
import time
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import DEVICES, HOLDERS, NodeDevices, NodeHolders
from gpuyard.clients.kube import objects
from gpuyard.cluster import hami
from gpuyard.cluster.scheduler.quotas import Charge, Quotas, charge_of_grants
from gpuyard.cluster.service import log
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant
from gpuyard.placement.cluster.fleet import Fleet, Node, Pod
from gpuyard.placement.host import Host, Sharing, Use

NO_AGENT = "no agent has published its devices"
# A choice that is never bound is reported by nobody. One that is bound waits for the watch.
CHOSEN_SECONDS, BOUND_SECONDS = 10, 120
_LATE_SECONDS = 2
# As long as a kubelet takes to report that its plugin is gone.
_SHUNNED_SECONDS = 12
_NO_POD = Pod()
_MOST_AMOUNT = 1 << 53
_MOST_REMEMBERED_ENDS = 4096


class Resident(Struct, kw_only=True, gc=False):
    """A pod that is on a node, or is reserved there."""

    node: str
    namespace: str
    name: str
    created_at: float | None
    priority: int
    needs: Pod
    grants: Sequence[Grant] = ()
    by_hami: Sequence[hami.Placed] = ()
    charge: Charge = ()


class NodeState(Struct, kw_only=True):
    name: str
    uid: str = ""
    # None until its agent has published, and while that cannot be read.
    host: Host | None = None
    problem: str = NO_AGENT
    is_whole: bool = False
    has_nics: bool = False
    paused: dict[str, str] = {}
    shunned_until: float = 0
    amd_addresses: dict[str, str] = {}
    pods: dict[str, Resident] = {}
    # What its ledger holds, by pod UID or a local job's id.
    held: dict[str, Sequence[Grant]] = {}
    devices_hash: int = 0
    whole_hash: int = 0

    def grants_of(self, key: str) -> Sequence[Grant]:
        """Return a pod's own grants, or else the ledger's, which outlast a pod that vanishes."""
        resident = self.pods.get(key)
        own = resident.grants if resident else ()
        if resident and resident.by_hami and self.host:
            own = hami.grants_for(resident.by_hami, self.host.inventory, self.amd_addresses)
        return own or self.held.get(key, ())

    def keys(self) -> set[str]:
        return {*self.pods, *self.held}


@lru_cache(4096)
def _shared(needs: Pod) -> Pod:
    return needs


def needs_of(pod: objects.Pod) -> Pod:
    cpu, memory = 1000 * pod.requested("cpu"), pod.requested("memory")
    return _shared(Pod(cpu_millicores=_bounded(cpu), memory_bytes=_bounded(memory)))


def _bounded(amount: Decimal | None) -> int:
    return min(max(int(amount or 0), 0), _MOST_AMOUNT)


class State:
    """The cluster's nodes, pods and reservations. Its callers take turns."""

    def __init__(self, quotas: Quotas) -> None:
        self.fleet, self.quotas = Fleet(), quotas
        self.nodes: dict[str, NodeState] = {}
        self.residents: dict[str, Resident] = {}
        # By pod UID: until when a pod that the watch has not yet shown on its node is counted.
        self.reserved: dict[str, float] = {}
        # The nodes that may refuse a pod for more than their room.
        self.choosy: set[str] = set()
        # Pods with devices that have ended, oldest first. Their nodes may still publish them.
        self._ended: dict[str, None] = {}
        self._changes = 0

    @property
    def changes(self) -> int:
        """A count that rises with whatever may have made room."""
        return self._changes + self.quotas.changes

    def _node(self, name: str) -> NodeState:
        if name not in self.nodes:
            self.nodes[name] = NodeState(name=name)
        return self.nodes[name]

    def node_changed(self, found: objects.Node) -> None:
        node, given = self._node(found.metadata.name), found.metadata.annotations
        node.uid = found.metadata.uid
        cpu, memory = (
            objects.quantity(found.status.allocatable.get(x, 0)) for x in ("cpu", "memory")
        )
        devices_hash = hash(tuple(map(given.get, (DEVICES, hami.CORDON, hami.AMD_REGISTER))))
        whole_hash = hash((devices_hash, given.get(HOLDERS), cpu, memory))
        if whole_hash == node.whole_hash:
            return None
        node.whole_hash = whole_hash
        self._changes += 1
        if DEVICES not in given:
            return self._close(node, NO_AGENT)
        try:
            published = NodeHolders(version=annotations.VERSION)
            if HOLDERS in given:
                published = annotations.decode(HOLDERS, given[HOLDERS], NodeHolders)
            is_new = devices_hash != node.devices_hash or not node.host
            if is_new:
                self._read_devices(node, given)
        except InvalidField as error:
            log.warning("node %s is left out: %s", node.name, error.cause)
            return self._close(node, f"its annotation {error.cause}")
        assert node.host
        node.devices_hash, before = devices_hash, node.held
        node.held = {
            key: tuple(holding.as_grant(sys.intern(at)) for at, holding in holder.devices.items())
            for key, holder in published.holders.items()
            if key not in self._ended
        }
        self.fleet.set_node(
            Node(
                name=node.name,
                cpu_millicores=_bounded(cpu and 1000 * cpu),
                memory_bytes=_bounded(memory),
                host=node.host,
                outside=dict(_outside(published)),
            )
        )
        for key in node.keys() | before.keys():
            resident = node.pods.get(key)
            has_changed = before.get(key) != node.held.get(key)
            if is_new or (has_changed and not (resident and resident.grants)):
                self._rebook(node, key)
        return None

    def _read_devices(self, node: NodeState, given: dict[str, str]) -> None:
        found = annotations.decode(DEVICES, given[DEVICES], NodeDevices)
        sharing = Sharing(
            memory_scaling=found.memory_scaling,
            compute_scaling=found.compute_scaling,
            most_holders=found.split_count,
        )
        node.host = Host(hami.with_cordon(found.inventory(), given), sharing)
        node.problem, node.paused, node.has_nics = "", found.paused, bool(found.nics)
        node.is_whole, node.amd_addresses = found.mode != "shared", hami.addresses_of(given)
        self.choosy.discard(node.name)
        if node.paused or node.is_whole or time.monotonic() < node.shunned_until:
            self.choosy.add(node.name)

    def _close(self, node: NodeState, problem: str) -> None:
        node.host, node.problem, node.held = None, problem, {}
        self.fleet.remove_node(node.name)
        self.choosy.discard(node.name)

    def node_gone(self, name: str) -> None:
        if node := self.nodes.get(name):
            self._close(node, NO_AGENT)
            node.uid, node.whole_hash = "", 0
            if not node.pods:
                del self.nodes[name]

    def nodes_listed(self, uids: set[str]) -> None:
        for name in [name for name, node in self.nodes.items() if node.uid not in uids]:
            self.node_gone(name)

    def pod_changed(self, pod: objects.Pod) -> None:
        uid = pod.metadata.uid
        if pod.has_ended:
            if pod.status.reason == "UnexpectedAdmissionError" and uid in self.residents:
                node = self._node(pod.spec.node_name)
                node.shunned_until = time.monotonic() + _SHUNNED_SECONDS
                self.choosy.add(node.name)
            return self._end(uid, pod.spec.node_name)
        try:
            grants = annotations.grants_of(pod) or ()
        except InvalidField as error:
            grants = ()
            if uid not in self.residents:
                log.warning("pod %s counts by its node's ledger: %s", pod.title, error.cause)
        self.reserved.pop(uid, None)
        return self._settle(pod, pod.spec.node_name, grants, () if grants else hami.placed_on(pod))

    def _end(self, uid: str, name: str) -> None:
        """Free an ended pod's room at once. Its agent hears of the end before any later pod."""
        if (node := self.nodes.get(name)) and node.grants_of(uid):
            self._ended[uid] = None
            if len(self._ended) > _MOST_REMEMBERED_ENDS:
                del self._ended[next(iter(self._ended))]
            if node.held.pop(uid, None):
                self._changes += 1
                self._rebook(node, uid)
        self.release(uid)

    def pods_listed(self, uids: set[str]) -> None:
        for uid in self.residents.keys() - uids - self.reserved.keys():
            self.release(uid)

    def reserve(self, pod: objects.Pod, node: str, grants: Sequence[Grant]) -> None:
        self._settle(pod, node, grants, ())
        self.reserved[pod.metadata.uid] = time.monotonic() + CHOSEN_SECONDS

    def unreserve(self, uid: str) -> None:
        if uid in self.reserved:
            self.release(uid)

    def expire(self) -> bool:
        """Release expired reservations. True if one is left that should have been bound by now."""
        now = time.monotonic()
        for uid in [uid for uid, until in self.reserved.items() if until <= now]:
            self.release(uid)
        return any(until - now < CHOSEN_SECONDS - _LATE_SECONDS for until in self.reserved.values())

    def _settle(
        self, pod: objects.Pod, name: str, grants: Sequence[Grant], by_hami: Sequence[hami.Placed]
    ) -> None:
        uid, needs = pod.metadata.uid, needs_of(pod)
        old = self.residents.get(uid)
        given = name, needs, by_hami, _amounts(grants)
        if old and (old.node, old.needs, old.by_hami, _amounts(old.grants)) == given:
            return
        self.release(uid)
        node = self._node(name)
        self.residents[uid] = node.pods[uid] = Resident(
            node=node.name,
            namespace=sys.intern(pod.metadata.namespace),
            name=pod.metadata.name,
            created_at=pod.metadata.created_at,
            priority=pod.spec.priority,
            needs=needs,
            grants=grants,
            by_hami=by_hami,
        )
        self._rebook(node, uid)

    def release(self, uid: str) -> None:
        self.reserved.pop(uid, None)
        if resident := self.residents.pop(uid, None):
            self._changes += 1
            self.quotas.add(resident.namespace, resident.charge, -1)
            node = self.nodes[resident.node]
            del node.pods[uid]
            self._rebook(node, uid)
            if not (node.uid or node.pods):
                del self.nodes[node.name]

    def _rebook(self, node: NodeState, key: str) -> None:
        if not node.host:
            return None
        resident, grants = node.pods.get(key), node.grants_of(key)
        if not (resident or grants):
            return self.fleet.release(f"{node.name}/{key}")
        if resident:
            self.quotas.add(resident.namespace, resident.charge, -1)
            resident.charge = charge_of_grants(grants, node.host) if grants else ()
            self.quotas.add(resident.namespace, resident.charge, 1)
        needs = resident.needs if resident else _NO_POD
        return self.fleet.book(f"{node.name}/{key}", node.name, needs, grants)


def _amounts(grants: Sequence[Grant]) -> set[object]:
    return {(g.container, g.device_id, g.memory_bytes, g.compute_percent) for g in grants}


def _outside(published: NodeHolders) -> Iterator[tuple[str, Use]]:
    for device_id in {*published.outside_bytes, *published.outside_work}:
        size_bytes = published.outside_bytes.get(device_id, 0)
        is_work = device_id in published.outside_work
        yield (
            device_id,
            Use(outside_bytes=size_bytes, outside_work=is_work, outside_holders=("a program",)),
        )
