"""Device nodes, driver files, groups, CDI and the vendor's runtime, on nodes made by mknod."""

import json
import os
import shutil
from pathlib import Path

import pytest

from gpuyard.hardware.vendors import VENDORS
from gpuyard.system.sysfs import read_text
from tests.support import captures, nvml, vendors
from tests.support.cli import eventually
from tests.support.driver_image import TRIPLE_FOLDER
from tests.support.engines import IMAGE, OPENABLE

RUN = "run", "--rm", "--image", IMAGE
# Its own node opens. The neighbour's is absent, and denied if the container makes it.
OWN_AND_NEIGHBOUR = """
ls /dev/nvidia[0-9]*
true > /dev/nvidia2 && echo opened
mknod /dev/stolen c 195 3 && (true < /dev/stolen) 2>&1 | grep -o 'not permitted'
"""


def own_and_neighbour(cli, *flags):
    script = "sh", "-c", OWN_AND_NEIGHBOUR
    return cli(*RUN, "--device", "0", "--cap-add", "MKNOD", *flags, *script).stdout


def host_config(cli, *flags):
    (request,) = cli.json("run", "--dry-run", "--image", IMAGE, *flags)["containers"].values()
    return request["HostConfig"]


def test_it_opens_its_own_node_and_is_denied_its_neighbours(cli, nvidia):
    assert own_and_neighbour(cli) == "/dev/nvidia2\nopened\nnot permitted\n"
    script = f"echo $CUDA_VISIBLE_DEVICES; cat {TRIPLE_FOLDER}/libcuda.so.1; ls /dev/nvidia[-c]*"
    assert cli(*RUN, "--device", "0", "sh", "-c", script).stdout.split() == [
        "0",
        "right",
        "/dev/nvidia-uvm",
        "/dev/nvidiactl",
    ]


def test_cards_are_numbered_as_the_container_can_open_them(cli, nvidia):
    def seen(*flags):
        script = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $OLLAMA_VULKAN"
        return cli(*RUN, "--gpus", "2", "--device", "2,3", *flags, "sh", "-c", script).stdout

    assert seen("-e", "CUDA_DEVICE_ORDER=FASTEST_FIRST") == "0,1 PCI_BUS_ID\n"
    assert seen("--privileged") == "2,3 PCI_BUS_ID 0\n"
    cli.env["GPUYARD_DEVICE_VARIABLES"] = "uuids"
    assert seen() == f"{nvidia[2]['uuid']},{nvidia[3]['uuid']} PCI_BUS_ID\n"


def test_the_callers_list_of_cards_narrows_a_containers_choice(cli, nvidia):
    cli.env["CUDA_VISIBLE_DEVICES"] = "3"
    script = "echo $CUDA_VISIBLE_DEVICES /dev/nvidia?"
    assert cli(*RUN, "sh", "-c", script).stdout == "0 /dev/nvidia1\n"


def test_access_survives_the_cgroup_being_written_again(cli, engine, nvidia):
    """The lab has no systemd. An update makes the runtime reapply only what was declared."""
    cli("run", "-d", "--name", "w", "--image", IMAGE, "--device", "0", "sleep", "600")
    engine("update", "--cpu-shares", "512", *engine.containers())
    cli("exec", "w", "sh", "-c", "true > /dev/nvidia2")


def test_all_is_not_privileged(cli, nvidia):
    script = "ls /dev/nvidia[0-9]* | wc -l; ! mount -t tmpfs x /root && ! ls /dev/kmsg"
    assert cli(*RUN, "--gpus", "all", "sh", "-c", script).stdout.strip() == "4"


def test_a_missing_node_stops_the_launch(cli, engine, sysfs, nvidia):
    (sysfs.root / "dev/nvidia2").unlink()
    assert "dev/nvidia2, which does not exist" in cli(*RUN, "--device", "0", status=125).stderr
    assert (cli.json("ps", "--all"), engine.leftovers()) == ([], [])


def test_a_simulated_host_gives_only_the_nodes_under_the_sysroot(cli, engine, sysfs, mknod):
    assert "Devices" not in host_config(cli, "--gpus", "all")
    mknod("nvidia1", OPENABLE)
    cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    assert cli(*RUN, "--gpus", "all", "sh", "-c", "ls /dev/nvidia*").stdout == "/dev/nvidia1\n"


def test_a_mig_instance_gets_its_card_and_its_two_capabilities(
    engine, cli, driver, sysfs, mknod, data
):
    del cli.env["GPUYARD_SIMULATE"]
    driver([captures.h100_with_mig(data, "idle")[0] | {"minor": 3}])
    instance = cli.json("devices")["devices"][0]["partitions"][1]
    folder = f"proc/driver/nvidia/capabilities/gpu3/mig/gi{instance['gpu_instance_id']}"
    sysfs.write(folder, access="DeviceFileMinor: 66\nDeviceFileMode: 292")
    sysfs.write(f"{folder}/ci{instance['compute_instance_id']}", access="DeviceFileMinor: 67")
    for name in ("nvidia3", *(f"nvidia-caps/nvidia-cap{minor}" for minor in (66, 67, 75))):
        mknod(name, OPENABLE)
    script = "echo $CUDA_VISIBLE_DEVICES /dev/nvidia[0-9] $(ls /dev/nvidia-caps)"
    seen = cli(*RUN, "--device", instance["id"], "sh", "-c", script).stdout.split()
    assert seen == [instance["id"], "/dev/nvidia3", "nvidia-cap66", "nvidia-cap67"]


def test_an_unprivileged_user_opens_amd_nodes_of_a_group_that_it_lacks(cli, engine, sysfs, mknod):
    cli.env |= {"GPUYARD_SIMULATE": "mi300x-cpx", "GPUYARD_SYSROOT": str(sysfs.root)}
    for name in ("kfd", "dri/renderD140", "dri/renderD141", "dri/renderD142", "dri/card13"):
        mknod(name, (1, 3), 0o660, 106)
    sysfs.write("sys/class/drm/renderD140/device/drm/card13", dev="226:13")
    script = "true <> /dev/kfd <> /dev/dri/renderD140 && echo $(ls /dev/dri) $ROCR_VISIBLE_DEVICES"
    flags = "--user", "1000", "--gpus", "2", "--device", "20,21"
    # Ordinals count the devices that can be opened, so 12 and 13 become 0 and 1.
    assert cli(*RUN, *flags, "sh", "-c", script).stdout == "card13 renderD140 renderD141 0,1\n"


@pytest.mark.only_on("docker26", "podman")
def test_each_vendors_container_has_the_hosts_nodes_and_its_own_numbers(
    cli, engine, vendor_host, sysfs, mknod
):
    del cli.env["GPUYARD_SIMULATE"]
    for vendor, row in VENDORS.items():
        shutil.rmtree(sysfs.root)
        # A T-Head card is found by its node's minor number. These are all memory devices.
        minors = (3, 5, 7, 8, 9, 11) if vendor == "thead" else ()
        keys = {f"{at}.minor": minor for at, minor in enumerate(minors)}
        vendor_host.install(vendor, given := vendors.cards(6), keys)
        shared, own = vendors.module_of(vendor).nodes(given)
        every = {*shared, *(node for each in own for node in each)}
        numbers = {own[at][0]: (1, minor) for at, minor in enumerate(minors)}
        for node in every:
            (sysfs.root / node.lstrip("/")).unlink()
            mknod(node.removeprefix("/dev/"), numbers.get(node, OPENABLE))
        found = [each for each in cli.json("devices")["devices"] if each["vendor"] == vendor]
        named = ",".join(each["id"] for each in found[4:])
        script = f"echo ${row.selector_variable}; for x; do [ -c $x ] && : > $x && echo $x; done; :"
        flags = "--no-wait", "--gpus", "2", "--device", named
        selector, *opened = cli(*RUN, *flags, "sh", "-c", script, "sh", *every).stdout.split()
        assert selector in ("0,1", named), vendor
        assert set(opened) == {*shared, *own[4], *own[5]}, vendor


@pytest.mark.only_on("docker26", "podman")
def test_generated_cdi_specs_work_in_the_engine_and_are_then_used(cli, engine, nvidia):
    folder = engine.folder / engine.host / "run/cdi"
    cli.env["GPUYARD_CDI_FOLDERS"] = str(folder)
    path = cli("cdi", "generate", "--output", folder).stdout.strip()
    try:
        listing = "sh", "-c", "ls /dev/nvidia[0-9]*; cat /usr/lib64/libcuda.so.1"
        by_hand = engine("run", "--rm", "--device", "nvidia.com/gpu=1", IMAGE, *listing)
        assert by_hand == "/dev/nvidia3\nright\n"
        config = host_config(cli, "--device", "0")
        assert f"nvidia.com/gpu={nvidia[0]['uuid']}" in json.dumps(config)
        assert "/dev/nvidia" not in json.dumps(config)
        assert own_and_neighbour(cli) == "/dev/nvidia2\nopened\nnot permitted\n"
    finally:
        os.unlink(path)


@pytest.mark.only_on("docker20")
def test_an_engine_without_cdi_gets_our_own_edits(cli, nvidia):
    cli("cdi", "generate")
    assert len(host_config(cli)["Devices"]) == 3
    cli.env["GPUYARD_DEVICE_ACCESS"] = "cdi"
    assert "device_access is cdi" in cli(*RUN, status=125).stderr


@pytest.mark.only_on("docker26", "docker20")
def test_the_vendors_runtime_is_told_the_grant_whatever_the_image_asks(
    cli, engine, nvidia, tmp_path
):
    """The runtime stands in for NVIDIA's, which needs a GPU. It notes what it is asked for."""
    runtime, asked = tmp_path / "runtime", tmp_path / "asked"
    runtime.write_text(
        '#!/bin/sh\nfor word; do [ "$last" = --bundle ] && '
        f"grep -o 'NVIDIA_VISIBLE_DEVICES=[^\"]*' $word/config.json >> {asked}; last=$word; done\n"
        'exec runc "$@"\n'
    )
    runtime.chmod(0o755)
    settings = engine.folder / "docker/daemon.json"
    before = settings.read_text()
    image = engine.derive_image("localhost/greedy", "ENV NVIDIA_VISIBLE_DEVICES=all")
    added = {"runtimes": {"nvidia": {"path": str(runtime)}}, "default-runtime": "nvidia"}
    try:
        engine.stop_daemon()
        settings.write_text(json.dumps(json.loads(before) | added))
        engine.start_daemon()
        cli("run", "--rm", "--image", image, "--gpus", "0", "sh", "-c", "! ls /dev/nvidia*")
        cli("run", "--rm", "--image", image, "--device", "1", "ls", "/dev/nvidia3")
        assert host_config(cli)["Runtime"] == "nvidia"
    finally:
        engine.stop_daemon()
        settings.write_text(before)
        engine.start_daemon()
    assert [line.partition("=")[2] for line in asked.read_text().split()] == [
        "void",
        nvidia[1]["uuid"],
    ]


def test_an_images_wish_for_every_device_is_overridden_in_each_container(apply, cli, engine):
    cli.env["GPUYARD_SIMULATE"] = "mixed"
    names = "NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
    image = engine.derive_image("localhost/greedier", *(f"ENV {name}=all" for name in names))
    printer = {"image": image, "command": ["sh", "-c", "echo $" + " $".join(names)]}
    assert apply(printer, init=[printer | {"name": "a"}]).stdout == "void void\n" * 2
    for container in engine.containers():
        assert "NVIDIA_VISIBLE_DEVICES=void" in engine.inspect(container)["Config"]["Env"]


def run_listed_by_the_driver(cli, driver, sysfs, share, used_mib):
    flags = "--device", "0", "--gpu-memory", share, "--user", "5"
    cli("run", "-d", "--name", "w", "--image", IMAGE, *flags, "env", "-i", "sleep", "601")
    container = cli.json("get", "w")["containers"][0]["id"]
    (pid,) = eventually(
        lambda: [
            int(path.parent.name)
            for path in Path("/proc").glob("[0-9]*/cgroup")
            if container in (read_text(path) or "") and read_text(path.with_name("comm")) == "sleep"
        ]
    )
    sysfs.link(f"proc/{pid}", f"/proc/{pid}")
    sysfs.link("proc/self", "/proc/self")
    driver([nvml.card(0, minor=2, used_mib=used_mib, compute=nvml.processes((pid, used_mib)))])


def test_what_a_container_uses_is_not_counted_twice(cli, driver, sysfs, nvidia):
    run_listed_by_the_driver(cli, driver, sysfs, "30Gi", 30 << 10)
    assert cli.granted("--gpu-memory", "45Gi") == ["0"]


def test_a_container_over_its_share_is_stopped_if_so_configured(cli, driver, sysfs, nvidia):
    cli.env |= {"GPUYARD_OVER_SHARE": "stop", "GPUYARD_SHARE_CHECK_SECONDS": "0.2"}
    run_listed_by_the_driver(cli, driver, sysfs, "1Gi", 30 << 10)
    assert "over its share: it uses 30 GiB" in cli.until("w", "failed")["message"]


def test_the_nearest_cpus_and_memory(cli, engine, driver, sysfs, nvidia):
    cpu = max(os.sched_getaffinity(0))
    sysfs.write("sys/devices/system/node/node0", cpulist=cpu)
    driver([nvml.card(0, minor=2, numa=0), nvml.card(1, minor=3, numa=63)])
    flags = "--device", "0", "--pin-cpus", "--bind-memory"
    probe = "grep", "Cpus_allowed_list", "/proc/self/status"
    assert cli("run", "--image", IMAGE, *flags, *probe).stdout.split()[1] == str(cpu)
    assert engine.inspect(*engine.containers())["HostConfig"]["CpusetMems"] == "0"
    # This host has one node, so only a refusal can show that the engine acts on it.
    cli(*RUN, "--device", "1", "--bind-memory", "true", status=125)
    assert len(engine.leftovers()) == 1


def test_the_nearest_nic_and_no_other(cli, engine, sysfs, mknod):
    cli.env["GPUYARD_SYSROOT"] = str(sysfs.root)
    mknod("infiniband/rdma_cm", OPENABLE)
    for at in range(12):
        mknod(f"infiniband/uverbs{at}", OPENABLE)
        sysfs.write(f"sys/class/infiniband/mlx5_{at}/device/infiniband_verbs/uverbs{at}", dev="")
    script = "cd /dev/infiniband && true > rdma_cm && echo $NCCL_IB_HCA *"
    seen = cli(*RUN, "--device", "5", "--nics", "sh", "-c", script).stdout
    assert seen == "=mlx5_5 rdma_cm uverbs5\n"


def test_each_container_has_only_its_own_devices(apply, nvidia):
    def listing(name, **fields):
        script = f"echo {name} $(ls /dev | grep 'nvidia[0-9]')"
        return {"name": name, "command": ["sh", "-c", script], **fields}

    init = [listing("warm", gpus={"devices": [1]}), listing("fetch")]
    result = apply(listing("main", gpus={"devices": [0]}), init=init)
    assert result.stdout.splitlines() == ["warm nvidia3", "fetch", "main nvidia2"]
