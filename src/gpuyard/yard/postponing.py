"""Back into the queue, for accepted work whose start failed through no fault of its own."""

import time

from msgspec.structs import replace

from gpuyard.backends.host import daemon
from gpuyard.backends.host.job_store import WorkloadFiles
from gpuyard.backends.host.records import Record
from gpuyard.ledger.entries import Holder
from gpuyard.model.errors import StateError
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext

_RETRY_SECONDS = 3


def postpone(ctx: NodeContext, files: WorkloadFiles, record: Record, cause: str) -> None:
    """Only for a workload of which nothing has run. If this fails, `settle` makes up for it."""
    entry = replace(
        record.entry,
        holder=Holder(lifeline=ctx.supervisor_lifeline, durable=True),
        grants=None,
        granted_at=None,
        weight=None,
        unseen_bytes={},
        retries_at=time.time() + _RETRY_SECONDS,
    )
    shares.discard(ctx, entry.id)
    message = f"it will be tried again: {cause}"
    try:
        files.save(replace(record, entry=entry, state="queued", started_at=None, message=message))
    except StateError:
        if not ((stored := files.load()) and stored.state == "queued"):
            raise
    with ctx.ledger.transaction() as ledger:
        ledger.delete(entry.id)
        ledger.put(entry)
    partitions.sweep(ctx)
    daemon.ensure_supervisor(ctx)
