"""Reading what the limiter counts. Its workload can write these files, so they only inform."""

import fcntl
import os
import struct
import time
from contextlib import suppress

from msgspec import Struct

from gpuyard.access.shares import MOST_PROCESSES, SLOT_BYTES, USAGE_HEAD_BYTES

# As in native/limiter/core/budget.h.
_USAGE_HEAD = "=Q16xQQQ"
# Whatever a workload writes, its figures fit a signed 64-bit number.
_MOST = 1 << 60
# As in native/limiter/cuda/neighbours.h.
_REPORT = "=qqII"
_REPORT_LASTS_NS = 1_000_000_000
_FLOCK = "hhqqi4x"


class Charged(Struct, frozen=True):
    """What a workload's living processes hold of one device, and its record since it started."""

    memory_bytes: int
    processes: int
    # These three outlast the processes. They are 0 in a usage file of version 1.
    peak_bytes: int = 0
    # Requests that the limit had no room for, also those that the program recovered from.
    refusals: int = 0
    # The largest total that a refused request would have made.
    wanted_bytes: int = 0


def charged(usage_path: str) -> Charged | None:
    """Read a usage file. A living process locks the byte that has its slot's number."""
    with suppress(OSError, struct.error), open(usage_path, "rb", buffering=0) as file:
        data = file.read(USAGE_HEAD_BYTES + SLOT_BYTES * MOST_PROCESSES)
        count, *record = struct.unpack_from(_USAGE_HEAD, data)
        sizes = [
            struct.unpack_from("=Q", data, USAGE_HEAD_BYTES + SLOT_BYTES * at)[0]
            for at in range(min(count, MOST_PROCESSES))
            if _is_locked(file.fileno(), at)
        ]
        return Charged(min(sum(sizes), _MOST), len(sizes), *(min(n, _MOST) for n in record))
    return None


def _is_locked(fd: int, offset: int) -> bool:
    asked = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    return bool(
        struct.unpack(_FLOCK, fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK
    )


def compute_percent(activity_path: str) -> float | None:
    """Over about a second. None unless a meter is running, as it only does where it matters."""
    size, now_ns = struct.calcsize(_REPORT), time.monotonic_ns()
    with suppress(OSError):
        fd = os.open(activity_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            data = os.pread(fd, size * MOST_PROCESSES, 0)
        finally:
            os.close(fd)
        reports = struct.iter_unpack(_REPORT, data[: len(data) // size * size])
        if used := [each[3] for each in reports if abs(now_ns - each[0]) < _REPORT_LASTS_NS]:
            return float(min(sum(used), 1000) / 10)
    return None
