"""`kube uninstall`, which Helm runs first: ending the parts while they may still clear up."""

import time
from http import HTTPStatus

from gpuyard.backends.kubernetes.annotations import DEVICES
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.clients.kube.objects import Node, Quota, segment
from gpuyard.cluster.history import HISTORY
from gpuyard.cluster.marks import Marker, Marks
from gpuyard.cluster.scheduler.installation import WEBHOOKS
from gpuyard.cluster.scheduler.quotas import USED
from gpuyard.cluster.service import log
from gpuyard.model.errors import ClusterError

# The agent of a node that is down never ends.
_PATIENCE_SECONDS, _LOOK_SECONDS = 60, 0.5


def uninstall(api: Api, namespace: str, name: str) -> None:
    """Remove what Helm does not know of. `name` is what the chart's objects' names start with."""
    within, name = f"namespaces/{segment(namespace)}", segment(name)
    # First, or no GPU pod could be created while the scheduler ends.
    _found(api, "DELETE", f"{WEBHOOKS}/{name}-webhook")
    programs = [
        f"/apis/apps/v1/{within}/{x}"
        for x in (f"daemonsets/{name}-agent", f"deployments/{name}-scheduler")
    ]
    for path in programs:
        _found(api, "DELETE", path, {"propagationPolicy": "Foreground"})
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while any(_found(api, "GET", path) for path in programs) and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
    _found(api, "DELETE", f"/apis/coordination.k8s.io/v1/{within}/leases/{name}-scheduler")
    histories = {"labelSelector": HISTORY}
    api.call("DELETE", f"/api/v1/{within}/configmaps", query=histories)

    def clear(node: Node) -> None:
        if DEVICES in node.metadata.annotations:
            log.warning("the agent of %s did not clear up, so its files stay", node.metadata.name)
            Marker(node).patch(node, Marks()).send(api, node.metadata.name)

    api.list_into("/api/v1/nodes", {}, Node, clear)
    api.list_into("/api/v1/resourcequotas", {}, Quota, lambda quota: _clear_quota(api, quota))


def _clear_quota(api: Api, quota: Quota) -> None:
    """Remove the use that the scheduler has shown. Kubernetes counts no such `limits.` key."""
    meta = quota.metadata
    used = [key for key in quota.status.used if key.startswith("limits.") and "/" in key]
    if used or USED in meta.annotations:
        path = f"/api/v1/namespaces/{segment(meta.namespace)}/resourcequotas/{segment(meta.name)}"
        change = {
            "metadata": {"annotations": {USED: None}},
            "status": {"used": dict.fromkeys(used)},
        }
        api.call("PATCH", f"{path}/status", change, content_type=MERGE_PATCH)


def _found(api: Api, method: str, path: str, body: object = None) -> bool:
    """Make the call, and return whether its object existed."""
    try:
        api.call(method, path, body)
    except ClusterError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return False
    return True
