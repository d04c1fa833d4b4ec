import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import nvml
from tests.support.cli import (
    eventually,
    is_running,
    keeper_of,
    parents_of,
    read_when_written,
)

# Prints before and after the file NAME.done appears, and exits with the given status.
SCRIPT = """
echo "$0 began"; echo $$ >> "$0.starts"
while [ ! -e "$0.done" ]; do sleep 0.1; done
echo "$0 ended"; exit $1
"""


def submit(cli, name, *flags, exit_code=0):
    cli("run", "-d", "--name", name, *flags, "--", "sh", "-c", SCRIPT, name, exit_code)


def pid_of(cli, name):
    """Wait until the job has begun, without running a command that could help it along."""
    return int(read_when_written(cli.folder / f"{name}.starts"))


def let_end(cli, *names):
    for name in names:
        (cli.folder / f"{name}.done").touch()


def outcomes(cli):
    return {s["name"]: (s["state"], s["exit_code"]) for s in cli.json("ps", "--all")}


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_running(pid))


def record_versions(cli):
    return {json.loads(path.read_text())["version"] for path in cli.in_state("status.json")}


def assert_ran_once_and_whole(cli, *names):
    for name in names:
        assert cli("logs", name).stdout == f"{name} began\n{name} ended\n"
        assert len((cli.folder / f"{name}.starts").read_text().split()) == 1


def assert_nothing_is_left(cli):
    eventually(lambda: not (cli.helpers("yard-keeper") or cli.helpers("yard-supervisor")))
    assert len(cli.granted("--gpus", "all")) == 8
    assert [path.read_text() for path in cli.in_state("helpers.log")] == []


def wait_until_supervisor_sleeps(cli):
    """Wait until it watches a holder's lifeline beside its own, and so has finished starting."""
    (pid,) = cli.helpers("yard-supervisor")

    def lifelines():
        paths = set()
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                paths.add(os.readlink(fd))
        return [path for path in paths if "/ledger/holders/" in path]

    eventually(lambda: len(lifelines()) > 1)


@pytest.fixture
def busy_host(cli, installation):
    """A host on which the release has one ended, three running and two queued workloads."""
    installation.install_release()
    let_end(cli, "ended")
    submit(cli, "ended", exit_code=3)
    cli("wait", "ended", status=3)
    submit(cli, "whole", "--gpus", "6", exit_code=7)
    submit(cli, "share", "--gpu-memory", "10Gi")
    submit(cli, "timed", "--gpus", "1", "--time-limit", "1h")
    submit(cli, "next", "--gpus", "all", exit_code=5)
    submit(cli, "last", "--gpus", "all", "--gpu-memory", "10Gi", "--priority=-1")
    assert record_versions(cli) == {1}
    wait_until_supervisor_sleeps(cli)
    return cli


def assert_lists_and_reads_all(cli):
    assert outcomes(cli) == {
        "ended": ("failed", 3),
        **dict.fromkeys(("whole", "share", "timed"), ("running", None)),
        **dict.fromkeys(("next", "last"), ("queued", None)),
    }
    assert_ran_once_and_whole(cli, "ended")
    assert cli("logs", "whole").stdout == "whole began\n"
    assert cli.json("get", "share")["grants"][0]["memory_bytes"] == 10 << 30


def assert_queue_runs_in_order(cli):
    """The share ends first, or the last in the queue would fit beside it and pass the other."""
    let_end(cli, "share")
    cli("wait", "share", status=None)
    let_end(cli, "whole")
    parents_of(pid_of(cli, "next"))  # Only today's code has these.
    cli.until("next", "running")  # Its command begins while it is still `starting`.
    assert cli.states() == {"next": "running", "last": "queued"}
    let_end(cli, "next", "last")
    cli("wait", "last")
    assert_ran_once_and_whole(cli, "next", "last")


def test_workloads_go_on_under_the_helpers_of_the_release(busy_host, installation):
    cli = busy_host
    keepers = [keeper_of(pid_of(cli, name)) for name in ("whole", "share", "timed")]
    (supervisor,) = cli.helpers("yard-supervisor")
    installation.install_current()
    assert_lists_and_reads_all(cli)
    assert all(map(is_running, keepers))

    cli("resize", "share", "--gpu-memory", "20Gi")
    assert cli.json("get", "share")["grants"][0]["memory_bytes"] == 20 << 30
    cli("stop", "timed")
    assert_queue_runs_in_order(cli)
    assert outcomes(cli) == {
        "ended": ("failed", 3),
        "whole": ("failed", 7),
        "share": ("succeeded", 0),
        "timed": ("stopped", 143),
        "next": ("failed", 5),
        "last": ("succeeded", 0),
    }
    assert_ran_once_and_whole(cli, "whole", "share")
    eventually(lambda: not is_running(supervisor))
    assert_nothing_is_left(cli)
    cli("rm", "--ended")
    assert outcomes(cli) == {}


def test_workloads_go_on_if_the_helpers_of_the_release_were_killed(busy_host, installation):
    cli = busy_host
    jobs = [pid_of(cli, name) for name in ("whole", "share", "timed")]
    kill(*cli.helpers("yard-supervisor"), *map(keeper_of, jobs))
    installation.install_current()
    assert_lists_and_reads_all(cli)
    assert all(map(is_running, jobs))

    cli("stop", "timed")
    assert_queue_runs_in_order(cli)
    # In the release, only a job's keeper could learn its exit status.
    assert outcomes(cli) == {
        "ended": ("failed", 3),
        "whole": ("failed", None),
        "share": ("failed", None),
        "timed": ("stopped", None),
        "next": ("failed", 5),
        "last": ("succeeded", 0),
    }
    assert cli.json("get", "whole")["reason"] == "lost"
    assert_ran_once_and_whole(cli, "whole", "share")
    assert_nothing_is_left(cli)


def test_the_queue_runs_though_no_command_follows_the_upgrade(busy_host, installation):
    cli = busy_host
    installation.install_current()
    let_end(cli, "whole", "share", "timed", "next", "last")
    pid_of(cli, "last")
    cli("wait", "last")
    assert outcomes(cli)["next"] == ("failed", 5)
    assert_ran_once_and_whole(cli, "next", "last")
    assert_nothing_is_left(cli)


def test_a_share_that_the_release_starts_after_the_upgrade_keeps_its_status(driver, installation):
    """Its keeper is forked from the old supervisor, and imports more when it checks the share."""
    cli = driver([nvml.card(0)])
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    installation.install_release()
    submit(cli, "whole")
    script = "sleep 1; touch checked; exit 5"
    cli("run", "-d", "--name", "next", "--gpu-memory", "1Gi", "sh", "-c", script)
    wait_until_supervisor_sleeps(cli)
    installation.install_current()
    let_end(cli, "whole")
    eventually((cli.folder / "checked").exists)
    cli("wait", "next", status=5)


def test_a_time_limit_from_the_release_still_counts_from_the_start(cli, installation):
    installation.install_release()
    submit(cli, "timed", "--time-limit", "1h")
    kill(*cli.helpers("yard-supervisor"), keeper_of(pid_of(cli, "timed")))
    (path,) = cli.in_state("timed/status.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"started_at": record["started_at"] - 3600}))
    installation.install_current()
    cli("wait", "timed", status=124)
    assert cli.json("get", "timed")["reason"] == "time_limit"


def test_a_foreground_run_of_the_release_is_listed_and_gives_its_exit_status(cli, installation):
    installation.install_release()
    client = cli.start("run", "--name", "front", "--gpus=all", "sh", "-c", SCRIPT, "front", 7)
    pid_of(cli, "front")
    installation.install_current()
    submit(cli, "next")
    assert cli.states() == {"front": "running", "next": "queued"}
    let_end(cli, "front", "next")
    assert (client.communicate()[0], client.returncode) == ("front began\nfront ended\n", 7)
    cli("wait", "next")
    assert outcomes(cli) == {"front": ("failed", 7), "next": ("succeeded", 0)}


def test_a_newer_installation_replaces_the_supervisor_and_the_keeper(cli, installation):
    installation.install_current()
    submit(cli, "whole", "--gpus", "all", exit_code=7)
    submit(cli, "next")
    older = [*cli.helpers("yard-supervisor"), *cli.helpers("yard-keeper")]
    assert len(older) == 2
    installation.install_current()

    let_end(cli, "whole")
    job = pid_of(cli, "next")
    eventually(lambda: not any(map(is_running, older)))
    parent, _ = parents_of(job)
    assert Path(f"/proc/{parent}/exe").resolve(strict=True).is_relative_to(cli.env["PYTHONPATH"])
    let_end(cli, "next")
    cli("wait", "next")
    assert outcomes(cli) == {"whole": ("failed", 7), "next": ("succeeded", 0)}
    assert_ran_once_and_whole(cli, "whole", "next")
    assert_nothing_is_left(cli)
