"""Kept room, who may use it, and why nobody waits for ever."""

import random

import pytest

from gpuyard.model.requests import Request
from gpuyard.model.units import GIB
from gpuyard.placement.host import Use
from gpuyard.queueing.lineup import MOST_DELAYS, OVERDUE_SECONDS
from tests.placement.test_layouts import handed, hardware
from tests.support.queue import World

ANN, BOB, CY = range(3)
HOUR, DAY = 3600, 86400


def on(world, *positions, **fields):
    ids = tuple(world.host.slots[at].device.id for at in positions)
    return Request(device_ids=ids, **{"count": len(ids)} | fields)


def test_a_job_may_use_kept_cards_if_its_limit_or_its_owners_history_says_it_ends_in_time():
    world = World()
    world.start(ANN, limit=7 * DAY)
    world.submit(BOB, 8, name="large")
    world.has_run(3, DAY), world.has_run(4, 8 * DAY)
    world.submit(CY, name="limited", limit=DAY), world.submit(3, name="guessed")
    late = world.submit(3, limit=8 * DAY), world.submit(4)
    assert sorted(world.admitted()) == ["guessed", "limited"]
    assert all("kept for large (uid 61001)" in world.why(key) for key in late)


def test_a_guess_is_not_trusted_while_its_owners_newer_jobs_outlive_it():
    world = World()
    world.has_run(CY, 60)
    world.start(ANN, limit=3 * HOUR), world.start(CY)
    world.wait(2 * HOUR)
    world.submit(BOB, 8), world.submit(CY)
    assert world.admitted() == []


def test_a_long_job_may_start_where_it_fits_beside_the_waiter():
    world = World()
    world.start(ANN, 3, limit=HOUR), world.start(ANN, 3, limit=DAY)
    world.submit(BOB, 4, name="large")
    world.submit(CY, name="long", limit=9 * DAY, tasks_left=2)
    assert world.admitted() == ["long"]
    world.wait(HOUR)
    assert "large" in world.started


def test_shares_fill_what_a_waiting_share_will_leave():
    world = World()
    world.start(ANN, 7, limit=DAY)
    world.start(ANN, Request(memory_percent=50), limit=HOUR)
    world.submit(BOB, Request(memory_percent=70))
    world.submit(CY, Request(memory_percent=10), name="long", limit=DAY, tasks_left=9)
    world.submit(CY, Request(memory_percent=10), name="brief", limit=60, tasks_left=9)
    assert world.admitted() == ["long"] * 3 + ["brief"] * 2


def test_ram_is_kept_and_backfilled_as_cards_are():
    world = World()
    world.start(ANN, 0, memory_bytes=32 * GIB, limit=HOUR)
    world.submit(BOB, 0, name="large", memory_bytes=56 * GIB)
    world.submit(CY, name="long", memory_bytes=8 * GIB, limit=DAY, tasks_left=9)
    world.submit(CY, name="brief", memory_bytes=8 * GIB, limit=60, tasks_left=9)
    assert world.admitted() == ["long"] + ["brief"] * 3
    assert world.why("long").startswith("the free RAM is kept for large")


def test_the_place_of_a_partition_is_kept():
    world = World(handed("a100-mig-empty"))
    low = tuple(x.device.id for x in world.host.slots if x.place.start == 0)
    (
        world.start(ANN, hardware(device_ids=low), limit=HOUR),
        world.start(ANN, hardware(15), limit=HOUR),
    )
    world.start(ANN, hardware(15), limit=DAY)
    world.submit(BOB, hardware(30), name="large")
    world.submit(CY, hardware(), name="long", limit=DAY, tasks_left=9)
    # The place at 1 is free too.
    assert {each.grants[0].place.start for each in world.plan().admitted} == {4, 5}
    world.wait(HOUR)
    assert "large" in world.started


def test_a_strict_request_keeps_a_tight_set():
    world = World("pcie-pairs")
    pairs = []
    for seconds in (DAY, DAY, HOUR, DAY):
        grants = world.bookings[world.start(ANN, Request(count=2, strict=True))].grants
        pairs.append(([world.host.by_id[grant.device_id].position for grant in grants], seconds))
    world.bookings.clear()
    for pair, seconds in pairs:
        world.start(ANN, on(world, pair[0]), limit=seconds)
    world.submit(BOB, Request(count=2, strict=True))
    world.submit(CY, limit=DAY, tasks_left=9)
    kept = sorted(world.host.by_id[key].position for key in world.plan().kept)
    assert (kept, len(world.admitted())) == (pairs[2][0], 3)


def test_a_waiter_for_other_devices_has_room_kept_too():
    world = World("mixed")
    world.start(ANN, Request(count=None, vendor="amd"), limit=9 * DAY)
    world.start(ANN, on(world, 0), limit=HOUR)
    world.submit(BOB, Request(vendor="amd"), name="amd")
    world.submit(BOB, Request(count=None, vendor="nvidia"), name="nvidia")
    world.submit(CY, Request(vendor="nvidia"), limit=DAY)
    assert (world.admitted(), set(world.plan().kept.values())) == ([], {"amd", "nvidia"})


def test_a_waiter_that_outside_programs_block_holds_nobody_back():
    world = World()
    world.outside = {world.host.slots[0].device.id: Use(outside_bytes=70 * GIB, outside_work=True)}
    world.submit(ANN, 8), world.submit(BOB, tasks_left=99, limit=DAY)
    assert len(world.admitted()) == 7


def stream(world, key, submit, most_seconds):
    """Keep other jobs waiting until this one starts. Return how long that took."""
    began_at = world.now
    while key not in world.started:
        assert world.now - began_at <= most_seconds, "it never started"
        while len(world.waiters) < 4:
            submit()
        world.settle()
        if len(world.waiters) > 1 and key not in world.started:
            world.step()
    return world.started[key] - began_at


@pytest.mark.parametrize("seed", range(3))
def test_wrong_guesses_delay_a_waiter_only_so_often(seed):
    world, rng = World(), random.Random(seed)

    def submit_misleading():
        # Each has a new owner, whose history says a minute.
        world.has_run(uid := world.submitted + 9, 60)
        world.submit(uid, runs=rng.uniform(0.5, 1) * HOUR)

    world.start(ANN, runs=HOUR)
    key = world.submit(BOB, 8)
    assert stream(world, key, submit_misleading, (MOST_DELAYS + 1) * HOUR) > 2 * HOUR


def test_a_server_on_the_kept_card_does_not_starve_the_waiter():
    world, rng = World("mixed"), random.Random(0)
    world.start(ANN, on(world, 3, memory_bytes=GIB))
    small = Request(vendor="amd", memory_bytes=8 * GIB)
    world.start(CY, on(world, 4, memory_bytes=GIB), limit=HOUR)
    world.used(CY, 100)
    key = world.submit(BOB, Request(vendor="amd"))

    def submit():
        world.submit(CY, small, runs=rng.uniform(0.5, 1) * HOUR)

    assert stream(world, key, submit, (MOST_DELAYS + 1) * HOUR) >= HOUR


@pytest.mark.parametrize("owners", ["own", "two", "new"])
@pytest.mark.parametrize(
    ("name", "large", "small"),
    [
        ("dgx-h100", Request(count=8), Request()),
        ("dgx-h100", Request(), Request(memory_percent=50)),
        ("pcie-pairs", Request(count=4, strict=True), Request()),
    ],
)
def test_an_endless_stream_starves_nobody(name, large, small, owners):
    world, rng = World(name), random.Random(1)

    def submit_small():
        uid = {"own": ANN, "two": rng.choice([ANN, BOB]), "new": world.submitted + 9}[owners]
        seconds = rng.uniform(1, 3) * DAY
        world.submit(uid, small, runs=seconds, limit=rng.choice([None, seconds]))

    world.used(ANN, 50)
    while not world.waiters:
        submit_small()
        world.settle()
    # New users have used nothing, so they go first until it is overdue.
    most_seconds = OVERDUE_SECONDS * (owners == "new") + (MOST_DELAYS + 2) * 3 * DAY
    assert stream(world, world.submit(ANN, large), submit_small, most_seconds) > 0
