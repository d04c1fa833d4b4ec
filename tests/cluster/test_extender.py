import json
import random
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.cluster.scheduler.extender import FilterArgs
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.model.requests import at_peak
from gpuyard.model.vendor_terms import VendorTerms
from tests.cluster.conftest import Scheduling, decoded
from tests.support.pods import container, init, pod

MIB, GIB = 1 << 20, 1 << 30


def labels(placed):
    return [grant.device_label for grant in placed[1]]


def test_filters_on_types_and_ids(cluster):
    ids = cluster.node("n")

    def chosen(**given):
        keys = {f"nvidia.com/{key.replace('_', '-')}": value for key, value in given.items()}
        return labels(cluster.place(pod(str(given), mem=1, annotations=keys)))

    assert chosen(use_gputype="a100, nvidia-nvidia l4", nouse_gputype="L40") == ["nvidia:2"]
    assert chosen(use_gpuuuid=f" {ids[1]} ,other") == ["nvidia:1"]
    assert chosen(nouse_gpuuuid=",".join(ids[1:])) == ["nvidia:0"]
    assert "can never fit" in cluster.refusal(
        pod("p", gpu=1, annotations={"nvidia.com/use-gputype": "H100"})
    )
    assert "none of the devices" in cluster.refusal(
        pod("p", gpu=1, annotations={"nvidia.com/use-gpuuuid": "x"})
    )
    serial = ids[4].removeprefix("GPU-")
    by_smi = {"amd.com/use-gpu-uuid": f"{serial[:2]}ff740f-0000-1000-80{serial[2:4]}-{serial[4:]}"}
    assert labels(cluster.place(pod("amd", amd=1, annotations=by_smi))) == ["amd:1"]


def test_numa_bind_keeps_a_pod_on_one_numa_node(cluster):
    ids = cluster.node("n", "dgx-h100")
    bound = {"nvidia.com/numa-bind": "true"}
    assert "can never fit (the devices must be on one NUMA" in cluster.refusal(
        pod("p", gpu=5, annotations=bound)
    )
    for at in (0, 1, 4, 5):
        cluster.place(pod(f"p{at}", gpu=1, annotations={"nvidia.com/use-gpuuuid": ids[at]}))
    assert "no room now" in cluster.refusal(pod("p", gpu=3, annotations=bound))
    assert len(cluster.place(pod("p", gpu=3))[1]) == 3


@pytest.mark.parametrize(
    ("node_policy", "device_policy", "nodes", "devices"),
    [
        ("binpack", "binpack", 1, 1),
        ("binpack", "", 1, 4),
        ("spread", "numa,binpack", 2, 2),
        ("binpack", "binpack,mutex", 1, 4),
    ],
)
def test_a_pod_can_choose_its_node_and_device_policies(
    cluster, node_policy, device_policy, nodes, devices
):
    cluster.node("a", "dgx-h100"), cluster.node("b", "dgx-h100")
    given = {
        "hami.io/node-scheduler-policy": node_policy,
        "hami.io/gpu-scheduler-policy": device_policy,
    }
    placed = [cluster.place(pod(f"p{at}", mem=1000, annotations=given)) for at in range(4)]
    assert len({node for node, _ in placed}) == nodes
    assert len({(node, grants[0].device_id) for node, grants in placed}) == devices


def test_all_of_the_compute_is_exclusive_unless_it_is_scaled(cluster):
    one = {"annotations": {"nvidia.com/use-gpuuuid": cluster.node("n")[2]}}
    cluster.place(pod("all", mem=1, cores=100, **one))
    assert "no compute free" in cluster.refusal(pod("none", mem=1, **one))
    cluster.node("n", compute_scaling=2.5, memory_scaling=2)
    assert cluster.place(pod("more", mem=40000, cores=100, **one))[1][0].memory_bytes == 40000 * MIB
    assert "50 percent compute free" in cluster.refusal(pod("third", mem=1, cores=60, **one))


def test_a_node_in_whole_card_mode_takes_no_share(cluster):
    cluster.node("n", mode="whole")
    assert "whole cards only" in cluster.refusal(pod("p", mem=1))
    assert cluster.place(pod("p", gpu=1))[1][0].whole


def test_a_pod_goes_where_its_init_container_can_run_too(cluster):
    cluster.node("n")
    for at in range(4):
        _, grants = cluster.place(pod(f"p{at}", inits=[init("i", mem=20000)], mem=4000))
        assert len({grant.device_id for grant in grants}) == 1


def test_a_mig_card_is_granted_by_instance(cluster):
    cluster.node("n", "a100-mig")
    (grant,) = cluster.place(pod("p", mem="12Gi"))[1]
    assert (grant.device_id[:4], grant.memory_bytes, grant.whole) == ("MIG-", 19968 * MIB, True)


def test_two_gpus_are_never_two_instances_of_one_card(cluster):
    cluster.node("n", "a100-mig")
    assert "a partition, not a card" in cluster.refusal(pod("p", gpu=2))


def test_a_choice_that_is_never_bound_runs_out(cluster, monkeypatch):
    cluster.node("n")
    assert (
        cluster.filter(pod("a", amd=2))["NodeNames"]
        == cluster.filter(pod("a", amd=2))["NodeNames"]
        == ["n"]
    )
    assert "no room now" in cluster.refusal(pod("b", amd=2))
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now + 5)
    assert "try again" in cluster.filter(pod("b", amd=2))["Error"]
    monkeypatch.setattr(time, "monotonic", lambda: now + 11)
    cluster.place(pod("b", amd=2))


def test_a_node_that_rejects_a_pod_is_avoided_for_a_while(cluster):
    cluster.node("n")
    cluster.place(first := pod("a", gpu=1))
    cluster.show(first, "n", phase="Failed", reason="UnexpectedAdmissionError")
    assert "try again" in cluster.filter(pod("b", gpu=1))["Error"]
    cluster.node("other")
    assert cluster.place(pod("b", gpu=1))[0] == "other"


@pytest.mark.parametrize(
    "damage",
    [
        lambda found: "[" * 100_000,
        lambda found: found | {"version": 2},
        lambda found: found | {"cards": found["cards"] * 2},
        lambda found: found | {"links": [[0, 99, None, None, None]]},
        lambda found: found | {"split_count": -1},
        lambda found: found | {"cards": [found["cards"][0] | {"memory_bytes": 1 << 70}]},
    ],
)
def test_a_damaged_node_is_the_only_one_affected(cluster, damage):
    cluster.node("bad"), cluster.node("good")
    cluster.place(pod("old", amd=2), ["bad"])
    sound = annotations.NodeDevices(
        version=1, cards=tuple(map(annotations.Card.of, BUILTIN_HOSTS["mixed"]().devices))
    )
    damaged = damage(json.loads(annotations.encode(sound)))
    cluster.node(
        "bad",
        given={annotations.DEVICES: damaged if isinstance(damaged, str) else json.dumps(damaged)},
    )
    assert "its annotation gpuyard.io/devices" in cluster.refusal(pod("p", gpu=1), ["bad"])
    assert cluster.place(pod("p", gpu=1))[0] == "good"
    cluster.node("bad")
    assert "in use by others" in cluster.refusal(pod("new", amd=1), ["bad"])


def test_a_pod_with_a_damaged_or_copied_grant_counts_as_its_node_reports(cluster):
    ids = cluster.node("n")
    copied = json.dumps(
        {"version": 1, "pod_uid": "other", "containers": {"main": {ids[3]: {"whole": True}}}}
    )
    cluster.show(pod("copy", amd=1, annotations={annotations.GRANT: copied}), "n")
    cluster.show(pod("damaged", amd=1, annotations={annotations.GRANT: "{"}), "n")
    held = {
        "version": 1,
        "holders": {"damaged": {"name": "x", "devices": {ids[4]: {"whole": True}}}},
    }
    cluster.node("n", given={annotations.HOLDERS: json.dumps(held)})
    assert labels(cluster.place(pod("p", amd=1))) == ["amd:0"]
    assert "in use" in cluster.refusal(pod("q", amd=1))


def test_a_holder_is_counted_once_and_until_its_node_lets_go(cluster):
    card = cluster.node("n")[2]
    one = {"annotations": {"nvidia.com/use-gpuuuid": card}}
    cluster.place(pod("a", mem=10000, **one))
    held = {"a": {"name": "a", "devices": {card: {"memory_bytes": 10000 * MIB}}}}
    published = {"version": 1, "holders": held, "outside_bytes": {card: GIB}}
    cluster.node("n", given={annotations.HOLDERS: json.dumps(published)})
    for _ in range(2):
        assert "11.7 GiB free" in cluster.refusal(pod("b", mem=20000, **one))
        cluster.state.release("a")
    cluster.node("n")
    cluster.place(pod("b", mem=20000, **one))


@pytest.mark.parametrize("events", ["publish end", "end publish", "publish end change"])
def test_a_pod_that_has_ended_leaves_room_though_its_node_still_names_it(cluster, events):
    cards = cluster.node("n")[3:]
    cluster.place(old := pod("old", amd=2))
    held = {"old": {"name": "old", "devices": {card: {"whole": True} for card in cards}}}
    for at, event in enumerate(events.split()):
        if event == "end":
            cluster.show(old, "n", phase="Succeeded")
        else:
            published = {"version": 1, "holders": held, "outside_bytes": {"other": at}}
            cluster.node("n", given={annotations.HOLDERS: json.dumps(published)})
    assert labels(cluster.place(pod("new", amd=2))) == ["amd:0", "amd:1"]


def test_pods_that_hami_placed_are_counted(cluster):
    cards = BUILTIN_HOSTS["mixed"]().devices
    register = json.dumps([{"id": "smi", "custominfo": {"pciBDF": cards[3].pci_address}}])
    ids = cluster.node("n", given={"hami.io/node-amd-register": register})
    written = {
        "hami.io/vgpu-devices-allocated": f"{ids[0]},NVIDIA,5000,0:;;"
        f"{ids[0]},NVIDIA,3000,30:{ids[1]},NVIDIA,3000,30:gone,NVIDIA,1,1:junk:;",
        "hami.io/amd-devices-allocated": ";smi,MI210,1000,26:n-AMDGPU-1,MI210,65520,0:;;",
    }
    written["hami.io/amd-cu-allocated"] = '{"smi": "0-25"}'
    theirs = pod(
        "theirs", container("a"), container("b"), inits=[init("i", mem=5000)], annotations=written
    )
    cluster.show(theirs, "n")
    uses = cluster.state.fleet.uses[0]
    found = [
        (uses[x].booked_bytes // MIB, uses[x].booked_compute_percent)
        for x in (ids[0], ids[1], ids[3])
    ]
    assert found == [(5000, 30), (3000, 30), (1000, 25)]
    assert uses[ids[4]].booked_whole
    assert cluster.place(pod("ours", amd_mem=1, amd_cores=25))[1][0].compute_units == "26-51"
    cluster.state.release("ours")
    cluster.show(theirs, "n", phase="Succeeded")
    assert cluster.state.fleet.uses[0] == {}


def test_hamis_mig_instances_are_counted(cluster):
    (card,) = cluster.node("n", "a100-mig")
    instance = BUILTIN_HOSTS["a100-mig"]().devices[0].partitions[1].id
    written = {
        "hami.io/vgpu-devices-allocated": f"{card},NVIDIA,19968,28:;",
        "hami.io/vgpu-mig-allocations": json.dumps([{"containerIndex": 0, "migUUID": instance}]),
    }
    cluster.show(pod("theirs", gpu=1, annotations=written), "n")
    assert list(cluster.state.fleet.uses[0]) == [instance]


def test_whole_nodes_in_place_of_names_and_many_refusals(cluster):
    for at in range(20):
        cluster.node(f"n{at}", "mixed" if at else "a100-mig")
    items = [{"metadata": {"name": name}} for name in ("unknown", "n3")]
    args = {
        "Pod": cluster.identified(pod("p", amd=2)),
        "Nodes": {"items": items},
        "NodeNames": None,
    }
    (item,) = cluster.extender.filter(decoded(args, FilterArgs))["Nodes"]["items"]
    assert json.loads(bytes(item)) == items[1]
    for at in range(18):
        cluster.place(pod(f"p{at}", amd=2))
    reply = cluster.filter(pod("late", amd=1), [*cluster.state.nodes, "unknown"])
    assert Counter(reply["FailedNodes"].values()) == {"gpuyard: no room now for 1 device": 19}
    assert list(reply["FailedAndUnresolvableNodes"]) == ["n0", "unknown"]


def test_the_tightest_quota_counts_a_pods_peak(cluster):
    cluster.node("n")
    for name, hard in (
        ("loose", {"limits.nvidia.com/gpumem": "1Ti"}),
        ("tight", {"limits.nvidia.com/gpumem": "10Gi"}),
    ):
        quota = {
            "metadata": {"name": name, "uid": name, "namespace": "team"},
            "spec": {"hard": hard},
        }
        cluster.state.quotas.set(decoded(quota, objects.Quota))
    cluster.place(pod("a", inits=[init("i", mem=6000), init("j", mem=5000)], gpu=2, mem=2000))
    assert "tight: limits.nvidia.com/gpumem needs 4241, with 6000 of 10240" in cluster.refusal(
        pod("b", mem=4241)
    )
    cluster.state.quotas.keep({"loose"})
    cluster.place(pod("b", mem=4241))


def test_a_renamed_resource_has_its_quota():
    cluster = Scheduling(vendors={"amd": VendorTerms(memory_resource="example.com/mib")})
    cluster.node("n")
    hard = {"limits.example.com/mib": "5000", "limits.amd.com/gpumem": "1"}
    quota = {"metadata": {"name": "q", "uid": "q", "namespace": "team"}, "spec": {"hard": hard}}
    cluster.state.quotas.set(decoded(quota, objects.Quota))
    cluster.place(pod("a", **{"example.com/mib": 3000}))
    refusal = cluster.refusal(pod("b", **{"example.com/mib": 3000}))
    assert "limits.example.com/mib needs 3000, with 3000 of 5000 used" in refusal


@pytest.mark.parametrize("seed", range(4))
def test_no_card_is_overbooked_and_a_restart_finds_the_same_state(seed):
    draw, live = random.Random(seed), {}
    first, second = Scheduling(), Scheduling()
    hosts = {"a": "mixed", "b": "a100-mig", "c": "pcie-pairs"}
    for name, host in hosts.items():
        first.node(name, host, split_count=3)

    def limits():
        vendor = draw.choice([("gpu", "mem", "cores"), ("amd", "amd_mem", "amd_cores")])
        amounts = (
            draw.choice([1, 1, 2]),
            draw.choice([0, 3000, 9000, 30000]),
            draw.choice([0, 10, 60]),
        )
        return dict(zip(vendor, amounts, strict=True))

    for at in range(250):
        if live and draw.random() < 0.3:
            first.state.release(live.pop(draw.choice(list(live)))["metadata"]["uid"])
        containers = (container(f"c{n}", **limits()) for n in range(draw.choice([1, 1, 2])))
        given = pod(f"p{at}", *containers, inits=[init("i", **limits())] * (at % 4 == 0))
        if first.filter(given)["NodeNames"]:
            first.place(given)
            live[at] = given
        for node in first.state.nodes.values():
            held = [(uid, g) for uid, each in node.pods.items() for g in at_peak(each.grants)]
            for key, slot in node.host.by_id.items():
                own = [(uid, g) for uid, g in held if g.device_id == key]
                assert sum(g.memory_bytes for _, g in own) <= slot.capacity_bytes
                assert sum(g.compute_percent or 0 for _, g in own) <= 100
                assert len({uid for uid, _ in own}) <= (1 if any(g.whole for _, g in own) else 3)
    assert len(live) > 5
    for given in live.values():
        second.show(given, given["spec"]["nodeName"])
    for name, host in hosts.items():
        second.node(name, host, split_count=3)
    assert (first.state.fleet.planes == second.state.fleet.planes).all()


def test_a_pod_that_was_refused_before_room_appeared_is_tried_again_once(monkeypatch):
    touched, clock = [], SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    api = SimpleNamespace(call=lambda method, path, *_, **__: touched.append(path))
    cluster = Scheduling(api)

    def look():
        clock.now += 2
        cluster.extender.controller.step()

    def after_a_quiet_while():
        touched.clear()
        for _ in range(3):
            look()
        return touched

    cluster.node("n", "dgx-h100")
    cluster.place(pod("holder", gpu=8))
    for name in ("late", "placed", "too-large"):
        cluster.refusal(pod(name, gpu=1))
    assert after_a_quiet_while() == []
    cluster.state.release("holder")
    look()
    assert touched == []
    # kube-scheduler comes back for two of them by itself.
    cluster.place(pod("placed", gpu=1))
    cluster.refusal(pod("too-large", gpu=8))
    assert after_a_quiet_while() == ["/api/v1/namespaces/team/pods/late/status"]
    assert after_a_quiet_while() == []
