"""`doctor`, on stand-in drivers, and on engines and kubelet folders that are made here."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
import pytest

from gpuyard.clients.engine.dialects import DIALECTS
from gpuyard.cluster.agent.cards import Cards
from gpuyard.doctor import examination, limiter, state
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.libraries import Finder
from gpuyard.hardware.vendors import VENDORS, Library
from gpuyard.inputs.settings import load_settings
from gpuyard.ledger import store, team
from tests.support import nvml
from tests.support.mig import MigCard
from tests.support.team import ALICE, STRANGER
from tests.support.vendors import cards, module_of
from tests.web.ledgers import Books

LIBRARIES = f"usr/lib/{os.uname().machine}-linux-gnu"


class Report(list):
    def of(self, check):
        """A line for each finding."""
        found = (x for x in self if x["check"] == check)
        return "\n".join(f"{x['status']}: {x['message']} | {x['remedy']}" for x in found)

    def statuses(self):
        return {
            x: {each["status"] for each in self if each["check"] == x} for x in examination.CHECKS
        }


def report_of(findings):
    assert {each["check"] for each in findings} == set(examination.CHECKS)
    assert all(x["remedy"] for x in findings if x["status"] not in ("ok", "skipped"))
    return Report(findings)


def doctor(cli, *flags, status=1):
    document = json.loads(cli("doctor", "--format", "json", *flags, status=status).stdout)
    assert document["ok"] == (status == 0)
    return report_of(document["findings"])


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def on(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))

        yield on


@pytest.fixture
def short_path():
    """A socket's path has a limit, which pytest's own folders may pass."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


class FakeEngine:
    def __init__(self, listener):
        self.info = {"KernelVersion": os.uname().release, "ServerVersion": "26.1.5"}
        self.requests, self.hangs_at, self._kept = [], None, []
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def _serve(self, listener):
        with suppress(OSError):
            while client := listener.accept()[0]:
                self.requests.append(line := client.recv(4096).decode().partition(" HTTP")[0])
                if line == self.hangs_at:
                    self._kept.append(client)
                    continue
                with client:
                    # A new name each time, so that nothing is remembered of an earlier answer.
                    head = f"HTTP/1.0 200 OK\r\nServer: {len(self.requests)}\r\n\r\n"
                    client.sendall((head + json.dumps(self.info) * ("info" in line)).encode())

    def hang_up(self):
        for client in self._kept:
            client.close()


@pytest.fixture(autouse=True)
def engine(bare_cli, sysfs, short_path, listen, monkeypatch):
    """It also keeps every test from this machine's engines, specs and kubelet."""
    own = {"DOCKER_HOST": f"unix://{short_path}/engine", "GPUYARD_SYSROOT": str(sysfs.root)}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    bare_cli.env |= own
    monkeypatch.setattr(state, "SHARED_FOLDER", str(short_path / "shared"))
    (sysfs.root / "sys/bus/pci/devices").mkdir(parents=True)
    listener = listen(short_path / "engine")
    yield (fake := FakeEngine(listener))
    listener.shutdown(socket.SHUT_RDWR)
    fake.hang_up()


@pytest.fixture
def examine(monkeypatch):
    """In this process, on a simulated host, with the given settings."""

    def run(plugin_folder=None, **settings):
        with monkeypatch.context() as patch:
            for name, value in ({"simulate": "mixed"} | settings).items():
                patch.setenv(f"GPUYARD_{name.upper()}", str(value))
            return report_of(msgspec.to_builtins(examination.examine(load_settings, plugin_folder)))

    return run


def install_library(sysfs, name, version):
    sysfs.write(LIBRARIES, **{f"{name}.so.{version}": ""})
    (sysfs.root / LIBRARIES / f"{name}.so.1").unlink(missing_ok=True)
    sysfs.link(f"{LIBRARIES}/{name}.so.1", f"{LIBRARIES}/{name}.so.{version}")


def plug_in(sysfs, vendor, bus, driver=None):
    row = VENDORS[vendor]
    chain = ["pci0000:00", f"0000:{bus:02x}:00.0"]
    folder = sysfs.pci(chain, row.pci_vendor_id, row.pci_classes[-1][2:].ljust(4, "0"))
    if driver:
        sysfs.link(f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")


@pytest.fixture
def nvidia(vendor_host, sysfs):
    install_library(sysfs, "libcuda", "580.95.05")
    return vendor_host.install("nvidia", cards(2))


def tree(folder):
    """Without the stand-ins' own files."""
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*") if ".txt" not in path.name}


@pytest.mark.parametrize("vendor", VENDORS)
def test_each_vendors_host_passes_until_it_is_broken(vendor_host, sysfs, tmp_path, vendor):
    install_library(sysfs, "libcuda", "580.95.05")
    cli, given = vendor_host.install(vendor, cards(2)), cards(2)
    plug_in(sysfs, vendor, 0x1A, "its_own")
    before = tree(tmp_path)
    statuses = doctor(cli, status=0).statuses()
    assert tree(tmp_path) == before
    assert statuses.pop("limiter") == {"ok" if VENDORS[vendor].limiter else "skipped"}
    assert {x for x in statuses if statuses[x] != {"ok"}} == {"ledger", "cdi", "kubelet"}

    given[1].is_faulty = True
    vendor_host.install(vendor, given)
    plug_in(sysfs, vendor, 0x40)
    for node in module_of(vendor).nodes(given)[1][0]:
        Path(f"{sysfs.root}{node}").unlink()
    report = doctor(cli)
    assert report.of("health").startswith("problem: device 1: ")
    assert report.of("bus").startswith("problem: no kernel driver has 0000:40:00.0 |")
    assert ": missing" in report.of("nodes")

    if vendor == "amd":
        shutil.rmtree(sysfs.root / "sys/class/kfd")
    else:
        vendor_host.install(vendor, given, {"count": "!999"})
    statuses = doctor(cli).statuses()
    assert [statuses[x] for x in ("driver", "health", "nodes")] == [
        {"problem"},
        *[{"unchecked"}] * 2,
    ]


def test_cards_on_the_bus_whose_drivers_are_not_installed(bare_cli, sysfs):
    assert "problem: no vendor's driver lists a card" in doctor(bare_cli).of("driver")
    for at, vendor in enumerate(VENDORS):
        plug_in(sysfs, vendor, at)
    plug_in(sysfs, "nvidia", 0x20, "nouveau")
    plug_in(sysfs, "nvidia", 0x21, "vfio-pci")
    plug_in(sysfs, "nvidia", 0x22, "nvidia")
    report = doctor(bare_cli)
    for check in ("driver", "bus"):
        failed = {x["vendor"] for x in report if (x["check"], x["status"]) == (check, "problem")}
        assert failed == set(VENDORS)
    for part in (
        "Blacklist nouveau",
        "skipped: vfio-pci keeps 0000:21",
        "warning: the kernel's nv",
    ):
        assert part in report.of("bus")
    shutil.rmtree(sysfs.root / "sys/bus")
    assert doctor(bare_cli).of("bus").startswith("unchecked")


def test_a_half_upgraded_driver(nvidia, vendor_host, sysfs):
    install_library(sysfs, "libnvidia-nvvm", "535.104.05")
    vendor_host.install("nvidia", cards(2), {"1.celsius": 900})
    (node := sysfs.root / "dev/nvidia-uvm").unlink()
    node.mkdir()
    report = doctor(nvidia)
    assert "580.95.05, but libnvidia-nvvm.so.1 is 535.104.05" in report.of("driver")
    assert report.of("health").startswith("unchecked: device 1: the driver reports an impossible")
    assert report.of("nodes").startswith("problem: /dev/nvidia-uvm: a folder")
    sysfs.write("sys/module/nvidia", version="535.104.05")
    vendor_host.install("nvidia", cards(2), {"init": nvml.VERSION_MISMATCH})
    table = nvidia("doctor", status=1).stdout
    assert "the kernel module is 535.104.05; libcuda is 580.95.05" in table
    assert "Remedy: The kernel module and the libraries must be from one release" in table
    assert table.endswith("Not checked: 2.\n")


def test_a_hung_driver_costs_that_vendor_alone(nvidia, vendor_host, tmp_path):
    (tmp_path / "metax.txt.hang").touch()
    vendor_host.install("metax", cards(1, 0x50), {"count": "!hang"})
    nvidia.env["GPUYARD_DRIVER_TIMEOUT_SECONDS"] = "1"
    found = {x["vendor"]: x for x in doctor(nvidia) if x["check"] == "driver"}
    assert "timed out" in found["metax"]["message"]
    assert "reset the card" in found["metax"]["remedy"]
    assert set(found) == {"nvidia", "metax"}


def test_what_is_closed_to_a_user(member, vendor_host, sysfs, short_path, listen):
    vendor_host.install("amd", cards(1))
    root = shutil.copytree(sysfs.root, short_path / "root", symlinks=True)
    for path in (root / "dev/kfd", root / "dev/dri/renderD128", short_path / "engine"):
        os.chown(path, 0, 1)
        path.chmod(0o660)
    (root / "var/lib/kubelet/device-plugins").mkdir(0o700, parents=True)
    stranger, alice = member(STRANGER, groups=()), member(ALICE)
    for user in (stranger, alice):
        del user.env["GPUYARD_SIMULATE"]
        user.env |= {"GPUYARD_SYSROOT": str(root), "DOCKER_HOST": os.environ["DOCKER_HOST"]}
    stranger.env["GPUYARD_PARTITION_DEVICES"] = "all"
    report = doctor(stranger)
    assert "does not let you make partitions" in report.of("settings")
    assert "/dev/kfd, /dev/dri/renderD128: not open to you (mode 0660" in report.of("nodes")
    assert "usermod -aG" in report.of("nodes")
    assert "is not open to you | Ask to join" in report.of("engine")
    assert "problem: you cannot write to" in report.of("state")
    assert report.of("ledger").startswith("unchecked")
    # Her only failure is a check that could not be made.
    report = doctor(alice)
    assert [x["check"] for x in report if x["status"] not in ("ok", "skipped")] == ["kubelet"]
    assert report.of("kubelet").endswith("is not open to you | Run this with sudo.")


def test_bad_settings(examine, driver, engine):
    report = examine(keep_ended="many")
    assert report.of("settings").startswith("problem: GPUYARD_KEEP_ENDED")
    assert [x["status"] for x in report[1:]] == ["unchecked"] * 11
    assert engine.requests == []
    assert "dgx-h100" in examine(simulate="dgx-h10").of("settings")
    found = examine(scores="numma", polcy="spread", devices="x", partition_devices="0").of(
        "settings"
    )
    for part in ("problem: scores", "mean GPUYARD_POLICY?", "'0' names no card in MIG mode"):
        assert part in found
    assert "GPUYARD_DEVICES" not in found
    assert doctor(MigCard(driver).cli).of("settings").startswith("ok")


def test_a_limiter_that_does_not_load(examine, monkeypatch, tmp_path):
    folder = shutil.copytree(limiter.NATIVE_FOLDER, tmp_path / "an installation")
    monkeypatch.setattr(limiter, "NATIVE_FOLDER", str(folder))
    assert examine().statuses()["limiter"] == {"ok"}
    assert "which has ' ' in it" in examine(home=tmp_path / "a b").of("limiter")
    for library in folder.glob("*.so"):
        library.write_bytes(b"\0" * 4096)
    assert examine().of("limiter").count("does not load: ") == 2
    library.unlink()
    assert "is missing" in examine().of("limiter")


def test_a_disk_that_is_full_noexec_or_remote(examine, tmp_path, needs_root, monkeypatch):
    (folder := tmp_path / "state").mkdir()
    options = "size=64k,mode=700,noexec"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    try:
        monkeypatch.setattr(team, "_NETWORK_FILE_SYSTEMS", ("tmpfs",))
        report = examine()
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
    assert "mounted noexec" in report.of("limiter")
    assert f"warning: {folder} is on tmpfs" in report.of("state")
    assert "problem: the disk that holds" in report.of("state")


def test_the_shared_folders_permissions(examine, tmp_path, short_path):
    folder = Path(team.set_up(str(short_path / "shared"), None))
    assert "where those who share" in examine().of("state")
    real = {"home": folder, "simulate": ""}
    assert examine(**real).of("state").startswith(f"ok: {folder} is shared")
    (folder / "ledger/ledger.db").chmod(0o644)
    (folder / "users").chmod(0o777)
    (folder / f"users/{os.geteuid()}").mkdir(0o755)
    folder.chmod(0o777)
    found = examine(**real).of("state")
    for part in ("other members cannot write", "setgid", "sticky", "is open to others"):
        assert part in found
    team.set_up(str(folder), None)
    (folder / f"users/{os.geteuid()}").chmod(0o700)
    assert examine(**real).of("state").startswith("ok")
    (tmp_path / "file").touch()
    assert "is not a folder" in examine(home=tmp_path / "file/state").of("state")


def test_a_damaged_ledger_is_reported_and_left_as_it_is(examine, tmp_path, monkeypatch):
    def found():
        before = tree(tmp_path / "state")
        report = examine(simulate="dgx-h100")
        assert tree(tmp_path / "state") == before
        return report.of("ledger")

    # Booked with no keeper, which would write beside the doctor.
    with (books := Books()).table() as table:
        table.put(books.entry(os.geteuid(), "job", [0]))
    assert "is sound, with 1 entry" in found()
    (path,) = tmp_path.rglob("ledger.db")
    sound = path.read_bytes()
    monkeypatch.setattr(store, "_LOOK_SECONDS", 0)
    for statement, expected in {
        "BEGIN EXCLUSIVE": "unchecked: ",
        "PRAGMA user_version = 99": "Upgrade gpuyard",
        "INSERT INTO entries (id, entry) VALUES ('x', '{')": "is damaged",
    }.items():
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(statement)
            assert expected in found()
        path.write_bytes(sound)
    # The last page is the index, which reading every entry would not touch.
    for damaged in (b"garbage" * 999, sound[:-4096] + b"\xff" * 4096):
        path.write_bytes(damaged)
        assert "is damaged" in found()


def test_engines_that_are_down_hung_or_not_there(examine, engine, short_path, monkeypatch):
    assert examine().of("engine").startswith("ok: Docker 26.1.5 answers")
    assert engine.requests == ["GET /_ping", "GET /info"]
    assert "has none for these cards" in examine(device_access="runtime").of("engine")
    engine.hangs_at = "GET /info"
    with monkeypatch.context() as patch:
        patch.setattr(examination, "PATIENCE_SECONDS", 0.5)
        report = examine()
    assert all(report.of(x).startswith("unchecked: no answer came") for x in ("engine", "cdi"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{short_path}/none")
    assert examine().of("engine").startswith("problem: no container engine answers")

    for name, dialect in DIALECTS.items():
        own = msgspec.structs.replace(dialect, sockets=(f"{short_path}/{name}.sock",))
        monkeypatch.setitem(DIALECTS, name, own)
        monkeypatch.delenv(dialect.address_variable)
    monkeypatch.setenv("PATH", str(short_path))
    assert examine().of("engine").startswith("skipped")
    assert examine(engine="podman").of("engine").startswith("problem")
    (short_path / "podman").touch(0o755)
    assert "start podman.socket" in examine().of("engine")


def test_stale_duplicate_and_missing_cdi_specs(nvidia, vendor_host, sysfs, engine):
    nvidia.env["GPUYARD_DEVICE_ACCESS"] = "cdi"
    assert "does not take CDI devices" in doctor(nvidia).of("cdi")
    engine.info["CDISpecDirs"] = ["/etc/cdi", "/var/run/cdi"]
    assert "no spec has device 0, 1" in doctor(nvidia).of("cdi")
    spec = Path(nvidia("cdi", "generate").stdout.strip())
    assert doctor(nvidia, status=0).of("cdi").startswith(f"ok: {spec}")

    vendor_host.install("nvidia", cards(2), {"0.minor": 1, "1.minor": 0, "1.uuid": "GPU-new"})
    sysfs.write("etc/cdi", **{"old.json": spec.read_text(), "torn.yaml": "kind: ["})
    found = doctor(nvidia).of("cdi")
    for part in ("it misplaces GPU-aaaa0000", "second hides the first", "torn.yaml is no valid"):
        assert part in found
    assert "has GPU-aaaa0001-1111-2222-3333-444444444444, which this host" in found
    shutil.copy(spec, spec.with_name("nvidia.yaml"))
    (sysfs.root / LIBRARIES / "libcuda.so.580.95.05").unlink()
    report = doctor(nvidia)
    assert "libcuda.so.580.95.05, now gone" in report.of("cdi")
    assert "so engines use neither" in report.of("cdi")
    if not Finder("").find(Library(names=("libcuda.so.1",))):
        assert report.of("driver").startswith("problem: programs will find no libcuda.so.1")


def test_another_device_plugin(examine, short_path, listen):
    folder = short_path / "device-plugins"
    own = Cards(BUILTIN_HOSTS["mixed"](), 10).by_slot_id
    ours = {
        row.resources.count: [x for x in own if own[x].vendor == name]
        for name, row in VENDORS.items()
    }

    def found(registered):
        data = {"PodDeviceEntries": None, "RegisteredDevices": registered}
        (folder / "kubelet_internal_checkpoint").write_text(json.dumps({"Data": data}))
        return examine(str(folder)).of("kubelet")

    assert examine(str(folder)).of("kubelet").startswith("unchecked")
    theirs = ours | {"amd.com/gpu": ["0000:c1:00.0"]}
    listen(folder / "kubelet.sock")
    listen(folder / "nvidia-killed.sock").close()
    assert found(theirs).startswith("ok: no device plugin serves")
    listen(folder / "amd.com_gpu")
    assert "warning: another device plugin has amd.com/gpu" in found(theirs)
    for vendor in ("nvidia", "amd"):
        listen(folder / f"gpuyard-{vendor}.sock")
    first, second = found(theirs).splitlines()
    assert first.startswith("ok: no other device plugin has nvidia.com/gpu")
    assert second.startswith("problem: another device plugin has amd.com/gpu, with ids such as")
    listen(folder / "nvidia-gpu.sock")
    assert found(ours).startswith("warning: nvidia-gpu.sock serves too")
    assert found("of a later kubelet").startswith("unchecked")
