"""Running each container's checks, and acting on them."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from gpuyard.executors.engine.container_state import History
from gpuyard.executors.engine.probes import Prober
from gpuyard.executors.engine.runner import TaskRunner
from gpuyard.model.statuses import Observation


class Health:
    def __init__(
        self, runner: TaskRunner, grace_seconds: float, notify: Callable[[], None]
    ) -> None:
        self._runner, self._grace_seconds, self._notify = runner, grace_seconds, notify
        self._probers: dict[tuple[str, str], tuple[datetime | None, Prober]] = {}

    def apply(self) -> Observation | None:
        """Act on the checks. Return the workload's end if a container is past mending."""
        for each in self._runner.members:
            is_up = each.status.state == "running" and each.kill_at is None
            readiness = self._prober(each, "readiness", is_up)
            if readiness and (readiness.passing is not None or not each.status.ready):
                is_ready = bool(readiness.passing)
                # Why it was restarted stays worth knowing until it is ready again.
                message = "" if is_ready else readiness.reason or each.status.message
                each.status = replace(each.status, ready=is_ready, message=message)
                each.was_ready |= is_ready
            # Loading a model takes minutes, and must not count as being stuck.
            liveness = self._prober(each, "liveness", is_up and each.was_ready)
            if liveness and liveness.passing is False:
                why = f"failed its liveness check ({liveness.reason})"
                if 0 < each.member.most_restarts <= each.status.restarts:
                    return Observation(
                        "failed", f"container {each.member.name} {why}", reason="error"
                    )
                each.sickness = why
                self._runner.restart(each, why, self._grace_seconds)
            elif liveness and liveness.passing and not each.failures and each.status.ready:
                each.status = replace(each.status, message="")
        return None

    def _prober(self, each: History, kind: str, is_due: bool) -> Prober | None:
        key, check = (each.member.name, kind), getattr(each.member, kind)
        if key in self._probers and not (
            is_due and self._probers[key][0] == each.status.started_at
        ):
            self._probers.pop(key)[1].cancel()
        if check and is_due and key not in self._probers:
            api, eager = self._runner.group.api, kind == "readiness"
            prober = Prober(api, each.member, check, eager=eager, notify=self._notify)
            self._probers[key] = each.status.started_at, prober
            prober.start()
        return self._probers[key][1] if key in self._probers else None

    def cancel(self) -> None:
        while self._probers:
            self._probers.popitem()[1][1].cancel()
