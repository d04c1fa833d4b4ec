"""The verbs that kube-scheduler calls. Their types have no JSON tags, so keys are in PascalCase."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish
from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.admission import ClusterView
from gpuyard.cluster.scheduler.chooser import SHUNNED, Chooser, Lack, needs_no_agent
from gpuyard.cluster.scheduler.controller import Controller
from gpuyard.cluster.scheduler.membership import Gang, gang_of
from gpuyard.cluster.scheduler.state import BOUND_SECONDS, CHOSEN_SECONDS
from gpuyard.ledger.timings import Timings
from gpuyard.model.errors import ClusterError, GpuyardError, InvalidField
from gpuyard.model.requests import Grant
from gpuyard.placement.cluster.scheduler import Placement

Reply = dict[str, Any]
# The nodes for kube-scheduler to choose from, or what the pod lacks on each.
Answer = list[str] | dict[str, Lack]
_NOT_READY = "gpuyard is still reading the cluster"
_BINDERS = 16
_MOST_UNDECIDED = 1024


class _Nodes(Struct):
    items: list[Raw] | None = None


class FilterArgs(Struct, rename="pascal"):
    pod: objects.Pod
    node_names: list[str] | None = None
    nodes: _Nodes | None = None


class BindArgs(Struct, rename="pascal"):
    pod_name: str
    pod_namespace: str
    node: str
    pod_uid: str = field(name="PodUID")


class _Victim(objects.Object, kw_only=True):
    uid: str = field(default="", name="UID")


class _Victims(Struct, rename="pascal"):
    pods: list[_Victim] | None = None
    violations: int = field(default=0, name="NumPDBViolations")


class PreemptArgs(Struct, rename="pascal"):
    pod: objects.Pod
    node_name_to_meta_victims: dict[str, _Victims] | None = None
    node_name_to_victims: dict[str, _Victims] | None = None


class Extender:
    def __init__(self, api: Api, config: Config) -> None:
        self.config, self._api, self.lock = config, api, threading.Lock()
        self.controller = Controller(api, config, self.lock)
        self.state, self._waiting = self.controller.state, self.controller.waiting
        self._planner = self.controller.planner
        self.view, self.chooser = ClusterView(self.state, self.lock), Chooser(self.state, config)
        self.is_ready = False
        self.timings, self.bindings = Timings(), {"bound": 0, "failed": 0}
        self._binders = ThreadPoolExecutor(_BINDERS)
        # By UID, the pods whose node kube-scheduler chooses. Each is reserved at its bind call.
        self._undecided: dict[str, objects.Pod] = {}
        # The latest pod that was filtered, its nodes' scores, and the arrival of its bind call.
        self._latest_uid, self._scores = "", dict[str, int]()
        self.choice: Future[None] | None = None

    def filter(self, args: FilterArgs) -> Reply:
        """Answer with one node, on which the pod's devices are reserved.

        Where kube-scheduler has preferences to weigh, answer with every node that fits.
        """
        if not self.is_ready:
            return {"Error": _NOT_READY}
        began_at = time.monotonic()
        whole = {
            msgspec.json.decode(item, type=objects.Object).metadata.name: item
            for item in (args.nodes and args.nodes.items) or ()
        }
        names = args.node_names or list(whole)
        with self.lock:
            self.controller.lead()
            self._latest_uid, self._scores, self.choice = args.pod.metadata.uid, {}, None
            may_clear = self.state.expire()
            found = self._answer(args.pod, names)
            self.controller.answered(args.pod, is_refused=isinstance(found, dict))
            if found is not names:
                self.timings.decisions.add(time.monotonic() - began_at)
        reply, names = (_refusal(found, may_clear), []) if isinstance(found, dict) else ({}, found)
        if args.nodes is None:
            return reply | {"NodeNames": names}
        return reply | {"Nodes": {"items": [whole[name] for name in names if name in whole]}}

    def _answer(self, pod: objects.Pod, names: list[str]) -> Answer:
        state, uid = self.state, pod.metadata.uid
        state.unreserve(uid)
        try:
            wish, gang = self.state.wish_of(pod), gang_of(pod)
        except InvalidField as error:
            return dict.fromkeys(names, Lack(error.cause))
        if uid in state.residents and uid not in state.holds:
            return dict.fromkeys(names, Lack("the pod is already on a node"))
        # kube-scheduler tries a nominated node by itself first, which says nothing of the others.
        offered = None if names == [pod.status.nominated_node_name] else names
        if gang and (found := self._answer_member(pod, gang, names, offered)) is not None:
            return found
        self._planner.look()
        if node := self._take_seat(uid, names):
            return [node]
        if not wish.requests:
            return self._leave_open(pod, names)
        chosen = self.chooser.choose(pod, wish, names)
        if isinstance(chosen, Placement):
            if len(names) > 1 and self._has_preferences(pod, chosen.node):
                self._scores = self.chooser.scores(pod, wish, names)
                if len(self._scores) > 1:
                    self.choice = Future()
                    return self._leave_open(pod, list(self._scores))
            self._reserve(pod, chosen)
            return [chosen.node]
        if others := self._without_agent(pod, wish, names):
            return self._leave_open(pod, others)
        if waiter := self._waiting.asked_about(pod):
            self._planner.consider(waiter, offered)
        return chosen

    def _answer_member(
        self, pod: objects.Pod, gang: Gang, names: list[str], offered: list[str] | None
    ) -> Answer | None:
        """Answer for a gang's member. None if the gang has started, so that it goes by itself."""
        plans, waiter = self._planner.plans, self._waiting.asked_about(pod)
        if not waiter:
            return dict.fromkeys(names, Lack("the pod has been deleted"))
        if not (node := plans.arrive(gang.key, waiter.uid, names)):
            if offered is not None and waiter.is_valid:
                self._planner.hear(waiter, offered)
            self._planner.look()
            node = plans.arrive(gang.key, waiter.uid, names)
        if not node and offered is not None:
            plans.rearrange(gang.key, waiter, names)
            node = plans.arrive(gang.key, waiter.uid, names)
        if node:
            return [node]
        if reason := self._planner.gang_reason(gang.key):
            return dict.fromkeys(names, Lack(f"gang {gang.name} waits: {reason}"))
        return None

    def _take_seat(self, uid: str, names: Sequence[str]) -> str | None:
        """Reserve the room that is held for a pod, if that has become free."""
        plans = self._planner.plans
        node = plans.arrive(uid, uid, names)
        return node if node and plans.commit(plans.by_key[uid], CHOSEN_SECONDS) else None

    def _has_preferences(self, pod: objects.Pod, best: str) -> bool:
        """Whether kube-scheduler might prefer another node to the policy's best."""
        if matching.has_soft_terms(pod) or matching.soft_taints(pod, self.state.nodes[best].taints):
            return True
        return any(matching.selects_json(x, pod.metadata.labels) for x in self.state.preferences)

    def _without_agent(self, pod: objects.Pod, wish: Wish, names: Sequence[str]) -> list[str]:
        state = self.state
        nodes = (state.nodes.get(name) for name in names if name not in state.fleet.row_of)
        return [node.name for node in nodes if node and needs_no_agent(state, node, pod, wish)]

    def _leave_open(self, pod: objects.Pod, names: list[str]) -> list[str]:
        self._undecided[pod.metadata.uid] = pod
        if len(self._undecided) > _MOST_UNDECIDED:
            del self._undecided[next(iter(self._undecided))]
        return names

    def _reserve(self, pod: objects.Pod, chosen: Placement) -> None:
        self._planner.plans.drop(pod.metadata.uid)
        self.state.reserve(pod, chosen.node, chosen.grants)

    def prepare_next(self) -> None:
        """Prepare for the next pod in a burst, while kube-scheduler runs its own filters for it."""
        with self.lock:
            waiter = self._waiting.likely_after(self._latest_uid)
            if waiter and waiter.is_valid and waiter.wish.requests:
                self.chooser.prepare(waiter.pod, waiter.wish)

    def prioritize(self, args: FilterArgs) -> list[Reply]:
        """Give the policy's scores, which the chart weighs so that they only break ties."""
        scores = self._scores if args.pod.metadata.uid == self._latest_uid else {}
        return [{"Host": name, "Score": score} for name, score in scores.items()]

    def bind(self, args: BindArgs) -> "Future[Reply]":
        """Bind the pod to its node. A gang's member waits until all the others are to be bound."""
        reply: Future[Reply] = Future()

        def run(refusal: str) -> None:
            try:
                reply.set_result({"Error": self._bind(args, refusal)})
            except Exception as error:  # noqa: BLE001  # The server logs it.
                reply.set_exception(error)

        def proceed(refusal: str) -> None:
            self._binders.submit(run, refusal)

        with self.lock:
            if self.choice and args.pod_uid == self._latest_uid:
                self.choice.set_result(None)
                self.choice = None
            waiter, plans = self._waiting.pods.get(args.pod_uid), self._planner.plans
            if pod := self._undecided.pop(args.pod_uid, None):
                proceed(self._reserve_on(pod, args.node))
            elif not (
                waiter
                and waiter.gang
                and plans.join(waiter.gang.key, waiter.uid, args.node, proceed)
            ):
                proceed("")
        return reply

    def _reserve_on(self, pod: objects.Pod, name: str) -> str:
        """Reserve on the node that kube-scheduler chose, or say why that cannot be."""
        state = self.state
        state.unreserve(pod.metadata.uid)
        try:
            wish, gang = self.state.wish_of(pod), gang_of(pod)
        except InvalidField as error:
            return error.cause
        if pod.metadata.uid in state.residents and pod.metadata.uid not in state.holds:
            return "the pod is already on a node"
        if gang and self._waiting.asked_about(pod) and self._planner.gang_reason(gang.key):
            return f"gang {gang.name} has to start again"
        chosen: Placement | dict[str, Lack] = Placement(name, ())
        if wish.requests and not self._without_agent(pod, wish, [name]):
            chosen = self.chooser.choose(pod, wish, [name])
        if isinstance(chosen, dict):
            return chosen[name].reason
        self._reserve(pod, chosen)
        return ""

    def _bind(self, args: BindArgs, refusal: str) -> str:
        """Write the Binding and return any error. The API server copies its grant to the pod."""
        path = objects.pod_path(args.pod_namespace, args.pod_name)
        try:
            if refusal:
                raise GpuyardError(f"gpuyard: {refusal}")
            grants = self._keep_reserved(args)
            if grants is None:
                grants = self._choose_again(args, path)
            written = {annotations.GRANT: annotations.encode_grants(args.pod_uid, grants)}
            binding = {
                "apiVersion": "v1",
                "kind": "Binding",
                "metadata": {
                    "name": args.pod_name,
                    "uid": args.pod_uid,
                    "annotations": written if grants else {},
                },
                "target": {"kind": "Node", "name": args.node},
            }
            self._api.call("POST", f"{path}/binding", binding)
        except GpuyardError as error:
            # After any other failure the pod may be bound all the same.
            with self.lock:
                self.bindings["failed"] += 1
                if isinstance(error, ClusterError) and 400 <= (error.status or 0) < 500:
                    self.state.unreserve(args.pod_uid)
            return error.cause
        with self.lock:
            self.bindings["bound"] += 1
            if (resident := self.state.residents.get(args.pod_uid)) and resident.created_at:
                self.timings.waits.add(time.time() - resident.created_at)
        return ""

    def _keep_reserved(self, args: BindArgs) -> Sequence[Grant] | None:
        with self.lock:
            resident = self.state.residents.get(args.pod_uid)
            if not resident or resident.node != args.node or args.pod_uid in self.state.holds:
                return None
            if args.pod_uid in self.state.reserved:
                self.state.reserved[args.pod_uid] = time.monotonic() + BOUND_SECONDS
            return resident.grants

    def _choose_again(self, args: BindArgs, path: str) -> Sequence[Grant]:
        """Reserve anew for a pod whose reservation has run out, or was another process's."""
        if not self.is_ready:
            raise GpuyardError(_NOT_READY)
        pod = self._api.get(path, objects.Pod)
        if pod.metadata.uid != args.pod_uid:
            raise GpuyardError("the pod has been replaced by another of its name")
        with self.lock:
            self.controller.lead()
            refusal = self._reserve_on(pod, args.node)
        if refusal or (grants := self._keep_reserved(args)) is None:
            raise GpuyardError(f"gpuyard: {refusal or 'the pod has been deleted'}")
        return grants

    def preempt(self, args: PreemptArgs) -> Reply:
        """Take kube-scheduler's victims as evidence, and have it evict none of them.

        It asks only about the nodes that its own filters refuse, and sees no cards. The planner
        decides among those and the nodes that it had offered.
        """
        given = args.node_name_to_meta_victims or args.node_name_to_victims or {}
        victims = {
            name: [each.uid or each.metadata.uid for each in found.pods or ()]
            for name, found in given.items()
        }
        with self.lock:
            is_planned = not self.is_ready or self._hear_victims(args.pod, victims)
        kept = {
            name: {
                "Pods": [{"UID": uid} for uid in uids],
                "NumPDBViolations": given[name].violations,
            }
            for name, uids in victims.items()
            if not is_planned
        }
        return {"NodeNameToMetaVictims": kept}

    def _hear_victims(self, pod: objects.Pod, victims: Mapping[str, Sequence[str]]) -> bool:
        """Pass the victims on to the planner. False for a pod that is no concern of ours."""
        self.controller.lead()
        was_filtered, self._latest_uid = self._latest_uid == pod.metadata.uid, ""
        if not (waiter := self._waiting.asked_about(pod)):
            with suppress(InvalidField):
                return bool(self.state.wish_of(pod).requests or gang_of(pod))
            return True
        offered = None if was_filtered else ()
        if not (waiter.gang and self._planner.gang_reason(waiter.gang.key)):
            self._planner.consider(waiter, offered)
        elif offered is not None and waiter.is_valid:
            self._planner.hear(waiter, offered)
        self._planner.hear_victims(waiter, victims)
        return True


def _refusal(lacks: dict[str, Lack], may_clear: bool) -> Reply:
    """Build the reply for a pod that fits nowhere.

    A refused pod waits for an event. Where only time can help, an error has it tried again.
    """
    passing = (x for x in lacks.values() if x.reason == SHUNNED or (may_clear and not x.is_lasting))
    # kube-scheduler takes a reason as a format string for its event, but not for the pod's status.
    said = {lack: lack.reason.replace("%", " percent") for lack in set(lacks.values())}
    if first := next(passing, None):
        return {"Error": f"gpuyard will try again: {said[first]}"}
    texts = {lack: f"gpuyard: {reason}" for lack, reason in said.items()}
    return {
        key: {name: texts[lack] for name, lack in lacks.items() if lack.is_lasting == is_lasting}
        for key, is_lasting in (("FailedNodes", False), ("FailedAndUnresolvableNodes", True))
    }
