"""How the words of a `docker run` line become a workload, and that workload a pod."""

import shlex

import click
import pytest

from gpuyard import InvalidInput
from gpuyard.backends.kubernetes import manifests, validate
from gpuyard.cli.docker_flags import with_positional_image
from gpuyard.cli.launch import run
from gpuyard.cli.run_flags import naming_flags, workload_of
from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from gpuyard.model.units import parse_bytes

HOST = BUILTIN_HOSTS["dgx-h100"]()


def read(line, inventory=HOST):
    context = click.Context(run, **run.context_settings)
    run.parse_args(context, shlex.split(line))
    flags = context.params
    if not flags["has_separator"]:
        flags = with_positional_image(flags, on=None)
    with naming_flags(flags):
        return workload_of(flags, lambda: inventory)


@pytest.mark.parametrize(
    ("line", "image", "words"),
    [
        (
            "vllm/vllm-openai:latest --model m --gpus 3",
            "vllm/vllm-openai:latest",
            "--model m --gpus 3",
        ),
        ("nvcr.io/nvidia/pytorch", "nvcr.io/nvidia/pytorch", ""),
        ("-p 11434:11434 ollama/ollama", "ollama/ollama", ""),
        ("--device /dev/kfd rocm/pytorch -- ls", "rocm/pytorch", "ls"),
        ("-it --rm=true ubuntu echo --rm=true", "ubuntu", "echo --rm=true"),
        ("--shm-size 8g sh -c true", None, "sh -c true"),
        ("-it sh -c true", None, "sh -c true"),
        ("scripts/misspelt.sh", None, "scripts/misspelt.sh"),
        ("pyhton train.py", None, "pyhton train.py"),
        ("-- app:latest", None, "app:latest"),
        ("--image app app:latest", "app", "app:latest"),
    ],
)
def test_the_first_word_is_an_image_only_where_it_cannot_be_a_command(line, image, words):
    container = read(line).main
    assert (container.image, " ".join((*container.command, *container.args))) == (image, words)


@pytest.mark.parametrize(
    ("options", "count", "devices"),
    [
        ("""--gpus '"device=0,1"'""", 2, "0 1"),
        ("--gpus device=GPU-ab", 1, "GPU-ab"),
        ("""--gpus 'all,"capabilities=compute,utility"'""", "all", ""),
        ("--gpus count=2,driver=nvidia", 2, ""),
        ("--device nvidia.com/gpu=2 --device nvidia.com/gpu=5", 2, "2 5"),
        ("--device /dev/nvidiactl --device /dev/nvidia3", 1, HOST.devices[3].id),
        ("--gpus device=3 --device /dev/nvidia3", 1, "3"),
        ("--device /dev/kfd --device /dev/dri/renderD128", 1, ""),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all", 1, ""),
        ("--gpus 0 -e NVIDIA_VISIBLE_DEVICES=all --device /dev/nvidia3", 0, ""),
        ("-e NVIDIA_VISIBLE_DEVICES=4,5 -e CUDA_VISIBLE_DEVICES=0,1", 2, "4 5"),
        ("--gpus device=4 -e NVIDIA_VISIBLE_DEVICES=4", 1, "4"),
        ("--gpus all -e CUDA_VISIBLE_DEVICES=6,7", "all", "6 7"),
        ("--gpus 2 -e HIP_VISIBLE_DEVICES=0,1", 2, ""),
    ],
)
def test_each_way_to_ask_for_gpus_is_a_request_and_no_variable(options, count, devices):
    container = read(f"{options} app:1").main
    gpus = container.gpus
    assert (gpus.count, " ".join(gpus.devices), gpus.vendor or "nvidia", container.env) == (
        (count, devices, "nvidia", {})
    )


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        *((text, 16 << 30) for text in ("16G", "16g", "16GB", "16gb", "16Gi", "17179869184")),
        ("1.5gb", 3 << 29),
        ("512M", 512 << 20),
    ],
)
def test_dockers_own_sizes_are_binary_and_ours_are_not(text, size_bytes):
    workload = read(f"--shm-size {text} -m {text} --gpu-memory 16G app:1")
    sizes = workload.shm_size, workload.main.memory, workload.main.gpus.memory
    assert [parse_bytes(each, "") for each in sizes] == [size_bytes, size_bytes, 16 * 10**9]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--shm-size 16 app:1", "--shm-size: '16' has no unit"),
        ("--gpus '' app:1", "--gpus: "),
        ("--gpus devices=0 app:1", "--gpus: 'devices=0' names no devices"),
        ("--device /dev/nvidia9 app:1", "--device: /dev/nvidia9 is no GPU of this host"),
        ("--device example.com/nic=0 app:1", "no vendor's GPU"),
        ("--device /dev/a:b app:1", "--device: '/dev/a:b' is no device node"),
        ("--mount type=bind,target=/x app:1", "--mount: 'type=bind,target=/x' is no mount"),
        ("--mount type=bind,sorce=/x,dst=/x app:1", "Did you mean 'source'"),
        ("--security-opt systempaths=unconfined app:1", "--security-opt: "),
        ("--network container:other app:1", "--network: "),
    ],
)
def test_a_mistake_names_its_option(line, message):
    with pytest.raises(InvalidInput, match=message):
        read(line)


def pod_spec(line):
    validate.check(workload := read(line, None))
    setting = manifests.Setting(
        name="w", namespace="n", owner="me", digest="", grace_seconds=1, asked={}, passed={}
    )
    return manifests.plan(workload, setting)[0]["spec"]


def test_a_pod_has_the_equivalents():
    spec = pod_spec(
        "--init --runtime kata --device /dev/kfd --device /dev/dri --group-add video "
        "--security-opt seccomp=unconfined --security-opt label=disable --tmpfs /fast:size=1g app"
    )
    assert (spec["shareProcessNamespace"], spec["runtimeClassName"]) == (True, "kata")
    assert spec["containers"][0]["securityContext"] == {
        "seccompProfile": {"type": "Unconfined"},
        "seLinuxOptions": {"type": "spc_t"},
    }
    assert [volume["emptyDir"] for volume in spec["volumes"]] == [
        {"medium": "Memory", "sizeLimit": str(1 << 30)},
        {"medium": "Memory"},
    ]
    for line in ("--runtime nvidia --ipc host --shm-size 8g app", "--gpus 0 app:1"):
        assert not pod_spec(line).keys() & {"volumes", "runtimeClassName"}


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ("--device /dev/infiniband", "device_nodes"),
        ("--network models", "network"),
        ("--security-opt seccomp=profile.json", "security_options"),
        ("--device /dev/dri/renderD128", "--device"),
    ],
)
def test_what_a_pod_has_no_equivalent_for_is_refused_by_name(options, field):
    with pytest.raises(InvalidInput, match=field):
        pod_spec(f"{options} app:1")
