"""MIG instances made on demand, on the stand-in driver and on a simulated host."""

import json
import os
from pathlib import Path

import pytest

import gpuyard
from tests.support import nvml
from tests.support.cli import eventually
from tests.support.mig import MigCard
from tests.support.team import ALICE, BOB

HARDWARE = "--isolation", "hardware"
SMALL, MEDIUM = (*HARDWARE, "--gpu-memory", "8Gi"), (*HARDWARE, "--gpu-memory", "30Gi")
FOREIGN = "3g.40gb", 0, 3


@pytest.fixture
def card(driver):
    return MigCard(driver)


def edit_mark(card, **fields):
    (path,) = card.marks()
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_it_is_made_before_the_start_and_destroyed_after_the_end(card):
    card.replace_instances(("1g.10gb+me", 0, 1))
    script = 'echo $CUDA_VISIBLE_DEVICES $GPUYARD_MEMORY_BYTES; tail -1 "$NVML_STANDIN.mig"'
    assert card.cli.granted(*MEDIUM) == ["0"]
    assert card.marks() == []
    seen = card.cli("run", *MEDIUM, "--", "sh", "-c", script).stdout.splitlines()
    assert seen == [f"MIG-00000000-0002-0009-0000-000000000000 {40448 << 20}", "0 2 9 4 3"]
    assert (card.instances(), card.marks()) == ([("1g.10gb+me", 0, 1)], [])


def test_the_queue_waits_for_a_place_and_never_is_told_from_not_now(card):
    cli = card.cli
    cli.hold("small", *SMALL)
    (grant,) = cli.json("get", "small")["grants"]
    assert (grant["isolation"], grant["place"]["start"]) == ("hardware", 6)
    large = *HARDWARE, "--gpu-memory", "70Gi"
    assert "device 0: in use by small" in cli("run", "--no-wait", *large, "true", status=75).stderr
    assert "only 79." in cli("run", *HARDWARE, "--gpu-memory", "90Gi", "true", status=2).stderr
    assert "only for isolation hardware" in cli("run", "true", status=2).stderr
    cli.hold("large", *large)
    assert card.instances() == [("1g.10gb", 6, 1)]
    cli.finish("small")
    cli.until("large", "running")
    assert card.instances() == [("7g.80gb", 0, 7)]
    cli.finish("large")
    eventually(lambda: not card.instances())


def test_many_at_once_never_meet_in_the_driver(card):
    sizes = "5Gi", "30Gi", "15Gi", "5Gi", "70Gi", "30Gi"
    runs = [card.cli.start("run", *HARDWARE, "--gpu-memory", size, "true") for size in sizes]
    assert [(each.wait(), "cannot" in each.stderr.read()) for each in runs] == [(0, False)] * 6
    assert card.instances() == card.marks() == []


@pytest.mark.parametrize("moment", ["create", "created", "filled", "empty", "destroy", "destroyed"])
def test_a_crash_at_any_step_leaks_nothing_and_harms_nothing(card, moment):
    card.replace_instances(FOREIGN)
    card.set(**{moment: "!kill"})
    card.cli("run", *SMALL, "true", status=None)
    assert len(card.marks()) == 1
    card.set()("ps")
    assert (card.instances(), card.marks()) == ([FOREIGN], [])


def test_it_outlives_its_keeper_and_waits_for_a_program_that_still_uses_it(card):
    cli = card.cli
    cli.hold("w", *HARDWARE, "--gpu-memory", "70Gi")
    cli.kill_keeper()
    assert cli.json("partition", "list")["partitions"][0]["made_by"] == "workload"
    card.set(busy1=nvml.processes((os.getpid(), 100)))
    cli("stop", "w")
    assert f"pid {os.getpid()}" in cli("run", "--no-wait", *SMALL, "true", status=75).stderr
    assert card.instances() == [("7g.80gb", 0, 7)]
    card.set()("run", "--no-wait", *SMALL, "true")
    assert card.instances() == []


@pytest.mark.parametrize(
    ("mark", "now"),
    [
        ({"boot_id": "an earlier one"}, ("1g.10gb", 6, 1)),
        ({}, ("1g.10gb", 5, 1)),
        ({"device_id": "MIG-another"}, ("1g.10gb", 6, 1)),
        ({"gpu_instance_id": None, "device_id": None}, ("1g.10gb", 6, 1)),
    ],
)
def test_another_instance_with_the_same_id_is_left_alone(card, mark, now):
    card.set(empty="!kill")("run", *SMALL, "true", status=None)
    edit_mark(card, **mark)
    card.replace_instances(now)
    card.set()("ps")
    assert (card.instances(), card.marks()) == ([now], [])


def test_a_mark_counts_only_if_its_owner_could_destroy_the_instance(card, needs_root):
    card.set(empty="!kill")("run", *SMALL, "true", status=None)
    os.chown(*card.marks(), 65534, -1)
    assert card.set().json("partition", "list")["partitions"][0]["made_by"] == "others"
    card.capability.chmod(0o444)
    card.cli("ps")
    assert card.instances() == []


def test_what_stands_in_the_way_is_said_at_once(card):
    for keys, status, words in (
        ({"list": nvml.NO_PERMISSION}, 2, "mig/config capability"),
        ({"create": nvml.NO_PERMISSION}, 125, "mig/config capability"),
        ({"fill": nvml.UNKNOWN}, 125, "nvmlGpuInstanceCreateComputeInstance failed"),
        ({"mig": 0}, 2, "not partitioned"),
    ):
        assert words in card.set(**keys)("run", "-d", *SMALL, "true", status=status).stderr
        assert card.instances() == card.marks() == []
    card.set().env["GPUYARD_PARTITION_DEVICES"] = "1"
    assert "partition_devices" in card.cli("run", *SMALL, "true", status=2).stderr
    assert "partition_devices" in card.cli("partition", "create", "1g.10gb", status=2).stderr


def test_an_instance_that_took_the_place_just_before_ours_is_left_alone(card):
    (hang := Path(card.set(create="!hang").env["NVML_STANDIN"] + ".hang")).touch()
    run = card.cli.start("run", *SMALL, "true")
    eventually(card.marks)
    card.replace_instances(("1g.10gb", 6, 0))
    hang.unlink()
    assert run.wait() == 125
    card.cli("ps")
    assert (card.instances(), card.marks()) == ([("1g.10gb", 6, 0)], [])


def test_a_hung_driver_fails_the_run(card):
    card.set(create="!hang").env["GPUYARD_DRIVER_TIMEOUT_SECONDS"] = "1"
    Path(card.cli.env["NVML_STANDIN"] + ".hang").touch()
    assert "WithPlacement timed out" in card.cli("run", *SMALL, "true", status=125).stderr


def test_a_member_clears_what_anothers_crash_has_left(member):
    alice, bob = member(ALICE), member(BOB)
    for each in (alice, bob):
        each.env |= {"GPUYARD_SIMULATE": "a100-mig-empty", "GPUYARD_PARTITION_DEVICES": "all"}
    alice.hold("w", *SMALL)
    alice.kill_keeper()
    bob("run", "--no-wait", *HARDWARE, "--gpu-memory", "70Gi", "true", status=75)
    (alice.folder / "w.done").touch()
    bob("run", *HARDWARE, "--gpu-memory", "70Gi", "true")
    assert bob.json("partition", "list")["partitions"] == []


def test_create_list_and_delete(card):
    cli = card.cli
    card.replace_instances(FOREIGN)
    (made,) = cli.json("partition", "create", "2g.20gb")
    assert (made["start"], made["made_by"]) == (4, "partition create")
    assert "no place" in cli("partition", "create", "7g.80gb", status=2).stderr
    assert "2g.20gb" in cli("partition", "create", "2g.21gb", status=2).stderr
    cli.hold("w", "--gpu-memory", "15Gi")
    listing = cli.json("partition", "list")
    assert {x["profile"]: x["free_starts"] for x in listing["profiles"] if x["free_starts"]} == {
        "1g.10gb": [6],
        "1g.20gb": [6],
    }
    assert "4-5     partition create  w (" in cli("partition", "list").stdout
    assert "in use by w" in cli("partition", "delete", made["id"], status=1).stderr
    cli.finish("w")
    assert "did not make" in cli("partition", "delete", "1", status=1).stderr
    card.set(busy2=nvml.processes((1, 1)))("partition", "delete", made["label"], status=1)
    assert card.set().json("partition", "delete", made["id"]) == [made["id"]]
    assert (card.instances(), card.marks()) == ([FOREIGN], [])


def test_python_and_files_on_a_simulated_host(bare_cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUYARD_PARTITION_DEVICES", "all")
    (tmp_path / "w.yaml").write_text(
        "name: w\ncontainers:\n- command: [printenv, GPUYARD_DEVICES]\n"
        "  gpus: {count: 2, memory: 50%, isolation: hardware}\n"
    )
    with gpuyard.Yard(simulate="a100-mig-empty") as yard:
        with yard.reserve(gpuyard.Gpus(memory="8Gi", isolation="hardware")) as lease:
            (made,) = gpuyard.detect(simulate="a100-mig-empty").devices[0].partitions
            assert lease.env["CUDA_VISIBLE_DEVICES"] == made.id
            assert yard.plan("w.yaml").state == "queued"
        assert yard.detect().devices[0].partitions == ()
        job = yard.apply("w.yaml")
        assert job.wait() == 0
        assert [grant.place.start for grant in job.status().grants] == [4, 0]
        eventually(lambda: not yard.detect().devices[0].layout.instances)
