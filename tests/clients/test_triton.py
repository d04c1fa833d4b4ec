"""Triton finds NVIDIA's real libcuda in a container whose image knows nothing of it."""

import json
import os
import stat

import pytest

from tests.clients.cards import NVIDIA_CARDS, PROGRAMS
from tests.support.driver_image import REAL_DRIVER, TRIPLE_FOLDER, install_real_libcuda
from tests.support.engines import LAB_TOOLS

IMAGE = "localhost/stock-python"


@pytest.mark.xdist_group("docker26")
def test_it_finds_the_hosts_driver_through_the_loaders_cache(docker, driver, sysfs, clients):
    assert REAL_DRIVER.is_dir(), "the lab has NVIDIA's library only on x86-64"
    cli = driver(NVIDIA_CARDS)
    install_real_libcuda(sysfs.root, TRIPLE_FOLDER, "580.95.05")
    (sysfs.root / "dev").mkdir()
    for name, number in {
        "nvidia2": (195, 2),
        "nvidiactl": (195, 255),
        "nvidia-uvm": (510, 0),
    }.items():
        os.mknod(sysfs.root / "dev" / name, stat.S_IFCHR | 0o666, os.makedev(*number))
    # As in a stock image, ldconfig has run while there was no driver.
    docker("load", "-q", "-i", f"{LAB_TOOLS}/images/python.tar")
    script = "mkdir -p /sbin; cp /host/ldconfig /sbin; touch /etc/ld.so.conf; /sbin/ldconfig"
    building = "--name", "building", "-v", "/sbin/ldconfig:/host/ldconfig:ro"
    docker("run", *building, "localhost/lab/python:3.11", "sh", "-ec", script)
    docker("commit", "building", IMAGE)

    mounts = "-v", f"{clients}/triton:/triton:ro", "-v", f"{PROGRAMS}:/programs:ro"
    program = "-e", "PYTHONPATH=/triton", "/usr/local/bin/python", "/programs/triton_driver.py"
    found = json.loads(
        cli("run", "--rm", "--device", 0, "--image", IMAGE, *mounts, *program).stdout
    )
    assert (found["folder"], found["name"]) == (TRIPLE_FOLDER, "libcuda.so.1")
    assert found["version"] >= 12000
