"""Dependencies, retries, reruns and hooks."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.support.cli import eventually, is_running, read_when_written

HOOK = 'echo "$GPUYARD_NAME $GPUYARD_STATE $GPUYARD_REASON $GPUYARD_EXIT_CODE $WORD" >> ends'


def submit(cli, name, script, *flags, status=0):
    return cli("run", "-d", "--name", name, *flags, "--", "sh", "-c", script, status=status)


def kill_helpers(cli):
    """Stopped first, or each would replace the other."""
    pids = [*cli.helpers("yard-supervisor"), *cli.helpers("yard-keeper")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    eventually(lambda: not any(map(is_running, pids)))


def test_a_dependant_holds_no_card_and_keeps_none(cli):
    cli.hold("train", "--rm")
    assert (
        "starts after train"
        in submit(cli, "eval", "true", "--after", "train", "--gpus", "all").stderr
    )
    status = cli.json("get", "eval")
    assert (status["reason"], status["after"], status["queue_position"]) == (
        "dependency",
        ["train"],
        None,
    )
    cli("run", "--no-wait", "--gpus", "7", "--", "true")
    (cli.folder / "train.done").touch()
    cli("wait", "eval")


def test_a_failure_ends_a_whole_chain_and_says_why(cli):
    cli.hold("a")
    submit(cli, "b", "touch ran", "--after", "a")
    submit(cli, "c", "touch ran", "--after", "b")
    submit(cli, "tidy", "true", "--after-any", "c")
    cli("stop", "a")
    cli("wait", "tidy")
    ends = [cli.json("get", name) for name in "bc"]
    assert [(each["state"], each["reason"], each["message"]) for each in ends] == [
        ("failed", "dependency", "it needed a, which was stopped"),
        ("failed", "dependency", "it needed b, which failed"),
    ]
    assert "it needed a" in cli("run", "--after", "a", "--", "touch", "ran", status=125).stderr
    assert not (cli.folder / "ran").exists()

    (cli.folder / "a.done").touch()
    assert "b needs a, which was stopped" in cli("rerun", "b", status=1).stderr
    assert cli("rerun", "c", "a", "b").stdout.split() == ["a", "b", "c"]
    cli("wait", "c")
    assert (cli.folder / "ran").exists()


def test_a_label_an_array_and_a_task_can_be_waited_for(cli):
    for name in "ab":
        cli.hold(name, "--label", "stage=1")
    submit(cli, "s", "echo $GPUYARD_TASK >> order", "--array", "0-2%1", "--after", "stage=1")
    submit(cli, "all", "echo all >> order", "--after", "s")
    cli.finish("a")
    assert cli.json("get", "s")["after"] == ["b"]
    cli.finish("b")
    cli("wait", "all")
    assert (cli.folder / "order").read_text().split() == ["0", "1", "2", "all"]

    cli.hold("blocker", "--gpus", "all")
    submit(cli, "t", "exit $GPUYARD_TASK", "--array", "0-1")
    submit(cli, "first", "true", "--after", "t[0]")
    cli.finish("blocker")
    cli("wait", "first")


@pytest.mark.parametrize("end", ["succeeded", "failed"])
def test_a_task_of_a_waiting_array_can_be_waited_for_and_stopped(cli, end):
    cli.hold("prep", "--rm")
    submit(cli, "s", "echo $GPUYARD_TASK >> order", "--array", "0-2", "--after", "prep")
    submit(cli, "eval", "true", "--after", "s[1]")
    cli("stop", "s[2]")
    assert cli.json("get", "s[1]")["after"] == ["prep"]
    if end == "succeeded":
        (cli.folder / "prep.done").touch()
    else:
        cli("stop", "prep")
    cli.until("eval", end)
    cli("wait", "s", status=1 if end == "succeeded" else 125)
    order = cli.folder / "order"
    ran = sorted(order.read_text().split()) if order.exists() else []
    assert ran == (["0", "1"] if end == "succeeded" else [])


def test_a_job_is_removed_whole_while_its_hook_starts(cli):
    for _ in range(4):
        submit(cli, "j", "sleep 600", "--on-end", "echo ran >> ends")
        cli("rm", "--force", "j")
    eventually(lambda: read_when_written(cli.folder / "ends").count("ran") == 4)
    assert cli.in_state("workloads/*") == []


def test_unknown_names_and_cycles_are_refused(cli):
    def apply(name, *after, status=0):
        workload = {"name": name, "after": after, "containers": [{"command": ["sleep", "600"]}]}
        return cli("apply", "-d", "-f", "-", input=json.dumps(workload), status=status).stderr

    apply("train")
    assert "Did you mean 'train'" in submit(
        cli, "x", "true", "--after", "trian", status=2
    ).stderr.replace('"', "'")
    assert "no workload of yours has" in submit(cli, "x", "true", "--after", "k=v", status=2).stderr
    assert "itself" in submit(cli, "x", "true", "--after", "x", status=2).stderr
    apply("eval", "train")
    apply("report", "eval")
    assert "train after report after eval after train" in apply("train", "report", status=2)
    assert cli.states() == {"train": "running", "eval": "queued", "report": "queued"}


def test_a_dependency_holds_when_every_helper_and_the_ledger_are_lost(cli):
    cli.hold("train")
    submit(cli, "eval", "test -e train.done", "--after", "train")
    kill_helpers(cli)
    cli.in_state("ledger.db")[0].unlink()
    assert cli.states() == {"train": "running", "eval": "queued"}
    kill_helpers(cli)
    (cli.folder / "train.done").touch()
    cli("wait", "eval")


def test_retries_end_at_the_first_success_and_each_attempt_has_its_log(cli):
    script = 'echo "try $GPUYARD_ATTEMPT"; [ "$GPUYARD_ATTEMPT" = 2 ]'
    assert (
        cli("run", "--name", "a", "--retries", "5", "--", "sh", "-c", script).stdout
        == "try 1\ntry 2\n"
    )
    assert cli("logs", "--previous", "a").stdout == "try 1\n"
    submit(cli, "b", "exit 7", "--retries", "1")
    cli("wait", "b", status=7)
    assert cli.json("get", "b")["attempt"] == 2


def test_a_rerun_has_the_command_folder_environment_and_input_of_the_submission(cli):
    (folder := cli.folder / "work").mkdir()
    script = 'echo "$PWD $WORD $GPUYARD_ATTEMPT"; cat'
    options = {"cwd": folder, "env": cli.env | {"WORD": "s3cret", "PWD": str(folder)}}
    cli("run", "-di", "--name", "back", "--", "sh", "-c", script, input="in\n", **options)
    cli("run", "--name", "front", "--", "sh", "-c", script, input="", **options)
    cli("wait", "back")
    cli("rerun", "back", "front")
    cli("wait", "back", "front")
    assert cli("logs", "back").stdout == f"{folder} s3cret 2\nin\n"
    assert cli("logs", "front").stdout == f"{folder} s3cret 2\n"
    cli.hold("live")
    assert "live is running" in cli("rerun", "live", status=1).stderr
    cli("rm", "back", "front")
    assert not [x for x in cli.in_state("*") if x.is_file() and b"s3cret" in x.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "script", "end"),
    [
        ((), "true", "succeeded  0"),
        (("-d", "--rm"), "exit 3", "failed error 3"),
        (("-d", "--time-limit", "0.1s"), "sleep 600", "failed time_limit 124"),
        (
            ("-d", "--array", "0-2", "--retries", "1"),
            "exit $((GPUYARD_ATTEMPT - 2))",
            "succeeded  0",
        ),
    ],
    ids=["foreground", "removed", "time limit", "array with retries"],
)
def test_a_hook_runs_once_however_the_job_ends(cli, flags, script, end):
    env = cli.env | {"WORD": "own"}
    cli("run", "--name", "j", "--on-end", HOOK, *flags, "--", "sh", "-c", script, env=env)
    assert read_when_written(cli.folder / "ends") == f"j {end} own"
    cli("ps")
    assert (cli.in_state("hooks/*"), len((cli.folder / "ends").read_text().splitlines())) == ([], 1)


def test_a_hook_from_the_settings_gets_the_log_and_runs_for_a_job_that_never_started(cli):
    cli.env["GPUYARD_ON_END"] = (
        'cat "$GPUYARD_LOG" > "$GPUYARD_NAME.end"; echo "$GPUYARD_MESSAGE" >> "$GPUYARD_NAME.end"'
    )
    submit(cli, "a", "echo output; sleep 600", "--gpus", "all")
    submit(cli, "b", "true")
    cli("stop", "b", "--reason", "$(touch hacked)")
    assert read_when_written(cli.folder / "b.end") == "stopped on request: $(touch hacked)"
    eventually(lambda: cli("logs", "a").stdout)
    cli("stop", "a")
    assert read_when_written(cli.folder / "a.end").startswith("output")
    assert not (cli.folder / "hacked").exists()


def test_a_hook_runs_though_no_helper_saw_the_end(cli):
    cli.hold("j", "--on-end", HOOK)
    pid = cli.json("get", "j")["pid"]
    kill_helpers(cli)
    (cli.folder / "j.done").touch()
    eventually(lambda: not is_running(pid))
    cli("ps")
    assert read_when_written(cli.folder / "ends") == "j succeeded  0"


def test_a_status_has_the_folder_the_log_and_whether_the_script_has_changed(cli):
    (script := cli.folder / "Train_Model.sh").write_text("echo one\n")
    cli.hold("first", "--gpus", "all")
    name = cli("run", "-d", "--", "sh", script.name).stdout.strip()
    assert name.startswith("train-model-")
    script.touch()
    assert cli.json("get", name)["changed_script"] is None
    script.write_text("echo two\n")
    assert cli.json("get", name)["changed_script"] == str(script)
    cli.finish("first")
    cli("wait", name)
    script.write_text("echo one\n")
    status = cli.json("get", name)
    assert (status["changed_script"], status["working_dir"]) == (str(script), str(cli.folder))
    with open(status["log_path"]) as log:
        assert log.read() == "two\n"


def test_get_names_the_log_of_a_hook_that_has_failed(cli):
    cli("run", "--name", "j", "--on-end", "exit 7", "--", "true")
    path = eventually(lambda: cli.json("get", "j")["hook_log_path"])
    assert Path(path).read_text() == "gpuyard: the hook exited with status 7\n"
    assert path in cli("get", "j").stdout


def test_the_foreground_tells_of_a_retry_during_its_pause(cli):
    run = cli.start("run", "--name", "j", "--retries", "20", "--", "sh", "-c", "exit 4")
    assert any("of 20 is to come: exited with status 4" in line for line in run.stderr)
    cli("stop", "j")
