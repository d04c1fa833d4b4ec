"""Other people's programs under gpuyard. `make test-clients` installs them and runs these tests."""

import json
import os
from pathlib import Path

import pytest

from tests.clients.cards import NVIDIA_CARDS
from tests.support.cli import GPUYARD, Cli
from tests.support.engines import Engine

_CLIENTS, _LAB = os.environ.get("GPUYARD_TEST_CLIENTS"), os.environ.get("GPUYARD_TEST_LAB")
# These programs listen on every address, and some report to their makers.
_OFFLINE = (
    *("unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])),
    *("sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"', "sh"),
)

collect_ignore_glob = [] if _CLIENTS else ["test_*.py"]


@pytest.fixture(scope="session")
def clients():
    """The folder that install.py filled."""
    assert Path(_CLIENTS, "triton").is_dir(), f"{_CLIENTS} is incomplete; run `make test-clients`"
    return Path(_CLIENTS)


@pytest.fixture(scope="session")
def gpustack_packages(clients):
    return next(clients.glob("gpustack/lib/python*/site-packages"))


class Jobs:
    """Runs programs of the training environment as jobs, each in a network of its own."""

    def __init__(self, cli):
        self.cli = cli

    def arguments(self, devices, *command):
        named = ",".join(map(str, devices))
        return "--gpus", len(devices), "--device", named, "--", *_OFFLINE, *command

    def run(self, devices, *command):
        self.cli("run", *self.arguments(devices, *command))
        return self.reports()

    def reports(self):
        """What each rank wrote with programs/report.py, by rank."""
        return [json.loads(x.read_text()) for x in sorted(self.cli.folder.glob("rank-*.json"))]


@pytest.fixture
def jobs(bare_cli, clients, tmp_path):
    env = bare_cli.env
    env |= {"PATH": f"{clients}/training/bin:{env['PATH']}", "HOME": str(tmp_path)}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return Jobs(bare_cli)


@pytest.fixture
def shell(cli, jobs):
    """A user's shell on the simulated host, with no network, and with the clients on its PATH."""
    first, rest = cli.env["PATH"].split(":", 1)
    cli.env["PATH"] = f"{first}:{Path(GPUYARD).parent}:{rest}"
    return Cli(cli.folder, cli.env, [*_OFFLINE, "bash", "-ec"])


@pytest.fixture
def nvidia_jobs(jobs, driver):
    """On a stand-in NVML with four cards, which the programs load too."""
    driver(NVIDIA_CARDS)
    return jobs


@pytest.fixture
def docker(bare_cli):
    assert _LAB, "GPUYARD_TEST_LAB names no engines; run `make test-clients`"
    engine = Engine(_LAB, "docker26")
    bare_cli.env |= {"DOCKER_HOST": engine.address, "GPUYARD_GRACE_SECONDS": "0"}
    yield engine
    bare_cli.clean_up()
    engine.clear()
