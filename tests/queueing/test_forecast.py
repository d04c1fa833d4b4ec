"""Places and expected times."""

import pytest

from gpuyard.model.requests import Request
from gpuyard.model.units import GIB
from gpuyard.placement.host import Use
from gpuyard.queueing.forecast import forecast
from tests.support.queue import EPOCH, World

ANN, BOB, CY = range(3)
HOUR, DAY = 3600, 86400


def foreseen(world, **options):
    return forecast(world.state(), world.plan(), **options)


def test_a_start_is_firm_only_where_it_follows_from_time_limits():
    world = World()
    limited = world.start(ANN, 4, limit=HOUR)
    world.has_run(BOB, 3 * HOUR, 4)
    guessed = world.start(BOB, 4)
    first, second = world.submit(CY, 4, limit=DAY), world.submit(CY, 4, limit=DAY)
    found = foreseen(world)
    ends = [(found[x].ends_at - EPOCH, found[x].end_is_firm) for x in (limited, guessed, first)]
    assert ends == [(HOUR, True), (3 * HOUR, False), (DAY + HOUR, True)]
    starts = [(found[x].starts_at - EPOCH, found[x].start_is_firm) for x in (first, second)]
    assert starts == [(HOUR, True), (3 * HOUR, False)]
    assert found[first].device_ids == tuple(x.device_id for x in world.bookings[limited].grants)


def test_a_colleague_is_next_behind_a_flood():
    world = World()
    flood = [world.submit(ANN, limit=HOUR) for _ in range(500)]
    world.settle()
    world.submit(BOB, name="bob")
    found = foreseen(world)
    assert [found[key].position for key in ("bob", flood[8], flood[-1])] == [1, 2, 493]


def test_a_waiter_that_is_backfilled_keeps_its_place():
    world = World()
    world.start(ANN, limit=DAY), world.start(ANN, 7, limit=HOUR)
    large, small = world.submit(BOB, 8), world.submit(CY, limit=HOUR)
    found = foreseen(world)
    assert [(found[x].position, found[x].starts_at - EPOCH) for x in (large, small)] == [
        (1, DAY),
        (2, HOUR),
    ]


@pytest.mark.parametrize("most_work", [0, 160])
@pytest.mark.parametrize(
    ("fields", "at_once"),
    [
        ({}, 8),
        ({"gpus": 2}, 4),
        ({"gpus": Request(memory_percent=25)}, 32),
        ({"max_parallel": 5}, 5),
        ({"gpus": 0, "memory_bytes": 6 * GIB}, 10),
    ],
)
def test_an_array_is_one_place_and_ends_with_its_last_task(fields, at_once, most_work):
    world = World()
    world.submit(ANN, name="sweep", limit=60, tasks_left=100_000, **fields)
    world.settle()
    found = foreseen(world, most_work=most_work)["sweep"]
    assert (found.position, found.starts_at) == (1, EPOCH + 60)
    assert found.ends_at - EPOCH == pytest.approx(60 * 100_000 / at_once, abs=1)


def test_waiters_that_are_not_shown_count_for_places_and_times():
    world = World()
    world.start(BOB, 8, limit=HOUR)
    first, last = world.submit(ANN, limit=HOUR), world.submit(ANN, limit=HOUR)
    found = foreseen(world, behind={first: 9999})
    assert found.keys() == {*world.bookings, first, last}
    assert (found[last].position, found[last].starts_at - EPOCH) == (10_001, 1251 * HOUR)


def test_a_waiter_that_an_outside_program_blocks_has_a_place_but_no_time():
    world = World()
    world.outside = {world.host.slots[0].device.id: Use(outside_bytes=GIB, outside_work=True)}
    key = world.submit(ANN, 8)
    assert (foreseen(world)[key].position, foreseen(world)[key].starts_at) == (1, None)
