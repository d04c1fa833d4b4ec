"""The keeper's check on a share. The limiter is cooperative, and the driver's figures are not."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.access.limits import file_name, is_share
from gpuyard.inputs.settings import ShareTerms
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Inventory
from gpuyard.model.requests import Grant, at_peak
from gpuyard.model.units import MIB, format_bytes
from gpuyard.node.context import NodeContext

if TYPE_CHECKING:
    from gpuyard.access.counters import Charged

# For what a process takes unseen after its share is full, such as code that it loads.
_ALLOWANCE_BYTES_PER_PROCESS = 256 * MIB
_UNHELD = "a process of it uses the device without the limiter"


class OveruseCheck:
    """Acts only on what two checks in a row have seen, since the figures are not read at once."""

    def __init__(self, ctx: NodeContext, entry: Entry, terms: ShareTerms) -> None:
        self._ctx, self._terms = ctx, terms
        self._was_over = False
        self._was_unheld: set[str] = set()
        # By usage file, at the last check: the charge, and what the driver showed beyond it.
        self._last_bytes: dict[str, tuple[int, int]] = {}
        # Empty while the workload keeps to its share.
        self.complaint = ""

    @property
    def must_stop(self) -> bool:
        return bool(self.complaint) and self._terms.stops_when_over

    def check(self, entry: Entry, inventory: Inventory) -> None:
        """Compare the entry's shares with an inventory that was read since the last check."""
        from gpuyard.node import readings

        grants = [grant for grant in entry.grants or () if is_share(grant)]
        granted: Counter[str] = Counter()
        for grant in at_peak(grants):
            granted[grant.device_id] += grant.memory_bytes or 0
        complaints, held, unheld = [], set(), set()
        by_driver = readings.seen_by_driver(self._ctx, [entry], inventory)
        for device_id in granted:
            own = [grant for grant in grants if grant.device_id == device_id]
            seen = by_driver.get((entry.id, device_id), readings.Seen())
            counted = self._feed_budgets(entry, own, seen.memory_bytes)
            if not seen.processes:
                continue
            allowance_bytes = _ALLOWANCE_BYTES_PER_PROCESS * seen.processes
            if seen.memory_bytes > granted[device_id] + allowance_bytes:
                complaints.append(
                    f"{format_bytes(seen.memory_bytes)} on device {own[0].device_label}, "
                    f"of {format_bytes(granted[device_id])} granted"
                )
            # A process may have the limiter and yet pass it, which shows only past the share.
            most_bytes = sum(max(each.memory_bytes, each.recent_peak_bytes) for each in counted)
            is_counted = sum(each.processes for each in counted) >= seen.processes
            limit_bytes = max(most_bytes, granted[device_id]) if is_counted else most_bytes
            if seen.memory_bytes > limit_bytes + allowance_bytes:
                unheld.add(device_id)
            elif is_counted:
                held.add(device_id)
        is_confirmed = complaints and self._was_over
        self.complaint = f"over its share: it uses {'; '.join(complaints)}" if is_confirmed else ""
        self._correct_isolation(entry, held, unheld & self._was_unheld)
        self._was_over, self._was_unheld = bool(complaints), unheld

    def _feed_budgets(
        self, entry: Entry, grants: Sequence[Grant], seen_bytes: int
    ) -> "list[Charged]":
        """Charge what the driver shows on one device beyond the limiter's count, and return that.

        The driver was asked at some time since the last check, so its figure is compared with the
        highest charge of that time. Memory that was freed meanwhile is then not taken for unseen.
        """
        from gpuyard.access import counters
        from gpuyard.node import shares

        paths = [
            shares.usage_path(self._ctx, entry, grant.container, file_name(grant.device_id))
            for grant in grants
        ]
        counted = {path: found for path in paths if (found := counters.charged(path))}
        living = [path for path, found in counted.items() if found.processes]
        for path, found in counted.items():
            last_bytes, last_beyond_bytes = self._last_bytes.get(path, (0, 0))
            most_bytes = max(last_bytes, found.recent_peak_bytes, found.memory_bytes)
            # The driver cannot tell a workload's containers apart.
            beyond_bytes = max(seen_bytes - most_bytes, 0) if living == [path] else 0
            counters.set_unseen(path, min(beyond_bytes, last_beyond_bytes))
            # Read again, for what was charged just before the recent peak began anew.
            self._last_bytes[path] = (counters.charged(path) or found).memory_bytes, beyond_bytes
        return list(counted.values())

    def _correct_isolation(self, entry: Entry, held: set[str], unheld: set[str]) -> None:
        sharers = Counter(grant.device_id for grant in entry.grants or ())

        def corrected(grant: Grant) -> Grant:
            if grant.isolation == "library" and grant.device_id in unheld:
                return replace(grant, isolation="none", isolation_note=_UNHELD)
            is_known = sharers[grant.device_id] == 1 or grant.isolation_note == _UNHELD
            if grant.isolation == "none" and grant.device_id in held and is_known:
                return replace(grant, isolation="library", isolation_note="")
            return grant

        if any(corrected(grant) != grant for grant in entry.grants or ()):
            self._ctx.ledger.amend(
                entry.id, lambda now: replace(now, grants=tuple(map(corrected, now.grants or ())))
            )
