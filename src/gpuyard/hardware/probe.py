"""The contract between detection and a vendor's detector."""

import os
from collections.abc import Callable
from importlib import import_module
from time import monotonic
from typing import Literal

from msgspec import Struct

from gpuyard.hardware.vendors import Vendor
from gpuyard.model.devices import Device, Link, Process
from gpuyard.system import procfs
from gpuyard.system.sysfs import list_names, read_table

SEE_KERNEL_LOG = "look for driver errors in the kernel log"


class DriverError(Exception):
    """A driver's failure. Its text is the reason why a vendor is broken, or a card unhealthy."""


class Detection(Struct, frozen=True):
    state: Literal["found", "absent", "broken"]
    reason: str = ""
    devices: tuple[Device, ...] = ()
    # Whatever the driver knows of each pair. The rest is filled in from the PCI tree.
    links: tuple[Link, ...] = ()


class Probe:
    """One run of one detector. `root` stands before /sys and /proc, and is empty on a host."""

    def __init__(self, vendor: Vendor, root: str, *, links: bool, slow_readings: bool) -> None:
        self.vendor = vendor
        self.root = root
        self.wants_links = links
        self.wants_slow_readings = slow_readings
        # A full path, or a name for the loader to find.
        self.library_path = ""
        self.report_step: Callable[[str], object] | None = None
        self.begin("detection")

    def begin(self, step: str) -> None:
        """Restart the timeout: it catches a hung call, not a host with many slow cards."""
        self.step = step
        self.step_began_seconds = monotonic()
        if self.report_step:
            self.report_step(step)

    def run(self) -> Detection:
        try:
            detector = import_module(f"gpuyard.hardware.{self.vendor.detector}")
            found: Detection = detector.detect(self)
        except DriverError as error:
            return Detection("broken", str(error))
        except Exception as error:  # noqa: BLE001 - whatever a driver does is that vendor's result
            return Detection("broken", f"{self.step} failed: {type(error).__name__}: {error}")
        return found

    def timed_out(self, timeout_seconds: float) -> Detection:
        return Detection(
            "broken", f"{self.step} timed out after {timeout_seconds:g} s; {SEE_KERNEL_LOG}"
        )

    def system_memory(self) -> tuple[int | None, int | None]:
        """Return the total and used bytes of RAM."""
        kib = read_table(f"{self.root}/proc/meminfo")
        total, available = kib.get("MemTotal"), kib.get("MemAvailable")
        if total is None:
            return None, None
        return total << 10, None if available is None else (total - available) << 10

    def process(
        self, pid: int, memory_bytes: int | None, kind: Literal["compute", "graphics"] = "compute"
    ) -> Process:
        """Name a process that the driver lists, unless the number means another one here."""
        folder = f"{self.root}/proc/{pid}"
        stat = procfs.stat(pid, self.root)
        uid = read_table(f"{folder}/status").get("Uid")
        if stat and (procfs.sees_host_pids(self.root) or self._has_device_open(folder)):
            return Process(pid=pid, memory_bytes=memory_bytes, kind=kind, name=stat.name, uid=uid)
        return Process(pid=pid, memory_bytes=memory_bytes, kind=kind)

    def _has_device_open(self, process_folder: str) -> bool:
        for fd in list_names(f"{process_folder}/fd"):
            try:
                if os.readlink(f"{process_folder}/fd/{fd}").startswith(self.vendor.node_prefixes):
                    return True
            except OSError:
                continue
        return False
