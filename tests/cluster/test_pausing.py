"""When the agent tells the extender to send its node no pods."""

import json

import pytest

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.cluster.agent import kubelet
from gpuyard.cluster.agent.agent import Agent
from gpuyard.cluster.agent.plugin import Plugin
from gpuyard.cluster.config import Config
from gpuyard.inputs.settings import Settings
from gpuyard.node.context import NodeContext


class Node:
    """An agent whose plugin is registered, and whose thread never gets to register again."""

    def __init__(self, folder, monkeypatch):
        self._monkeypatch, self.registrations = monkeypatch, []
        monkeypatch.setattr("gpuyard.cluster.agent.agent.in_background", lambda work: None)
        monkeypatch.setattr(Plugin, "register_again", lambda _: self.registrations.append(None))
        ctx = NodeContext(Settings(home=str(folder / "state"), simulate="pcie-pairs"))
        paths = dict.fromkeys(("kubelet_root", "plugin_folder", "cdi_folder"), str(folder))
        self.agent = Agent(self, ctx, Config(), "n", kubelet.Folders(host_root="", **paths))
        self.agent.look()
        self.agent.node_changed(objects.Node())
        self.agent.pods.listed(set())
        self.agent.reconcile()
        self.plugin = self.agent.plugins["nvidia.com/gpu"]
        self.agent.plugins = {"nvidia.com/gpu": self.plugin}
        self.plugin.lost_at, self.own_ids = None, {name for name, _, _ in self.plugin.offers}

    def call(self, method, path, body, content_type):
        self.devices = json.loads(body["metadata"]["annotations"][annotations.DEVICES])

    def pause_when_the_kubelet_lists(self, ids):
        self._monkeypatch.setattr(kubelet, "allocatable", lambda _: {"nvidia.com/gpu": ids})
        self.agent.check_kubelet()
        self.agent.publish()
        return self.devices.get("paused", {}).get("nvidia", "")


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


def test_after_a_second_plugin_service_resumes_only_once_the_kubelet_lists_our_ids(node):
    assert node.pause_when_the_kubelet_lists(node.own_ids) == ""
    assert "another device plugin" in node.pause_when_the_kubelet_lists({"GPU-foreign"})
    assert "lists no nvidia.com/gpu" in node.pause_when_the_kubelet_lists(set())
    assert node.pause_when_the_kubelet_lists(node.own_ids) == ""
    assert len(node.registrations) == 1


def test_ids_that_vanish_pause_the_node_at_once_and_are_registered_if_they_stay_away(node):
    for registrations in range(2):
        assert "lists no nvidia.com/gpu" in node.pause_when_the_kubelet_lists(set())
        assert len(node.registrations) == registrations


def test_with_no_healthy_card_no_ids_are_awaited(node):
    node.pause_when_the_kubelet_lists(set())
    node.plugin.offer([(name, False, None) for name in node.own_ids])
    assert (node.pause_when_the_kubelet_lists(set()), node.registrations) == ("", [])
