"""--env-file, and what a dry run shows of its secrets."""

import json

import pytest

from gpuyard import InvalidInput
from gpuyard.inputs.env_file import read_env_file

AS_PEOPLE_WRITE = """\
#!/bin/sh
export MODEL_CACHE=/srv/models  # shared

  QUOTED = "two words"
SINGLE='$HOME and ${HOME}'
UNEXPANDED=${HOME}/x
export PEM="first
second"
FLAGS=--a=1 --b=2
URL=https://host/page#part
EMPTY=
PASSED
"""


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_an_env_file_is_read_as_written_and_nothing_is_expanded(tmp_path, encoding, line_end):
    (path := tmp_path / "vars").write_text(AS_PEOPLE_WRITE, encoding, newline=line_end)
    assert read_env_file(str(path)) == {
        "MODEL_CACHE": "/srv/models",
        "QUOTED": "two words",
        "SINGLE": "$HOME and ${HOME}",
        "UNEXPANDED": "${HOME}/x",
        "PEM": "first\nsecond",
        "FLAGS": "--a=1 --b=2",
        "URL": "https://host/page#part",
        "EMPTY": "",
        "PASSED": None,
    }


@pytest.mark.parametrize(
    "line",
    [
        "source hunter2.env",
        'TOKEN="hunter2',
        'TOKEN="hunter2" and more',
        "TOKEN: hunter2",
        "[hunter2]",
        "=hunter2",
        "$env:TOKEN=hunter2",
        "export A=1 TOKEN=hunter2",
        "export A=1;TOKEN=hunter2",
        "TOKEN=hunter2\0",
    ],
)
def test_any_other_line_is_refused_by_its_number_and_not_shown(tmp_path, line):
    (path := tmp_path / "vars").write_text(f"A='x\ny'\n\n\n{line}\nB=2\n")
    with pytest.raises(InvalidInput, match="vars:5: ") as refusal:
        read_env_file(str(path))
    assert "hunter2" not in str(refusal.value)


def test_a_job_gets_the_variables_and_a_later_one_wins(cli, tmp_path):
    (tmp_path / "vars").write_text(AS_PEOPLE_WRITE)
    cli.env["PASSED"] = "mine"
    names = "MODEL_CACHE", "PASSED", "QUOTED"
    result = cli("run", "--env-file", "vars", "-e", "QUOTED=new", "--", "printenv", *names)
    assert result.stdout.split() == ["/srv/models", "mine", "new"]


def test_a_dry_run_masks_secrets_as_inspect_does(cli, tmp_path):
    (tmp_path / "vars").write_text("HF_TOKEN=hunter2\nMODEL=qwen\n")
    command = "true", "--api-key", "hunter2", "https://me:hunter2@host"
    printed = cli("run", "--dry-run", "--env-file", "vars", "--", *command).stdout
    plan = json.loads(printed)
    assert "hunter2" not in printed
    assert (plan["env"]["HF_TOKEN"], plan["env"]["MODEL"]) == ("***", "qwen")
    (tmp_path / "w.yaml").write_text("containers: [{script: 'TOKEN=hunter2 true'}]")
    assert "hunter2" not in cli("apply", "--dry-run", "-f", "w.yaml").stdout
