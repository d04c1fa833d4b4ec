"""SIGKILL, at chosen moments and at random ones."""

import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest

from gpuyard import Gpus
from gpuyard.system import procfs
from tests.support.cli import (
    UNTIL_FILE,
    eventually,
    is_running,
    parent_of,
    parents_of,
    read_when_written,
)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def kill_helpers(cli, job_pid):
    for pid in (*eventually(lambda: cli.helpers("yard-keeper")), *reversed(parents_of(job_pid))):
        kill(pid)


@pytest.mark.parametrize("victim", ["yard-keeper", "yard-parent", "yard-standby"])
def test_killing_one_helper_loses_no_exit_status_and_no_output(cli, tmp_path, victim):
    # More than a pipe holds, so that a job whose output nobody took would stall.
    script = f"echo first; {UNTIL_FILE[2]}; seq 50000; touch done; exit 7"
    cli("run", "-d", "--name", "job", "--", "sh", "-c", script, "go")
    (pid,) = eventually(lambda: cli.helpers(victim))
    kill(pid)
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    cli("wait", "job", status=7)
    assert cli("logs", "job").stdout.split() == ["first", *map(str, range(1, 50001))]


def test_a_keeper_that_is_killed_in_a_grace_period_does_not_turn_a_stop_into_success(cli):
    script = f"trap 'touch asked' TERM; touch ready; {UNTIL_FILE[2]}"
    cli("run", "-d", "--name", "job", "--grace", 600, "--", "sh", "-c", script, "go")
    eventually((cli.folder / "ready").exists)
    stopper = cli.start("stop", "job")
    eventually((cli.folder / "asked").exists)
    stopper.kill()
    (keeper,) = cli.helpers("yard-keeper")
    os.kill(keeper, signal.SIGSTOP)
    (cli.folder / "go").touch()
    eventually(lambda: not cli.helpers("yard-parent"))
    kill(keeper)
    cli("wait", "job", status=None)
    assert cli.json("get", "job")["reason"] == "requested"


def test_a_hundred_jobs_at_once_on_two_idle_cards(yard, cli, tmp_path):
    gpus = Gpus(memory="20%", devices=[0, 1])
    script = f'echo "$1" >> started; {UNTIL_FILE[2]}'
    jobs = [yard.run(["sh", "-c", script, "go", str(at)], gpus=gpus) for at in range(100)]
    statuses = yard.ps()
    assert [status.state for status in statuses] == ["running"] * 10 + ["queued"] * 90
    assert Counter(g.device_label for s in statuses for g in s.grants) == {"0": 5, "1": 5}
    assert (len(cli.helpers("yard-keeper")), len(cli.helpers("yard-supervisor"))) == (1, 1)
    (tmp_path / "go").touch()
    assert [job.wait() for job in jobs] == [0] * 100
    assert sorted(map(int, (tmp_path / "started").read_text().split())) == list(range(100))


def test_a_log_reader_and_then_the_supervisor_are_killed(cli):
    script = "while echo tick; do [ -e $0 ] && exit 5; sleep 0.05; done"
    for name in ("run-0", "run-1"):
        cli("run", "-d", "--name", name, "--gpus", "4", "--", "sh", "-c", script, f"{name}.done")
    for at in range(5):
        flags = "--name", f"wait-{at}", "--gpus", "4", "--priority", at % 2, "-e", f"N={at}"
        cli("run", "-d", *flags, "--", "printenv", "N")
    before = cli.json("ps")
    follower = cli.start("logs", "-f", "run-0")
    assert follower.stdout.readline() == "tick\n"
    follower.kill()
    (supervisor,) = cli.helpers("yard-supervisor")
    kill(supervisor)

    assert cli.json("ps") == before
    assert len(cli.helpers("yard-supervisor")) == 1
    for name in ("run-0", "run-1"):
        (cli.folder / f"{name}.done").touch()
        cli("wait", name, status=5)
    for at in range(5):
        assert cli("logs", "-f", f"wait-{at}").stdout == f"{at}\n"


def test_the_queue_moves_on_after_its_supervisor_is_killed_with_no_command_run(cli, tmp_path):
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "--", "sh", "-c", "echo ran > out")
    kill(cli.helpers("yard-supervisor")[0])
    (tmp_path / "all.done").touch()
    assert read_when_written(tmp_path / "out") == "ran"


def test_a_job_whose_helpers_are_all_killed_keeps_its_devices_and_is_adopted(cli, tmp_path):
    closes_everything = (
        "import os, time; os.closerange(3, 999); print(1, flush=True); time.sleep(600)"
    )
    cli(
        "run", "-d", "--name", "job", "--gpus", "all", "--", sys.executable, "-c", closes_everything
    )
    eventually(lambda: cli("logs", "job").stdout)
    before = cli.json("get", "job")
    kill_helpers(cli, before["pid"])

    cli("run", "--no-wait", "--", "true", status=75)
    assert cli.json("get", "job") == before
    cli("stop", "job")
    assert not is_running(before["pid"])
    assert cli.states("--all") == {"job": "stopped"}


def test_workers_that_outlive_every_helper_and_their_parent_are_found_and_ended(cli, tmp_path):
    worker = (
        "import os, time; os.closerange(3, 999); os.setsid();"
        "print(os.getpid(), flush=True); time.sleep(600)"
    )
    script = f"trap '' TERM; {sys.executable} -c '{worker}' > worker & wait"
    cli("run", "-d", "--name", "job", "--gpus", "all", "--grace", "600", "--", "sh", "-c", script)
    worker = int(read_when_written(tmp_path / "worker"))
    main = parent_of(worker)
    kill_helpers(cli, main)
    kill(main)

    cli("run", "--no-wait", "--", "true", status=75)
    cli("stop", "job", "--grace", "0")
    assert not is_running(worker)
    cli("run", "--no-wait", "--", "true")


def test_a_waiter_notices_a_holder_that_dies_without_a_word(cli, tmp_path):
    holder = cli.start("run", "--name", "all", "--gpus", "all", "--", "sleep", "600")
    cli.until("all", "running")
    waiters = [
        cli.start("run", "--name", f"w{at}", "--gpus", "all", "--", "true") for at in range(3)
    ]
    order = sorted(range(3), key=lambda at: cli.until(f"w{at}", "queued")["submitted_at"])
    waiters[order[0]].kill()
    os.killpg(holder.pid, signal.SIGKILL)
    assert [waiters[at].wait() for at in order] == [-9, 0, 0]
    status = cli.json("get", "all")
    assert (status["state"], status["exit_code"]) == ("failed", None)


def test_who_counts_as_alive(monkeypatch):
    me = procfs.ProcessId.of(os.getpid())
    reused_pid = procfs.ProcessId(me.pid, me.start_ticks - 1, me.boot_id, me.pid_namespace)
    before_reboot = procfs.ProcessId(me.pid, me.start_ticks, "another boot", me.pid_namespace)
    elsewhere = procfs.ProcessId(me.pid, 2**50, me.boot_id, "pid:[1]")
    assert [p.liveness() for p in (me, reused_pid, before_reboot)] == ["alive", "dead", "dead"]
    monkeypatch.setattr(procfs, "sees_host_pids", lambda: False)
    assert elsewhere.liveness() == "unknown"
    monkeypatch.setattr(procfs, "sees_host_pids", lambda: True)
    assert elsewhere.liveness() == "dead"


# Each job proves that it is alone on its half of a card by locking one of the card's two files.
WITNESS = """
echo "$1" >> started
for half in 1 2; do
    exec 9> "$CUDA_VISIBLE_DEVICES.$half"
    if flock -n 9; then sleep 0.2; echo "$1" >> finished; exit; fi
done
echo "$1" >> overbooked
"""


@pytest.mark.parametrize("seed", [1, 2])
def test_fifty_concurrent_runs_with_random_sigkills(cli, tmp_path, seed):
    chance = random.Random(seed)
    (tmp_path / "witness.sh").write_text(WITNESS)
    share = "--gpu-memory", "50%", "--device", "0", "--device", "1"
    runs = {}
    for at in range(50):
        name, detach = f"job-{at}", ["-d"] if at % 2 else []
        runs[name] = cli.start("run", *detach, *share, "--name", name, "sh", "witness.sh", name)

    # Until the first is under way there is nothing to interrupt but Python's start-up.
    eventually(lambda: cli.in_state("workloads/*"))
    killed, helpers_killed = set(), 0
    while (len(killed) < 15 or not helpers_killed) and (
        alive := [name for name, run in runs.items() if run.poll() is None]
    ):
        time.sleep(chance.uniform(0, 0.15))
        if len(killed) < 15:
            killed.add(name := chance.choice(alive))
            with suppress(ProcessLookupError):
                chance.choice([os.kill, os.killpg])(runs[name].pid, signal.SIGKILL)
        for pid in cli.helpers(chance.choice(["yard-keeper", "yard-supervisor"]))[:1]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                helpers_killed += 1
    eventually(
        lambda: cli.json("ps") == [] and all(r.poll() is not None for r in runs.values()), 150
    )
    eventually(lambda: cli.json("ps") == [])

    assert killed and helpers_killed
    assert not (tmp_path / "overbooked").exists()
    assert max(Counter((tmp_path / "started").read_text().split()).values()) == 1
    finished = set((tmp_path / "finished").read_text().split())
    accepted = {name for name, run in runs.items() if run.returncode == 0}
    assert accepted <= finished
    for name in runs.keys() - killed - accepted:
        # Its keeper was killed before the command began or as it ended, and it said so.
        stderr = runs[name].stderr.read()
        assert runs[name].returncode == 125, stderr
        assert name not in finished or "exit status is unknown" in stderr
    cli("run", "--no-wait", "--gpus", "all", "--", "true")
    leftovers = [path.name for path in cli.in_state("holders/*")]
    assert [
        name for name in leftovers if not name.startswith(("supervisor-", "keeper-", "."))
    ] == []
