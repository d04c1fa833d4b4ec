"""The choice of a node and devices for a pod, or what it lacks on each node."""

import re
import time
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.clients.kube import objects
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish
from gpuyard.cluster.scheduler.nodes import NO_AGENT, NodeState, left_of, needs_of, times_within
from gpuyard.cluster.scheduler.quotas import charge_of_grants, traits_of
from gpuyard.cluster.scheduler.state import State
from gpuyard.model.checks import check_choice
from gpuyard.model.requests import Grant, Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.cluster.baselines import Hami
from gpuyard.placement.cluster.fleet import Fleet, Pod
from gpuyard.placement.cluster.scheduler import POLICIES, Placement, Scheduler
from gpuyard.placement.cluster.shortfall import REASONS, tests_passed
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal

SHUNNED = "its kubelet has just rejected a pod for want of a device plugin"
_HELD = "room there is held for pods that are ahead of it"
# Beyond this many nodes, an event has room only for reasons that many of them share.
_MOST_DETAILED = 6
_MOST_REMEMBERED_PODS = 20_000
_BEST_SCORE = 10


class Lack(Struct, frozen=True):
    reason: str
    # Removing pods from the node would not help.
    is_lasting: bool = True


class Chooser:
    def __init__(self, state: State, config: Config) -> None:
        check_choice(config.policy, "policy", POLICIES)
        self._state, fleet = state, state.fleet
        self._usual = Scheduler(fleet, POLICIES[config.policy](fleet))
        self._by_packing: dict[tuple[bool, bool] | None, Scheduler] = {
            (nodes, devices): Scheduler(
                fleet, Hami(fleet, packs_nodes=nodes, packs_devices=devices)
            )
            for nodes in (True, False)
            for devices in (True, False)
        }
        self._seen: dict[str, None] = {}

    def learn(self, uid: str, needs: Pod, wish: Wish) -> None:
        """Let the policy learn from a pod once, however often it is tried."""
        if uid not in self._seen and wish.requests:
            self._seen[uid] = None
            if len(self._seen) > _MOST_REMEMBERED_PODS:
                del self._seen[next(iter(self._seen))]
            self._usual.observe(_shape(needs, with_models(self._state.fleet, wish)))

    def choose(
        self, pod: objects.Pod, wish: Wish, names: Sequence[str]
    ) -> Placement | dict[str, Lack]:
        state, needs = self._state, needs_of(self._state.amounts_of(pod))
        self.learn(pod.metadata.uid, needs, wish)
        lacks = self._closed(pod, wish, names)
        open_names = [name for name in names if name not in lacks] if lacks else names
        scheduler = self._by_packing.get(wish.packs, self._usual)
        too_large: set[str] = set()
        excess = ""
        while True:
            requests = with_models(state.fleet, wish, too_large)
            # kube-scheduler has found CPU and memory on these nodes, and may know better.
            found = scheduler.choose(_shape(needs, requests), open_names, is_new=False)
            found = found or scheduler.choose(_shape(Pod(), requests), open_names, is_new=False)
            if not found:
                break
            if not (over := self._excess(pod, found)):
                return found
            excess = over
            too_large.add(largest_model(found.grants, self._host(found)))
        if excess:
            return lacks | dict.fromkeys(open_names, Lack(excess))
        return lacks | self._lacks(requests, open_names)

    def prepare(self, pod: objects.Pod, wish: Wish) -> None:
        """Work out ahead what choosing for the pod will need. It books nothing."""
        needs = needs_of(self._state.amounts_of(pod))
        self.learn(pod.metadata.uid, needs, wish)
        shape = _shape(needs, with_models(self._state.fleet, wish))
        self._by_packing.get(wish.packs, self._usual).choose(shape, is_new=False)

    def scores(self, pod: objects.Pod, wish: Wish, names: Sequence[str]) -> dict[str, int]:
        """Score every node that fits from 10 down, by the logarithm of its rank in the policy."""
        state, lacks = self._state, self._closed(pod, wish, names)
        shape = _shape(needs_of(state.amounts_of(pod)), with_models(state.fleet, wish))
        scheduler = self._by_packing.get(wish.packs, self._usual)
        has_quota = bool(state.quotas.limits_on(traits_of(pod)))
        scores, rank, last_cost = {}, -1, None
        for cost, found in scheduler.rank(shape, [name for name in names if name not in lacks]):
            is_over = has_quota and self._excess(pod, found)
            # A node may have a smaller model too.
            if not is_over or isinstance(self.choose(pod, wish, [found.node]), Placement):
                rank, last_cost = rank + (cost != last_cost), cost
                scores[found.node] = max(_BEST_SCORE - rank.bit_length(), 0)
        return scores

    def _host(self, found: Placement) -> Host:
        host = self._state.nodes[found.node].host
        assert host
        return host

    def _excess(self, pod: objects.Pod, found: Placement) -> str:
        quotas = self._state.quotas
        if not quotas.limit(pod.metadata.namespace):
            return ""
        charge = charge_of_grants(found.grants, self._host(found))
        return quotas.excess(traits_of(pod), charge, quotas.used)

    def _closed(self, pod: objects.Pod, wish: Wish, names: Sequence[str]) -> dict[str, Lack]:
        """Return what rules nodes out apart from the room on their devices."""
        state = self._state
        is_particular = wish.nics or any(each.device_ids for each in wish.requests)
        doubtful = names if is_particular else state.choosy and state.choosy.intersection(names)
        lacks = {
            name: Lack(reason)
            for name in doubtful
            if (reason := obstacle(node := state.nodes.get(name), wish) or pause(node, wish))
        }
        # kube-scheduler would give away the CPU and memory that a hold needs.
        for name in state.holds and self._nodes_with_holds().intersection(names).difference(lacks):
            node = state.nodes[name]
            others = (x for uid, x in node.pods.items() if uid != pod.metadata.uid)
            free = left_of(node.allocatable, (other.amounts for other in others))
            if not times_within(state.amounts_of(pod), free):
                lacks[name] = Lack(_HELD, is_lasting=False)
        return lacks

    def _nodes_with_holds(self) -> set[str]:
        return {self._state.residents[uid].node for uid in self._state.holds}

    def _lacks(self, requests: Sequence[Request], names: Sequence[str]) -> dict[str, Lack]:
        fleet, lacks, held = self._state.fleet, {}, self._nodes_with_holds()
        wanted = " and ".join(each.describe() for each in requests)
        by_kind = Lack(f"too few healthy devices of a model and size for {wanted}")
        by_room = Lack(f"no room now for {wanted}", is_lasting=False)
        passed = tests_passed(fleet, _shape(Pod(), requests)).tolist()
        for name in names:
            if (row := fleet.row_of.get(name)) is None:
                lacks[name] = Lack(obstacle(self._state.nodes.get(name), Wish()))
                continue
            lacks[name] = by_kind if REASONS[passed[row]] == "kind" else by_room
            if len(names) <= _MOST_DETAILED:
                # Other tenants' pods stay unnamed.
                uses = {
                    key: replace(
                        use, holders=tuple(f"pod {at}" for at in range(len(set(use.holders))))
                    )
                    for key, use in fleet.uses[row].items()
                }
                refusal = place_together(fleet.node_at(row).host, uses, requests)
                if isinstance(refusal, Refusal):
                    lacks[name] = _detailed(refusal, requests)
            if name in held and not lacks[name].is_lasting:
                lacks[name] = Lack(f"{lacks[name].reason}, and {_HELD}", is_lasting=False)
        return lacks


def with_models(fleet: Fleet, wish: Wish, ruled_out: Collection[str] = ()) -> tuple[Request, ...]:
    """Return the pod's requests, with its type filters turned into the cluster's models."""
    if not (wish.types or ruled_out):
        return wish.requests
    kinds = {(slot.device.vendor, slot.device.name) for slot in fleet.kinds if slot}
    return wish.among(kind for kind in kinds if kind[1] not in ruled_out)


def largest_model(grants: Sequence[Grant], host: Host) -> str:
    """Name the model to rule out when a quota is exceeded.

    A whole card or a percentage costs less on a smaller one.
    """
    largest = max(grants, key=lambda grant: grant.memory_bytes or 0)
    return host.by_id[largest.device_id].device.name


def _detailed(refusal: Refusal, requests: Sequence[Request]) -> Lack:
    why = re.sub(r"pod \d+(, pod \d+)*( and \d+ more)?", "others", refusal.describe())
    whose = f" of container {refusal.request.container}" * (len(requests) > 1)
    wanted = refusal.request.describe() + whose
    if refusal.permanent:
        return Lack(f"{wanted} can never fit ({why})")
    return Lack(f"no room now for {wanted} ({why})", is_lasting=False)


def _shape(needs: Pod, requests: Sequence[Request]) -> Pod:
    return replace(needs, requests=tuple(requests))


def obstacle(node: NodeState | None, wish: Wish) -> str:
    """Say what keeps the pod from the node, however much room it has."""
    if node is None or node.host is None:
        return node.problem if node else NO_AGENT
    for request in wish.requests:
        if node.is_whole and not request.whole:
            return "it offers whole cards only"
        if request.device_ids and not any(
            each.id in request.device_ids for each in node.host.inventory.walk()
        ):
            return "it has none of the devices asked for"
    return "it has no active RDMA NIC" if wish.nics and not node.has_nics else ""


def pause(node: NodeState | None, wish: Wish) -> str:
    """Say why the node should get no such pod for the moment."""
    if node is None or not wish.requests:
        return ""
    reasons = (node.paused.get(request.vendor or "") for request in wish.requests)
    return next(filter(None, reasons), SHUNNED if time.monotonic() < node.shunned_until else "")


def needs_no_agent(state: State, node: NodeState, pod: objects.Pod, wish: Wish) -> bool:
    """Whether the node has no agent, and a vendor's plugin there gives all that the pod asks for.

    HAMi's plugin fails a pod that HAMi has not placed.
    """
    if node.problem != NO_AGENT or node.has_hami or wish.types or wish.nics:
        return False
    if any(each.device_ids or each.excluded_ids for each in wish.requests):
        return False
    own = (name for name in state.gpu_resources_of(pod) if not name.startswith("gpuyard.io/"))
    return all(node.allocatable.get(name) for name in own)
