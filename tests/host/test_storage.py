"""Full disks and damaged files."""

import os
import re
import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest

import gpuyard
from tests.support.cli import UNTIL_FILE, eventually, is_running


def ledger_of(cli):
    (path,) = cli.in_state("ledger.db")
    return path


def sql(cli, statement):
    with closing(sqlite3.connect(ledger_of(cli))) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    "damage",
    [
        lambda cli: ledger_of(cli).write_bytes(b"not a database" * 999),
        lambda cli: os.truncate(ledger_of(cli), 5000),
        lambda cli: sql(cli, 'UPDATE entries SET entry = \'{"id": "../../x"}\''),
    ],
    ids=["overwritten", "truncated", "bad row"],
)
def test_a_damaged_ledger_is_a_clear_error_and_is_rebuilt(cli, damage):
    cli.hold("running", "--gpus", "all")
    cli.hold("queued")
    before = cli.json("ps")
    damage(cli)

    stderr = cli("run", "--", "true", status=125).stderr
    assert f"{ledger_of(cli)} is damaged" in stderr
    assert len(stderr.splitlines()) == 2
    cli("ps", status=1)
    assert len(cli.json("devices")["devices"]) == 8
    cli("logs", "running")
    assert is_running(before[0]["pid"])

    ledger_of(cli).unlink()
    cli("run", "--no-wait", "--", "true", status=75)
    assert cli.json("ps") == before
    cli.finish("running")
    cli.finish("queued")


def test_a_job_ends_properly_while_the_ledger_is_damaged(cli):
    cli.hold("job")
    ledger_of(cli).write_bytes(b"not a database" * 999)
    cli.finish("job")
    ledger_of(cli).unlink()
    assert cli.states("--all") == {"job": "succeeded"}


def test_a_newer_ledger_is_refused_and_left_alone(cli):
    cli("run", "--", "true")
    sql(cli, "PRAGMA user_version = 99")
    before = ledger_of(cli).read_bytes()
    assert "Upgrade gpuyard" in cli("run", "--", "true", status=125).stderr
    assert ledger_of(cli).read_bytes() == before


def test_one_damaged_record_spares_the_others_and_can_be_removed(cli):
    for name in ("good", "bad"):
        cli("run", "--name", name, "--", "true")
    cli.in_state("bad/status.json")[0].write_text("{")
    assert cli.states("--all") == {"good": "succeeded"}
    assert "gpuyard rm bad" in cli("get", "bad", status=1).stderr
    cli("rm", "bad")
    cli("run", "--name", "bad", "--", "true")


def test_the_draft_of_a_killed_process_is_cleared_once_it_is_old(cli):
    cli("ps")
    holders = ledger_of(cli).with_name("holders")
    for name in (".new-old", ".new-young"):
        os.mkfifo(holders / name)
    os.utime(holders / ".new-old", (0, 0))
    cli("run", "true")
    assert [path.name for path in holders.glob(".new-*")] == [".new-young"]


def test_a_state_folder_that_cannot_be_made(cli, tmp_path):
    (tmp_path / "state").write_text("a file")
    assert "cannot use" in cli("run", "--", "true", status=125).stderr


def test_a_full_stdout_is_an_error_and_no_traceback(cli):
    with open("/dev/full", "w") as full:
        process = cli.start("devices", "--format", "json", stdout=full)
    assert (process.stderr.read(), process.wait()) == ("gpuyard: No space left on device\n", 1)


@pytest.fixture
def small_disk(cli, tmp_path, needs_root):
    folder = tmp_path / "state"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", folder], check=True)
    yield folder
    cli.clean_up()
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        while True:
            filler.write(b"x" * 4096)


def test_a_full_disk_is_a_clear_error_and_harms_no_running_job(cli, small_disk):
    script = f"echo begun; {UNTIL_FILE[2]}; seq 20000 && exit 6"
    cli("run", "-d", "--name", "job", "--gpus", "all", "--", "sh", "-c", script, "go")
    cli.hold("queued")
    eventually(lambda: cli("logs", "job").stdout)

    fill(small_disk)
    for flags in ([], ["-d"]):
        assert "is full" in cli("run", *flags, "--gpus", "0", "--", "true", status=125).stderr
    assert cli.states("--all") == {"job": "running", "queued": "queued"}

    (cli.folder / "go").touch()
    cli("wait", "job", status=6)
    assert cli("logs", "job", "--tail", "1").stdout == "20000\n"
    (small_disk / "filler").unlink()
    eventually(lambda: cli.states() == {"queued": "running"})


def test_output_that_a_full_disk_cannot_take_is_counted_and_stalls_no_job(cli, small_disk):
    script = f"{UNTIL_FILE[2]}; head -c 3M /dev/zero && exit 6"
    cli("run", "-d", "--name", "job", "--", "sh", "-c", script, "go")
    fill(small_disk)
    (cli.folder / "go").touch()
    cli("wait", "job", status=6)
    assert cli("logs", "job").stdout == "[gpuyard: 3 MiB of output were dropped here]\n"


def test_what_the_users_own_file_cannot_take_is_in_the_status(cli, small_disk):
    cli("run", "-d", "--name", "job", "--output", small_disk / "out", "head", "-c9M", "/dev/zero")
    cli("wait", "job")
    written_mib = (small_disk / "out").stat().st_size / 2**20
    (small_disk / "out").unlink()
    size = re.fullmatch(
        r"its output file did not take (.*) MiB of its output", cli.json("get", "job")["message"]
    )
    assert float(size[1]) == round(9 - written_mib, 1)


def test_a_log_cannot_fill_the_ledgers_disk(cli, small_disk):
    cli("run", "-d", "--name", "job", "--", "sh", "-c", "yes | head -c 40M; echo last")
    cli("wait", "job")
    assert cli("logs", "job", "--tail", "1").stdout == "last\n"
    cli("run", "-d", "--", "true")


def test_a_lease_is_released_on_a_full_disk_while_its_program_lives_on(cli, small_disk):
    with gpuyard.Yard(simulate="dgx-h100") as yard:
        with yard.reserve(gpuyard.Gpus(count=8), name="lease"):
            fill(small_disk)
        # Each look tries to delete the entry, and fails.
        assert (cli.states(), cli.states()) == ({}, {})
        (small_disk / "filler").unlink()
        cli("run", "--no-wait", "--gpus", "all", "true")
    assert all(x.name.startswith("keeper-") for x in small_disk.glob("**/holders/*"))


def test_a_queued_job_that_meets_a_full_disk_at_its_turn_is_tried_again(cli, small_disk):
    with gpuyard.Yard(simulate="dgx-h100") as yard, yard.reserve(gpuyard.Gpus(count=8)):
        cli("run", "-d", "--name", "job", "--gpu-memory", "1Gi", "sh", "-c", "echo ran >> runs")
        fill(small_disk)
        # Room for the ledger to give it its turn, but not for its copy of the limiter.
        os.truncate(small_disk / "filler", (small_disk / "filler").stat().st_size - 48 * 1024)
    eventually(lambda: "tried again: the disk" in cli.json("get", "job")["message"])
    (small_disk / "filler").unlink()
    cli("wait", "job")
    assert (cli.folder / "runs").read_text() == "ran\n"
    assert cli.json("get", "job")["message"] == ""


def test_an_attempt_that_fails_on_a_full_disk_is_retried(cli, small_disk):
    script = f'echo ran >> runs; {UNTIL_FILE[2]}; [ "$GPUYARD_ATTEMPT" = 2 ]'
    cli("run", "-d", "--name", "job", "--retries", "1", "--", "sh", "-c", script, "go")
    eventually(lambda: cli.in_state("watched"))
    fill(small_disk)
    (cli.folder / "go").touch()
    assert eventually(lambda: cli.json("get", "job")["reason"]) in ("retrying", "postponed")
    (small_disk / "filler").unlink()
    cli("wait", "job")
    assert (cli.folder / "runs").read_text() == "ran\nran\n"


def test_a_task_whose_first_record_a_full_disk_cannot_take_is_tried_again(cli, needs_root):
    with ExitStack() as undo:
        with gpuyard.Yard(simulate="dgx-h100") as yard, yard.reserve(gpuyard.Gpus(count=8)):
            script = "echo $GPUYARD_TASK_ID >> runs"
            cli("run", "-d", "--name", "sweep", "--array", "1-3", "sh", "-c", script)
            # As under a quota: the ledger has room, and the owner's files have none.
            (tasks,) = cli.in_state("tasks")
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tasks], check=True)
            undo.callback(subprocess.run, ["umount", "--lazy", tasks], check=True)
            fill(tasks)
        eventually(lambda: any("is full" in x.read_text() for x in cli.in_state("helpers.log")))
        (tasks / "filler").unlink()
        cli("wait", "--timeout", "30", "sweep")
    assert sorted((cli.folder / "runs").read_text().split()) == ["1", "2", "3"]
