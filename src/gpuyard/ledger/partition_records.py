"""Which MIG instances gpuyard made: a file for each, written before the instance is.

Every member can write here, so a record is believed only if the file's owner could have destroyed
the instance without it. One that is lost or not believed leaves its instance alone.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.hardware.partitioning import may_partition
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.entries import Token
from gpuyard.ledger.folder import StateFolder, read_sealed, write_sealed
from gpuyard.model.devices import Device, Instance, Inventory, Place, normalize_pci_address
from gpuyard.model.errors import StateError
from gpuyard.system.failures import state_errors
from gpuyard.system.procfs import boot_id
from gpuyard.system.sysfs import list_names

RECORD_VERSION = 1
_FOLDER = "ledger/partitions"
_LOCK_SECONDS = 30


class PartitionRecord(Struct, frozen=True, kw_only=True):
    version: int = RECORD_VERSION
    name: Token
    # Instance ids and UUIDs are given out again after a reboot.
    boot_id: str
    card_id: str
    place: Place
    # The entry that it goes with. None keeps it until it is deleted.
    made_for: str | None
    # Each is filled in as soon as it exists.
    gpu_instance_id: int | None = None
    device_id: str | None = None

    def instance_on(self, card: Device) -> Instance | None:
        """Return the instance, unless it is gone or another has taken its place."""
        is_here = card.id == self.card_id and self.boot_id == boot_id()
        for found in card.layout.instances if card.layout and is_here else ():
            if found.place == self.place and self.gpu_instance_id in (None, found.gpu_instance_id):
                inside = [x for x in card.partitions if x.gpu_instance_id == found.gpu_instance_id]
                return found if all(map(self.has, inside)) and len(inside) < 2 else None
        return None

    def has(self, partition: Device) -> bool:
        """Whether the partition is in this instance. None is made before its id is written down."""
        return (
            self.gpu_instance_id is not None
            and (partition.gpu_instance_id, partition.profile)
            == (self.gpu_instance_id, self.place.profile)
            and self.device_id in (None, partition.id)
        )


class PartitionRecords:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, StateFolder(settings)
        self._path = f"{self._folder.path}/{_FOLDER}"

    def read(self) -> list[PartitionRecord]:
        return list(filter(None, map(self._believed, list_names(self._path))))

    def _believed(self, name: str) -> PartitionRecord | None:
        data = read_sealed(f"{self._path}/{name}", lambda uid: may_partition(self._settings, uid))
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            record = msgspec.json.decode(data, type=PartitionRecord)
            return record if (record.name, record.version) == (name, RECORD_VERSION) else None
        return None

    def write(self, record: PartitionRecord) -> PartitionRecord:
        with state_errors(self._path):
            write_sealed(f"{self._path}/{record.name}", msgspec.json.encode(record))
        return record

    def remove(self, record: PartitionRecord) -> None:
        with state_errors(self._path), suppress(FileNotFoundError):
            os.unlink(f"{self._path}/{record.name}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock for making and destroying.

        It is not the ledger's, since drivers are slow.
        """
        with state_errors(self._path):
            fd = os.open(self._folder.make_folder(_FOLDER), os.O_RDONLY | os.O_DIRECTORY)
            try:
                deadline = time.monotonic() + _LOCK_SECONDS
                while not _take(fd):
                    if time.monotonic() > deadline:
                        raise StateError(
                            f"{self._path} has been locked for {_LOCK_SECONDS} s",
                            "Find the process that holds it with `lslocks`, and resume or end it.",
                        )
                    time.sleep(0.01)
                yield
            finally:
                os.close(fd)

    def shown_on(self, look: Callable[[], Inventory]) -> Inventory:
        """Read the host through `look`, and mark its handed-over cards and temporary instances."""
        # On both sides of it, for the instances that come or go meanwhile.
        before, inventory = self.read(), look()
        if not any(card.layout for card in inventory.devices):
            return inventory
        records = {each.name: each for each in (*before, *self.read())}.values()
        temporary = [x for x in records if x.made_for is not None and x.boot_id == boot_id()]
        cards = (_shown(card, temporary, self._settings) for card in inventory.devices)
        return replace(inventory, devices=tuple(cards))


def _take(fd: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _shown(card: Device, records: Sequence[PartitionRecord], settings: Settings) -> Device:
    if not card.layout:
        return card
    records = [record for record in records if record.card_id == card.id]
    ours = [record.instance_on(card) for record in records]
    instances = (replace(each, is_temporary=each in ours) for each in card.layout.instances)
    partitions = (replace(x, is_temporary=any(m.has(x) for m in records)) for x in card.partitions)
    names = {
        "all",
        card.id.lower(),
        str(card.index),
        f"{card.vendor}:{card.index}",
        card.pci_address,
    }
    words = (normalize_pci_address(each) or each.lower() for each in settings.partition_devices)
    layout = replace(
        card.layout, instances=tuple(instances), is_handed_over=not names.isdisjoint(words)
    )
    return replace(card, partitions=tuple(partitions), layout=layout)
