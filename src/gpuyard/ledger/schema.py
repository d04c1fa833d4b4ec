"""The ledger's tables, and how a ledger of an earlier version gets them."""

import math
import sqlite3
import zlib
from collections.abc import Callable

import msgspec

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.hours import DAY_SECONDS
from gpuyard.ledger.standings import Standing

PUT_ENTRY = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)"
PUT_STANDING = "INSERT OR REPLACE INTO standings VALUES (?, ?)"
# The line of the waiters that every pass reads. A booking has none.
ALWAYS_READ = ""
# Time limits up to this long may preempt, so it is where two lines part.
_SHORT_SECONDS = 600


def row_of(entry: Entry) -> tuple[str, str, int, str | None, str | None, float]:
    """Return an entry's columns. All but the JSON follow from it, and serve the indexes."""
    name = None if entry.is_placeholder else entry.name
    place = entry.retries_at or entry.arrived_at
    text = msgspec.json.encode(entry).decode()
    return entry.id, text, entry.owner_uid, name, line_of(entry), place


def line_of(entry: Entry) -> str | None:
    """Name the line that a waiter stands in, with all that the queue's rule cannot tell from it.

    A pass reads only the head of each line, so its cost does not grow with a sweep's length.
    """
    if not entry.waiting:
        return None
    if not entry.holder.durable or entry.tasks_left is not None:
        return ALWAYS_READ
    limit_seconds = entry.time_limit_seconds
    likeness = (
        (entry.requests, entry.millicores, entry.memory_bytes, entry.array_id),
        (entry.priority, entry.preemptible, entry.is_parked, bool(entry.retries_at)),
        limit_seconds and math.ceil(math.log2(abs(limit_seconds)) - math.log2(_SHORT_SECONDS)),
    )
    return f"{entry.holder.lifeline} {zlib.crc32(msgspec.json.encode(likeness)):08x}"


def _to_version_1(connection: sqlite3.Connection) -> None:
    connection.execute("CREATE TABLE entries (id TEXT PRIMARY KEY, entry TEXT NOT NULL)")


def _to_version_2(connection: sqlite3.Connection) -> None:
    stored = connection.execute("SELECT CAST(entry AS BLOB) FROM entries").fetchall()
    for statement in (
        "DROP TABLE entries",
        "CREATE TABLE entries (id TEXT PRIMARY KEY, entry TEXT NOT NULL,"
        " owner_uid INTEGER, name TEXT, line TEXT, place REAL)",
        "CREATE INDEX entries_by_line ON entries (line, place)",
        "CREATE INDEX entries_by_name ON entries (name, owner_uid, line)",
        "CREATE TABLE IF NOT EXISTS hours (uid INTEGER, day INTEGER, gpu_seconds REAL,"
        " PRIMARY KEY (uid, day)) WITHOUT ROWID",
        "CREATE TABLE standings (uid INTEGER PRIMARY KEY, standing TEXT NOT NULL)",
        "CREATE TABLE history (number INTEGER PRIMARY KEY, entry_id TEXT, ended_at REAL,"
        " ended TEXT NOT NULL)",
    ):
        connection.execute(statement)
    entries = (msgspec.json.decode(data, type=Entry) for (data,) in stored)
    connection.executemany(PUT_ENTRY, map(row_of, entries))
    standings: dict[int, Standing] = {}
    query = "SELECT CAST(uid AS INT), CAST(day AS INT), total(gpu_seconds) FROM hours GROUP BY 2, 1"
    for uid, day, gpu_seconds in connection.execute(query).fetchall():
        standings[uid] = standings.get(uid, Standing()).with_use(gpu_seconds, day * DAY_SECONDS)
    for uid, standing in standings.items():
        connection.execute(PUT_STANDING, (uid, msgspec.json.encode(standing).decode()))


# Each step brings a ledger from the version at its position to the next.
MIGRATIONS: tuple[Callable[[sqlite3.Connection], None], ...] = (_to_version_1, _to_version_2)
LEDGER_VERSION = len(MIGRATIONS)
