import pytest
from msgspec.structs import replace

import gpuyard
from gpuyard.model.devices import Link, NumaNode, Topology
from gpuyard.model.errors import InvalidInput
from gpuyard.model.requests import Gpus, Request, Steps
from gpuyard.placement.allocator import place, place_together
from gpuyard.placement.host import Host, Sharing, Use
from gpuyard.placement.refusal import Refusal
from gpuyard.placement.resolve import resolve
from tests.support.placing import builtin, chosen, held

GIB = 1 << 30


def ask(host, **gpus):
    return resolve(Gpus(**gpus), "main", host.inventory, Steps())


def fill(host, request):
    """Positions granted to the same request, again and again, until it no longer fits."""
    uses, granted = {}, []
    while not isinstance(grants := place(host, uses, request), Refusal):
        host.book(uses, grants, "job")
        granted.append([host.by_id[grant.device_id].position for grant in grants])
    return granted


def changed(host, position, **fields):
    cards = list(host.inventory.devices)
    cards[position] = replace(cards[position], **fields)
    return Host(replace(host.inventory, devices=tuple(cards)))


def test_binpack_fills_a_card_before_the_next_and_spread_takes_turns():
    host = builtin("dgx-h100")
    assert fill(host, ask(host, memory="20Gi"))[:4] == [[0], [0], [0], [1]]
    spread = fill(host, ask(host, memory="20Gi", policy="spread"))
    assert sorted(spread[:8]) == [[at] for at in range(8)]
    assert len(spread) == 24


@pytest.mark.parametrize(
    ("gpus", "per_card"),
    [
        ({"memory": "20%"}, 5),
        ({"memory": "12.5%"}, 8),
        ({"compute": 25}, 4),
        ({"memory": "1Gi", "compute": 30}, 3),
        ({"memory": "81559Mi"}, 1),
        ({}, 1),
    ],
)
def test_how_many_fit_on_a_card(gpus, per_card):
    host = builtin("dgx-h100")
    assert len(fill(host, ask(host, **gpus))) == 8 * per_card


def test_a_grant_states_its_amounts():
    host = builtin("dgx-h100")

    def terms(**gpus):
        (grant,) = place(host, {}, ask(host, **gpus))
        return grant.memory_bytes, grant.compute_percent, grant.isolation

    assert terms() == (85520809984, None, "exclusive")
    assert terms(memory="8Gi") == (8 * GIB, None, "none")
    assert terms(compute=50) == (85520809984 // 2, 50, "none")


def test_whole_devices_and_shares_exclude_each_other():
    host = builtin("dgx-h100")
    sliver = {host.slots[0].device.id: Use(booked_bytes=1, holders=("tiny",))}
    assert chosen(host, sliver, ask(host, devices=[0])) is None
    assert chosen(host, held(host, 0), ask(host, devices=[0], memory="1Mi")) is None


def test_several_devices_are_distinct_even_where_one_has_room_for_all():
    host = builtin("dgx-h100")
    assert chosen(host, held(host, *range(1, 8)), ask(host, count=2, memory="1Gi")) is None


def test_pairs_come_from_the_link_matrix():
    host = builtin("pcie-pairs")
    pairs = [[0, 2], [1, 3], [4, 5], [6, 7]]
    assert sorted(fill(host, ask(host, count=2))) == pairs
    assert chosen(host, held(host, 0), ask(host, count=2)) == [1, 3]
    assert chosen(host, held(host, 0, 3, 4), ask(host, count=2)) == [6, 7]


def test_a_single_device_comes_from_a_pair_that_is_already_broken():
    host = builtin("pcie-pairs")
    assert chosen(host, held(host, 6), ask(host)) == [7]
    assert fill(host, ask(host))[:4] == [[0], [2], [1], [3]]


def test_strict_mode_waits_rather_than_straddle():
    host = builtin("pcie-pairs")
    no_pair_left = held(host, 0, 1, 4, 6)
    assert chosen(host, no_pair_left, ask(host, count=2)) == [2, 3]
    refusal = place(host, no_pair_left, ask(host, count=2, strict=True))
    assert not refusal.permanent
    assert "strict mode" in refusal.describe()
    assert chosen(host, held(host, 0, 2, 4, 5), ask(host, count=4, strict=True)) is None
    assert chosen(host, {}, ask(host, count=8, strict=True)) == list(range(8))


def test_one_socket_beats_two_where_no_numa_node_holds_the_request():
    cards = tuple(
        replace(card, numa_node=card.index // 2) for card in builtin("dgx-h100").inventory.devices
    )
    topology = Topology(
        links=tuple(Link(a=cards[at].id, b=cards[at + 1].id, pcie="node") for at in (0, 2, 4, 6)),
        numa_nodes=tuple(NumaNode(id=node, socket=node % 2) for node in range(4)),
    )
    host = Host(gpuyard.Inventory(devices=cards, topology=topology))
    assert chosen(host, {}, Request(count=4)) == [0, 1, 4, 5]


def test_a_numa_hint_is_a_preference_unless_strict():
    host = builtin("dgx-h100")
    assert chosen(host, held(host, 0), ask(host, count=2, numa_node=1)) == [4, 5]
    node_full = held(host, 4, 5, 6, 7)
    assert chosen(host, node_full, ask(host, numa_node=1)) == [0]
    assert chosen(host, node_full, ask(host, numa_node=1, strict=True)) is None


def test_included_devices_are_always_in_the_grant():
    host = builtin("pcie-pairs")
    assert chosen(host, {}, ask(host, count=2, include=[3])) == [1, 3]
    assert chosen(host, {}, ask(host, count=4, include=[0, 7])) == [0, 2, 6, 7]
    refusal = place(host, held(host, 3), ask(host, count=2, include=[3]))
    assert (refusal.permanent, refusal.rule) == (False, "it must include device 3")


def test_an_unhealthy_device_keeps_its_capacity_and_offers_none():
    host = changed(builtin("dgx-h100"), 0, health="unhealthy", health_reason="ECC")
    assert [0] not in fill(host, ask(host, memory="40%"))
    refusal = place(host, {}, ask(host, count=8))
    assert not refusal.permanent
    assert refusal.reasons()[host.slots[0].device.id] == "unhealthy (ECC)"


def test_a_refusal_gives_every_device_its_reason():
    host = builtin("mixed")
    uses = held(host, 0) | {host.slots[1].device.id: Use(booked_bytes=30 * GIB, holders=("a", "b"))}
    refusal = place(host, uses, ask(host, memory="30Gi", vendor="NVIDIA"))
    assert list(refusal.reasons().values()) == [
        "in use by other",
        "14.9 GiB free, the rest held by a, b",
        "only 22.5 GiB in all",
        "vendor is amd",
        "vendor is amd",
    ]
    assert not refusal.permanent
    assert refusal.describe().endswith("devices amd:0-1: vendor is amd")
    assert place(host, uses, ask(host, memory="50Gi", vendor="nvidia")).permanent


def test_one_grant_has_one_vendor_and_if_possible_one_model():
    host = builtin("mixed")
    assert chosen(host, held(host, 3), ask(host, count=2)) == [0, 1]
    assert chosen(host, held(host, 0, 3), ask(host, count=2)) == [1, 2]
    assert chosen(host, held(host, 0, 1, 3), ask(host, count=2)) is None
    assert place(host, {}, ask(host, count=4)).permanent
    assert chosen(host, {}, ask(host, count="all")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("model", "expected"), [("l4", [2]), ("L40S", [0, 1]), ("MI", [3, 4])])
def test_a_model_does_not_match_a_longer_number(model, expected):
    host = builtin("mixed")
    assert chosen(host, {}, ask(host, count="all", model=model)) == expected


def test_mig_instances_go_smallest_first_and_whole():
    host = builtin("a100-mig")
    assert fill(host, ask(host, memory="1Gi")) == [[2], [3], [1], [0]]
    assert fill(host, ask(host, memory="15Gi")) == [[1], [0]]
    (grant,) = place(host, {}, ask(host, memory="1Gi"))
    assert (grant.memory_bytes, grant.isolation) == (9728 << 20, "hardware")


def test_compute_instances_do_not_promise_their_shared_memory_twice():
    host = builtin("a100-mig")
    first = host.inventory.devices[0].partitions[0]
    twins = (first, replace(first, id="MIG-twin", index=2, compute_instance_id=1))
    host = changed(host, 0, partitions=twins)
    assert place(host, {}, ask(host, memory="30Gi")).permanent
    (grant,) = place(host, {}, ask(host, memory="15Gi"))
    assert (grant.memory_bytes, grant.isolation) == (first.memory_bytes // 2, "none")


def test_a_card_partitioned_under_a_booking_offers_nothing():
    partitioned = builtin("a100-mig")
    whole = changed(partitioned, 0, partitions=(), partition_mode=None)
    for before, after in ((whole, partitioned), (partitioned, whole)):
        uses = {}
        after.book(uses, place(before, {}, ask(before, memory="1Gi")), "early")
        assert chosen(after, uses, ask(after, memory="1Gi")) is None


def test_partitions_come_from_one_card_and_use_up_remnants():
    host = builtin("mi300x-cpx")
    assert chosen(host, held(host, 0), ask(host, count=8)) == list(range(8, 16))
    assert chosen(host, held(host, 0, 16, 17, 18, 19, 20), ask(host, count=3)) == [21, 22, 23]
    remnant = held(host, 0, 1, 2, *range(24, 30))
    assert chosen(host, remnant, ask(host, count=10)) == [*range(8, 16), 30, 31]


def test_containers_of_one_workload_are_placed_together_or_not_at_all():
    host = builtin("dgx-h100")
    halves = [Request(container="a", count=4), Request(container="b", count=4)]
    assert len({grant.device_id for grant in place_together(host, {}, halves)}) == 8
    assert isinstance(place_together(host, held(host, 0), halves), Refusal)


def test_steps_are_chosen_by_name():
    pairs, mixed = builtin("pcie-pairs"), builtin("mixed")
    assert chosen(pairs, {}, Request(count=2, steps=Steps(bind="score"))) == [0, 1]
    assert chosen(mixed, {}, Request(steps=Steps(scores=("largest",)))) == [3]
    assert chosen(mixed, {}, Request(steps=Steps(scores=("smallest",)))) == [2]
    desktop = changed(pairs, 0, drives_display=True)
    assert [0] not in fill(desktop, Request(steps=Steps(filters=("no-display",))))
    visited = {pairs.slots[0].device.id: Use(outside_bytes=GIB, outside_work=True)}
    share = Request(memory_bytes=GIB)
    assert chosen(pairs, visited, share) == [0]
    assert chosen(pairs, visited, replace(share, steps=Steps(filters=("no-outside-work",)))) != [0]


def test_every_way_to_name_a_device():
    host = builtin("dgx-h100")
    card = host.inventory.devices[5]
    address = "0000" + card.pci_address.upper()
    for name in (5, "nvidia:5", card.id, card.id[:10].lower(), card.id[4:12], address, address[9:]):
        assert ask(host, devices=[name]).device_ids == (card.id,)


@pytest.mark.parametrize(
    ("name", "gpus", "message"),
    [
        ("dgx-h100", {"devices": [8]}, "no device '8'"),
        ("dgx-h100", {"devices": [33]}, "no device '33'"),
        ("dgx-h100", {"devices": ["GPU-"]}, "fits several"),
        ("mixed", {"devices": [0]}, "Name one of nvidia:0, amd:0"),
        ("dgx-h100", {"vendor": "nvida"}, "Did you mean 'nvidia'"),
        ("dgx-h100", {"numa_node": 2}, "no NUMA node 2"),
        ("dgx-h100", {"include": [0, 1]}, "names 2 devices"),
        ("a100-mig", {"include": [0]}, "is partitioned"),
    ],
)
def test_requests_that_name_nothing_here(name, gpus, message):
    with pytest.raises(InvalidInput, match=message):
        ask(builtin(name), **gpus)


def test_all_does_not_drop_a_device_that_must_be_included():
    host = builtin("mixed")
    request = Request(count=None, memory_bytes=30 << 30, include_ids=(host.slots[2].device.id,))
    refusal = place(host, {}, request)
    assert (refusal.permanent, refusal.rule) == (True, "it must include device nvidia:2")


def test_strict_mode_does_not_straddle_numa_nodes_behind_a_switch():
    host = builtin("dgx-h100")
    assert chosen(host, held(host, 0, 4), Request(count=4)) is not None
    assert chosen(host, held(host, 0, 4), Request(count=4, strict=True)) is None
    assert chosen(host, held(host, 0), Request(count=4, strict=True)) == [4, 5, 6, 7]


@pytest.mark.parametrize(("policy", "expected"), [("binpack", [9]), ("spread", [0])])
def test_policies_judge_a_partition_by_its_card(policy, expected):
    host = builtin("mi300x-cpx")
    request = Request(memory_bytes=1 << 30, steps=Steps(scores=(policy,)))
    assert chosen(host, held(host, 8), request) == expected


def test_a_percentage_prefers_a_card_and_a_size_prefers_a_partition():
    split = builtin("a100-mig").inventory
    host = Host(replace(split, devices=(*split.devices, builtin("dgx-h100").slots[7].card)))
    assert chosen(host, {}, Request(memory_percent=90)) == [4]
    assert chosen(host, {}, Request(memory_bytes=8 << 30)) == [2]


def test_too_many_devices_says_how_many_there_are():
    assert "only 8 could serve" in place(builtin("dgx-h100"), {}, Request(count=9)).describe()


def test_init_containers_run_one_after_another_and_are_booked_at_their_peak():
    host = builtin("dgx-h100")
    requests = [
        Request(container="a", role="init", memory_bytes=60 * GIB),
        Request(container="b", role="init", memory_bytes=50 * GIB, compute_percent=40),
        Request(container="side", role="sidecar", memory_bytes=10 * GIB),
        Request(container="main", memory_bytes=30 * GIB, compute_percent=10),
    ]
    uses = held(host, *range(7))
    host.book(uses, place_together(host, uses, requests), "w")
    use = uses[host.slots[7].device.id]
    assert (use.booked_bytes, use.booked_compute_percent) == (70 * GIB, 40)
    too_big = [replace(requests[0], memory_bytes=75 * GIB), *requests[1:]]
    assert isinstance(place_together(host, held(host, *range(7)), too_big), Refusal)


def test_the_containers_of_one_workload_take_one_of_a_cards_shares():
    host = Host(builtin("dgx-h100").inventory, Sharing(most_holders=2))
    share = ask(host, memory="1Gi", devices=[0])
    uses = {}
    host.book(uses, place(host, uses, share), "first")
    both = place_together(host, uses, [share, replace(share, container="second")])
    assert [grant.container for grant in both] == ["main", "second"]
    host.book(uses, both, "both")
    assert "all 2 of its shares" in place(host, uses, share).describe()
