"""What holds for every vendor's detector, from its library to a process's variables."""

import json
from dataclasses import replace

import pytest

from gpuyard.hardware.vendors import VENDORS
from tests.support.compiler import compile_library
from tests.support.vendors import MIB, cards, module_of

WITH_LIBRARY = [name for name, row in VENDORS.items() if row.library]
every_vendor = pytest.mark.parametrize("vendor", VENDORS)
every_library = pytest.mark.parametrize("vendor", WITH_LIBRARY)


def look(cli, vendor):
    """Its state, and its devices."""
    found = cli.json("devices")
    (state,) = (each for each in found["vendors"] if each["vendor"] == vendor)
    return state, [each for each in found["devices"] if each["vendor"] == vendor]


@every_vendor
def test_facts_and_readings_come_in_our_units(vendor_host, sysfs, vendor):
    idle, busy, faulty = cards(3)
    busy = replace(busy, used_bytes=5000 * MIB, utilization_percent=63, celsius=72, watts=215)
    busy.processes, faulty.is_faulty = ((4321, 4096 * MIB),), True
    sysfs.process(4321, "train", 0, VENDORS[vendor].node_prefixes[0])
    cli = vendor_host.install(vendor, [idle, busy, faulty])
    state, found = look(cli, vendor)
    assert state["state"] == "found"
    assert len({each["id"] for each in found}) == 3
    assert [each["id"] for each in look(cli, vendor)[1]] == [each["id"] for each in found]
    for at, (card, seen) in enumerate(zip((idle, busy, faulty), found, strict=True)):
        reading = seen["reading"]
        assert (seen["index"], seen["pci_address"]) == (at, card.pci_address)
        assert card.name in seen["name"]
        assert (seen["memory_bytes"], reading["memory_used_bytes"]) == (32 << 30, card.used_bytes)
        assert (
            reading["utilization_percent"],
            reading["temperature_celsius"],
            reading["power_watts"],
        ) == (card.utilization_percent, card.celsius, card.watts)
    assert [(each["health"], bool(each["health_reason"])) for each in found] == [
        ("healthy", False),
        ("healthy", False),
        ("unhealthy", True),
    ]
    listed = found[1]["reading"]["processes"]
    if module_of(vendor).LISTS_PROCESSES:
        assert [(x["pid"], x["memory_bytes"], x["name"]) for x in listed] == [
            (4321, 4096 * MIB, "train")
        ]
    else:
        assert listed is None
    assert cli.granted() == ["0"]


@every_vendor
def test_a_process_is_given_the_hosts_numbers_and_a_share_says_what_holds_it(vendor_host, vendor):
    cli, row = vendor_host.install(vendor, cards(6)), VENDORS[vendor]
    own = [each["selector"] or each["id"] for each in look(cli, vendor)[1][4:]]
    own = ["4", "5"] if vendor == "nvidia" else own
    printed = cli("run", "--gpus", "2", "--device", "4,5", "--", "env").stdout
    env = dict(line.partition("=")[::2] for line in printed.splitlines())
    assert env[row.selector_variable] == ",".join(own)
    assert own == ["4", "5"] or not own[0].isdecimal()
    selectors = {name for name in env if name.endswith("_VISIBLE_DEVICES")} - set(cli.env)
    assert selectors == {
        row.selector_variable,
        *row.selector_aliases,
        *row.ordinal_variables,
    } - set(cli.env)
    (grant,) = cli.json("run", "--dry-run", "--gpu-memory", "8Gi", "true")["grants"]
    assert (grant["memory_bytes"], grant["isolation"]) == (
        8 << 30,
        "library" if row.limiter else "none",
    )


@pytest.mark.parametrize(
    ("vendor", "name", "harmless"),
    [("cambricon", "CN_VISIBLE_DEVICES", "1"), ("hygon", "ROCR_VISIBLE_DEVICES", "0,1")],
)
def test_an_inherited_variable_cannot_choose_another_card(vendor_host, vendor, name, harmless):
    cli = vendor_host.install(vendor, cards(2))
    cli.env[name] = "0"
    cli("run", "--device", "1", "printenv", name, status=1)
    assert "gpuyard sets" in cli("run", "-e", f"{name}=0", "true", status=2).stderr
    script = """
import json, sys, gpuyard
with gpuyard.Yard() as yard, yard.reserve(gpuyard.Gpus(devices=["1"])) as lease:
    print(json.dumps(lease.env[sys.argv[1]]))
"""
    assert cli.python(script, name) == harmless


@every_vendor
def test_a_cdi_spec_gives_each_device_its_own_nodes(vendor_host, vendor):
    cli = vendor_host.install(vendor, given := cards(3))
    shared, own = module_of(vendor).nodes(given)
    (spec,) = json.loads(cli("cdi", "generate", "--dry-run").stdout)

    def paths(holder):
        return {node["path"] for node in holder["containerEdits"]["deviceNodes"]}

    by_name = {each["name"]: paths(each) for each in spec["devices"]}
    assert (spec["kind"], paths(spec)) == (VENDORS[vendor].injection.cdi_kind, set(shared))
    assert [by_name[str(at)] for at in range(3)] == [set(each) for each in own]
    assert by_name["all"] == {node for each in own for node in each}


@every_library
def test_a_bad_answer_costs_one_value_or_one_card(vendor_host, vendor):
    keys = {
        "0.celsius": None,
        "1.memory": module_of(vendor).LOST,
        "2.celsius": 2_000_000,
        "3.name": "\x1b[2J\udcff" + "n" * (30 if vendor == "nvidia" else 3000),
    }
    cli = vendor_host.install(vendor, cards(5), keys)
    state, found = look(cli, vendor)
    assert state["state"] == "found"
    assert [each["health"] for each in found] == [
        "healthy",
        "unhealthy",
        "unknown",
        "healthy",
        "healthy",
    ]
    assert all(each["health_reason"] for each in found[1:3])
    assert [found[at]["reading"]["temperature_celsius"] for at in (0, 2, 4)] == [None, None, 41]
    assert len(found[3]["name"]) < 300
    table = cli("devices").stdout
    assert "\x1b" not in table
    shown = table.splitlines()[5].split()[-8]
    assert cli.granted("--device", shown) == ["4"]
    (spec,) = json.loads(cli("cdi", "generate", "--dry-run").stdout)
    assert {"0", "2", "3", "4"} <= {each["name"] for each in spec["devices"]}


FAULTS = """
import json, sys, gpuyard
def look():
    found = gpuyard.detect()
    (own,) = (each for each in found.vendors if each.vendor == sys.argv[1])
    return own.state, own.reason, [card.vendor for card in found.devices]
print(json.dumps(look()))
"""


@every_library
def test_a_library_that_fails_costs_its_vendor_alone(vendor_host, tmp_path, vendor):
    cli = vendor_host.install("amd", cards(1, first_bus=0xC0))

    def reason_with(keys):
        vendor_host.install(vendor, cards(2), keys)
        state, reason, left = cli.python(FAULTS, vendor)
        assert (state, left) == ("broken", ["amd"]), keys
        return reason

    assert "crashed (Segmentation fault)" in reason_with({"1.celsius": "!crash"})
    assert reason_with({"count": 2_000_000_000})
    assert reason_with({"init": "!77"})
    (tmp_path / f"{'nvml' if vendor == 'nvidia' else vendor}.txt.hang").touch()
    cli.env["GPUYARD_DRIVER_TIMEOUT_SECONDS"] = "1"
    assert "timed out after 1 s" in reason_with({"1.memory": "!hang"})


@pytest.fixture(scope="module")
def empty_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    (folder / "empty.c").write_text("int unrelated;")
    compile_library(folder / "empty.so", folder / "empty.c")
    return (folder / "empty.so").read_bytes()


def test_a_library_that_is_missing_damaged_or_too_old(vendor_host, sysfs, empty_library):
    def states():
        found = vendor_host.cli.json("devices")["vendors"]
        return {each["vendor"]: (each["state"], each["reason"]) for each in found}

    assert {state for state, _ in states().values()} == {"absent"}
    for at, row in enumerate(VENDORS.values()):
        pci_class = row.pci_classes[0].removeprefix("0x").ljust(4, "0")
        sysfs.pci(["pci0000:00", f"0000:00:{at:02x}.0"], row.pci_vendor_id, pci_class)
        sysfs.pci(["pci0000:00", f"0000:00:{at:02x}.1"], row.pci_vendor_id, "0604")
    assert all(why.startswith("1 card is on the PCI bus, but") for _, why in states().values())
    # Where the kernel has this list, no other function's files are read.
    sysfs.write("proc/bus/pci", devices="0000\t80862020\t0\n0010\t19e5d802\t0")
    assert [name for name, (state, _) in states().items() if state == "broken"] == ["ascend"]
    others = [name for name in WITH_LIBRARY if name != "nvidia"]
    for content, words in ((b"half installed", "does not load"), (empty_library, "too old")):
        for name in others:
            (path := sysfs.root / module_of(name).PATH.lstrip("/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(content)
        found = states()
        assert [name for name in others if words not in found[name][1]] == []


def test_nine_vendors_on_one_host(vendor_host):
    for at, vendor in enumerate(VENDORS):
        cli = vendor_host.install(vendor, cards(2, first_bus=16 * at + 16, name=f"Of {vendor}"))
    found = cli.json("devices")["devices"]
    assert [each["vendor"] for each in found] == [name for name in VENDORS for _ in range(2)]
    assert all(f"Of {each['vendor']}" in each["name"] for each in found)
    assert len(cli.json("topology")["links"]) == 18 * 17 // 2
    assert cli.granted("--vendor", "metax", "--gpus", "all") == ["metax:0", "metax:1"]
    # Four vendors read this variable, and the one that is granted decides.
    assert cli("run", "--device", "thead:1", "printenv", "CUDA_VISIBLE_DEVICES").stdout.strip()
    (cli.folder / "host.json").write_text(cli("snapshot").stdout)
    assert cli.json("--simulate", "host.json", "devices")["devices"] == found


def test_settings_change_a_vendors_row(vendor_host, sysfs):
    cli = vendor_host.install("cambricon", cards(2))
    library = sysfs.root / module_of("cambricon").PATH.lstrip("/")
    sysfs.write("opt/moved", **{"firmware.bin": ""})
    sysfs.write("dev", mlu1="", mlu0="")
    library.rename(sysfs.root / "opt/moved" / library.name)
    assert look(cli, "cambricon")[0]["state"] == "absent"
    cli.env["GPUYARD_VENDORS"] = (
        "{cambricon: {library_folders: [/opt/moved], selector_variable: CN_VISIBLE_DEVICES, "
        "cdi_kind: example.com/mlu, node: '/dev/mlu{index}', mounts: ['/opt/moved/*.bin']}}"
    )
    assert cli("run", "--device", "1", "printenv", "CN_VISIBLE_DEVICES").stdout == "1\n"
    (spec,) = json.loads(cli("cdi", "generate", "--dry-run").stdout)
    assert spec["kind"] == "example.com/mlu"
    assert spec["devices"][0]["containerEdits"]["deviceNodes"][0]["path"] == "/dev/mlu0"
    mounts = spec["containerEdits"]["mounts"]
    assert [each["containerPath"] for each in mounts] == ["/opt/moved/firmware.bin"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{asend: {}}", "Did you mean 'ascend'"),
        ("{ascend: {resourse: a.b/c}}", "Did you mean 'resource'"),
        ("{ascend: {resource: npu}}", "vendors.ascend.resource: 'npu' is not possible"),
        ("{ascend: {resource: amd.com/gpu}}", "amd.com/gpu has two meanings"),
        ("{ascend: {node: '/dev/{name.__class__}'}}", "vendors.ascend.node"),
        ("{ascend: {mounts: [lib]}}", "Write a full path"),
        ("{amd: {library_folders: [/opt]}}", "AMD is read without a library"),
        ("{ascend: ", "GPUYARD_VENDORS"),
    ],
)
def test_mistakes_in_a_vendors_settings(bare_cli, text, words):
    bare_cli.env["GPUYARD_VENDORS"] = text
    assert words in bare_cli("devices", status=2).stderr
