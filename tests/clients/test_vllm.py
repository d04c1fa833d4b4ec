"""vLLM looks its cards up in NVML by what CUDA_VISIBLE_DEVICES says."""

import pytest

from tests.clients.cards import NVIDIA_CARDS, PROGRAMS, cuda_cards


@pytest.mark.parametrize(("folder", "version"), [("vllm-old", "0.22.1"), ("vllm-new", "0.36.0")])
def test_it_reads_the_cards_that_cuda_gives_it(nvidia_jobs, clients, folder, version):
    program = "env", f"PYTHONPATH={clients / folder}", "python", PROGRAMS / "vllm_devices.py"
    (report,) = nvidia_jobs.run([1, 3], *program)
    assert (report["version"], cuda_cards(report["env"])) == (version, [1, 3])
    granted = NVIDIA_CARDS[1], NVIDIA_CARDS[3]
    assert report["ids"] == [card["uuid"] for card in granted]
    assert report["memory_bytes"] == [card["memory"][0] for card in granted]
