"""What a pod finds inside: NVIDIA's real libcuda, shared memory, and Docker's options."""

import re
import shutil

import pytest

from tests.support.driver_image import TRIPLE_FOLDER, build_root, install_real_libcuda
from tests.support.engines import IMAGE
from tests.support.kube import DRIVER_ROOT, HOSTS
from tests.support.pods import STAY, container, pod

SHM_KIB = "df -Pk /dev/shm | awk 'END {print $2}'"


@pytest.fixture
def gke_driver(kube):
    root = kube.on_node("node2", DRIVER_ROOT)
    version = HOSTS["node2"].devices[0].driver_version
    install_real_libcuda(root, "/home/kubernetes/bin/nvidia/lib64", version)
    yield
    shutil.rmtree(root / "home")


def test_a_plain_pod_has_the_driver_in_its_loaders_cache_and_room_in_shm(
    kube, gke_driver, tmp_path
):
    build_root(tmp_path)
    tmp_path.chmod(0o755)
    script = (
        "/tools/sbin/ldconfig -p | grep libcuda; "
        f"LD_LIBRARY_PATH=/tools{TRIPLE_FOLDER} "
        "/tools/lib64/ld-linux* /tools/bin/probe libcuda.so.1; "
        f"echo $CUDA_VISIBLE_DEVICES $({SHM_KIB}) shown; {STAY}"
    )
    fields = {
        "volumeMounts": [{"name": "tools", "mountPath": "/tools"}],
        "securityContext": {"runAsUser": 1234, "readOnlyRootFilesystem": True},
    }
    volumes = [{"name": "tools", "hostPath": {"path": str(tmp_path)}}]
    main = container("main", script, fields, gpu=2)
    kube.create(pod("w", main, node="node2", spec={"volumes": volumes}))
    kube.running("w")
    kube.seen_by("w")
    *listed, loaded, last = kube.log("w").splitlines()
    names = "libcuda.so.1", "libcuda.so"
    assert [line.split()[-1] for line in listed] == [f"{TRIPLE_FOLDER}/{name}" for name in names]
    assert re.fullmatch(rf"{TRIPLE_FOLDER}/libcuda.so.1 1\d\d\d0", loaded)
    numbers, shm_kib, _ = last.split()
    assert (numbers, int(shm_kib) > 1 << 20) == ("0,1", True)


def test_a_pasted_docker_line_runs_as_a_pod(cli):
    line = (
        "--runtime nvidia --gpus 1 --init --security-opt no-new-privileges --group-add video "
        "--security-opt seccomp=unconfined -e NVIDIA_VISIBLE_DEVICES=all --tmpfs /fast:size=1G"
    )
    script = (
        f"{SHM_KIB}; df -Pk /fast | awk 'END {{print $2}}'; [ $$ != 1 ] && echo second; "
        "awk '/NoNewPrivs/ {print $2}' /proc/self/status; ls /dev/nvidia? | wc -l"
    )
    place = "--on", "kubernetes", "--node", "node2", "--rm"
    shm_kib, *rest = cli("run", *place, *line.split(), IMAGE, "sh", "-c", script).stdout.split()
    assert (int(shm_kib) > 1 << 20, rest) == (True, [str(1 << 20), "second", "1", "1"])
