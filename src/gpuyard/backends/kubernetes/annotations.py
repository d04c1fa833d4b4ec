"""What gpuyard writes on pods and nodes. docs/internals.md describes each."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from gpuyard.clients.kube.objects import Pod
from gpuyard.model.devices import (
    ComputeMode,
    Device,
    Fabric,
    Health,
    Inventory,
    Layout,
    Link,
    NumaNode,
    PciePath,
    Place,
    Topology,
)
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant, Role

GRANT, DEVICES, HOLDERS = (f"gpuyard.io/{name}" for name in ("grant", "devices", "holders"))
RETRIED = "gpuyard.io/retried-at"
VERSION = 1
_MOST_CARDS, _MOST_PARTITIONS, _MOST_PLACES = 64, 16, 64
RANGES = r"\A\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?){0,255}\Z"
Bytes = Annotated[int, Meta(ge=0, le=1 << 50)]
Small = Annotated[int, Meta(ge=0, le=1 << 16)]
Scaling = Annotated[float, Meta(ge=0.01, le=100)]
_EpochSeconds = Annotated[int, Meta(ge=0, le=1 << 34)]


class _Part(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    pass


class Versioned(_Part, frozen=True, kw_only=True):
    version: int


V = TypeVar("V", bound=Versioned)


class Holding(_Part, frozen=True, kw_only=True):
    """What is booked on one device."""

    memory_bytes: Bytes | None = None
    compute_percent: Annotated[int, Meta(ge=0, le=10_000)] | None = None
    whole: bool = False
    # Of a partition.
    card_id: str | None = None
    compute_units: Annotated[str, Meta(pattern=RANGES)] | None = None
    # Of a partition that the agent makes.
    place: Place | None = None

    @classmethod
    def of(cls, grant: Grant) -> "Holding":
        return cls(
            memory_bytes=grant.memory_bytes,
            compute_percent=grant.compute_percent or None,
            whole=grant.whole,
            card_id=None if grant.card_id == grant.device_id else grant.card_id,
            compute_units=grant.compute_units,
            place=grant.place,
        )

    def as_grant(self, device_id: str, container: str = "", role: Role = "main") -> Grant:
        return Grant(
            container=container,
            device_id=device_id,
            memory_bytes=self.memory_bytes,
            compute_percent=self.compute_percent,
            isolation="exclusive" if self.whole else "none",
            whole=self.whole,
            card_id=self.card_id or device_id,
            device_label="",
            role=role,
            compute_units=self.compute_units,
            place=self.place,
        )


class PodGrant(Versioned, frozen=True, kw_only=True):
    # So that a copy on another pod grants nothing.
    pod_uid: str
    containers: dict[str, dict[str, Holding]]


class Card(_Part, frozen=True, kw_only=True):
    """The facts of a `Device` that placement needs."""

    id: str
    vendor: str
    index: Small
    name: str
    memory_bytes: Bytes | None = None
    reserved_bytes: Bytes | None = None
    compute_mode: ComputeMode | None = None
    health: Health = "healthy"
    health_reason: str = ""
    unified_memory: bool = False
    drives_display: bool | None = None
    pci_address: str | None = None
    numa_node: int | None = None
    compute_units: Annotated[int, Meta(ge=0, le=4096)] | None = None
    compute_unit_group: Annotated[int, Meta(ge=1, le=4096)] | None = None
    # These three choose a runner image.
    runtime_version: str | None = None
    architecture: str | None = None
    variant: str | None = None
    gpu_instance_id: int | None = None
    serves_alone: bool = False
    partition_mode: str | None = None
    partitions: Annotated[tuple["Card", ...], Meta(max_length=_MOST_PARTITIONS)] = ()
    layout: Layout | None = None

    def __post_init__(self) -> None:
        profiles = self.layout.profiles if self.layout else ()
        is_sound = all(0 < x.memory_bytes <= 1 << 50 and x.size > 0 for x in profiles)
        if not is_sound or sum(len(each.starts) or 1 for each in profiles) > _MOST_PLACES:
            raise ValueError("a card has impossible profiles")
        if self.reserved_bytes and self.reserved_bytes >= (self.memory_bytes or 0):
            raise ValueError("a card's driver reserves all of its memory")

    @classmethod
    def of(cls, device: Device) -> "Card":
        """Return the device's card.

        It lacks what is temporary, which the holders' places stand for.
        """
        facts = {name: getattr(device, name) for name in cls.__struct_fields__}
        layout = device.layout if device.layout and device.layout.is_handed_over else None
        if layout:
            lasting = tuple(each for each in layout.instances if not each.is_temporary)
            layout = replace(layout, instances=lasting)
        partitions = tuple(cls.of(each) for each in device.partitions if not each.is_temporary)
        facts.update(partitions=partitions, layout=layout)
        return cls(**facts)

    def as_device(self) -> Device:
        partitions = tuple(each.as_device() for each in self.partitions)
        return replace(Device(**asdict(self)), partitions=partitions)


# Two positions in `cards`, the PCIe path, the fabric and its number of links.
CardLink = tuple[Small, Small, PciePath | None, Fabric | None, Small | None]


class NodeDevices(Versioned, frozen=True, kw_only=True):
    simulated: bool = False
    mode: Literal["shared", "whole", "dra"] = "shared"
    split_count: Annotated[int, Meta(ge=1, le=1000)] = 10
    memory_scaling: Scaling = 1
    compute_scaling: Scaling = 1
    cards: Annotated[tuple[Card, ...], Meta(max_length=_MOST_CARDS)] = ()
    links: tuple[CardLink, ...] = ()
    numa_nodes: tuple[NumaNode, ...] = ()
    nics: tuple[str, ...] = ()
    # By vendor: why its pods should not be sent here now.
    paused: dict[str, str] = {}
    # Where its agent keeps the ConfigMap with its history.
    history_namespace: str = ""

    def __post_init__(self) -> None:
        ids = [each.id for card in self.cards for each in (card, *card.partitions)]
        if len(set(ids)) < len(ids):
            raise ValueError("a device's id is repeated")
        if any(max(a, b) >= len(self.cards) for a, b, *_ in self.links):
            raise ValueError("a link names no card")

    def inventory(self) -> Inventory:
        links = tuple(
            Link(a=self.cards[a].id, b=self.cards[b].id, pcie=pcie, fabric=fabric, fabric_links=n)
            for a, b, pcie, fabric, n in self.links
        )
        return Inventory(
            simulated=self.simulated,
            devices=tuple(card.as_device() for card in self.cards),
            topology=Topology(links=links, numa_nodes=self.numa_nodes),
        )


def card_links(inventory: Inventory) -> tuple[CardLink, ...]:
    at = {card.id: position for position, card in enumerate(inventory.devices)}
    return tuple(
        (at[link.a], at[link.b], link.pcie, link.fabric, link.fabric_links)
        for link in inventory.topology.links
        if link.a in at and link.b in at
    )


class NodeHolder(_Part, frozen=True, kw_only=True):
    name: str
    # Its containers together, at their peak.
    devices: dict[str, Holding]
    # By device id, where that is known.
    used_bytes: dict[str, Bytes] = {}
    # When it was booked, and since when its devices have computed nothing.
    since: _EpochSeconds | None = None
    idle_since: _EpochSeconds | None = None
    # Of a local job.
    owner: str | None = None


class NodeHolders(Versioned, frozen=True, kw_only=True):
    # By pod UID, or by a local job's id.
    holders: dict[str, NodeHolder] = {}
    # By device id: what programs take beyond any booking.
    outside_bytes: dict[str, Bytes] = {}
    outside_work: tuple[str, ...] = ()


def encode(value: Versioned) -> str:
    return msgspec.json.encode(value).decode()


def decode(key: str, text: str, kind: type[V]) -> V:
    try:
        version = msgspec.json.decode(text, type=Versioned).version
        if version != VERSION:
            raise InvalidField(key, f"has version {version}, not {VERSION}", "Upgrade gpuyard.")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidField(key, f"is damaged ({error})") from None


def encode_grants(pod_uid: str, grants: Iterable[Grant]) -> str:
    containers: dict[str, dict[str, Holding]] = {}
    for grant in grants:
        containers.setdefault(grant.container, {})[grant.device_id] = Holding.of(grant)
    return encode(PodGrant(version=VERSION, pod_uid=pod_uid, containers=containers))


def grants_of(pod: Pod) -> Sequence[Grant] | None:
    """Return the pod's own grants, or None if it has none. Raise if they cannot be read."""
    if (text := pod.metadata.annotations.get(GRANT)) is None:
        return None
    found = decode(GRANT, text, PodGrant)
    if found.pod_uid != pod.metadata.uid:
        return None
    roles = pod.device_roles()
    holdings = [each for devices in found.containers.values() for each in devices.values()]
    if not holdings or found.containers.keys() - roles.keys():
        raise InvalidField(GRANT, "does not name this pod's containers")
    if not all(each.whole or each.memory_bytes for each in holdings):
        raise InvalidField(GRANT, "has a share without memory")
    return tuple(
        holding.as_grant(device_id, name, roles[name])
        for name, devices in found.containers.items()
        for device_id, holding in devices.items()
    )
