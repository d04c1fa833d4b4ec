"""The pods that have no node yet, and what kube-scheduler has said about them."""

import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

import msgspec

from gpuyard.backends.kubernetes.annotations import RETRIED
from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.dialect import Wish
from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.membership import Gang, gang_of
from gpuyard.cluster.scheduler.nodes import Amounts, times_within
from gpuyard.cluster.scheduler.quotas import Traits, traits_of
from gpuyard.cluster.scheduler.state import State
from gpuyard.model.errors import InvalidField

_MOST_REMEMBERED_DELETIONS, _MOST_SKIPPED = 4096, 16


class Waiter:
    def __init__(self, pod: Pod, gang: Gang | None, state: State) -> None:
        self.pod, self.uid, self.gang, self._state = pod, pod.metadata.uid, gang, state
        # When kube-scheduler last asked about it. None if it never has.
        self.heard_at: float | None = None
        # The nodes that kube-scheduler refused though they had room, as for a volume's zone.
        self.barred: frozenset[str] = frozenset()
        # By node, whom kube-scheduler would preempt for what it counts itself.
        self.victims: Mapping[str, Sequence[str]] = {}

    @cached_property
    def is_valid(self) -> bool:
        try:
            return bool(self.wish)
        except InvalidField:
            return False

    @cached_property
    def wish(self) -> Wish:
        return self._state.wish_of(self.pod)

    @cached_property
    def amounts(self) -> Amounts:
        return self._state.amounts_of(self.pod)

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.pod)

    @cached_property
    def created_at(self) -> float:
        return self.pod.metadata.created_at or 0

    @cached_property
    def host_ports(self) -> frozenset[tuple[str, int]]:
        return matching.host_ports(self.pod)

    @cached_property
    def shape(self) -> int:
        """A number that is equal for pods that can stand in for each other."""
        spec = self.pod.spec
        terms = self.wish.types, self.amounts, spec.node_selector, spec.affinity, spec.tolerations
        asked = self.wish.requests, self.wish.nics, self.traits, self.host_ports
        return hash((asked, msgspec.json.encode(terms)))

    @property
    def is_ours(self) -> bool:
        is_named = self.pod.spec.scheduler_name == self._state.config.scheduler_name
        return is_named or self.heard_at is not None

    @property
    def nominated(self) -> str:
        return self.pod.status.nominated_node_name


class Waiting:
    """The pending pods that ask for devices or belong to a gang."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.pods: dict[str, Waiter] = {}
        # By the gang's key and UID: its pending pods, and the owners of those that have succeeded.
        self.gangs: dict[str, dict[str, Waiter]] = {}
        self.succeeded: dict[str, dict[str, list[str]]] = {}
        # Those that have not been filtered yet, in the order of arrival, which is kube-scheduler's.
        self._queued: OrderedDict[str, Waiter] = OrderedDict()
        # kube-scheduler may ask about a pod after the watch has shown its deletion.
        self._deleted: dict[str, None] = {}
        # Rises with whatever may let a gang start.
        self.changes = 0

    def pod_changed(self, pod: Pod) -> None:
        meta, old = pod.metadata, self.pods.get(pod.metadata.uid)
        if pod.spec.node_name or pod.has_ended or meta.deletion_timestamp:
            self._remove(meta.uid)
            if pod.status.phase == "Succeeded" and (gang := _gang(pod)):
                self.succeeded.setdefault(gang.key, {})[meta.uid] = meta.owner_uids
                self.changes += 1
        elif old and _terms(old.pod) == _terms(pod):
            self.changes += bool(old.gang) and old.nominated != pod.status.nominated_node_name
            old.pod = pod
        elif (new := self._add(pod)) and old:
            new.heard_at = old.heard_at

    def _add(self, pod: Pod) -> Waiter | None:
        self._remove(pod.metadata.uid)
        gang = _gang(pod)
        if not (gang or any(self._state.gpu_resources_of(pod))):
            return None
        waiter = self.pods[pod.metadata.uid] = Waiter(pod, gang, self._state)
        if not (gang or pod.spec.scheduling_gates):
            self._queued[waiter.uid] = waiter
        if gang:
            self.gangs.setdefault(gang.key, {})[waiter.uid] = waiter
            self.changes += 1
        return waiter

    def _remove(self, uid: str) -> None:
        self._queued.pop(uid, None)
        if (waiter := self.pods.pop(uid, None)) and waiter.gang:
            self.changes += 1
            del self.gangs[waiter.gang.key][uid]
            if not self.gangs[waiter.gang.key]:
                del self.gangs[waiter.gang.key]

    def pod_gone(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        self._remove(uid)
        self._deleted[uid] = None
        if len(self._deleted) > _MOST_REMEMBERED_DELETIONS:
            del self._deleted[next(iter(self._deleted))]
        if (gang := _gang(pod)) and gang.key in self.succeeded:
            self.succeeded[gang.key].pop(uid, None)
            if not self.succeeded[gang.key]:
                del self.succeeded[gang.key]

    def pods_listed(self, uids: set[str]) -> None:
        for uid in self.pods.keys() - uids:
            self._remove(uid)
        left = {
            key: {uid: owners for uid, owners in members.items() if uid in uids}
            for key, members in self.succeeded.items()
        }
        self.succeeded = {key: members for key, members in left.items() if members}

    def likely_after(self, uid: str) -> Waiter | None:
        """Guess which pod kube-scheduler will filter after this one."""
        if uid not in self._queued:
            return None
        first = list(islice(self._queued, _MOST_SKIPPED))
        # It does not come with those that its own filters refuse, nor with another scheduler's.
        for earlier in first[: first.index(uid)] if uid in first else first[:1]:
            del self._queued[earlier]
        del self._queued[uid]
        return next(iter(self._queued.values()), None)

    def asked_about(self, pod: Pod) -> Waiter | None:
        """Return the waiter that kube-scheduler asks about, which the watch may not have shown."""
        uid, state = pod.metadata.uid, self._state
        if uid in self._deleted or (uid in state.residents and uid not in state.holds):
            return None
        if waiter := self.pods.get(uid) or self._add(pod):
            self.changes += bool(waiter.gang) and waiter.heard_at is None
            waiter.heard_at = time.monotonic()
        return waiter

    def offered(self, waiter: Waiter, names: Collection[str], unsure: Collection[str]) -> None:
        """Note which nodes passed kube-scheduler's filters. Those in `unsure` prove nothing."""
        state = self._state
        refused = map(state.nodes.__getitem__, state.nodes.keys() - {*names, *unsure})
        barred = frozenset(
            node.name
            for node in refused
            if times_within(waiter.amounts, state.free_on(node)) and node.admits(waiter.pod)
        )
        self.changes += bool(waiter.gang) and barred != waiter.barred
        waiter.barred = barred


def _gang(pod: Pod) -> Gang | None:
    with suppress(InvalidField):
        return gang_of(pod)
    return None


def _terms(pod: Pod) -> object:
    return pod.spec, pod.metadata.labels, pod.metadata.annotations | {RETRIED: ""}
