"""Memory that the driver reports, set against the bookings."""

import subprocess
import sys

import pytest

from tests.support import nvml
from tests.support.cli import read_when_written


def busy(index, *pids_and_mib):
    used_mib = sum(mib for _, mib in pids_and_mib)
    return nvml.card(index, 81920, used_mib, 0, compute=nvml.processes(*pids_and_mib))


def test_outside_programs_count_against_a_card_and_are_named(driver, visible):
    outsider = visible(4194000)
    cli = driver([busy(at, (outsider, 75_000)) if at < 4 else busy(at) for at in range(8)])
    assert cli.granted("--gpus", "4", "--gpu-memory", "70Gi") == ["4", "5", "6", "7"]
    assert cli.granted("--gpu-memory", "5Gi") == ["0"]
    refusal = cli("run", "--no-wait", "--gpus", "5", "--gpu-memory", "70Gi", "true", status=75)
    assert "devices 0-3: 6.7 GiB free" in refusal.stderr
    assert f"pid {outsider} (root, python, 73.2 GiB) outside gpuyard" in refusal.stderr


@pytest.mark.parametrize("can_be_seen", [True, False], ids=["on the host", "in a container"])
def test_managed_jobs_are_not_counted_twice(driver, visible, tmp_path, can_be_seen):
    cli = driver([busy(0)])
    script = "env -i sleep 600 & echo $! > worker; wait"
    cli("run", "-d", "--gpu-memory", "40Gi", "--", "sh", "-c", script)
    worker = int(read_when_written(tmp_path / "worker"))
    if can_be_seen:
        visible(worker)
    driver([busy(0, (worker, 39 * 1024))])
    assert cli.granted("--gpu-memory", "40Gi") == ["0"]
    assert cli.granted("--gpu-memory", "41Gi") == []
    # Nothing holds it to its share, so what it takes beyond that is not free.
    driver([busy(0, (worker, 50 * 1024))])
    assert (cli.granted("--gpu-memory", "30Gi"), cli.granted("--gpu-memory", "31Gi")) == (["0"], [])


def test_unseen_outside_memory_is_not_mistaken_for_a_later_jobs(driver):
    cli = driver([busy(0, (4194000, 50 * 1024))])
    cli.hold("job", "--gpu-memory", "20Gi")
    assert (cli.granted("--gpu-memory", "10Gi"), cli.granted("--gpu-memory", "11Gi")) == (["0"], [])


@pytest.mark.parametrize(
    ("card", "is_granted"),
    [
        (nvml.card(0, used_mib=59), True),
        (nvml.card(0, 10240, 1500, graphics=nvml.processes((7, 1400))), True),
        (nvml.card(0, 10240, 1500, display=1), True),
        (nvml.card(0, 10240, 9184, display=1), False),
        (nvml.card(0, used_mib=30_000), False),
        (busy(0, (30094, 645)), False),
    ],
    ids=["driver", "desktop", "unlisted desktop", "game", "unlisted program", "small program"],
)
def test_what_keeps_a_card_from_being_granted_whole(driver, card, is_granted):
    assert bool(driver([card]).granted()) == is_granted


def test_what_the_driver_holds_does_not_cost_the_last_share(driver):
    cli = driver([nvml.card(0, used_mib=59, graphics=nvml.processes((7, 4)))])
    assert cli.granted("--gpu-memory", "100%") == ["0"]


def test_a_waiter_starts_when_the_outside_program_ends(driver, visible):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as outsider:
        cli = driver([busy(0, (visible(outsider.pid), 70_000))])
        cli("run", "-d", "--name", "job", "--gpu-memory", "40Gi", "--", "true")
        assert f"pid {outsider.pid}" in cli.until("job", "queued")["message"]
        driver([busy(0)])
        outsider.communicate(b"\n")
    cli("wait", "job")


def test_a_waiter_starts_when_its_card_recovers(driver):
    cli = driver([nvml.card(0, ecc=1)])
    cli("run", "-d", "--name", "job", "--", "true")
    assert "unhealthy" in cli.until("job", "queued")["message"]
    driver([nvml.card(0)])
    cli("wait", "job")
