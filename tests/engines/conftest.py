import json
import os
import stat
import tempfile
import zlib
from pathlib import Path

import pytest

import gpuyard
from tests.support import nvml
from tests.support.driver_image import TRIPLE_FOLDER
from tests.support.engines import ENGINES, IMAGE, OPENABLE, Engine, Proxy
from tests.support.kube import MARKS

_LAB = os.environ.get("GPUYARD_TEST_LAB")
_LIBRARIES = TRIPLE_FOLDER.lstrip("/")
_PRIORITY = os.getpriority(os.PRIO_PROCESS, 0)


def pytest_generate_tests(metafunc):
    """Each test that needs an engine runs on all of them, and on `local` if it is so marked."""
    if "engine" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only_on")
        names = list(only.args if only else ENGINES)
        if metafunc.config.getoption("one_engine"):
            # Always the same one, so that a failure repeats.
            names = [names[zlib.crc32(metafunc.function.__name__.encode()) % len(names)]]
        params = [
            pytest.param(name, marks=[pytest.mark.e2e, pytest.mark.xdist_group(name)])
            for name in names
        ]
        is_conformance = metafunc.module.__name__.endswith("test_conformance")
        if is_conformance and not metafunc.definition.get_closest_marker("not_on_kubernetes"):
            params.append(pytest.param("kubernetes", marks=MARKS))
        local = ["local"] if metafunc.definition.get_closest_marker("also_local") else []
        metafunc.parametrize("engine", [*local, *params], indirect=True)


@pytest.fixture
def engine(request, cli, monkeypatch):
    if request.param == "local":
        yield None
        return
    if request.param == "kubernetes":
        yield from _cluster(request.getfixturevalue("installed"), cli)
        return
    if not _LAB:
        pytest.skip("GPUYARD_TEST_LAB names no engines; run `make e2e`")
    found = Engine(_LAB, request.param)
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        monkeypatch.delenv(name)
        del cli.env[name]
    monkeypatch.setenv(found.variable, found.address)
    # Busybox as a container's first process ignores SIGTERM.
    cli.env |= {found.variable: found.address, "GPUYARD_GRACE_SECONDS": "0"}
    monkeypatch.setenv("GPUYARD_GRACE_SECONDS", "0")
    # The cluster's tests take longest, and the commands of this one give way to them.
    os.setpriority(os.PRIO_PROCESS, 0, _PRIORITY + 5)
    yield found
    cli.clean_up()
    found.clear()
    os.setpriority(os.PRIO_PROCESS, 0, _PRIORITY)


def _cluster(cluster, cli):
    for namespace in ("team", "default"):
        cluster.enter(namespace)
    cli.env |= cluster.kubeconfig(cli.folder / "kubeconfig")
    cli.env |= {"GPUYARD_ENGINE": "kubernetes", "GPUYARD_GRACE_SECONDS": "0"}
    yield cluster
    for cluster.namespace in ("default", "team"):
        cluster.clear()


@pytest.fixture
def yard(engine):
    with gpuyard.Yard(simulate="dgx-h100") as opened:
        yield opened


@pytest.fixture
def proxy(engine, cli, tmp_path_factory):
    opened = Proxy(tmp_path_factory.mktemp("p") / "s", engine.socket)
    cli.env[engine.variable] = opened.address
    yield opened
    opened.hung = False
    cli.clean_up()
    opened.close()


@pytest.fixture
def open_engine(engine):
    """The variables for a socket that every user may use, as those in the docker group may."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shared = Proxy(Path(folder, "engine"), engine.socket)
        os.chmod(f"{folder}/engine", 0o666)
        yield {engine.variable: shared.address, "GPUYARD_GRACE_SECONDS": "0"}
        shared.close()


@pytest.fixture
def apply(engine, cli, tmp_path):
    """Apply a workload named w, whose containers are busybox unless they say otherwise."""

    def run(*containers, flags=(), init=(), status=0, start=False, **fields):
        image = {"image": IMAGE} if engine else {}
        workload = {
            "name": "w",
            "containers": [image | each for each in containers],
            "init_containers": [image | each for each in init],
        }
        path = tmp_path / f"w{len(list(tmp_path.glob('w*.json')))}.json"
        path.write_text(json.dumps(workload | fields, indent=1))
        if engine and engine.name == "kubernetes":
            flags = *flags, "--node", engine.host
        if start:
            return cli.start("apply", "-f", path, *flags)
        return cli("apply", "-f", path, *flags, status=status)

    return run


@pytest.fixture
def mknod(sysfs):
    def make(name, number, mode=0o666, group=0):
        (path := sysfs.root / "dev" / name).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(path, stat.S_IFCHR, os.makedev(*number))
        os.chown(path, 0, group)
        path.chmod(mode)

    return make


@pytest.fixture
def nvidia(engine, cli, driver, sysfs, mknod):
    """A host on which indexes 0 to 3 have the minor numbers 2, 3, 0 and 1."""
    del cli.env["GPUYARD_SIMULATE"]
    cards = [nvml.card(index, minor=minor) for index, minor in enumerate((2, 3, 0, 1))]
    driver(cards)
    for minor in range(4):
        mknod(f"nvidia{minor}", OPENABLE if minor == 2 else (195, minor))
    mknod("nvidiactl", (195, 255))
    mknod("nvidia-uvm", (510, 0))
    sysfs.write(_LIBRARIES, **{"libcuda.so.580.95.05": "right", "libcuda.so.535.1": "left over"})
    sysfs.link(f"{_LIBRARIES}/libcuda.so.1", f"{_LIBRARIES}/libcuda.so.580.95.05")
    return cards
