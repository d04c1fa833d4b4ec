"""Whether each card is healthy, and whether this user can open it.

That goes by the nodes' permissions, and does not see a cgroup's device rules.
"""

import grp
import os
import shutil
import stat
from contextlib import suppress

from gpuyard.access.host_files import HostFiles
from gpuyard.doctor.findings import (
    SIMULATED,
    Finding,
    Findings,
    Host,
    Status,
    some_of,
    without_driver,
)
from gpuyard.hardware.vendors import Injection
from gpuyard.ledger.cordons import Cordons
from gpuyard.ledger.folder import StateFolder
from gpuyard.model.errors import CannotStart

_UNWELL: dict[str, tuple[Status, str]] = {
    "unhealthy": ("problem", "It gets no work. See `dmesg`, then reset the card or reboot."),
    "unknown": ("unchecked", "Ask the vendor's own tool, or run this with sudo."),
}


def check_health(host: Host) -> Findings:
    cordons = Cordons(StateFolder(host.settings)).read()
    for vendor, cards in host.present():
        # A partition shares its card's faults.
        partitions = [x for card in cards for x in card.partitions if x.health != card.health]
        unwell = [each for each in (*cards, *partitions) if each.health != "healthy"]
        for device in unwell:
            status, remedy = _UNWELL[device.health]
            reason = device.health_reason or "the driver does not say how it is"
            message = f"device {host.inventory.label(device)}: {reason}"
            yield Finding("health", status, message, remedy, vendor.name)
        cordoned = [card for card in cards if card.id in cordons]
        for card in cordoned:
            label = host.inventory.label(card)
            remedy = f"It gets no new work until `sudo gpuyard uncordon {label}`."
            message = f"device {label}: {cordons[card.id]}"
            yield Finding("health", "warning", message, remedy, vendor.name)
        if not cards:
            yield without_driver("health", vendor)
        elif not (unwell or cordoned):
            yield Finding("health", "ok", "every card is healthy", vendor=vendor.name)


def check_nodes(host: Host) -> Findings:
    """Check the device nodes. None is opened or made, since that can start a card."""
    if host.inventory.simulated:
        yield Finding("nodes", "skipped", SIMULATED)
        return
    files = HostFiles(host.inventory, host.settings.sysroot, host.vendors)
    for vendor, cards in host.present():
        if not cards:
            yield without_driver("nodes", vendor)
            continue
        row, found = vendor.injection, []
        names = dict.fromkeys(() if files.paravirtual(vendor.name) else row.shared_nodes)
        for device in (each for card in cards for each in (card, *card.partitions)):
            try:
                names |= dict.fromkeys(files.node_names(device))
            except CannotStart as error:
                remedy = "Mend that card first." if device.health == "unhealthy" else error.remedy
                found.append(Finding("nodes", "unchecked", error.cause, remedy, vendor.name))
        faults: dict[tuple[Status, str, str], list[str]] = {}
        for name in names:
            if fault := _fault(host.root, name, row):
                faults.setdefault(fault, []).append(name)
        for (status, what, remedy), nodes in faults.items():
            found.append(Finding("nodes", status, f"{some_of(nodes)}: {what}", remedy, vendor.name))
        passed = Finding("nodes", "ok", f"you may open {some_of(list(names))}", "", vendor.name)
        yield from found or [passed]


def _fault(root: str, name: str, row: Injection) -> tuple[Status, str, str] | None:
    is_capability = bool(row.capability_node) and name.startswith(row.capability_node)
    try:
        node = os.stat(path := root + name)
    except FileNotFoundError:
        if not row.node_makers:
            return "problem", "missing", "Reload the driver, or in a container pass it the node."
        if shutil.which(maker := row.node_makers[0][0]):
            remedy = f"If a workload cannot start, run {maker} as root."
            return "warning", f"missing until {maker} runs, at the first use", remedy
        commands = "; ".join(map(" ".join, row.node_makers))
        return "problem", "missing", f"Install {maker}, and run as root: {commands}"
    except PermissionError:
        return "problem", "in a folder that is closed to you", "Open it with `sudo chmod a+x`."
    if stat.S_ISDIR(node.st_mode):
        remedy = "An engine makes one when told to mount what is missing. Remove it, and reboot."
        return "problem", "a folder, and no device", remedy
    if os.access(path, os.R_OK if is_capability else os.R_OK | os.W_OK):
        return None
    group = str(node.st_gid)
    with suppress(KeyError):
        group = grp.getgrgid(node.st_gid).gr_name
    remedy = "Ask for a udev rule that gives your group the mode 0660."
    if node.st_gid and node.st_mode & 0o060 == 0o060:
        remedy = f"Run `sudo usermod -aG {group} $USER`, and log in again."
    what = f"not open to you (mode {stat.S_IMODE(node.st_mode):04o}, group {group})"
    return "problem", what, remedy
