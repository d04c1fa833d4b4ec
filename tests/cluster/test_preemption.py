"""Whom a pod of higher priority preempts, and that it gets the room."""

import random
from itertools import combinations

import pytest

from tests.cluster.control_plane import CARD_MIB, REQUIRED


def fill(plane, card, *sizes, priority=0, **given):
    names = [f"{card}/{at}".replace("/", "-") for at in range(len(sizes))]
    for name, size in zip(names, sizes, strict=True):
        plane.start(name, priority, card=card, mem=size, **given)
    return names


def test_the_lowest_whole_card_pod_goes_and_its_replacement_waits(plane):
    plane.node("a"), plane.node("b")
    for name, priority in (("two", 2), ("zero", 0), ("one", 1), ("three", 3)):
        plane.start(name, priority, grace=30)
    cards = plane.cards_of("zero")
    plane.create("high", 9)
    plane.run(1)
    assert plane.evicted == ["zero"]
    assert plane.pods["high"]["status"]["nominatedNodeName"] == plane.node_of("zero")
    assert plane.events["zero"] == [
        "Preempted: preempted for pod team/high, which has a higher priority"
    ]
    plane.create("replacement")
    # The replacement is tried first, as it is when the preemptor is backing off.
    plane.refuses = lambda pod, node: pod["metadata"]["name"] == "high"
    plane.run(35)
    assert "held for pods that are ahead of it" in plane.refusals["replacement"]
    plane.refuses = lambda pod, node: False
    plane.changed("high")
    plane.run()
    assert (plane.cards_of("high"), plane.evicted) == (cards, ["zero"])


def test_memory_that_is_scattered_over_cards_is_freed_on_one(plane):
    plane.node("n")
    fill(plane, "n-0", 3000, 3000, 3000, 3000)
    fill(plane, "n-1", 2000, 8000, 2000)
    plane.create("high", 1, mem=10000)
    plane.run()
    assert (plane.evicted, list(plane.cards_of("high"))) == (["n-1-1"], ["n-1"])


def test_several_low_pods_go_before_one_that_is_higher(plane):
    plane.node("n")
    plane.start("middle", 5, card="n-0")
    low = fill(plane, "n-1", 100, 100, 100)
    plane.create("high", 9)
    plane.run()
    assert plane.evicted == low


def test_of_equal_victims_the_youngest_goes(plane):
    plane.node("a"), plane.node("b")
    for at in range(4):
        plane.start(f"p{at}", card=f"{'abba'[at]}-{at // 2}")
    plane.create("high", 1)
    plane.run()
    assert plane.evicted == ["p3"]


@pytest.mark.parametrize("seed", range(12))
def test_no_smaller_set_of_victims_would_do(plane, seed):
    draw, sizes = random.Random(seed), {}
    plane.node("n", 4)
    for card in (f"n-{at}" for at in range(4)):
        own = [draw.randrange(1500, 4000) for _ in range(4)]
        sizes[card] = dict(zip(fill(plane, card, *own), own, strict=True))
    count, wanted = draw.choice([1, 2, 3]), draw.randrange(10500, CARD_MIB)

    def fewest_on(card):
        pods = sizes[card].values()
        sets = (each for size in range(5) for each in combinations(pods, size))
        return next(len(x) for x in sets if sum(pods) - sum(x) + wanted <= CARD_MIB)

    plane.create("high", 1, gpu=count, mem=wanted)
    plane.run()
    assert plane.node_of("high")
    assert len(plane.evicted) == sum(sorted(map(fewest_on, sizes))[:count])


def test_where_cpu_is_short_too_one_victim_frees_both(plane):
    plane.node("n", cpu=8)
    plane.start("card", 1, cpu=4, gpu=2)
    plane.start("cpu-only", 0, cpu=4, gpu=0)
    plane.create("high", 9, cpu=4)
    plane.run(1)
    plane.create("replacement", 1, cpu=4, gpu=2)
    plane.run()
    assert (plane.evicted, plane.node_of("high")) == (["card"], "n")


def test_the_lowest_victim_is_found_on_a_node_that_kube_scheduler_did_not_offer(plane):
    plane.node("offered", 1), plane.node("busy", 1, cpu=4)
    plane.start("middle", 5, node="offered")
    plane.start("low", 0, node="busy", cpu=4)
    plane.create("high", 9, cpu=4)
    plane.run()
    assert (plane.evicted, plane.node_of("high")) == (["low"], "busy")


def test_a_node_that_has_withdrawn_its_free_slots_is_preempted_on(plane):
    plane.node("n")
    plane.start("a"), plane.start("b")
    slots = plane.nodes["n"]["status"]["allocatable"]
    slots["nvidia.com/gpu"] = 2
    plane.node_changed("n")
    members = plane.gang("g", 3, 9, mem=4000)
    plane.run(40)
    assert (plane.evicted, plane.nodes_of(members)) == (["b"], [None] * 3)
    slots["nvidia.com/gpu"] = 11
    plane.node_changed("n")
    plane.run(1)
    assert (plane.evicted, plane.nodes_of(members)) == (["b"], ["n"] * 3)


def test_a_victim_that_kube_scheduler_needs_for_anti_affinity_is_kept(plane):
    plane.node("n")
    plane.start("rival", mem=100, card="n-0", labels={"app": "x"})
    plane.start("beside", mem=100, card="n-0")
    plane.start("whole", card="n-1")
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    plane.create("high", 9, mem=100, spec={"affinity": {"podAntiAffinity": {REQUIRED: [term]}}})
    plane.run()
    assert (plane.evicted, plane.node_of("high")) == (["rival"], "n")


@pytest.mark.parametrize("cpu", [0, 4])
def test_nobody_is_preempted_on_a_node_that_kube_scheduler_would_refuse(plane, cpu):
    plane.node("wrong-zone", 1, cpu=4), plane.node("right", 1)
    plane.start("low", node="wrong-zone", cpu=cpu)
    plane.start("middle", 5, node="right")
    plane.refuses = lambda pod, node: node == "wrong-zone"
    plane.create("high", 9, cpu=1)
    plane.run()
    assert plane.evicted == ["middle"]


@pytest.mark.parametrize(
    "given",
    [
        {"priority": 5},
        {"priority": 9, "spec": {"preemptionPolicy": "Never"}},
        {"priority": 9, "gpu": 2},
        {"priority": 9, "mem": CARD_MIB + 1},
        {"priority": 9, "annotations": {"nvidia.com/use-gputype": "H100"}},
    ],
)
def test_nobody_is_preempted_in_vain(plane, given):
    plane.node("n")
    plane.start("low", 5), plane.start("top", 99)
    plane.create("p", **given)
    plane.run()
    assert (plane.evicted, plane.node_of("p"), plane.state.holds) == ([], None, set())


def test_nobody_is_preempted_for_a_pod_that_its_quota_refuses(plane):
    plane.node("n", 1)
    plane.quota("q", {"limits.nvidia.com/gpumem": "10k"})
    plane.start("low", mem=9000)
    plane.create("high", 9)
    plane.run()
    assert plane.evicted == []


def test_a_budget_is_never_broken(plane):
    plane.node("n")
    plane.budget("web", 0, app="web")
    plane.start("guarded", 0, labels={"app": "web"})
    plane.start("unguarded", 5)
    plane.create("first", 9), plane.create("second", 9)
    plane.run()
    assert (plane.evicted, plane.node_of("second")) == (["unguarded"], None)
    assert plane.events["second"] == [
        "PreemptionBlocked: a disruption budget protects pods of lower priority"
    ]
    plane.budget("web", 1, app="web")
    plane.run(12)
    assert (plane.evicted, plane.node_of("second")) == (["unguarded", "guarded"], "n")


def test_victims_together_stay_within_their_budget(plane):
    plane.node("n")
    plane.budget("web", 1, app="web")
    fill(plane, "n-0", 100, 100, labels={"app": "web"})
    others = fill(plane, "n-1", 100, 100, 100)
    plane.create("high", 9)
    plane.run()
    assert plane.evicted == others


def test_if_one_eviction_is_refused_the_other_victims_live(plane):
    plane.node("n")
    plane.undeletable.add(fill(plane, "n-0", 100, 100)[1])
    others = fill(plane, "n-1", 100, 100, 100)
    plane.create("high", 9)
    plane.run(15)
    assert (plane.evicted, plane.node_of("high")) == (others, "n")


def test_two_preemptors_count_on_different_victims(plane):
    plane.node("n", 3)
    for name in "abc":
        plane.start(name, grace=20)
    plane.create("first", 5), plane.create("second", 5)
    plane.run(30)
    assert (sorted(plane.evicted), plane.nodes_of(["first", "second"])) == (["b", "c"], ["n"] * 2)


def test_a_higher_pod_takes_over_the_room_that_is_being_made(plane):
    plane.node("n", 1)
    plane.start("low", grace=20)
    plane.create("middle", 5)
    plane.run(2)
    plane.create("high", 9)
    plane.run(30)
    assert (plane.evicted, plane.bound) == (["low"], ["low", "high"])
    assert not plane.pods["middle"]["status"]["nominatedNodeName"]


def test_a_pod_that_is_leaving_anyway_spares_the_others_until_it_is_stuck(plane):
    plane.node("n")
    plane.start("staying"), plane.start("leaving", grace=10)
    plane.delete("leaving")
    plane._ends_at["leaving"] += 10_000
    plane.create("high", 9)
    plane.run(60)
    assert plane.evicted == []
    plane.run(25)
    assert (plane.evicted, plane.node_of("high")) == (["staying"], "n")


@pytest.mark.parametrize("cpu", [0, 2])
def test_the_room_stays_held_across_a_restart(plane, cpu):
    plane.node("n", cpu=4)
    plane.start("a", cpu=cpu, grace=20), plane.start("b", cpu=cpu, grace=20)
    plane.create("high", 9, cpu=cpu)
    plane.run(2)
    plane.restart()
    plane.create("replacement", cpu=cpu)
    plane.run(2)
    assert plane.state.holds == {"high"}
    plane.run(30)
    assert (plane.evicted, plane.bound[2:]) == (["b"], ["high"])


def test_the_room_of_a_deleted_preemptor_goes_to_others(plane):
    plane.node("n", 1)
    plane.start("low", grace=5)
    plane.create("high", 9)
    plane.run(1)
    plane.create("replacement")
    plane.delete("high")
    plane.run()
    assert plane.node_of("replacement") == "n"


def test_a_running_gang_goes_whole_and_counts_so(plane):
    plane.node("a"), plane.node("b", 3)
    members = plane.gang("g", 3)
    plane.run(1)
    plane.start("single1"), plane.start("single2")
    plane.create("first", 9, gpu=2)
    plane.run()
    assert sorted(plane.evicted) == ["single1", "single2"]
    plane.create("second", 9)
    plane.run()
    assert sorted(plane.evicted[2:]) == members


def test_a_gang_that_can_spare_a_member_loses_only_that(plane):
    plane.node("n", 3)
    members = plane.gang("g", 2, count=3)
    plane.run()
    plane.create("high", 9)
    plane.run()
    assert plane.evicted == members[2:]


def test_a_pod_that_uses_the_vendors_own_name_preempts_too(plane):
    plane.node("n", 1)
    plane.nodes["n"]["status"]["allocatable"]["nvidia.com/gpu.shared"] = 10
    plane.node_changed("n")
    plane.start("low")
    plane.create("high", 9, gpu=0, **{"nvidia.com/gpu.shared": 1})
    plane.run()
    assert (plane.evicted, plane.node_of("high")) == (["low"], "n")
