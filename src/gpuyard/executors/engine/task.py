"""A workload's containers, from their creation to their end."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from gpuyard.clients.engine.api import (
    BRIEF_PING_SECONDS,
    JsonLines,
    Stream,
    Unreachable,
    filters,
    unless_refused,
)
from gpuyard.executors.engine import objects
from gpuyard.executors.engine.group import ID_LABEL, ContainerGroup, load_group
from gpuyard.executors.engine.health import Health
from gpuyard.executors.engine.plan import EnginePlan
from gpuyard.executors.engine.runner import TaskRunner
from gpuyard.executors.folder import LEFTOVERS, JobFolder
from gpuyard.executors.interface import Handle, Launch, MayHaveStarted, Recovery, Task
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError
from gpuyard.model.statuses import Observation
from gpuyard.system.failures import state_errors

# For a request that the engine got just before its sender was killed.
_IN_FLIGHT_SECONDS = 0.5
_RECONNECT_SECONDS = 0.2
# Nothing announces that a foreground `gpuyard run` was killed.
_ATTACHED_CHECK_SECONDS = 0.5


def start(
    plan: EnginePlan, launch: Launch, before_start: Callable[[ContainerGroup], None] | None = None
) -> Observation:
    """Create all of its containers and start the first ones, or else leave nothing."""
    folder, made, is_committed = launch.folder, None, False
    try:
        if earlier := load_group(folder):  # Of a start that was cut short.
            objects.remove(earlier)
        plan = objects.with_new_volumes(plan)
        _store(folder, made := plan.group, sync=False)
        for path in plan.folders_to_make:
            with suppress(OSError):  # The engine then makes it, as root.
                os.makedirs(path)
        group = objects.create(plan)
        obstacles = _obstacles(plan, group)
        _store(folder, group, sync=True)
        ids = tuple(member.id for member in group.members)
        launch.commit(Handle(engine=plan.host_address or group.address, containers=ids), obstacles)
        is_committed = True
        if before_start:
            before_start(group)
        runner = TaskRunner(group, folder)
        first = runner.advance()
    except BaseException as error:
        try:
            if isinstance(error, Unreachable):
                raise error
            if made:
                objects.remove(made)
                # After an interruption, the engine may still be making a container.
                if isinstance(error, GpuyardError):
                    folder.drop(LEFTOVERS)
        except EngineError:
            if is_committed:
                raise MayHaveStarted from error
        raise
    # Ending it is its keeper's job.
    return _with_containers(Observation("running") if first.ended else first, runner)


def _store(folder: JobFolder, group: ContainerGroup, *, sync: bool) -> None:
    """Write the group down, less its new volumes, which only a failure of this start removes."""
    with state_errors(folder.shown_path):
        folder.write(LEFTOVERS, msgspec.json.encode(replace(group, new_volumes=())), sync=sync)


def _obstacles(plan: EnginePlan, group: ContainerGroup) -> dict[str, str]:
    """Look into each container that has a share for what would keep the limiter out."""
    found = dict(plan.obstacles)
    for member in (each for each in group.members if each.name in plan.shares):
        from gpuyard.executors.engine.programs import limiter_obstacle

        found[member.name] = limiter_obstacle(group.api, member, plan.shares[member.name])
    return found


def _with_containers(seen: Observation, runner: TaskRunner) -> Observation:
    return replace(seen, containers=runner.statuses, ports=runner.ports)


class EngineTask(Task):
    """A workload's containers, followed by the engine's events, started in order and checked."""

    def __init__(self, known: Recovery) -> None:
        if (group := load_group(known.folder)) is None:
            raise known.folder.damaged(LEFTOVERS, FileNotFoundError("it is missing"))
        containers = known.last.containers or ()
        self._known, self._runner = known, TaskRunner(group, known.folder, containers)
        if known.has_rebooted:
            self._runner.note_outage(rebooted=True)
        if all(each.state == "waiting" for each in containers):
            time.sleep(_IN_FLIGHT_SECONDS)
        self._health = Health(self._runner, known.grace_seconds, self._wake)
        self._events: Stream | None = None
        self._lines, self._events_since = JsonLines(), known.started_at
        self._has_answered = False

    def _wake(self) -> None:
        with suppress(OSError):
            os.write(self._known.wake_fd, b"!")

    @contextmanager
    def _checks_end_with_the_engine(self) -> Iterator[None]:
        try:
            yield
        except EngineError:
            # The events stay open: an engine that shuts down tells of what it kills.
            self._health.cancel()
            raise

    def poll(self) -> Observation | None:
        api = self._runner.group.api
        with self._checks_end_with_the_engine():
            if not self._has_answered:  # A command may be waiting for this first look.
                api.ping(BRIEF_PING_SECONDS)
                self._has_answered = True
            if self._events is None:
                wanted = filters(type=["container"], label=[f"{ID_LABEL}={self._known.id}"])
                query = {"since": int(self._events_since), **wanted}
                self._events = api.open("GET", "/events", query)
            self._read_events()
            self._runner.observe()
            if self._read_events():  # The engine may have restarted while it was being asked.
                self._runner.observe()
        return self._runner.ending()

    def is_running(self) -> bool:
        return any(each.seen.is_active for each in self._runner.members)

    def advance(self) -> Observation:
        try:
            with self._checks_end_with_the_engine():
                seen = self._health.apply() or self._runner.advance()
        except CannotStart as error:
            seen = Observation("failed", error.cause, error.exit_code, reason="cannot_start")
        return _with_containers(seen, self._runner)

    def _read_events(self) -> bool:
        """Take in the events that have come, and say whether any matters. Probes cause some too."""
        matters = False
        by_id = {each.member.id: each for each in self._runner.everyone}
        while self._events and (chunk := self._events.read(0)) is not None:
            if not chunk:
                self._events.close()
                self._events, self._lines, self._events_since = None, JsonLines(), time.time()
                self._runner.note_outage(rebooted=False)
                time.sleep(_RECONNECT_SECONDS)
                return True
            for event in self._lines.feed(chunk):
                each = by_id.get(event.get("Actor", {}).get("ID"))
                if each and not str(event.get("Action")).startswith("exec"):
                    each.note_event(event)
                    matters = True
        return matters

    def wait(self, seconds: float) -> None:
        wake_fd = self._known.wake_fd
        if not self._known.is_detached:
            seconds = min(seconds, _ATTACHED_CHECK_SECONDS)
        deadline = time.monotonic() + seconds
        while (left_seconds := deadline - time.monotonic()) > 0:
            poller = select.poll()
            for fd in (wake_fd, *([self._events.socket.fileno()] if self._events else [])):
                poller.register(fd, select.POLLIN)
            if wake_fd in dict(poller.poll(left_seconds * 1000)) or self._read_events():
                break
        with suppress(BlockingIOError):
            os.read(wake_fd, 1 << 16)

    def stop(self, end: Observation, grace_seconds: Callable[[], float]) -> Observation:
        self._health.cancel()
        self._runner.stop(grace_seconds)
        exit_code = self._runner.exit_code if end.exit_code is None else end.exit_code
        return replace(end, exit_code=exit_code, containers=self._runner.statuses, ports=())

    def send_signal(self, number: int) -> None:
        group = self._runner.group
        with unless_refused():
            group.api.call(
                "POST", f"{group.main.path}/kill", {"signal": signal.Signals(number).name}
            )

    def moved_to(self, folder: JobFolder, wake_fd: int) -> None:
        self._known = replace(self._known, folder=folder, wake_fd=wake_fd)
        self._runner.folder = folder
        _store(folder, self._runner.group, sync=True)

    def close(self) -> None:
        self._health.cancel()
        if self._events:
            self._events.close()
