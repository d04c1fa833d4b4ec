"""What a real run would do now."""

from msgspec.structs import replace

from gpuyard.backends.host import launch, records
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.queue_status import moment
from gpuyard.backends.host.scheduler import Queued, preview
from gpuyard.backends.host.submission import Prepared, change_by
from gpuyard.backends.interface import Plan
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.placement.host import Host

_UNKNOWN_UNTIL_MADE = "a dry run makes no container to look into"


def dry_run(ctx: NodeContext, prepared: Prepared, *, no_wait: bool) -> Plan:
    record, view = prepared.record, ctx.ledger.read(whole=True)
    entry = record.entry
    if record.digest and (old := JobFiles(ctx, entry.name).load()):
        gone = view.entries.pop(old.entry.id, None)
        entry = replace(entry, is_placeholder=bool(gone and gone.grants))
    decided = preview(ctx, view, prepared.inventory, entry)
    grants = decided.grants_of(entry)
    queued = decided.queued(entry, {}) if grants is None else Queued()
    refusal, expected = queued.refusal, queued.expected
    if refusal and no_wait:
        raise refusal.error()
    inventory = Host(prepared.inventory).as_if_made(grants or ())
    booked = replace(record, entry=replace(record.entry, grants=grants))
    plan = launch.plan_for(ctx, booked, prepared.spec, inventory)
    obstacles = dict.fromkeys(plan.shares, _UNKNOWN_UNTIL_MADE) | dict(plan.obstacles)
    return Plan(
        **plan.describe(),
        backend=record.backend,
        name=entry.name,
        simulated=prepared.inventory.simulated,
        state="queued" if grants is None else "starting",
        message=refusal.describe() if refusal else records.awaited(record),
        queue_position=expected.position,
        starts_at=moment(expected.starts_at),
        start_is_firm=expected.start_is_firm,
        tasks=entry.tasks_left,
        reasons=refusal.reasons() if refusal else {},
        grants=shares.with_obstacles(grants or (), obstacles),
        images=prepared.images,
        change=change_by(ctx, prepared),
    )
