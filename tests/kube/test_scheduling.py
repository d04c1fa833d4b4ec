"""Priorities, gangs, preferences and quotas, through the real kube-scheduler and kubelets.

node1 has three NVIDIA cards, and node2 has two of 16 GiB. tests/cluster has many more cases.
"""

import json
import random
import subprocess
from collections import Counter

import pytest

from tests.support.cli import eventually
from tests.support.kube import HOSTS, grant_of
from tests.support.pods import deployment, pod

SMALL = [card.id for card in HOSTS["node2"].devices]
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
PLUGIN = "pod-group.scheduling.sigs.k8s.io"
HOSTNAME = "kubernetes.io/hostname"
IGNORED = {"hami.io/webhook": "ignore"}


@pytest.fixture(scope="module", autouse=True)
def priority_classes(installed):
    path = "/apis/scheduling.k8s.io/v1/priorityclasses"
    classes = {f"p{value}": {"value": value} for value in range(4)}
    classes["patient"] = {"value": 9, "preemptionPolicy": "Never"}
    for name, fields in classes.items():
        installed.http.post(path, json={"metadata": {"name": name}, **fields})
    yield
    for name in classes:
        installed.http.delete(f"{path}/{name}")


@pytest.fixture
def other_scheduler(kube):
    """A kube-scheduler named `other`, which knows nothing of gpuyard."""
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": str(kube.folder / "kube/scheduler.conf")},
        "profiles": [{"schedulerName": "other"}],
    }
    (path := kube.folder / "other-scheduler.json").write_text(json.dumps(config))
    command = "kube-scheduler", "--config", path, "--secure-port=0"
    process = kube.start("kube", *command, stderr=subprocess.DEVNULL)
    yield {"schedulerName": "other"}
    kube.end(process)


def ranked(name, priority_class, card=None, annotations=(), **given):
    marks = {"nvidia.com/use-gpuuuid": card} if card else {}
    spec = {"priorityClassName": priority_class}
    return pod(name, spec=spec, annotations=marks | dict(annotations), **given)


def gang(name, size):
    return {"gpuyard.io/gang": name, "gpuyard.io/gang-size": str(size)}


def create_job(kube, template, size):
    name, meta = template["metadata"].pop("name"), template["metadata"]
    spec = {"parallelism": size, "completions": size, "backoffLimit": 0}
    spec["template"] = {"metadata": meta, "spec": template["spec"] | {"restartPolicy": "Never"}}
    kube.create({"kind": "Job", "metadata": {"name": name}, "spec": spec})


def delete_job(kube, name):
    path = kube.path("jobs", name)
    kube.http.delete(path, params={"propagationPolicy": "Background"}).raise_for_status()


def nodes_of(kube, selector):
    return sorted(each["spec"].get("nodeName", "") for each in kube.pods(labelSelector=selector))


def bound(kube, name):
    return eventually(lambda: kube.pod(name)["spec"].get("nodeName"), 60)


def preempted(kube):
    found = kube.get(kube.path("events"), fieldSelector="reason=Preempted")["items"]
    return [each["involvedObject"]["name"] for each in found]


def test_preemption_frees_real_cards_within_budgets_and_holds_them(kube):
    budget = {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "guarded"}}}
    path = f"/apis/policy/v1/namespaces/{kube.namespace}/poddisruptionbudgets"
    kube.http.post(path, json={"metadata": {"name": "b"}, "spec": budget}).raise_for_status()
    kube.create(deployment(ranked("guarded", "p0", node="node2", gpu=1), 1))
    kube.create(deployment(ranked("open", "p1", node="node2", gpu=1), 1))
    eventually(lambda: len(kube.pods(fieldSelector="status.phase=Running")) == 2, 60)
    (victim,) = (each["metadata"]["name"] for each in kube.pods(labelSelector="app=open"))
    kube.create(ranked("patient", "patient", node="node2", gpu=1))
    kube.why_pending("patient", "no room now")
    kube.delete("patient")

    kube.create(ranked("high", "p2", node="node2", gpu=1))
    (card,) = grant_of(kube.running("high"))["main"]
    eventually(lambda: nodes_of(kube, "app=open") == [""])
    assert preempted(kube) == [victim]
    kube.create(ranked("blocked", "p2", node="node2", gpu=1))
    eventually(lambda: kube.events("PreemptionBlocked", "blocked"))
    kube.delete("open", "deployments")
    kube.delete("blocked"), kube.delete("high")

    # Only memory is short: the node has slots and CPU to spare.
    for name, size in (("small", 3000), ("large", 7000), ("tiny", 1000)):
        kube.create(ranked(name, "p1", card, mem=size))
        bound(kube, name)
    kube.create(ranked("share", "p2", node="node2", mem=10000))
    kube.running("share")
    assert set(preempted(kube)) == {victim, "large"}
    kube.assert_grants_hold()


def test_where_cpu_is_short_too_one_pod_dies_and_its_replacement_waits(kube):
    def with_cpu(given):
        given["spec"]["containers"][0]["resources"]["requests"] = {"cpu": f"{350 * cores}m"}
        return given

    allocatable = kube.get("/api/v1/nodes/node2")["status"]["allocatable"]
    cores = int(allocatable["cpu"])
    kube.create(with_cpu(ranked("cpu-only", "p0", node="node2")))
    slow = with_cpu(ranked("cards", "p1", node="node2", gpu=2))
    slow["spec"]["containers"][0]["command"] = ["sleep", "3600"]
    slow["spec"]["terminationGracePeriodSeconds"] = 8
    kube.create(deployment(slow, 1))
    eventually(lambda: len(kube.pods(fieldSelector="status.phase=Running")) == 2, 60)
    (victim,) = (each["metadata"]["name"] for each in kube.pods(labelSelector="app=cards"))
    kube.create(with_cpu(ranked("high", "p2", node="node2", gpu=1)))
    eventually(lambda: kube.pod("high")["status"].get("nominatedNodeName") == "node2")
    reasons = {each.get("reason") for each in kube.pod(victim)["status"]["conditions"]}
    assert "PreemptionByScheduler" in reasons
    kube.running("high")
    eventually(lambda: len(kube.pods(labelSelector="app=cards")) == 1)
    assert (preempted(kube), nodes_of(kube, "app=cards")) == ([victim], [""])
    assert "deletionTimestamp" not in kube.pod("cpu-only")["metadata"]


def test_gangs_start_whole_in_turn_and_across_a_restart(kube):
    kube.create(pod("huge0", gpu=3, annotations=gang("huge", 2)))
    kube.create(pod("huge1", gpu=3, annotations=gang("huge", 2)))
    kube.create(*(pod(f"odd{size}", gpu=1, annotations=gang("odd", size)) for size in (2, 3)))
    refused = kube.post(pod("bad", gpu=1, annotations=gang("bad", "four")))
    assert "gpuyard.io/gang-size" in refused.json()["message"]
    labels = {f"{PLUGIN}/name": "y", f"{PLUGIN}/min-available": "4"}
    create_job(kube, pod("x", gpu=1, annotations=gang("x", 4)), 4)
    create_job(kube, pod("y", gpu=1, labels=labels), 4)

    def started():
        found = {name: nodes_of(kube, f"job-name={name}") for name in "xy"}
        return [name for name, nodes in found.items() if len(nodes) == 4 and all(nodes)]

    (first,) = eventually(started, 60)
    second = "xy".replace(first, "")
    assert nodes_of(kube, f"job-name={first}") == ["node1"] * 3 + ["node2"]
    assert (
        "would not fit even on idle nodes"
        in eventually(lambda: kube.events("GangCannotStart", "huge0"))[0]
    )
    assert "disagree on its size (2 and 3)" in kube.events("GangCannotStart", "odd2")[0]
    # The gang that waits holds nothing.
    kube.create(pod("beside", gpu=1))
    kube.running("beside")
    assert nodes_of(kube, f"job-name={second}") == [""] * 4

    # A later pair is kept from the cards that the first gang leaves.
    kube.create(*(pod(f"late{at}", gpu=1) for at in range(2)))
    scheduler = kube.own_pod("scheduler")
    kube.signal(scheduler, "extender", "SIGKILL")
    delete_job(kube, first)
    eventually(lambda: started() == [second], 120)
    assert [kube.pod(f"late{at}")["spec"].get("nodeName") for at in range(2)] == [None] * 2
    delete_job(kube, second)
    kube.kubectl(
        "-n", "kube-system", "wait", "--for=condition=Ready", "pod", scheduler["metadata"]["name"]
    )


def test_a_gang_is_on_the_fewest_nodes_with_its_launcher(kube):
    marks = {"annotations": gang("g", 3), "labels": {"app": "g"}}
    kube.create(pod("launcher", **marks), pod("a", gpu=1, **marks))
    kube.why_pending("a", "it has 2 of its 3 members")
    assert nodes_of(kube, "app=g") == ["", ""]
    kube.create(pod("b", gpu=1, **marks))
    assert [bound(kube, name) for name in ("launcher", "a", "b")] == ["node2"] * 3


def test_kube_scheduler_judges_each_member_beside_the_others(kube):
    selector = {"matchLabels": {"app": "g"}}
    spread = {"maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule"}
    spec = {"topologySpreadConstraints": [spread | {"labelSelector": selector}]}
    marks = {"annotations": gang("g", 4), "labels": {"app": "g"}}
    kube.create(*(pod(f"g{at}", mem=100, spec=spec, **marks) for at in range(4)))
    assert sorted(bound(kube, f"g{at}") for at in range(4)) == ["node1"] * 2 + ["node2"] * 2


def test_room_is_kept_for_a_gang_once_only_later_pods_are_in_its_way(kube):
    def created(name):
        return kube.pod(name)["metadata"]["creationTimestamp"]

    def server_time():
        probe = kube.post(pod("probe"), params={"dryRun": "All"})
        return probe.json()["metadata"]["creationTimestamp"]

    kube.create(pod("older", node="node2", gpu=1))
    bound(kube, "older")
    kube.create(*(pod(name, node="node2", gpu=1, annotations=gang("g", 2)) for name in "ab"))
    eventually(lambda: server_time() > created("b"))
    kube.create(pod("later", node="node2", gpu=1))
    bound(kube, "later")
    kube.create(pod("latest", node="node2", gpu=1))
    kube.delete("older")
    kube.why_pending("latest", "held for pods that are ahead of it")
    kube.delete("later")
    assert [bound(kube, name) for name in "ab"] == ["node2"] * 2
    assert "nodeName" not in kube.pod("latest")["spec"]


def test_soft_preferences_count(kube):
    def replicas(name, spec):
        kube.create(deployment(pod(name, mem=100, spec=spec), 2))
        return eventually(lambda: all(x := nodes_of(kube, f"app={name}")) and len(x) == 2 and x, 60)

    def own(name):
        return {"labelSelector": {"matchLabels": {"app": name}}, "topologyKey": HOSTNAME}

    (usual,) = set(replicas("plain", {}))
    (other,) = set(HOSTS) - {usual}
    apart = {"podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": own("apart")}]}}
    assert replicas("apart", {"affinity": apart}) == ["node1", "node2"]
    spread = own("spread") | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    assert replicas("spread", {"topologySpreadConstraints": [spread]}) == ["node1", "node2"]
    there = {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [other]}]}
    affinity = {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": there}]}}
    kube.create(pod("fond", mem=100, spec={"affinity": affinity}))
    assert bound(kube, "fond") == other
    # Whichever node the policy likes, one of these has to go against it.
    for tainted, clear in ((usual, other), (other, usual)):
        kube.kubectl("taint", "node", tainted, "k:PreferNoSchedule")
        try:
            kube.create(pod(f"not-{tainted}", mem=100))
            assert bound(kube, f"not-{tainted}") == clear
        finally:
            kube.kubectl("taint", "node", tainted, "k-")


def test_pods_of_other_schedulers_go_to_idle_cards_or_wait(kube, other_scheduler):
    # node1, which kube-scheduler likes better, has most of its memory free but no idle card.
    kube.create(pod("scattered", node="node1", gpu=3, mem=100))
    kube.running("scattered")
    eventually(lambda: kube.holders("node1"))
    create_job(kube, pod("theirs", gpu=1, spec=other_scheduler), 1)
    kube.create(pod("ignored", gpu=1, labels=IGNORED))
    eventually(lambda: len(kube.pods(fieldSelector="status.phase=Running")) == 3, 60)
    assert nodes_of(kube, "job-name=theirs") == [bound(kube, "ignored")] == ["node2"]
    eventually(lambda: len(kube.holders("node2")) == 2)
    kube.create(pod("late", gpu=1, spec=other_scheduler), pod("later", gpu=1, labels=IGNORED))
    kube.why_pending("late", "Insufficient gpuyard.io/nvidia-cards")
    kube.why_pending("later", "no room now")
    kube.delete("scattered")
    assert [kube.running(name)["spec"]["nodeName"] for name in ("late", "later")] == ["node1"] * 2
    assert kube.events("Evicted") == []
    delete_job(kube, "theirs")


def test_a_quota_holds_for_every_pod_in_its_scope_and_shows_its_use(kube, other_scheduler):
    def shown():
        found = kube.get(kube.path("resourcequotas", "q"))
        used = found["status"].get("used", {}).get("limits.nvidia.com/gpucores")
        return used, found["metadata"].get("annotations", {}).get("gpuyard.io/used")

    def gates(name):
        return kube.pod(name)["spec"].get("schedulingGates")

    hard = {"requests.nvidia.com/gpumem": "20k", "limits.nvidia.com/gpucores": "500"}
    spec = {"hard": hard, "scopes": ["NotTerminating"]}
    kube.create({"kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": spec})
    eventually(lambda: shown() == ("0", "requests.nvidia.com/gpumem: 0"))
    eventually(lambda: kube.post(pod("x", mem=1), params={"dryRun": "All"}).is_success)
    kube.create(
        pod("ignored", node="node1", gpu=1, labels=IGNORED),
        pod("named", gpu=1, spec={"nodeName": "node1"}),
        pod("outside", node="node1", gpu=1, spec={"activeDeadlineSeconds": 600}),
        *(pod(name, node="node2", gpu=1, spec=other_scheduler) for name in "ab"),
    )
    kube.running("outside")
    for name in ("ignored", "named"):
        kube.why_pending(name, "exceeded quota q: requests.nvidia.com/gpumem needs")
    (first,) = eventually(lambda: [name for name in "ab" if not gates(name)])
    second = "ab".replace(first, "")
    kube.running(first)
    eventually(lambda: shown() == ("100", "requests.nvidia.com/gpumem: 16384"))
    assert "with 16384 of 20000 used" in kube.events("GpuQuotaExceeded", second)[0]
    lifted = kube.patch(kube.path("pods", second), {"spec": {"schedulingGates": None}})
    assert "only gpuyard's scheduler may lift" in lifted.text
    kube.delete(first)
    kube.running(second)


def test_a_seeded_run_never_overbooks_deadlocks_or_preempts_in_vain(kube):
    """Each round deletes some pods, makes others, and is judged at rest. Each pod takes a card."""
    draw, sizes, priorities = random.Random(3), {}, {}
    cards = {(node, card.id): card for node, host in HOSTS.items() for card in host.devices}

    def at_rest():
        """Give the units that are bound, once the highest waiter can have no more cards."""
        found, taken, units = kube.pods(), Counter(), {}
        for each in (x for x in found if "nodeName" in x["spec"]):
            units.setdefault(each["metadata"]["labels"]["unit"], []).append(each)
            has_ended = each["status"]["phase"] in ("Succeeded", "Failed")
            for key, held in () if has_ended else grant_of(each)["main"].items():
                where = each["spec"]["nodeName"], key
                taken[where] += held["memory_bytes"] / cards[where].memory_bytes
        assert max(taken.values(), default=0) <= 1
        if any("deletionTimestamp" in each["metadata"] for each in found):
            return None
        waiting = {each["metadata"]["labels"]["unit"] for each in found} - units.keys()
        if waiting:
            top = max(waiting, key=priorities.get)
            kept = sum(sizes[unit] for unit in units if priorities[unit] >= priorities[top])
            if kept + sizes[top] <= 5:
                return None
        return all(len(units[unit]) == sizes[unit] for unit in units) and [units]

    units = {}
    for turn in range(3):
        for unit in draw.sample(sorted(units), len(units) // 3):
            kube.http.delete(kube.path(), params={"labelSelector": f"unit={unit}"})
        before = set(preempted(kube))
        for unit in (f"u{turn}{at}" for at in range(3)):
            sizes[unit], priorities[unit] = draw.choice([1, 1, 2, 3]), draw.randint(turn, turn + 1)
            marks = gang(unit, sizes[unit]) if sizes[unit] > 1 else {}
            share = {"percent": 60} if draw.random() < 0.5 else {"gpu": 1}
            given = {"annotations": marks, "labels": {"unit": unit}, **share}
            names = (f"{unit}-{at}" for at in range(sizes[unit]))
            kube.create(*(ranked(name, f"p{priorities[unit]}", **given) for name in names))
        (units,) = eventually(at_rest, 90)
        victims = {name.partition("-")[0] for name in set(preempted(kube)) - before}
        for victim in victims:
            higher = sum(sizes[unit] for unit in units if priorities[unit] >= priorities[victim])
            assert higher + sizes[victim] > 5, f"{victim} died in vain"
    assert preempted(kube)
