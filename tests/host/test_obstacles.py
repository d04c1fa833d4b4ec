"""A job runs as it was submitted, and what is in its way for a while only delays it."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gpuyard
from tests.support.cli import GPUYARD, Cli, eventually, process_state
from tests.support.team import ALICE, TEAM

# Root could otherwise raise its limits and its priority again.
AS_ANY_USER = ["setpriv", "--bounding-set", "-sys_nice,-sys_resource"] * (os.geteuid() == 0)


def sleeping_supervisor(cli):
    """The one that waits, and not the short-lived process that forks it."""

    def found():
        pids = cli.helpers("yard-supervisor")
        return (
            len(pids) == 1
            and os.getsid(pids[0]) != pids[0]
            and process_state(pids[0]) == "S"
            and pids[0]
        )

    return eventually(found)


def test_the_limits_of_an_earlier_submitter_do_not_pass_to_a_later_job(cli):
    show = "sh", "-c", "echo $(nice) $(ulimit -n) $(ulimit -Hn) $(ulimit -t)"
    lowered = 'ulimit -n 256 -t 600; exec nice -n 19 "$@"'
    plain = Cli(cli.folder, cli.env, [*AS_ANY_USER, GPUYARD])
    low = Cli(cli.folder, cli.env, [*AS_ANY_USER, "bash", "-c", lowered, "bash", GPUYARD])
    cli.hold("all", "--gpus", "all")
    low("run", "-d", "--name", "low", "--", *show)
    plain("run", "-d", "--name", "normal", "--", *show)
    cli.finish("all")
    assert cli("logs", "-f", "normal").stdout == subprocess.check_output(show, text=True)
    assert cli("logs", "-f", "low").stdout == f"{min(os.nice(0) + 19, 19)} 256 256 600\n"


def test_a_job_has_the_groups_of_the_login_that_submitted_it(member):
    old_login = member(ALICE)
    groups = {"extra_groups": [TEAM.gr_gid, 61999]}
    new_login = Cli(old_login.folder, old_login.env, old_login.program, **old_login.popen | groups)
    old_login.hold("all", "--gpus", "all")
    for name, login in (("old", old_login), ("new", new_login)):
        login("run", "-d", "--name", name, "--", "id", "-G")
    old_login.finish("all")
    has_group = ["61999" in old_login("logs", "-f", name).stdout for name in ("old", "new")]
    assert has_group == [False, True]


def test_a_share_holds_though_the_first_supervisors_installation_is_gone(cli, tmp_path):
    shutil.copytree(Path(gpuyard.__file__).parent, tmp_path / "old/gpuyard")
    cli.hold("all", "--gpus", "all")
    share = "--gpu-memory", "8Gi", "--", "true"
    cli("run", "-d", "--name", "old", *share, env=cli.env | {"PYTHONPATH": f"{tmp_path}/old"})
    eventually(lambda: cli.helpers("yard-supervisor"))
    shutil.rmtree(tmp_path / "old")
    cli("run", "-d", "--name", "new", *share)
    cli.finish("all")
    for name in ("new", "old"):
        cli("wait", name)
        (grant,) = cli.json("get", name)["grants"]
        assert (name, grant["isolation"], grant["isolation_note"]) == (name, "library", "")


def test_a_suspended_supervisor_keeps_no_card_from_others(cli):
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "--name", "queued", "--gpus", "all", "--", "true")
    supervisor = sleeping_supervisor(cli)
    cli.suspend(supervisor)
    try:
        cli.finish("all")
        eventually(lambda: cli("run", "--no-wait", "true", status=None).returncode == 0)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    cli("wait", "queued")


def test_a_folder_that_is_away_postpones_its_job_and_no_other(cli, tmp_path):
    (project := tmp_path / "project").mkdir()
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "--gpus", "all", "--name", "job", "-w", project, "--", "true")
    cli("run", "-d", "--gpus", "all", "--name", "next", "--", "true")
    project.rename(tmp_path / "away")
    cli.finish("all")
    cli("wait", "next")
    status = cli.json("get", "job")
    assert (status["reason"], "cannot enter" in status["message"]) == ("postponed", True)
    (tmp_path / "away").rename(project)
    cli("wait", "job")


def test_a_supervisor_that_lacks_descriptors_says_so_and_fails_no_job(cli):
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "--name", "job", "--", "true")
    supervisor = sleeping_supervisor(cli)
    soft, hard = resource.prlimit(supervisor, resource.RLIMIT_NOFILE)
    # Enough for the ledger, but not for the pipes and files of a start.
    few = len(os.listdir(f"/proc/{supervisor}/fd")) + 5
    resource.prlimit(supervisor, resource.RLIMIT_NOFILE, (few, hard))
    cli.finish("all")
    eventually(lambda: "Too many open files" in cli.json("get", "job")["message"])
    (finding,) = (
        line for line in cli("doctor", status=None).stdout.split("\n") if "helpers " in line
    )
    assert "warning" in finding
    resource.prlimit(supervisor, resource.RLIMIT_NOFILE, (soft, hard))
    cli("wait", "job")


def test_a_run_that_could_only_start_after_its_own_parent_is_refused(cli):
    inner = GPUYARD, "run", "--", "true"
    assert "job that it runs in" in cli("run", "--gpus", "all", "--", *inner, status=2).stderr
    cli(
        "run",
        "-d",
        "--name",
        "outer",
        "--gpus",
        "all",
        "--",
        "env",
        "-u",
        "GPUYARD_WORKLOAD_ID",
        *inner,
    )
    cli("wait", "outer", status=2)
    cli("run", "--gpus", "7", "--", *inner)


def test_racing_removals_all_succeed(cli):
    for at in range(4):
        cli("run", "-d", "--name", f"job-{at}", "--", "true")
        cli("wait", f"job-{at}")
    racers = [cli.start("rm", "--ended") for _ in range(4)]
    assert [(racer.stderr.read(), racer.wait()) for racer in racers] == [("", 0)] * 4
    assert cli.json("ps", "--all") == []


def test_a_keeper_restores_its_job_in_a_state_folder_that_was_deleted(cli, tmp_path):
    cli.hold("all", "--gpus", "all")
    eventually(lambda: cli.in_state("all/watched"))
    (tmp_path / "state").rename(tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    eventually(lambda: cli.states() == {"all": "running"})
    cli("run", "--no-wait", "--", "true", status=75)
    cli.finish("all")


def test_a_time_limit_counts_elapsed_time_whatever_the_calendar_says(cli):
    a_day_behind = (
        "import sys, time; now = time.time; time.time = lambda: now() - 86400;"
        "from gpuyard.__main__ import main; main()"
    )
    behind = Cli(cli.folder, cli.env, [sys.executable, "-c", a_day_behind])
    behind.hold("job", "--time-limit", "1h")
    eventually(lambda: cli.in_state("job/watched"))
    for name in ("yard-supervisor", "yard-keeper"):
        for pid in cli.helpers(name):
            os.kill(pid, signal.SIGKILL)
    # The keeper that this starts has the true time, as if the clock had been set forward.
    eventually(lambda: cli.states() and cli.helpers("yard-keeper"))
    cli.finish("job")
