"""The real binding against the stand-in driver, with values from real captures."""

import pytest

from tests.support import captures, nvml
from tests.support.nvml import MIB


def test_eight_h100s_come_out_as_nvidia_smi_printed_them(driver, data):
    cards, system = captures.from_query(
        (data / "nvidia/smi-query/8xh100-535.161.08.txt").read_text()
    )
    cards[0] |= {"capability": (9, 0), "cores": 16896, "cpus": "0-47,96-143", "numa": 0}
    found = driver(cards, **system).json("devices")

    assert found["simulated"] is False
    assert [(v["vendor"], v["state"]) for v in found["vendors"][:2]] == [
        ("nvidia", "found"),
        ("amd", "absent"),
    ]
    assert " ".join(d["pci_address"][5:7] for d in found["devices"]) == "19 3b 4c 5d 9b bb cb db"
    assert [d["id"] for d in found["devices"]] == [card["uuid"] for card in cards]
    first = found["devices"][0]
    expected = {
        "vendor": "nvidia",
        "index": 0,
        "name": "NVIDIA H100 80GB HBM3",
        "memory_bytes": 85520809984,
        "health": "healthy",
        "partitions": [],
        "pci_address": "0000:19:00.0",
        "driver_version": "535.161.08",
        "runtime_version": "12.2",
        "architecture": "Hopper",
        "compute_capability": "9.0",
        "cores": 16896,
        "power_limit_watts": 700,
        "numa_node": 0,
        "cpus": "0-47,96-143",
        "fabric_clique": None,
    }
    assert {key: first[key] for key in expected} == expected
    assert first["reading"] == {
        "memory_used_bytes": 0,
        "utilization_percent": 0,
        "temperature_celsius": 29,
        "power_watts": 67.74,
        "uncorrected_ecc_errors": 0,
        "processes": [],
    }


@pytest.mark.parametrize("process_api", [3, 535])
def test_the_fabric_clique_is_read_through_either_call(driver, process_api):
    cards = [nvml.card(0, fabric=(3, 7, 0xAB)), nvml.card(1, fabric=(2, 7, 0xAB))]
    cliques = [d["fabric_clique"] for d in driver(cards, process_api).json("devices")["devices"]]
    assert cliques == ["abababab-abab-abab-abab-abababababab.7", None]


def test_what_a_card_does_not_say_is_null(driver):
    (device,) = driver([{"uuid": "GPU-1"}]).json("devices")["devices"]
    assert set(device["reading"].values()) == {None}
    unknown = "memory_bytes minor_number pci_address numa_node cores architecture power_limit_watts"
    assert {device[key] for key in unknown.split()} == {None}


@pytest.mark.parametrize(
    ("values", "health", "reason"),
    [
        ({"ecc": 2}, "unhealthy", "2 uncorrected ECC errors"),
        ({"ecc_lifetime": 9, "ecc_corrected": 50, "remapped": (3, 1, 0, 0)}, "healthy", ""),
        ({"ecc": None}, "healthy", ""),
        ({"ecc": nvml.UNKNOWN}, "unknown", "ECC query failed"),
        ({"remapped": (0, 1, 1, 0)}, "unhealthy", "waits for a GPU reset"),
        ({"remapped": (0, 1, 0, 1)}, "unhealthy", "could not be remapped"),
        ({"recovery": 2}, "unhealthy", "a reboot"),
        ({"celsius": nvml.GPU_IS_LOST}, "unhealthy", "GPU is lost"),
    ],
)
def test_a_cards_health_and_its_reason_spare_its_neighbour(driver, values, health, reason):
    device, neighbour = driver([nvml.card(0, **values), nvml.card(1)]).json("devices")["devices"]
    assert (device["health"], neighbour["health"]) == (health, "healthy")
    assert reason in device["health_reason"]
    assert device["id"] == nvml.card(0)["uuid"]


def test_mig_instances_of_a_real_h100(driver, data):
    card, system = captures.h100_with_mig(data)
    card |= {"numa": 1, "gpm": 1, "gpm2": 93.5, "gpm3": 0}
    (device,) = driver([card], **system).json("devices")["devices"]

    assert (device["partition_mode"], device["memory_bytes"]) == ("mig", 81559 * MIB)
    keys = "index", "profile", "gpu_instance_id", "compute_instance_id", "compute_units"
    assert [(*(p[k] for k in keys), p["memory_bytes"] // MIB) for p in device["partitions"]] == [
        (1, "3g.40gb", 2, 0, 60, 40448),
        (2, "2g.20gb", 3, 0, 32, 20096),
        (3, "1g.10gb", 9, 0, 16, 9984),
        (4, "1g.10gb", 10, 0, 16, 9984),
    ]
    readings = [partition["reading"] for partition in device["partitions"]]
    assert [reading["utilization_percent"] for reading in readings] == [93.5, 0, None, None]
    assert [p["pid"] for p in readings[0]["processes"]] == [21180, 21181, 21198]
    assert device["partitions"][1]["id"] == "MIG-00000001-0000-0000-0000-000000000001"
    assert device["reading"]["power_watts"] > 100
    for partition in device["partitions"]:
        assert (partition["pci_address"], partition["numa_node"]) == ("0000:00:09.0", 1)
        assert partition["health"] == "healthy"
        for key in ("temperature_celsius", "power_watts"):
            assert partition["reading"][key] == device["reading"][key]


def test_a_mig_card_is_allocated_by_its_smallest_fitting_instance(driver, data):
    cli = driver([captures.h100_with_mig(data, "idle")[0]])
    assert cli.granted("--gpu-memory", "15Gi") == ["2"]
    assert cli.granted("--device", "0") == ["3"]
    seen = cli("run", "--gpu-memory", "30Gi", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert seen == "MIG-00000000-0000-0000-0000-000000000000\n"
    assert "can never fit" in cli("run", "--gpu-memory", "60Gi", "--", "true", status=2).stderr


def _mig_card(index, most, slots):
    instances = {
        slot: {"uuid": f"MIG-{index}-{slot}", "attributes": (14, 1, 1, 9728)} for slot in slots
    }
    return nvml.card(index, mig=int(slots != ()), mig_slots=most, instances=instances)


def test_partitioning_one_card_never_renumbers_another(driver):
    def indexes(*cards):
        devices = driver(cards).json("devices")["devices"]
        return [[partition["index"] for partition in device["partitions"]] for device in devices]

    small = _mig_card(1, 4, [0, 3])
    assert indexes(_mig_card(0, 7, ()), small, nvml.card(2)) == [[], [10, 13], []]
    assert indexes(_mig_card(0, 7, [0, 6]), small, nvml.card(2)) == [[3, 9], [10, 13], []]


def test_a_profile_is_worked_out_where_the_name_lacks_it(driver):
    (device,) = driver([_mig_card(0, 7, [0])]).json("devices")["devices"]
    assert device["partitions"][0]["profile"] == "1g.10gb"


def test_a_mig_card_without_instances_is_listed_and_never_granted(driver):
    cli = driver([_mig_card(0, 7, [])])
    assert [(d["index"], d["partitions"]) for d in cli.json("devices")["devices"]] == [(0, [])]
    assert "in MIG mode with no instance" in cli("run", "--", "true", status=2).stderr


def test_more_processes_than_the_first_buffer_holds(driver):
    listed = [(pid, 1) for pid in range(5000, 5200)]
    card = nvml.card(0, compute=nvml.processes(*listed), graphics=nvml.processes((9, 4), (5000, 1)))
    processes = driver([card]).json("devices")["devices"][0]["reading"]["processes"]
    kinds = {process["pid"]: process["kind"] for process in processes}
    assert kinds == {9: "graphics"} | dict.fromkeys(range(5000, 5200), "compute")


def test_switches_that_keep_two_cards_apart_are_no_link(driver):
    cards = [nvml.card(at, link0="S00000000:C0:00.0", link1="-", p2p2=5) for at in range(3)]
    links = driver(cards).json("topology")["links"]
    assert [(link["fabric"], link["fabric_links"]) for link in links] == [
        ("nvswitch", 1),
        (None, None),
        (None, None),
    ]
