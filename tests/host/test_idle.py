"""Idle workloads, and leases that are limited or stopped."""

import subprocess
import sys

import pytest

import gpuyard
from gpuyard import Gpus
from tests.support import nvml
from tests.support.cli import eventually
from tests.support.team import write_rules

HOLDER = """
import os, subprocess, sys, gpuyard
lease = gpuyard.Yard().reserve(name="notebook")
child = subprocess.Popen(["sleep", "600"], env=os.environ | lease.env)
print(flush=True)
print(child.wait(), flush=True)
sys.stdin.readline()
print(lease.released, lease.status().reason)
"""


@pytest.fixture
def card(driver):
    cli = driver([nvml.card(0)])
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    return cli


def notebook(cli):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    cli.started.append(
        holder := subprocess.Popen([sys.executable, "-c", HOLDER], env=cli.env, text=True, **pipes)
    )
    holder.stdout.readline()
    return holder


def test_an_idle_job_is_warned_and_stopped_only_while_someone_waits(card, driver):
    write_rules('idle_limit = "0.2s"')
    card.hold("idle")
    eventually(lambda: card.json("get", "idle")["idle_since"])
    assert card.json("get", "idle")["message"] == ""

    driver([nvml.card(0, utilization=40)])
    eventually(lambda: not card.json("get", "idle")["idle_since"])
    card("run", "-d", "--name", "next", "--", "true")
    assert card.states() == {"idle": "running", "next": "queued"}
    driver([nvml.card(0)])
    card("wait", "next")
    status = card.json("get", "idle")
    assert (status["state"], status["reason"]) == ("failed", "idle")
    assert "unless it computes" in card("logs", "idle").stdout


def test_an_idle_lease_ends_with_its_programs_and_spares_an_owner_that_uses_no_card(card):
    write_rules('idle_limit = "0.2s"')
    holder = notebook(card)
    card("run", "--", "true")
    assert holder.communicate("\n")[0] == "-15\nTrue idle\n"
    assert card.json("get", "notebook")["usage"][0]["mean_utilization_percent"] == 0


def test_stopping_a_lease_ends_an_owner_that_is_on_its_card(card, driver, visible):
    holder = notebook(card)
    driver([nvml.card(0, used_mib=900, compute=nvml.processes((visible(holder.pid), 900)))])
    card("stop", "notebook")
    assert (holder.wait(), card.json("get", "notebook")["state"]) == (-15, "stopped")


def test_a_lease_has_the_rules_time_limit(cli, yard):
    write_rules('default_time_limit = "0.2s"\nmax_time_limit = "1h"')
    lease = yard.reserve(Gpus(count="all"))
    cli("run", "--gpus", "all", "--time-limit", "1h", "--", "true")
    assert (lease.released, lease.status().reason) == (True, "time_limit")
    with pytest.raises(gpuyard.InvalidInput, match="time_limit"):
        yard.reserve(time_limit="2h")


def test_running_a_notebooks_cell_again_leaks_no_card(cli, yard):
    first = yard.reserve(name="nb")
    assert gpuyard.Yard(simulate="dgx-h100").reserve(name="nb") is first
    assert len(cli.json("ps")) == 1
    with pytest.raises(gpuyard.InvalidInput, match="Release that one first"):
        yard.reserve(Gpus(count=2), name="nb")
    first.release()
    assert len(yard.reserve(Gpus(count=2), name="nb").grants) == 2


def test_a_lease_that_still_waits_can_be_stopped(cli):
    cli.hold("first", "--gpus", "all")
    code = """
import gpuyard
try: gpuyard.Yard().reserve(name='nb')
except gpuyard.GpuyardError as error: print(error)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], env=cli.env, stdout=subprocess.PIPE
    ) as asker:
        cli.until("nb", "queued")
        cli("stop", "nb")
        assert b"stopped on request while it waited" in asker.stdout.read()
