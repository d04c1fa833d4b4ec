"""What could never start is refused when it is submitted, and not after its wait."""

import json

import pytest


@pytest.fixture
def full(cli):
    cli.hold("gate", "--gpus", "all")
    return cli


def write(path, text):
    path.write_text(text, newline="")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("#!/envs/old/bin/python\n", 127, "needs '/envs/old/bin/python', which does not exist"),
        ("#!/usr/bin/env pyhton3\n", 127, "needs 'pyhton3', which does not exist"),
        ("#! ./inner -x\n", 127, "'./inner' needs '/gone', which does not exist"),
        ("#!/etc/passwd\n", 126, "'/etc/passwd' cannot be run: Permission denied"),
        ("#!/bin/sh\r\ntrue\r\n", 127, "has Windows line endings"),
        ("#!/usr/bin/env sh\r\ntrue\r\n", 127, "has Windows line endings"),
        ("true\r\n", 127, "has Windows line endings"),
        ("\ufeff#!/bin/sh\ntrue\n", 126, "begins with a byte order mark"),
    ],
)
def test_a_script_is_refused_with_the_cause(full, tmp_path, text, status, cause):
    write(tmp_path / "inner", "#!/gone\n")
    script = write(tmp_path / "tool", text)
    full.env["PATH"] += f":{tmp_path}"
    assert cause in full("run", "-d", "--", "tool", status=status).stderr
    assert cause in full("run", "-d", "--", script, status=status).stderr
    assert list(full.states("--all")) == ["gate"]


def test_so_is_one_that_a_shell_is_given_and_one_in_a_workload_file(full, tmp_path):
    write(tmp_path / "train.sh", "set -e\r\ntrue\r\n")
    refused = full("run", "-d", "bash", "train.sh", status=127).stderr
    assert "'train.sh' has Windows line endings" in refused
    workload = {"version": 1, "name": "w", "containers": [{"script": "#!/gone\ntrue\n"}]}
    write(tmp_path / "w.json", json.dumps(workload))
    assert "'/gone': command not found" in full("apply", "-d", "-f", "w.json", status=127).stderr


@pytest.mark.parametrize(
    "text", ["echo ran\n", "#!/usr/bin/env -S sh -e\necho ran\n", "#!/usr/bin/env sh\necho ran"]
)
def test_a_sound_script_runs(cli, tmp_path, text):
    assert cli("run", write(tmp_path / "tool", text)).stdout == "ran\n"


def test_an_interpreter_that_goes_during_the_wait_is_named(full, tmp_path):
    (tmp_path / "shell").symlink_to("/bin/sh")
    full("run", "-d", "--name", "job", write(tmp_path / "tool", f"#!{tmp_path}/shell\n"))
    (tmp_path / "shell").unlink()
    full.finish("gate")
    assert "shell', which does not exist" in full.until("job", "failed")["message"]


def test_an_argument_that_is_not_utf_8_shows_in_json(cli):
    word = "caf\udce9.csv"
    cli("run", "--name", "job", "--", "true", word)
    workload = json.loads(cli("inspect", "job").stdout)["workload"]
    assert workload["containers"][0]["command"] == ["true", word]
    assert json.loads(cli("run", "--dry-run", "true", word).stdout)["command"] == ["true", word]
