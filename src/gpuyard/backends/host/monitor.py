"""A keeper's regular look at the driver: where its workload computes, and how much it uses."""

import itertools
import math
import threading
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.access.limits import is_share
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.records import Record
from gpuyard.executors.interface import Task
from gpuyard.hardware.detection import read_host
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Inventory
from gpuyard.model.requests import UNREQUESTED
from gpuyard.model.statuses import Observation, evicted
from gpuyard.model.units import format_bytes
from gpuyard.model.usage import has_news
from gpuyard.node.overuse import OveruseCheck

if TYPE_CHECKING:
    from gpuyard.backends.host.idleness import Idleness

# Early, so that a short job is measured too.
_FIRST_CHECK_SECONDS = 1
# Figures change at every look, and a record is synced to the disk. So it is saved this often,
# and when a peak has grown.
_SAVE_USAGE_SECONDS = 60
_look_lock = threading.Lock()
# When the latest look began, and what it found.
_latest_look: list[tuple[float, Inventory]] = []


def _recent_look(settings: Settings, most_age_seconds: float) -> Inventory:
    """Ask the drivers, unless that has just been done for another of this keeper's jobs."""
    with _look_lock:
        if not _latest_look or time.monotonic() - _latest_look[0][0] > most_age_seconds:
            began_at = time.monotonic()
            _latest_look[:] = [(began_at, read_host(settings, links=False, slow_readings=False))]
        return _latest_look[0][1]


class Monitor:
    """Acts only on what two looks in a row have seen, since the figures are not read at once."""

    def __init__(self, job: LockedJob, task: Task) -> None:
        self._task = task
        self._job, ctx, record = job, job.ctx, job.record
        self._entry, self._check_seconds = record.entry, record.terms.check_seconds
        self._overuse_check = OveruseCheck(ctx, record.entry, record.terms)
        self._due_at = time.monotonic() + min(_FIRST_CHECK_SECONDS, self._check_seconds)
        self._has_devices = not ctx.settings.simulate
        if not (self._has_devices or record.entry.memory_bytes):
            self._due_at = math.inf
        self._idleness: Idleness | None = None
        # The RAM that the last two looks found, as far as it was over the job's `memory`.
        self._excess_bytes = 0, 0
        self._usage = self._saved_usage = record.usage
        self._save_usage_at, self._looks = 0.0, itertools.count(1)
        self._was_astray: set[str] = set()
        # What its owner should know of a device that was booked to it unasked.
        self.notice = record.notice
        # Why it must be stopped for computing on a device that it cannot have.
        self._trespass = ""

    @property
    def seconds_until_due(self) -> float:
        return max(self._due_at - time.monotonic(), 0)

    @property
    def complaint(self) -> str:
        """Empty while the workload keeps to its share."""
        return self._overuse_check.complaint

    @property
    def eviction(self) -> Observation | None:
        """The end that the workload must come to, if it must be stopped."""
        if all(self._excess_bytes):
            limit_bytes = self._job.record.entry.memory_bytes
            sizes = map(format_bytes, (limit_bytes, limit_bytes + self._excess_bytes[1]))
            return evicted("out_of_memory", "over its {} of RAM: it used {}".format(*sizes))
        if self._idleness and self._idleness.eviction:
            return self._idleness.eviction
        if self._trespass:
            return evicted("outside_grant", self._trespass)
        return evicted("over_share", self.complaint) if self._overuse_check.must_stop else None

    def check_if_due(self) -> None:
        if not self.seconds_until_due:
            self._due_at = time.monotonic() + self._check_seconds
            if limit_bytes := self._job.record.entry.memory_bytes:
                excess_bytes = max((self._task.memory_bytes() or 0) - limit_bytes, 0)
                self._excess_bytes = self._excess_bytes[1], excess_bytes
            self._has_devices = self._has_devices and self._check()
            if not (self._has_devices or limit_bytes):
                self._due_at = math.inf

    def _check(self) -> bool:
        """Look once. False if there is nothing to look at on this host."""
        from gpuyard.backends.host.idleness import Idleness
        from gpuyard.node import usage_history

        found = _recent_look(self._job.ctx.settings, self._check_seconds / 2)
        inventory = self._job.ctx.cordons.shown_on(found)
        view = self._job.ctx.ledger.read()
        if entry := view.entries.get(self._entry.id):
            self._entry = entry
            if any(map(is_share, entry.grants or ())):
                self._overuse_check.check(entry, inventory)
            before = self._usage
            self._usage = usage_history.with_sample(before, self._job.ctx, entry, inventory)
            usage_history.note_in_ledger(self._usage, self._job.ctx, entry, next(self._looks))
            self._idleness = self._idleness or Idleness(self._job.ctx)
            self._idleness.clock.note(entry, before, self._usage)
            self._idleness.enforce(entry, view, inventory)
            self._check_strays(view.bookings(), inventory)
        if time.monotonic() >= self._save_usage_at or has_news(self._saved_usage, self._usage):
            self._saved_usage = self._usage
            self._save_usage_at = time.monotonic() + _SAVE_USAGE_SECONDS
        return bool(self._entry.grants or inventory.devices)

    def _check_strays(self, bookings: list[Entry], inventory: Inventory) -> None:
        from gpuyard.node import strays

        astray = strays.stray_bytes(self._entry, bookings, inventory)
        for device_id in sorted(self._was_astray.intersection(astray)):
            facts = strays.describe(self._entry, inventory, device_id, astray[device_id])
            taken = strays.book_if_free(
                self._job.ctx, self._entry.id, self._job.lifeline, inventory, device_id
            )
            if taken:
                self._trespass = f"outside its grant: {facts} ({taken}). {strays.REMEDY}"
                return
            self.notice = f"{facts}. That device was free, and is now booked to it. {strays.REMEDY}"
            self._entry = self._job.ctx.ledger.read().entries.get(self._entry.id, self._entry)
        self._was_astray = set(astray)

    def noted_in(self, record: Record) -> Record:
        """Return the record with what has been found so far."""
        warning = self._idleness.warning if self._idleness else ""
        return replace(record, notice=self.notice, warning=warning, usage=self._saved_usage)

    def closed_in(self, record: Record) -> Record:
        """Return the record with the last figures. Call it before the shares are cleared."""
        usage, entry = self._usage, record.entry
        if any(map(is_share, entry.grants or ())):
            from gpuyard.node import usage_history

            usage = usage_history.with_counters(usage, self._job.ctx, entry)
        if unasked := [g for g in self._entry.grants or () if g.container == UNREQUESTED]:
            entry = replace(entry, grants=(*(entry.grants or ()), *unasked))
        return replace(record, entry=entry, notice=self.notice, usage=usage)
