"""A background workload's life, through the commands."""

import json
import os
import re
import resource
import shutil
import subprocess

import pytest

from tests.support.cli import GPUYARD, UNTIL_FILE, eventually, is_running, read_when_written

FILE = """\
name: {name}
containers:
  - command: [sh, -c, 'echo $WORD; sleep {seconds}']
    env: {{WORD: {word}}}
    gpus: {{count: 2, memory: 40Gi, compute: 50}}
"""


def test_run_logs_wait_get_rm(cli):
    flags = "-d", "--gpu-memory", "8Gi"
    name = cli("run", *flags, "--", "sh", "-c", "seq 3; echo err >&2; exit 3").stdout.strip()
    cli("wait", name, status=3)
    assert cli("logs", name).stdout == "1\n2\n3\nerr\n"
    assert [cli("logs", name, "--tail", n).stdout for n in (0, 2, 9)] == [
        "",
        "3\nerr\n",
        "1\n2\n3\nerr\n",
    ]
    status = cli.json("get", name)
    assert (status["name"], status["state"], status["exit_code"]) == (name, "failed", 3)
    (grant,) = status["grants"]
    keys = "container", "memory_bytes", "compute_percent", "isolation"
    assert [grant[key] for key in keys] == ["main", 8 << 30, None, "library"]
    assert "isolation: library" in cli("get", name).stdout
    assert (cli.json("ps"), cli.json("ps", "--all")) == ([], [status])
    assert "already have" in cli("run", "--name", name, "--", "true", status=2).stderr
    cli("rm", name)
    assert "no workload named" in cli("get", name, status=1).stderr
    cli("wait", name, status=125)


def test_following_a_log_from_the_queue_to_the_end(cli):
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "--name", "next", "--", "sh", "-c", "echo one; sleep 0.3; printf two")
    follower = cli.start("logs", "-f", "next")
    assert "still queued" in cli("wait", "next", "--timeout", "0.1", status=125).stderr
    cli.finish("all")
    cli("wait", "next", "--for", "running")
    assert follower.communicate()[0] == "one\ntwo"


def test_priority_then_arrival(cli, tmp_path):
    cli.hold("all", "--gpus", "all")
    for name, priority in (("low", -1), ("first", 0), ("urgent", 5), ("second", 0)):
        flags = "-d", "--gpus", "all", "--name", name, "--priority", priority
        cli("run", *flags, "--", "sh", "-c", f"echo {name} >> order")
    positions = {status["name"]: status["queue_position"] for status in cli.json("ps")}
    assert positions == {"all": None, "urgent": 1, "first": 2, "second": 3, "low": 4}
    cli.finish("all")
    cli("wait", "low")
    assert (tmp_path / "order").read_text().split() == ["urgent", "first", "second", "low"]
    eventually(lambda: not cli.helpers("yard-supervisor") and not cli.helpers("yard-keeper"))


def test_a_queued_job_starts_as_its_own_submitter_would_have_started_it(cli, tmp_path):
    cli.hold("all", "--gpus", "all")
    cli.hold("starts-the-supervisor")
    (tmp_path / "elsewhere").mkdir()
    script = (
        'echo "$ONLY_HERE ${PWD##*/} $(umask) $(ulimit -n)"; grep SigIgn /proc/self/status; cat'
    )
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    cli(
        *("run", "-d", "--name", "job", "--", "sh", "-c", script),
        env=cli.env | {"ONLY_HERE": "s3cret"},
        cwd=tmp_path / "elsewhere",
        umask=0o077,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (321, hard)),
    )
    cli.finish("all")
    cli("wait", "job")
    *seen, ignored = cli("logs", "job").stdout.split()
    assert seen == ["s3cret", "elsewhere", "0077", "321", "SigIgn:"]
    # Signals 32 and 33 are glibc's own, and it lets no program reset them.
    assert int(ignored, 16) & ~(0b11 << 31) == 0
    kept = [path.name for path in cli.in_state("*.json") if "s3cret" in path.read_text()]
    assert kept == ["order.json"]


def test_a_queued_job_that_cannot_start_fails_and_the_queue_moves_on(cli, tmp_path):
    cli.hold("all", "--gpus", "all")
    shutil.copy(shutil.which("true"), tmp_path / "gone")
    cli("run", "-d", "--gpus", "all", "--name", "doomed", "--", "./gone")
    cli("run", "-d", "--gpus", "all", "--name", "next", "--", "true")
    (tmp_path / "gone").unlink()
    cli.finish("all")
    cli("wait", "next")
    status = cli.until("doomed", "failed")
    assert (status["reason"], status["exit_code"]) == ("cannot_start", 127)


def test_stop_and_rm(cli, tmp_path):
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "--name", "queued", "--", "touch", "ran")
    assert "is running" in cli("rm", "all", status=1).stderr
    assert "Did you mean 'queued'" in cli("stop", "all", "queud", "queued", status=1).stderr
    assert [(s["state"], s["exit_code"]) for s in cli.json("ps", "-a")] == [
        ("stopped", 143),
        ("stopped", None),
    ]
    assert "no exit status" in cli("wait", "queued", status=125).stderr
    assert not (tmp_path / "ran").exists()
    cli("stop", "all")
    cli.hold("forced")
    cli("rm", "--ended")
    assert cli.states("--all") == {"forced": "running"}
    pid = cli.json("get", "forced")["pid"]
    cli("rm", "--force", "forced")
    assert (cli.json("ps", "--all"), is_running(pid)) == ([], False)


def test_rm_flag_forgets_it_and_a_waiter_still_gets_its_status(cli, tmp_path):
    cli("run", "--rm", "--", "true")
    cli("run", "-d", "--rm", "--name", "job", "--", "sh", "-c", f"{UNTIL_FILE[2]}; exit 4", "go")
    waiter = cli.start("wait", "job")
    fds = f"/proc/{waiter.pid}/fd"
    eventually(lambda: "spare" in subprocess.getoutput(f"ls -l {fds}"))
    (tmp_path / "go").touch()
    assert waiter.wait() == 4
    assert cli.json("ps", "--all") == []


def test_a_job_that_submits_jobs_does_not_take_them_with_it(cli):
    submit = f"{GPUYARD} run -d --gpus 5 --name"
    cli(
        "run",
        "--",
        "sh",
        "-c",
        f'for n in one two; do {submit} $n -- "$@" $n.done; done',
        "sh",
        *UNTIL_FILE,
    )
    assert cli.states() == {"one": "running", "two": "queued"}
    cli.finish("one")
    cli.finish("two")


def test_workers_are_ended_politely_then_by_force_and_only_then_is_the_card_free(cli, tmp_path):
    (tmp_path / "parent.sh").write_text("""
        sh -c 'trap "touch polite; exit" TERM; echo $$ > w1; while :; do sleep 0.05; done' &
        (setsid env -i sleep 600 & echo $! > w2)
        sh -c 'trap "" TERM; echo $$ > w3; exec sleep 600' &
        wait
    """)
    cli("run", "-d", "--gpus", "all", "--name", "job", "--grace", "600", "--", "sh", "parent.sh")
    workers = [int(read_when_written(tmp_path / name)) for name in ("w1", "w2", "w3")]
    os.kill(cli.json("get", "job")["pid"], 9)  # As the kernel does when RAM runs out.

    eventually(lambda: [is_running(pid) for pid in workers] == [False, False, True])
    assert (tmp_path / "polite").exists()
    cli("run", "--no-wait", "--", "true", status=75)
    cli("stop", "job", "--grace", "0.1")
    assert not is_running(workers[2])
    status = cli.json("get", "job")
    assert (status["state"], status["exit_code"]) == ("failed", 137)
    cli("run", "--no-wait", "--gpus", "all", "--", "true")


def test_the_status_names_the_processes_that_were_left_behind_and_ended(cli, tmp_path):
    cli("run", "-d", "--name", "job", "--", "sh", "-c", "sleep 600 & echo $! > worker")
    cli("wait", "job")
    worker = int(read_when_written(tmp_path / "worker"))
    assert f"ended: sleep (pid {worker})" in cli.json("get", "job")["message"]
    assert not is_running(worker)


def test_stop_forces_a_parent_that_ignores_it(cli, tmp_path):
    script = "trap '' TERM; sleep 600 & echo $! > worker; wait"
    cli("run", "-d", "--name", "job", "--grace", "0.2", "--", "sh", "-c", script)
    worker = int(read_when_written(tmp_path / "worker"))
    cli("stop", "job")
    status = cli.json("get", "job")
    assert (status["state"], status["exit_code"], is_running(worker)) == ("stopped", 137, False)


def test_apply_starts_keeps_and_replaces(cli, tmp_path):
    def apply(*flags, status=0, **values):
        (tmp_path / "w.yaml").write_text(FILE.format(**{"name": "chat", "seconds": 600} | values))
        return cli("apply", "-f", "w.yaml", *flags, status=status)

    assert apply(word="no", name="once", seconds=0).stdout == "no\n"
    assert apply(word="again", name="once", seconds=0).stdout == "again\n"
    assert apply("-d", word="first").stdout == "chat\n"
    pid = cli.json("get", "chat")["pid"]
    assert "unchanged" in apply("-d", word="first").stderr
    apply("-d", word="[wrong]", status=2)
    assert is_running(pid)
    apply("-d", word="second")
    assert not is_running(pid)
    eventually(lambda: cli("logs", "chat").stdout == "second\n")


def test_apply_harms_nothing_that_it_was_not_meant_to(cli, tmp_path):
    script = f"[sh, -c, '{UNTIL_FILE[2]}; exit 4', go]"
    text = f"name: svc\ncontainers:\n- {{command: {script}, working_dir: {tmp_path}}}"
    (tmp_path / "w.yaml").write_text(text)
    cli.hold("svc")
    assert "came from `run`" in cli("apply", "-d", "-f", "w.yaml", status=2).stderr
    cli.finish("svc")

    cli("apply", "-d", "-f", "w.yaml")
    assert cli.json("apply", "--dry-run", "-f", "w.yaml")["change"] == "none"
    again = cli.start("apply", "-f", tmp_path / "w.yaml", cwd="/")
    assert "unchanged" in again.stderr.readline()
    (tmp_path / "go").touch()
    assert again.wait() == 4


def test_mistakes_found_after_reading_name_their_own_source(cli, tmp_path):
    (tmp_path / "w.yaml").write_text("containers:\n- command: [env]\n  gpus: {count: 99}")
    assert "w.yaml:3: containers[0].gpus: 99" in cli("apply", "-f", "w.yaml", status=2).stderr
    cli.env["GPUYARD_SCORES"] = "larget"
    assert "gpuyard: the setting scores" in cli("apply", "-f", "w.yaml", status=2).stderr
    assert "before the command" in cli("run", "--simulate", "mixed", "true", status=2).stderr


def test_a_name_is_one_workload_or_lease_at_a_time(cli, yard):
    with yard.reserve(name="nb"):
        assert "workload named nb" in cli("run", "--name", "nb", "true", status=2).stderr
    cli("run", "--name", "nb", "true")
    cli("run", "-d", "--name", "nb", "true")
    cli("wait", "nb")
    assert "gpuyard rm nb" in cli("run", "--name", "nb", "true", status=2).stderr


def test_a_dry_run_prints_what_a_real_run_does_and_books_nothing(cli):
    flags = "--gpus", "2", "--gpu-memory", "25%", "--nics", "-e", "A=1"
    plan = json.loads(cli("run", "--dry-run", *flags, "--", "env").stdout)
    assert cli.json("ps", "--all") == []
    seen = dict(
        line.partition("=")[::2] for line in cli("run", *flags, "--", "env").stdout.splitlines()
    )
    # Each submission has an id of its own, which names the folder of its share.
    planned = {name: re.sub(r"shares/\w+", "", value) for name, value in plan["env"].items()}
    assert {name: re.sub(r"shares/\w+", "", seen[name]) for name in planned} == planned
    assert plan["env"]["NCCL_IB_HCA"] == "=mlx5_0,mlx5_1"
    assert cli.json("ps", "--all")[0]["grants"] == plan["grants"]

    cli.hold("all", "--gpus", "all")
    plan = json.loads(cli("run", "--dry-run", "--", "true").stdout)
    assert (plan["state"], plan["grants"], len(plan["reasons"])) == ("queued", [], 8)
    cli("run", "--dry-run", "--no-wait", "--", "true", status=75)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu-memory", "20"], "--gpu-memory: '20' has no unit"),
        (["--gpu-memory", "200Gi"], "devices 0-7: only 79.6 GiB in all"),
        (["--gpu-memroy", "2Gi"], "--gpu-memory"),
        (["--gpus", "9"], "can never fit"),
        (["--gpus", "some"], "--gpus: 'some'"),
        (["--gpus", "0", "--gpu-memory", "1Gi"], "--gpu-memory: is given"),
        (["--gpu-compute", "0"], "--gpu-compute: 0"),
        (["--device", "9"], "--device: this host has no device '9'"),
        (["--model", "A100"], "model is NVIDIA H100"),
        (["--name", "../up"], "--name: '../up'"),
        (["--name", "a\x1b[2J"], "--name: 'a\\x1b[2J'"),
        (["--name", "a\n"], "--name: 'a\\n'"),
        (["--grace", "nan"], "--grace: nan"),
        (["-w", "nowhere"], "--workdir:"),
        (["-e", "CUDA_VISIBLE_DEVICES=0"], "--env: gpuyard sets CUDA_VISIBLE_DEVICES itself"),
        (["-p", "80:80"], "--publish: the local backend cannot honour"),
        (["--on", "local", "--image", "busybox"], "--image: the local backend cannot honour"),
    ],
)
def test_bad_flags_exit_2_in_two_lines_and_book_nothing(cli, yard, flags, message):
    result = cli("run", "-d", *flags, "--", "true", status=2)
    assert message in result.stderr
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 2)
    assert yard.ps(all=True) == []


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("    ports: [22:22]", "w.yaml:6: containers[0].ports: the local backend cannot honour"),
        ("    comand: x", "w.yaml:6: containers[0].comand: unknown field\nDid you mean 'command'"),
    ],
)
def test_a_bad_file_exits_2_with_its_line(cli, tmp_path, addition, message):
    (tmp_path / "w.yaml").write_text(FILE.format(name="a", word="b", seconds=0) + addition)
    assert message in cli("apply", "-f", "w.yaml", status=2).stderr
    assert cli.json("ps", "--all") == []


@pytest.mark.parametrize("command", ["get", "logs", "wait", "stop", "rm"])
def test_a_name_is_never_a_path(cli, command):
    assert "not a valid name" in cli(command, "../active", status=2).stderr


def test_a_command_cannot_drive_the_terminal_through_ps(cli):
    cli("run", "--", "true", "\x1b[2J[bold]")
    assert "\\x1b[2J[bold]" in cli("ps", "--all").stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("topo", "topology"),
        ("run --gpu-m", "--gpu-memory"),
        ("--simulate dg", "dgx-h100"),
        ("logs tr", "training"),
        ("run --device 7", "7"),
    ],
)
def test_completion_in_bash(cli, line, expected):
    cli("run", "--name", "training", "--", "true")
    script = f"""
        eval "$({GPUYARD} completion bash)"
        COMP_WORDS=(gpuyard {line}); COMP_CWORD={len(line.split())}
        _gpuyard_completion {GPUYARD}; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], env=cli.env, text=True).split() == [
        expected
    ]
