"""What DCMI says of one chip."""

from ctypes import byref, c_int, c_uint, create_string_buffer
from ipaddress import ip_address

from msgspec.structs import replace

from gpuyard.hardware.ascend import dcmi, socs
from gpuyard.hardware.binding import Binding, decode, read_card, with_place_on_bus
from gpuyard.hardware.probe import DriverError
from gpuyard.model.devices import Device, Process, Reading, normalize_pci_address
from gpuyard.model.units import MIB
from gpuyard.system.sysfs import list_names, read_text

_NOT_OFFERED = (None, dcmi.UNSUPPORTED, dcmi.NOT_IN_CONTAINER)
_MINOR_ALARM = 1
_STATES = {
    _MINOR_ALARM: "a minor alarm",
    2: "a major alarm",
    3: "a critical alarm",
    0xFFFFFFFF: "that the device is gone",
}
# The call is not told the buffer's size. The driver has written at most 32, and later 64.
_MOST_PROCESSES = 1024


class Chip:
    """A reader of one chip. `address` holds the first arguments of every call about it."""

    def __init__(
        self, library: Binding, interface: dcmi.Interface, address: tuple[int, ...]
    ) -> None:
        self.library, self.interface, self.address = library, interface, address

    def read(self, card: Device) -> Device:
        facts = self._bus, self._identity, self._numbers, self._model, self._near_cpus
        return read_card(card, (*facts, self._memory, self._reading, self._roce, self._health))

    def _bus(self, card: Device) -> Device:
        if not (at := self.library.get(dcmi.PciInfo, self.interface.pci_info, *self.address)):
            return card
        address = normalize_pci_address(f"{at.domain:x}:{at.bus:x}:{at.slot:x}.{at.function}")
        return with_place_on_bus(self.library.probe, replace(card, pci_address=address))

    def _identity(self, card: Device) -> Device:
        library, interface = self.library, self.interface
        die = library.get(dcmi.Die, interface.die, *self.address, interface.unique_die)
        # A second id after a passing failure would let the chip be booked twice.
        if (failure := library.last_failure) and failure.status not in _NOT_OFFERED:
            raise failure
        if die and any(die.words):
            return replace(card, id="NPU-" + "-".join(f"{word:08X}" for word in die.words))
        if card.pci_address is None:
            raise DriverError("the driver gives it neither a die id nor a PCI address")
        # The chips of a board may share an address.
        return replace(card, id=f"NPU-{card.pci_address}-{card.chip_number or 0}")

    def _numbers(self, card: Device) -> Device:
        if self.interface is dcmi.V1:
            physical = self.library.require(c_uint, "get_device_phyid_from_logicid", card.index)
            return replace(card, minor_number=physical.value)
        board, chip = c_uint(), c_uint()
        outputs = byref(board), byref(chip)
        if self.library.ask("get_slot_id_and_chip_id_by_dev_id", *self.address, *outputs):
            card = replace(card, board_number=board.value, chip_number=chip.value)
        # This driver names its nodes after logic ids.
        return replace(card, minor_number=card.index)

    def _model(self, card: Device) -> Device:
        for function in self.interface.chip_info:
            info = self.library.get(dcmi.ChipInfo, function, *self.address)
            if info and (name := decode(info.name)):
                model_number = decode(info.model_number)
                return replace(
                    card,
                    name=name,
                    architecture=socs.soc_name(name, model_number),
                    variant=socs.cann_variant(name, model_number),
                    cores=info.ai_cores or None,
                )
        return card

    def _near_cpus(self, card: Device) -> Device:
        """Add the nearest CPUs and NUMA node of a chip that is not on the PCI bus."""
        text = create_string_buffer(4096)
        outputs = text, byref(c_int(len(text)))
        if card.cpus or not self.library.ask(self.interface.cpus, *self.address, *outputs):
            return card
        cpus, folder = decode(text.raw), f"{self.library.probe.root}/sys/devices/system/node"
        for name in list_names(folder) if cpus and card.numa_node is None else ():
            if name[4:].isdecimal() and read_text(f"{folder}/{name}/cpulist") == cpus:
                card = replace(card, numa_node=int(name[4:]))
        return replace(card, cpus=cpus)

    def _memory(self, card: Device) -> Device:
        library, address = self.library, self.address
        if (hbm := library.get(dcmi.Hbm, "get_device_hbm_info", *address)) and hbm.total_mib:
            kind, total_mib, used_mib = "HBM", hbm.total_mib, hbm.used_mib
        elif library.last_failure and library.last_failure.status not in _NOT_OFFERED:
            return card  # A 910 has DDR too, which must not pass for its HBM.
        elif ddr := library.get(dcmi.Ddr, "get_device_memory_info_v3", *address):
            kind, total_mib, used_mib = "DDR", ddr.total_mib, ddr.total_mib - ddr.available_mib
        elif old := library.get(dcmi.OldDdr, "get_device_memory_info_v2", *address):
            kind, total_mib = "DDR", old.total_mib
            used_mib = total_mib * old.used_percent // 100
        else:
            return card
        reading = Reading(memory_used_bytes=used_mib * MIB)
        return replace(card, memory_kind=kind, memory_bytes=total_mib * MIB, reading=reading)

    def _reading(self, card: Device) -> Device:
        number, address = self.library.number, self.address
        deciwatts = number("get_device_power_info", *address, kind=c_int)
        memory = dcmi.DDR if card.memory_kind == "DDR" else dcmi.HBM
        ecc = self.library.get(dcmi.Ecc, "get_device_ecc_info", *address, memory)
        reading = replace(
            card.reading,
            utilization_percent=number("get_device_utilization_rate", *address, dcmi.AI_CORE_RATE),
            temperature_celsius=number("get_device_temperature", *address, kind=c_int),
            power_watts=None if deciwatts is None else deciwatts / 10,
            uncorrected_ecc_errors=ecc.uncorrected if ecc and ecc.is_enabled else None,
            processes=self._processes(),
        )
        return replace(card, reading=reading)

    def _processes(self) -> tuple[Process, ...] | None:
        found = (dcmi.ProcessMemory * _MOST_PROCESSES)()
        total = self.library.number(self.interface.processes, *self.address, found)
        if total is None or total > len(found):
            return None
        return tuple(self.library.probe.process(x.pid, x.memory_bytes) for x in found[:total])

    def _roce(self, card: Device) -> Device:
        port, addresses, gateways = (*self.address, dcmi.ROCE_PORT, 0), [], []
        for family, size in ((dcmi.IPV4, 4), (dcmi.IPV6, 16)):
            own, mask, gateway = (dcmi.IpAddress(family=family) for _ in range(3))
            is_set = self.library.ask("get_device_ip", *port, byref(own), byref(mask))
            if not is_set or own.family != family or not any(own.octets[:size]):
                continue
            # In place of a mask, IPv6 has its prefix length in the first byte.
            length = mask.octets[0] if size > 4 else sum(map(int.bit_count, mask.octets[:size]))
            addresses.append(f"{ip_address(bytes(own.octets[:size]))}/{length}")
            is_set = self.library.ask("get_device_gateway", *port, byref(gateway))
            if is_set and gateway.family == family and any(gateway.octets[:size]):
                gateways.append(str(ip_address(bytes(gateway.octets[:size]))))
        return replace(card, roce_addresses=tuple(addresses), roce_gateways=tuple(gateways))

    def _health(self, card: Device) -> Device:
        if errors := card.reading.uncorrected_ecc_errors:
            raise DriverError(f"{errors} uncorrected ECC errors")
        state = self.library.number("get_device_health", *self.address)
        if failure := self.library.last_failure:
            if failure.status in (dcmi.NOT_READY, dcmi.UPGRADING):
                raise failure
            return replace(card, health_reason=str(failure))
        if not state:
            return replace(card, health="healthy")
        reason = f"the driver reports {_STATES.get(state, f'health state {state}')}{self._codes()}"
        if state not in _STATES:
            return replace(card, health_reason=reason)
        # npu-smi's "Warning": the chip goes on working.
        is_usable = state == _MINOR_ALARM
        return replace(card, health="healthy" if is_usable else "unhealthy", health_reason=reason)

    def _codes(self) -> str:
        codes, total = (c_uint * 128)(), c_uint()
        outputs = byref(total), codes, len(codes)
        is_listed = self.library.ask(self.interface.error_codes, *self.address, *outputs)
        shown = [f"{code:#x}" for code in codes[: min(total.value, 4)] if is_listed and code]
        return f" ({', '.join(shown)})" if shown else ""
