"""The folder of `make gpu-kit`, run against the stand-ins in a namespace with no network."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gpuyard.selftest.steps import STEPS
from tests.selftest.conftest import figures_of, read_archive, steps_of, untimed_problems
from tests.support import nvml
from tests.support.cli import Cli

# Making the kit downloads wheels.
pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("kit"), pytest.mark.timeout(600)]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    subprocess.run([sys.executable, ROOT / "tools/gpu-kit.py", folder], check=True)
    return folder


@pytest.fixture
def offline(host, tmp_path):
    """Runs a kit with a Python that has no gpuyard, and can import neither pip nor ensurepip."""
    for name in ("pip", "ensurepip"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    unshare = "unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])
    python = Cli(
        tmp_path, host.env | {"PYTHONPATH": str(tmp_path)}, [*unshare, sys._base_executable]
    )
    options = "--window=0.3s", "--format=json", "--output=found.tar.gz"
    return lambda kit, *more, status: python(kit / "run.py", *options, *more, status=status)


def test_it_is_small_and_has_wheels_for_both_pythons(kit):
    files = [path for path in kit.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 30 << 20
    assert [path.name for path in files if path.suffix != ".whl"] == ["run.py"]
    built = [path.name.split("-") for path in files if "-cp3" in path.name]
    of_311, of_312 = ({x[0] for x in built if x[2] == tag} for tag in ("cp311", "cp312"))
    assert "msgspec" in of_311 and of_311 == of_312


def test_every_step_that_needs_only_the_driver_runs_with_and_without_the_limiter(
    kit, offline, host
):
    result = offline(kit, status=None)
    steps = steps_of(result.stdout)
    assert result.returncode == (not json.loads(result.stdout)["ok"])
    assert untimed_problems(steps) == []
    ran = [step.name for step in STEPS if not step.framework]
    assert [name for name, step in steps.items() if step["outcome"] != "skipped"] == ran
    assert all(figures_of(steps[name], run) for name in ran for run in ("limited", "unlimited"))
    assert figures_of(steps["checkpoint"])["its data is intact"] is True
    assert host.json("ps", "--all") == []

    archive = read_archive("found.tar.gz")
    assert steps_of(archive["report.json"]) == steps
    assert all(f"steps/{name}/limited.jsonl" in archive for name in ran)
    for private in (nvml.card(0)["uuid"], os.uname().nodename, str(host.folder)):
        pattern = rf"(?<![a-z\d]){re.escape(private)}(?![a-z\d])"
        assert [name for name, text in archive.items() if re.search(pattern, text)] == []
    Path("snapshot.json").write_text(archive["snapshot.json"])
    card = host.json("--simulate", "snapshot.json", "devices")["devices"][0]
    assert card["id"] in archive["steps/variables/limited.jsonl"]


def without_hook(kit, symbol, folder):
    """Copy a kit, and misspell one of the driver's functions in its limiter."""
    shutil.copytree(kit, folder)
    (wheel,) = kit.glob("wheels/gpuyard-*.whl")
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(folder / "wheels" / wheel.name, "w") as new:
        for member in old.infolist():
            content = old.read(member)
            if member.filename.endswith("libgpuyard-cuda.so"):
                assert symbol + b"\0" in content
                content = content.replace(symbol + b"\0", symbol[:-1] + b"X\0")
            new.writestr(member, content)
    return folder


def test_it_fails_when_the_limiter_misses_an_allocator(kit, offline, tmp_path):
    broken = without_hook(kit, b"cuMemCreate", tmp_path / "broken")
    steps = steps_of(offline(broken, "--only=allocators,resize-memory", status=1).stdout)
    assert [step["outcome"] for step in steps.values()] == ["failed", "ok"]
    assert steps["allocators"]["message"].startswith("with the limiter: vmm: got MiB is 4352, not")


def test_it_fails_when_the_limiter_misses_launches(kit, offline, tmp_path):
    """Unpaced, one job gets the same twice, which no load can make both 20% and 60%."""
    broken = without_hook(kit, b"cuLaunchKernel", tmp_path / "broken")
    steps = steps_of(offline(broken, "--only=resize-compute", status=1).stdout)
    assert untimed_problems(steps) == []
    assert "with the limiter: " in steps["resize-compute"]["message"]
