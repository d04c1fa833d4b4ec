"""MIG instances on demand, in the extender and the agent."""

import json
import shutil

import pytest

from gpuyard.backends.kubernetes import annotations
from gpuyard.backends.kubernetes.claims import Claim
from gpuyard.backends.kubernetes.device_requests import ask
from gpuyard.backends.kubernetes.naming import DRA_DRIVER, dra_device_id, dra_device_name
from gpuyard.backends.kubernetes.node_discovery import NodeDiscovery
from gpuyard.clients.kube import objects
from gpuyard.cluster.agent import node_annotations, slices
from gpuyard.cluster.agent.agent import Agent
from gpuyard.cluster.agent.claims import Claims
from gpuyard.cluster.agent.kubelet import CDI_KIND, Assignment, Folders
from gpuyard.cluster.config import Config
from gpuyard.hardware.partition_makers import maker_for
from gpuyard.hardware.vendors import VENDORS
from gpuyard.inputs.settings import Settings
from gpuyard.model.devices import Place
from gpuyard.model.errors import ClusterError, GpuyardError
from gpuyard.model.requests import Gpus
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from tests.cluster.conftest import decoded
from tests.support.pods import pod

MIG = {"nvidia.com/vgpu-mode": "mig"}


class Node:
    """An agent on one empty A100, which is told of pods and claims directly."""

    def __init__(self, folder):
        settings = Settings(
            home=str(folder / "state"), simulate="a100-mig-empty", partition_devices=("0",)
        )
        self.ctx, self.cdi, self.claims = NodeContext(settings), folder / "cdi", {}
        self.folders = Folders(
            host_root="",
            kubelet_root=str(folder),
            plugin_folder=str(folder),
            cdi_folder=str(self.cdi),
        )
        self.agent = Agent(self, self.ctx, Config(), "n", self.folders)
        self.card_id = self.agent.hardware.look().devices[0].id

    def get(self, path, kind):
        return decoded(self.claims[path.rpartition("/")[2]], Claim)

    def instances(self):
        (card,) = self.agent.hardware.look().devices
        return sorted((x.place.profile, x.place.start) for x in card.layout.instances)

    def devices_given(self):
        texts = "".join(path.read_text() for path in self.cdi.iterdir())
        return {
            x.id for x in self.ctx.inventory().walk() if f"CUDA_VISIBLE_DEVICES={x.id}" in texts
        }

    def start(self, given):
        self.agent.pods.changed(found := decoded(given))
        uid = found.metadata.uid
        own = [Assignment(uid, "main", "nvidia.com/gpu", frozenset("x"), f"{CDI_KIND}=g{uid}")]
        self.agent.pods.prepare(self.agent.scene(), own, own)

    def reboot(self):
        shutil.rmtree(self.cdi)
        for path in self.cdi.parent.glob("state/*/*/ledger/[ip]*/*"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_id": "earlier"}))
        next(self.cdi.parent.glob("state/*/*/ledger/instances.json")).unlink()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def places(placed):
    return [(grant.place.profile, grant.place.start) for grant in placed[1]]


def test_the_extender_plans_by_the_rules_of_one_host(cluster, node):
    cluster.node("plain", "dgx-h100")
    cluster.node("cut", node.ctx.inventory())
    small = pod("a", mem=8000, annotations=MIG)
    assert places(cluster.place(small)) == [("1g.10gb", 6)]
    assert places(cluster.place(pod("b", gpu=2, annotations=MIG))) == [
        ("1g.10gb", 5),
        ("1g.10gb", 4),
    ]
    assert "no room now" in cluster.refusal(pod("c", percent=100, annotations=MIG), ["cut"])
    assert "never" in cluster.refusal(pod("c", mem=80900, annotations=MIG), ["cut"])
    assert "not partitioned" in cluster.refusal(pod("c", mem=1, annotations=MIG), ["plain"])
    core = pod("c", mem=8000, annotations={"nvidia.com/vgpu-mode": "hami-core"})
    assert "never" in cluster.refusal(core, ["cut"])
    assert cluster.place(pod("share", mem=8000))[0] == "plain"
    assert places(cluster.place(pod("d", percent=50), ["cut"])) == [("3g.40gb", 0)]
    cluster.show(small, "cut", phase="Succeeded")
    assert places(cluster.place(pod("e", mem=15000, annotations=MIG))) == [("1g.20gb", 6)]


def test_the_agent_makes_what_was_planned_again_after_a_reboot_and_destroys_it(cluster, node):
    cluster.node("n", node.ctx.inventory())
    cluster.place(given := pod("a", mem=30000, annotations=MIG))
    node.start(given)
    before = node.devices_given()
    node.reboot()
    node.start(given)
    assert (node.instances(), len(before), node.devices_given()) == ([("3g.40gb", 4)], 1, before)

    # Another scheduler knows of it only from the node, as it would of a local job.
    host, entries = node.agent.scene().host, node.ctx.ledger.read().bookings()
    text = node_annotations.holders_text(host, entries, observe(host, entries).uses)
    assert "outside" not in text
    other = type(cluster)()
    other.node("n", host.inventory, {annotations.HOLDERS: text})
    assert "no room now" in other.refusal(pod("b", mem=70000, annotations=MIG))
    assert places(other.place(pod("b", mem=30000, annotations=MIG))) == [("3g.40gb", 0)]

    node.agent.pods.changed(decoded(given | {"status": {"phase": "Succeeded"}}))
    node.agent.pods.reconcile(node.agent.scene())
    assert node.instances() == []


def test_a_pod_without_a_grant_gets_all_of_the_card(node, cluster):
    node.start(cluster.identified(pod("p", gpu=1)))
    assert node.instances() == [("7g.80gb", 0)]


def test_a_lost_instance_is_made_again_and_a_hopeless_claim_stops_no_other(node, cluster):
    claims = Claims(node, node.ctx, "n", node.folders, node.agent.pods)
    node.agent.pods.changed(decoded(cluster.identified(pod("p"))))
    for name, start in (("good", 4), ("hopeless", 0)):
        device = dra_device_name(f"{node.card_id}-3g.40gb-at-{start}")
        result = {"request": "gpu", "driver": DRA_DRIVER, "pool": "n", "device": device}
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"uid": "p"}]}
        node.claims[name] = {"metadata": {"name": name, "uid": name}, "status": status}
        assert claims.prepare(node.agent.scene(), "team", name, name)[0]["device_name"] == device
    assert dra_device_id(device) == f"{node.card_id}-3g.40gb-at-0"
    node.reboot()
    maker_for(node.ctx.settings).make_instance(
        node.card_id, Place(profile="3g.40gb", start=0, size=4)
    )
    claims.prepare(node.agent.scene(), "team", "good", "good")
    with pytest.raises(GpuyardError, match="another instance is in its place"):
        claims.prepare(node.agent.scene(), "team", "hopeless", "hopeless")
    assert (len(node.devices_given()), node.agent.pods.fault) == (1, "")
    claims.unprepare("good"), claims.unprepare("hopeless")
    assert node.instances() == [("3g.40gb", 0)]


class SliceServer:
    """Treats shared counters as Kubernetes does with the gate off, on in 1.34, and on in 1.35."""

    def __init__(self, kind):
        self.kind, self.specs = kind, []

    def list_into(self, *arguments):
        pass

    def call(self, method, path, body, query):
        spec = body["spec"]
        if self.kind == "1.35" and {"sharedCounters", "devices"} <= spec.keys():
            raise ClusterError("only one of them is allowed", status=422)
        return json.dumps({} if self.kind == "off" else body).encode()

    def create(self, path, body, kind):
        self.call("POST", path, body, {})
        self.specs.append(body["spec"])
        return objects.Object()


@pytest.mark.parametrize(("kind", "sizes"), [("off", [7]), ("1.34", [18]), ("1.35", [0, 18])])
def test_slices_have_counters_where_the_cluster_keeps_them(node, kind, sizes):
    server = SliceServer(kind)
    slices.publish(server, objects.Object(), slices.devices_of(node.agent.scene().host, ()))
    assert [len(spec.get("devices", ())) for spec in server.specs] == sizes
    assert {spec["pool"]["resourceSliceCount"] for spec in server.specs} == {len(sizes)}
    last = server.specs[-1]["devices"][-1]
    if kind == "off":
        assert (last["name"].endswith("1g-10gb-at-0"), "consumesCounters" in last) == (True, False)
    else:
        (counters,) = server.specs[0]["sharedCounters"]
        assert len(counters["counters"]) == 8
        assert last["consumesCounters"] == [
            {"counterSet": counters["name"], "counters": counters["counters"]}
        ]


def test_run_asks_a_vendors_plugin_for_a_slice_and_never_for_a_card():
    def asked(allocatable, **fields):
        discovery = NodeDiscovery(None, None, {}, is_needed=True)
        discovery.nodes = [decoded({"status": {"allocatable": allocatable}}, objects.Node)]
        discovery.slices, discovery.has_runtime_class = [], lambda name: False
        return ask(Gpus(isolation="hardware", **fields), "auto", discovery, VENDORS).limits

    offered = {"nvidia.com/gpu": 1, "nvidia.com/mig-3g.40gb": 1, "nvidia.com/mig-1g.10gb": 1}
    assert asked(offered) == {"nvidia.com/mig-1g.10gb": "1"}
    assert asked(offered, memory="20Gi") == {"nvidia.com/mig-3g.40gb": "1"}
    with pytest.raises(GpuyardError, match="isolation: the cluster's device plugin cannot"):
        asked({"nvidia.com/gpu": 1})
