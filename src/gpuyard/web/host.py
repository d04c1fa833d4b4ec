"""A host's dashboard, from the ledger's facts alone."""

import socket
import time

from msgspec.structs import replace

from gpuyard.backends.host.overview import overview
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.ledger.periods import read_period
from gpuyard.model.devices import Device
from gpuyard.model.errors import StateError
from gpuyard.node.context import ANY_MEMBER, NodeContext
from gpuyard.web import past
from gpuyard.web.dashboard import Reading
from gpuyard.web.present import Rows, present

_PRIVATE = "This is one user's private ledger. `gpuyard setup` gives a team a shared one."
# Placement knows the MPS server by its name.
_DRIVERS_OWN = "nvidia-cuda-mps"


class HostSource:
    """Reads as a member who owns nothing would, so it opens no record, not even its starter's."""

    def __init__(self, settings: Settings) -> None:
        self._ctx = NodeContext(settings, may_fork=True)
        self._ctx.uid = ANY_MEMBER

    def look(self) -> Reading:
        ctx = self._ctx
        inventory = ctx.inventory()
        devices = tuple(map(_without_program_names, inventory.devices))
        seen = overview(ctx, replace(inventory, devices=devices))
        dashboard = present(seen, socket.gethostname(), is_cluster=False)
        if not (ctx.folder.shared or inventory.simulated):
            dashboard.notices.append(_PRIVATE)
        try:
            period = read_period(ctx.folder, (now := time.time()) - 7 * DAY_SECONDS, now)
        except StateError as error:
            dashboard.notices.append(f"The history cannot be read: {error.cause}")
            return Reading(dashboard)
        bars = past.bars(period, Rows(seen).of_card)
        return Reading(replace(dashboard, past=bars, week=past.week(period)))


def _without_program_names(device: Device) -> Device:
    """Hide what outside programs are called, which is the start of their commands."""
    processes = device.reading.processes and tuple(
        replace(x, name="program") if x.name and not x.name.startswith(_DRIVERS_OWN) else x
        for x in device.reading.processes
    )
    return replace(
        device,
        reading=replace(device.reading, processes=processes),
        partitions=tuple(map(_without_program_names, device.partitions)),
    )
