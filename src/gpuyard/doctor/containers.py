"""The container engine, which is only asked about itself, and the CDI specs that it would use."""

import os
import shutil
from collections.abc import Generator

from gpuyard.access import cdi
from gpuyard.access.host_files import HostFiles
from gpuyard.clients.engine.dialects import DIALECTS
from gpuyard.clients.engine.discovery import Engine, candidates, find_engine, usual_addresses
from gpuyard.doctor.findings import SIMULATED, Finding, Findings, Host, some_of
from gpuyard.hardware.vendors import Vendor
from gpuyard.model.devices import Device
from gpuyard.model.errors import CannotStart, GpuyardError

_REGENERATE = "Write it again with the tool that made it, such as `sudo gpuyard cdi generate`."
_AUTO = "or set device_access to auto"


def check_containers(host: Host) -> Findings:
    engine = yield from _check_engine(host)
    settings = host.settings
    if host.inventory.simulated and not (settings.sysroot or settings.cdi_folders):
        yield Finding("cdi", "skipped", SIMULATED)
        return
    # A stale spec also troubles containerd, and an engine that is down just now.
    usual = (engine and engine.cdi_folders) or cdi.FOLDERS
    folders = settings.cdi_folders or tuple(host.root + folder for folder in usual)
    specs = {}
    for path in cdi.spec_paths(dict.fromkeys(map(os.path.realpath, folders))):
        if not os.access(path, os.R_OK) and os.path.exists(path):
            yield Finding("cdi", "unchecked", f"{path} is not open to you", "Give it mode 0644.")
        elif spec := cdi.read_spec(path):
            specs[path] = spec
        else:
            yield Finding("cdi", "warning", f"{path} is no valid spec", "Mend or remove it.")
    for vendor, cards in host.present():
        own = {path: x for path, x in specs.items() if x.kind == vendor.injection.cdi_kind}
        found = [*_stale(host, vendor, cards, own), *_duplicates(vendor, own)]
        if engine and settings.device_access == "cdi":
            found += _of_insisting_on_cdi(host, engine, vendor, list(own.values()))
        message = (
            f"{some_of(list(own))}: current" if own else "there is no spec, and none is needed"
        )
        yield from found or [Finding("cdi", "ok" if own else "skipped", message, "", vendor.name)]


def _check_engine(host: Host) -> Generator[Finding, None, Engine | None]:
    wanted = host.settings.engine
    if wanted == "kubernetes":
        yield Finding("engine", "skipped", "containers go to Kubernetes")
        return None
    try:
        addresses = candidates(wanted, os.environ)
        is_unasked = wanted == "auto" and addresses == usual_addresses(wanted, os.environ)
        if is_unasked and not any(os.path.exists(x.removeprefix("unix://")) for x in addresses):
            yield _without_socket()
            return None
        engine = find_engine(wanted, os.environ)
    except GpuyardError as error:
        yield Finding("engine", "problem", error.cause, error.remedy or "Restart the engine.")
        return None
    title = f"{engine.dialect.title} {engine.version}"
    yield Finding("engine", "ok", f"{title} answers at {engine.address}")
    for vendor, _ in host.present() if host.settings.device_access == "runtime" else ():
        if vendor.injection.runtime not in engine.runtimes:
            message = f"device_access is runtime, but {title} has none for these cards"
            remedy = f"Add the vendor's container runtime to the engine, {_AUTO}."
            yield Finding("engine", "problem", message, remedy, vendor.name)
    return engine


def _without_socket() -> Finding:
    for name in filter(shutil.which, DIALECTS):
        message = f"{name} is installed but has no socket, so only local jobs can run"
        return Finding("engine", "warning", message, f"Run `sudo systemctl start {name}.socket`.")
    return Finding("engine", "skipped", "there is no Docker or Podman; local jobs need neither")


def _stale(host: Host, vendor: Vendor, cards: list[Device], specs: dict[str, cdi.Spec]) -> Findings:
    files = HostFiles(host.inventory, host.settings.sysroot, host.vendors)
    devices = [each for card in cards for each in (card, *card.partitions)]
    for path, spec in specs.items():
        gone = [
            name
            for name in spec.host_paths()
            if not os.path.exists(name) and not os.path.exists(host.root + name)
        ]
        names = {entry.name for entry in spec.devices}
        moved = [x.id for x in devices if x.id in names and _opens_another(spec, x, files)]
        if gone or moved:
            why = f"names {some_of(gone)}, now gone" if gone else f"misplaces {some_of(moved)}"
            yield Finding("cdi", "problem", f"{path} is stale: it {why}", _REGENERATE, vendor.name)
        # Its nodes may open another card or partition by now.
        prefixes = ("MIG-", *(each.id.partition("-")[0] + "-" for each in cards)) if cards else ()
        named = {name for name in map(str, names) if name.startswith(prefixes)}
        if lost := sorted(named - {each.id for each in devices}):
            message = f"{path} has {some_of(lost)}, which this host no longer has"
            yield Finding("cdi", "warning", message, _REGENERATE, vendor.name)


def _opens_another(spec: cdi.Spec, device: Device, files: HostFiles) -> bool:
    """Minor numbers can change at a reboot."""
    given = (x.container_edits.device_nodes or () for x in spec.devices if x.name == device.id)
    nodes = {node.path for each in given for node in each}
    try:
        return bool(nodes) and not nodes.issuperset(files.node_names(device))
    except CannotStart:  # A lost card's nodes have no name, which the check of nodes reports.
        return False


def _duplicates(vendor: Vendor, specs: dict[str, cdi.Spec]) -> Findings:
    paths = list(specs)
    for first, second in ((a, b) for at, a in enumerate(paths) for b in paths[at + 1 :]):
        ours, theirs = ({str(entry.name) for entry in specs[x].devices} for x in (first, second))
        if both := ours & theirs:
            is_conflict = os.path.dirname(first) == os.path.dirname(second)
            message = f"{first} and {second} both define {specs[first].kind}={min(both)}, so "
            message += "engines use neither" if is_conflict else "the second hides the first"
            remedy = "Remove the older one."
            yield Finding(
                "cdi", "problem" if is_conflict else "warning", message, remedy, vendor.name
            )


def _of_insisting_on_cdi(
    host: Host, engine: Engine, vendor: Vendor, specs: list[cdi.Spec]
) -> Findings:
    inventory = host.inventory
    files = HostFiles(inventory, host.settings.sysroot, host.vendors)
    lacking = [
        inventory.label(each)
        for each in inventory.walk()
        if each.vendor == vendor.name and not each.partition_mode and each.health != "unhealthy"
        if not cdi.name_in(specs, each, inventory, files)
    ]
    if not engine.cdi_folders:
        message = f"device_access is cdi, but this {engine.dialect.title} does not take CDI devices"
        yield Finding(
            "cdi", "problem", message, f"Upgrade it or enable CDI in it, {_AUTO}.", vendor.name
        )
    elif lacking:
        message = f"device_access is cdi, but no spec has device {some_of(lacking)}"
        remedy = f"Run `sudo gpuyard cdi generate`, {_AUTO}."
        yield Finding("cdi", "problem", message, remedy, vendor.name)
