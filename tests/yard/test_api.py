"""The same from Python."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuyard
from gpuyard import Container, Gpus, Workload
from tests.support.cli import eventually


def test_a_job(yard, cli, tmp_path):
    job = yard.run(
        ["sh", "-c", 'echo "$GPUYARD_MEMORY_BYTES $WORD $0"; exit 3', tmp_path],
        gpus=Gpus(count=2, memory="20Gi"),
        env={"WORD": "hello"},
    )
    assert job.wait() == 3
    assert b"".join(job.logs()).decode() == f"21474836480,21474836480 hello {tmp_path}\n"
    assert (job.status().state, len(yard.get(job.name).grants)) == ("failed", 2)
    assert cli.states("--all") == {job.name: "failed"}
    yard.job(job.name).remove()
    with pytest.raises(gpuyard.NotFound):
        yard.job(job.name)


def test_apply_plan_and_stop(yard):
    workload = Workload(
        name="w", containers=[Container(command=["sleep", "600"], gpus=Gpus(count="all"))]
    )
    plan = yard.plan(workload)
    job = yard.apply(workload)
    assert job.status().grants == plan.grants
    pid = job.status().pid
    assert yard.apply(workload).status().pid == pid
    with pytest.raises(gpuyard.WaitTimeout):
        job.wait(timeout_seconds=0.05)
    job.stop()
    assert (job.wait(), yard.ps()) == (143, [])


def test_a_lease_holds_devices_against_everyone(yard, cli):
    with yard.reserve(Gpus(count="all"), name="notebook") as lease:
        seen = subprocess.check_output(["printenv", "GPUYARD_DEVICES"], env=os.environ | lease.env)
        assert seen.decode().strip().split(",") == [grant.device_id for grant in lease.grants]
        assert cli.states() == {"notebook": "running"}
        assert "is a lease" in cli("logs", "notebook", status=1).stderr
        with pytest.raises(gpuyard.NoRoom) as caught:
            yard.reserve(no_wait=True)
        assert len(caught.value.reasons) == 8
        with pytest.raises(gpuyard.WaitTimeout, match="in use by notebook"):
            yard.reserve(timeout_seconds=0.05)
        job = yard.run(["true"])
        assert [status.state for status in yard.ps()] == ["running", "queued"]
    assert job.wait() == 0
    lease.release()


def test_closing_the_yard_releases_its_leases(cli):
    with gpuyard.Yard(simulate="dgx-h100") as yard:
        yard.reserve()
        assert len(cli.json("ps")) == 1
    assert cli.json("ps") == []


def test_a_killed_launchers_lease_lasts_as_long_as_what_it_launched(cli):
    script = """
import os, subprocess, gpuyard
lease = gpuyard.Yard().reserve()
subprocess.Popen(["cat"], env=os.environ | lease.env)
os.kill(os.getpid(), 9)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env=cli.env, stdin=subprocess.PIPE
    ) as launcher:
        assert launcher.wait() == -9
        assert len(cli.json("ps")) == 1
    eventually(lambda: cli.json("ps") == [])


def test_threads_take_turns_and_leak_nothing(yard):
    holding = set()

    def work(_):
        with yard.reserve(Gpus(count=3)) as lease:
            ids = {grant.device_id for grant in lease.grants}
            assert holding.isdisjoint(ids)
            holding.update(ids)
            yard.ps()
            holding.difference_update(ids)

    work(0)
    descriptors = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(60)))
    assert yard.ps() == []
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda yard: yard.run("python train.py"), "command"),
        (lambda yard: yard.run([]), "command"),
        (lambda yard: yard.run(["sleep", 5]), "command"),
        (lambda yard: yard.run(["true"], gpus=2), "gpus"),
        (lambda yard: yard.run(["true"], env={"N": 1}), "env.N"),
        (lambda yard: yard.run(["true"], priority="high"), "priority"),
        (lambda yard: yard.reserve("8Gi"), "gpus"),
        (lambda yard: yard.reserve(name="a/b"), "name"),
        (lambda yard: yard.apply({"name": "x"}), "workload"),
        (lambda yard: Gpus(count=True), "count"),
        (lambda yard: Gpus(devices="0"), "devices"),
        (lambda yard: Gpus(strict="no"), "strict"),
    ],
)
def test_bad_arguments_are_refused_by_name(yard, call, field):
    with pytest.raises(gpuyard.InvalidInput, match=f"^{field}: ") as caught:
        call(yard)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert yard.ps(all=True) == []


def test_a_request_that_can_never_fit_fails_at_once(yard):
    with pytest.raises(gpuyard.NeverFits):
        yard.reserve(Gpus(memory="100Gi"))


def test_every_public_name_resolves():
    assert [getattr(gpuyard, name).__name__ for name in gpuyard.__all__] == gpuyard.__all__


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["-c", "import gpuyard"], {"msgspec", "click"}),
        (["-m", "gpuyard", "devices", "--format", "json"], {"rich", "yaml", "sqlite3", "pynvml"}),
        (["-m", "gpuyard", "run", "--", "true"], {"rich", "yaml", "subprocess", "pynvml"}),
    ],
)
def test_a_command_imports_only_what_it_uses(cli, arguments, unwanted):
    command = [sys.executable, "-X", "importtime", *arguments]
    report = subprocess.run(command, env=cli.env, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "gpuyard" in imported
    assert imported.isdisjoint(unwanted)
