"""The driver's own figures, against what was granted."""

import os

import pytest

import gpuyard
from gpuyard.access import counters
from gpuyard.node import shares
from gpuyard.node.overuse import OveruseCheck
from tests.support import nvml
from tests.support.cli import eventually, is_running


@pytest.fixture
def report(rig, driver, sysfs):
    """Has the driver list a process with so many MiB."""
    del rig.cli.env["GPUYARD_SIMULATE"]
    rig.cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    driver([nvml.card(0)])
    sysfs.link("proc/self", "/proc/self")

    def listed(pid, mib):
        if not os.path.exists(sysfs.root / f"proc/{pid}"):
            sysfs.link(f"proc/{pid}", f"/proc/{pid}")
        driver([nvml.card(0, used_mib=mib, compute=nvml.processes((pid, mib)))])

    return listed


def test_a_workload_over_its_share_is_reported_until_it_is_back_within(rig, report):
    running = rig.start("take plain 900 pause")
    running.until_pause()
    report(running.pid, 3072)
    status = eventually(lambda: (found := rig.cli.json("get", "w"))["message"] and found)
    assert status["message"] == "over its share: it uses 3 GiB on device 0, of 1 GiB granted"
    (grant,) = status["grants"]
    assert (status["state"], grant["memory_used_bytes"]) == ("running", 3 << 30)
    assert "over its share" in rig.cli("ps").stdout
    report(running.pid, 1200)
    eventually(lambda: not rig.cli.json("get", "w")["message"])


def test_it_is_stopped_if_so_configured_even_if_it_then_exits_with_0(rig, report):
    rig.cli.env["GPUYARD_OVER_SHARE"] = "stop"
    script = "trap exit TERM; echo $$; while :; do sleep 0.05; true; done"
    running = rig.cli.start(
        "run", "--name", "w", *rig.flags(), "sh", "-c", script.replace("exit", "'exit 0'")
    )
    report(int(running.stdout.readline()), 3072)
    assert "stopped for being over its share: it uses 3 GiB" in running.communicate()[1]
    status = rig.cli.json("get", "w")
    assert (running.returncode, status["state"], status["exit_code"]) == (143, "failed", 143)


def test_a_queued_job_keeps_its_own_settings_and_exec_ends_with_it(rig, report):
    cli = rig.cli
    cli.hold("first")
    cli.hold("starts-the-supervisor", "--gpu-memory", "1Gi")
    own = {"OVER_SHARE": "stop", "STRICT_COMPUTE": "true", "CONTEXT_MEMORY": "0"}
    others = dict(cli.env)
    cli.env |= {f"GPUYARD_{name}": value for name, value in own.items()}
    cli.hold("w", *rig.flags(), "--gpu-compute", "30")
    cli.env = others
    cli("stop", "first")
    cli.until("w", "running")
    assert "1 GiB, 30% strict" in cli("ps").stdout
    assert rig.beside("info") == ["1024 1024 1024"]
    offender = rig.start_beside("pause")
    offender.until_pause()
    report(offender.pid, 3072)
    cli.until("w", "failed")
    assert not is_running(offender.pid)
    assert "stopped for being over its share" in cli("ps", "-a").stdout


def test_isolation_follows_what_the_processes_on_the_device_really_have(rig, report):
    def isolation():
        return rig.cli.json("get", "w")["grants"][0]["isolation"]

    rig.cli.hold("w", *rig.flags())
    escaped = rig.cli.json("get", "w")["pid"]
    assert isolation() == "library"
    report(escaped, 600)
    eventually(lambda: isolation() == "none")
    assert "uses the device without the limiter" in rig.cli("get", "w").stdout
    held = rig.start_beside("take plain 500 pause")
    held.until_pause()
    report(held.pid, 600)
    eventually(lambda: isolation() == "library")


def unseen_mib(rig):
    (path,) = rig.share_folder().glob("usage/*")
    return counters.charged(str(path)).unseen_bytes >> 20


def test_what_the_driver_shows_beyond_the_charge_is_charged_while_it_lasts(rig, report):
    running = rig.start("take plain 500 pause info take plain 300 pause info pause")
    running.until_pause()
    report(running.pid, 564 + 200)
    eventually(lambda: unseen_mib(rig) == 200)
    assert running.resume() == ["260 760 1024", "0 2"]
    report(running.pid, 564)
    eventually(lambda: unseen_mib(rig) == 0)
    assert running.resume() == ["460 960 1024"]


def test_memory_that_is_freed_after_the_driver_was_asked_is_not_taken_for_unseen(
    rig, report, monkeypatch
):
    rig.cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "600"
    running = rig.start("pause " + "take plain 800 pause free pause " * 3)
    running.until_pause()
    (path,) = rig.share_folder().glob("usage/*")
    monkeypatch.setattr(shares, "usage_path", lambda *_: str(path))
    grants = gpuyard.Yard().get("w").grants
    overuse_check, found = OveruseCheck(None, None, None), []
    for _ in range(3):
        running.resume()
        running.resume()
        overuse_check._feed_budgets(None, grants, 864 << 20)
        found.append(unseen_mib(rig))
    for _ in range(2):
        overuse_check._feed_budgets(None, grants, 864 << 20)
    assert (found, unseen_mib(rig)) == ([0, 0, 0], 800)


def test_a_process_that_has_the_limiter_and_yet_passes_its_share_shows_none(rig, report):
    running = rig.start("take plain 100 pause")
    running.until_pause()
    report(running.pid, 3072)
    eventually(lambda: rig.cli.json("get", "w")["grants"][0]["isolation"] == "none")
