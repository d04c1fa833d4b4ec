"""Users who have not run `setup`, and name no state folder."""

import json
import os
import signal
import sys

import pytest

import gpuyard
from gpuyard.ledger.claims import Claims
from tests.support.cli import Cli, eventually
from tests.support.team import ALICE, BOB


@pytest.fixture
def host(cli, tmp_path):
    """A simulated host that no other test's claims are on."""
    if os.path.isdir("/var/lib/gpuyard"):
        pytest.skip("this machine has a shared ledger")
    path = tmp_path / "host.json"
    path.write_text(cli("snapshot").stdout)
    return path


@pytest.fixture
def private(cli, host, tmp_path):
    users = []

    def log_in():
        (home := tmp_path / f"user{len(users)}").mkdir()
        env = cli.env | {"XDG_STATE_HOME": str(home), "GPUYARD_SIMULATE": str(host)}
        del env["GPUYARD_HOME"]
        users.append(Cli(home, env))
        return users[-1]

    yield log_in
    for user in users:
        if names := list(user.states()):
            user("stop", "--grace", 0, *names, status=None)


def test_two_unix_users_are_not_granted_one_card(member, host, public_python):
    alice, bob = member(ALICE), member(BOB)
    (shared := alice.folder.parent / "host.json").write_text(host.read_text())
    for user in (alice, bob):
        user.env |= {"HOME": str(user.folder), "GPUYARD_SIMULATE": str(shared)}
        user.env["GPUYARD_HOME"] = ""
    alice.hold("first", "--device", 0, "--gpu-memory", "1Gi")
    assert bob.granted("--gpu-memory", "1Gi") == ["1"]
    refused = bob("run", "--no-wait", "--device", 0, "true", status=75).stderr
    assert f"device 0: in use by uid {ALICE}'s private ledger" in refused
    assert alice.granted("--gpu-memory", "1Gi") == ["0"]
    bob("run", "-d", "--name", "second", "--device", 0, "true")
    alice.finish("first")
    bob("wait", "second")


def test_a_claim_outlives_a_killed_keeper_and_dies_with_the_job(private):
    first, second = private(), private()
    first.hold("job", "--device", 0)
    pid = first.json("get", "job")["pid"]
    first.kill_keeper()
    assert second.granted("--device", 0) == []
    os.killpg(pid, signal.SIGKILL)
    eventually(lambda: second.granted("--device", 0))


def test_a_released_lease_frees_its_card_although_a_forked_child_lives_on(private):
    first, second = private(), private()
    script = """
import os, sys, gpuyard
with gpuyard.Yard().reserve(gpuyard.Gpus(devices=[0])):
    if os.fork() == 0:
        os.close(1)
        os.read(os.pipe()[0], 1)
    print(flush=True), input()
print(flush=True), input()
"""
    holder = Cli(first.folder, first.env, [sys.executable, "-c"]).start(script)
    try:
        holder.stdout.readline()
        assert second.granted("--device", 0) == []
        print(file=holder.stdin, flush=True)
        holder.stdout.readline()
        assert second.granted("--device", 0) == ["0"]
    finally:
        os.killpg(holder.pid, signal.SIGKILL)
        holder.communicate()


def test_ledgers_that_race_each_get_a_card_of_their_own(private):
    users = [private() for _ in range(4)]
    script = """
import json, gpuyard
yard = gpuyard.Yard()
yard.ps(), print(flush=True), input()
print(json.dumps([yard.reserve().grants[0].device_label for _ in range(2)]), flush=True), input()
"""
    racers = [Cli(x.folder, x.env, [sys.executable, "-c"]).start(script) for x in users]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    labels = [label for racer in racers for label in json.loads(racer.stdout.readline())]
    for racer in racers:
        racer.communicate("\n")
    assert sorted(labels) == list("01234567")


def test_the_later_of_two_claims_made_at_once_gives_way(host, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUYARD_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "first"))
    first = gpuyard.Yard(simulate=host)
    assert first.ps() == []
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "second"))
    second, make, rivals = gpuyard.Yard(simulate=host), Claims.make, []

    def after_a_rival(claims, grants):
        monkeypatch.setattr(Claims, "make", make)
        rivals.append(first.reserve())
        return make(claims, grants)

    monkeypatch.setattr(Claims, "make", after_a_rival)
    with first, second:
        leases = [second.reserve(), *rivals]
        assert [lease.grants[0].device_label for lease in leases] == ["1", "0"]
