"""Shutdowns and boots of a real systemd, which is the init of a host in the lab."""

import os
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import nvml
from tests.support.cli import Cli, eventually, is_running
from tests.support.engines import LAB

pytestmark = pytest.mark.e2e
_LAB = os.environ.get("GPUYARD_TEST_LAB")
# Their units start in about this order, which is the reverse of their places in the queue.
MEMBERS = "carol", "bob", "alice"
# Notes each start in the member's home, and runs until a signal.
SERVE = "trap 'exit 0' TERM HUP; echo $(id -un) $(id -Gn) >> $0; sleep 600 & wait"


class Server:
    """A team's server with two cards, on which `setup --boot` has been run."""

    def __init__(self, folder, python, driver_folder):
        self._lab, self._home = [LAB, "-d", folder / "lab"], folder / "lab/systemd"
        shutil.copy(driver_folder / "libnvidia-ml.so.1", folder)
        shutil.copy(find_spec("pynvml").origin, folder)
        nvml.write_state(folder / "nvml.txt", [nvml.card(0), nvml.card(1)])
        self._variables = [
            f"PYTHONHOME={python}",
            f"PYTHONPATH={folder}",
            f"LD_LIBRARY_PATH={python}/lib:{folder}",
            f"NVML_STANDIN={folder}/nvml.txt",
        ]
        self._gpuyard = ["env", "-i", f"PATH={os.defpath}", *self._variables]
        self._gpuyard += [python / "python", "-m", "gpuyard"]

    def lab(self, *arguments):
        return Cli("/", os.environ, self._lab)(*arguments).stdout

    def root(self, *command):
        return self.lab("exec", "systemd", *command)

    def set_up(self):
        self.boot()
        self.root("groupadd", "team")
        for name in MEMBERS:
            self.root(
                "useradd", "--groups", "team", "--create-home", "-d", f"/var/lib/{name}", name
            )
        self.root(*self._gpuyard, "setup", "--group", "team", "--boot")
        # Only this Python and the stand-in driver need these.
        settings = f"[Manager]\nDefaultEnvironment={' '.join(self._variables)}\n"
        self.root("sh", "-c", 'printf %s "$0" > /etc/systemd/system.conf', settings)

    def boot(self):
        self.lab("up", "systemd")

    def power_off(self):
        pid = (self._home / "init.pid").read_text().split()[0]
        self.root("systemctl", "poweroff")
        eventually(lambda: not is_running(pid))

    def log_in(self, name, script, *properties):
        """Run a script in a scope such as logind makes for a session. It has `gpuyard`."""
        scope = "--scope", "--quiet", f"--unit={name}", "--slice=user", "-pSendSIGHUP=yes"
        properties += ("After=dbus.service",)
        member = "setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"
        function = f'gpuyard() {{ {" ".join(map(str, self._gpuyard))} "$@"; }}'
        shell = "sh", "-ec", f"{function}; cd ~{name}; {script}", "sh", SERVE
        return self.root("systemd-run", *scope, *(f"-p{x}" for x in properties), *member, *shell)

    def member(self, name):
        member = "setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"
        return Cli("/", os.environ, [*self._lab, "exec", "systemd", *member, *self._gpuyard])

    def starts(self, name, job):
        """Read from outside, so that nobody logs in."""
        path = self._home / f"var/lib/{name}/{job}"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def server(public_python, nvml_library):
    if not _LAB:
        pytest.skip("GPUYARD_TEST_LAB names no lab; run `make e2e`")
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        server = Server(Path(name), public_python, nvml_library(3))
        try:
            server.set_up()
            yield server
        finally:
            subprocess.run([LAB, "-d", f"{name}/lab", "down"], check=True)


def test_a_shutdown_starts_nothing_and_each_boot_resumes_every_members_work(server):
    server.log_in(
        "alice",
        """gpuyard run -d --name serve --restart always -- sh -c "$1" serve
        gpuyard run -d --name train -- sh -c "$1" train""",
    )
    server.log_in("bob", 'gpuyard run -d --name next -- sh -c "$1" next')
    server.log_in("carol", 'gpuyard run -d --name last -- sh -c "$1" last')
    jobs = ("alice", "serve"), ("alice", "train"), ("bob", "next"), ("carol", "last")

    def counts():
        return [len(server.starts(*job)) for job in jobs]

    # The second shutdown ends jobs that live in the members' units, and not in their sessions.
    for expected in ([1, 1, 0, 0], [2, 1, 1, 0]):
        eventually(lambda expected=expected: counts() == expected)
        server.power_off()
        assert counts() == expected
        server.boot()
    eventually(lambda: counts() == [3, 1, 1, 1])
    for name, job in jobs:
        assert set(server.starts(name, job)) == {f"{name} {name} team"}
    for name, job in jobs[1:3]:
        status = server.member(name).json("get", job)
        assert (status["state"], status["reason"], status["exit_code"]) == (
            "failed",
            "shutdown",
            143,
        )
    status = server.member("alice").until("serve", "running")
    assert (status["attempt"], status["restarts"]) == (3, 0)
    assert server.root("systemctl", "is-system-running") == "running\n"


def test_a_member_whose_processes_are_stopped_last_starts_nothing_meanwhile(server):
    """systemd stops a user's own services, such as tmux, only after the sessions."""
    server.log_in(
        "alice",
        """gpuyard run -d --name train --gpus 2 -- sh -c "$1" train
        sh -c "trap '' HUP; trap 'sleep 2; exit' TERM; sleep 600 & wait" > /dev/null 2>&1 &""",
    )
    server.log_in("bob", 'gpuyard run -d --name next -- sh -c "$1" next', "Before=alice.scope")
    server.power_off()
    assert server.starts("bob", "next") == []
