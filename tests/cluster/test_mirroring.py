"""What a pod inherits in ways that the lab's cluster lacks: claims and runtime classes."""

import json
from types import SimpleNamespace

import pytest

from gpuyard import Container, Mount, Workload
from gpuyard.backends.kubernetes import contexts
from gpuyard.backends.kubernetes.mirror import PodMirror
from gpuyard.inputs.settings import Settings
from gpuyard.model.errors import InvalidField
from gpuyard.node.context import NodeContext

MODES = {"many": "ReadWriteMany", "node": "ReadWriteOnce", "mine": "ReadWriteOncePod"}


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    def make(*claims, namespace=None):
        container = {
            "name": "main",
            "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
            "volumeMounts": [{"name": x, "mountPath": f"/{x}", "subPath": "in"} for x in claims],
        }
        spec = {
            "nodeName": "n1",
            "runtimeClassName": "nvidia",
            "imagePullSecrets": [{"name": "pull"}],
            "containers": [container],
            "volumes": [{"name": x, "persistentVolumeClaim": {"claimName": x}} for x in claims],
        }
        objects = {name: {"spec": {"accessModes": [mode]}} for name, mode in MODES.items()}
        objects["p"] = {"metadata": {"namespace": "own"}, "spec": spec}
        api = SimpleNamespace(call=lambda _, path: json.dumps(objects[path.rpartition("/")[2]]))
        found = SimpleNamespace(namespace="own"), SimpleNamespace(api=api)
        monkeypatch.setattr(contexts, "current", lambda *_: found)
        return PodMirror(NodeContext(Settings(home=str(tmp_path), mirror_name="own/p")), namespace)

    return make


def mounting(*paths):
    mounts = [Mount(host_path=path, path="/given") for path in paths]
    return Workload(containers=[Container(image="a", mounts=mounts)])


def test_a_path_on_a_claim_becomes_that_claim_and_decides_the_node(mirror):
    workload, node = mirror("many", "mine").prepared(mounting("/many/a"))
    assert workload.main.mounts == (Mount(path="/given", engine_volume="many", subpath="in/a"),)
    assert (node, mirror("node").prepared(mounting())[1]) == (None, "n1")
    with pytest.raises(InvalidField, match="is on no mount"):
        mirror("mine").prepared(mounting("/mine/a"))


def test_a_claim_is_listed_once_and_the_runtime_adds_no_card(mirror):
    mounts = [{"name": "kept", "mountPath": "/given"}]
    plain, asking = {"volumeMounts": mounts}, {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
    volumes = [{"name": "kept", "persistentVolumeClaim": {"claimName": "many"}}]
    spec = {"containers": [plain, asking], "volumes": volumes}
    mirror("many", "mine").add_to({"spec": spec}, None)
    assert [each["name"] for each in spec["volumes"]] == ["mirror-many"]
    assert [each["name"] for each in plain["volumeMounts"]] == ["mirror-many"] * 2
    assert (spec["runtimeClassName"], spec["imagePullSecrets"]) == ("nvidia", [{"name": "pull"}])
    none = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert (none in plain["env"], none in asking["env"]) == (True, False)


def test_names_do_not_cross_namespaces(mirror):
    found = mirror("many", namespace="other")
    assert (found.env, found.mounts, found.pull_secrets) == ([], [], [])
