"""The supervisor: one process per user, waiting on behalf of all their detached workloads.

It starts on demand and ends when none is left waiting or has a time limit. It holds no state of
its own, and the keepers that it starts do not depend on it, so it can be killed at any moment.
"""

import os
import signal
import time

from msgspec.structs import replace

from gpuyard.backends.host import daemon, launch
from gpuyard.backends.host.reconcile import settle_all
from gpuyard.backends.host.scheduler import Booking, Watch, release_orphans, schedule_pass, sleep
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model.errors import GpuyardError, StateError, StateHindered
from gpuyard.node.context import NodeContext
from gpuyard.system import libc

_RETRY_SECONDS = 2
_LOCK_WAIT_SECONDS = 5
_LONGEST_SLEEP_SECONDS = 300


def supervise(ctx: NodeContext, lock_fd: int, ready: daemon.Ready) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # It starts jobs for many callers, so the first one's memory policy must not pass to them all.
    libc.unbind_memory()
    lifeline = ctx.ledger.lifelines.hold(ctx.supervisor_lifeline)
    ready()
    while not ctx.files.is_deleted:
        try:
            began_at = time.time()
            turn = schedule_pass(ctx, ctx.inventory())
            if [booking for booking in turn.bookings if not _start(ctx, booking)]:
                time.sleep(_RETRY_SECONDS)
                continue
            settle_all(ctx, turn.view)
            if release_orphans(ctx, turn.view):
                continue
            limits = _watch_limits(ctx, turn.view)
            if waiters := _waiters(ctx, turn.view):
                retry_times = (e.retries_at for e in waiters if e.retries_at > began_at)
                seconds = min(turn.watch.seconds, (limits or turn.watch).seconds)
                seconds = min([seconds, *(at - time.time() for at in retry_times)])
                sleep(ctx, replace(turn.watch, seconds=seconds), lifeline)
                continue
            if limits:
                sleep(ctx, limits, lifeline)
                continue
            # Let go before the last look: a submitter that then finds the lock free starts
            # another supervisor, and one that found it held has already written its entry.
            os.close(lock_fd)
            lock_fd = -1
            view = ctx.ledger.read()
            if not (_waiters(ctx, view) or daemon.timed_bookings(ctx, view)):
                return
        except GpuyardError:
            # A full disk or a damaged ledger, which every command reports. The queue can wait.
            time.sleep(_RETRY_SECONDS)
        if lock_fd < 0:
            if (retaken := daemon.take_supervisor_lock(ctx)) is None:
                return
            lock_fd = retaken


def _waiters(ctx: NodeContext, view: View) -> list[Entry]:
    return [e for e in view.entries.values() if e.holder.lifeline == ctx.supervisor_lifeline]


def _watch_limits(ctx: NodeContext, view: View) -> Watch | None:
    """Until the first time limit is up, or one of those workloads ends."""
    if not (timed := daemon.timed_bookings(ctx, view)):
        return None
    first_end = min((e.granted_at or 0) + (e.time_limit_seconds or 0) for e in timed)
    held = [e.holder.lifeline for e in timed if view.verdicts[e.id].state == "held"]
    seconds = min(first_end - time.time(), _LONGEST_SLEEP_SECONDS) * (len(held) == len(timed))
    return Watch(lifelines=held, seconds=max(seconds, _RETRY_SECONDS))


def _start(ctx: NodeContext, booking: Booking) -> bool:
    """The ledger only says whose turn it is. What runs comes from the owner's own files.

    False if the disk failed, so that the workload may still have to be put back in the queue.
    """
    is_handed_over, is_settled = False, True
    try:
        files = ctx.files.workload(booking.entry.name)
        with files.locked(_LOCK_WAIT_SECONDS) as is_ours:
            record = files.load() if is_ours else None
            if record and record.state == "queued" and record.entry.id == booking.entry.id:
                try:
                    spec = files.load_spec()
                except StateError as error:
                    launch.fail(ctx, files, error)
                    raise
                is_handed_over = True
                launch.start(ctx, files, record, spec, booking, was_queued=True)
    except GpuyardError as error:
        is_settled = not isinstance(error, StateHindered)
    booking.lifeline.close()
    if not is_handed_over:
        ctx.ledger.release(booking.entry.id)
    return is_settled
