"""Seeded histories on every kind of host, and what must hold in all of them."""

import math
import random
from collections import Counter
from itertools import combinations

import pytest
from msgspec.structs import replace

from gpuyard.inputs.rules import NO_RULES, Rules
from gpuyard.ledger.standings import Run, Standing
from gpuyard.model.requests import Request
from gpuyard.model.units import GIB
from gpuyard.placement.allocator import fits, place_together
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.forecast import forecast
from gpuyard.queueing.scheduler import schedule
from tests.placement.test_layouts import handed
from tests.support.queue import CAPACITY, World

HOSTS = "dgx-h100", "pcie-pairs", "mixed", "a100-mig", "a100-mig-empty"
SHARES = (
    {},
    {},
    {"strict": True},
    {"memory_bytes": 9 * GIB},
    {"memory_bytes": 35 * GIB},
    {"memory_percent": 30, "compute_percent": 30},
    {"memory_bytes": 9 * GIB, "needs_hardware": True, "may_make_partitions": True},
    {"memory_bytes": 30 * GIB, "needs_hardware": True, "may_make_partitions": True},
)


def random_world(rng, name):
    rules = rng.choice([NO_RULES, Rules(max_devices="4")])
    return World(handed(name) if name.endswith("empty") else name, rules)


def submit_any(world, rng, **fixed):
    while True:
        request = Request(count=rng.choice([0, 1, 1, 1, 2, 4, 8]), **rng.choice(SHARES))
        if fits(world.host, {}, [request]):
            break
    preemptible = rng.random() < 0.4 or (request.count > 4 and world.rules is not NO_RULES)
    fields = {
        "runs": rng.choice([20, 300, 4000, 20_000]) * rng.uniform(0.5, 1.5),
        "limit": rng.choice([None, None, 500, 7200]),
        "priority": rng.choice([0, 0, 0, 1]),
        "preemptible": preemptible,
        "notice_seconds": 30,
        "memory_bytes": rng.choice([0, 0, 10 * GIB, 40 * GIB]),
        "millicores": rng.choice([0, 0, 0, 6000]),
    }
    if rng.random() < 0.15:
        fields |= {"tasks_left": rng.randint(1, 4), "max_parallel": rng.choice([None, 2])}
    return world.submit(rng.randrange(4), request, **fields | fixed)


def check_nothing_is_overbooked(world):
    bookings = list(world.bookings.values())
    assert sum(each.memory_bytes for each in bookings) <= CAPACITY.memory_bytes
    assert sum(each.millicores for each in bookings) <= CAPACITY.millicores
    grants = [grant for booking in bookings for grant in booking.grants]
    for device_id, slot in world.host.by_id.items():
        there = [grant for grant in grants if grant.device_id == device_id]
        assert len(there) < 2 or not any(grant.whole for grant in there)
        assert sum(grant.memory_bytes for grant in there) <= slot.capacity_bytes
        assert sum(grant.compute_percent or 0 for grant in there) <= 100
    for a, b in combinations((grant for grant in grants if grant.place), 2):
        assert a.card_id != b.card_id or not a.place.overlaps(b.place)
    tasks = Counter(each.array_id for each in bookings if each.max_parallel)
    assert max(tasks.values(), default=0) <= 2
    for uid in {each.owner_uid for each in bookings}:
        own = [x for x in bookings if x.owner_uid == uid and not x.preemptible]
        cards = {grant.card_id for booking in own for grant in booking.grants}
        assert len(cards) <= (world.rules.of(uid).devices or 8)


def fits_without(world, waiter, gone):
    left, uses = [x for x in world.bookings.values() if x.id not in gone], {}
    for booking in left:
        world.host.book(uses, booking.grants, booking.id)
    return (
        waiter.memory_bytes + sum(x.memory_bytes for x in left) <= CAPACITY.memory_bytes
        and waiter.millicores + sum(x.millicores for x in left) <= CAPACITY.millicores
        and not isinstance(place_together(world.host, uses, waiter.requests), Refusal)
    )


@pytest.mark.parametrize("name", HOSTS)
def test_any_history_overbooks_nothing_and_ends_with_all_work_done(name):
    for seed in range(2):
        rng = random.Random(seed)
        world = random_world(rng, name)
        for turn in range(9999):
            if turn < 16:
                submit_any(world, rng)
            plan, leaving = world.plan(), world.victims()
            victims = [entry for entry in plan.changed if entry.id in world.bookings]
            for victim in victims:
                assert victim.preemptible and victim.id not in leaving
                waiter = world.waiters[victim.turn.gives_way_to]
                assert fits_without(world, waiter, leaving | {each.id for each in victims})
            assert {each.entry.id for each in plan.admitted} | plan.refused.keys() == set(
                world.waiters
            )
            # Processes book only their own, and some are slow to.
            world.store(plan)
            for admission in plan.admitted:
                if admission.entry.owner_uid % 2 == turn % 2:
                    world.book(admission)
            check_nothing_is_overbooked(world)
            has_more = world.step(world.now + rng.choice([1, 60, 900]) if turn < 16 else math.inf)
            check_nothing_is_overbooked(world)
            if turn >= 16 and not has_more:
                break
        assert not (world.waiters or world.bookings), seed


@pytest.mark.parametrize("name", HOSTS)
def test_passes_that_book_nothing_come_to_one_answer(name):
    for seed in range(2):
        rng = random.Random(seed)
        world = random_world(rng, name)
        for _ in range(12):
            submit_any(world, rng)
            for _ in range(2):
                world.store(world.plan())
            plan = world.plan()
            assert plan.changed == [], seed
            shuffled = replace(world.state(), bookings=list(world.bookings.values())[::-1])
            grants = [[each.grants for each in x.admitted] for x in (plan, schedule(shuffled))]
            assert grants[0] == grants[1]
            world.wait(rng.choice([1, 60, 900]))


@pytest.mark.parametrize("name", HOSTS)
def test_victims_are_the_fewest_and_then_the_cheapest(name):
    preemptions = 0
    for seed in range(30):
        rng = random.Random(seed)
        world = random_world(rng, name)
        world.rules = NO_RULES
        plain = {"runs": math.inf, "limit": None, "tasks_left": None, "max_parallel": None}
        for _ in range(8):
            submit_any(world, rng, priority=0, preemptible=rng.random() < 0.8, **plain)
            world.wait(rng.uniform(1, 900))
            world.waiters.clear()
        waiter = world.waiters[submit_any(world, rng, priority=1, **plain)]
        bookings = {key: x for key, x in world.bookings.items() if x.preemptible}

        def cost(keys, bookings=bookings, now=world.now):
            return sum(
                (bookings[x].gpus + 0.01) * (now + 60 - bookings[x].granted_at) for x in keys
            )

        best = ()
        for count in range(len(bookings) + 1):
            if enough := [
                x for x in combinations(bookings, count) if fits_without(world, waiter, x)
            ]:
                best = min(enough, key=cost)
                break
        world.settle()
        assert world.victims() == set(best), seed
        if best:
            preemptions += 1
            world.wait(30)
            assert waiter.id in world.started
    assert preemptions > 3


@pytest.mark.parametrize("name", HOSTS)
def test_the_forecast_comes_true_when_guesses_are_right(name):
    for seed in range(4):
        rng = random.Random(seed)
        world = random_world(rng, name)
        for uid in range(4):
            world.used(uid, rng.uniform(0, 3))
            runs = (Run(1, 400.0 * (uid + 1)),) * 8
            world.standings[61000 + uid] = replace(world.standings[61000 + uid], runs=runs)
        for _ in range(14):
            submit_any(world, rng, runs=math.inf)
            world.settle()
        # Each job runs as long as was expected when it started.
        world.end_of = lambda x: min(
            x.granted_at + (x.time_limit_seconds or x.turn.expected_seconds),
            x.turn.leaves_by if x.turn.gives_way_to else math.inf,
        )
        waiting = [key for key in world.waiters if key not in world.started]
        foreseen = forecast(world.state(), world.plan(), most_work=math.inf)
        assert sorted(foreseen[key].position for key in world.waiters) == [
            at + 1 for at in range(len(world.waiters))
        ]
        while world.step():
            pass
        starts = {key: foreseen[key].starts_at for key in waiting}
        assert starts == pytest.approx({key: world.started[key] for key in waiting}, abs=0.01), seed


@pytest.mark.parametrize("damage", [math.nan, math.inf, -math.inf, -1e9, 1e300, 1e12])
def test_damaged_figures_of_use_preempt_nobody(damage):
    world = World()
    for uid in range(8):
        world.start(uid % 2, preemptible=True)
    waiters = [world.submit(uid, gpus) for uid in range(3) for gpus in (1, 8)]
    runs = (Run(1, damage),)
    for uid, fields in enumerate(({"gpu_seconds": damage}, {"as_of": damage}, {"runs": runs})):
        world.standings[61000 + uid] = replace(
            Standing(gpu_seconds=9, last_began_at=damage), **fields
        )
    world.wait(3600)
    assert world.preemptions == 0
    foreseen = forecast(world.state(), world.plan())
    assert all(math.isfinite(foreseen[key].starts_at) for key in waiters)
    world.seconds = dict.fromkeys(world.seconds, 7200)
    while world.step():
        pass
    assert not world.waiters
    assert all(math.isfinite(each.used_at(world.now)) for each in world.standings.values())
