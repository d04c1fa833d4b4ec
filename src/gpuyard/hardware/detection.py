"""Detection of every vendor's devices. A detector that fails or hangs costs that vendor alone."""

import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from time import monotonic

from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.hardware.libraries import Finder
from gpuyard.hardware.probe import Detection, Probe
from gpuyard.hardware.validate import validated
from gpuyard.hardware.vendors import Vendor, vendors_of
from gpuyard.inputs.settings import PathArgument, Settings, load_settings
from gpuyard.model.devices import Inventory, Topology, VendorState
from gpuyard.system.sysfs import read_int


class _DetectorThread(threading.Thread):
    """A detector's thread, which can be abandoned since a driver call cannot be interrupted."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(name=f"gpuyard-detect-{probe.vendor.name}", daemon=True)
        self.probe = probe
        self.result = Detection("broken", "the detector gave no answer")

    def run(self) -> None:
        # Threads that the driver starts inherit this, and so never take a workload's signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.result = self.probe.run()


# At most one per vendor: polling a hung driver must not pile up threads.
_abandoned: dict[str, _DetectorThread] = {}
# Vendors whose library has got through a look in another process.
_proven: set[str] = set()
_asked: set[str] = set()


def _has_ended(run: _DetectorThread, timeout_seconds: float) -> bool:
    """Wait for a detector while none of its steps is overdue, and return whether it ended."""
    while run.is_alive():
        left_seconds = run.probe.step_began_seconds + timeout_seconds - monotonic()
        if left_seconds <= 0:
            return False
        run.join(left_seconds)
    return True


def _detect_here(probe: Probe, timeout_seconds: float) -> Detection:
    run = _abandoned.get(probe.vendor.name)
    if run is None or _has_ended(run, timeout_seconds):
        run = _DetectorThread(probe)
        run.start()
        if _has_ended(run, timeout_seconds):
            return run.result
    _abandoned[probe.vendor.name] = run
    return run.probe.timed_out(timeout_seconds)


def _detect_vendor(probe: Probe, finder: Finder, timeout_seconds: float) -> Detection:
    vendor, library = probe.vendor, probe.vendor.library
    if (driver := vendor.kernel_driver) and not os.path.isdir(probe.root + driver[1]):
        return Detection("absent", f"the {driver[0]} driver is not loaded (no {driver[1]})")
    if library is None:
        return _detect_here(probe, timeout_seconds)
    probe.library_path = finder.find(library) or ""
    if library.is_kept_loaded and (vendor.name in _proven or not probe.library_path):
        return _detect_here(probe, timeout_seconds)
    if not probe.library_path:
        missing = f"the {vendor.title} driver is not installed (no {library.names[0]})"
        return Detection("absent", missing)
    from gpuyard.hardware import subprocess_probe

    folders, look = finder.folders_needed(library), subprocess_probe.detect_in_child
    if vendor.name in _asked and not subprocess_probe.can_fork(folders):
        from gpuyard.hardware import forkserver

        look = forkserver.detect_again
    _asked.add(vendor.name)
    try:
        result = look(probe, folders, timeout_seconds)
    except subprocess_probe.NoAnswer as failure:
        return failure.result
    _proven.add(vendor.name)
    return result


def end_forkservers() -> None:
    """End the detectors' fork servers, for a caller that is done or must know all its children."""
    if forkserver := sys.modules.get("gpuyard.hardware.forkserver"):
        forkserver.end_all()


def _without_imitations(
    results: Mapping[str, Detection], vendors: Mapping[str, Vendor], root: str
) -> Iterator[tuple[str, Detection]]:
    """Drop the cards that a vendor's library lists though the PCI bus says they are another's.

    A vendor's software may have a library of another's name, which lists the same cards.
    """
    listed = Counter(x for r in results.values() for x in {card.pci_address for card in r.devices})
    makers = {
        address: read_int(f"{pci.device_folder(root, address)}/vendor", 16)
        for address, count in listed.items()
        if address and count > 1
    }
    for name, result in results.items():
        others = {row.pci_vendor_id for row in vendors.values()} - {vendors[name].pci_vendor_id}
        own = tuple(x for x in result.devices if makers.get(x.pci_address or "") not in others)
        if result.devices and not own:
            yield name, Detection("absent", "its library lists only another vendor's cards")
        else:
            yield name, replace(result, devices=own)


def _states(
    results: Mapping[str, Detection], vendors: Mapping[str, Vendor], root: str
) -> Iterator[VendorState]:
    """Yield each vendor's state. One with cards on the PCI bus is broken, never absent."""
    missing = [vendors[name] for name, result in results.items() if result.state != "found"]
    bus = pci.addresses_by_vendor(root, [vendor.pci_vendor_id for vendor in missing])
    for name, result in results.items():
        vendor, state, reason = vendors[name], result.state, result.reason
        own = bus.get(vendor.pci_vendor_id, ()) if state != "found" else ()
        if count := sum(pci.class_of(root, each).startswith(vendor.pci_classes) for each in own):
            cards = "1 card is" if count == 1 else f"{count} cards are"
            state, reason = "broken", f"{cards} on the PCI bus, but {reason}"
        yield VendorState(vendor=name, state=state, reason=reason)


def read_host(settings: Settings, *, links: bool = True, slow_readings: bool = True) -> Inventory:
    """Read the simulated host that the settings name, or else the real one."""
    if settings.simulate:
        from gpuyard.hardware.simulated_instances import read_simulated

        return read_simulated(settings)
    root = (settings.sysroot or "").rstrip("/")
    vendors, finder = vendors_of(settings.vendors), Finder(root)
    results = {
        name: _detect_vendor(
            Probe(vendor, root, links=links, slow_readings=slow_readings),
            finder,
            settings.driver_timeout_seconds,
        )
        for name, vendor in vendors.items()
    }
    results = dict(_without_imitations(results, vendors, root))
    cards = validated(card for result in results.values() for card in result.devices)
    topology = Topology()
    if links:
        from gpuyard.hardware.topology import read_topology

        topology = read_topology(root, cards, [x for r in results.values() for x in r.links])
    states = tuple(_states(results, vendors, root))
    return Inventory(vendors=states, devices=cards, topology=topology)


def detect(
    *, simulate: PathArgument | None = None, sysroot: PathArgument | None = None
) -> Inventory:
    """Return every vendor's state, every device with a fresh reading, and how they are connected.

    A driver's failure is part of the result and is never raised.
    """
    return read_host(load_settings(simulate=simulate, sysroot=sysroot))
