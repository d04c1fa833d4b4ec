"""A plan as a file for `gpuyard apply`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from typing import Any

from gpuyard.compat.gpustack.deployer import plan_fields, plans
from gpuyard.compat.gpustack.deployer.translation import in_terms_of, to_workload
from gpuyard.compat.gpustack.errors import InvalidValue
from gpuyard.compat.gpustack.records import Scalar, checked
from gpuyard.inputs.nodes import Node
from gpuyard.inputs.schema import IGNORED_PREFIXES
from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.workloads import Workload

_KINDS = plans.WorkloadPlan, plans.DockerWorkloadPlan, plans.KubernetesWorkloadPlan


def plan_in(root: Node, *, in_cluster: bool) -> AbstractContextManager[Workload] | None:
    """Read the file as a plan.

    None unless more of it speaks for one than for a workload of ours.
    """
    if not isinstance(data := _plain(root), dict):
        return None
    data = {key: value for key, value in data.items() if not key.startswith(IGNORED_PREFIXES)}
    kind = max(_KINDS, key=lambda each: len(_names(each) & data.keys()))
    votes = len(_names(kind) & data.keys()) - len(data.keys() & Workload.__struct_fields__)
    for each in _mappings(data.get("containers")):
        votes += len(each.keys() & _names(plan_fields.Container))
        votes -= len(each.keys() & Container.__struct_fields__)
        votes -= "name" not in each
        votes += len(_mappings(each.get("ports")))
        votes += sum("content" not in file for file in _mappings(each.get("files")))
        votes += sum(x.keys() == {"path"} or "mode" in x for x in _mappings(each.get("mounts")))
    return _read(checked(kind, data), in_cluster) if votes > 0 else None


@contextmanager
def _read(plan: plans.WorkloadPlan, in_cluster: bool) -> Iterator[Workload]:
    for name, setting in (
        ("service_type", "service_type"),
        ("resource_injection_policy", "cluster_devices"),
    ):
        if in_cluster and getattr(plan, name, None) not in (None, "ClusterIP", "Auto"):
            raise InvalidField(name, "is a setting for `apply`", f"Set {setting} instead.")
    try:
        workload = to_workload(plan, "wait" if in_cluster else "overbook", in_cluster=in_cluster)
    except InvalidValue as error:
        raise InvalidInput(*str(error).split("\n", 1)) from None
    with in_terms_of(plan):
        yield workload


def _names(kind: type) -> set[str]:
    return {each.name for each in fields(kind)}


def _mappings(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _plain(node: Node) -> object:
    if isinstance(node.value, dict):
        return {key: _plain(each) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return list(map(_plain, node.value))
    return None if node.value is None else Scalar(node.value)
