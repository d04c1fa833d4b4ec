"""When a pod will give its devices back."""

from collections.abc import Iterable

from gpuyard.clients.kube.objects import Pod
from gpuyard.ledger.history import Ended
from gpuyard.queueing.estimates import LATE_SECONDS, SHORT_SECONDS

_RECENT_RUNS = 20


class Ends:
    """Follows a pod's deadline, or else guesses from its owner's last runs."""

    def __init__(self, ended: Iterable[Ended]) -> None:
        self._runs: dict[str, list[Ended]] = {}
        for row in sorted((each for each in ended if each.count), key=lambda row: row.ended_at):
            self._runs.setdefault(row.user, []).append(row)

    def of(self, pod: Pod, owner: str, devices: int, now: float) -> tuple[float | None, bool]:
        """Return the end, and whether it is firm. A pod that has not begun is taken to now.

        It is None for a pod that never ends, such as a Deployment's.
        """
        spec, began_at = pod.spec, min(pod.status.started_at or now, now)
        limit_seconds = spec.active_deadline_seconds
        if due_at := pod.metadata.deleted_by or (limit_seconds and began_at + limit_seconds):
            is_stuck = now > due_at + spec.termination_grace_period_seconds + LATE_SECONDS
            return max(due_at, now), not is_stuck
        if spec.restart_policy == "Always":
            return None, False
        return began_at + self._guess_seconds(owner, devices, now - began_at), False

    def _guess_seconds(self, owner: str, devices: int, elapsed_seconds: float) -> float:
        """Return the median of the runs that were longer than it has run, or else double."""
        runs = self._runs.get(owner, [])[-_RECENT_RUNS:]
        alike = [row for row in runs if row.devices == devices] or runs
        times = sorted(x for row in alike if (x := row.run_seconds / row.count) > elapsed_seconds)
        if times:
            return times[(len(times) - 1) // 2]
        seconds = float(SHORT_SECONDS)
        while seconds <= elapsed_seconds:
            seconds *= 2
        return seconds
