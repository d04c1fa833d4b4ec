"""Runner tags against the real catalogue, and what images declare."""

import sys
from types import SimpleNamespace

import msgspec
import pytest

from gpuyard import Container, Device, Gpus, Inventory, Workload
from gpuyard.backends.kubernetes.annotations import DEVICES, VERSION, Card, NodeDevices, encode
from gpuyard.backends.kubernetes.runner_images import resolved
from gpuyard.clients.kube.objects import Node
from gpuyard.hardware.vendors import VENDORS
from gpuyard.images import catalogue, runners
from gpuyard.images.compatibility import doubts
from gpuyard.model.errors import UnfitImage

X86, ARM = "linux/amd64", "linux/arm64"


def card(vendor, runtime=None, name="card", **facts):
    return Device(id="d", vendor=vendor, index=0, name=name, runtime_version=runtime, **facts)


def resolve(tag, device, platform=X86):
    found = runners.resolve(runners.parse(f"gpustack/runner:{tag}"), device, platform)
    return found.image.removeprefix("gpustack/runner:")


def test_every_build_is_reached_from_a_card_of_its_kind():
    assert runners.BACKENDS.keys() == VENDORS.keys()
    vendors = {backend: vendor for vendor, backend in runners.BACKENDS.items()}
    assert len({each.backend for each in catalogue.builds()}) >= 8
    for build in catalogue.builds():
        version = f"{build.backend_version}.1"
        device = card(
            vendors[build.backend],
            version,
            driver_version=version,
            variant=build.backend_variant or None,
        )
        found = resolve(f"HostX.Y-{build.service}{build.service_version}", device, build.platform)
        assert f"gpustack/runner:{found}" == build.image


@pytest.mark.parametrize(
    ("tag", "device", "expected"),
    [
        ("cuda13.0-vllm0.20.2", card("nvidia", "12.9"), "cuda12.9-vllm0.20.2"),
        ("cuda12.9-vllm0.20.2", card("nvidia", "13.0"), "cuda12.9-vllm0.20.2"),
        ("cuda12.7-vllm0.13.0-dev", card("nvidia", "13.0"), "cuda12.6-vllm0.13.0-dev"),
        ("cudaX.Y-vllm0.13.0", card("nvidia", "12.10"), "cuda12.9-vllm0.13.0"),
        ("HostX.Y-vllm0.20.2", card("nvidia", "12.2"), "cuda12.9-vllm0.20.2"),
        (
            "cuda12.6-vllm0.13.0",
            card("nvidia", "13.0", architecture="Blackwell"),
            "cuda12.8-vllm0.13.0",
        ),
        ("cuda14.0-vllm9.9", card("nvidia", "13.0"), "cuda14.0-vllm9.9"),
        ("HostX.Y-vllm0.13.0", card("amd"), "rocm7.0-vllm0.13.0"),
        ("rocm6.4-vllm0.13.0", card("amd", architecture="gfx942"), "rocm6.4-vllm0.13.0"),
        ("rocm6.4-vllm0.13.0", card("amd", architecture="gfx950"), "rocm7.0-vllm0.13.0"),
        (
            "cann9.2-910b-vllm0.30.0",
            card("ascend", "9.1.RC1", variant="a3"),
            "cann9.1-a3-vllm0.30.0",
        ),
        ("cann9.2-310p-vllm0.30.0", card("ascend"), "cann9.2-310p-vllm0.30.0"),
        (
            "HostX.Y-vllm0.8.3",
            card("iluvatar", "10.2", driver_version="4.2.0"),
            "corex4.2-vllm0.8.3",
        ),
    ],
)
def test_a_runner_tag_resolves_to_the_build_for_the_card(tag, device, expected):
    assert resolve(tag, device) == expected


@pytest.mark.parametrize(
    ("tag", "device", "platform", "message"),
    [
        ("HostX.Y-vllm0.20.2", card("cambricon"), X86, "neuware on linux/amd64"),
        ("HostX.Y-vllm0.20.2", card("amd"), ARM, "rocm on linux/arm64"),
        ("HostX.Y-vllm0.0.1", card("hygon"), X86, "It has .*0.18.1"),
        ("HostX.Y-vllm0.30.0", card("ascend"), X86, "variant of card is unknown"),
        ("cann9.2-a3-vllm0.30.0", card("ascend", variant="310b"), X86, "cann 310b"),
        ("cuda13.0-vllm0.20.2", card("amd"), X86, "needs rocm"),
        ("HostX.Y-vllm0.10.2", card("amd", architecture="gfx950"), X86, "needs rocm 7.0"),
    ],
)
def test_no_build_is_an_error(tag, device, platform, message):
    with pytest.raises(UnfitImage, match=message):
        resolve(tag, device, platform)


def test_other_images_are_not_runners():
    others = "gitlab/gitlab-runner:cuda12.8-vllm0.1", "runner:latest", "x/runner:cuda12.8"
    pinned = f"gpustack/runner:cuda13.0-vllm0.20.2@sha256:{'0' * 64}"
    assert not any(map(runners.parse, (*others, pinned)))
    assert runners.parse("reg:5000/a/b/runner:cuda13.0-vllm0.20.2").prefix == "reg:5000/a/b/runner:"


def test_without_the_catalogue_only_a_full_tag_runs(monkeypatch):
    catalogue.builds.cache_clear()
    monkeypatch.setitem(sys.modules, "gpustack_runner", None)
    assert resolve("cuda13.0-vllm0.20.2", card("nvidia", "12.9")) == "cuda13.0-vllm0.20.2"
    with pytest.raises(catalogue.NoCatalogue, match=r"\.\[runners\]"):
        resolve("HostX.Y-vllm0.20.2", card("nvidia", "12.9"))


H100 = card("nvidia", "12.2", "NVIDIA H100", driver_version="535.129.03", compute_capability="9.0")
RTX = card("nvidia", "12.2", "NVIDIA GeForce RTX 4090", driver_version="535.129.03")
MI355 = card("amd", architecture="gfx950")
REQUIRE, TORCH, ROCM = "NVIDIA_REQUIRE_CUDA", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH"
FORWARD = "cuda>=13.0 brand=tesla,driver>={0},driver<{1} brand=nvidia,driver>={0},driver<{1}"
FINE, WARNED, REFUSED = [], [False], [True]


@pytest.mark.parametrize(
    ("env", "device", "expected"),
    [
        ({}, H100, FINE),
        ({REQUIRE: "cuda>=12.2"}, H100, FINE),
        ({REQUIRE: "cuda>=12.10"}, H100, WARNED),
        ({"CUDA_VERSION": "12.8.1"}, RTX, WARNED),
        ({"CUDA_VERSION": "13.0.1"}, H100, REFUSED),
        ({"CUDA_VERSION": "10.2"}, card("nvidia", "10.1"), REFUSED),
        ({"CUDA_VERSION": "13.0.1"}, card("nvidia"), FINE),
        ({"CUDA_VERSION": "13.0.1"}, MI355, FINE),
        ({"CUDA_VERSION": "latest", REQUIRE: "what, <>"}, H100, FINE),
        ({"CUDA_VERSION": "13.0.1", REQUIRE: "cuda>=9.0"}, H100, FINE),
        ({REQUIRE: FORWARD.format(535, 536)}, H100, WARNED),
        ({REQUIRE: FORWARD.format(535, 536)}, RTX, REFUSED),
        ({REQUIRE: FORWARD.format(550, 551)}, H100, REFUSED),
        ({REQUIRE: "cuda>=13.0", "LD_LIBRARY_PATH": "/usr/local/cuda/compat"}, H100, WARNED),
        ({REQUIRE: "cuda>=13.0", "VLLM_ENABLE_CUDA_COMPATIBILITY": "0"}, H100, REFUSED),
        ({REQUIRE: "cuda>=13.0", "NVIDIA_DISABLE_REQUIRE": "true"}, H100, FINE),
        ({TORCH: "7.5;8.0 8.9"}, H100, WARNED),
        ({TORCH: "8.0+PTX"}, H100, FINE),
        ({TORCH: "9.0a"}, H100, FINE),
        ({TORCH: "9.0a+PTX"}, card("nvidia", compute_capability="10.0"), WARNED),
        ({TORCH: "8.0"}, card("nvidia", compute_capability="8.9"), FINE),
        ({TORCH: "Hopper"}, H100, FINE),
        ({ROCM: "gfx90a;gfx942"}, MI355, REFUSED),
        ({ROCM: '"gfx942, gfx950:xnack-"'}, MI355, FINE),
        ({ROCM: "gfx942;gfx950", "GPU_ARCH_LIST": "gfx942"}, MI355, WARNED),
        ({ROCM: "gfx9-4-generic"}, MI355, FINE),
        ({ROCM: "gfx11-generic"}, MI355, REFUSED),
        ({ROCM: "gfx11-generic"}, card("amd", architecture="gfx1151"), FINE),
        ({ROCM: "gfx11-generic"}, card("amd", architecture="gfx1170"), REFUSED),
        ({ROCM: "gfx12-generic"}, card("amd", architecture="gfx1250"), REFUSED),
        ({ROCM: "gfx12-5-generic"}, card("amd", architecture="gfx1250"), FINE),
        ({ROCM: "gfx12-5-generic"}, MI355, REFUSED),
        ({ROCM: "native"}, MI355, FINE),
        ({ROCM: ""}, MI355, FINE),
        ({ROCM: "gfx90a", "HSA_OVERRIDE_GFX_VERSION": "9.0.10"}, MI355, FINE),
        ({ROCM: "gfx942"}, H100, FINE),
        ({ROCM: "gfx906"}, card("hygon", architecture="gfx928"), WARNED),
    ],
)
def test_what_an_image_declares_is_checked_against_the_card(env, device, expected):
    assert [doubt.is_certain for doubt in doubts(env, device)] == expected


def test_a_cluster_needs_one_answer_for_all_its_nodes():
    def node(device):
        text = encode(NodeDevices(version=VERSION, cards=(Card.of(device),)))
        return msgspec.convert({"metadata": {"annotations": {DEVICES: text}}}, Node)

    def choose(tag, *devices, here=(), **gpus):
        image = f"runner:{tag}-vllm0.30.0"
        workload = Workload(
            containers=[Container(image=image, gpus=Gpus(**gpus))],
            init_containers=[Container(name="fetch", image=image)],
        )
        ctx = SimpleNamespace(inventory=lambda: Inventory(devices=here))
        discovery = SimpleNamespace(nodes=list(map(node, devices)))
        found, choices = resolved(ctx, workload, discovery, is_here=bool(here))
        assert {each.image for each in choices} == {found.main.image}
        return found.main.image.removesuffix("-vllm0.30.0"), found.main.gpus.vendor

    old, new = (card("ascend", version, variant="a3") for version in ("9.1.0", "9.2.0"))
    assert choose("HostX.Y", old, old) == ("runner:cann9.1-a3", "ascend")
    assert choose("HostX.Y", here=(new,)) == ("runner:cann9.2-a3", "ascend")
    assert choose("HostX.Y", old, card("amd"), vendor="amd") == ("runner:rocm7.2", "amd")
    assert choose("cann9.2-910b", old, card("amd")) == ("runner:cann9.1-a3", "ascend")
    assert choose("cann9.2-a3", old, new) == ("runner:cann9.2-a3", None)
    for devices in ((), (old, new)):
        with pytest.raises(UnfitImage, match="cannot be resolved"):
            choose("HostX.Y", *devices)
