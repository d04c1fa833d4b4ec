"""The real cluster of tools/lab, with the chart installed on simulated hardware."""

import ctypes
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import httpx2
import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.access.host_files import HostFiles
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.hardware.snapshots import snapshot_document
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.devices import Device
from tests.support.cli import GPUYARD, Cli, eventually
from tests.support.engines import LAB
from tests.support.metrics import Scrape

_LAB = os.environ.get("GPUYARD_TEST_LAB")
# From before any test has changed it: the lab's registries read REGISTRY_ variables.
_OWN_ENV = dict(os.environ)
MARKS = (
    pytest.mark.e2e,
    pytest.mark.cluster,
    pytest.mark.timeout(300, func_only=True),
)
ROOT = Path(__file__).parents[2]
API_PORT = 6443
HOST_FILE, DRIVER_ROOT = "/var/lib/gpuyard/host.json", "/var/lib/gpuyard/root"
VALUES = {
    "image": {"repository": "localhost/gpuyard", "tag": "lab", "pullPolicy": "Never"},
    "scheduler": {"kubeSchedulerImage": "localhost/lab/kube-scheduler:latest", "replicas": 1},
    "agent": {"simulate": HOST_FILE, "driverRoot": DRIVER_ROOT},
    "config": {
        "split_count": 16,
        "evict_after_seconds": 3,
        "look_seconds": 1,
        "recovery_seconds": 3,
        "partition_devices": ["all"],
        "nodes": {"node2": {"split_count": 4}},
        "vendors": {"ascend": {"resource": "huawei.com/Ascend910"}},
    },
}


def two_small_cards():
    big = BUILTIN_HOSTS["dgx-h100"]()
    cards = tuple(replace(card, name="Tesla T4", memory_bytes=16 << 30) for card in big.devices[:2])
    ends = {card.id for card in cards} | {nic.name for nic in big.topology.nics}
    links = tuple(link for link in big.topology.links if {link.a, link.b} <= ends)
    return replace(big, devices=cards, topology=replace(big.topology, links=links))


def with_other_vendors(host):
    """Two cards of each vendor that it lacks."""
    cards = [
        Device(
            id=f"{vendor}-{at}",
            vendor=vendor,
            index=at,
            name=f"Model of {vendor}",
            memory_bytes=32 << 30,
            health="healthy",
            minor_number=at + 4,
            render_node=f"/dev/dri/renderD{at + 4}",
            board_number=at,
            selector=str(at),
        )
        for vendor in VENDORS
        if all(card.vendor != vendor for card in host.devices)
        for at in range(2)
    ]
    return replace(host, devices=(*host.devices, *cards))


# The first has two L40S, an L4 and two MI210, and then the other vendors' cards.
HOSTS = {"node1": with_other_vendors(BUILTIN_HOSTS["mixed"]()), "node2": two_small_cards()}


class Relay:
    """A port of this machine's loopback that leads to one in a lab host's network."""

    def __init__(self, network_path, port):
        self._listener, self._open = socket.create_server(("127.0.0.1", 0)), []
        self.port = self._listener.getsockname()[1]
        # Each of the next connections is cut once the server has sent it that many bytes.
        self.cuts_at_bytes = []
        threading.Thread(target=self._serve, args=(network_path, port), daemon=True).start()

    def _serve(self, network_path, port):
        with open(network_path) as network:  # It moves this thread alone.
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        while True:
            near, _ = self._listener.accept()
            with suppress(OSError):
                far = socket.create_connection(("127.0.0.1", port))
                self._open = [*(x for x in self._open if x.fileno() >= 0), near]
                most_bytes = self.cuts_at_bytes.pop(0) if self.cuts_at_bytes else sys.maxsize
                for ends in ((near, far, sys.maxsize), (far, near, most_bytes)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, left_bytes):
        with suppress(OSError), source:
            while left_bytes and (data := source.recv(min(1 << 16, left_bytes))):
                sink.sendall(data)
                left_bytes -= len(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for each in self._open:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Lab:
    """A lab's cluster, whatever is installed on it."""

    def __init__(self, folder):
        self.folder, self._started = Path(folder), []
        self.command, self._env = [LAB, "-d", self.folder], _OWN_ENV

    def lab(self, *arguments, check=True, **options):
        command = [*self.command, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, env=self._env, **options)
        assert not check or result.returncode == 0, result.stderr
        return result

    def start(self, host, *command, **options):
        words = [*self.command, "exec", host, *command]
        self._started.append(
            subprocess.Popen(words, start_new_session=True, env=self._env, **options)
        )
        return self._started[-1]

    def end(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def connect(self):
        path = self.folder / f"kube/run/api-{os.getpid()}.sock"
        proxy = "kubectl", "proxy", f"--unix-socket={path}", "--disable-filter"
        self.start("kube", *proxy, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(path.exists)
        transport = httpx2.HTTPTransport(uds=str(path))
        self.http = httpx2.Client(transport=transport, base_url="http://localhost", timeout=60)

    def kubeconfig(self, path, namespace=None, user=None, port=None):
        """By default for programs outside the lab, which reach the API server through a relay."""
        pki = self.folder / "kube/pki"
        admin = {"client-certificate": f"{pki}/admin.crt", "client-key": f"{pki}/admin.key"}
        cluster = {
            "server": f"https://127.0.0.1:{port or self.relay.port}",
            "certificate-authority": f"{pki}/ca.crt",
        }
        config = {
            "current-context": "lab",
            "contexts": [
                {"name": "lab", "context": {"cluster": "c", "user": "u", "namespace": namespace}}
            ],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": admin if user is None else user}],
        }
        path.write_text(json.dumps(config))
        return {"KUBECONFIG": str(path), "NO_PROXY": "*", "no_proxy": "*"}

    @property
    def network_path(self):
        """Of the host that has the API server."""
        return f"/proc/{(self.folder / 'kube/init.pid').read_text().split()[0]}/ns/net"

    @cached_property
    def relay(self):
        return Relay(self.network_path, API_PORT)

    def close(self):
        for process in self._started:
            self.end(process)

    def kubectl(self, *arguments, **options):
        return self.lab("exec", "kube", "kubectl", *arguments, **options)

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def patch(self, path, body, **options):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.http.patch(path, content=json.dumps(body), headers=headers, **options)


class Cluster(Lab):
    # The last is where the conformance tests run.
    namespace, name, host = "default", "kubernetes", "node2"
    # A test that changes the installation sets it, and the next one that needs it installs again.
    is_changed = False

    def bring_up(self):
        if not (self.folder / "node2/init.pid").exists():
            subprocess.run([ROOT / "tools/lab-cluster", self.folder], check=True, env=self._env)
        self.connect()
        for node, inventory in HOSTS.items():
            self.set_hardware(node, inventory)

    def on_node(self, node, path):
        return self.folder / node / path.lstrip("/")

    def set_hardware(self, node, inventory):
        files = HostFiles(inventory, None, VENDORS)
        devices = (x for card in inventory.devices for x in (card.partitions or [card]))
        for name in (name for device in devices for name in files.node_names(device)):
            path = self.on_node(node, DRIVER_ROOT + name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                os.mknod(path, stat.S_IFCHR | 0o660, os.makedev(1, 3))
        path = self.on_node(node, HOST_FILE)
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".new").write_bytes(msgspec.json.encode(snapshot_document(inventory)))
        path.with_suffix(".new").replace(path)

    @contextmanager
    def in_mig_mode(self):
        """The first card of node2 as an empty H100. Gives a function that lists its instances."""
        usual, (card, _) = HOSTS["node2"], BUILTIN_HOSTS["h100-mig-empty"]().devices

        def instances():
            found = self.on_node("node2", "/var/lib/gpuyard").glob("*/*/ledger/instances.json")
            places = (
                x["instance"]["place"] for path in found for x in json.loads(path.read_text())
            )
            return sorted((each["profile"], each["start"]) for each in places)

        self.set_hardware("node2", replace(usual, devices=(card, usual.devices[1])))
        try:
            yield instances
        finally:
            self.set_hardware("node2", usual)

    def helm(self, *arguments, **options):
        return self.lab("exec", "kube", "helm", "-n", "kube-system", *arguments, **options)

    def upgrade(self, values, chart=ROOT / "deploy/chart"):
        self.is_changed = True
        flags = "--install", "--wait", "--timeout", "120s", "-f", "-"
        self.helm("upgrade", "gpuyard", chart, *flags, input=json.dumps(values))

    def install(self, **config):
        self.upgrade(VALUES | {"config": VALUES["config"] | config})
        if config.get("mode") != "dra":
            self.until_served()
        self.is_changed = False

    def uninstall(self):
        self.is_changed = True
        self.helm("uninstall", "gpuyard", "--ignore-not-found", "--wait")

    def until_served(self, nodes=HOSTS):
        def is_served(node):
            found = self.get(f"/api/v1/nodes/{node}")
            offered = found["status"]["allocatable"].get("nvidia.com/gpu", "0") != "0"
            devices = found["metadata"]["annotations"].get("gpuyard.io/devices", "paused")
            return offered and "paused" not in devices

        eventually(lambda: all(map(is_served, nodes)), 90)

    def path(self, kind="pods", name=""):
        groups = {
            "deployments": "apis/apps/v1",
            "jobs": "apis/batch/v1",
            "resourceclaims": "apis/resource.k8s.io/v1",
        }
        group = groups.get(kind, "api/v1")
        return f"/{group}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    def post(self, found, **options):
        return self.http.post(self.path(found["kind"].lower() + "s"), json=found, **options)

    def create(self, *objects):
        for each in objects:
            response = self.post(each)
            assert response.is_success, response.text

    def delete(self, name, kind="pods"):
        self.http.delete(self.path(kind, name)).raise_for_status()

    def pods(self, **query):
        return self.get(self.path(), **query)["items"]

    def pod(self, name):
        return self.get(self.path("pods", name))

    def running(self, name, seconds=60):
        def check():
            found = self.pod(name)
            assert found["status"]["phase"] != "Failed", found["status"]
            return found["status"]["phase"] == "Running" and found

        return eventually(check, seconds)

    def events(self, reason, name=None, namespace=None):
        selector = f"reason={reason}" + (f",involvedObject.name={name}" if name else "")
        path = f"/api/v1/namespaces/{namespace or self.namespace}/events"
        return [each["message"] for each in self.get(path, fieldSelector=selector)["items"]]

    def why_pending(self, name, words):
        return eventually(lambda: [x for x in self.events("FailedScheduling", name) if words in x])[
            -1
        ]

    def log(self, name, container="main"):
        return self.http.get(f"{self.path('pods', name)}/log", params={"container": container}).text

    def seen_by(self, name, container="main"):
        text = eventually(lambda: "shown" in (found := self.log(name, container)) and found)
        return Seen(text)

    def published(self, node, key):
        given = self.get(f"/api/v1/nodes/{node}")["metadata"]["annotations"]
        return json.loads(given.get(f"gpuyard.io/{key}", "{}"))

    def node(self, name):
        return self.get(f"/api/v1/nodes/{name}")

    def holders(self, node):
        return self.published(node, "holders").get("holders", {})

    def own_pod(self, component, node=None):
        selector = f"app.kubernetes.io/component={component}"
        found = self.get("/api/v1/namespaces/kube-system/pods", labelSelector=selector)["items"]
        return next(each for each in found if node in (None, each["spec"]["nodeName"]))

    def scrape(self, own):
        port = own["metadata"]["annotations"]["prometheus.io/port"]
        address = f"http://{own['status']['podIP']}:{port}/metrics"
        fetch = "curl", "--silent", "--fail", "--noproxy", "*", address
        return Scrape(self.lab("exec", own["spec"]["nodeName"], *fetch).stdout)

    def signal(self, found, container, name):
        (status,) = (
            each for each in found["status"]["containerStatuses"] if each["name"] == container
        )
        task = status["containerID"].partition("//")[2]
        self.lab(
            "exec",
            found["spec"]["nodeName"],
            "ctr",
            "-n",
            "k8s.io",
            "tasks",
            "kill",
            "-s",
            name,
            task,
        )

    def local(self, node):
        """gpuyard's command line on a node."""
        variables = "GPUYARD_HOME=/var/lib/gpuyard", f"GPUYARD_SIMULATE={HOST_FILE}"
        return Cli(ROOT, self._env, [*self.command, "exec", node, "env", *variables, GPUYARD])

    def running_containers(self):
        statuses = (each["status"] for each in self.pods())
        every = (
            c
            for x in statuses
            for c in (*x.get("initContainerStatuses", ()), *x["containerStatuses"])
        )
        return [each["name"] for each in every if "running" in each["state"]]

    def on_host(self, *command):
        return self.lab("exec", self.host, *command).stdout

    def leftovers(self):
        kinds = "pods", "services", "configmaps", "secrets", "resourceclaims"
        found = (self.get(self.path(kind), labelSelector="gpuyard.io/workload") for kind in kinds)
        return [each["metadata"]["name"] for listed in found for each in listed["items"]]

    def enter(self, namespace):
        self.namespace = namespace
        self.http.post("/api/v1/namespaces", json={"metadata": {"name": namespace}})
        eventually(lambda: self.http.get(self.path("serviceaccounts", "default")).is_success)

    def clear(self):
        def is_idle():
            self.http.delete(self.path(), params={"gracePeriodSeconds": 1})
            return not (self.pods() or any(map(self.holders, HOSTS)))

        for kind in ("deployments", "jobs"):
            self.http.delete(self.path(kind), params={"propagationPolicy": "Background"})
        eventually(is_idle, 120)

    def assert_grants_hold(self):
        """Each container that ran saw its own grant and no more, and no card is overbooked."""
        memory, compute, units = Counter(), Counter(), {}
        running = [each for each in self.pods() if each["status"]["phase"] == "Running"]
        for found in running:
            node, name = found["spec"]["nodeName"], found["metadata"]["name"]
            cards = {card.id: card for card in HOSTS[node].devices}
            for container, devices in grant_of(found).items():
                seen = self.seen_by(name, container)
                assert seen.memory_bytes == {
                    key: each["memory_bytes"] for key, each in devices.items()
                }
                assert seen.minors == {cards[key].minor_number for key in devices}
                shares = {key: each for key, each in devices.items() if not each.get("whole")}
                assert seen.limits == {
                    key: (
                        each["memory_bytes"],
                        each.get("compute_percent", 0) * (cards[key].vendor == "nvidia"),
                    )
                    for key, each in shares.items()
                }
                if any(each["name"] == container for each in found["spec"]["containers"]):
                    for key, each in devices.items():
                        memory[node, key] += each["memory_bytes"] / cards[key].memory_bytes
                        compute[node, key] += each.get("compute_percent", 0)
                    for key, own in seen.units.items():
                        assert not own & units.setdefault(key, set())
                        units[key] |= own
        assert max(memory.values()) <= 1
        assert max(compute.values()) <= 100
        return running


def grant_of(found):
    return json.loads(found["metadata"]["annotations"]["gpuyard.io/grant"])["containers"]


class Seen:
    """What `SHOW` printed."""

    def __init__(self, text):
        self.env = dict(re.findall(r"(?m)^([A-Z_]+)=(.*)", text))
        self.ids = list(filter(None, self.env.get("GPUYARD_DEVICES", "").split(",")))
        sizes = self.env.get("GPUYARD_MEMORY_BYTES", "").split(",")
        self.memory_bytes = {key: int(size) for key, size in zip(self.ids, sizes, strict=False)}
        self.limits = {
            key: (int(memory), int(compute))
            for key, memory, compute in re.findall(
                r"device \w+ (\S+) \S+ memory=(\d+) compute=(\d+)", text
            )
        }
        self.minors = {int(each) for each in re.findall(r"(?m)^/dev/\D+(\d+)$", text)}
        self.units = {
            self.ids[int(at)]: {
                unit
                for first, last in re.findall(r"(\d+)-?(\d*)", ranges)
                for unit in range(int(first), int(last or first) + 1)
            }
            for at, ranges in re.findall(r"(\d+):([\d,-]+)", self.env.get("HSA_CU_MASK", ""))
        }


@pytest.fixture(scope="session")
def installed():
    if not _LAB:
        pytest.skip("GPUYARD_TEST_LAB names no lab; run `make e2e`")
    cluster = Cluster(f"{_LAB}/kube")
    try:
        cluster.bring_up()
        cluster.install()
        yield cluster
    finally:
        cluster.close()
