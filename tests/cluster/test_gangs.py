"""Gangs start all or none, close together, and keep nobody waiting without need."""

import pytest

from gpuyard.cluster.scheduler.membership import gang_of
from gpuyard.model.errors import InvalidField
from tests.cluster.conftest import decoded
from tests.cluster.control_plane import PREFERRED, REQUIRED
from tests.support.pods import pod

ZONE, CLIQUE = "topology.kubernetes.io/zone", "nvidia.com/gpu.clique"
PLUGIN = "pod-group.scheduling.sigs.k8s.io"


def term(key, **labels):
    return {"labelSelector": {"matchLabels": labels}, "topologyKey": key}


ONE_A_NODE = {
    "labels": {"app": "x"},
    "spec": {
        "affinity": {"podAntiAffinity": {REQUIRED: [term("kubernetes.io/hostname", app="x")]}}
    },
}


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"annotations": {"gpuyard.io/gang": "g", "gpuyard.io/gang-size": " 4 "}}, 4),
        ({"labels": {f"{PLUGIN}/name": "g", f"{PLUGIN}/min-available": "2"}}, 2),
        ({"labels": {f"{PLUGIN}/name": "g"}}, None),
        ({"labels": {"scheduling.x-k8s.io/pod-group": "g"}}, None),
    ],
)
def test_the_spellings_of_a_gang(given, size):
    found = gang_of(decoded(pod("p", **given)))
    assert (found and found.size) == size


@pytest.mark.parametrize("size", ["", "0", "-1", "four", "2.5", "٤", "9" * 5000])
def test_an_impossible_size_is_refused_by_its_field(size):
    given = pod("p", annotations={"gpuyard.io/gang": "g", "gpuyard.io/gang-size": size})
    with pytest.raises(InvalidField, match="gang-size"):
        gang_of(decoded(given))


def test_two_gangs_whose_members_come_in_turn_run_one_after_the_other(plane):
    plane.node("a"), plane.node("b")
    for at in range(4):
        assert plane.bound == []
        plane.gang("x", 4, count=1, first=at), plane.gang("y", 4, count=1, first=at)
        plane.run(1)
    assert sorted(plane.bound) == ["x0", "x1", "x2", "x3"]
    for at in range(4):
        assert len(plane.bound) == 4
        plane.finish(f"x{at}")
        plane.run(1)
    assert sorted(plane.bound[4:]) == ["y0", "y1", "y2", "y3"]


def test_a_gang_that_lacks_members_says_so_and_holds_nothing(plane):
    plane.node("n")
    plane.gang("g", 2, count=1)
    plane.run()
    assert plane.refusals["g0"] == "gpuyard: gang g waits: it has 1 of its 2 members"
    plane.start("other", gpu=2)


def test_later_pods_use_the_cards_while_earlier_ones_keep_a_gang_waiting(plane):
    plane.node("a"), plane.node("b")
    plane.start("server")
    plane.gang("g", 4)
    plane.run(600)
    for at in range(3):
        plane.start(f"later{at}")
    assert "no room for all of its members" in plane.refusals["g0"]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("cpu", [0, 2])
def test_a_stream_of_small_pods_does_not_starve_a_gang(plane, cpu, restarts):
    plane.node("a", cpu=4), plane.node("b", cpu=4)
    for at in range(4):
        plane.start(f"s{at}", cpu=cpu)
    # kube-scheduler tries the others first, as it does while a gang's members back off.
    members = plane.gang("g", 4, cpu=cpu)
    for at in range(8):
        plane.create(f"s{at + 4}", cpu=cpu)
        for name in members:
            plane.pods[name] = plane.pods.pop(name)
        if restarts:
            plane.restart()
        if not plane.node_of(f"s{at}"):
            break
        plane.finish(f"s{at}")
        plane.run(1)
    # Three overtook it while the first four ran, and none after that.
    assert plane.bound[4:7] == ["s4", "s5", "s6"]
    assert sorted(plane.bound[7:]) == members


def test_room_that_is_kept_for_a_gang_yields_to_a_higher_priority(plane):
    plane.node("n")
    plane.start("first")
    plane.gang("g", 2)
    plane.start("later")
    plane.finish("first")
    plane.create("equal")
    plane.run()
    assert "held for pods that are ahead of it" in plane.refusals["equal"]
    plane.create("high", 1, spec={"preemptionPolicy": "Never"})
    plane.run()
    assert (plane.node_of("high"), plane.evicted) == ("n", [])


def test_a_gang_takes_the_fewest_and_closest_nodes(plane):
    for name, cards, zone, clique in (
        ("a", 4, "east", "1"),
        ("b", 2, "east", "2"),
        ("c", 2, "east", "2"),
        ("d", 4, "west", "3"),
        ("e", 2, "west", "3"),
        ("f", 1, "west", "4"),
    ):
        plane.node(name, cards, labels={ZONE: zone, CLIQUE: clique})

    def nodes_for(size):
        members = plane.gang(f"g{size}-", size)
        plane.run(1)
        found = "".join(sorted(plane.nodes_of(members)))
        for name in members:
            plane.delete(name)
        plane.run(3)
        return found

    assert [nodes_for(size) for size in (2, 4, 6, 7, 8)] == [
        "bb",
        "aaaa",
        "ddddee",
        "ddddeef",
        "aaaabbcc",
    ]


def test_a_gang_heeds_its_preferred_nodes_and_soft_taints(plane):
    plane.node("tainted", 4, taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    for name in "abcd":
        plane.node(name, labels={"fast": str(name in "bd")})
    wanted = {"matchExpressions": [{"key": "fast", "operator": "In", "values": ["True"]}]}
    affinity = {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": wanted}]}}
    first, second = plane.gang("x", 4, spec={"affinity": affinity}), plane.gang("y", 4)
    plane.run(1)
    assert (set(plane.nodes_of(first)), set(plane.nodes_of(second))) == ({"b", "d"}, {"a", "c"})


def test_members_need_cpu_together_and_a_launcher_needs_no_card(plane):
    plane.node("a", 4, cpu=4), plane.node("b", 4, cpu=4), plane.node("plain", 0)
    plane.start("blocker", gpu=0, cpu=1, node="b")
    launcher = plane.gang("g", 5, count=1, gpu=0, cpu=8)
    workers = plane.gang("g", 5, count=4, first=1, cpu=2)
    plane.run()
    assert plane.bound == ["blocker"]
    plane.delete("blocker")
    plane.run()
    assert sorted(plane.nodes_of(launcher + workers)) == ["a", "a", "b", "b", "plain"]


def test_members_that_repel_each_other_get_a_node_each(plane):
    plane.node("a", 4), plane.node("b", 4)
    two, three = plane.gang("x", 2, **ONE_A_NODE), plane.gang("y", 3, **ONE_A_NODE)
    plane.run(1)
    assert sorted(plane.nodes_of(two)) == ["a", "b"]
    assert "would not fit even on idle nodes" in plane.events[three[0]][0]


@pytest.mark.parametrize("priority", [0, 9])
def test_members_that_need_one_rack_get_one(plane, priority):
    for name, rack in zip("abcd", "1223", strict=True):
        plane.node(name, labels={"rack": rack})
    if priority:
        plane.start("low", node="b")
    affinity = {"podAffinity": {REQUIRED: [term("rack", app="x")]}}
    members = plane.gang("g", 4, priority, labels={"app": "x"}, spec={"affinity": affinity})
    plane.run()
    assert sorted(plane.nodes_of(members)) == ["b", "b", "c", "c"]


def test_a_member_goes_where_kube_scheduler_lets_it(plane):
    plane.node("a", 3), plane.node("b", 4)
    # A hard spread: it refuses a node once another member is assumed there.
    plane.refuses = lambda pod, node: list(plane._assumed.values()).count(node) >= 2
    members = plane.gang("g", 3)
    plane.run(1)
    assert sorted(plane.nodes_of(members)) == ["a", "a", "b"]


def test_none_starts_if_kube_scheduler_has_no_place_for_one(plane):
    plane.node("n")
    plane.refuses = lambda pod, node: pod["metadata"]["name"] == "g1"
    members = plane.gang("g", 2)
    plane.run(1)
    plane.create("other", gpu=2)
    plane.run(25)
    assert plane.bound == ["other"]
    assert "found no place for g1" in plane.events["g0"][0]
    plane.finish("other")
    plane.run(100)
    assert plane.state.holds == set()
    plane.refuses = lambda pod, node: False
    plane.changed("g1")
    plane.run(1)
    assert plane.nodes_of(members) == ["n", "n"]


@pytest.mark.parametrize("upset", ["restart", "deletion"])
def test_an_upset_in_the_middle_of_a_start_binds_nobody(plane, upset):
    plane.node("n")
    plane.refuses = lambda pod, node: pod["metadata"]["name"] == "g1"
    plane.gang("g", 2)
    plane.run(1)
    assert list(plane._assumed) == ["g0"]
    plane.restart() if upset == "restart" else plane.delete("g1")
    plane.run(1)
    assert plane.bound == []
    plane.refuses = lambda pod, node: False
    plane.changed("g1") if upset == "restart" else plane.gang("g", 2, count=1, first=2)
    plane.run(1)
    assert len(plane.bound) == 2


def test_a_replacement_joins_its_gang_without_waiting_for_more(plane):
    plane.node("a", 3), plane.node("b", 1)
    plane.gang("g", 3)
    plane.run(1)
    plane.finish("g0"), plane.finish("g1", "Failed")
    plane.restart()
    plane.gang("g", 3, count=1, first=3)
    plane.run(1)
    assert plane.node_of("g3") == "a"


def test_the_finished_pods_of_an_earlier_job_do_not_count(plane):
    plane.node("n")
    for name in plane.gang("g", 2):
        plane.run(1)
        plane.finish(name)
    plane.gang("g", 2, count=1, first=2, owner="another")
    plane.run()
    assert plane.node_of("g2") is None


def test_pods_beyond_the_minimum_follow_as_there_is_room(plane):
    plane.node("n", 3)
    members = plane.gang("g", 2, count=4)
    plane.run()
    assert plane.nodes_of(members).count("n") == 3


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"size": 5}, "its 5 members would not fit even on idle nodes"),
        ({"size": 3, "node": "a"}, "its 3 members would not fit even on idle nodes"),
        ({"size": 2, "gpu": 100}, "its 2 members would not fit even on idle nodes"),
        ({"size": 4, "mem": 100, "cpu": 40}, "its 4 members would not fit even on idle nodes"),
        ({"size": 4, "mem": 6000}, "exceeded quota q: limits.nvidia.com/gpumem needs 6000"),
    ],
)
def test_a_gang_that_can_never_fit_says_so_once_and_blocks_nobody(plane, given, why):
    plane.node("a"), plane.node("b")
    plane.start("low", -1, mem=100)
    if "quota" in why:
        plane.quota("q", {"limits.nvidia.com/gpumem": 20000})
    members = plane.gang("g", priority=9, **given)
    plane.run()
    plane.start("later", mem=100)
    plane.run()
    for name in members:
        (event,) = plane.events[name]
        assert event.startswith("GangCannotStart: gang g cannot start: ") and why in event
    assert (plane.evicted, plane.state.holds) == ([], set())


def test_a_gang_that_could_never_fit_starts_when_a_node_joins(plane):
    plane.node("a")
    members = plane.gang("g", 3)
    plane.run()
    plane.node("b")
    plane.run(1)
    assert all(plane.nodes_of(members))


def test_members_that_disagree_on_the_size_say_so_and_block_nobody(plane):
    plane.node("n")
    plane.gang("g", 2, count=1), plane.gang("g", 3, count=1, first=1)
    plane.run()
    said = "GangCannotStart: gang g cannot start: its members disagree on its size (2 and 3)"
    assert plane.events == {"g0": [said], "g1": [said]}
    plane.start("other", gpu=2)


def test_a_gang_preempts_only_if_all_of_it_then_fits(plane):
    plane.node("a"), plane.node("b")
    plane.start("top", 99), plane.start("low1"), plane.start("low2")
    members = plane.gang("g", 4, 9)
    plane.run()
    assert plane.evicted == []
    plane.finish("top")
    plane.run()
    assert sorted(plane.evicted) == ["low1", "low2"]
    assert all(plane.nodes_of(members))


def test_a_gang_takes_one_large_victim_before_several_small_ones(plane):
    plane.node("a", 4), plane.node("b", 4)
    plane.start("large", gpu=4, node="a")
    for at in range(4):
        plane.start(f"small{at}")
    plane.gang("g", 3, 9)
    plane.run()
    assert plane.evicted == ["large"]


def test_a_gang_spares_a_victim_that_a_later_one_makes_needless(plane):
    plane.node("a", 1), plane.node("b", 2)
    plane.start("low", 0, node="a"), plane.start("middle", 1, gpu=2)
    members = plane.gang("g", 2, 9)
    plane.run()
    assert (plane.evicted, plane.nodes_of(members)) == (["middle"], ["b", "b"])


def test_a_gang_that_kube_scheduler_keeps_refusing_stops_preempting(plane):
    plane.node("n")
    # Each member passes alone, as under a hard spread that cannot be met.
    plane.refuses = lambda pod, node: pod["spec"]["priority"] == 9 and bool(plane._assumed)
    plane.start("low0")
    plane.gang("g", 2, 9)
    for at in range(1, 5):
        plane.run(1)
        plane.create(f"low{at}")
        plane.run(60)
    assert plane.evicted == ["low0", "low1"]
    assert not {"g0", "g1"} & set(plane.bound)
