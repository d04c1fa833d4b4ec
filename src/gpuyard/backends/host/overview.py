"""One look at a host: who was promised what, who uses what, and who waits."""

from collections.abc import Sequence

from msgspec import Struct

from gpuyard.backends.host.status import statuses_and_view
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import Grant, at_peak
from gpuyard.model.statuses import Status
from gpuyard.node.context import NodeContext
from gpuyard.node.owners import Owners
from gpuyard.node.usage import observe
from gpuyard.placement.host import IDLE, Host, Usage


class Split(Struct, frozen=True, kw_only=True):
    """A device's memory in four parts, of which the known ones add up to `total_bytes`.

    Where use is unknown, all that is booked counts as unused.
    """

    total_bytes: int | None
    used_bytes: int | None
    unused_bytes: int
    outside_bytes: int | None
    free_bytes: int | None


class DeviceView(Struct, frozen=True, kw_only=True):
    """A card, or a partition. A partitioned card's figures are those of its partitions together."""

    device: Device
    card: Device
    label: str
    memory: Split
    # More than the device has, where it is oversubscribed.
    booked_bytes: int
    booked_compute_percent: int
    # Each as "pid 7 (ann, python, 2 GiB)".
    outside_programs: tuple[str, ...]


class Overview(Struct, frozen=True, kw_only=True):
    inventory: Inventory
    # Each card, followed by its partitions.
    devices: tuple[DeviceView, ...]
    # Those that run, oldest first, and of an array each task. Their grants carry their use.
    workloads: tuple[Status, ...]
    # In the order of their turns. Each one's message says why it waits.
    queue: tuple[Status, ...]
    # Those that have not ended. One with tasks that wait is in the queue too.
    arrays: tuple[Status, ...] = ()


def overview(
    ctx: NodeContext, inventory: Inventory | None = None, *, with_forecast: bool = True
) -> Overview:
    """Return the host's cards and workloads, from one look at the drivers, unreconciled.

    Without the forecast, waiters have no place, no expected start and no reason for waiting.
    """
    inventory = inventory or ctx.inventory()
    host, owners = Host(inventory), Owners()
    statuses, view = statuses_and_view(
        ctx, include_ended=False, inventory=inventory, owners=owners, with_forecast=with_forecast
    )
    usage = observe(host, view.bookings(), owners, view.claimed)
    workloads = tuple(
        status for status in statuses if status.state != "queued" and not status.tasks
    )
    queue = (
        x for x in statuses if (x.tasks.queued if x.tasks else x.state == "queued" and not x.array)
    )
    return Overview(
        inventory=inventory,
        devices=tuple(device_views(host, usage, workloads)),
        workloads=workloads,
        queue=tuple(sorted(queue, key=lambda s: (s.queue_position is None, s.queue_position))),
        arrays=tuple(status for status in statuses if status.tasks),
    )


def device_views(host: Host, usage: Usage, workloads: Sequence[Status]) -> list[DeviceView]:
    """Return each card of the host, followed by its partitions."""
    grants: dict[str, list[Grant]] = {}
    for grant in (grant for status in workloads for grant in at_peak(status.grants)):
        grants.setdefault(grant.device_id, []).append(grant)
    devices = []
    for card in host.inventory.devices:
        parts = [_view(host, usage, x, card, grants.get(x.id, ())) for x in card.partitions]
        whole = _view(host, usage, card, card, grants.get(card.id, ()))
        devices += [_together(whole, parts), *parts] if parts else [whole]
    return devices


def _view(
    host: Host, usage: Usage, device: Device, card: Device, grants: Sequence[Grant]
) -> DeviceView:
    slot, outside = host.by_id.get(device.id), usage.outside.get(device.id, IDLE)
    total_bytes = slot.capacity_bytes if slot else device.memory_bytes
    return DeviceView(
        device=device,
        card=card,
        label=host.inventory.label(device),
        memory=_split(total_bytes, device.reading.memory_used_bytes, outside.outside_bytes, grants),
        booked_bytes=sum(grant.memory_bytes or 0 for grant in grants),
        booked_compute_percent=sum(grant.compute_percent or 0 for grant in grants),
        outside_programs=(
            *outside.outside_holders,
            *(f"{x} outside its grant" for x in outside.strays),
        ),
    )


def _split(
    total_bytes: int | None, reading_bytes: int | None, outside_bytes: int, grants: Sequence[Grant]
) -> Split:
    used_bytes = sum(grant.memory_used_bytes or 0 for grant in grants)
    unused_bytes = sum(max((g.memory_bytes or 0) - (g.memory_used_bytes or 0), 0) for g in grants)
    unmeasured = [grant for grant in grants if grant.memory_used_bytes is None]
    # What the driver counts and nobody else explains is theirs, as far as their grants go.
    unexplained_bytes = max((reading_bytes or 0) - outside_bytes - used_bytes, 0)
    theirs_bytes = min(unexplained_bytes, sum(grant.memory_bytes or 0 for grant in unmeasured))
    parts = [used_bytes + theirs_bytes, outside_bytes, unused_bytes - theirs_bytes]
    free_bytes = total_bytes
    if free_bytes is not None:
        # Promises can exceed the device. What is really there comes first.
        for at, size_bytes in enumerate(parts):
            parts[at] = min(size_bytes, free_bytes)
            free_bytes -= parts[at]
    return Split(
        total_bytes=total_bytes,
        used_bytes=None if unmeasured and reading_bytes is None else parts[0],
        outside_bytes=None if reading_bytes is None and not outside_bytes else parts[1],
        unused_bytes=parts[2] + (parts[0] if unmeasured and reading_bytes is None else 0),
        free_bytes=free_bytes,
    )


def _together(card: DeviceView, parts: Sequence[DeviceView]) -> DeviceView:
    def total(field: str) -> int | None:
        known = [x for part in parts if (x := getattr(part.memory, field)) is not None]
        return sum(known) if known else None

    total_bytes, free_bytes = total("total_bytes"), total("free_bytes")
    layout = card.device.layout
    # What lies in no partition is on offer only where gpuyard may make more.
    if layout and layout.is_handed_over and total_bytes is not None and free_bytes is not None:
        uncut_bytes = max((card.device.memory_bytes or 0) - total_bytes, 0)
        total_bytes, free_bytes = total_bytes + uncut_bytes, free_bytes + uncut_bytes
    return DeviceView(
        device=card.device,
        card=card.device,
        label=card.label,
        memory=Split(
            total_bytes=total_bytes,
            used_bytes=total("used_bytes"),
            unused_bytes=total("unused_bytes") or 0,
            outside_bytes=total("outside_bytes"),
            free_bytes=free_bytes,
        ),
        booked_bytes=sum(part.booked_bytes for part in parts),
        booked_compute_percent=0,
        outside_programs=tuple(each for part in parts for each in part.outside_programs),
    )
