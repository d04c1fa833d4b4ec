"""Plans: their translation, what is refused, and settings. tests/engines runs them."""

import json
import warnings
from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_fields

from gpuyard import Check, File, Gpus, Mount
from gpuyard.compat.gpustack import deployer as api
from gpuyard.compat.gpustack import detector, envs, settings
from gpuyard.compat.gpustack.deployer import names
from gpuyard.compat.gpustack.deployer.files import plan_in
from gpuyard.compat.gpustack.deployer.translation import to_workload
from gpuyard.inputs.workload_file import opened_workload
from gpuyard.model.errors import InvalidInput

PLAN = {
    "name": "chat",
    "labels": {"app": "chat"},
    "instance_type": "a",
    "run_as_user": 1000,
    "fs_group": 5,
    "shm_size": 1 << 30,
    "sysctls": [{"name": "net.core.somaxconn", "value": "1024"}],
    "containers": [
        {"name": "fetch", "image": "gpustack/fetch:1", "profile": "Init"},
        {"name": "proxy", "image": "proxy", "profile": "Init", "restart_policy": "Always"},
        {
            "name": "server",
            "image": "server",
            "image_pull_policy": "Never",
            "execution": {
                "command": ["unused"],
                "command_script": "serve",
                "run_as_group": 7,
                "capabilities": {"add": ["IPC_LOCK"]},
            },
            "envs": [
                {"name": "MODE", "value": "010"},
                {
                    "name": "GPUSTACK_RUNTIME_DEPLOY_DEFAULT_CONTAINER_REGISTRY_PASSWORD",
                    "value": "p",
                },
            ],
            "resources": {"cpu": 1.5, "memory": 1 << 30, "amd.com/devices": "1, 0"},
            "files": [{"path": "/a", "content": "", "mode": 0o755}, {"path": "/b", "mode": 0o400}],
            "mounts": [
                {"path": "/models", "mode": "ReadOnlyMany"},
                {"path": "/scratch", "mode": "ReadWriteOnce", "volume": "v", "subpath": "x"},
            ],
            "ports": [{"internal": 80}, {"internal": 53, "external": 5353, "protocol": "UDP"}],
            "checks": [{"delay": 60, "retries": 6, "https": {"port": 80, "path": "health"}}],
        },
    ],
}


def plan_with(**container):
    return {
        "name": "w",
        "containers": [PLAN["containers"][0], {"name": "c", "image": "i"} | container],
    }


def translated(data):
    return to_workload(api.WorkloadPlan.from_dict(data), "overbook")


def read(path):
    with opened_workload(str(path), lambda root: plan_in(root, in_cluster=False)) as workload:
        return workload


def test_every_part_of_a_plan_arrives():
    workload = translated(PLAN)
    assert [(x.name, role) for _, x, role in workload.members()] == [
        ("fetch", "init"),
        ("proxy", "sidecar"),
        ("server", "main"),
    ]
    assert (workload.shm_size, workload.grace_seconds) == ("1073741824B", 30)
    assert (workload.extra_groups, workload.sysctls) == (("5",), {"net.core.somaxconn": "1024"})
    assert workload.init_containers[0].user == "1000"
    check = Check(https=80, path="/health", retries=6)
    expected = {
        "command": (),
        "script": "serve",
        "pull": "never",
        "restart": "always",
        "user": "1000",
        "group": "7",
        "cap_add": ("IPC_LOCK",),
        "env": {"MODE": "010"},
        "cpus": "1.500",
        "memory": "1073741824B",
        "gpus": Gpus(count=2, devices=[1, 0], vendor="amd", overbook=True),
        "files": (File(path="/a", content="", mode="755"),),
        "mounts": (
            Mount(path="/models", host_path="/models", read_only=True),
            Mount(path="/scratch", volume="v", subpath="x"),
            Mount(path="/b", host_path="/b", read_only=True),
        ),
        "ports": ("80:80/tcp", "5353:53/udp"),
        "readiness": check,
        "liveness": replace_fields(check, delay_seconds=60),
    }
    assert {name: getattr(workload.main, name) for name in expected} == expected
    counted = to_workload(api.WorkloadPlan.from_dict(PLAN), "count", in_cluster=True)
    assert counted.main.gpus == Gpus(count=2, vendor="amd")
    # FNV-1a's published value for "a".
    assert counted.labels["kueue.x-k8s.io/queue-name"] == "gpustack-fnv64-af63dc4c8601ec8c"


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        ({"gpustack.ai/devices": "all"}, Gpus(count="all", overbook=True)),
        ({"gpustack.ai/devices": ""}, None),
        ({"nvidia.com/gpu": 2}, Gpus(count=2, vendor="nvidia")),
        ({"hygon.com/dcu": "2"}, Gpus(count=2, vendor="hygon")),
        ({"hygon.com/hcu": "2"}, Gpus(count=2, vendor="hygon")),
        (
            {"huawei.com/npu.sliced": "1", "huawei.com/npu.sliced.memory-percentage": "50"},
            Gpus(vendor="ascend", memory="50%"),
        ),
        (
            {
                "nvidia.com/gpu.sliced": "1",
                "nvidia.com/gpu.sliced.memory-percentage": "25",
                "nvidia.com/gpu.sliced.cores-percentage": 30,
            },
            Gpus(vendor="nvidia", memory="25%", compute=30),
        ),
    ],
)
def test_ways_to_ask_for_devices(resources, gpus):
    assert translated(plan_with(resources=resources)).main.gpus == gpus


def in_cluster(taking="wait", **container):
    return to_workload(api.WorkloadPlan.from_dict(plan_with(**container)), taking, in_cluster=True)


def test_other_resources_pass_to_a_cluster_and_are_dropped_elsewhere():
    others = {"rdma/hca": 1, "hugepages-2Mi": "1Gi", "nvidia.com/hostdev": 2.0}
    resources = others | {"nvidia.com/devices": "0"}
    passed = in_cluster(resources=resources).main.cluster_resources
    assert passed == {"rdma/hca": "1", "hugepages-2Mi": "1Gi", "nvidia.com/hostdev": "2"}
    with pytest.warns(RuntimeWarning, match="is for Kubernetes, and has no effect"):
        assert translated(plan_with(resources=resources)).main.cluster_resources == {}

    hami = in_cluster(resources={"nvidia.com/gpu": 2, "nvidia.com/gpumem": 8000}).main
    assert (hami.gpus.count, hami.cluster_resources) == (2, {"nvidia.com/gpumem": "8000"})

    cut = {"nvidia.com/gpu.partitioned": "1", "nvidia.com/gpu.partitioned.mig-1g.20gb": "1"}
    assert in_cluster(resources=cut).main.cluster_resources == cut
    api.WorkloadPlan.from_dict(plan_with(resources=cut)).validate_and_default()
    with pytest.raises(InvalidInput, match="partitioned: is for Kubernetes only"):
        translated(plan_with(resources=cut))
    for wrong, message in (
        (cut | {"nvidia.com/devices": "0"}, "nvidia.com/gpu.partitioned: is given beside"),
        ({"rdma/hca": "many"}, "rdma/hca: 'many' is not a quantity"),
        ({"nvidia.com/gpus": 1}, "nvidia.com/gpus: is no resource"),
        ({"memroy": 1}, "memroy: is no resource"),
    ):
        with pytest.raises(InvalidInput, match=rf"^containers\[1\].resources.{message}"):
            in_cluster(resources=wrong)


@pytest.mark.parametrize(
    ("resources", "taking", "is_kept"),
    [
        ({"nvidia.com/devices": "0"}, "wait", True),
        ({"rdma/hca": 1}, "count", True),
        ({"nvidia.com/devices": "0"}, "count", False),
        ({"nvidia.com/gpu": 1}, "overbook", False),
        ({"nvidia.com/gpu.sliced": 1}, "wait", False),
        ({"nvidia.com/gpu.partitioned": 1}, "wait", False),
    ],
)
def test_privilege_does_not_undo_a_plugins_choice(resources, taking, is_kept):
    workload = in_cluster(taking, resources=resources, execution={"privileged": True})
    assert workload.main.privileged == is_kept


def test_a_slice_is_left_to_an_operator_that_offers_it():
    sliced = {"hygon.com/dcu.sliced": "1", "hygon.com/dcu.sliced.memory-percentage": "40"}
    plan = api.WorkloadPlan.from_dict(plan_with(resources=sliced, execution={"privileged": True}))
    theirs = to_workload(plan, "wait", in_cluster=True, offered={"hygon.com/dcu.sliced"}).main
    assert (theirs.gpus, theirs.cluster_resources, theirs.privileged) == (None, sliced, False)
    ours = to_workload(plan, "wait", in_cluster=True, offered={"hygon.com/dcu"}).main
    assert (ours.gpus, ours.cluster_resources) == (Gpus(vendor="hygon", memory="40%"), {})


def test_names_of_any_length_and_spelling_stay_apart():
    given = ["m" * 63, "m" * 63 + "-abcde", "m" * 63 + "-abcde-f0", "a/b:7b", "a/b/7b", "\u6a21"]
    own = [translated(plan_with() | {"name": name}).name for name in given]
    assert own[0] == given[0] and len(set(own)) == len(given)
    plan = api.WorkloadPlan.from_dict(plan_with() | {"name": given[2], "labels": {"of": given[1]}})
    workload = to_workload(plan, "wait", in_cluster=True)
    assert max(map(len, workload.labels.values())) <= 63
    assert names.recorded(workload.annotations) == {own[2]: given[2], own[1]: given[1]}
    assert translated(plan_with()).annotations == {}


def test_variables_that_hide_devices_or_are_the_deployers_own_are_left_out(monkeypatch):
    copied = {"GPUYARD_REGISTRY_PASSWORD": "p", "MLU_VISIBLE_DEVICES": "1", "HF_TOKEN": "t"}
    for name, value in copied.items():
        monkeypatch.setenv(name, value)
    hiding = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}
    choosing = {"HIP_VISIBLE_DEVICES": "0"}  # It stays, for the backend to refuse.
    given = [{"name": name, "value": x} for name, x in (copied | hiding | choosing).items()]
    assert translated(plan_with(envs=given)).main.env == {"HF_TOKEN": "t"} | choosing


def test_a_plan_comes_back_from_what_it_writes(tmp_path):
    plan = api.KubernetesWorkloadPlan.from_dict(PLAN)
    assert plan.containers[2].resources.cpu == 1.5
    assert type(plan).from_json("\ufeff" + plan.to_json()) == plan.from_dict(plan.to_dict()) == plan
    for text in plan.to_json(), plan.to_yaml().replace("mode: 493", "mode: 0755"):
        (tmp_path / "plan").write_text(text)
        assert read(tmp_path / "plan") == translated(PLAN)


MISTAKES = [
    ({"resorces": {}}, "resorces: unknown field\nDid you mean 'resources'"),
    ({"execution": {"privileged": "maybe"}}, "execution.privileged: 'maybe' is not valid"),
    ({"execution": {"command": "sleep 5"}}, "execution.command: 'sleep 5' is not valid"),
    ({"execution": {"run_as_user": True}}, "execution.run_as_user: "),
    ({"envs": [{"name": "A"}]}, "envs[0].value: is missing"),
    ({"restart_policy": "always"}, "restart_policy: 'always' is unknown"),
    ({"ports": [{"internal": 99999}]}, "ports[0]: "),
    ({"mounts": [{"path": "models"}]}, "mounts[0].path: "),
    ({"checks": [{"delay": 1}]}, "checks[0].http: a check needs exactly one kind"),
    ({"resources": {"memory": "lots"}}, "resources.memory: "),
    ({"resources": {"nvidia.com/device": "0"}}, "resources.nvidia.com/device: is no resource"),
    ({"resources": {"nvidia.com/gpu": "x"}}, "resources.nvidia.com/gpu: "),
    ({"resources": {"nvidia.com/gpu.sliced.cores-percentage": 1}}, "resources.nvidia.com/gpu.sl"),
]


@pytest.mark.parametrize(("fields", "message"), MISTAKES)
def test_a_mistake_is_refused_by_name_in_python_and_in_a_file(fields, message, tmp_path):
    with pytest.raises(api.OperationError) as caught:
        api.WorkloadPlan.from_dict(plan_with(**fields)).validate_and_default()
    assert str(caught.value).startswith(f"containers[1].{message}")
    (tmp_path / "plan.json").write_text(json.dumps(plan_with(**fields), indent=1))
    with pytest.raises(InvalidInput, match=r"plan.json:\d+: containers\[1\]") as caught:
        read(tmp_path / "plan.json")
    assert f"containers[1].{message}" in str(caught.value)


def test_objects_are_checked_as_data_is():
    container = api.Container("i", "c")
    plan = api.WorkloadPlan(name="w", containers=[container])
    misspelt = replace(plan)
    misspelt.host_netwrok = True
    counted = replace(container, resources=api.ContainerResources(**{"nvidia.com/devices": 1}))
    for wrong, message in (
        (misspelt, "host_netwrok: unknown field"),
        (replace(plan, host_network="false"), "host_network: 'false' is not valid"),
        (replace(plan, containers=container), "containers: .* is not valid"),
        (replace(plan, containers=[counted]), r"containers\[0\].resources.nvidia.com/devices: 1 "),
        (replace(plan, termination_grace_period_seconds=-1), "termination_grace_period_seconds: "),
        (replace(plan, name=None), "name: is missing"),
        (None, "top level: nothing"),
    ):
        with pytest.raises(api.OperationError, match=f"^{message}"):
            api.DockerDeployer().create(wrong)
    with pytest.raises(ValueError, match="not JSON"):
        api.WorkloadPlan.from_json("{")


def test_a_mistake_in_a_file_of_ours_is_not_taken_for_a_plan(tmp_path):
    (tmp_path / "w").write_text("containers: [{image: i, command: [x], envs: {A: b}}]")
    with pytest.raises(InvalidInput, match="Did you mean 'env'"):
        read(tmp_path / "w")


def test_settings_are_honoured_or_warned_of_once(monkeypatch):
    for name, value in {
        "DEPLOY_DEFAULT_CONTAINER_REGISTRY": "mirror.example",
        "DEPLOY_DEFAULT_CONTAINER_NAMESPACE": "own",
        "DEPLOY_CORRECT_RUNNER_IMAGE": "0",
        "DEPLOY_IMAGE_PULL_POLICY": "always",
        "DEPLOY_MIRRORED_DEPLOYMENT": "true",
        "DEPLOY_MIRRORED_DEPLOYMENT_IGNORE_VOLUMES": "/b;/a",
        "DEPLOY_NUMA_AFFINITY": "1",
        "DEPLOY_RESOURCE_KEY_MAP_CDI": "amd.com/devices=example.com/card",
        "DEPLOY_RESOURCE_KEY_MAP_RUNTIME_CLASS": "example.com/card=rocm",
        "DEPLOY_ASYNC": "0",
        "DEPLOI": "Docker",
    }.items():
        monkeypatch.setenv(envs.PREFIX + name, value)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found, _ = settings.current(), settings.current()
    assert [str(each.message).removeprefix(envs.PREFIX) for each in caught] == [
        "DEPLOY_ASYNC has no effect in gpuyard",
        "DEPLOI is not a setting",
    ]
    assert (found.registry, found.runner_images) == ("mirror.example", False)
    assert (found.mirror, found.mirror_ignore_mounts) == (True, ("/a", "/b"))
    assert found.vendors["amd"].given() == {"cdi_kind": "example.com/card", "runtime_class": "rocm"}
    workload = translated(PLAN)
    assert (workload.init_containers[0].image, workload.init_containers[0].pull) == (
        "own/fetch:1",
        "always",
    )
    assert workload.main.gpus.pin_cpus and workload.main.gpus.bind_memory


@pytest.mark.parametrize(
    ("name", "value"),
    [("DETECT", "nvdia"), ("DEPLOY_MIRRORED_DEPLOYMENT", "ture"), ("KUBERNETES_SERVICE_TYPE", "x")],
)
def test_a_wrong_setting_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv("GPUYARD_SIMULATE", "dgx-h100")
    monkeypatch.setenv(envs.PREFIX + name, value)
    with pytest.raises(api.OperationError, match=f"^{envs.PREFIX}{name}: '{value}'"):
        detector.detect_devices()


def test_without_an_engine_each_reason_is_given():
    assert api.supported_list() == []
    with pytest.raises(api.UnsupportedError, match=r"docker: .*no-engine.*kubernetes: .*podman: "):
        api.list_workloads()
