"""Ray finds as many GPUs as were granted and gives each actor one. verl builds on it."""

import pytest

import gpuyard
from tests.clients.cards import PROGRAMS, cuda_cards, hip_cards

ACTORS = "python", PROGRAMS / "ray_actors.py"
AMD_IDS = [card.id for card in gpuyard.detect(simulate="mi300x").devices]


def test_each_actor_gets_one_granted_nvidia_card(nvidia_jobs):
    reports = nvidia_jobs.run([1, 3], *ACTORS)
    assert sorted(cuda_cards(each["env"]) for each in reports) == [[1], [3]]


@pytest.mark.parametrize("form", ["numbers", "hip"])
def test_each_actor_gets_one_granted_amd_card(jobs, form):
    jobs.cli.env |= {"GPUYARD_SIMULATE": "mi300x", "GPUYARD_DEVICE_VARIABLES": form}
    jobs.cli.env["PYTHONPATH"] = str(PROGRAMS / "amd")
    reports = jobs.run([2, 5], *ACTORS)
    assert sorted(hip_cards(each["env"], AMD_IDS) for each in reports) == [[2], [5]]
    assert {"ROCR_VISIBLE_DEVICES" in each["env"] for each in reports} == {form != "hip"}


def test_verl_keeps_its_amd_cards_with_hips_variable_alone(jobs, gpustack_packages):
    jobs.cli.env |= {"GPUYARD_SIMULATE": "mi300x", "GPUYARD_DEVICE_VARIABLES": "hip"}
    # It imports transformers, which GPUStack's environment has.
    program = "env", f"PYTHONPATH={gpustack_packages}", "python", PROGRAMS / "verl_worker.py"
    (report,) = jobs.run([2, 5], *program)
    assert hip_cards(report["env"], AMD_IDS) == [2, 5]
