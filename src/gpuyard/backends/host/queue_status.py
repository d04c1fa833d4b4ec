"""What a status says of the queue: why a waiter waits, its place, and when it will start."""

import time
from datetime import UTC, datetime
from typing import Any

from gpuyard.backends.host import revive
from gpuyard.backends.host.scheduler import preview
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import View
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import StateError
from gpuyard.node.context import NodeContext
from gpuyard.queueing.interface import Expectation, Schedule

_AWAY = "its waiting process is gone or stuck, so others go first until that is back"


class Outlook:
    """One forecast of the whole queue. Without an inventory there is none."""

    def __init__(self, ctx: NodeContext, view: View, inventory: Inventory | None) -> None:
        self._ctx, self._view, self._hindrance = ctx, view, ""
        self._plan = Schedule()
        self._expected: dict[str, Expectation] = {}
        # A sweep's equal requests share one refusal.
        self._texts: dict[int, str] = {}
        if inventory:
            from gpuyard.queueing.forecast import forecast

            try:
                state, self._plan = preview(ctx, view, inventory)
                self._expected = forecast(state, self._plan)
            except StateError as error:
                self._hindrance = error.cause
                positions = enumerate(view.queue(), 1)
                self._expected = {entry.id: Expectation(position=at) for at, entry in positions}
        self._kept: dict[str, list[str]] = {}
        for device_id, waiter_id in self._plan.kept.items():
            self._kept.setdefault(waiter_id, []).append(device_id)

    def fields_of(self, entry: Entry) -> dict[str, Any]:
        """Return the fields of an entry's status that the queue decides."""
        fields: dict[str, Any] = {}
        if entry.waiting:
            fields["message"] = self._why_waiting(entry)
            fields["reason"] = "held" if entry.is_held else "dependency" * bool(entry.dependencies)
        elif entry.granted_at and entry.time_limit_seconds:
            ends_at = moment(entry.granted_at + entry.time_limit_seconds)
            return {"ends_at": ends_at, "end_is_firm": True}
        if expected := self._expected.get(entry.id):
            fields |= {
                "queue_position": expected.position,
                "starts_at": moment(expected.starts_at),
                "start_is_firm": expected.start_is_firm,
                "ends_at": moment(expected.ends_at),
                "end_is_firm": expected.end_is_firm,
                "expected_devices": expected.device_ids,
                "kept_devices": tuple(self._kept.get(entry.id, ())),
            }
        return fields

    def _why_waiting(self, entry: Entry) -> str:
        if refusal := self._plan.refused.get(entry.id):
            if id(refusal) not in self._texts:
                self._texts[id(refusal)] = refusal.describe()
            return self._texts[id(refusal)]
        if entry.is_held:
            return "it is held"
        if entry.dependencies:
            return "it waits for other work of its owner's"
        if entry.retries_at > time.time():
            return "it will be tried again"
        if entry.id in self._view.entries and self._view.is_away(entry):
            return self._why_away(entry)
        return self._hindrance

    def _why_away(self, entry: Entry) -> str:
        is_own = entry.holder.durable and entry.owner_uid == self._ctx.uid
        if lacking := is_own and revive.lacking_for(self._ctx, entry):
            return (
                f"its supervisor is gone, and this login lacks the {lacking} that it was submitted "
                "with; any gpuyard command in a login that has them resumes it"
            )
        return _AWAY


def moment(epoch_seconds: float | None) -> datetime | None:
    """Return that time. None also for one beyond the calendar, as a damaged ledger could give."""
    if epoch_seconds is None or not 0 <= epoch_seconds < 2e11:
        return None
    return datetime.fromtimestamp(epoch_seconds, UTC)
