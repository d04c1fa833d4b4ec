"""The few fields of Kubernetes' objects that gpuyard reads."""

import re
from collections.abc import Iterator
from datetime import datetime
from decimal import ROUND_UP, Decimal
from functools import lru_cache

from msgspec import Struct, field

from gpuyard.model.requests import Role

Quantities = dict[str, str | int | float]
_QUANTITY = r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)([A-Za-z]*)"
_MULTIPLIERS = {
    **{unit: Decimal(1000) ** at for at, unit in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
    **{f"{unit}i": Decimal(1024) ** at for at, unit in enumerate("KMGTPE", 1)},
}


class Wire(Struct, rename="camel", kw_only=True, gc=False):
    pass


class Reference(Wire, kw_only=True):
    name: str = ""
    uid: str = ""
    # Of a claim: the request in it that a container uses, and the object that a pod means by it.
    request: str = ""
    resource_claim_name: str = ""


def _seconds(timestamp: str | None) -> float | None:
    try:
        return datetime.fromisoformat(timestamp).timestamp() if timestamp else None
    except (ValueError, OverflowError):
        return None


class Metadata(Wire, kw_only=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Reference] = []

    @property
    def created_at(self) -> float | None:
        """The time of its creation, in seconds since the epoch."""
        return _seconds(self.creation_timestamp)

    @property
    def deleted_by(self) -> float | None:
        """The end of its grace period, if it is being deleted."""
        return _seconds(self.deletion_timestamp)

    @property
    def owner_uids(self) -> list[str]:
        return [each.uid for each in self.owner_references]


class Object(Wire, kw_only=True):
    metadata: Metadata = field(default_factory=Metadata)


class Resources(Wire, kw_only=True):
    limits: Quantities = {}
    requests: Quantities = {}
    claims: list[Reference] = []


class Variable(Wire, kw_only=True):
    name: str = ""
    value: str = ""


class SecurityContext(Wire, kw_only=True):
    privileged: bool | None = None


class Port(Wire, kw_only=True):
    host_port: int = 0
    protocol: str = "TCP"


class Container(Wire, kw_only=True):
    name: str = ""
    image: str = ""
    env: list[Variable] = []
    resources: Resources = field(default_factory=Resources)
    ports: list[Port] = []
    restart_policy: str | None = None
    readiness_probe: Wire | None = None
    security_context: SecurityContext | None = None

    @property
    def variables(self) -> dict[str, str]:
        return {each.name: each.value for each in self.env}

    @property
    def is_privileged(self) -> bool:
        return bool(self.security_context and self.security_context.privileged)


class Requirement(Wire, kw_only=True):
    key: str = ""
    # In place of the key, in a quota's scope selector.
    scope_name: str = ""
    operator: str = ""
    values: list[str] | None = None


class Selector(Wire, kw_only=True):
    """A label selector, a node selector's term or a scope selector."""

    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []
    match_fields: list[Requirement] = []


class NodeSelector(Wire, kw_only=True):
    node_selector_terms: list[Selector] | None = None


class PodTerm(Wire, kw_only=True):
    label_selector: Selector | None = None
    topology_key: str = ""
    namespaces: list[str] = []
    namespace_selector: Selector | None = None


class Preference(Wire, kw_only=True):
    """A weighted term. That of a node affinity is in `preference`."""

    weight: int = 1
    preference: Selector = field(default_factory=Selector)
    pod_affinity_term: PodTerm = field(default_factory=PodTerm)


_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Wire, kw_only=True):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: list[Preference] = field(default_factory=list, name=_PREFERRED)


class PodAffinity(Wire, kw_only=True):
    required: list[PodTerm] = field(default_factory=list, name=_REQUIRED)
    preferred: list[Preference] = field(default_factory=list, name=_PREFERRED)


class Affinity(Wire, kw_only=True):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class Spread(Wire, kw_only=True):
    when_unsatisfiable: str = ""


class Taint(Wire, kw_only=True):
    """A node's taint or, with an operator, a pod's toleration."""

    key: str = ""
    value: str = ""
    effect: str = ""
    operator: str = ""


class Volume(Wire, kw_only=True):
    persistent_volume_claim: Wire | None = None


class PodSpec(Wire, kw_only=True):
    containers: list[Container] = []
    init_containers: list[Container] = []
    node_name: str = ""
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = field(default_factory=Affinity)
    tolerations: list[Taint] = []
    topology_spread_constraints: list[Spread] = []
    volumes: list[Volume] = []
    overhead: Quantities = {}
    resources: Resources = field(default_factory=Resources)
    active_deadline_seconds: int | None = None
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30
    image_pull_secrets: list[Reference] = []
    scheduling_gates: list[Reference] = []
    resource_claims: list[Reference] = []


class PodStatus(Wire, kw_only=True):
    phase: str = ""
    reason: str = ""
    nominated_node_name: str = ""
    resource_claim_statuses: list[Reference] = []
    start_time: str | None = None

    @property
    def started_at(self) -> float | None:
        """When its kubelet took it, from which its deadline counts."""
        return _seconds(self.start_time)


class Pod(Object, kw_only=True):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def title(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def path(self) -> str:
        return pod_path(self.metadata.namespace, self.metadata.name)

    @property
    def local_uid(self) -> str:
        """What its kubelet calls it, which differs for a static pod."""
        mirrored = self.metadata.annotations.get("kubernetes.io/config.mirror", "")
        return mirrored if re.fullmatch("[0-9a-f]{32}", mirrored) else self.metadata.uid

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    def members(self) -> Iterator[tuple[str, Container, Role]]:
        """Yield each container in the order of starting, with its place in the spec."""
        for at, each in enumerate(self.spec.init_containers):
            role: Role = "sidecar" if each.restart_policy == "Always" else "init"
            yield f"spec.initContainers[{at}]", each, role
        for at, each in enumerate(self.spec.containers):
            yield f"spec.containers[{at}]", each, "main"

    def container(self, name: str) -> Container:
        """Return the container of that name, or else a blank one."""
        return next((each for _, each, _ in self.members() if each.name == name), Container())

    def claims_of(self, container: Container) -> list[tuple[str, str]]:
        """Return the name of each claim that it uses, with the request if it names one."""
        known = (*self.spec.resource_claims, *self.status.resource_claim_statuses)
        objects = {each.name: each.resource_claim_name for each in known}
        return [(objects.get(each.name, ""), each.request) for each in container.resources.claims]

    def device_roles(self) -> dict[str, Role]:
        """Return the roles.

        A sidecar after every init container with devices counts as a main one.
        """
        roles: dict[str, Role] = {}
        precedes_init = False
        for _, container, role in reversed(list(self.members())):
            precedes_init |= role == "init" and any("/" in x for x in container.resources.limits)
            roles[container.name] = role if role == "init" or precedes_init else "main"
        return roles

    def requested(self, resource: str) -> Decimal:
        """Return what Kubernetes charges. An init container runs beside the sidecars before it."""
        lasting = peak = Decimal()
        for _, container, role in self.members():
            amount = quantity(container.resources.requests.get(resource, 0)) or Decimal()
            peak = max(peak, lasting + amount)
            lasting += 0 if role == "init" else amount
        peak = quantity(self.spec.resources.requests.get(resource, 0)) or peak
        return peak + (quantity(self.spec.overhead.get(resource, 0)) or 0)


class NodeStatus(Wire, kw_only=True):
    allocatable: Quantities = {}
    capacity: Quantities = {}


class NodeSpec(Wire, kw_only=True):
    taints: list[Taint] = []
    unschedulable: bool = False

    @property
    def all_taints(self) -> tuple[Taint, ...]:
        """Its taints, with the one that a cordon stands for."""
        cordon = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
        return (*self.taints, *[cordon] * self.unschedulable)


class Node(Object, kw_only=True):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class QuotaSpec(Wire, kw_only=True):
    hard: Quantities = {}
    scopes: list[str] = []
    scope_selector: Selector = field(default_factory=Selector)


class QuotaStatus(Wire, kw_only=True):
    used: Quantities = {}


class Quota(Object, kw_only=True):
    spec: QuotaSpec = field(default_factory=QuotaSpec)
    status: QuotaStatus = field(default_factory=QuotaStatus)


class BudgetSpec(Wire, kw_only=True):
    selector: Selector | None = None


class BudgetStatus(Wire, kw_only=True):
    disruptions_allowed: int = 0


class Budget(Object, kw_only=True):
    """A PodDisruptionBudget."""

    spec: BudgetSpec = field(default_factory=BudgetSpec)
    status: BudgetStatus = field(default_factory=BudgetStatus)


class LeaseSpec(Wire, kw_only=True):
    holder_identity: str = ""


class Lease(Object, kw_only=True):
    spec: LeaseSpec = field(default_factory=LeaseSpec)


def segment(name: str) -> str:
    """Quote a name as one part of a path, whatever it holds."""
    from urllib.parse import quote

    return quote(name, safe="").replace(".", "%2E") if name in (".", "..") else quote(name, safe="")


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{segment(namespace)}/pods/{segment(name)}"


@lru_cache(4096)
def quantity(value: str | int | float) -> Decimal | None:
    """Parse a quantity. None if it is not one, or is too large for Kubernetes itself."""
    if not (match := re.fullmatch(_QUANTITY, str(value)[:64], re.ASCII)):
        return None
    try:
        amount = Decimal(match[1]) * _MULTIPLIERS[match[2]]
        return amount.quantize(_MULTIPLIERS["m"], rounding=ROUND_UP)
    except (ArithmeticError, KeyError):
        return None
