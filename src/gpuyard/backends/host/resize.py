"""Changing a running share. At no moment is a limit above what the ledger has booked."""

import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from gpuyard.access.limits import file_name
from gpuyard.access.shares import Share
from gpuyard.ledger.entries import Entry
from gpuyard.model import checks
from gpuyard.model.errors import GpuyardError, InvalidField, InvalidInput, NeverFits, NoRoom
from gpuyard.model.requests import Gpus, Grant, Request
from gpuyard.model.units import format_bytes
from gpuyard.node import readings, shares
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.filters import memory_room_bytes
from gpuyard.placement.host import IDLE, Host
from gpuyard.queueing.quotas import Accounts, memory_of
from gpuyard.system.failures import state_errors

# The limiter reads its limits again when they are 100 ms old, by a clock that may lag a tick.
_SETTLE_SECONDS = 0.15


def resize(
    ctx: NodeContext, own: Entry, memory: str | None, compute: int | None, container: str | None
) -> tuple[Grant, ...]:
    """Change the shares of the entry with the id of `own`, and wait until its processes know."""
    if memory is None and compute is None:
        raise InvalidInput("no new size is given", "Give the memory, the compute, or both.")
    if compute is not None:
        checks.check_integer(compute, "compute", 0, 100)
    size = Gpus(memory=memory).memory_share()
    with _alone(ctx):
        entry = _booked(ctx.ledger.read().entries.get(own.id), own)
        request = _request_of(entry, container)
        if memory is not None:
            request = replace(request, memory_bytes=size[0], memory_percent=size[1])
        if compute is not None:
            request = replace(request, compute_percent=compute or None)
        host = Host(ctx.inventory())
        old = [grant for grant in entry.grants or () if grant.container == request.container]
        new = [_resized(grant, request, host) for grant in old]
        share = shares.load(ctx, entry, request.container)

        lower = [_lower(*pair) for pair in zip(old, new, strict=True)]
        _check_use(ctx, entry, old, new)
        try:
            if lower != old:
                _enforce(ctx, share, lower)
                _check_use(ctx, entry, old, new)
            booked = _book(ctx, host, own, request, new)
        except BaseException:
            if lower != old:
                _enforce(ctx, share, old, wait=False)
            raise
        # Also when nothing changes, which mends what an interrupted resize left lower.
        if new != lower or lower == old:
            _enforce(ctx, share, new)
        return booked.grants or ()


@contextmanager
def _alone(ctx: NodeContext) -> Iterator[None]:
    with state_errors(ctx.user_folder.shown_path):
        fd = os.open(f"{ctx.user_folder.path}/workloads", os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _booked(entry: Entry | None, own: Entry) -> Entry:
    if entry is None or entry.waiting:
        raise GpuyardError(f"{own.name} is not running", "Submit it again with the new size.")
    return entry


def _request_of(entry: Entry, container: str | None) -> Request:
    requests = [request for request in entry.requests if request.count != 0]
    if not requests:
        raise GpuyardError(f"{entry.name} has no device")
    if container is not None:
        checks.check_choice(container, "container", [each.container for each in requests])
        return next(each for each in requests if each.container == container)
    lasting = [request for request in requests if request.role != "init"] or requests
    if len(lasting) > 1:
        names = ", ".join(each.container for each in lasting)
        raise InvalidField(
            "container", "is needed, since several have devices", f"Name one: {names}."
        )
    return lasting[0]


def _resized(grant: Grant, request: Request, host: Host) -> Grant:
    label, slot = grant.device_label, host.by_id.get(grant.device_id)
    if grant.whole:
        remedy = "Only a share can be resized. Start it again with one."
        if grant.device_id != grant.card_id:
            remedy = "A partition's size is fixed. Start it again with the new size."
        raise GpuyardError(f"it has device {label} whole", remedy)
    if slot is None or slot.capacity_bytes is None:
        raise GpuyardError(f"device {label} does not answer", "See `gpuyard devices`.")
    if slot.device.compute_unit_group and request.compute_percent != grant.compute_percent:
        remedy = "Start it again with the new share. Its memory can be resized now."
        raise GpuyardError(
            f"on device {label}, compute units are fixed when a program starts", remedy
        )
    memory_bytes = request.bytes_of(slot.capacity_bytes)
    if memory_bytes > slot.capacity_bytes:
        raise NeverFits(f"device {label} has only {format_bytes(slot.capacity_bytes)} in all")
    return replace(
        grant,
        memory_bytes=memory_bytes,
        compute_percent=request.compute_percent,
        strict_compute=request.caps_compute(masked=grant.compute_units is not None),
    )


def _lower(old: Grant, new: Grant) -> Grant:
    percents = old.compute_percent, new.compute_percent
    return replace(
        old,
        memory_bytes=min(old.memory_bytes or 0, new.memory_bytes or 0),
        compute_percent=min(percents, key=lambda percent: percent or 0),
    )


def _check_use(ctx: NodeContext, entry: Entry, old: Sequence[Grant], new: Sequence[Grant]) -> None:
    pairs = zip(old, new, strict=True)
    shrunk = [to for at, to in pairs if (to.memory_bytes or 0) < (at.memory_bytes or 0)]
    measured = readings.with_use(ctx, [entry])[entry.id] if shrunk else ()
    used = {(each.container, each.device_id): each.memory_used_bytes for each in measured}
    for grant in shrunk:
        if (used_bytes := used[grant.container, grant.device_id] or 0) > (grant.memory_bytes or 0):
            raise GpuyardError(
                f"{entry.name} uses {format_bytes(used_bytes)} of device {grant.device_label}, "
                f"more than the {format_bytes(grant.memory_bytes or 0)} asked for",
                "Have it free memory first, as with torch.cuda.empty_cache().",
            )


def _enforce(
    ctx: NodeContext, share: Share | None, grants: Sequence[Grant], *, wait: bool = True
) -> None:
    if share:
        figures = {
            file_name(g.device_id): (
                g.memory_bytes or 0,
                0 if g.compute_units else g.compute_percent or 0,
            )
            for g in grants
        }
        shares.publish(ctx, share.with_figures(figures))
        time.sleep(_SETTLE_SECONDS * wait)


def _book(
    ctx: NodeContext, host: Host, own: Entry, request: Request, new: Sequence[Grant]
) -> Entry:
    sizes = {(grant.container, grant.device_id): grant for grant in new}

    def resized(grant: Grant) -> Grant:
        to = sizes.get((grant.container, grant.device_id), grant)
        return replace(
            grant,
            memory_bytes=to.memory_bytes,
            compute_percent=to.compute_percent,
            strict_compute=to.strict_compute,
        )

    with ctx.ledger.transaction() as ledger:
        entry = _booked(ledger.entries.get(own.id), own)
        trial = replace(
            entry,
            grants=tuple(map(resized, entry.grants or ())),
            requests=tuple(
                request if r.container == request.container else r for r in entry.requests
            ),
        )
        others = [each for each in ledger.bookings() if each.id != entry.id]
        _check_cap(ctx, host, others, entry, trial)
        before, after = (observe(host, [*others, each]).uses for each in (entry, trial))
        for grant in new:
            was, use = before.get(grant.device_id, IDLE), after[grant.device_id]
            room_bytes = memory_room_bytes(host.by_id[grant.device_id], use, request)
            lacks = ""
            if room_bytes < 0 and use.taken_bytes > was.taken_bytes:
                most_bytes = max((grant.memory_bytes or 0) + room_bytes, 0)
                lacks = f"{format_bytes(most_bytes, round_down=True)} at most"
            elif use.booked_compute_percent > max(100, was.booked_compute_percent):
                most = (grant.compute_percent or 0) + 100 - use.booked_compute_percent
                lacks = f"{most}% compute at most"
            if lacks:
                rest = observe(host, others).uses.get(grant.device_id, IDLE)
                holders = ", ".join(dict.fromkeys((*rest.holders, *use.outside_holders)))
                raise NoRoom(
                    f"device {grant.device_label} has room for {lacks}"
                    + f"; the rest is held by {holders}" * bool(holders),
                    "Ask for less, or try again later.",
                    {grant.device_id: lacks},
                )
        ledger.put(trial := replace(trial, weight=host.weigh(trial.grants or ())))
    ctx.ledger.keep_backup(trial)
    return trial


def _check_cap(
    ctx: NodeContext, host: Host, others: Sequence[Entry], old: Entry, new: Entry
) -> None:
    """Shrinking is always allowed, also above a cap that has been lowered."""
    size_bytes = memory_of(new.grants or ())
    if new.preemptible or size_bytes <= memory_of(old.grants or ()):
        return
    account = Accounts(host, ctx.rules(), others)[ctx.uid]
    most_bytes = account.allowance.memory_bytes
    if most_bytes is not None and account.held_bytes + size_bytes > most_bytes:
        cap = f"you may hold {format_bytes(most_bytes)} of memory at once"
        if size_bytes > most_bytes:
            raise NeverFits(cap, "Ask for less, or ask the administrator.")
        cause = f"{cap}, and your other work holds {format_bytes(account.held_bytes)}"
        raise NoRoom(cause, "Ask for less, or try again later.")
