"""The tables of `devices` and `topology`."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING

from gpuyard.cli.tables import UNKNOWN, format_labels, print_notes, print_table
from gpuyard.cli.times import expected_start
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Device, Inventory, Link
from gpuyard.model.units import GIB, format_bytes
from gpuyard.system.procfs import user_name

if TYPE_CHECKING:
    from gpuyard.backends.host.kept import Kept, KeptFor
    from gpuyard.cluster.overview import Look

SIMULATED_NOTE = "This host is simulated."
_MOST_HOLDERS = 3
_LEGEND = {
    "NV": "NV#   # NVLinks",
    "NVS": "NVS#  # NVLinks, through NVSwitches",
    "XGMI": "XGMI  AMD Infinity Fabric",
    "HCCS": "HCCS  Huawei Cache Coherent System",
    "SIO": "SIO   between the two dies of one Ascend package",
    "UB": "UB    Huawei UnifiedBus",
    "MLU": "MLU#  # MLU-Links",
    "MX": "MX#   # MetaXLinks",
    "MT": "MT#   # MTLinks",
    "ICN": "ICN#  # ICN links",
    "PIX": "PIX   one PCIe switch",
    "PXB": "PXB   several PCIe switches",
    "PHB": "PHB   one PCIe host bridge",
    "NODE": "NODE  host bridges of one NUMA node",
    "SYS": "SYS   across NUMA nodes",
    "?": "?     unknown",
}
_FABRIC_CODES = {
    "nvlink": "NV",
    "nvswitch": "NVS",
    "xgmi": "XGMI",
    "hccs": "HCCS",
    "sio": "SIO",
    "ub": "UB",
    "mlulink": "MLU",
    "metaxlink": "MX",
    "mtlink": "MT",
    "icn": "ICN",
}


def _gib(size_bytes: int | None) -> str:
    return UNKNOWN if size_bytes is None else f"{size_bytes / GIB:.1f}Gi"


def _number(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def short_id(inventory: Inventory, device: Device) -> str:
    """Return a prefix of the id that `--device` takes, short enough for 80 columns."""
    others = [each.id for each in inventory.walk() if not each.id.startswith(device.id)]
    prefixes = (device.id[:length] for length in range(12, len(device.id)))
    return next((x for x in prefixes if not any(y.startswith(x) for y in others)), device.id)


def _row(inventory: Inventory, device: Device, card: Device, booked: str) -> list[str]:
    name = device.name if device is card else f" {device.name.removeprefix(card.name)}"
    reading = device.reading
    return [
        inventory.label(device),
        name.removeprefix("NVIDIA ").removeprefix("AMD "),
        short_id(inventory, device),
        _gib(device.memory_bytes),
        _gib(reading.memory_used_bytes),
        booked,
        _number(reading.utilization_percent, "%"),
        _number(reading.temperature_celsius, "C"),
        _number(reading.power_watts, "W"),
        "cordoned" if device.is_cordoned else device.health,
    ]


def print_devices(
    inventory: Inventory,
    booked: Mapping[str, int] | None,
    kept: "Kept",
    folder: str,
    *,
    shared: bool,
) -> None:
    def booking(device: Device) -> str:
        if booked is None:
            return UNKNOWN
        return "kept" if device.id in kept and not booked[device.id] else _gib(booked[device.id])

    rows = [
        _row(inventory, device, card, booking(device))
        for card in inventory.devices
        for device in (card, *card.partitions)
    ]
    headers = "GPU", "NAME", "ID", "MEMORY", "USED", "BOOKED", "UTIL", "TEMP", "POWER", "HEALTH"
    print_table(headers if rows else None, rows or [["No GPU found."]])
    processes = [
        [
            inventory.label(device),
            str(process.pid),
            "unknown" if process.uid is None else user_name(process.uid),
            UNKNOWN if process.memory_bytes is None else format_bytes(process.memory_bytes),
            process.name or "(not visible from here)",
        ]
        for device in inventory.walk()
        if not device.partitions
        for process in device.reading.processes or ()
    ]
    if processes:
        print_table(None, [[""]])
        print_table(("GPU", "PID", "USER", "MEMORY", "PROCESS"), processes)
    ledger = (
        f"The ledger is shared: {folder}"
        if shared
        else "The ledger is private, so other users' bookings are not shown. See `gpuyard setup`."
    )
    notes = _kept_notes(inventory, kept), _device_notes(inventory), _host_notes(inventory)
    print_notes([*chain(*notes), ledger])


def _kept_notes(inventory: Inventory, kept: "Kept") -> Iterator[str]:
    by_waiter: dict[KeptFor, list[str]] = {}
    for device in (each for each in inventory.walk() if each.id in kept):
        by_waiter.setdefault(kept[device.id], []).append(inventory.label(device))
    for waiter, labels in by_waiter.items():
        listed = format_labels(labels)
        devices = f"GPUs {listed} are" if len(labels) > 1 else f"GPU {listed} is"
        starts_at = waiter.starts_at.timestamp() if waiter.starts_at else None
        start = expected_start(starts_at, is_firm=waiter.start_is_firm)
        ending = f", which starts {start}" * bool(start)
        yield f"{devices} kept for {waiter.name} ({waiter.owner}){ending}."


def print_cluster_devices(look: "Look") -> None:
    """Print each card with its holders. A Node has no readings, which the agents' metrics give."""
    holders: dict[tuple[str | None, str], dict[str, None]] = {}
    for status in look.statuses:
        for grant in status.grants:
            holders.setdefault((status.node, grant.device_id), {})[status.full_name] = None
    rows, notes = [], []
    for node, view in look.views():
        device, names = view.device, list(holders.get((node.name, view.device.id), ()))
        _, name, own_id, memory, *_, health = _row(node.inventory, device, view.card, UNKNOWN)
        is_whole = names and view.booked_bytes == 0
        more = f" and {len(names) - _MOST_HOLDERS} more" * (len(names) > _MOST_HOLDERS)
        rows.append(
            [
                view.label,
                name,
                UNKNOWN if view.label == device.id else own_id,
                memory,
                "whole" if is_whole else _gib(view.booked_bytes),
                _gib(view.memory.free_bytes),
                health,
                ", ".join(names[:_MOST_HOLDERS]) + more or UNKNOWN,
            ]
        )
        if device.health == "unhealthy" and device.health_reason:
            notes.append(f"GPU {view.label} is unhealthy: {device.health_reason}")
    headers = "GPU", "NAME", "ID", "MEMORY", "BOOKED", "FREE", "HEALTH", "HOLDERS"
    print_table(headers if rows else None, rows or [["No node offers a GPU."]])
    for node in (each for each in look.nodes.values() if each.inventory.devices):
        reasons = dict.fromkeys(node.devices.paused.values()) if node.devices else {}
        notes += [f"{node.name} takes no pods now: {reason}" for reason in reasons]
    if others := [x.name for x in look.nodes.values() if x.inventory.devices and not x.devices]:
        notes.append(f"No agent serves {', '.join(others)}.")
    is_simulated = any(node.inventory.simulated for node in look.nodes.values())
    print_notes([*notes, *["Simulated cards are among these."] * is_simulated])


def _device_notes(inventory: Inventory) -> Iterator[str]:
    for card in inventory.devices:
        label = inventory.label(card)
        if card.is_cordoned:
            yield f"GPU {label} is {card.health_reason}"
        elif card.health == "unhealthy":
            yield f"GPU {label} is unhealthy: {card.health_reason}"
        if card.compute_mode == "exclusive_process":
            yield f"GPU {label} is in exclusive-process mode, and takes one workload at a time."
        if card.unified_memory:
            yield f"GPU {label} has unified memory, which it shares with the system."
        if card.partition_mode and not card.partitions:
            yield f"GPU {label} is in {card.partition_mode.upper()} mode and has no instance."
        for part in card.partitions:
            if part.health == "unhealthy" and card.health != "unhealthy":
                yield f"GPU {inventory.label(part)} is unhealthy: {part.health_reason}"


def _host_notes(inventory: Inventory) -> Iterator[str]:
    for vendor in (each for each in inventory.vendors if each.state != "absent"):
        card = next((each for each in inventory.devices if each.vendor == vendor.vendor), None)
        runtime = VENDORS[vendor.vendor].runtime_title if vendor.vendor in VENDORS else "runtime"
        facts = [
            f"driver {card.driver_version}" if card and card.driver_version else "",
            f"{runtime} {card.runtime_version}" if card and card.runtime_version else "",
            vendor.reason,
        ]
        detail = ", ".join(filter(None, facts))
        yield f"{vendor.vendor}: {vendor.state}" + (f": {detail}" if detail else "")
    absent = [each for each in inventory.vendors if each.state == "absent"]
    if not inventory.devices:
        yield from (f"{each.vendor}: absent: {each.reason}" for each in absent)
        yield "To try gpuyard with no GPU: export GPUYARD_SIMULATE=dgx-h100"
    elif absent:
        yield f"absent: {', '.join(each.vendor for each in absent)}"
    if inventory.simulated:
        yield SIMULATED_NOTE


def _code(link: Link | None) -> tuple[str, str]:
    """Return a link's key in the legend, and its cell."""
    if link and link.fabric:
        code = _FABRIC_CODES[link.fabric]
        return code, code + ("" if code in ("XGMI", "HCCS") else str(link.fabric_links or ""))
    code = link.pcie.upper() if link and link.pcie else "?"
    return code, code


def print_topology(inventory: Inventory) -> None:
    cards, nics = inventory.devices, inventory.topology.nics
    if not cards:
        print_table(None, [["No GPU found."]])
        print_notes(_host_notes(inventory))
        return
    links = inventory.topology.by_pair()
    labels = [inventory.label(card) for card in cards]
    names = [label if ":" in label else f"GPU{label}" for label in labels]
    used_codes = set()

    def cell(a: str, b: str) -> str:
        if a == b:
            return "X"
        code, text = _code(links.get((a, b)))
        used_codes.add(code)
        return text

    def numa(node: int | None) -> str:
        return UNKNOWN if node is None else str(node)

    rows = [
        [name, *(cell(card.id, b.id) for b in cards), numa(card.numa_node), card.cpus or UNKNOWN]
        for name, card in zip(names, cards, strict=True)
    ]
    rows += [
        [
            nic.name,
            *(cell(nic.name, card.id) for card in cards),
            numa(nic.numa_node),
            "(link down)" if nic.active is False else "",
        ]
        for nic in nics
    ]
    print_table(("", *names, "NUMA", "CPUS"), rows)
    legend = [text for code, text in _LEGEND.items() if code in used_codes]
    print_notes([*legend, *([SIMULATED_NOTE] if inventory.simulated else [])])
