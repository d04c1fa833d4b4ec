"""The SQLite file."""

import os
import signal
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.history import History
from gpuyard.ledger.hours import Row
from gpuyard.ledger.schema import (
    ALWAYS_READ,
    LEDGER_VERSION,
    MIGRATIONS,
    PUT_ENTRY,
    PUT_STANDING,
    row_of,
)
from gpuyard.ledger.standings import Standing
from gpuyard.model.errors import StateError, StateHindered
from gpuyard.system.failures import FULL_DISK_REMEDY, state_errors
from gpuyard.system.procfs import TERMINAL_STOPS

_BUSY_TIMEOUT_SECONDS = 30
_LOOK_SECONDS = 5.0
# How many waiters of each line a pass reads.
LINE_DEPTH = 64
_SELECT = "SELECT CAST(entry AS BLOB) FROM entries"
# It hops along the index from one line to the next.
_NEXT_LINE = "SELECT min(line) FROM entries WHERE line > ?"
_ENTRIES = msgspec.json.Decoder(list[Entry])


class Table:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self.history = connection, History(connection)

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        rows = self._connection.execute(f"{_SELECT} {condition}", values)
        return _ENTRIES.decode(b"[%b]" % b",".join(row[0] for row in rows))

    def everything(self) -> list[Entry]:
        return self._entries("")

    def bookings(self) -> list[Entry]:
        return self._entries("WHERE line IS NULL")

    def front(self) -> list[Entry]:
        """Return the bookings, and the waiters at the head of each line."""
        found = self._entries("WHERE line IS NULL OR line = ?", ALWAYS_READ)
        line = ALWAYS_READ
        while line := self._connection.execute(_NEXT_LINE, (line,)).fetchone()[0]:
            found += self._entries("WHERE line = ? ORDER BY place LIMIT ?", line, LINE_DEPTH)
        return found

    def with_id(self, entry_id: str) -> Entry | None:
        return next(iter(self._entries("WHERE id = ?", entry_id)), None)

    def named(self, name: str) -> list[Entry]:
        return self._entries("WHERE name = ?", name)

    def waiting_names(self, uid: int) -> set[str]:
        query = "SELECT name FROM entries WHERE owner_uid = ? AND line NOT NULL AND name NOT NULL"
        return {name for (name,) in self._connection.execute(query, (uid,))}

    def line_length(self, line: str) -> int:
        query = "SELECT count(*) FROM entries WHERE line = ?"
        return int(self._connection.execute(query, (line,)).fetchone()[0])

    def put(self, entry: Entry) -> None:
        self._connection.execute(PUT_ENTRY, row_of(entry))

    def delete(self, entry_id: str) -> None:
        self._connection.execute("DELETE FROM entries WHERE id = ?", (entry_id,))

    def hours(self) -> list[Row]:
        rows = self._connection.execute("SELECT * FROM hours").fetchall()
        return msgspec.convert(rows, list[Row])

    def add_hours(self, rows: Iterable[Row]) -> None:
        for uid, day, gpu_seconds in rows:
            self._connection.execute("INSERT OR IGNORE INTO hours VALUES (?, ?, 0)", (uid, day))
            self._connection.execute(
                "UPDATE hours SET gpu_seconds = gpu_seconds + ? WHERE uid = ? AND day = ?",
                (gpu_seconds, uid, day),
            )

    def standings(self) -> dict[int, Standing]:
        """Return each user's standing. A damaged one is left out, since it decides only order."""
        found = {}
        query = "SELECT uid, CAST(standing AS BLOB) FROM standings"
        with suppress(sqlite3.OperationalError):
            for uid, data in self._connection.execute(query):
                with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError):
                    found[uid] = msgspec.json.decode(data, type=Standing)
        return found

    def put_standing(self, uid: int, standing: Standing) -> None:
        self._connection.execute(PUT_STANDING, (uid, msgspec.json.encode(standing).decode()))


@contextmanager
def open_table(folder: StateFolder, *, write: bool) -> Iterator[Table]:
    """Open one transaction on a connection of its own, so that none crosses a fork or a thread.

    The journal is SQLite's default one. WAL's extra files would need disk space even to read.
    """
    path = folder.ledger_file
    # Ctrl-Z while the lock is held would stall the whole team.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_STOPS)
    try:
        with state_errors(path):
            folder.make_file(path)
            with closing(
                sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None)
            ) as connection:
                _begin(connection, path, write)
                yield Table(connection)
                connection.execute("COMMIT")
    except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _explain(error, path) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def count_entries(path: str) -> int | None:
    """Check every page and entry, and change nothing. None if it cannot be read just now."""
    address = f"file:{''.join(f'%{byte:02x}' for byte in os.fsencode(path))}?mode=ro"
    try:
        with closing(sqlite3.connect(address, timeout=_LOOK_SECONDS, uri=True)) as connection:
            version = _version(connection, path)
            if (verdict := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
            return len(Table(connection).everything()) if version else 0
    except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
        passing = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in passing:
            return None
        raise _explain(error, path) from None


def _version(connection: sqlite3.Connection, path: str) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > LEDGER_VERSION:
        raise StateError(
            f"the ledger {path} has version {version}, newer than this gpuyard's {LEDGER_VERSION}",
            "Upgrade gpuyard. Running workloads are not affected.",
        )
    return version


def _begin(connection: sqlite3.Connection, path: str, write: bool) -> None:
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    version = _version(connection, path)
    if version < LEDGER_VERSION and not write:
        connection.execute("ROLLBACK")
        _begin(connection, path, write=True)
    elif version < LEDGER_VERSION:
        for migrate in MIGRATIONS[version:]:
            migrate(connection)
        connection.execute(f"PRAGMA user_version = {LEDGER_VERSION}")


def _explain(error: Exception, path: str) -> StateError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_FULL:
        return StateHindered(f"the disk that holds {path} is full", FULL_DISK_REMEDY)
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return StateHindered(
            f"the ledger {path} has been locked for {_BUSY_TIMEOUT_SECONDS} s",
            "Find the stopped process that holds it with `lslocks`, and resume or end it.",
        )
    if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR):
        return StateHindered(
            f"cannot use the ledger {path}: {error}",
            "Check that its disk is not full and that you may write to it and to its folder.",
        )
    return StateError(
        f"the ledger {path} is damaged: {error}",
        "Move that file away. Running workloads are not affected, and it is rebuilt from them.",
    )
