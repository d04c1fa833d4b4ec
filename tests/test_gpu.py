"""`gpuyard selftest` on a real NVIDIA GPU, with a test for each step: `make test-gpu`."""

import json
import os
import subprocess

import pytest

from gpuyard.selftest.steps import STEPS
from tests.support.cli import GPUYARD

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def report(request):
    """It runs in the caller's own environment, so that it books its card in the host's ledger."""
    if "gpu" not in request.config.option.markexpr:
        pytest.skip("`make test-gpu` runs it")
    folder = request.config.rootpath / "dist"
    os.makedirs(folder, exist_ok=True)
    command = GPUYARD, "selftest", "--format=json", f"--output={folder}"
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    if found["error"]:
        pytest.fail(found["error"], pytrace=False)
    return {step["name"]: step for step in found["steps"]}


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
def test_step(report, step):
    result = report[step.name]
    is_optional = step.framework not in (None, "torch") or step.is_probe(cards=1)
    if result["outcome"] == "skipped" and is_optional:
        pytest.skip(result["message"])
    assert result["outcome"] in ("ok", "probe"), result["message"]
