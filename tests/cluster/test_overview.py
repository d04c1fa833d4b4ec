"""The view of a cluster whose nodes are served by an agent, by HAMi and by a vendor's plugin."""

import json

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.clients.kube.objects import Node
from gpuyard.cluster.agent.node_annotations import devices_text
from gpuyard.cluster.config import Config
from gpuyard.cluster.overview import Look
from tests.cluster.conftest import decoded
from tests.cluster.test_node_marks import host_named
from tests.support.pods import pod

GIB = 1 << 30


def node(name, allocatable=(), labels=(), given=()):
    metadata = {"name": name, "labels": dict(labels), "annotations": dict(given)}
    return decoded({"metadata": metadata, "status": {"allocatable": dict(allocatable)}}, Node)


def with_agent(name, host, **holders):
    given = {
        annotations.DEVICES: devices_text(host_named(host), Config(), {}),
        annotations.HOLDERS: json.dumps({"version": 1, "holders": holders}),
    }
    return node(name, given=given)


def live(name, on="", spec=(), **given):
    found = pod(name, spec={"nodeName": on, **dict(spec)}, **given)
    found["metadata"] |= {
        "uid": name,
        "namespace": "team",
        "creationTimestamp": "2026-01-01T00:00:00Z",
    }
    resources = found["spec"]["containers"][0]["resources"]
    resources["requests"] = resources["limits"]
    return decoded(found, OwnPod)


def holders_of(look):
    return {x.full_name: [grant.device_label for grant in x.grants] for x in look.workloads}


def test_nodes_without_an_agent_show_their_cards_and_holders():
    register = '[{"id": "GPU-a", "devmem": 16384, "type": "NVIDIA-Tesla T4", "health": true}]'
    nodes = [
        node("hami", given={"hami.io/node-nvidia-register": register}),
        node(
            "plugin",
            {"nvidia.com/gpu": 3},
            {"nvidia.com/gpu.product": "A10", "nvidia.com/gpu.memory": "1024"},
        ),
        node("cpu", {"cpu": 4}),
    ]
    pods = [
        live(
            "share",
            "hami",
            mem=4096,
            annotations={"hami.io/vgpu-devices-allocated": "GPU-a,NVIDIA,4096,0:;"},
        ),
        live("pair", "plugin", gpu=2),
        live("web", "cpu"),
    ]
    look = Look(Config(), nodes, pods, []).overview()
    assert [(x.label, x.device.name, x.memory.free_bytes) for x in look.devices] == [
        ("hami:0", "Tesla T4", 12 * GIB),
        *((f"plugin#{at}", "A10", free) for at, free in enumerate((0, 0, GIB))),
    ]
    assert holders_of(look) == {"team/share": ["hami:0"], "team/pair": ["plugin#0", "plugin#1"]}
    assert {(x.owner, x.command) for x in look.workloads} == {("team", None)}


def test_a_node_names_the_holders_whose_pods_cannot_be_read_and_equal_ids_stay_apart():
    card = host_named("a100-mig-empty").devices[0]
    place = {"profile": "2g.20gb", "start": 2, "size": 2}
    made = {
        "MIG-x": {"whole": True, "memory_bytes": 19968 << 20, "card_id": card.id, "place": place}
    }
    nodes = [
        with_agent("a", "a100-mig-empty", u={"name": "other/hidden", "devices": made, "since": 5}),
        with_agent("b", "a100-mig-empty"),
    ]
    look = Look(Config(), nodes, [], []).overview()
    assert [(x.label, x.device.id) for x in look.devices] == [
        ("a:0", f"a/{card.id}"),
        ("a:3", "MIG-x"),
        ("b:0", f"b/{card.id}"),
    ]
    assert (holders_of(look), look.devices[0].booked_bytes) == (
        {"other/hidden": ["a:3"]},
        19968 << 20,
    )


def test_a_claims_device_is_shown_once_and_under_its_pod():
    card = host_named("mixed").devices[0]
    held = {"name": "team/claim", "devices": {card.id: {"memory_bytes": GIB}}}
    pods = [
        live(name, "n", {"resourceClaims": [{"name": "c", "resourceClaimName": "claim"}]})
        for name in "ab"
    ]
    for each in pods:
        each.spec.containers[0].resources.claims = each.spec.resource_claims
    look = Look(Config(), [with_agent("n", "mixed", uid=held)], pods, []).overview()
    assert holders_of(look) == {"team/a": ["n:nvidia:0"], "team/b": []}


def test_waiters_are_in_the_order_of_priority_and_say_what_they_want():
    pods = [
        live("low", mem="8Gi"),
        live("high", spec={"priority": 5}, **{"nvidia.com/mig-1g.10gb": 1}),
        live("odd", **{"nvidia.com/gpu.sliced": 1}),
    ]
    look = Look(Config(), [], pods, [])
    assert [(x.queue_position, x.name, x.request) for x in look.overview().queue] == [
        (1, "high", "1 partition"),
        (2, "low", "8 GiB of 1 device"),
        (3, "odd", "1 nvidia.com/gpu.sliced"),
    ]
    assert len(look.beside([])) == 3
