"""The verbs that kube-scheduler calls. Their types have no JSON tags, so keys are in PascalCase."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import wish_of
from gpuyard.cluster.scheduler.admission import ClusterView
from gpuyard.cluster.scheduler.chooser import SHUNNED, Chooser, Lack, obstacle
from gpuyard.cluster.scheduler.preemption import victims_on
from gpuyard.cluster.scheduler.requeue import Requeuer, requeue_pod
from gpuyard.cluster.scheduler.state import BOUND_SECONDS, State
from gpuyard.ledger.timings import Timings
from gpuyard.model.errors import ClusterError, GpuyardError, InvalidField
from gpuyard.model.requests import Grant
from gpuyard.placement.cluster.scheduler import Placement

Reply = dict[str, Any]
_NOT_READY = "gpuyard is still reading the cluster"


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
        self.config, self._api = config, api
        self.state, self.lock = State(config), threading.Lock()
        self.view = ClusterView(self.state, self.lock)
        self.chooser = Chooser(self.state, config)
        self._requeuer = Requeuer()
        self.is_ready = False
        self.timings, self.bindings = Timings(), {"bound": 0, "failed": 0}

    def filter(self, args: FilterArgs) -> Reply:
        """Answer with one node, on which the pod's devices are reserved."""
        if not self.is_ready:
            return {"Error": _NOT_READY}
        began_at = time.monotonic()
        whole = {
            msgspec.json.decode(item, type=objects.Object).metadata.name: item
            for item in (args.nodes and args.nodes.items) or ()
        }
        names = args.node_names or list(whole)
        reply: Reply = {}
        with self.lock:
            may_clear = self.state.expire()
            found = self._reserve(args.pod, names)
            is_refused = isinstance(found, dict)
            self._requeuer.answered(args.pod, self.state.changes, is_refused=is_refused)
            if found is not None:
                self.timings.decisions.add(time.monotonic() - began_at)
        if isinstance(found, dict):
            names, reply = [], _refusal(found, may_clear)
        elif found:
            names = [found.node]
        if args.nodes is None:
            return reply | {"NodeNames": names}
        return reply | {"Nodes": {"items": [whole[name] for name in names if name in whole]}}

    def _reserve(
        self, pod: objects.Pod, names: Sequence[str]
    ) -> Placement | dict[str, Lack] | None:
        """Reserve devices, or say what each node lacks. None for a pod that asks for no device."""
        self.state.unreserve(pod.metadata.uid)
        try:
            wish = wish_of(pod, self.config)
        except InvalidField as error:
            return dict.fromkeys(names, Lack(error.cause))
        if not wish.requests:
            return None
        if pod.metadata.uid in self.state.residents:
            return dict.fromkeys(names, Lack("the pod is already on a node"))
        found = self.chooser.choose(pod, wish, names)
        if isinstance(found, Placement):
            self.state.reserve(pod, found.node, found.grants)
        return found

    def requeue_refused(self) -> None:
        with self.lock:
            due = self._requeuer.take_due(self.state.changes)
        for uid, path in due.items():
            requeue_pod(self._api, uid, path)

    def bind(self, args: BindArgs) -> Reply:
        """Bind the pod to its node in one write.

        The API server copies the annotation to the pod.
        """
        path = objects.pod_path(args.pod_namespace, args.pod_name)
        try:
            grants = self._hold(args)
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
            return {"Error": error.cause}
        with self.lock:
            self.bindings["bound"] += 1
            if (resident := self.state.residents.get(args.pod_uid)) and resident.created_at:
                self.timings.waits.add(time.time() - resident.created_at)
        return {"Error": ""}

    def _hold(self, args: BindArgs) -> Sequence[Grant] | None:
        with self.lock:
            resident = self.state.residents.get(args.pod_uid)
            if not resident or resident.node != args.node:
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
            found = self._reserve(pod, [args.node])
        if isinstance(found, dict):
            raise GpuyardError(f"gpuyard: {found[args.node].reason}")
        return self._hold(args) or ()

    def preempt(self, args: PreemptArgs) -> Reply:
        kept = {}
        offered = args.node_name_to_meta_victims or args.node_name_to_victims or {}
        try:
            wish = wish_of(args.pod, self.config)
        except InvalidField:
            return {"NodeNameToMetaVictims": {}}
        with self.lock:
            requests = self.chooser.requests(wish)
            for name, victims in offered.items():
                uids = [each.uid or each.metadata.uid for each in victims.pods or ()]
                if requests:
                    node = self.state.nodes.get(name)
                    if not (self.is_ready and node) or obstacle(node, wish):
                        continue
                    uids = victims_on(self.state, node, requests, args.pod, uids) or []
                if uids:
                    pods = [{"UID": uid} for uid in uids]
                    kept[name] = {"Pods": pods, "NumPDBViolations": victims.violations}
        return {"NodeNameToMetaVictims": kept}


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
