"""Where partitions that are made on demand go."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import gpuyard
from gpuyard.model.requests import Request, Steps
from gpuyard.placement.allocator import place, place_together
from gpuyard.placement.host import Host, Use
from gpuyard.placement.refusal import Refusal

GIB = 1 << 30
HOSTS = "a100-mig-empty", "h100-mig-empty"
# From NVIDIA's MIG user guide, in which the two cards agree: sizes and starts, smallest first.
GUIDE = {
    "1g.10gb": (1, range(7)),
    "1g.20gb": (2, (0, 2, 4, 6)),
    "2g.20gb": (2, (0, 2, 4)),
    "3g.40gb": (4, (0, 4)),
    "4g.40gb": (4, (0,)),
    "7g.80gb": (8, (0,)),
}


def handed(name, cards=1):
    found = gpuyard.detect(simulate=name)
    own = (replace(x, layout=replace(x.layout, is_handed_over=True)) for x in found.devices[:cards])
    return Host(replace(found, devices=tuple(own)))


def hardware(gib=None, **fields):
    size = {"memory_bytes": gib * GIB} if gib else {}
    return Request(needs_hardware=True, may_make_partitions=True, **size, **fields)


def places(grants):
    return [(grant.place.profile, grant.place.start) for grant in grants]


def slices(profile, start):
    assert start in GUIDE[profile][1]
    return set(range(start, start + GUIDE[profile][0]))


def possible(taken):
    return [x for x, (_, at) in GUIDE.items() if any(not slices(x, s) & taken for s in at)]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (hardware(), ("1g.10gb", 6)),
        (hardware(9), ("1g.10gb", 6)),
        (hardware(10), ("1g.20gb", 6)),
        (hardware(10, compute_percent=25), ("2g.20gb", 4)),
        (hardware(memory_percent=25), ("1g.20gb", 6)),
        (hardware(memory_percent=50), ("3g.40gb", 4)),
        (hardware(memory_percent=51), ("7g.80gb", 0)),
        (hardware(1, compute_percent=48), ("4g.40gb", 0)),
        (Request(may_make_partitions=True), ("7g.80gb", 0)),
    ],
)
@pytest.mark.parametrize("name", HOSTS)
def test_the_smallest_profile_that_fits(name, wanted, expected):
    assert places(place(handed(name), {}, wanted)) == [expected]


def test_in_every_state_no_other_place_keeps_more_larger_profiles():
    host = handed("h100-mig-empty")
    for state in range(256):
        taken = {at for at in range(8) if state >> at & 1}
        busy = (x for x in host.slots if slices(x.place.profile, x.place.start) & taken)
        uses = {x.device.id: Use(booked_whole=True, holders=("x",)) for x in busy}
        for profile in possible(taken):
            ids = tuple(x.device.id for x in host.slots if x.place.profile == profile)
            ((_, start),) = places(place(host, uses, hardware(device_ids=ids)))
            larger = set(list(GUIDE)[list(GUIDE).index(profile) + 1 :])
            kept = {
                at: len(larger.intersection(possible(taken | slices(profile, at))))
                for at in GUIDE[profile][1]
                if not slices(profile, at) & taken
            }
            assert kept[start] == max(kept.values())


@settings(max_examples=60, deadline=None)
@given(
    st.sampled_from(HOSTS),
    st.lists(
        st.one_of(st.integers(1, 79), st.integers(1, 19), st.tuples(st.integers(0, 6))), max_size=30
    ),
)
def test_creating_and_destroying_never_overlaps_and_refuses_only_when_full(name, steps):
    host, live = handed(name), []
    sizes = {x.name: x.memory_bytes for x in host.inventory.devices[0].layout.profiles}
    for step in steps:
        if isinstance(step, tuple):
            live = [each for at, each in enumerate(live) if at != step[0]]
            continue
        uses = {}
        host.book(uses, live, "others")
        taken = {at for each in places(live) for at in slices(*each)}
        fitting = [each for each in possible(taken) if sizes[each] >= step * GIB]
        placed = place(host, uses, hardware(step))
        if isinstance(placed, Refusal):
            assert (fitting, placed.permanent) == ([], False)
        else:
            assert placed[0].place.profile == fitting[0]
            live += placed
        assert not any(slices(*a) & slices(*b) for a, b in combinations(places(live), 2))


def test_a_cut_card_is_filled_before_an_idle_one_unless_spread():
    host, uses = handed("h100-mig-empty", 2), {}
    second = host.inventory.devices[1].id
    host.book(uses, place(host, {}, hardware(30, device_ids=(second,))), "x")
    assert place(host, uses, hardware())[0].card_id == second
    assert place(host, uses, hardware(steps=Steps(scores=("spread",))))[0].card_id != second


def test_several_go_largest_first_and_too_many_never_fit():
    host, medium = handed("a100-mig-empty"), hardware(15, compute_percent=25)
    asked = [replace(medium, container="a", count=2), hardware(30, container="b")]
    assert places(place_together(host, {}, asked)) == [
        ("3g.40gb", 4),
        ("2g.20gb", 2),
        ("2g.20gb", 0),
    ]
    assert len(place(host, {}, hardware(count=7))) == 7
    refusal = place(host, {}, hardware(count=8))
    assert (refusal.permanent, refusal.request.describe()) == (True, "8 partitions")
    assert place(host, {}, hardware(80)).permanent


def test_several_keep_to_one_vendor_and_if_asked_to_one_numa_node():
    host, spread = handed("h100-mig-empty", 2), Steps(scores=("spread",))
    for together, cards in ((False, 2), (True, 1)):
        asked = hardware(count=2, vendor="nvidia", one_numa_node=together, steps=spread)
        assert len({grant.card_id for grant in place(host, {}, asked)}) == cards
    amd = gpuyard.detect(simulate="mi300x-cpx").devices[0]
    mixed = Host(replace(host.inventory, devices=(host.inventory.devices[0], amd)))
    assert len({grant.card_id for grant in place(mixed, {}, hardware(20, count=2))}) == 1
    assert len(place(mixed, {}, hardware(20, count=8, vendor="amd"))) == 8


def test_an_init_container_reuses_a_partition_or_gets_one_beside_it():
    def placed(init_gib):
        asked = [hardware(init_gib, container="i", role="init"), hardware(15)]
        return place_together(handed("a100-mig-empty"), {}, asked)

    assert places(placed(5)) == [("1g.20gb", 6)] * 2
    assert places(placed(30)) == [("1g.20gb", 6), ("3g.40gb", 0)]
    assert placed(70).permanent


def test_instances_of_others_are_used_and_never_counted_on_to_go():
    host = handed("a100-mig")
    (grant,) = place(host, {}, hardware(memory_percent=25))
    assert (host.by_id[grant.device_id].device.profile, grant.place) == ("2g.20gb", None)
    assert place(host, {}, hardware(50)).permanent
    assert (
        "not partitioned"
        in place(Host(gpuyard.detect(simulate="mixed")), {}, hardware()).describe()
    )
