"""What a card cannot give holds on a cluster too, and a privileged pod stays on its cards."""

import os
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.events import Events
from gpuyard.cluster.agent.kubelet import Folders
from gpuyard.cluster.agent.pods import Pods, Scene
from gpuyard.cluster.config import Config
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.settings import load_settings
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.devices import Inventory, Process, Reading
from gpuyard.model.requests import Request
from gpuyard.node.context import NodeContext
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host
from gpuyard.system.procfs import ProcessId
from tests.cluster.conftest import Scheduling, decoded
from tests.support.pods import pod

FIRST, SECOND, *_ = BUILTIN_HOSTS["dgx-h100"]().devices


def test_the_scheduler_books_no_reserved_memory():
    cluster, card = Scheduling(), replace(FIRST, memory_bytes=24 << 30, reserved_bytes=1 << 30)
    cluster.node("n", Inventory(devices=(card,)))
    cluster.place(pod("a", mem="12Gi"))
    assert "11 GiB free" in cluster.refusal(pod("b", mem="12Gi"))


def test_the_scheduler_puts_one_pod_on_a_card_in_exclusive_process_mode():
    cluster = Scheduling()
    cluster.node("n", Inventory(devices=(replace(FIRST, compute_mode="exclusive_process"),)))
    cluster.place(pod("a", mem="1Gi"))
    assert "exclusive-process mode" in cluster.refusal(pod("b", mem="1Gi"))


@pytest.mark.parametrize("is_held", [True, False], ids=["another's card", "a free card"])
def test_a_pod_is_evicted_from_anothers_card_at_the_second_look(monkeypatch, is_held):
    listed = (Process(pid=os.getpid(), memory_bytes=9 << 30, name="python"),)
    first = replace(FIRST, reading=Reading(memory_used_bytes=9 << 30, processes=listed))
    host = Host(Inventory(devices=(first, SECOND)))

    def entry(uid, card, main=None):
        grants = place(host, {}, Request(device_ids=(card.id,)))
        holder = Holder(lifeline="agent", pods_folder="/pods", main=main)
        return Entry(
            id=uid, name=uid, owner_uid=0, arrived_at=0, requests=(), holder=holder, grants=grants
        )

    entries = [entry("stray-uid", SECOND, ProcessId.of(os.getpid()))]
    entries += [entry("owner-uid", first)] * is_held
    stray = pod("stray", gpu=1)
    stray["metadata"] |= {"uid": "stray-uid", "namespace": "team"}
    sent = []
    api = SimpleNamespace(
        warn=lambda _, *event: sent.append(event[:2]), call=lambda *a: sent.append(a[1])
    )
    notices = Events(api, "node", lambda: None)
    folders = Folders(host_root="", kubelet_root="", plugin_folder="", cdi_folder="")
    pods = Pods(NodeContext(load_settings()), Config(), folders, notices, lambda: None)
    monkeypatch.setattr(pods, "live", lambda: {"stray-uid": decoded(stray)})
    for is_due in (False, is_held):
        pods.check_shares(Scene(host, Cards(host.inventory, 1)), entries)
        notices.send(["stray-uid"])
        assert bool(sent) == is_due
    if is_held:
        cause = "it uses 9 GiB on device 0, but was granted device 1, and another workload holds it"
        assert sent == [("GpuOutsideGrant", cause), "/api/v1/namespaces/team/pods/stray/eviction"]
