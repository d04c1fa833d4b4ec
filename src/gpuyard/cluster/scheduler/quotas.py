"""ResourceQuota on GPU memory and compute.

Kubernetes ignores the `limits.` form of these keys. For the `requests.` form it adds up what pods
write, which leaves out whole cards, percentages and the number of devices.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from gpuyard.clients.kube.objects import Pod, Quota, Requirement, quantity
from gpuyard.cluster.dialect import as_mib
from gpuyard.cluster.scheduler.matching import meets, preferred_pod_terms
from gpuyard.hardware.vendors import VENDORS, Vendors
from gpuyard.model.requests import Grant, Request, Role
from gpuyard.model.units import MIB
from gpuyard.placement.host import Host

# The scheduling gate that keeps a pod from another scheduler until its quota has room.
GATE = "gpuyard.io/quota"
# On a quota: the use of its `requests.` keys, whose place in the status is Kubernetes' own.
USED = "gpuyard.io/used"
# A quota's keys, by their usual names, with MiB or percent for each.
Charge = tuple[tuple[str, int], ...]
_MEMORY_KEYS = {name: f"limits.{vendor.resources.memory}" for name, vendor in VENDORS.items()}
_COMPUTE_KEYS = {name: f"limits.{vendor.resources.compute}" for name, vendor in VENDORS.items()}


def _at_peak(amounts: Iterable[tuple[str, Role, str, int]]) -> Charge:
    """Sum a pod's amounts at its peak. Each has a container's name and role, a key and a size."""
    sidecars: Counter[str] = Counter()
    mains: Counter[str] = Counter()
    inits: dict[str, Counter[str]] = {}
    for container, role, key, amount in amounts:
        lasting = sidecars if role == "sidecar" else mains
        (inits.setdefault(container, Counter()) if role == "init" else lasting)[key] += amount
    for each in inits.values():
        mains |= each
    return tuple((sidecars + mains).items())


def charge_of_grants(grants: Sequence[Grant], host: Host) -> Charge:
    def amounts() -> Iterator[tuple[str, Role, str, int]]:
        for grant in grants:
            slot = host.by_id.get(grant.planned_id)
            if slot and (vendor := slot.device.vendor) in VENDORS:
                memory_mib = -(-(grant.memory_bytes or 0) // MIB)
                percent = grant.compute_percent or 0
                if grant.whole:
                    percent = 100 * (slot.device.memory_bytes or 1) // (slot.card.memory_bytes or 1)
                yield grant.container, grant.role, _MEMORY_KEYS[vendor], memory_mib
                yield grant.container, grant.role, _COMPUTE_KEYS[vendor], percent

    return _at_peak(amounts())


def least_charge(requests: Sequence[Request]) -> Charge:
    """Return the least that a pod can be charged.

    Before its cards are known, a percentage of memory costs 1 MiB.
    """

    def amounts() -> Iterator[tuple[str, Role, str, int]]:
        for each in requests:
            vendor, count = each.vendor or "", each.count or 1
            memory_mib = -(-(each.memory_bytes or 1) // MIB)
            percent = 1 if each.whole else each.compute_percent or 0
            yield each.container, each.role, _MEMORY_KEYS[vendor], count * memory_mib
            yield each.container, each.role, _COMPUTE_KEYS[vendor], count * percent

    return _at_peak(amounts())


class Traits(Struct, frozen=True, cache_hash=True):
    """What decides which quotas a pod counts toward."""

    namespace: str
    priority_class: str
    has_deadline: bool
    is_best_effort: bool
    crosses_namespaces: bool

    def are_in(self, scope: Requirement) -> bool:
        return {
            "Terminating": self.has_deadline,
            "NotTerminating": not self.has_deadline,
            "BestEffort": self.is_best_effort,
            "NotBestEffort": not self.is_best_effort,
            "CrossNamespacePodAffinity": self.crosses_namespaces,
            "PriorityClass": meets(scope, self.priority_class or None),
        }.get(scope.scope_name, False)


_shared_traits = lru_cache(4096)(Traits)


def traits_of(pod: Pod) -> Traits:
    spec, affinity = pod.spec, pod.spec.affinity
    every = (
        spec.resources,
        *(each.resources for each in (*spec.containers, *spec.init_containers)),
    )
    is_best_effort = not any(
        quantity(given[name])
        for each in every
        for given in (each.requests, each.limits)
        for name in ("cpu", "memory")
        if name in given
    )
    terms = (
        *affinity.pod_affinity.required,
        *affinity.pod_anti_affinity.required,
        *preferred_pod_terms(pod),
    )
    return _shared_traits(
        pod.metadata.namespace,
        spec.priority_class_name,
        spec.active_deadline_seconds is not None,
        is_best_effort,
        any(term.namespaces or term.namespace_selector for term in terms),
    )


class Usage:
    """Sums of charges, kept apart by traits so that any quota's scopes can be applied to them."""

    def __init__(self) -> None:
        self._sums: dict[str, dict[Traits, Counter[str]]] = {}

    def add(self, traits: Traits, charge: Charge, sign: int = 1) -> None:
        if charge:
            own = self._sums.setdefault(traits.namespace, {})
            used = own.get(traits) or own.setdefault(traits, Counter())
            for key, amount in charge:
                used[key] += sign * amount
            if not any(used.values()):
                del own[traits]
            if not own:
                del self._sums[traits.namespace]

    def under(self, limit: "Limit") -> int:
        own = self._sums.get(limit.namespace, {})
        return sum(used[limit.key] for traits, used in own.items() if limit.applies_to(traits))


class Limit(Struct, frozen=True, kw_only=True):
    """One key of one quota."""

    namespace: str
    quota: str
    scopes: list[Requirement]
    key: str
    # The key as the quota writes it.
    name: str
    most: int

    def applies_to(self, traits: Traits) -> bool:
        return all(map(traits.are_in, self.scopes))


class Quotas:
    def __init__(self, vendors: Vendors) -> None:
        # The keys, by what this cluster calls them.
        self._keys = {
            f"{form}.{resource}": keys[name]
            for name, row in vendors.items()
            for form in ("limits", "requests")
            for keys, resource in (
                (_MEMORY_KEYS, row.resources.memory),
                (_COMPUTE_KEYS, row.resources.compute),
            )
        }
        # By namespace and UID, the quotas that have any of those keys.
        self._known: dict[str, dict[str, tuple[Quota, list[Limit]]]] = {}
        self.used = Usage()
        self.changes = 0

    def set(self, quota: Quota) -> None:
        meta, spec, limits = quota.metadata, quota.spec, []
        scopes = [Requirement(scope_name=name, operator="Exists") for name in spec.scopes]
        scopes += spec.scope_selector.match_expressions
        for name in sorted(spec.hard.keys() & self._keys.keys()):
            key, amount = self._keys[name], int(quantity(spec.hard[name]) or 0)
            limit = Limit(
                namespace=meta.namespace,
                quota=meta.name,
                scopes=scopes,
                key=key,
                name=name,
                most=as_mib(amount) if key in _MEMORY_KEYS.values() else amount,
            )
            limits.append(limit)
        known = self._known.setdefault(meta.namespace, {})
        _, before = known.pop(meta.uid, (None, []))
        self.changes += before != limits
        if limits:
            known[meta.uid] = quota, limits

    def remove(self, quota: Quota) -> None:
        self._known.get(quota.metadata.namespace, {}).pop(quota.metadata.uid, None)
        self.changes += 1

    def keep(self, uids: Iterable[str]) -> None:
        kept = frozenset(uids)
        self.changes += 1
        for namespace, quotas in self._known.items():
            self._known[namespace] = {uid: each for uid, each in quotas.items() if uid in kept}

    def __iter__(self) -> Iterator[tuple[Quota, list[Limit]]]:
        return (each for quotas in self._known.values() for each in quotas.values())

    def limit(self, namespace: str) -> bool:
        """Whether any quota of the namespace limits GPU memory or compute."""
        return bool(self._known.get(namespace))

    def limits_on(self, traits: Traits) -> list[Limit]:
        quotas = self._known.get(traits.namespace, {}).values()
        return [limit for _, limits in quotas for limit in limits if limit.applies_to(traits)]

    def excess(self, traits: Traits, charge: Charge, *usages: Usage) -> str:
        """Say which quota the charge would exceed on top of these usages, or return nothing."""
        for limit in self.limits_on(traits):
            if amount := dict(charge).get(limit.key):
                used = sum(usage.under(limit) for usage in usages)
                if used + amount > limit.most:
                    return (
                        f"exceeded quota {limit.quota}: {limit.name} needs {amount}, "
                        f"with {used} of {limit.most} used"
                    )
        return ""


def status_patch(quota: Quota, used: dict[str, int]) -> dict[str, object]:
    """Return the change that makes the quota show this use of its keys. Empty if it does."""
    patch: dict[str, object] = {}
    own = {name: amount for name, amount in used.items() if name.startswith("limits.")}
    if any(quantity(quota.status.used.get(name, -1)) != amount for name, amount in own.items()):
        patch["status"] = {"used": {name: str(amount) for name, amount in own.items()}}
    text = ", ".join(f"{name}: {amount}" for name, amount in used.items() if name not in own)
    if text != quota.metadata.annotations.get(USED, ""):
        patch["metadata"] = {"annotations": {USED: text or None}}
    return patch
