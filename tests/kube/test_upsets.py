"""Crashes, restarts, rivals and faults. The last tests change the installation."""

import json
import shutil
import sys

from msgspec.structs import replace

from tests.support.cli import eventually
from tests.support.kube import HOSTS, ROOT, grant_of
from tests.support.pods import container, deployment, pod

SMALL = [card.id for card in HOSTS["node2"].devices]


def restarts(found):
    return sum(each["restartCount"] for each in found["status"]["containerStatuses"])


def ready(kube, name):
    return kube.get(kube.path("deployments", name))["status"].get("readyReplicas", 0)


def allocatable(kube, node):
    return int(kube.get(f"/api/v1/nodes/{node}")["status"]["allocatable"]["nvidia.com/gpu"])


def test_agent_extender_and_kubelet_are_killed_in_the_middle(kube):
    def kill_kubelet():
        pid = (kube.folder / "node1/pid/kubelet").read_text().strip()
        kube.lab("exec", "node1", "sh", "-c", f"kill -KILL {pid}")
        kube.lab("up", "kube", "2")

    def is_being_placed(name):
        # All must exist first. While the one webhook is down, each change of a ReplicaSet's pods
        # doubles its pause before it tries to make the others again, up to 1,000 s.
        found = kube.pods(labelSelector=f"app={name}")
        return len(found) == 6 and any(each["spec"].get("nodeName") for each in found)

    kube.create(pod("old", node="node1", gpu=2, mem=500), pod("old-amd", amd=1))
    for name in ("old", "old-amd"):
        kube.running(name)
    upsets = {
        "agent": lambda: kube.signal(kube.own_pod("agent", "node1"), "agent", "KILL"),
        "extender": lambda: kube.signal(kube.own_pod("scheduler"), "extender", "KILL"),
        "kubelet": kill_kubelet,
    }
    for at, (name, upset) in enumerate(upsets.items()):
        kube.create(deployment(pod(name, node="node1", mem=1000 + at, cores=5), 6))
        eventually(lambda name=name: is_being_placed(name))
        upset()
        eventually(lambda name=name: ready(kube, name) == 6, 180)
    kube.until_served()
    eventually(lambda: sum(each["status"]["phase"] == "Running" for each in kube.pods()) == 20)
    running = kube.assert_grants_hold()
    assert [restarts(each) for each in running] == [0] * 20
    eventually(
        lambda: kube.holders("node1").keys() == {each["metadata"]["uid"] for each in running}
    )


def test_a_lost_spec_and_share_are_made_again_when_the_container_restarts(kube):
    kube.create(pod("w", node="node2", mem=321))
    found = kube.running("w")
    (spec,) = kube.on_node("node2", "/run/cdi").glob("gpuyard-pod_*")
    spec.unlink()
    kube.lab("exec", "node2", "sh", "-c", "rm -r /var/lib/gpuyard/simulated/*/users/0/shares/*")
    kube.signal(found, "main", "KILL")
    eventually(
        lambda: (
            restarts(kube.pod("w"))
            and "running" in kube.pod("w")["status"]["containerStatuses"][0]["state"]
        )
    )
    kube.assert_grants_hold()
    kube.delete("w")
    eventually(lambda: not spec.exists())


def test_an_unreadable_checkpoint_falls_back_on_the_pod_resources_api(kube):
    """The image is missing until the checkpoint has been spoilt, which holds the start back."""
    late, image = pod("w", node="node2", mem=123), f"localhost/lab/{kube.namespace}:1"
    present = late["spec"]["containers"][0]["image"]
    late["spec"]["containers"][0]["image"] = image
    kube.create(late)
    eventually(lambda: kube.events("ErrImageNeverPull", "w"))
    kube.on_node("node2", "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").write_text(
        "{}"
    )
    kube.kubectl("-n", kube.namespace, "set", "image", "pod/w", f"main={present}")
    kube.running("w")
    kube.assert_grants_hold()
    assert kube.events("GpuNotGranted") == []


def test_a_second_plugin_is_reported_and_service_resumes_without_it(kube):
    def doctor_says():
        local = kube.local("node2")
        # So that it asks no engine.
        local.program.insert(-1, "GPUYARD_ENGINE=kubernetes")
        findings = json.loads(local("doctor", "--format", "json", status=None).stdout)["findings"]
        return {each["status"] for each in findings if each["check"] == "kubelet"}

    before = restarts(kube.own_pod("agent", "node2"))
    warned = len(kube.events("DevicePluginConflict", "node2", "default"))
    other = kube.start("node2", sys.executable, "-P", ROOT / "tests/support/other_plugin.py")
    try:
        eventually(lambda: "paused" in kube.published("node2", "devices"))
        kube.create(pod("w", node="node2", mem=100))
        kube.why_pending("w", "another device plugin has registered nvidia.com/gpu")
        assert "problem" in doctor_says()
    finally:
        kube.end(other)
    kube.running("w")
    kube.assert_grants_hold()
    (warning,) = kube.events("DevicePluginConflict", "node2", "default")[warned:]
    assert "GPU-foreign-0" in warning
    assert doctor_says() == {"ok"}
    assert "Remove it from this node" in warning
    assert restarts(kube.own_pod("agent", "node2")) == before


def test_a_pod_that_loses_its_card_to_a_local_job_is_placed_again(kube):
    agent, local = kube.own_pod("agent", "node2"), kube.local("node2")
    kube.create(pod("first", mem=100, annotations={"nvidia.com/use-gpuuuid": SMALL[0]}))
    kube.running("first")
    # Stopped, the agent cannot tell the extender of the job. Packing aims at the job's card.
    kube.signal(agent, "agent", "STOP")
    try:
        local("run", "-d", "--name", "job", "--device", "0", "--gpu-memory", "15Gi", "sleep", "600")
        placed = deployment(pod("w", node="node2", mem=2000), 1)
        placed["spec"]["template"]["metadata"]["annotations"] = {
            "hami.io/gpu-scheduler-policy": "binpack"
        }
        kube.create(placed)
        (lost,) = eventually(
            lambda: kube.pods(labelSelector="app=w", fieldSelector="spec.nodeName=node2")
        )
    finally:
        kube.signal(agent, "agent", "CONT")
    try:
        assert list(grant_of(lost)["main"]) == SMALL[:1]
        eventually(lambda: ready(kube, "w") == 1)
        assert "the rest held by" in kube.events("GpuNotGranted", lost["metadata"]["name"])[0]
        assert kube.events("Started", lost["metadata"]["name"]) == []
        (again,) = kube.pods(labelSelector="app=w", fieldSelector="status.phase=Running")
        assert kube.seen_by(again["metadata"]["name"]).ids == SMALL[1:]
        assert "in use by" in local("run", "--no-wait", "--device", "1", "true", status=75).stderr
    finally:
        local("rm", "-f", "job")


def test_a_node_that_cannot_prepare_containers_gets_no_more_pods(kube):
    (shares,) = kube.on_node("node2", "/var/lib/gpuyard").glob("simulated/*/users/0")
    shutil.rmtree(shares / "shares", ignore_errors=True)
    (shares / "shares").touch()
    try:
        kube.create(pod("first", node="node2", mem=100))
        eventually(lambda: "paused" in kube.published("node2", "devices"))
        kube.create(pod("second", node="node2", mem=100))
        kube.why_pending("second", "it cannot prepare containers")
    finally:
        (shares / "shares").unlink()
    kube.running("second")


def test_a_faulty_card_leaves_service_and_returns(kube):
    sound = HOSTS["node2"]
    faulty = replace(sound.devices[0], health="unhealthy", health_reason="2 uncorrected ECC errors")
    kube.set_hardware("node2", replace(sound, devices=(faulty, sound.devices[1])))
    try:
        eventually(lambda: kube.published("node2", "devices")["cards"][0].get("health_reason"))
        kube.create(pod("w", node="node2", gpu=2, mem=100))
        kube.why_pending("w", "device 0: unhealthy (2 uncorrected ECC errors)")
        eventually(lambda: allocatable(kube, "node2") == 4)
    finally:
        kube.set_hardware("node2", sound)
    kube.running("w")


def test_a_share_that_kube_scheduler_itself_refused_is_placed_when_the_cards_return(kube):
    """The extender never hears of it, and kube-scheduler takes the node's change for no help."""
    sound = HOSTS["node2"]
    faulty = (replace(card, health="unhealthy", health_reason="lost") for card in sound.devices)
    kube.set_hardware("node2", replace(sound, devices=tuple(faulty)))
    try:
        eventually(lambda: allocatable(kube, "node2") == 0)
        kube.create(pod("w", node="node2", mem=100))
        kube.why_pending("w", "Insufficient nvidia.com/gpu")
    finally:
        kube.set_hardware("node2", sound)
    kube.running("w", 120)


def test_a_cordon_and_a_damaged_annotation_cost_one_card_and_one_node(kube):
    def annotate(node, key, value):
        kube.patch(
            f"/api/v1/nodes/{node}", {"metadata": {"annotations": {key: value}}}
        ).raise_for_status()

    annotate("node2", "hami.io/device-cordon", SMALL[0])
    annotate("node1", "gpuyard.io/devices", "{")
    try:
        kube.create(pod("w", node="node2", gpu=2, mem=100))
        kube.why_pending("w", "cordoned by hami.io/device-cordon")
        seen = kube.scrape(kube.own_pod("agent", "node2"))
        assert (seen("device_cordoned"), seen("device_healthy")) == ([1, 0], [1, 1])
    finally:
        annotate("node2", "hami.io/device-cordon", None)
    kube.running("w")
    kube.create(pod("mended", node="node1", mem=100))
    kube.running("mended")


def test_a_pod_that_hami_placed_is_counted_and_booked(kube):
    """Bound as HAMi's scheduler would, and started by our agent."""
    cards = HOSTS["node1"].devices
    written = {
        "hami.io/amd-devices-allocated": "node1-AMDGPU-1,AMD_Instinct_MI210,65520,0:;",
    }
    kube.create(pod("theirs", amd=1, spec={"schedulerName": "elsewhere"}))
    binding = {"metadata": {"name": "theirs", "annotations": written}, "target": {"name": "node1"}}
    scheduler = {"Impersonate-User": "system:serviceaccount:kube-system:gpuyard-scheduler"}
    kube.http.post(
        kube.path("pods", "theirs/binding"), json=binding, headers=scheduler
    ).raise_for_status()
    kube.create(pod("ours", amd=2, amd_mem=100, amd_cores=5))
    assert kube.seen_by("theirs").ids == [cards[4].id]
    kube.why_pending("ours", "device amd:1: in use by others")


def test_a_second_scheduler_stands_by_and_takes_over_with_what_the_first_granted(kube):
    def scale(count):
        kube.kubectl(
            "-n", "kube-system", "scale", "deployment/gpuyard-scheduler", f"--replicas={count}"
        )
        eventually(lambda: [is_ready(each) for each in replicas()] == [True] * count, 90)

    def replicas():
        selector = "app.kubernetes.io/component=scheduler"
        return kube.get("/api/v1/namespaces/kube-system/pods", labelSelector=selector)["items"]

    def is_ready(found):
        return any(
            x["type"] == "Ready" and x["status"] == "True"
            for x in found["status"].get("conditions", ())
        )

    def bound_by(replica):
        return sum(kube.scrape(replica)("cluster_bindings_total", result="bound"))

    first = kube.own_pod("scheduler")
    try:
        scale(2)
        (second,) = (x for x in replicas() if x["metadata"]["uid"] != first["metadata"]["uid"])
        kube.create(pod("before", node="node2", mem=10000))
        kube.running("before")
        assert bound_by(second) == 0
        goes_first = {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}
        path = f"/api/v1/namespaces/kube-system/pods/{first['metadata']['name']}"
        kube.patch(path, {"metadata": goes_first}).raise_for_status()
    finally:
        scale(1)
    kube.create(pod("after", node="node2", mem=10000))
    kube.running("after")
    assert bound_by(second) == 1
    kube.assert_grants_hold()


def test_an_outage_and_then_whole_card_mode(kube):
    dry, local = {"params": {"dryRun": "All"}}, kube.local("node2")
    try:
        kube.kubectl("-n", "kube-system", "scale", "deployment/gpuyard-scheduler", "--replicas=0")
        eventually(lambda: "failed calling webhook" in kube.post(pod("gpu", gpu=1), **dry).text)
        kube.create(pod("during-outage"), pod("zero", gpu=0))
        every_card = container(fields={"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]})
        assert "failed calling webhook" in kube.post(pod("greedy", every_card), **dry).text

        kube.install(mode="whole", nodes={})
        eventually(lambda: allocatable(kube, "node1") == 3)
        local("run", "-d", "--name", "job", "--device", "0", "--gpu-memory", "1Gi", "sleep", "600")
        eventually(lambda: allocatable(kube, "node2") == 1)
        kube.create(pod("pair", node="node1", gpu=2), pod("one", node="node2", gpu=1))
        # The two of one model, and the card that the job has left.
        assert kube.seen_by("pair").ids == [card.id for card in HOSTS["node1"].devices[:2]]
        assert kube.seen_by("one").ids == SMALL[1:]
        checkpoint = kube.on_node(
            "node1", "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
        )
        (entry,) = json.loads(checkpoint.read_text())["Data"]["PodDeviceEntries"]
        assert entry["DeviceIDs"].keys() == {
            str(card.numa_node) for card in HOSTS["node1"].devices[:2]
        }
    finally:
        local("rm", "-f", "job", status=None)
        kube.is_changed = True
