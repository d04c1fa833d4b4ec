"""Detection faults that users of other tools have met. Leaks are in test_polling.py."""

import json

import pytest

from tests.support import captures, nvml
from tests.support.nvml import MIB
from tests.support.sysfs import KFD

GIB = 1 << 30


def test_unified_memory_comes_from_ram_but_only_on_such_a_chip(driver, sysfs):
    sysfs.write("proc", meminfo=f"MemTotal: {128 << 20} kB\nMemAvailable: {120 << 20} kB")
    cli = driver([nvml.card(0, name="NVIDIA GB10", memory=nvml.NOT_SUPPORTED)])
    (device,) = cli.json("devices")["devices"]
    assert (device["unified_memory"], device["memory_bytes"]) == (True, 128 * GIB)
    assert cli.granted("--gpu-memory", "100Gi") == cli.granted() == ["0"]

    cli = driver([nvml.card(0, memory=nvml.NOT_SUPPORTED)])
    (device,) = cli.json("devices")["devices"]
    assert (device["unified_memory"], device["memory_bytes"]) == (False, None)
    assert "size unknown" in cli("run", "--gpu-memory", "1Gi", "--", "true", status=2).stderr
    assert cli.granted() == ["0"]


@pytest.mark.parametrize(
    ("error", "reason"), [(nvml.GPU_IS_LOST, "GPU is lost"), (nvml.UNKNOWN, "Unknown Error")]
)
def test_one_lost_card_costs_that_card_alone(driver, error, reason):
    cli = driver([nvml.card(at, handle=error if at == 2 else None) for at in range(4)])
    devices = cli.json("devices")["devices"]
    assert [(d["index"], d["health"] == "healthy") for d in devices] == [
        (0, True),
        (1, True),
        (2, False),
        (3, True),
    ]
    assert reason in devices[2]["health_reason"]
    assert devices[2]["memory_bytes"] is None
    assert devices[3]["reading"]["temperature_celsius"] == 30
    assert cli.granted("--gpus", "3") == cli.granted("--gpus", "all") == ["0", "1", "3"]
    assert reason in cli("run", "--gpus", "4", "--no-wait", "--", "true", status=75).stderr
    count_bad_handles = (
        "import ctypes, gpuyard; gpuyard.detect();"
        "print(ctypes.c_int.in_dll(ctypes.CDLL('libnvidia-ml.so.1'), 'standin_bad_handles').value)"
    )
    assert cli.python(count_bad_handles) == 0


def test_index_minor_number_and_uuid_stay_apart(driver, data):
    text = (data / "nvidia/smi-query/8xrtx4090-535.154.05.txt").read_text()
    cards, system = captures.from_query(text)
    for index, card in enumerate(cards):
        card |= {"utilization": 97 * (index == 1), "compute": nvml.processes()}
        card["memory"] = (*card["memory"][:2], 0)
    cli = driver(cards, **system)
    devices = cli.json("devices")["devices"]
    assert [device["minor_number"] for device in devices] == [2, 3, 1, 0, 6, 7, 5, 4]
    assert [d["index"] for d in devices if d["reading"]["utilization_percent"]] == [1]
    cli.hold("first", "--device", "0")
    assert cli.json("get", "first")["grants"][0]["device_id"] == cards[0]["uuid"]

    # The booking follows the UUID when the driver numbers the cards afresh.
    cli = driver(cards[::-1], **system)
    cli("run", "--no-wait", "--device", "7", "--", "true", status=75)
    assert cli.granted("--device", "0") == ["0"]


def test_a_version_mismatch_is_not_a_machine_without_gpus(driver, sysfs, data):
    for line in (data / "nvidia/pci/8xa100-lspci-nn.txt").read_text().splitlines():
        if "[10de:" in line:
            address, pci_class = line.split()[0], line.split("[")[1][:4]
            sysfs.pci([f"pci{address[:7]}", address], 0x10DE, pci_class)
    cli = driver([], init=nvml.VERSION_MISMATCH)
    nvidia = cli.json("devices")["vendors"][0]
    assert nvidia["state"] == "broken"
    for words in ("8 cards are on the PCI bus", "kernel module", "differ", "reboot"):
        assert words in nvidia["reason"]
    assert "version mismatch" in cli("run", "--", "true", status=125).stderr


def test_a_library_without_cards_is_absent(driver):
    assert driver([], init="!9").json("devices")["vendors"][0]["state"] == "absent"


def test_a_name_that_is_not_utf8_is_still_shown(driver):
    cli = driver([nvml.card(0, name="\udcf8\udc95\udcb9 RTX 4090")])
    (device,) = cli.json("devices")["devices"]
    assert device["name"] == "\ufffd\ufffd\ufffd RTX 4090"
    assert (device["memory_bytes"], device["health"]) == (81559 * MIB, "healthy")
    assert "RTX 4090" in cli("devices").stdout


@pytest.mark.parametrize("process_api", [1, 2, 3, 535])
def test_processes_are_read_through_every_entry_point_and_record_size(driver, process_api):
    card = nvml.card(0, used_mib=3568, compute=nvml.processes((21180, 2296), (21181, 1272)))
    reading = driver([card], process_api).json("devices")["devices"][0]["reading"]
    listed = [(process["pid"], process["memory_bytes"]) for process in reading["processes"]]
    assert listed == [(21180, 2296 * MIB), (21181, 1272 * MIB)]


def test_an_amd_fault_leaves_the_nvidia_card_usable(driver, sysfs, data):
    cli = driver([captures.rtx_3080(data)])
    sysfs.amd_card(1, 100306, 512 * MIB, mem_info_vram_total="?!", gpu_busy_percent="\0junk")
    nvidia, amd = cli.json("devices")["devices"]
    assert (nvidia["name"], nvidia["memory_bytes"]) == ("NVIDIA GeForce RTX 3080", 10 * GIB)
    assert (amd["vendor"], amd["reading"]["utilization_percent"]) == ("amd", None)
    assert cli.granted() == cli.granted("--gpu-memory", "256Mi") == ["nvidia:0"]

    sysfs.write(f"{KFD}/topology/nodes/1", properties="\0\1 unexpected")
    found = cli.json("devices")
    assert [vendor["state"] for vendor in found["vendors"][:2]] == ["found", "broken"]
    assert "unexpected data" in found["vendors"][1]["reason"]
    assert cli.granted() == ["0"]


@pytest.mark.parametrize("bank_bytes", [512 * MIB, 120 * GIB], ids=["old kernel", "new kernel"])
def test_an_apu_offers_its_pool_and_a_discrete_card_does_not(driver, sysfs, bank_bytes):
    pool = {"mem_info_gtt_total": 120 * GIB, "mem_info_gtt_used": GIB}
    sysfs.amd_card(1, 110501, bank_bytes, mem_info_vram_total=512 * MIB, **pool)
    sysfs.amd_card(2, 110000, 24 * GIB, mem_info_vram_total=24 * GIB, **pool)
    cli = driver([])
    devices = cli.json("devices")["devices"]
    assert [(d["architecture"], d["unified_memory"], d["memory_bytes"]) for d in devices] == [
        ("gfx1151", True, 120 * GIB),
        ("gfx1100", False, 24 * GIB),
    ]
    assert cli.granted("--gpu-memory", "40Gi") == ["0"]
    assert cli.granted("--gpu-memory", "20Gi") == ["1"]


def test_a_mig_parent_that_refuses_its_figures_still_lists_its_instances(driver, data):
    card, _ = captures.h100_with_mig(data, "idle")
    card |= dict.fromkeys(("memory", "utilization", "compute"), nvml.NO_PERMISSION)
    card["instances"] = {0: card["instances"][1]}
    cli = driver([card])
    (device,) = cli.json("devices")["devices"]
    assert device["memory_bytes"] is None
    assert device["reading"]["memory_used_bytes"] is None
    assert device["reading"]["utilization_percent"] is None
    assert [(p["id"], p["memory_bytes"]) for p in device["partitions"]] == [
        ("MIG-00000001-0000-0000-0000-000000000001", 20096 * MIB)
    ]
    plan = json.loads(cli("run", "--dry-run", "--gpu-memory", "8Gi", "--", "true").stdout)
    assert [(g["device_id"], g["isolation"]) for g in plan["grants"]] == [
        (device["partitions"][0]["id"], "hardware")
    ]


def test_a_pid_from_another_namespace_is_nobody_here(driver, sysfs):
    sysfs.process(30095, "unrelated", 1001)
    sysfs.process(30096, "train (v2)", 1002, open_file="/dev/nvidia0")
    listed = nvml.processes((30094, 645), (30095, 100), (30096, 200))
    cli = driver([nvml.card(0, used_mib=945, compute=listed)])
    processes = cli.json("devices")["devices"][0]["reading"]["processes"]
    assert [(p["pid"], p["memory_bytes"] // MIB, p["name"], p["uid"]) for p in processes] == [
        (30094, 645, None, None),
        (30095, 100, None, None),
        (30096, 200, "train (v2)", 1002),
    ]
    assert "30094  unknown" in cli("devices").stdout
