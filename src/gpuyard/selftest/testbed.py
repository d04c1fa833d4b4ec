"""The cards under test: booked whole in the host's ledger, and shared out in a private one.

So no other job can come between two steps or disturb a measurement, and the steps can book shares
that fill a card without leaving a record behind.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from gpuyard.access.allocation import allocation_of
from gpuyard.access.inheritance import without_parents_choices
from gpuyard.hardware.detection import read_host
from gpuyard.hardware.vendors import vendors_of
from gpuyard.inputs.settings import Settings
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.errors import GpuyardError, NoDevices, NoRoom
from gpuyard.model.requests import Gpus, Request
from gpuyard.model.units import GIB, MIB
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.filters import memory_room_bytes
from gpuyard.placement.host import IDLE, Host
from gpuyard.system.procfs import WORKLOAD_VARIABLE
from gpuyard.yard.api import Yard
from gpuyard.yard.lease import Lease

GPUYARD = sys.executable, "-P", "-m", "gpuyard"
JOBS_PACKAGE = "gpuyard_jobs"
# The steps' figures assume these, whatever the user has set.
_OWN_SETTINGS = {
    "GPUYARD_STRICT_COMPUTE": "false",
    "GPUYARD_OVER_SHARE": "report",
    "GPUYARD_MEMORY_OVERSUBSCRIPTION": "1",
    "GPUYARD_MIRROR": "false",
}
# Each would change which allocator a step tests, or hide the jobs' folder from Python.
_DROPPED_PREFIXES = (
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_"),
    *("CUPY_GPU_MEMORY_LIMIT", "PYTHONSAFEPATH"),
)
_CACHE_VARIABLES = "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR"


def usable_cards(inventory: Inventory) -> list[Device]:
    """Return the NVIDIA cards that can be shared, or say why there is none."""
    if inventory.simulated:
        raise NoDevices("a simulated host has no GPU to test", "Run it without --simulate.")
    cards = [card for card in inventory.devices if card.vendor == "nvidia"]
    if not cards:
        reasons = "".join(f": {x.reason}" for x in inventory.vendors if x.vendor == "nvidia")
        cause = f"there is no NVIDIA GPU to test{reasons.rstrip(': ')}"
        raise NoDevices(
            cause, "See `gpuyard doctor`. The self-test has no steps for other vendors."
        )
    if all(card.partition_mode for card in cards):
        remedy = "Run it on a host with a card that is not."
        raise NoDevices("every card is in MIG mode, and a partition cannot be shared", remedy)
    return [card for card in cards if not card.partition_mode]


def within_allocation(ids: Sequence[str], inventory: Inventory, settings: Settings) -> list[str]:
    """Return those that the caller's own CUDA_VISIBLE_DEVICES leaves, as under Slurm."""
    allocation = allocation_of(os.environ, inventory, vendors_of(settings.vendors), "nvidia")
    if not allocation:
        return list(ids)
    if allowed := [each for each in ids if each in allocation.device_ids]:
        return allowed
    cause = f"your {allocation.variable} leaves no card that can be shared"
    raise NoDevices(cause, "Unset it, or name a card with --device.")


@contextmanager
def reserve(
    yard: Yard, gpus: Gpus, wait_seconds: float, tell: Callable[[str], None]
) -> Iterator[Lease]:
    """Book the cards under a name that tells others why, and leave no record of it."""
    name = f"selftest-{os.getpid()}"
    try:
        lease = yard.reserve(gpus, name=name, no_wait=True)
    except NoRoom as error:
        if not wait_seconds:
            raise
        tell(f"waiting for a card: {error.cause}")
        lease = yard.reserve(gpus, name=name, timeout_seconds=wait_seconds)
    try:
        yield lease
    finally:
        lease.release()
        with suppress(GpuyardError):
            yard.job(name, on="local").remove()


@contextmanager
def kept_awake(inventory: Inventory, lease: Lease, settings: Settings) -> Iterator[None]:
    """Hold the cards' nodes open.

    Without persistence mode the driver shuts a card down when its last user goes, and each of a
    hundred jobs would wait seconds for it to start again.
    """
    booked = {grant.card_id for grant in lease.grants}
    with ExitStack() as nodes:
        for card in (each for each in inventory.devices if each.id in booked):
            with suppress(OSError):
                path = f"{settings.sysroot or ''}/dev/nvidia{card.minor_number}"
                nodes.callback(os.close, os.open(path, os.O_RDWR))
        yield


@contextmanager
def scratch_folder(settings: Settings) -> Iterator[Path]:
    """The limiter is loaded from it, which a temporary folder mounted noexec would not allow."""
    parent = tempfile.gettempdir()
    if os.statvfs(parent).f_flag & os.ST_NOEXEC:
        parent = NodeContext(settings).user_folder.shown_path
    name = tempfile.mkdtemp(prefix="gpuyard-selftest-", dir=parent)
    try:
        yield Path(name)
    finally:
        # Twice, since a helper that has not ended yet may log the first deletion in it.
        for _ in range(2):
            shutil.rmtree(name, ignore_errors=True)


class Testbed:
    def __init__(self, settings: Settings, config: str | None, lease: Lease, folder: Path) -> None:
        self.folder = folder
        self.ctx = NodeContext(replace(settings, home=str(folder / "state")))
        shutil.copytree(Path(__file__).with_name("jobs"), folder / JOBS_PACKAGE)
        inherited = without_parents_choices(os.environ).items()
        self.env = {
            name: text for name, text in inherited if not name.startswith(_DROPPED_PREFIXES)
        }
        self.env |= _OWN_SETTINGS | {name: str(folder / name.lower()) for name in _CACHE_VARIABLES}
        # The last keeps the lease for as long as a job outlives a self-test that was killed.
        self.env |= {
            "GPUYARD_HOME": self.ctx.folder.root,
            "GPUYARD_SYSROOT": settings.sysroot or "",
            "GPUYARD_CONFIG": os.path.abspath(config) if config else "",
            WORKLOAD_VARIABLE: lease.env[WORKLOAD_VARIABLE],
        }
        inventory = self.look()
        by_id = {card.id: card for card in inventory.devices}
        self.cards: Sequence[Device] = [by_id[grant.device_id] for grant in lease.grants]
        self.idle_bytes = self.cards[0].reading.memory_used_bytes or 0
        self.room_bytes = _room_bytes(inventory, self.cards[0])
        # Three must fit at once.
        self.share_bytes = min(4 * GIB, self.room_bytes // 3 // (2 * MIB) * 2 * MIB)
        # Of the kernel `work`: its rounds for 1 ms, and how many such run in a second when alone.
        self.calibration: tuple[int, float] | None = None

    def look(self) -> Inventory:
        return read_host(self.ctx.settings, links=False, slow_readings=False)

    def first_card_now(self) -> Device:
        for card in self.look().devices:
            if card.id == self.cards[0].id:
                return card
        raise GpuyardError("the driver no longer lists the card")


def _room_bytes(inventory: Inventory, card: Device) -> int:
    """Return what shares can book of the card together, in whole pages."""
    host = Host(inventory)
    use = observe(host, []).uses.get(card.id, IDLE)
    if (room_bytes := memory_room_bytes(host.by_id[card.id], use, Request())) <= 0:
        raise NoDevices(f"{card.name} has no memory of a known size to share")
    return room_bytes // (4 * MIB) * 4 * MIB
