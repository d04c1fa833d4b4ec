"""Every vendor's devices. tests/hardware compares Ascend's with what a real host printed."""

import json
from argparse import ArgumentParser

import pytest

from gpuyard.compat.gpustack import cmds, detector
from gpuyard.compat.gpustack.deployer import cdi
from gpuyard.compat.gpustack.vendors import NAMES
from gpuyard.hardware.vendors import VENDORS
from tests.support import nvml, vendors

APPENDICES = {
    "amd": "arch_family renderd_id",
    "ascend": "arch_family card_id device_id device_id_max physical_id",
    "cambricon": "",
    "hygon": "arch_family renderd_id",
    "iluvatar": "minor_number",
    "metax": "card_id renderd_id",
    "mthreads": "",
    "nvidia": "arch_family minor_number mig",
    "thead": "minor_number mig",
}


def test_all_nine_in_one_host(vendor_host, tool):
    assert set(NAMES) == set(VENDORS)
    for at, vendor in enumerate(NAMES):
        vendor_host.install(vendor, vendors.cards(2, 0x10 * (at + 1), used_bytes=8 << 30))
    vendor_host.sysfs.write("rocm/.info", version="6.4.1-83")
    tool.env["ROCM_HOME"] = "/rocm"
    found = tool.json("detect")
    assert (found[0]["runtime_version"], found[0]["compute_capability"]) == ("6.4", "gfx90a")
    assert [(x["manufacturer"], x["index"], set(x["appendix"])) for x in found] == [
        (vendor, index, {"bdf", *keys.split()})
        for vendor, keys in APPENDICES.items()
        for index in (0, 1)
    ]
    fields = "memory", "memory_used", "memory_utilization", "temperature", "power_used"
    assert {tuple(map(each.get, fields)) for each in found} == {(32768, 8192, 25, 41, 87)}
    tool.env["GPUSTACK_RUNTIME_DETECT"] = "MetaX"
    assert [x.split()[0] for x in tool("detect").stdout.splitlines()] == ["GPU", "metax", "metax"]


def test_a_broken_driver_is_told_of_and_an_error_only_if_it_was_chosen(driver, tool):
    driver([nvml.card(0)], init=nvml.VERSION_MISMATCH)
    result = tool("topology", "--format", "json")
    assert (result.stdout, "version mismatch" in result.stderr) == ("[]\n", True)
    tool.env["GPUSTACK_RUNTIME_DETECT"] = "nvidia"
    assert "version mismatch" in tool("detect", status=1).stderr


def test_fast_gives_the_first_vendor(monkeypatch):
    monkeypatch.setenv("GPUYARD_SIMULATE", "mixed")
    assert [each.manufacturer for each in detector.detect_devices()] == ["amd"] * 2
    assert len(detector.detect_devices(manufacturer="nvidia")) == 3
    assert detector.detect_backend(fast=False) == ["rocm", "cuda"]
    assert detector.detect_backend(manufacturer="ascend") == ""
    [topology] = detector.get_devices_topologies()
    assert topology.devices_distances == [[0, 5], [5, 0]]
    assert topology.get_affinities([])[1] == ["1"]
    assert detector.Topology.from_json(topology.to_json()) == topology
    assert detector.str_range_to_list("5, 0-2") == [0, 1, 2, 5]


@pytest.mark.parametrize("host", ["a100-mig", "mi300x-cpx"])
def test_a_partitions_index_is_the_one_that_a_plan_names(monkeypatch, cli, host):
    monkeypatch.setenv("GPUYARD_SIMULATE", host)
    devices = detector.expand_mig_devices(detector.detect_devices())
    last = max(devices, key=lambda each: each.index)
    assert detector.Device.from_json(last.to_json()) == last
    assert len(detector.get_devices_topologies(devices)[0].devices_distances) == len(devices)
    flags = "--dry-run", "--overbook", "--device", last.index
    plan = json.loads(cli("--simulate", host, "run", *flags, "true").stdout)
    assert [(x["device_id"], x["card_id"] == last.uuid) for x in plan["grants"]] == [
        (last.uuid, False)
    ]


def test_ascend_and_hygon_keep_their_kinds_unless_a_setting_names_another(monkeypatch, tmp_path):
    kinds = [cdi.manufacturer_to_cdi_kind(vendor) for vendor in ("ascend", "hygon")]
    assert kinds == ["huawei.com/npu", "hygon.com/dcu"]
    (tmp_path / "config.toml").write_text('[vendors.hygon]\ncdi_kind = "hygon.com/hcu"\n')
    monkeypatch.setenv("GPUYARD_CONFIG", str(tmp_path / "config.toml"))
    assert cdi.manufacturer_to_cdi_kind("hygon") == "hygon.com/hcu"


def test_a_caller_adds_one_verb_to_its_own_command_line(monkeypatch, capsys):
    monkeypatch.setenv("GPUYARD_SIMULATE", "dgx-h100")
    parser = ArgumentParser()
    cmds.DetectDevicesSubCommand.register(verbs := parser.add_subparsers())
    args = parser.parse_args(["detect", "--format", "json"])
    args.func(args).run()
    assert (list(verbs.choices), len(json.loads(capsys.readouterr().out))) == (["detect"], 8)


def test_cdi_specs(vendor_host, monkeypatch, tmp_path):
    vendor_host.install("amd", vendors.cards(2))
    monkeypatch.setenv("GPUYARD_SYSROOT", str(vendor_host.sysfs.root))
    text, path = cdi.dump_config("amd", tmp_path)
    assert (tmp_path / "amd.com-gpu.yaml").read_text() == text and path
    assert cdi.dump_config("amd", tmp_path) == (text, None)
    assert cdi.dump_config("metax") == (None, None)
    second = detector.detect_devices()[1]
    spec = cdi.generate_config(second)
    assert [each["name"] for each in spec.devices] == ["1", second.uuid, "all"]
    assert "renderD128" in text and "renderD128" not in spec.stringify("json")
