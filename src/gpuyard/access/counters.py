"""The files in which the limiter counts. Its workload can write them, so they only inform."""

import fcntl
import os
import struct
import time
from contextlib import suppress

from msgspec import Struct

from gpuyard.access.shares import MOST_PROCESSES, SLOT_BYTES, USAGE_HEAD_BYTES

# As in native/limiter/core/usage.h. A file's size tells its version, and so its head's and slots'.
_LAYOUTS = {
    head + slot * MOST_PROCESSES: (head, slot)
    for head, slot in ((64, 16), (USAGE_HEAD_BYTES, SLOT_BYTES))
}
_USAGE_HEAD = "=Q16x5Q"
_UNSEEN_AT = 48
# Whatever a workload writes, its figures fit a signed 64-bit number.
_MOST = 1 << 60
# As in native/limiter/cuda/neighbours.h.
_REPORT, _USED_BITS = "=qqII", 0x3FF
_REPORT_LASTS_NS = 1_000_000_000
_FLOCK = "hhqqi4x"


class Charged(Struct, frozen=True):
    """What a workload's living processes hold of one device, and its record since it started."""

    memory_bytes: int
    processes: int
    # The rest outlasts the processes, and is 0 in a usage file of version 1.
    peak_bytes: int = 0
    # Requests that the limit had no room for, also those that the program recovered from.
    refusals: int = 0
    # The largest total that a refused request would have made.
    wanted_bytes: int = 0
    # What the driver shows beyond `memory_bytes`, which counts against the limit too.
    unseen_bytes: int = 0
    # The most of `memory_bytes` since `set_unseen` was last called.
    recent_peak_bytes: int = 0


def charged(usage_path: str) -> Charged | None:
    """Read a usage file. A living process locks the byte that has its slot's number."""
    with suppress(OSError, KeyError), open(usage_path, "rb", buffering=0) as file:
        data = file.read(max(_LAYOUTS) + 1)
        head_bytes, slot_bytes = _LAYOUTS[len(data)]
        count, *record = struct.unpack_from(_USAGE_HEAD, data)
        sizes = [
            struct.unpack_from("=Q", data, head_bytes + slot_bytes * at)[0]
            for at in range(min(count, MOST_PROCESSES))
            if _is_locked(file.fileno(), at)
        ]
        return Charged(min(sum(sizes), _MOST), len(sizes), *(min(n, _MOST) for n in record))
    return None


def set_unseen(usage_path: str, unseen_bytes: int) -> None:
    """Charge this much beside the processes' own charges, and begin a new recent peak.

    A file of version 1 is left alone, since its limiter knows neither figure.
    """
    with suppress(OSError), open(usage_path, "r+b", buffering=0) as file:
        if os.fstat(file.fileno()).st_size == max(_LAYOUTS):
            os.pwrite(file.fileno(), struct.pack("=QQ", unseen_bytes, 0), _UNSEEN_AT)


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
        fresh = (report for report in reports if abs(now_ns - report[0]) < _REPORT_LASTS_NS)
        if used := [report[3] & _USED_BITS for report in fresh]:
            return float(min(sum(used), 1000) / 10)
    return None
