"""The keeper: one small process per running workload.

It is the workload's parent, so it learns the exit status. It ends whatever the command leaves
behind, and only then releases the booking. If it is killed, the workload runs on.
"""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host.daemon import release_charge
from gpuyard.backends.host.job_store import HAS_GUESTS, STOP, Charge
from gpuyard.backends.host.monitor import Monitor
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.executors import log_files
from gpuyard.executors.process import signals, spawn
from gpuyard.executors.process.plan import LocalPlan
from gpuyard.executors.process.tree import LINGER_SECONDS, Teardown
from gpuyard.hardware.detection import end_forkservers
from gpuyard.ledger.entries import Holder
from gpuyard.ledger.folder import state_errors
from gpuyard.model.errors import CannotStart, GpuyardError, StateError, StateHindered
from gpuyard.model.statuses import OVERDUE_EXIT_CODE, State, overdue_message
from gpuyard.model.text import printable
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.system import libc, procfs
from gpuyard.system.procfs import ProcessId, Stat
from gpuyard.system.sysfs import read_text

STATUS_UNKNOWN = "its exit status is unknown: its keeper was killed, or the host restarted"
_LOG_RESERVE_SECONDS = 30
# An adopted workload is not our child, so nothing announces its end.
_ADOPTED_CHECK_SECONDS = 0.1
# How soon after a signal to the process group the client's copy of it arrives.
_ECHO_SECONDS = 1


class Keeper:
    """Runs with `signals.HANDLED` blocked. `client` is the pid of a foreground `gpuyard run`."""

    def __init__(self, ctx: NodeContext, charge: Charge, client: int | None = None) -> None:
        self._ctx = ctx
        self._files, self._record, self._lifeline = charge.files, charge.record, charge.lifeline
        self._client = client
        self._log_fd: int | None = None
        self._is_parent = self._has_children = True
        self._forwards_own_signals = False
        self._teardown = Teardown(self._members)
        self._group_signals: dict[int, float] = {}
        self._is_stopping = self._is_overdue = False
        self._note = self.eviction = ""
        self.wait_status: int | None = None

    def launch(self, spec: JobSpec, plan: LocalPlan, blocked_signals: Iterable[int] = ()) -> None:
        """Start the workload. If it is at fault, record that, release it and raise."""
        libc.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        keeper = ProcessId.of(os.getpid())
        entry, container = self._record.entry, spec.workload.main
        grants = shares.with_isolation(entry.grants or (), container.name, plan.limiter_obstacle)
        entry = replace(entry, grants=grants)
        started = replace(self._record, entry=entry, state="running", started_at=time.time())
        try:
            shares.refuse_if_required(container.gpus, plan.limiter_obstacle)
            if plan.share:
                shares.create(self._ctx, plan.share, in_container=False)
            with state_errors(self._files.shown_path):
                if started.detached:
                    self._log_fd = log_files.open_log(self._files)
                launch = spawn.Launch(
                    plan=plan,
                    caller=spec.caller,
                    workload_id=started.entry.id,
                    held_fds=self._lifeline.fds,
                    log_fd=self._log_fd,
                    blocked_signals=blocked_signals,
                    is_simulated=self._ctx.settings.simulate is not None,
                )

                # The child writes this, so a record that says "queued" proves that nothing ran.
                def record_start() -> None:
                    self._files.save(_held_by(started, keeper, ProcessId.of(os.getpid())))

                pid = spawn.start(launch, record_start)
        except GpuyardError as error:
            if started.detached and isinstance(error, StateHindered):
                if self._log_fd is not None:
                    log_files.return_space(self._log_fd)
                raise  # Whoever started us knows whether it may be tried again.
            exit_code = getattr(error, "exit_code", 125)
            self._end("failed", exit_code, error.cause)
            raise CannotStart(error.cause, error.remedy, exit_code) from None
        # The workload was not there to get these. The client's copies will reach it instead.
        while signal.sigtimedwait(signals.FORWARDED, 0):
            pass
        self._record = _held_by(started, keeper, ProcessId.of(pid))
        self._ctx.ledger.update_holder(self._record.entry, with_grants=True)

    def take_over(self, *, as_client: bool) -> None:
        """Succeed a keeper that was killed. A client has inherited its children."""
        self._is_parent = self._forwards_own_signals = as_client
        main = self._record.entry.holder.main
        self._record = _held_by(self._record, ProcessId.of(os.getpid()), main)
        with suppress(StateError, OSError):  # A full disk is no reason to leave it unwatched.
            self._files.save(self._record)
            if self._record.detached:
                self._log_fd = log_files.open_log(self._files)
        self._ctx.ledger.update_holder(self._record.entry)

    def watch(self) -> None:
        """Return once every process of the workload is gone and its booking is released."""
        monitor = Monitor(self._ctx, self._record, self._lifeline)
        while True:
            if not self._teardown.has_begun:
                self._check(monitor)
            due_seconds = monitor.seconds_until_due, self._record.seconds_left
            seconds: float | None = min(_LOG_RESERVE_SECONDS, *due_seconds)
            if self._main_has_ended() and not self._is_stopping:
                self._teardown.begin(LINGER_SECONDS, self._record.grace_seconds)
            if not (self._teardown.has_begun or self._record.seconds_left):
                self._is_overdue = True
                self.eviction = overdue_message(self._record.entry.time_limit_seconds or 0)
                self._teardown.begin(0, self._record.grace_seconds)
            if self._teardown.has_begun:
                seconds = self._teardown.advance()
            elif not self._is_parent:
                seconds = _ADOPTED_CHECK_SECONDS
            if seconds is None:
                break
            if received := signal.sigtimedwait(signals.HANDLED, seconds):
                self._handle(received)
                continue
            self._ctx.ledger.note_alive(self._record.entry.id)
            if self._log_fd is not None:
                log_files.reserve_space(self._log_fd)
        if self._is_overdue:
            self.wait_status = OVERDUE_EXIT_CODE << 8
        self._record = monitor.closed_in(self._record)
        self._end(*self._outcome())
        self._signal_client(signal.SIGCONT)

    def _check(self, monitor: Monitor) -> None:
        monitor.check_if_due()
        before = self._record
        self._record = replace(monitor.noted_in(before), message=monitor.complaint)
        if self._record != before:
            with suppress(StateError):
                self._files.save(self._record)
        if monitor.notice != before.notice:
            self._log(monitor.notice)
            self._signal_client(signal.SIGCHLD)
        if monitor.trespass:
            self._log(monitor.trespass)
        if monitor.eviction:
            self.eviction = monitor.eviction
            self._teardown.begin(0, self._record.grace_seconds)

    def _log(self, message: str) -> None:
        """Add a line of our own to a detached workload's log, where its owner will look."""
        if self._log_fd is not None:
            with suppress(OSError):
                os.write(self._log_fd, f"gpuyard: {printable(message)}\n".encode())

    @property
    def _main(self) -> ProcessId:
        main = self._record.entry.holder.main
        assert main is not None
        return main

    def _main_has_ended(self) -> bool:
        if not self._is_parent:
            return self._main.stat() is None
        if self._forwards_own_signals and self._main.stat() is None:
            end_forkservers()
        try:
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                if child[0] == self._main.pid and self.wait_status is None:
                    self._main_changed(child[1])
        except ChildProcessError:
            self._has_children = False
        return self.wait_status is not None or not self._has_children

    def _main_changed(self, wait_status: int) -> None:
        """The shell only sees the client, which therefore stops and resumes with the workload."""
        if os.WIFSTOPPED(wait_status):
            # The shell's SIGCONT would discard our copy, and the client's would then seem new.
            while own_copy := signal.sigtimedwait(procfs.TERMINAL_STOPS, 0):
                self._handle(own_copy)
            self._signal_client(signals.RELAY_OF.get(os.WSTOPSIG(wait_status), signal.SIGSTOP))
            if self._forwards_own_signals:
                os.kill(os.getpid(), signal.SIGSTOP)
        elif os.WIFCONTINUED(wait_status):
            self._signal_client(signal.SIGCONT)
        else:
            self.wait_status = wait_status

    def _signal_client(self, number: int) -> None:
        if self._client == os.getppid():
            with suppress(ProcessLookupError):
                os.kill(self._client, number)

    def _members(self) -> list[Stat]:
        end_forkservers()
        if not self._is_parent:
            return procfs.strays(self._record.entry.id, self._main)
        own = (
            procfs.descendants([os.getpid()], procfs.all_processes()) if self._has_children else []
        )
        if os.path.exists(f"{self._files.path}/{HAS_GUESTS}"):
            return list({*own, *procfs.strays(self._record.entry.id, None)})
        return own

    def _handle(self, received: signal.struct_siginfo) -> None:
        number = received.si_signo
        if number == signals.STOP:
            self._is_stopping = self._is_stopping or not self._teardown.has_begun
            asked = read_text(f"{self._files.path}/{STOP}")
            self._teardown.begin(0, float(asked) if asked else self._record.grace_seconds)
        elif number == signals.CLIENT_GONE:
            # Whoever killed `gpuyard run` meant the command.
            self._note = "its `gpuyard run` was killed"
            self._signal_main(signal.SIGKILL)
        elif number in signals.RELAYED:
            self._relay(signals.RELAYED[number])
        elif number in signals.FORWARDED:
            if self._forwards_own_signals and received.si_pid:
                self._signal_main(number)
            self._group_signals[number] = time.monotonic()

    def _relay(self, number: int) -> None:
        """What was sent to the whole group, like Ctrl-C, reached us and the workload as well."""
        # Not counted off, since two that come close together may merge for us or for the client.
        seen_at = self._group_signals.get(number)
        if seen_at is None or time.monotonic() - seen_at > _ECHO_SECONDS:
            self._signal_main(number)
        elif self.wait_status is None and os.getpgid(self._main.pid) == self._main.pid:
            # It made a group of its own. Run bare, it would have been that group's leader.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._main.pid, number)

    def _signal_main(self, number: int) -> None:
        with suppress(PermissionError):
            self._main.send(number)

    def _outcome(self) -> tuple[State, int | None, str]:
        exit_code, message = None, STATUS_UNKNOWN
        if self.wait_status is not None:
            exit_code, message = os.waitstatus_to_exitcode(self.wait_status), self._note
            if exit_code < 0:
                message = (
                    message or f"ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
                )
                exit_code = 128 - exit_code
        if self.eviction:
            return "failed", exit_code or shares.EVICTED_EXIT_CODE, self.eviction
        if self._is_stopping:
            return "stopped", exit_code, "stopped on request"
        return "succeeded" if exit_code == 0 else "failed", exit_code, message

    def _end(self, state: State, exit_code: int | None, message: str) -> None:
        if self._log_fd is not None:
            log_files.return_space(self._log_fd)
        charge = Charge(self._files, self._record, self._lifeline)
        release_charge(self._ctx, charge, state, exit_code, message)


def _held_by(record: Record, keeper: ProcessId, main: ProcessId | None) -> Record:
    holder = Holder(lifeline=record.entry.id, steward=keeper, main=main)
    return replace(record, entry=replace(record.entry, holder=holder))
