"""What decisions ask of the API server, as data, and the calls that carry it out."""

from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import Struct

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.cluster.scheduler.quotas import GATE
from gpuyard.cluster.service import log
from gpuyard.model.errors import ClusterError

_STRATEGIC_PATCH = "application/strategic-merge-patch+json"
# The pod has gone, or another has its name.
_GONE = (404, 409, 422)


class Target(Struct, frozen=True):
    """A pod."""

    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, pod: objects.Pod) -> "Target":
        return cls(pod.metadata.namespace, pod.metadata.name, pod.metadata.uid)

    @property
    def path(self) -> str:
        return objects.pod_path(self.namespace, self.name)


class Wake(Struct, frozen=True):
    """Have kube-scheduler try a pod that the extender refused."""

    pod: Target


class Nominate(Struct, frozen=True):
    """Show the node on which room is being made for a pod, or with "" that there is none."""

    pod: Target
    node: str


class Report(Struct, frozen=True):
    pod: Target
    reason: str
    message: str


class LiftGate(Struct, frozen=True):
    pod: Target


class Preempt(Struct, frozen=True):
    # The key and the title of the claim that they make room for.
    key: str
    title: str
    victims: Sequence[Target]
    nominations: Sequence[Nominate]


Action = Wake | Nominate | Report | LiftGate | Preempt


def perform(api: Api, action: Wake | Nominate | Report | LiftGate) -> bool:
    """Carry an action out. False if it failed though its pod may still be there."""
    pod = action.pod
    try:
        match action:
            case Wake():  # By its status, which a scheduler may write.
                now = datetime.now(UTC).isoformat(timespec="microseconds")
                meta = {"uid": pod.uid, "annotations": {annotations.RETRIED: now}}
                _patch(api, f"{pod.path}/status", {"metadata": meta})
            case Nominate():
                status = {"nominatedNodeName": action.node or None}
                _patch(api, f"{pod.path}/status", {"metadata": {"uid": pod.uid}, "status": status})
            case Report():
                about = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name}
                api.warn(about | {"uid": pod.uid}, action.reason, action.message, "")
            case LiftGate():
                spec = {"schedulingGates": [{"$patch": "delete", "name": GATE}]}
                _patch(api, pod.path, {"metadata": {"uid": pod.uid}, "spec": spec})
    except ClusterError as error:
        if error.status not in _GONE:
            log.warning("%s failed for %s: %s", type(action).__name__, pod.path, error.cause)
            return False
    return True


def _patch(api: Api, path: str, body: object) -> None:
    api.call("PATCH", path, body, content_type=_STRATEGIC_PATCH)


def preempt(api: Api, action: Preempt) -> tuple[Target | None, Sequence[Target]]:
    """Evict the victims. Return the one that the API server refused, and all that were left alone.

    An eviction, unlike a deletion, has the API server enforce budgets. Several are first tried
    dry, so that none dies unless all can.
    """
    victims = action.victims
    for victim in victims if len(victims) > 1 else ():
        if not _evict(api, victim, is_dry=True):
            return victim, victims
    for at, victim in enumerate(victims):
        if not _evict(api, victim, is_dry=False):
            return victim, victims[at:]
        _explain(api, victim, action.title)
    for nomination in action.nominations:
        perform(api, nomination)
    return None, ()


def _evict(api: Api, pod: Target, *, is_dry: bool) -> bool:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    try:
        api.call(
            "POST", f"{pod.path}/eviction", eviction, query={"dryRun": "All"} if is_dry else {}
        )
    except ClusterError as error:
        if error.status not in _GONE:
            log.warning("cannot evict %s: %s", pod.path, error.cause)
            return False
    return True


def _explain(api: Api, victim: Target, title: str) -> None:
    """Mark the victim as kube-scheduler marks its own, which then preempts no more for the pod."""
    log.info("preempted %s/%s for %s", victim.namespace, victim.name, title)
    # Other tenants' pods stay unnamed.
    is_own = title.partition(" ")[2].startswith(f"{victim.namespace}/")
    message = f"preempted for {title if is_own else 'a pod'}, which has a higher priority"
    condition = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": message,
    }
    body = {"metadata": {"uid": victim.uid}, "status": {"conditions": [condition]}}
    try:
        _patch(api, f"{victim.path}/status", body)
    except ClusterError as error:
        if error.status not in _GONE:
            log.warning("cannot mark %s as preempted: %s", victim.path, error.cause)
    perform(api, Report(victim, "Preempted", message))


def show_use(api: Api, quota: objects.Quota, patch: object) -> None:
    namespace, name = map(objects.segment, (quota.metadata.namespace, quota.metadata.name))
    path = f"/api/v1/namespaces/{namespace}/resourcequotas/{name}/status"
    try:
        api.call("PATCH", path, patch, content_type=MERGE_PATCH)
    except ClusterError as error:
        if error.status not in _GONE:
            log.warning("cannot show the use of %s: %s", path, error.cause)
