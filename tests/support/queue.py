"""A host whose queue is driven by hand, as its waiting processes would drive it."""

import math

from msgspec.structs import replace

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.rules import NO_RULES
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.ledger.standings import Standing
from gpuyard.ledger.turns import Turn
from gpuyard.model.requests import Request
from gpuyard.model.units import GIB
from gpuyard.placement.host import Host, Usage
from gpuyard.queueing.interface import Capacity, QueueState
from gpuyard.queueing.scheduler import schedule

EPOCH = 1e9
CAPACITY = Capacity(millicores=16_000, memory_bytes=64 * GIB)


class World:
    def __init__(self, host="dgx-h100", rules=NO_RULES):
        self.host = Host(BUILTIN_HOSTS[host]()) if isinstance(host, str) else host
        self.rules, self.now, self.outside = rules, EPOCH, {}
        self.waiters, self.bookings, self.standings = {}, {}, {}
        # By id: how long it really runs, and when it first started.
        self.seconds, self.started = {}, {}
        self.submitted = self.preemptions = 0

    def submit(self, uid, gpus=1, *, name=None, runs=math.inf, limit=None, **fields):
        """Queue a job, and return its id. `gpus` is a number of whole cards or a request."""
        self.submitted += 1
        key = name or f"j{self.submitted:05}"
        self.waiters[key] = Entry(
            id=key,
            name=key,
            owner_uid=61000 + uid,
            arrived_at=self.now - 1 + self.submitted * 1e-5,
            requests=(gpus if isinstance(gpus, Request) else Request(count=gpus),),
            holder=Holder(lifeline=key),
            time_limit_seconds=limit,
            **fields,
        )
        self.seconds[key] = min(runs, limit or math.inf)
        return key

    def start(self, *args, **fields):
        key = self.submit(*args, **fields)
        self.settle()
        assert key in self.started
        return key

    def used(self, uid, gpu_hours):
        standing = self.standings.get(61000 + uid, Standing())
        self.standings[61000 + uid] = standing.with_use(gpu_hours * 3600, self.now)

    def has_run(self, uid, seconds, gpus=1):
        """Give a user the history of one such job."""
        entry = self.waiters.pop(self.submit(uid, gpus))
        booking = replace(entry, grants=(), granted_at=self.now - seconds, weight=gpus)
        standing = self.standings.get(entry.owner_uid, Standing())
        self.standings[entry.owner_uid] = standing.after(booking, self.now)

    def state(self):
        uses = dict(self.outside)
        for booking in self.bookings.values():
            self.host.book(uses, booking.grants, booking.title)
        return QueueState(
            host=self.host,
            usage=Usage(uses=uses, outside=self.outside),
            capacity=CAPACITY,
            bookings=list(self.bookings.values()),
            waiters=sorted(self.waiters.values(), key=lambda waiter: waiter.rank),
            standings=dict(self.standings),
            rules=self.rules,
            now=self.now,
        )

    def plan(self):
        return schedule(self.state())

    def admitted(self):
        return [admission.entry.id for admission in self.plan().admitted]

    def why(self, key):
        return self.plan().refused[key].describe()

    def store(self, plan):
        for entry in plan.changed:
            self.preemptions += entry.id in self.bookings
            (self.bookings if entry.id in self.bookings else self.waiters)[entry.id] = entry

    def book(self, admission):
        entry, grants = admission.entry, admission.grants
        stored = self.waiters.pop(entry.id)
        self.started.setdefault(entry.id, self.now)
        if left := stored.tasks_left:
            if left > 1:
                turn = stored.turn.after_task()
                self.waiters[entry.id] = replace(stored, tasks_left=left - 1, turn=turn)
            entry = replace(entry, id=f"{entry.id}/{left}", array_id=entry.id, tasks_left=None)
            self.seconds[entry.id] = self.seconds[stored.id]
        weight = self.host.weigh(grants)
        self.bookings[entry.id] = replace(entry, grants=grants, granted_at=self.now, weight=weight)

    def settle(self):
        """Make passes until one changes nothing, and return that one."""
        for _ in range(99):
            plan = self.plan()
            if not (plan.admitted or plan.changed):
                return plan
            self.store(plan)
            for admission in plan.admitted:
                self.book(admission)
        raise AssertionError("the passes never agree")

    def victims(self):
        return {key for key, booking in self.bookings.items() if booking.turn.gives_way_to}

    def end(self, key):
        booking = self.bookings.pop(key)
        standing = self.standings.get(booking.owner_uid, Standing())
        self.standings[booking.owner_uid] = standing.after(booking, self.now)
        if booking.turn.gives_way_to and self.now >= booking.turn.leaves_by:
            self.waiters[key] = replace(
                booking, grants=None, granted_at=None, weight=None, turn=Turn()
            )

    def end_of(self, booking):
        leaves_by = booking.turn.leaves_by if booking.turn.gives_way_to else math.inf
        return min(booking.granted_at + self.seconds[booking.id], leaves_by)

    def step(self, until=math.inf):
        """Settle, and move on to the next event. False if there is none before that time."""
        due_at = self.settle().valid_until or math.inf
        now = min([until, due_at, *map(self.end_of, self.bookings.values())])
        if now == math.inf:
            return False
        self.now = now
        for booking in list(self.bookings.values()):
            if self.end_of(booking) <= now:
                self.end(booking.id)
        return now < until

    def wait(self, seconds):
        until = self.now + seconds
        while self.step(until):
            pass
        return self.settle()
