"""What the agent writes of a pod's use, and how often."""

import json
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuyard.backends.kubernetes.annotations import Holding
from gpuyard.backends.kubernetes.usage import USAGE, usage_of, used_grants
from gpuyard.clients.kube.objects import Container, Metadata, Pod, PodSpec
from gpuyard.cluster.agent.memory_use import MemoryUse
from gpuyard.cluster.agent.node_annotations import holders_text
from gpuyard.cluster.agent.usage import UsageReports
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.settings import load_settings
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.devices import Reading
from gpuyard.model.units import GIB
from gpuyard.model.usage import advice_for
from gpuyard.node.context import NodeContext
from gpuyard.placement.host import Host

HOST = BUILTIN_HOSTS["dgx-h100"]()
CARD = HOST.devices[0]


class Node:
    """One pod with a whole card, and a look at the driver every 5 s."""

    def __init__(self):
        self.seconds, self.writes = 0, []
        spec = PodSpec(containers=[Container(name="main")])
        self.pod = Pod(metadata=Metadata(name="w", uid="u", annotations={}), spec=spec)
        self.start_agent()

    def start_agent(self):
        grant = Holding(whole=True, memory_bytes=80 * GIB).as_grant(CARD.id, "main")
        self.entry = Entry(
            id="u",
            name="w",
            backend="kubernetes",
            owner_uid=0,
            priority=0,
            arrived_at=0,
            requests=(),
            holder=Holder(lifeline="agent", pods_folder="/pods"),
            grants=(grant,),
        )
        self.ctx = NodeContext(load_settings())
        self.reports = UsageReports(self.ctx, self)
        self.reports.track([self.entry])

    def annotate(self, pod, key, text):
        pod.metadata.annotations[key] = text
        self.writes.append(self.seconds)

    def run(self, seconds, used_gib, percent):
        reading = Reading(memory_used_bytes=used_gib * GIB, utilization_percent=percent)
        for _ in range(seconds // 5):
            self.reports.sample(replace(HOST, devices=(replace(CARD, reading=reading),)), {"u"})
            self.reports.report({"u": self.pod})
            self.seconds += 5

    def end(self):
        self.pod.status.phase = "Succeeded"
        self.reports.close_all_but(())
        for _ in range(2):
            self.reports.report({"u": self.pod})
        (usage,) = usage_of(self.pod)
        return usage.peak_memory_bytes // GIB, usage.mean_utilization_percent


@pytest.fixture
def node(monkeypatch):
    made = Node()
    monkeypatch.setattr(time, "monotonic", lambda: made.seconds)
    return made


def test_a_short_pod_costs_one_write_at_its_end(node):
    node.run(20, 9, 80)
    node.run(20, 1, 20)
    assert (node.end(), node.writes) == ((9, pytest.approx(50)), [40])
    assert [(grant.device_id, grant.whole) for grant in used_grants(node.pod)] == [(CARD.id, True)]


def test_a_long_pod_is_written_to_for_a_higher_peak_and_else_seldom(node):
    for used_gib in range(1, 25):
        node.run(5, used_gib, 50)
    node.run(2000, 24, 50)
    assert node.writes == [60, 120, 1920]


def test_a_new_agent_goes_on_from_what_the_last_one_wrote(node):
    node.run(65, 9, 90)
    node.start_agent()
    node.run(130, 2, 30)
    assert node.end() == (9, pytest.approx(50))


def test_the_node_says_that_a_pod_is_idle_once_that_has_lasted_a_minute(node, monkeypatch):
    def idle_since(seconds, percent):
        for _ in range(seconds // 5):
            node.run(5, 9, percent)
            node.reports.track(bookings := node.ctx.ledger.read().bookings())
        return json.loads(holders_text(Host(HOST), bookings, {}))["holders"]["u"].get("idle_since")

    monkeypatch.setattr(time, "time", lambda: 1000 + node.seconds)
    with node.ctx.ledger.transaction() as ledger:
        ledger.put(node.entry)
        node.ctx.ledger.lifelines.hold("agent")
    assert [idle_since(*each) for each in ((20, 80), (40, 0), (40, 0), (5, 1))] == [
        None,
        None,
        1020,
        None,
    ]


def test_the_node_hears_of_used_memory_once_a_minute_and_only_if_it_has_moved(node):
    use, shown = MemoryUse(node.ctx), []
    for node.seconds, used_gib in ((0, 10), (30, 50), (60, 50), (120, 53), (180, 55)):
        card = replace(CARD, reading=Reading(memory_used_bytes=used_gib * GIB))
        use.renew_if_due([node.entry], replace(HOST, devices=(card,)))
        holder = json.loads(holders_text(Host(HOST), [node.entry], {}, use.used_bytes))["holders"]
        shown.append(holder["u"]["used_bytes"][CARD.id] // GIB)
    assert shown == [10, 10, 50, 50, 55]


def test_version_1_is_read(node):
    sample = Path(__file__).parents[1] / "formats/v1/pod-usage.json"
    node.pod.metadata.annotations[USAGE] = sample.read_text()
    advice = advice_for(used_grants(node.pod), usage_of(node.pod), succeeded=False)
    assert advice == "refused 8.8 GiB at its 4 GiB share; try --gpu-memory 10Gi"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"pod_uid":"u"', '"pod_uid":"another"'),
        ('"samples":1', '"samples":-1'),
        ('"wanted_bytes":null', f'"wanted_bytes":{10**400}'),
        ('"mean_utilization_percent":50.0', '"mean_utilization_percent":1e308'),
        ('"version":1', '"version":2'),
        ("{", "["),
    ],
    ids=["copied", "negative", "huge", "no percentage", "newer", "no JSON"],
)
def test_figures_that_are_copied_or_damaged_are_ignored(node, old, new):
    node.run(5, 9, 50)
    node.end()
    given = node.pod.metadata.annotations
    assert json.loads(given[USAGE])["usage"]
    given[USAGE] = given[USAGE].replace(old, new)
    assert (usage_of(node.pod), used_grants(node.pod)) == ((), [])
