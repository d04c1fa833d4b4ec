"""For how long a workload's devices have computed nothing, and the rule `idle_limit`."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host.scheduler import preview
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import StateError
from gpuyard.model.statuses import Observation, evicted
from gpuyard.model.units import format_duration
from gpuyard.model.usage import GrantUsage
from gpuyard.node.context import NodeContext

# A pause between two batches is no news for the ledger.
_IDLE_LOOKS = 3
# The time from the warning to the stop is this part of the limit, and at most this long.
_WARNING_PART, _LONGEST_WARNING_SECONDS = 0.25, 900


class Idleness:
    """Acts on what this process has seen. The ledger only shows it to others."""

    def __init__(self, ctx: NodeContext) -> None:
        self._ctx, self._looks = ctx, 0
        self._began_at, self._warned_at = 0.0, 0.0
        self.warning = ""
        self.eviction: Observation | None = None

    def note(self, entry: Entry, before: Sequence[GrantUsage], after: Sequence[GrantUsage]) -> None:
        """Take in one look, which turned the history `before` into `after`."""
        self._looks = self._looks + 1 if _has_idled(before, after) else 0
        if self._looks == 1:
            self._began_at = time.monotonic()
        # A keeper that has just taken over leaves the time as it is.
        if not self._looks and entry.idle_since is not None:
            self._publish(entry, None)
        elif self._looks >= _IDLE_LOOKS and entry.idle_since is None:
            self._publish(entry, time.time() - (time.monotonic() - self._began_at))

    def _publish(self, entry: Entry, since: float | None) -> None:
        self._ctx.ledger.amend(entry.id, lambda stored: replace(stored, idle_since=since))

    def enforce(self, entry: Entry, view: View, inventory: Inventory) -> None:
        limit_seconds, now = None, time.monotonic()
        with suppress(StateError):
            limit_seconds = self._looks and self._ctx.rules().of(self._ctx.uid).idle_seconds
        is_over = limit_seconds and now - self._began_at >= limit_seconds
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


def _has_idled(before: Sequence[GrantUsage], after: Sequence[GrantUsage]) -> bool:
    """Whether every device gave a reading, and all were 0. An unknown one counts as busy."""

    def totals(usage: Sequence[GrantUsage]) -> tuple[int, float]:
        percents = (each.samples * (each.mean_utilization_percent or 0) for each in usage)
        return sum(each.samples for each in usage), sum(percents)

    (old_samples, old_percent), (samples, percent) = totals(before), totals(after)
    return bool(after) and samples - old_samples == len(after) and percent - old_percent < 0.5
