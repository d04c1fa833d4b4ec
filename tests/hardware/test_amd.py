"""AMD from real KFD trees."""

import json
import re

import pytest

import gpuyard
from tests.support.sysfs import KFD


@pytest.fixture
def tree(sysfs, data):
    def unpack(name):
        sysfs.unpack(data / f"amd/kfd/{name}.tar.gz")
        return sysfs

    return unpack


def amd_cards(sysfs):
    return [card for card in gpuyard.detect(sysroot=sysfs.root).devices if card.vendor == "amd"]


def test_thirty_two_mi308x_nodes_are_eight_cards_of_four_partitions(tree):
    cards = amd_cards(tree("mi308x-8gpu-4part"))
    assert [card.pci_address for card in cards] == [
        f"{bus}:00.0"
        for bus in [
            "0000:0a",
            "0000:80",
            "0000:a4",
            "0000:c8",
            "0001:0b",
            "0001:81",
            "0001:a5",
            "0001:c9",
        ]
    ]
    assert [card.numa_node for card in cards] == [0] * 4 + [1] * 4
    assert {(c.name, c.architecture, c.compute_units) for c in cards} == {
        ("AMD Instinct MI308X", "gfx942", 80)
    }
    assert cards[0].id == f"GPU-{598046273873802902:016x}"
    assert cards[0].memory_bytes == 3 * 51539607552 + 51522830336
    partitions = [partition for card in cards for partition in card.partitions]
    assert [partition.index for partition in partitions] == list(range(8, 40))
    assert len({partition.id for partition in partitions}) == 32
    assert [(p.render_node, p.compute_units, p.memory_bytes) for p in cards[1].partitions] == [
        ("/dev/dri/renderD136", 20, 51539607552),
        ("/dev/dri/renderD137", 20, 51539607552),
        ("/dev/dri/renderD138", 20, 51539607552),
        ("/dev/dri/renderD139", 20, 51522830336),
    ]


def test_partitions_that_share_a_uuid_are_selected_by_position(tree, driver):
    tree("mi308x-8gpu-4part")
    cli = driver([])
    cli.hold("first")
    env = json.loads(cli("run", "--dry-run", "--gpus", "4", "--", "true").stdout)["env"]
    assert (env["ROCR_VISIBLE_DEVICES"], env["HIP_VISIBLE_DEVICES"]) == ("4,5,6,7", "0,1,2,3")


def test_partitions_with_ids_of_their_own_stay_under_their_card(tree):
    sysfs = tree("mi308x-8gpu-4part")
    for node in range(2, 34):
        path = sysfs.root / f"{KFD}/topology/nodes/{node}/properties"
        path.write_text(re.sub(r"unique_id \d+", f"unique_id {node}", path.read_text()))
    cards = amd_cards(sysfs)
    assert [len(card.partitions) for card in cards] == [4] * 8
    assert cards[0].partitions[1].selector == "GPU-0000000000000003"


def test_a_container_that_can_read_only_its_own_nodes(tree):
    sysfs = tree("mi308x-8gpu-4part")
    for node in {*range(2, 34)} - {7, 12}:
        (sysfs.root / f"{KFD}/topology/nodes/{node}/properties").unlink()
    cards = amd_cards(sysfs)
    assert [(card.render_node, card.memory_bytes) for card in cards] == [
        ("/dev/dri/renderD137", 51539607552),
        ("/dev/dri/renderD146", 51539607552),
    ]


def test_mi210_cards_are_linked_only_within_their_hive(tree, driver):
    inventory = gpuyard.detect(sysroot=tree("mi210-8gpu-2hives").root)
    cards = [card for card in inventory.devices if card.vendor == "amd"]
    assert {(c.name, c.architecture, c.compute_units, c.memory_bytes, c.health) for c in cards} == {
        ("AMD Instinct MI210", "gfx90a", 104, None, "unknown")
    }
    index = {card.id: card.index for card in cards}
    linked = {(index[x.a], index[x.b]) for x in inventory.topology.links if x.fabric == "xgmi"}
    assert linked == {(a, b) for a in range(8) for b in range(a + 1, 8) if a // 4 == b // 4}

    cli = driver([])
    cli.hold("first", "--device", "1")
    assert cli.granted("--gpus", "4") == ["4", "5", "6", "7"]
    assert cli.granted("--gpus", "3") == ["0", "2", "3"]
    seen = cli("run", "--device", "0", "--", "printenv", "ROCR_VISIBLE_DEVICES").stdout
    assert seen == f"GPU-{1801979520617338022:016x}\n"


def test_an_old_kernel_without_gfx_target_or_domain(tree):
    cards = amd_cards(tree("vega10-old-kernel"))
    assert [(c.architecture, c.compute_units, c.memory_bytes, c.partitions) for c in cards] == [
        (None, 64, 17163091968, ())
    ] * 2
    assert cards[0].pci_address == "0000:19:00.0"


def test_readings_from_real_drm_files_with_hwmon_and_processes(sysfs, data):
    sysfs.unpack(data / "amd/drm/vega10-card0.tar.gz")
    rows = "simd_count 224\nsimd_per_cu 4\nvendor_id 4098\ndevice_id 26751\nlocation_id 2304"
    sysfs.write(f"{KFD}/topology/nodes/1", properties=rows, gpu_id=77)
    sysfs.write("usr/share/libdrm", **{"amdgpu.ids": "687F,\tC0,\tOther\n687F,\tC1,\tRX Vega"})
    hwmon = {"temp1_input": 47000, "power1_average": 21500000, "power1_cap": 220000000}
    sysfs.write("sys/class/drm/card0/device/hwmon/hwmon3", **hwmon)
    sysfs.write(f"{KFD}/proc/41", vram_77=1 << 30)
    sysfs.write(f"{KFD}/proc/42", vram_77=0, vram_78=5)
    sysfs.process(41, "python", 1000, open_file="/dev/kfd")

    (card,) = amd_cards(sysfs)
    assert (card.name, card.memory_bytes, card.unified_memory) == ("RX Vega", 8573157376, False)
    assert (card.cpus, card.numa_node, card.power_limit_watts) == ("0-15", None, 220)
    reading = card.reading
    assert (reading.memory_used_bytes, reading.utilization_percent) == (1490378752, 4)
    assert (reading.temperature_celsius, reading.power_watts) == (47, 21.5)
    assert [(p.pid, p.memory_bytes, p.name) for p in reading.processes] == [(41, 1 << 30, "python")]
    assert card.health == "healthy"

    sysfs.write("sys/class/drm/card0/device/ras", umc_err_count="ue: 3\nce: 0")
    assert amd_cards(sysfs)[0].health_reason == "3 uncorrected ECC errors"


def test_a_card_on_the_bus_without_its_driver_is_broken(sysfs):
    sysfs.pci(["pci0000:00", "0000:00:01.0", "0000:03:00.1"], 0x1002, "0403")
    assert gpuyard.detect(sysroot=sysfs.root).vendors[1].state == "absent"
    sysfs.pci(["pci0000:00", "0000:00:01.0", "0000:03:00.0"], 0x1002, "1200")
    amd = gpuyard.detect(sysroot=sysfs.root).vendors[1]
    assert (amd.state, amd.reason.split(",")[0]) == ("broken", "1 card is on the PCI bus")
