"""When a cluster's pods are expected to end and to start."""

import random
import re

import pytest

from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.clients.kube.objects import Node
from gpuyard.cluster.config import Config
from gpuyard.cluster.forecast.outlook import foresee
from gpuyard.cluster.overview import Look
from tests.cluster.conftest import decoded
from tests.web.clusters import Listed, stamp

HOUR = 3600
FIRM, GUESS, UNKNOWN = True, False, (None, False, ())


@pytest.fixture
def listed():
    made = Listed()
    made.node("a", 2)
    return made


def foreseen(listed, **options):
    """By name: each waiter's start and cards, and each holder's end."""
    foresee(look := listed.look(**options), listed.ended(), listed.now)
    seen = look.overview()

    def seconds(moment):
        return moment and moment.timestamp() - listed.now

    ends = {x.name: (seconds(x.ends_at), x.end_is_firm) for x in (*seen.workloads, *seen.arrays)}
    starts = {
        x.name: (seconds(x.starts_at), x.start_is_firm, x.expected_devices) for x in seen.queue
    }
    return starts, ends


def test_starts_that_follow_from_time_limits_are_firm(listed):
    listed.runs("t", "short", "a", [0], since=-600, limit=HOUR)
    listed.runs("t", "long", "a", [1], since=0, limit=4 * HOUR)
    listed.waits("t", "first", since=-90, limit=HOUR)
    listed.waits("t", "second")
    listed.waits("t", "third", since=-30)
    starts, ends = foreseen(listed)
    assert ends == {"short": (3000, FIRM), "long": (4 * HOUR, FIRM)}
    assert starts == {
        "first": (3000, FIRM, ("a-0",)),
        "second": (6600, FIRM, ("a-0",)),
        "third": (7200, GUESS, ("a-0",)),
    }


def test_ps_and_top_show_the_firm_times_and_no_guess(listed, bare_cli):
    listed.node("b", 4)
    listed.runs("t", "server", "a", [0, 1], spec={"restartPolicy": "Always"})
    listed.runs("t", "four", "b", [0, 1, 2, 3], since=0, limit=HOUR, used_gib=9)
    listed.waits("t", "first", gpu=4, since=-90)
    listed.waits("t", "second", gpu=4)
    listed.serve(bare_cli)
    found = {each["name"]: each for each in bare_cli.json("ps", "--on", "kubernetes")}
    assert found["first"]["starts_at"] == found["four"]["ends_at"] is not None
    assert (found["first"]["ends_at"], found["second"]["starts_at"]) == (None, None)
    listing = bare_cli("ps", "--on", "kubernetes").stdout
    assert re.search(r"t/four .* b:0-3 +9 GiB", listing)
    assert re.findall(r"#\d(, starts)?", listing) == [", starts", ""]
    assert re.search(r"t/first .* firm", bare_cli("top", "--once", "--on", "kubernetes").stdout)


def test_a_guess_comes_from_the_owners_runs_that_were_longer(listed):
    for hours in (1, 3, 5, 9):
        listed.ran("t", "old", "a", [0], -24 * HOUR, hours * HOUR)
    listed.runs("t", "known", "a", [0], since=-2 * HOUR)
    listed.runs("new", "unknown", "a", [1], since=-700)
    assert foreseen(listed)[1] == {"known": (3 * HOUR, GUESS), "unknown": (500, GUESS)}


def test_a_server_never_ends_and_what_needs_its_card_has_no_start(listed):
    listed.runs("t", "server", "a", [0], spec={"restartPolicy": "Always"})
    listed.runs("t", "job", "a", [1], since=0, limit=HOUR)
    listed.waits("t", "pair", gpu=2, since=-90)
    listed.waits("t", "one")
    starts, ends = foreseen(listed)
    assert ends["server"] == (None, False)
    assert starts == {"pair": UNKNOWN, "one": (HOUR, FIRM, ("a-1",))}


def test_a_start_that_passes_a_larger_pod_is_a_guess(listed):
    listed.runs("t", "short", "a", [0], since=0, limit=HOUR)
    listed.runs("t", "long", "a", [1], since=0, limit=9 * HOUR)
    listed.waits("t", "small", since=-90, limit=HOUR)
    listed.waits("t", "urgent", gpu=2, spec={"priority": 5})
    assert foreseen(listed)[0] == {
        "small": (HOUR, GUESS, ("a-0",)),
        "urgent": (9 * HOUR, GUESS, ("a-0", "a-1")),
    }


def test_a_share_waits_only_for_enough_memory(listed):
    listed.runs("t", "whole", "a", [0], since=0, limit=9 * HOUR)
    for hours in (1, 2, 3):
        listed.runs("t", f"s{hours}", "a", [1], since=0, limit=hours * HOUR, share_mib=25_000)
    listed.waits("t", "w", mem=50_000)
    assert foreseen(listed)[0] == {"w": (2 * HOUR, FIRM, ("a-1",))}


def test_selectors_cordons_and_cpus_keep_a_pod_from_a_node(listed):
    listed.node("cordoned", 1, spec={"unschedulable": True})
    listed.node("small", 1, cpu=4)
    listed.node("plugin", 1, has_agent=False)
    listed.runs("t", "both", "a", [0, 1], since=0, limit=HOUR)
    listed.waits("t", "chooses", node="a", since=-90)
    listed.waits("t", "hungry", cpu=8, mem=1000)
    assert {name: x[:2] for name, x in foreseen(listed)[0].items()} == dict.fromkeys(
        ("chooses", "hungry"), (HOUR, FIRM)
    )


def test_a_pod_that_fits_and_still_waits_has_no_forecast(listed):
    listed.waits("t", "stuck")
    listed.waits("t", "gated", since=0, spec={"schedulingGates": [{"name": "kueue"}]})
    listed.waits("t", "bad", since=0, annotations={"gpuyard.io/gang": "no-size"})
    listed.waits("t", "new", since=-1)
    starts = foreseen(listed)[0]
    assert starts.pop("new")[0] == 0
    assert starts == dict.fromkeys(("stuck", "gated", "bad"), UNKNOWN)


@pytest.mark.parametrize(
    "spec",
    [
        {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]},
        {"resourceClaims": [{"name": "nic"}]},
        {"schedulerName": "volcano"},
    ],
)
def test_a_pod_with_terms_that_are_not_judged_has_no_firm_start(listed, spec):
    listed.runs("t", "both", "a", [0, 1], since=0, limit=HOUR)
    listed.waits("t", "w", spec=spec)
    assert foreseen(listed)[0]["w"][:2] == (HOUR, GUESS)


def test_no_start_is_firm_for_a_caller_who_cannot_see_the_whole_queue(listed):
    listed.runs("t", "both", "a", [0, 1], since=0, limit=HOUR)
    listed.waits("t", "w")
    assert foreseen(listed, has_all_pods=False)[0]["w"][:2] == (HOUR, GUESS)


def test_a_paused_node_or_one_that_lacks_a_resource_is_no_place(listed):
    listed.node("paused", 1, paused={"nvidia": "its agent is away"})
    listed.runs("t", "both", "a", [0, 1], since=0, limit=HOUR)
    listed.waits("t", "rdma", since=-90, **{"rdma/hca": 1})
    listed.waits("t", "plain")
    assert foreseen(listed)[0] == {"rdma": UNKNOWN, "plain": (HOUR, FIRM, ("a-0",))}


def test_a_vendors_plugin_gives_only_the_resource_that_is_asked_for(listed):
    listed.node("m", 0, has_agent=False)
    listed.nodes["m"]["status"]["allocatable"]["nvidia.com/mig-1g.10gb"] = 1
    listed.runs("t", "both", "a", [0, 1], since=0, limit=HOUR)
    listed.waits("t", "card", since=-90)
    listed.waits("t", "slice", since=0, gpu=0, **{"nvidia.com/mig-1g.10gb": 1})
    starts = foreseen(listed)[0]
    assert (starts["card"][::2], starts["slice"][::2]) == ((HOUR, ("a-0",)), (0, ("m#0",)))


@pytest.mark.parametrize(("late_seconds", "is_firm"), [(5, FIRM), (HOUR, GUESS)])
def test_a_pod_past_its_deadline_is_about_to_end(listed, late_seconds, is_firm):
    listed.runs("t", "late", "a", [0, 1], since=-HOUR - late_seconds, limit=HOUR)
    listed.waits("t", "first", gpu=2, since=-90, limit=9 * HOUR)
    listed.waits("t", "second", gpu=2)
    assert [x[:2] for x in foreseen(listed)[0].values()] == [(0, is_firm), (9 * HOUR, is_firm)]


def test_a_deadline_counts_from_the_pods_start_though_its_container_has_restarted(listed):
    found = listed.runs("t", "w", "a", [0], since=-60, limit=4 * HOUR)
    found["status"]["startTime"] = stamp(listed.now - 3 * HOUR)
    assert foreseen(listed)[1] == {"w": (HOUR, FIRM)}


def test_a_large_gang_and_many_kinds_of_share_have_starts_on_many_nodes():
    listed, chance = Listed(), random.Random(0)
    for node in (f"n{at}" for at in range(120)):
        listed.node(node)
        for card in range(8):
            listed.runs("t", f"{node}-{card}", node, [card], limit=chance.randrange(HOUR, 9 * HOUR))
    for at in range(100):
        listed.waits("t", f"nowhere{at}", since=-900, node=f"gone{at}")
    marks = {"gpuyard.io/gang": "g", "gpuyard.io/gang-size": "16"}
    for at in range(16):
        listed.waits("t", f"g{at}", since=-800, gpu=8, annotations=marks)
    for at in range(60):
        listed.waits("t", f"share{at}", mem=10_000 + 500 * at)
    starts = foreseen(listed)[0]
    assert all(bool(x[0]) != name.startswith("nowhere") for name, x in starts.items())


def test_a_preemptor_starts_on_its_node_when_its_victim_has_left(listed):
    listed.node("b", 1)
    listed.runs("t", "sooner", "b", [0], since=0, limit=5)
    victim = listed.runs("t", "victim", "a", [0, 1], spec={"restartPolicy": "Always"})
    victim["metadata"]["deletionTimestamp"] = stamp(listed.now + 30)
    listed.waits("t", "w")["status"]["nominatedNodeName"] = "a"
    assert foreseen(listed)[0]["w"] == (30, FIRM, ("a-0",))


def test_a_gang_starts_together_and_room_is_held_for_it_unless_it_never_can(listed):
    def gang(name, size, count, since):
        marks = {"gpuyard.io/gang": name, "gpuyard.io/gang-size": str(size)}
        for at in range(count):
            listed.waits("t", f"{name}{at}", since=since, limit=HOUR, annotations=marks)

    listed.node("b", 1)
    listed.runs("t", "short", "b", [0], since=0, limit=HOUR)
    listed.runs("t", "long", "a", [0, 1], since=0, limit=2 * HOUR)
    gang("huge", 4, 4, -300)
    gang("incomplete", 2, 1, -200)
    gang("g", 3, 3, -100)
    listed.waits("t", "late")
    starts = {name: x[0] for name, x in foreseen(listed)[0].items() if x[0]}
    assert starts == dict.fromkeys(("g0", "g1", "g2"), 2 * HOUR) | {"late": 3 * HOUR}


def test_an_array_goes_on_at_the_pace_of_its_tasks(listed):
    note = '{"version":1,"name":"sweep","owner":"ann","request":"1 device","containers":{"main":["main","main"]}}'  # noqa: E501
    given = {"gpuyard.io/workload": note, "gpuyard.io/tasks": '{"version":1,"array":"0-9:1"}'}
    for at in range(2):
        index = {"batch.kubernetes.io/job-completion-index": str(at)}
        task = listed.runs(
            "t",
            f"s-{at}",
            "a",
            [at],
            since=0,
            limit=HOUR,
            used_gib=at + 1,
            annotations=given | index,
        )
        task["metadata"]["ownerReferences"] = [{"uid": "job"}]
    meta = {"name": "sweep", "namespace": "t", "uid": "job", "creationTimestamp": stamp(0)}
    spec = {"completions": 10, "parallelism": 2, "template": task}
    listed.jobs.append({"metadata": meta | {"annotations": given}, "spec": spec})
    starts, ends = foreseen(listed)
    assert (starts["sweep"][:2], ends["sweep"]) == ((HOUR, GUESS), (5 * HOUR, GUESS))
    (own,) = (look := listed.look()).beside(look.arrays)
    assert [grant.memory_used_bytes >> 30 for grant in own.grants] == [1, 2]


# In the last three, a later start depends on which of two places the extender prefers.
@pytest.mark.parametrize("seed", [4, 5, 7, 8, 9, 15, 392, 434])
def test_the_real_extender_starts_each_pod_by_its_firm_time(plane, seed):
    chance = random.Random(seed)
    for name in "ab":
        plane.node(name)
    for at in range(12):
        size = chance.choice([{"gpu": 1}, {"gpu": 1}, {"gpu": 2}, {"mem": 6000}, {"mem": 9000}])
        spec = {"activeDeadlineSeconds": chance.randrange(2, 12), "restartPolicy": "Never"}
        plane.create(f"p{at}", spec=spec, **size)
    plane.run(0)
    plane.now += 20
    nodes = [decoded(each, Node) for each in plane.nodes.values()]
    look = Look(Config(), nodes, [decoded(each, OwnPod) for each in plane.pods.values()], [])
    foresee(look, (), plane.now)
    assert all(each.starts_at for each in look.queue())
    promised = {x.name: x.starts_at.timestamp() for x in look.queue() if x.start_is_firm}
    assert promised
    began_at = {}
    while live := plane.live():
        for name, each in live.items():
            limit = each["spec"]["activeDeadlineSeconds"]
            if name in began_at and plane.now >= began_at[name] + limit:
                plane.finish(name)
        plane.run(0)
        began_at = dict.fromkeys(plane.bound, plane.now) | began_at
        plane.now += 1
    assert {name: at for name, at in promised.items() if began_at[name] > at} == {}
