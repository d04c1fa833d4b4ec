"""When kube-scheduler is left to choose the node, and pods that it or another scheduler places."""

import pytest

from gpuyard.clients.kube import objects
from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.extender import BindArgs, FilterArgs
from tests.cluster.conftest import decoded
from tests.cluster.control_plane import PREFERRED, REQUIRED, ControlPlane

TERM = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
APART = {"affinity": {"podAntiAffinity": {PREFERRED: [{"podAffinityTerm": TERM}]}}}
SOFT_TAINT = {"key": "k", "effect": "PreferNoSchedule"}


@pytest.fixture
def nodes(plane):
    """The policy's best node for a share is the one that is begun."""
    for name in ("idle", "begun", "full"):
        plane.node(name, 1)
    plane.start("first", mem=4000, node="begun"), plane.start("whole", node="full")
    return plane


@pytest.mark.parametrize(
    "spec",
    [
        APART,
        {"affinity": {"podAffinity": {PREFERRED: [{"podAffinityTerm": TERM}]}}},
        {"affinity": {"nodeAffinity": {PREFERRED: [{"preference": {}}]}}},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]},
    ],
)
def test_a_pod_with_soft_terms_is_offered_every_node_that_fits(nodes, spec):
    nodes.prefers = lambda pod, scores: "idle"
    nodes.start("p", mem=4000, spec=spec)
    assert nodes.offers["p"] == {"begun": 10, "idle": 9}
    assert list(nodes.cards_of("p")) == ["idle-0"]


def test_a_pod_without_them_is_offered_one_unless_others_prefer_it_near_or_far(nodes):
    nodes.start("plain", mem=100, labels={"app": "x"})
    nodes.start("shy", mem=100, spec=APART)
    nodes.start("other", mem=100), nodes.start("named", mem=100, labels={"app": "x"})
    assert [len(nodes.offers[name]) for name in ("plain", "other", "named")] == [1, 1, 2]


def test_a_soft_taint_on_the_best_node_leaves_the_choice_to_kube_scheduler(nodes):
    nodes.node("begun", 1, taints=[SOFT_TAINT])
    nodes.start("p", mem=4000), nodes.start("q", mem=4000, spec={"tolerations": [SOFT_TAINT]})
    assert (len(nodes.offers["p"]), len(nodes.offers["q"])) == (2, 1)


def test_no_node_is_offered_that_the_allocator_or_a_quota_would_refuse(nodes):
    nodes.node("other", 1), nodes.node("large", 1, mib=80000)
    nodes.quota("q", {"limits.nvidia.com/gpumem": 40000})
    mutex = {"hami.io/gpu-scheduler-policy": "mutex"}
    nodes.start("p", percent=50, spec=APART, annotations=mutex)
    assert set(nodes.offers["p"]) == {"idle", "other"}


def test_of_two_pods_that_are_sent_to_the_last_card_one_is_refused_at_its_binding(nodes):
    nodes.node("other", 1)
    for name in "pq":
        nodes.create(name, spec=APART)
        args = {"Pod": nodes.pods[name], "NodeNames": list(nodes.nodes)}
        assert len(nodes.extender.filter(decoded(args, FilterArgs))["NodeNames"]) == 2
    replies = [nodes.extender.bind(BindArgs(name, "team", "idle", name)) for name in "pq"]
    nodes._finish_binds()
    assert [each.result()["Error"][:20] for each in replies] == ["", "gpuyard: no room now"]


def test_a_whole_card_pod_falls_back_on_a_node_with_a_vendors_plugin(plane):
    plane.node("ours", 1), plane.node("vendors", 2, has_agent=False)
    plane.node("hamis", 2, has_agent=False)
    plane.nodes["hamis"]["metadata"]["annotations"]["hami.io/node-nvidia-register"] = "[]"
    plane.node_changed("hamis")
    plane.start("a"), plane.start("b")
    plane.create("share", mem=100)
    plane.start("c"), plane.create("d")
    plane.run()
    assert plane.nodes_of(["a", "b", "c", "d", "share"]) == ["ours", *["vendors"] * 2, None, None]
    assert plane.cards_of("b") == {}
    plane.create("high", 9, node="vendors")
    plane.run()
    assert (plane.evicted, plane.node_of("high")) == (["c"], "vendors")


def test_cards_are_kept_for_a_pod_that_came_without_a_grant(plane):
    plane.node("n")
    plane.start("share", mem=100, card="n-0")
    plane.create("theirs", gpu=2, spec={"schedulerName": "other", "nodeName": "n"})
    plane.create("ours", mem=100)
    plane.run()
    plane.finish("share")
    plane.run()
    assert plane.node_of("ours") is None
    plane.delete("theirs")
    plane.run()
    assert plane.node_of("ours") == "n"


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("terms", "tolerations", "is_admitted"),
    [
        ([expression("size", "Gt", "7")], [{"operator": "Exists"}], True),
        ([expression("size", "Lt", "8")], [{"operator": "Exists"}], False),
        ([{}, expression("absent", "NotIn", "x")], [{"key": "k", "value": "v"}], True),
        ([{}], [{"operator": "Exists"}], False),
        ([expression("size", "Exists")], [{"key": "k", "value": "other"}], False),
        ([expression("size", "In", "8")], [{"operator": "Exists", "effect": "NoExecute"}], False),
        (
            [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}],
            [{"key": "k", "operator": "Exists"}],
            True,
        ),
    ],
)
def test_node_affinity_and_tolerations_are_read_as_kubernetes_does(terms, tolerations, is_admitted):
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    given = decoded({"spec": {"affinity": affinity, "tolerations": tolerations}})
    taint = objects.Taint(key="k", value="v", effect="NoSchedule")
    assert matching.admits(given, "n", {"size": "8"}, [taint]) == is_admitted


def test_preparing_for_the_next_pod_of_a_burst_changes_no_choice(monkeypatch):
    def placed(prepares):
        plane, prepared = ControlPlane(monkeypatch), []
        prepare = plane.extender.chooser.prepare
        plane.extender.chooser.prepare = lambda *x: prepares and prepared.append(prepare(*x))
        for name in "abc":
            plane.node(name, 4)
        for at in range(24):
            plane.create(f"p{at}", gpu=1 + at % 2, mem=1000 * (1 + at % 7))
        plane.run(0)
        return len(prepared), [plane.cards_of(name) for name in plane.bound]

    count, cards = placed(True)
    assert (count, cards) == (23, placed(False)[1])
