"""What CNDev says of one card."""

from collections import Counter
from ctypes import Structure, byref, c_char_p, c_int, c_uint
from typing import TypeVar

from msgspec.structs import replace

from gpuyard.hardware.binding import Binding, decode, read_card, with_place_on_bus
from gpuyard.hardware.cambricon import cndev
from gpuyard.hardware.probe import SEE_KERNEL_LOG, DriverError
from gpuyard.model.devices import Device, Process, Reading, normalize_pci_address
from gpuyard.model.units import MIB

_MOST_PROCESSES = 1 << 16
_MOST_PORTS = 256
_Answer = TypeVar("_Answer", bound=Structure)


def _blank(kind: type[_Answer]) -> _Answer:
    return kind(version=cndev.API_VERSION) if hasattr(kind, "version") else kind()


def _id_of(uuid: bytes) -> str | None:
    """Return a card's id as Cambricon's own tools write it."""
    text = decode(uuid)
    return text and f"MLU-{text}"


class Card:
    def __init__(self, library: Binding) -> None:
        self._library = library
        self.handle = c_int()
        self.is_identified = False

    def get(self, kind: type[_Answer], function: str, *arguments: object) -> _Answer | None:
        """Make a query, and return None if it fails. CNDev takes the output before the device."""
        output = _blank(kind)
        is_filled = self._library.ask(function, byref(output), self.handle, *arguments)
        return output if is_filled else None

    def number(self, function: str, *arguments: object) -> int | None:
        found = self.get(cndev.Number, function, *arguments)
        return int(found.value) if found and found.value >= 0 else None

    def read(self, card: Device) -> Device:
        return read_card(card, (self._identity, self._bus, self._model, self._usage, self._health))

    def _identity(self, card: Device) -> Device:
        library, uuid = self._library, _blank(cndev.Uuid)
        library.call("GetDeviceHandleByIndex", card.index, byref(self.handle))
        library.call("GetUUID", byref(uuid), self.handle)
        if not (card_id := _id_of(uuid.text)):
            raise DriverError("the driver gives it no UUID")
        self.is_identified = True
        return replace(card, id=card_id, selector=str(card.index))

    def _bus(self, card: Device) -> Device:
        library, minor = self._library, c_uint(card.index)
        # Without this call, nodes go by index. After any other failure that could be another's.
        library.ask("DeviceGetMinorNumber", byref(minor), self.handle)
        if (failure := library.last_failure) and failure.status not in (None, cndev.UNSUPPORTED):
            raise failure
        card = replace(card, minor_number=minor.value)
        if at := self.get(cndev.PciInfo, "GetPCIeInfoV2"):
            address = f"{at.domain:x}:{at.bus:x}:{at.slot:x}.{at.function}"
            card = replace(card, pci_address=normalize_pci_address(address))
        card = replace(card, numa_node=self.number("GetNUMANodeIdByDevId"))
        return with_place_on_bus(library.probe, card)

    def _model(self, card: Device) -> Device:
        library, major, minor = self._library, c_uint(), c_uint()
        if library.exports("GetCardNameStringByDevId"):
            name = library.result("GetCardNameStringByDevId", self.handle, returns=c_char_p)
            card = replace(card, name=decode((name or b"")[:128]) or card.name)
        if library.ask("GetComputeCapability", byref(major), byref(minor), self.handle):
            card = replace(card, compute_capability=f"{major.value}.{minor.value}")
        if driver := self.get(cndev.Versions, "GetVersionInfo"):
            card = replace(card, driver_version=f"{driver.major}.{driver.minor}.{driver.build}")
        return replace(card, cores=self.number("GetCoreCount") or None)

    def _usage(self, card: Device) -> Device:
        memory = self.get(cndev.Memory, "GetMemoryUsageV2")
        load = self.get(cndev.Utilization, "GetDeviceUtilizationInfo")
        heat = self.get(cndev.Temperature, "GetTemperatureInfo")
        power = self.get(cndev.Power, "GetDevicePowerInfo")
        ecc = self.get(cndev.Ecc, "GetECCInfo")
        # A sensor that the card lacks reads below zero.
        sensors = (heat.chip_celsius, heat.board_celsius) if heat else ()
        return replace(
            card,
            memory_bytes=memory.total_mib * MIB if memory else None,
            power_limit_watts=power.limit_watts if power else None,
            reading=Reading(
                memory_used_bytes=memory.used_mib * MIB if memory else None,
                utilization_percent=load.percent if load else None,
                temperature_celsius=next((each for each in sensors if each >= 0), None),
                power_watts=power.watts if power else None,
                uncorrected_ecc_errors=ecc.uncorrected if ecc else None,
                processes=self._processes(),
            ),
        )

    def _processes(self) -> tuple[Process, ...] | None:
        library, room = self._library, 64
        while room <= _MOST_PROCESSES:
            found, total = (cndev.ProcessMemory * room)(), c_uint(room)
            found[0].version = cndev.API_VERSION
            library.ask("GetProcessInfo", byref(total), found, self.handle)
            if (failure := library.last_failure) and failure.status == cndev.NO_ROOM:
                room = 2 * max(room, total.value)
            elif failure or total.value > room:
                break
            else:
                listed = found[: total.value]
                return tuple(library.probe.process(x.pid, x.memory_kib << 10) for x in listed)
        return None

    def _health(self, card: Device) -> Device:
        if self.number("GetComputeMode") == cndev.COMPUTE_PROHIBITED:
            raise DriverError("its compute mode is prohibited")
        report = self.get(cndev.HealthReport, "GetCardHealthStateV2")
        state = report or self.get(cndev.Health, "GetCardHealthState")
        if state is None:
            return replace(card, health_reason=str(self._library.last_failure))
        if state.is_healthy:
            return replace(card, health="healthy")
        incidents = report.incidents[: report.incident_count] if report else []
        incidents.sort(key=lambda each: each.severity != cndev.INCIDENT_FAILURE)
        messages = list(filter(None, (decode(each.message) for each in incidents)))
        detail = f": {'; '.join(messages[:3])}" if messages else f"; {SEE_KERNEL_LOG}"
        raise DriverError(f"the driver reports a fault{detail}")

    def far_ends(self) -> Counter[str | None]:
        """Count the MLU-Links that are up, by the id of the card where they end."""
        ends: Counter[str | None] = Counter()
        if not self._library.exports("GetMLULinkPortNumber"):
            return ends
        ports = self._library.result("GetMLULinkPortNumber", self.handle)
        for port in range(ports if ports <= _MOST_PORTS else 0):
            status = self.get(cndev.LinkStatus, "GetMLULinkStatusV2", port)
            is_up = status and status.state != cndev.LINK_DOWN
            if is_up and (end := self.get(cndev.FarEnd, "GetMLULinkRemoteInfo", port)):
                ends[_id_of(end.uuid)] += 1
        return ends
