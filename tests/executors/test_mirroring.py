"""What is translated and what is withheld, in cases that the lab's containers do not have."""

import base64
import os
import socket

import pytest

from gpuyard.executors.mirror.paths import KernelMount, OwnMount, Paths, injected_from
from gpuyard.executors.mirror.rules import Rules
from gpuyard.inputs.settings import load_settings
from gpuyard.model.errors import InvalidInput


def rules(*mounts, socket_path=None):
    return Rules(load_settings(), Paths(mounts=mounts), socket_path)


def test_the_innermost_mount_and_the_end_of_a_link_decide(tmp_path):
    os.symlink(tmp_path / "data/inner/x", tmp_path / "link")
    paths = Paths(
        mounts=(
            OwnMount(path=f"{tmp_path}/data/inner", host_path="/fast"),
            OwnMount(path=f"{tmp_path}/data", host_path="/srv"),
            OwnMount(path=f"{tmp_path}/data/memory"),
        ),
        host_folders=("/only-there",),
    )
    expected = {"data": "/srv", "data/innermost": "/srv/innermost", "link": "/fast/x"}
    expected |= dict.fromkeys(("database", "data/memory/x", "data/../x", "/only-there/../etc"))
    expected["/only-there/x"] = "/only-there/x"
    assert {name: paths.on_host(str(tmp_path / name)) for name in expected} == expected


@pytest.mark.parametrize(
    ("root", "expected"),
    [
        ("/opt/x/lib/a.so", "/opt/x/lib/a.so"),
        ("/x/lib/a.so", "/opt/x/lib/a.so"),
        ("/@/opt/x/lib/a.so", "/opt/x/lib/a.so"),
        ("/opt/x/lib64/a.so", "/opt/x/lib64/a.so"),
    ],
)
def test_a_file_that_a_runtime_mounted_is_found_on_the_host(root, expected):
    mounts = [KernelMount("0:1", "/", "/", ""), KernelMount("8:1", root, "/opt/x/lib/a.so", "")]
    assert injected_from("/opt/x/lib/a.so", mounts) == expected
    assert injected_from("/opt/x/lib/of-the-image.so", mounts) is None


def test_no_mount_gives_away_the_host(tmp_path):
    state = OwnMount(path=f"{tmp_path}/state", host_path="/srv/gpuyard/state")
    judge = rules(state).mount
    closed = "/ /run /var /var/run/docker.sock /run/user/1000 /dev /dev/dri /proc/1 /var/lib/docker"
    for source in (*closed.split(), "/srv", "/srv/gpuyard/state/users", "/var/lib/kubelet/pods"):
        assert "would expose" in judge(OwnMount(path="/m", host_path=source)), source
    for source in ("/srv/models", "/dev/shm", "/var/lib/docker/volumes/v/_data", "/devel"):
        assert judge(OwnMount(path="/m", host_path=source)) == "", source
    assert judge(OwnMount(path="/var/run/nvidia-container-devices/all", host_path="/srv/x"))
    with socket.create_server("agent", family=socket.AF_UNIX):
        assert "socket" in judge(OwnMount(path=f"{tmp_path}/agent", host_path="/srv/x"))


def test_no_card_is_inherited_but_other_devices_are():
    judge = rules().device
    cards = "nvidia3 nvidia-caps dri dri/card0 kfd davinci0 cambricon_dev0 mtgpu.0 alixpu vfio/7 ."
    for name in cards.split():
        assert judge("/dev/other", f"/dev/{name}"), name
    for name in ("/dev/fuse", "/dev/infiniband/uverbs0", "/dev/net/tun", "/dev/null"):
        assert judge(name, name) == "", name


def test_variables_are_chosen_but_never_those_for_devices(monkeypatch):
    monkeypatch.setenv("GPUYARD_MIRROR_ENV", "HF_*,*DEVICE*,HSA_*")
    monkeypatch.setenv("GPUYARD_MIRROR_IGNORE_ENV", "HF_HOME")
    claims = base64.urlsafe_b64encode(b'{"sub":"system:serviceaccount:a:b"}').decode().rstrip("=")
    env = dict.fromkeys(
        ("HF_TOKEN", "HF_HOME", "OTHER", "ROCR_VISIBLE_DEVICES", "HSA_CU_MASK"), "1"
    )
    env["HF_ACCOUNT"] = f"Bearer eyJhbGc.{claims}.c2ln"
    assert [name for name in env if not rules().variable(name, env[name])] == ["HF_TOKEN"]


def test_bad_settings_and_the_reserved_name(cli, monkeypatch):
    cli.env["GPUYARD_MIRROR"] = "1"
    assert "own container" in cli("run", "--name", "self", "true", status=2).stderr
    monkeypatch.setenv("GPUYARD_MIRROR_IGNORE_MOUNTS", "models")
    with pytest.raises(InvalidInput, match="GPUYARD_MIRROR_IGNORE_MOUNTS: 'models' is not a full"):
        load_settings()
