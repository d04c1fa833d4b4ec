"""Whether each vendor's kernel driver and libraries work together, and drive every card."""

import os

from gpuyard.doctor.findings import SIMULATED, Finding, Findings, Host, Status, some_of
from gpuyard.hardware import pci
from gpuyard.hardware.libraries import HOST_FOLDERS, Finder, real_path
from gpuyard.hardware.vendors import Library, Vendor
from gpuyard.model.devices import Device
from gpuyard.system.sysfs import read_text

_RELOAD = "After an upgrade, reboot or reload the kernel module. Else reinstall the whole driver."
_RESET = "Look for its errors with `dmesg`, then reset the card or reboot."
# By a part of the reason why a vendor is broken. The first that fits is taken.
_REMEDIES = {
    "timed out": _RESET,
    "crashed": f"Install the library from the same release as the kernel module. {_RESET}",
    "not installed": "Install the {title} driver with its management library.",
    "not loaded": "Load the {title} kernel module. If that fails, `dmesg` says why.",
    "": f"The kernel module and the libraries must be from one release. {_RELOAD}",
}
_FOR_VIRTUAL_MACHINES = ("vfio-pci", "pci-stub", "pciback")
_WITHOUT_COMPUTE = ("nouveau", "nova", "nova_core", "NovaCore")


def check_drivers(host: Host) -> Findings:
    states = {each.vendor: each for each in host.inventory.vendors}
    for vendor, cards in host.present():
        state = states.get(vendor.name)
        reason = state.reason if state else ""
        if state and state.state == "broken":
            remedy = next(text for part, text in _REMEDIES.items() if part in reason)
            reason += "".join(f"; {fact}" for fact in _versions(host, vendor))
            yield Finding(
                "driver", "problem", reason, remedy.format(title=vendor.title), vendor.name
            )
        else:
            yield _of_working_driver(host, vendor, cards, reason)
    if not any(host.present()):
        status: Status = "skipped" if host.settings.engine == "kubernetes" else "problem"
        remedy = "Check `lspci`; in a container, pass it the cards. To try gpuyard, use --simulate."
        message = "no vendor's driver lists a card"
        yield Finding("driver", status, message, remedy * (status == "problem"))


def _installed_version(host: Host, library: str) -> str | None:
    """Return the version in the name of the file that programs load, if it has one."""
    paths = (real_path(host.root, f"{folder}/{library}.so.1") for folder in HOST_FOLDERS)
    name = os.path.basename(next(filter(os.path.exists, paths), "/"))
    version = name.partition(".so.")[2]
    return version if version.count(".") and not version.startswith("1.") else None


def _versions(host: Host, vendor: Vendor) -> list[str]:
    if host.inventory.simulated:
        return []
    found = {"the kernel module": read_text(f"{host.root}/sys/module/{vendor.name}/version")}
    found |= {name: _installed_version(host, name) for name in vendor.injection.libraries[:1]}
    return [f"{name} is {version}" for name, version in found.items() if version]


def _of_working_driver(host: Host, vendor: Vendor, cards: list[Device], reason: str) -> Finding:
    def finding(status: Status, message: str, remedy: str = "") -> Finding:
        return Finding("driver", status, message, remedy, vendor.name)

    if host.inventory.simulated:
        return finding("skipped", SIMULATED)
    version = next(filter(None, (card.driver_version for card in cards)), None)
    libraries = vendor.injection.libraries if version else ()
    for library in libraries:
        if (installed := _installed_version(host, library)) not in (None, version):
            message = f"the driver is {version}, but {library}.so.1 is {installed}"
            return finding("problem", message, f"Remove what is left of {installed}. {_RELOAD}")
    for library in libraries[:1]:
        if not Finder(host.root).find(Library(names=(f"{library}.so.1",))):
            remedy = f"Install the compute libraries of driver {version}, and run `ldconfig`."
            return finding("problem", f"programs will find no {library}.so.1", remedy)
    if reason:
        return finding("warning", reason, _RESET)
    count = "1 card" if len(cards) == 1 else f"{len(cards)} cards"
    return finding("ok", f"driver {version or 'of unknown version'} lists {count}")


def check_bus(host: Host) -> Findings:
    if host.inventory.simulated:
        yield Finding("bus", "skipped", SIMULATED)
        return
    if not os.access(folder := f"{host.root}/sys/bus/pci/devices", os.R_OK):
        remedy = "Run this on the host itself, or where its /sys is mounted."
        yield Finding("bus", "unchecked", f"{folder} cannot be read", remedy)
        return
    bus = pci.addresses_by_vendor(host.root, [row.pci_vendor_id for row in host.vendors.values()])
    listed = {device.pci_address for device in host.inventory.walk()}
    unlisted: dict[tuple[str, str], list[str]] = {}
    for vendor in host.vendors.values():
        for address in bus.get(vendor.pci_vendor_id, ()):
            folder = pci.device_folder(host.root, address)
            is_card = pci.class_of(host.root, address).startswith(vendor.pci_classes)
            # A virtual function needs no driver until it is given to a virtual machine.
            if is_card and address not in listed and not os.path.lexists(f"{folder}/physfn"):
                link = f"{folder}/driver"
                driver = os.path.basename(os.readlink(link)) if os.path.islink(link) else ""
                unlisted.setdefault((vendor.name, driver), []).append(address)
    for (name, driver), addresses in unlisted.items():
        yield Finding("bus", *_of_unlisted(host.vendors[name], driver, some_of(addresses)), name)
    if not unlisted:
        yield Finding("bus", "ok", "no card on the PCI bus lacks its driver")


def _of_unlisted(vendor: Vendor, driver: str, places: str) -> tuple[Status, str, str]:
    if not driver:
        remedy = f"Install and load a {vendor.title} driver that knows this model; see `dmesg`."
        return "problem", f"no kernel driver has {places}", remedy
    if driver in _FOR_VIRTUAL_MACHINES:
        return "skipped", f"{driver} keeps {places} for virtual machines", ""
    if driver in _WITHOUT_COMPUTE:
        remedy = f"Blacklist {driver}, install the {vendor.title} driver, and reboot."
        return "problem", f"{driver}, which cannot compute, has {places}", remedy
    remedy = "In a container, pass it the card. On a host, look for the address in `dmesg`."
    return "warning", f"the kernel's {driver} has {places}, but gpuyard is not shown it", remedy
