"""Caps, time limits, cordons, GPU-hours and pruning."""

import json
import os
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

import gpuyard
from gpuyard import Gpus
from gpuyard.backends.host.overview import overview
from gpuyard.cluster.agent.hardware import Hardware
from gpuyard.cluster.config import Config
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.inputs.rules import Rules
from gpuyard.inputs.settings import load_settings
from gpuyard.model.errors import InvalidField, NeverFits, NoRoom, StateError
from gpuyard.model.units import format_duration, parse_duration
from gpuyard.node.context import NodeContext
from gpuyard.placement.host import Host
from tests.support.cli import eventually, is_running
from tests.support.team import ALICE, BOB, write_rules

HOST = Host(BUILTIN_HOSTS["dgx-h100"]())
OVERDUE = "stopped for being over its time limit of "


def own_context():
    return NodeContext(load_settings(simulate="dgx-h100"))


def test_caps_hold_for_leases_and_resize(yard):
    path = write_rules('max_devices = 2\nmax_memory = "50Gi"')
    for gpus in (Gpus(), Gpus(count=3, memory="1Gi"), Gpus(count="all", memory="1Gi")):
        with pytest.raises(NeverFits, match="may hold"):
            yard.reserve(gpus)
    first, second = yard.reserve(Gpus(memory="20Gi")), yard.reserve(Gpus(memory="20Gi"))
    with pytest.raises(NoRoom, match="50 GiB of memory at once, and holds 40 GiB"):
        yard.reserve(Gpus(memory="11Gi"), no_wait=True)
    with pytest.raises(NoRoom, match="your other work holds 20 GiB"):
        first.resize(memory="31Gi")
    with pytest.raises(NeverFits):
        first.resize(memory="51Gi")
    first.resize(memory="30Gi")
    path.write_text('max_memory = "1Gi"')
    second.resize(memory="10Gi")
    yard.reserve(Gpus(count=0), no_wait=True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("max_device = 1", "max_devices"),
        ("max_devices = -1", "line 1|:1"),
        ("\nmax_memory = 80", "has no unit"),
        ('[users.ann]\nmax_time_limit = "soon"', "users.ann.max_time_limit"),
        ("version = 99\nnew = 1", "newer"),
        ("", "only the administrator"),
    ],
)
def test_rules_that_cannot_be_used_refuse_new_work(yard, text, complaint):
    write_rules(text).chmod(0o644 if text else 0o666)
    with pytest.raises(StateError) as caught:
        yard.reserve()
    assert caught.match("rules.toml")
    assert any(x in caught.value.cause + caught.value.remedy for x in complaint.split("|"))


def test_a_members_settings_change_neither_caps_nor_cordons(member):
    alice, bob = member(ALICE), member(BOB)
    text = f'max_devices = 1\nmax_time_limit = "2h"\n[users.{BOB}]\nmax_devices = "none"'
    write_rules(text, alice.env["GPUYARD_HOME"])
    alice.env["GPUYARD_MAX_DEVICES"] = "8"
    assert "can never fit" in alice("run", "--gpus", "2", "true", status=2).stderr
    assert "the 2h that" in bob("run", "--time-limit", "3h", "true", status=2).stderr
    alice.hold("first")
    assert "its owner's other work" in alice("run", "-d", "--name", "second", "true").stderr
    bob("run", "--no-wait", "--gpus", "7", "true")
    assert bob.json("get", "first")["time_limit_seconds"] == 7200
    assert "administrator" in bob("cordon", "0", status=1).stderr
    alice.finish("first")
    alice("wait", "second")
    hours = {each["uid"]: each["gpu_hours"] for each in bob.json("ps", "--hours")}
    assert (hours.keys(), min(hours.values()) > 0) == ({ALICE, BOB}, True)


def test_lengths_of_time():
    for text, seconds in {"90s": 90, "1.5H": 5400, "1d 12h": 129600, "0.2s": 0.2}.items():
        assert parse_duration(text, "x") == seconds == parse_duration(format_duration(seconds), "x")
    for text in ("", "90", "0s", "-1h", "1:30:00", "1ms", "9999d", "1h30"):
        with pytest.raises(InvalidField):
            gpuyard.Workload(containers=[gpuyard.Container(command=["x"])], time_limit=text)
    rules = Rules(default_time_limit="1h", max_time_limit="1d").of(0)
    assert [rules.time_limit_seconds(asked) for asked in (None, 7200)] == [3600, 7200]


def test_a_time_limit_counts_from_the_start(cli, yard):
    with yard.reserve(Gpus(count="all")):
        saves = ["sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait"]
        job = yard.run(saves, time_limit="0.4s")
        ended = cli("run", "--gpus", "0", "--time-limit", "0.5s", *saves, status=124)
        assert (OVERDUE + "0.5s" in ended.stderr, job.status().state) == (True, "queued")
    assert job.wait() == 124
    status = job.status()
    assert (status.state, status.message) == ("failed", OVERDUE + "0.4s")
    assert (status.ended_at - status.started_at).total_seconds() >= 0.4


def test_a_time_limit_holds_with_no_keeper_and_no_command(cli):
    cli("run", "-d", "--name", "job", "--time-limit", "3s", "sleep", "600")
    pid = cli.json("get", "job")["pid"]
    cli.kill_keeper()
    eventually(lambda: not is_running(pid))
    assert cli("wait", "job", status=124)
    eventually(lambda: not cli.helpers("yard-supervisor"))


def test_a_cordon_keeps_new_work_off_a_card(cli, yard):
    lease, agent = yard.reserve(Gpus(devices=[3], memory="1Gi"), name="old"), own_context()
    assert "old (" in cli("cordon", "3", "--reason", "fan \x1b[31m").stderr
    table = cli("devices").stdout
    assert (table.count("cordoned"), "\x1b" in table, ": fan " in table) == (2, False, True)
    for inventory in (
        yard.detect(),
        overview(agent).inventory,
        Hardware(agent.settings, Config()).look(),
    ):
        assert [card.index for card in inventory.devices if card.health == "unhealthy"] == [3]
    job = yard.run(["true"], gpus=Gpus(count=8, memory="1Gi"))
    assert "device 3: cordoned by " in job.status().message
    assert yard.get("old").state == "running"
    write_rules("max_devices = 7")
    with pytest.raises(NeverFits):
        yard.reserve(Gpus(count=8))
    write_rules("")
    assert "no device" in cli("uncordon", "9", status=2).stderr
    assert cli("uncordon", "3").stdout.strip() == lease.grants[0].device_id
    assert job.wait() == 0


def test_doctor_and_metrics_show_a_cordon_and_doctor_a_mistake_in_the_rules(cli):
    cli("cordon", "3", "--reason", "fan", env=cli.env | {"SUDO_USER": "ann"})
    rows = [x for x in cli("metrics", "--once").stdout.splitlines() if x.startswith("gpuyard_dev")]
    for name, ones in (("cordoned", "3"), ("healthy", "01234567")):
        found = (x for x in rows if x.startswith(f"gpuyard_device_{name}{{") and x.endswith(" 1.0"))
        assert "".join(x.partition('index="')[2][0] for x in found) == ones
    write_rules('max_devices = "two"')
    findings = json.loads(cli("doctor", "--format", "json", status=1).stdout)["findings"]
    told = {each["check"]: (each["status"], each["message"]) for each in findings}
    assert told["health"] == ("warning", "device 3: cordoned by ann: fan")
    assert (told["settings"][0], "rules.toml:1: max_devices" in told["settings"][1]) == (
        "problem",
        True,
    )


def test_hours_are_weighted_and_follow_a_resize(cli, yard):
    def age(name, hours):
        (entry,) = (x for x in ctx.ledger.read().bookings() if x.name == name)
        ctx.ledger.amend(entry.id, lambda x: replace(x, granted_at=time.time() - hours * 3600))

    def total(*flags):
        (row,) = cli.json("ps", "--all", "--hours", *flags)
        return pytest.approx((row["gpu_hours"], row["gpus_now"]), abs=0.1)

    ctx = own_context()
    with yard.reserve(Gpus(count=2), name="whole"):
        age("whole", 100)
    share = yard.reserve(Gpus(memory="10%", compute=25), name="share")
    age("share", 40)
    share.resize(memory="50%")
    assert total() == (210, 0.5)
    share.release()
    assert "GPU-hours: " in cli("ps", "--all").stdout
    day = time.time() // 86400 - 1
    hours = time.time() / 3600 - day * 24
    since = time.strftime("%Y-%m-%d", time.gmtime(day * 86400))
    assert total("--since", since) == (hours * 2 + min(hours, 40) / 4, 0)


def test_hours_end_when_the_host_went_down(yard):
    ctx, booted_at = own_context(), time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    with yard.reserve():
        (entry,) = ctx.ledger.read().bookings()
        ctx.ledger.amend(entry.id, lambda x: replace(x, granted_at=booted_at - 5 * 3600))
        os.utime(f"{ctx.ledger.lifelines.path}/{entry.id}.json", (booted_at - 3 * 3600,) * 2)
    assert ctx.ledger.hours()[0].gpu_hours == pytest.approx(2, abs=0.001)


def test_old_records_are_pruned_and_their_hours_stay(cli):
    workloads = Path(own_context().user_folder.shown_path, "workloads")
    for name, days in {"old": 9, "middle": 3, "new": 1, "fresh": 0}.items():
        cli("run", "--name", name, "true")
        os.utime(workloads / name / "status.json", (time.time() - days * 86400,) * 2)
    hours = cli.json("ps", "--hours")
    assert len(cli.states("--all")) == 4
    cli.env["GPUYARD_KEEP_ENDED_FOR"] = "7d"
    assert json.loads(cli("ps", "--format", "json").stdout) == []
    assert sorted(os.listdir(workloads)) == ["fresh", "middle", "new"]
    for most, kept in (("2", ["new", "fresh"]), ("0", ["fresh"])):
        cli.env["GPUYARD_KEEP_ENDED"] = most
        assert list(cli.states("--all")) == kept
    assert cli.json("ps", "--hours") == hours != []
