"""Victims whose end makes room on the devices too. kube-scheduler only counts slots."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.scheduler.nodes import NodeState
from gpuyard.cluster.scheduler.quotas import charge_of_grants, traits_of
from gpuyard.cluster.scheduler.state import State
from gpuyard.model.requests import Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Use
from gpuyard.placement.refusal import Refusal


def victims_on(
    state: State, node: NodeState, requests: Sequence[Request], pod: Pod, given: Sequence[str]
) -> list[str] | None:
    """Return the given victims and as few more as make room, least important first.

    None if no victims would do.
    """
    found = state.fleet.node_at(state.fleet.row_of[node.name])
    namespace, priority = pod.metadata.namespace, pod.spec.priority
    outside: Mapping[str, Use] = found.outside
    staying = {key: grants for key in node.keys() - set(given) if (grants := node.grants_of(key))}

    def fits_without(leaving: set[str]) -> bool:
        uses = dict(outside)
        for key in staying.keys() - leaving:
            found.host.book(uses, staying[key], key)
        placed = place_together(found.host, uses, requests)
        if isinstance(placed, Refusal):
            return False
        charge = Counter(dict(charge_of_grants(placed, found.host)))
        for victim in filter(None, map(node.pods.get, {*given, *leaving})):
            charge.subtract(dict(victim.charge if victim.namespace == namespace else ()))
        return not state.quotas.excess(traits_of(pod), tuple(charge.items()), state.quotas.used)

    lesser = [
        uid
        for uid, other in node.pods.items()
        if uid in staying and other.priority < priority and uid not in state.reserved
    ]
    leaving = set(lesser)
    if not fits_without(leaving):
        return None
    # Room on the cards that the given victims leave is begun already, so others are spared first.
    begun = {grant.device_id for uid in given for grant in node.grants_of(uid)}

    def claim_to_stay(uid: str) -> tuple[int, bool]:
        return node.pods[uid].priority, begun.isdisjoint(x.device_id for x in staying[uid])

    for uid in sorted(lesser, key=claim_to_stay, reverse=True):
        if fits_without(leaving - {uid}):
            leaving.remove(uid)
    return [*given, *sorted(leaving)] or None
