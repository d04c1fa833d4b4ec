"""Selectors, taints and affinities, as far as planning needs them.

kube-scheduler stays the judge. These only keep a plan from what it is sure to refuse.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import msgspec

from gpuyard.clients.kube.objects import Pod, PodTerm, Requirement, Selector, Taint

Labels = Mapping[str, str]
SOFT_EFFECT = "PreferNoSchedule"


def meets(requirement: Requirement, value: str | None) -> bool:
    values = requirement.values or []
    match requirement.operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if requirement.operator == "Gt" else difference < 0


def selects(selector: Selector | None, labels: Labels) -> bool:
    """Whether the labels match. An empty selector matches all, and a missing one none."""
    if selector is None or not selector.match_labels.items() <= labels.items():
        return False
    return all(meets(each, labels.get(each.key)) for each in selector.match_expressions)


def selects_json(selector: bytes, labels: Labels) -> bool:
    return selects(_decoded(selector), labels)


@lru_cache(4096)
def _decoded(selector: bytes) -> Selector:
    return msgspec.json.decode(selector, type=Selector)


def _selects_node(term: Selector, name: str, labels: Labels) -> bool:
    if not (term.match_expressions or term.match_fields):
        return False
    return selects(term, labels) and all(meets(each, name) for each in term.match_fields)


def _tolerates(pod: Pod, taint: Taint) -> bool:
    return any(
        each.effect in ("", taint.effect)
        and each.key in ("", taint.key)
        and (each.operator == "Exists" or each.value == taint.value)
        for each in pod.spec.tolerations
    )


def admits(pod: Pod, name: str, labels: Labels, taints: Sequence[Taint]) -> bool:
    """Whether the pod's node selector, required node affinity and tolerations allow the node."""
    if not pod.spec.node_selector.items() <= labels.items():
        return False
    if required := pod.spec.affinity.node_affinity.required:
        terms = required.node_selector_terms or ()
        if not any(_selects_node(term, name, labels) for term in terms):
            return False
    return all(taint.effect == SOFT_EFFECT or _tolerates(pod, taint) for taint in taints)


def soft_taints(pod: Pod, taints: Sequence[Taint]) -> int:
    """Count the PreferNoSchedule taints that the pod does not tolerate."""
    return sum(taint.effect == SOFT_EFFECT and not _tolerates(pod, taint) for taint in taints)


def liking(pod: Pod, name: str, labels: Labels, taints: Sequence[Taint]) -> tuple[int, int]:
    """Rank a node by its soft taints, then by the pod's preferred node affinity. More is better."""
    preferred = pod.spec.affinity.node_affinity.preferred
    weight = sum(x.weight for x in preferred if _selects_node(x.preference, name, labels))
    return -soft_taints(pod, taints), weight


def preferred_pod_terms(pod: Pod) -> Iterator[PodTerm]:
    for affinity in (pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity):
        yield from (each.pod_affinity_term for each in affinity.preferred)


def has_soft_terms(pod: Pod) -> bool:
    spreads = pod.spec.topology_spread_constraints
    if any(each.when_unsatisfiable == "ScheduleAnyway" for each in spreads):
        return True
    return bool(pod.spec.affinity.node_affinity.preferred or any(preferred_pod_terms(pod)))


def host_ports(pod: Pod) -> frozenset[tuple[str, int]]:
    ports = (port for _, each, role in pod.members() if role != "init" for port in each.ports)
    return frozenset((port.protocol, port.host_port) for port in ports if port.host_port)


def minds_neighbours(pod: Pod) -> bool:
    """Whether another pod can keep it from a node by more than the resources that it takes."""
    spreads = pod.spec.topology_spread_constraints
    if any(each.when_unsatisfiable == "DoNotSchedule" for each in spreads):
        return True
    return bool(pod.spec.affinity.pod_anti_affinity.required or host_ports(pod))


def names_peer(term: PodTerm, peer: Pod) -> bool:
    """Whether the term is sure to match another pod of its own pod's namespace."""
    is_here = peer.metadata.namespace in term.namespaces or term.namespace_selector == Selector()
    if not is_here and (term.namespaces or term.namespace_selector):
        return False
    return selects(term.label_selector, peer.metadata.labels)
