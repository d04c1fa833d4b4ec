"""Real machines' topologies, from the driver through to placement."""

import json
from itertools import combinations

import pytest

import gpuyard
from gpuyard.model.requests import Request
from gpuyard.placement.host import Host
from tests.support import captures, nvml
from tests.support.placing import chosen, held


@pytest.fixture
def through_snapshot(tmp_path):
    def load(cli):
        (tmp_path / "host.json").write_text(cli("snapshot").stdout)
        return Host(gpuyard.detect(simulate=tmp_path / "host.json"))

    return load


@pytest.fixture
def aws(driver, sysfs, data):
    def install(name):
        folder = data / "nvidia/topology"
        sysfs.numa_from_capture(folder / f"aws-{name}-numa.txt")
        matrix = folder / f"aws-{name}-topo.txt"
        cards = captures.from_aws_matrix(matrix, switched=name.startswith("p4d"))
        return driver(cards), captures.topology_rows(matrix)

    return install


def printed_rows(cli, prefix):
    lines = cli("topology").stdout.splitlines()
    return [line.replace("NVS", "NV").split()[1:] for line in lines if line.startswith(prefix)]


@pytest.mark.parametrize("name", ["p3.16xlarge", "p4d.24xlarge", "g5.48xlarge"])
def test_the_matrix_is_the_one_that_nvidia_smi_printed(aws, name):
    cli, rows = aws(name)
    printed = printed_rows(cli, "GPU")
    assert [row[:8] for row in printed] == [row[:8] for row in rows]
    assert [row[-1] for row in printed] == [row[-2] for row in rows]


def test_an_aws_p3_host_gives_the_most_links_that_any_choice_has(aws, through_snapshot):
    cli, rows = aws("p3.16xlarge")
    host = through_snapshot(cli)

    def quality(devices):
        cells = [rows[a][b] for a, b in combinations(devices, 2)]
        return "PHB" not in cells, sum(int(cell[2:]) for cell in cells if cell.startswith("NV"))

    for size in range(2, 9):
        for free in combinations(range(8), size):
            uses = held(host, *set(range(8)) - set(free))
            for count in range(2, size + 1):
                best = max(map(quality, combinations(free, count)))
                assert quality(chosen(host, uses, Request(count=count))) == best
    assert chosen(host, held(host, 1), Request(count=4)) == [4, 5, 6, 7]
    assert chosen(host, held(host, 1, 5), Request(count=4, strict=True)) is None


def test_p4d_keeps_to_one_numa_node_and_leaves_the_other_whole(aws, through_snapshot):
    host = through_snapshot(aws("p4d.24xlarge")[0])
    assert chosen(host, held(host, 0), Request(count=4)) == [4, 5, 6, 7]
    assert chosen(host, held(host, 6), Request(count=2)) == [4, 5]
    assert chosen(host, held(host, 0, 1, 4, 5), Request(count=4, strict=True)) is None


def test_strict_mode_never_waits_on_an_aws_g5_which_has_no_better_choice(aws, through_snapshot):
    host = through_snapshot(aws("g5.48xlarge")[0])
    assert {card.numa_node for card in host.inventory.devices} == {None}
    assert chosen(host, held(host, 0, 2, 4, 6), Request(count=4, strict=True)) == [1, 3, 5, 7]


# An old driver names no link types, so switches are known by their PCI class. The capture lacks
# the class of one of the twelve.
@pytest.mark.parametrize(("process_api", "counts"), [(3, {6}), (1, {5, 6})], ids=["new", "old"])
def test_dgx2_follows_its_pcie_tree(driver, sysfs, data, through_snapshot, process_api, counts):
    cards = captures.from_hwloc(data / "nvidia/topology/hwloc-dgx2.xml", sysfs)
    cli = driver(cards, process_api)
    links = cli.json("topology")["links"]
    assert len(links) == 120
    assert {(link["fabric"], link["fabric_links"]) for link in links} == {
        ("nvswitch", count) for count in counts
    }
    assert [link["pcie"] for link in links[:15]] == ["pix"] + ["pxb"] * 2 + ["node"] * 4 + [
        "sys"
    ] * 8

    host = through_snapshot(cli)
    assert chosen(host, held(host, 3), Request(count=8)) == list(range(8, 16))
    if len(counts) > 1:
        return
    assert chosen(host, held(host, 3), Request(count=4)) == [4, 5, 6, 7]
    assert chosen(host, held(host, 13), Request(count=2)) == [14, 15]
    assert chosen(host, held(host, 13), Request(count=1)) == [12]


def test_nics_of_a_real_pcie_host(driver, sysfs, data):
    # The addresses are those of asus-esc8000a-e12-lspci-tv.txt.
    def chain(root_bus, port, bus, function=0):
        return [f"pci0000:{root_bus}", f"0000:{root_bus}:{port}", f"0000:{bus}:00.{function}"]

    cards = []
    for index, (root_bus, bus) in enumerate(
        [("00", "01"), ("40", "41"), ("c0", "c1"), ("e0", "e1")]
    ):
        sysfs.pci(chain(root_bus, "01.1", bus), 0x10DE, "0300", index // 2)
        cards.append(nvml.card(index, pci=f"00000000:{bus.upper()}:00.0"))
    for index, place in enumerate([("20", "03.1", "21")] * 2 + [("80", "01.1", "81")] * 2):
        state = "1: DOWN" if index == 1 else "4: ACTIVE"
        sysfs.nic(f"mlx5_{index}", chain(*place, index % 2), index // 2, state)
    cli = driver(cards)

    rows = captures.topology_rows(data / "nvidia/topology/asus-esc8000a-e12-topo.txt")
    assert [row[:4] for row in printed_rows(cli, "GPU")] == [row[:4] for row in rows]
    by_nic = [[row[4 + nic] for row in rows] for nic in range(4)]
    assert [row[:4] for row in printed_rows(cli, "mlx5")] == by_nic

    def nics(*flags):
        return json.loads(cli("run", "--dry-run", "--nics", *flags, "--", "true").stdout)["nics"]

    assert nics("--gpus", "2", "--numa-node", "1") == ["mlx5_2", "mlx5_3"]
    assert nics("--device", "1") == ["mlx5_0"]
