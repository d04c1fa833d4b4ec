"""What is particular to T-Head."""

import json
import shutil
from itertools import combinations
from types import SimpleNamespace

import pytest

from gpuyard.hardware.nvml_like import abi, links, partitions, thead
from gpuyard.hardware.nvml_like import cards as card_facts
from gpuyard.model.units import parse_ranges
from tests.support import nvml
from tests.support.cli import as_gpustack
from tests.support.compiler import compile_library
from tests.support.layouts import assert_layouts
from tests.support.vendors import MIB, Card, cards, compile_standin, nvml_like

GIB = 1024 * MIB
PEERS_LINK, PEERS_PIX = 5, 10


def devices(cli):
    return cli.json("devices")["devices"]


def fabric(cli):
    numbers = {card["id"]: card["index"] for card in devices(cli)}
    return {
        (numbers[link["a"]], numbers[link["b"]]): (link["fabric"], link["fabric_links"])
        for link in cli.json("topology")["links"]
        if link["fabric"]
    }


def wired(card, *far_ends):
    """Each end is an address, "switch", or None for a link that is down."""
    keys = {}
    for link, end in enumerate(far_ends):
        keys[f"link.{link}"] = int(end is not None), 2 * (end == "switch")
        keys[f"far.{link}"] = end
    return nvml_like.of_card(card, keys)


def mask(numbers):
    return tuple(sum(1 << x % 64 for x in numbers if x // 64 == word) for word in range(4))


def test_layouts_are_the_headers():
    modules = abi, card_facts, links, partitions, thead
    names = {name: value for module in modules for name, value in vars(module).items()}
    assert_layouts("thead", SimpleNamespace(**names))


def test_the_measured_host_comes_out_field_for_field(vendor_host, data):
    folder = data / "gpustack-runtime/measured"
    measured = json.loads((folder / "detect_output_thead_ppu.json").read_text())
    (topology,) = json.loads((folder / "topology_output_thead_ppu.json").read_text())
    distances, host, keys = topology["devices_distances"], [], {}
    for at, row in enumerate(measured):
        extra = row["appendix"]
        sizes = row["memory"] * MIB, row["memory_used"] * MIB
        usage = row["cores_utilization"], row["temperature"], row["power_used"]
        host.append(Card(at, extra["bdf"], row["name"], *sizes, *usage))
        own = {
            "uuid": row["uuid"],
            "minor": extra["minor_number"],
            "capability": row["compute_capability"].replace(".", " "),
            "cores": row["cores"],
            "default_limit": row["power"] * 1000,
            "mig": int(extra["mig"]),
            "numa": mask([int(extra["numa"])]),
            "cpus": mask(parse_ranges(topology["devices_cpu_affinities"][at])),
        }
        keys |= nvml_like.of_card(at, own) | {"driver": row["driver_version"]}
    # The capture has no link's far end, and repeats its last card's link states for all. Its
    # publisher gives a card with any active link that distance to every other.
    for at, row in enumerate(distances):
        is_up = set(row) == {0, PEERS_LINK}
        others = [card.pci_address for card in host if card.index != at]
        count = topology["appendices"][at]["links_count"]
        keys |= wired(at, *(others[:count] if is_up else [None] * count))
        for to, distance in enumerate(row):
            keys[f"{at}.p2p.{to}"] = 0 if distance == PEERS_LINK else 5
            keys[f"{at}.level.{to}"] = None if distance == PEERS_LINK else distance
    cli = vendor_host.install("thead", host, keys)

    found = devices(cli)
    assert len(found) == len(measured) == 16
    for card, row in zip(found, measured, strict=True):
        reading = card["reading"]
        assert row == {
            "manufacturer": card["vendor"],
            "uuid": card["id"],
            **{key: card[key] for key in ("index", "name", "cores", "compute_capability")},
            **{key: card[key] for key in ("driver_version", "runtime_version")},
            "runtime_version_original": card["runtime_version"],
            "cores_utilization": reading["utilization_percent"],
            "memory": card["memory_bytes"] / MIB,
            "memory_used": reading["memory_used_bytes"] / MIB,
            "memory_utilization": round(
                reading["memory_used_bytes"] / card["memory_bytes"] * 100, 2
            ),
            "memory_status": card["health"],
            "temperature": reading["temperature_celsius"],
            "power": card["power_limit_watts"],
            "power_used": reading["power_watts"],
            "appendix": {
                "mig": card["partition_mode"] is not None,
                "bdf": card["pci_address"],
                "minor_number": card["minor_number"],
                "numa": str(card["numa_node"]),
            },
        }
    assert [card["cpus"] for card in found] == topology["devices_cpu_affinities"]
    assert [str(card["numa_node"]) for card in found] == topology["devices_numa_affinities"]
    codes = {"icn": PEERS_LINK, "pix": PEERS_PIX}
    ours = {
        (x["a"], x["b"]): codes[x["fabric"] or x["pcie"]] for x in cli.json("topology")["links"]
    }
    pairs = combinations(range(16), 2)
    assert ours == {(found[a]["id"], found[b]["id"]): distances[a][b] for a, b in pairs}
    assert as_gpustack(cli).json("detect") == measured


def test_icn_links_are_direct_switched_or_routed(vendor_host):
    host = cards(7)
    at = [card.pci_address.upper() for card in host]
    # The link of 0 to the address of 3 ends in another host: 3 has none back.
    keys = wired(0, at[1], None, at[1], at[3]) | wired(1, at[0], at[0], *[None] * 5, at[2])
    keys |= wired(2, at[1]) | {"0.p2p.2": 0, "2.p2p.3": 5}
    keys |= wired(4, *["switch"] * 3) | wired(5, *["switch"] * 2) | wired(6, "switch")
    keys |= {"4.p2p.6": 5, "5.p2p.6": 0}
    cli = vendor_host.install("thead", host, keys)
    counts = as_gpustack(cli).json("topology")[0]["appendices"]
    assert counts[0] == {"links_count": 4, "links_state": 0b1101, "links_active_count": 3}
    assert (counts[1]["links_state"], counts[3]) == (0b1000_0011, {})
    assert fabric(cli) == {
        (0, 1): ("icn", 2),
        (0, 2): ("icn", None),
        (1, 2): ("icn", 1),
        (4, 5): ("icn", 2),
        (5, 6): ("icn", 1),
    }


@pytest.mark.parametrize(
    ("flags", "celsius", "runtime"),
    [((), 55, "13.0"), (("-UHGML", "-DHGML=12"), 41, "13.0"), (("-DOLD",), 41, None)],
    ids=["13", "12", "oldest calls"],
)
def test_each_version_of_the_api_is_asked_in_its_own_way(vendor_host, flags, celsius, runtime):
    listed = (4_000_000, 3 * GIB), (4_000_001, 5 * GIB)
    keys = {"0.celsius13": 55, "runtime": 13000}
    (card,) = devices(vendor_host.install("thead", cards(1, processes=listed), keys, flags=flags))
    assert (card["health"], card["runtime_version"]) == ("healthy", runtime)
    assert card["reading"]["temperature_celsius"] == celsius
    assert tuple((x["pid"], x["memory_bytes"]) for x in card["reading"]["processes"]) == listed


def test_ecc_errors_and_row_remaps_make_a_card_unhealthy(vendor_host):
    keys = {"0.ecc": None, "0.dram_ecc": 0, "1.ecc": None, "1.dram_ecc": 3}
    keys |= {"2.rows": (1, 1, 1, 0), "3.rows": (1, 1, 0, 1), "4.rows": (1, 1, 0, 0)}
    keys |= {"5.ecc": "!4", "5.dram_ecc": "!4", "6.handle": "!16"}
    found = devices(vendor_host.install("thead", cards(7), keys))
    assert [(x["health"], x["health_reason"]) for x in found] == [
        ("healthy", ""),
        ("unhealthy", "3 uncorrected ECC errors"),
        ("unhealthy", "a memory row remap waits for a reset"),
        ("unhealthy", "a memory row could not be remapped"),
        ("healthy", ""),
        ("unknown", "hgmlDeviceGetMemoryErrorCounter failed: no permission (4)"),
        ("unhealthy", "hgmlDeviceGetHandleByIndex_v2 failed: the card needs a reset (16)"),
    ]


def test_libuki_is_found_beside_it_where_the_loader_does_not_look(vendor_host, sysfs, tmp_path):
    cli = vendor_host.install("thead", cards(1))
    shutil.rmtree(sysfs.root / "usr/local")
    built, source = tmp_path / "built", tmp_path / "uki.c"
    built.mkdir()
    source.write_text("int uki_open(void) { return 1; }")
    compile_library(built / "libuki.so", source, "-Wl,-soname,libuki.so")
    compile_standin(built, "thead", ["-DNEEDS_UKI", f"-L{built}", "-luki"])
    folder = built.rename(sysfs.root / "usr/lib64")
    assert [card["health"] for card in devices(cli)] == ["healthy"]
    (folder / "libuki.so").unlink()
    (state,) = (x for x in cli.json("devices")["vendors"] if x["vendor"] == "thead")
    assert state["state"] == "broken"
    assert "libuki.so: cannot open" in state["reason"]


def test_a_card_gets_the_node_that_has_its_minor_number(vendor_host, sysfs, monkeypatch):
    # The card of node 0 has dropped out, so the indexes have shifted. /dev/full has minor 7.
    cli = vendor_host.install("thead", cards(3), {"0.minor": 5, "1.minor": 7, "2.minor": 9})
    for number, name in enumerate(("null", "zero", "full")):
        (node := sysfs.root / f"dev/alixpu_ppu{number}").unlink()
        node.symlink_to(f"/dev/{name}")
    edits = nvml_like.edits_of(vendor_host, monkeypatch, [1])
    assert list(edits.nodes) == ["/dev/alixpu", "/dev/alixpu_ctl", "/dev/alixpu_ppu2"]
    assert devices(cli)[2]["health_reason"] == "no device node has its minor number, 9"


def test_its_imitation_of_nvml_adds_no_nvidia_cards(vendor_host, driver, sysfs):
    cli = vendor_host.install("thead", cards(2))
    own = [card["id"] for card in devices(cli)]
    driver([nvml.card(at, uuid=uuid) for at, uuid in enumerate(own)])
    for card in cards(2):
        sysfs.pci(["pci0000:00", card.pci_address], 0x1DED, "1200")
    found = cli.json("devices")
    assert [(x["vendor"], x["id"]) for x in found["devices"]] == [("thead", x) for x in own]
    assert [x["vendor"] for x in found["vendors"] if x["state"] != "absent"] == ["thead"]


def instance(slot, gpu_instance, slices, **others):
    keys = {
        "uuid": f"MIG-4416c2c{slot}-534e-4236-b26a-24692af597a1",
        "name": f"PPU-ZW810E MIG {slices}g{12 * slices}gb",
        "memory": (12 * slices * GIB, 0),
        "attributes": (8 * slices, slices, 12 * 1024 * slices),
        "processes": 0,
        "gi": gpu_instance,
        "ci": 0,
    }
    return nvml_like.of_card(f"1.{slot}", keys | others)


@pytest.fixture
def partitioned(vendor_host):
    """Card 0 is in MIG mode with no instance. Card 1 has 48, 24 and 12 GiB, and a gap."""
    keys = {"0.mig": (1, 1), "1.mig": (1, 0), "0.slots": 8, "1.slots": 8}
    keys |= instance(0, 0, 4) | instance(1, 4, 2, name="PPU-ZW810E") | instance(3, 6, 1)
    host = cards(2, name="PPU-ZW810E", memory_bytes=96 * GIB)
    return lambda more=None: vendor_host.install("thead", host, keys | (more or {}))


def test_instances_are_listed_under_their_card(partitioned):
    empty, card = devices(partitioned())
    assert (empty["partition_mode"], card["partition_mode"]) == ("mig", "mig")
    assert empty["partitions"] == []
    fields = "index", "profile", "memory_bytes", "compute_units", "gpu_instance_id", "health"
    assert [tuple(x[key] for key in fields) for x in card["partitions"]] == [
        (10, "4g48gb", 48 * GIB, 32, 0, "healthy"),
        (11, "2g24gb", 24 * GIB, 16, 4, "healthy"),
        (13, "1g12gb", 12 * GIB, 8, 6, "healthy"),
    ]
    empty, card = devices(partitioned({"0.slots": 1 << 30, "1.1.ci": "!999"}))
    assert "impossible number of MIG instances" in empty["health_reason"]
    assert [x["health"] for x in card["partitions"]] == ["healthy", "unhealthy", "healthy"]
    assert {x["health"] for x in devices(partitioned({"1.ecc": 1}))[1]["partitions"]} == {
        "unhealthy"
    }


def test_a_run_gets_the_smallest_instance_that_fits_and_never_the_card(partitioned):
    cli = partitioned()
    plan = cli("run", "--dry-run", "--gpu-memory", "13Gi", "--", "true").stdout
    (grant,) = json.loads(plan)["grants"]
    assert (grant["device_label"], grant["isolation"]) == ("11", "hardware")
    printed = cli("run", "--gpu-memory", "13Gi", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert printed.strip() == grant["device_id"] == instance(1, 4, 2)["1.1.uuid"]
    assert cli.granted("--gpu-memory", "1Gi") == ["13"]
    assert cli.granted("--gpu-memory", "25Gi") == ["10"]
    assert set(cli.granted("--gpus", "all")) == {"10", "11", "13"}
    assert cli.granted("--device", "1") == ["13"]
    refused = cli("run", "--dry-run", "--gpu-memory", "49Gi", "--", "true", status=2)
    assert "in MIG mode with no instance" in refused.stderr


def test_an_instance_gets_its_cards_node_and_its_two_capabilities(
    partitioned, vendor_host, sysfs, monkeypatch
):
    partitioned()
    # Those of ppu2 would be found by the card's minor number.
    for card, gpu_instance, minor in ((1, 4, 1280), (1, 6, 1536), (2, 4, 2304)):
        folder = f"proc/driver/alixpu/capabilities/ppu{card}/mig/gi{gpu_instance}"
        for at, path in enumerate((folder, f"{folder}/ci0")):
            sysfs.write(path, access=f"DeviceFileMinor: {minor + at}")
            sysfs.write("dev/alixpu-caps", **{f"alixpu-cap{minor + at}": ""})
    assert list(nvml_like.edits_of(vendor_host, monkeypatch, [11]).nodes) == [
        *("/dev/alixpu", "/dev/alixpu_ctl", "/dev/alixpu_ppu1"),
        *("/dev/alixpu-caps/alixpu-cap1280", "/dev/alixpu-caps/alixpu-cap1281"),
    ]
