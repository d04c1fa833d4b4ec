"""Events about pods and the node, annotations on pods, and evictions for lasting trouble."""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus

from msgspec import Struct

from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.clients.kube.objects import Pod
from gpuyard.clients.kube.retry import PassingFailure
from gpuyard.cluster.service import log
from gpuyard.model.errors import ClusterError

_MOST_WAITING_EVENTS = 256
_EVICT_AGAIN_SECONDS = 10


class _Trouble(Struct):
    pod: Pod
    reason: str
    evict_at: float


class Events:
    """A queue of events.

    Any thread may add, and one sends, so no kubelet call waits for the API.
    """

    def __init__(self, api: Api, node: str, wake: Callable[[], None]) -> None:
        self._api, self._node, self._wake = api, node, wake
        self._events: deque[tuple[Mapping[str, str], str, str]] = deque(maxlen=_MOST_WAITING_EVENTS)
        self._troubles: dict[str, _Trouble] = {}
        self._annotations: deque[tuple[Pod, str, str]] = deque(maxlen=_MOST_WAITING_EVENTS)

    def __contains__(self, uid: str) -> bool:
        return uid in self._troubles

    def __bool__(self) -> bool:
        return bool(self._troubles or self._events or self._annotations)

    def about_node(self, reason: str, message: str) -> None:
        log.warning("%s", message)
        self._events.append(
            ({"kind": "Node", "name": self._node, "uid": self._node}, reason, message)
        )
        self._wake()

    def about_pod(self, pod: Pod, reason: str, message: str) -> None:
        log.warning("pod %s: %s", pod.title, message)
        meta = pod.metadata
        about = {"kind": "Pod", "namespace": meta.namespace, "name": meta.name, "uid": meta.uid}
        self._events.append((about, reason, message))
        self._wake()

    def annotate(self, pod: Pod, key: str, text: str) -> None:
        self._annotations.append((pod, key, text))

    def trouble(self, pod: Pod, reason: str, message: str, evict_after_seconds: float) -> None:
        """Report a pod's trouble in one event, however often it is seen, and set when to evict."""
        if pod.local_uid not in self._troubles:
            self._troubles[pod.local_uid] = _Trouble(
                pod, reason, time.monotonic() + evict_after_seconds
            )
            self.about_pod(pod, reason, message)

    def clear(self, uid: str, reason: str) -> None:
        if (found := self._troubles.get(uid)) and found.reason == reason:
            self._troubles.pop(uid, None)

    def send(self, live_uids: Collection[str]) -> None:
        while self._events:
            try:
                self._api.warn(*self._events[0], self._node)
            except ClusterError as error:
                if error.status is None:
                    raise
                log.warning("cannot record an event: %s", error.cause)
            self._events.popleft()
        for uid, trouble in list(self._troubles.items()):
            if uid not in live_uids:
                self._troubles.pop(uid, None)
            elif time.monotonic() >= trouble.evict_at:
                trouble.evict_at = time.monotonic() + _EVICT_AGAIN_SECONDS
                self._evict(trouble)
        while self._annotations:
            self._annotate(*self._annotations[0])
            self._annotations.popleft()

    def _annotate(self, pod: Pod, key: str, text: str) -> None:
        """Write through the status, since the right to patch a pod would cover its image too."""
        # The UID keeps it from a later pod of the same name.
        change = {"metadata": {"uid": pod.metadata.uid, "annotations": {key: text}}}
        try:
            self._api.call("PATCH", f"{pod.path}/status", change, content_type=MERGE_PATCH)
        except ClusterError as error:
            if error.status is None or isinstance(error, PassingFailure):
                raise
            if error.status != HTTPStatus.NOT_FOUND:
                log.warning("cannot write %s on pod %s: %s", key, pod.title, error.cause)

    def _evict(self, trouble: _Trouble) -> None:
        meta = trouble.pod.metadata
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": meta.name, "namespace": meta.namespace},
            "deleteOptions": {"preconditions": {"uid": meta.uid}},
        }
        try:
            self._api.call("POST", f"{trouble.pod.path}/eviction", eviction)
        except ClusterError as error:
            log.warning("cannot evict pod %s: %s", trouble.pod.title, error.cause)
            return
        trouble.evict_at = float("inf")
        self.about_pod(trouble.pod, "Evicted", f"evicted by gpuyard after {trouble.reason}")
