"""`gpuyard selftest` on the stand-ins: its verdicts, its booking, and what it leaves behind."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from gpuyard.selftest.results import Figure, Report, Run, StepResult, Wanted, around
from gpuyard.selftest.steps import STEPS
from tests.selftest.conftest import (
    HERE,
    figures_of,
    read_archive,
    steps_of,
    untimed_problems,
    write_script,
)
from tests.support import nvml
from tests.support.cli import Cli, eventually, is_running, read_when_written

FRAMEWORKS_PYTHON = os.environ.get("GPUYARD_TEST_FRAMEWORKS")
SELFTEST = "selftest", "--window=0.3s", "--output=found.tar.gz"
AS_JSON = *SELFTEST, "--format=json"
HANGING_TORCH = """
import os, pathlib, time, types
def hang_in_the_driver(device):
    pathlib.Path(os.environ["HUNG"]).write_text(str(os.getpid()))
    time.sleep(600)
cuda = types.SimpleNamespace(set_device=hang_in_the_driver)
"""


@pytest.fixture
def bad_frameworks(host, tmp_path):
    """The host has a PyTorch that hangs, and a CuPy that crashes."""
    packages = tmp_path / "site-packages"
    (packages / "torch").mkdir(parents=True)
    (packages / "torch/__init__.py").write_text(HANGING_TORCH)
    (packages / "torch/version.py").write_text("cuda = '13.0'")
    (packages / "cupy.py").write_text("import os; os.write(2, b'no luck'); os.kill(os.getpid(), 9)")
    host.env |= {"PYTHONPATH": str(packages), "HUNG": str(tmp_path / "hung")}
    return host


def test_no_gpu_is_a_failure_with_an_archive_that_says_why(driver):
    result = driver([])(*SELFTEST, status=1)
    assert "there is no NVIDIA GPU to test: the NVIDIA driver lists no device" in result.stdout
    archive = read_archive("found.tar.gz")
    assert json.loads(archive["report.json"])["ok"] is False
    assert "CHECK" in archive["doctor.txt"]


def test_a_simulated_host_is_no_gpu(cli):
    assert "a simulated host has no GPU" in cli(*SELFTEST, status=1).stdout


def test_a_host_with_only_partitions_is_told_so(driver):
    assert "MIG mode" in driver([nvml.card(0, mig=1, mig_slots=7)])(*SELFTEST, status=1).stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--only", "brin"], "Did you mean 'brim'?"),
        (["--only", "brim", "--skip", "b*"], "leaves no step"),
        (["--window", "3"], "--window"),
        (["--python", "no-such-python"], "there is no Python"),
        (["--python", "false"], "does not run the frameworks' jobs"),
        (["--output", "absent/found.tar.gz"], "cannot write"),
        (["--output", os.devnull], "is not a file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, words, said):
    assert said in cli("selftest", *words, status=2).stderr
    assert list(cli.folder.glob("*.tar.gz*")) == []


def test_an_unknown_device_is_bad_input(host):
    assert "7" in host(*SELFTEST, "--device=7", status=2).stderr


def test_only_skipped_steps_are_no_pass(host):
    result = host(*SELFTEST, "--only=jax-*", status=1)
    assert "jax-default, jax-async, jax-platform: jax is not installed" in result.stdout


def test_it_takes_a_free_card_and_gives_up_when_there_is_none(host):
    host.hold("train", "--device", "0")
    table = host(*SELFTEST, "--only=variables").stdout
    assert ["the", "limiter", "is", "loaded", "no", "yes", "yes"] in map(
        str.split, table.split("\n")
    )
    assert "GPU-feed0002" in read_archive("found.tar.gz")["steps/variables/limited.jsonl"]
    result = host(*SELFTEST, "--device=0", "--wait=0.1s", status=1)
    assert "waiting for a card" in result.stderr and "Failed on no card" in result.stdout


def test_it_stays_within_the_callers_own_device_list(host):
    host.env["CUDA_VISIBLE_DEVICES"] = "1"
    host(*SELFTEST, "--only=outsider")
    assert "--device=GPU-feed0002" in read_archive("found.tar.gz")["steps/outsider/limited.jsonl"]


def test_memory_is_measured_where_the_driver_hides_its_processes(host):
    host.env["STANDIN_HIDES_PIDS"] = "1"
    steps = steps_of(host(*AS_JSON, "--only=brim,outsider").stdout)
    figures = figures_of(steps["brim"])
    for share in ("first", "second"):
        assert 0 < figures[f"{share}: driver MiB"] - figures[f"{share}: got MiB"] < 128


def test_detection_fails_where_nvidia_smi_disagrees(host, tmp_path):
    other = tmp_path / "other.txt"
    nvml.write_state(other, [nvml.card(at, capability=(8, 0), celsius=70) for at in range(2)])
    smi = sys.executable, HERE / "nvidia_smi.py"
    write_script(tmp_path / "nvidia-smi", "env", f"NVML_STANDIN={other}", *smi)
    host.env["PATH"] = f"{tmp_path}:{host.env['PATH']}"
    steps = steps_of(host(*AS_JSON, "--only=detection", status=1).stdout)
    assert figures_of(steps["detection"])["unlike nvidia-smi"] == "compute_cap temperature.gpu"


def test_with_two_cards_each_rank_has_its_own(host):
    steps = steps_of(host(*AS_JSON, "--only=ranks", "--gpus=2", status=None).stdout)
    assert untimed_problems(steps) == []
    events = map(json.loads, read_archive("found.tar.gz")["steps/ranks/limited.jsonl"].splitlines())
    first, second, neighbour = (x["grants"][0]["device_id"] for x in events if "grants" in x)
    assert first == neighbour != second


def test_the_checkpoint_probe_notices_lost_data_and_fails_nothing(host):
    host.env["STANDIN_RESTORE_LOSES_DATA"] = "1"
    probe = steps_of(host(*AS_JSON, "--only=checkpoint").stdout)["checkpoint"]
    assert probe["outcome"] == "probe"
    assert figures_of(probe)["its data is intact"] is False


def test_it_goes_on_after_a_hang_and_a_crash_and_keeps_their_traces(bad_frameworks):
    """The limit is brought forward to the moment at which the job has hung."""
    code = """
import os, time
from gpuyard.__main__ import main
from gpuyard.selftest.workers import Worker
receive = Worker.receive
def impatient(self):
    if self.name.startswith("torch") and self.pid:
        while not os.path.exists("hung") or open("hung").read() != str(self.pid):
            time.sleep(0.05)
        self._deadline = 0
    return receive(self)
Worker.receive = impatient
main()
"""
    impatient = Cli(bad_frameworks.folder, bad_frameworks.env, [sys.executable, "-c", code])
    steps = steps_of(
        impatient(*AS_JSON, "--only=torch-native,cupy-pool,checkpoint", status=1).stdout
    )
    assert (
        steps["torch-native"]["limited"]["error"] == "torch-2 was still in open at the time limit"
    )
    assert steps["cupy-pool"]["limited"]["error"].endswith("with status -9: no luck")
    assert figures_of(steps["checkpoint"])["its data is intact"] is True
    stack = read_archive("found.tar.gz")["steps/torch-native/limited.torch-2.stderr"]
    assert 'site-packages/torch/__init__.py", line 5 in hang_in_the_driver' in stack
    assert str(bad_frameworks.folder) not in stack
    assert not is_running(int(Path("hung").read_text()))


def test_the_time_limit_ends_a_hang_and_fails_what_was_not_run(bad_frameworks):
    words = "--only=torch-native,torch-async", "--time-limit=5s"
    steps = steps_of(bad_frameworks(*AS_JSON, *words, status=1).stdout)
    assert "at the time limit" in steps["torch-native"]["unlimited"]["error"]
    assert "left no time" in steps["torch-async"]["limited"]["error"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_holds_its_card_and_leaves_a_whole_archive_when_it_is_ended(bad_frameworks, number):
    host = bad_frameworks
    scratch = host.env["TMPDIR"] = str(host.folder / "tmp")
    os.mkdir(scratch)
    selftest = host.start(*SELFTEST, "--only=outsider,torch-native,checkpoint", "--device=1")
    job = int(read_when_written(host.folder / "hung"))
    assert host.granted("--device", "1") == []
    selftest.send_signal(number)
    selftest.wait()
    if number == signal.SIGKILL:
        assert host.granted("--device", "1") == []
        os.kill(job, signal.SIGKILL)
    else:
        assert not is_running(job) and os.listdir(scratch) == []
    eventually(lambda: host.granted("--device", "1"))
    report = read_archive("found.tar.gz")["report.json"]
    assert json.loads(report)["ok"] is False
    assert [(step["outcome"], step["message"]) for step in steps_of(report).values()] == [
        ("ok", ""),
        ("failed", "it was cut short"),
        ("failed", "it was not reached"),
    ]


@pytest.mark.parametrize(
    ("wanted", "admitted", "refused"),
    [
        (around(30, 5), [25, 35.0], [24.9, 35.1, None, float("nan")]),
        (Wanted(least=0), [0, 1e9], [-1, None]),
        (Wanted(most=0), [0, -1], [1, None]),
        (Wanted(False), [False], [True, None]),
        (Wanted(0), [0], [1, None]),
    ],
)
def test_a_figure_that_is_out_of_range_or_unknown_fails_the_report(wanted, admitted, refused):
    for value in (*admitted, *refused):
        figure = Figure(name="rate", value=value, wanted=wanted, is_timed=True)
        step = StepResult(name="step", unlimited=Run(), limited=Run(figures=[figure]))
        step.settle(is_probe=False)
        report = Report(steps=[step])
        report.settle()
        assert report.ok == (value in admitted)


def test_the_manual_has_every_step():
    page = (HERE.parents[1] / "docs/selftest.md").read_text()
    assert [step.name for step in STEPS if f"`{step.name}`" not in page] == []


@pytest.mark.skipif(not FRAMEWORKS_PYTHON, reason="GPUYARD_TEST_FRAMEWORKS names no Python")
@pytest.mark.timeout(900)
def test_the_frameworks_steps_run_on_their_builds_for_the_cpu(host, tmp_path):
    python = write_script(tmp_path / "python", FRAMEWORKS_PYTHON, HERE / "cpu_python.py")
    words = f"--python={python}", "--only=torch-*,jax-*,triton", "--time-limit=14m"
    steps = steps_of(host(*AS_JSON, *words, status=None).stdout)
    assert untimed_problems(steps) == []
    assert figures_of(steps["torch-nccl-pair"])["the sums are right"] is True
