"""Arrays, retries, hooks and preemption of containers."""

from tests.support.cli import eventually, read_when_written
from tests.support.engines import IMAGE
from tests.support.team import ALICE, BOB, CAROL

SAVES = """
trap 'echo saved; exit 0' USR1
echo "start $GPUYARD_ATTEMPT"
[ "$GPUYARD_ATTEMPT" = 2 ] || while true; do sleep 0.1; done
"""


def test_a_sweep_retries_keeps_its_logs_and_leaves_no_container(cli, engine):
    (cli.folder / "tasks").write_text("a b\n$(c)\n")
    script = 'echo "$GPUYARD_TASK $GPUYARD_ATTEMPT"; [ "$GPUYARD_TASK_ID$GPUYARD_ATTEMPT" != 11 ]'
    flags = "--name", "s", "--each", "tasks", "--retries", "1", "--image", IMAGE
    cli("run", *flags, "--", "sh", "-c", script)
    assert cli("logs", "s").stdout == "==> s[0] <==\na b 1\n==> s[1] <==\n$(c) 2\n"
    assert cli("logs", "--previous", "s[1]").stdout == "$(c) 1\n"
    eventually(lambda: engine.leftovers() == [])


def test_the_foreground_prints_every_attempt_of_a_container_that_fails_at_once(cli, engine):
    flags = "--rm", "--retries", "1", "--image", IMAGE
    result = cli("run", *flags, "--", "sh", "-c", "echo try $GPUYARD_ATTEMPT; exit 4", status=4)
    assert result.stdout == "try 1\ntry 2\n"


def test_a_container_is_rerun_and_its_hook_gets_each_log(cli, engine):
    hook = 'cat "$GPUYARD_LOG" >> "$WORD"'
    flags = "--name", "w", "--on-end", hook, "--image", IMAGE, "-e", "WORD"
    cli(
        "run",
        *flags,
        "--",
        "sh",
        "-c",
        'echo "$WORD $GPUYARD_ATTEMPT"',
        env=cli.env | {"WORD": "kept"},
    )
    assert read_when_written(cli.folder / "kept") == "kept 1"
    cli("rerun", "w")
    assert cli("logs", "-f", "w").stdout == "kept 2\n"
    eventually(lambda: (cli.folder / "kept").read_text() == "kept 1\nkept 2\n")
    cli("rm", "w")
    assert engine.leftovers() == []


def test_a_members_container_gives_way_to_another_member(engine, open_engine, member):
    alice, bob, carol = member(ALICE), member(BOB), member(CAROL)
    alice.env |= open_engine
    carol.hold("steady", "--gpus", "4")
    flags = "--gpus", "4", "--preemptible", "--warn-signal", "USR1@60", "--image", IMAGE
    follower = alice.start("run", "--name", "w", *flags, "--", "sh", "-c", SAVES)
    assert follower.stdout.readline() == "start 1\n"
    bob("run", "--priority", "1", "--", "true")
    assert (follower.stdout.read(), follower.wait()) == ("saved\nstart 2\n", 0)
    assert alice("logs", "--previous", "w").stdout == "start 1\nsaved\n"
    assert carol.states() == {"steady": "running"}
    alice("rm", "w")
    assert engine.leftovers() == []
