"""Nothing is promised that the card cannot give."""

import os

import pytest

from tests.host.test_rules import write_rules
from tests.support import nvml

PROHIBITED, EXCLUSIVE_PROCESS = 2, 3
NOT_STARTED, IN_PROGRESS, COMPLETED = 1, 2, 3


def test_what_the_driver_reserves_cannot_be_booked(driver):
    cli, usable_mib = driver([nvml.card(0, 24576, reserved_mib=479)]), 24576 - 479
    for flags, mib in (((), usable_mib), (("--gpu-memory", "50%"), usable_mib / 2)):
        assert int(cli("run", *flags, "printenv", "GPUYARD_MEMORY_BYTES").stdout) == mib * 2**20
    assert "only 23.5 GiB in all" in cli("run", "--gpu-memory", "24Gi", "true", status=2).stderr
    (device,) = cli.json("devices")["devices"]
    assert (device["memory_bytes"], device["reserved_bytes"]) == (24 << 30, 479 << 20)
    cli.hold("whole")
    assert cli.json("ps", "--hours")[0]["gpus_now"] == 1


def test_a_card_in_exclusive_process_mode_takes_one_workload(driver):
    cli = driver([nvml.card(at, compute_mode=EXCLUSIVE_PROCESS) for at in range(2)])
    cli.hold("first", "--gpu-memory", "4Gi")
    assert cli.granted("--gpu-memory", "4Gi") == ["1"]
    refused = cli("run", "--no-wait", "--device", 0, "--gpu-memory", "4Gi", "true", status=75)
    assert "in exclusive-process mode, and in use by first" in refused.stderr
    cli("resize", "first", "--gpu-memory", "8Gi")


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"compute_mode": PROHIBITED}, "prohibited; to allow work: nvidia-smi -i 0 -c DEFAULT"),
        ({"fabric": (NOT_STARTED, 0, 0)}, "start nvidia-fabricmanager"),
        ({"fabric": (IN_PROGRESS, 0, 0)}, "is still starting, so CUDA would fail with error 802"),
        ({"fabric": (COMPLETED, 0, 0), "fabric_status": 10}, "its NVLink fabric failed to start"),
        ({"retiring": 1}, "pages wait to be retired; reset the GPU"),
        ({"fabric": (COMPLETED, 0, 0), "retiring": 0, "compute_mode": 0}, ""),
        ({"fabric": (COMPLETED, 0, 0), "fabric_status": 3}, ""),
        ({"fabric": (0, 0, 0)}, ""),
    ],
)
def test_a_card_on_which_cuda_cannot_start_is_withheld_with_the_remedy(driver, facts, reason):
    cli = driver([nvml.card(0, **facts), nvml.card(1)])
    first = cli.json("devices")["devices"][0]
    assert (first["health"] == "unhealthy", first["fabric_clique"]) == (bool(reason), None)
    assert reason in first["health_reason"]
    assert cli.granted("--gpus", "all") == (["1"] if reason else ["0", "1"])


@pytest.mark.parametrize("is_seen", [True, False], ids=["on the host", "in a container"])
@pytest.mark.parametrize(
    ("mib", "facts", "is_granted"),
    [
        (260, {"graphics": nvml.processes((4194000, 260)), "display": 1, "utilization": 20}, True),
        (30, {}, True),
        (30, {"utilization": 90}, False),
        (30, {"compute_mode": EXCLUSIVE_PROCESS}, False),
        (520, {}, False),
        (9000, {"graphics": nvml.processes((4194000, 9000))}, False),
    ],
    ids=["remote desktop", "idle", "small and busy", "exclusive", "a job's context", "renderer"],
)
def test_a_small_resident_helper_blocks_no_card(driver, visible, is_seen, mib, facts, is_granted):
    pid = visible(4194000) if is_seen else 4194000
    cli = driver([nvml.card(0, 24576, mib, compute=nvml.processes((pid, mib)), **facts)])
    assert bool(cli.granted()) == is_granted


def test_an_idle_mps_server_blocks_no_card_in_exclusive_process_mode(driver, visible):
    server = nvml.processes((visible(4194000, "nvidia-cuda-mps"), 30))
    cli = driver([nvml.card(0, used_mib=30, compute=server, compute_mode=EXCLUSIVE_PROCESS)])
    assert cli.granted() == ["0"]


def test_overbooking_takes_a_faulty_card_but_none_that_is_closed(driver):
    cli = driver([nvml.card(0, ecc=1), nvml.card(1), nvml.card(2, compute_mode=PROHIBITED)])
    cli("cordon", 1)
    assert [cli.granted("--overbook", "--device", at) for at in range(3)] == [["0"], [], []]


def test_a_slip_in_the_rules_gets_a_rule_as_its_example(cli):
    write_rules("allow_overbook = no")
    assert 'max_memory = "120Gi"' in cli("run", "true", status=125).stderr


def test_the_rules_can_forbid_overbooking_to_all_but_some(cli):
    write_rules("allow_overbook = false")
    refused = cli("run", "--overbook", "--device", 0, "true", status=2).stderr
    assert "--overbook: this server's rules forbid it" in refused
    write_rules(f"allow_overbook = false\n[users.{os.geteuid()}]\nallow_overbook = true")
    cli("run", "--overbook", "--device", 0, "true")
