"""The wheel, the examples and the manual, used as a new user would."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from gpuyard import Check, Container, File, Gpus, Mount, Workload
from gpuyard.inputs.settings import Settings
from tests.support.cli import GPUYARD, Cli
from tests.support.team import write_rules

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def shell(cli):
    cli.env["PATH"] = f"{Path(GPUYARD).parent}{os.pathsep}{cli.env['PATH']}"
    return Cli(ROOT, cli.env, ["sh", "-e"])


def test_a_built_wheel_runs_a_job_elsewhere(cli, tmp_path):
    def python(*arguments, **options):
        subprocess.run([sys.executable, "-m", *arguments], check=True, **options)

    python("hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    python("venv", "--without-pip", "env")
    (wheel,) = tmp_path.glob("*.whl")
    python("pip", "--python", "env/bin/python", "install", "--no-deps", "--no-index", wheel)
    # Lends the dependencies. The editable gpuyard beside them needs its own .pth, and stays unseen.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    installed = Cli(tmp_path, cli.env, [tmp_path / "env/bin/gpuyard"])

    installed("run", "-d", "--name", "first", "--gpus", "all", "--", "sleep", "1")
    installed("run", "-d", "--name", "second", "--gpu-memory", "1Gi", "--", "echo", "ran")
    assert installed("logs", "-f", "second").stdout == "ran\n"
    assert (packages / "gpuyard/py.typed").exists()
    assert b"\x7fELF" in (packages / "gpuyard/_native/helper").read_bytes()


def test_jobs_run_on_a_python_that_was_built_for_an_old_linux_as_condas_is(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nfor name in 'memfd_create', 'pidfd_open':\n    vars(os).pop(name, None)"
    )
    cli.env["PYTHONPATH"] = str(tmp_path)
    assert cli.python("import os; print(int(hasattr(os, 'memfd_create')))") == 0
    assert cli("run", "echo", "ran").stdout == "ran\n"
    (tmp_path / "job.sh").write_text("#!/bin/sh\necho batch\n")
    cli("sbatch", "--wait", "--output", "batch.out", "job.sh")
    assert (tmp_path / "batch.out").read_text() == "batch\n"
    code = "import gpuyard; print(gpuyard.Yard().run(['sh', '-c', 'exit 3']).wait())"
    assert cli.python(code) == 3


def test_the_demo(shell):
    del shell.env["GPUYARD_SIMULATE"]
    assert shell("examples/demo.sh").stdout.count("training on ") == 2


def test_the_readmes_first_screen(shell):
    lines = "".join(blocks("README.md", "sh")).splitlines()
    script = "\n".join(line for line in lines if line.startswith("gpuyard "))
    assert shell("-c", script).stdout.count("training on GPU-") == 3


def test_the_manuals_sweep_and_pipeline(shell, tmp_path):
    for name in ("train.py", "eval.py"):
        shutil.copy(ROOT / "examples/train.py", tmp_path / name)
    sweep, pipeline = blocks("docs/sweeps.md", "sh")
    assert shell("-c", sweep, cwd=tmp_path).stdout.count("with 10.0 GiB") == 1
    assert "training on" in shell("-c", f"{pipeline}gpuyard logs -f eval", cwd=tmp_path).stdout


def test_the_manuals_rules(cli):
    write_rules(*blocks("docs/team.md", "toml"))
    assert "may hold 2 devices" in cli("run", "--gpus", "3", "--", "true", status=2).stderr


def test_the_example_files(shell):
    assert shell("-c", "gpuyard apply -f examples/train.yaml").stdout.count("20.0 GiB") == 2
    sweep = Cli(shell.folder, shell.env, [sys.executable])("examples/sweep.py")
    assert sweep.stdout.count("exit 0: trained at ") == 5
    workload = blocks("docs/workload-files.md", "yaml")[0]
    assert (
        '"train.py",\n    "3"' in shell("-c", "gpuyard apply --dry-run -f -", input=workload).stdout
    )


def test_the_python_page(cli):
    (script,) = blocks("docs/python.md", "python")
    assert Cli(cli.folder, cli.env, [sys.executable, "-c"])(script).stdout.count("GPU-") == 11


def test_the_manual_has_every_field_and_setting():
    settings = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in settings] == []
    files = (ROOT / "docs/workload-files.md").read_text()
    kinds = Workload, Container, Gpus, Mount, File, Check
    fields = [name for kind in kinds for name in kind.__struct_fields__]
    assert [name for name in fields if not re.search(f"`{name}[`:]", files)] == []
