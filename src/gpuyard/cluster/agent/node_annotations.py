"""What the agent says on its Node."""

import time
from collections.abc import Mapping, Sequence

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.annotations import (
    Card,
    Holding,
    NodeDevices,
    NodeHolder,
    NodeHolders,
)
from gpuyard.cluster.config import Config
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Inventory
from gpuyard.model.requests import Grant, at_peak
from gpuyard.model.units import MIB, format_ranges, parse_ranges
from gpuyard.placement.host import Host, Uses
from gpuyard.system.procfs import user_name

# Outside use is rounded up to this, or the Node would change at every look.
_STEP_BYTES = 256 * MIB
# Every watcher of nodes hears of a change, so a server that rests between requests is not idle.
_IDLE_SECONDS = 60


def devices_text(
    inventory: Inventory, config: Config, paused: Mapping[str, str], history_namespace: str = ""
) -> str:
    return annotations.encode(
        NodeDevices(
            version=annotations.VERSION,
            simulated=inventory.simulated,
            mode=config.mode,
            split_count=config.split_count,
            memory_scaling=config.memory_scaling,
            compute_scaling=config.compute_scaling,
            cards=tuple(map(Card.of, inventory.devices)),
            links=annotations.card_links(inventory),
            numa_nodes=inventory.topology.numa_nodes,
            nics=tuple(nic.name for nic in inventory.topology.nics if nic.active is not False),
            paused=dict(paused),
            history_namespace=history_namespace,
        )
    )


def _together(grants: Sequence[Grant]) -> Holding:
    units = format_ranges(u for grant in grants for u in parse_ranges(grant.compute_units or ""))
    return Holding(
        memory_bytes=sum(grant.memory_bytes or 0 for grant in grants) or None,
        compute_percent=sum(grant.compute_percent or 0 for grant in grants) or None,
        whole=any(grant.whole for grant in grants),
        card_id=Holding.of(grants[0]).card_id,
        compute_units=units or None,
        place=grants[0].place,
    )


def _lasting_idleness(entry: Entry) -> int | None:
    since = entry.idle_since
    return int(since) if since and time.time() - since >= _IDLE_SECONDS else None


def holders_text(
    host: Host, bookings: Sequence[Entry], uses: Uses, used_bytes: Mapping[str, dict[str, int]] = {}
) -> str:
    holders, beyond_bytes = {}, {key: use.taken_bytes for key, use in uses.items()}
    for entry in sorted(bookings, key=lambda entry: entry.id):
        by_device: dict[str, list[Grant]] = {}
        for grant in at_peak(entry.grants or ()):
            by_device.setdefault(grant.device_id, []).append(grant)
            overlapped = host.overlapping(grant.card_id, grant.place) if grant.place else ()
            for key in beyond_bytes.keys() & {grant.device_id, *overlapped}:
                beyond_bytes[key] -= grant.memory_bytes or 0
        if by_device:
            devices = {key: _together(grants) for key, grants in by_device.items()}
            holders[entry.id] = NodeHolder(
                name=entry.name,
                devices=devices,
                used_bytes=used_bytes.get(entry.id, {}),
                since=int(entry.granted_at) if entry.granted_at else None,
                idle_since=_lasting_idleness(entry),
                owner=None if entry.holder.pods_folder else user_name(entry.owner_uid),
            )
    return annotations.encode(
        NodeHolders(
            version=annotations.VERSION,
            holders=holders,
            outside_bytes={
                key: -(-size // _STEP_BYTES) * _STEP_BYTES
                for key, size in sorted(beyond_bytes.items())
                if size > 0
            },
            outside_work=tuple(sorted(key for key, use in uses.items() if use.outside_work)),
        )
    )
