"""Writing bookings and history straight into a ledger, as any member can."""

import time
from contextlib import contextmanager

from msgspec.structs import replace

from gpuyard.inputs.settings import load_settings
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.periods import read_period
from gpuyard.ledger.store import open_table
from gpuyard.model.requests import Grant, Request
from gpuyard.model.units import GIB
from gpuyard.model.usage import GrantUsage
from gpuyard.node.context import NodeContext

HOUR, DAY = 3600, 86400


class Books:
    def __init__(self, simulate="dgx-h100", **settings):
        self.ctx = NodeContext(load_settings(None, simulate=simulate, **settings))
        self.cards, self.now, self.made = self.ctx.inventory().devices, time.time(), 0
        self.ctx.ledger.read()
        self.lifeline = self.ctx.ledger.lifelines.hold("test-held")

    def entry(self, uid, name, cards=None, *, began_at=None, wait=0, share_gib=None, **fields):
        """A booking of those cards, or a waiter for that many."""
        self.made += 1
        began_at, share_bytes = began_at or self.now, share_gib and share_gib * GIB
        count = len(cards) if isinstance(cards, list) else cards or 1
        if isinstance(cards, list):
            fields |= {
                "grants": tuple(self._grant(self.cards[at], share_bytes) for at in cards),
                "granted_at": began_at,
                "weight": count * share_gib / 80 if share_gib else count,
            }
        return Entry(
            id=f"entry-{self.made}",
            name=name,
            owner_uid=uid,
            arrived_at=began_at - wait,
            requests=(Request(count=count, memory_bytes=share_bytes),),
            holder=Holder(lifeline="test-held", durable=True),
            **fields,
        )

    def _grant(self, card, share_bytes):
        return Grant(
            container="main",
            device_id=card.id,
            card_id=card.id,
            device_label=str(card.index),
            memory_bytes=share_bytes or card.bookable_bytes,
            compute_percent=None,
            isolation="library" if share_bytes else "exclusive",
            whole=not share_bytes,
        )

    @contextmanager
    def table(self):
        with open_table(self.ctx.folder, write=True) as self._table:
            yield self._table

    def ran(self, uid, name, cards, began_at, seconds, *, busy=None, peak_gib=None, **fields):
        """Add an ended booking. Call it inside `table`."""
        entry = self.entry(uid, name, cards, began_at=began_at, **fields)
        self._table.history.add(entry, began_at + seconds)
        if busy is not None:
            figures = {"mean_utilization_percent": busy, "peak_memory_bytes": peak_gib * GIB}
            usage = [
                GrantUsage(container="main", device_id=x.device_id, **figures) for x in entry.grants
            ]
            self._table.history.add_usage(entry.id, usage)

    def sweep(self, uid, tasks, began_at, seconds):
        """Add that many ended tasks, on all the cards at once. Call it inside `table`."""
        like = [self.entry(uid, "", [at]) for at in range(len(self.cards))]
        for at in range(tasks):
            start = began_at + at // len(like) * seconds
            times = {"arrived_at": began_at, "granted_at": start}
            task = replace(like[at % len(like)], name=f"sweep[{at}]", **times)
            self._table.history.add(task, start + seconds)

    def period(self, seconds=7 * DAY):
        return read_period(self.ctx.folder, self.now - seconds, time.time())
