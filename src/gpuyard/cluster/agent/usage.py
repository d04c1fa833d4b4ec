"""What the node's pods use of their grants, and when that is written on each pod."""

import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.kubernetes.usage import USAGE, encode_usage, usage_of
from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.agent.events import Events
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import StateError
from gpuyard.model.names import split
from gpuyard.model.requests import Grant
from gpuyard.model.usage import GrantUsage, has_news
from gpuyard.node import usage_history
from gpuyard.node.context import NodeContext
from gpuyard.node.idleness import IdleClock

# Every watcher of pods hears of a write. So a running pod gets at most one a minute, and only for a
# refusal or a higher peak. Its mean is brought up to date far less often.
_NEWS_SECONDS, _MEAN_SECONDS = 60, 1800
_OfGrant = TypeVar("_OfGrant", Grant, GrantUsage)


class _Booking(Struct):
    entry: Entry
    clock: IdleClock
    usage: tuple[GrantUsage, ...] = ()
    looks: int = 0
    has_ended: bool = False


class _Report(Struct):
    # What was on the pod before this agent first saw it.
    earlier: tuple[GrantUsage, ...]
    written: tuple[GrantUsage, ...]
    written_at: float
    is_final: bool = False


class UsageReports:
    """Keeps each booking's figures, as a keeper does for a local job. Any thread may call it."""

    def __init__(self, ctx: NodeContext, events: Events) -> None:
        self._ctx, self._events, self._lock = ctx, events, threading.Lock()
        # By entry id, and by the kubelet's UID.
        self._bookings: dict[str, _Booking] = {}
        self._reports: dict[str, _Report] = {}

    def track(self, entries: Iterable[Entry]) -> None:
        """Remember the pods' bookings. Call it before one is released."""
        with self._lock:
            for entry in (each for each in entries if each.pod_uids):
                booking = self._bookings.setdefault(entry.id, _Booking(entry, IdleClock(self._ctx)))
                booking.entry, booking.has_ended = entry, False

    def sample(self, inventory: Inventory, running_uids: Set[str]) -> None:
        with self._lock:
            for booking in self._bookings.values():
                if not (booking.has_ended or running_uids.isdisjoint(booking.entry.pod_uids)):
                    before, entry = booking.usage, booking.entry
                    booking.usage = usage_history.with_sample(before, self._ctx, entry, inventory)
                    booking.looks += 1
                    usage_history.note_in_ledger(booking.usage, self._ctx, entry, booking.looks)
                    with suppress(StateError):
                        booking.clock.note(entry, before, booking.usage)

    def close_all_but(self, booked_ids: Collection[str]) -> None:
        """Take the last figures of released bookings. Call it before their shares are cleared."""
        with self._lock:
            for entry_id, booking in self._bookings.items():
                if not booking.has_ended and entry_id not in booked_ids:
                    booking.has_ended = True
                    booking.usage = usage_history.with_counters(
                        booking.usage, self._ctx, booking.entry
                    )
                    if booking.usage:
                        with suppress(StateError), self._ctx.ledger.transaction() as ledger:
                            ledger.note_usage(entry_id, booking.usage)

    def report(self, pods: Mapping[str, Pod]) -> None:
        """Have the figures that are due written. `pods` are all of the node's, by local UID."""
        with self._lock:
            by_pod: dict[str, list[_Booking]] = {}
            for booking in self._bookings.values():
                for uid in pods.keys() & booking.entry.pod_uids:
                    by_pod.setdefault(uid, []).append(booking)
            for uid, bookings in by_pod.items():
                self._report(pods[uid], bookings)
            self._reports = {uid: self._reports[uid] for uid in by_pod}
            live = {uid for uid, report in self._reports.items() if not report.is_final}
            self._bookings = {
                entry_id: booking
                for entry_id, booking in self._bookings.items()
                if not booking.has_ended or live.intersection(booking.entry.pod_uids)
            }

    def _report(self, pod: Pod, bookings: Sequence[_Booking]) -> None:
        now = time.monotonic()
        if not (report := self._reports.get(pod.local_uid)):
            report = self._reports[pod.local_uid] = _Report(usage_of(pod), usage_of(pod), now)
        if report.is_final or pod.metadata.deletion_timestamp:
            return
        report.is_final, age_seconds = _is_over(pod, bookings), now - report.written_at
        if not report.is_final and age_seconds < _NEWS_SECONDS:
            return
        own = (x for each in bookings for x in _renamed(pod, each.entry, each.usage))
        usage = _joined([*report.earlier, *own])
        is_due = report.is_final or age_seconds >= _MEAN_SECONDS or has_news(report.written, usage)
        if is_due and usage != report.written:
            grants = [x for b in bookings for x in _renamed(pod, b.entry, b.entry.grants or ())]
            self._events.annotate(pod, USAGE, encode_usage(pod, usage, grants))
            report.written, report.written_at = usage, now


def _is_over(pod: Pod, bookings: Sequence[_Booking]) -> bool:
    """Whether its figures are final. A claim that several pods share outlasts the first of them."""
    return pod.has_ended and all(x.has_ended or len(x.entry.pod_uids) > 1 for x in bookings)


def _renamed(pod: Pod, entry: Entry, items: Iterable[_OfGrant]) -> Iterator[_OfGrant]:
    """Yield a booking's grants or figures under the pod's containers and the granted ids."""
    planned_ids = {grant.device_id: grant.planned_id for grant in entry.grants or ()}
    for item in items:
        names = [item.container]
        if entry.holder.pods:  # The grants of a claim are named after its requests.
            names = [
                container.name
                for _, container, _ in pod.members()
                for claim, request in pod.claims_of(container)
                if claim == split(entry.name)[1] and request in ("", item.container)
            ]
        device_id = planned_ids.get(item.device_id, item.device_id)
        yield from (replace(item, container=name, device_id=device_id) for name in names)


def _joined(periods: Iterable[GrantUsage]) -> tuple[GrantUsage, ...]:
    joined: dict[tuple[str, str], GrantUsage] = {}
    for usage in periods:
        key = usage.container, usage.device_id
        joined[key] = joined[key].followed_by(usage) if key in joined else usage
    return tuple(joined.values())
