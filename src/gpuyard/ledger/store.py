"""The SQLite file."""

import os
import signal
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import msgspec

from gpuyard.ledger.entries import Entry
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.hours import Row
from gpuyard.model.errors import StateError, StateHindered
from gpuyard.system.failures import FULL_DISK_REMEDY, state_errors
from gpuyard.system.procfs import TERMINAL_STOPS

# Each step brings a ledger from the version at its position to the next.
_MIGRATIONS = ("CREATE TABLE entries (id TEXT PRIMARY KEY, entry TEXT NOT NULL)",)
LEDGER_VERSION = len(_MIGRATIONS)
# Made when first needed. It is no new version, since a reader can do without it.
_HOURS = "hours (uid INTEGER, day INTEGER, gpu_seconds REAL, PRIMARY KEY (uid, day)) WITHOUT ROWID"
_BUSY_TIMEOUT_SECONDS = 30
_LOOK_SECONDS = 5.0


class Table:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def read(self, only_id: str | None = None) -> list[Entry]:
        where, values = ("", ()) if only_id is None else (" WHERE id = ?", (only_id,))
        rows = self._connection.execute(f"SELECT CAST(entry AS BLOB) FROM entries{where}", values)
        return msgspec.json.decode(b"[%b]" % b",".join(row[0] for row in rows), type=list[Entry])

    def put(self, entry: Entry) -> None:
        row = entry.id, msgspec.json.encode(entry).decode()
        self._connection.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", row)

    def delete(self, entry_id: str) -> None:
        self._connection.execute("DELETE FROM entries WHERE id = ?", (entry_id,))

    def hours(self) -> list[Row]:
        if not self._connection.execute("PRAGMA table_info(hours)").fetchall():
            return []
        return msgspec.convert(
            self._connection.execute("SELECT * FROM hours").fetchall(), list[Row]
        )

    def add_hours(self, rows: Iterable[Row]) -> None:
        for uid, day, gpu_seconds in rows:
            self._connection.execute(f"CREATE TABLE IF NOT EXISTS {_HOURS}")
            self._connection.execute("INSERT OR IGNORE INTO hours VALUES (?, ?, 0)", (uid, day))
            self._connection.execute(
                "UPDATE hours SET gpu_seconds = gpu_seconds + ? WHERE uid = ? AND day = ?",
                (gpu_seconds, uid, day),
            )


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
            return len(Table(connection).read()) if version else 0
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
        for statement in _MIGRATIONS[version:]:
            connection.execute(statement)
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
