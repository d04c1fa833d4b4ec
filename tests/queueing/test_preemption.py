"""Who gives way to whom, and what becomes of the room."""

import pytest
from msgspec.structs import replace

from gpuyard.inputs.rules import Rules
from gpuyard.model.requests import Request
from gpuyard.model.units import GIB
from tests.support.queue import World

ANN, BOB, CY = range(3)
HOUR, DAY = 3600, 86400
YIELDING = {"preemptible": True, "notice_seconds": 30}


def filled(gpus=1, count=8, **fields):
    """Return a host full of Ann's preemptible jobs, and their ids, oldest first."""
    world, keys = World(), []
    for _ in range(count):
        keys.append(world.start(ANN, gpus, **YIELDING | fields))
        world.wait(60)
    return world, keys


@pytest.mark.parametrize(
    ("running", "waiting", "gives_way"),
    [
        ({}, {"priority": 1}, True),
        ({}, {"limit": 600}, True),
        ({"priority": 5}, {"limit": 600}, True),
        ({}, {"limit": 601}, False),
        ({}, {}, False),
        ({"preemptible": False}, {"priority": 9, "limit": 1}, False),
        ({"backend": "lease"}, {"priority": 9}, False),
        ({}, {"limit": 600, "preemptible": True}, True),
        # These two would be preempted in return.
        ({"limit": 600}, {"limit": 600, "preemptible": True}, False),
        ({"priority": 1}, {"limit": 600, "preemptible": True}, False),
    ],
)
def test_who_gives_way(running, waiting, gives_way):
    world, keys = filled(**running)
    world.submit(BOB, **waiting)
    world.settle()
    assert world.victims() == ({keys[-1]} if gives_way else set())


def test_nobody_is_preempted_unless_the_waiter_then_fits():
    world, _ = filled(count=7)
    world.start(CY, limit=DAY)
    world.submit(BOB, 8, priority=1)
    world.wait(HOUR)
    assert world.preemptions == 0


def test_the_room_is_held_for_the_waiter():
    world, keys = filled(count=7)
    world.used(BOB, 100)
    world.submit(BOB, 2, name="brief", limit=600)
    world.settle()
    assert world.why("brief") == f"{keys[-1]} (uid 61000) must give way first"
    world.submit(CY, priority=1, name="urgent", limit=1, preemptible=False)
    world.submit(CY, priority=1, **YIELDING)
    assert world.admitted() == []
    world.wait(30)
    assert "brief" in world.started


def test_a_waiter_starts_elsewhere_if_room_appears_there_first():
    world, keys = filled()
    world.submit(BOB, name="urgent", priority=1)
    world.settle()
    world.end(keys[0])
    assert world.admitted() == ["urgent"]


def test_one_victim_makes_room_for_several():
    world, _ = filled(4, 2)
    for _ in range(4):
        world.submit(BOB, limit=600)
        world.wait(1)
    world.wait(30)
    assert (world.preemptions, len(world.bookings)) == (1, 5)


def test_an_array_preempts_for_as_many_tasks_as_may_run():
    world, keys = filled()
    world.submit(BOB, name="sweep", priority=1, tasks_left=99, max_parallel=3)
    world.settle()
    assert world.victims() == set(keys[-3:])
    world.wait(HOUR)
    assert (world.preemptions, world.waiters["sweep"].tasks_left) == (3, 96)


def test_a_victim_that_never_goes_is_not_waited_for():
    world, keys = filled()
    world.submit(BOB, name="urgent", priority=1)
    world.now = world.settle().valid_until
    assert world.now == world.bookings[keys[-1]].turn.leaves_by + 60
    world.settle()
    assert world.victims() == set(keys[-2:])


def test_a_borrower_of_kept_cards_goes_only_once_that_lets_the_waiter_start():
    world = World()
    world.start(CY, limit=HOUR)
    world.submit(BOB, 8, name="large")
    borrower = world.start(ANN, 7, limit=DAY, **YIELDING)
    world.wait(HOUR - 1)
    assert world.victims() == set()
    world.wait(31)
    assert (list(world.bookings), list(world.waiters)) == (["large"], [borrower])


def test_work_beyond_a_cap_gives_way_to_work_within_one():
    world = World(rules=Rules(max_devices="4"))
    world.submit(ANN, name="sweep", tasks_left=99, priority=9, **YIELDING)
    world.submit(CY, name="own-share")
    assert world.admitted() == ["sweep"] * 4 + ["own-share"] + ["sweep"] * 3
    world.wait(60)
    world.submit(BOB, name="other", tasks_left=4)
    world.wait(HOUR)
    owners = sorted(booking.owner_uid - 61000 for booking in world.bookings.values())
    assert (owners, world.preemptions) == ([ANN] * 4 + [BOB] * 3 + [CY], 3)


def test_a_short_job_goes_before_one_that_it_would_preempt():
    world = World()
    world.used(BOB, 100)
    world.submit(ANN, 8, **YIELDING), world.submit(BOB, name="brief", limit=60)
    assert world.admitted() == ["brief"]


def test_a_lower_priority_goes_before_a_newer_job():
    world, keys = filled()
    world.bookings[keys[0]] = replace(world.bookings[keys[0]], priority=-1)
    world.submit(BOB, priority=1)
    world.settle()
    assert world.victims() == {keys[0]}


def test_among_many_shares_the_card_with_the_fewest_is_cleared():
    world = World()
    for count in (5, 5, 2, 5, 3, 5, 5, 5):
        for _ in range(count):
            world.start(ANN, Request(memory_percent=100 // count), **YIELDING)
    world.submit(BOB, priority=1)
    world.settle()
    assert [world.bookings[key].grants[0].device_label for key in world.victims()] == ["2", "2"]


def test_ram_is_taken_back_too():
    world = World()
    keys = [world.start(ANN, 0, memory_bytes=size * GIB, **YIELDING) for size in (2,) * 12 + (40,)]
    world.submit(BOB, priority=1, memory_bytes=10 * GIB)
    world.settle()
    assert world.victims() == {keys[-1]}
