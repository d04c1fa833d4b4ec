"""What a check is given, and what it gives."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from gpuyard.hardware.vendors import Vendor, Vendors
from gpuyard.inputs.settings import Settings
from gpuyard.model.devices import Device, Inventory

# "unchecked" should have been checked and could not be; "skipped" does not apply here.
Status = Literal["ok", "skipped", "warning", "unchecked", "problem"]
SIMULATED = "the host is simulated"


class Finding(Struct, frozen=True):
    check: str
    status: Status
    message: str
    remedy: str = ""
    vendor: str | None = None

    @property
    def passes(self) -> bool:
        return self.status not in ("unchecked", "problem")


Findings = Iterator[Finding]


class Host(Struct, frozen=True, kw_only=True):
    settings: Settings
    inventory: Inventory
    vendors: Vendors
    # The kubelet's folder of device plugins, if it is not the usual one.
    plugin_folder: str | None = None

    @property
    def root(self) -> str:
        return (self.settings.sysroot or "").rstrip("/")

    def present(self) -> Iterator[tuple[Vendor, list[Device]]]:
        """Yield each vendor with its cards. One whose driver is broken comes with none."""
        broken = {each.vendor for each in self.inventory.vendors if each.state == "broken"}
        for name, vendor in self.vendors.items():
            cards = [card for card in self.inventory.devices if card.vendor == name]
            if cards or name in broken:
                yield vendor, cards


def without_driver(check: str, vendor: Vendor) -> Finding:
    return Finding(
        check, "unchecked", "its driver lists no card", "Mend the driver first.", vendor.name
    )


def some_of(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
