"""Whether another device plugin has our resource, from the kubelet's folders on this host."""

import os
import socket
import stat

from gpuyard.backends.kubernetes.naming import DRA_DRIVER
from gpuyard.cluster.agent import checkpoint
from gpuyard.doctor.findings import Finding, Findings, Host, Status, some_of, without_driver
from gpuyard.hardware.vendors import VENDORS, Vendor
from gpuyard.model.devices import Device
from gpuyard.model.errors import quote

_USUAL_FOLDER = "/var/lib/kubelet/device-plugins"
_OUR_SOCKETS = {name: f"gpuyard-{name}.sock" for name in VENDORS}
_CONNECT_SECONDS = 1
_REMOVE = "Take the other plugin, the vendor's or HAMi's, off this node. Service then resumes."


def check_plugins(host: Host) -> Findings:
    folder = os.path.abspath(host.plugin_folder or host.root + _USUAL_FOLDER)
    try:
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        if host.plugin_folder:
            raise
        yield Finding("kubelet", "skipped", f"there is no {folder}")
        return
    # A plugin that was killed leaves its socket behind.
    served = [x for x in names if x != "kubelet.sock" and _is_served(f"{folder}/{x}")]
    has_dra = _is_served(f"{os.path.dirname(folder)}/plugins_registry/{DRA_DRIVER}.sock")
    if not served:
        yield Finding("kubelet", "ok", f"no device plugin serves in {folder}")
        return
    if (data := checkpoint.read(folder)) is None or data.registered_devices is None:
        message = f"the kubelet's checkpoint in {folder} is missing, closed to you, or unknown"
        yield Finding("kubelet", "unchecked", message, "Run this with sudo while the kubelet runs.")
        return
    for vendor, cards in host.present():
        if cards:
            verdict = _judge(vendor, cards, data.registered_devices, served, has_dra)
            yield Finding("kubelet", *verdict, vendor.name)
        else:
            yield without_driver("kubelet", vendor)


def _is_served(path: str) -> bool:
    try:
        if not stat.S_ISSOCK(os.stat(path).st_mode):
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(_CONNECT_SECONDS)
            probe.connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    except (TimeoutError, BlockingIOError):
        pass  # It listens, and is busy.
    except PermissionError as error:
        raise PermissionError(error.errno, error.strerror, path) from None
    return True


def _judge(
    vendor: Vendor,
    cards: list[Device],
    registered: dict[str, list[str] | None],
    served: list[str],
    has_dra: bool,
) -> tuple[Status, str, str]:
    resources, has_plugin = vendor.resources, _OUR_SOCKETS[vendor.name] in served
    others = [name for name in served if not name.startswith("gpuyard-")]
    stems = {
        resources.slot_id.format(id=card.id, pci_address=card.pci_address or card.id, slot="")
        for card in cards
    }
    foreign = [
        f"{name}, with ids such as {quote(each)}"
        for name in (resources.count, *resources.other_counts)
        for each in registered.get(name) or ()
        if not (has_plugin and name == resources.count and each.rstrip("0123456789") in stems)
    ]
    if foreign and others:
        message = f"another device plugin has {foreign[0]} (serving: {some_of(others)})"
        if has_plugin or has_dra:
            return "problem", message, _REMOVE
        remedy = "Its pods book nothing here. Keep local jobs off its cards, or install the chart."
        return "warning", message, remedy
    # HAMi's ids have the form of ours, so only its socket gives it away.
    words = vendor.name, resources.count.partition(".")[0]
    rivals = [name for name in others if any(word in name.lower() for word in words)]
    if rivals and has_plugin:
        return "warning", f"{some_of(rivals)} serves too, and may have {resources.count}", _REMOVE
    return "ok", f"no other device plugin has {resources.count}", ""
