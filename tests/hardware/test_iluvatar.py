"""What is particular to Iluvatar."""

import json
from types import SimpleNamespace

from gpuyard.hardware.nvml_like import abi, iluvatar
from tests.support import nvml
from tests.support.layouts import assert_layouts
from tests.support.vendors import MIB, cards, nvml_like


def devices(cli):
    return cli.json("devices")["devices"]


def test_layouts_are_the_headers():
    assert_layouts("iluvatar", SimpleNamespace(**vars(abi) | vars(iluvatar)))


def test_facts_and_a_board_of_two_chips(vendor_host):
    keys = {"0.capability": (7, 1), "0.limit": 250_000, "0.default_limit": 350_000}
    keys |= {"1.position": 0, "2.position": 1, "0.same_board.2": 0, "1.same_board.2": 1}
    keys |= {"0.level.1": 50, "1.level.2": 0, "0.pci": "00000000:8A:00.0"}
    cli = vendor_host.install("iluvatar", cards(3), keys)
    found = devices(cli)
    expected = {
        "pci_address": "0000:8a:00.0",
        "compute_capability": "7.1",
        "power_limit_watts": 250,
        "driver_version": "4.2.0",
        "runtime_version": "10.2",
    }
    assert {key: found[0][key] for key in expected} == expected
    assert [(x["board_number"], x["chip_number"]) for x in found] == [(None, None), (1, 0), (1, 1)]
    links = cli.json("topology")["links"]
    assert [(x["pcie"], x["fabric"]) for x in links] == [("sys", None), (None, None), ("pix", None)]


def test_power_is_read_in_watts_or_milliwatts(vendor_host):
    keys = {"0.power": 131, "0.default_limit": 250, "1.power": 54_500, "1.limit": 350_000}
    found = devices(vendor_host.install("iluvatar", cards(2), keys))
    watts = [(x["reading"]["power_watts"], x["power_limit_watts"]) for x in found]
    assert watts == [(131, 250), (54.5, 350)]


def test_the_mask_decides_health_and_the_ecc_count_only_without_it(vendor_host):
    keys = {"0.health": 0x44, "1.health": 1 << 40, "2.ecc": (0, 4)}
    keys |= {"3.health": None, "3.ecc": (0, 4), "4.health": "!999", "5.health": None}
    found = devices(vendor_host.install("iluvatar", cards(6), keys))
    assert [(x["health"], x["health_reason"]) for x in found] == [
        ("unhealthy", "the driver reports overheating, a PCIe error"),
        ("unhealthy", "the driver reports fault 0x10000000000"),
        ("healthy", ""),
        ("unhealthy", "4 uncorrected ECC errors"),
        ("unknown", "ixmlDeviceGetHealth failed: unknown error (999)"),
        ("healthy", ""),
    ]
    assert [x["reading"]["uncorrected_ecc_errors"] for x in found] == [0, 0, 4, 4, 0, 0]


def test_a_long_process_list_is_read_whole_and_an_impossible_one_not_at_all(vendor_host):
    many = [(4_000_000 + at, at * MIB) for at in range(150)]
    keys = nvml_like.of_card(0, nvml_like.processes(many)) | {"2.processes": 1 << 30}
    keys |= nvml_like.of_card(1, nvml_like.processes(many) | {"processes": (1 << 30, 1)})
    keys |= nvml_like.of_card(3, nvml_like.processes([(4_000_000, -1)]))
    found = devices(vendor_host.install("iluvatar", cards(4), keys))
    whole, claimed, endless, unsized = (x["reading"]["processes"] for x in found)
    assert [(x["pid"], x["memory_bytes"]) for x in whole] == many
    assert (claimed, endless, unsized[0]["memory_bytes"]) == (None, None, None)


def test_an_old_library_still_lists_its_cards(vendor_host):
    (card,) = devices(vendor_host.install("iluvatar", cards(1), flags=["-DOLD"]))
    assert (card["health"], card["memory_bytes"]) == ("healthy", 32768 * MIB)
    assert (card["runtime_version"], card["reading"]["uncorrected_ecc_errors"]) == (None, None)


def test_beside_nvidia_whose_symbols_it_has_each_vendor_gets_its_own_cards(vendor_host, driver):
    driver([nvml.card(0), nvml.card(1)])
    cli = vendor_host.install("iluvatar", cards(3, first_bus=0x8A, name="Iluvatar BI-V150S"))
    own = [["nvidia", "NVIDIA H100 80GB HBM3"]] * 2 + [["iluvatar", "Iluvatar BI-V150S"]] * 3
    assert [[x["vendor"], x["name"]] for x in devices(cli)] == own
    # Also in a program that has loaded NVML for all to see.
    script = """
import ctypes, json, gpuyard
ctypes.CDLL("libnvidia-ml.so.1", mode=ctypes.RTLD_GLOBAL)
print(json.dumps([[[x.vendor, x.name] for x in gpuyard.detect().devices] for _ in range(2)]))
"""
    assert cli.python(script) == [own, own]
    plan = json.loads(cli("run", "--dry-run", "--device", "iluvatar:1", "--", "true").stdout)
    assert [grant["device_label"] for grant in plan["grants"]] == ["iluvatar:1"]


def test_its_runtime_is_given_indexes_and_its_nodes_go_by_minor_number(
    vendor_host, sysfs, monkeypatch
):
    vendor_host.install("iluvatar", cards(4))
    (sysfs.root / "dev/itrctl").unlink()
    edits = nvml_like.edits_of(vendor_host, monkeypatch, (2, 3), runtimes=("iluvatar",))
    assert (edits.runtime, list(edits.nodes)) == ("iluvatar", ["/dev/iluvatar1", "/dev/iluvatar0"])
    assert (edits.env["IX_VISIBLE_DEVICES"], edits.env["CUDA_VISIBLE_DEVICES"]) == ("2,3", "0,1")
