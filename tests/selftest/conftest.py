import json
import shlex
import sys
import tarfile
from pathlib import Path

import msgspec
import pytest

from gpuyard.selftest.results import Figure
from tests.support import nvml
from tests.support.compiler import compile_library
from tests.support.gpu import include_flag

HERE = Path(__file__).parent


def write_script(path, *words):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture(scope="session")
def live_driver(tmp_path_factory):
    """A folder with nvidia-smi, and an NVML that follows the stand-in CUDA driver."""
    folder = tmp_path_factory.mktemp("live-driver")
    compile_library(
        folder / "libnvidia-ml.so.1",
        HERE / "nvml_live.c",
        *(HERE.parent / "support/nvml_standin.c", "-Dfopen=live_fopen", "-DPROCESS_API=3"),
        *("-D_GNU_SOURCE", "-w", "-Wl,-soname,libnvidia-ml.so.1"),
        *(include_flag("nvidia-nvml-dev", "nvml.h"), include_flag("nvidia-cuda-runtime", "cuda.h")),
    )
    write_script(folder / "nvidia-smi", sys.executable, HERE / "nvidia_smi.py")
    return folder


@pytest.fixture
def host(cards, bare_cli, sysfs, standins, live_driver, tmp_path):
    """The command line on a host with two stand-in cards, which is not simulated."""
    nvml.write_state(tmp_path / "nvml.txt", [nvml.card(at, capability=(9, 0)) for at in range(2)])
    bare_cli.env.pop("TORCH_PYTHON", None)
    bare_cli.env |= {
        "LD_LIBRARY_PATH": f"{live_driver}:{standins}",
        "PATH": f"{live_driver}:{bare_cli.env['PATH']}",
        "NVML_STANDIN": str(tmp_path / "nvml.txt"),
        "STANDIN_GPUS": str(cards),
        "STANDIN_HOST": ",".join(nvml.card(at)["uuid"] for at in range(2)),
        "GPUYARD_SYSROOT": str(sysfs.root),
    }
    return bare_cli


def read_archive(path):
    with tarfile.open(path) as archive:
        return {
            member.name.partition("/")[2]: archive.extractfile(member).read().decode()
            for member in archive
        }


def steps_of(report_text):
    return {step["name"]: step for step in json.loads(report_text)["steps"]}


def figures_of(step, run="limited"):
    return {figure["name"]: figure["value"] for figure in step[run]["figures"]}


def untimed_problems(steps):
    """What is wrong whatever the machine's load: a run cut short, or a figure that is no rate."""
    problems = []
    for step in steps.values():
        for run in filter(None, (step["unlimited"], step["limited"])):
            figures = msgspec.convert(run["figures"], list[Figure])
            missed = [each for each in figures if each.is_missed and not each.is_timed]
            problems += [(step["name"], each) for each in (run["error"], *missed) if each]
    return problems
