import os
import signal

import pytest

from tests.engines.conftest import engine  # noqa: F401 - a fixture
from tests.support.cli import eventually, is_running
from tests.support.engines import IMAGE

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("docker26")]
SCRIPT = 'echo began; while [ ! -e "/job/$0.done" ]; do sleep 0.1; done; echo ended; exit $1'


@pytest.mark.parametrize("engine", ["docker26"], indirect=True)
@pytest.mark.parametrize("helpers", ["living", "killed"])
def test_containers_of_the_release_go_on(cli, engine, installation, helpers):  # noqa: F811
    def submit(name, gpus, exit_code):
        flags = "--name", name, "--gpus", gpus, "--image", IMAGE, "-v", f"{cli.folder}:/job"
        cli("run", "-d", *flags, "--", "sh", "-c", SCRIPT, name, exit_code)

    installation.install_release(with_helper=True)
    (cli.folder / "ended.done").touch()
    submit("ended", 1, 3)
    cli("wait", "ended", status=3)
    submit("whole", 7, 7)
    submit("server", 1, 0)
    submit("next", 8, 5)
    for role in ("yard-supervisor", "yard-keeper") if helpers == "killed" else ():
        for pid in cli.helpers(role):
            os.kill(pid, signal.SIGKILL)
            eventually(lambda pid=pid: not is_running(pid))
    installation.install_current()

    eventually(lambda: cli.states() == {"whole": "running", "server": "running", "next": "queued"})
    assert cli("exec", "server", "--", "echo", "inside").stdout == "inside\n"
    cli("stop", "server")
    for name in ("whole", "next"):
        (cli.folder / f"{name}.done").touch()
    cli("wait", "next", status=5)
    assert {s["name"]: (s["state"], s["exit_code"]) for s in cli.json("ps", "--all")} == {
        "ended": ("failed", 3),
        "whole": ("failed", 7),
        "server": ("stopped", 137),
        "next": ("failed", 5),
    }
    for name in ("ended", "whole", "next"):
        assert cli("logs", name).stdout == "began\nended\n"
    cli("rm", "--ended")
    assert engine.leftovers() == []
