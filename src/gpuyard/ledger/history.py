"""The bookings that have ended, kept for 90 days in a bounded number of rows.

A booking's end appends one row. When there are too many, like rows are merged into one that has
their sums, so a sweep loses its own detail, but neither its totals nor anyone else's history.
Any member can write the rows, so one that cannot be true is read as none.
"""

import os
import sqlite3
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuyard.ledger.entries import Entry, EpochSeconds, Measured
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.model.names import split_task
from gpuyard.model.requests import at_peak
from gpuyard.model.usage import GrantUsage
from gpuyard.system.procfs import user_name

HOUR_SECONDS = 3600
KEPT_DAYS = 90
MOST_ROWS = 20_000
# Counting the rows reads them all, so only one end in this many does.
_COUNT_EVERY = 250
_LONGEST_NAME = 120
_Amount = Annotated[float, Meta(ge=0, le=1e20)]


class Mean(Struct, frozen=True, array_like=True):
    """A mean of fractions, weighted by GPU-seconds, in a form that can be added to others."""

    total: _Amount = 0
    gpu_seconds: _Amount = 0

    def times(self, factor: float) -> "Mean":
        return Mean(self.total * factor, self.gpu_seconds * factor)


class Ended(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One booking that has ended, or `count` of one user's that were merged.

    With a count of 0 it corrects a resized booking, whose own row has only its last size.
    """

    uid: int
    # Who stands for that uid, as for a pod.
    owner: str = ""
    # Of merged rows: the name or the array that they all have, if there is one.
    name: str
    began_at: EpochSeconds
    ended_at: EpochSeconds
    # Each card's id, with its label at the time.
    cards: dict[str, str] = {}
    count: Annotated[int, Meta(ge=0, le=1 << 40)] = 1
    # These three are sums. GPU-seconds are negative where a share has grown.
    gpu_seconds: Annotated[float, Meta(ge=-1e20, le=1e20)]
    run_seconds: _Amount = 0
    wait_seconds: _Amount = 0
    longest_wait_seconds: _Amount = 0
    # How many devices it had, or the most that any had. Likewise for the memory.
    devices: Annotated[int, Meta(ge=0, le=1 << 20)] = 1
    is_share: bool = False
    booked_memory_bytes: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    peak_memory_bytes: Annotated[int, Meta(ge=0, le=1 << 62)] | None = None
    # How much of the booked compute was used, and of the booked memory at the peak.
    busy: Mean = Mean()
    filled: Mean = Mean()
    time_limit_seconds: float | None = None
    priority: int = 0
    preemptible: bool = False

    @property
    def user(self) -> str:
        return self.owner or user_name(self.uid)

    @property
    def family(self) -> str:
        """Its array's name if it is a task, and else its own."""
        return (split_task(self.name) or (self.name,))[0]

    def lasting_until(self, ended_at: float) -> "Ended":
        """Return the row of a booking that has gone on since."""
        seconds = max(ended_at - self.began_at, self.run_seconds)
        gpus = self.gpu_seconds / self.run_seconds if self.run_seconds else self.devices
        growth = seconds / self.run_seconds if self.run_seconds else 1
        return replace(
            self,
            ended_at=self.began_at + seconds,
            run_seconds=seconds,
            gpu_seconds=gpus * seconds,
            busy=self.busy.times(growth),
            filled=self.filled.times(growth),
        )

    def with_use(self, measured: Measured) -> "Ended":
        changed, gpu_seconds = self, max(self.gpu_seconds, 0)
        if measured.mean_utilization_percent is not None:
            fraction = measured.mean_utilization_percent / 100
            if self.is_share and gpu_seconds:  # Its figure is of the whole device.
                fraction *= self.devices * self.run_seconds / gpu_seconds
            changed = replace(changed, busy=Mean(min(fraction, 1), 1).times(gpu_seconds))
        if measured.peak_memory_bytes is not None:
            changed = replace(changed, peak_memory_bytes=measured.peak_memory_bytes)
            if self.booked_memory_bytes:
                fraction = measured.peak_memory_bytes / self.booked_memory_bytes
                changed = replace(changed, filled=Mean(min(fraction, 1), 1).times(gpu_seconds))
        return changed


def ended(booking: Entry, ended_at: float) -> Ended:
    """Return the row that a booking has if it ends then."""
    grants, began_at = booking.grants or (), min(booking.granted_at or ended_at, ended_at)
    wait_seconds = round(max(began_at - max(booking.arrived_at, booking.eligible_at), 0), 3)
    row = Ended(
        uid=booking.owner_uid,
        owner=booking.owner[:_LONGEST_NAME],
        name=booking.name[:_LONGEST_NAME],
        began_at=began_at,
        ended_at=ended_at,
        cards={x.card_id[:_LONGEST_NAME]: x.device_label[:_LONGEST_NAME] for x in grants},
        gpu_seconds=round(booking.gpus * (ended_at - began_at), 6),
        run_seconds=round(ended_at - began_at, 6),
        wait_seconds=wait_seconds,
        longest_wait_seconds=wait_seconds,
        devices=len({grant.device_id for grant in grants}),
        is_share=not all(grant.whole for grant in grants),
        booked_memory_bytes=sum(grant.memory_bytes or 0 for grant in at_peak(grants)),
        time_limit_seconds=booking.time_limit_seconds,
        priority=booking.priority,
        preemptible=booking.preemptible,
    )
    return row.with_use(booking.measured) if booking.measured else row


def decoded(stored: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, Ended]]:
    """Yield each row with its number, and leave out the damaged."""
    decode = msgspec.json.Decoder(Ended).decode
    for number, data in stored:
        try:
            row = decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError, RecursionError):
            continue
        if row.began_at <= row.ended_at:
            yield number, row


class History:
    """The table, inside a transaction of the ledger's."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def stored(self, since: float) -> list[tuple[int, bytes]]:
        """Return the rows that end from then on, to be decoded once the ledger is unlocked."""
        query = "SELECT number, CAST(ended AS BLOB) FROM history WHERE ended_at >= ? ORDER BY 1"
        return self._connection.execute(query, (since,)).fetchall()

    def latest(self) -> tuple[int, bytes] | None:
        query = "SELECT number, CAST(ended AS BLOB) FROM history ORDER BY 1 DESC LIMIT 1"
        found: tuple[int, bytes] | None = self._connection.execute(query).fetchone()
        return found

    def identity(self) -> int:
        """Return a number that tells this ledger from any that replaces it. It may write."""
        number: int = self._connection.execute("PRAGMA application_id").fetchone()[0]
        if not number:
            number = int.from_bytes(os.urandom(4)) >> 1 | 1
            self._connection.execute(f"PRAGMA application_id = {number}")
        return number

    def add(self, booking: Entry, ended_at: float) -> None:
        self._append(booking.id, ended(booking, ended_at))

    def add_resize(self, old: Entry, gpus: float, at: float) -> None:
        """Settle the time so far, since the booking's end will count its new size throughout."""
        if old.gpus != gpus:
            row = ended(replace(old, grants=(), weight=old.gpus - gpus, measured=None), at)
            row = replace(row, count=0, run_seconds=0, wait_seconds=0, longest_wait_seconds=0)
            self._append(None, row)

    def add_usage(self, entry_id: str, usage: Sequence[GrantUsage]) -> None:
        """Add what was measured to an entry's latest row, whoever has ended its booking."""
        query = (
            "SELECT number, CAST(ended AS BLOB) FROM history WHERE entry_id = ?"
            " ORDER BY number DESC LIMIT 1"
        )
        with self._never_in_the_way():
            for number, row in decoded(self._connection.execute(query, (entry_id,)).fetchall()):
                self._put(number, entry_id, row.with_use(Measured.of(usage)))

    @contextmanager
    def _never_in_the_way(self) -> Iterator[None]:
        """Let a booking end in spite of a damaged table, unless the transaction is undone."""
        try:
            yield
        except sqlite3.Error:
            if not self._connection.in_transaction:
                raise

    def _put(self, number: int | None, entry_id: str | None, row: Ended) -> int:
        values = number, entry_id, row.ended_at, msgspec.json.encode(row).decode()
        cursor = self._connection.execute("REPLACE INTO history VALUES (?, ?, ?, ?)", values)
        return cursor.lastrowid or 0

    def _append(self, entry_id: str | None, row: Ended) -> None:
        execute, oldest_at = self._connection.execute, row.ended_at - KEPT_DAYS * DAY_SECONDS
        with self._never_in_the_way():
            is_due = self._put(None, entry_id, row) % _COUNT_EVERY == 0
            first = "SELECT ended_at < ? FROM history ORDER BY number LIMIT 1"
            if is_due or (1,) in execute(first, (oldest_at - DAY_SECONDS,)).fetchall():
                execute("DELETE FROM history WHERE ended_at < ?", (oldest_at,))
            most_rows = MOST_ROWS - _COUNT_EVERY
            if is_due and execute("SELECT count(*) FROM history").fetchone()[0] > most_rows:
                self._thin_out(most_rows * 4 // 5)

    def _thin_out(self, most_rows: int) -> None:
        execute = self._connection.execute
        stored = execute("SELECT number, CAST(ended AS BLOB) FROM history ORDER BY 1").fetchall()
        before = dict(decoded(stored))
        after = dict(before)
        # The newest stays, since its usage may be about to come.
        newest = after.pop(stored[-1][0], None)
        merge_until(most_rows, after)
        for number, row in after.items():
            if row is not before[number]:
                self._put(number, None, row)
        gone = stored[:-1] if newest else stored
        numbers = ((number,) for number, _ in gone if number not in after)
        self._connection.executemany("DELETE FROM history WHERE number = ?", numbers)


def _by_hour(row: Ended) -> Hashable:
    return row.uid, row.owner, row.began_at // HOUR_SECONDS, row.ended_at // HOUR_SECONDS


def _by_hour_and_cards(row: Ended) -> Hashable:
    return _by_hour(row), *row.cards


def _by_day(row: Ended) -> Hashable:
    return row.uid, row.owner, row.began_at // DAY_SECONDS, row.ended_at // DAY_SECONDS


def merge_until(most_rows: int, rows: dict[int, Ended]) -> None:
    """Merge rows, which are oldest first, with ever less detail until few enough are left."""
    if len(rows) <= most_rows:
        return
    likenesses: tuple[Callable[[Ended], Hashable], ...] = _by_hour_and_cards, _by_hour, _by_day
    for likeness in likenesses:
        groups: dict[Hashable, list[int]] = {}
        for number, row in rows.items():
            groups.setdefault(likeness(row), []).append(number)
        alike = [numbers for numbers in groups.values() if len(numbers) > 1]
        # The busiest hours go first. Days do by age, so that the last week keeps its hours.
        for numbers in alike if likeness is _by_day else sorted(alike, key=len, reverse=True):
            rows[numbers[0]] = _merged([rows[numbers[0]], *map(rows.pop, numbers[1:])])
            if len(rows) <= most_rows:
                return
    for number in list(rows)[:-most_rows]:
        del rows[number]


def _merged(rows: Sequence[Ended]) -> Ended:
    def summed(means: Sequence[Mean]) -> Mean:
        return Mean(sum(x.total for x in means), sum(x.gpu_seconds for x in means))

    families = {row.family for row in rows}
    terms = {(row.time_limit_seconds, row.priority, row.preemptible) for row in rows}
    limit_seconds, priority, preemptible = terms.pop() if len(terms) == 1 else (None, 0, False)
    peaks = (row.peak_memory_bytes for row in rows if row.peak_memory_bytes is not None)
    return Ended(
        uid=rows[0].uid,
        owner=rows[0].owner,
        name=families.pop() if len(families) == 1 else "",
        began_at=min(row.began_at for row in rows),
        ended_at=max(row.ended_at for row in rows),
        cards={card_id: label for row in rows for card_id, label in row.cards.items()},
        count=sum(row.count for row in rows),
        gpu_seconds=sum(row.gpu_seconds for row in rows),
        run_seconds=sum(row.run_seconds for row in rows),
        wait_seconds=sum(row.wait_seconds for row in rows),
        longest_wait_seconds=max(row.longest_wait_seconds for row in rows),
        devices=max(row.devices for row in rows),
        is_share=any(row.is_share for row in rows),
        booked_memory_bytes=max(row.booked_memory_bytes for row in rows),
        peak_memory_bytes=max(peaks, default=None),
        busy=summed([row.busy for row in rows]),
        filled=summed([row.filled for row in rows]),
        time_limit_seconds=limit_seconds,
        priority=priority,
        preemptible=preemptible,
    )
