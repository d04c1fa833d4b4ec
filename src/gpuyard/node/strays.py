"""Workloads that compute on a device that they were not granted.

A launcher that numbers cards from 0 overrides the device variables, and lands on another card.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.ledger.claims import ClaimClash, withdraw
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.ledger import Transaction
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import UNREQUESTED, Grant, Request
from gpuyard.model.units import format_bytes
from gpuyard.node.context import NodeContext
from gpuyard.node.owners import Owners
from gpuyard.node.usage import IDLE_CONTEXT_BYTES, is_small, observe
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.quotas import Accounts

REMEDY = (
    "Its launcher probably replaced CUDA_VISIBLE_DEVICES. Leave out deepspeed's --num_gpus, "
    "--include and --exclude, give accelerate --gpu_ids all, and do not set that variable in the "
    "script. Or run it with --image, where its own cards count from 0"
)


def stray_bytes(entry: Entry, bookings: Sequence[Entry], inventory: Inventory) -> dict[str, int]:
    """Return, by device id, the memory that a workload computes with where it has no grant."""
    own = {key for grant in entry.grants or () for key in (grant.device_id, grant.card_id)}
    found, owners = {}, Owners()
    for device in (x for x in inventory.walk() if x.id not in own and not x.partitions):
        # A job may have started another, or taken a lease, which is then the process's owner.
        holders = [e for e in bookings if any(g.device_id == device.id for g in e.grants or ())]
        size_bytes = sum(
            process.memory_bytes or 0
            for process in device.reading.processes or ()
            if process.kind == "compute"
            and process.name is not None
            and not (process.also_draws and is_small(process))
            and not owners.among(holders)(process.pid)
            and (owner := owners.among(bookings)(process.pid))
            and owner.id == entry.id
        )
        if size_bytes > IDLE_CONTEXT_BYTES:
            found[device.id] = size_bytes
    return found


def describe(entry: Entry, inventory: Inventory, device_id: str, size_bytes: int) -> str:
    device = next(each for each in inventory.walk() if each.id == device_id)
    asked = (grant for grant in entry.grants or () if grant.container != UNREQUESTED)
    labels = ",".join(dict.fromkeys(grant.device_label for grant in asked))
    return (
        f"it uses {format_bytes(size_bytes)} on device {inventory.label(device)}, "
        f"but was granted {f'device {labels}' if labels else 'none'}"
    )


def book_if_free(
    ctx: NodeContext, entry_id: str, lifeline: Lifeline, inventory: Inventory, device_id: str
) -> str:
    """Book a device to the workload that has strayed onto it, or say why it cannot have it.

    It is free if a new request of the same owner would be granted it whole.
    """
    claim_fds: list[int] = []
    try:
        with ctx.ledger.transaction() as ledger:
            if (entry := ledger.entries.get(entry_id)) is None:
                return ""
            host = Host(inventory)
            placed = _place(ctx, ledger, entry, device_id, inventory)
            if isinstance(placed, Refusal):
                return placed.reasons().get(device_id) or placed.describe()
            claim_fds = ctx.ledger.claims.make(placed)
            lifeline.claim_fds += claim_fds
            grants = (*(entry.grants or ()), *placed)
            ledger.put(booked := replace(entry, grants=grants, weight=host.weigh(grants)))
            ledger.check_claims()
    except ClaimClash:
        withdraw(claim_fds)
        return "another user has just been granted it"
    ctx.ledger.keep_backup(booked)
    return ""


def _place(
    ctx: NodeContext, ledger: Transaction, entry: Entry, device_id: str, inventory: Inventory
) -> tuple[Grant, ...] | Refusal:
    bookings = ledger.bookings()
    owner_of = Owners().among(bookings)

    # Of two workloads that strayed onto one free card, the first to be checked gets it.
    def without_workloads(device: Device) -> Device:
        reading = device.reading
        managed = [p for p in reading.processes or () if p.name is not None and owner_of(p.pid)]
        used_bytes = (reading.memory_used_bytes or 0) - sum(p.memory_bytes or 0 for p in managed)
        left = tuple(p for p in reading.processes or () if p not in managed)
        reading = replace(reading, processes=left, memory_used_bytes=max(used_bytes, 0))
        partitions = tuple(map(without_workloads, device.partitions))
        return replace(device, reading=reading, partitions=partitions)

    host = Host(replace(inventory, devices=tuple(map(without_workloads, inventory.devices))))
    uses = observe(host, bookings, claimed=ledger.claimed).uses
    request = Request(container=UNREQUESTED, device_ids=(device_id,))
    placed = place(host, uses, request)
    account = Accounts(host, ctx.rules(), bookings)[entry.owner_uid]
    return placed if entry.preemptible else account.within_cap(uses, [request], placed)
