"""One scheduling pass over the ledger, and sleeping until the next one could matter.

Every waiting process books only for itself. The first in the queue also keeps watch for all:
it hears of each change, and wakes those whose turn has come.
"""

import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host.records import handle_of
from gpuyard.inputs.rules import Rules
from gpuyard.ledger import timings
from gpuyard.ledger.claims import ClaimClash
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.ledger import Transaction, View
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError, InvalidField, NeverFits, StateHindered, WaitTimeout
from gpuyard.node import partitions
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host, Usage, Use
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.order import Schedule, schedule
from gpuyard.queueing.quotas import Accounts
from gpuyard.system import procfs
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import WORKLOAD_VARIABLE, ProcessId

# Nothing announces that an outside program has freed memory or that a card has recovered.
_HARDWARE_CHECK_SECONDS = 1
# A safety net, for instance under a first waiter that has been suspended.
_RECHECK_SECONDS = 10
_LONGEST_RECHECK_SECONDS = 300
_LONGEST_BACKOFF_SECONDS = 0.05


class Booking(Struct, frozen=True):
    entry: Entry
    lifeline: Lifeline
    inventory: Inventory


class Watch(Struct, frozen=True, kw_only=True):
    """Besides being woken: the deaths to wake at, and the longest sleep."""

    lifelines: Sequence[str] = ()
    pids: Sequence[int] = ()
    seconds: float


class SchedulingPass(Struct, frozen=True, kw_only=True):
    bookings: list[Booking]
    refused: dict[str, Refusal]
    view: View
    watch: Watch


def preview(
    view: View, inventory: Inventory, rules: Rules, arriving: Entry | None = None
) -> Schedule:
    """Return what a pass would decide now."""
    host, bookings = Host(inventory), view.bookings()
    accounts, usage = Accounts(host, rules, bookings), observe(host, bookings, claimed=view.claimed)
    return schedule(host, usage, _queue(view, arriving), time.time(), accounts)


def _queue(view: View, arriving: Entry | None) -> list[Entry]:
    if arriving is None or arriving.id in view.entries:
        return view.queue()
    queue = view.queue()
    others = [entry for entry in queue if entry.identity != arriving.identity]
    if len(others) < len(queue):  # It takes the place of its stand-in.
        return [arriving, *others]
    return sorted([*queue, arriving], key=lambda entry: entry.rank)


def schedule_pass(
    ctx: NodeContext,
    inventory: Inventory,
    *,
    own: Entry | None = None,
    before_waiting: Callable[[Refusal], None] = lambda refusal: None,
    most_bookings: int = 1,
) -> SchedulingPass:
    """Choose and book in one transaction: for `own`, or else for this supervisor's waiters.

    If `own` must wait and is not in the ledger, `before_waiting` takes its lifeline or refuses.
    """
    while True:
        with suppress(ClaimClash):
            return _schedule_pass(ctx, inventory, own, before_waiting, most_bookings)
        # For different times, so that the two who clashed do not clash again.
        time.sleep(_LONGEST_BACKOFF_SECONDS * os.urandom(1)[0] / 255)


def _schedule_pass(
    ctx: NodeContext,
    inventory: Inventory,
    own: Entry | None,
    before_waiting: Callable[[Refusal], None],
    most_bookings: int,
) -> SchedulingPass:
    began_at, rules = time.monotonic(), ctx.rules()
    waiter = own.holder.lifeline if own else ctx.helper_lifeline("supervisor")
    bookings: list[Booking] = []
    with ExitStack() as undo:
        with ctx.ledger.transaction() as ledger:
            if own and own.id not in ledger.entries:
                _check_name_is_free(ledger, own)
            host = Host(ctx.cordons.shown_on(inventory))
            usage = observe(host, ledger.bookings(), claimed=ledger.claimed)
            queue = _queue(ledger, own)
            accounts = Accounts(host, rules, ledger.bookings())
            plan = schedule(host, usage, queue, time.time(), accounts)
            others = []
            for entry in (entry for entry in queue if entry.id in plan.admitted):
                is_ours = entry.id == own.id if own else entry.holder.lifeline == waiter
                if is_ours and len(bookings) < most_bookings:
                    booked = _book(ledger, host, entry, plan, usage)
                    lifeline = ctx.ledger.hold(booked)
                    undo.callback(lifeline.close)
                    bookings.append(Booking(booked, lifeline, inventory))
                elif not is_ours:
                    others.append(entry.holder.lifeline)
            if bookings:
                ledger.check_claims()
            if bookings or (own and own.id not in ledger.entries):
                waits = [time.time() - each.entry.arrived_at for each in bookings]
                timings.record(ctx.folder, time.monotonic() - began_at, waits)
            if own and own.id not in ledger.entries:
                before_waiting(plan.refused[own.id])
                if not own.holder.durable:
                    _check_parents_leave_room(host, ledger, own)
                ledger.put(own)
        undo.pop_all()
    for booking in bookings:
        ctx.ledger.keep_backup(booking.entry)
    waiters = ledger.waiting_lifelines()
    position = waiters.index(waiter) if waiter in waiters else 0
    if position == 0:
        for name in dict.fromkeys(others):
            ctx.ledger.lifelines.wake(name)
        watch = _watch_everything(ledger, host, usage)
    else:
        seconds = min(_RECHECK_SECONDS * position, _LONGEST_RECHECK_SECONDS)
        watch = Watch(lifelines=[waiters[position - 1]], seconds=seconds)
    return SchedulingPass(bookings=bookings, refused=plan.refused, view=ledger, watch=watch)


def _check_name_is_free(view: View, own: Entry) -> None:
    """Refuse a name that is in the ledger, since a lease has no folder that would claim it."""
    if any(e.identity == own.identity and not e.is_placeholder for e in view.entries.values()):
        raise InvalidField(
            "name", f"you already have a workload or lease named {own.name}", "Choose another."
        )


def _check_parents_leave_room(host: Host, view: View, own: Entry) -> None:
    """Refuse a wait that could only end after a job that this very process belongs to."""
    lineage = {(each.pid, each.start_ticks) for each in procfs.lineage(os.getpid())}
    parents = [
        entry
        for entry in view.bookings()
        if (main := entry.holder.main)
        and (
            entry.id == os.environ.get(WORKLOAD_VARIABLE)
            or (main.is_local and (main.pid, main.start_ticks) in lineage)
        )
    ]
    uses: dict[str, Use] = {}
    for entry in parents:
        host.book(uses, entry.grants or (), entry.title)
    if not parents or isinstance(place_together(host, {}, own.requests), Refusal):
        return
    if isinstance(placed := place_together(host, uses, own.requests), Refusal):
        raise NeverFits(
            f"{placed.request.describe()} could only start after the job that it runs in has "
            f"ended ({placed.describe()})",
            "Add --detach, or run the command directly on that job's devices.",
            placed.reasons(),
        )


def _book(ledger: Transaction, host: Host, entry: Entry, plan: Schedule, usage: Usage) -> Entry:
    grants = plan.admitted[entry.id]
    booked = replace(
        entry,
        grants=grants,
        granted_at=time.time(),
        weight=host.weigh(grants),
        holder=Holder(lifeline=entry.id, steward=entry.holder.steward),
        unseen_bytes={
            grant.device_id: size
            for grant in grants
            if (size := usage.unseen_bytes.get(grant.device_id))
        },
    )
    ledger.put(booked)
    for waiter in (ledger.entries[waiter_id] for waiter_id in plan.passed[entry.id]):
        ledger.put(replace(waiter, passes_left=waiter.passes_left - 1))
    return booked


def _watch_everything(view: View, host: Host, usage: Usage) -> Watch:
    verdicts = {entry.holder.lifeline: view.verdicts[entry.id] for entry in view.bookings()}
    unsettled = (
        any(use.outside_bytes or use.outside_work for use in usage.outside.values())
        or any(x.health == "unhealthy" and not x.is_cordoned for x in host.inventory.walk())
        or any(vendor.state == "broken" for vendor in host.inventory.vendors)
    )
    return Watch(
        lifelines=[name for name, verdict in verdicts.items() if verdict.state == "held"],
        pids=[*usage.outside_pids, *(pid for each in verdicts.values() for pid in each.pids)],
        seconds=_HARDWARE_CHECK_SECONDS if unsettled else _RECHECK_SECONDS,
    )


def sleep(ctx: NodeContext, watch: Watch, own: Lifeline | None = None) -> None:
    """Return when woken, when something watched is gone, or when the time is up."""
    seconds = watch.seconds
    poller = select.poll()
    if own:
        poller.register(own.fd, select.POLLIN)
    with ExitStack() as opened, state_errors(ctx.folder.root):
        for name in watch.lifelines:
            if (fd := ctx.ledger.lifelines.watch(name)) is None:
                return
            opened.callback(os.close, fd)
            poller.register(fd, 0)
        for pid in watch.pids:
            try:
                fd = os.pidfd_open(pid)
            except ProcessLookupError:
                return
            except (OSError, AttributeError):  # Before Linux 5.3, or a Python built for one.
                seconds = min(seconds, _HARDWARE_CHECK_SECONDS)
                continue
            opened.callback(os.close, fd)
            poller.register(fd, select.POLLIN)
        poller.poll(max(seconds, 0) * 1000)
    if own:
        own.drain()


def release_orphans(ctx: NodeContext, view: View) -> bool:
    """Free the bookings, anyone's, that no keeper holds and whose containers have ended.

    True if there was any.
    """
    ended = []
    for entry in filter(view.is_orphan, view.bookings()):
        with suppress(GpuyardError):
            if ctx.executor(entry.backend).alive(entry.id, handle_of(entry)) is False:
                ended.append(entry)
    with suppress(GpuyardError), ctx.ledger.transaction() if ended else nullcontext() as ledger:
        for entry in ended:
            if ledger and entry.id in ledger.entries and ledger.is_orphan(entry):
                ledger.delete(entry.id)
        return bool(ledger and ledger.changed)
    return False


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
    on_queued: Callable[[Refusal], None] = lambda refusal: None,
    tell: Callable[[str], None] = lambda message: None,
) -> Booking:
    """Wait in the queue, in this very process, until the entry is booked."""
    deadline = time.monotonic() + (float("inf") if timeout_seconds is None else timeout_seconds)
    held: list[Lifeline] = []

    def before_waiting(refusal: Refusal) -> None:
        if no_wait:
            raise refusal.error()
        held.append(ctx.ledger.lifelines.hold(entry.holder.lifeline))

    def next_pass() -> SchedulingPass:
        """Run a pass. A locked ledger or a full disk costs a waiter time, but not its place."""
        told = ""
        while True:
            try:
                fresh = ctx.inventory()
                held[-1].drain()
                return schedule_pass(ctx, fresh, own=entry, before_waiting=before_waiting)
            except StateHindered as error:
                if time.monotonic() >= deadline:
                    raise
                if error.cause != told:
                    tell(f"{entry.name} waits on: {(told := error.cause)}")
                time.sleep(_HARDWARE_CHECK_SECONDS)

    try:
        result = schedule_pass(ctx, inventory, own=entry, before_waiting=before_waiting)
        if not result.bookings:
            on_queued(result.refused[entry.id])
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
    except BaseException:
        if held:
            ctx.ledger.release(entry.id)
        raise
    finally:
        for lifeline in held:
            lifeline.close()
    return result.bookings[0]


def with_partitions(ctx: NodeContext, booking: Booking) -> Booking:
    """Make the partitions of a booking that is no job's, or give it up."""
    try:
        entry, inventory = partitions.provide(ctx, booking.entry, booking.inventory)
    except BaseException:
        ctx.ledger.give_up(booking.entry.id)
        booking.lifeline.close()
        partitions.sweep(ctx)
        raise
    return Booking(entry, booking.lifeline, inventory)
