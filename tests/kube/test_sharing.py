"""Pods on real kubelets, with the chart installed."""

import json
from concurrent.futures import ThreadPoolExecutor

from gpuyard.cluster.config import Config
from gpuyard.model.vendor_terms import VendorTerms
from tests.support.cli import eventually
from tests.support.engines import IMAGE
from tests.support.kube import HOSTS, ROOT, grant_of
from tests.support.pods import SHOW, STAY, container, init, pod, sidecar

MIB, GIB = 1 << 20, 1 << 30
SMALL = [card.id for card in HOSTS["node2"].devices]


def test_forty_mixed_pods_at_once_each_see_their_own(kube):
    shapes = [
        lambda name, at: pod(name, gpu=1, mem=1000 + at, cores=5),
        lambda name, at: pod(name, mem=f"{1024 + at}Mi"),
        lambda name, at: pod(name, gpu=2, percent=2 + at % 3),
        lambda name, at: pod(name, amd=1, amd_mem=2000 + at, amd_cores=10),
        lambda name, at: pod(name, container(mem=700 + at), container("b", mem=300 + at, cores=3)),
        lambda name, at: pod(name, inits=[init("warm", mem=1500 + at)], mem=500 + at),
        lambda name, at: pod(name, amd=2, amd_mem=900 + at, amd_cores=4),
        lambda name, at: pod(name, container(), inits=[init("only", mem=600 + at)]),
    ]
    kube.create(pod("whole", gpu=1, annotations={"nvidia.com/use-gputype": "t4"}))
    kube.running("whole")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(kube.create, (shapes[at % 8](f"p{at}", at) for at in range(39))))
    for at in range(39):
        kube.running(f"p{at}", 240)
    assert len(kube.assert_grants_hold()) == 40
    assert list(kube.seen_by("p0").limits.values()) == [(1000 * MIB, 5)]
    assert list(kube.seen_by("p9").memory_bytes.values()) == [1033 * MIB]
    assert kube.seen_by("p7").ids == []
    assert kube.events("UnexpectedAdmissionError") == kube.events("GpuNotGranted") == []
    listed = [each for node in HOSTS for each in kube.local(node).json("ps")]
    assert {each["backend"] for each in listed} == {"kubernetes"}
    assert len(listed) == 40


def test_the_other_vendors_shares_are_reserved_under_their_own_names(kube):
    rows = Config(vendors={"ascend": VendorTerms(resource="huawei.com/Ascend910")}).rows
    others = {name: row for name, row in rows.items() if not row.limiter}
    shares = [container(name, **{row.resources.memory: 20 << 10}) for name, row in others.items()]
    script = "echo /dev/davinci* $ASCEND_RT_VISIBLE_DEVICES shown; " + STAY
    whole = container("main", script, **{"huawei.com/Ascend910": 1})
    kube.create(pod("shares", *shares))
    granted = grant_of(kube.running("shares"))
    kube.create(pod("whole", whole))
    minor = 4 + int(*(key[-1] for key in grant_of(kube.running("whole"))["main"]))
    assert eventually(lambda: kube.log("whole")) == f"/dev/davinci{minor} 0 shown\n"
    for name in others:
        seen = kube.seen_by("shares", name)
        assert (seen.memory_bytes, seen.limits) == (dict.fromkeys(granted[name], 20 * GIB), {})
    kube.create(pod("late", **{"huawei.com/npumem": 13 << 10}))
    kube.why_pending("late", "12 GiB")
    (status,) = (each for each in kube.local("node1").json("ps") if each["name"] == "shares")
    assert {(each["isolation"], each["isolation_note"]) for each in status["grants"]} == {
        ("none", "gpuyard has no limiter for these devices")
    }


def test_an_allocation_past_the_limit_fails(kube, standins, cards):
    def client(api, **limits):
        mounts = [{"name": f"v{at}", "mountPath": str(p)} for at, p in enumerate((standins, cards))]
        fields = {
            "volumeMounts": mounts,
            "securityContext": {"runAsUser": 1234, "readOnlyRootFilesystem": True},
            # The pod's own variables raise nothing.
            "env": [
                {"name": "STANDIN_GPUS", "value": str(cards)},
                {"name": "GPUYARD_MEMORY_BYTES", "value": "99999999999"},
            ],
        }
        script = f"{standins}/{api}-client address fill plain 256; {SHOW}; {STAY}"
        return container(api, script, fields, **limits)

    volumes = [
        {"name": f"v{at}", "hostPath": {"path": str(p)}} for at, p in enumerate((standins, cards))
    ]
    clients = client("cuda", mem="1Gi"), client("hip", amd_mem=1024, amd_cores=50)
    kube.create(pod("w", *clients, spec={"volumes": volumes}))
    kube.running("w")
    kube.assert_grants_hold()
    # Blocks of 256 MiB, and then the code for out of memory. A context is charged 224 or 416 MiB.
    assert [kube.log("w", api).split("\n")[0] for api in ("cuda", "hip")] == ["3 2", "2 2"]


def test_a_pod_that_is_deleted_after_its_binding_holds_nobody_up(kube):
    first = pod("a", node="node2", gpu=2)
    first["spec"]["containers"][0]["image"] = "localhost/lab/absent"
    kube.create(first)
    eventually(lambda: kube.pod("a")["spec"].get("nodeName"))
    kube.create(pod("b", node="node2", gpu=2))
    kube.why_pending("b", "no room now for 2 devices (devices 0-1: in use by others)")
    kube.delete("a")
    kube.running("b")


def test_init_containers_run_one_after_another(kube):
    inits = [init(f"i{at}", mem=10240 - at) for at in range(3)]
    kube.create(*(pod(name, inits=inits, node="node2", mem=4096) for name in "ab"))
    for name in "ab":
        kube.running(name)
    kube.assert_grants_hold()
    assert list(kube.seen_by("a", "i2").limits.values()) == [(10238 * MIB, 0)]
    held = [each for pod in kube.holders("node2").values() for each in pod["devices"].values()]
    assert held == [{"memory_bytes": 10 * GIB}] * 2


def test_a_sidecar_is_charged_beside_what_follows_it(kube):
    on_one = {"annotations": {"nvidia.com/use-gpuuuid": SMALL[0]}}
    kube.create(
        pod("beside", inits=[sidecar("s", mem="8Gi"), init("i", mem="10Gi")], mem="1Gi", **on_one),
        pod("after", inits=[init("i", mem="10Gi"), sidecar("s", mem="8Gi")], mem="1Gi", **on_one),
    )
    kube.running("after")
    kube.assert_grants_hold()
    kube.delete("after")
    kube.why_pending("beside", "10 GiB of 1 device of container i (device 0: 8 GiB free")


def test_two_gpus_are_two_cards(kube):
    for at, card in enumerate([SMALL[0]] * 2 + [SMALL[1]] * 4):
        kube.create(pod(f"p{at}", mem=100, annotations={"nvidia.com/use-gpuuuid": card}))
    eventually(lambda: len(kube.holders("node2")) == 6)
    kube.create(pod("two", node="node2", gpu=2, mem=100))
    kube.why_pending("two", "device 1: all 4 of its shares are taken")
    kube.delete("p5")
    assert list(grant_of(kube.running("two"))["main"]) == SMALL


def test_a_size_is_read_as_one_and_waits_for_room(kube):
    kube.create(pod("full", node="node2", gpu=2, mem=16000))
    kube.running("full")
    kube.create(pod("w", node="node2", mem="16Gi"))
    limits = kube.pod("w")["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "16384"}
    kube.why_pending("w", "no room now for 16 GiB of 1 device (devices 0-1: 384 MiB free")
    refused = kube.post(pod("huge", mem="4Ei"))
    assert "spec.containers[0].resources.limits[nvidia.com/gpumem]" in refused.json()["message"]


def test_a_pod_without_a_grant_gets_whole_cards_beside_the_shares(kube):
    kube.create(pod("share", mem=100, annotations={"nvidia.com/use-gpuuuid": SMALL[0]}))
    kube.running("share")
    direct = {"spec": {"nodeName": "node2"}}
    kube.create(pod("plain", gpu=1, **direct), pod("amd", amd=1, spec={"nodeName": "node1"}))
    assert "gpuyard.io/grant" not in kube.running("plain")["metadata"].get("annotations", {})
    seen = kube.seen_by("plain")
    assert (seen.memory_bytes, seen.limits) == ({SMALL[1]: 16 * GIB}, {})
    seen = kube.seen_by("amd")
    assert (len(seen.ids), seen.env["HSA_CU_MASK"], "LD_AUDIT" in seen.env) == (1, "", False)
    eventually(lambda: len(kube.holders("node2")) == 2)
    kube.create(pod("late", mem=100, annotations={"nvidia.com/use-gpuuuid": SMALL[1]}))
    kube.why_pending("late", "device 1: in use by others")
    kube.create(pod("third", gpu=1, **direct))
    assert "no room for 1 device" in eventually(lambda: kube.events("GpuNotGranted", "third"))[0]
    kube.delete("late")
    kube.delete("plain")
    assert kube.seen_by("third").ids == SMALL[1:]


def test_nics_and_priority_and_a_strict_cap(kube):
    forced = {"env": [{"name": "GPU_CORE_UTILIZATION_POLICY", "value": "force"}]}
    asked = container(fields=forced, mem=100, cores=20, priority=0)
    kube.create(pod("w", asked, annotations={"gpuyard.io/nics": "true"}))
    assert kube.running("w")["spec"]["nodeName"] == "node2"
    seen = kube.seen_by("w")
    assert seen.env["NCCL_IB_HCA"] == f"=mlx5_{SMALL.index(seen.ids[0])}"
    assert "priority=1 strict=1" in kube.log("w")


def test_a_user_cannot_write_a_grant(kube):
    kube.create(
        pod("granted", mem=100), pod("plain"), pod("unbound", spec={"schedulerName": "none"})
    )
    forged = kube.running("granted")["metadata"]["annotations"]["gpuyard.io/grant"]
    for key in (
        "gpuyard.io/grant",
        "hami.io/vgpu-devices-allocated",
        "hami.io/amd-devices-allocated",
    ):
        change = {"metadata": {"annotations": {key: forged + " "}}}
        binding = {
            "metadata": {"name": "unbound", **change["metadata"]},
            "target": {"name": "node1"},
        }
        attempts = [
            kube.post(pod("new", annotations={key: forged})),
            *(
                kube.patch(kube.path("pods", name), change)
                for name in ("granted", "plain", "plain/status")
            ),
            kube.http.post(kube.path("pods", "unbound/binding"), json=binding),
            kube.http.post(kube.path("bindings"), json=binding),
        ]
        assert [f"may write the annotation {key}" in each.text for each in attempts] == [True] * 6
    assert (
        kube.patch(
            kube.path("pods", "granted"), {"metadata": {"annotations": {"gpuyard.io/grant": None}}}
        ).status_code
        == 403
    )
    assert kube.patch(
        kube.path("pods", "granted"), {"metadata": {"annotations": {"a": "b"}}}
    ).is_success

    copied = kube.post(
        pod(
            "copy",
            mem=200,
            annotations={"gpuyard.io/grant": forged, "hami.io/device-scoring-weights": "x"},
        )
    )
    assert "gpuyard.io/grant was removed" in copied.headers["warning"]
    assert "hami.io/device-scoring-weights is not honoured" in copied.headers["warning"]
    assert list(kube.seen_by("copy").memory_bytes.values()) == [200 * MIB]


def test_an_agent_may_write_to_its_own_node_alone(kube):
    def patch(node):
        change = '{"metadata": {"annotations": {"a": "b"}}}'
        headers = {
            "Content-Type": "application/merge-patch+json",
            "Impersonate-User": "system:serviceaccount:kube-system:gpuyard-agent",
            "Impersonate-Extra-authentication.kubernetes.io%2Fnode-name": "node1",
        }
        return kube.http.patch(
            f"/api/v1/nodes/{node}/status?dryRun=All", content=change, headers=headers
        )

    assert patch("node1").is_success
    assert "only write to its own node" in patch("node2").text


def test_a_quota_holds_at_admission_and_at_placement(kube):
    hard = {"limits.nvidia.com/gpumem": "30k", "limits.nvidia.com/gpucores": "150"}
    kube.create({"kind": "ResourceQuota", "metadata": {"name": "gpus"}, "spec": {"hard": hard}})
    dry = {"params": {"dryRun": "All"}}
    eventually(
        lambda: "needs 32000, with 0 of 30000" in kube.post(pod("x", gpu=2, mem=16000), **dry).text
    )
    # Only the L4 is small enough.
    kube.create(pod("first", node="node1", gpu=1))
    assert kube.seen_by("first").ids == [HOSTS["node1"].devices[2].id]
    kube.create(pod("second", node="node2", percent=50))
    kube.why_pending("second", "exceeded quota gpus: limits.nvidia.com/gpumem needs 8192")
    kube.delete("first")
    kube.running("second")
    # kube-scheduler does not watch quotas, and so must be reminded.
    kube.create(pod("third", node="node1", gpu=1))
    kube.why_pending("third", "exceeded quota gpus")
    kube.patch(
        kube.path("resourcequotas", "gpus"), {"spec": {"hard": dict.fromkeys(hard, "90k")}}
    ).raise_for_status()
    kube.running("third")


def test_the_examples_are_admitted_and_placed(kube):
    # Not the roles beside them, which would outlive the namespace. test_mirroring.py uses those.
    for path in (ROOT / "examples/kubernetes").glob("vllm-*.yaml"):
        kube.kubectl("apply", "-n", kube.namespace, "-f", path)
    eventually(lambda: sum("nodeName" in each["spec"] for each in kube.pods()) == 4)
    assert all(
        json.dumps(grant_of(each)).count('"compute_percent": 40') == 1 for each in kube.pods()
    )


def test_mig_instances_are_made_for_pods_and_destroyed_after_them(cli, kube):
    def has_layout():
        return "layout" in kube.published("node2", "devices")["cards"][0]

    mig = {"nvidia.com/vgpu-mode": "mig"}
    with kube.in_mig_mode() as instances:
        eventually(has_layout)
        kube.create(pod("small", mem=8000, annotations=mig))
        assert kube.seen_by("small").ids[0].startswith("MIG-")
        flags = "--on", "kubernetes", "--isolation", "hardware", "--gpu-memory", "30Gi", "--rm"
        shown = cli("run", *flags, "--image", IMAGE, "sh", "-c", "echo $GPUYARD_MEMORY_BYTES")
        assert shown.stdout == f"{40448 * MIB}\n"
        eventually(lambda: instances() == [("1g.10gb", 6)])
        kube.create(pod("large", mem=70000, annotations=mig))
        kube.why_pending("large", "no room now")
        kube.delete("small")
        assert list(kube.seen_by("large").memory_bytes.values()) == [81152 * MIB]
        kube.delete("large")
        eventually(lambda: not instances())
    eventually(lambda: not has_layout())
