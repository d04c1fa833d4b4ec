"""Since when a booking's devices have computed nothing."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.model.usage import GrantUsage
from gpuyard.node.context import NodeContext

# A pause between two batches is no news for the ledger.
_IDLE_LOOKS = 3


class IdleClock:
    """Counts what this process has seen. The ledger only shows it to others."""

    def __init__(self, ctx: NodeContext) -> None:
        self._ctx, self._looks, self._began_at = ctx, 0, 0.0

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._began_at if self._looks else 0

    def note(self, entry: Entry, before: Sequence[GrantUsage], after: Sequence[GrantUsage]) -> None:
        """Take in one look, which turned the history `before` into `after`."""
        self._looks = self._looks + 1 if _has_idled(before, after) else 0
        if self._looks == 1:
            self._began_at = time.monotonic()
        # A process that has just taken over leaves the time as it is.
        if not self._looks and entry.idle_since is not None:
            self._publish(entry, None)
        elif self._looks >= _IDLE_LOOKS and entry.idle_since is None:
            self._publish(entry, time.time() - self.idle_seconds)

    def _publish(self, entry: Entry, since: float | None) -> None:
        self._ctx.ledger.amend(entry.id, lambda stored: replace(stored, idle_since=since))


def _has_idled(before: Sequence[GrantUsage], after: Sequence[GrantUsage]) -> bool:
    """Whether every device gave a reading, and all were 0. An unknown one counts as busy."""

    def totals(usage: Sequence[GrantUsage]) -> tuple[int, float]:
        percents = (each.samples * (each.mean_utilization_percent or 0) for each in usage)
        return sum(each.samples for each in usage), sum(percents)

    (old_samples, old_percent), (samples, percent) = totals(before), totals(after)
    return bool(after) and samples - old_samples == len(after) and percent - old_percent < 0.5
