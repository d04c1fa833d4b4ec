"""The ledger: stored entries, checked against what is really running."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property

import msgspec
from msgspec.structs import replace

from gpuyard.ledger import hours
from gpuyard.ledger.claims import ClaimClash, Claims, claim_key
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.folder import DRAFT_PREFIX, StateFolder
from gpuyard.ledger.lifelines import GIVEN_UP, Lifeline, Lifelines
from gpuyard.ledger.liveness import Verdict, judge
from gpuyard.ledger.schema import line_of
from gpuyard.ledger.standings import Standing
from gpuyard.ledger.store import LINE_DEPTH, Table, open_table
from gpuyard.model.errors import StateError
from gpuyard.model.usage import GrantUsage
from gpuyard.system.failures import state_errors

_BACKUP = ".json"
# A draft this old is of a process that was killed.
_DRAFT_SECONDS = 60


class View:
    """The entries that are not dead, at one moment.

    Unless it was read whole, it has only the head of each line of waiters, but every booking.
    `reader` is the lifeline of whoever reads it, who is not stuck however long they have waited.
    """

    def __init__(
        self, stored: Iterable[Entry], lifelines: Lifelines, claims: Claims, reader: str = ""
    ) -> None:
        self._lifelines, self._claims, self._reader = lifelines, claims, reader
        # One supervisor's lifeline can stand for a thousand entries.
        self.is_held, self._is_stuck = cache(lifelines.is_held), cache(lifelines.is_stuck)
        self.entries: dict[str, Entry] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.standings: dict[int, Standing] = {}
        self.dead = [entry for entry in stored if not self._admit(entry)]

    def _admit(self, entry: Entry) -> bool:
        is_held = self.is_held(entry.holder.lifeline)
        if not (is_held or entry.waiting) and self._lifelines.is_given_up(entry.id):
            return False
        verdict = judge(entry, is_held)
        # A placeholder never takes its turn, so it never answers.
        is_expected = entry.waiting and not entry.is_placeholder
        is_expected &= entry.holder.lifeline != self._reader
        if is_expected and verdict.state == "held" and self._is_stuck(entry.holder.lifeline):
            verdict = Verdict("away")
        if verdict.state != "dead":
            self.entries[entry.id], self.verdicts[entry.id] = entry, verdict
        return verdict.state != "dead"

    @cached_property
    def claimed(self) -> dict[str, int]:
        """The devices that other private ledgers hold, as `Claims.of_others` gives them."""
        return self._claims.of_others()

    def bookings(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.waiting]

    def is_away(self, entry: Entry) -> bool:
        return self.verdicts[entry.id].state == "away"

    def is_orphan(self, entry: Entry) -> bool:
        """Whether no keeper watches an entry's containers, so only their engine knows more."""
        return bool(entry.holder.engine) and self.verdicts[entry.id].state == "unknown"

    def queue(self) -> list[Entry]:
        """List the waiters who can take their turn, by priority and then arrival."""
        waiting = (
            e for e in self.entries.values() if e.waiting and not (e.is_parked or self.is_away(e))
        )
        named = {entry.identity for entry in self.entries.values() if not entry.is_placeholder}
        due = (entry for entry in waiting if not (entry.is_placeholder and entry.identity in named))
        return sorted(due, key=lambda entry: entry.rank)

    def waiting_lifelines(self) -> list[str]:
        """List one lifeline per waiting process, in the order of its first entry."""
        return list(dict.fromkeys(entry.holder.lifeline for entry in self.queue()))


class Transaction(View):
    """A view that nobody else can change, with the means to change it."""

    def __init__(
        self, table: Table, lifelines: Lifelines, claims: Claims, *, whole: bool, reader: str
    ) -> None:
        self._stored = {x.id: x for x in (table.everything() if whole else table.front())}
        super().__init__(self._stored.values(), lifelines, claims, reader)
        self._table, self.standings = table, table.standings()
        self.changed = False
        for entry in self.dead:
            self.delete(entry.id)
        self._tidy()

    def get(self, entry_id: str) -> Entry | None:
        """Return an entry, even from far back in its line."""
        if entry_id not in self.entries and (entry := self._table.with_id(entry_id)):
            self._admit(entry)
        return self.entries.get(entry_id)

    def count_waiting(self, uid: int) -> int:
        return len(self._table.waiting_names(uid))

    def unread(self) -> dict[str, int]:
        """Count the waiters that this view lacks, by the id of the last it has of their line."""
        lines: dict[str, list[Entry]] = {}
        for entry in self.queue():
            if line := line_of(entry):
                lines.setdefault(line, []).append(entry)
        return {
            read[LINE_DEPTH - 1].id: self._table.line_length(line) - len(read)
            for line, read in lines.items()
            if len(read) >= LINE_DEPTH
        }

    def put(self, entry: Entry) -> None:
        if (old := self._stored.get(entry.id)) and old.grants:
            # Its end will count the new size from the start, so the difference is settled now.
            self._table.add_hours(hours.rows_of(old, old.gpus - entry.gpus, time.time()))
            self._table.history.add_resize(old, entry.gpus, time.time())
        elif (old := self.entries.get(entry.id)) and old.is_parked and not entry.is_parked:
            entry = replace(entry, eligible_at=time.time())
        self._table.put(entry)
        self._stored[entry.id] = entry
        self.entries[entry.id], self.verdicts[entry.id] = entry, Verdict("held")
        self.changed = True

    def delete(self, entry_id: str) -> None:
        backup = f"{self._lifelines.path}/{entry_id}{_BACKUP}"
        if (old := self._stored.pop(entry_id, None)) and old.grants:
            self._settle_use(old, _end_of(old, backup))
        _remove(backup)
        self._table.delete(entry_id)
        self.entries.pop(entry_id, None)
        self.changed = True

    def _settle_use(self, booking: Entry, ended_at: float) -> None:
        uid = booking.owner_uid
        self._table.add_hours(hours.rows_of(booking, booking.gpus, ended_at))
        self.standings[uid] = self.standings.get(uid, Standing()).after(booking, ended_at)
        self._table.put_standing(uid, self.standings[uid])
        self._table.history.add(booking, ended_at)

    def note_usage(self, entry_id: str, usage: Sequence[GrantUsage]) -> None:
        """Add what a booking has used to the history, once it has ended."""
        if usage:
            self._table.history.add_usage(entry_id, usage)

    def check_claims(self) -> None:
        """Raise `ClaimClash` if another ledger has claimed one of our devices since `claimed`.

        Call it once our own claims are made. Of two ledgers that race, at least one sees the other.
        """
        new = self._claims.of_others().keys() - self.claimed.keys()
        held = (grant for entry in self.bookings() for grant in entry.grants or ())
        if any(claim_key(key) in new for grant in held for key in (grant.device_id, grant.card_id)):
            raise ClaimClash

    def _tidy(self) -> None:
        """Restore live bookings that a replaced ledger lacks, and clear the dead's files."""
        folder = self._lifelines.path
        names = os.listdir(folder)
        for name in names:
            if name.endswith(_BACKUP) and name.removesuffix(_BACKUP) not in self.entries:
                entry = _read_backup(f"{folder}/{name}")
                if entry and name == entry.id + _BACKUP and self._admit(entry):
                    self._table.put(entry)
                    self._stored[entry.id] = entry
                    self.changed = True
                else:
                    _remove(f"{folder}/{name}")
        # Lifelines are made inside transactions, so none is half made.
        in_use = {entry.holder.lifeline for entry in self.entries.values()}
        # Until its entry's removal is committed. One may have been given up since it was judged.
        in_use |= {entry.id + GIVEN_UP for entry in (*self.dead, *self.bookings())}
        for name in filter(self._is_litter, set(names) - in_use):
            _remove(f"{folder}/{name}")

    def _is_litter(self, name: str) -> bool:
        if name.startswith(DRAFT_PREFIX):
            with suppress(OSError):
                made_at = os.lstat(f"{self._lifelines.path}/{name}").st_mtime
                return time.time() - made_at > _DRAFT_SECONDS
        if "." in name:
            return name.endswith(GIVEN_UP)
        return self._lifelines.is_held(name) is False


class Ledger:
    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        with state_errors(folder.root):
            self.lifelines = Lifelines(folder)
        self.claims = Claims(folder)

    def hold(self, booking: Entry) -> Lifeline:
        """Take a booking's lifeline and claim its devices. Call inside a transaction."""
        lifeline = self.lifelines.hold(booking.id)
        try:
            lifeline.claim_fds += self.claims.make(booking.grants or ())
        except OSError:
            lifeline.close()
            raise
        return lifeline

    def hold_again(self, booking: Entry) -> Lifeline:
        """Take the lifeline of a booking that exists, with the grants that are stored for it.

        This judges no entry. For a job that has just ended, that would take a search of /proc.
        """
        with open_table(self._folder, write=True) as table:
            return self.hold(table.with_id(booking.id) or booking)

    def entry(self, entry_id: str) -> Entry | None:
        """Return one entry as it is stored, whether or not its holder lives."""
        with open_table(self._folder, write=False) as table:
            return table.with_id(entry_id)

    def named(self, name: str) -> list[Entry]:
        """Return the entries of that name that are not dead, whoever owns them."""
        with open_table(self._folder, write=False) as table:
            return list(View(table.named(name), self.lifelines, self.claims).entries.values())

    def waiting_names(self, uid: int) -> set[str]:
        with open_table(self._folder, write=False) as table:
            return table.waiting_names(uid)

    @contextmanager
    def transaction(self, *, whole: bool = False, reader: str = "") -> Iterator[Transaction]:
        with open_table(self._folder, write=True) as table:
            transaction = Transaction(
                table, self.lifelines, self.claims, whole=whole, reader=reader
            )
            yield transaction
        if transaction.changed:
            # The first waiter watches over the queue, and the second over the first.
            for name in transaction.waiting_lifelines()[:2]:
                self.lifelines.wake(name)

    def read(self, *, whole: bool = False) -> View:
        """Return a view, even on a full disk: the dead are left out if they cannot be deleted."""
        with open_table(self._folder, write=False) as table:
            view = View(table.everything() if whole else table.front(), self.lifelines, self.claims)
            view.standings = table.standings()
            names = os.listdir(self.lifelines.path)
        backups = {name.removesuffix(_BACKUP) for name in names if name.endswith(_BACKUP)}
        if view.dead or not backups.issubset(view.entries):
            with suppress(StateError):
                with self.transaction(whole=whole) as transaction:
                    pass
                return transaction
        return view

    def hours(self, first_day: int = 0) -> list[hours.Hours]:
        with open_table(self._folder, write=False) as table:
            bookings = [entry for entry in table.bookings() if entry.grants]
            return hours.by_user(table.hours(), bookings, first_day)

    def note_alive(self, entry_id: str) -> None:
        """Note that a booking still lives. If the host goes down, its hours end here."""
        with suppress(OSError):
            os.utime(f"{self.lifelines.path}/{entry_id}{_BACKUP}", follow_symlinks=False)

    def keep_backup(self, entry: Entry) -> None:
        """Write a copy of a booking beside its lifeline, from which a lost ledger is rebuilt."""
        path = f"{self.lifelines.path}/{entry.id}{_BACKUP}"
        with suppress(OSError, StateError):
            self._folder.make_file(path)
            with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
                file.write(msgspec.json.encode(entry))

    def update_holder(self, entry: Entry, *, with_grants: bool = False) -> None:
        """Store a booking's holder. This never fails, since the lifeline keeps the booking anyway.

        The ledger's grants stand, since they may have been resized.
        """
        with suppress(StateError), self.transaction() as transaction:
            stored = transaction.entries.get(entry.id)
            if stored and stored.grants and not with_grants:
                entry = replace(stored, holder=entry.holder)
            transaction.put(entry)
        self.keep_backup(entry)

    def amend(self, entry_id: str, change: Callable[[Entry], Entry]) -> None:
        with self.transaction() as transaction:
            if stored := transaction.get(entry_id):
                transaction.put(changed := change(stored))
                if not changed.waiting:
                    self.keep_backup(changed)

    def may_be_booked(self, entry_id: str) -> bool:
        """Whether the entry may still be booked. It mostly answers without opening the ledger."""
        backup = f"{self.lifelines.path}/{entry_id}{_BACKUP}"
        if os.path.exists(backup) or self.lifelines.is_held(entry_id) is not False:
            return True
        # Whoever booked it may have been killed before writing the receipt.
        with suppress(StateError), open_table(self._folder, write=False) as table:
            stored = filter(None, [table.with_id(entry_id)])
            return bool(View(stored, self.lifelines, self.claims).bookings())
        return True

    def release(
        self,
        entry_id: str,
        meanwhile: Callable[[], None] = lambda: None,
        usage: Sequence[GrantUsage] = (),
    ) -> View | None:
        """Delete an entry if it is there.

        `meanwhile` is called before anyone else can book the room.

        It is called even if the ledger cannot be written. The entry then goes with its holder.
        """
        is_due = True
        try:
            with self.transaction() as transaction:
                transaction.delete(entry_id)
                transaction.note_usage(entry_id, usage)
                is_due = False
                meanwhile()
        except StateError:
            if is_due:
                meanwhile()
            return None
        _remove(f"{self.lifelines.path}/{entry_id}")
        return transaction

    def await_release(self, entry_id: str) -> None:
        """Return once the ledger has caught up with a job whose record says that it has ended.

        That record is written before the release is committed, or even begun if the job was brief.
        """
        with suppress(StateError):
            if self.entry(entry_id):
                with self.transaction():
                    pass

    def give_up(self, entry_id: str) -> None:
        """Release a booking whose holder lives on, even if the ledger cannot be written."""
        if self.release(entry_id) is None:
            self.lifelines.give_up(entry_id)


def _end_of(entry: Entry, backup: str) -> float:
    """Return when a booking ended: now, or when it was last seen if that was before the boot.

    Pods outlast a reboot unseen.
    """
    now = time.time()
    with suppress(OSError):
        seen_at = os.lstat(backup).st_mtime
        if seen_at < now - time.clock_gettime(time.CLOCK_BOOTTIME) and not entry.pod_uids:
            return seen_at
    return now


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _read_backup(path: str) -> Entry | None:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return msgspec.json.decode(file.read() or b"", type=Entry)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
