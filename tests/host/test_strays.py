"""Jobs that compute on a card that they were not granted."""

import os

import pytest

from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.devices import Device, Inventory, Process, Reading
from gpuyard.node.strays import stray_bytes
from gpuyard.system.procfs import ProcessId
from tests.host.test_rules import write_rules
from tests.support import nvml
from tests.support.cli import GPUYARD, eventually, is_running, read_when_written

STRAYED = "it uses 19.5 GiB on device 0, but was granted device 1"


@pytest.fixture
def on_card_0(driver, visible):
    """Has the driver list processes on the first of three cards."""

    def show(*pids_and_mib):
        listed = nvml.processes(*((visible(pid), mib) for pid, mib in pids_and_mib))
        used_mib = sum(mib for _, mib in pids_and_mib)
        first = nvml.card(0, used_mib=used_mib, compute=listed)
        return driver([first, nvml.card(1), nvml.card(2)])

    show().env["GPUYARD_SHARE_CHECK_SECONDS"] = "0.1"
    return show


def start(cli, name, *flags):
    cli.hold(name, *flags)
    return cli.json("get", name)["pid"]


def labels(status):
    return [grant["device_label"] for grant in status["grants"]]


def test_a_job_on_anothers_card_is_stopped_and_told_how_to_launch(on_card_0):
    cli = on_card_0()
    start(cli, "owner", "--device", 0)
    pid = start(cli, "stray", "--device", 1)
    on_card_0((pid, 20000))
    status = cli.until("stray", "failed")
    cause = f"stopped for being outside its grant: {STRAYED} (in use by owner (root))"
    assert status["message"].startswith(cause)
    assert "--num_gpus" in status["message"]
    assert cli("logs", "stray").stdout == f"gpuyard: {status['message']}\n"
    assert f"{cause}\n" in cli("ps", "--all").stdout
    assert (cli.states(), is_running(pid)) == ({"owner": "running"}, False)


def test_a_free_card_is_booked_to_the_job_until_it_ends(on_card_0):
    cli = on_card_0()
    on_card_0((start(cli, "stray", "--device", 1, "--gpu-memory", "1Gi"), 20000))
    status = eventually(lambda: (found := cli.json("get", "stray"))["message"] and found)
    assert status["message"].startswith(f"{STRAYED}. That device was free, and is now booked to it")
    assert (status["state"], labels(status)) == ("running", ["1", "0"])
    assert eventually(lambda: cli("logs", "stray").stdout) == f"gpuyard: {status['message']}\n"
    on_card_0()
    assert cli.granted("--device", 0, "--gpu-memory", "1Gi") == []
    # What it asked for is still its own to see and to resize.
    assert cli("exec", "stray", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "1\n"
    cli("resize", "stray", "--gpu-memory", "2Gi")
    cli.finish("stray")
    ended = cli.json("get", "stray")
    assert (ended["message"], labels(ended)) == (status["message"], ["1", "0"])
    assert cli.granted("--device", 0) == ["0"]


def test_in_the_foreground_it_is_told_at_once(on_card_0):
    cli = on_card_0()
    running = cli.start("run", "--device", 1, "sh", "-c", "echo $$; read line")
    on_card_0((int(running.stdout.readline()), 20000))
    assert running.stderr.readline().startswith(f"gpuyard: {STRAYED}. That device was free")
    assert (running.communicate("\n")[1], running.returncode) == ("", 0)


def test_of_two_jobs_that_land_on_one_free_card_only_one_is_stopped(on_card_0):
    cli = on_card_0()
    on_card_0(*((start(cli, name, "--device", at), 9000) for name, at in (("a", 1), ("b", 2))))
    eventually(lambda: len(cli.states()) == 1)
    (left,) = cli.json("ps")
    assert (left["state"], labels(left)[1:]) == ("running", ["0"])


@pytest.mark.parametrize("obstacle", ["cordon", "cap"])
def test_straying_passes_neither_a_cordon_nor_a_cap(on_card_0, obstacle):
    cli = on_card_0()
    pid = start(cli, "stray", "--device", 1)
    cli("cordon", 0) if obstacle == "cordon" else write_rules("max_devices = 1")
    on_card_0((pid, 20000))
    reason = {"cordon": "cordoned by root", "cap": "may hold 1 device at once"}[obstacle]
    assert reason in cli.until("stray", "failed")["message"]


@pytest.mark.parametrize(
    ("mib", "facts", "is_trespass"),
    [
        (256, {}, False),
        (257, {}, True),
        (20000, {"kind": "graphics"}, False),
        (600, {"also_draws": True}, False),
        (20000, {"also_draws": True}, True),
    ],
)
def test_a_small_or_a_graphics_context_is_no_trespass(mib, facts, is_trespass):
    process = Process(pid=os.getpid(), memory_bytes=mib << 20, name="python", **facts)
    card = Device(id="a", vendor="nvidia", index=0, name="A", reading=Reading(processes=(process,)))
    holder = Holder(lifeline="job", main=ProcessId.of(os.getpid()))
    job = Entry(id="job", name="job", owner_uid=0, arrived_at=0, requests=(), holder=holder)
    assert bool(stray_bytes(job, [job], Inventory(devices=(card,)))) == is_trespass


def test_a_job_that_a_job_started_is_not_its_parents_trespass(on_card_0, tmp_path):
    cli = on_card_0()
    child = "run", "--name", "child", "--device", 0, "sh", "-c", "echo $$ > pid; exec sleep 600"
    cli("run", "-d", "--name", "parent", "--device", 1, GPUYARD, *child)
    on_card_0((int(read_when_written(tmp_path / "pid")), 20000))
    # A later stray's end shows that there was time to act on the first.
    pid = start(cli, "stray", "--device", 2)
    on_card_0((int(read_when_written(tmp_path / "pid")), 20000), (pid, 9000))
    cli.until("stray", "failed")
    assert {
        (each["name"], each["message"]) for each in cli.json("ps") if each["name"] != "child"
    } == {("parent", "")}


def test_others_on_a_booked_card_show_in_its_holders_status(on_card_0):
    cli = on_card_0()
    cli.env["GPUYARD_SHARE_CHECK_SECONDS"] = "600"
    own, stray = (start(cli, name, "--device", at) for name, at in (("owner", 0), ("stray", 1)))
    on_card_0((own, 9000), (stray, 2048), (4194000, 3072), (4194001, 30))
    assert cli.json("get", "owner")["message"] == (
        "device 0 is also used by stray (root) outside its grant, "
        "pid 4194000 (root, python, 3 GiB) outside gpuyard"
    )
    cli.finish("owner")
    on_card_0((stray, 2048))
    refused = cli("run", "--no-wait", "--device", 0, "true", status=75).stderr
    assert "device 0: in use by stray (root) outside its grant" in refused
    assert "outside gpuyard" not in refused
