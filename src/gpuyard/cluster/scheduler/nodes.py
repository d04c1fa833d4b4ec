"""A node and its pods, in as little memory as 50,000 pods allow."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from gpuyard.clients.kube import objects
from gpuyard.cluster import hami
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import KATALYST_MEMORY, PRIORITY
from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.membership import Gang
from gpuyard.cluster.scheduler.quotas import Charge, Traits
from gpuyard.model.requests import Grant, Request
from gpuyard.placement.cluster.fleet import Pod
from gpuyard.placement.host import Host

NO_AGENT = "no agent has published its devices"
# Kubernetes' own resources by name, with CPU in millicores.
Amounts = Mapping[str, int]
_MOST_AMOUNT = 1 << 53


class Resident(Struct, kw_only=True, gc=False):
    """A pod that is on a node, or for which room is reserved or held there."""

    node: str
    name: str
    created_at: float | None
    priority: int
    traits: Traits
    labels: matching.Labels
    gang: Gang | None
    amounts: Amounts
    # The selectors of its preferred pod affinities, as JSON.
    preferences: tuple[bytes, ...]
    grants: Sequence[Grant] = ()
    by_hami: Sequence[hami.Placed] = ()
    charge: Charge = ()

    @property
    def namespace(self) -> str:
        return self.traits.namespace


class NodeState(Struct, kw_only=True):
    name: str
    uid: str = ""
    labels: matching.Labels = {}
    taints: Sequence[objects.Taint] = ()
    allocatable: Amounts = {}
    # None until its agent has published, and while that cannot be read.
    host: Host | None = None
    problem: str = NO_AGENT
    has_hami: bool = False
    # The memory of the cards that HAMi has registered.
    hami_bytes: int = 0
    is_whole: bool = False
    has_nics: bool = False
    # By vendor, the slots of its healthy cards.
    slots: Mapping[str, int] = {}
    paused: dict[str, str] = {}
    shunned_until: float = 0
    amd_addresses: dict[str, str] = {}
    pods: dict[str, Resident] = {}
    # What its ledger holds, by pod UID or a local job's id.
    held: dict[str, Sequence[Grant]] = {}
    # Pods that came without a grant and have not started: what they need, and what they may take.
    unbooked: dict[str, Sequence[Request]] = {}
    guessed: dict[str, Sequence[Grant]] = {}
    # What is left of `allocatable`, holds aside. None when it has to be summed again.
    free: Amounts | None = None
    devices_hash: int = 0
    whole_hash: int = 0

    def grants_of(self, key: str) -> Sequence[Grant]:
        """Return a pod's own grants, or else the ledger's, which outlast a pod that vanishes."""
        resident = self.pods.get(key)
        own = resident.grants if resident else ()
        if resident and resident.by_hami and self.host:
            own = hami.grants_for(resident.by_hami, self.host.inventory, self.amd_addresses)
        return own or self.held.get(key) or self.guessed.get(key, ())

    def keys(self) -> set[str]:
        return {*self.pods, *self.held}

    def admits(self, pod: objects.Pod) -> bool:
        return bool(self.uid) and matching.admits(pod, self.name, self.labels, self.taints)


@lru_cache(4096)
def shared_labels(items: tuple[tuple[str, str], ...]) -> matching.Labels:
    return {sys.intern(key): sys.intern(value) for key, value in items}


@lru_cache(4096)
def shared_amounts(items: tuple[tuple[str, str | int | float], ...]) -> Amounts:
    """Parse quantities. Equal ones give the same mapping, which must not be changed."""
    found = {}
    for name, given in items:
        amount = (objects.quantity(given) or 0) * (1000 if name == "cpu" else 1)
        found[sys.intern(name)] = min(max(int(amount), 0), _MOST_AMOUNT)
    return found


def uncounted_resources(config: Config) -> frozenset[str]:
    """Return the resources that the chart tells kube-scheduler to ignore."""
    names = {PRIORITY, KATALYST_MEMORY, *(f"gpuyard.io/{vendor}-milli" for vendor in config.rows)}
    for row in config.rows.values():
        names.update((row.resources.memory, row.resources.memory_percent, row.resources.compute))
    return frozenset(names)


def amounts_of(pod: objects.Pod, uncounted: frozenset[str]) -> Amounts:
    """Return what kube-scheduler counts of the pod."""
    spec = pod.spec
    given = spec.containers[0].resources.requests if spec.containers else {}
    if len(spec.containers) > 1 or spec.init_containers or spec.overhead or spec.resources.requests:
        names = {name for _, each, _ in pod.members() for name in each.resources.requests}
        names.update(spec.overhead, spec.resources.requests)
        given = {name: str(pod.requested(name)) for name in sorted(names)}
    return shared_amounts((("pods", 1), *(x for x in given.items() if x[0] not in uncounted)))


def needs_of(amounts: Amounts) -> Pod:
    return _needs(amounts.get("cpu", 0), amounts.get("memory", 0))


@lru_cache(4096)
def _needs(cpu_millicores: int, memory_bytes: int) -> Pod:
    return Pod(cpu_millicores=cpu_millicores, memory_bytes=memory_bytes)


def left_of(total: Amounts, taken: Iterable[Amounts]) -> Amounts:
    left = dict(total)
    for amounts in taken:
        for name, amount in amounts.items():
            left[name] = left.get(name, 0) - amount
    return left


def times_within(wanted: Amounts, free: Amounts) -> int:
    """Return how many pods with these amounts the free ones are enough for."""
    return max(min(free.get(name, 0) // amount for name, amount in wanted.items() if amount), 0)
