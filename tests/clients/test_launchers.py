"""Which cards the ranks of torchrun, DeepSpeed, accelerate and submitit get."""

import pytest

from tests.clients.cards import NVIDIA_CARDS, PROGRAMS, card_of_each_rank, cuda_cards
from tests.support import nvml
from tests.support.cli import eventually

WITH_CUDA = "python", PROGRAMS / "with_cuda.py"
REPORT = PROGRAMS / "report.py"


@pytest.mark.parametrize(
    ("library", "launcher"),
    [
        ("torch", ["torchrun", "--nproc-per-node", "gpu"]),
        ("deepspeed", ["deepspeed"]),
        ("accelerate", ["accelerate", "launch"]),
    ],
)
def test_a_launcher_trains_with_a_rank_on_each_granted_card(nvidia_jobs, library, launcher):
    reports = nvidia_jobs.run([1, 3], *WITH_CUDA, *launcher, PROGRAMS / "train.py", library)
    assert card_of_each_rank(reports) == [1, 3]
    assert [each["slope"] for each in reports] == [pytest.approx(1.5, abs=1e-3)] * 2


def test_deepspeed_with_num_gpus_is_stopped_on_a_colleagues_cards(nvidia_jobs, driver, visible):
    cli = nvidia_jobs.cli
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "1"
    cli.hold("colleague", "--gpus", 2, "--device", "0,1")
    command = *WITH_CUDA, "deepspeed", "--num_gpus", 2, REPORT, "--stay"
    cli("run", "-d", "--name", "stray", *nvidia_jobs.arguments([2, 3], *command))
    eventually(lambda: len(nvidia_jobs.reports()) == 2, seconds=150)
    reports = nvidia_jobs.reports()
    assert card_of_each_rank(reports) == [0, 1]

    pids = dict(enumerate(visible(each["pid"]) for each in reports))
    used = {at: {"compute": nvml.processes((pid, 4096))} for at, pid in pids.items()}
    driver([card | used.get(at, {}) for at, card in enumerate(NVIDIA_CARDS)])
    message = cli.until("stray", "failed")["message"]
    assert "was granted device 2,3" in message and "--num_gpus" in message
    assert cli.states() == {"colleague": "running"}


def test_accelerates_gpu_ids_are_the_hosts_numbers(nvidia_jobs):
    reports = nvidia_jobs.run([2, 3], *WITH_CUDA, "accelerate", "launch", "--gpu_ids=0,1", REPORT)
    assert card_of_each_rank(reports) == [0, 1]


@pytest.mark.parametrize(("flags", "cards"), [((), [0, 1]), (("--pass-cards",), [2, 3])])
def test_submitit_keeps_the_grant_only_if_it_is_passed_on(nvidia_jobs, flags, cards):
    (report,) = nvidia_jobs.run([2, 3], "python", PROGRAMS / "submit.py", *flags)
    assert cuda_cards(report["env"]) == cards
