"""The agent as a DRA driver. These tests change the installation, and so come last."""

import pytest
from msgspec.structs import replace

from gpuyard.cluster.agent import wire
from tests.support.cli import eventually
from tests.support.engines import IMAGE
from tests.support.kube import HOSTS, ROOT, Seen
from tests.support.pod_shares import GREEDY, MODEST, assert_usage_is_kept, run_two_containers
from tests.support.pods import IMAGE as LIBC_IMAGE
from tests.support.pods import SHOW, STAY, container, pod

GIB = 1 << 30
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
SMALL = [card.id for card in HOSTS["node2"].devices]


def offered(kube, node):
    found = kube.get(SLICES, fieldSelector=f"spec.nodeName={node}")["items"]
    return [device for each in found for device in each["spec"]["devices"]]


@pytest.fixture(scope="module", autouse=True)
def in_dra_mode(installed):
    installed.install(mode="dra", nodes={})
    eventually(lambda: [len(offered(installed, node)) for node in HOSTS] == [19, 2])
    yield
    installed.uninstall()
    assert installed.get(SLICES)["items"] == []


def claim(name, card=SMALL[0], **capacity):
    selector = {"cel": {"expression": f'device.attributes["gpu.gpuyard.io"].id == "{card}"'}}
    exactly = {
        "deviceClassName": "gpu.gpuyard.io",
        "selectors": [selector],
        "capacity": {"requests": capacity},
    }
    spec = {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}
    return {"kind": "ResourceClaim", "metadata": {"name": name}, "spec": spec}


def using(name, main=None, **spec):
    main = main or container()
    main["resources"]["claims"] = [{"name": name}]
    return pod(
        name, main, spec={"resourceClaims": [{"name": name, "resourceClaimName": name}], **spec}
    )


def test_slices_have_the_facts_and_the_plugin_offers_nothing(kube):
    first, _, _, amd, other_amd = (each["attributes"] for each in offered(kube, "node1")[:5])
    assert {name: next(iter(value.values())) for name, value in first.items()} == {
        "id": HOSTS["node1"].devices[0].id,
        "card": HOSTS["node1"].devices[0].id,
        "vendor": "nvidia",
        "model": "NVIDIA L40S",
        "index": 0,
        "numaNode": 0,
        "resource.kubernetes.io/pcieRoot": "pci0000:15",
        "linkGroup": 0,
    }
    assert amd["linkGroup"] == other_amd["linkGroup"] == {"int": 3}
    assert offered(kube, "node2")[0]["capacity"]["memory"]["value"] == "16Gi"
    eventually(
        lambda: (
            kube.get("/api/v1/nodes/node2")["status"]["allocatable"].get("nvidia.com/gpu", "0")
            == "0"
        )
    )
    kube.http.delete(SLICES)
    eventually(lambda: len(offered(kube, "node2")) == 2)


def test_two_claims_share_a_card_each_with_its_own_limit(kube, standins, cards):
    paths = {"a": str(standins), "b": str(cards)}
    fields = {
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in paths.items()],
        "env": [{"name": "STANDIN_GPUS", "value": str(cards)}],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]
    script = f"{standins}/cuda-client address fill plain 256; {SHOW}; {STAY}"
    kube.create(
        claim("small", memory="1Gi", compute="30"), claim("large", memory="2Gi"), claim("whole")
    )
    for name in ("small", "large"):
        kube.create(using(name, container("main", script, fields), volumes=volumes))
    assert kube.seen_by("small").limits == {SMALL[0]: (GIB, 30)}
    assert kube.seen_by("large").limits == {SMALL[0]: (2 * GIB, 0)}
    assert [kube.log(name).split("\n")[0] for name in ("small", "large")] == ["3 2", "7 2"]
    assert len(kube.local("node2").json("ps")) == 2
    kube.create(using("whole"))
    kube.why_pending("whole", "cannot allocate all claims")
    kube.delete("small"), kube.delete("large")
    seen = kube.seen_by("whole")
    assert (seen.memory_bytes, seen.limits, seen.minors) == ({SMALL[0]: 16 * GIB}, {}, {0})


def test_what_a_reboot_lost_is_rebuilt_and_one_bad_claim_stops_no_other(kube):
    def call(method, reply, *claims):
        path = kube.on_node("node2", "/var/lib/kubelet/plugins_registry/gpu.gpuyard.io.sock")
        name = f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}"
        answers = wire.call(str(path), name, wire.message("Claims", claims=claims), reply, 30)
        return [each.answer.error for each in answers.claims]

    def lose_files():
        kube.lab(
            "exec", "node2", "sh", "-c", "rm -r /run/cdi/* /var/lib/gpuyard/*/*/users/0/shares/*"
        )

    kube.create(claim("w", memory="3Gi"), using("w"))
    found = kube.running("w")
    good = {
        "namespace": kube.namespace,
        "name": "w",
        "uid": kube.get(kube.path("resourceclaims", "w"))["metadata"]["uid"],
    }
    bad = good | {"name": "gone", "uid": "no-such"}
    lose_files()
    errors = call("NodePrepareResources", "PreparedClaims", bad, good, good)
    assert ("there is no claim" in errors[0], errors[1:]) == (True, ["", ""])
    assert len(list(kube.on_node("node2", "/run/cdi").iterdir())) == len(kube.holders("node2")) == 1
    assert call("NodeUnprepareResources", "UnpreparedClaims", bad) == [""]

    # The kubelet asks again only for a new sandbox, so here the agent must notice by itself.
    kube.lab("stop", "node2", "kubelet")
    kube.signal(kube.own_pod("agent", "node2"), "agent", "KILL")
    kube.signal(found, "main", "KILL")
    lose_files()
    kube.lab("up", "kube", "2")
    eventually(
        lambda: (
            (x := kube.pod("w")["status"]["containerStatuses"][0])["restartCount"] and x["ready"]
        ),
        180,
    )
    assert kube.seen_by("w").limits == {SMALL[0]: (3 * GIB, 0)}
    eventually(lambda: len(offered(kube, "node2")) == 2)


def test_a_faulty_card_and_a_local_jobs_card_are_withdrawn(kube):
    def health():
        (status,) = kube.pod("w")["status"]["containerStatuses"]
        return [
            x["health"]
            for y in status.get("allocatedResourcesStatus", ())
            for x in y.get("resources", ())
        ]

    sound, local = HOSTS["node2"], kube.local("node2")
    kube.create(claim("w"), using("w"))
    kube.running("w")
    try:
        kube.set_hardware(
            "node2",
            replace(
                sound, devices=(replace(sound.devices[0], health="unhealthy"), sound.devices[1])
            ),
        )
        eventually(lambda: len(offered(kube, "node2")) == 1)
        eventually(lambda: health() == ["Unhealthy"], 90)
        local("run", "-d", "--name", "job", "--device", "1", "sleep", "600")
        eventually(lambda: not offered(kube, "node2"))
    finally:
        kube.set_hardware("node2", sound)
        local("rm", "-f", "job", status=None)
    eventually(lambda: len(offered(kube, "node2")) == 2)


def test_run_finds_dra_by_itself(cli, kube):
    eventually(
        lambda: (
            kube.get("/api/v1/nodes/node1")["status"]["allocatable"].get("nvidia.com/gpu", "0")
            == "0"
        )
    )
    run = "run", "--on", "kubernetes", "--image", IMAGE
    assert (
        "differ in size" in cli(*run, "--vendor", "nvidia", "--gpu-compute", "25", status=2).stderr
    )
    flags = "-d", "--name", "w", "--gpus", "2", "--model", "t4", "--gpu-compute", "25"
    cli(*run, *flags, "sh", "-c", f"{SHOW}; {STAY}")
    assert kube.seen_by("w").limits == dict.fromkeys(SMALL, (4 * GIB, 25))
    (status,) = cli.json("ps")
    assert [(g["device_id"], g["memory_bytes"]) for g in status["grants"]] == [
        (x, 4 * GIB) for x in SMALL
    ]
    cli("rm", "-f", "w")
    whole = cli(*run, "--rm", "--vendor", "amd", "--gpus", "all", "--no-wait", "sh", "-c", SHOW)
    assert len(Seen(whole.stdout).ids) == 2
    eventually(lambda: not kube.leftovers())


def test_each_task_of_an_array_gets_a_claim_of_its_own(cli, kube):
    run = "run", "--on", "kubernetes", "--image", IMAGE, "--gpu-memory", "1Gi", "--name", "sweep"
    assert "only the webhook" in cli(*run, "--array", "1-2", "true", status=2).stderr
    cli(*run, "--array", "0-1", "sh", "-c", "echo $GPUYARD_TASK_ID $GPUYARD_MEMORY_BYTES")
    assert cli("logs", "sweep").stdout.splitlines()[1::2] == [f"0 {GIB}", f"1 {GIB}"]
    cli("rm", "sweep")


def test_a_pods_claims_have_one_gate_and_their_use_outlasts_them(cli, kube, standins, cards):
    scripts = (f"stat -c %i /.gpuyard/gate; {each}" for each in (MODEST, GREEDY))
    run_two_containers(cli, standins, cards, scripts)
    assert len({int(kube.log("w", name).split()[0]) for name in ("first", "second")}) == 1
    assert_usage_is_kept(cli)


def test_claims_draw_on_a_cards_counters_and_a_lost_instance_is_made_again(cli, kube):
    with kube.in_mig_mode() as instances:
        eventually(lambda: len(offered(kube, "node2")) == 19)
        run = "run", "-d", "--on", "kubernetes", "--image", IMAGE, "--isolation", "hardware"
        run += "--cluster-devices", "dra"
        for name, size in (("a", "8Gi"), ("b", "30Gi"), ("c", "30Gi")):
            cli(*run, "--name", name, "--gpu-memory", size, "sh", "-c", f"{SHOW}; {STAY}")
            assert name == "c" or kube.seen_by(name).ids[0].startswith("MIG-")
        kube.why_pending("c", "cannot allocate all claims")
        assert instances() == [("1g.10gb", 6), ("3g.40gb", 0)]
        assert cli.json("get", "b")["grants"][0]["isolation"] == "hardware"
        kube.lab("exec", "node2", "sh", "-c", "rm /run/cdi/* /var/lib/gpuyard/*/*/*/instances.json")
        eventually(
            lambda: len(instances()) == len(list(kube.on_node("node2", "/run/cdi").iterdir())) == 2
        )
        cli("rm", "-f", "c", "a", "b")
        eventually(lambda: not instances())
    eventually(lambda: len(offered(kube, "node2")) == 2)


def test_the_example(kube):
    text = (ROOT / "examples/dra.yaml").read_text().replace("debian:stable-slim", LIBC_IMAGE)
    kube.kubectl(
        "apply", "-n", kube.namespace, "-f", "-", input=text.replace("printenv,", "sh, -c, env,")
    )
    eventually(lambda: f"GPUYARD_MEMORY_BYTES={8 * GIB}" in kube.log("share"))
