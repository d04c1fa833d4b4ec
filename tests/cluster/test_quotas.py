"""Quotas: their forms and scopes, what they show, and the pods of other schedulers."""

import pytest

from tests.cluster.control_plane import CARD_MIB, PREFERRED

MEMORY = "limits.nvidia.com/gpumem"
THEIRS = {"schedulerName": "other", "schedulingGates": [{"name": "gpuyard.io/quota"}]}
ACROSS = {"podAffinityTerm": {"namespaceSelector": {}}}


def by_class(operator, *values):
    scope = {"scopeName": "PriorityClass", "operator": operator, "values": list(values)}
    return {"scopeSelector": {"matchExpressions": [scope]}}


@pytest.mark.parametrize(
    ("scope", "inside", "outside"),
    [
        ({"scopes": ["Terminating"]}, {"spec": {"activeDeadlineSeconds": 9}}, {}),
        ({"scopes": ["NotTerminating"]}, {}, {"spec": {"activeDeadlineSeconds": 9}}),
        ({"scopes": ["BestEffort"]}, {}, {"cpu": 1}),
        ({"scopes": ["NotBestEffort"]}, {"cpu": 1}, {}),
        ({"scopes": ["PriorityClass"]}, {"spec": {"priorityClassName": "a"}}, {}),
        (by_class("In", "a"), {"spec": {"priorityClassName": "a"}}, {}),
        (by_class("NotIn", "a"), {}, {"spec": {"priorityClassName": "a"}}),
        (
            {"scopes": ["CrossNamespacePodAffinity"]},
            {"spec": {"affinity": {"podAffinity": {PREFERRED: [ACROSS]}}}},
            {},
        ),
    ],
)
def test_a_quota_counts_and_limits_only_the_pods_in_its_scope(plane, scope, inside, outside):
    plane.node("n")
    plane.quota("q", {MEMORY: 5000}, **scope)
    plane.start("outside", mem=9000, **outside), plane.start("inside", mem=4000, **inside)
    plane.create("over", mem=1001, **inside)
    plane.run(1)
    assert "needs 1001, with 4000 of 5000 used" in plane.refusals["over"]


def test_both_forms_count_whole_cards_and_every_device_and_show_it(plane):
    plane.node("n", 4)
    plane.quota("q", {"requests.nvidia.com/gpumem": "20Gi", "limits.nvidia.com/gpucores": 500})
    plane.start("whole"), plane.start("pair", gpu=2, mem=1000, cores=10)
    plane.create("over", gpu=2, mem=1100)
    plane.run(1)
    assert "requests.nvidia.com/gpumem needs 2200, with 18384 of 20480" in plane.refusals["over"]
    quota = plane.quotas["q"]
    assert quota["status"] == {"used": {"limits.nvidia.com/gpucores": "120"}}
    assert quota["metadata"]["annotations"] == {
        "gpuyard.io/used": "requests.nvidia.com/gpumem: 18384"
    }


@pytest.mark.parametrize("restarts", [False, True])
def test_pods_of_another_scheduler_are_let_through_as_the_quota_has_room(plane, restarts):
    def gated():
        if restarts:
            plane.restart()
        plane.run(2)
        return [name for name, pod in plane.pods.items() if pod["spec"].get("schedulingGates")]

    plane.node("small"), plane.node("large", mib=80000)
    plane.quota("q", {MEMORY: CARD_MIB + 100})
    plane.create("anywhere", spec=THEIRS)
    for name in "ab":
        plane.create(name, node="small", spec=THEIRS)
    assert gated() == ["anywhere", "b"]
    assert "needs 80000" in plane.events["anywhere"][0]
    plane.create("ours", mem=101)
    plane.pods["a"]["spec"]["nodeName"] = "small"
    plane.changed("a")
    assert (gated(), plane.node_of("ours")) == (["anywhere", "b"], None)
    assert plane.quotas["q"]["status"] == {"used": {MEMORY: str(CARD_MIB)}}
    plane.delete("ours"), plane.finish("a")
    assert gated() == ["anywhere"]


def test_a_replica_acts_only_while_its_host_holds_the_lease(plane, monkeypatch):
    def hold(holder):
        plane.now += 1
        lease = {"spec": {"holderIdentity": f"{holder}_4be1"}}
        monkeypatch.setattr(plane, "_pod_at", lambda path: lease)
        plane.controller.follow_lease("lease", "this_host")
        monkeypatch.delattr(plane, "_pod_at")

    plane.node("n")
    plane.start("first")
    plane.gang("g", 2)
    plane.start("later")
    plane.finish("first")
    plane.run(1)
    assert plane.state.holds == {"g0", "g1"}
    hold("another")
    plane.create("theirs", spec=THEIRS)
    plane.controller.step()
    assert (plane.state.holds, len(plane.pods["theirs"]["spec"]["schedulingGates"])) == (set(), 1)
    hold("this_host")
    plane.controller.step()
    assert (len(plane.state.holds), plane.pods["theirs"]["spec"]["schedulingGates"]) == (2, [])
