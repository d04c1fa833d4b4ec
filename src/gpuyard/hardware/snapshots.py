"""Snapshots of a host, and the simulated hosts that `--simulate` takes."""

import os
import zlib

import msgspec
from msgspec.structs import asdict

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.settings import Settings
from gpuyard.model.checks import check_integer
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, InvalidInput, quote, suggest

# Version 2 only added fields, so version 1 reads as it is.
SNAPSHOT_VERSION = 2


class Snapshot(Inventory, frozen=True, kw_only=True):
    version: int

    def __post_init__(self) -> None:
        if not 1 <= self.version <= SNAPSHOT_VERSION:
            remedy = f"Write version {SNAPSHOT_VERSION}."
            raise InvalidField("version", f"{self.version} is unknown", remedy)
        seen: set[str] = set()
        for at, card in enumerate(self.devices):
            for device in (card, *card.partitions):
                if device.id in seen or not device.id.isprintable() or "," in device.id:
                    raise InvalidField(
                        f"devices[{at}].id",
                        f"{quote(device.id)} is repeated or cannot be an id",
                        "Give each device a plain id of its own.",
                    )
                seen.add(device.id)
                numbers = {
                    "index": (device.index, 0),
                    "memory_bytes": (device.memory_bytes, 1),
                    "reserved_bytes": (device.reserved_bytes, 0),
                    "memory_bytes less reserved_bytes": (device.bookable_bytes, 1),
                    "reading.memory_used_bytes": (device.reading.memory_used_bytes, 0),
                }
                for field, (number, lowest) in numbers.items():
                    if number is not None:
                        check_integer(number, f"devices[{at}].{field}", lowest, 1 << 60)


def snapshot_document(inventory: Inventory) -> dict[str, object]:
    return {"version": SNAPSHOT_VERSION, **asdict(inventory)}


def resolve_simulated(name_or_path: str) -> str:
    """Return a built-in host's name, or the real path of a snapshot."""
    if name_or_path in BUILTIN_HOSTS:
        return name_or_path
    if not os.path.exists(name_or_path):
        raise InvalidInput(
            f"{quote(name_or_path)} is neither a built-in simulated host nor a file",
            suggest(name_or_path, BUILTIN_HOSTS),
        )
    return os.path.realpath(name_or_path)


def simulated_folder(settings: Settings) -> str:
    """Return the folder that keeps this simulated host's state apart from the others'."""
    resolved = resolve_simulated(settings.simulate or "")
    key = resolved if resolved in BUILTIN_HOSTS else f"file-{zlib.crc32(os.fsencode(resolved)):08x}"
    return f"{settings.state_root()}/simulated/{key}"


def load_simulated(name_or_path: str) -> Inventory:
    if build := BUILTIN_HOSTS.get(resolve_simulated(name_or_path)):
        return build()
    snapshot = _read_snapshot(name_or_path)
    return Inventory(
        simulated=True,
        vendors=snapshot.vendors,
        devices=snapshot.devices,
        topology=snapshot.topology,
    )


def _read_snapshot(path: str) -> Snapshot:
    from gpuyard.inputs.text import read_file

    text = read_file(path)
    try:
        return msgspec.json.decode(text, type=Snapshot)
    except (msgspec.DecodeError, RecursionError):
        # Slower, but it takes YAML too and says where a mistake is.
        from gpuyard.inputs import schema, yaml_reader

        root = yaml_reader.parse(text, path)
        with schema.locating(root, path):
            schema.check_version(root, SNAPSHOT_VERSION)
            return schema.build(Snapshot, root)
