"""What the webhooks make of a pod on a cluster that has nodes, some of them without an agent."""

import json

import pytest

from gpuyard.clients.kube import objects
from gpuyard.cluster.config import Autoscaler, Defaults
from tests.cluster.conftest import Scheduling, decoded
from tests.support.admission import admitted, review
from tests.support.pods import container, init, pod

OURS, VARIABLE = "gpuyard-scheduler", "NVIDIA_VISIBLE_DEVICES"
MILLI, CARDS = "gpuyard.io/nvidia-milli", "gpuyard.io/nvidia-cards"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
FENCE = {"key": "gpuyard.io/agent", "operator": "DoesNotExist"}


def add_node(cluster, name, allocatable, annotations=(), labels=(), taints=()):
    metadata = {
        "name": name,
        "uid": name,
        "labels": {"kubernetes.io/hostname": name, **dict(labels)},
        "annotations": dict(annotations),
    }
    found = {
        "metadata": metadata,
        "spec": {"taints": taints},
        "status": {"allocatable": allocatable},
    }
    cluster.state.node_changed(decoded(found, objects.Node))


def with_agent(**config):
    """The node `moved` has 8 cards of 80 GiB."""
    cluster = Scheduling(**config)
    cluster.node("moved", "pcie-pairs")
    labels = {"kubernetes.io/hostname": "moved", "gpuyard.io/agent": "shared"}
    cluster.state.nodes["moved"].labels = labels
    return cluster


def with_hami(cards=8):
    card = {"count": 10, "devmem": 81920, "type": "NVIDIA-A100", "health": True}
    text = json.dumps([card | {"id": f"GPU-{at}"} for at in range(cards)])
    cluster = with_agent()
    add_node(cluster, "old", {"nvidia.com/gpu": 80}, {"hami.io/node-nvidia-register": text})
    return cluster


def scheduler_of(cluster, given):
    return admitted(cluster, given)["spec"].get("schedulerName")


def limits_of(found):
    return [each["resources"]["limits"] for each in found["spec"]["containers"]]


def test_a_pod_for_a_node_of_a_vendors_plugin_is_left_as_it_is():
    cluster = with_agent()
    add_node(cluster, "old", {"nvidia.com/gpu": 2, "nvidia.com/mig-1g.5gb": 7})
    for given in (
        pod("p", node="old", gpu=1, spec={"runtimeClassName": "nvidia"}),
        pod("p", node="old", **{"nvidia.com/mig-1g.5gb": 1}),
        pod("p", gpu=1, spec={"nodeName": "old"}),
    ):
        assert admitted(cluster, given) == given
    # The extender places the first on either node, and explains why the others wait.
    for given in (pod("p", gpu=1), pod("p", node="old", mem=100), pod("p", node="new", gpu=1)):
        assert scheduler_of(cluster, given) == OURS


def test_a_taint_keeps_a_pod_from_being_passed_on():
    cluster = Scheduling()
    add_node(cluster, "old", {"nvidia.com/gpu": 2}, taints=[{"key": "a", "effect": "NoSchedule"}])
    assert scheduler_of(cluster, pod("p", gpu=1)) == OURS
    assert (
        scheduler_of(cluster, pod("p", gpu=1, spec={"tolerations": [{"operator": "Exists"}]}))
        is None
    )


def test_a_pod_that_names_hami_stays_with_it_and_off_the_nodes_that_have_moved():
    cluster, named = with_hami(), {"schedulerName": "hami-scheduler"}
    zones = [{"matchExpressions": [{"key": x, "operator": "DoesNotExist"}]} for x in "ab"]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": zones}}, "podAffinity": {}}
    found = admitted(cluster, pod("p", mem="8Gi", spec=named | {"affinity": affinity}))
    assert (found["spec"]["schedulerName"], *limits_of(found)) == (
        "hami-scheduler",
        {"nvidia.com/gpumem": "8Gi"},
    )
    terms = found["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert terms == [{"matchExpressions": [*x["matchExpressions"], FENCE]} for x in zones]
    assert scheduler_of(cluster, pod("p", mem=1, node="moved", spec=named)) == OURS
    cluster.state.node_gone("old")
    assert scheduler_of(cluster, pod("p", mem=1, spec=named)) == OURS


@pytest.mark.parametrize("cards", [1, 8, 24])
def test_a_burst_that_could_go_either_way_fills_both_sides(cards, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100)
    cluster = with_hami(cards)
    sides = [scheduler_of(cluster, pod("p", gpu=1)) for _ in range(8 + cards)]
    assert (sides.count(OURS), sides.count(None)) == (8, cards)


def test_what_hami_has_placed_counts_against_its_side():
    cluster = with_hami(9)
    placed = {"hami.io/vgpu-devices-allocated": "GPU-0,NVIDIA,81920,0:GPU-1,NVIDIA,81920,0:;"}
    cluster.show(pod("theirs", gpu=2, annotations=placed), "old")
    assert scheduler_of(cluster, pod("p", gpu=1)) == OURS


def test_requests_tell_the_autoscaler_the_least_that_a_pod_takes():
    asked = [{"gpu": 2}, {"gpu": 2, "percent": 25}, {"nvidia.com/gpu.shared": 1}, {"mem": 100}]
    given = pod("p", *(container(f"c{at}", **x, **{MILLI: 7}) for at, x in enumerate(asked)))
    found = limits_of(admitted(with_agent(), given))
    assert [each.get(MILLI) for each in found] == ["2000", "500", "100", None]
    assert "nvidia.com/gpu" not in found[2]
    for cluster, plain in (
        (Scheduling(), pod("p", gpu=1)),
        (with_agent(autoscaler=Autoscaler(milli_requests=False)), pod("p", gpu=1)),
        (with_agent(), pod("p", gpu=1, labels={"kueue.x-k8s.io/queue-name": "q"})),
    ):
        assert limits_of(admitted(cluster, plain)) == [{"nvidia.com/gpu": "1"}]


def test_the_ignore_label_means_whole_cards_and_exempts_nothing():
    cluster = with_agent(defaults=Defaults(memory_mib=100))
    found = admitted(cluster, pod("p", gpu=1, labels={"hami.io/webhook": "ignore"}))
    assert (found["spec"]["schedulerName"], limits_of(found)[0][MILLI]) == (OURS, "1000")


def test_another_scheduler_counts_cards_once_every_node_has_an_agent():
    cluster, given = with_agent(), pod("p", gpu=2, spec={"schedulerName": "volcano"}, **{CARDS: 0})
    assert limits_of(admitted(cluster, given)) == [{"nvidia.com/gpu": "2", CARDS: "2"}]
    add_node(cluster, "old", {"nvidia.com/gpu": 2})
    assert limits_of(admitted(cluster, given)) == [{"nvidia.com/gpu": "2"}]


def test_under_a_quota_no_pod_skips_the_check():
    cluster = with_agent()
    hard = {"hard": {"limits.nvidia.com/gpumem": "100k"}}
    quota = {"metadata": {"namespace": "team", "name": "q", "uid": "q"}, "spec": hard}
    cluster.state.quotas.set(decoded(quota, objects.Quota))
    gated = admitted(cluster, pod("p", gpu=1, spec={"schedulerName": "volcano"}))["spec"]
    assert gated["schedulingGates"] == [{"name": "gpuyard.io/quota"}]
    pinned = admitted(cluster, pod("p", gpu=1, spec={"nodeName": "moved"}))["spec"]
    (term,) = pinned["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert ("nodeName" in pinned, pinned["schedulerName"]) == (False, OURS)
    assert term["matchFields"][0]["values"] == ["moved"]


def test_a_gangs_member_without_a_gpu_comes_to_us():
    gang = {"gpuyard.io/gang": "g", "gpuyard.io/gang-size": "2"}
    assert scheduler_of(with_agent(), pod("p", annotations=gang)) == OURS
    refused = review(with_agent(), pod("p", gpu=1, annotations={"gpuyard.io/gang": "g"}))
    assert "gang-size" in refused["status"]["message"]


def test_the_vendors_runtime_class_is_dropped_unless_a_node_may_need_it():
    def kept(name):
        found = admitted(cluster, pod("p", gpu=1, spec={"runtimeClassName": name}))
        return found["spec"].get("runtimeClassName")

    cluster = with_agent()
    assert (kept("nvidia"), kept("kata")) == (None, "kata")
    add_node(cluster, "old", {"nvidia.com/gpu": 2})
    assert kept("nvidia") == "nvidia"


def seen(cluster, given, **request):
    spec = admitted(cluster, given, hides=True, **request)["spec"]
    every = (*spec["initContainers"], *spec["containers"], *spec.get("ephemeralContainers", ()))
    return [
        [x.get("value") for x in each.get("env", ()) if x["name"] == VARIABLE] for each in every
    ]


def test_a_container_that_asks_for_no_gpu_cannot_name_one():
    secret = {"name": VARIABLE, "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    twice = {"env": [{"name": VARIABLE, "value": "all"}, {"name": "A"}, secret]}
    given = pod(
        "p",
        container("twice", fields=twice),
        container("zero", gpu=0),
        container("other", amd=1),
        container("share", mem=100),
        inits=[init("image")],
        labels={"hami.io/webhook": "ignore"},
    )
    assert seen(with_agent(), given) == [["void"], ["void", "void"], *[["void"]] * 3]
    assert (
        "so its NVIDIA_VISIBLE_DEVICES is set"
        in review(with_agent(), given, hides=True)["warnings"][0]
    )
    unlisted = pod("p", spec={"nodeName": "moved"}, **{"nvidia.com/gpu.made-up": 1})
    assert seen(with_agent(), unlisted) == [["void"]]


def test_the_variable_stays_where_a_plugin_or_a_monitor_needs_it():
    admin = {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}
    given = pod(
        "p",
        container("gpu", gpu=1),
        container("mig", **{"nvidia.com/mig-1g.5gb": 1}),
        container("hami", mem=100),
        container("root", fields={"securityContext": {"privileged": True}}),
        container("exporter", fields=admin),
    )
    assert seen(with_hami(), given) == [[]] * 5
    for name, expected in (("old", []), ("moved", ["void"])):
        only = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
        daemon = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [only]}}}}
        assert seen(with_hami(), pod("p", spec=daemon)) == [expected]


def test_only_a_new_debug_container_is_changed():
    before = pod("p", spec={"ephemeralContainers": [container("a")]})
    after = pod("p", spec={"ephemeralContainers": [container("a"), container("b")]})
    assert seen(with_agent(), after, operation="UPDATE", oldObject=before) == [[], [], ["void"]]
