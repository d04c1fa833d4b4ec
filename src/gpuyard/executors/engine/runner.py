"""Steering a workload's containers: what starts next, what is mended, and what state that makes.

The engine restarts containers by their policy, so that they come back with no process of ours.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuyard.clients.engine.api import Unreachable, unless_refused
from gpuyard.clients.engine.dialects import DIALECTS
from gpuyard.executors.engine import objects
from gpuyard.executors.engine.container_state import History, look
from gpuyard.executors.engine.group import ContainerGroup
from gpuyard.executors.folder import JobFolder
from gpuyard.model.errors import CannotStart
from gpuyard.model.parts import Port
from gpuyard.model.statuses import (
    CRASH_LOOP_FAILURES,
    CUT_SHORT_EXIT_CODE,
    ContainerStatus,
    Observation,
    Reason,
)

_LOOP_FAILURES = 2
# How long an engine gets to restart a container itself, and the time between our own tries.
_MEND_SECONDS = 3
_STOP_CHECK_SECONDS = 0.05
_LEAST_SIDECAR_GRACE_SECONDS = 2
_DONE = ("exited", 0)


class TaskRunner:
    def __init__(
        self, group: ContainerGroup, folder: JobFolder, known: Sequence[ContainerStatus] = ()
    ) -> None:
        self.group, self.folder = group, folder
        self._api = group.api
        by_name = {status.name: status for status in known}
        self.members = [History(each, by_name.get(each.name)) for each in group.members]
        self.pause = History(group.pause) if group.pause else None
        self.everyone = [self.pause, *self.members] if self.pause else self.members
        self._mains = [each for each in self.members if each.member.role == "main"]
        self._down_since: dict[str, float] = {}
        self._to_start: set[str] = set()

    @property
    def statuses(self) -> tuple[ContainerStatus, ...]:
        return tuple(each.status for each in self.members)

    @property
    def ports(self) -> tuple[Port, ...] | None:
        """The published ports, or None until the engine has been asked."""
        seen = self.everyone[0].seen
        return seen.ports if seen.started_at else None

    @property
    def exit_code(self) -> int | None:
        return self._mains[0].status.exit_code

    @property
    def is_active(self) -> bool:
        return any(each.seen.is_active for each in self.everyone)

    def note_outage(self, *, rebooted: bool) -> None:
        """Mark the containers that an outage cut short.

        Whatever their status, they did not finish.
        """
        for each in self.members:
            each.was_cut_short |= (
                each.status.state == "running" if rebooted else each.was_told_to_end
            )

    def observe(self, which: Iterable[History] | None = None) -> None:
        for each in self.everyone if which is None else which:
            name, now, last_start = each.member.name, time.monotonic(), each.seen.started_at
            each.note_state(look(self._api, each.member), datetime.now(UTC))
            self._to_start.discard(name)
            # A short attempt can begin and end between two looks.
            if each.seen.state != "exited" or each.seen.started_at != last_start:
                self._down_since.pop(name, None)
            if each.seen.state != "exited":
                continue
            is_fresh = now - self._down_since.setdefault(name, now) < _MEND_SECONDS
            is_due = each.restarts_after(each.seen.exit_code)
            if is_due or not each.seen.exit_code:
                each.is_marked_stopped = self._is_marked_stopped(each)
            if self._is_ours_to_start(each, is_due):
                self._to_start.add(name)
            # A restart by hand looks at first like a stop by hand.
            if name in self._to_start or (is_due and is_fresh):
                each.status = replace(each.status, state="restarting")

    def _is_ours_to_start(self, each: History, is_due: bool) -> bool:
        """Return whether it should run again, and the engine may not see to that."""
        if each.kill_at is not None:
            return True
        if each.was_cut_short:
            policies = [each] if each.member.role != "init" else [each, *self._mains]
            return any(other.member.restart != "no" for other in policies)
        if DIALECTS[self.group.engine].stopped_by_hand_path:
            return is_due and not each.is_marked_stopped
        return is_due and bool(each.seen.error)

    def _is_marked_stopped(self, each: History) -> bool:
        if path := DIALECTS[self.group.engine].stopped_by_hand_path:
            with unless_refused():
                found = self._api.call("GET", path.format(id=each.member.id))
                return bool(found["State"].get("StoppedByUser"))
        return False

    def advance(self) -> Observation:
        """Act on the latest observation. A container that cannot start raises."""
        if end := self.ending():
            return end
        if self.pause and self.pause.status.state == "waiting":
            self._start(self.pause)
        elif seen := self._mend():
            return seen
        for at, each in enumerate(self.members):
            if each.status.state == "waiting":
                self._start(each)
            if not each.member.awaited or self.members[at + 1].status.state != "waiting":
                continue
            if each.member.role == "sidecar" and not each.status.ready:
                return self._trouble() or Observation("starting", _not_ready(each))
            if each.member.role == "init" and (each.status.state, each.status.exit_code) != _DONE:
                waiting = f"init container {each.member.name} is running"
                return self.ending() or self._trouble() or Observation("starting", waiting)
        return self.ending() or self._trouble() or self._readiness()

    def _start(self, each: History) -> None:
        """Start a container. One that may not restart is not asked for twice.

        An engine that crashes in a start can have run the container, and later call it unstarted.
        """
        doubt, is_once = f"unanswered-{each.member.id}", each.member.restart == "no"
        if is_once and each is not self.pause and self.folder.has(doubt):
            raise CannotStart(
                f"its engine went down while it started {each.member.name}, which may have begun"
            )
        try:
            objects.start(self.group, each.member)
        except Unreachable:
            with suppress(OSError):
                self.folder.write(doubt, b"")
            raise
        self.observe([each])

    def ending(self) -> Observation | None:
        for each in (e for e in (*self._mains, *self.members) if e.status.state == "exited"):
            name, code = each.member.name, each.status.exit_code
            if each.seen.state == "gone" and not (each.member.role == "init" and code == 0):
                return Observation(
                    "failed", f"container {name} was removed outside gpuyard", code, "lost"
                )
            if each.was_cut_short:
                message = f"container {name} was cut short when the engine or the host went down"
                return Observation("failed", message, code or CUT_SHORT_EXIT_CODE, "shutdown")
            if each.restarts_after(code or 0) or (each.was_told_to_end and not code):
                return Observation(
                    "stopped", f"container {name} was stopped outside gpuyard", code, "requested"
                )
            if code:
                kind = "init container" if each.member.role == "init" else "container"
                reason: Reason = "out_of_memory" if each.status.oom_killed else "error"
                return Observation("failed", f"{kind} {each.describe_exit()}", code, reason)
            if all((main.status.state, main.status.exit_code) == _DONE for main in self._mains):
                return Observation("succeeded", "", 0)
        return None

    def _mend(self) -> Observation | None:
        """Start what the engine could not bring back, and rejoin namespaces that were replaced."""
        try:
            if self.pause and (end := self._mend_pause(self.pause)):
                return end
            for each in self.members:
                if each.seen.state == "running" and time.monotonic() >= (each.kill_at or math.inf):
                    with unless_refused():
                        self._api.call("POST", f"{each.member.path}/stop", {"t": 0})
                    self.observe([each])
                if each.member.name in self._to_start:
                    self._start_if_overdue(each)
        except CannotStart as error:
            return Observation("unhealthy", error.cause)
        return None

    def _start_if_overdue(self, each: History) -> None:
        name, now = each.member.name, time.monotonic()
        is_awaited = each.kill_at is not None and not each.seen.error
        if is_awaited or now - self._down_since[name] >= _MEND_SECONDS:
            self._down_since[name] = now
            if each.member.most_restarts:
                # A start resets the engine's count, so it is left only the restarts that remain.
                # Being cut short is no failure of the container's, and uses up none.
                self._allow_restarts(each, each.seen.restarts_left - (not each.was_cut_short))
            self._start(each)
        elif each.seen.error:
            raise CannotStart(f"container {name} cannot start: {each.seen.error}")

    def _allow_restarts(self, each: History, count: int) -> None:
        policy = {"Name": "on-failure", "MaximumRetryCount": count} if count > 0 else {"Name": "no"}
        with unless_refused():
            self._api.call("POST", f"{each.member.path}/update", None, {"RestartPolicy": policy})

    def _mend_pause(self, pause: History) -> Observation | None:
        began = pause.seen.started_at if pause.seen.state in ("running", "paused") else None
        cut_off = [
            each
            for each in self.members
            if each.seen.state == "running"
            and each.seen.started_at
            and (began is None or each.seen.started_at < began)
        ]
        if pause.seen.state == "gone" or any(each.member.restart == "no" for each in cut_off):
            return Observation(
                "failed", "the container that held its network has ended", reason="lost"
            )
        if pause.seen.state == "restarting":
            return Observation("unhealthy", "its network is being set up again")
        if began is None:
            self._start(pause)
        for each in cut_off:
            self.restart(each, "it had lost its network", 1)
        return None

    def restart(self, each: History, why: str, grace_seconds: float) -> None:
        """Begin to restart a container, without waiting out its grace period."""
        if each.kill_at is None:
            each.kill_at = time.monotonic() + grace_seconds
            each.status = replace(each.status, message=why, ready=False)
            self._ask_to_end(each)

    def _trouble(self) -> Observation | None:
        for each in self.members:
            status = each.status
            if status.state == "paused":
                return Observation("unhealthy", f"container {status.name} is paused")
            if each.failures >= _LOOP_FAILURES and status.state != "exited":
                why = f"{status.name} {each.sickness}" if each.sickness else each.describe_exit()
                message = f"crash loop: {why}, and was restarted {status.restarts} times"
                is_lasting = each.failures >= CRASH_LOOP_FAILURES
                return Observation(
                    "unhealthy", message, reason="crash_loop" if is_lasting else "restarting"
                )
            if each.kill_at is not None:
                return Observation(
                    "unhealthy",
                    f"container {status.name} restarts: {status.message}",
                    reason="restarting",
                )
            if status.state == "restarting":
                return Observation(
                    "unhealthy",
                    f"container {each.describe_exit()}, and will restart",
                    reason="restarting",
                )
        return None

    def _readiness(self) -> Observation:
        for each in self.members:
            if each.status.state == "running" and not each.status.ready:
                return Observation("unhealthy" if each.was_ready else "starting", _not_ready(each))
        return Observation("running")

    def stop(self, grace_seconds: Callable[[], float]) -> None:
        """Stop the main containers, then the sidecars.

        They share a grace period, which may shrink.
        """
        began = time.monotonic()
        self.observe()
        for each in (each for each in self.everyone if each.member.restart != "no"):
            self._allow_restarts(each, 0)
        sidecars = [each for each in self.members if each.member.role == "sidecar"]
        others = [each for each in self.members if each not in sidecars]
        for batch in (others, sidecars, [self.pause] if self.pause else []):
            for each in batch:
                each.kill_at = None
                self._ask_to_end(each)
            if batch is sidecars:
                spare_seconds = min(grace_seconds(), _LEAST_SIDECAR_GRACE_SECONDS)
                began = max(began, time.monotonic() - grace_seconds() + spare_seconds)
            while any(each.seen.state in ("running", "paused") for each in batch):
                if time.monotonic() - began >= grace_seconds():
                    break
                time.sleep(_STOP_CHECK_SECONDS)
                self.observe(batch)
            self._force(batch)

    def _ask_to_end(self, each: History) -> None:
        with unless_refused():
            if each.seen.state == "paused":
                self._api.call("POST", f"{each.member.path}/unpause")
            if each.seen.state in ("running", "paused"):
                query = {"signal": each.seen.stop_signal}
                self._api.call("POST", f"{each.member.path}/kill", query)

    def _force(self, batch: Sequence[History]) -> None:
        # One that is between two attempts is stopped too, which calls its restart off.
        left = [each for each in batch if each.seen.is_active or each.member.restart != "no"]
        while left:
            for each in left:
                with unless_refused():
                    self._api.call("POST", f"{each.member.path}/stop", {"t": 0})
            self.observe(left)
            if left := [each for each in left if each.seen.is_active]:
                time.sleep(_STOP_CHECK_SECONDS)
        for each in (each for each in batch if each.status.state == "restarting"):
            each.status = replace(each.status, state="exited")


def _not_ready(each: History) -> str:
    why = f": {each.status.message}" if each.status.message else ""
    return f"container {each.member.name} is not ready{why}"
