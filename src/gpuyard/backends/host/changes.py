"""`hold`, `release` and `update`: changing a job in place.

A change is a file in the job's folder, which is laid over its record whenever that is read. So it
needs no lock, and reaches a job whoever answers for it. The ledger gets it in the same step.
"""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import UNSET
from msgspec.structs import asdict, replace

from gpuyard.backends.host import arrays, daemon
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.records import Changes, Record
from gpuyard.backends.host.submission import allowed_time_limit, check_priority
from gpuyard.model.errors import GpuyardError, StateError
from gpuyard.node.context import NodeContext


def hold(ctx: NodeContext, files: JobFiles, record: Record, message: str | None) -> None:
    """Keep a queued job from starting, with a message for its owner. None lets it go on."""
    if record.ended or (record.is_live and message is not None):
        remedy = "Only what is queued can be held." + " Stop it instead." * record.is_live
        raise GpuyardError(f"{files.name} is {record.state}", remedy)
    _change(ctx, files, record, Changes(hold=message))


def update(
    ctx: NodeContext, files: JobFiles, record: Record, priority: int | None, time_limit: str | None
) -> None:
    changes = Changes()
    if priority is not None:
        check_priority(ctx, priority)
        changes = replace(changes, priority=priority)
    if time_limit is not None:
        limit_seconds = allowed_time_limit(ctx, time_limit, record.entry.requests)
        if record.is_live and limit_seconds and limit_seconds <= record.elapsed_seconds:
            raise GpuyardError(
                f"{files.name} has already run for longer than {time_limit}",
                "A time limit counts from the start. To end it now, use `gpuyard stop`.",
            )
        changes = replace(changes, time_limit_seconds=limit_seconds)
    apply(ctx, files, record, changes)


def apply(ctx: NodeContext, files: JobFiles, record: Record, changes: Changes) -> None:
    _change(ctx, files, record, changes)
    if record.is_live:
        with suppress(GpuyardError):  # It replaces a keeper that is killed, now that one must live.
            daemon.ensure(ctx, "supervisor")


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
