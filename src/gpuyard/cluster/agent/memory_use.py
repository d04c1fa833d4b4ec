"""How much memory each holder uses, as its Node says it."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Inventory
from gpuyard.node import readings
from gpuyard.node.context import NodeContext

# Every watcher of nodes hears of a change. So figures are renewed this seldom, and only where they
# have moved by this part of what is booked.
_RENEW_SECONDS, _NEWS_PART = 60, 0.05


class MemoryUse:
    def __init__(self, ctx: NodeContext) -> None:
        self._ctx, self._due_at = ctx, -math.inf
        # By entry id and device id.
        self.used_bytes: dict[str, dict[str, int]] = {}

    def renew_if_due(self, entries: Sequence[Entry], inventory: Inventory) -> None:
        if not entries or time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + _RENEW_SECONDS
        before, self.used_bytes = self.used_bytes, {}
        # A simulated device's readings are made up.
        devices = {each.id: each for each in inventory.walk() if not self._ctx.settings.simulate}
        for entry_id, grants in readings.with_use(self._ctx, entries, inventory).items():
            used: Counter[str] = Counter()
            booked: Counter[str] = Counter()
            for grant in grants:
                size_bytes = readings.memory_used_bytes(grant, devices.get(grant.device_id))
                booked[grant.device_id] += grant.memory_bytes or 0
                if size_bytes is not None:
                    used[grant.device_id] += size_bytes
            shown = before.get(entry_id, {})
            self.used_bytes[entry_id] = {
                key: shown[key]
                if key in shown and abs(size - shown[key]) < booked[key] * _NEWS_PART
                else size
                for key, size in used.items()
            }
