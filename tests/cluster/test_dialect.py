"""What pods mean, and what the webhook makes of them."""

import json
import re

import pytest

from gpuyard.cluster import dialect, hami
from gpuyard.cluster.config import Config, Defaults
from tests.cluster.conftest import Scheduling, decoded
from tests.support.admission import review
from tests.support.kube import ROOT
from tests.support.pods import container, init, pod

MIB = 1 << 20


def meaning(config=None, **limits):
    wish = dialect.wish_of(decoded(pod("p", **limits)), config or Config())
    return "; ".join(f"{each.vendor} {each.describe()}" for each in wish.requests)


def admit(given, operation="CREATE"):
    response = review(Scheduling(), given, operation=operation)
    patches = json.loads(response.get("patch", "[]"))
    return response | {"patch": {each["path"]: each.get("value") for each in patches}}


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"gpu": 2}, "nvidia 2 devices"),
        ({"gpu": 0}, ""),
        ({"gpu": 0, "mem": 0, "cores": 0}, ""),
        ({"gpu": 1, "mem": 0}, "nvidia 1 device"),
        ({"mem": "3k"}, "nvidia 2.9 GiB of 1 device"),
        ({"mem": "8Gi"}, "nvidia 8 GiB of 1 device"),
        ({"mem": "8G"}, "nvidia 7.5 GiB of 1 device"),
        ({"mem": 1 << 32}, "nvidia 4 GiB of 1 device"),
        ({"mem": 1024, "percent": 50}, "nvidia 1 GiB of 1 device"),
        ({"gpu": 2, "percent": 50, "cores": 30}, "nvidia 50% and 30% compute each of 2 devices"),
        ({"percent": 100}, "nvidia 1 device"),
        ({"cores": 30}, "nvidia 100% and 30% compute of 1 device"),
        ({"gpu": 1, "cores": 0}, "nvidia 100% of 1 device"),
        ({"mem": 1024, "cores": 250}, "nvidia 1 GiB and 100% compute of 1 device"),
        ({"amd": 1}, "amd 1 device"),
        ({"amd_mem": 1024, "amd_cores": 0}, "amd 1 GiB of 1 device"),
        ({"amd": 1, "amd_mem": 1024}, "amd 1 GiB and 100% compute of 1 device"),
        ({"amd_mem": 1024, "amd_cores": 25}, "amd 1 GiB and 25% compute of 1 device"),
        ({"gpu": 4, "total": "8Gi"}, "nvidia 2 GiB each of 4 devices"),
        ({"gpu": 2, "total": 50}, "nvidia 25% each of 2 devices"),
        ({"gpu": 2, "total": 200}, "nvidia 2 devices"),
        ({"gpu": 0, "amd": 2, "total": "8Gi"}, "amd 4 GiB each of 2 devices"),
        ({"nvidia.com/gpu.shared": 1}, "nvidia 10% of 1 device"),
        ({"nvidia.com/gpu.shared": 3}, "nvidia 30% of 1 device"),
        ({"nvidia.com/gpu.shared": 12}, "nvidia 60% each of 2 devices"),
        ({"nvidia.com/gpu.shared": 0, "nvidia.com/mig-x": 1}, ""),
        ({"nvidia.com/mig-1g.10gb": 2, "gpu": 0}, "nvidia 2 partitions"),
        ({"amd.com/cpx_nps4": 1}, "amd 1 partition"),
        ({"amd.com/spx_nps1": 2}, "amd 2 devices"),
    ],
)
def test_resource_limits_become_requests(limits, expected):
    assert meaning(**limits) == expected


def test_the_clusters_defaults_fill_in_nvidia_requests_only():
    config = Config(defaults=Defaults(count=2, memory_mib=2048, compute_percent=10))
    assert meaning(config, gpu=1) == "nvidia 2 GiB and 10% compute of 1 device"
    assert meaning(config, percent=5) == "nvidia 5% and 10% compute each of 2 devices"
    assert meaning(config, amd=1) == "amd 1 device"


@pytest.mark.parametrize(
    ("given", "field"),
    [
        *(({"mem": each}, "nvidia.com/gpumem") for each in (-1, "500m", "2M", "8Ei", "1e999", "x")),
        ({"gpu": 1 << 40}, "nvidia.com/gpu"),
        ({"gpu": 0, "mem": 100}, "nvidia.com/gpu"),
        ({"nvidia.com/gpu.shared": 1, "mem": 100}, "nvidia.com/gpu.shared"),
        ({"nvidia.com/mig-1g.10gb": "500m"}, "nvidia.com/mig-1g.10gb"),
        ({"percent": 101}, "nvidia.com/gpumem-percentage"),
        ({"cores": 1 << 31}, "nvidia.com/gpucores"),
        ({"amd_cores": -5}, "amd.com/gpucores"),
        ({"gpu": 1, "priority": -1}, "nvidia.com/priority"),
        ({"mem": 100, "total": "1Gi"}, dialect.KATALYST_MEMORY),
        ({"gpu": 1, "total": 101}, dialect.KATALYST_MEMORY),
        ({"gpu": 1, "annotations": {dialect.NUMA_BIND: "maybe"}}, dialect.NUMA_BIND),
        ({"gpu": 1, "annotations": {dialect.NODE_POLICY: "binpak"}}, dialect.NODE_POLICY),
        (
            {
                "gpu": 1,
                "annotations": {"nvidia.com/use-gpuuuid": "a", "nvidia.com/nouse-gpuuuid": "a"},
            },
            "nvidia.com/nouse-gpuuuid",
        ),
    ],
)
def test_what_cannot_be_meant_is_refused_by_its_field(given, field):
    response = admit(pod("p", **given))
    assert not response["allowed"]
    assert f"[{field}]: " in response["status"]["message"]


def test_the_webhook_fills_in_and_takes_over():
    given = pod("p", container(), container("b", mem="8Gi"), inits=[init("i", amd_cores=5)])
    given["spec"]["schedulerName"] = "hami-scheduler"
    patch = admit(given)["patch"]
    assert patch["/spec/schedulerName"] == "gpuyard-scheduler"
    assert patch["/spec/containers/1/resources/requests"] == {
        "nvidia.com/gpu": "1",
        "nvidia.com/gpumem": "8192",
    }
    assert patch["/spec/initContainers/0/resources/limits"] == {
        "amd.com/gpu": "1",
        "amd.com/gpucores": "5",
    }
    assert len(patch) == 9


def test_the_webhook_gives_shared_memory_to_a_pod_that_has_none():
    data = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    given = pod("p", container(gpu=1), container("b", fields=data), spec={"volumes": [{}]})
    patch, mount = admit(given)["patch"], {"name": "gpuyard-shm", "mountPath": "/dev/shm"}
    assert patch["/spec/volumes/-"] == {"name": "gpuyard-shm", "emptyDir": {"medium": "Memory"}}
    assert patch["/spec/containers/0/volumeMounts"] == [mount]
    assert patch["/spec/containers/1/volumeMounts/-"] == mount
    data["volumeMounts"][0]["mountPath"] = "/dev/shm/"
    assert list(admit(given)["patch"]) == ["/spec/schedulerName"]


def test_the_webhook_leaves_other_pods_alone():
    others = (
        pod("p"),
        pod("p", gpu=0),
        pod("p", gpu=1, spec={"nodeName": "n", "hostIPC": True}),
    )
    assert [(r["allowed"], r["patch"], r["warnings"]) for r in map(admit, others)] == [
        (True, {}, [])
    ] * 3
    assert admit(pod("p", mem=-1), "UPDATE")["allowed"]
    assert "spec.nodeName" in admit(pod("p", mem=1, spec={"nodeName": "n"}))["status"]["message"]
    assert "whole cards" in admit(pod("p", mem=1, spec={"schedulerName": "volcano"}))["warnings"][0]
    assert "Expected `array`" in admit({"spec": {"containers": 1}})["status"]["message"]


def test_only_what_is_not_honoured_gets_a_warning():
    honoured = dict.fromkeys(dialect.honoured_annotations(), "")
    assert admit(pod("p", gpu=1, annotations=honoured))["warnings"] == []
    unheld = container(
        fields={"env": [{"name": "CUDA_DISABLE_CONTROL", "value": "true"}]},
        mem=1,
        percent=1,
        cores=101,
    )
    warnings = admit(pod("p", unheld, annotations={"nvidia.com/vgpu-mode": "mps"}))["warnings"]
    words = "vgpu-mode", "CUDA_DISABLE_CONTROL", "gpumem-percentage is ignored", "above 100"
    assert [word in each for word, each in zip(words, warnings, strict=True)] == [True] * 4


def test_the_chart_names_every_resource_and_every_grant():
    templates = ROOT / "deploy/chart/templates"
    helpers = (templates / "_helpers.tpl").read_text()
    counted = dict(re.findall(r"^(\w+): (\S+\.com/\S+)$", helpers, re.MULTILINE))
    assert counted == {name: row.resources.count for name, row in Config().rows.items()}
    suffixes = re.findall(r'resource" "([\w-]*)"', helpers)
    names = [name + suffix for name in counted.values() for suffix in suffixes]
    names += re.search(r'resource" "cores".*}}(.*)', helpers)[1].split()
    assert "gpuyard.io/{{ $vendor }}-milli" in helpers
    names += [f"gpuyard.io/{vendor}-milli" for vendor in counted]
    assert sorted(names) == sorted(dialect.resource_names(Config()))
    assert all(f'"{key}"' in (templates / "policies.yaml").read_text() for key in hami.PLACED)
