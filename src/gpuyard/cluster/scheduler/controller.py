"""What the scheduler does between kube-scheduler's calls: planning, and carrying plans out."""

import threading
import time

from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler import actions
from gpuyard.cluster.scheduler.actions import Action, LiftGate, Preempt, Wake
from gpuyard.cluster.scheduler.gates import Gates
from gpuyard.cluster.scheduler.planner import Planner
from gpuyard.cluster.scheduler.quotas import status_patch
from gpuyard.cluster.scheduler.requeue import Requeuer
from gpuyard.cluster.scheduler.state import State
from gpuyard.cluster.scheduler.waiting import Waiting

STEP_SECONDS = 0.1
_QUOTA_SECONDS, _REQUEUE_SECONDS = 1, 2


class Controller:
    """`step` and `follow_lease` take the lock. Callers of the other methods hold it."""

    def __init__(self, api: Api, config: Config, lock: threading.Lock) -> None:
        self._api, self._lock = api, lock
        self.state = State(config)
        self.waiting = Waiting(self.state)
        self._actions: list[Action] = []
        self.planner = Planner(self.state, self.waiting, self._actions)
        self._gates = Gates(self.state, self.waiting, self._actions)
        self._requeuer = Requeuer()
        # Of several replicas, only the one beside the leading kube-scheduler acts.
        self.is_leading = False
        self._called_at = self._quotas_at = self._requeued_at = 0.0

    def pod_changed(self, pod: objects.Pod) -> None:
        self.waiting.pod_changed(pod)
        if pod.spec.node_name:
            self._gates.forget(pod.metadata.uid)
            self.state.pod_changed(pod)
        elif pod.has_ended or pod.metadata.deletion_timestamp:
            self.state.release(pod.metadata.uid)

    def pod_gone(self, pod: objects.Pod) -> None:
        self.waiting.pod_gone(pod)
        self.state.pod_gone(pod.metadata.uid)

    def pods_listed(self, uids: set[str]) -> None:
        self.waiting.pods_listed(uids)
        self.state.pods_listed(uids)
        self.state.note_change()

    def lead(self) -> None:
        """Act from now on. A call from kube-scheduler proves that it leads."""
        self._called_at = time.monotonic()
        if not self.is_leading:
            self.is_leading = True
            self._gates.look()
            self.planner.begin()

    def follow_lease(self, path: str, host: str) -> None:
        """Lead exactly while the kube-scheduler on this host holds the lease."""
        asked_at = time.monotonic()
        holder = self._api.get(path, objects.Lease).spec.holder_identity
        with self._lock:
            if holder.rpartition("_")[0] == host:
                self.lead()
            elif self.is_leading and self._called_at < asked_at:
                self.is_leading = False
                self.planner.end()
                self._gates.end()

    def answered(self, pod: objects.Pod, *, is_refused: bool) -> None:
        self._requeuer.answered(pod, self.state.changes, is_refused=is_refused)

    def step(self) -> None:
        """Decide what is due, and make the calls that follow from it."""
        now, patches = time.monotonic(), []
        with self._lock:
            if self.is_leading:
                self.state.expire()
                self.planner.look()
                if now >= self._quotas_at + _QUOTA_SECONDS:
                    self._quotas_at = now
                    self._gates.look()
                    patches = self._quota_patches()
                if now >= self._requeued_at + _REQUEUE_SECONDS:
                    self._requeued_at = now
                    self._actions += map(Wake, self._requeuer.take_due(self.state.changes))
            due = self._actions.copy()
            self._actions.clear()
        for action in due:
            self._perform(action)
        for quota, patch in patches:
            actions.show_use(self._api, quota, patch)

    def _quota_patches(self) -> list[tuple[objects.Quota, object]]:
        used, credit = self.state.quotas.used, self.state.without_holds()
        found: list[tuple[objects.Quota, object]] = []
        for quota, limits in self.state.quotas:
            amounts = {limit.name: used.under(limit) + credit.under(limit) for limit in limits}
            if patch := status_patch(quota, amounts):
                found.append((quota, patch))
        return found

    def _perform(self, action: Action) -> None:
        if isinstance(action, Preempt):
            with self._lock:
                if not self.planner.still_wants(action):
                    return self.planner.call_off(action, None, action.victims)
            refused, alive = actions.preempt(self._api, action)
            if refused:
                with self._lock:
                    self.planner.call_off(action, refused, alive)
        elif not actions.perform(self._api, action) and isinstance(action, LiftGate):
            with self._lock:
                self._gates.forget(action.pod.uid)
        return None
