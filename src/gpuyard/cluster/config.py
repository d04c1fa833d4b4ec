"""The cluster's configuration file, which the agent and the scheduler share."""

from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from gpuyard.hardware.vendors import Vendors, vendors_of
from gpuyard.model import checks
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Steps
from gpuyard.model.vendor_terms import VendorTerms
from gpuyard.placement.host import Sharing
from gpuyard.placement.resolve import check_steps

CONFIG_VERSION = 1
Mode = Literal["shared", "whole", "dra"]
# Node labels whose equal values mean closeness, closest first: NVLink, the network, the region.
_TOPOLOGY_LABELS = (
    "nvidia.com/gpu.clique",
    "accelerator.topograph.run/domain",
    *(f"fabric.topograph.run/tier-{tier}" for tier in range(3)),
    *(f"network.topology.nvidia.com/{tier}" for tier in ("accelerator", "leaf", "spine")),
    *(f"cloud.google.com/gce-topology-{tier}" for tier in ("subblock", "block")),
    *(f"topology.k8s.aws/network-node-layer-{tier}" for tier in (3, 2, 1)),
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
)


class NodeTerms(Struct, frozen=True, kw_only=True):
    """The settings that can differ from node to node. None leaves a field as the cluster has it."""

    mode: Mode | None = None
    split_count: int | None = None
    memory_scaling: float | None = None
    compute_scaling: float | None = None
    exclude_devices: tuple[str, ...] | None = None
    partition_devices: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.split_count is not None:
            checks.check_integer(self.split_count, "split_count", 1, 1000)
        for name in ("memory_scaling", "compute_scaling"):
            if (factor := getattr(self, name)) is not None and not 0.01 <= factor <= 100:
                raise InvalidField(name, f"{factor} is not possible", "Use 0.01 to 100.")


class Defaults(Struct, frozen=True, kw_only=True):
    """The amounts for an NVIDIA container that leaves them out. A memory of 0 is all of it."""

    count: int = 1
    memory_mib: int = 0
    compute_percent: int = 0

    def __post_init__(self) -> None:
        checks.check_integer(self.count, "count", 1, 64)
        checks.check_integer(self.memory_mib, "memory_mib", 0, 1 << 24)
        checks.check_integer(self.compute_percent, "compute_percent", 0, 100)


class Choosing(Struct, frozen=True, kw_only=True):
    """How the devices of one resource are chosen within a node."""

    filters: tuple[str, ...] = ()
    scores: tuple[str, ...] = Steps().scores
    bind: str = Steps().bind
    strict: bool = False

    def __post_init__(self) -> None:
        check_steps(self.steps)

    @property
    def steps(self) -> Steps:
        return Steps(filters=self.filters, scores=self.scores, bind=self.bind)


class Autoscaler(Struct, frozen=True, kw_only=True):
    """What cluster-autoscaler is told, beyond the kubelet's slots."""

    milli_requests: bool = True
    full_after_seconds: float = 60
    keep_above: float = 0.49

    def __post_init__(self) -> None:
        checks.check_seconds(self.full_after_seconds, "full_after_seconds", 0.1)
        if not 0 <= self.keep_above <= 1:
            raise InvalidField("keep_above", f"{self.keep_above} is not possible", "Use 0 to 1.")


class Config(Struct, frozen=True, kw_only=True, dict=True):
    version: int = CONFIG_VERSION
    mode: Mode = "shared"
    split_count: int = 10
    memory_scaling: float = 1
    compute_scaling: float = 1
    exclude_devices: tuple[str, ...] = ()
    partition_devices: tuple[str, ...] = ()
    nodes: dict[str, NodeTerms] = {}
    resources: dict[str, Choosing] = {}
    evict_after_seconds: float = 30
    recovery_seconds: float = 60
    unregistered_seconds: float = 60
    look_seconds: float = 5
    scheduler_name: str = "gpuyard-scheduler"
    policy: str = "priced"
    defaults: Defaults = Defaults()
    katalyst_units_per_gpu: int = 100
    vendors: dict[str, VendorTerms] = {}
    topology_labels: tuple[str, ...] = _TOPOLOGY_LABELS
    autoscaler: Autoscaler = Autoscaler()

    def __post_init__(self) -> None:
        NodeTerms(**{name: getattr(self, name) for name in NodeTerms.__struct_fields__})
        checks.check_integer(self.version, "version", 1, CONFIG_VERSION)
        checks.check_integer(self.katalyst_units_per_gpu, "katalyst_units_per_gpu", 1, 999_999)
        for name in (
            "evict_after_seconds",
            "recovery_seconds",
            "unregistered_seconds",
            "look_seconds",
        ):
            checks.check_seconds(getattr(self, name), name, 0.1)
        known = self.vendor_of
        for name in self.resources:
            checks.check_choice(name, f"resources.{name}", known)

    @cached_property
    def rows(self) -> Vendors:
        return vendors_of(self.vendors)

    @cached_property
    def vendor_of(self) -> dict[str, str]:
        """Each vendor's name, by the resource that the kubelet counts."""
        return {row.resources.count: name for name, row in self.rows.items()}

    def for_node(self, name: str) -> "Config":
        own = asdict(self.nodes.get(name, NodeTerms()))
        found = replace(self, **{key: value for key, value in own.items() if value is not None})
        if found.mode == "whole":
            return replace(found, split_count=1, memory_scaling=1, compute_scaling=1)
        return found

    @staticmethod
    def cards_resource(vendor: str) -> str:
        """Return the node resource by which other schedulers count a vendor's idle cards."""
        return f"gpuyard.io/{vendor}-cards"

    def choosing(self, vendor: str) -> Choosing:
        return self.resources.get(self.rows[vendor].resources.count, _USUAL)

    @property
    def sharing(self) -> Sharing:
        return Sharing(
            memory_scaling=self.memory_scaling,
            compute_scaling=self.compute_scaling,
            most_holders=None if self.mode == "dra" else self.split_count,
        )


_USUAL = Choosing()


def read_config(path: str | None) -> Config:
    if path is None:
        return Config()
    from gpuyard.inputs import schema, yaml_reader
    from gpuyard.inputs.text import read_file

    root = yaml_reader.parse(read_file(path), path)
    with schema.locating(root, path):
        schema.check_version(root, CONFIG_VERSION)
        return schema.build(Config, root)
