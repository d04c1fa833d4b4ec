"""gpustack-runtime's API in a cluster."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gpuyard.compat.gpustack import deployer as api
from tests.kube.test_backend import stock_node  # noqa: F401
from tests.support.cli import eventually
from tests.support.engines import IMAGE
from tests.support.kube import HOSTS
from tests.support.moving import run_platform_script
from tests.support.pods import SHOW, STAY


@pytest.fixture(autouse=True)
def chosen(cli, kube, monkeypatch):
    for name, value in {"NAMESPACE": kube.namespace, "NODE_NAME": "node2"}.items():
        monkeypatch.setenv(f"GPUSTACK_RUNTIME_KUBERNETES_{name}", value)
        cli.env[f"GPUSTACK_RUNTIME_KUBERNETES_{name}"] = value


def test_a_script_needs_only_its_import_changed(cli, kube):
    found = run_platform_script(cli, "1")
    assert found == {"deployer": "kubernetes", "devices": [HOSTS["node2"].devices[1].id]}
    assert kube.leftovers() == []


def test_containers_on_one_card_and_an_image_that_is_missing(kube):
    named = {"head": [1], "server": [0, 1]}
    showing = api.ContainerExecution(command=["sh", "-c", f"{SHOW}; {STAY}"])
    sharers = [
        api.Container(
            IMAGE,
            name,
            execution=showing,
            resources={"nvidia.com/devices": ",".join(map(str, own)), "ephemeral-storage": "1Mi"},
        )
        for name, own in named.items()
    ]
    api.create_workload(api.WorkloadPlan(name="pair", containers=sharers))
    container = api.Container(
        f"{IMAGE}-absent",
        "c",
        image_pull_policy="Never",
        resources=api.ContainerResources(**{"nvidia.com/devices": "0,1"}),
        ports=[api.ContainerPort(80)],
    )
    plan = api.KubernetesWorkloadPlan(
        name="w", containers=[container], service_type="NodePort", resource_injection_policy="Env"
    )
    with pytest.raises(api.OperationError, match="hides the devices"):
        api.create_workload(plan)
    container.execution = api.ContainerExecution(privileged=True)
    api.create_workload(plan)
    eventually(lambda: api.get_workload("w").state == "Failed")
    status = api.get_workload("w")
    assert status.state_message.startswith("cannot pull") and status.namespace == kube.namespace
    assert [(each.exit_code, each.reason) for each in status.exits] == [(None, "ErrImagePull")]
    assert "NVIDIA_VISIBLE_DEVICES\n      value: 0,1" in api.inspect_workload("w")
    service = kube.http.get(f"/api/v1/namespaces/{kube.namespace}/services/w").json()
    assert service["spec"]["type"] == "NodePort"

    assert kube.running("pair")["spec"]["containers"][0]["resources"]["limits"] == {
        "ephemeral-storage": "1Mi",
        "nvidia.com/gpu": "2",
        "gpuyard.io/nvidia-milli": "2k",
    }
    for name, own in named.items():
        seen, cards = kube.seen_by("pair", name), [HOSTS["node2"].devices[at] for at in own]
        assert (set(seen.ids), seen.minors) == (
            {x.id for x in cards},
            {x.minor_number for x in cards},
        )
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(api.delete_workload, grace_period_seconds=0), ("w", "pair")))
    assert kube.leftovers() == []


def test_beside_a_vendors_plugin(kube, stock_node, monkeypatch):  # noqa: F811
    def spec(policy):
        container = api.Container(
            IMAGE,
            "c",
            execution=api.ContainerExecution(privileged=True),
            resources=api.ContainerResources(**{"gpustack.ai/devices": "1"}),
        )
        name = policy.lower()
        api.create_workload(
            api.KubernetesWorkloadPlan(
                name=name, containers=[container], resource_injection_policy=policy
            )
        )
        path = f"/api/v1/namespaces/{kube.namespace}/pods/{name}"
        found = kube.http.get(path).json()["spec"]
        kube.http.delete(path, params={"gracePeriodSeconds": 0})
        (made,) = found["containers"]
        assert made.get("securityContext", {}).get("privileged", False) == (policy == "Auto")
        return {x["name"]: x.get("value") for x in made.get("env", ())}, made["resources"]

    stock_node("stock", **{"nvidia.com/gpu": "2"})
    monkeypatch.setenv("GPUSTACK_RUNTIME_KUBERNETES_NODE_NAME", "stock")
    env, resources = spec("Auto")
    assert (env["NVIDIA_VISIBLE_DEVICES"], env["CUDA_VISIBLE_DEVICES"], resources) == ("1", "1", {})
    env, resources = spec("KDP")
    assert (resources["limits"], "CUDA_VISIBLE_DEVICES" in env) == ({"nvidia.com/gpu": "1"}, False)


def test_a_long_name_and_a_slice_of_gpustacks_operator(kube, stock_node, monkeypatch):  # noqa: F811
    name = "Qwen3-Coder-" + "x" * 51 + "-prefill-k3x9a-f0"
    sliced = {"hygon.com/dcu.sliced": "1", "hygon.com/dcu.sliced.memory-percentage": "40"}
    stock_node("stock", **dict.fromkeys(sliced, "100"))
    monkeypatch.setenv("GPUSTACK_RUNTIME_KUBERNETES_NODE_NAME", "stock")
    labels = {"model-instance-name": name}
    container = api.Container(IMAGE, "default", resources=api.ContainerResources(sliced))
    api.create_workload(api.WorkloadPlan(name=name, labels=labels, containers=[container]))
    assert [(x.name, x.labels) for x in api.list_workloads(labels=labels)] == [(name, labels)]
    assert api.get_workload(name).annotations == {}
    path = f"/api/v1/namespaces/{kube.namespace}/pods"
    (pod,) = kube.http.get(path).json()["items"]
    kube.http.delete(f"{path}/{pod['metadata']['name']}", params={"gracePeriodSeconds": 0})
    assert pod["spec"]["containers"][0]["resources"]["limits"] == sliced
