"""Filter steps: may this device serve this request, and if not, why?"""

from collections.abc import Callable, Sequence
from functools import lru_cache

from msgspec import Struct

from gpuyard.model.requests import Request
from gpuyard.model.units import format_bytes
from gpuyard.placement import compute_units, layouts
from gpuyard.placement.host import Slot, Use


class Rejection(Struct, frozen=True):
    reason: str
    # Waiting would not help.
    permanent: bool = False


Filter = Callable[[Slot, Use, Request], Rejection | None]


def _selected(slot: Slot, use: Use, request: Request) -> Rejection | None:
    device = slot.device
    allowed = request.device_ids and request.device_ids + request.include_ids
    if allowed and device.id not in allowed and slot.card.id not in allowed:
        among = (
            f"those in your {request.narrowed_by}"
            if request.narrowed_by
            else "the devices asked for"
        )
        return Rejection(f"not among {among}", permanent=True)
    if device.id in request.excluded_ids or slot.card.id in request.excluded_ids:
        return Rejection("among the devices ruled out", permanent=True)
    if request.vendor and device.vendor != request.vendor:
        return Rejection(f"vendor is {device.vendor}", permanent=True)
    if request.model and not names_model(device.name, request.model):
        return Rejection(f"model is {device.name}, not {request.model}", permanent=True)
    if request.models and device.name not in request.models:
        return Rejection(f"model is {device.name}", permanent=True)
    if request.strict and request.numa_node not in (None, device.numa_node):
        return Rejection(f"not on NUMA node {request.numa_node}", permanent=True)
    if (request.needs_hardware or slot.place) and (reason := _wrong_kind(slot, request)):
        return Rejection(reason, permanent=True)
    if device.serves_alone and request.count != 1:
        return Rejection("a partition that cannot be used beside another device", permanent=True)
    if device.needs_container and request.is_local_process:
        return Rejection("a partition that only a container can use", permanent=True)
    return None


def _wrong_kind(slot: Slot, request: Request) -> str:
    if slot.place and not request.may_make_partitions:
        if request.needs_hardware:
            return "making a partition takes root, or the driver's mig/config capability"
        return "in MIG mode, and makes a partition only for isolation hardware"
    if slot.place and request.count is None:
        return "makes partitions only for a request that says how many"
    if not (slot.is_partition or slot.device.partition_mode):
        return "not partitioned"
    return "shares its memory with another partition" if slot.shares_memory else ""


@lru_cache(1024)
def names_model(name: str, model: str) -> bool:
    """Whether `model` is part of the name, in any case.

    It may not end inside a number: A10 is not an A100.
    """
    name, model = (" ".join(text.lower().replace("-", " ").split()) for text in (name, model))
    if not model[-1:].isdigit():
        return model in name
    return any(not rest[:1].isdigit() for rest in name.split(model)[1:])


def _size(slot: Slot, use: Use, request: Request) -> Rejection | None:
    if slot.device.partition_mode:
        mode = slot.device.partition_mode.upper()
        return Rejection(f"in {mode} mode with no instance", slot.device.health != "unhealthy")
    if (request.needs_hardware or slot.place) and (reason := _too_small(slot, request)):
        return Rejection(reason, permanent=True)
    if slot.capacity_bytes is None:
        if request.whole or slot.device.health == "unhealthy":
            return None
        return Rejection("memory size unknown, so it can only be granted whole", permanent=True)
    if request.bytes_of(slot.capacity_bytes) > slot.capacity_bytes:
        return Rejection(f"only {format_bytes(slot.capacity_bytes)} in all", permanent=True)
    return None


def _too_small(slot: Slot, request: Request) -> str:
    """Say why a partition is too small a part of its card, or return nothing.

    Whoever asks for a whole card and says nothing of partitions means all of it.
    """
    wanted = 100 if request.whole and not request.needs_hardware else request.memory_percent
    if wanted and wanted > (percent := layouts.memory_percent(slot.device, slot.card)):
        return f"only {percent:.3g}% of the card's memory"
    if request.compute_percent:
        if (units_percent := layouts.compute_percent(slot.device, slot.card)) is None:
            return "its part of the card's compute is unknown"
        if request.compute_percent > units_percent:
            return f"only {units_percent}% of the card's compute"
    return ""


def _health(slot: Slot, use: Use, request: Request) -> Rejection | None:
    """Reject a faulty or cordoned device. Overbooking takes a faulty one, unless it is closed."""
    for device in (slot.device, slot.card):
        if device.is_cordoned:
            return Rejection(device.health_reason)
        is_taken_anyway = request.overbook and device.compute_mode != "prohibited"
        if device.health == "unhealthy" and not is_taken_anyway:
            return Rejection(f"unhealthy ({device.health_reason or 'no reason given'})")
    return None


def memory_room_bytes(slot: Slot, use: Use, request: Request) -> int:
    """Return the memory left to book. A device is oversubscribed only as far as all on it agree."""
    factor = min(request.oversubscription, use.oversubscription or request.oversubscription)
    return int(((slot.capacity_bytes or 0) - use.outside_bytes) * factor) - use.booked_bytes


def units_for(slot: Slot, use: Use, request: Request) -> str | None:
    if not (request.compute_percent and slot.device.compute_unit_group):
        return None
    return compute_units.choose(slot.device, request.compute_percent, use.booked_unit_bits)


def _room(slot: Slot, use: Use, request: Request) -> Rejection | None:
    whole = request.whole or slot.is_partition
    if use.booked_whole or (whole and (use.holders or use.outside_work)):
        return Rejection(f"in use by {_users(use)}")
    if slot.card.compute_mode == "exclusive_process" and (use.holders or use.outside_work):
        return Rejection(f"in exclusive-process mode, and in use by {_users(use)}")
    if not request.whole:
        free_bytes = max(memory_room_bytes(slot, use, request), 0)
        if request.bytes_of(slot.capacity_bytes or 0) > free_bytes and (use.holders or not whole):
            free = format_bytes(free_bytes, round_down=True)
            return Rejection(f"{free} free, the rest held by {_users(use)}")
        if slot.is_crowded(use):
            return Rejection(f"all {slot.most_holders} of its shares are taken")
        free_percent = slot.compute_percent - use.booked_compute_percent
        if (request.compute_percent or 0) > free_percent:
            return Rejection(f"{free_percent}% compute free, the rest held by {_some(use.holders)}")
        is_masked = request.compute_percent and slot.device.compute_unit_group and not whole
        if is_masked and units_for(slot, use, request) is None:
            return Rejection(f"too few compute units free, the rest held by {_some(use.holders)}")
    if use.kept_for:
        return Rejection(f"kept for {use.kept_for}, which is ahead in the queue")
    return None


def _users(use: Use) -> str:
    is_unseen = use.outside_bytes and not use.strays
    outside = use.outside_holders or (("an unseen program",) if is_unseen else ())
    if not (outside or use.strays):
        return _some(use.holders)
    parts = [
        _some(use.holders),
        use.strays and f"{_some(use.strays)} outside its grant",
        outside and f"{_some(outside)} outside gpuyard",
    ]
    return " and ".join(part for part in parts if part)


def _some(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    names = list(dict.fromkeys(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _no_display(slot: Slot, use: Use, request: Request) -> Rejection | None:
    return Rejection("drives a display", permanent=True) if slot.card.drives_display else None


def _no_partitions(slot: Slot, use: Use, request: Request) -> Rejection | None:
    return Rejection("a partition, not a card", permanent=True) if slot.is_partition else None


def _no_outside_work(slot: Slot, use: Use, request: Request) -> Rejection | None:
    return Rejection(f"in use by {_users(use)}") if use.outside_work else None


def _idle(slot: Slot, use: Use, request: Request) -> Rejection | None:
    return Rejection(f"in use by {_users(use)}") if use.holders or use.outside_work else None


def _compute_left(slot: Slot, use: Use, request: Request) -> Rejection | None:
    """Keep a booking of all the compute from sharing its device, even with one that books none."""
    if request.compute_percent == slot.compute_percent:
        return _idle(slot, use, request)
    if use.booked_compute_percent >= slot.compute_percent:
        return Rejection(f"no compute free, all held by {_some(use.holders)}")
    return None


# Permanent reasons come first, so that a busy device that could never serve says so.
FILTERS: dict[str, Filter] = {
    "selected": _selected,
    "size": _size,
    "no-display": _no_display,
    "no-partitions": _no_partitions,
    "health": _health,
    "no-outside-work": _no_outside_work,
    "room": _room,
    "idle": _idle,
    "compute-left": _compute_left,
}
# No setting can switch these off: they keep the request's meaning and the ledger's promise.
ALWAYS = frozenset({"selected", "size", "health", "room"})
# These judge the device alone, and come first.
IGNORE_USE = frozenset({"selected", "size", "no-display", "no-partitions", "health"})
EVEN_IF_OVERBOOKING = frozenset({"selected", "size", "health"})
