"""Pods that were written for the vendors' own plugins, and pods that ask for nothing."""

import pytest
from msgspec.structs import replace

from gpuyard.hardware.builtin_hosts import BUILTIN_HOSTS
from tests.support.cli import eventually
from tests.support.kube import HOSTS, ROOT, grant_of
from tests.support.pods import IMAGE, SHOW, container, pod

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
EVERY_CARD = {"env": [{"name": VARIABLE, "value": "all"}]}


@pytest.fixture
def cpx_card(kube):
    """The first AMD card of node1, in 8 partitions."""
    usual, cut = HOSTS["node1"], BUILTIN_HOSTS["mi300x-cpx"]().devices[2]
    card = replace(cut, id=usual.devices[3].id, index=0, pci_address=usual.devices[3].pci_address)
    devices = *usual.devices[:3], card, *usual.devices[4:]
    kube.set_hardware("node1", replace(usual, devices=devices))
    yield card
    kube.set_hardware("node1", usual)
    eventually(lambda: "amd.com/gpu.vram.24G" not in kube.node("node1")["metadata"]["labels"])
    kube.until_served()


def test_the_vendors_resources_labels_and_runtime_class(kube, cpx_card):
    l40s = HOSTS["node1"].devices[0]
    facts = {
        "product": "NVIDIA-L40S",
        "memory": str(l40s.memory_bytes >> 20),
        "count": "2",
        "family": "ada-lovelace",
    }
    selector = {f"nvidia.com/gpu.{name}": value for name, value in facts.items()}
    spec = {"runtimeClassName": "nvidia", "nodeSelector": selector}
    by_label = {"nodeSelector": {"amd.com/gpu.vram.24G": "8"}}
    with kube.in_mig_mode():
        kube.create(
            pod("shared", container(fields=EVERY_CARD, **{"nvidia.com/gpu.shared": 1}), spec=spec),
            pod("mig", **{"nvidia.com/mig-2g.20gb": 1}),
            pod("cpx", spec=by_label, **{"amd.com/cpx_nps4": 2}),
            pod("direct", spec={"nodeName": "node1"}, **{"nvidia.com/gpu.shared": 2}),
        )
        seen = kube.seen_by("shared")
        (card,) = (each for each in HOSTS["node1"].devices if each.id in seen.ids)
        assert (seen.limits, seen.env[VARIABLE]) == (
            {card.id: (card.memory_bytes // 16, 0)},
            "void",
        )
        assert list(kube.seen_by("mig").memory_bytes.values()) == [20096 << 20]
        (instance,) = grant_of(kube.pod("mig"))["main"].values()
        assert instance["place"]["profile"] == "2g.20gb"
        assert len(set(kube.seen_by("cpx").ids) & {each.id for each in cpx_card.partitions}) == 2
        assert len(kube.seen_by("direct").limits) == 1
        kube.clear()


def test_a_pod_that_asks_for_no_gpu_cannot_name_one(kube):
    ignored = {"labels": {"hami.io/webhook": "ignore"}}
    created = kube.post(pod("w", container(fields=EVERY_CARD), container("image"), **ignored))
    assert f"its {VARIABLE} is set to void" in created.headers["warning"]
    kube.running("w")
    debug = "debug", "-n", kube.namespace, "w", "-c", "debug", f"--env={VARIABLE}=all"
    kube.kubectl(
        *debug,
        "--profile=baseline",
        f"--image={IMAGE}",
        "--image-pull-policy=Never",
        "--",
        "sh",
        "-c",
        SHOW,
    )
    assert [kube.seen_by("w", x).env[VARIABLE] for x in ("main", "image", "debug")] == ["void"] * 3


def test_the_chart_renders_the_same_twice_and_with_safe_defaults(installed):
    first, second = (installed.helm("template", ROOT / "deploy/chart").stdout for _ in range(2))
    assert first == second
    assert "replicas: 2" in first
    assert "kind: PodDisruptionBudget" in first
