"""What a host has. `None` always means unknown, never zero."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

Health = Literal["healthy", "unhealthy", "unknown"]
Fabric = Literal[
    "nvlink", "nvswitch", "xgmi", "hccs", "sio", "ub", "mlulink", "metaxlink", "mtlink", "icn"
]
# Whether the driver lets any number of processes compute on a card, only one, or none.
ComputeMode = Literal["default", "exclusive_process", "prohibited"]
# How the health reason of a card that was taken out of service begins.
CORDONED = "cordoned by "
# Nearest first, named as nvidia-smi names them.
PciePath = Literal["pix", "pxb", "phb", "node", "sys"]


class Record(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of immutable structures that are strict about their fields when read from a file."""


class Process(Record, frozen=True, kw_only=True):
    """A process that the driver lists. `name` and `uid` are None if it cannot be seen from here."""

    pid: int
    memory_bytes: int | None = None
    kind: Literal["compute", "graphics"] = "compute"
    name: str | None = None
    uid: int | None = None
    # A compute process that has a graphics context too, as a remote desktop has.
    also_draws: bool = False
    # Its own part of the device's utilisation. It is read only where several processes compute.
    utilization_percent: float | None = None


class Reading(Record, frozen=True, kw_only=True):
    """One sample of what changes from moment to moment."""

    memory_used_bytes: int | None = None
    utilization_percent: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    uncorrected_ecc_errors: int | None = None
    processes: tuple[Process, ...] | None = None


class Profile(Record, frozen=True, kw_only=True):
    """A kind of partition that a card can make: `size` memory slices, from any of `starts`."""

    name: str
    memory_bytes: int
    compute_units: int
    size: int
    starts: tuple[int, ...]


class Place(Record, frozen=True, kw_only=True):
    """A profile on some of a card's memory slices."""

    profile: str
    start: int
    size: int

    def overlaps(self, other: "Place") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size

    def id_on(self, card_id: str) -> str:
        """Return an id that stands for the partition until it is made and has one of its own."""
        return f"{card_id}-{self.profile}-at-{self.start}"


class Instance(Record, frozen=True, kw_only=True):
    """A MIG GPU instance. It takes its place even if no partition has been made in it."""

    gpu_instance_id: int
    place: Place
    # Made for one workload, and destroyed after it.
    is_temporary: bool = False


class Layout(Record, frozen=True, kw_only=True):
    """How a card in MIG mode is cut, and how it could be."""

    profiles: tuple[Profile, ...] = ()
    instances: tuple[Instance, ...] = ()
    # Why the driver does not say.
    problem: str = ""
    # The settings let gpuyard make and destroy partitions on it.
    is_handed_over: bool = False


class Device(Record, frozen=True, kw_only=True):
    """A card, or a partition of one. `id` is its only identity."""

    id: str
    vendor: str
    index: int
    name: str
    memory_bytes: int | None = None
    # The part of `memory_bytes` that the driver keeps for itself.
    reserved_bytes: int | None = None
    compute_mode: ComputeMode | None = None
    health: Health = "unknown"
    health_reason: str = ""
    # It has no memory of its own, so `memory_bytes` is the RAM that it can use.
    unified_memory: bool = False
    drives_display: bool | None = None
    pci_address: str | None = None
    numa_node: int | None = None
    cpus: str | None = None
    minor_number: int | None = None
    render_node: str | None = None
    # Nodes that only the driver can name, besides those that follow from `minor_number`.
    device_nodes: tuple[str, ...] = ()
    # Where a board carries several chips, each is a device.
    board_number: int | None = None
    chip_number: int | None = None
    # What the vendor's runtime calls the device, where that is not its id.
    selector: str | None = None
    driver_version: str | None = None
    # The driver's CUDA version, or the vendor's like.
    runtime_version: str | None = None
    # On AMD, the gfx target.
    architecture: str | None = None
    # Which build of the vendor's software it runs, where that goes by chip.
    variant: str | None = None
    # HBM or DDR.
    memory_kind: str | None = None
    compute_capability: str | None = None
    # CUDA cores.
    cores: int | None = None
    # AMD's compute units, or a MIG instance's SMs.
    compute_units: int | None = None
    # Where a mask confines a share to some compute units: how many must be taken together.
    compute_unit_group: int | None = None
    power_limit_watts: float | None = None
    fabric_clique: str | None = None
    # Whether each of its NVLinks, ICN links or MTLinks is up.
    fabric_links_up: tuple[bool, ...] = ()
    # Those of its own RDMA ports, each with its prefix length.
    roce_addresses: tuple[str, ...] = ()
    roce_gateways: tuple[str, ...] = ()
    profile: str | None = None
    gpu_instance_id: int | None = None
    compute_instance_id: int | None = None
    # The driver's file by which its runtime finds a partition.
    config_file: str | None = None
    # A program that has it can use no other device.
    serves_alone: bool = False
    # Nothing would confine a process on the host to it.
    needs_container: bool = False
    # A MIG instance has its card's temperature and power, and its own utilisation only with GPM.
    reading: Reading = Reading()
    # Set on a card that is only ever allocated through its partitions, even if it has none.
    partition_mode: str | None = None
    partitions: tuple["Device", ...] = ()
    layout: Layout | None = None
    # Of a partition that was made for one workload, and that no other can have.
    is_temporary: bool = False
    # Of a partition whose card has no `layout` to say where it lies.
    place: Place | None = None
    # Of the vendor's management library, where that is numbered apart from the driver.
    library_version: str | None = None

    @property
    def is_cordoned(self) -> bool:
        return self.health == "unhealthy" and self.health_reason.startswith(CORDONED)

    @property
    def is_lost(self) -> bool:
        """Whether the driver lists it but can no longer read it."""
        return self.health == "unhealthy" and self.reading.memory_used_bytes is None

    @property
    def bookable_bytes(self) -> int | None:
        """The memory that programs can allocate."""
        return self.memory_bytes and self.memory_bytes - (self.reserved_bytes or 0)

    def partition(self, profile: Profile) -> "Device":
        """Return what a partition of this profile would be like, but for its identity."""
        return replace(
            self,
            name=f"{self.name} MIG {profile.name}",
            memory_bytes=profile.memory_bytes,
            reserved_bytes=None,
            compute_units=profile.compute_units,
            cores=None,
            profile=profile.name,
            reading=Reading(),
            partition_mode=None,
            partitions=(),
            layout=None,
        )


class VendorState(Record, frozen=True, kw_only=True):
    vendor: str
    state: Literal["found", "absent", "broken"]
    reason: str = ""


class Nic(Record, frozen=True, kw_only=True):
    """An RDMA adapter."""

    name: str
    pci_address: str | None = None
    numa_node: int | None = None
    active: bool | None = None


class NumaNode(Record, frozen=True, kw_only=True):
    id: int
    cpus: str = ""
    socket: int | None = None


class Link(Record, frozen=True, kw_only=True):
    """How card `a` reaches `b`, which is another card's id or a NIC's name."""

    a: str
    b: str
    pcie: PciePath | None = None
    fabric: Fabric | None = None
    fabric_links: int | None = None


class Topology(Record, frozen=True, kw_only=True):
    links: tuple[Link, ...] = ()
    nics: tuple[Nic, ...] = ()
    numa_nodes: tuple[NumaNode, ...] = ()
    # By card id: its host bridge, such as pci0000:15.
    pcie_roots: dict[str, str] = field(default_factory=dict)

    def by_pair(self) -> dict[tuple[str, str], Link]:
        """Return each link under both orders of its ends."""
        return {pair: link for link in self.links for pair in ((link.a, link.b), (link.b, link.a))}


class Inventory(Record, frozen=True, kw_only=True):
    """A host's vendors, devices and topology at one moment."""

    simulated: bool = False
    vendors: tuple[VendorState, ...] = ()
    devices: tuple[Device, ...] = ()
    topology: Topology = Topology()

    def walk(self) -> Iterator[Device]:
        """Yield each card, followed by its partitions."""
        for card in self.devices:
            yield card
            yield from card.partitions

    def label(self, device: Device) -> str:
        """Return the shortest text that `--device` takes for it. Indexes repeat between vendors."""
        mixed = any(card.vendor != device.vendor for card in self.devices)
        return f"{device.vendor}:{device.index}" if mixed else str(device.index)


def partition_index(highest_card_index: int, card_position: int, slots: int, slot: int) -> int:
    """Return a partition's index.

    Each card owns a block of indexes, so partitioning one never renumbers another's.
    """
    return highest_card_index + 1 + card_position * slots + slot


def normalize_pci_address(text: str) -> str | None:
    """Return the kernel's spelling of an address. NVML writes eight domain digits, in capitals."""
    match = re.fullmatch(
        r"(?:([\da-f]+):)?([\da-f]+):([\da-f]+)\.([0-7])", text.strip().lower(), re.ASCII
    )
    if match is None:
        return None
    domain, bus, slot, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function}"
