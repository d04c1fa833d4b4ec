"""The variables that a job gets, those of its caller, and what passes from a job to its own."""

import json
import os
import sys

import pytest
from msgspec.structs import replace

from gpuyard.access import selectors
from gpuyard.access.edits import edits_for
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Inventory
from gpuyard.model.requests import Gpus, Request
from gpuyard.placement.allocator import place
from gpuyard.placement.host import Host
from tests.support import nvml
from tests.support.cli import GPUYARD, read_when_written

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
CARDS = [nvml.card(at) for at in range(4)]
UUIDS = [card["uuid"] for card in CARDS]


def variables(text):
    return dict(line.partition("=")[::2] for line in text.splitlines())


def env_of(cli, *flags, **env):
    return variables(cli("run", *flags, "--", "env", env=cli.env | env).stdout)


def confined_env(inventory, *indexes, form="numbers", **wanted):
    ids = tuple(device.id for device in inventory.walk() if device.index in indexes)
    grants = place(Host(inventory), {}, Request(count=len(ids), device_ids=ids, **wanted))
    return edits_for(grants, Gpus(), inventory, VENDORS, form, confined=True).env


def test_a_launcher_reads_the_cards_as_numbers_in_pci_order(driver):
    flags = "--gpus", 2, "--gpu-memory", "1Gi", "--device", 3, "--device", UUIDS[2][:12]
    env = env_of(driver(CARDS), *flags, "-e", "CUDA_DEVICE_ORDER=FASTEST_FIRST")
    assert (env[CUDA], env["CUDA_DEVICE_ORDER"]) == ("2,3", "PCI_BUS_ID")
    assert env["GPUYARD_DEVICES"] == ",".join(UUIDS[2:])
    assert env["GPUYARD_MEMORY_BYTES"] == f"{1 << 30},{1 << 30}"


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (nvml.card(0, handle=nvml.GPU_IS_LOST), UUIDS[1]),
        (nvml.card(0, handle=nvml.NO_PERMISSION), UUIDS[1]),
        (nvml.card(0, memory=nvml.GPU_IS_LOST), UUIDS[1]),
        (nvml.card(0, mig=1), UUIDS[1]),
        (nvml.card(0, pci="00000000:FF:00.0"), UUIDS[1]),
        (nvml.card(0, pci=None), UUIDS[1]),
        (nvml.card(0, ecc=3), "1"),
        (nvml.card(0, compute_mode=2), "1"),
    ],
    ids=["lost", "closed", "lost later", "MIG", "out of order", "no address", "ECC", "prohibited"],
)
def test_a_card_keeps_its_uuid_where_a_number_could_name_another(driver, other, expected):
    assert env_of(driver([other, CARDS[1]]), "--device", 1)[CUDA] == expected


def test_a_container_counts_its_own_cards_from_0_unless_no_node_confines_it():
    host = Inventory(devices=BUILTIN_HOSTS["dgx-h100"]().devices)
    env = confined_env(host, 5, 6)
    assert (env[CUDA], "OLLAMA_VULKAN" in env) == ("0,1", False)
    wsl = Inventory(devices=tuple(replace(card, minor_number=None) for card in host.devices))
    assert confined_env(wsl, 5, 6)[CUDA] == "5,6"
    assert confined_env(BUILTIN_HOSTS["a100-mig"](), 2)[CUDA].startswith("MIG-")


@pytest.mark.parametrize("has_real_cards", [False, True])
def test_a_simulated_card_never_gets_a_real_cards_number(monkeypatch, has_real_cards):
    monkeypatch.setattr(selectors, "_is_really_here", lambda vendor_id: has_real_cards)
    host = BUILTIN_HOSTS["dgx-h100"]()
    grants = place(Host(host), {}, Request(device_ids=(host.devices[2].id,)))
    env = edits_for(grants, Gpus(), host, VENDORS, "numbers").env
    expected = (host.devices[2].id, "") if has_real_cards else ("2", None)
    assert (env[CUDA], env.get(ROCR)) == expected


def test_a_queued_job_keeps_the_setting_for_uuids_that_it_was_submitted_with(driver):
    cli = driver(CARDS[:1])
    cli.hold("first")
    cli("run", "-d", "--name", "plain", "printenv", CUDA)
    own = cli.env | {"GPUYARD_DEVICE_VARIABLES": "uuids"}
    cli("run", "-d", "--name", "own", "printenv", CUDA, env=own)
    cli.finish("first")
    cli("wait", "plain", "own")
    assert [cli("logs", name).stdout for name in ("plain", "own")] == ["0\n", f"{UUIDS[0]}\n"]


def test_on_amd_a_setting_gives_hips_variable_alone_and_the_mask_follows(cli):
    cli.env |= {"GPUYARD_SIMULATE": "mi300x", "GPUYARD_DEVICE_VARIABLES": "hip"}
    flags = "--gpus", 2, "--device", "3,5", "--gpu-compute", 25, "--isolation", "none"
    env = env_of(cli, *flags, ROCR_VISIBLE_DEVICES="0", CUDA_VISIBLE_DEVICES="0")
    assert {k: v for k, v in env.items() if k in (CUDA, HIP, ROCR)} == {HIP: "3,5"}
    assert env["HSA_CU_MASK"] == "3:0-71;5:0-71"
    env = confined_env(BUILTIN_HOSTS["mi300x"](), 3, 5, form="hip")
    assert (env[HIP], ROCR in env) == ("0,1", False)


def test_another_vendors_variable_is_not_inherited(driver):
    assert ROCR not in env_of(driver(CARDS), ROCR_VISIBLE_DEVICES="0,1")


def test_ollama_is_kept_off_vulkan_while_there_are_other_cards(driver):
    cli = driver(CARDS)
    assert env_of(cli, OLLAMA_VULKAN="1")["OLLAMA_VULKAN"] == "0"
    assert env_of(cli, "--gpus", 0)["OLLAMA_VULKAN"] == "0"
    assert env_of(cli, "-e", "OLLAMA_VULKAN=1")["OLLAMA_VULKAN"] == "1"
    assert "OLLAMA_VULKAN" not in env_of(cli, "--gpus", "all")


@pytest.mark.parametrize(
    ("given", "flags", "expected"),
    [
        ("2,3", (), "2,3"),
        (" 3 , 1", (), "1,3"),
        (f"{UUIDS[2][:12]},{UUIDS[0]}", (), "0,2"),
        ("1,7,2", (), "1"),
        ("", (), "0,1,2,3"),
        ("all", (), "0,1,2,3"),
        ("2,3", ("--device", "0"), "0"),
        ("-1", ("--device", "0"), "0"),
    ],
)
def test_the_callers_own_list_narrows_the_choice(driver, given, flags, expected):
    assert env_of(driver(CARDS), "--gpus", "all", *flags, **{CUDA: given})[CUDA] == expected


def test_a_list_that_leaves_too_little_is_named_as_the_cause(driver):
    cli = driver(CARDS)
    refused = cli("run", "--gpus", 2, "true", env=cli.env | {CUDA: "2"}, status=2).stderr
    assert f"devices 0-1,3: not among those in your {CUDA}" in refused
    refused = cli("run", "true", env=cli.env | {CUDA: "-1"}, status=2).stderr
    assert f"your {CUDA} is '-1', which leaves no device" in refused
    cli("run", "--gpus", 0, "true", env=cli.env | {CUDA: "-1"})


@pytest.mark.parametrize(
    ("host", "env", "expected"),
    [
        ("mi300x", {ROCR: "4,5,6"}, ["4", "5", "6"]),
        ("mi300x", {HIP: "4,5"}, ["4", "5"]),
        ("mi300x", {CUDA: "7"}, ["7"]),
        ("mi300x", {ROCR: "4,5,6", HIP: "2"}, ["6"]),
        ("mi300x", {ROCR: "4,5", HIP: "4,5", CUDA: "4,5"}, ["4", "5"]),
        ("mi300x-cpx", {ROCR: "9"}, ["17"]),
        ("mixed", {CUDA: "1"}, ["nvidia:1"]),
        ("mixed", {HIP: "1"}, ["amd:1"]),
        ("ascend-910b", {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
    ],
)
def test_other_vendors_lists_narrow_it_too(cli, host, env, expected):
    cli.env |= {"GPUYARD_SIMULATE": host, **env}
    assert cli.granted("--gpus", "all") == expected


def test_a_lease_stays_within_the_callers_list(yard, monkeypatch):
    monkeypatch.setenv(CUDA, "6,7")
    with yard.reserve() as lease:
        for name, value in lease.env.items():
            monkeypatch.setenv(name, value)
        second = yard.reserve(no_wait=True)
        assert [each.grants[0].device_label for each in (lease, second)] == ["6", "7"]


def test_a_job_that_a_job_submits_is_not_tied_to_its_parents_cards(driver):
    cli, child = driver(CARDS), f"{GPUYARD} run --no-wait printenv {CUDA}"
    script = f"{child}; {CUDA}=1 {child}; {CUDA}=3 {child}"
    printed = cli("run", "--gpus", 2, "--device", "0,1", "sh", "-c", script).stdout
    assert printed.split() == ["2", "2", "3"]


def test_it_stays_within_the_allocation_that_its_parent_was_submitted_in(driver):
    cli = driver(CARDS)
    cli.env[CUDA] = "2,3"
    assert cli("run", GPUYARD, "run", "--no-wait", "printenv", CUDA).stdout == "3\n"


@pytest.mark.parametrize("host", ["dgx-h100", "mi300x"])
def test_it_inherits_no_variable_that_was_chosen_for_its_parent(cli, host):
    cli.env |= {"GPUYARD_SIMULATE": host, "GLIBC_TUNABLES": "glibc.malloc.check=0"}
    child = "run", "--gpus", 0, "--", "env"
    alone = variables(cli(*child).stdout)
    nested = variables(cli("run", "--nics", "--gpu-compute", 25, GPUYARD, *child).stdout)
    differences = {name for name, value in nested.items() - alone.items() if value}
    assert differences == {"GPUYARD_WORKLOAD_ID"}


@pytest.mark.parametrize("detach", [(), ("-d",)], ids=["foreground", "detached"])
def test_it_is_not_pinned_to_its_parents_cpus_or_memory(driver, sysfs, tmp_path, detach):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2 or not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("needs two CPUs and a kernel with NUMA")
    cli = driver([nvml.card(at, cpus=cpus[0], numa=0) for at in range(2)])
    (tmp_path / "report.py").write_text(
        "import json, os, sys\n"
        "policy = open('/proc/self/numa_maps').readline().split()[1]\n"
        "open(sys.argv[1], 'w').write(json.dumps([sorted(os.sched_getaffinity(0)), policy]))\n"
    )
    report = f"{sys.executable} report.py"
    script = f"{report} parent && {GPUYARD} run {' '.join(detach)} {report} child"
    cli("run", "--pin-cpus", "--bind-memory", "sh", "-c", script)
    seen = [json.loads(read_when_written(tmp_path / name)) for name in ("parent", "child")]
    assert seen == [[cpus[:1], "bind:0"], [cpus, "default"]]
