"""Devices held by the calling process, for work that it starts itself."""

import os
import threading
from collections.abc import Callable
from types import TracebackType

from gpuyard.access.allocation import allowed_env
from gpuyard.access.edits import edits_for
from gpuyard.access.shares import LOADER_SEPARATORS, with_libraries
from gpuyard.backends.host import leases
from gpuyard.backends.host.backend import HostBackend
from gpuyard.backends.host.scheduler import Booking
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Gpus
from gpuyard.model.statuses import Status
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import WORKLOAD_VARIABLE

# This process's leases that were given a name, by state folder and name. A notebook's cell makes a
# new Yard each time that it runs.
_named: dict[tuple[str, str], "Lease"] = {}
_named_lock = threading.Lock()


class Lease:
    """Lasts until `release`, or until this process and those given its `env` have ended."""

    def __init__(self, ctx: NodeContext, booking: Booking, gpus: Gpus) -> None:
        entry = booking.entry
        self.name = entry.name
        self.grants = entry.grants or ()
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
        self._ctx, self._booking, self._gpus = ctx, booking, gpus
        self._taken_by = os.getpid()

    def __repr__(self) -> str:
        return f"Lease({self.name!r}, devices={[grant.device_id for grant in self.grants]})"

    @property
    def released(self) -> bool:
        """Whether it has ended: by `release`, by `gpuyard stop`, or at a limit."""
        if self._booking.lifeline.fd >= 0 and leases.is_over(self._ctx, self._booking):
            self.release()
        return self._booking.lifeline.fd < 0

    def status(self) -> Status:
        return HostBackend(self._ctx).handle(self.name).status()

    def resize(self, *, memory: str | None = None, compute: int | None = None) -> None:
        """Change its share of each device, as `Job.resize` does."""
        from gpuyard.backends.host.resize import resize

        resized = resize(self._ctx, self._booking.entry, memory, compute, None)
        self.grants = shares.with_obstacles(resized, leases.OBSTACLES)

    def release(self) -> None:
        """Give the devices back. Safe to repeat, and a forked child leaves its parent's alone."""
        if self._booking.lifeline.fd >= 0 and os.getpid() == self._taken_by:
            leases.release(self._ctx, self._booking)
        self._booking.lifeline.close()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.release()


def lease_for(ctx: NodeContext, gpus: Gpus, name: str | None, book: Callable[[], Booking]) -> Lease:
    """Return the lease of that name that this process holds, or else a new one."""
    key = ctx.folder.path, ctx.key_of(name) if name else ""
    if (old := _named.get(key)) and old._taken_by == os.getpid() and not old.released:
        if old._gpus != gpus:
            problem = f"this process holds a lease named {old.name} for another request"
            raise InvalidField("name", problem, "Release that one first, or resize it.")
        return old
    booking = book()
    try:
        lease = Lease(ctx, booking, gpus)
    except BaseException:
        leases.release(ctx, booking)
        raise
    if name:
        with _named_lock:
            for stale in [k for k, each in _named.items() if each._booking.lifeline.fd < 0]:
                del _named[stale]
            _named[key] = lease
    return lease
