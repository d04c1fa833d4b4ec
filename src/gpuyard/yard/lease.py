"""Devices held by the calling process, for work that it starts itself."""

import os
from types import TracebackType

from gpuyard.access.allocation import allowed_env
from gpuyard.access.edits import edits_for
from gpuyard.access.shares import LOADER_SEPARATORS, with_libraries
from gpuyard.backends.host.scheduler import Booking
from gpuyard.ledger import claims
from gpuyard.model.requests import Gpus, Grant
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import WORKLOAD_VARIABLE


def _noted(grants: tuple[Grant, ...]) -> tuple[Grant, ...]:
    return shares.with_isolation(grants, "main", "a lease holds only programs that get its env")


class Lease:
    """Lasts until `release`, or until this process and those given its `env` have ended."""

    def __init__(self, ctx: NodeContext, booking: Booking, gpus: Gpus) -> None:
        entry = booking.entry
        self.name = entry.name
        self.grants = _noted(entry.grants or ())
        form = ctx.settings.device_variables
        edits = edits_for(self.grants, gpus, booking.inventory, ctx.vendors, form)
        share = shares.plan_share(
            ctx, entry, ctx.settings.share_terms(), self.grants, gpus, booking.inventory
        )
        libraries = {}
        if share and not share.host_obstacle(LOADER_SEPARATORS):
            shares.create(ctx, share, in_container=False)
            libraries = share.variables(in_container=False)
        self.env = edits.env | with_libraries(os.environ, libraries) | {WORKLOAD_VARIABLE: entry.id}
        self.env |= allowed_env(entry.requests[0])
        self.env |= {name: value for name, value in edits.unset.items() if name in os.environ}
        self.cpus = edits.cpus
        self.memory_nodes = edits.memory_nodes
        self._ctx = ctx
        self._booking = booking
        self._taken_by = os.getpid()

    def __repr__(self) -> str:
        return f"Lease({self.name!r}, devices={[grant.device_id for grant in self.grants]})"

    @property
    def released(self) -> bool:
        return self._booking.lifeline.fd < 0

    def resize(self, *, memory: str | None = None, compute: int | None = None) -> None:
        """Change its share of each device, as `Job.resize` does."""
        from gpuyard.backends.host.resize import resize

        self.grants = _noted(resize(self._ctx, self._booking.entry, memory, compute, None))

    def release(self) -> None:
        """Give the devices back. Safe to repeat, and a forked child leaves its parent's alone."""
        if not self.released and os.getpid() == self._taken_by:
            claims.withdraw(self._booking.lifeline.claim_fds)
            self._ctx.ledger.give_up(self._booking.entry.id)
        self._booking.lifeline.close()
        if os.getpid() == self._taken_by:
            shares.discard(self._ctx, self._booking.entry.id)
            partitions.sweep(self._ctx)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.release()
