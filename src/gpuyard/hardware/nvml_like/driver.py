"""How one vendor's library differs from the next, and the library loaded accordingly."""

import ctypes
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct

from gpuyard.hardware.binding import Binding, decode
from gpuyard.hardware.nvml_like import abi
from gpuyard.hardware.probe import Probe
from gpuyard.model.devices import Fabric, normalize_pci_address

Handle = ctypes.c_void_p
# By the index of each card that answers.
Handles = Mapping[int, Handle]


class Checkup(Struct, frozen=True):
    """A card's health as its driver reports it.

    `failure` is why the driver could not tell, if it should have been able to.
    """

    fault: str = ""
    uncorrected_errors: int | None = None
    failure: str = ""


class Api(Struct, frozen=True, kw_only=True):
    prefix: str
    # Of the calls that the vendor has added, where that is another one.
    own_prefix: str | None = None
    # What stands for "Cuda" in the names of calls.
    runtime_word: str
    # Libraries that it needs, which may lie beside it where the loader does not look.
    loads_first: tuple[str, ...] = ()
    # By the suffix of the call, newest first: a record with `pid` and `used_bytes`.
    process_records: dict[str, type[ctypes.Structure]]
    # What DeviceGetTemperatureV takes, where there is such a call.
    temperature_record: type[ctypes.Structure] | None = None
    # Some of its drivers give watts in place of milliwatts.
    may_give_watts: bool = False
    check: Callable[["Driver", Handle], Checkup]
    # Its own call for a chip's place on a board that has several.
    chip_position_call: str | None = None
    # The fabric, and what stands for "NvLink" in the names of calls.
    fabric: tuple[Fabric, str] | None = None
    has_mig: bool = False
    # Where nodes are not named by minor number: what their names start with. The number that
    # follows becomes the card's `board_number`.
    numbered_nodes: str | None = None


class Driver(Binding):
    def __init__(self, probe: Probe, api: Api) -> None:
        for name in api.loads_first:
            probe.begin(f"loading {name}")
            # If it is needed and missing, the library's own error says so.
            with suppress(OSError):
                path = os.path.join(os.path.dirname(probe.library_path), name)
                ctypes.CDLL(path, mode=ctypes.RTLD_LOCAL)
        fatal = abi.LOST, abi.RESET_REQUIRED
        super().__init__(probe, api.prefix, errors=abi.ERRORS, fatal=fatal)
        self.api = api
        self.own = Binding(probe, api.own_prefix or api.prefix, errors=abi.ERRORS, fatal=fatal)

    def newest(self, function: str) -> str:
        """Name the newest version of a call whose versions take the same arguments."""
        return next(filter(self.exports, (f"{function}_v3", f"{function}_v2")), function)

    def words(self, function: str, *arguments: object) -> str | None:
        return self.text(function, *arguments, size=abi.TEXT_BYTES)

    def pci_address(self, function: str, *arguments: object) -> str | None:
        info = self.get(abi.PciInfo, self.newest(function), *arguments)
        return normalize_pci_address(decode(info.address) or "") if info else None


def unexpected_failure(binding: Binding) -> str:
    """Describe the latest query's failure, unless the card or library merely lacks that call."""
    failure = binding.last_failure
    return str(failure) if failure and failure.status not in (None, abi.NOT_SUPPORTED) else ""
