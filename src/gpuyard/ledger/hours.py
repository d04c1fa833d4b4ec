"""GPU-hours by user and UTC day. They are added in the transaction that ends a booking."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from gpuyard.ledger.entries import Entry
from gpuyard.system.procfs import user_name

DAY_SECONDS = 86400
# A uid, a day since the epoch, and GPU-seconds.
Row = tuple[int, int, float]


class Hours(Struct, frozen=True, kw_only=True):
    owner: str
    uid: int
    gpu_hours: float
    # What they hold at this moment, by the same weights.
    gpus_now: float


def rows_of(entry: Entry, gpus: float, until: float) -> Iterator[Row]:
    """Yield a row for each day on which the entry held that many GPUs."""
    start = entry.granted_at or until
    while gpus and start < until:
        day = int(start // DAY_SECONDS)
        end = min((day + 1) * DAY_SECONDS, until)
        yield entry.owner_uid, day, gpus * (end - start)
        start = end


def by_user(stored: Iterable[Row], bookings: Iterable[Entry], first_day: int) -> list[Hours]:
    """Sum each user's hours, ended and running, with the most first."""
    now, rows = time.time(), list(stored)
    seconds: dict[int, float] = defaultdict(float)
    held: dict[int, float] = defaultdict(float)
    for entry in bookings:
        rows += rows_of(entry, entry.gpus, now)
        held[entry.owner_uid] += entry.gpus
    for uid, day, gpu_seconds in rows:
        if day >= first_day:
            seconds[uid] += gpu_seconds
    return [
        Hours(
            owner=user_name(uid),
            uid=uid,
            gpu_hours=round(max(seconds[uid], 0) / 3600, 6),
            gpus_now=round(held[uid], 6),
        )
        for uid in sorted(seconds, key=lambda uid: -seconds[uid])
    ]
