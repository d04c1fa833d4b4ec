import json
import socket

import msgspec
import pytest

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.cluster.agent.node_annotations import devices_text
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler.extender import Extender, FilterArgs
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS


def decoded(given, kind=objects.Pod):
    return msgspec.json.decode(json.dumps(given), type=kind)


class Scheduling:
    """The extender, told of pods and nodes directly."""

    def __init__(self, api=None, **config):
        self.extender = Extender(api, Config(**config))
        self.extender.is_ready, self.state = True, self.extender.state

    def node(self, name, host="mixed", given=(), **terms):
        inventory = BUILTIN_HOSTS[host]() if isinstance(host, str) else host
        text = devices_text(inventory, Config(**terms).for_node(name), {})
        found = {
            "metadata": {
                "name": name,
                "uid": name,
                "annotations": {annotations.DEVICES: text, **dict(given)},
            },
            "status": {"allocatable": {"cpu": "64", "memory": "512Gi", "pods": "110"}},
        }
        self.state.node_changed(decoded(found, objects.Node))
        return [card.id for card in inventory.devices]

    def identified(self, pod):
        pod["metadata"] |= {"uid": pod["metadata"]["name"], "namespace": "team"}
        return pod

    def filter(self, pod, names=None):
        args = {
            "Pod": self.identified(pod),
            "NodeNames": names or list(self.state.nodes),
            "Nodes": None,
        }
        return self.extender.filter(decoded(args, FilterArgs))

    def place(self, pod, names=None):
        """Gives its node and grants, once the watch has shown it there."""
        reply = self.filter(pod, names)
        assert reply["NodeNames"], reply
        (node,), uid = reply["NodeNames"], pod["metadata"]["uid"]
        grants = self.state.residents[uid].grants
        pod["metadata"]["annotations"][annotations.GRANT] = annotations.encode_grants(uid, grants)
        self.show(pod, node)
        return node, grants

    def show(self, pod, node, **status):
        pod["spec"]["nodeName"] = node
        self.state.pod_changed(decoded(self.identified(pod) | {"status": status}))

    def refusal(self, pod, names=None):
        reply = self.filter(pod, names)
        assert reply["NodeNames"] == []
        return " ".join((reply["FailedNodes"] | reply["FailedAndUnresolvableNodes"]).values())


@pytest.fixture
def cluster():
    return Scheduling()


@pytest.fixture
def no_cluster(bare_cli, tmp_path):
    """A kubeconfig for a port of this test's own, on which nothing answers."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        bare_cli.env |= {
            "KUBECONFIG": str(tmp_path / "kubeconfig"),
            "NO_PROXY": "*",
            "no_proxy": "*",
        }
        yield bare_cli


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def plane(monkeypatch):
    """A control plane in miniature, with no nodes yet."""
    from tests.cluster.control_plane import ControlPlane

    return ControlPlane(monkeypatch)
