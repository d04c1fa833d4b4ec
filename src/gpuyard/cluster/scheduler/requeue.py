"""Retries for refused pods that kube-scheduler would otherwise leave for five minutes.

It retries at each event, but may hear of one before we do, and hears nothing of quotas.
"""

from gpuyard.clients.kube import objects
from gpuyard.cluster.scheduler.actions import Target

# One that is placed is an event, at which all the others are tried.
_MOST_AT_ONCE = 16
# Nobody reports the deletion of a pod that waits.
_MOST_REMEMBERED = 10_000


class Requeuer:
    """The refused pods that may need another try. `changes` counts whatever may have made room."""

    def __init__(self) -> None:
        # By UID, oldest first: the pod, and the count when it was refused.
        self._refused: dict[str, tuple[Target, int]] = {}
        # Since the last look, kube-scheduler has asked nothing if this is not None.
        self._quiet_at: int | None = None

    def answered(self, pod: objects.Pod, changes: int, *, is_refused: bool) -> None:
        meta, self._quiet_at = pod.metadata, None
        self._refused.pop(meta.uid, None)
        if is_refused:
            self._refused[meta.uid] = Target.of(pod), changes
            if len(self._refused) > _MOST_REMEMBERED:
                del self._refused[next(iter(self._refused))]

    def take_due(self, changes: int) -> list[Target]:
        """Take the pods that are due another try.

        None is due until the cluster is quiet, since any event has them tried anyway.
        """
        was_quiet, self._quiet_at = self._quiet_at == changes, changes
        if not was_quiet:
            return []
        outdated = [uid for uid, (_, seen) in self._refused.items() if seen != changes]
        return [self._refused.pop(uid)[0] for uid in outdated[-_MOST_AT_ONCE:]]
