"""Listing partitions, and making and deleting those that stay whether or not anyone uses them."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host.submission import checked_request, new_entry
from gpuyard.backends.host.waiting import wait_for_booking
from gpuyard.hardware.partitioning import may_partition
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.partition_records import PartitionRecord
from gpuyard.model import checks
from gpuyard.model.devices import Device, Instance, Inventory
from gpuyard.model.errors import GpuyardError, InvalidField, NeverFits, NoRoom
from gpuyard.model.requests import Gpus
from gpuyard.node import partitions
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.host import IDLE, Host
from gpuyard.placement.layouts import profiles_by_size
from gpuyard.placement.resolve import find


class Listed(Struct, frozen=True, kw_only=True):
    """A partition, or a GPU instance that has none and so has no id."""

    id: str | None
    label: str | None
    card_id: str
    card_label: str
    profile: str | None
    memory_bytes: int | None
    # In memory slices.
    start: int | None
    size: int | None
    made_by: Literal["workload", "partition create", "others"]
    held_by: tuple[str, ...]


class Room(Struct, frozen=True, kw_only=True):
    """A profile of a card that is handed over, and where it could be made now."""

    card_id: str
    card_label: str
    profile: str
    memory_bytes: int
    compute_units: int
    size: int
    free_starts: tuple[int, ...]


class Listing(Struct, frozen=True, kw_only=True):
    simulated: bool
    partitions: tuple[Listed, ...]
    profiles: tuple[Room, ...]
    # By card id: why none is made on it.
    reasons: dict[str, str]


def listing(ctx: NodeContext) -> Listing:
    inventory, bookings, records = (
        ctx.inventory(),
        ctx.ledger.read().bookings(),
        ctx.partition_records.read(),
    )
    cards = inventory.devices
    return Listing(
        simulated=inventory.simulated,
        partitions=tuple(x for card in cards for x in _listed(inventory, card, records, bookings)),
        profiles=tuple(_rooms(Host(inventory), bookings)),
        reasons={card.id: why for card in cards if card.layout and (why := _why_not(card))},
    )


def _why_not(card: Device) -> str:
    if not card.layout:
        return "it is not in MIG mode, which gpuyard never changes"
    if not card.layout.is_handed_over:
        return "the setting partition_devices does not name it"
    return card.layout.problem


def _mark_of(
    card: Device, partition: Device, records: Sequence[PartitionRecord]
) -> PartitionRecord | None:
    return next((x for x in records if x.instance_on(card) and x.has(partition)), None)


def _holders(device_id: str, bookings: Sequence[Entry]) -> tuple[str, ...]:
    return tuple(e.title for e in bookings if any(g.device_id == device_id for g in e.grants or ()))


def _listed(
    inventory: Inventory,
    card: Device,
    records: Sequence[PartitionRecord],
    bookings: Sequence[Entry],
) -> Iterator[Listed]:
    instances: dict[int | None, Instance] = {
        x.gpu_instance_id: x for x in (card.layout.instances if card.layout else ())
    }
    filled = {each.gpu_instance_id for each in card.partitions}
    for device, instance in (
        *((each, instances.get(each.gpu_instance_id)) for each in card.partitions),
        *((None, each) for number, each in instances.items() if number not in filled),
    ):
        place = instance.place if instance else None
        is_temporary = any(each and each.is_temporary for each in (device, instance))
        is_kept = device and _mark_of(card, device, records)
        yield Listed(
            id=device.id if device else None,
            label=inventory.label(device) if device else None,
            card_id=card.id,
            card_label=inventory.label(card),
            profile=device.profile if device else place.profile if place else None,
            memory_bytes=device.memory_bytes if device else None,
            start=place.start if place else None,
            size=place.size if place else None,
            made_by="workload" if is_temporary else "partition create" if is_kept else "others",
            held_by=_holders(device.id, bookings) if device else (),
        )


def _rooms(host: Host, bookings: Sequence[Entry]) -> Iterator[Room]:
    uses = observe(host, bookings).uses
    for card in (card for card in host.inventory.devices if not _why_not(card)):
        slots = host.planned.get(card.id, ())
        free = [x.place for x in slots if x.place and uses.get(x.device.id, IDLE).idle]
        for profile in profiles_by_size(card):
            yield Room(
                card_id=card.id,
                card_label=host.inventory.label(card),
                profile=profile.name,
                memory_bytes=profile.memory_bytes,
                compute_units=profile.compute_units,
                size=profile.size,
                free_starts=tuple(sorted(x.start for x in free if x.profile == profile.name)),
            )


def create(ctx: NodeContext, gpus: Gpus, profile: str | None) -> list[str]:
    """Booked like a workload's while they are made, so that none takes their place. Gives ids."""
    inventory = ctx.inventory()
    request = checked_request(ctx, gpus, "main", inventory, {})
    named = [x for x in inventory.devices if not request.device_ids or x.id in request.device_ids]
    cards = [card for card in named if not _why_not(card)]
    if not cards:
        reasons = "; ".join(dict.fromkeys(map(_why_not, named))) or "no card was named or found"
        raise NeverFits(f"no card can be partitioned ({reasons})", "See `gpuyard devices`.")
    if profile is not None:
        known = dict.fromkeys(each.name for card in cards for each in profiles_by_size(card))
        checks.check_choice(profile, "profile", known)
    planned = Host(inventory).planned
    slots = [slot for card in cards for slot in planned.get(card.id, ())]
    ids = tuple(slot.device.id for slot in slots if profile in (None, slot.device.profile))
    if not ids:
        cause = f"the partitions that exist leave no place for {profile or 'another'}"
        raise NeverFits(cause, "`gpuyard partition list` shows them.")
    requests = [replace(request, device_ids=ids)]
    entry = new_entry(
        ctx, requests, inventory, name=None, stem="partition", priority=0, detached=False
    )
    try:
        booking = wait_for_booking(ctx, entry, inventory, no_wait=True)
    except NoRoom as error:
        raise NoRoom(error.cause, "Try again later.", error.reasons) from None
    try:
        made, _ = partitions.provide(ctx, booking.entry, booking.inventory)
        with ctx.partition_records.locked():
            for record in (
                each for each in ctx.partition_records.read() if each.made_for == entry.id
            ):
                ctx.partition_records.write(replace(record, made_for=None))
    finally:
        ctx.ledger.give_up(entry.id)
        booking.lifeline.close()
        partitions.sweep(ctx)
    return [grant.device_id for grant in made.grants or ()]


def resolve_partition(inventory: Inventory, word: str) -> str:
    found = find(inventory, word, None, "partition")
    if found in inventory.devices:
        raise InvalidField("partition", f"{word} is a card", "`gpuyard partition list` has them.")
    return found.id


def delete(ctx: NodeContext, device_id: str) -> None:
    if not may_partition(ctx.settings, ctx.uid):
        raise GpuyardError("deleting a partition takes root, or the driver's mig/config capability")
    with ctx.partition_records.locked():
        cards, records = ctx.inventory().devices, ctx.partition_records.read()
        found = (_mark_of(c, x, records) for c in cards for x in c.partitions if x.id == device_id)
        if (record := next(found, None)) is None:
            remedy = "Destroy it with what made it, such as `nvidia-smi mig`."
            raise GpuyardError(f"gpuyard did not make {device_id}", remedy)
        with ctx.ledger.transaction() as ledger:
            if holders := _holders(device_id, ledger.bookings()):
                raise GpuyardError(
                    f"{device_id} is in use by {', '.join(holders)}", "Stop that first."
                )
            # As if its workload had ended, after which nobody is granted it.
            ended = ctx.partition_records.write(replace(record, made_for=""))
        error = partitions.clear(ctx, [ended]).get(record.name)
        if ended in ctx.partition_records.read():
            ctx.partition_records.write(record)
            why = error.cause if error else "it has just been taken"
            raise GpuyardError(f"cannot destroy {device_id}: {why}")
