"""An agent that reads a stand-in driver and not a simulated host, as Chromium shows it."""

import os
import re
import shutil
import stat

import pytest
from playwright.sync_api import expect

from tests.support import nvml
from tests.support.cli import eventually
from tests.support.driver_image import install_real_libcuda
from tests.support.kube import API_PORT, DRIVER_ROOT, HOSTS, VALUES, grant_of
from tests.support.pods import STAY, container, pod
from tests.web.browser import card, open_island, row, texts

NODE, VERSION = "node2", "580.95.05"
# The agent renews a Node's figures once a minute, and calls nothing idle before that.
RENEWAL_MS = 150_000
OPEN_DRIVER = f"exec 3< /dev/nvidiactl; {STAY}"


@pytest.fixture
def set_readings(kube):
    """Put a driver on the node, as the GPU Operator's container does, and have the agent use it."""
    root, state = kube.on_node(NODE, DRIVER_ROOT), f"{DRIVER_ROOT}/nvml.txt"

    def write(readings):
        cards = [
            nvml.card(at, 16384, name=each.name, uuid=each.id, **readings.get(each.id, {}))
            for at, each in enumerate(HOSTS[NODE].devices)
        ]
        nvml.write_state(kube.on_node(NODE, state), cards, driver=VERSION)

    write({})
    install_real_libcuda(root, "/usr/lib64", VERSION)
    library = nvml.build(root / "usr/lib64", state_path=f"/host{state}") / "libnvidia-ml.so.1"
    library.symlink_to(library.rename(library.with_suffix(f".{VERSION}")).name)
    shared_nodes = root / "dev/nvidiactl", root / "dev/nvidia-uvm"
    for path in shared_nodes:
        os.mknod(path, stat.S_IFCHR | 0o660, os.makedev(1, 3))
    (root / "proc").symlink_to("/proc")
    try:
        # Its ledger would otherwise stay beside the simulated one, which alone later agents clear.
        agent = {"driverRoot": DRIVER_ROOT, "stateFolder": f"{DRIVER_ROOT}/state"}
        kube.upgrade(VALUES | {"agent": agent})
        eventually(lambda: not kube.published(NODE, "devices").get("simulated"))
        kube.until_served([NODE])
        yield write
    finally:
        for path in (root / "proc", *shared_nodes):
            path.unlink()
        shutil.rmtree(root / "usr")


def device_and_pid(kube, name):
    """The pid is the node's, as a driver gives it."""
    found = kube.running(name)
    container_id = found["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
    tasks = kube.lab("exec", NODE, "ctr", "-n", "k8s.io", "tasks", "list").stdout
    (device_id,) = grant_of(found)["main"]
    return device_id, int(re.search(rf"{container_id}\s+(\d+)", tasks)[1])


def test_the_page_has_what_the_driver_says_of_each_pod(cli, kube, set_readings, tmp_path):
    limited = {"activeDeadlineSeconds": 3600, "restartPolicy": "Never"}
    kube.create(
        pod("trains", container(script=OPEN_DRIVER, gpu=1), spec=limited),
        pod("forgotten", container(script=OPEN_DRIVER, gpu=1, mem=8192)),
    )
    (busy_id, busy_pid), (idle_id, idle_pid) = (
        device_and_pid(kube, name) for name in ("trains", "forgotten")
    )
    busy = {"used_mib": 12288, "utilization": 80, "compute": nvml.processes((busy_pid, 12288))}
    idle = {"used_mib": 2048, "compute": nvml.processes((idle_pid, 2048))}
    set_readings({busy_id: busy, idle_id: idle})
    kube.create(pod("next", gpu=1))
    labels = {each.id: f"{NODE}:{each.index}" for each in HOSTS[NODE].devices}

    cli.env |= kube.kubeconfig(tmp_path / "in-the-lab", kube.namespace, port=API_PORT)
    with open_island(tmp_path, kube.network_path) as island, island.visits(cli) as visit:
        page = visit("--on", "kubernetes")
        busy_card, idle_card = card(page, labels[busy_id]), card(page, labels[idle_id])
        expect(page.locator(".card.idle")).to_contain_text("forgotten", timeout=RENEWAL_MS)
        for shown, figures in (
            (busy_card, ["12 GiB", "3.5 GiB", "0 GiB", "0 GiB"]),
            (idle_card, ["2 GiB", "6 GiB", "0 GiB", "7.5 GiB"]),
        ):
            expect(shown.locator(".figures dd")).to_have_text(figures, timeout=RENEWAL_MS)
        assert texts(row(page, labels[busy_id]).locator(".bar.running, .bar.firm")) == [
            f"{kube.namespace} trains",
            f"{kube.namespace} next",
        ]

        set_readings({busy_id: busy, idle_id: idle | {"utilization": 50}})
        expect(page.locator(".card.idle")).to_have_count(0)

    def ended():
        jobs = cli.json("report", "--on", "kubernetes", "--jobs")["jobs"]
        found = (x for x in jobs if x["name"] == f"{kube.namespace}/trains" and x["ended_at"])
        return next((x for x in found if x["peak_memory_bytes"]), None)

    cli.env |= kube.kubeconfig(tmp_path / "outside", kube.namespace)
    set_readings({})
    kube.delete("trains")
    assert eventually(ended)["peak_memory_bytes"] == 12 << 30
