"""What a real run would do now."""

from msgspec.structs import replace

from gpuyard.backends.host import launch
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.scheduler import preview
from gpuyard.backends.host.submission import Prepared, change_by
from gpuyard.backends.interface import Plan
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.placement.host import Host

_UNKNOWN_UNTIL_MADE = "a dry run makes no container to look into"


def dry_run(ctx: NodeContext, prepared: Prepared, *, no_wait: bool) -> Plan:
    record, view = prepared.record, ctx.ledger.read()
    entry = record.entry
    if record.digest and (old := JobFiles(ctx, entry.name).load()):
        gone = view.entries.pop(old.entry.id, None)
        entry = replace(entry, is_placeholder=bool(gone and gone.grants))
    outcome = preview(view, prepared.inventory, ctx.rules(), entry)
    grants, refusal = outcome.admitted.get(entry.id), outcome.refused.get(entry.id)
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
        state="queued" if refusal else "starting",
        message=refusal.describe() if refusal else "",
        reasons=refusal.reasons() if refusal else {},
        grants=shares.with_obstacles(grants or (), obstacles),
        images=prepared.images,
        change=change_by(ctx, record),
    )
