"""What each release stored opens in this one. The samples are never edited, only added to."""

import fcntl
import json
import os
import re
import shutil
import sqlite3
import struct
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import msgspec
import pytest

import gpuyard
from gpuyard.access import counters
from gpuyard.cluster.config import read_config
from gpuyard.executors.engine.prepare import target_of
from gpuyard.executors.interface import JobSpec
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.ledger import Ledger
from gpuyard.system.procfs import boot_id
from tests.cluster.conftest import Scheduling
from tests.support.cli import read_when_written
from tests.support.metrics import Scrape
from tests.support.mig import MigCard
from tests.support.pods import pod

V1, V2 = (Path(__file__).with_name(name) for name in ("v1", "v2"))


def as_ours(data):
    uid = os.geteuid()
    data = data.replace(b'"owner_uid":0', b'"owner_uid":%d' % uid)
    return data.replace(b"supervisor-0", b"supervisor-%d" % uid)


def restore_workloads(cli, samples, active):
    """Put the sample workloads into the state folder, and return the simulated host's folder."""
    state = cli.folder / "state/simulated/a100-mig"
    (cli.folder / "state").mkdir(0o700)
    own = state / f"users/{os.geteuid()}"
    own.mkdir(0o700, parents=True)
    (own / "active").mkdir()
    for name in active:
        (own / "active" / name).touch()
    for path in filter(Path.is_file, samples.glob("workloads/**/*")):
        (own / path.parent.relative_to(samples)).mkdir(parents=True, exist_ok=True)
        (own / path.relative_to(samples)).write_bytes(as_ours(path.read_bytes()))
    cli.env["GPUYARD_SIMULATE"] = "a100-mig"
    return state


@pytest.fixture
def rebooted(bare_cli):
    """A host that went down with one job ended, one running and one queued."""
    state = restore_workloads(bare_cli, V1, active=("holder", "queued"))
    (state / "ledger").mkdir()
    with closing(sqlite3.connect(state / "ledger/ledger.db")) as connection:
        connection.executescript(as_ours((V1 / "ledger.sql").read_bytes()).decode())
    return bare_cli


@pytest.fixture
def rebooted_v2(bare_cli):
    """A host that went down before any keeper had recorded the ends of two jobs."""
    restore_workloads(bare_cli, V2, active=("unseen", "resumed"))
    return bare_cli


def test_version_1_ledger_and_records(rebooted):
    assert rebooted("logs", "-f", "queued").stdout == f"hello\n{19968 << 20}\n"
    assert rebooted("logs", "ended").stdout == "goodbye\n"
    found = {s["name"]: (s["state"], s["exit_code"]) for s in rebooted.json("ps", "--all")}
    assert found == {"ended": ("failed", 3), "holder": ("failed", None), "queued": ("succeeded", 0)}


def test_version_1_hours_are_kept_and_count_toward_fair_share(rebooted):
    (path,) = rebooted.in_state("ledger.db")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE hours (uid, day, gpu_seconds, PRIMARY KEY (uid, day))")
        connection.execute(
            "INSERT INTO hours VALUES (7, ?, 7200)", (int(time.time()) // 86400 - 7,)
        )
    assert {x["uid"]: x["gpu_hours"] for x in rebooted.json("ps", "--hours")}[7] == 2
    ledger = Ledger(StateFolder(Settings(home=rebooted.env["GPUYARD_HOME"], simulate="a100-mig")))
    assert 3200 < ledger.read().standings[7].used_at(time.time()) <= 3600


def test_version_2_ledger_with_an_array_a_held_task_a_hook_and_a_dependant(bare_cli):
    cli, state = (
        bare_cli,
        restore_workloads(bare_cli, V2 / "pipeline", ("sweep", "sweep[1]", "eval")),
    )
    (state / "ledger").mkdir()
    with closing(sqlite3.connect(state / "ledger/ledger.db")) as connection:
        connection.executescript(as_ours((V2 / "ledger.sql").read_bytes()).decode())
    assert cli.states() == {"sweep": "queued", "eval": "queued"}
    assert cli.json("get", "sweep[1]")["message"] == "held by its owner: later"
    assert cli.json("ps", "--hours")[0]["gpu_hours"] > 0
    cli("release", "sweep[1]")
    assert cli("logs", "-f", "eval").stdout == "done\n"
    assert cli.json("get", "eval")["time_limit_seconds"] == 3600
    assert cli("logs", "sweep").stdout.splitlines()[1::2] == ["a b", "c", "d"]
    hook_log = state / f"users/{os.geteuid()}/workloads/sweep/hook.log"
    assert read_when_written(hook_log) == "sweep succeeded"


def test_version_2_record_keeps_its_reason_and_a_log_for_each_attempt(rebooted_v2):
    status = rebooted_v2.json("get", "twice")
    assert (status["state"], status["reason"], status["exit_code"]) == ("failed", "error", 3)
    assert (status["attempt"], status["restarts"]) == (2, 1)
    assert rebooted_v2("logs", "twice").stdout == "try\n"
    assert rebooted_v2("logs", "twice", "--previous").stdout == "try\n"


def test_version_2_log_in_parts_says_what_was_dropped(rebooted_v2):
    printed = "".join(f"{number}\n" for number in range(1, 2001))
    start, note, rest = re.split(r"\n?\[gpuyard: (.*)\]\n", rebooted_v2("logs", "long").stdout)
    assert (start, rest) == (printed[:257], printed[8224:])
    assert note == f"{8224 - 257} B of output were dropped here"
    assert rebooted_v2("logs", "--tail", "2", "long").stdout == "1999\n2000\n"


def test_version_2_exit_file_gives_the_status_that_no_keeper_saw(rebooted_v2):
    status = rebooted_v2.json("get", "unseen")
    assert (status["state"], status["reason"], status["exit_code"]) == ("failed", "error", 7)
    started_at, ended_at = (datetime.fromisoformat(status[f"{x}_at"]) for x in ("started", "ended"))
    assert 0 < (ended_at - started_at).total_seconds() < 60
    assert rebooted_v2("logs", "unseen").stdout == "began\ndone\n"


def test_version_2_job_that_a_shutdown_cut_short_restarts_from_its_spec_and_stdin(rebooted_v2):
    """It had exited with 0, so only the exit file's times of SIGTERM say that it is not done."""
    rebooted_v2("wait", "resumed")
    status = rebooted_v2.json("get", "resumed")
    assert (status["state"], status["attempt"], status["restarts"]) == ("succeeded", 2, 0)
    assert rebooted_v2("logs", "resumed").stdout == f"from stdin\n{9728 << 20}\n"


def test_version_1_workload_file_is_still_the_workload_that_was_applied(rebooted):
    """Otherwise applying it after an upgrade would replace the running job."""
    stored = (V1 / "workloads/queued/status.json").read_text()
    rebooted("wait", "queued")
    rebooted("apply", "-f", V1 / "workload.yaml", cwd="/")
    (applied,) = rebooted.in_state("queued/status.json")
    assert json.loads(applied.read_text())["digest"] == json.loads(stored)["digest"]


def test_version_1_snapshot():
    (card,) = gpuyard.detect(simulate=V1 / "snapshot.json").devices
    assert (card.name, card.memory_bytes) == ("NVIDIA A100 80GB PCIe", 80 << 30)
    assert [each.profile for each in card.partitions] == ["3g.40gb", "2g.20gb", *["1g.10gb"] * 2]


def test_version_1_record_of_an_instance_whose_workload_is_gone(driver, tmp_path):
    card = MigCard(driver)
    card.replace_instances(("3g.40gb", 4, 3))
    (path := tmp_path / "state/ledger/partitions/stored").parent.mkdir(parents=True)
    path.write_text((V1 / "mark.json").read_text().replace("BOOT", boot_id()))
    path.chmod(0o644)
    card.cli("ps")
    assert card.instances() == []


def test_version_1_containers_whose_engine_is_down(cli, tmp_path):
    cli("ps")
    (own,) = tmp_path.glob("state/simulated/*/users/*")
    shutil.copytree(V1 / "containers", own / "workloads/team@stored")
    (own / "active/team@stored").touch()
    status = cli.until("stored", "unhealthy")
    assert (status["ports"][0]["host_port"], status["labels"]) == (8080, {"app": "a"})
    assert [(c["name"], c["exit_code"]) for c in status["containers"]] == [
        ("first", 0),
        ("main", None),
    ]
    order = msgspec.json.decode((V1 / "containers/order.json").read_bytes(), type=JobSpec)
    assert (target_of(order).engine.name, order.workload.main.readiness.tcp) == ("docker", 80)
    cli("rm", "--force", "team/stored")
    assert len(list(own.glob("debris/*"))) == 1


def test_version_1_limits_are_read_by_the_limiter_and_by_resize(rig):
    rig.cli.hold("w", "--device", "nvidia:2", "--gpu-memory", "1Gi")
    (path := rig.share_folder() / "limits/limits").unlink()
    shutil.copy(V1 / "limits", path)
    assert rig.beside("info") == ["1824 1824 2048"]
    rig.cli("resize", "w", "--gpu-memory", "3Gi")
    assert rig.beside("info") == ["2848 2848 3072"]
    assert "priority=-2 strict=1" in path.read_text()
    assert path.read_text().startswith("gpuyard-limits 1\n")


def test_version_1_usage_and_activity_are_read_and_left_as_they_are(tmp_path, monkeypatch):
    """They belong to a running workload, whose own copy of the limiter knows no later version."""
    path = shutil.copy(V1 / "usage", tmp_path)
    with open(path, "r+b") as living:
        fcntl.lockf(living, fcntl.LOCK_EX, 1)
        assert counters.charged(path) == counters.Charged(memory_bytes=576 << 20, processes=1)
    counters.set_unseen(path, 1 << 30)
    assert Path(path).read_bytes() == (V1 / "usage").read_bytes()
    (written_at_ns,) = struct.unpack_from("=q", (V1 / "activity").read_bytes())
    monkeypatch.setattr(time, "monotonic_ns", lambda: written_at_ns)
    assert counters.compute_percent(str(V1 / "activity")) == 87.1


def test_version_2_limits_and_usage(rig):
    rig.cli.hold("w", *rig.flags("hip"))
    (path := rig.share_folder() / "limits/limits").unlink()
    shutil.copy(V2 / "limits", path)
    assert rig.beside("info", api="hip") == ["1632 1632 2048"]
    rig.cli("resize", "w", "--gpu-memory", "3Gi")
    assert "memory=3221225472 compute=0 units=26/104\n" in path.read_text()
    found = counters.charged(str(V2 / "usage"))
    assert (found.peak_bytes >> 20, found.refusals, found.wanted_bytes >> 20) == (928, 1, 5024)


def test_version_1_annotations_and_cluster_configuration():
    stored = json.loads((V1 / "annotations.json").read_text())
    given, cluster = {key: json.dumps(value) for key, value in stored.items()}, Scheduling()
    cluster.node("n", given=given)
    cluster.show(pod("p", gpu=2, annotations=given), "n")
    uses = cluster.state.fleet.uses[0]
    assert (uses["GPU-a"].taken_bytes >> 30, uses["GPU-a"].booked_compute_percent) == (4, 30)
    assert uses["MIG-c"].booked_whole
    assert "28 GiB free" in cluster.refusal(pod("q", mem="29Gi"))
    config = read_config(str(V1 / "cluster.yaml"))
    assert (config.split_count, config.for_node("big-1").exclude_devices) == (20, ("7",))
    assert config.choosing("nvidia").strict


def test_version_1_timings(rebooted, tmp_path):
    shutil.copy(V1 / "timings-1", tmp_path / "state/simulated/a100-mig/ledger")
    found = Scrape(rebooted("metrics", "--once").stdout)
    waits = found.by("le", "queue_wait_seconds_bucket")
    assert (waits["60.0"], waits["300.0"], found("queue_wait_seconds_sum")) == (0, 1, [90])
    assert found("decision_duration_seconds_bucket", le="0.005") == [1]
