"""A shutdown starts nothing, and what it cuts short has not succeeded."""

import os
import signal
from contextlib import suppress

import pytest

from tests.support.cli import (
    eventually,
    is_running,
    keeper_of,
    parent_of,
    parents_of,
    process_state,
    read_when_written,
)

HELPERS = "yard-supervisor", "yard-keeper", "yard-standby", "yard-parent"


def terminate_all(cli, *job_pids):
    """Stop them all first, as systemd does, so that none acts before the others have the signal."""
    pids = [*(pid for name in HELPERS for pid in cli.helpers(name)), *job_pids]
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    eventually(lambda: not any(map(is_running, pids)))


def start(cli, name, on_term, *flags):
    script = f"trap '{on_term}' TERM; echo $$ > {name}.pid; while :; do sleep 0.05; done"
    cli("run", "-d", "--name", name, *flags, "--", "sh", "-c", script)
    return int(read_when_written(cli.folder / f"{name}.pid"))


def test_a_shutdown_starts_no_queued_job_and_the_next_command_does(cli, tmp_path):
    pid = start(cli, "slow", "sleep 0.5; exit 1", "--gpus", "all")
    cli("run", "-d", "--name", "next", "--", "touch", "began")
    terminate_all(cli, pid)
    assert [cli.helpers(name) for name in HELPERS] == [[]] * 4
    assert not (tmp_path / "began").exists()
    cli("wait", "next")


def test_a_job_that_saves_its_work_and_exits_0_has_not_succeeded(cli):
    terminate_all(cli, start(cli, "train", "echo saved; exit 0"))
    status = cli.json("get", "train")
    assert (status["state"], status["reason"]) == ("failed", "shutdown")
    assert cli("wait", "train", status=None).returncode != 0
    assert cli("logs", "train").stdout.endswith("saved\n")


@pytest.mark.parametrize("has_keeper", [False, True])
def test_a_shutdown_counts_though_the_standby_is_the_last_to_get_a_processor(cli, has_keeper):
    job = start(cli, "train", "exit 0")
    parent, standby = parents_of(job)
    if not has_keeper:
        cli.kill_keeper()
    os.kill(standby, signal.SIGSTOP)
    eventually(lambda: process_state(standby) == "T")
    # A session's end sends both, and a process that has both pending reads SIGHUP first.
    os.kill(standby, signal.SIGHUP)
    for pid in (standby, parent, job):
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(parent))
    if has_keeper:
        assert cli.json("get", "train")["state"] != "succeeded"
    os.kill(standby, signal.SIGCONT)
    assert cli.until("train", "failed")["reason"] == "shutdown"


def test_a_job_that_ends_just_after_its_parent_alone_got_sigterm_ends_as_it_chooses(cli):
    job = start(cli, "train", "sleep 600 & exit 0")
    for pid in (parents_of(job)[0], job):
        os.kill(pid, signal.SIGTERM)
    cli("wait", "train")


def test_a_job_that_alone_gets_sigterm_ends_as_it_chooses(cli):
    os.kill(start(cli, "train", "exit 0"), signal.SIGTERM)
    cli("wait", "train")


def test_a_server_with_a_restart_policy_comes_back(cli, tmp_path):
    first = start(cli, "server", "rm server.pid; exit 0", "--restart", "on-failure:1")
    terminate_all(cli, first)
    cli("ps")
    assert int(read_when_written(tmp_path / "server.pid")) != first
    assert cli.until("server", "running")["attempt"] == 2


@pytest.mark.parametrize("has_keeper", [True, False])
def test_a_foreground_job_that_exits_with_0_at_a_shutdown_has_not_succeeded(cli, has_keeper):
    script = "trap 'exit 0' TERM; echo $$ > pid; while :; do sleep 0.05; done"
    client = cli.start("run", "--name", "job", "--", "sh", "-c", script)
    job = int(read_when_written(cli.folder / "pid"))
    cli.until("job", "running")
    if not has_keeper:
        os.kill(keeper_of(job), signal.SIGKILL)
        eventually(lambda: parent_of(job) == client.pid)
    # With no SIGSTOP first, since a client stops when its job does.
    for pid in (parent_of(job), client.pid, job):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    client.wait()
    status = cli.json("get", "job")
    assert (status["state"], status["reason"], status["exit_code"]) == ("failed", "shutdown", 143)
