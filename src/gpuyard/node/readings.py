"""What workloads use of their grants, by the driver and by the limiter."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.access import counters
from gpuyard.access.limits import file_name, is_share
from gpuyard.access.shares import claims_by_holder
from gpuyard.hardware.detection import read_host
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import Grant
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.node.owners import Owners


class Seen(Struct, frozen=True):
    """A workload's processes on one device, as the driver lists them."""

    memory_bytes: int = 0
    processes: int = 0


def seen_by_driver(
    ctx: NodeContext,
    entries: Sequence[Entry],
    inventory: Inventory | None = None,
    owners: Owners | None = None,
) -> dict[tuple[str, str], Seen]:
    """Return use by entry id and device id, where the driver reports it and says whose it is."""
    if ctx.settings.simulate or not any(entry.grants for entry in entries):
        return {}
    seen: dict[tuple[str, str], Seen] = {}
    owners = owners or Owners()
    holders: dict[str, list[Entry]] = {}
    for entry in entries:
        for device_id in {grant.device_id for grant in entry.grants or ()}:
            holders.setdefault(device_id, []).append(entry)
    for device in (inventory or read_host(ctx.settings, links=False, slow_readings=False)).walk():
        granted = holders.get(device.id)
        listed = [each for each in device.reading.processes or () if each.kind == "compute"]
        if not granted or device.reading.processes is None:
            continue
        if all(each.name is not None and each.memory_bytes is not None for each in listed):
            seen |= {(entry.id, device.id): Seen() for entry in granted}
        owner_of = owners.among(granted)
        for process in listed:
            if process.name and process.memory_bytes and (owner := owner_of(process.pid)):
                so_far = seen.get((owner.id, device.id), Seen())
                seen[owner.id, device.id] = Seen(
                    so_far.memory_bytes + process.memory_bytes, so_far.processes + 1
                )
    return seen


def charged(ctx: NodeContext, entry: Entry, grant: Grant) -> counters.Charged | None:
    """Read what the limiter has charged to a grant. Only its owner can."""
    if entry.owner_uid != ctx.uid or not is_share(grant):
        return None
    path = shares.usage_path(ctx, entry, grant.container, file_name(grant.device_id))
    return counters.charged(path)


def with_use(
    ctx: NodeContext,
    entries: Sequence[Entry],
    inventory: Inventory | None = None,
    owners: Owners | None = None,
) -> dict[str, tuple[Grant, ...]]:
    """Return each entry's grants with their use, by its id."""
    seen = seen_by_driver(ctx, entries, inventory, owners)
    neighbours = shares.neighbours_folder(ctx)
    claims_on = cache(lambda device_id: claims_by_holder(neighbours, file_name(device_id)))
    measured = {}
    for entry in entries:
        sharers = Counter(grant.device_id for grant in entry.grants or ())
        grants = []
        for grant in entry.grants or ():
            device_id = grant.device_id
            # The driver cannot tell a workload's containers apart.
            its_own = seen.get((entry.id, device_id)) if sharers[device_id] == 1 else None
            claims = claims_on(device_id).get(shares.holder_name(entry, grant.container), ())
            grants.append(_measured(grant, its_own, charged(ctx, entry, grant), claims))
        measured[entry.id] = tuple(grants)
    return measured


def memory_used_bytes(grant: Grant, device: Device | None) -> int | None:
    """Return a measured grant's use. Where no process is listed, a whole device's is all of it."""
    if grant.memory_used_bytes is None and grant.whole and device and not device.unified_memory:
        return device.reading.memory_used_bytes
    return grant.memory_used_bytes


def _measured(
    grant: Grant, seen: Seen | None, counted: counters.Charged | None, claims: Sequence[str]
) -> Grant:
    """Combine two counts: the limiter misses the driver's needs, and the driver managed memory."""
    figures = [seen.memory_bytes] if seen else []
    if counted and (counted.processes or grant.isolation == "library"):
        figures.append(counted.memory_bytes)
    return replace(
        grant,
        memory_used_bytes=max(figures, default=None),
        compute_used_percent=next(map(counters.compute_percent, claims), None),
    )
