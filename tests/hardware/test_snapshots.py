import json

import msgspec
import pytest

import gpuyard
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from tests.support import captures


def test_the_simulated_dgx_h100_has_its_cards_switches_and_nics():
    host = gpuyard.detect(simulate="dgx-h100")
    assert host.simulated
    assert [(card.memory_bytes, card.numa_node) for card in host.devices] == [
        (81559 << 20, node) for node in (0, 0, 0, 0, 1, 1, 1, 1)
    ]
    assert sum(link.fabric == "nvswitch" for link in host.topology.links) == 28
    assert len(host.topology.nics) == 8


@pytest.mark.parametrize("name", BUILTIN_HOSTS)
def test_every_builtin_host_survives_a_snapshot_and_says_it_is_simulated(bare_cli, tmp_path, name):
    (tmp_path / "host.json").write_text(bare_cli("--simulate", name, "snapshot").stdout)
    assert gpuyard.detect(simulate=tmp_path / "host.json") == gpuyard.detect(simulate=name)
    for command in ("devices", "topology", "ps"):
        assert "simulated" in bare_cli("--simulate", name, command).stdout
    bare_cli.env["GPUYARD_PARTITION_DEVICES"] = "all"
    flags = ("--isolation", "hardware") * name.endswith("-empty")
    assert "simulated" in bare_cli("--simulate", name, "run", *flags, "--", "true").stderr


def test_a_real_host_and_its_snapshot_are_alike_but_share_no_bookings(driver, data, tmp_path):
    cli = driver([captures.h100_with_mig(data)[0]])
    (tmp_path / "host.json").write_text(cli("snapshot").stdout)
    real, simulated = cli.json("devices"), cli.json("--simulate", "host.json", "devices")
    assert (real["simulated"], simulated["simulated"]) == (False, True)
    assert real["devices"] == simulated["devices"]
    cli.hold("real", "--device", "2")
    assert cli.json("--simulate", "host.json", "ps") == []
    cli("--simulate", "host.json", "run", "--no-wait", "--device", "2", "--", "true")


@pytest.mark.parametrize("command", ["devices", "topology"])
def test_the_tables_of_a_dgx_fit_eighty_columns(cli, command):
    table = cli(command, env=cli.env | {"COLUMNS": "80"}).stdout.partition("\n\n")[0]
    assert max(map(len, table.splitlines())) <= 80


def test_simulation_is_never_a_fallback(driver):
    cli = driver([])
    assert cli.json("devices")["devices"] == []
    assert "no GPU is available" in cli("run", "--", "true", status=125).stderr
    assert cli("run", "--gpus", "0", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "\n"
    assert "Did you mean 'dgx-h100'" in cli("--simulate", "dgx-h10", "devices", status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"version": 2', '"version": 3', "host.json:2: version: 3 is newer"),
        ('"memory_bytes"', '"memory_byte"', "Did you mean 'memory_bytes'"),
        ("85899345920", "-1", "devices[0].memory_bytes: -1 is not possible"),
        ("85899345920", '"lots"', "devices[0].memory_bytes: 'lots' is not valid"),
        ('"healthy"', '"fine"', "Write 'healthy' or"),
        ('"index": 0', '"index": -1', "index"),
        ('"devices": [', '"devices": ', "not valid YAML or JSON"),
    ],
)
def test_a_wrong_snapshot_is_named_by_line_and_field(bare_cli, tmp_path, old, new, expected):
    text = bare_cli("--simulate", "a100-mig", "snapshot").stdout
    (tmp_path / "host.json").write_text(text.replace(old, new, 1))
    stderr = bare_cli("--simulate", "host.json", "devices", status=2).stderr
    assert expected in stderr
    assert stderr.startswith("gpuyard: host.json:")


def test_names_from_a_snapshot_cannot_drive_the_terminal(bare_cli, tmp_path):
    card = {"id": "a", "vendor": "nvidia", "index": 0, "name": "[red]x\x1b[2J\n"}
    (tmp_path / "host.json").write_text(json.dumps({"version": 1, "devices": [card]}))
    assert "[red]x\\x1b[2J\\n" in bare_cli("--simulate", "host.json", "devices").stdout


def test_watch_prints_one_json_line_a_time(cli):
    process = cli.start("devices", "--watch", "--interval", "0.01", "--format", "json")
    looks = [msgspec.json.decode(process.stdout.readline()) for _ in range(3)]
    assert [len(look["devices"]) for look in looks] == [8, 8, 8]
