"""ResourceQuota on GPU memory and compute, whose keys Kubernetes stores but does not enforce."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from gpuyard.clients.kube.objects import Quota, quantity
from gpuyard.cluster.dialect import as_mib
from gpuyard.hardware.vendors import VENDORS, Vendors
from gpuyard.model.requests import Grant, Request, Role
from gpuyard.model.units import MIB
from gpuyard.placement.host import Host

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


class Quotas:
    def __init__(self, vendors: Vendors) -> None:
        # What this cluster calls each key.
        self._names = {
            keys[name]: f"limits.{resource}"
            for name, row in vendors.items()
            for keys, resource in (
                (_MEMORY_KEYS, row.resources.memory),
                (_COMPUTE_KEYS, row.resources.compute),
            )
        }
        # By namespace and UID: the quota's name, and its limits.
        self._hard: dict[str, dict[str, tuple[str, dict[str, int]]]] = {}
        self._used: dict[str, Counter[str]] = {}
        self.changes = 0

    def set(self, quota: Quota) -> None:
        limits = {}
        for key, name in self._names.items():
            if name in quota.spec.hard:
                amount = int(quantity(quota.spec.hard[name]) or 0)
                limits[key] = as_mib(amount) if key in _MEMORY_KEYS.values() else amount
        meta = quota.metadata
        known = self._hard.setdefault(meta.namespace, {})
        self.changes += known.get(meta.uid) != (meta.name, limits)
        known[meta.uid] = meta.name, limits

    def remove(self, quota: Quota) -> None:
        self._hard.get(quota.metadata.namespace, {}).pop(quota.metadata.uid, None)
        self.changes += 1

    def keep(self, uids: Iterable[str]) -> None:
        kept = frozenset(uids)
        self.changes += 1
        for namespace, quotas in self._hard.items():
            self._hard[namespace] = {uid: each for uid, each in quotas.items() if uid in kept}

    def add(self, namespace: str, charge: Charge, sign: int) -> None:
        if charge:
            used = self._used.setdefault(namespace, Counter())
            used.update({key: sign * amount for key, amount in charge})
            if not any(used.values()):
                del self._used[namespace]

    def rows(self) -> Iterator[tuple[str, str, int, int]]:
        """Yield the namespace, resource, amount used and tightest limit of each quota key."""
        for namespace, quotas in self._hard.items():
            every = [limits for _, limits in quotas.values()]
            used = self._used.get(namespace, Counter())
            for key in {key for limits in every for key in limits}:
                least = min(limits[key] for limits in every if key in limits)
                yield namespace, self._names[key].removeprefix("limits."), used[key], least

    def limit(self, namespace: str) -> bool:
        return any(limits for _, limits in self._hard.get(namespace, {}).values())

    def excess(self, namespace: str, charge: Charge) -> str:
        """Say which quota the charge would exceed, or return nothing."""
        used = self._used.get(namespace, Counter())
        for name, limits in self._hard.get(namespace, {}).values():
            for key, amount in charge:
                if key in limits and used[key] + amount > limits[key]:
                    return (
                        f"exceeded quota {name}: {self._names[key]} needs {amount}, "
                        f"with {used[key]} of {limits[key]} used"
                    )
        return ""
