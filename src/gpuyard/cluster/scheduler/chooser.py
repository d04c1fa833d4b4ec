"""The choice of a node and devices for a pod, or what it lacks on each node."""

import re
import time
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.clients.kube import objects
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish
from gpuyard.cluster.scheduler.nodes import NO_AGENT, NodeState, needs_of
from gpuyard.cluster.scheduler.quotas import charge_of_grants, traits_of
from gpuyard.cluster.scheduler.state import State
from gpuyard.model.checks import check_choice
from gpuyard.model.requests import Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.cluster.baselines import Hami
from gpuyard.placement.cluster.fleet import Pod
from gpuyard.placement.cluster.scheduler import POLICIES, Placement, Scheduler
from gpuyard.placement.cluster.shortfall import REASONS, tests_passed
from gpuyard.placement.refusal import Refusal

SHUNNED = "its kubelet has just rejected a pod for want of a device plugin"
# Beyond this many nodes, an event has room only for reasons that many of them share.
_MOST_DETAILED = 6
_MOST_REMEMBERED_PODS = 20_000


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

    def requests(self, wish: Wish, ruled_out: Collection[str] = ()) -> tuple[Request, ...]:
        """Return the pod's requests, with its type filters turned into the cluster's models."""
        if not (wish.types or ruled_out):
            return wish.requests
        kinds = {(slot.device.vendor, slot.device.name) for slot in self._state.fleet.kinds if slot}
        allowed = sorted(
            name for v, name in kinds if wish.allows(v, name) and name not in ruled_out
        )
        return tuple(replace(each, models=tuple(allowed or [""])) for each in wish.requests)

    def learn(self, uid: str, needs: Pod, wish: Wish) -> None:
        """Let the policy learn from a pod once, however often it is tried."""
        if uid not in self._seen and wish.requests:
            self._seen[uid] = None
            if len(self._seen) > _MOST_REMEMBERED_PODS:
                del self._seen[next(iter(self._seen))]
            self._usual.observe(_shape(needs, self.requests(wish)))

    def choose(
        self, pod: objects.Pod, wish: Wish, names: Sequence[str]
    ) -> Placement | dict[str, Lack]:
        state, needs, traits = self._state, needs_of(self._state.amounts_of(pod)), traits_of(pod)
        self.learn(pod.metadata.uid, needs, wish)
        is_particular = wish.nics or any(each.device_ids for each in wish.requests)
        doubtful = names if is_particular else state.choosy and state.choosy.intersection(names)
        lacks = {
            name: Lack(reason)
            for name in doubtful
            if (reason := obstacle(state.nodes.get(name), wish))
        }
        open_names = [name for name in names if name not in lacks] if lacks else names
        scheduler = self._by_packing.get(wish.packs, self._usual)
        too_large: set[str] = set()
        excess = ""
        while True:
            requests = self.requests(wish, too_large)
            # kube-scheduler has found CPU and memory on these nodes, and may know better.
            found = scheduler.choose(_shape(needs, requests), open_names, is_new=False)
            found = found or scheduler.choose(_shape(Pod(), requests), open_names, is_new=False)
            if not found:
                break
            host = state.nodes[found.node].host
            assert host
            if not state.quotas.limits_on(traits):
                return found
            if not (
                over := state.quotas.excess(
                    traits, charge_of_grants(found.grants, host), state.quotas.used
                )
            ):
                return found
            # A whole card or a percentage costs less on a smaller model.
            excess = over
            largest = max(found.grants, key=lambda grant: grant.memory_bytes or 0)
            too_large.add(host.by_id[largest.device_id].device.name)
        if excess:
            return lacks | dict.fromkeys(open_names, Lack(excess))
        return lacks | self._lacks(requests, open_names)

    def _lacks(self, requests: Sequence[Request], names: Sequence[str]) -> dict[str, Lack]:
        fleet, lacks = self._state.fleet, {}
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
        return lacks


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
        if reason := node.paused.get(request.vendor or ""):
            return reason
        if node.is_whole and not request.whole:
            return "it offers whole cards only"
        if request.device_ids and not any(
            each.id in request.device_ids for each in node.host.inventory.walk()
        ):
            return "it has none of the devices asked for"
    if wish.nics and not node.has_nics:
        return "it has no active RDMA NIC"
    return SHUNNED if time.monotonic() < node.shunned_until else ""
