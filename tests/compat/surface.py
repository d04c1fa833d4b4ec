"""Prints, as JSON, the interface of the package that the argument names."""

import dataclasses
import enum
import inspect
import json
import sys
from importlib import import_module


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    listed = [[x.name, x.kind.name, repr(x.default)] for x in parameters if x.name != "self"]
    return {"is_async": inspect.iscoroutinefunction(function), "parameters": listed}


def default(field):
    value = (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
    return "required" if value is dataclasses.MISSING else value


def describe(value):
    if inspect.isfunction(inspect.unwrap(value)):
        return signature(value)
    if not inspect.isclass(value) or value is str:
        return {}
    if issubclass(value, enum.Enum):
        return {"members": [[each.name, each.value, str(each)] for each in value]}
    if dataclasses.is_dataclass(value) and not issubclass(value, dict):
        own = [each for each in dataclasses.fields(value) if not each.name.startswith("_")]
        methods = "to_dict to_json to_yaml from_dict from_json name_rfc1123_guard stringify"
        return {
            "fields": [[each.name, default(each)] for each in own],
            "methods": [name for name in methods.split() if hasattr(value, name)],
        }
    return {"is_error": issubclass(value, Exception), "is_dict": issubclass(value, dict)}


found = {}
for name in ("", ".cmds", ".detector", ".deployer", ".deployer.cdi"):
    module = import_module(sys.argv[1] + name)
    found |= {f"{name}.{each}": describe(getattr(module, each)) for each in module.__all__}
envs = import_module(f"{sys.argv[1]}.envs")
found |= {f".envs.{each}": {} for each in dir(envs)}
versions = "1.0", "v1.0.0", "1.0.rc1", "1.0-beta2", "1.0.post1", "12.8", "12.10", "8.3.rc1", "8.3"
compare = import_module(f"{sys.argv[1]}.deployer.__utils__").compare_versions
found["versions"] = [[compare(a, b) for b in versions] for a in versions]
socs = "Ascend910A", "Ascend910B", "Ascend910B3", "Ascend310P3", "Ascend310B1", "Ascend910_9391"
variant = import_module(f"{sys.argv[1]}.detector.ascend").get_ascend_cann_variant
found["variants"] = [variant(each) for each in (*socs, "", "other")]
found["keys"] = envs.GPUSTACK_RUNTIME_DETECT_BACKEND_MAP_RESOURCE_KEY
found["kinds"] = envs.GPUSTACK_RUNTIME_DEPLOY_RESOURCE_KEY_MAP_CDI

api = import_module(f"{sys.argv[1]}.deployer")
for kind in api.DockerDeployer, api.PodmanDeployer, api.KubernetesDeployer:
    found |= {f"{kind.__name__}.{name}": {} for name in dir(kind) if not name.startswith("_")}
    found[f"{kind.__name__} allows instances"] = kind().allowed_mig_devices
container = api.Container(
    "image",
    "name",
    execution=api.ContainerExecution(command=["a"], args=[]),
    resources=api.ContainerResources(cpu=2),
    ports=[api.ContainerPort(80)],
    checks=[api.ContainerCheck(1, None, 3, 4, http=api.ContainerCheckHTTP(80))],
)
plan = api.WorkloadPlan(name="w", labels={}, containers=[container])
found["plan"] = [plan.to_dict(), json.loads(plan.to_json())]
found["status"] = api.WorkloadStatus("w", "now").to_json()
print(json.dumps(found))
