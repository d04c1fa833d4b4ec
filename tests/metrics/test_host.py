"""`gpuyard metrics`."""

import os
import signal
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing

import pytest

from gpuyard import Gpus, TaskCounts
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.settings import load_settings
from gpuyard.metrics import families, sources
from gpuyard.metrics.host import HostMetrics
from gpuyard.metrics.page import Page
from gpuyard.node.context import NodeContext
from tests.metrics.conftest import NASTY
from tests.support import nvml
from tests.support.cli import eventually, is_running
from tests.support.metrics import Exporter, Scrape, get

MIB, GIB = 1 << 20, 1 << 30


def test_an_array_is_one_workload_however_many_tasks_it_has(cli, yard):
    script = '[ "$GPUYARD_TASK" -lt 3 ] || exec sleep 600'
    share = Gpus(memory="8Gi", devices=["0"])
    job = yard.run(["sh", "-c", script], name="s", array="0-9%2", gpus=share)
    yard.run(["true"], after=job)
    counts = {"queued": 5, "running": 2, "succeeded": 3, "failed": 0, "stopped": 0}
    eventually(lambda: job.status().tasks == TaskCounts(**counts))
    found = Exporter(cli, "--hami-names=current").scrape()
    assert found.by("state", "array_tasks", workload="s") == counts
    assert [x.labels["workload"] for x in found.find("workload_info")] == ["s"]
    assert found("workload_memory_limit_bytes") == [16 * GIB]
    assert found("hami_vgpu_memory_limit_bytes") == [16 * GIB]
    assert (found("device_workloads", index="0"), found("queue_length")) == ([2], [0])
    assert "s[" not in found.text


def test_who_was_promised_what_who_uses_it_and_who_waits(busy_host, exporter):
    found = exporter.scrape()
    assert found.by("state", "device_memory_bytes", index="0") == {
        "used": 3 * GIB,
        "unused": 5 * GIB,
        "outside": GIB,
        "free": (81559 - 479) * MIB - 9 * GIB,
    }
    assert found.by("index", "device_utilization_ratio") == {"0": 0.45, "2": 0}
    assert found.by("index", "device_compute_reserved_ratio") == {"0": 0.3, "1": 0, "2": 1}
    assert found.by("index", "device_workloads") == {"0": 1, "1": 0, "2": 1}
    assert found("device_power_watts") == [250]
    for unknown in ("memory_capacity_bytes", "memory_used_bytes", "temperature_celsius"):
        assert found.by("index", f"device_{unknown}").keys() == {"0", "2"}
    share = {"node": "n1", "workload": "share", "device": nvml.card(0)["uuid"]}
    assert found("workload_memory_used_bytes", **share) == [3 * GIB]
    assert found("workload_memory_limit_bytes", **share) == [8 * GIB]
    assert found.by("workload", "workload_compute_limit_ratio") == {"share": 0.3}
    assert found("queue_length") == found("queue_workloads") == [1]
    assert 0 < found("queue_longest_wait_seconds")[0] < 600
    assert found("queue_wait_seconds_count") == [2]
    assert found("decision_duration_seconds_count")[0] >= 2
    assert found("device_info", model=NASTY.replace("\x1b", "\\x1b")) == [1]
    assert "secret" not in found.text
    assert "hami" not in found.text

    # What begins and ends between two scrapes is counted too.
    busy_host.finish("whole")
    busy_host.finish("late")
    later = exporter.scrape()
    assert later.by("workload", "workload_info") == {"share": 1}
    assert later("queue_length") == later("queue_longest_wait_seconds") == [0]
    assert later("queue_wait_seconds_count") == [3]
    assert later("queue_wait_seconds_sum") > found("queue_longest_wait_seconds")


def test_hamis_names_have_hamis_labels_and_units(busy_host):
    flags = "--node=n1", "--hami-names=current", "--hami-names=legacy"
    found = Scrape(busy_host("metrics", "--once", *flags).stdout)
    uuid = nvml.card(0)["uuid"]
    card = {"device_uuid": uuid, "node": "n1", "device_type": "NVIDIA-NVIDIA H100 80GB HBM3"}
    assert found("hami_host_gpu_utilization_ratio", **card, device_index="0") == [45]
    assert found("hami_gpu_memory_allocated_bytes", **card, device_cores="100") == [8 * GIB]
    assert found("hami_node_gpu_memory_allocated_ratio", **card) == [8192 / 81559]
    assert found("hami_gpu_core_allocated_ratio") == [30, 0, 100]
    assert found("hami_gpu_shared_count") == [1, 0, 1]
    used, limit = (
        found.find(f"hami_vgpu_memory_{x}_bytes", pod="share") for x in ("used", "limit")
    )
    assert (used[0].labels, used[0].value, limit[0].value) == (limit[0].labels, 3 * GIB, 8 * GIB)
    pod = {"podnamespace": "default", "podname": "share", "ctrname": "main", "vdeviceid": "0"}
    assert found("vGPU_device_memory_usage_in_bytes", **pod, deviceuuid=uuid) == [3 * GIB]
    assert found("HostCoreUtilization", nodeid="n1", deviceidx="0") == [45]


def test_a_scrape_starts_nothing_and_leaks_nothing(busy_host, exporter):
    (supervisor,) = busy_host.helpers("yard-supervisor")
    os.kill(supervisor, signal.SIGKILL)
    eventually(lambda: not is_running(supervisor))

    def held():
        return [len(os.listdir(f"/proc/{exporter.process.pid}/{x}")) for x in ("fd", "task")]

    exporter.scrape()
    before = eventually(lambda: (found := held())[1] == 1 and found)
    with ExitStack() as clients:
        for words in (b"", b"GET /met", b"\xff\x00\r\n\r\n", b"POST /metrics HTTP/1.0\r\n\r\n"):
            address = "127.0.0.1", exporter.port
            clients.enter_context(socket.create_connection(address)).sendall(words)
        assert [exporter.scrape()("queue_length") for _ in range(10)] == [[1]] * 10
    assert get(exporter.port, "/other")[0] == 404
    eventually(lambda: held() == before)
    assert busy_host.helpers("yard-supervisor") == []
    exporter.process.terminate()
    assert (exporter.process.wait(), exporter.process.stderr.read()) == (0, "")


def test_a_hung_driver_and_a_damaged_ledger_each_cost_only_their_own(driver, tmp_path):
    cli = driver([nvml.card(0)])
    cli.hold("job", "--gpu-memory=1Gi")
    cli.env["GPUYARD_DRIVER_TIMEOUT_SECONDS"] = "1"
    exporter = Exporter(cli)
    assert exporter.scrape().by("vendor", "driver_up") == {"nvidia": 1}
    (tmp_path / "nvml.txt.hang").touch()
    driver([nvml.card(0, memory="!hang")])
    hung = exporter.scrape()
    assert (hung("driver_up"), hung("device_memory_used_bytes")) == ([0], [])
    assert hung("workload_memory_limit_bytes") == [GIB]
    assert "timed out" in exporter.process.stderr.readline()
    driver([nvml.card(0)])
    (tmp_path / "nvml.txt.hang").unlink()
    eventually(lambda: exporter.scrape()("driver_up") == [1])

    ledger = tmp_path / "state/ledger/ledger.db"
    ledger.write_bytes(b"damaged" * 1000)
    ledger.with_name("timings-1").write_bytes(b"damaged")
    damaged = exporter.scrape()
    assert damaged.by("source", "source_up") == {"hardware": 1, "ledger": 0}
    assert damaged("queue_length") == damaged("device_memory_bytes") == []
    assert damaged("device_temperature_celsius") == [30]
    assert "is damaged" in exporter.process.stderr.readline()
    ledger.unlink()
    assert exporter.scrape()("workload_memory_limit_bytes") == [GIB]


def test_a_locked_ledger_holds_no_scrape_up(monkeypatch):
    ctx = NodeContext(load_settings(simulate="a100-mig"))
    host = HostMetrics(ctx, "n1")
    found = Scrape(host.scrape().text().decode())
    assert sum(found("partition_memory_bytes")) == sum(found("device_memory_bytes")) > 0
    cards = BUILTIN_HOSTS["a100-mig"]().devices
    assert len(found("partition_info")) == sum(len(card.partitions) for card in cards)
    monkeypatch.setattr(sources, "PATIENCE_SECONDS", 0.3)
    with closing(sqlite3.connect(ctx.folder.ledger_file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert Scrape(host.scrape().text().decode())("source_up", source="ledger") == [0]


def test_a_hang_is_asked_once_and_a_slow_answer_comes_a_scrape_late(monkeypatch):
    monkeypatch.setattr(sources, "PATIENCE_SECONDS", 0.05)
    source, gate, asked = sources.Source("driver"), threading.Semaphore(0), []

    def question():
        asked.append(threading.current_thread())
        gate.acquire()
        return len(asked)

    assert [source.ask(question) for _ in range(3)] == [None] * 3
    gate.release()
    eventually(lambda: asked)[0].join()
    assert [source.ask(question) for _ in range(2)] == [1, None]
    gate.release()
    eventually(lambda: len(asked) == 2)


@pytest.mark.parametrize("text", [NASTY, "a\nb 1\n# EOF", "\udcff\r\0\u202e"])
def test_labels_stay_plain_text(text):
    page = Page()
    for value in (1, 2):
        page.add(families.QUEUE_LENGTH, value, text)
    lines = page.text().decode().split("\n")
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    assert Scrape("\n".join(lines))("queue_length") == [2]


def test_a_bad_listening_address_is_refused(cli):
    assert "127.0.0.1:9471" in cli("metrics", "--help").stdout
    assert "HOST:PORT" in cli("metrics", "--listen", "9471", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "in use" in cli("metrics", "--listen", address, status=1).stderr
