"""`--restart` for local jobs."""

from tests.support.cli import UNTIL_FILE, eventually

COUNTS = 'echo "attempt $GPUYARD_ATTEMPT"; exit $0'


def test_on_failure_stops_at_its_count_and_each_attempt_keeps_its_log(cli):
    script = COUNTS.replace("; exit", "; while [ ! -e go ]; do sleep 0.05; done; exit")
    cli("run", "-d", "--name", "job", "--restart", "on-failure:2", "sh", "-c", script, 3)
    follower = cli.start("logs", "-f", "job")
    assert follower.stdout.readline() == "attempt 1\n"
    (cli.folder / "go").touch()
    assert follower.stdout.read() == "attempt 2\nattempt 3\n"
    cli("wait", "job", status=3)
    status = cli.json("get", "job")
    assert (status["attempt"], status["reason"]) == (3, "error")
    assert cli("logs", "job", "--previous").stdout == "attempt 2\n"


def test_on_failure_leaves_a_job_that_has_succeeded(cli):
    cli("run", "-d", "--name", "job", "--restart", "on-failure", "sh", "-c", COUNTS, 0)
    cli("wait", "job")
    assert cli.json("get", "job")["attempt"] == 1


def test_always_goes_on_until_it_is_stopped(cli):
    cli("run", "-d", "--name", "job", "--restart", "always", "sh", "-c", COUNTS, 0)
    eventually(lambda: cli.json("get", "job")["attempt"] > 2)
    cli("stop", "job")
    assert cli.states("--all") == {"job": "stopped"}
    eventually(lambda: not cli.helpers("yard-supervisor") and not cli.helpers("yard-keeper"))


def test_it_restarts_with_no_command_though_its_keeper_is_killed(cli, tmp_path):
    script = f"touch attempt-$GPUYARD_ATTEMPT; {UNTIL_FILE[2]}; rm go"
    cli("run", "-d", "--restart", "always", "sh", "-c", script, "go")
    cli.kill_keeper()
    (tmp_path / "go").touch()
    eventually((tmp_path / "attempt-2").exists)


def test_a_job_in_the_foreground_cannot_restart(cli):
    assert "--detach" in cli("run", "--restart", "always", "true", status=2).stderr


def test_a_job_that_is_stopped_between_attempts_shows_the_last_ones_log(cli, tmp_path):
    (tmp_path / "folder").mkdir()
    # Without its folder, the second attempt never begins.
    script = "echo the cause; rmdir ../folder; exit 1"
    cli("run", "-d", "--name", "job", "--restart", "always", "-w", "folder", "sh", "-c", script)
    eventually(lambda: cli.json("get", "job")["reason"] == "postponed")
    assert cli("logs", "job").stdout == "the cause\n"
    cli("stop", "job")
    assert cli("logs", "job").stdout == "the cause\n"
