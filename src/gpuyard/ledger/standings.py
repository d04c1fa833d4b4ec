"""Each user's recent use, by which the queue is ordered, and their last run times.

Any member can write these figures, so those that cannot be true are read as none.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.ledger.entries import Entry

HALF_LIFE_SECONDS = 7 * 86400
# What a card that has been held for ever counts as.
MEAN_LIFE_SECONDS = HALF_LIFE_SECONDS / math.log(2)
LONGEST_SECONDS = 1e10
_MOST_GPU_SECONDS = 1e15
_RUNS_KEPT = 8


class Run(Struct, frozen=True, array_like=True):
    devices: int
    seconds: float


class Standing(Struct, frozen=True, kw_only=True):
    # What their ended bookings have used, as it counted at the time `as_of`.
    gpu_seconds: float = 0
    as_of: float = 0
    # Their last jobs, oldest first, and when the last of those began.
    runs: tuple[Run, ...] = ()
    last_began_at: float = 0

    def used_at(self, now: float) -> float:
        if not 0 < self.gpu_seconds < _MOST_GPU_SECONDS:
            return 0
        age_seconds = now - self.as_of if self.as_of < now else 0
        return self.gpu_seconds * math.exp(-age_seconds / MEAN_LIFE_SECONDS)

    def with_use(self, gpu_seconds: float, at: float) -> "Standing":
        return replace(self, gpu_seconds=self.used_at(at) + gpu_seconds, as_of=at)

    def after(self, booking: Entry, ended_at: float) -> "Standing":
        """Return the standing once that booking has ended."""
        if booking.granted_at is None:
            return self
        seconds = max(ended_at - booking.granted_at, 0)
        standing = self.with_use(charge(booking, booking.gpus) * faded(seconds), ended_at)
        if booking.turn.gives_way_to or not is_job(booking):
            return standing
        runs = (*self.runs, Run(devices_asked(booking), seconds))[-_RUNS_KEPT:]
        return replace(standing, runs=runs, last_began_at=booking.granted_at)


def faded(seconds: float) -> float:
    """Return what that many seconds, up to now, still count as."""
    return -MEAN_LIFE_SECONDS * math.expm1(-seconds / MEAN_LIFE_SECONDS)


def charge(entry: Entry, gpus: float) -> float:
    return gpus / 2 if entry.preemptible else gpus


def is_job(entry: Entry) -> bool:
    """Whether it is neither a lease nor a pod."""
    return entry.backend != "lease" and not entry.holder.pods_folder


def devices_asked(entry: Entry) -> int:
    """Return the size by which run times are told apart. All devices count as -1."""
    return sum([-1 if request.count is None else request.count for request in entry.requests])
