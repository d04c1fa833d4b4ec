"""A host as placement sees it: the devices that can be granted, and what is in use on each."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.devices import Device, Inventory, Place
from gpuyard.model.requests import Grant, at_peak
from gpuyard.placement.affinity import Affinity
from gpuyard.placement.compute_units import as_bits
from gpuyard.placement.layouts import planned_partitions


class Sharing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far a cluster's node lets each of its cards be booked."""

    memory_scaling: float = 1
    compute_scaling: float = 1
    most_holders: int | None = None


_PLAIN = Sharing()
# Holds what the earlier containers of the workload that is being placed have been given.
OWN_HOLDER = "its own containers"


class Slot(Struct, frozen=True, kw_only=True):
    """A whole card, a partition, or a partition that could be made."""

    position: int
    device: Device
    card: Device
    label: str
    capacity_bytes: int | None
    # Compute instances of one MIG GPU instance draw on the same memory.
    shares_memory: bool = False
    compute_percent: int = 100
    most_holders: int | None = None
    # Where it would be made.
    place: Place | None = None

    @property
    def is_partition(self) -> bool:
        return self.device is not self.card

    def is_crowded(self, use: "Use") -> bool:
        """Whether others have all its shares. The containers of one workload take one together."""
        most = self.most_holders
        return most is not None and len(set(use.holders) - {OWN_HOLDER}) >= most


class Use(Struct, frozen=True, kw_only=True):
    """What is booked and in use on one device."""

    booked_bytes: int = 0
    booked_compute_percent: int = 0
    booked_unit_bits: int = 0
    # The least that any holder allows. None if there is no holder.
    oversubscription: float | None = None
    booked_whole: bool = False
    holders: tuple[str, ...] = ()
    outside_bytes: int = 0
    outside_holders: tuple[str, ...] = ()
    # Workloads that compute here without a grant. They count as outside work.
    strays: tuple[str, ...] = ()
    # Outside work, as opposed to a desktop, which rules out granting the device whole.
    outside_work: bool = False
    # The waiting workload that the device is being cleared for.
    kept_for: str | None = None
    # Partitions of the same card that are in use. Filled in for scores.
    busy_siblings: int = 0

    @property
    def taken_bytes(self) -> int:
        return self.booked_bytes + self.outside_bytes

    @property
    def idle(self) -> bool:
        return not (self.holders or self.outside_work or self.kept_for)


IDLE = Use()
Uses = Mapping[str, Use]


class Usage(Struct, frozen=True, kw_only=True):
    """What is booked and in use on every device of a host."""

    uses: dict[str, Use] = {}
    # The same once every booking has ended.
    outside: dict[str, Use] = {}
    unseen_bytes: dict[str, int] = {}
    outside_pids: set[int] = set()
    # By device id, the programs that are known to work there without a grant, described.
    intruders: dict[str, list[str]] = {}


class Host:
    def __init__(self, inventory: Inventory, sharing: Sharing = _PLAIN) -> None:
        self.inventory = inventory
        self.slots: list[Slot] = []
        for card in inventory.devices:
            label = inventory.label(card).removesuffix(str(card.index))
            siblings = Counter(partition.gpu_instance_id for partition in card.partitions)
            is_exclusive = card.compute_mode == "exclusive_process"
            offered: list[tuple[Place | None, Device]] = [
                *((None, each) for each in card.partitions if not each.is_temporary),
                *planned_partitions(card),
            ]
            # A partitioned card without partitions stays, so that a refusal can explain it.
            for place, device in offered or [(None, card)]:
                sharers = 1 if device.gpu_instance_id is None else siblings[device.gpu_instance_id]
                size_bytes = device.bookable_bytes
                if size_bytes and device is card:
                    size_bytes = int(size_bytes * sharing.memory_scaling)
                slot = Slot(
                    position=len(self.slots),
                    device=device,
                    card=card,
                    label=f"{label}{device.index}",
                    capacity_bytes=size_bytes and size_bytes // max(sharers, 1),
                    shares_memory=sharers > 1,
                    compute_percent=round(100 * sharing.compute_scaling),
                    most_holders=1 if is_exclusive else sharing.most_holders,
                    place=place,
                )
                self.slots.append(slot)
        self.by_id = {slot.device.id: slot for slot in self.slots}
        # By card id.
        self.planned: dict[str, list[Slot]] = {}
        for slot in (slot for slot in self.slots if slot.place):
            self.planned.setdefault(slot.card.id, []).append(slot)

    def overlapping(self, card_id: str, place: Place) -> list[str]:
        """List the ids of the partitions that cannot be made while this place is taken."""
        slots = self.planned.get(card_id, ())
        return [slot.device.id for slot in slots if slot.place and slot.place.overlaps(place)]

    def with_overlapping(self, device_id: str) -> list[str]:
        slot = self.by_id[device_id]
        return self.overlapping(slot.card.id, slot.place) if slot.place else [device_id]

    def as_if_made(self, grants: Sequence[Grant]) -> Inventory:
        """Return the inventory, with the partitions that these grants would have made."""
        wanted = {grant.device_id for grant in grants}
        cards = []
        for card in self.inventory.devices:
            new = (x.device for x in self.planned.get(card.id, ()) if x.device.id in wanted)
            cards.append(replace(card, partitions=(*card.partitions, *new)))
        return replace(self.inventory, devices=tuple(cards))

    @cached_property
    def affinity(self) -> Affinity:
        return Affinity([slot.card for slot in self.slots], self.inventory.topology)

    def book(self, uses: dict[str, Use], grants: Sequence[Grant], holder: str) -> None:
        for grant in at_peak(grants):
            for device_id, whole in self.affected(grant):
                use = uses.get(device_id, IDLE)
                uses[device_id] = replace(
                    use,
                    booked_bytes=use.booked_bytes + (grant.memory_bytes or 0),
                    booked_compute_percent=use.booked_compute_percent
                    + (grant.compute_percent or 0),
                    booked_unit_bits=use.booked_unit_bits
                    | (as_bits(grant.compute_units) if grant.compute_units else 0),
                    oversubscription=min(use.oversubscription or math.inf, grant.oversubscription),
                    booked_whole=use.booked_whole or whole,
                    holders=(*use.holders, holder),
                )

    def weigh(self, grants: Sequence[Grant]) -> float:
        """Return the grants' size in cards.

        A share or a partition is its part of the memory, or of compute if that is more.
        """
        parts: dict[str, tuple[float, float]] = {}
        sizes = {card.id: card.bookable_bytes for card in self.inventory.devices}
        for grant in at_peak(grants):
            memory, compute = parts.get(grant.card_id, (0, 0))
            size_bytes = sizes.get(grant.card_id)
            memory += (grant.memory_bytes or 0) / size_bytes if size_bytes else 1
            parts[grant.card_id] = memory, compute + (grant.compute_percent or 0) / 100
        return sum(min(max(each), 1) for each in parts.values())

    def affected(self, grant: Grant) -> Iterator[tuple[str, bool]]:
        """Yield the id of each device that a grant takes from, and whether it takes all of it."""
        if grant.place:
            ids = {grant.device_id, *self.overlapping(grant.card_id, grant.place)}
            yield from ((each, True) for each in ids if each in self.by_id)
            return
        if grant.device_id in self.by_id:
            yield grant.device_id, grant.whole
            return
        # The card was repartitioned under a live booking, which may now overlap any part of it.
        for slot in self.slots:
            if slot.card.id == grant.card_id:
                yield slot.device.id, True
