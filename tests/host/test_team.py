"""Several Unix users on one ledger."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support.cli import Cli, eventually, is_running
from tests.support.team import ALICE, BOB, STRANGER, TEAM


def test_two_users_share_one_ledger_and_one_queue(member):
    alice, bob = member(ALICE), member(BOB)
    assert alice.json("devices")["state"]["shared"] is True
    alice.hold("train", "--gpus", "all", "-e", "TOKEN=s3cret")
    assert "train (uid 61001)" in bob("run", "--no-wait", "--", "true", status=75).stderr
    bob("run", "-d", "--name", "eval", "--", "id", "-u")
    front = bob.start("run", "--name", "train", "--", "id", "-u")
    eventually(lambda: len(alice.json("ps")) == 3)
    assert [
        (s["name"], s["owner"], s["state"], s["command"] is None) for s in alice.json("ps")
    ] == [
        ("train", "uid 61001", "running", False),
        ("eval", "uid 61002", "queued", True),
        ("train", "uid 61002", "queued", True),
    ]
    for command in ("stop", "rm", "logs"):
        assert "belongs to uid 61002" in alice(command, "eval", status=1).stderr

    # Nothing that Bob can read holds Alice's command or environment.
    state = alice.env["GPUYARD_HOME"]
    grep = Cli(bob.folder, bob.env, ["grep", "-rlsE", "-D", "skip"], **bob.popen)
    assert grep("s3cret|train.done", state, status=None).stdout == ""
    assert "ledger.db" in grep("train", state, status=None).stdout

    alice.finish("train")
    assert bob("logs", "-f", "eval").stdout == front.communicate()[0] == f"{BOB}\n"


def test_another_users_dead_job_is_released_and_their_living_one_is_not(member):
    alice, bob = member(ALICE), member(BOB)
    alice("run", "-d", "--name", "job", "--gpus", "all", "--", "sleep", "600")
    pid = alice.json("get", "job")["pid"]
    (keeper,) = alice.helpers("yard-keeper")
    os.kill(keeper, signal.SIGKILL)
    waiter = bob.start("run", "--name", "next", "--", "true")
    bob.until("next", "queued")
    assert is_running(pid)
    os.kill(pid, signal.SIGKILL)
    assert waiter.wait() == 0


def test_a_waiter_whose_supervisor_is_gone_blocks_nobody(member):
    alice, bob = member(ALICE), member(BOB)
    bob.hold("first", "--gpus", "all")
    alice("run", "-d", "--name", "job", "--gpus", "all", "--priority", "9", "--", "true")
    (supervisor,) = alice.helpers("yard-supervisor")
    os.kill(supervisor, signal.SIGKILL)
    bob.finish("first")
    bob("run", "--no-wait", "--gpus", "all", "--", "true")
    assert bob.states() == {"job": "queued"}
    alice("wait", "job")


def test_a_forged_entry_starts_and_signals_nothing(member):
    alice = member(ALICE)
    alice.hold("all", "--gpus", "all")
    alice("run", "-d", "--name", "real", "--", "sh", "-c", "echo once >> out")
    (path,) = Path(alice.env["GPUYARD_HOME"]).glob("simulated/*/ledger/ledger.db")
    with closing(sqlite3.connect(path)) as connection, connection:
        rows = [json.loads(row) for (row,) in connection.execute("SELECT entry FROM entries")]
        real = next(row for row in rows if row["name"] == "real")
        for forged_id, name in (("f1", "real"), ("f2", "../../active"), ("f3", "all")):
            forged = json.dumps(real | {"id": forged_id, "name": name})
            array = json.dumps(real | {"id": f"{forged_id}a", "name": name, "tasks_left": 9})
            rows = (forged_id, forged), (f"{forged_id}a", array)
            connection.executemany("INSERT INTO entries (id, entry) VALUES (?, ?)", rows)
    alice.finish("all")
    eventually(lambda: alice.json("ps") == [])
    assert (alice.folder / "out").read_text() == "once\n"


def test_a_folder_planted_in_a_users_place_is_not_trusted(member):
    alice, bob = member(ALICE), member(BOB)
    bob("run", "--", "true")
    (users,) = Path(bob.env["GPUYARD_HOME"]).glob("simulated/*/users")
    (users / str(ALICE)).mkdir()
    os.chown(users / str(ALICE), BOB, TEAM.gr_gid)
    assert "not yours alone" in alice("run", "--", "true", status=125).stderr


def test_someone_outside_the_team_is_told_so_and_gets_no_private_ledger(member):
    stranger = member(STRANGER, groups=())
    assert "Ask to join the group" in stranger("run", "--", "true", status=125).stderr
    assert len(stranger.json("devices")["devices"]) == 8


def test_devices_says_when_the_ledger_is_private(cli):
    assert "ledger is private" in cli("devices").stdout
    assert cli.json("devices")["state"]["shared"] is False


def test_setup_refuses_what_it_should_not_open_up(bare_cli, tmp_path):
    assert "no group 'no-such'" in bare_cli("setup", "--group", "no-such", status=2).stderr
    bare_cli("setup", status=2)
    (tmp_path / "state").mkdir(0o700)
    (tmp_path / "state/thesis.tex").touch()
    assert "holds other files" in bare_cli("setup", "--all-users", status=1).stderr
    assert (tmp_path / "state").stat().st_mode & 0o777 == 0o700
