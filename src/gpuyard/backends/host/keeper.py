"""The keeper: it watches running jobs, enforces their limits, and records and releases their end.

One process for each user and session keeps all of that user's jobs, each on a thread. It holds
nothing that a job needs, so it can be killed at any moment, and the next command replaces it.
"""

import math
import threading
import time
from contextlib import suppress

from msgspec import ValidationError
from msgspec.structs import replace

from gpuyard.backends.host import daemon, garbage, job_store, lifecycle, records, repeats, revive
from gpuyard.backends.host.job_store import ABANDON, JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.monitor import Monitor
from gpuyard.backends.host.records import Record
from gpuyard.executors.interface import JobSpec, Recovery, Task
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import EngineError, GpuyardError, StateError
from gpuyard.model.statuses import (
    CLIENT_KILLED,
    CUT_SHORT_EXIT_CODE,
    EVICTIONS,
    PREEMPTED,
    STOPPED,
    Observation,
    overdue,
)
from gpuyard.node.context import NodeContext
from gpuyard.node.user_folder import HOOKS
from gpuyard.system import session, systemd
from gpuyard.system.sysfs import list_names

# Events do the waking. These cover an engine that sends none, and what is due after a time.
_SETTLED_SECONDS, _UNSETTLED_SECONDS = 5, 1
_RETRY_SECONDS, _IDLE_SECONDS, _SUPERVISOR_CHECK_SECONDS = 5, 30, 2
# For how long the containers of an abandoned job are removed if their engine comes back.
_LINGER_SECONDS = 86400
# The ends that are the keeper's doing, and not the job's own.
_DECIDED = (*EVICTIONS, STOPPED.reason, PREEMPTED.reason)
_ABANDONED = Observation("failed", "given up while its engine was down", reason="lost")
_RELEASED = Observation("failed", "it had ended, and its devices were released", reason="lost")


class Keeper:
    """Keeps one attempt of one job, whatever its executor."""

    def __init__(self, job: LockedJob, task: Task) -> None:
        self._job, self._task = job, task
        self._monitor = Monitor(job, task)
        self._is_booked = False
        self._seconds_until_warning = self._longest_grace_seconds = math.inf
        # Kept for a state folder that is deleted.
        self._spec: JobSpec | None = None
        self._first_lifeline = job.lifeline

    def run(self) -> Observation:
        """Return the attempt's end, once nothing of it is left and its booking is released."""
        job, end = self._job, None
        while True:
            self._restore_if_deleted()
            if job.files.stop_request() == ABANDON:
                return self._finish(_ABANDONED)
            try:
                seen = end or self._step()
                if seen.ended:
                    end = seen
                    if end.reason in _DECIDED:
                        lifecycle.begin_ending(job, end)
                    if end.reason == PREEMPTED.reason:
                        self._give_notice()
                    if self._task.is_running():
                        lifecycle.mark_watched(job)
                    return self._finish(self._task.stop(end, self._grace_seconds))
            except EngineError as error:
                # What has come due cannot be done now, so it must not shorten the wait.
                self._publish(Observation("unhealthy", f"{error.cause}; its devices stay booked"))
                self._task.wait(_UNSETTLED_SECONDS)
                continue
            self._publish(seen)
            seconds: float = _SETTLED_SECONDS if seen.state == "running" else _UNSETTLED_SECONDS
            seconds = min(seconds, self._monitor.seconds_until_due, job.record.seconds_left)
            self._task.wait(min(seconds, self._seconds_until_warning))

    def _give_notice(self) -> None:
        from gpuyard.backends.host import preemption

        lifecycle.mark_watched(self._job)
        self._longest_grace_seconds = preemption.grace_seconds(self._job.record)
        preemption.give_notice(self._job, self._task)

    def finish_if_ended(self) -> bool:
        """End a job of which nothing runs any more, without watching it. False if it has not."""
        with suppress(EngineError):
            if end := self._task.poll():
                self._finish(self._task.stop(self._job.record.ending or end, self._grace_seconds))
                return True
        return False

    def _step(self) -> Observation:
        job, monitor = self._job, self._monitor
        own_end = self._task.poll()
        with suppress(StateError):
            job.record = job.files.with_changes(job.record)
        if end := job.record.ending or own_end:
            return end
        if job.files.stop_request() is not None:
            return STOPPED
        if job.record.client and job.record.client.liveness() == "dead":
            return CLIENT_KILLED
        if not self._keeps_booking():
            return _RELEASED
        if not job.record.seconds_left:
            return overdue(job.record.entry.time_limit_seconds or 0)
        if (job.record.warn_signal or job.record.entry.preemptible) and self._is_preempted():
            return PREEMPTED
        job.ctx.ledger.note_alive(job.record.entry.id)
        try:
            monitor.check_if_due()
        except GpuyardError as error:  # The next look may find the ledger mended.
            daemon.log(job.ctx, f"{job.files.name} could not be checked", error)
        if eviction := monitor.eviction:
            if eviction.reason != "over_share":
                self._task.tell(eviction.message)
            return eviction
        seen = self._task.advance()
        return replace(seen, message=monitor.complaint) if seen.state == "running" else seen

    def _is_preempted(self) -> bool:
        """Send the warning of its time limit if that is due, and say whether it must give way."""
        from gpuyard.backends.host import preemption

        preemption.warn_if_due(self._job, self._task)
        seconds = preemption.seconds_until_warning(self._job.record)
        self._seconds_until_warning = seconds if seconds > 0 else math.inf
        if self._job.record.warn_signal and not self._job.record.was_warned and seconds <= 0:
            self._seconds_until_warning = 0
        return preemption.must_give_way(self._job)

    def _keeps_booking(self) -> bool:
        """Check once that the booking is there. It may have been lost while nobody kept it."""
        if not self._is_booked:
            if self._job.record.detached and not self._job.record.task:
                with suppress(StateError):
                    self._spec = self._job.files.load_spec()
            with suppress(StateError):
                own = self._job.record.entry
                stored = self._job.ctx.ledger.read().entries.get(own.id)
                if not stored and not self._task.is_running():
                    return False
                if not stored or stored.holder.main != own.holder.main:
                    lifecycle.rebook(self._job)
            self._is_booked = True
        return True

    def _restore_if_deleted(self) -> None:
        job = self._job
        if job.ctx.user_folder.is_deleted:
            with suppress(GpuyardError, OSError):  # Only root may be able to make it again.
                lifecycle.restore(job, NodeContext(job.ctx.settings), self._spec)
                self._task.moved_to(job.files, job.lifeline.fd)

    def _publish(self, seen: Observation) -> None:
        job, told = self._job, self._job.record.news
        lifecycle.publish(job, seen, self._monitor.noted_in(job.record))
        lifecycle.mark_watched(job)
        if job.record.news not in (told, ""):
            self._task.tell(job.record.news)

    def _grace_seconds(self) -> float:
        asked = self._job.files.stop_request()
        if asked and asked != ABANDON:
            return float(asked)
        return min(self._job.record.grace_seconds, self._longest_grace_seconds)

    def _finish(self, end: Observation) -> Observation:
        job = self._job
        if end.reason in EVICTIONS:
            end = replace(end, exit_code=end.exit_code or CUT_SHORT_EXIT_CODE)
        job.record = self._monitor.closed_in(job.record)
        self._task.close()
        if job.record.containers:
            self._save_log(end)
        lifecycle.finish(job, end)
        self._first_lifeline.close()
        with suppress(GpuyardError):
            if job.record.remove_when_ended or (job.record.task and job.record.containers):
                garbage.collect(job.ctx)
            # After a shutdown's SIGTERM, the queue would start while the host goes down.
            if end.reason != "shutdown" and not daemon.is_serving("supervisor"):
                revive.revive_supervisor(job.ctx, job.ctx.ledger.read())
        return end

    def _save_log(self, end: Observation) -> None:
        """Copy the log out of containers that will not stay, or that a hook needs a file of."""
        job, record = self._job, self._job.record
        is_repeated = job.files.stop_request() is None and repeats.after(record, end)
        if (is_repeated or record.task or record.has_hook) and end is not _ABANDONED:
            with suppress(GpuyardError, OSError):
                job.ctx.executor(record.backend).save_log(job.files, record.attempt)
                if record.task and not is_repeated:  # A sweep would leave thousands of containers.
                    job.files.discard_leftovers()


def recovered(job: LockedJob) -> Task:
    """Take the lifeline of a job that has started, and its task from its executor."""
    if job.lifeline.fd < 0:
        lifecycle.hold(job)
    record = job.record
    known = Recovery(
        id=record.entry.id,
        folder=job.files,
        handle=records.handle_of(record.entry),
        last=record.observation,
        started_at=record.entry.granted_at or record.started_at or time.time(),
        has_rebooted=record.has_rebooted,
        grace_seconds=record.grace_seconds,
        is_detached=record.detached,
        wake_fd=job.lifeline.fd,
    )
    return job.ctx.executor(record.backend).recover(known)


def can_be_kept(record: Record) -> bool:
    """Whether this process can watch the job. It cannot see into another PID namespace."""
    first = record.entry.holder.first
    return record.is_live and (first is None or first.is_local or first.liveness() == "dead")


def serve(ctx: NodeContext, lifeline: Lifeline) -> None:
    """Keep every job that nobody answers for, and return when none is left."""
    daemon.serve_until_idle(ctx, "keeper", lifeline, _Service(ctx).step, lambda: _has_work(ctx))


class _Service:
    def __init__(self, ctx: NodeContext) -> None:
        self._ctx, self._busy_at = ctx, time.monotonic()
        self._kept: set[str] = set()
        # When the supervisor that it has seen was first found to be gone.
        self._has_seen_supervisor, self._missed_at = False, math.inf

    def step(self, lifeline: Lifeline) -> bool:
        ctx, kept = self._ctx, self._kept
        if _is_outdated(ctx):
            return False
        lifeline.drain()
        for job in _unattended(ctx, kept):
            kept.add(job.files.name)
            threading.Thread(target=_keep, args=(job, kept)).start()
        self._start_hooks()
        is_guarding = self._guard_supervisor()
        if kept:
            self._busy_at = time.monotonic()
        seconds = daemon.LINGER_SECONDS - (time.monotonic() - self._busy_at)
        if is_guarding or kept:
            seconds = _SUPERVISOR_CHECK_SECONDS if is_guarding else _IDLE_SECONDS
        if seconds <= 0:
            with suppress(GpuyardError):  # A supervisor may have come and been killed unseen.
                revive.revive_stranded(ctx)
            return False
        was_keeping = bool(kept)
        lifeline.wait(seconds)
        if was_keeping:
            self._busy_at = time.monotonic()
        return True

    def _start_hooks(self) -> None:
        # A shutdown would kill them. They run when the owner's work is resumed.
        if list_names(f"{self._ctx.user_folder.path}/{HOOKS}") and not systemd.is_stopping():
            from gpuyard.backends.host import hooks

            self._busy_at = time.monotonic()
            try:
                hooks.start_due(self._ctx)
            except (OSError, ValueError, ValidationError) as error:
                daemon.log(self._ctx, "a hook did not start", error)

    def _guard_supervisor(self) -> bool:
        """Replace a supervisor that was killed, and say whether there is one to look after.

        It must have been gone for a while: a shutdown's SIGTERM reaches it a moment before us.
        """
        ctx, now = self._ctx, time.monotonic()
        if ctx.ledger.lifelines.is_held(ctx.helper_lifeline("supervisor")):
            self._has_seen_supervisor, self._missed_at = True, math.inf
        elif self._has_seen_supervisor:
            self._missed_at = min(self._missed_at, now)
            if now - self._missed_at >= _SUPERVISOR_CHECK_SECONDS:
                self._has_seen_supervisor, self._missed_at = False, math.inf
                with suppress(GpuyardError):
                    revive.revive_supervisor(ctx, ctx.ledger.read())
                    revive.revive_stranded(ctx)
        return self._has_seen_supervisor


def _is_outdated(ctx: NodeContext) -> bool:
    """Whether new work is for another keeper: after an upgrade, one that runs the new code."""
    return ctx.user_folder.is_deleted or session.installation() != session.LOADED_FROM


def _has_work(ctx: NodeContext) -> bool:
    if _is_outdated(ctx):
        return False
    found = _unattended(ctx, set())
    for job in found:
        job.let_go()
    return bool(found or list_names(f"{ctx.user_folder.path}/{HOOKS}"))


def _unattended(ctx: NodeContext, kept: set[str]) -> list[LockedJob]:
    """Lock and return the running jobs that no process answers for."""
    found = []
    for name in set(job_store.started(ctx)) - kept:
        files = JobFiles(ctx, name)
        with suppress(StateError):
            if not ((record := files.load()) and can_be_kept(record) and files.try_lock()):
                continue
            if (record := files.load()) and can_be_kept(record):
                found.append(LockedJob(ctx, files, record))
                continue
        files.unlock()
    return found


def _keep(job: LockedJob, kept: set[str]) -> None:
    """Keep one job on this thread. A failure is logged, and spares the other jobs."""
    ctx, name, task = job.ctx, job.files.name, None
    try:
        revive.restore_partitions(job)
        end = Keeper(job, task := recovered(job)).run()
        kept.discard(name)
        deadline = time.monotonic() + _LINGER_SECONDS * (end is _ABANDONED)
        # An engine that comes back restarts the containers, which no longer have a booking.
        while time.monotonic() < deadline and not ctx.user_folder.is_deleted:
            time.sleep(_UNSETTLED_SECONDS)
            # Until `rm` has got as far as deleting the job, its containers are not garbage.
            is_removed = job.files.load_of(job.record.entry.id) is None
            garbage.collect(ctx)
            if is_removed and not job_store.garbage(ctx):
                break
    except Exception as error:  # noqa: BLE001
        daemon.log(ctx, f"{name} could not be watched", error)
        lifecycle.mark_watched(job)
        job.let_go()
        time.sleep(_RETRY_SECONDS)
        kept.discard(name)
    finally:
        if task:
            task.close()
        job.let_go()
        ctx.ledger.lifelines.wake(ctx.helper_lifeline("keeper"))
