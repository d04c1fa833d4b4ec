"""Keeping a vendor's container runtime from giving devices to a container that asks for none.

NVIDIA's gives whatever NVIDIA_VISIBLE_DEVICES names, and every CUDA image sets that to `all`.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from gpuyard.clients.kube.objects import Pod, Resources, Variable, Wire, quantity
from gpuyard.cluster.config import Config
from gpuyard.cluster.scheduler.admission import ClusterView
from gpuyard.cluster.scheduler.patches import Asked, Patch, Review, Verdict, answer, appending
from gpuyard.hardware.vendors import Vendor


class _Capabilities(Wire, kw_only=True):
    add: list[str] | None = None


class _Security(Wire, kw_only=True):
    privileged: bool | None = None
    capabilities: _Capabilities = field(default_factory=_Capabilities)


class _Container(Wire, kw_only=True):
    name: str = ""
    env: list[Variable] | None = None
    resources: Resources = field(default_factory=Resources)
    security_context: _Security = field(default_factory=_Security)

    @property
    def is_privileged(self) -> bool:
        """Whether it can take any device anyway. NVIDIA's runtime draws the same line."""
        added = {
            x.upper().removeprefix("CAP_") for x in self.security_context.capabilities.add or ()
        }
        return bool(self.security_context.privileged or added & {"SYS_ADMIN", "ALL"})


class _Spec(Struct):
    containers: list[_Container] = []
    inits: list[_Container] = field(default_factory=list, name="initContainers")
    ephemeral: list[_Container] = field(default_factory=list, name="ephemeralContainers")


class _Pod(Struct):
    spec: _Spec = field(default_factory=_Spec)


def review(given: Review, config: Config, cluster: ClusterView) -> dict[str, Any]:
    return answer(given, lambda asked: _hide(asked, config, cluster))


def _hide(asked: Asked, config: Config, cluster: ClusterView) -> Verdict:
    patches: list[Patch] = []
    pod, warnings = asked.pod(), []
    node = cluster.node(name) if (name := _only_node(pod)) else None
    # Where no agent serves, the vendor's own plugin and monitors need the variable.
    if node and not node.host:
        return [], []
    # A node that is yet to join most likely has NVIDIA's cards.
    present = {"nvidia", *cluster.vendors()}
    vendors = [row for name, row in config.rows.items() if name in present]
    for path, container in _new_containers(asked):
        env = container.env or []
        count = len(env)
        for vendor in vendors:
            variable, nothing = vendor.injection.runtime_variable, vendor.injection.runtime_none
            if (
                not variable
                or container.is_privileged
                or _gets_devices(container, vendor, pod, cluster)
            ):
                continue
            entry = {"name": variable, "value": nothing}
            own = {at: each.value for at, each in enumerate(env) if each.name == variable}
            for at in (at for at, value in own.items() if value != nothing):
                patches.append({"op": "replace", "path": f"{path}/env/{at}", "value": entry})
                warnings.append(
                    f"container {container.name} asks for no {vendor.resources.count}, "
                    f"so its {variable} is set to {nothing}"
                )
            if not own:
                patches.append(appending(f"{path}/env", entry, is_first=not count))
                count += 1
    return patches, warnings


def _new_containers(asked: Asked) -> Iterator[tuple[str, _Container]]:
    """Yield the containers that this request adds, with the path of each."""
    spec = msgspec.json.decode(asked.object, type=_Pod).spec
    groups, known = {"containers": spec.containers, "initContainers": spec.inits}, set()
    if asked.operation != "CREATE":  # As `kubectl debug` does.
        groups = {"ephemeralContainers": spec.ephemeral}
        known = {x.name for x in msgspec.json.decode(asked.old_object, type=_Pod).spec.ephemeral}
    for group, containers in groups.items():
        for at, container in enumerate(containers):
            if container.name not in known:
                yield f"/spec/{group}/{at}", container


def _only_node(pod: Pod) -> str:
    """Return the one node that the pod can run on, if it names one as a DaemonSet's pod does."""
    required = pod.spec.affinity.node_affinity.required
    terms = (required and required.node_selector_terms) or ()
    named = [
        each.values[0]
        for each in (terms[0].match_fields if len(terms) == 1 else ())
        if each.operator == "In" and each.values and len(each.values) == 1
    ]
    return pod.spec.node_name or next(iter(named), "")


def _gets_devices(container: _Container, vendor: Vendor, pod: Pod, cluster: ClusterView) -> bool:
    """Whether a device plugin will answer for it, and so decides on the variable."""
    names, limits = vendor.resources, container.resources.limits
    asked = {x for x in limits if vendor.is_device_resource(x) and quantity(limits[x])}
    # A kubelet ignores a resource that it does not list, so only a scheduler vouches for others.
    if names.count in asked or pod.spec.node_name or not asked:
        return names.count in asked
    # HAMi's webhook, which may come after this one, adds the count to a share.
    return not asked <= set(names.names()) or any(
        node.has_hami and not node.host for node in cluster.nodes()
    )
