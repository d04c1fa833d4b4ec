"""Fair share, caps, arrays and the host's CPUs and RAM."""

import pytest
from msgspec.structs import replace

from gpuyard.inputs.rules import Rules, parse_rules
from gpuyard.model.errors import NeverFits
from gpuyard.model.requests import Request, Steps
from gpuyard.model.units import GIB
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.quotas import place_alone
from tests.support.queue import World

ANN, BOB, CY = range(3)
HOUR, DAY = 3600, 86400


def test_what_is_held_counts_at_once():
    world = World()
    sweep = [world.submit(ANN) for _ in range(500)]
    single, pair = world.submit(BOB), [world.submit(CY) for _ in range(2)]
    assert world.admitted() == [sweep[0], single, pair[0], sweep[1], pair[1], *sweep[2:5]]


def test_the_past_halves_every_week():
    for gpu_hours, first in ((49, "bob"), (51, "ann")):
        world = World()
        world.used(ANN, 100)
        world.now += 7 * DAY
        world.used(BOB, gpu_hours)
        world.submit(ANN, 8, name="ann"), world.submit(BOB, 8, name="bob")
        assert world.admitted() == [first]


def test_priority_comes_before_use():
    world = World()
    world.used(ANN, 100)
    world.submit(BOB, 8), world.submit(ANN, 8, name="urgent", priority=1)
    assert world.admitted() == ["urgent"]


def test_a_weight_divides_use_and_preemptible_work_counts_half(tmp_path):
    (tmp_path / "rules.toml").write_text("[users.61000]\nweight = 3")
    for rules, preemptible, cards in (
        (parse_rules(str(tmp_path / "rules.toml")), False, 6),
        (Rules(), True, 5),
        (Rules(), False, 4),
    ):
        world = World(rules=rules)
        world.submit(ANN, name="ann", tasks_left=99, preemptible=preemptible)
        world.submit(BOB, tasks_left=99)
        assert world.admitted().count("ann") == cards


def test_a_pass_is_due_when_one_user_overtakes_another():
    world = World()
    world.start(ANN, 4, limit=9 * DAY)
    world.used(BOB, 40)
    world.submit(ANN, 8), world.submit(BOB, name="bob", limit=99 * DAY)
    began_at = world.now
    world.wait(DAY)
    # Ann's four cards pass Bob's 40 GPU-hours after about nine hours, with the hour they count for.
    assert world.started["bob"] - began_at == pytest.approx(8.8 * HOUR, rel=0.02)


def test_a_placeholder_goes_first():
    world = World()
    world.used(ANN, 100)
    world.submit(BOB, 8, priority=9), world.submit(ANN, 8, name="place", is_placeholder=True)
    assert world.admitted() == ["place"]


def test_one_that_waits_for_its_owner_keeps_no_device_from_others():
    for most, big in (("4", 3), ("6", 6)):
        world = World(rules=Rules(max_devices=most))
        world.start(ANN, 3), world.start(BOB, 3)
        world.used(CY, 100)
        world.submit(ANN, big, name="big"), world.submit(CY, 2, name="other", limit=DAY)
        assert (world.admitted(), world.plan().kept) == (["other"], {})
        assert world.why("big") == (
            f"waits for its owner's other work: uid 61000 may hold {most} devices at once, "
            "and holds 3"
        )


def test_a_sweep_fills_the_cap_but_does_not_starve_its_owners_large_job():
    world = World(rules=Rules(max_devices="4"))
    world.start(ANN, limit=HOUR)
    world.submit(ANN, 4, name="big")
    world.submit(ANN, name="long", limit=2 * HOUR)
    world.submit(ANN, name="sweep", limit=0.4 * HOUR, tasks_left=999)
    assert world.admitted() == ["sweep"] * 3
    assert "behind its owner's big" in world.why("long")
    world.wait(HOUR)
    assert "big" in world.started


def test_devices_within_the_cap_are_found_when_the_best_are_not():
    world = World(rules=Rules(max_devices="1"))
    world.submit(ANN, Request(memory_bytes=30 * GIB, steps=Steps(scores=("spread",))), tasks_left=3)
    assert [each.grants[0].device_label for each in world.plan().admitted] == ["0", "0"]
    *large, last = world.host.inventory.devices
    uneven = replace(world.host.inventory, devices=(*large, replace(last, memory_bytes=24 * GIB)))
    request = Request(steps=Steps(scores=("largest",)))
    (grant,) = place_alone(uneven, Rules(max_memory="30Gi"), ANN, [request])
    assert grant.device_id == last.id


def test_partitions_count_by_their_memory_and_their_card():
    world = World("a100-mig", Rules(max_devices="1"))
    request = Request(memory_bytes=GIB, needs_hardware=True)
    world.submit(ANN, request, name="p", tasks_left=2)
    first, _ = world.plan().admitted
    world.rules = Rules(max_memory=f"{first.grants[0].memory_bytes}B")
    assert world.admitted() == ["p"]
    alone = world.host.inventory, Rules(max_memory="2Gi"), ANN, [request]
    assert place_alone(*alone).permanent
    assert not isinstance(place_alone(*alone, preemptible=True), Refusal)


def test_an_array_at_its_own_limit_keeps_no_card():
    world = World()
    world.submit(ANN, 2, name="sweep", tasks_left=9, max_parallel=3)
    world.used(BOB, 100)
    world.submit(BOB, 2, name="other", limit=DAY)
    assert world.admitted() == ["sweep"] * 3 + ["other"]
    world.settle()
    world.submit(ANN, name="retry", array_id="sweep", max_parallel=3)
    world.end("other")
    for key in ("sweep", "retry"):
        assert world.why(key) == "at most 3 of its tasks may run at once"
    assert world.plan().kept == {}


def test_work_that_needs_nothing_scarce_waits_behind_nobody():
    world = World(rules=Rules(max_devices="8"))
    world.start(ANN, 7, memory_bytes=60 * GIB)
    world.submit(ANN, 8, memory_bytes=60 * GIB, priority=1)
    world.submit(ANN, 0, name="light", tasks_left=1000)
    assert world.admitted() == ["light"] * 64


def test_refusals_say_what_the_host_is_short_of():
    world = World()
    world.start(ANN, 0, memory_bytes=60 * GIB, millicores=15_500)
    assert world.why(world.submit(BOB, memory_bytes=8 * GIB, millicores=1000)) == (
        "it needs 1 CPU, with 0.5 CPUs free; it needs 8 GiB of RAM, with 4 GiB of RAM free"
    )
    world.submit(BOB, 0, name="huge", memory_bytes=65 * GIB)
    error = world.plan().refused["huge"].error()
    assert isinstance(error, NeverFits) and "the host has 64 GiB of RAM" in error.cause


def test_a_flood_of_jobs_without_devices_lets_a_colleague_in():
    world = World()
    world.submit(ANN, 0, millicores=4000, tasks_left=999)
    world.submit(BOB, 0, name="bob", millicores=4000)
    assert world.admitted()[1] == "bob"
