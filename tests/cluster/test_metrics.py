"""What the scheduler and the agent add to the metrics."""

import time
from datetime import UTC, datetime

from msgspec.structs import replace

from gpuyard.clients.kube import objects
from gpuyard.cluster.agent.metrics import as_the_agent_sees
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler.metrics import SchedulerMetrics
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.model.devices import Reading
from tests.cluster.conftest import decoded
from tests.support.metrics import Scrape
from tests.support.pods import pod


def test_the_schedulers_grants_queue_and_quotas(cluster):
    metrics = SchedulerMetrics(cluster.extender, ["current"])

    def scrape():
        return Scrape(metrics.scrape().text().decode())

    cluster.extender.is_ready = False
    assert (scrape()("source_up"), scrape()("queue_length")) == ([0], [])
    cluster.extender.is_ready = True
    ids = cluster.node("n")
    quota = {
        "metadata": {"namespace": "team"},
        "spec": {"hard": {"limits.nvidia.com/gpumem": 5000}},
    }
    cluster.state.quotas.set(decoded(quota, objects.Quota))
    _, (grant,) = cluster.place(pod('p"\n', mem=1024, cores=20))
    cluster.refusal(pod("big", gpu=9))
    cluster.filter(pod("plain"))
    for name, age_seconds, asks in (("a", 600, 1), ("b", 60, 1), ("gone", 6000, 1), ("c", 6000, 0)):
        waiter = cluster.identified(pod(name, gpu=1) if asks else pod(name))
        made = datetime.fromtimestamp(time.time() - age_seconds, UTC)
        waiter["metadata"]["creationTimestamp"] = made.isoformat()
        cluster.extender.controller.pod_changed(decoded(waiter))
    cluster.extender.controller.pods_listed({'p"\n', "a", "b", "c"})

    found = scrape()
    reserved = found.by("device", "cluster_device_memory_reserved_bytes", node="n")
    assert reserved == dict.fromkeys(ids, 0) | {grant.device_id: 1 << 30}
    assert found("cluster_device_compute_reserved_ratio", device=grant.device_id) == [0.2]
    assert found.by("workload", "cluster_pod_memory_limit_bytes") == {'p"\\n': 1 << 30}
    assert found("queue_length") == found("decision_duration_seconds_count") == [2]
    assert 600 <= found("queue_longest_wait_seconds")[0] < 6000
    assert found("hami_resource_quota_used", quota_name="nvidia.com/gpumem", limit="5000") == [1024]


def test_a_card_that_has_vanished_stays_without_its_last_readings():
    host = BUILTIN_HOSTS["dgx-h100"]()
    cards = [replace(card, reading=Reading(power_watts=99)) for card in host.devices[:4]]
    faulty = tuple(replace(card, health="unhealthy") for card in cards[2:])
    seen = as_the_agent_sees(
        replace(host, devices=tuple(cards[:3])),
        replace(host, devices=(cards[1], *faulty)),
        Config(exclude_devices=["0"]),
    )
    assert [(card.index, card.health, card.reading.power_watts) for card in seen.devices] == [
        (1, "healthy", 99),
        (2, "unhealthy", 99),
        (3, "unhealthy", None),
    ]
