"""Whole cards and their slots, which is all that the kubelet knows of a node."""

import re
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from gpuyard.cluster.config import Choosing
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import GpuyardError, quote
from gpuyard.model.requests import Request
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host, Slot, Use, Uses
from gpuyard.placement.refusal import Refusal

_TAKEN = Use(booked_whole=True, holders=("another pod",))


def most_partitions(card: Device) -> int:
    profiles = card.layout.profiles if card.layout and card.layout.is_handed_over else ()
    return max([len(card.partitions), *(len(each.starts) for each in profiles)])


class Cards:
    def __init__(self, inventory: Inventory, split_count: int) -> None:
        self.inventory = inventory
        self._slots = [slot for slot in Host(inventory).slots if slot.is_partition]
        cut = {slot.card.id for slot in self._slots}
        plain = (
            replace(card, partitions=(), partition_mode=None, layout=None)
            if card.id in cut
            else card
            for card in inventory.devices
        )
        self.host = Host(replace(inventory, devices=tuple(plain)))
        self.by_slot_id: dict[str, Device] = {}
        for card in (card for card in inventory.devices if card.vendor in VENDORS):
            pattern = VENDORS[card.vendor].resources.slot_id
            count = split_count if split_count == 1 else max(split_count, most_partitions(card))
            for slot in range(count):
                name = pattern.format(
                    id=card.id, pci_address=card.pci_address or card.id, slot=slot
                )
                self.by_slot_id[name] = card

    def named_by(self, ids: Iterable[str]) -> list[str]:
        """List the distinct cards that these ids name.

        Other plugins' ids are a card's id or address, and a suffix.
        """
        found = []
        for each in sorted(ids):
            stems = {each, re.sub(r"(-|#|::)\d+$", "", each)}
            found += [c.id for c in self.inventory.devices if stems & {c.id, c.pci_address}]
        return list(dict.fromkeys(found))

    def given_by_another(self, ids: Collection[str], nodes: Collection[str]) -> list[Slot]:
        """List the devices that another plugin gave: partitions if it named any, or else cards.

        NVIDIA's names an instance by its id. Only the device nodes tell which of AMD's are meant.
        """
        stems = {each.partition("::")[0] for each in ids}
        parts = [x for x in self._slots if x.device.id in stems or x.device.render_node in nodes]
        return parts or [self.host.by_id[card_id] for card_id in self.named_by(ids)]

    def uses(self, by_device: Uses) -> dict[str, Use]:
        """Return each card's use. A card is in use if any partition of it is."""
        own = {card.id: use for card in self.inventory.devices if (use := by_device.get(card.id))}
        return own | {
            slot.card.id: use
            for slot in self._slots
            if (use := by_device.get(slot.device.id)) and not use.idle
        }

    def _place(
        self,
        vendor: str,
        count: int,
        required: Sequence[str],
        busy: Collection[str],
        choosing: Choosing,
    ) -> list[str] | Refusal:
        request = Request(
            vendor=vendor,
            count=count,
            include_ids=tuple(required),
            steps=choosing.steps,
            strict=choosing.strict,
        )
        placed = place(self.host, {each: _TAKEN for each in busy if each not in required}, request)
        return placed if isinstance(placed, Refusal) else [grant.device_id for grant in placed]

    def check_strict(self, vendor: str, ids: Sequence[str], choosing: Choosing) -> None:
        """Refuse ids that break strict placement.

        The kubelet asks for no preference when it has only one answer.
        """
        own = self.named_by(each for each in ids if each in self.by_slot_id)
        others = self.host.by_id.keys() - own
        if isinstance(found := self._place(vendor, len(own), (), others, choosing), Refusal):
            raise GpuyardError(f"{', '.join(sorted(ids))} cannot be given: {found.describe()}")

    def prefer(
        self,
        vendor: str,
        available: Collection[str],
        must_include: Sequence[str],
        size: int,
        *,
        granted: Sequence[str],
        busy: Collection[str],
        choosing: Choosing,
    ) -> list[str]:
        """Choose a slot of each granted card, or without a grant, of the best idle cards."""
        chosen = list(dict.fromkeys(must_include))
        for at, each in enumerate(chosen):
            if each not in self.by_slot_id or self.by_slot_id[each].vendor != vendor:
                raise GpuyardError(f"must include {quote(each)}, which is no device of this plugin")
            if at >= size:
                raise GpuyardError(f"must include {quote(each)}, but only {size} are asked for")
        free: dict[str, list[str]] = {}
        partly_taken = set(busy)
        for name, card in self.by_slot_id.items():
            if name in available and name not in chosen and card.vendor == vendor:
                free.setdefault(card.id, []).append(name)
            elif name not in chosen:
                partly_taken.add(card.id)
        required, wanted = self.named_by(chosen), list(granted)
        if not granted and len(chosen) < size:
            count = len(required) + size - len(chosen)
            placed = self._place(vendor, count, required, partly_taken, choosing)
            if isinstance(placed, Refusal) and choosing.strict and placed.awaits_closer:
                raise GpuyardError(f"no {size} devices can be given: {placed.describe()}")
            wanted = [] if isinstance(placed, Refusal) else placed
        # Whatever is still lacking comes from different cards, as far as there are any.
        turns = [
            (at + (card_id in required), card_id not in wanted, card_id in partly_taken, name)
            for card_id, names in free.items()
            for at, name in enumerate(names)
        ]
        return [*chosen, *(name for *_, name in sorted(turns))][:size]
