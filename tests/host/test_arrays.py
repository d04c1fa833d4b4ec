"""Arrays: many tasks from one command."""

import json
import os
import signal

import pytest

import gpuyard
from gpuyard import Gpus
from gpuyard.model.arrays import parse_array
from tests.support.cli import eventually
from tests.support.team import ALICE, BOB
from tests.support.terminal import Terminal

NOTE = 'echo "$GPUYARD_TASK_ID $GPUYARD_ATTEMPT" >> runs'
UNTIL_DONE = NOTE + '; while [ ! -e "done$GPUYARD_TASK_ID" -a ! -e done ]; do sleep 0.05; done'


def sweep(cli, script, *flags, status=0):
    return cli("run", "-d", "--name", "s", *flags, "--", "sh", "-c", script, status=status)


def runs(cli):
    path = cli.folder / "runs"
    return (
        sorted(tuple(map(int, x.split())) for x in path.read_text().splitlines())
        if path.exists()
        else []
    )


def counts(cli, name="s"):
    return {state: count for state, count in cli.json("get", name)["tasks"].items() if count}


@pytest.mark.parametrize(
    ("text", "ids", "at_once"),
    [
        ("0-3", [0, 1, 2, 3], None),
        ("7", [7], None),
        ("0-15:4%2", [0, 4, 8, 12], 2),
        ("10-11, 1,3-5:2", [1, 3, 5, 10, 11], None),
    ],
)
def test_ranges_are_read_as_slurm_reads_them(text, ids, at_once):
    parsed = parse_array(text)
    assert ([parsed.id_at(at) for at in range(len(parsed))], parsed.max_parallel) == (ids, at_once)
    assert [parsed.position_of(each) for each in [*ids, 999]] == [*range(len(ids)), None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a range"),
        ("5-1", "runs backwards"),
        ("1-5:0", "a step of 0"),
        ("0-9%0", "is not a range"),
        ("1..9", "is not a range"),
        ("0-5,5-9", "overlap at task 5"),
        ("0-1000000", "the most is 1,000,000"),
        ("0-" + "9" * 5000, "is not a range"),
    ],
)
def test_a_bad_range_is_refused(text, cause):
    with pytest.raises(gpuyard.InvalidInput, match=f"^array: .*{cause}"):
        gpuyard.Workload(containers=[gpuyard.Container(command=["true"])], array=text)


def test_an_array_is_one_row_and_each_task_runs_once(cli):
    sweep(cli, f'{UNTIL_DONE}; echo "task $GPUYARD_TASK"', "--array", "0-38:2%3")
    eventually(lambda: len(runs(cli)) == 3)
    (status,) = cli.json("ps")
    assert (status["name"], status["state"], len(status["grants"])) == ("s", "running", 3)
    assert counts(cli) == {"queued": 17, "running": 3}
    cli("wait", "s[2]", "--for", "running")
    assert [cli.json("get", f"s[{at}]")["state"] for at in (2, 38)] == ["running", "queued"]
    assert "has no task 1" in cli("get", "s[1]", status=1).stderr
    assert "has not ended" in cli("rm", "s", status=1).stderr
    last = cli.start("logs", "-f", "s[38]")
    (cli.folder / "done").touch()
    assert "s: 20 succeeded" in cli("wait", "s").stderr
    assert runs(cli) == [(at, 1) for at in range(0, 40, 2)]
    assert last.communicate()[0] == "task 38\n"
    assert cli("logs", "s").stdout.startswith("==> s[0] <==\ntask 0\n==> s[2] <==\ntask 2\n")
    cli("rm", "s")
    assert (cli.json("ps", "--all"), cli.in_state("workloads/*")) == ([], [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"\n{text}\n  \n".encode("utf-16"),
    ],
    ids=["windows", "utf-16 with blank lines"],
)
def test_a_line_of_a_task_file_is_data(cli, save):
    lines = ["--lr 0.1", "$(touch hacked); 'é' `id`", "-n"]
    (cli.folder / "tasks").write_bytes(save("\n".join(lines)))
    flags = "--name", "s", "--each", "tasks", "--output", "out-{task}"
    assert cli("run", *flags, "--", "printenv", "GPUYARD_TASK").stdout == ""
    assert [(cli.folder / f"out-{at}").read_text() for at in range(3)] == [f"{x}\n" for x in lines]
    assert not (cli.folder / "hacked").exists()


def test_a_task_file_with_nothing_to_run_is_refused(cli):
    for data, cause in ((b" \n", "has no task"), (b"abcd\0e\n", "NUL"), (b"x" * 40_000, "30,000")):
        (cli.folder / "tasks").write_bytes(data)
        assert cause in sweep(cli, "true", "--each", "tasks", status=2).stderr
    assert cli.json("ps", "--all") == []


def test_failures_are_listed_and_only_they_are_rerun(cli):
    script = f'{NOTE}; [ -e mended ] || exit $((GPUYARD_TASK_ID % 2 * 3)); echo "$WORD"'
    failed = cli(
        "run",
        "--name",
        "s",
        "--array",
        "0-3",
        "--",
        "sh",
        "-c",
        script,
        status=1,
        env=cli.env | {"WORD": "kept"},
    )
    assert "s[1] failed: exit status 3" in failed.stderr
    assert "rerun s --failed" in failed.stderr
    (cli.folder / "mended").touch()
    cli("rerun", "s", "--failed", cwd="/")
    cli("wait", "s")
    assert runs(cli) == [(0, 1), (1, 1), (1, 2), (2, 1), (3, 1), (3, 2)]
    assert cli("logs", "s[3]").stdout == "kept\n"
    assert cli.json("get", "s")["started_at"] == cli.json("get", "s[1]")["started_at"]
    assert "nothing of s has failed" in cli("rerun", "s", "--failed").stderr
    cli("rerun", "s[0]")
    cli("wait", "s")
    assert (len(runs(cli)), counts(cli)) == (7, {"succeeded": 4})


def test_too_many_failures_stop_the_rest(cli):
    sweep(cli, f"{NOTE}; exit 1", "--array", "0-99999%1", "--max-failures", "2", "--retries", "0")
    cli("wait", "s", status=1)
    assert (len(runs(cli)), counts(cli)) == (2, {"failed": 2, "stopped": 99_998})
    assert cli.json("get", "s")["reason"] == "max_failures"
    assert "never started" in cli.json("get", "s[99999]")["message"]
    assert [task["name"] for task in cli.json("ps", "--tasks", "s")] == ["s[0]", "s[1]"]
    cli("rerun", "s[10]")
    cli("wait", "s", status=1)
    assert runs(cli) == [(0, 1), (1, 1), (10, 1)]


def test_a_time_limit_that_a_running_task_is_past_is_refused(cli):
    sweep(cli, UNTIL_DONE, "--array", "0-1%1")
    eventually(lambda: cli.json("get", "s[0]")["state"] == "running")
    assert "s[0] has already run" in cli("update", "s", "--time-limit", "0.001s", status=1).stderr
    assert cli.json("get", "s")["time_limit_seconds"] is None


def test_tasks_that_others_wait_for_keep_their_order_and_stop_at_too_many_failures(cli):
    cli.hold("first", "--gpus", "all")
    sweep(cli, f"{NOTE}; exit 1", "--array", "0-9%1", "--max-failures", "1")
    for at in (2, 0, 1):
        cli("run", "-d", "--after", f"s[{at}]", "--", "true")
    cli.finish("first")
    cli("wait", "s", status=1)
    assert runs(cli) == [(0, 1)]
    late = cli("run", "-d", "--after", "s[9]", "--", "true")
    assert "it needed s[9], which was stopped" in late.stderr


def test_an_array_pauses_while_its_folder_is_missing_and_tells_of_a_changed_script(cli):
    (folder := cli.folder / "work").mkdir()
    (script := cli.folder / "task.sh").write_text("true")
    cli.hold("first", "--gpus", "all")
    cli("run", "-d", "--name", "s", "--array", "0-29", "-w", folder, "--", "sh", script)
    folder.rmdir()
    script.write_text("true; true")
    cli.finish("first")
    status = eventually(lambda: (found := cli.json("get", "s"))["reason"] == "postponed" and found)
    assert "work" in status["message"]
    assert len(cli.json("ps", "--tasks", "s")) <= 16
    folder.mkdir()
    cli("wait", "s")
    assert (counts(cli), cli.json("get", "s")["changed_script"]) == ({"succeeded": 30}, str(script))


def test_preempted_tasks_go_on_before_new_ones_begin(cli):
    sweep(cli, UNTIL_DONE, "--array", "0-19", "--preemptible")
    eventually(lambda: len(runs(cli)) == 8)
    cli("run", "--gpus", "all", "--priority", "1", "--", "true")
    eventually(lambda: len(runs(cli)) == 16)
    assert runs(cli) == [(at, attempt) for at in range(8) for attempt in (1, 2)]


def test_one_task_or_all_can_be_held_and_stopped(cli):
    sweep(cli, UNTIL_DONE, "--array", "0-5%1")
    eventually(lambda: runs(cli))
    cli("stop", "s[1]")
    cli("hold", "s[2]")
    cli("stop", "s[0]")
    eventually(lambda: (3, 1) in runs(cli))
    cli("hold", "s")
    (cli.folder / "done3").touch()
    cli("wait", "s[3]")
    cli("run", "--gpus", "all", "--", "true")
    assert (cli.json("get", "s")["reason"], len(runs(cli))) == ("held", 2)
    cli("release", "s")
    eventually(lambda: (4, 1) in runs(cli))
    cli("stop", "s")
    assert counts(cli) == {"succeeded": 1, "stopped": 5}
    assert [task for task, _ in runs(cli)] == [0, 3, 4]
    assert (cli.json("get", "s")["state"], len(cli.granted("--gpus", "all"))) == ("stopped", 8)


def test_a_sweep_goes_on_when_its_supervisor_is_killed(cli):
    sweep(cli, UNTIL_DONE, "--array", "0-19%2")
    eventually(lambda: len(runs(cli)) == 2 and cli.helpers("yard-keeper"))
    (supervisor,) = cli.helpers("yard-supervisor")
    os.kill(supervisor, signal.SIGKILL)
    (cli.folder / "done").touch()
    eventually(lambda: len(runs(cli)) == 20)  # With no command to help it.
    cli("wait", "s")
    assert runs(cli) == [(at, 1) for at in range(20)]


def test_tasks_whose_files_a_power_cut_took_run_after_all(cli):
    cli.hold("first", "--gpus", "all")
    sweep(cli, NOTE, "--array", "0-2")
    (supervisor,) = cli.helpers("yard-supervisor")
    cli.kill_keeper()
    os.kill(supervisor, signal.SIGKILL)
    (states,) = cli.in_state("task-states")
    states.write_bytes(b"bb\0")
    cli.finish("first")
    cli("wait", "s")
    assert runs(cli) == [(0, 1), (1, 1), (2, 1)]


def test_a_colleague_sees_one_row_and_gets_the_next_card(member):
    alice, bob = member(ALICE), member(BOB)
    sweep(alice, UNTIL_DONE, "--array", "0-499")
    eventually(lambda: len(runs(alice)) == 8)
    assert "number 1 in the queue" in bob("run", "-d", "--name", "one", "--", "true").stderr
    seen = bob.json("ps")[0]
    assert (seen["tasks"]["queued"], len(seen["grants"]), seen["command"]) == (492, 8, None)
    (alice.folder / "done0").touch()
    bob("wait", "one")
    assert len(runs(alice)) <= 9


def test_a_terminal_shows_a_bar_and_ctrl_c_stops_the_sweep(cli):
    terminal = Terminal(cli.env | {"TERM": "xterm", "COLUMNS": "120"})
    try:
        terminal.type(f"{cli.program[0]} run --name s --array 0-99%2 -- sleep 600\n", "2 running")
        terminal.type("\x03", "prompt> ")
    finally:
        terminal.hang_up()
    assert counts(cli) == {"stopped": 100}


def test_from_a_file_and_from_python(cli, yard):
    main = {"command": ["sh", "-c", 'echo "$GPUYARD_TASK"; sleep $GPUYARD_TASK']}
    workload = {"name": "s", "containers": [main], "tasks": ["0", "600"]}
    (path := cli.folder / "w.json").write_text(json.dumps(workload))
    cli("apply", "-d", "-f", path)
    assert "unchanged" in cli("apply", "-d", "-f", path).stderr
    path.write_text(json.dumps(workload | {"tasks": ["0", "0.0", "0.00"]}))
    assert "replaced" in cli("apply", "-f", path).stderr
    assert counts(cli) == {"succeeded": 3}

    job = yard.run(["sh", "-c", 'exit "$GPUYARD_TASK"'], each=["0", "4"], gpus=Gpus(memory="1Gi"))
    assert job.wait() == 1
    assert [(task.name, task.exit_code) for task in job.tasks(["failed"])] == [
        (f"{job.name}[1]", 4)
    ]
    assert job.status().tasks == gpuyard.TaskCounts(succeeded=1, failed=1)
