"""What is taken of each device: bookings, plus what runs there without one."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuyard.hardware.vendors import VENDORS
from gpuyard.ledger.claims import claim_key
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Device, Process
from gpuyard.model.requests import at_peak
from gpuyard.model.units import GIB, MIB, format_bytes
from gpuyard.node.owners import Owners
from gpuyard.placement.host import IDLE, Host, Slot, Usage, Use
from gpuyard.system import procfs

# Up to this much is a context that nothing computes in, such as an idle MPS server's.
IDLE_CONTEXT_BYTES = 256 * MIB
# A remote desktop or a renderer has a compute context beside its graphics one, and holds more.
DRAWING_CONTEXT_BYTES = GIB
_BUSY_PERCENT = 10
# On a card in exclusive-process mode, it is the one process, and serves the workload's.
_MPS_SERVER = "nvidia-cuda-mps"


def is_small(process: Process) -> bool:
    """Whether a compute process holds too little of its device to be doing a job there."""
    most_bytes = DRAWING_CONTEXT_BYTES if process.also_draws else IDLE_CONTEXT_BYTES
    return process.memory_bytes is not None and process.memory_bytes <= most_bytes


def observe(
    host: Host,
    bookings: Sequence[Entry],
    owners: Owners | None = None,
    claimed: Mapping[str, int] | None = None,
) -> Usage:
    """Add up what stands on each device. `claimed` is what other private ledgers hold."""
    usage, owners = Usage(), owners or Owners()
    granted: dict[str, list[tuple[Entry, int]]] = {}
    for entry in bookings:
        host.book(usage.uses, entry.grants or (), entry.title)
        sizes: Counter[str] = Counter()
        for grant in at_peak(entry.grants or ()):
            sizes[grant.device_id] += grant.memory_bytes or 0
        for device_id, size_bytes in sizes.items():
            granted.setdefault(device_id, []).append((entry, size_bytes))
    for slot in host.slots:
        if slot.device.reading.memory_used_bytes or slot.device.reading.processes:
            holders = granted.get(slot.device.id, [])
            _observe_device(usage, slot, holders, bookings, owners, host.inventory.simulated)
        if claimed:
            for key in claimed.keys() & {claim_key(slot.device.id), claim_key(slot.card.id)}:
                _observe_claim(usage, slot, claimed[key])
    for card in (card for card in host.inventory.devices if card.id in host.planned):
        for partition in (x for x in card.partitions if x.is_temporary and x.id not in granted):
            _observe_leftover(usage, host, card, partition)
    return usage


def _observe_claim(usage: Usage, slot: Slot, uid: int) -> None:
    """Count a claimed device as wholly taken: private ledgers do not know each other's shares."""
    holder = f"{procfs.user_name(uid)}'s private ledger"
    for uses in (usage.uses, usage.outside):
        use = uses.get(slot.device.id, IDLE)
        uses[slot.device.id] = replace(
            use, booked_whole=True, holders=(*use.holders, holder), outside_work=True
        )


def _observe_leftover(usage: Usage, host: Host, card: Device, partition: Device) -> None:
    """Mark the place of a partition whose workload is gone as taken, if a program still uses it."""
    programs = tuple(map(_describe, partition.reading.processes or ()))
    for instance in card.layout.instances if card.layout and programs else ():
        if instance.gpu_instance_id == partition.gpu_instance_id:
            for key in host.overlapping(card.id, instance.place):
                for uses in (usage.uses, usage.outside):
                    use = uses.get(key, IDLE)
                    uses[key] = replace(use, outside_work=True, outside_holders=programs)


def _observe_device(
    usage: Usage,
    slot: Slot,
    granted: Sequence[tuple[Entry, int]],
    bookings: Sequence[Entry],
    owners: Owners,
    simulated: bool,
) -> None:
    device, holder_of = slot.device, owners.among([entry for entry, _ in granted])
    processes = [p for p in device.reading.processes or () if p.kind == "compute"]
    seen_bytes: dict[str, int] = {}
    # Those that have no grant here, each with its workload if it has one.
    ungranted: dict[Process, Entry | None] = {}
    hidden = []
    for process in processes:
        # A snapshot's pids are another host's, or another day's.
        if process.name is None or simulated:
            hidden.append(process)
        elif holder := holder_of(process.pid):
            seen_bytes[holder.id] = seen_bytes.get(holder.id, 0) + (process.memory_bytes or 0)
        else:
            ungranted[process] = owners.among(bookings)(process.pid)
            if (stat := procfs.stat(process.pid)) and not stat.exited:
                usage.outside_pids.add(process.pid)

    unlisted_bytes = (device.reading.memory_used_bytes or 0) - _total(processes)
    unseen_bytes = _total(hidden) + (unlisted_bytes if unlisted_bytes > _noise_bytes(slot) else 0)
    # From inside a container our own workloads are unseen too. Growth since they were booked
    # is taken for theirs, up to their grants, so that they are not counted twice.
    blind = [(entry, size) for entry, size in granted if not seen_bytes.get(entry.id)]
    before_bytes = max((entry.unseen_bytes.get(device.id, 0) for entry, _ in blind), default=0)
    unseen_bytes = max(min(unseen_bytes, before_bytes), unseen_bytes - sum(s for _, s in blind))
    usage.unseen_bytes[device.id] = unseen_bytes

    # Where all hidden memory is explained by grants, the hidden processes are the workloads' own.
    strangers = hidden if unseen_bytes or not granted else []
    helpers = [p for p in (*ungranted, *strangers) if _is_helper(p, device, bool(granted))]
    helper_bytes = _total([p for p in strangers if p in helpers])
    outside = Use(
        outside_bytes=_total(list(ungranted)) + unseen_bytes,
        outside_holders=tuple(
            _describe(p) for p in (*ungranted, *strangers) if not ungranted.get(p)
        ),
        strays=tuple(dict.fromkeys(entry.title for entry in ungranted.values() if entry)),
        outside_work=len(helpers) < len(ungranted) + len(strangers)
        or _is_more_than_a_desktop(slot, max(unseen_bytes - helper_bytes, 0)),
    )
    usage.intruders[device.id] = [
        f"{entry.title} outside its grant" if entry else f"{_describe(p)} outside gpuyard"
        for p, entry in ungranted.items()
        if p not in helpers
    ]
    booked = usage.uses.get(device.id, IDLE)
    # What a workload takes beyond its share, past the limiter or without one, is not free.
    excess_bytes = sum(max(seen_bytes.get(entry.id, 0) - size, 0) for entry, size in granted)
    usage.outside[device.id] = outside
    usage.uses[device.id] = replace(
        booked,
        booked_bytes=booked.booked_bytes + excess_bytes,
        outside_bytes=outside.outside_bytes,
        outside_holders=outside.outside_holders,
        strays=outside.strays,
        outside_work=outside.outside_work,
    )


def _is_helper(process: Process, device: Device, is_booked: bool) -> bool:
    """Whether it only resides on the device, which can therefore still be granted whole."""
    if device.compute_mode == "exclusive_process":
        return (process.name or "").startswith(_MPS_SERVER)
    busy_percent = process.utilization_percent
    if busy_percent is None and not is_booked:
        busy_percent = device.reading.utilization_percent
    return is_small(process) and (process.also_draws or (busy_percent or 0) < _BUSY_PERCENT)


def _total(processes: Sequence[Process]) -> int:
    return sum(process.memory_bytes or 0 for process in processes)


def _noise_bytes(slot: Slot) -> int:
    """Return what a driver may hold on an idle device. Shares that add up to 100% must fit."""
    return max((slot.capacity_bytes or 0) // 100, 128 * MIB)


def _is_more_than_a_desktop(slot: Slot, unseen_bytes: int) -> bool:
    device = slot.device
    if device.unified_memory or not unseen_bytes:
        return False
    allowed_bytes = (slot.capacity_bytes or 0) // 4
    if not device.drives_display:
        graphics = [p for p in device.reading.processes or () if p.kind == "graphics"]
        allowed_bytes = min(allowed_bytes, _total(graphics))
    if row := VENDORS.get(device.vendor):
        allowed_bytes += row.idle_memory_bytes
    return unseen_bytes > allowed_bytes + _noise_bytes(slot)


def _describe(process: Process) -> str:
    facts = [
        None if process.uid is None else procfs.user_name(process.uid),
        process.name,
        None if process.memory_bytes is None else format_bytes(process.memory_bytes),
    ]
    known = ", ".join(filter(None, facts))
    return f"pid {process.pid} ({known})" if known else f"pid {process.pid}"
