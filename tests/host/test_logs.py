"""A detached job's output and input."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.cli import eventually, parents_of


def output_of(cli, script, *flags):
    cli("run", "-d", "--name", "job", *flags, "--", "sh", "-c", script)
    cli("wait", "job")
    return cli("logs", "job").stdout


def disk_bytes(cli):
    return sum(path.stat().st_blocks * 512 for path in cli.in_state("output*"))


@pytest.mark.parametrize(
    "middle",
    [
        "echo two > /dev/stderr",
        "echo two | dd of=/dev/stdout status=none",
        ": > /dev/fd/1; echo two",
    ],
)
def test_nothing_that_a_job_does_to_its_stdout_truncates_the_log(cli, middle):
    assert output_of(cli, f"echo one; {middle}; echo three") == "one\ntwo\nthree\n"


def test_a_long_log_keeps_its_start_and_its_end_and_says_what_was_dropped(cli):
    cli.env["GPUYARD_LOG_SIZE"] = "1Mi"
    start, _, rest = output_of(cli, "seq 3000000").partition("[gpuyard: ")
    note, _, end = rest.partition("\n")
    whole = "".join(f"{n}\n" for n in range(1, 3000001))
    assert len(start) > 50000 and whole.startswith(start.rstrip("\n"))
    assert len(end) > 500000 and whole.endswith(end)
    dropped_mib = (len(whole) - len(start) - len(end)) / 2**20
    size, _, words = note.partition(" ")
    assert (float(size), words) == (round(dropped_mib, 1), "MiB of output were dropped here]")
    assert disk_bytes(cli) < 1.1 * 2**20
    assert cli("logs", "job", "--tail", 1).stdout == "3000000\n"


def test_an_empty_log_takes_no_room(cli):
    cli.hold("silent")
    assert cli.in_state("output.log") and disk_bytes(cli) == 0


def test_pythons_output_is_unbuffered_unless_the_user_says_otherwise(cli):
    code = "import sys, time; print(sys.stdout.write_through); time.sleep(float(sys.argv[1]))"
    cli.env.pop("PYTHONUNBUFFERED", None)
    cli("run", "-d", "--name", "plain", "--", sys.executable, "-c", code, 600)
    assert eventually(lambda: cli("logs", "plain").stdout.endswith("\n"))
    cli("run", "-d", "--name", "own", "-e", "PYTHONUNBUFFERED=", sys.executable, "-c", code, 0)
    assert cli("logs", "-f", "own").stdout == "False\n"


def test_a_file_that_is_applied_again_keeps_the_earlier_logs(cli, tmp_path):
    (tmp_path / "job.yaml").write_text("name: job\ncontainers:\n- command: [cat, marker]\n")
    for marker in ("first", "second", "third"):
        (tmp_path / "marker").write_text(marker)
        cli("apply", "-d", "-f", "job.yaml")
        cli("wait", "job")
    logs = [cli("logs", "job", *flags).stdout for flags in ([], ["--previous"], ["-pp"])]
    assert logs == ["third", "second", "first"]
    assert "no log of" in cli("logs", "job", "-ppp", status=1).stderr


def test_output_goes_to_the_users_file_which_outlasts_rm(cli, tmp_path):
    (tmp_path / "train.log").write_text("before\n")
    output_of(cli, "echo one; echo two > /dev/stderr", "--output", "train.log")
    cli("rm", "job")
    assert cli("run", "--output", "train.log", "--", "echo", "three").stdout == ""
    assert (tmp_path / "train.log").read_text() == "before\none\ntwo\nthree\n"
    refused = cli("run", "-d", "--output", "nowhere/train.log", "--", "true", status=2)
    assert "--output" in refused.stderr


def test_stdin_is_stored_for_a_job_that_waits(cli):
    cli.hold("all", "--gpus", "all")
    cli("run", "-d", "-i", "--name", "job", "--", "bash", "-s", input="echo from stdin\n")
    cli.finish("all")
    assert cli("logs", "-f", "job").stdout == "from stdin\n"


@pytest.mark.parametrize("command", [["bash"], ["bash", "-s"], ["/bin/sh", "-e"]])
def test_a_detached_shell_with_nowhere_to_read_its_script_is_refused(cli, command):
    with open(os.devnull) as nothing:
        assert "-i" in cli("run", "-d", "--", *command, stdin=nothing, status=2).stderr
    assert cli.json("ps", "--all") == []


@pytest.mark.parametrize("options", [[], ["-"], ["-u"], ["-u", "-", "argument"]])
def test_a_detached_python_with_nowhere_to_read_its_script_is_refused(cli, options):
    assert "-i" in cli("run", "-d", "--", sys.executable, *options, input="", status=2).stderr


def test_jobs_that_share_an_output_file_overwrite_nothing(cli, tmp_path):
    script = "until [ -e go ]; do sleep 0.01; done; for n in $(seq 50000); do echo $0; done"
    for name in "ab":
        cli("run", "-d", "--name", name, "--output", "all.log", "--", "sh", "-c", script, name)
    # A seek before each write would lose a line only now and then.
    parent, _ = parents_of(cli.json("get", "a")["pid"])
    (fd,) = (fd for fd in Path(f"/proc/{parent}/fd").iterdir() if fd.resolve().name == "all.log")
    assert int(Path(f"/proc/{parent}/fdinfo/{fd.name}").read_text().split()[3], 8) & os.O_APPEND
    (tmp_path / "go").touch()
    cli("wait", "a", "b")
    written = (tmp_path / "all.log").read_text()
    assert (written.count("a\n"), written.count("b\n")) == (50000, 50000)


@pytest.mark.parametrize("path", ["pipe", "plain/train.log", ""])
def test_an_output_file_that_a_detached_job_could_not_append_to_is_refused(cli, tmp_path, path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "plain").touch()
    assert "--output" in cli("run", "-d", "--output", path, "--", "true", status=2).stderr


def test_an_apply_that_starts_nothing_keeps_the_earlier_logs(cli, tmp_path):
    def apply(fields, *flags, status=0):
        (tmp_path / "job.yaml").write_text(
            f"name: job\ncontainers:\n- {{gpus: {{count: 1}}, {fields}}}\n"
        )
        cli("apply", "-d", "-f", "job.yaml", *flags, status=status)

    apply("command: [echo, first]")
    cli("wait", "job")
    cli.hold("all", "--gpus", "all")
    apply("command: [echo, second]", "--no-wait", status=75)
    assert cli("logs", "job").stdout == "first\n"
    cli.finish("all")
    too_many_files = "command: [echo, third], ulimits: {nofile: '4000000000'}"
    apply(too_many_files, status=1)
    apply("command: [echo, fourth]")
    assert cli("logs", "job", "--previous").stdout == "first\n"
    apply(too_many_files, status=1)
    cli("rm", "job")
    assert cli.in_state("job/output*") == []
