"""`hold`, `release` and `update`: changing a job in place.

A change is a file in the job's folder, which is laid over its record whenever that is read. So it
needs no lock, and reaches a job whoever answers for it. The ledger gets it in the same step.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import UNSET
from msgspec.structs import asdict, replace

from gpuyard.backends.host import arrays, daemon
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.records import Changes, Record
from gpuyard.backends.host.submission import allowed_time_limit, check_priority
from gpuyard.model.errors import GpuyardError, StateError
from gpuyard.model.workloads import parse_time_limit
from gpuyard.node.context import NodeContext


def hold(
    ctx: NodeContext, files: JobFiles, record: Record, message: str | None, *, by: str = ""
) -> None:
    """Keep a queued job from starting, with a message for its owner. None lets it go on."""
    if record.ended or (record.is_live and message is not None):
        remedy = "Only what is queued can be held." + " Stop it instead." * record.is_live
        raise GpuyardError(f"{files.name} {'has ended' if record.ended else 'has started'}", remedy)
    for changes in (each.load_changes() for each in (files, files.origin)):
        if changes and changes.hold and changes.held_by and not by:
            raise GpuyardError(f"{files.name} is {changes.hold}", "Ask them to release it.")
    _change(ctx, files, record, Changes(hold=message, held_by=by))


def update(
    ctx: NodeContext,
    files: JobFiles,
    record: Record,
    priority: int | None,
    time_limit: str | None,
    *,
    by: str = "",
) -> None:
    """Change a job's terms. The rules bind its owner, but not the administrator `by`."""
    changes = Changes()
    if priority is not None:
        if not by:
            check_priority(ctx, priority)
        changes = replace(changes, priority=priority)
    if time_limit is not None:
        limit_seconds = parse_time_limit(time_limit)
        if not by:
            limit_seconds = allowed_time_limit(ctx, time_limit, record.entry.requests)
        changes = replace(changes, time_limit_seconds=limit_seconds)
    apply(ctx, files, record, changes, by=by)


def apply(
    ctx: NodeContext, files: JobFiles, record: Record, changes: Changes, *, by: str = ""
) -> None:
    running = [each for each in _affected(ctx, files, record) if each.is_live]
    if (limit_seconds := changes.time_limit_seconds) is not UNSET:
        for each in running:
            _check_time_is_left(each, limit_seconds or math.inf)
        if not by:
            _check_promises_hold(ctx, running, limit_seconds or math.inf)
    _change(ctx, files, record, changes)
    if running:
        with suppress(GpuyardError):  # It replaces a keeper that is killed, now that one must live.
            daemon.ensure(ctx, "supervisor")


def _check_time_is_left(record: Record, limit_seconds: float) -> None:
    if limit_seconds <= record.elapsed_seconds and limit_seconds != record.entry.time_limit_seconds:
        raise GpuyardError(
            f"{record.entry.name} has already run for longer than that time limit",
            "A time limit counts from the start. To end it now, use `gpuyard stop`.",
        )


def _check_promises_hold(ctx: NodeContext, running: Sequence[Record], limit_seconds: float) -> None:
    """Refuse more time to a job that went ahead of others by asking for little, while any waits."""
    for entry in (record.entry for record in running):
        if entry.turn.went_ahead and limit_seconds > (entry.time_limit_seconds or math.inf):
            others = (x for x in ctx.ledger.read().queue() if x.owner_uid != ctx.uid)
            if waiter := next(others, None):
                raise GpuyardError(
                    f"{entry.name} started early because of its time limit, "
                    f"and {waiter.title} is waiting",
                    "Ask the administrator to raise the limit.",
                )


def _change(ctx: NodeContext, files: JobFiles, record: Record, changes: Changes) -> None:
    given = {field: value for field, value in asdict(changes).items() if value is not UNSET}
    woken = []
    with ctx.ledger.transaction() as ledger:
        entry = ledger.get(record.entry.id)
        if changes.hold and not (entry and entry.waiting):
            raise GpuyardError(f"{files.name} is starting", "Stop it instead.")
        files.save_changes(replace(files.load_changes() or Changes(), **given))
        for each in _affected(ctx, files, record):
            if entry := ledger.get(each.entry.id):
                own = each.entry
                entry = replace(
                    entry,
                    priority=own.priority,
                    time_limit_seconds=own.time_limit_seconds,
                    is_held=own.is_held,
                )
                ledger.put(entry)
                woken.append(entry.holder.lifeline)
    for lifeline in dict.fromkeys(woken):
        ctx.ledger.lifelines.wake(lifeline)


def _affected(ctx: NodeContext, files: JobFiles, record: Record) -> Iterator[Record]:
    """Yield the job's record as it now reads, and those of its tasks that are jobs."""
    tasks = arrays.Array(ctx, record).active_tasks() if record.array else []
    for name in (files.name, *tasks):
        with suppress(StateError):
            if found := JobFiles(ctx, name).load():
                yield found
