"""From what a user wrote to a request in ids and bytes."""

from msgspec.structs import replace

from gpuyard.model import checks
from gpuyard.model.devices import Device, Inventory, normalize_pci_address
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.requests import Gpus, Request, Steps
from gpuyard.placement.binders import BINDERS
from gpuyard.placement.filters import FILTERS
from gpuyard.placement.scores import SCORES

POLICIES = ("binpack", "spread")


def check_steps(steps: Steps) -> None:
    for name in steps.filters:
        checks.check_choice(name, "filters", FILTERS)
    for name in steps.scores:
        checks.check_choice(name, "scores", SCORES)
    checks.check_choice(steps.bind, "bind", BINDERS)


def resolve(gpus: Gpus, container: str, inventory: Inventory, steps: Steps) -> Request:
    """Turn `gpus` into a request. Its own policy replaces the default, last in `steps.scores`."""
    if gpus.policy is not None:
        checks.check_choice(gpus.policy, "policy", POLICIES)
        steps = replace(steps, scores=(*steps.scores[:-1], gpus.policy))
    vendor = gpus.vendor and gpus.vendor.lower()
    if vendor is not None:
        known = [state.vendor for state in inventory.vendors]
        known += [card.vendor for card in inventory.devices]
        checks.check_choice(vendor, "vendor", dict.fromkeys(known))
    nodes = [node.id for node in inventory.topology.numa_nodes]
    if nodes and gpus.numa_node not in (None, *nodes):
        raise InvalidField(
            "numa_node",
            f"this host has no NUMA node {gpus.numa_node}",
            f"Choose from: {', '.join(map(str, nodes))}.",
        )

    def devices(field: str) -> list[Device]:
        # With no device at all, the refusal says why, which is more use than "unknown id".
        given = getattr(gpus, field) if inventory.devices else ()
        words = [word for each in given for word in each.split(",")]
        return list({d.id: d for d in (find(inventory, w, vendor, field) for w in words)}.values())

    included = devices("include")
    for device in included:
        if device.partitions:
            raise InvalidField(
                "include",
                f"device {inventory.label(device)} is partitioned",
                "Name one of its partitions.",
            )
    count = None if gpus.count == "all" else gpus.count
    if count is not None and len(included) > count:
        raise InvalidField(
            "include",
            f"names {len(included)} devices, but the count is {count}",
            f"Ask for at least {len(included)}.",
        )
    memory_bytes, memory_percent = gpus.memory_share()
    return Request(
        container=container,
        count=count,
        memory_bytes=memory_bytes,
        memory_percent=memory_percent,
        compute_percent=gpus.compute,
        vendor=vendor,
        model=gpus.model,
        device_ids=tuple(device.id for device in devices("devices")),
        include_ids=tuple(device.id for device in included),
        numa_node=gpus.numa_node,
        strict=gpus.strict,
        overbook=gpus.overbook,
        steps=steps,
        needs_hardware=gpus.isolation == "hardware",
        may_make_partitions=gpus.isolation == "hardware",
    )


def find(inventory: Inventory, text: str, vendor: str | None, field: str) -> Device:
    """Find a device by id, index, `vendor:index`, PCI address, or a unique prefix of its id."""
    word = text.strip().lower()
    devices = [device for device in inventory.walk() if vendor in (None, device.vendor)]
    address = normalize_pci_address(word)
    matches = (
        [d for d in devices if d.id.lower() == word]
        or [d for d in devices if word in (str(d.index), f"{d.vendor}:{d.index}")]
        or [d for d in inventory.devices if address and d.pci_address == address and d in devices]
        or _by_prefix(devices, word)
    )
    if len(matches) == 1:
        return matches[0]
    if matches:
        options = ", ".join(f"{device.vendor}:{device.index}" for device in matches[:8])
        raise InvalidField(field, f"{quote(text)} fits several devices", f"Name one of {options}.")
    raise InvalidField(
        field,
        f"this host has no {vendor + ' ' if vendor else ''}device {quote(text)}",
        "`gpuyard devices` lists the indexes and ids.",
    )


def _by_prefix(devices: list[Device], word: str) -> list[Device]:
    # A short number is an index that does not exist, not the start of some UUID.
    if not word or (word.isdecimal() and len(word) < 4):
        return []
    found = [
        device
        for device in devices
        if device.id.lower().startswith(word)
        or device.id.lower().partition("-")[2].startswith(word)
    ]
    # An AMD partition's id starts with its card's, and the card stands for all of them.
    beneath = {partition.id for device in found for partition in device.partitions}
    return [device for device in found if device.id not in beneath]
