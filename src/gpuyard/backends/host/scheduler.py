"""One scheduling pass over the ledger, and sleeping until the next one could matter.

Every waiting process books only for itself. The first in the queue also keeps watch for all:
it hears of each change, and wakes those whose turn has come.
"""

import os
import select
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host.records import handle_of
from gpuyard.ledger import timings
from gpuyard.ledger.claims import ClaimClash
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.ledger import Transaction, View
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import (
    GpuyardError,
    NeverFits,
    StateError,
)
from gpuyard.model.requests import Grant
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host, Usage, Use
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.interface import Admission, Capacity, Expectation, QueueState, Schedule
from gpuyard.queueing.scheduler import schedule
from gpuyard.system import procfs
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import WORKLOAD_VARIABLE

if TYPE_CHECKING:
    from gpuyard.backends.host.arrays import Expansion

# Is called in the transaction in which an entry joins the queue, with the reason if there is one.
BeforeWaiting = Callable[[Transaction, Refusal | None], None]
# Nothing announces that an outside program has freed memory or that a card has recovered.
_HARDWARE_CHECK_SECONDS = 1
# A safety net, for instance under a first waiter that has been suspended.
_RECHECK_SECONDS = 10
_LONGEST_RECHECK_SECONDS = 300
_LONGEST_BACKOFF_SECONDS = _SHORTEST_SLEEP_SECONDS = 0.05


class Booking(Struct, frozen=True):
    entry: Entry
    lifeline: Lifeline
    inventory: Inventory


class Watch(Struct, frozen=True, kw_only=True):
    """Besides being woken: the deaths to wake at, and the longest sleep."""

    lifelines: Sequence[str] = ()
    pids: Sequence[int] = ()
    seconds: float


class Queued(Struct, frozen=True):
    """Why a new entry has to wait, and for how long. One that is parked has neither."""

    refusal: Refusal | None = None
    expected: Expectation = Expectation()


class SchedulingPass(Struct, frozen=True, kw_only=True):
    bookings: list[Booking]
    refused: dict[str, Refusal]
    view: View
    watch: Watch
    # Set if the caller's own entry has joined the queue in this pass.
    queued: Queued | None = None
    # The names of this supervisor's arrays that have nothing left to do.
    done_arrays: list[str] = []


class Preview(NamedTuple):
    state: QueueState
    plan: Schedule

    def grants_of(self, entry: Entry) -> tuple[Grant, ...] | None:
        admitted = (each.grants for each in self.plan.admitted if each.entry.id == entry.id)
        return next(admitted, None)

    def queued(self, entry: Entry, behind: Mapping[str, int]) -> Queued:
        from gpuyard.queueing.forecast import forecast

        expected = forecast(self.state, self.plan, behind).get(entry.id, Expectation())
        return Queued(self.refusal_of(entry), expected)

    def refusal_of(self, entry: Entry) -> Refusal | None:
        """Return why an entry must wait. An array does not, if any of its tasks can start."""
        return self.plan.refused.get(entry.id) if self.grants_of(entry) is None else None


def host_capacity() -> Capacity:
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Capacity(1000 * (os.cpu_count() or 1), memory_bytes)


def preview(
    ctx: NodeContext, view: View, inventory: Inventory, arriving: Entry | None = None
) -> Preview:
    """Return what a pass would decide now."""
    host, bookings = Host(inventory), view.bookings()
    state = QueueState(
        host=host,
        usage=observe(host, bookings, claimed=view.claimed),
        capacity=host_capacity(),
        bookings=bookings,
        waiters=_queue(view, arriving),
        standings=view.standings,
        rules=ctx.rules(),
        now=time.time(),
    )
    return Preview(state, schedule(state))


def _queue(view: View, arriving: Entry | None) -> list[Entry]:
    queue = view.queue()
    if arriving is None or arriving.id in view.entries or arriving.is_parked:
        return queue
    others = [entry for entry in queue if entry.identity != arriving.identity]
    if len(others) < len(queue):  # It takes the place of its placeholder.
        return [replace(arriving, is_placeholder=True), *others]
    return sorted([*queue, arriving], key=lambda entry: entry.rank)


def schedule_pass(
    ctx: NodeContext,
    inventory: Inventory,
    *,
    own: Entry | None = None,
    before_waiting: BeforeWaiting = lambda ledger, refusal: None,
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
    before_waiting: BeforeWaiting,
    most_bookings: int,
) -> SchedulingPass:
    began_at = time.monotonic()
    waiter = own.holder.lifeline if own else ctx.helper_lifeline("supervisor")
    bookings: list[Booking] = []
    behind: dict[str, int] | None = None
    with ExitStack() as undo:
        with ctx.ledger.transaction(reader=waiter) as ledger:
            arriving = own if own and not ledger.get(own.id) else None
            expansions = {} if own else _expansions(ctx, ledger, waiter)
            decided = preview(ctx, ledger, ctx.cordons.shown_on(inventory), arriving)
            state, plan = decided
            for entry in plan.changed:
                if arriving and entry.id == arriving.id:
                    arriving = replace(arriving, turn=entry.turn)
                else:
                    ledger.put(replace(ledger.entries[entry.id], turn=entry.turn))
            others = []
            for admission in plan.admitted:
                entry = admission.entry
                if entry.id != own.id if own else entry.holder.lifeline != waiter:
                    others.append(entry.holder.lifeline)
                elif len(bookings) < most_bookings and (job := _job_of(entry, expansions)):
                    booked = _booked(job, admission, state)
                    ledger.put(booked)
                    undo.callback((lifeline := ctx.ledger.hold(booked)).close)
                    bookings.append(Booking(booked, lifeline, inventory))
            _store_arrays(ledger, expansions)
            if bookings:
                ledger.check_claims()
            if bookings or arriving:
                waits = [time.time() - each.entry.arrived_at for each in bookings]
                timings.record(ctx.folder, time.monotonic() - began_at, waits)
            if arriving and not bookings:
                before_waiting(ledger, decided.refusal_of(arriving))
                if not arriving.holder.durable:
                    _check_parents_leave_room(state.host, ledger, arriving)
                behind = ledger.unread()
                ledger.put(arriving)
        undo.pop_all()
    for booking in bookings if own else ():  # A supervisor's get theirs with their handles.
        ctx.ledger.keep_backup(booking.entry)
    for victim in (entry for entry in plan.changed if entry.turn.gives_way_to):
        ctx.ledger.lifelines.wake(victim.id)
    return SchedulingPass(
        bookings=bookings,
        refused=plan.refused,
        view=ledger,
        watch=_watch(ctx, ledger, waiter, decided, others),
        queued=decided.queued(arriving, behind) if arriving and behind is not None else None,
        done_arrays=[each.array.files.name for each in expansions.values() if each.is_done],
    )


def _expansions(ctx: NodeContext, ledger: Transaction, lifeline: str) -> dict[str, "Expansion"]:
    """Read this supervisor's arrays from their files, and bring their entries up to date."""
    own = [
        entry
        for entry in ledger.entries.values()
        if entry.tasks_left is not None and entry.holder.lifeline == lifeline
    ]
    if not own:
        return {}
    from gpuyard.backends.host import arrays

    found = {}
    for entry in own:
        try:
            array = arrays.array_of(ctx, entry)
        except StateError:  # `get` on it says what is wrong. Meanwhile it takes no turn.
            if entry.tasks_left:
                ledger.put(replace(entry, tasks_left=0))
            continue
        if array:
            found[entry.id] = arrays.Expansion(array, entry, ledger.bookings())
        else:
            ledger.delete(entry.id)
    _store_arrays(ledger, found)
    return found


def _store_arrays(ledger: Transaction, expansions: Mapping[str, "Expansion"]) -> None:
    for entry_id, expansion in expansions.items():
        stored = ledger.entries[entry_id]
        if (entry := expansion.counted_in(stored)) != stored:
            ledger.put(entry)


def _job_of(entry: Entry, expansions: Mapping[str, "Expansion"]) -> Entry | None:
    """Return the job that an admitted waiter stands for. Only a supervisor books tasks."""
    if entry.tasks_left is None:
        return replace(entry, is_placeholder=False)
    return expansions[entry.id].take() if entry.id in expansions else None


def _booked(job: Entry, admission: Admission, state: QueueState) -> Entry:
    grants = admission.grants
    return replace(
        job,
        turn=admission.entry.turn,
        eligible_at=max(job.eligible_at, admission.entry.eligible_at),
        grants=grants,
        granted_at=time.time(),
        weight=state.host.weigh(grants),
        holder=Holder(lifeline=job.id, steward=job.holder.steward),
        unseen_bytes={
            grant.device_id: size
            for grant in grants
            if (size := state.usage.unseen_bytes.get(grant.device_id))
        },
    )


def _watch(
    ctx: NodeContext, view: View, waiter: str, decided: Preview, admitted: Sequence[str]
) -> Watch:
    """Return what a waiter sleeps on. The first in the queue also wakes those who are admitted."""
    waiters = view.waiting_lifelines()
    if position := waiters.index(waiter) if waiter in waiters else 0:
        seconds = min(_RECHECK_SECONDS * position, _LONGEST_RECHECK_SECONDS)
        return Watch(lifelines=[waiters[position - 1]], seconds=seconds)
    for name in dict.fromkeys(admitted):
        ctx.ledger.lifelines.wake(name)
    watch = _watch_everything(view, decided.state.host, decided.state.usage)
    if (until := decided.plan.valid_until) is None:
        return watch
    return replace(
        watch, seconds=min(watch.seconds, max(until - time.time(), _SHORTEST_SLEEP_SECONDS))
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
