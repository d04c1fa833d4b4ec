"""Admission: refuse what cannot mean anything, fill in the rest, and send the pod to us."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from gpuyard.backends.kubernetes.annotations import GRANT
from gpuyard.backends.kubernetes.naming import QUEUE_LABEL
from gpuyard.clients.kube.objects import Container, Pod, quantity
from gpuyard.cluster import aliases, dialect, hami
from gpuyard.cluster.autoscaling import milli_of, milli_resource
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler import quotas
from gpuyard.cluster.scheduler.admission import ClusterView
from gpuyard.cluster.scheduler.handover import HAMI_SCHEDULER, Handover, has_vendors
from gpuyard.cluster.scheduler.membership import gang_of
from gpuyard.cluster.scheduler.patches import (
    Asked,
    Patch,
    Review,
    Verdict,
    answer,
    appending,
    path_of,
    removing,
    requiring,
    setting,
)
from gpuyard.cluster.scheduler.shared_memory import shared_memory
from gpuyard.cluster.scheduler.ungranted import whole_requests
from gpuyard.hardware.vendors import VENDORS
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.requests import Request

_TAKEN_OVER = ("", "default-scheduler", HAMI_SCHEDULER)
_HAMIS_OWN = (
    "hami.io/",
    "nvidia.com/vgpu-mode",
    *(
        f"{vendor.resources.type_filter.partition('/')[0]}/{word}-"
        for vendor in VENDORS.values()
        for word in ("use", "nouse")
    ),
)


class Webhook:
    def __init__(self, config: Config, cluster: ClusterView) -> None:
        self._config, self._cluster = config, cluster
        self._handover = Handover(config, cluster)
        self._own_resources = {
            name
            for row in config.rows.values()
            for name in (milli_resource(row), config.cards_resource(row.name))
        }

    def review(self, given: Review) -> dict[str, Any]:
        return answer(given, lambda x: self._admit(x) if x.operation == "CREATE" else ([], []))

    def _admit(self, asked: Asked) -> Verdict:
        pod, config = asked.pod(), self._config
        copied = [key for key in (GRANT, *hami.PLACED) if key in pod.metadata.annotations]
        patches = [removing("/metadata/annotations", key) for key in copied]
        warnings = [f"{key} was removed, since only the scheduler writes it" for key in copied]
        requests = dialect.wish_of(pod, config).requests
        is_ours = pod.spec.scheduler_name in (*_TAKEN_OVER, config.scheduler_name)
        is_in_gang = is_ours and gang_of(pod) is not None
        to_us = setting("/spec/schedulerName", config.scheduler_name)
        if not requests:
            return patches + [to_us] * (is_in_gang and not pod.spec.node_name), warnings
        if (passed_on := self._handover.patches(asked, pod, requests)) is not None:
            return [*patches, *passed_on], warnings

        has_quota = self._cluster.has_quota(pod)
        if node_name := pod.spec.node_name:
            if is_ours and _names_a_share(pod, requests, config):
                remedy = "Use a nodeSelector on kubernetes.io/hostname."
                problem = "skips the scheduler, which grants shares"
                raise InvalidField("spec.nodeName", problem, remedy)
            is_ours = has_quota
        if is_ours:
            patches.append(to_us)
        elif _names_a_share(pod, requests, config):
            warnings.append("another scheduler grants no share, so it gets whole cards")
        charged = requests if is_ours else whole_requests(pod, config)
        if over := self._cluster.excess(pod, quotas.least_charge(charged)):
            raise GpuyardError(over)
        if node_name and is_ours:
            that_node = {"key": "metadata.name", "operator": "In", "values": [node_name]}
            patches += [
                removing("/spec", "nodeName"),
                requiring(asked, "matchFields", dict(that_node)),
            ]
            warnings.append("spec.nodeName became a node affinity, so that the GPU quota can hold")
        elif has_quota and not is_ours:
            patches += _gated(pod)
        for place, container, _ in pod.members():
            own = [each for each in charged if each.container == container.name]
            patches += self._filled_in(pod, place, container, own, is_ours=is_ours)
        patches += self._without_runtime_class(asked, pod, requests)
        if (is_ours or node_name) and not dialect.is_ignored(pod):
            patches += shared_memory(asked)
        return patches, [*warnings, *_warnings(pod, config, copied)]

    def _filled_in(
        self, pod: Pod, place: str, container: Container, own: Sequence[Request], *, is_ours: bool
    ) -> Iterator[Patch]:
        """Yield the patches of one container's resources.

        The count makes the kubelet call the agent, and the kubelet adds up memory and compute.
        """
        given, changed = container.resources, {}
        for vendor in (self._config.rows[name or ""] for name in {x.vendor for x in own}):
            names, requests = vendor.resources, [x for x in own if x.vendor == vendor.name]
            is_counted = not any(
                aliases.is_alias(name, vendor) and quantity(n) for name, n in given.limits.items()
            )
            if is_counted and names.count not in given.limits:
                changed[names.count] = requests[0].count or 1
            size = int(quantity(given.limits.get(names.memory, 0)) or 0)
            if (size_mib := dialect.as_mib(size)) <= dialect.MOST_MIB < size:
                changed[names.memory] = size_mib
            if (quantity(given.limits.get(names.compute, 0)) or 0) > 100:
                changed[names.compute] = 100
            if is_ours:
                if (milli := milli_of(requests)) and self._tells_autoscaler(pod, requests):
                    changed[milli_resource(vendor)] = milli
            elif (
                is_counted
                and not pod.spec.node_name
                and self._cluster.counts_cards(pod, vendor.name)
            ):
                changed[self._config.cards_resource(vendor.name)] = requests[0].count or 1
        for kind, amounts in (("limits", given.limits), ("requests", given.requests)):
            kept = {name: x for name, x in amounts.items() if name not in self._own_resources}
            if (wanted := kept | {name: str(n) for name, n in changed.items()}) != amounts:
                yield setting(f"{path_of(place)}/resources/{kind}", wanted)

    def _tells_autoscaler(self, pod: Pod, requests: Sequence[Request]) -> bool:
        """Whether the pod may have a resource of ours.

        A node group with no node has no template that lists it, and Kueue has no quota for it.
        """
        if not self._config.autoscaler.milli_requests or QUEUE_LABEL in pod.metadata.labels:
            return False
        return any(has_vendors(x, requests) and x.admits(pod) for x in self._cluster.nodes())

    def _without_runtime_class(
        self, asked: Asked, pod: Pod, requests: Sequence[Request]
    ) -> Iterator[Patch]:
        """Drop the vendor's RuntimeClass, whose handler a node with an agent need not have."""
        name = msgspec.json.decode(asked.object, type=_WithRuntime).spec.runtime_class_name
        for vendor in {each.vendor or "" for each in requests} if name else ():
            is_vendors = self._config.rows[vendor].has_runtime(name) and not pod.spec.overhead
            if is_vendors and (pod.spec.node_name or self._cluster.counts_cards(pod, vendor)):
                yield removing("/spec", "runtimeClassName")


class _Runtime(msgspec.Struct, rename="camel"):
    runtime_class_name: str | None = None


class _WithRuntime(msgspec.Struct):
    spec: _Runtime


def _names_a_share(pod: Pod, requests: Sequence[Request], config: Config) -> bool:
    """Whether it asks for what only the extender grants. The agent serves an alias by itself."""
    rows = config.rows.values()
    counted = {
        (container.name, vendor.name)
        for place, container, _ in pod.members()
        for vendor in rows
        if dialect.amounts_of(place, container, vendor, config)
    }
    return any(
        (x.needs_hardware or not x.whole) and (x.container, x.vendor) in counted for x in requests
    )


def _gated(pod: Pod) -> Iterator[Patch]:
    gates = [gate.name for gate in pod.spec.scheduling_gates]
    if quotas.GATE not in gates:
        yield appending("/spec/schedulingGates", {"name": quotas.GATE}, is_first=not gates)


def _warnings(pod: Pod, config: Config, removed: Sequence[str]) -> Iterator[str]:
    known = {*dialect.honoured_annotations(), *removed}
    for key in pod.metadata.annotations:
        if key.startswith(_HAMIS_OWN) and key not in known:
            yield f"the annotation {key} is not honoured"
    for mode in sorted(dialect.modes_of(pod.metadata.annotations).difference(dialect.MODES)):
        yield f"{mode[:20]!r} in the annotation {dialect.MODE} is not honoured"
    for place, container, _ in pod.members():
        if container.variables.get("CUDA_DISABLE_CONTROL", "").lower() == "true":
            yield f"{place}: CUDA_DISABLE_CONTROL is not honoured"
        for vendor in config.rows.values():
            given, names = dialect.amounts_of(place, container, vendor, config), vendor.resources
            if given and given.memory_bytes and given.memory_percent:
                yield f"{place}: {names.memory_percent} is ignored beside {names.memory}"
            if given and (given.compute_percent or 0) > 100:
                yield f"{place}: {names.compute} above 100 counts as 100"
