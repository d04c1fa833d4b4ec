"""Joining the queue, and waiting there in this very process, as a foreground run does."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host.scheduler import (
    Booking,
    Queued,
    SchedulingPass,
    release_orphans,
    schedule_pass,
    sleep,
)
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.ledger import Transaction
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import CannotStart, NoRoom, StateHindered, WaitTimeout
from gpuyard.model.statuses import CUT_SHORT_EXIT_CODE
from gpuyard.node.context import NodeContext
from gpuyard.placement.refusal import Refusal
from gpuyard.system import systemd
from gpuyard.system.procfs import ProcessId

_RETRY_SECONDS = 1


def check_may_wait(
    ctx: NodeContext, ledger: Transaction, refusal: Refusal | None, *, no_wait: bool
) -> None:
    """Refuse a place in the queue to a caller who wants none, or has too many."""
    if no_wait and refusal:
        raise refusal.error()
    most = ctx.rules().of(ctx.uid).max_queued
    if most is not None and ledger.count_waiting(ctx.uid) >= most:
        raise NoRoom(
            f"you may have {most} workload{'s' * (most != 1)} in the queue at once",
            "Wait until one has started, or submit them as one array.",
            {},
        )


def waiting_holder(entry_id: str) -> Holder:
    """Return the holder of an entry that this very process waits for."""
    return Holder(lifeline=f"wait-{entry_id}", steward=ProcessId.of(os.getpid()))


def wait_for_booking(
    ctx: NodeContext,
    entry: Entry,
    inventory: Inventory,
    *,
    no_wait: bool,
    timeout_seconds: float | None = None,
    on_queued: Callable[[Queued], None] = lambda queued: None,
    tell: Callable[[str], None] = lambda message: None,
    check: Callable[[], None] = lambda: None,
) -> Booking:
    """Wait in the queue, in this very process, until the entry is booked or `check` raises."""
    deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
    held: list[Lifeline] = []

    def before_waiting(ledger: Transaction, refusal: Refusal | None) -> None:
        if not held:
            check_may_wait(ctx, ledger, refusal, no_wait=no_wait)
        held.append(ctx.ledger.lifelines.hold(entry.holder.lifeline))

    def next_pass() -> SchedulingPass:
        """Run a pass. A locked ledger or a full disk costs a waiter time, but not its place."""
        told = ""
        while True:
            try:
                fresh = ctx.inventory()
                held[-1].drain()
                check()
                return schedule_pass(ctx, fresh, own=entry, before_waiting=before_waiting)
            except StateHindered as error:
                if time.monotonic() >= deadline:
                    raise
                if error.cause != told:
                    tell(f"{entry.name} waits on: {(told := error.cause)}")
                time.sleep(_RETRY_SECONDS)

    try:
        result = schedule_pass(ctx, inventory, own=entry, before_waiting=before_waiting)
        if result.queued:
            on_queued(result.queued)
        while not result.bookings:
            left_seconds = deadline - time.monotonic()
            if left_seconds <= 0:
                refusal = result.refused.get(entry.id)
                why = f" ({refusal.describe()})" if refusal else ""
                raise WaitTimeout(f"no room within {timeout_seconds:g} s{why}")
            if not release_orphans(ctx, result.view):
                seconds = min(result.watch.seconds, left_seconds)
                with suppress(StateHindered):
                    sleep(ctx, replace(result.watch, seconds=seconds), held[-1])
            result = next_pass()
        if held and systemd.is_stopping():
            result.bookings[0].lifeline.close()
            raise CannotStart("the host is shutting down", "", CUT_SHORT_EXIT_CODE)
    except BaseException:
        if held:
            ctx.ledger.release(entry.id)
        raise
    finally:
        for lifeline in held:
            lifeline.close()
    return result.bookings[0]
