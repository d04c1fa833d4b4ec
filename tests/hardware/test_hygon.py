"""What is particular to Hygon: its likeness to AMD, and its two kinds of partition."""

import json
import re
import shutil

import pytest

import gpuyard
from gpuyard.access import cdi
from gpuyard.access.host_files import HostFiles
from gpuyard.access.injection import InjectionMethod, container_edits
from gpuyard.hardware.rsmi_like import api
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.errors import CannotStart
from gpuyard.model.requests import Gpus, Request
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host
from tests.support.cli import as_gpustack
from tests.support.layouts import assert_layouts
from tests.support.sysfs import KFD
from tests.support.vendors import MIB, Card, cards
from tests.support.vendors.hygon import PATH, packed
from tests.support.vendors.looking import inventory_of, links_of, planned_env, state_of

GIB = 1024 * MIB
INSTANCES = "etc/dmi_mig_config/ci"


def kfd_node(sysfs, number, address, vendor_id=0x1D94, **more):
    properties = {"simd_count": 480, "simd_per_cu": 4, "gfx_target_version": 90208}
    properties |= {"vendor_id": vendor_id, "location_id": packed(address)} | more
    rows = "\n".join(f"{name} {value}" for name, value in properties.items())
    sysfs.write(f"{KFD}/topology/nodes/{number}", properties=rows)


@pytest.fixture
def host(vendor_host, sysfs):
    """Two cards, with the libraries for partitions."""

    def install(keys):
        cli = vendor_host.install("hygon", cards(2), keys)
        library = sysfs.root / PATH.lstrip("/")
        for name in ("libhydmi.so", "libhydmi_mig.so.1"):
            shutil.copy(library, library.with_name(name))
        return cli

    return install


def uuid_of(gpu_instance):
    return f"MIG-5f0e7c1a-93d2-4b68-a1c4-{gpu_instance:012}"


def add_instance(sysfs, gpu_instance, slices):
    """On card 1. The keys are those that Hygon's own programs read."""
    both = f"pci: 0000:1b:00.0\ncu_count: {20 * slices}\ngpu_slice_count: {slices}\n"
    text = f"{both}memory_size_MB: {16380 * slices}\n{both}mig_uuid: {uuid_of(gpu_instance)[4:]}"
    sysfs.write(INSTANCES, **{f"dev1gi{gpu_instance}ci0.conf": text})


@pytest.fixture
def mig(host, sysfs):
    add_instance(sysfs, 1, slices=2)
    add_instance(sysfs, 5, slices=1)
    (sysfs.root / INSTANCES / "dev1gi6ci0.conf").mkdir()
    profiles = {"1.profile.0": "MIG 2g.15gb", "1.profile.1": "MIG 4g.31gb"}
    return host({"mig": 1, "1.place.5": (3, 1)} | profiles)


@pytest.fixture
def vdevs(host, sysfs):
    sysfs.write("etc/vdev", **{f"vdev{n}.conf": "PciBusId: 0000:1b:00.0" for n in (4, 5, 6)})
    keys = {"vdev.4": (1, 30, 8 * GIB, 0), "vdev.5": (1, 0, 4 * GIB, 0), "vdev.4.busy": 12}
    return host({"mig": 0} | keys)


def container_for(inventory, sysfs, memory_bytes, **means):
    grants = place(Host(inventory), {}, Request(memory_bytes=memory_bytes))
    means = InjectionMethod(sysroot=str(sysfs.root), **means)
    return container_edits(grants, Gpus(), inventory, means, privileged=False)


def test_definitions_match_the_headers():
    assert_layouts("hygon", api)


def test_a_captured_k100_reads_as_its_own_tools_show_it(host, sysfs, data):
    smi = json.loads((data / "hygon/dtk-24.04.3-rocm-smi.json").read_text())["card0"]
    agent = (data / "hygon/dtk-24.04.3-rocminfo.txt").read_text().partition("GPU-")
    agent = agent[1] + agent[2]
    model = re.search(r"Marketing Name: +(\S+)", agent)[1]
    keys = {
        "0.unique_id": int(smi["Unique ID"], 16),
        "0.name": smi["Card Series"],
        "0.model": f"{model},more",
        "1.name": smi["Card Series"],
        "0.memory": int(smi["vram Total Memory (MiB)"]) * MIB,
        "0.used": int(smi["vram Total Used Memory (MiB)"]) * MIB,
        "0.power": int(float(smi["Average Graphics Package Power (W)"]) * 1e6),
        "0.celsius": int(float(smi["Temperature (Sensor edge) (C)"]) * 1000),
        "0.celsius.1": int(float(smi["Temperature (Sensor junction) (C)"]) * 1000),
        "1.celsius": None,
        "1.celsius.1": 39_500,
    }
    kfd_node(sysfs, 8, "0000:1a:00.0")
    sysfs.write("opt/dtk/.info", version="24.04.3")
    card, other = inventory_of(host(keys)).devices
    assert (card.id, card.name, other.name) == (agent.split()[0], model, smi["Card Series"])
    assert (
        card.memory_bytes == int(re.search(r"Size: +(\d+)\(0x\w+\) KB +\n +Alloc", agent)[1]) << 10
    )
    assert card.architecture == re.search(r"amdhsa--(\w+)", agent)[1]
    reading = card.reading
    assert (reading.memory_used_bytes, reading.power_watts) == (2 * MIB, 80)
    assert (reading.temperature_celsius, other.reading.temperature_celsius) == (41, 39.5)
    assert (card.driver_version, card.runtime_version) == ("6.3.8", "24.04.3")


def test_amd_takes_no_hygon_node_for_its_own(sysfs):
    def amd_state():
        inventory = gpuyard.detect(sysroot=sysfs.root)
        assert not inventory.devices
        return next(each.state for each in inventory.vendors if each.vendor == "amd")

    kfd_node(sysfs, 1, "0000:1a:00.0")
    assert amd_state() == "absent"
    # A node that a container may not read, and one that claims to be AMD's.
    (sysfs.root / KFD / "topology/nodes/2").mkdir()
    kfd_node(sysfs, 3, "0000:1c:00.0", vendor_id=0x1002)
    sysfs.write("sys/module/hydcu", version="5.16.29")
    assert amd_state() == "absent"


def test_amds_library_is_never_taken_for_hygons(vendor_host, sysfs, tmp_path):
    cli = vendor_host.install("hygon", cards(1))
    own, rocm = sysfs.root / PATH.lstrip("/"), tmp_path / "rocm"
    rocm.mkdir()
    cli.env["LD_LIBRARY_PATH"] = str(rocm)
    (rocm / own.name).write_text("It fails to load, if it is tried.")
    assert state_of(cli, "hygon")[0] == "found"
    for folder in (rocm, sysfs.root / "usr/lib64", sysfs.root / "opt/rocm/lib"):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(own, folder)
    own.unlink()
    assert state_of(cli, "hygon")[0] == "absent"
    vendor_host.install("hygon", cards(1), {"0.vendor_id": 0x1002})
    assert state_of(cli, "hygon") == ("absent", f"{own} lists no Hygon device")


def test_a_failed_start_is_broken_only_if_the_kernel_has_the_driver(vendor_host, sysfs):
    cli = vendor_host.install("hygon", [], {"init": "!8"})
    assert state_of(cli, "hygon") == ("broken", "rsmi_init failed: the driver did not answer (8)")
    shutil.rmtree(sysfs.root / "sys/module/hycu")
    assert state_of(cli, "hygon")[0] == "absent"


def test_a_process_selects_cards_in_kfds_order(vendor_host, sysfs):
    kfd_node(sysfs, 9, "0000:1b:00.0")
    kfd_node(sysfs, 10, "0000:1a:00.0")
    env = planned_env(vendor_host.install("hygon", cards(2)), "--device", "0000:1a:00.0")
    assert env["HIP_VISIBLE_DEVICES"] == "1"
    assert not {"ROCR_VISIBLE_DEVICES", "DMI_MIG_VISIBLE_DEVICE"} & env.keys()


def test_an_address_has_a_domain_and_no_partition_bits(vendor_host):
    keys = {"0.address": packed("0002:c3:1f.1") | 3 << 28, "0.unique_id": 0, "0.numa_node": 3}
    (card,) = inventory_of(vendor_host.install("hygon", cards(1), keys)).devices
    assert (card.id, card.pci_address, card.numa_node) == ("hygon-0002:c3:1f.1", "0002:c3:1f.1", 3)


@pytest.mark.parametrize("is_old", [False, True])
def test_links_and_a_process_on_two_cards(vendor_host, is_old):
    given = [
        Card(0, "0000:1a:00.0", processes=((70, 100), (71, 5))),
        Card(1, "0000:1b:00.0", processes=((70, 200),)),
        Card(2, "0000:1c:00.0"),
    ]
    keys = {"0.link.1": 2, "0.link.2": 1, "1.link.2": 1, "1.hylink.2": 1, "use.3": (72, 900, 1)}
    cli = vendor_host.install("hygon", given, keys, flags=["-DOLD"] if is_old else [])
    fabrics = [fabric for _, fabric, _ in links_of(cli).values()]
    assert fabrics == ["xgmi", None, None if is_old else "xgmi"]
    found = [
        {p.pid: p.memory_bytes for p in c.reading.processes} for c in inventory_of(cli).devices
    ]
    first, second = (None, None) if is_old else (100, 200)
    assert found == [{70: first, 71: 5}, {70: second}, {}]


def test_a_process_gets_the_smallest_mig_instance_and_never_a_card(mig):
    empty, card = inventory_of(mig).devices
    assert (empty.partition_mode, empty.partitions, card.partition_mode) == ("mig", (), "mig")
    assert [
        (p.id, p.index, p.profile, p.memory_bytes, p.compute_units) for p in card.partitions
    ] == [
        (uuid_of(1), 6, "4g.31gb", 32760 * MIB, 40),
        (uuid_of(5), 7, "2g.15gb", 16380 * MIB, 20),
    ]
    for flags, instance in ((), 5), (("--gpu-memory", "8Gi"), 5), (("--gpu-memory", "20Gi"), 1):
        env = planned_env(mig, *flags)
        assert (env["DMI_MIG_VISIBLE_DEVICE"], env["HIP_VISIBLE_DEVICES"]) == (
            uuid_of(instance),
            "0",
        )
    for flags, reason in (
        (("--device", "0"), "in MIG mode with no instance"),
        (("--gpus", "2"), "cannot be used beside another device"),
        (("-e", "DMI_MIG_VISIBLE_DEVICE=all"), "gpuyard sets DMI_MIG_VISIBLE_DEVICE itself"),
    ):
        refused = mig("run", "--dry-run", *flags, "--", "true", status=None)
        assert refused.returncode
        assert reason in refused.stderr


def test_an_instances_placement_is_given_where_the_library_knows_it(mig):
    unplaced, placed = (
        x["appendix"] for x in as_gpustack(mig).json("detect")[1]["appendix"]["mig_devices"]
    )
    assert (placed["placement"], "placement" in unplaced) == ({"start": 3, "length": 1}, False)


def test_mig_files_count_unless_the_library_says_that_mig_is_off(mig, host, sysfs):
    assert [card.partition_mode for card in inventory_of(host({"mig": 0})).devices] == [None] * 2
    sysfs.write(INSTANCES, **{"dev1gi1ci0.conf": "pci: 0000:1b:00.0\nmemory_size_MB: lots"})
    _, card = inventory_of(host({"mig": "!4"})).devices
    assert [(p.health, p.profile) for p in card.partitions] == [
        ("unhealthy", None),
        ("healthy", None),
    ]


def test_a_container_gets_its_own_instances_file_however_it_gets_its_nodes(mig, sysfs, tmp_path):
    inventory, name = inventory_of(mig), f"/{INSTANCES}/dev1gi5ci0.conf"
    edits = container_for(inventory, sysfs, 8 * GIB)
    assert edits.mounts == {path: f"{sysfs.root}{path}" for path in (name, "/opt/hyhal")}
    assert set(edits.nodes) == {"/dev/kfd", "/dev/mkfd", "/dev/dri/renderD169", "/dev/dri/card42"}
    assert edits.env["DMI_MIG_VISIBLE_DEVICE"] == uuid_of(5)

    (spec,) = cdi.generate(inventory, HostFiles(inventory, str(sysfs.root), VENDORS))
    entries = {entry["name"]: entry["containerEdits"] for entry in spec["devices"]}
    assert set(entries) == {"6", "7", uuid_of(1), uuid_of(5)}
    assert entries["7"]["env"] == [f"DMI_MIG_VISIBLE_DEVICE={uuid_of(5)}"]
    assert [mount["containerPath"] for mount in entries["7"]["mounts"]] == [name]
    folders = (str(tmp_path / "cdi"),)
    cdi.write(spec, folders[0])
    edits = container_for(inventory, sysfs, 8 * GIB, cdi_folders=folders)
    assert edits.cdi_devices == (f"hygon.com/hcu={uuid_of(5)}",)

    # Its sibling's entry and its card's have the same nodes.
    card = {"name": "1", "containerEdits": {"deviceNodes": entries["7"]["deviceNodes"]}}
    cdi.write(spec | {"devices": [*spec["devices"][:2], card]}, folders[0])
    edits = container_for(inventory, sysfs, 8 * GIB, cdi_folders=folders)
    assert (edits.cdi_devices, name in edits.mounts) == ((), True)

    (sysfs.root / name.lstrip("/")).unlink()
    with pytest.raises(CannotStart, match=r"dev1gi5ci0\.conf, which does not exist"):
        container_for(inventory, sysfs, 8 * GIB)


def test_virtual_devices_serve_containers_only(vdevs, sysfs):
    inventory = inventory_of(vdevs)
    whole, card = inventory.devices
    assert (whole.partition_mode, card.partition_mode) == (None, "vdev")
    assert [(p.index, p.compute_units, p.reading.utilization_percent) for p in card.partitions] == [
        (6, 30, 12),
        (7, None, None),
    ]
    for size_bytes, name in (2 * GIB, "vdev5.conf"), (6 * GIB, "vdev4.conf"):
        edits = container_for(inventory, sysfs, size_bytes)
        assert edits.mounts[f"/etc/vdev/docker/{name}"] == f"{sysfs.root}/etc/vdev/{name}"
        assert (len(edits.mounts), edits.env["HIP_VISIBLE_DEVICES"]) == (2, "0")
        assert "DMI_MIG_VISIBLE_DEVICE" not in edits.env
    assert vdevs.granted("--gpu-memory", "2Gi") == ["0"]
    refused = vdevs("run", "--dry-run", "--device", "1", "--", "true", status=None)
    assert "only a container can use" in refused.stderr


def test_a_card_whose_virtual_devices_cannot_be_read_is_not_granted(vdevs, host, sysfs):
    _, card = inventory_of(host({"vdev.4": "!19"})).devices
    assert [p.health_reason for p in card.partitions] == [
        "dmiGetVDeviceInfo failed: permission denied (19)"
    ]
    sysfs.write("etc/vdev", **{"vdev4.conf": ""})
    state, reason = state_of(vdevs, "hygon")
    assert (state, "its card cannot be told" in reason) == ("broken", True)
