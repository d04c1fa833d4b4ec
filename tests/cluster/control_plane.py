"""An API server and a kube-scheduler in miniature, on a clock of their own, around the extender.

They follow Kubernetes 1.34 in what the extender can notice: the order of calls, assumed and
nominated pods, the dry run of preemption, and that a refused pod waits for an event.
tests/kube has the same cases on the real ones.
"""

import json
import time
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.cluster.agent.node_annotations import devices_text
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler.extender import BindArgs, Extender, FilterArgs, PreemptArgs
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.model.errors import ClusterError
from tests.cluster.conftest import decoded
from tests.support import pods

CARD_MIB = 16384
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_COUNTED = "cpu", "nvidia.com/gpu", "nvidia.com/gpu.shared"
_BIG = BUILTIN_HOSTS["dgx-h100"]()


def host_of(name, count, memory_mib):
    cards = tuple(
        replace(card, id=f"{name}-{at}", name=f"M{memory_mib}", memory_bytes=memory_mib << 20)
        for at, card in enumerate(_BIG.devices[:count])
    )
    return replace(_BIG, devices=cards, topology=replace(_BIG.topology, links=()))


def _stamp(seconds):
    return datetime.fromtimestamp(int(seconds), UTC).isoformat()


def _requests(pod):
    given = pod["spec"]["containers"][0]["resources"]["requests"]
    return Counter({k: int(v) for k, v in given.items() if k in _COUNTED})


def priority_of(pod):
    return pod["spec"]["priority"]


class ControlPlane:
    def __init__(self, monkeypatch, **config):
        self.now, self.config = 1_800_000_000.0, Config(**config)
        for clock in ("monotonic", "time"):
            monkeypatch.setattr(time, clock, lambda: self.now)
        self.nodes, self.pods, self.budgets, self.quotas = {}, {}, {}, {}
        # In order: the names of the pods that were evicted, and of those that were bound.
        self.evicted, self.bound = [], []
        # By pod: its events, why it was last refused, and what it was last offered.
        self.events, self.refusals, self.offers = {}, {}, {}
        # What kube-scheduler refuses for reasons that the extender cannot see.
        self.refuses = lambda pod, node: False
        self.undeletable = set()
        self._assumed, self._binds, self._queue, self._ends_at = {}, {}, set(), {}
        self.restart()

    def restart(self):
        """Replace the extender by one that knows only what the API server does."""
        self.extender, self._jobs = Extender(self, self.config), []
        self.extender._binders = SimpleNamespace(submit=lambda *job: self._jobs.append(job))
        self.state, self.controller = self.extender.state, self.extender.controller
        for budget in self.budgets.values():
            self.state.budgets.set(decoded(budget, objects.Budget))
        for quota in self.quotas.values():
            self.state.quotas.set(decoded(quota, objects.Quota))
        for node in self.nodes.values():
            self.state.node_changed(decoded(node, objects.Node))
        for pod in self.pods.values():
            self.controller.pod_changed(decoded(pod))
        self._assumed, self._binds, self.extender.is_ready = {}, {}, True
        self.controller.lead()
        self._queue.update(self.pods)

    def node(self, name, cards=2, *, cpu=64, labels=(), taints=(), mib=CARD_MIB, has_agent=True):
        text = devices_text(host_of(name, cards, mib), self.config, {})
        slots = cards * (self.config.split_count if has_agent else 1)
        self.nodes[name] = {
            "metadata": {
                "name": name,
                "uid": name,
                "labels": {"kubernetes.io/hostname": name, **dict(labels)},
                "annotations": {annotations.DEVICES: text} if has_agent and cards else {},
            },
            "spec": {"taints": list(taints)},
            "status": {"allocatable": {"cpu": cpu, "pods": 110, "nvidia.com/gpu": slots}},
        }
        self.node_changed(name)

    def node_changed(self, name):
        self.state.node_changed(decoded(self.nodes[name], objects.Node))
        self._queue.update(self.pods)

    def budget(self, name, allowed, **labels):
        self.budgets[name] = {
            "metadata": {"name": name, "uid": name, "namespace": "team"},
            "spec": {"selector": {"matchLabels": labels}},
            "status": {"disruptionsAllowed": allowed},
        }
        self.state.budgets.set(decoded(self.budgets[name], objects.Budget))

    def quota(self, name, hard, **spec):
        meta = {"name": name, "uid": name, "namespace": "team", "annotations": {}}
        self.quotas[name] = {"metadata": meta, "spec": {"hard": hard, **spec}, "status": {}}
        self.state.quotas.set(decoded(self.quotas[name], objects.Quota))

    def create(self, name, priority=0, *, card=None, owner=None, grace=2, spec=(), **given):
        """Make a pod a second after the last one. By default it asks for one whole card."""
        self.now += 1
        spec = {"priority": priority, "schedulerName": self.config.scheduler_name, **dict(spec)}
        pod = pods.pod(name, spec=spec, **{"gpu": 1} | given)
        pod["spec"]["terminationGracePeriodSeconds"] = grace
        resources = pod["spec"]["containers"][0]["resources"]
        if resources["limits"]["nvidia.com/gpu"] == "0":
            del resources["limits"]["nvidia.com/gpu"]
        resources["requests"] = resources["limits"]
        meta = pod["metadata"]
        meta |= {"uid": name, "namespace": "team", "creationTimestamp": _stamp(self.now)}
        meta["ownerReferences"] = [{"uid": owner}] if owner else []
        if card:
            meta["annotations"]["nvidia.com/use-gpuuuid"] = card
        self.pods[name] = pod | {"status": {"phase": "Pending"}}
        self.changed(name)

    def start(self, name, priority=0, **given):
        self.create(name, priority, **given)
        self.run(0)
        assert self.node_of(name), self.refusals.get(name)

    def gang(self, name, size, priority=0, *, count=None, first=0, **given):
        names = [f"{name}{at}" for at in range(first, first + (count or size))]
        marks = {"gpuyard.io/gang": name, "gpuyard.io/gang-size": str(size)}
        for each in names:
            self.create(each, priority, annotations=marks, **{"owner": name} | given)
        return names

    def changed(self, name):
        self.controller.pod_changed(decoded(self.pods[name]))
        self._queue.add(name)

    def delete(self, name):
        pod = self.pods[name]
        if not self.node_of(name):
            return self._remove(name)
        grace = pod["spec"]["terminationGracePeriodSeconds"]
        pod["metadata"]["deletionTimestamp"] = _stamp(
            self._ends_at.setdefault(name, self.now + grace)
        )
        return self.changed(name)

    def finish(self, name, phase="Succeeded"):
        self.pods[name]["status"]["phase"] = phase
        self.changed(name)
        self._queue.update(self.pods)

    def _remove(self, name):
        self.controller.pod_gone(decoded(self.pods.pop(name)))
        for known in (self._ends_at, self._assumed, self._binds):
            known.pop(name, None)
        self._queue.update(self.pods)

    def node_of(self, name):
        return self.pods[name]["spec"].get("nodeName")

    def nodes_of(self, names):
        return [self.node_of(name) for name in names]

    def cards_of(self, name):
        found = self.pods[name]["metadata"]["annotations"].get(annotations.GRANT)
        return json.loads(found)["containers"]["main"] if found else {}

    def live(self):
        ended = "Succeeded", "Failed"
        return {k: pod for k, pod in self.pods.items() if pod["status"]["phase"] not in ended}

    # The API server.

    def get(self, path, kind):
        return decoded(self._pod_at(path), kind)

    def _pod_at(self, path):
        if (pod := self.pods.get(path.split("/")[6])) is None:
            raise ClusterError("not found", status=404)
        return pod

    def warn(self, about, reason, message, host):
        self.events.setdefault(about["name"], []).append(f"{reason}: {message}")

    def call(self, method, path, body, *, content_type=None, query=()):
        if "/resourcequotas/" in path:
            quota = self.quotas[path.split("/")[6]]
            quota["status"] |= body.get("status", {})
            quota["metadata"]["annotations"] |= body.get("metadata", {}).get("annotations", {})
            return self.state.quotas.set(decoded(quota, objects.Quota))
        pod = self._pod_at(path)
        name, given = pod["metadata"]["name"], body["metadata"].get("annotations", {})
        if path.endswith("/eviction"):
            return self._evict(name, is_dry=bool(query))
        pod["metadata"]["annotations"] |= given
        if path.endswith("/binding"):
            assert not self.node_of(name)
            pod["spec"]["nodeName"], pod["status"]["phase"] = body["target"]["name"], "Running"
            self.bound.append(name)
        elif "spec" in body:
            pod["spec"]["schedulingGates"] = []
        pod["status"] |= {key: value or "" for key, value in body.get("status", {}).items()}
        return self.changed(name)

    def _evict(self, name, *, is_dry):
        labels = self.pods[name]["metadata"]["labels"].items()
        own = [
            x
            for x in self.budgets.values()
            if x["spec"]["selector"]["matchLabels"].items() <= labels
        ]
        if name in self.undeletable or any(not x["status"]["disruptionsAllowed"] for x in own):
            raise ClusterError("it would violate a budget", status=429)
        if not is_dry:
            for budget in own:
                budget["status"]["disruptionsAllowed"] -= 1
                self.state.budgets.set(decoded(budget, objects.Budget))
            self.evicted.append(name)
            self.delete(name)

    # kube-scheduler.

    def run(self, seconds=8):
        """Schedule, and let time pass in half seconds."""
        for step in range(int(2 * seconds) + 1):
            self.now += 0.5 * bool(step)
            for name in [name for name, at in self._ends_at.items() if at <= self.now]:
                self._remove(name)
            for _ in range(100):
                self._schedule_queue()
                self.controller.step()
                self._finish_binds()
                if not self._queue:
                    break
            assert not self._queue, "kube-scheduler is kept spinning"

    def _schedule_queue(self):
        names, self._queue = self._queue, set()
        ready = [
            pod
            for name, pod in self.pods.items()
            if name in names and pod["spec"]["schedulerName"] == self.config.scheduler_name
            if not (
                self.node_of(name) or name in self._assumed or pod["spec"].get("schedulingGates")
            )
        ]
        for pod in sorted(ready, key=priority_of, reverse=True):
            self._schedule(pod)
            self._finish_binds()

    def _finish_binds(self):
        while self._jobs:
            work, *arguments = self._jobs.pop(0)
            work(*arguments)
        for name in [name for name, reply in self._binds.items() if reply.done()]:
            del self._assumed[name]
            if error := self._binds.pop(name).result()["Error"]:
                self.refusals[name] = error
                self._queue.update(self.pods)

    def _on(self, node):
        return [
            pod
            for name, pod in self.live().items()
            if node in (pod["spec"].get("nodeName"), self._assumed.get(name))
        ]

    def _passes(self, pod, node, others):
        found = self.nodes[node]
        if not pod["spec"]["nodeSelector"].items() <= found["metadata"]["labels"].items():
            return False
        is_tainted = any(taint["effect"] == "NoSchedule" for taint in found["spec"]["taints"])
        if self.refuses(pod, node) or (is_tainted and not pod["spec"].get("tolerations")):
            return False
        others = others + [
            x
            for name, x in self.pods.items()
            if x["status"].get("nominatedNodeName") == node and x is not pod
            if not (self.node_of(name) or name in self._assumed)
            and priority_of(x) >= priority_of(pod)
        ]
        for term in pod["spec"].get("affinity", {}).get("podAntiAffinity", {}).get(REQUIRED, ()):
            wanted = term["labelSelector"]["matchLabels"].items()
            if any(wanted <= other["metadata"]["labels"].items() for other in others):
                return False
        taken = sum(map(_requests, [pod, *others]), Counter())
        return all(taken[key] <= found["status"]["allocatable"][key] for key in _requests(pod))

    def _schedule(self, pod):
        name, nominated = pod["metadata"]["name"], pod["status"].get("nominatedNodeName")
        passed = [node for node in self.nodes if self._passes(pod, node, self._on(node))]
        self.refusals[name] = "kube-scheduler found no node"
        for names in filter(None, ([nominated] if nominated in passed else [], passed)):
            args = decoded({"Pod": pod, "NodeNames": names}, FilterArgs)
            reply = self.extender.filter(args)
            self.extender.prepare_next()
            if chosen := reply["NodeNames"]:
                assert set(chosen) <= set(names)
                scores = {x["Host"]: x["Score"] for x in self.extender.prioritize(args)}
                self.offers[name] = {node: scores.get(node) for node in chosen}
                node = self._assumed[name] = self.prefers(pod, self.offers[name])
                self._binds[name] = self.extender.bind(BindArgs(name, "team", node, name))
                return
            lacks = reply.get("FailedNodes", {}) | reply.get("FailedAndUnresolvableNodes", {})
            self.refusals[name] = reply.get("Error") or "; ".join(sorted(set(lacks.values())))
        self._dry_run(pod, [node for node in self.nodes if node not in passed])

    def prefers(self, pod, scores):
        return max(scores, key=lambda node: scores[node] or 0)

    def _dry_run(self, pod, failed):
        nominated, found = pod["status"].get("nominatedNodeName"), {}
        is_clearing = nominated and any("conditions" in x["status"] for x in self._on(nominated))
        if pod["spec"].get("preemptionPolicy") == "Never" or is_clearing:
            return
        for node in failed:
            staying = [x for x in self._on(node) if priority_of(x) >= priority_of(pod)]
            lower = [x for x in self._on(node) if priority_of(x) < priority_of(pod)]
            if lower and self._passes(pod, node, staying):
                found[node] = {"Pods": []}
                for other in sorted(lower, key=priority_of, reverse=True):
                    if self._passes(pod, node, [*staying, other]):
                        staying.append(other)
                    else:
                        found[node]["Pods"].append({"UID": other["metadata"]["uid"]})
        if found:
            args = decoded({"Pod": pod, "NodeNameToMetaVictims": found}, PreemptArgs)
            assert self.extender.preempt(args) == {"NodeNameToMetaVictims": {}}
        elif nominated:
            pod["status"]["nominatedNodeName"] = ""
            self.changed(pod["metadata"]["name"])
