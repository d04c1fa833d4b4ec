"""The variables by which a vendor's runtime is told which devices to use.

Launchers read them too, and many take only numbers. A number is given wherever it is certain to
name the granted card, and the card's UUID elsewhere.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from gpuyard.hardware import pci
from gpuyard.hardware.vendors import VENDORS, Vendor, Vendors
from gpuyard.inputs.settings import DeviceVariables
from gpuyard.model.devices import Device, Inventory

# WSL2 shows its GPUs through this one node, and none on the PCI bus.
_WSL_NODE = "/dev/dxg"


def selector_names(row: Vendor) -> list[str]:
    """List every variable that gpuyard sets or removes to choose this vendor's devices."""
    names = row.selector_variable, *row.selector_aliases, *row.ordinal_variables
    return [*names, *row.overriding_variables, *filter(None, [row.instance_variable])]


def in_form(vendors: Vendors, form: DeviceVariables) -> Vendors:
    """Return the rows as the setting `device_variables` changes them."""
    if form == "uuids":
        return {name: replace(row, pci_order_env={}) for name, row in vendors.items()}
    if form == "hip":
        amd = vendors["amd"]
        alone = replace(
            amd,
            selector_variable=amd.ordinal_variables[0],
            ordinal_variables=(),
            also_obeys=(amd.selector_variable, *amd.also_obeys, "CUDA_VISIBLE_DEVICES"),
        )
        return {**vendors, "amd": alone}
    return vendors


def runtime_numbers(inventory: Inventory, row: Vendor) -> dict[str, int]:
    """Return by id the number that the vendor's runtime gives each device when it sees them all."""
    cards = [card for card in inventory.devices if card.vendor == row.name]
    if row.kernel_driver:
        # KFD lists a partitioned card as its partitions, and ROCr counts that list.
        nodes = (device for card in cards for device in card.partitions or [card])
        return {device.id: _selector_or(at, device) for at, device in enumerate(nodes)}
    return {card.id: _selector_or(card.index, card) for card in cards}


def _selector_or(number: int, device: Device) -> int:
    return int(device.selector) if device.selector and device.selector.isdecimal() else number


@cache
def _is_really_here(pci_vendor_id: int) -> bool:
    """Whether the machine beneath a simulated host may have that vendor's cards."""
    found = pci.addresses_by_vendor("", [pci_vendor_id])
    return bool(found.get(pci_vendor_id)) or os.path.exists(_WSL_NODE)


def possible_vendors(inventory: Inventory, vendors: Vendors) -> list[Vendor]:
    """List the vendors whose devices a workload could find, with those whose driver is broken."""
    absent = {state.vendor for state in inventory.vendors if state.state == "absent"}
    if inventory.simulated:
        absent = {row.name for row in vendors.values() if not _is_really_here(row.pci_vendor_id)}
        absent -= {card.vendor for card in inventory.devices}
    return [row for row in vendors.values() if row.name not in absent]


def selector_env(
    devices: Sequence[Device],
    inventory: Inventory,
    vendors: Vendors,
    form: DeviceVariables,
    *,
    confined: bool,
) -> dict[str, str]:
    """Return the variables that show a workload these devices, in this order, and hide all others.

    `vendors` are already `in_form`. A `confined` workload can open no other device.
    """
    # Some frameworks take a vendor's variable as a sign of its hardware, so a vendor that the
    # host lacks gets none.
    hidden = possible_vendors(inventory, vendors) if devices else VENDORS.values()
    env = {name: "" for row in hidden for name in (row.selector_variable, *row.ordinal_variables)}
    granted = [row for row in vendors.values() if any(d.vendor == row.name for d in devices)]
    for name in (name for row in granted for name in row.also_obeys):
        env.pop(name, None)
    values: dict[str, set[str]] = {}
    for row in granted:
        own = [device for device in devices if device.vendor == row.name]
        words = selectors_of(own, inventory, row, form, confined=confined)
        for name in (row.selector_variable, *row.selector_aliases):
            values.setdefault(name, set()).add(",".join(words))
        for name in row.ordinal_variables:
            values.setdefault(name, set()).add(",".join(map(str, range(len(own)))))
        # Also beside UUIDs, for a launcher that turns them into the driver's indexes.
        env |= VENDORS[row.name].pci_order_env
    # Vendors share variables. Only a pod can have two that disagree, and its nodes confine it.
    env = {name: value for name, value in env.items() if name not in values}
    return env | {name: min(given) for name, given in values.items() if len(given) == 1}


def selectors_of(
    devices: Sequence[Device],
    inventory: Inventory,
    row: Vendor,
    form: DeviceVariables,
    *,
    confined: bool,
) -> list[str]:
    """List what the vendor's selector variable calls each of these devices."""
    words = [device.selector or device.id for device in devices]
    if row.pci_order_env:
        numbers = _numbers_in_pci_order(devices, inventory, row, confined=confined)
        return words if numbers is None else [str(numbers[device.id]) for device in devices]
    if is_hip_alone(row, form):
        numbers = runtime_numbers(inventory, row)
        words = [str(numbers[device.id]) for device in devices]
    if confined and all(map(str.isdecimal, words)):
        # Ordinals count the devices that a process can open.
        return [str(sorted(words, key=int).index(word)) for word in words]
    return words


def is_hip_alone(row: Vendor, form: DeviceVariables) -> bool:
    return form == "hip" and row.name == "amd"


def _numbers_in_pci_order(
    devices: Sequence[Device], inventory: Inventory, row: Vendor, *, confined: bool
) -> dict[str, int] | None:
    """Return by id each card's place among those that the workload can open. None if in doubt.

    CUDA leaves out a card that it cannot open, and counts MIG instances in a way of its own.
    """
    cards = [card for card in inventory.devices if card.vendor == row.name]
    if any(device not in cards for device in devices):
        return None
    # A card with no minor number has no node of its own, so nothing confines a workload to it.
    if confined and all(card.minor_number is not None for card in devices):
        return _places(devices)
    if any(card.partition_mode or card.is_lost for card in cards):
        return None
    if inventory.simulated and _is_really_here(row.pci_vendor_id):
        return None
    places = _places(cards)
    # vLLM passes the number to NVML, so both libraries must count alike.
    return places if places == {card.id: card.index for card in cards} else None


def _places(cards: Iterable[Device]) -> dict[str, int] | None:
    addresses = {card.id: card.pci_address or "" for card in cards}
    if len(addresses) > 1 and not all(addresses.values()):
        return None
    ordered = sorted(addresses, key=lambda key: (len(addresses[key]), addresses[key]))
    return {card_id: at for at, card_id in enumerate(ordered)}


def rival_env(env: Mapping[str, str], inventory: Inventory, vendors: Vendors) -> dict[str, str]:
    """Return harmless values for the variables that would choose other devices than `env` does."""
    found: dict[str, str] = {}
    for row in vendors.values():
        if count := sum(each.vendor == row.name for each in inventory.walk()):
            found |= dict.fromkeys(row.also_obeys, ",".join(map(str, range(count))))
            found |= dict.fromkeys(row.overriding_variables, env.get(row.selector_variable, ""))
    return {name: value for name, value in found.items() if name not in env}


def instance_selector(device: Device, vendors: Vendors) -> dict[str, str]:
    name = vendors[device.vendor].instance_variable if device.vendor in vendors else None
    return {name: device.id} if name and device.gpu_instance_id is not None else {}
