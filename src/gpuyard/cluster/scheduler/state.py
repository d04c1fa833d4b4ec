"""The extender's view of the cluster: what pods and nodes say, plus the room that it sets aside.

A reservation lasts from a pod's filter call to its binding. A hold keeps room for a pod that
cannot be bound yet, and may overlap the pods that have to leave first.
"""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import DEVICES, HOLDERS, NodeDevices, NodeHolders
from gpuyard.clients.kube import objects
from gpuyard.cluster import hami
from gpuyard.cluster.aliases import is_alias
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish, resource_names, wish_of
from gpuyard.cluster.node_cards import sharing_of
from gpuyard.cluster.scheduler import nodes
from gpuyard.cluster.scheduler.budgets import Budgets
from gpuyard.cluster.scheduler.matching import preferred_pod_terms
from gpuyard.cluster.scheduler.membership import Gang, gang_of
from gpuyard.cluster.scheduler.nodes import NO_AGENT, Amounts, NodeState, Resident
from gpuyard.cluster.scheduler.quotas import Quotas, Usage, charge_of_grants, traits_of
from gpuyard.cluster.scheduler.ungranted import likely_cards, whole_requests
from gpuyard.cluster.service import log
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant
from gpuyard.placement.cluster.fleet import Fleet, Node, Pod
from gpuyard.placement.host import Host, Use

T = TypeVar("T")
# A choice that is never bound is reported by nobody. One that is bound waits for the watch.
CHOSEN_SECONDS, BOUND_SECONDS = 10, 120
_LATE_SECONDS = 2
# As long as a kubelet takes to report that its plugin is gone.
_SHUNNED_SECONDS = 12
# A pod that outlasts its grace period by this much is stuck, and no plan counts on its room.
_STUCK_SECONDS = 60
_NO_POD = Pod()
_MOST_REMEMBERED_ENDS, _MOST_WISHES = 4096, 256


class State:
    """The cluster's nodes, pods, reservations and holds. Its callers take turns."""

    def __init__(self, config: Config) -> None:
        self.config, self.fleet = config, Fleet()
        self.quotas, self.budgets = Quotas(config.rows), Budgets()
        self._gpu_resources = frozenset(resource_names(config))
        self.vendor_domains = frozenset(name.partition("/")[0] for name in config.vendor_of)
        self._uncounted = nodes.uncounted_resources(config)
        self.nodes: dict[str, NodeState] = {}
        self.residents: dict[str, Resident] = {}
        # By pod UID: until when a pod that the watch has not yet shown on its node is counted.
        self.reserved: dict[str, float] = {}
        self.holds: set[str] = set()
        # By pod UID: its node, and the time of day until which it is expected to leave.
        self._leaving: dict[str, tuple[str, float]] = {}
        self._checked_at = 0.0
        # The UIDs of each gang's residents, by its key.
        self.gangs: dict[str, set[str]] = {}
        # How many residents have each priority, and each preference for or against other pods.
        self.priorities: Counter[int] = Counter()
        self.preferences: Counter[bytes] = Counter()
        # The nodes that may refuse a pod for more than their room.
        self.choosy: set[str] = set()
        # Pods with devices that have ended, oldest first. Their nodes may still publish them.
        self._ended: dict[str, None] = {}
        self._wishes: dict[bytes, Wish] = {}
        self._changes = self._hardware_changes = 0

    @property
    def changes(self) -> int:
        """A count that rises with whatever may have made room."""
        return self._changes + self.quotas.changes + self.budgets.changes

    @property
    def lasting_changes(self) -> int:
        """A count that rises with whatever an idle cluster would notice."""
        return self._hardware_changes + self.quotas.changes

    def note_change(self) -> None:
        self._changes += 1

    def wish_of(self, pod: objects.Pod) -> Wish:
        """Read what a pod asks for. Replicas, and a pod that is tried again, are read once."""
        key = msgspec.json.encode((pod.spec, pod.metadata.labels, pod.metadata.annotations))
        if (wish := self._wishes.get(key)) is None:
            wish = self._wishes[key] = wish_of(pod, self.config)
            if len(self._wishes) > _MOST_WISHES:
                del self._wishes[next(iter(self._wishes))]
        return wish

    def gpu_resources_of(self, pod: objects.Pod) -> Iterator[str]:
        """Yield the names in the pod's limits that ask for devices, or for a part of them."""
        vendors = self.config.rows.values()
        for name in (name for _, each, _ in pod.members() for name in each.resources.limits):
            if name in self._gpu_resources or any(is_alias(name, vendor) for vendor in vendors):
                yield name

    def amounts_of(self, pod: objects.Pod) -> Amounts:
        return nodes.amounts_of(pod, self._uncounted)

    def free_on(self, node: NodeState) -> Amounts:
        """Return what kube-scheduler finds free on the node. It knows nothing of holds."""
        if node.free is None:
            taken = (pod.amounts for uid, pod in node.pods.items() if uid not in self.holds)
            node.free = nodes.left_of(node.allocatable, taken)
        return node.free

    def without_holds(self) -> Usage:
        """Return what takes the holds out of the quotas' usage."""
        credit = Usage()
        for held in map(self.residents.__getitem__, self.holds):
            credit.add(held.traits, held.charge, -1)
        return credit

    def leaving(self) -> dict[str, str]:
        """Return the nodes of the pods whose room will soon be free, by UID."""
        now = time.time()
        self._leaving = {
            uid: (name, until)
            for uid, (name, until) in self._leaving.items()
            if (node := self.nodes.get(name)) and (uid in node.pods or uid in node.held)
        }
        return {uid: name for uid, (name, until) in self._leaving.items() if now < until}

    def has_newly_stuck(self) -> bool:
        """Whether a pod has overstayed its grace period since the last call."""
        before, self._checked_at = self._checked_at, time.time()
        return any(before < until <= self._checked_at for _, until in self._leaving.values())

    def is_leaving(self, uid: str) -> bool:
        """Whether the pod has been told to end, even if it is stuck."""
        return uid in self._leaving

    def expect_to_leave(self, uid: str, name: str, by: float) -> None:
        self._changes += uid not in self._leaving
        self._leaving[uid] = name, by + _STUCK_SECONDS

    def expect_to_stay(self, uid: str) -> None:
        self._changes += bool(self._leaving.pop(uid, None))

    def _node(self, name: str) -> NodeState:
        if name not in self.nodes:
            self.nodes[name] = NodeState(name=name)
        return self.nodes[name]

    def node_changed(self, found: objects.Node) -> None:
        node, given = self._node(found.metadata.name), found.metadata.annotations
        node.uid = found.metadata.uid
        node.has_hami = any(key.endswith("-register") for key in given if "hami.io/" in key)
        if node.has_hami and DEVICES not in given:
            node.hami_bytes = sum(x.memory_bytes or 0 for x in hami.registered_cards(given))
        self._read_terms(node, found)
        cpu, memory = (node.allocatable.get(name, 0) for name in ("cpu", "memory"))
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
                cpu_millicores=cpu,
                memory_bytes=memory,
                host=node.host,
                outside=dict(_outside(published)),
            )
        )
        for key in node.keys() | before.keys():
            resident = node.pods.get(key)
            has_changed = before.get(key) != node.held.get(key)
            if is_new or (has_changed and not (resident and resident.grants)):
                self._rebook(node, key)
        return self._guess_cards(node)

    def _read_terms(self, node: NodeState, found: objects.Node) -> None:
        """Read what kube-scheduler judges a node by."""
        taints = found.spec.all_taints
        allocatable = nodes.shared_amounts(tuple(found.status.allocatable.items()))
        labels = found.metadata.labels
        if (node.labels, node.taints, node.allocatable) != (labels, taints, allocatable):
            node.labels = nodes.shared_labels(tuple(labels.items()))
            node.taints, node.allocatable, node.free = taints, allocatable, None
            self._changes += 1
            self._hardware_changes += 1

    def _read_devices(self, node: NodeState, given: dict[str, str]) -> None:
        found = annotations.decode(DEVICES, given[DEVICES], NodeDevices)
        node.host = Host(hami.with_cordon(found.inventory(), given), sharing_of(found))
        node.problem, node.paused, node.has_nics = "", found.paused, bool(found.nics)
        node.is_whole, node.amd_addresses = found.mode != "shared", hami.addresses_of(given)
        cards = Counter(x.vendor for x in node.host.inventory.devices if x.health != "unhealthy")
        node.slots = {vendor: count * found.split_count for vendor, count in cards.items()}
        self._hardware_changes += 1
        self.choosy.discard(node.name)
        if node.paused or node.is_whole or time.monotonic() < node.shunned_until:
            self.choosy.add(node.name)

    def _close(self, node: NodeState, problem: str) -> None:
        node.host, node.problem, node.held = None, problem, {}
        self._hardware_changes += 1
        self.fleet.remove_node(node.name)
        self.choosy.discard(node.name)

    def node_gone(self, name: str) -> None:
        if node := self.nodes.get(name):
            self._close(node, NO_AGENT)
            self._changes += 1
            node.uid, node.whole_hash = "", 0
            if not node.pods:
                del self.nodes[name]

    def nodes_listed(self, uids: set[str]) -> None:
        for name in [name for name, node in self.nodes.items() if node.uid not in uids]:
            self.node_gone(name)

    def pod_changed(self, pod: objects.Pod) -> None:
        """Take in a pod that has a node."""
        uid, name = pod.metadata.uid, pod.spec.node_name
        if pod.has_ended:
            if pod.status.reason == "UnexpectedAdmissionError" and uid in self.residents:
                node = self._node(name)
                node.shunned_until = time.monotonic() + _SHUNNED_SECONDS
                self.choosy.add(node.name)
            return self._end(uid, name)
        try:
            grants = annotations.grants_of(pod) or ()
        except InvalidField as error:
            grants = ()
            if uid not in self.residents:
                log.warning("pod %s counts by its node's ledger: %s", pod.title, error.cause)
        by_hami = () if grants else hami.placed_on(pod)
        self._settle(pod, name, grants, by_hami)
        self.reserved.pop(uid, None)
        if by := pod.metadata.deleted_by:
            self.expect_to_leave(uid, name, by)
        node = self.nodes[name]
        is_unbooked = pod.status.phase == "Pending" and not (grants or by_hami)
        if is_unbooked and (requests := whole_requests(pod, self.config)):
            node.unbooked[uid] = requests
        else:
            node.unbooked.pop(uid, None)
        return self._guess_cards(node)

    def _guess_cards(self, node: NodeState) -> None:
        """Keep cards for the pods without a grant, which their agent books only as they start."""
        if not (node.host and (node.unbooked or node.guessed)):
            return
        before, node.guessed = node.guessed, {}
        for uid in before:
            self._rebook(node, uid)
        for uid, requests in node.unbooked.items():
            if uid not in node.held:
                uses = self.fleet.uses[self.fleet.row_of[node.name]]
                node.guessed[uid] = likely_cards(node.host, uses, requests)
                self._rebook(node, uid)
        self._changes += before != node.guessed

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

    def pod_gone(self, uid: str) -> None:
        resident = self.residents.get(uid)
        self.release(uid)
        if resident and (node := self.nodes.get(resident.node)) and uid in node.held:
            self.leaving()  # It forgets those whose nodes have let them go.
            self.expect_to_leave(uid, node.name, time.time())

    def pods_listed(self, uids: set[str]) -> None:
        for uid in self.residents.keys() - uids - self.reserved.keys() - self.holds:
            self.pod_gone(uid)

    def reserve(
        self, pod: objects.Pod, node: str, grants: Sequence[Grant], seconds: float = CHOSEN_SECONDS
    ) -> None:
        self._settle(pod, node, grants, ())
        self.reserved[pod.metadata.uid] = time.monotonic() + seconds

    def unreserve(self, uid: str) -> None:
        if uid in self.reserved:
            self.release(uid)

    def hold(self, pod: objects.Pod, node: str, grants: Sequence[Grant]) -> None:
        self._settle(pod, node, grants, ())
        self.holds.add(pod.metadata.uid)

    def unhold(self, uid: str) -> None:
        if uid in self.holds:
            self.release(uid)

    def expire(self) -> bool:
        """Release expired reservations. True if one is left that should have been bound by now."""
        now = time.monotonic()
        if min(self.reserved.values(), default=now + CHOSEN_SECONDS) <= now:
            for uid in [uid for uid, until in self.reserved.items() if until <= now]:
                self.release(uid)
        first = min(self.reserved.values(), default=now + CHOSEN_SECONDS)
        return first - now < CHOSEN_SECONDS - _LATE_SECONDS

    def _settle(
        self, pod: objects.Pod, name: str, grants: Sequence[Grant], by_hami: Sequence[hami.Placed]
    ) -> None:
        meta, amounts = pod.metadata, self.amounts_of(pod)
        uid, old, gang = meta.uid, self.residents.get(meta.uid), None
        labels, traits = nodes.shared_labels(tuple(meta.labels.items())), traits_of(pod)
        with suppress(InvalidField):
            gang = gang_of(pod)
        node = self._node(name)
        node.free = None
        self.holds.discard(uid)
        known = old and (old.node, old.amounts, old.traits, old.gang, old.by_hami)
        is_same = known == (name, amounts, traits, gang, by_hami)
        if old and is_same and _booked(old.grants) == _booked(grants):
            old.labels = labels
            return
        self.release(uid)
        node = self._node(name)
        selectors = (term.label_selector for term in preferred_pod_terms(pod))
        resident = self.residents[uid] = node.pods[uid] = Resident(
            node=node.name,
            name=meta.name,
            created_at=meta.created_at,
            priority=pod.spec.priority,
            traits=traits,
            labels=labels,
            gang=gang,
            amounts=amounts,
            preferences=tuple(msgspec.json.encode(each) for each in selectors if each),
            grants=grants,
            by_hami=by_hami,
        )
        self._count(uid, resident, 1)
        self._rebook(node, uid)

    def _count(self, uid: str, resident: Resident, sign: int) -> None:
        _tally(self.priorities, resident.priority, sign)
        for selector in resident.preferences:
            _tally(self.preferences, selector, sign)
        if resident.gang:
            members = self.gangs.setdefault(resident.gang.key, set())
            (members.add if sign > 0 else members.discard)(uid)
            if not members:
                del self.gangs[resident.gang.key]

    def placed_members(self, gang: Gang) -> dict[str, Resident]:
        """Return the gang's pods that have a node and are not on their way out, by UID."""
        uids = self.gangs.get(gang.key, set()) - self.holds - self._leaving.keys()
        return {uid: self.residents[uid] for uid in uids}

    def release(self, uid: str) -> None:
        self.reserved.pop(uid, None)
        self.holds.discard(uid)
        if resident := self.residents.pop(uid, None):
            self._changes += 1
            self._count(uid, resident, -1)
            self.quotas.used.add(resident.traits, resident.charge, -1)
            node = self.nodes[resident.node]
            del node.pods[uid]
            node.free = None
            node.unbooked.pop(uid, None)
            if uid not in node.held:
                self._leaving.pop(uid, None)
            self._rebook(node, uid)
            self._guess_cards(node)
            if not (node.uid or node.pods):
                del self.nodes[node.name]

    def _rebook(self, node: NodeState, key: str) -> None:
        if not node.host:
            return None
        resident, grants = node.pods.get(key), node.grants_of(key)
        if not (resident or grants):
            return self.fleet.release(f"{node.name}/{key}")
        if resident:
            self.quotas.used.add(resident.traits, resident.charge, -1)
            resident.charge = charge_of_grants(grants, node.host) if grants else ()
            self.quotas.used.add(resident.traits, resident.charge)
        needs = nodes.needs_of(resident.amounts) if resident else _NO_POD
        return self.fleet.book(f"{node.name}/{key}", node.name, needs, grants)


def _tally(counts: Counter[T], key: T, sign: int) -> None:
    counts[key] += sign
    if not counts[key]:
        del counts[key]


def _booked(grants: Sequence[Grant]) -> set[object]:
    return {
        (g.container, g.device_id, g.memory_bytes, g.compute_percent, g.compute_units)
        for g in grants
    }


def _outside(published: NodeHolders) -> Iterator[tuple[str, Use]]:
    for device_id in {*published.outside_bytes, *published.outside_work}:
        size_bytes = published.outside_bytes.get(device_id, 0)
        is_work = device_id in published.outside_work
        yield (
            device_id,
            Use(outside_bytes=size_bytes, outside_work=is_work, outside_holders=("a program",)),
        )
