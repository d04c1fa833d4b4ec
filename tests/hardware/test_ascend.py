"""Ascend on a stand-in DCMI, with the values of real hosts where there are any."""

import json
import re
from functools import partial
from ipaddress import ip_address
from itertools import permutations

import pytest

from gpuyard.access.edits import edits_for
from gpuyard.compat.gpustack.detector.translation import devices_of, topology_of
from gpuyard.hardware.ascend import dcmi, socs
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.requests import Gpus
from tests.support.layouts import assert_layouts
from tests.support.vendors import MIB, Card, cards
from tests.support.vendors.looking import edits_of, grants_of, look_at

# Board, chip on it, logic id and physical id.
ALL_DIFFERENT = {"0.ids": (4, 0, 2, 7), "1.ids": (4, 1, 0, 5), "2.ids": (9, 0, 1, 6)}


@pytest.fixture
def look(vendor_host, monkeypatch):
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)
    return partial(look_at, vendor_host, monkeypatch, "ascend")


def octets(address):
    return tuple(ip_address(address).packed)


def numbers(chip):
    return chip.board_number, chip.chip_number, chip.index, chip.minor_number


def test_layouts_are_the_headers():
    assert_layouts("ascend", dcmi)


def as_host(records):
    """The stand-in's values for what gpustack-runtime has detected."""
    chips, keys = [], {"driver": records[0]["driver_version"]}
    for at, record in enumerate(records):
        more = record["appendix"]
        sizes = record["memory"] * MIB, record["memory_used"] * MIB
        load = record["cores_utilization"], record["temperature"], record["power_used"] or 0
        chips.append(Card(at, more["bdf"], record["name"], *sizes, *load))
        own = {
            "ids": (more["card_id"], more["device_id"], at, more.get("physical_id", at)),
            "die": tuple(int(word, 16) for word in record["uuid"].split()),
            "cores": record["cores"],
        }
        for part in ("ip", "mask", "gateway") if "roce_ip" in more else ():
            own[f"{part}4"] = octets(more[f"roce_{part}"])
        keys |= {f"{at}.{key}": value for key, value in own.items()}
    return chips, keys


def test_the_measured_910b2_host_comes_out_field_for_field(look, vendor_host, sysfs, data):
    folder = data / "gpustack-runtime/measured"
    records = json.loads((folder / "detect_output_ascend_910b2.json").read_text())
    [topology] = json.loads((folder / "topology_output_ascend_910b2.json").read_text())
    chips, keys = as_host(records)
    sysfs.write("usr/local/Ascend/cann/share/info/runtime", **{"version.info": "Version=8.5.0"})
    for chip, node in zip(chips, topology["devices_numa_affinities"], strict=True):
        sysfs.pci([f"pci{chip.pci_address[:7]}", chip.pci_address], 0x19E5, "1200", node)
        keys[f"{chip.index}.cpus"] = topology["devices_cpu_affinities"][chip.index]
    keys |= {f"{a}.path.{b}": 3 for a, b in permutations(range(8), 2)}

    inventory = look(chips, keys)
    found = inventory.devices
    translated = devices_of(inventory, "ascend", "", usage=True)
    assert [each.to_dict() for each in translated] == records
    assert {(chip.variant, chip.memory_kind) for chip in found} == {("910b", "HBM")}
    assert {link.fabric for link in inventory.topology.links} == {"hccs"}
    assert topology_of(inventory, translated).to_dict() | {"appendices": 0} == topology | {
        "appendices": 0
    }
    # The driver holds 3.4 GiB of each, and all are idle.
    assert len(vendor_host.cli.granted("--gpus", "8")) == 8


def test_two_310p_chips_share_a_board_and_an_address(look, data):
    path = data / "gpustack-runtime/hand-aligned/detect_output_ascend_310p3.json"
    records = json.loads(path.read_text())
    chips, keys = as_host(records)
    for at, record in enumerate(records):
        keys |= {f"{at}.memory": (0, 0), f"{at}.ddr": (record["memory"], record["memory_used"])}
        keys |= {f"{at}.deciwatts": None, f"{at}.ecc": (0, 1, 0)}
    for chip, record in zip(look(chips, keys).devices, records, strict=True):
        assert (chip.variant, chip.memory_kind, chip.health) == ("310p", "DDR", "healthy")
        assert chip.architecture == record["appendix"]["arch_family"]
        assert chip.reading.memory_used_bytes == record["memory_used"] * MIB
        assert (chip.reading.power_watts, chip.reading.uncorrected_ecc_errors) == (None, 0)


def table_rows(path):
    lines = (x for x in path.read_text().splitlines() if re.match(r"(\| )?\d", x))
    return [re.sub("[|/]", " ", line).split() for line in lines]


def test_npu_smi_of_a_board_with_four_310s_and_a_controller(look, data):
    rows = table_rows(data / "ascend/npu-smi-inference-1.0.11.txt")
    mapping = table_rows(data / "ascend/npu-smi-inference-1.0.11_mapping.txt")
    chips, keys, expected = [], {"count": 5, "4.ids": (6, 4, -1, -1), "4.unit": 1}, []
    for at, (top, below) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
        chip, physical, address, load, used, total = below
        ids = int(top[0]), int(chip), int(mapping[at][2]), int(physical)
        chips.append(Card(at, address, top[1], 0, 0, load, top[4], float(top[3])))
        keys |= {f"{at}.ids": ids, f"{at}.memory": None, f"{at}.ddr": (total, used)}
        expected.append((ids, address.lower(), int(used) * MIB, int(top[4]), float(top[3])))
    found = look(chips, keys).devices
    assert len(found) == 4
    for chip, (ids, address, *values) in zip(found, expected, strict=True):
        reading = chip.reading
        assert (numbers(chip), chip.pci_address, chip.variant) == (ids, address, None)
        assert [
            reading.memory_used_bytes,
            reading.temperature_celsius,
            reading.power_watts,
        ] == values


def test_npu_smi_of_910s_with_both_memories_warnings_and_processes(look, data):
    rows = table_rows(data / "ascend/npu-smi-training-24.1.RC2.txt")
    tops, belows, processes = rows[:16:2], rows[1:16:2], rows[16:]
    chips, keys = [], {}
    for at, (top, below) in enumerate(zip(tops, belows, strict=True)):
        held = tuple((int(x[2]), int(x[4]) * MIB) for x in processes if x[0] == top[0])
        memory = int(below[6]) * MIB, int(below[5]) * MIB
        chips.append(Card(at, below[1], "910A", *memory, 0, top[4], float(top[3]), held))
        keys |= {f"{at}.ddr": (below[4], below[3]), f"{at}.health": int(top[2] == "Warning")}
    found = look(chips, keys).devices
    assert {(x.memory_kind, x.memory_bytes, x.variant, x.health) for x in found} == {
        ("HBM", 32768 * MIB, "910", "healthy")
    }
    assert [chip.index for chip in found if "minor alarm" in chip.health_reason] == [3, 7]
    assert [chip.reading.power_watts for chip in found] == [float(top[3]) for top in tops]
    listed = [(x.index, p.pid, p.memory_bytes) for x in found for p in x.reading.processes]
    assert listed == [(int(x[0]), int(x[2]), 686 * MIB) for x in processes]


def test_each_of_four_numberings_goes_where_it_belongs(look, sysfs):
    sysfs.write("dev", davinci5="", davinci6="", davinci7="")
    keys = ALL_DIFFERENT | {"1.celsius": 55, "1.path.0": 3, "1.path.2": 5}
    inventory = look(cards(3), keys)
    first, second, third = inventory.devices
    assert list(map(numbers, inventory.devices)) == [(4, 1, 0, 5), (9, 0, 1, 6), (4, 0, 2, 7)]
    assert (first.pci_address, first.reading.temperature_celsius) == ("0000:1b:00.0", 55)
    links = inventory.topology.by_pair()
    assert (links[first.id, third.id].fabric, links[first.id, second.id].pcie) == ("hccs", "pix")

    # CANN refuses a list that does not ascend.
    env = edits_for(grants_of(third, second), Gpus(), inventory, VENDORS, "numbers").env
    assert env["ASCEND_RT_VISIBLE_DEVICES"] == "1,2"
    assert env["GPUYARD_DEVICES"] == f"{second.id},{third.id}"
    assert env["GPUYARD_MEMORY_BYTES"] == "2,3"
    edits = edits_of(sysfs, inventory, third, second, runtimes=("ascend",))
    assert sorted(edits.env["ASCEND_VISIBLE_DEVICES"].split(",")) == ["6", "7"]
    assert edits.env["ASCEND_RT_VISIBLE_DEVICES"] == "0,1"
    assert {x for x in edits.nodes if x[-1].isdecimal()} == {"/dev/davinci6", "/dev/davinci7"}


def test_a_950_answers_to_v2_alone_and_need_not_be_on_the_pci_bus(look, sysfs):
    sysfs.write("sys/devices/system/node/node3", cpulist="72-95")
    keys = ALL_DIFFERENT | {"v2": 1, "1.pci": None, "1.cpus": "72-95", "1.path.0": 8}
    chips = cards(3, name="Ascend950PR", processes=((77, 5 * MIB),), is_faulty=True)
    inventory = look(chips, keys | {"1.model": "9579", "dcmi": "26.0.rc1"})
    first, _, third = inventory.devices
    assert list(map(numbers, inventory.devices)) == [(4, 1, 0, 0), (9, 0, 1, 1), (4, 0, 2, 2)]
    assert first.id == "NPU-E0F4EE64-0140C979-6A691492-89528485-10430101"
    assert (first.architecture, first.variant) == ("Ascend950PR_9579", "950")
    assert (first.pci_address, first.numa_node, first.cpus) == (None, 3, "72-95")
    assert (third.pci_address, third.driver_version) == ("0000:1a:00.0", "25.5.1")
    assert (first.memory_bytes, first.reading.power_watts) == (32768 * MIB, 87)
    assert [(x.pid, x.memory_bytes) for x in first.reading.processes] == [(77, 5 * MIB)]
    assert first.health_reason == "the driver reports a major alarm (0x80e01801)"
    assert inventory.topology.by_pair()[first.id, third.id].fabric == "ub"
    translated, *_ = devices_of(inventory, "ascend", "", usage=False)
    assert translated.appendix["dcmi_version"] == "26.0.rc1"


@pytest.mark.parametrize(("name", "fabric"), [("Ascend910", "sio"), ("910B3", None)])
def test_link_kinds_that_older_drivers_give_for_unknown(look, name, fabric):
    paths = {"0.path.1": 6, "0.path.2": 7, "1.path.2": 8}
    links = look(cards(3, name=name), paths).topology.links
    assert [link.fabric for link in links] == [fabric, "hccs", None]


def test_each_chip_name_maps_to_its_cann_variant():
    variants = {
        "910": ("910A", "910B", "910ProB", "910PremiumA"),
        "310p": ("310P1", "310P3", "I2"),
        "910b": ("910B1", "910B2C", "910B4-1", "A2G3"),
        "310b": ("310B1", "310B4"),
        "a3": ("Ascend910", "910_9391", "Ascend910_9362"),
        "950": ("Ascend950PR", "Ascend950DT", "910_9579", "Ascend910_95"),
        None: ("310", "Model 7"),
    }
    for variant, names in variants.items():
        assert {socs.cann_variant(name, None) for name in names} == {variant}
    assert socs.soc_name("Ascend910", "9382") == "Ascend910_9382"
    assert socs.cann_variant("Ascend910", "9579") == "950"


@pytest.mark.parametrize("name", ["910B2", "Ascend950PR"])
def test_a_container_gets_the_drivers_files_for_its_chip(look, sysfs, name):
    usual = {"/usr/local/Ascend/driver", "/var/queue_schedule", "/etc/hccl_rootinfo.json"}
    bus = {"/usr/lib64/liburma.so.0", "/usr/bin/urma_admin"}
    for path in (*usual, *bus, "/usr/lib64/libc.so.6", "/dev/uburma/udma2"):
        sysfs.write("", **{path.lstrip("/"): ""})
    sysfs.write("dev", davinci_manager_docker="")
    inventory = look(cards(1, name=name))
    edits = edits_of(sysfs, inventory, *inventory.devices)
    assert set(edits.mounts) == usual | {"/usr/local/dcmi"} | (bus if "950" in name else set())
    assert edits.nodes["/dev/davinci_manager"].endswith("/dev/davinci_manager_docker")
    assert "/dev/uburma/udma2" in edits.nodes


def test_huaweis_own_libraries_are_where_an_images_loader_looks(look, sysfs):
    folder = "usr/local/Ascend/driver/lib64"
    names = "driver/libascend_hal.so", "common/libc_sec.so", "driver/libcrypto.so"
    sysfs.write(folder, **dict.fromkeys(names, ""))
    inventory = look(cards(1))
    edits = edits_of(sysfs, inventory, *inventory.devices)
    assert {path: x for path, x in edits.mounts.items() if path.startswith("/usr/lib64")} == {
        f"/usr/lib64/{name.partition('/')[2]}": f"{sysfs.root}/{folder}/{name}"
        for name in names[:2]
    }
    assert "LD_LIBRARY_PATH" not in edits.env


def test_the_built_in_host_selects_chips_by_number(bare_cli):
    words = "--simulate", "ascend-910b", "run", "--gpus", "2", "--device", "5,4", "printenv"
    assert bare_cli(*words, "ASCEND_RT_VISIBLE_DEVICES").stdout == "4,5\n"


def test_only_memory_beyond_the_drivers_own_makes_a_chip_busy(vendor_host):
    cli = vendor_host.install(
        "ascend", cards(2, used_bytes=4096 * MIB), {"0.memory": (32768, 6000)}
    )
    assert cli.granted("--gpus", "1") == ["1"]
    cli("run", "--no-wait", "--gpus", "2", "--", "true", status=75)


def test_an_old_library_has_fewer_calls(look):
    keys = {"0.memory": None, "0.ddr": (8192, 2048), "0.cores": 2}
    [chip] = look(cards(1, name="310P3"), keys, flags=["-DOLD_LIBRARY"]).devices
    assert (chip.name, chip.cores, chip.health) == ("310P3", 2, "healthy")
    assert (chip.memory_bytes, chip.reading.memory_used_bytes) == (8192 * MIB, 2048 * MIB)


def test_roce_addresses_of_both_families(look):
    keys = {"0.ip6": octets("fd00::7"), "0.mask6": 64, "0.gateway6": octets("fd00::1")}
    keys |= {"0.ip4": octets("10.0.4.7"), "0.mask4": octets("255.255.252.0"), "0.gateway4": 0}
    both, unset = look(cards(2), keys | {"1.ip4": 0, "1.mask4": 0}).devices
    assert (both.roce_addresses, both.roce_gateways) == (
        ("10.0.4.7/22", "fd00::7/64"),
        ("fd00::1",),
    )
    assert unset.roce_addresses == ()


@pytest.mark.parametrize(
    ("keys", "health", "reason"),
    [
        ({"1.health": 3, "1.codes": (900, 1, 2, 3, 4, 5)}, "unhealthy", "(0x1, 0x2, 0x3, 0x4)"),
        ({"1.health": 0xFFFFFFFF}, "unhealthy", "the device is gone"),
        ({"1.health": "!-8012"}, "unhealthy", "not ready"),
        ({"1.health": "!-8002"}, "unknown", "not permitted"),
        ({"1.health": 4}, "unknown", "health state 4"),
        ({"1.ecc": (2, 1, 3)}, "unhealthy", "3 uncorrected ECC errors"),
        ({"1.ecc": (2, 0, 3)}, "healthy", ""),
        ({"1.die": "!-8006"}, "unhealthy", "timed out"),
        ({"1.die": None, "1.pci": None}, "unhealthy", "neither a die id nor a PCI address"),
        ({"1.ids": (1, 0, 1, -1)}, "unhealthy", "phyid_from_logicid"),
        ({"1.ids": (1, 0, -1, 1)}, "unhealthy", "get_device_logic_id"),
        ({"board1.chips": "!-8005"}, "unhealthy", "get_device_num_in_card"),
        ({"board1.chips": 5000}, "unhealthy", "impossible number of chips"),
    ],
)
def test_a_fault_costs_one_chip(look, keys, health, reason):
    found = look(cards(3), keys).devices
    assert [(x.index, x.health) for x in found] == [(0, "healthy"), (1, health), (2, "healthy")]
    assert reason in found[1].health_reason


def test_what_stands_in_for_a_missing_value_and_what_does_not(look):
    keys = {"0.die": None, "1.die": 0, "1.ids": (0, 1, 1, 1), "1.pci": (0, 0x1A, 0, 0)}
    keys |= {"0.memory": "!-8006", "0.ddr": (15137, 0), "1.processes": 1 << 20}
    first, second = look(cards(2), keys).devices
    assert (first.id, second.id) == ("NPU-0000:1a:00.0-0", "NPU-0000:1a:00.0-1")
    assert (first.memory_bytes, second.reading.processes) == (None, None)
