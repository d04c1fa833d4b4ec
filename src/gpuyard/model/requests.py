"""What a user asks for, what placement works on, and what it gives."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from gpuyard.model import checks
from gpuyard.model.devices import Place
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.units import format_bytes, parse_bytes, parse_percent

Isolation = Literal["exclusive", "hardware", "library", "none"]
# Init containers run one after another, beside the sidecars and before the main ones.
Role = Literal["init", "sidecar", "main"]
MOST_DEVICES = 4096
# The `container` of a grant for a free device that a workload began to use without asking.
UNREQUESTED = ""
ISOLATION_CHOICES = ("auto", "hardware", "library", "none")


class Gpus(Struct, frozen=True, kw_only=True):
    """The devices that a workload asks for: whole ones, unless `memory` or `compute` is given."""

    count: int | Literal["all"] = 1
    memory: str | None = None
    compute: int | None = None
    vendor: str | None = None
    model: str | None = None
    devices: Sequence[str | int] = ()
    include: Sequence[str | int] = ()
    policy: str | None = None
    numa_node: int | None = None
    strict: bool = False
    nics: bool = False
    pin_cpus: bool = False
    bind_memory: bool = False
    isolation: Literal["auto", "hardware", "library", "none"] = "auto"
    strict_compute: bool = False
    overbook: bool = False

    def __post_init__(self) -> None:
        if self.count != "all":
            checks.check_integer(self.count, "count", 0, MOST_DEVICES)
        if self.compute is not None:
            checks.check_integer(self.compute, "compute", 1, 100)
        if self.numa_node is not None:
            checks.check_integer(self.numa_node, "numa_node", 0, 4095)
        self.memory_share()
        checks.check_choice(self.isolation, "isolation", ISOLATION_CHOICES)
        if self.strict_compute is True and self.compute is None:
            raise InvalidField("strict_compute", "there is no compute share", "Give one.")
        if self.strict_compute is True and self.isolation == "none":
            raise InvalidField(
                "strict_compute", "nothing would enforce it", "Leave out isolation none."
            )
        for field in ("vendor", "model", "policy"):
            if (text := getattr(self, field)) is not None:
                checks.check_text(text, field)
        for field in ("strict", "nics", "pin_cpus", "bind_memory", "strict_compute"):
            checks.check_flag(getattr(self, field), field)
        for field in ("devices", "include"):
            ids = checks.as_tuple(getattr(self, field), field)
            force_setattr(self, field, tuple(str(each) for each in ids))
        for field in ("memory", "compute", "devices", "include"):
            if self.count == 0 and getattr(self, field):
                raise InvalidField(
                    field, "is given, but no device is asked for", "Remove it, or raise the count."
                )
        self._check_overbook()

    def _check_overbook(self) -> None:
        checks.check_flag(self.overbook, "overbook")
        if self.overbook and not (self.devices or self.count == "all"):
            raise InvalidField("overbook", "needs to know which devices", "Name them, or take all.")
        if self.overbook and (self.memory or self.compute or self.isolation != "auto"):
            remedy = "Leave out memory, compute and isolation."
            raise InvalidField("overbook", "takes whole devices, and promises nothing", remedy)

    def memory_share(self) -> tuple[int | None, float | None]:
        """Return the bytes, or else percent, of each device. Compute alone sets that percentage."""
        if self.memory is None:
            return None, self.compute
        if not isinstance(self.memory, str):
            raise InvalidField(
                "memory", f"{quote(self.memory)} has no unit", "Write text such as '8Gi' or '25%'."
            )
        if self.memory.rstrip().endswith("%"):
            return None, parse_percent(self.memory, "memory")
        return parse_bytes(self.memory, "memory"), None


NO_GPUS = Gpus(count=0)


class Steps(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Placement steps by name. `filters` run in addition to those that always do."""

    filters: tuple[str, ...] = ()
    scores: tuple[str, ...] = ("numa", "binpack")
    bind: str = "affinity"


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """One container's `Gpus`, with units read and devices named by id."""

    container: str = "main"
    role: Role = "main"
    count: int | None = 1  # None is every device that matches
    memory_bytes: int | None = None
    memory_percent: float | None = None
    compute_percent: int | None = None
    vendor: str | None = None
    model: str | None = None
    # Any of these, by its exact name.
    models: tuple[str, ...] = ()
    device_ids: tuple[str, ...] = ()
    # The caller's variable that `device_ids` came from, if the request itself named none.
    narrowed_by: str = ""
    include_ids: tuple[str, ...] = ()
    excluded_ids: tuple[str, ...] = ()
    numa_node: int | None = None
    one_numa_node: bool = False
    strict: bool = False
    steps: Steps = Steps()
    oversubscription: float = 1
    strict_compute: bool = False
    # Only a partition with memory of its own will do, and percentages are of its card.
    needs_hardware: bool = False
    may_make_partitions: bool = False
    # It takes its devices whoever holds them, and even if they are faulty.
    overbook: bool = False
    is_local_process: bool = False

    @property
    def whole(self) -> bool:
        return self.memory_bytes is None and self.memory_percent is None

    def bytes_of(self, capacity_bytes: int) -> int:
        """Return what this request takes of a device of that size."""
        if self.memory_percent is not None:
            # Rounded down in integers, so that five times 20% always fits.
            return capacity_bytes * round(self.memory_percent * 10_000) // 1_000_000
        return self.memory_bytes or capacity_bytes

    def caps_compute(self, *, masked: bool) -> bool:
        return bool(self.compute_percent) and (self.strict_compute or masked)

    def describe(self) -> str:
        kind = "partition" if self.needs_hardware else "device"
        devices = {None: f"all {kind}s", 1: f"1 {kind}"}.get(self.count, f"{self.count} {kind}s")
        if self.whole:
            return devices
        share = (
            format_bytes(self.memory_bytes) if self.memory_bytes else f"{self.memory_percent:g}%"
        )
        if self.compute_percent:
            share += f" and {self.compute_percent}% compute"
        if self.needs_hardware:
            return f"{devices} of {share}"
        return f"{share} of {devices}" if self.count == 1 else f"{share} each of {devices}"


class Grant(Struct, frozen=True, kw_only=True):
    """One container's booking on one device."""

    container: str
    device_id: str
    memory_bytes: int | None
    compute_percent: int | None
    isolation: Isolation
    whole: bool
    card_id: str
    # The device as `devices` labelled it at the time. For people to read, never a key.
    device_label: str
    role: Role = "main"
    # Its compute share is a cap even while the device is idle.
    strict_compute: bool = False
    # It was taken regardless of others, and nothing limits it.
    overbooks: bool = False
    # Why a share has no isolation.
    isolation_note: str = ""
    # Where a mask confines a compute share, its units, as ranges.
    compute_units: str | None = None
    # How many times over its owner lets the device's memory be booked.
    oversubscription: float = 1
    # Readings, which only a status has.
    memory_used_bytes: int | None = None
    compute_used_percent: float | None = None
    # Of a partition that is made for it. It holds that place even while nothing is there.
    place: Place | None = None

    @property
    def planned_id(self) -> str:
        """The device as placement knows it."""
        return self.place.id_on(self.card_id) if self.place else self.device_id


def at_peak(grants: Sequence[Grant]) -> Sequence[Grant]:
    """Return grants that add up to a workload's peak.

    Init containers count only for what they need beyond the others.
    """
    peak = [grant for grant in grants if grant.role != "init"]
    for grant in (each for each in grants if each.role == "init"):
        reused = [e for e in peak if e.device_id == grant.device_id and e.role != "sidecar"]
        memory_bytes = (grant.memory_bytes or 0) - sum(e.memory_bytes or 0 for e in reused)
        percent = (grant.compute_percent or 0) - sum(e.compute_percent or 0 for e in reused)
        peak.append(
            replace(grant, memory_bytes=max(memory_bytes, 0), compute_percent=max(percent, 0))
        )
    return peak
