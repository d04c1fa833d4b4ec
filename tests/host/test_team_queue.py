"""Three Unix users on one server: fair share, backfill, preemption, and root's hand."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cli import Cli, eventually, read_when_written
from tests.support.team import ALICE, BOB, CAROL, write_rules

# Notes each start, and saves its work at USR1.
SAVES = """
trap 'echo saved >> $0.log; exit 0' USR1
echo "start $GPUYARD_ATTEMPT" >> $0.log
while [ ! -e $0.done ]; do sleep 0.05; done
"""


def saver(cli, name, *flags):
    flags = "--preemptible", "--warn-signal", "USR1", *flags
    cli("run", "-d", "--name", name, *flags, "--", "sh", "-c", SAVES, name)
    read_when_written(cli.folder / f"{name}.log")


def test_one_members_flood_does_not_bury_a_colleagues_job(member):
    alice, bob, carol = member(ALICE), member(BOB), member(CAROL)
    alice.hold("first", "--gpus", "all")
    flood = (
        "import gpuyard; y = gpuyard.Yard(); [y.run(['sleep', '600']) for _ in range(80)]; print(0)"
    )
    Cli(alice.folder, alice.env, alice.program[:1], **alice.popen)("-c", flood)
    bob.hold("one")
    carol.hold("other")
    places = {each["name"]: each["queue_position"] for each in bob.json("ps")}
    assert (places["one"], places["other"], max(filter(None, places.values()))) == (1, 2, 82)
    alice.finish("first")
    bob.until("one", "running")
    carol.until("other", "running")
    eventually(lambda: list(alice.states().values()).count("running") == 8)


def test_a_short_job_uses_the_cards_that_are_kept_for_a_large_one(member):
    alice, bob, carol = member(ALICE), member(BOB), member(CAROL)
    alice.hold("week", "--time-limit", "7d")
    queued = bob("run", "-d", "--name", "all", "--gpus", "8", "--", "true").stderr
    assert "number 1 in the queue, and starts within 7d (firm)" in queued
    status = carol.json("get", "all")
    assert (status["start_is_firm"], len(status["kept_devices"])) == (True, 8)
    carol("run", "--no-wait", "--time-limit", "1m", "--", "true")
    long = carol("run", "--dry-run", "--time-limit", "8d", "--", "true").stdout
    assert (json.loads(long)["state"], json.loads(long)["queue_position"]) == ("queued", 2)
    carol.hold("brief", "--time-limit", "1h")
    assert "started early" in carol("update", "brief", "--time-limit", "8d", status=1).stderr
    carol("update", "brief", "--time-limit", "30m")
    carol.finish("brief")
    alice.finish("week")
    bob("wait", "all")


def test_a_firm_start_stays_firm_whatever_is_guessed_of_later_jobs(cli):
    cli.hold("first", "--gpus", "7", "--time-limit", "2h")
    cli.hold("next", "--gpus", "2", "--time-limit", "4h")
    cli.hold("open-ended")
    cli.hold("last", "--time-limit", "5h")
    assert [cli.json("get", name)["start_is_firm"] for name in ("next", "last")] == [True, False]


def test_a_preempted_process_saves_returns_to_the_queue_and_runs_again(member):
    alice, bob, carol = member(ALICE), member(BOB), member(CAROL)
    saver(alice, "spare", "--gpus", "4")
    carol.hold("steady", "--gpus", "4")
    bob.hold("too-large", "--gpus", "8", "--priority", "1")
    assert alice.json("get", "spare")["attempt"] == 1
    bob("stop", "too-large")

    bob.hold("urgent", "--gpus", "2", "--time-limit", "10m")
    bob.until("urgent", "running")
    status = alice.json("get", "spare")
    assert (status["state"], status["reason"], status["attempt"]) == ("queued", "preempted", 2)
    assert "preempted" in alice("logs", "spare").stdout
    bob.finish("urgent")
    alice.until("spare", "running")
    alice.finish("spare")
    assert (alice.folder / "spare.log").read_text() == "start 1\nsaved\nstart 2\n"
    assert carol.json("get", "steady")["attempt"] == 1


def test_a_preemptible_job_borrows_beyond_its_owners_cap_and_gives_back(member):
    alice, bob = member(ALICE), member(BOB)
    write_rules("max_devices = 2", alice.env["GPUYARD_HOME"])
    saver(alice, "spare", "--gpus", "8")
    bob("run", "--gpus", "2", "--", "true")
    eventually(lambda: "start 2" in (alice.folder / "spare.log").read_text())


def test_a_member_who_edits_the_ledger_cannot_have_a_job_preempted_or_timed_out(member):
    alice, bob = member(ALICE), member(BOB)
    bob.hold("first", "--gpus", "all")
    alice.hold("job")
    (path,) = Path(alice.env["GPUYARD_HOME"]).glob("simulated/*/ledger/ledger.db")

    def spoil():
        with closing(sqlite3.connect(path, timeout=30)) as ledger, ledger:
            edit = "'$.preemptible', json('true'), '$.time_limit_seconds', 0.001"
            ledger.execute(f"UPDATE entries SET entry = json_set(entry, {edit}) WHERE name = 'job'")
            for uid, standing in ((ALICE, '{"gpu_seconds": -1e308, "as_of": 1e300}'), (BOB, "\0{")):
                ledger.execute("INSERT OR REPLACE INTO standings VALUES (?, ?)", (uid, standing))

    spoil()
    bob.finish("first")
    pid = alice.until("job", "running")["pid"]
    spoil()
    bob("run", "-d", "--name", "urgent", "--gpus", "all", "--priority", "9", "--", "true")
    alice("update", "job", "--priority", "1")  # This wakes its keeper.
    assert alice.json("get", "job")["pid"] == pid
    alice.finish("job")
    bob("wait", "urgent")
    assert alice.json("get", "job")["attempt"] == 1


def test_root_stops_and_holds_a_members_work_with_a_reason(member, monkeypatch):
    alice, bob = member(ALICE), member(BOB)
    root = Cli("/", alice.env | {"SECRET": "root's"}, alice.program)
    alice.hold("hog", "--gpus", "all", "--on-end", "id -u > hook; env >> hook")
    alice.hold("next")
    assert "--user" in root("stop", "hog", status=1).stderr
    assert "only root" in bob("stop", "hog", "--user", ALICE, status=1).stderr
    root("hold", "next", "--user", ALICE, "--reason", "until Monday")
    root("stop", "hog", "--user", ALICE, "--reason", "the fan is broken")
    assert [alice.json("get", name)["message"] for name in ("hog", "next")] == [
        "stopped by root: the fan is broken",
        "held by root: until Monday",
    ]
    assert read_when_written(alice.folder / "hook").startswith(f"{ALICE}")
    helpers = alice.helpers("yard-keeper") + alice.helpers("yard-supervisor")
    assert not any(b"SECRET" in Path(f"/proc/{pid}/environ").read_bytes() for pid in helpers)
    assert {
        x.lstat().st_uid for x in Path(alice.env["GPUYARD_HOME"]).glob(f"**/users/{ALICE}/**/*")
    } == {ALICE}
    for verb in ("release", "hold"):
        assert "is held by root: until Monday" in alice(verb, "next", status=1).stderr
    write_rules('max_priority = 0\nmax_time_limit = "1h"')
    root("update", "next", "--user", ALICE, "--priority", "5", "--time-limit", "2h")
    assert alice.json("get", "next")["time_limit_seconds"] == 7200
    root("release", "next", "--user", ALICE)
    alice.until("next", "running")


def test_the_warning_comes_before_the_time_limit(cli):
    flags = "--time-limit", "10m", "--warn-signal", "USR1@60"
    cli("run", "-d", "--name", "j", *flags, "--", "sh", "-c", SAVES, "j")
    read_when_written(cli.folder / "j.log")
    cli("update", "j", "--time-limit", "61s")
    cli("wait", "j")
    assert (cli.folder / "j.log").read_text() == "start 1\nsaved\n"


def test_hold_and_update_change_a_job_in_place(cli):
    cli.hold("first", "--gpus", "all", "--time-limit", "1h")
    for name in "ab":
        cli.hold(name, "--gpus", "all")
    front = cli.start("run", "--name", "front", "--gpus", "all", "--", "true")
    cli.until("front", "queued")
    assert "Stop it instead" in cli("hold", "first", status=1).stderr
    cli("hold", "a", "front")
    cli("update", "first", "--time-limit", "none")
    assert cli.json("get", "first")["time_limit_seconds"] is None
    cli.finish("first")
    cli.until("b", "running")
    cli("release", "a", "front")
    cli("update", "front", "--priority", "5")
    cli.finish("b")
    assert front.wait() == 0
    cli.until("a", "running")
    assert "already run" in cli("update", "a", "--time-limit", "0.001s", status=1).stderr


def test_apply_changes_priority_and_time_limit_without_a_restart(cli):
    def apply(**fields):
        workload = {"name": "w", "containers": [{"command": ["sleep", "600"]}]} | fields
        stderr = cli("apply", "-d", "-f", "-", input=json.dumps(workload)).stderr
        status = cli.json("get", "w")
        return (
            status["pid"],
            status["priority"],
            status["time_limit_seconds"],
            "unchanged" in stderr,
        )

    pid, *_ = apply(time_limit="1h")
    assert apply(time_limit="2h", priority=3) == (pid, 3, 7200, False)
    assert apply(time_limit="2h", priority=3) == (pid, 3, 7200, True)
    assert apply(time_limit="1h") == (pid, 0, 3600, False)


@pytest.mark.parametrize(
    ("rules", "flags", "cause"),
    [
        ("max_priority = 2", ("--priority", "3"), "--priority: is more than the 2"),
        ('max_time_limit = "1h"', ("--time-limit", "none"), "--time-limit"),
    ],
)
def test_the_rules_hold_at_submission_and_at_an_update(cli, rules, flags, cause):
    write_rules(rules)
    assert cause in cli("run", *flags, "--", "true", status=2).stderr
    cli.hold("j")
    assert cause in cli("update", "j", *flags, status=1).stderr


def test_a_rerun_is_held_to_the_rules_of_its_own_day(cli):
    cli("run", "--name", "j", "--gpus", "4", "--priority", "9", "--", "true")
    write_rules("max_priority = 2")
    assert "priority of j is more than the 2" in cli("rerun", "j", status=1).stderr
    cli("update", "j", "--priority", "1")
    write_rules("max_devices = 2")
    assert "2 devices" in cli("rerun", "j", status=1).stderr
    write_rules('default_time_limit = "1h"')
    cli("rerun", "j")
    cli("wait", "j")
    assert cli.json("get", "j")["time_limit_seconds"] == 3600


def test_no_time_limit_can_be_asked_for_and_the_queue_has_a_length(cli):
    write_rules('default_time_limit = "1h"\nmax_queued = 1')
    cli.hold("a", "--gpus", "all", "--time-limit", "none")
    assert cli.json("get", "a")["time_limit_seconds"] is None
    cli.hold("b", "--array", "0-99")
    assert "1 workload in the queue" in cli("run", "-d", "--", "true", status=75).stderr
    cli("run", "--gpus", "0", "--", "true")
