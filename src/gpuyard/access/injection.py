"""A container's edits: by the host's CDI specs, by the vendor's runtime, or by our own."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from gpuyard.access import cdi
from gpuyard.access.edits import Edits, edits_for
from gpuyard.access.host_files import HostFiles, filled_in, owning_groups
from gpuyard.access.loader_cache import CacheUpdate
from gpuyard.access.selectors import possible_vendors
from gpuyard.hardware.vendors import VENDORS, Vendor, vendors_of
from gpuyard.inputs.settings import DeviceVariables
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import CannotStart
from gpuyard.model.parts import DeviceNode
from gpuyard.model.requests import Gpus, Grant
from gpuyard.model.vendor_terms import VendorTerms


def no_runtime_devices(vendors: Iterable[Vendor]) -> dict[str, str]:
    """Return variables that give a runtime no device, since an image may ask it for all."""
    rows = (vendor.injection for vendor in vendors)
    return {row.runtime_variable: row.runtime_none for row in rows if row.runtime_variable}


NO_RUNTIME_DEVICES = no_runtime_devices(VENDORS.values())
RUNTIME_VARIABLES = frozenset(NO_RUNTIME_DEVICES)


class InjectionMethod(Struct, frozen=True, kw_only=True):
    """The ways in which an engine can be given devices, and the one that the settings insist on."""

    cdi_folders: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()
    method: str = "auto"
    sysroot: str | None = None
    sysroot_is_host: bool = False
    vendors: dict[str, VendorTerms] = {}
    device_variables: DeviceVariables = "numbers"


class ContainerEdits(Edits, frozen=True, kw_only=True):
    # Set when the mounts include a driver that the image's loader has to learn of.
    cache_update: CacheUpdate | None = None
    # Those that the container asks for by path, none of which is a GPU's.
    extra_nodes: tuple[DeviceNode, ...] = ()


def container_edits(
    grants: Sequence[Grant],
    gpus: Gpus,
    inventory: Inventory,
    means: InjectionMethod,
    *,
    privileged: bool,
) -> ContainerEdits:
    vendors = vendors_of(means.vendors)
    host = HostFiles(inventory, means.sysroot, vendors, is_host=means.sysroot_is_host)
    confined = not (privileged or any(map(host.paravirtual, vendors)))
    common = edits_for(grants, gpus, inventory, vendors, means.device_variables, confined=confined)
    edits = ContainerEdits(**asdict(common))
    env = no_runtime_devices(possible_vendors(inventory, vendors)) | edits.env
    nodes = host.nic_nodes(edits.nics)
    edits = replace(edits, env=env, nodes=nodes, groups=owning_groups(nodes.values()))
    by_id = {device.id: device for device in inventory.walk()}
    granted = [by_id[grant.device_id] for grant in grants]
    for vendor in vendors:
        if devices := [device for device in granted if device.vendor == vendor]:
            edits = _with_devices(edits, devices, inventory, host, means)
    return edits


def _with_devices(
    edits: ContainerEdits,
    devices: Sequence[Device],
    inventory: Inventory,
    host: HostFiles,
    means: InjectionMethod,
) -> ContainerEdits:
    row = host.vendors[devices[0].vendor].injection
    nodes = host.shared_nodes(devices[0].vendor)
    configs: dict[str, str] = {}
    for device in devices:
        nodes |= host.own_nodes(device)
        configs |= host.config_mounts(device)
    edits = replace(edits, groups=tuple({*edits.groups, *owning_groups(nodes.values())}))

    if means.method in ("auto", "cdi"):
        specs = [s for _, s in cdi.read_specs(means.cdi_folders, row.cdi_kind) if not s.is_stale]
        names = [cdi.name_in(specs, d, inventory, host) if specs else None for d in devices]
        if all(names):
            given = dict.fromkeys((*edits.cdi_devices, *filter(None, names)))
            return replace(edits, cdi_devices=tuple(given))
    # Nodes that only a runtime's hook allows are denied again when systemd reloads.
    edits = replace(edits, nodes=edits.nodes | nodes, mounts=edits.mounts | configs)
    has_runtime = row.runtime in means.runtimes and not inventory.simulated
    if has_runtime and row.runtime_variable and means.method in ("auto", "runtime"):
        selectors = (filled_in(row.runtime_selector, device) for device in devices)
        # In a guest the runtime can give only the one node, which opens every card.
        is_guest = host.paravirtual(devices[0].vendor)
        selected = {row.runtime_variable: "all" if is_guest else ",".join(selectors)}
        return replace(edits, runtime=row.runtime, env=edits.env | row.runtime_env | selected)
    if means.method not in ("auto", "own"):
        raise CannotStart(
            f"device_access is {means.method}, which this engine cannot use for {row.cdi_kind}",
            "Set it to auto. For CDI, enable it in the engine and run `gpuyard cdi generate`.",
        )
    mounts, update = host.driver(devices)
    return replace(edits, mounts=edits.mounts | mounts, cache_update=update or edits.cache_update)
