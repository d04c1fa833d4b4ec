"""`setup --boot`, with systemd's own checker and the units' own commands."""

import configparser
import os
import shlex
import shutil
import signal
import subprocess

import pytest

from tests.support.cli import eventually, is_running, read_when_written
from tests.support.team import ALICE, BOB, TEAM


@pytest.fixture
def units(member, bare_cli, tmp_path):
    (tmp_path / "root/run/systemd/system").mkdir(parents=True)
    env = bare_cli.env | {"GPUYARD_SYSROOT": str(tmp_path / "root")}
    for _ in range(2):
        bare_cli("setup", "--group", TEAM.gr_name, "--boot", env=env)
    return tmp_path / "root/etc/systemd/system"


def command_of(unit, *, instance=""):
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    parser.read_string(unit.read_text().replace("%i", instance).replace("%%", "%"))
    return shlex.split(parser["Service"]["ExecStart"])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's tools")
def test_systemd_accepts_the_units_and_sees_one_enabled(units, tmp_path):
    names = "gpuyard-resume.service", "gpuyard-resume@1000.service"
    checked = subprocess.run(
        ["systemd-analyze", "verify", *names],
        env=os.environ | {"SYSTEMD_UNIT_PATH": f"{units}:"},
        capture_output=True,
        text=True,
    )
    assert (checked.returncode, "gpuyard" in checked.stderr) == (0, False), checked.stderr
    asked = ["systemctl", "--root", tmp_path / "root", "is-enabled", names[0]]
    assert subprocess.check_output(asked, text=True) == "enabled\n"


def test_the_units_resume_each_members_queue_as_that_member(member, units, tmp_path):
    users = {uid: member(uid) for uid in (ALICE, BOB)}
    users[ALICE].hold("all", "--gpus", "all")
    for user in users.values():
        user("run", "-d", "--", "sh", "-c", "id -u > ran")
    for user in users.values():  # The simulated host has its own folder, which a boot leaves out.
        user("ps", "--format", "json", env=user.env | {"GPUYARD_SIMULATE": ""})
    # A name that a member chooses reaches neither systemctl nor a shell.
    stray = f"{users[BOB].env['GPUYARD_HOME']}/users/0 x"
    subprocess.run(["mkdir", stray], **users[BOB].popen, check=True)
    pids = [users[ALICE].json("get", "all")["pid"]]
    for name in ("yard-parent", "yard-standby", "yard-keeper", "yard-supervisor"):
        pids += users[ALICE].helpers(name)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    eventually(lambda: not any(map(is_running, pids)))

    (tmp_path / "systemctl").symlink_to(shutil.which("echo"))
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    started = subprocess.check_output(command_of(units / "gpuyard-resume.service"), env=env)
    expected = {f"gpuyard-resume@{uid}.service" for uid in users}
    assert set(started.decode().split()) == {"start", *expected}
    for uid, user in users.items():
        assert not (user.folder / "ran").exists()
        words = command_of(units / "gpuyard-resume@.service", instance=str(uid))
        user(*words[words.index("gpuyard") + 1 :])
        assert read_when_written(user.folder / "ran") == str(uid)


def test_a_host_without_systemd_is_told_what_to_do(member, bare_cli, tmp_path):
    bare_cli.env["GPUYARD_SYSROOT"] = str(tmp_path)
    assert "@reboot" in bare_cli("setup", "--all-users", "--boot", status=1).stderr
