"""Changing a running share, and what `ps` and `get` show of it."""

import os
import shutil
import signal

import pytest

import gpuyard
from tests.support.cli import eventually, is_running


def grant_of(cli, name="w"):
    return cli.json("get", name)["grants"][0]


@pytest.mark.parametrize("api", ["cuda", "hip"])
def test_it_grows_and_shrinks_with_no_restart_but_not_below_its_use(rig, api):
    running = rig.start("fill plain 256 pause fill plain 256 pause free pause info pause", api=api)
    cli = rig.cli
    running.until_pause()
    assert grant_of(cli)["memory_used_bytes"] == 832 << 20
    assert "832 MiB  1 GiB  library" in cli("ps").stdout
    assert "1 GiB; uses " in cli("get", "w").stdout

    cli("resize", "w", "--gpu-memory", "2Gi")
    assert running.resume() == ["4 2"]
    refusal = cli("resize", "w", "--gpu-memory", "512Mi", status=1).stderr
    assert "uses 1.8 GiB" in refusal
    assert "more than the 512 MiB asked for" in refusal
    assert grant_of(cli)["memory_bytes"] == 2 << 30

    running.resume()
    cli("resize", "w", "--gpu-memory", "512Mi")
    assert running.resume()[0].endswith(" 448 512")
    running.process.communicate()
    assert grant_of(cli)["memory_bytes"] == 512 << 20


def test_it_goes_through_the_ledger(cli):
    cli.hold("w", "--device", "0", "--gpu-memory", "40Gi", "--gpu-compute", "40")
    cli.hold("other", "--device", "0", "--gpu-memory", "30Gi", "--gpu-compute", "50")
    cli.hold("waiter", "--device", "0", "--gpu-memory", "20Gi")
    limits = cli.in_state("limits/limits")[0].parent.parent.parent
    before = sorted(path.read_bytes() for path in limits.glob("*/limits/limits"))
    refusal = cli("resize", "w", "--gpu-memory", "50Gi", status=75).stderr
    assert "49.6 GiB at most; the rest is held by other (" in refusal
    both = "--gpu-memory", "1Gi", "--gpu-compute", "60"
    assert "50% compute at most" in cli("resize", "w", *both, status=75).stderr
    assert "only 79.6 GiB in all" in cli("resize", "w", "--gpu-memory", "90Gi", status=2).stderr
    assert sorted(path.read_bytes() for path in limits.glob("*/limits/limits")) == before
    cli("resize", "w", "--gpu-memory", "25%", "--gpu-compute", "0")
    cli.until("waiter", "running")
    assert cli.json("get", "w")["request"] == "25% of 1 device"


def test_a_new_keeper_and_a_rebuilt_ledger_keep_the_new_size(cli):
    cli.hold("w", "--gpu-memory", "1Gi")
    cli("resize", "w", "--gpu-memory", "3Gi")
    (keeper,) = cli.helpers("yard-keeper")
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: not is_running(keeper))
    assert grant_of(cli)["memory_bytes"] == 3 << 30
    cli.in_state("ledger.db")[0].unlink()
    assert grant_of(cli)["memory_bytes"] == 3 << 30


def test_the_size_on_offer_can_be_had(cli):
    cli.hold("w", "--device", "0", "--gpu-memory", "1Gi")
    cli.hold("other", "--device", "0", "--gpu-memory", "30.07Gi")
    assert "49.5 GiB at most" in cli("resize", "w", "--gpu-memory", "50Gi", status=75).stderr
    cli("resize", "w", "--gpu-memory", "49.5Gi")


def test_the_same_size_mends_limits_that_an_interrupted_resize_left(rig):
    rig.cli.hold("w", *rig.flags(memory="512Mi"))
    limits = rig.share_folder() / "limits/limits"
    lower = limits.read_bytes()
    rig.cli("resize", "w", "--gpu-memory", "1Gi")
    limits.unlink()
    limits.write_bytes(lower)
    shutil.rmtree((rig.share_folder() / "neighbours").resolve())
    rig.cli("resize", "w", "--gpu-memory", "1Gi")
    assert rig.beside("info") == ["960 960 1024"]


def test_without_its_folder_a_share_is_not_taken_for_unlimited(rig):
    rig.cli.hold("w", *rig.flags())
    shutil.rmtree(rig.share_folder())
    assert "is gone" in rig.cli("resize", "w", "--gpu-memory", "2Gi", status=1).stderr
    assert "is gone" in rig.cli("exec", "w", "true", status=125).stderr


def test_what_cannot_be_resized_says_why(cli):
    cli.env["GPUYARD_SIMULATE"] = "mixed"
    cli.hold("whole", "--device", "nvidia:0")
    cli.hold("queued", "--device", "nvidia:0", "--gpu-memory", "1Gi")
    cli.hold("amd", "--vendor", "amd", "--gpu-compute", "10")
    cli.hold("none", "--gpus", "0")
    cli("run", "--name", "ended", "--gpu-memory", "1Gi", "true")
    size = "--gpu-memory", "2Gi"
    for words, status, why in (
        (("whole", *size), 1, "Only a share"),
        (("queued", *size), 1, "has not started yet"),
        (("ended", *size), 1, "is not running"),
        (("none", *size), 1, "has no device"),
        (("absent", *size), 1, "no workload named"),
        (("amd", "--gpu-compute", "20"), 1, "fixed when a program starts"),
        (("amd",), 2, "no new size"),
        (("amd", "--gpu-memory", "2"), 2, "--gpu-memory: '2' has no unit"),
        (("amd", "--gpu-compute", "lots"), 2, "--gpu-compute: 'lots'"),
        (("amd", *size, "-c", "other"), 2, "--container: 'other'"),
    ):
        assert why in cli("resize", *words, status=status).stderr
    cli("resize", "amd", *size)


def test_from_python(yard):
    job = yard.run(["sleep", "600"], gpus=gpuyard.Gpus(memory="1Gi"))
    job.resize(memory="2Gi", compute=20)
    (grant,) = job.status().grants
    assert (grant.memory_bytes, grant.compute_percent, grant.isolation) == (2 << 30, 20, "library")
    with yard.reserve(gpuyard.Gpus(memory="1Gi")) as lease:
        lease.resize(memory="3Gi")
        assert (lease.grants[0].memory_bytes, lease.grants[0].isolation) == (3 << 30, "none")
