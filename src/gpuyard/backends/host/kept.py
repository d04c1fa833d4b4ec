"""The devices that are kept for waiters."""

from datetime import datetime

from msgspec import Struct

from gpuyard.backends.host.queue_status import Outlook
from gpuyard.ledger.ledger import View
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name


class KeptFor(Struct, frozen=True, kw_only=True):
    name: str
    owner: str
    starts_at: datetime | None
    start_is_firm: bool


# By device id.
Kept = dict[str, KeptFor]


def kept_devices(ctx: NodeContext, view: View) -> Kept:
    """Return the waiter that each device is kept for. The device may still be in use."""
    kept = {}
    outlook = Outlook(ctx, view, ctx.inventory())
    for entry in view.queue():
        fields = outlook.fields_of(entry)
        for device_id in fields.get("kept_devices", ()):
            kept[device_id] = KeptFor(
                name=entry.name,
                owner=user_name(entry.owner_uid),
                starts_at=fields["starts_at"],
                start_is_firm=fields["start_is_firm"],
            )
    return kept
