"""The driver inside a container, with NVIDIA's real libcuda and glibc's real loader."""

import json
import re
import shutil

import pytest

from tests.support import nvml
from tests.support.driver_image import (
    TRIPLE_FOLDER,
    build_root,
    files_of,
    install_real_libcuda,
    real_libcuda,
)
from tests.support.engines import IMAGE, OPENABLE

HOST_VERSION = "580.95.05"
COMPAT = "/usr/local/cuda/compat"
LOOK = "sh", "-c", "/sbin/ldconfig -p | grep -e libcuda -e libown; probe libcuda.so.1 libown.so.1"


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    real_libcuda()
    build_root(root := tmp_path_factory.mktemp("image"))
    return root


@pytest.fixture
def make_image(engine, image_root):
    def make(name, extra=None):
        busybox = engine.busybox()
        files = files_of(image_root) | {"bin/sh": busybox, "bin/grep": busybox} | (extra or {})
        return engine.make_image(f"localhost/{name}", files, "ENV PATH=/bin")

    return make


@pytest.fixture
def gke(nvidia, sysfs):
    """The driver is only in GKE's folder."""
    shutil.rmtree(sysfs.root / TRIPLE_FOLDER[1:])
    install_real_libcuda(sysfs.root, "/home/kubernetes/bin/nvidia/lib64", HOST_VERSION)


def assert_driver_is_found(output):
    listed = re.findall(r"(\S+) \(libc6,x86-64.*\) => (\S+)", output)
    assert listed == [
        ("libown.so.1", "/opt/own/libown.so.1"),
        ("libcuda.so.1", f"{TRIPLE_FOLDER}/libcuda.so.1"),
        ("libcuda.so", f"{TRIPLE_FOLDER}/libcuda.so"),
    ]
    # The version comes from a call into the real library.
    assert re.search(rf"^{TRIPLE_FOLDER}/libcuda.so.1 1\d\d\d0\n/opt/own/", output, re.MULTILINE)


def test_the_loaders_cache_has_the_driver_and_the_images_own_entries(cli, engine, gke, make_image):
    run = "run", "--rm", "--image", make_image("stock")
    for flags in ((), ("--user", "1000"), ("--read-only", "--user", "1000", "--cap-drop", "ALL")):
        assert_driver_is_found(cli(*run, *flags, *LOOK).stdout)
    # As installing a package does. It must neither fail nor warn, and the driver stays listed.
    again = cli(*run, "sh", "-c", "/sbin/ldconfig 2>&1 && /sbin/ldconfig -p | grep libcuda")
    assert again.stdout.split()[0] == "libcuda.so.1"
    assert "libcuda" not in cli(*run, "--gpus", "0", "/sbin/ldconfig", "-p").stdout
    assert engine.leftovers() == []


def test_a_mounted_etc_is_not_written_to(cli, nvidia, sysfs, tmp_path):
    sysfs.write("etc/OpenCL/vendors", **{"nvidia.icd": "the host's"})
    (etc := tmp_path / "etc").mkdir()
    cli("run", "--rm", "--image", IMAGE, "-v", f"{etc}:/etc", "true")
    assert not {"ld.so.cache", "OpenCL"} & {path.name for path in etc.iterdir()}


@pytest.mark.only_on("docker26", "podman")
def test_a_generated_cdi_spec_updates_the_cache_without_gpuyard(cli, engine, gke, make_image):
    folder = engine.folder / engine.host / "run/cdi"
    cli("cdi", "generate", "--output", folder)
    try:
        run = "run", "--rm", "--device", "nvidia.com/gpu=1", "--read-only", "--user", "1000"
        assert_driver_is_found(engine(*run, make_image("stock"), *LOOK))
    finally:
        for path in folder.glob("gpuyard-*"):
            path.unlink()


@pytest.mark.only_on("docker26")
def test_an_images_newer_libcuda_is_used_where_it_works(cli, driver, nvidia, make_image):
    library = real_libcuda()
    name = f"{COMPAT[1:]}/{library.name}"
    files = dict.fromkeys((name, f"{COMPAT[1:]}/libcuda.so.1"), library.read_bytes())
    run = "run", "--rm", "--image", make_image("newer", files)
    script = "probe libcuda.so.1; /sbin/ldconfig 2>/dev/null; probe libcuda.so.1"
    assert cli(*run, "sh", "-c", script).stdout.split()[::2] == [f"{COMPAT}/libcuda.so.1"] * 2
    # CUDA would fail with error 804.
    driver([nvml.card(0, minor=2) | {"name": "NVIDIA GeForce RTX 4090"}])
    assert COMPAT not in cli(*run, "/sbin/ldconfig", "-p").stdout


@pytest.fixture
def wsl(engine, cli, driver, sysfs, mknod):
    del cli.env["GPUYARD_SIMULATE"]
    cards = [nvml.card(index) for index in range(2)]
    driver([{key: value for key, value in card.items() if key != "minor"} for card in cards])
    mknod("dxg", OPENABLE)
    sysfs.write("usr/lib/wsl/lib", **dict.fromkeys(("libcuda.so.1", "libdxcore.so"), "shim"))
    sysfs.write("usr/lib/wsl/lib", **{"nvidia-smi": "smi"})
    sysfs.write("usr/lib/wsl/drivers/nv.inf_1", **{"libcuda.so.1.1": "store"})
    return cards


def test_wsl2_gives_its_one_node_and_its_driver(cli, wsl):
    files = f"{TRIPLE_FOLDER}/libdxcore.so /usr/bin/nvidia-smi /usr/lib/wsl/drivers/*/libcuda*"
    script = f"true > /dev/dxg && echo $GPUYARD_DEVICES $(cat {files})"
    seen = cli("run", "--rm", "--image", IMAGE, "--device", "1", "sh", "-c", script).stdout
    assert seen.split() == [wsl[1]["uuid"], "shim", "smi", "store"]


@pytest.mark.only_on("docker26", "podman")
def test_wsl2_uses_the_toolkits_spec_whose_one_device_is_all(cli, engine, sysfs, wsl):
    node = {"path": "/dev/dxg", "hostPath": f"{sysfs.root}/dev/dxg"}
    entry = {"name": "all", "containerEdits": {"deviceNodes": [node], "env": ["BY=spec"]}}
    (folder := engine.folder / engine.host / "run/cdi").mkdir(exist_ok=True)
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [entry]}
    (path := folder / "nvidia.json").write_text(json.dumps(spec))
    cli.env["GPUYARD_CDI_FOLDERS"] = str(folder)
    try:
        script = "true > /dev/dxg && echo $BY $CUDA_VISIBLE_DEVICES"
        run = "run", "--rm", "--image", IMAGE
        assert cli(*run, "--gpus", "2", "sh", "-c", script).stdout.startswith("spec ")
        # The node opens both cards, so the variable has to name the second.
        assert cli(*run, "--device", "1", "sh", "-c", script).stdout == "spec 1\n"
    finally:
        path.unlink()
