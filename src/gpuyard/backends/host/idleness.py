"""The rule `idle_limit`."""

import time
from contextlib import suppress

from gpuyard.backends.host.scheduler import preview
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import StateError
from gpuyard.model.statuses import Observation, evicted
from gpuyard.model.units import format_duration
from gpuyard.node.context import NodeContext
from gpuyard.node.idleness import IdleClock

# The time from the warning to the stop is this part of the limit, and at most this long.
_WARNING_PART, _LONGEST_WARNING_SECONDS = 0.25, 900


class Idleness:
    """Warns a workload that has been idle for too long while others wait, and then ends it."""

    def __init__(self, ctx: NodeContext) -> None:
        self._ctx, self.clock, self._warned_at = ctx, IdleClock(ctx), 0.0
        self.warning = ""
        self.eviction: Observation | None = None

    def enforce(self, entry: Entry, view: View, inventory: Inventory) -> None:
        limit_seconds, idle_seconds, now = None, self.clock.idle_seconds, time.monotonic()
        with suppress(StateError):
            limit_seconds = idle_seconds and self._ctx.rules().of(self._ctx.uid).idle_seconds
        is_over = limit_seconds and idle_seconds >= limit_seconds
        if not (limit_seconds and is_over and self._is_wanted(entry, view, inventory)):
            self.warning = ""
            return
        facts = f"idle for over {format_duration(limit_seconds)} while others wait"
        seconds = min(limit_seconds * _WARNING_PART, _LONGEST_WARNING_SECONDS)
        if not self.warning:
            self._warned_at = now
            self.warning = (
                f"{facts}; it is stopped in {format_duration(seconds)} unless it computes"
            )
        elif now - self._warned_at >= seconds:
            self.eviction = evicted("idle", facts)

    def _is_wanted(self, entry: Entry, view: View, inventory: Inventory) -> bool:
        """Whether a waiter could use one of its devices, or waits for room under the same cap."""
        if not view.queue():
            return False
        held = [grant.planned_id for grant in entry.grants or ()]
        for waiter_id, refusal in preview(self._ctx, view, inventory).plan.refused.items():
            if refusal.is_capped:
                if view.entries[waiter_id].owner_uid == entry.owner_uid:
                    return True
            elif any(x in refusal.rejections and refusal.could_use(x) for x in held):
                return True
        return False
