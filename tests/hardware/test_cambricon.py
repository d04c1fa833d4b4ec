"""Cambricon on a stand-in CNDev."""

from functools import partial

import pytest

from gpuyard.hardware.cambricon import cndev
from tests.support.layouts import assert_layouts
from tests.support.vendors import MIB, cards
from tests.support.vendors.cambricon import uuid_of
from tests.support.vendors.looking import edits_of, look_at


@pytest.fixture
def look(vendor_host, monkeypatch):
    return partial(look_at, vendor_host, monkeypatch, "cambricon")


def test_layouts_are_the_headers():
    assert_layouts("cambricon", cndev)


def test_a_cards_facts_are_read(look, sysfs):
    sysfs.pci(["pci0000:1b", "0000:1b:00.0"], 0xCABC, "1200", numa_node=2)
    keys = {"0.numa": 1, "0.cores": 32, "0.capability": (3, 2), "0.ecc": 4, "0.board_celsius": 30}
    keys |= {"1.numa": -1, "1.celsius": -100, "1.board_celsius": 38, "2.celsius": -100}
    found = look(cards(3), keys).devices
    card = found[0]
    assert card.id == "MLU-20001012-1916-0000-0000-000000000000"
    assert (card.driver_version, card.cores, card.compute_capability) == ("6.2.10", 32, "3.2")
    assert (card.power_limit_watts, card.reading.uncorrected_ecc_errors) == (250, 4)
    assert [each.numa_node for each in found] == [1, 2, None]
    assert [each.reading.temperature_celsius for each in found] == [41, 38, None]


def test_nodes_go_by_minor_number_and_variables_by_index(look, sysfs):
    sysfs.write("dev", cambricon_dev5="", cambricon_ipcm5="", **{"cambr-msgq:5": ""})
    inventory = look(cards(2), {"1.minor": 5})
    edits = edits_of(sysfs, inventory, inventory.devices[1], runtimes=("cambricon",))
    assert (edits.env["CAMBRICON_VISIBLE_DEVICES"], edits.env["MLU_VISIBLE_DEVICES"]) == ("1", "0")
    names = "cambricon_ctl", "cambricon_dev5", "cambricon_ipcm5", "cambr-msgq:5"
    assert set(edits.nodes) == {f"/dev/{name}" for name in names}


def test_links_count_the_ports_that_are_up_at_both_ends(look):
    # Each port's state and far end. Card 9 is in another host.
    ports = [[(1, 1), (3, 1), (0, 1), (1, 2), (1, 9)], [(1, 0), (1, 0), (1, 0)], [(0, 0)], []]
    keys = {"0.path.1": 1, "0.path.2": 2, "0.path.3": 3, "1.path.2": 4, "1.path.3": 5}
    for at, own in enumerate(ports):
        keys[f"{at}.ports"] = len(own) or 1 << 30
        for port, (state, peer) in enumerate(own):
            keys |= {f"{at}.port.{port}": state, f"{at}.far_end.{port}": uuid_of(peer)}
    links = look(cards(4), keys | {"2.path.3": 6}).topology.links
    assert [link.pcie for link in links] == ["pix", "pix", "pxb", "phb", "node", "sys"]
    assert [(x.fabric, x.fabric_links) for x in links] == [("mlulink", 2), *[(None, None)] * 5]


def test_a_card_lost_while_links_are_read_costs_its_own(look):
    links = look(cards(3), {"0.ports": 1, "0.port.0": "!18", "1.path.2": 2}).topology.links
    assert [link.pcie for link in links] == [None, None, "pix"]


def test_the_process_list_grows_to_fit_but_not_for_ever(look):
    held = tuple((1000 + at, at * MIB) for at in range(150))
    many, endless = look(cards(2, processes=held), {"1.processes": 1 << 31}).devices
    assert tuple((x.pid, x.memory_bytes) for x in many.reading.processes) == held
    assert endless.reading.processes is None


INCIDENTS = {"0.incidents": (9999, 10, 20), "0.incident.0": "hot", "0.incident.1": "remap failed"}


@pytest.mark.parametrize(
    ("keys", "health", "reason"),
    [
        (INCIDENTS | {"0.health": 0}, "unhealthy", "a fault: remap failed; hot"),
        ({"0.health": "!13"}, "unknown", "not permitted"),
        ({"0.compute_mode": 2}, "unhealthy", "compute mode is prohibited"),
        ({"0.minor": "!7"}, "unhealthy", "cndevDeviceGetMinorNumber"),
        ({"0.uuid": ""}, "unhealthy", "no UUID"),
    ],
)
def test_a_fault_costs_one_card(look, keys, health, reason):
    first, second = look(cards(2), keys).devices
    assert (first.health, second.health) == (health, "healthy")
    assert reason in first.health_reason


def test_an_old_library_has_fewer_calls(look):
    found = look(cards(2), {"0.health": 0, "1.minor": 5}, flags=["-DOLD_LIBRARY"]).devices
    assert [(x.health, x.minor_number) for x in found] == [("unhealthy", 0), ("healthy", 1)]


@pytest.mark.parametrize(("status", "state"), [(1, "absent"), (12, "absent"), (2, "broken")])
def test_a_failed_start_gives_the_vendors_state(look, status, state):
    [found] = (x for x in look([], {"init": f"!{status}"}).vendors if x.vendor == "cambricon")
    assert found.state == state
    assert found.reason.startswith("cndevInit failed: the driver")
