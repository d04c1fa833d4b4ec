"""What every detector that binds a C library shares."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.hardware.probe import DriverError, Probe
from gpuyard.model.devices import Device
from gpuyard.system.sysfs import read_text

MOST_DEVICES = 1024
Output = TypeVar("Output", bound="ctypes._CData")
Step = Callable[[Device], Device]


class CallFailed(DriverError):
    """A failed call into a library. `status` is None for a function that the library lacks."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Binding:
    """A privately loaded library whose functions, named without `prefix`, give 0 for success.

    After a status in `fatal` the card is gone. Any other costs one value.
    """

    def __init__(
        self,
        probe: Probe,
        prefix: str,
        *,
        errors: Mapping[int, str],
        fatal: Collection[int] = (),
        path: str | None = None,
    ) -> None:
        self.probe, self._prefix, self._errors, self._fatal = probe, prefix, errors, fatal
        self._path = path or probe.library_path
        probe.begin(f"loading {self._path}")
        try:
            self._library = ctypes.CDLL(self._path, mode=ctypes.RTLD_LOCAL)
        except OSError as error:
            raise DriverError(f"{self._path} does not load: {error}") from None
        # Why the latest `ask`, `get` or `text` gave nothing.
        self.last_failure: CallFailed | None = None

    def exports(self, function: str) -> bool:
        return hasattr(self._library, self._prefix + function)

    def result(self, function: str, *arguments: object, returns: Any = ctypes.c_int) -> Any:
        """Call one of the few functions that return a value in place of a status."""
        name = self._prefix + function
        self.probe.begin(name)
        if not self.exports(function):
            raise CallFailed(f"{self._path} is too old: it has no {name}", None)
        entry_point = getattr(self._library, name)
        entry_point.restype = returns
        return entry_point(*arguments)

    def call(self, function: str, *arguments: object) -> None:
        if status := self.result(function, *arguments):
            meaning = self._errors.get(status, "error")
            raise CallFailed(f"{self._prefix}{function} failed: {meaning} ({status})", status)

    def ask(self, function: str, *arguments: object) -> bool:
        """Whether it succeeded. A lost card still raises."""
        self.last_failure = None
        try:
            self.call(function, *arguments)
        except CallFailed as failure:
            if failure.status in self._fatal:
                raise
            self.last_failure = failure
        return self.last_failure is None

    def require(self, kind: type[Output], function: str, *arguments: object) -> Output:
        """Call a function, and return what it writes to its last argument. A failure raises."""
        self.call(function, *arguments, ctypes.byref(output := kind()))
        return output

    def get(self, kind: type[Output], function: str, *arguments: object) -> Output | None:
        return output if self.ask(function, *arguments, ctypes.byref(output := kind())) else None

    def get_vital(
        self, kind: type[Output], function: str, *arguments: object, unsupported: int
    ) -> Output | None:
        """Make a query that every working card answers, and raise if it fails.

        This finds a lost card where the driver has no status for one.
        """
        output = self.get(kind, function, *arguments)
        if self.last_failure and self.last_failure.status not in (None, unsupported):
            raise self.last_failure
        return output

    def number(self, function: str, *arguments: object, kind: Any = ctypes.c_uint) -> int | None:
        output = self.get(kind, function, *arguments)
        return None if output is None else int(output.value)

    def text(self, function: str, *arguments: object, size: int) -> str | None:
        """Return the text from a function whose last arguments are a buffer and its size."""
        buffer = ctypes.create_string_buffer(size)
        is_filled = self.ask(function, *arguments, buffer, ctypes.c_size_t(size))
        return decode(buffer.raw) if is_filled else None


def decode(field: bytes) -> str | None:
    """Decode a C string up to its NUL, or to its end if it has none."""
    return field.partition(b"\0")[0].decode(errors="replace").strip() or None


def checked_count(count: int, what: str = "devices", most: int = MOST_DEVICES) -> int:
    if not 0 <= count <= most:
        raise DriverError(f"the driver reports an impossible number of {what}, {count}")
    return count


def blank_card(probe: Probe, index: int) -> Device:
    name, title = probe.vendor.name, probe.vendor.title
    return Device(id=f"{name}-unreadable-{index}", vendor=name, index=index, name=f"{title} device")


def read_card(card: Device, steps: Iterable[Step]) -> Device:
    """Apply each step to the card.

    One that fails makes it unhealthy, with what was found so far.
    """
    try:
        for step in steps:
            card = step(card)
    except DriverError as error:
        return replace(card, health="unhealthy", health_reason=str(error))
    return card


def with_place_on_bus(probe: Probe, card: Device) -> Device:
    """Add the NUMA node and CPUs from sysfs, where the library has not given them."""
    if card.pci_address is None:
        return card
    folder = pci.device_folder(probe.root, card.pci_address)
    return replace(
        card,
        numa_node=pci.numa_node(folder) if card.numa_node is None else card.numa_node,
        cpus=card.cpus or read_text(f"{folder}/local_cpulist") or None,
    )


def with_ecc_verdict(card: Device, uncorrected_errors: int | None) -> Device:
    """Set a card's health by its ECC errors. It is the last step, if no other found a fault."""
    card = replace(card, reading=replace(card.reading, uncorrected_ecc_errors=uncorrected_errors))
    if uncorrected_errors:
        reason = f"{uncorrected_errors} uncorrected ECC errors"
        return replace(card, health="unhealthy", health_reason=reason)
    if uncorrected_errors is None and card.memory_bytes is None:
        return replace(card, health_reason="the driver gives no readings")
    return replace(card, health="healthy")


def scaled(value: int | None, divisor: int) -> float | None:
    return None if value is None else value / divisor


def set_bits(words: Iterable[int], word_bits: int = 64) -> list[int]:
    """List the numbers whose bits are set in an affinity mask."""
    return [
        at * word_bits + bit
        for at, word in enumerate(words)
        if word
        for bit in range(word_bits)
        if word >> bit & 1
    ]
