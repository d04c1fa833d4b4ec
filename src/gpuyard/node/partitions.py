"""Partitions that are made for a booking, and destroyed once it is gone.

A booking holds a place on the card, whether or not an instance is there. So making is safe to
repeat, also after a reboot, and whatever a crash leaves is cleared by the next command.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.hardware.partition_makers import maker_for
from gpuyard.hardware.partitioning import NotMade, may_partition
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.partition_records import PartitionRecord
from gpuyard.model.devices import Device, Inventory, Place
from gpuyard.model.errors import CannotStart, GpuyardError
from gpuyard.model.requests import Grant
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import boot_id


def has_places(entry: Entry) -> bool:
    return any(grant.place for grant in entry.grants or ())


def provide(ctx: NodeContext, entry: Entry, inventory: Inventory) -> tuple[Entry, Inventory]:
    """Make what its grants lack. Gives it with the partitions' ids, and a host that has them."""
    if not has_places(entry):
        return entry, inventory
    with ctx.partition_records.locked():
        clear(ctx, ctx.partition_records.read())
        grants = tuple(_provided(ctx, entry, grant) for grant in entry.grants or ())
        if grants != entry.grants:
            ctx.ledger.amend(entry.id, lambda stored: replace(stored, grants=grants))
        return replace(entry, grants=grants), ctx.inventory()


def _provided(ctx: NodeContext, entry: Entry, grant: Grant) -> Grant:
    if grant.place is None:
        return grant
    try:
        made = _made(ctx, entry.id, grant.card_id, grant.place)
    except GpuyardError as error:
        cause = f"cannot make a {grant.place.profile} partition on {grant.card_id}: {error.cause}"
        raise CannotStart(cause, error.remedy) from None
    label = grant.device_label.rstrip("0123456789") + str(made.index)
    return replace(grant, device_id=made.id, device_label=label)


def _card(ctx: NodeContext, card_id: str) -> Device:
    for card in (card for card in ctx.inventory().devices if card.id == card_id):
        if card.layout is None:
            raise GpuyardError(card.health_reason or "the card is not in MIG mode")
        if card.layout.problem:
            raise GpuyardError(card.layout.problem)
        return card
    raise GpuyardError("the card does not answer", "See `gpuyard devices`.")


def _made(ctx: NodeContext, entry_id: str, card_id: str, place: Place) -> Device:
    card, maker = _card(ctx, card_id), maker_for(ctx.settings)
    own = (x for x in ctx.partition_records.read() if (x.made_for, x.place) == (entry_id, place))
    record = next((each for each in own if each.card_id == card_id), None)
    if record and (instance := record.instance_on(card)):
        number = instance.gpu_instance_id
    else:
        if record:
            ctx.partition_records.remove(record)
        # The ledger says where, but only the settings say whether.
        if not (card.layout and card.layout.is_handed_over):
            raise GpuyardError("the setting partition_devices does not name the card")
        if any(place.overlaps(each.place) for each in card.layout.instances):
            raise GpuyardError("another instance is in its place", "See `gpuyard partition list`.")
        name = os.urandom(8).hex()
        record = PartitionRecord(
            name=name, boot_id=boot_id(), card_id=card_id, place=place, made_for=entry_id
        )
        try:
            number = maker.make_instance(card_id, ctx.partition_records.write(record).place)
        except NotMade:
            ctx.partition_records.remove(record)
            raise
    if not any(map(record.has, card.partitions)):
        record = ctx.partition_records.write(
            replace(record, gpu_instance_id=number, device_id=None)
        )
        maker.fill_instance(card_id, number)
        card = _card(ctx, card_id)
    for partition in filter(record.has, card.partitions):
        if record.device_id is None:
            ctx.partition_records.write(replace(record, device_id=partition.id))
        return partition
    raise GpuyardError("the driver has made it, but does not list it")


def sweep(ctx: NodeContext) -> None:
    """Destroy the partitions whose workloads are gone. What cannot be now is left for later."""
    records = ctx.partition_records.read()
    with suppress(GpuyardError):
        if records and may_partition(ctx.settings, ctx.uid) and _ended(ctx, records):
            with ctx.partition_records.locked():
                clear(ctx, ctx.partition_records.read())


def _ended(ctx: NodeContext, records: Sequence[PartitionRecord]) -> Collection[PartitionRecord]:
    """Return the records whose bookings are gone.

    They were read before the ledger is, so that one of a new booking cannot seem to have none.
    """
    held: set[object] = set()
    for entry in ctx.ledger.read().bookings():
        for grant in entry.grants or ():
            held |= {grant.device_id, (entry.id, grant.card_id, grant.place)}
    return {
        record
        for record in records
        if record.boot_id != boot_id()
        or (
            record.made_for is not None
            and held.isdisjoint({record.device_id, (record.made_for, record.card_id, record.place)})
        )
    }


def clear(ctx: NodeContext, records: Sequence[PartitionRecord]) -> dict[str, GpuyardError]:
    """Destroy the recorded instances, under the lock. Return the failures by the record's name."""
    ended, failures = _ended(ctx, records), {}
    cards = {card.id: card for card in ctx.inventory().devices} if records else {}
    for record in records:
        card = cards.get(record.card_id)
        layout = card.layout if card else None
        is_known = not layout.problem if layout else bool(card and card.health != "unhealthy")
        instance = record.instance_on(card) if card else None
        try:
            if instance and record in ended:
                maker_for(ctx.settings).destroy_instance(record.card_id, instance.gpu_instance_id)
            elif instance or not (is_known or record.boot_id != boot_id()):
                continue
            ctx.partition_records.remove(record)
        except GpuyardError as error:
            failures[record.name] = error
    return failures
