import os
import signal
from functools import cache
from pathlib import Path

import pytest

import gpuyard
from tests.support import nvml
from tests.support.cli import Cli
from tests.support.sysfs import Sysfs

pytest_plugins = [
    "tests.support.team",
    "tests.support.shares",
    "tests.support.kube",
    "tests.support.vendors",
]
_TEST_DATA = os.environ.get("GPUYARD_TEST_DATA")


def pytest_addoption(parser):
    parser.addoption(
        "--one-engine",
        action="store_true",
        help="run each test of Docker and Podman on one of its engines, not on all",
    )


def pytest_configure():
    """A background job or nohup ignores signals, which the commands under test would inherit."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)  # Unlike SIG_IGN, a handler ends at exec.


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that it does not run on alone at the end."""
    items.sort(key=lambda item: "TestHistories" not in item.nodeid)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the settings, state or ledger of whoever runs it."""
    for name in [x for x in os.environ if x.startswith("GPUYARD_") or "_VISIBLE_DEVICE" in x]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GPUYARD_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("GPUYARD_CONFIG", os.devnull)
    # Nor their engines, contexts or logins.
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        monkeypatch.setenv(name, f"unix://{tmp_path}/no-engine")
    for name in ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data():
    if not _TEST_DATA:
        pytest.skip("GPUYARD_TEST_DATA does not name the hardware captures")
    return Path(_TEST_DATA) / "hardware"


@pytest.fixture
def bare_cli(tmp_path, isolated):
    """On this machine's own hardware."""
    cli = Cli(tmp_path, dict(os.environ))
    yield cli
    cli.clean_up()


@pytest.fixture
def cli(bare_cli):
    bare_cli.env["GPUYARD_SIMULATE"] = "dgx-h100"
    return bare_cli


@pytest.fixture
def yard(cli):
    """On the same simulated host and ledger as `cli`."""
    with gpuyard.Yard(simulate="dgx-h100") as opened:
        yield opened


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path / "root")


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return cache(lambda process_api: nvml.build(tmp_path_factory.mktemp("nvml"), process_api))


@pytest.fixture
def driver(bare_cli, sysfs, nvml_library, tmp_path):
    """Give it cards to get a command line on the stand-in driver; call again to change them."""

    def install(cards, process_api=3, **system):
        nvml.write_state(tmp_path / "nvml.txt", cards, **system)
        bare_cli.env |= {
            "LD_LIBRARY_PATH": str(nvml_library(process_api)),
            "NVML_STANDIN": str(tmp_path / "nvml.txt"),
            "GPUYARD_SYSROOT": str(sysfs.root),
        }
        return bare_cli

    return install


@pytest.fixture
def visible(sysfs):
    """Lets detection see a real process as one that has the device open."""

    def show(pid, name="python"):
        if not (sysfs.root / f"proc/{pid}").exists():
            sysfs.process(pid, name, 0, open_file="/dev/nvidia0")
        return pid

    return show


@pytest.fixture
def needs_root():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root")
