"""Cards that the administrator has taken out of service: a file for each.

To everything above, such a card is unhealthy with that reason. So nothing new is placed on it,
whoever needs it waits, and what runs on it is left alone.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.inputs.rules import is_administrator
from gpuyard.ledger.folder import StateFolder, read_sealed, write_sealed
from gpuyard.model.devices import CORDONED, Device, Inventory
from gpuyard.model.errors import GpuyardError
from gpuyard.system.failures import state_errors
from gpuyard.system.sysfs import list_names

CORDON_VERSION = 1
_FOLDER = "ledger/cordons"


class Cordon(Struct, frozen=True, kw_only=True):
    version: int = CORDON_VERSION
    card_id: str
    by: str
    reason: str = ""

    def __str__(self) -> str:
        return f"{CORDONED}{self.by}" + f": {self.reason}" * bool(self.reason)


class Cordons:
    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._path = folder, f"{folder.path}/{_FOLDER}"

    def read(self) -> dict[str, Cordon]:
        """Return the cordons by card id."""
        found = {}
        for name in list_names(self._path):
            data = read_sealed(f"{self._path}/{name}", self._may_cordon)
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                cordon = msgspec.json.decode(data, type=Cordon)
                if name == _file_name(cordon.card_id):
                    found[cordon.card_id] = cordon
        return found

    def _may_cordon(self, uid: int) -> bool:
        return is_administrator(uid, self._folder.root)

    def change(self, by_card_id: Mapping[str, Cordon | None]) -> None:
        """Set or lift cordons.

        Call it inside a transaction, so that no booking falls between a look and a cordon.
        """
        with state_errors(self._path):
            if not self._may_cordon(os.geteuid()):
                raise GpuyardError("that is for this server's administrator", "Run it with sudo.")
            self._folder.make_folder(_FOLDER)
            for card_id, cordon in by_card_id.items():
                path = f"{self._path}/{_file_name(card_id)}"
                if cordon:
                    write_sealed(path, msgspec.json.encode(cordon))
                else:
                    with suppress(FileNotFoundError):
                        os.unlink(path)

    def shown_on(self, inventory: Inventory) -> Inventory:
        if not (cordons := self.read()):
            return inventory
        cards = (_closed(x, cordons[x.id]) if x.id in cordons else x for x in inventory.devices)
        return replace(inventory, devices=tuple(cards))


def _file_name(card_id: str) -> str:
    return card_id.encode().hex()[-200:]


def _closed(device: Device, cordon: Cordon) -> Device:
    if device.is_cordoned:
        return device
    fault = f"; also unhealthy: {device.health_reason}" * (device.health == "unhealthy")
    return replace(
        device,
        health="unhealthy",
        health_reason=f"{cordon}{fault}",
        partitions=tuple(_closed(each, cordon) for each in device.partitions),
    )
