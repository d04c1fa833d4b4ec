"""Seeded histories of the queue, played against the real ledger."""

import math
import os
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpuyard.backends.host.scheduler import schedule_pass
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.settings import Settings
from gpuyard.ledger import lifelines
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.requests import Request
from gpuyard.node.context import NodeContext
from gpuyard.placement.allocator import place
from gpuyard.placement.refusal import Refusal
from tests.support.placing import builtin

GIB = 1 << 30


def waiter(name, request, arrived_at, priority):
    return Entry(
        id=name,
        name=name,
        owner_uid=0,
        priority=priority,
        arrived_at=arrived_at,
        requests=(request,),
        holder=Holder(lifeline=f"wait-{name}"),
    )


REQUESTS = st.builds(
    lambda count, share, strict: Request(count=count, strict=strict, **share),
    st.sampled_from([1, 1, 1, 2, 3, 4, 8, None]),
    st.sampled_from(
        [
            {},
            {"memory_bytes": 9 * GIB},
            {"memory_bytes": 35 * GIB},
            {"memory_percent": 50},
            {"memory_percent": 30, "compute_percent": 30},
            {"memory_bytes": GIB, "compute_percent": 60},
        ]
    ),
    st.booleans(),
)


@pytest.fixture(autouse=True)
def no_waiter_is_stuck(monkeypatch):
    """These waiters answer when the history says so, however long that takes."""
    monkeypatch.setattr(lifelines, "STUCK_SECONDS", math.inf)


class Histories(RuleBasedStateMachine):
    """Arrivals, turns, exits and deaths in any order. A death just closes the lifeline."""

    @initialize(name=st.sampled_from([name for name in BUILTIN_HOSTS if name != "mi300x-cpx"]))
    def open(self, name):
        self.folder = tempfile.TemporaryDirectory(
            dir="/dev/shm" if os.path.isdir("/dev/shm") else None
        )
        self.ctx = NodeContext(Settings(home=self.folder.name, simulate=name))
        self.host = builtin(name)
        self.waiting, self.running, self.lifelines = {}, {}, {}
        self.arrivals = 0

    def turn(self, entry):
        def before_waiting(ledger, refusal):
            self.lifelines[entry.id] = self.ctx.ledger.lifelines.hold(entry.holder.lifeline)

        turn = schedule_pass(
            self.ctx, self.host.inventory, own=entry, before_waiting=before_waiting
        )
        for booking in turn.bookings:
            if waited := self.lifelines.get(entry.id):
                waited.close()
            self.lifelines[entry.id] = booking.lifeline
            self.running[self.waiting.pop(entry.id).id] = booking.entry

    @rule(request=REQUESTS, priority=st.integers(0, 1))
    def arrive(self, request, priority):
        if not isinstance(place(self.host, {}, request), Refusal):
            self.arrivals += 1
            entry = waiter(f"{self.arrivals:04}", request, self.arrivals, priority)
            self.waiting[entry.id] = entry
            self.turn(entry)

    @precondition(lambda self: self.waiting)
    @rule(pick=st.integers(0, 99))
    def take_a_turn(self, pick):
        self.turn(list(self.waiting.values())[pick % len(self.waiting)])

    @precondition(lambda self: self.lifelines)
    @rule(pick=st.integers(0, 99), killed=st.booleans())
    def leave(self, pick, killed):
        self.end(list(self.lifelines)[pick % len(self.lifelines)], killed)

    def end(self, entry_id, killed=False):
        if not killed:
            self.ctx.ledger.release(entry_id)
        self.lifelines.pop(entry_id).close()
        self.waiting.pop(entry_id, None)
        self.running.pop(entry_id, None)

    @invariant()
    def nothing_is_overbooked_lost_or_leaked(self):
        entries = self.ctx.ledger.read().entries
        assert {key: e.grants for key, e in entries.items()} == {
            key: e.grants for key, e in (self.waiting | self.running).items()
        }
        memory, compute, holders, whole = Counter(), Counter(), Counter(), set()
        for entry in self.running.values():
            (request,) = entry.requests
            assert len({g.device_id for g in entry.grants}) == (request.count or len(entry.grants))
            for grant in entry.grants:
                assert grant.memory_bytes >= (request.memory_bytes or 1)
                memory[grant.device_id] += grant.memory_bytes
                compute[grant.device_id] += grant.compute_percent or 0
                holders[grant.device_id] += 1
                whole |= {grant.device_id} if grant.isolation != "none" else set()
        for device in self.host.inventory.walk():
            assert memory[device.id] <= (0 if device.partitions else device.memory_bytes)
            assert compute[device.id] <= 100
        assert all(holders[device_id] == 1 for device_id in whole)

    def teardown(self):
        """Whatever was accepted gets to run in the end."""
        if not hasattr(self, "ctx"):
            return
        while self.waiting or self.running:
            for entry in list(self.waiting.values()):
                self.turn(entry)
            assert self.running, "the host is idle, and yet they wait"
            self.nothing_is_overbooked_lost_or_leaked()
            self.end(next(iter(self.running)))
        self.folder.cleanup()


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    stateful_step_count=60,
    suppress_health_check=list(HealthCheck),
)
