"""The supervisor: it waits on behalf of a user's detached jobs, and starts each at its turn.

There is one for each session, since a job inherits groups and limits that no process can raise.
It ends when none of its jobs waits or needs its keeper watched. It holds no state of its own, so
it can be killed at any moment.
"""

import math
import os
import signal
import threading
import time
from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace

from gpuyard.backends.host import arrays, daemon, keeper, launch, lifecycle, records, revive
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.reconcile import hear_news, settle_all
from gpuyard.backends.host.scheduler import Booking, Watch, release_orphans, schedule_pass, sleep
from gpuyard.executors.interface import JobSpec
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError, Hindered, NotFound, StateError
from gpuyard.model.statuses import STOPPED, Observation
from gpuyard.node.context import NodeContext
from gpuyard.system import session, systemd

_RETRY_SECONDS = 2
_LOCK_WAIT_SECONDS = 5
# Each start takes a thread and some descriptors.
_MOST_STARTS = 16
# Looking for jobs that nobody answers for takes time that grows with the queue.
_SETTLE_SECONDS = 2
# A process that ends this soon is not worth handing to the keeper.
_BRIEF_SECONDS = 0.2
# Asking systemd costs as much as starting a task.
_RESUMING_CHECK_SECONDS = _SHUTDOWN_CHECK_SECONDS = 0.2
_NEVER_STARTED = Observation(
    "stopped", "it never started: too many tasks failed", reason="max_failures"
)


def serve(ctx: NodeContext, lifeline: Lifeline) -> None:
    """Start this session's waiters as their turns come, and return when there is nothing to do."""
    supervisor = _Supervisor(ctx)
    daemon.serve_until_idle(ctx, "supervisor", lifeline, supervisor.step, supervisor.has_work)
    if session.installation() not in (None, session.LOADED_FROM):
        # The supervisor of the installation that has replaced ours adopts the waiters.
        daemon.spawn(ctx, "supervisor", None)


class _Supervisor:
    def __init__(self, ctx: NodeContext) -> None:
        self._ctx, self._name = ctx, ctx.helper_lifeline("supervisor")
        self._starts: set[str] = set()
        self._busy_at, self._settled_at = time.monotonic(), -math.inf
        self._asked_at = -math.inf
        self._mended_ids: set[str] = set()

    def _is_outdated(self) -> bool:
        return self._ctx.user_folder.is_deleted or session.installation() != session.LOADED_FROM

    def step(self, lifeline: Lifeline) -> bool:
        if self._is_outdated():
            return False
        try:
            if watch := self._pass(lifeline):
                self._busy_at = time.monotonic()
                sleep(self._ctx, watch, lifeline)
            elif (seconds := daemon.LINGER_SECONDS - (time.monotonic() - self._busy_at)) > 0:
                lifeline.wait(seconds)
            else:
                return False
        except (GpuyardError, OSError) as error:
            # A full disk or a damaged ledger, which every command reports. The queue can wait.
            daemon.log(self._ctx, "the queue is held up", error)
            time.sleep(_RETRY_SECONDS)
        return True

    def has_work(self) -> bool:
        if self._is_outdated():
            return False
        with self._ctx.ledger.transaction() as ledger:
            return bool(self._waiters(ledger) or revive.guarded_bookings(self._ctx, ledger))

    def _waiters(self, view: View) -> list[Entry]:
        return [entry for entry in view.entries.values() if entry.holder.lifeline == self._name]

    def _pass(self, lifeline: Lifeline) -> Watch | None:
        """Start what is due, and say what to sleep on. None if there is nothing to wait for."""
        ctx, began_at = self._ctx, time.time()
        inventory = ctx.inventory()
        lifeline.drain()
        if systemd.is_resuming():
            return Watch(seconds=_RESUMING_CHECK_SECONDS)
        hear_news(ctx)
        result = schedule_pass(ctx, inventory, most_bookings=_MOST_STARTS - len(self._starts))
        if result.bookings:
            self._end_if_host_stops()
        for booking in result.bookings:
            self._starts.add(booking.entry.id)
            threading.Thread(target=self._start, args=(booking,)).start()
        for name in result.done_arrays:
            arrays.finish_if_done(ctx, name)
        waiters = self._waiters(result.view)
        has_mended = self._mend_arrays(waiters)
        is_settled = time.monotonic() - self._settled_at >= _SETTLE_SECONDS
        if is_settled:
            self._settled_at = time.monotonic()
            has_mended |= settle_all(ctx, result.view)
            revive.revive_supervisor(ctx, result.view)
        if release_orphans(ctx, result.view) or has_mended:
            return Watch(seconds=0)
        seconds = result.watch.seconds
        guarded = revive.guarded_bookings(ctx, result.view)
        if guarded or not is_settled:
            seconds = min(seconds, self._settled_at + _SETTLE_SECONDS - time.monotonic())
        if waiters:
            pauses = (e.retries_at - time.time() for e in waiters if e.retries_at > began_at)
            # Its own threads tell it when the jobs that they start have ended.
            watched = [name for name in result.watch.lifelines if name not in self._starts]
            return replace(result.watch, lifelines=watched, seconds=min([seconds, *pauses]))
        return Watch(seconds=seconds) if guarded or self._starts else None

    def _end_if_host_stops(self) -> None:
        """End as systemd is about to have us end. What we have booked stays queued."""
        if time.monotonic() - self._asked_at >= _SHUTDOWN_CHECK_SECONDS:
            if systemd.is_stopping():
                os.kill(os.getpid(), signal.SIGTERM)
            self._asked_at = time.monotonic()

    def _mend_arrays(self, waiters: list[Entry]) -> bool:
        """Check each array once, since the last supervisor may have gone with a power cut."""
        new = [x for x in waiters if x.tasks_left is not None and x.id not in self._mended_ids]
        for entry in new:
            with suppress(StateError):
                if array := arrays.array_of(self._ctx, entry):
                    array.mend_states()
        if new:
            self._mended_ids = {entry.id for entry in waiters if entry.tasks_left is not None}
        return bool(new)

    def _start(self, booking: Booking) -> None:
        """Start one job on this thread, so that a slow engine holds up no other."""
        ctx, job = self._ctx, None
        try:
            if job := _locked_job(ctx, booking):
                _start_from_files(job, booking)
        except Exception as error:  # noqa: BLE001 - one job's failure spares the others
            if isinstance(error, Hindered | StateError) or not isinstance(error, GpuyardError):
                daemon.log(ctx, f"{booking.entry.name} did not start", error)
            # Nothing has put it off, so it would be tried again at once.
            if job is None or not job.files.has_record():
                time.sleep(_RETRY_SECONDS)
            self._settled_at = -math.inf
        finally:
            if job:
                job.let_go()
            else:  # A job that is still due is put back.
                self._settled_at = -math.inf
            booking.lifeline.close()
            self._starts.discard(booking.entry.id)
            ctx.ledger.lifelines.wake(self._name)


def _locked_job(ctx: NodeContext, booking: Booking) -> LockedJob | None:
    """Find a booking's job in its owner's own files. The ledger only says whose turn it is."""
    files, job, array = JobFiles(ctx, booking.entry.name), None, None
    if files.is_task:
        with suppress(NotFound):
            array, position = arrays.Array.of_task(ctx, files.name)
            is_due = array.may_begin(position) and not array.record.needs
            job = array.make_job(position) if is_due else None
    if job is None and files.try_lock(_LOCK_WAIT_SECONDS):
        try:
            record = files.load_of(booking.entry.id)
            job = LockedJob(ctx, files, record) if record and record.may_start else None
        finally:
            if job is None:
                files.unlock()
    if job:
        job.record, job.lifeline = records.booked(job.record, booking.entry), booking.lifeline
        # It was made a job before its turn, as for a dependant.
        if array and array.has_too_many_failures and not job.record.has_run:
            try:
                lifecycle.finish(job, _NEVER_STARTED)
            finally:
                job.let_go()
            return None
    return job


def _start_from_files(job: LockedJob, booking: Booking) -> None:
    files = job.files
    # An array's `stop` cannot have seen a task that had no folder yet.
    if files.is_task and files.origin.stop_request() is not None:
        return lifecycle.finish(job, STOPPED)
    try:
        array_id = job.record.entry.array_id
        spec = (
            _spec_of_array(job.ctx, files.origin.name, array_id) if array_id else files.load_spec()
        )
    except StateError as error:
        if isinstance(error, Hindered):
            lifecycle.postpone(job, error.cause)
        else:
            lifecycle.finish(job, Observation("failed", error.cause, 125, reason="cannot_start"))
        raise
    grants = job.record.entry.grants or ()
    job.is_brief = not job.record.containers and not any(grant.place for grant in grants)
    launch.start_detached(job, spec, booking.inventory, was_queued=True)
    if job.is_brief:
        if _has_ended_at_once(job):
            return None
        lifecycle.outlast(job)
    return launch.hand_over(job)


@lru_cache(16)
def _spec_of_array(ctx: NodeContext, name: str, array_id: str) -> JobSpec:
    return JobFiles(ctx, name).load_spec()


def _has_ended_at_once(job: LockedJob) -> bool:
    """Keep a process for a moment, and record its end if that comes. A sweep's often does."""
    ctx = job.ctx
    # The keeper takes the job, and replaces us, if we are killed meanwhile.
    if not ctx.ledger.lifelines.is_held(ctx.helper_lifeline("keeper")):
        with suppress(GpuyardError):
            daemon.ensure(ctx, "keeper")
    deadline, task = time.monotonic() + _BRIEF_SECONDS, keeper.recovered(job)
    try:
        while not task.poll():
            if (seconds := deadline - time.monotonic()) <= 0:
                return False
            task.wait(seconds)
        return keeper.Keeper(job, task).finish_if_ended()
    finally:
        task.close()
