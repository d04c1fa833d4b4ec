"""What follows `docker run` in the documents of model servers, pasted after `gpuyard run`."""

import json
import os
import shlex

import pytest

from tests.support.engines import IMAGE, OPENABLE

RUN = "run", "--rm", "--image", IMAGE
ROCM = (
    "--cap-add=SYS_PTRACE --security-opt seccomp=unconfined --device=/dev/kfd --device=/dev/dri "
    "--group-add video --ipc=host"
)
# The options are the documents' own, with a folder of the test's for the user's. Only
# `--ulimit memlock=-1` is left out, which no engine in the lab has the capability for.
NVIDIA_LINES = {
    "vLLM": "--runtime nvidia --gpus all -v {folder}/.cache/huggingface:/root/.cache/huggingface "
    '--env "HF_TOKEN=x" -p 8000:8000 --ipc=host',
    "vLLM on Podman": "--device nvidia.com/gpu=all -p 8000:8000 --ipc=host",
    "SGLang": "--gpus all --shm-size 32g -p 30000:30000 -v {folder}:/root/.cache --ipc=host",
    "TGI": "--gpus all --shm-size 1g -p 8080:80 -v {folder}/data:/data",
    "Ollama": "-d --gpus=all -v ollama:/root/.ollama -p 11434:11434 --name ollama",
    "NGC": "--gpus all -it --rm --ipc=host --ulimit stack=67108864",
    "NIM": "-d -it --name=nim --runtime=nvidia --gpus all --shm-size=16GB -e NGC_API_KEY -u 1000",
}
AMD_LINES = {
    "ROCm": f"-it {ROCM} --shm-size 8G",
    "TGI": f"--rm -it {ROCM} --shm-size 256g --net host -v {{folder}}/data:/data",
    "Ollama": "-d --device /dev/kfd --device /dev/dri -p 11434:11434 --name ollama",
}


def output_of(cli, line, script):
    result = cli("run", *shlex.split(line.format(folder=cli.folder)), IMAGE, "sh", "-c", script)
    if line.startswith("-d"):
        cli("wait", name := result.stdout.strip())
        return cli("logs", name).stdout.split()
    return result.stdout.split()


def test_the_lines_for_nvidia_run_with_every_card_booked(cli, nvidia):
    for source, line in NVIDIA_LINES.items():
        granted, nodes = output_of(cli, line, "echo $GPUYARD_DEVICES; ls /dev/nvidia? | wc -l")
        assert (len(granted.split(",")), nodes) == (4, "4"), source
    assert (cli.folder / "data").is_dir()


@pytest.fixture
def amd(engine, cli, sysfs, mknod):
    """Gives the render nodes of a host that has NVIDIA's cards too."""
    cli.env |= {"GPUYARD_SIMULATE": "mixed", "GPUYARD_SYSROOT": str(sysfs.root)}
    cards = [each for each in cli.json("devices")["devices"] if each["vendor"] == "amd"]
    nodes = [f"dri/renderD{card['minor_number']}" for card in cards]
    for name in ("kfd", *nodes):
        mknod(name, OPENABLE)
    return [f"/dev/{name}" for name in nodes]


def test_the_lines_for_rocm_get_one_amd_card_and_not_all_of_dev_dri(cli, amd):
    for source, line in AMD_LINES.items():
        assert output_of(cli, line, "true > /dev/kfd && echo /dev/dri/*") == amd[:1], source
    named = f"--device /dev/kfd --device {amd[1]} --privileged=false"
    assert output_of(cli, named, "echo /dev/dri/*") == amd[1:]


def test_a_gpus_node_is_not_given_under_another_name(cli, sysfs, mknod, nvidia):
    mknod("infiniband/uverbs0", OPENABLE, 0o660, 106)
    sysfs.link("dev/by-id/card", "dev/nvidia3")
    flags = "--device", "0", "--device", "/dev/by-id/card:/dev/stolen", "--device", "/dev:/dev/all"
    script = "true > /dev/all/infiniband/uverbs0 && ls -d /dev/nvidia? /dev/all/* /dev/sto[l]*; :"
    seen = cli(*RUN, *flags, "--user", "1000", "sh", "-c", script).stdout.split()
    assert seen == ["/dev/all/infiniband", "/dev/nvidia2"]
    assert "'/dev/absent' is no device" in cli(*RUN, "--device", "/dev/absent", status=2).stderr


def test_shared_memory_is_large_with_gpus_and_sizes_are_binary(cli, engine):
    def size_kib(*flags):
        return int(cli(*RUN, *flags, "df", "-Pk", "/dev/shm").stdout.split()[-5])

    assert size_kib() == os.sysconf("SC_PHYS_PAGES") // 2 * os.sysconf("SC_PAGE_SIZE") >> 10
    assert size_kib("--shm-size", "16G") == 16 << 20
    assert size_kib("--gpus", "0") <= 64 << 10


def test_mounts_init_and_security_options(cli, engine, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/file").write_text("mounted\n")
    denied = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [denied]}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    flags = shlex.split(
        f"--init --mount type=bind,source={tmp_path}/in,target=/in,readonly "
        "--mount src=kept,dst=/kept --mount type=tmpfs,dst=/fast,tmpfs-size=1G --tmpfs /run2 "
        "--security-opt no-new-privileges --security-opt seccomp=profile.json"
    )
    script = """
    cat /in/file; touch /in/x 2>/dev/null || echo read-only; touch /kept/x /run2/x || exit
    df -Pk /fast | awk 'END {print $2}'; [ $$ != 1 ] && echo second
    awk '/NoNewPrivs/ {print $2}' /proc/self/status; mkdir /x 2>/dev/null || echo denied
    """
    seen = cli(*RUN, *flags, "sh", "-c", script).stdout.split()
    assert seen == ["mounted", "read-only", str(1 << 20), "second", "1", "denied"]
    unconfined = "--security-opt", "seccomp:unconfined", "grep", "Seccomp:", "/proc/self/status"
    assert cli(*RUN, *unconfined).stdout.split() == ["Seccomp:", "0"]
    absent = cli(*RUN, "--mount", "type=bind,src=./absent,dst=/x", status=2)
    assert "does not exist" in absent.stderr


def test_networks_and_runtimes(cli, engine):
    assert cli(*RUN, "--network", "none", "ls", "/sys/class/net").stdout.split()[-1] == "lo"
    assert "has no runtime 'absent'" in cli(*RUN, "--runtime", "absent", status=2).stderr
    engine("network", "create", "--subnet", "10.213.0.0/24", "models")
    try:
        flags = "--network", "models", "--runtime", "runc", "--name", "server"
        assert "10.213.0." in cli("run", *flags, IMAGE, "ip", "address").stdout
        found = engine.inspect(*engine.containers())
        assert "server" in found["NetworkSettings"]["Networks"]["models"]["Aliases"]
    finally:
        engine.clear()
        engine("network", "rm", "models")


def test_a_dry_run_masks_secrets_and_makes_no_folder(cli, engine, tmp_path):
    cli.env["NGC_API_KEY"] = "hunter2"
    flags = "--dry-run", "-e", "NGC_API_KEY", "-e", "HF_TOKEN=hunter2", "-v", "./new:/new"
    printed = cli("run", *flags, IMAGE, "--api-key=hunter2").stdout
    assert ("hunter2" in printed, "HF_TOKEN=***" in printed) == (False, True)
    assert not (tmp_path / "new").exists()
