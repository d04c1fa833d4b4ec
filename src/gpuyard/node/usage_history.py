"""What a workload has used of each grant over its life, from the driver and from the limiter."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.ledger.entries import Entry, Measured
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import StateError
from gpuyard.model.requests import Grant
from gpuyard.model.usage import GrantUsage
from gpuyard.node import readings
from gpuyard.node.context import NodeContext
from gpuyard.node.owners import Owners

# At the usual pace of looks, after a minute and then every five.
_FIRST_NOTED_LOOK, _LOOKS_BETWEEN_NOTES = 12, 60


def note_in_ledger(usage: Sequence[GrantUsage], ctx: NodeContext, entry: Entry, look: int) -> None:
    """Give the ledger the figures at some looks, so that reports have a job that runs for weeks."""
    if usage and look % _LOOKS_BETWEEN_NOTES == _FIRST_NOTED_LOOK:
        with suppress(StateError):
            ctx.ledger.amend(entry.id, lambda stored: replace(stored, measured=Measured.of(usage)))


def with_sample(
    history: Sequence[GrantUsage], ctx: NodeContext, entry: Entry, inventory: Inventory
) -> tuple[GrantUsage, ...]:
    """Return the history after one more look at the driver. A simulated host has none."""
    if ctx.settings.simulate:
        return with_counters(history, ctx, entry)
    owners, by_id = Owners(), {device.id: device for device in inventory.walk()}
    sampled = []
    for grant in readings.with_use(ctx, [entry], inventory, owners)[entry.id]:
        usage = _of(history, grant)
        if device := by_id.get(grant.device_id):
            usage = usage.with_peak(readings.memory_used_bytes(grant, device)).with_utilization(
                _utilization_percent(entry, grant, device, owners)
            )
            usage = replace(usage, device_bytes=device.bookable_bytes)
        sampled.append(usage)
    return with_counters(sampled, ctx, entry)


def with_counters(
    history: Sequence[GrantUsage], ctx: NodeContext, entry: Entry
) -> tuple[GrantUsage, ...]:
    """Return the history with the limiter's own figures, which miss nothing between two looks."""
    found = {(each.container, each.device_id): each for each in history}
    for grant in entry.grants or ():
        counted = readings.charged(ctx, entry, grant)
        if counted and (counted.peak_bytes or counted.refusals):
            found[grant.container, grant.device_id] = replace(
                _of(history, grant).with_peak(counted.peak_bytes),
                refusals=counted.refusals,
                wanted_bytes=counted.wanted_bytes or None,
            )
    return tuple(found.values())


def _of(history: Sequence[GrantUsage], grant: Grant) -> GrantUsage:
    key = grant.container, grant.device_id
    blank = GrantUsage(container=grant.container, device_id=grant.device_id)
    return next((each for each in history if (each.container, each.device_id) == key), blank)


def _utilization_percent(
    entry: Entry, grant: Grant, device: Device, owners: Owners
) -> float | None:
    """Return how busy the workload keeps the device. None where its part cannot be told apart."""
    if grant.whole and not grant.overbooks:
        return device.reading.utilization_percent
    if grant.compute_used_percent is not None:
        return grant.compute_used_percent
    listed = [each for each in device.reading.processes or () if each.kind == "compute"]
    if device.reading.processes is None or any(each.name is None for each in listed):
        return None
    own = [each for each in listed if owners.among([entry])(each.pid)]
    if own and len(own) == len(listed):
        return device.reading.utilization_percent
    percents = [each.utilization_percent for each in own]
    return None if None in percents else min(sum(filter(None, percents)), 100)
