"""What ran in a period, and each user's totals for it."""

import time
from collections.abc import Iterable, Iterator

from msgspec import Struct

from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.history import HOUR_SECONDS, Ended, decoded, ended
from gpuyard.ledger.store import open_table


class Totals(Struct, frozen=True, kw_only=True):
    """A user's figures for a period, or everyone's. None means that nothing was measured."""

    user: str
    # Those that started in the period. Each attempt and each task counts.
    jobs: int
    booked_gpu_hours: float
    # The part of those hours in which utilization was read, and how much of that part computed.
    measured_gpu_hours: float
    used_gpu_hours: float | None
    utilization_percent: float | None
    # Each job's peak over what it had booked, as a mean weighted by GPU-hours.
    peak_memory_percent: float | None
    total_wait_seconds: float
    mean_wait_seconds: float | None
    longest_wait_seconds: float | None


class Period(Struct, frozen=True, kw_only=True):
    since: float
    until: float
    ended: list[Ended]
    # The bookings of now, as if they had just ended.
    running: list[Ended]

    @classmethod
    def of(
        cls, ended: Iterable[Ended], running: Iterable[Ended], since: float, until: float
    ) -> "Period":
        """Return the period with those of the rows that touch it."""

        def within(rows: Iterable[Ended]) -> list[Ended]:
            return [row for row in rows if since <= row.ended_at and row.began_at < until]

        return cls(since=since, until=until, ended=within(ended), running=within(running))

    def rows(self) -> Iterator[Ended]:
        yield from self.ended
        yield from self.running

    def by_user(self) -> list[Totals]:
        """Return each user's totals, with the most GPU-hours first."""
        rows: dict[str, list[Ended]] = {}
        for row in self.rows():
            rows.setdefault(row.user, []).append(row)
        found = (self._totals(user, own) for user, own in rows.items())
        return sorted(found, key=lambda totals: (-totals.booked_gpu_hours, totals.user))

    def total(self) -> Totals:
        return self._totals("", self.rows())

    def _totals(self, user: str, rows: Iterable[Ended]) -> Totals:
        jobs = booked = measured = used = sized = filled = waited = longest = 0.0
        for row in rows:
            part = part_within(row, self.since, self.until)
            booked += part * row.gpu_seconds
            measured += part * row.busy.gpu_seconds
            used += part * min(row.busy.total, row.busy.gpu_seconds)
            sized += part * row.filled.gpu_seconds
            filled += part * min(row.filled.total, row.filled.gpu_seconds)
            # Merged jobs are taken to have started evenly.
            if starts := part if row.count > 1 else row.began_at >= self.since:
                jobs += starts * row.count
                waited += starts * row.wait_seconds
                longest = max(longest, row.longest_wait_seconds)
        busy = used / measured if measured else None
        booked = max(booked, 0)
        # A share that has grown was measured against its last size.
        measured = min(measured, booked)
        return Totals(
            user=user,
            jobs=round(jobs),
            booked_gpu_hours=round(booked / HOUR_SECONDS, 6),
            measured_gpu_hours=round(measured / HOUR_SECONDS, 6),
            used_gpu_hours=None if busy is None else round(busy * measured / HOUR_SECONDS, 6),
            utilization_percent=None if busy is None else round(100 * busy, 1),
            peak_memory_percent=round(100 * filled / sized, 1) if sized else None,
            total_wait_seconds=round(waited, 3),
            mean_wait_seconds=round(waited / jobs, 3) if jobs else None,
            longest_wait_seconds=longest if jobs else None,
        )


def part_within(row: Ended, since: float, until: float) -> float:
    """Return the fraction of a row's time that lies in a period which it touches."""
    if row.began_at == row.ended_at or (since <= row.began_at and row.ended_at <= until):
        return 1
    return (min(row.ended_at, until) - max(row.began_at, since)) / (row.ended_at - row.began_at)


def read_period(folder: StateFolder, since: float, until: float) -> Period:
    """Read what has held a device at some time in the period. Clear the dead bookings first."""
    with open_table(folder, write=False) as table:
        stored, bookings, now = table.history.stored(since), table.bookings(), time.time()
    running = (ended(booking, now) for booking in bookings if booking.grants)
    return Period.of((row for _, row in decoded(stored)), running, since, until)
