"""A cluster's whole life with gpuyard, in one test, since every installation takes long.

It starts from the released chart on one node, while a vendor's plugin serves the other.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.cli import eventually
from tests.support.kube import HOST_FILE, HOSTS, ROOT, VALUES
from tests.support.lab_images import derive_image
from tests.support.pods import container, pod
from tests.upgrade.installation import RELEASE, export_release, has_release

SMALL = [card.id for card in HOSTS["node2"].devices]
MOVED = {"agent": VALUES["agent"] | {"nodeSelector": {"example.com/gpus": "gpuyard"}}}
REGISTER = "hami.io/node-nvidia-register"
# The release needs them, and today's image lacks them.
DROPPED_LIBRARIES = "lightkube", "lightkube-models", "h2", "hpack", "hyperframe"
DRY = {"params": {"dryRun": "All"}}


@pytest.fixture
def released_chart(installed, tmp_path):
    """The release's chart, and an image of its Python code with today's native libraries."""
    if not has_release():
        pytest.skip(f"the history lacks {RELEASE}")
    export_release(tmp_path, "src/gpuyard", "deploy/chart", "constraints.txt")
    shutil.copytree(ROOT / "src/gpuyard/_native", tmp_path / "src/gpuyard/_native")
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"
    where = "--constraint", tmp_path / "constraints.txt", "--target", tmp_path / "src"
    subprocess.run([*pip, *where, *DROPPED_LIBRARIES], check=True)
    derive_image(installed, list(HOSTS), "released", tmp_path / "src")
    # The release cannot read today's snapshots.
    words = sys.executable, "-m", "gpuyard", "--simulate", "mixed", "snapshot"
    snapshot = subprocess.check_output(words, env=os.environ | {"PYTHONPATH": f"{tmp_path}/src"})
    installed.uninstall()
    installed.on_node("node1", HOST_FILE).write_bytes(snapshot)
    yield tmp_path / "deploy/chart"
    installed.set_hardware("node1", HOSTS["node1"])


def edit_node(kube, name, **metadata):
    kube.patch(f"/api/v1/nodes/{name}", {"metadata": metadata}).raise_for_status()


def move(kube, name, value="gpuyard"):
    edit_node(kube, name, labels={"example.com/gpus": value})


def identities(kube, *names):
    statuses = (kube.running(name)["status"]["containerStatuses"] for name in names)
    return [(each["containerID"], each["restartCount"]) for own in statuses for each in own]


def marks_on(kube, name):
    node = kube.node(name)
    keys = (*node["metadata"]["labels"], *node["metadata"]["annotations"])
    # What a device plugin has registered stays for as long as the kubelet likes.
    listed = (
        x for x in node["status"]["capacity"] if "gpuyard" in x or "mem" in x.partition("/")[2]
    )
    return [
        key
        for key in (*keys, *listed)
        if any(x in key for x in ("gpu", "amd", "autoscaler")) and "example" not in key
    ]


def files_on(kube, name):
    folders = "/run/cdi", "/var/lib/kubelet/device-plugins"
    found = [x.name for folder in folders for x in kube.on_node(name, folder).glob("*gpuyard*")]
    state = (x.name for x in kube.on_node(name, "/var/lib/gpuyard").iterdir())
    return found + [each for each in state if each not in ("host.json", "root")]


def assert_nothing_is_left(kube):
    kinds = (
        "pods,jobs,leases,secrets,configmaps,serviceaccounts,services,roles,rolebindings,"
        "clusterroles,clusterrolebindings,mutatingwebhookconfigurations,runtimeclasses"
    )

    def left():
        names = kube.kubectl("get", kinds, "-n", "kube-system", "-o", "name").stdout.split()
        names = [name for name in names if "-test-" not in name]  # Other tests' own roles.
        return [name for name in names if "gpuyard" in name or "runtimeclass" in name]

    with suppress(AssertionError):  # The next line names what is left.
        eventually(lambda: not left())
    assert left() == []
    assert [(marks_on(kube, name), files_on(kube, name)) for name in HOSTS] == [([], [])] * 2


def check_pods_are_passed_on(kube):
    """node2 has the vendor's plugin, and then HAMi's annotation too."""
    kube.create(pod("spilled", gpu=2))  # node1 has one idle card.
    assert kube.running("spilled")["spec"]["nodeName"] == "node2"
    kube.delete("spilled")
    kube.create(pod("pinned", node="node2", gpu=1))
    assert kube.running("pinned")["spec"]["schedulerName"] == "default-scheduler"
    assert "NVIDIA_VISIBLE_DEVICES" not in kube.seen_by("pinned").env
    cards = [{"id": x, "count": 10, "devmem": 16384, "type": "T4", "health": True} for x in SMALL]
    edit_node(kube, "node2", annotations={REGISTER: json.dumps(cards)})
    try:
        named = pod("hamis", mem=100, spec={"schedulerName": "hami-scheduler"})
        eventually(
            lambda: kube.post(named, **DRY).json()["spec"]["schedulerName"] == "hami-scheduler"
        )
        kube.create(named)
        placed = {"metadata": {"annotations": {"hami.io/vgpu-devices-allocated": ";"}}}
        account = {"Impersonate-User": "system:serviceaccount:kube-system:hami-scheduler"}
        kube.kubectl(
            "-n",
            kube.namespace,
            "create",
            "rolebinding",
            "hami",
            "--clusterrole=edit",
            f"--user={account['Impersonate-User']}",
        )
        headers = account | {"Content-Type": "application/merge-patch+json"}
        eventually(
            lambda: (
                kube.http.patch(kube.path("pods", "hamis"), json=placed, headers=headers).is_success
            )
        )
        kube.delete("hamis")
    finally:
        edit_node(kube, "node2", annotations={REGISTER: None})
    exempt = kube.post(pod("exempt", gpu=1, labels={"example.com/exempt": ""}), **DRY)
    assert exempt.json()["spec"]["schedulerName"] == "default-scheduler"
    elsewhere = kube.http.post("/api/v1/namespaces/default/pods", json=pod("x", gpu=1), **DRY)
    assert elsewhere.json()["spec"]["schedulerName"] == "default-scheduler"


def check_the_autoscaler_sees_a_full_node(kube):
    """It divides the pods' requests by what the node lists, and tries pods against the rest."""

    def utilisation(resource):
        pods = kube.pods(fieldSelector="spec.nodeName=node2")
        asked = (
            c["resources"]["requests"].get(resource, "0")
            for x in pods
            for c in x["spec"]["containers"]
        )
        listed = kube.node("node2")["status"]["allocatable"][resource]
        return sum(int(x.replace("k", "000")) for x in asked) / int(listed.replace("k", "000"))

    eventually(lambda: utilisation("nvidia.com/gpu") == 1)
    assert utilisation("gpuyard.io/nvidia-milli") == 0.5  # The other pod is from before the move.
    node = kube.node("node2")
    assert node["status"]["allocatable"]["nvidia.com/gpumem"] == "32768"
    assert (
        node["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/scale-down-disabled"]
        == "true"
    )
    path, name = "/apis/scheduling.k8s.io/v1/priorityclasses", f"high-{kube.namespace}"
    kube.http.post(path, json={"metadata": {"name": name}, "value": 10}).raise_for_status()
    kube.create(pod("high", node="node2", mem=100, spec={"priorityClassName": name}))
    kube.running("high")
    # The victim has ended by now, but its object may not have gone yet.
    assert len(kube.pods(fieldSelector="spec.nodeName=node2,status.phase=Running")) == 2


def test_an_upgrade_a_move_node_by_node_and_an_uninstall(installed, released_chart, request):
    kube = installed
    kube.enter(f"test-{os.urandom(4).hex()}")
    move(kube, "node1")
    request.addfinalizer(kube.clear)
    other = kube.start(
        "node2", sys.executable, "-P", ROOT / "tests/support/other_plugin.py", *SMALL
    )
    request.addfinalizer(lambda: kube.end(other))

    kube.upgrade(VALUES | MOVED | {"image": VALUES["image"] | {"tag": "released"}}, released_chart)
    kube.until_served(["node1"])
    kube.create(
        pod("old", container(mem=1000, cores=10), container("b", gpu=1), container("c", amd=1))
    )
    before, held = identities(kube, "old"), eventually(lambda: kube.holders("node1"))

    exempt = {"matchExpressions": [{"key": "example.com/exempt", "operator": "DoesNotExist"}]}
    kube.upgrade(
        VALUES
        | MOVED
        | {
            "scheduler": {"kubeSchedulerImage": VALUES["scheduler"]["kubeSchedulerImage"]},
            "webhook": {
                "objectSelector": exempt,
                "namespaceSelector": {
                    "matchLabels": {"kubernetes.io/metadata.name": kube.namespace}
                },
            },
            "config": VALUES["config"] | {"autoscaler": {"full_after_seconds": 0.1}},
        }
    )
    eventually(lambda: kube.post(pod("x", gpu=1), **DRY).is_success)
    budget = "/apis/policy/v1/namespaces/kube-system/poddisruptionbudgets/gpuyard-scheduler"
    eventually(lambda: kube.get(budget)["status"]["disruptionsAllowed"] == 1)
    check_pods_are_passed_on(kube)
    kube.create(pod("new", node="node1", gpu=1), pod("late", node="node1", gpu=1))
    eventually(lambda: len(kube.holders("node1")) == 2)
    assert [x["devices"] for x in held.values()] == [
        kube.holders("node1")[uid]["devices"] for uid in held
    ]
    kube.why_pending("late", "")
    kube.delete("late")

    before += identities(kube, "pinned")
    kube.end(other)
    move(kube, "node2")
    kube.until_served()
    kube.create(pod("beside", node="node2", gpu=1))
    assert kube.seen_by("beside").ids == [max(SMALL)]  # The other plugin prefers the least.
    assert identities(kube, "old", "pinned") == before
    check_the_autoscaler_sees_a_full_node(kube)

    # A node can move back, and its pods run on.
    running = identities(kube, "high")
    move(kube, "node2", None)
    eventually(lambda: not marks_on(kube, "node2"))
    assert (identities(kube, "high"), bool(files_on(kube, "node2"))) == (running, True)
    move(kube, "node2")
    hard = {"hard": {"limits.nvidia.com/gpumem": "1k", "requests.nvidia.com/gpucores": "10"}}
    kube.create({"kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": hard})
    eventually(lambda: "gpuyard.io/used" in str(kube.get(kube.path("resourcequotas", "q"))))
    kube.clear()
    eventually(lambda: marks_on(kube, "node2"))
    kube.uninstall()
    assert "annotations" not in kube.get(kube.path("resourcequotas", "q"))["metadata"]
    assert_nothing_is_left(kube)
    for name in HOSTS:
        move(kube, name, None)
