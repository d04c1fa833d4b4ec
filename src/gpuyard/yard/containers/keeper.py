"""The keeper of a workload in an engine.

It starts containers in their order, runs the checks, keeps the record up to date, and releases
the booking when all have ended. If it is killed, they run on, and the next command replaces it.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host.daemon import release_charge
from gpuyard.backends.host.job_store import ABANDON, DEPLOYMENT, STOP, Charge
from gpuyard.backends.host.monitor import Monitor
from gpuyard.clients.engine.api import JsonLines, Stream, filters
from gpuyard.executors.engine import objects
from gpuyard.executors.engine.group import ID_LABEL
from gpuyard.executors.engine.health import Health
from gpuyard.executors.engine.runner import Outlook, TaskRunner
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError, StateError
from gpuyard.model.statuses import OVERDUE_EXIT_CODE, overdue_message
from gpuyard.node.context import NodeContext
from gpuyard.node.shares import EVICTED_EXIT_CODE
from gpuyard.system.procfs import boot_id
from gpuyard.system.sysfs import read_text
from gpuyard.yard.containers import debris
from gpuyard.yard.containers.launching import reported

# Events do the waking. These cover an engine that sends none, and what is due after a time.
_SETTLED_SECONDS, _UNSETTLED_SECONDS = 5, 1
_LINGER_SECONDS = 86400


class ContainerKeeper:
    def __init__(self, ctx: NodeContext, charge: Charge) -> None:
        self._ctx, self._charge = ctx, charge
        self._files, self._record = charge.files, charge.record
        if (group := debris.load(self._files)) is None:
            raise self._files.damaged(DEPLOYMENT, FileNotFoundError("it is missing"))
        self._runner = TaskRunner(group, self._record.containers)
        if self._record.boot_id not in ("", boot_id()):
            self._runner.note_outage(rebooted=True)
        self._health = Health(self._runner, self._record.grace_seconds, self._wake)
        self._events: Stream | None = None
        self._lines = JsonLines()
        self._events_since = self._record.started_at or time.time()
        self._monitor = Monitor(ctx, self._record, charge.lifeline)
        self._is_booked = False
        self._end: Outlook | None = None
        self._saved = self._files.load()

    def _wake(self) -> None:
        self._ctx.ledger.lifelines.wake(self._record.entry.id)

    def watch(self, ready: Callable[[], None]) -> None:
        """`ready` is called once the record is up to date, or the engine is found not to answer."""
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            self._runner.group.api.ping(debris.BRIEF_PING_SECONDS)
        except EngineError:
            ready()
        while not self._ctx.files.is_deleted:
            if read_text(f"{self._files.path}/{STOP}") == ABANDON:
                self._finish(Outlook("failed", "given up while its engine was down"))
                return self._remove_when_possible()
            try:
                outlook = self._step()
                if outlook.ended:
                    self._end = outlook
                    return self._finish(self._stopped(outlook, ready))
            except EngineError as error:
                # The events stay open: an engine that shuts down tells of what it kills.
                self._health.cancel()
                outlook = Outlook("unhealthy", f"{error.cause}; its devices stay booked")
            self._publish(outlook)
            ready()
            due_seconds = self._monitor.seconds_until_due, self._record.seconds_left
            settled_seconds = min(_SETTLED_SECONDS, *due_seconds)
            self._sleep(settled_seconds if outlook.state == "running" else _UNSETTLED_SECONDS)
        return None

    def _remove_when_possible(self) -> None:
        """An engine that comes back restarts the containers, which no longer have a booking."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while time.monotonic() < deadline and not self._ctx.files.is_deleted:
            with suppress(EngineError):
                self._runner.group.api.ping()
                objects.remove(self._runner.group)
                break
            time.sleep(_UNSETTLED_SECONDS)

    def _step(self) -> Outlook:
        if self._end:
            return self._end
        if self._events is None:
            wanted = filters(type=["container"], label=[f"{ID_LABEL}={self._record.entry.id}"])
            query = {"since": int(self._events_since), **wanted}
            self._events = self._runner.group.api.open("GET", "/events", query)
        self._read_events()
        self._runner.observe()
        if self._read_events():  # The engine may have restarted while it was being asked.
            self._runner.observe()
        if end := self._runner.ending():
            return end
        if os.path.exists(f"{self._files.path}/{STOP}"):
            return Outlook("stopped", "stopped on request")
        if self._record.client and self._record.client.liveness() == "dead":
            return Outlook("failed", "its `gpuyard run` was killed")
        if not self._keeps_booking():
            return Outlook("failed", "its containers had ended, and its devices were released")
        if not self._record.seconds_left:
            message = overdue_message(self._record.entry.time_limit_seconds or 0)
            return Outlook("failed", message, OVERDUE_EXIT_CODE)
        self._ctx.ledger.note_alive(self._record.entry.id)
        self._monitor.check_if_due()
        if self._monitor.eviction:
            return Outlook("failed", self._monitor.eviction)
        try:
            outlook = self._health.apply() or self._runner.advance()
        except CannotStart as error:
            return Outlook("failed", error.cause, error.exit_code)
        if outlook.state == "running":
            return replace(outlook, message=self._monitor.complaint)
        return outlook

    def _keeps_booking(self) -> bool:
        """While it had no keeper, another member may have released it, or the ledger been lost."""
        if not self._is_booked:
            with suppress(StateError):
                if self._record.entry.id not in self._ctx.ledger.read().entries:
                    if not any(each.seen.is_active for each in self._runner.members):
                        return False
                    self._ctx.ledger.update_holder(self._record.entry)
            self._is_booked = True
        return True

    def _read_events(self) -> bool:
        """True if any matters: each probe causes some too."""
        matters = False
        by_id = {each.member.id: each for each in self._runner.everyone}
        while self._events and (chunk := self._events.read(0)) is not None:
            if not chunk:
                self._events.close()
                self._events, self._lines, self._events_since = None, JsonLines(), time.time()
                self._runner.note_outage(rebooted=False)
                time.sleep(_UNSETTLED_SECONDS / 5)
                return True
            for event in self._lines.feed(chunk):
                each = by_id.get(event.get("Actor", {}).get("ID"))
                if each and not str(event.get("Action")).startswith("exec"):
                    each.note_event(event)
                    matters = True
        return matters

    def _sleep(self, seconds: float) -> None:
        lifeline = self._charge.lifeline
        deadline = time.monotonic() + (min(seconds, 0.5) if self._record.client else seconds)
        while (left_seconds := deadline - time.monotonic()) > 0:
            poller = select.poll()
            for fd in (lifeline.fd, *([self._events.socket.fileno()] if self._events else [])):
                poller.register(fd, select.POLLIN)
            if lifeline.fd in dict(poller.poll(left_seconds * 1000)) or self._read_events():
                break
        lifeline.drain()

    def _publish(self, outlook: Outlook) -> None:
        latest = reported(self._monitor.noted_in(self._record), self._runner, outlook)
        if latest != self._saved:
            with suppress(StateError):  # A full disk is no reason to leave it unwatched.
                self._files.save(latest)
                self._record = self._saved = latest

    def _stopped(self, outlook: Outlook, ready: Callable[[], None]) -> Outlook:
        def grace_seconds() -> float:
            asked = read_text(f"{self._files.path}/{STOP}")
            return float(asked) if asked and asked != ABANDON else self._record.grace_seconds

        self._health.cancel()
        if self._runner.is_active:
            ready()
        self._runner.stop(grace_seconds)
        if outlook.exit_code is None:
            exit_code = self._runner.exit_code
            if self._monitor.eviction:
                exit_code = exit_code or EVICTED_EXIT_CODE
            return replace(outlook, exit_code=exit_code)
        return outlook

    def _finish(self, outlook: Outlook) -> None:
        record = self._monitor.closed_in(self._record)
        record = replace(record, containers=self._runner.statuses, ports=(), hopeless=False)
        if record.client and record.client.liveness() == "alive":
            # It is still reading the output, and removes the workload itself.
            record = replace(record, remove_when_ended=False)
        elif record.remove_when_ended:
            with suppress(GpuyardError):
                objects.remove(self._runner.group)
        charge = replace(self._charge, record=record)
        release_charge(self._ctx, charge, outlook.state, outlook.exit_code, outlook.message)
