"""Leases: bookings for the caller's own processes, which are stored and watched as jobs are."""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host import launch, lifecycle, records
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.scheduler import Booking
from gpuyard.backends.host.submission import allowed_time_limit, checked_request, new_entry
from gpuyard.backends.host.waiting import wait_for_booking
from gpuyard.executors import LEASE
from gpuyard.executors.interface import Launch
from gpuyard.executors.process import lease
from gpuyard.ledger import claims
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError, StateError
from gpuyard.model.requests import Gpus
from gpuyard.model.statuses import STOPPED
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext

OBSTACLES = {"main": "a lease holds only programs that get its env"}
_END_SECONDS, _END_CHECK_SECONDS = 5, 0.002


def reserve(
    ctx: NodeContext,
    gpus: Gpus,
    *,
    name: str | None,
    priority: int,
    time_limit: str | None,
    no_wait: bool,
    timeout_seconds: float | None,
) -> Booking:
    """Wait in the queue, and return a booking that the keeper watches from then on."""
    inventory = ctx.inventory()
    request = checked_request(ctx, gpus, "main", inventory, os.environ, is_local_process=True)
    entry = new_entry(
        ctx, [request], inventory, name=name, stem="lease", priority=priority, detached=False
    )
    limit_seconds = allowed_time_limit(ctx, time_limit, entry.requests)
    record = Record(
        entry=replace(entry, backend=LEASE, time_limit_seconds=limit_seconds),
        command=(),
        detached=False,
        remove_when_ended=name is None,
        keeps_eviction=True,
        grace_seconds=ctx.settings.grace_seconds,
        terms=ctx.settings.share_terms(),
    )
    job = lifecycle.create(ctx, record, lambda files: None)
    try:
        booking = _take(job, inventory, no_wait=no_wait, timeout_seconds=timeout_seconds)
    except BaseException:
        with suppress(GpuyardError):
            if job.files.stop_request() is not None:
                lifecycle.finish(job, STOPPED)
            else:
                lifecycle.cancel(job)
        if job.lifeline.fd >= 0:
            ctx.ledger.give_up(entry.id)
        job.let_go()
        raise
    job.files.unlock()
    launch.call_helpers(job)
    return booking


def _take(
    job: LockedJob, inventory: Inventory, *, no_wait: bool, timeout_seconds: float | None
) -> Booking:
    def check() -> None:
        if job.files.stop_request() is not None:
            why = job.files.stop_message() or STOPPED.message
            raise GpuyardError(f"the lease {job.files.name} was {why} while it waited")

    booking = wait_for_booking(
        job.ctx,
        job.record.entry,
        inventory,
        no_wait=no_wait,
        timeout_seconds=timeout_seconds,
        check=check,
    )
    job.lifeline = booking.lifeline
    job.record = records.booked(job.files.with_changes(job.record), booking.entry)
    entry, inventory = partitions.provide(job.ctx, job.record.entry, booking.inventory)
    job.record = replace(job.record, entry=entry)
    device_ids = [grant.device_id for grant in entry.grants or ()]
    start = Launch(
        folder=job.files,
        held_fds=job.lifeline.fds,
        commit=lambda handle, _: lifecycle.commit(job, handle, OBSTACLES),
    )
    lifecycle.publish(job, lease.begin(device_ids, start))
    return Booking(job.record.entry, job.lifeline, inventory)


def is_over(ctx: NodeContext, booking: Booking) -> bool:
    """Whether a lease has been stopped, or has met a limit."""
    with suppress(StateError):
        record = JobFiles(ctx, booking.entry.name).load()
        return bool(record and (record.ended or record.entry.id != booking.entry.id))
    return False


def release(ctx: NodeContext, booking: Booking) -> None:
    """Free a lease's devices, even on a full disk, and return once its end is on record."""
    entry, files = booking.entry, JobFiles(ctx, booking.entry.name)
    claims.withdraw(booking.lifeline.claim_fds)
    with suppress(StateError):
        deadline = time.monotonic() + _END_SECONDS
        while _is_unended(files, entry.id) and time.monotonic() < deadline:
            lease.mark_released(files)
            with files.locked() as is_ours:
                if is_ours and (record := files.load_of(entry.id)) and not record.ended:
                    lifecycle.finish(LockedJob(ctx, files, record), lease.RELEASED)
            if not is_ours:
                ctx.ledger.lifelines.wake(entry.id)
                time.sleep(_END_CHECK_SECONDS)
    ctx.ledger.give_up(entry.id)
    booking.lifeline.close()
    shares.discard(ctx, entry.id)
    partitions.sweep(ctx)


def _is_unended(files: JobFiles, job_id: str) -> bool:
    record = files.load_of(job_id)
    return bool(record and (not record.ended or files.is_active))
