"""The supervisor: it waits on behalf of a user's detached jobs, and starts each at its turn.

There is one for each session, since a job inherits groups and limits that no process can raise.
It ends when none of its jobs waits, has a time limit or may restart. It holds no state of its own,
so it can be killed at any moment.
"""

import threading
import time

from msgspec.structs import replace

from gpuyard.backends.host import daemon, launch, lifecycle, revive
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.reconcile import settle_all
from gpuyard.backends.host.scheduler import Booking, Watch, release_orphans, schedule_pass, sleep
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError, Hindered, StateError
from gpuyard.model.statuses import Observation
from gpuyard.node.context import NodeContext
from gpuyard.system import session

_RETRY_SECONDS = 2
_LOCK_WAIT_SECONDS = 5
# Each start takes a thread and some descriptors.
_MOST_STARTS = 16
_KEEPER_CHECK_SECONDS = 2


def serve(ctx: NodeContext, lifeline: Lifeline) -> None:
    """Start this session's waiters as their turns come, and return when there is nothing to do."""
    starts: set[str] = set()
    while not ctx.user_folder.is_deleted:
        if session.installation() != session.LOADED_FROM:
            return _make_way(ctx, lifeline)
        try:
            if watch := _pass(ctx, lifeline, starts):
                sleep(ctx, watch, lifeline)
                continue
            # Let go before the last look: a submitter that then finds the lifeline free starts
            # another supervisor, and one that found it held has already written its entry.
            lifeline.close()
            with ctx.ledger.transaction() as ledger:
                has_work = _waiters(ctx, ledger) or revive.guarded_bookings(ctx, ledger)
                retaken = daemon.take(ctx, "supervisor") if has_work else None
            if retaken is None:
                return None
            lifeline = retaken
        except (GpuyardError, OSError) as error:
            # A full disk or a damaged ledger, which every command reports. The queue can wait.
            daemon.log(ctx, "the queue is held up", error)
            if lifeline.fd < 0:
                return None
            time.sleep(_RETRY_SECONDS)
    return None


def _make_way(ctx: NodeContext, lifeline: Lifeline) -> None:
    """Leave the waiters to the installation that has replaced ours. Its supervisor adopts them."""
    lifeline.close()
    if session.installation():
        daemon.spawn(ctx, "supervisor", None)


def _pass(ctx: NodeContext, lifeline: Lifeline, starts: set[str]) -> Watch | None:
    """Start what is due, and say what to sleep on. None if there is nothing left to wait for."""
    began_at, inventory = time.time(), ctx.inventory()
    lifeline.drain()
    result = schedule_pass(ctx, inventory, most_bookings=_MOST_STARTS - len(starts))
    for booking in result.bookings:
        starts.add(booking.entry.id)
        threading.Thread(target=_start, args=(ctx, booking, starts)).start()
    settle_all(ctx, result.view)
    if release_orphans(ctx, result.view):
        return Watch(seconds=0)
    revive.revive_supervisor(ctx, result.view)
    seconds = result.watch.seconds
    if guarded := revive.guarded_bookings(ctx, result.view):
        seconds = min(seconds, _KEEPER_CHECK_SECONDS)
    if waiters := _waiters(ctx, result.view):
        pauses = (e.retries_at - time.time() for e in waiters if e.retries_at > began_at)
        return replace(result.watch, seconds=min([seconds, *pauses]))
    return Watch(seconds=seconds) if guarded or starts else None


def _waiters(ctx: NodeContext, view: View) -> list[Entry]:
    own = ctx.helper_lifeline("supervisor")
    return [entry for entry in view.entries.values() if entry.holder.lifeline == own]


def _start(ctx: NodeContext, booking: Booking, starts: set[str]) -> None:
    """Start one job on this thread, so that a slow engine holds up no other."""
    try:
        _start_from_files(ctx, booking)
    except Exception as error:  # noqa: BLE001 - one job's failure spares the others
        if isinstance(error, Hindered | StateError) or not isinstance(error, GpuyardError):
            daemon.log(ctx, f"{booking.entry.name} did not start", error)
    finally:
        booking.lifeline.close()
        starts.discard(booking.entry.id)
        ctx.ledger.lifelines.wake(ctx.helper_lifeline("supervisor"))


def _start_from_files(ctx: NodeContext, booking: Booking) -> None:
    """Start a job from its owner's own files. The ledger only says whose turn it is."""
    files = JobFiles(ctx, booking.entry.name)
    with files.locked(_LOCK_WAIT_SECONDS) as is_ours:
        record = files.load_of(booking.entry.id) if is_ours else None
        if record is None or record.state != "queued":
            return  # The booking goes with its lifeline, and a job that is still due is put back.
        job = LockedJob(ctx, files, replace(record, entry=booking.entry), booking.lifeline)
        try:
            spec = files.load_spec()
        except StateError as error:
            if isinstance(error, Hindered):
                lifecycle.postpone(job, error.cause)
            else:
                lifecycle.finish(
                    job, Observation("failed", error.cause, 125, reason="cannot_start")
                )
            raise
        launch.start_detached(job, spec, booking.inventory, was_queued=True)
