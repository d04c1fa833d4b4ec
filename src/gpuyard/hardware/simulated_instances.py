"""The MIG instances that have been made on a simulated host. As on a card, a reboot ends them."""

import os
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.hardware.snapshots import load_simulated, simulated_folder
from gpuyard.inputs.settings import Settings
from gpuyard.model.devices import Device, Instance, Inventory, Place, Reading, partition_index
from gpuyard.model.errors import GpuyardError
from gpuyard.system.procfs import boot_id
from gpuyard.system.sysfs import read_text


class _Made(Struct, frozen=True):
    boot_id: str
    card_id: str
    instance: Instance
    # Its position among the card's partitions, once it has one.
    slot: int | None = None


def _path(settings: Settings) -> str:
    return f"{simulated_folder(settings)}/ledger/instances.json"


def _read(settings: Settings) -> list[_Made]:
    try:
        found = msgspec.json.decode(read_text(_path(settings)) or "[]", type=list[_Made])
    except msgspec.DecodeError:
        return []
    return [each for each in found if each.boot_id == boot_id()]


def _first_index(inventory: Inventory, card: Device) -> int:
    cards = [each for each in inventory.devices if each.vendor == card.vendor]
    slots = max(len(p.starts) for each in cards if each.layout for p in each.layout.profiles)
    return partition_index(max(each.index for each in cards), cards.index(card), slots, 0)


def read_simulated(settings: Settings) -> Inventory:
    """Return the simulated host, with the instances that have been made on it."""
    inventory = load_simulated(settings.simulate or "")
    if not any(card.layout for card in inventory.devices):
        return inventory
    made = _read(settings)
    cards = (_with_own(inventory, card, made) for card in inventory.devices)
    return replace(inventory, devices=tuple(cards))


def _with_own(inventory: Inventory, card: Device, made: list[_Made]) -> Device:
    if not card.layout:
        return card
    import uuid

    profiles = {each.name: each for each in card.layout.profiles}
    own = [x for x in made if x.card_id == card.id and x.instance.place.profile in profiles]
    partitions = (
        replace(
            card.partition(profiles[each.instance.place.profile]),
            # Like the driver's, it comes back when the same instance is made again.
            id=f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, each.instance.place.id_on(card.id))}",
            index=_first_index(inventory, card) + each.slot,
            gpu_instance_id=each.instance.gpu_instance_id,
            compute_instance_id=0,
            reading=Reading(memory_used_bytes=0, processes=()),
        )
        for each in own
        if each.slot is not None
    )
    instances = (*card.layout.instances, *(each.instance for each in own))
    return replace(
        card,
        partitions=tuple(sorted((*card.partitions, *partitions), key=lambda each: each.index)),
        layout=replace(card.layout, instances=instances),
    )


class SimulatedMaker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def _card(self, card_id: str) -> tuple[Device, int]:
        """Return the card as it is now, and the first index of its partitions."""
        bare = load_simulated(self._settings.simulate or "")
        for card in (card for card in bare.devices if card.id == card_id and card.layout):
            return _with_own(bare, card, _read(self._settings)), _first_index(bare, card)
        raise GpuyardError("the card is not in MIG mode")

    def _others(self, card_id: str, gpu_instance_id: int) -> list[_Made]:
        key = card_id, gpu_instance_id
        return [x for x in _read(self._settings) if (x.card_id, x.instance.gpu_instance_id) != key]

    def _write(self, made: list[_Made]) -> None:
        path = _path(self._settings)
        with open(draft := f"{path}.{os.urandom(4).hex()}", "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(msgspec.json.encode(made))
        os.replace(draft, path)

    def make_instance(self, card_id: str, place: Place) -> int:
        layout = self._card(card_id)[0].layout
        instances = layout.instances if layout else ()
        if any(place.overlaps(each.place) for each in instances):
            raise GpuyardError("another instance is in its place")
        number = next(n for n in count(1) if all(x.gpu_instance_id != n for x in instances))
        made = _Made(boot_id(), card_id, Instance(gpu_instance_id=number, place=place))
        self._write([*_read(self._settings), made])
        return number

    def fill_instance(self, card_id: str, gpu_instance_id: int) -> None:
        card, first_index = self._card(card_id)
        slot = next(n for n in count() if all(x.index != first_index + n for x in card.partitions))
        others = self._others(card_id, gpu_instance_id)
        self._write([x if x in others else replace(x, slot=slot) for x in _read(self._settings)])

    def destroy_instance(self, card_id: str, gpu_instance_id: int) -> None:
        self._write(self._others(card_id, gpu_instance_id))
