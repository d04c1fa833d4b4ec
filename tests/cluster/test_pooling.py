"""Containers of one pod on the same cards. tests/kube/test_compat.py runs such a pod."""

import json
from types import SimpleNamespace

import pytest

from gpuyard import Gpus
from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.device_requests import ask, beside, by_resources, pooled
from gpuyard.backends.kubernetes.naming import dns_label
from gpuyard.backends.kubernetes.pooling import POOL, as_used, pool_of
from gpuyard.clients.kube import objects
from gpuyard.cluster.agent.node_annotations import devices_text
from gpuyard.cluster.config import Config
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.errors import InvalidField
from tests.cluster.conftest import decoded
from tests.cluster.test_dialect import admit
from tests.support.pods import container, pod

HOST = BUILTIN_HOSTS["mixed"]()
IDS = [card.id for card in HOST.devices]
_NODE = {
    "metadata": {
        "annotations": {annotations.DEVICES: devices_text(HOST, Config().for_node("n"), {})}
    },
    "status": {"allocatable": {"nvidia.com/gpu": "30"}},
}
DISCOVERY = SimpleNamespace(
    nodes=[decoded(_NODE, objects.Node)], is_needed=True, has_runtime_class=bool
)


def pod_for(name, **wanted):
    asked = {key: ask(gpus, "auto", DISCOVERY, VENDORS) for key, gpus in wanted.items()}
    asked = pooled(asked, next(iter(wanted)), VENDORS)
    containers = [container(dns_label(key), **each.limits) for key, each in asked.items()]
    return pod(name, *containers, annotations=next(iter(asked.values())).annotations)


@pytest.mark.parametrize(
    ("first", "second"), [([1], [1]), ([0], [1]), ([0], [0, 1]), ("all", [2]), ("all", "all")]
)
def test_the_pod_books_its_cards_once_and_each_container_gets_its_own(cluster, first, second):
    def gpus(named):
        if named == "all":
            return Gpus(count="all", vendor="nvidia")
        return Gpus(count=len(named), devices=named, vendor="nvidia")

    cluster.node("n")
    given = pod_for("p", a=gpus(first), b=gpus(second))
    assert admit(given)["allowed"]
    grants = cluster.place(given)[1]
    used = as_used(grants, pool_of(given["metadata"]["annotations"]))
    expected = {
        (name, IDS[at])
        for name, own in (("a", first), ("b", second))
        for at in (range(3) if own == "all" else own)
    }
    assert {(each.container, each.device_id) for each in used} == expected
    assert sorted(each.device_id for each in grants) == sorted({key for _, key in expected})
    assert "no room now" in cluster.refusal(pod_for("q", a=gpus(second), b=gpus(second)))


def test_a_pool_deals_out_only_what_its_pod_holds_whole(cluster):
    cluster.node("n")
    whole = cluster.place(pod("p", container("a", gpu=1)))[1]
    used = as_used(whole, {"a": IDS, "b": IDS})
    assert [(x.container, x.device_id) for x in used] == [(x, whole[0].device_id) for x in "ab"]
    share = cluster.place(pod("q", container("a", mem=100)))[1]
    assert as_used(share, {"a": IDS, "b": IDS}) == list(share)
    both = cluster.place(pod("s", container("a", gpu=1), container("b", mem=100)))[1]
    assert as_used(both, {"a": IDS, "b": IDS}) == list(both)
    assert as_used(whole, {"b": IDS, "a": IDS}) == list(whole)
    shares = pod_for("r", **dict.fromkeys("ab", Gpus(devices=[0], vendor="nvidia", memory="1Gi")))
    assert POOL not in shares["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("pool", "limits"),
    [
        (["a"], {"gpu": 1}),
        ({"absent": ["x"], "a": ["x"], "b": ["x"]}, {"gpu": 1}),
        ({"a": ["x"], "b": ["x"]}, {"mem": 100}),
        ({"a": ["x"], "b": ["x"]}, {"gpu": 2}),
        ({"a": ["x"], "b": ["other"]}, {"gpu": 1}),
        ({"a": ["x"], "absent": ["x"]}, {"gpu": 1}),
    ],
)
def test_a_pool_that_cannot_be_meant_is_refused(pool, limits):
    given = {POOL: json.dumps(pool), "nvidia.com/use-gpuuuid": "x"}
    response = admit(pod("p", container("a", **limits), container("b", gpu=1), annotations=given))
    assert f"[{POOL}]: " in response["status"]["message"]


def test_only_a_resource_that_brings_devices_leaves_their_variables_to_its_plugin():
    def runtime_class(name, amount="1"):
        return (asked := by_resources({name: amount}, DISCOVERY, VENDORS)) and asked.runtime_class

    assert runtime_class("nvidia.com/gpu.partitioned") == "nvidia"
    assert runtime_class("nvidia.com/mig-1g.10gb") == "nvidia"
    assert runtime_class("nvidia.com/gpumem", "8000") == "nvidia"
    assert runtime_class("nvidia.com/hostdev") is runtime_class("nvidia.com/gpu", "0") is None


def test_a_pool_names_containers_as_their_pod_does():
    given = pod_for("p", **dict.fromkeys(["Head_1", "b"], Gpus(devices=[0], vendor="nvidia")))
    assert admit(given)["allowed"]
    assert list(pool_of(given["metadata"]["annotations"])) == [dns_label("Head_1"), "b"]


def test_resources_add_to_gpus_and_never_override_them():
    asked = ask(Gpus(devices=[0], vendor="nvidia"), "auto", DISCOVERY, VENDORS)
    assert beside(asked, {"rdma/hca": "1"}, VENDORS).card_ids == (IDS[0],)
    assert beside(asked, {"nvidia.com/gpumem": "100"}, VENDORS).card_ids == ()
    with pytest.raises(InvalidField, match=r"nvidia\.com/gpu, which is given too"):
        beside(asked, {"nvidia.com/gpu": "2"}, VENDORS)


def test_a_pool_does_not_swallow_a_request_for_another_vendor():
    given = pod_for("p", **dict.fromkeys("ab", Gpus(devices=[0], vendor="nvidia")))
    given["spec"]["containers"][1]["resources"]["limits"]["amd.com/gpu"] = "1"
    assert "'b' must ask only for a whole device" in admit(given)["status"]["message"]
