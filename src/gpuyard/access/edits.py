"""What a workload needs, besides its command, to see its devices and no others."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from gpuyard.access import selectors
from gpuyard.access.limits import is_share
from gpuyard.access.shares import Share
from gpuyard.hardware.vendors import VENDORS, Vendors
from gpuyard.inputs.settings import DeviceVariables
from gpuyard.model.containers import Container
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Gpus, Grant
from gpuyard.placement.neighbours import nearest_cpus, nearest_memory_nodes, nearest_nics

RESERVED_VARIABLES = frozenset(
    {
        "GPUYARD_DEVICES",
        "GPUYARD_MEMORY_BYTES",
        "GPUYARD_WORKLOAD_ID",
        "GPUYARD_ATTEMPT",
        "GPUYARD_TASK_ID",
        "GPUYARD_TASK",
        "GPUYARD_CU_MASKS",
    }.union(*map(selectors.selector_names, VENDORS.values()))
)
ORDER_ENV = {name: value for row in VENDORS.values() for name, value in row.pci_order_env.items()}
# Vulkan ignores the vendors' variables, so through it Ollama would find every card of the host.
NO_VULKAN = {"OLLAMA_VULKAN": "0"}


class Edits(Struct, frozen=True, kw_only=True):
    env: dict[str, str]
    # What a process must not inherit, each with a harmless value for where it cannot be removed.
    unset: dict[str, str] = {}
    nics: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    memory_nodes: tuple[int, ...] = ()
    share: Share | None = None
    # The rest is for containers. Nodes and read-only mounts give the host's path by their own.
    nodes: dict[str, str] = {}
    mounts: dict[str, str] = {}
    groups: tuple[int, ...] = ()
    cdi_devices: tuple[str, ...] = ()
    runtime: str | None = None

    def env_with(self, own: Mapping[str, str]) -> dict[str, str]:
        """Lay a workload's own variables on top, but for the order that the numbers rely on."""
        return (
            self.env | dict(own) | {name: self.env[name] for name in ORDER_ENV if name in self.env}
        )


def refuse_variables(container: Container, reserved: frozenset[str]) -> None:
    env = container.env
    if container.gpus and container.gpus.compute:
        for name in (each.mask_variable for each in VENDORS.values() if each.mask_variable in env):
            problem = "gpuyard sets it itself, to the compute share that it grants"
            raise InvalidField(f"env.{name}", problem, "Keep one of the two.")
    for name in sorted(reserved.intersection(env)):
        raise InvalidField(
            f"env.{name}",
            f"gpuyard sets {name} itself, to the devices that it grants",
            "Choose devices with --device, or with gpus.devices in a file.",
        )


def check_extras(gpus: Gpus, inventory: Inventory) -> None:
    """Refuse at submission what `edits_for` could not provide."""
    if gpus.count == 0 or not inventory.devices:
        return
    if gpus.nics and not nearest_nics(inventory.devices, inventory.topology):
        raise InvalidField("nics", "this host has no active RDMA NIC", "Leave it out.")
    if gpus.pin_cpus and not nearest_cpus(inventory.devices, inventory.topology):
        raise InvalidField(
            "pin_cpus", "this host does not say which CPUs are near", "Leave it out."
        )
    if gpus.bind_memory and not nearest_memory_nodes(inventory.devices):
        raise InvalidField(
            "bind_memory", "this host does not say which memory is near", "Leave it out."
        )


def edits_for(
    grants: Sequence[Grant],
    gpus: Gpus,
    inventory: Inventory,
    vendors: Vendors,
    form: DeviceVariables,
    *,
    confined: bool = False,
) -> Edits:
    """Return the edits that give a workload its grants.

    `confined` is for a container that can open no other device.
    """
    vendors = selectors.in_form(vendors, form)
    by_id = {device.id: device for device in inventory.walk()}
    strict = {row.name for row in vendors.values() if row.selectors_must_ascend}
    ascending = {device.id: device.index for device in by_id.values() if device.vendor in strict}
    grants = sorted(grants, key=lambda grant: ascending.get(grant.device_id, -1))
    devices = [by_id[grant.device_id] for grant in grants]
    cards = [by_id[grant.card_id] for grant in grants]
    env = selectors.selector_env(devices, inventory, vendors, form, confined=confined)
    env |= _masks(devices, grants, env, vendors, form)
    for device in devices:
        env |= selectors.instance_selector(device, vendors)
    if not confined and any(card not in devices for card in inventory.devices):
        env |= NO_VULKAN
    env |= {
        "GPUYARD_DEVICES": ",".join(grant.device_id for grant in grants),
        "GPUYARD_MEMORY_BYTES": ",".join(str(grant.memory_bytes or "") for grant in grants),
    }
    nics = nearest_nics(cards, inventory.topology) if gpus.nics else []
    if nics:
        # Without the "=", NCCL and RCCL would take mlx5_1 to mean mlx5_10 too.
        env |= {"GPUYARD_NICS": ",".join(nics), "NCCL_IB_HCA": "=" + ",".join(nics)}
    cpus = nearest_cpus(cards, inventory.topology) if gpus.pin_cpus else []
    nodes = nearest_memory_nodes(cards) if gpus.bind_memory else []
    return Edits(
        env=env,
        unset=selectors.rival_env(env, inventory, vendors),
        nics=tuple(nics),
        cpus=tuple(cpus),
        memory_nodes=tuple(nodes),
    )


def laid_over(
    inherited: Mapping[str, str], env: Mapping[str, str], unset: Collection[str]
) -> dict[str, str]:
    return {name: value for name, value in inherited.items() if name not in unset} | dict(env)


def _masks(
    devices: Sequence[Device],
    grants: Sequence[Grant],
    selector_env: Mapping[str, str],
    vendors: Vendors,
    form: DeviceVariables,
) -> dict[str, str]:
    """Return the masks of compute units. A device that is left out has all its units.

    Set even if empty, since a mask from the caller or the image would name other devices.
    """
    env = {}
    for row in vendors.values():
        own = [g for device, g in zip(devices, grants, strict=True) if device.vendor == row.name]
        if own and row.mask_variable:
            # ROCr reads the mask, and counts the devices before HIP's variable cuts them down.
            places: Sequence[object] = range(len(own))
            if selectors.is_hip_alone(row, form):
                places = selector_env[row.selector_variable].split(",")
            masked = ((at, g) for at, g in zip(places, own, strict=True) if g.compute_units)
            env[row.mask_variable] = ";".join(f"{at}:{g.compute_units}" for at, g in masked)
            if any(map(is_share, own)) and (names := selector_env.get(row.selector_variable)):
                # The limiter numbers the masks anew in a process that sees fewer devices.
                named = zip(names.split(","), own, strict=True)
                env["GPUYARD_CU_MASKS"] = ";".join(f"{n}:{g.compute_units or ''}" for n, g in named)
    return env
