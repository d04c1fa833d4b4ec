"""What the engine says of each container, folded into what happened to it over time."""

import signal
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.clients.engine.api import Api
from gpuyard.executors.engine.group import EngineContainer
from gpuyard.model.errors import EngineError
from gpuyard.model.parts import Port
from gpuyard.model.statuses import ContainerStatus

# A container that has been ready and up for this long has left its crash loop.
_STABLE_SECONDS = 10
_STATES = {"running": "running", "stopping": "running", "paused": "paused"}


class ContainerState(Struct, frozen=True, kw_only=True):
    """One answer of the engine. `state` is "gone" if it has no such container."""

    state: str
    exit_code: int = 0
    oom_killed: bool = False
    error: str = ""
    # Those that the engine has made since the container was last started through its API.
    restarts: int = 0
    # How many of those its policy in the engine allows, if that has a count.
    allowed_restarts: int = 0
    started_at: datetime | None = None
    ended_at: datetime | None = None
    stop_signal: str = "SIGTERM"
    ports: tuple[Port, ...] = ()

    @property
    def restarts_left(self) -> int:
        return max(self.allowed_restarts - self.restarts, 0)

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "paused", "restarting")


def _moment(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text).astimezone(UTC) if text and text[:4] != "0001" else None


def look(api: Api, member: EngineContainer) -> ContainerState:
    try:
        found = api.call("GET", f"{member.path}/json")
    except EngineError as error:
        if error.status != 404:
            raise
        return ContainerState(state="gone")
    state, started_at = found["State"], _moment(found["State"].get("StartedAt"))
    name = _STATES.get(state["Status"], "exited" if started_at else "waiting")
    # Docker counts a restart before it has happened.
    restarts = found.get("RestartCount", 0) - bool(state.get("Restarting"))
    policy = found["HostConfig"].get("RestartPolicy") or {}
    allowed = policy.get("MaximumRetryCount", 0) if policy.get("Name") == "on-failure" else 0
    return ContainerState(
        state="restarting" if state.get("Restarting") else name,
        exit_code=state.get("ExitCode", 0),
        oom_killed=bool(state.get("OOMKilled")),
        error=state.get("Error") or "",
        restarts=restarts,
        allowed_restarts=allowed,
        started_at=started_at,
        ended_at=_moment(state.get("FinishedAt")),
        stop_signal=str(found["Config"].get("StopSignal") or "SIGTERM"),
        ports=_ports((found.get("NetworkSettings") or {}).get("Ports") or {}),
    )


def _ports(published: Mapping[str, Any]) -> tuple[Port, ...]:
    ports = [
        Port(
            address=binding.get("HostIp") or "0.0.0.0",
            host_port=int(binding["HostPort"]),
            container_port=int(key.partition("/")[0]),
            protocol=key.partition("/")[2],
        )
        for key, bindings in sorted(published.items())
        for binding in bindings or ()
    ]
    # Docker lists "every address" once per address family.
    return tuple(
        p for p in ports if p.address != "::" or replace(p, address="0.0.0.0") not in ports
    )


class History:
    """What has happened to one container. An engine forgets an exit as soon as it restarts it."""

    def __init__(self, member: EngineContainer, known: ContainerStatus | None = None) -> None:
        self.member = member
        self.seen = ContainerState(state="waiting")
        self.status = known or ContainerStatus(
            name=member.name, role=member.role, image=member.image, id=member.id
        )
        # Restarts since it was last stable.
        self.failures = self.status.restarts
        self.was_ready = self.status.ready
        self._ran_out_of_memory = False
        # The rest is of the current attempt. These are the signals that it was sent through the
        # engine, by number. Podman tells of a signal without saying which.
        self.signals: set[str] = set()
        # Podman's note that someone stopped or signalled it.
        self.is_marked_stopped = False
        # The engine or the host went down while it ran.
        self.was_cut_short = False
        # When we kill it for failing its liveness check.
        self.kill_at: float | None = None
        # The liveness failure that ended an attempt, until another ends by itself.
        self.sickness = ""

    @property
    def was_told_to_end(self) -> bool:
        """Whether the engine asked it to end, so that even status 0 is no sign of finished work."""
        stop_signal = self.seen.stop_signal.upper()
        number = getattr(signal, f"SIG{stop_signal.removeprefix('SIG')}", stop_signal)
        endings = {str(each) for each in (signal.SIGKILL, signal.SIGTERM, number)}
        return bool(self.signals & endings) or (self.is_marked_stopped and not self.signals)

    def restarts_after(self, exit_code: int) -> bool:
        """Return whether its policy has it started again after that exit."""
        if self.member.restart == "on-failure":
            return exit_code != 0 and (not self.member.most_restarts or self.seen.restarts_left > 0)
        return self.member.restart == "always"

    def note_event(self, event: Mapping[str, Any]) -> None:
        attributes = event.get("Actor", {}).get("Attributes") or {}
        code = attributes.get("exitCode", "")
        if event.get("Action") == "oom":
            self._ran_out_of_memory = True
        elif event.get("Action") == "start":
            self.signals.clear()
        elif event.get("Action") == "kill":
            self.signals.add(attributes.get("signal", ""))
        elif event.get("Action") == "die" and code.isdecimal():
            ended_at = datetime.fromtimestamp(event.get("timeNano", 0) / 1e9, UTC)
            if self.status.state == "running" or not self.status.ended_at:
                self._note_exit(int(code), self._ran_out_of_memory, ended_at)
            self._ran_out_of_memory = False

    def _note_exit(self, code: int, oom_killed: bool, ended_at: datetime | None) -> None:
        self.status = replace(self.status, exit_code=code, oom_killed=oom_killed, ended_at=ended_at)

    def note_state(self, seen: ContainerState, now: datetime) -> None:
        old, self.seen = self.status, seen
        if seen.state == "gone":
            self.status = replace(old, state="exited", ready=False, message="removed")
            return
        is_new_attempt = old.started_at not in (None, seen.started_at)
        restarts = max(old.restarts + is_new_attempt, seen.restarts)
        if is_new_attempt and seen.allowed_restarts:  # The engine's count may have been reset.
            restarts = max(restarts, self.member.most_restarts - seen.restarts_left)
        self.failures += restarts - old.restarts
        if seen.state in ("exited", "restarting"):
            # Docker keeps the flag of an earlier attempt in some versions, and drops it in others.
            known = old.oom_killed and old.exit_code == seen.exit_code and not is_new_attempt
            self._note_exit(seen.exit_code, seen.oom_killed or known, seen.ended_at)
        if is_new_attempt:
            self.sickness = "" if self.kill_at is None else self.sickness
            self.was_ready = self.is_marked_stopped = self.was_cut_short = False
            self.signals.clear()
            self.kill_at = None
        self.was_cut_short &= seen.state != "running"
        is_ready = seen.state == "running" and (
            self.member.readiness is None or (old.ready and not is_new_attempt)
        )
        self.status = replace(
            self.status,
            state=seen.state,
            ready=is_ready,
            restarts=restarts,
            started_at=seen.started_at,
        )
        self.was_ready |= is_ready
        if (
            is_ready
            and seen.started_at
            and (now - seen.started_at).total_seconds() >= _STABLE_SECONDS
        ):
            self.failures = 0

    def describe_exit(self) -> str:
        status = self.status
        if status.oom_killed:
            return f"{status.name} ran out of memory and was killed (status {status.exit_code})"
        code = "" if status.exit_code is None else f" with status {status.exit_code}"
        return f"{status.name} exited{code}"
