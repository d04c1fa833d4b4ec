"""A container's `Gpus`, in the way that its cluster understands. What a way lacks is refused."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.kubernetes import claims
from gpuyard.backends.kubernetes.naming import DRA_DRIVER, dns_label
from gpuyard.backends.kubernetes.node_discovery import NodeDiscovery, allocatable, published
from gpuyard.backends.kubernetes.pooling import POOL
from gpuyard.clients.kube.objects import Node, quantity
from gpuyard.hardware.vendors import Vendor, Vendors
from gpuyard.model import checks
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import GpuyardError, InvalidField, NeverFits, NoDevices, quote
from gpuyard.model.requests import Gpus, Request, Steps
from gpuyard.model.units import MIB
from gpuyard.model.workloads import changed_fields
from gpuyard.placement.allocator import place
from gpuyard.placement.filters import names_model
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal
from gpuyard.placement.resolve import POLICIES, resolve

_SHARE_FIELDS = ("memory", "compute")
# A slice's name rounds its memory up, by as much as this.
_NOMINAL_PART = 0.95


class Asked(Struct, frozen=True, kw_only=True):
    limits: dict[str, str] = {}
    env: dict[str, str] = {}
    # The `devices` of a ResourceClaim.
    claim: dict[str, Any] | None = None
    # The very cards, where it names whole ones on a node of our agent.
    card_ids: tuple[str, ...] = ()
    # The rest holds for the whole pod.
    annotations: dict[str, str] = {}
    runtime_class: str | None = None
    # A label, and the values that a node may have for it.
    node_label: tuple[str, tuple[str, ...]] | None = None
    needs_scheduler: bool = False
    vendor: str = ""
    # GPU nodes are often tainted with their resource's name.
    taint: str = ""


class _NotOffered(Exception):
    """The cluster has nothing of this vendor in this way."""


def request_of(gpus: Gpus) -> Request:
    memory_bytes, percent = gpus.memory_share()
    return Request(
        count=None if gpus.count == "all" else gpus.count,
        memory_bytes=memory_bytes,
        memory_percent=percent,
        compute_percent=gpus.compute,
        needs_hardware=gpus.isolation == "hardware",
    )


def _hardware(gpus: Gpus) -> tuple[str, ...]:
    """Return the isolation field's name, if it has the one value that a cluster can honour."""
    return ("isolation",) * (gpus.isolation == "hardware")


def _allow_only(gpus: Gpus, mode: str, *fields: str) -> None:
    for field in changed_fields(gpus):
        if field not in ("count", "vendor", *fields):
            remedy = "Leave it out."
            if field in _SHARE_FIELDS:
                remedy = "Ask for whole cards, or install gpuyard's chart."
            raise InvalidField(field, f"{mode} cannot honour this", remedy)


def _count(gpus: Gpus, counts: set[int]) -> int:
    if gpus.count != "all":
        return gpus.count
    if len(counts - {0}) != 1:
        raise InvalidField("count", "'all' differs between nodes", "Give a number, or --node.")
    return max(counts)


def _named_devices(gpus: Gpus) -> list[str]:
    words = [word.strip() for each in gpus.devices for word in str(each).split(",")]
    for word in (each for each in words if each.upper().startswith("MIG-")):
        problem = f"{quote(word)} is an instance, which may not outlive the request"
        raise InvalidField("devices", problem, "Ask for a slice by its memory.")
    return words


def _never(gpus: Gpus, why: str) -> NeverFits:
    cause = f"{request_of(gpus).describe()} can never fit on this cluster ({why})"
    return NeverFits(cause, "Change the request. With --cluster-devices it waits for a new node.")


def _on_shared_nodes(
    gpus: Gpus, vendor: Vendor, discovery: NodeDiscovery, hosts: Sequence[Inventory]
) -> tuple[int, list[str]]:
    """Return the request's count and the ids of its cards, by the rules of a single host."""
    named, counts, why = _named_devices(gpus), set(), ""
    ids: dict[str, None] = {}
    for inventory in hosts:
        try:
            request = resolve(replace(gpus, vendor=vendor.name), "main", inventory, Steps())
        except InvalidField as error:
            why = why or error.problem
            continue
        host = Host(inventory)
        if any(host.by_id[each].is_partition for each in request.device_ids if each in host.by_id):
            raise InvalidField("devices", "names a partition", "Ask for a slice by its memory.")
        placed = place(host, {}, request)
        if isinstance(placed, Refusal) and placed.permanent:
            why = why or placed.describe()
            continue
        counts.add(0 if isinstance(placed, Refusal) else len(placed))
        ids |= dict.fromkeys(request.device_ids)
        if not named and gpus.count != "all":
            break
    if hosts and not counts and discovery.is_needed:
        raise _never(gpus, why)
    return _count(gpus, counts), list(ids) or named


def _named_cards(gpus: Gpus, count: int, ids: list[str], hosts: Sequence[Inventory]) -> list[str]:
    """Return the cards that it must get.

    There are none if they are not whole or the scheduler has a choice.
    """
    cards = [card for host in hosts for card in host.devices if card.vendor == gpus.vendor]
    plain = [card.id for card in cards if not card.partition_mode]
    if gpus.count == "all" and not ids:
        ids = [card.id for card in cards]
    is_fixed = len(ids) == count and set(ids) <= set(plain)
    return ids if is_fixed and request_of(gpus).whole else []


def _by_shares(gpus: Gpus, vendor: Vendor, discovery: NodeDiscovery) -> Asked:
    names, hosts, has_hami = vendor.resources, [], False
    for node in discovery.nodes:
        found = published(node) if allocatable(node, names.count) else None
        if found and found.mode == "shared":
            hosts.append(found.inventory())
        elif not found and allocatable(node, names.count):
            has_hami |= f"hami.io/node-{vendor.name}-register" in node.metadata.annotations
    if discovery.is_needed and not (hosts or has_hami):
        raise _NotOffered
    ours: tuple[str, ...] = ("strict", "nics") if hosts or not has_hami else ()
    ours += _hardware(gpus) if vendor.name == "nvidia" else ()
    _allow_only(
        gpus, "a cluster", *_SHARE_FIELDS, "model", "devices", "policy", "strict_compute", *ours
    )
    count, ids = _on_shared_nodes(gpus, vendor, discovery, hosts)
    limits, (memory_bytes, percent) = {names.count: str(count)}, gpus.memory_share()
    if memory_bytes:
        limits[names.memory] = str(-(-memory_bytes // MIB))
    elif percent:
        if percent != int(percent):
            raise InvalidField("memory", "a cluster takes whole percentages", "Or write a size.")
        limits[names.memory_percent] = str(int(percent))
    if memory_bytes or percent:
        limits[names.compute] = str(gpus.compute or 0)
    # There, A10 matches an A100 too.
    models = {card.name for each in hosts for card in each.devices}
    model = gpus.model or ""
    unmeant = sorted(
        x for x in models if model and model.lower() in x.lower() and not names_model(x, model)
    )
    meant = sorted(
        x for x in models if model and names_model(x, model) and model.lower() not in x.lower()
    )
    if gpus.policy:
        checks.check_choice(gpus.policy, "policy", POLICIES)
    annotations = {
        names.type_filter: ",".join([model, *meant]),
        names.type_filter.replace("/use-", "/nouse-"): ",".join(unmeant),
        names.id_filter: ",".join(ids),
        "hami.io/gpu-scheduler-policy": gpus.policy,
        "nvidia.com/vgpu-mode": "mig" * len(_hardware(gpus)),
        "gpuyard.io/strict": "true" * gpus.strict,
        "gpuyard.io/nics": "true" * gpus.nics,
    }
    return Asked(
        limits=limits,
        card_ids=tuple(_named_cards(replace(gpus, vendor=vendor.name), count, ids, hosts)),
        env={"GPU_CORE_UTILIZATION_POLICY": "force"} if gpus.strict_compute else {},
        annotations={key: value for key, value in annotations.items() if value},
        needs_scheduler=True,
    )


def _slices(nodes: Sequence[Node], vendor: Vendor) -> Iterator[tuple[int, str, int]]:
    """Yield the memory, resource and count of each kind of partition on each node."""
    prefix = vendor.resources.partition_prefix
    for node in nodes if prefix else ():
        for name in (each for each in node.status.allocatable if each.startswith(prefix or "")):
            if (nominal := re.search(r"(\d+)gb", name)) and (count := allocatable(node, name)):
                told_mib = quantity(node.metadata.labels.get(f"{name}.memory", 0)) or 0
                yield int(told_mib * MIB or int(nominal[1]) * 1e9 * _NOMINAL_PART), name, count


def _counted_as(vendor: Vendor, discovery: NodeDiscovery) -> str | None:
    names = vendor.resources.count, *vendor.resources.other_counts
    return next((x for x in names if any(allocatable(node, x) for node in discovery.nodes)), None)


def _by_plugin(gpus: Gpus, vendor: Vendor, discovery: NodeDiscovery) -> Asked:
    mode = "the cluster's device plugin"
    names = replace(
        vendor.resources, count=_counted_as(vendor, discovery) or vendor.resources.count
    )
    whole = [node for node in discovery.nodes if allocatable(node, names.count)]
    slices = sorted(_slices(discovery.nodes, vendor))
    if discovery.is_needed and not (whole or slices):
        raise _NotOffered
    _named_devices(gpus)
    runtime_class = (
        names.runtime_class if discovery.has_runtime_class(names.runtime_class) else None
    )
    memory_bytes = gpus.memory_share()[0]
    if slices and (memory_bytes or not (gpus.memory or (whole and not _hardware(gpus)))):
        _allow_only(gpus, mode, "memory", *_hardware(gpus))
        count = _count(gpus, set())
        for size_bytes, name, offered in slices:
            if size_bytes >= (memory_bytes or 0) and offered >= count:
                return Asked(limits={name: str(count)}, runtime_class=runtime_class)
        raise _never(gpus, "no slice is that large, and its device plugin shares no card")
    _allow_only(gpus, mode, "model")
    node_label = None
    if gpus.model:
        if not (label := names.model_label):
            problem = f"{vendor.title}'s nodes have no label for it that gpuyard knows"
            raise InvalidField("model", problem, "Choose by a label, with --node-selector.")
        whole = [
            x
            for x in whole
            if names_model(x.metadata.labels.get(label, "").replace("_", " "), gpus.model)
        ]
        if not whole:
            problem = f"no node's label {label} names {quote(gpus.model)}"
            raise InvalidField("model", problem, "Choose by another label, with --node-selector.")
        node_label = label, tuple(sorted({node.metadata.labels[label] for node in whole}))
    counts = {allocatable(node, names.count) for node in whole}
    count = _count(gpus, counts)
    if discovery.is_needed and count > max(counts, default=0):
        raise _never(gpus, f"no node has more than {max(counts, default=0)} {names.count}")
    return Asked(
        limits={names.count: str(count)},
        runtime_class=runtime_class,
        node_label=node_label,
        taint=names.count,
    )


def _claim(gpus: Gpus, device_class: str, **more: object) -> dict[str, Any]:
    amount = {"allocationMode": "All"} if gpus.count == "all" else {"count": gpus.count}
    return {
        "requests": [
            {"name": "gpus", "exactly": {"deviceClassName": device_class, **amount, **more}}
        ]
    }


def _by_dra(gpus: Gpus, vendor: Vendor, discovery: NodeDiscovery) -> Asked:
    of_nodes: dict[str, list[claims.SliceDevice]] = {}
    for spec in (found.spec for found in discovery.slices if found.spec.driver == DRA_DRIVER):
        own_devices = (each for each in spec.devices if each.text("vendor") == vendor.name)
        of_nodes.setdefault(spec.node_name, []).extend(own_devices)
    by_node = list(of_nodes.values())
    theirs = vendor.resources.dra_driver
    if theirs and not any(by_node) and any(each.spec.driver == theirs for each in discovery.slices):
        _allow_only(gpus, f"the driver {theirs}")
        return Asked(claim=_claim(gpus, theirs), needs_scheduler=True)
    if not any(by_node) and discovery.is_needed:
        raise _NotOffered
    devices, ids = [each for own in by_node for each in own], _named_devices(gpus)
    can_share = not devices or any(
        each.allow_multiple_allocations or each.text("profile") for each in devices
    )
    fields = ("memory", *hardware) if (hardware := _hardware(gpus)) else _SHARE_FIELDS * can_share
    _allow_only(gpus, "this cluster's DRA", "model", "devices", *fields)
    memory_bytes, percent = gpus.memory_share()
    if hardware and percent:
        raise InvalidField("memory", "a claim for a partition needs bytes", "Write a size.")

    named_by = "card" if hardware else "id"

    def suits(device: claims.SliceDevice) -> bool:
        if hardware and not device.text("profile"):
            return False
        is_named = (not ids or device.text(named_by) in ids) and names_model(
            device.text("model"), gpus.model or ""
        )
        can_hold = device.allow_multiple_allocations or (
            device.text("profile") and not gpus.compute
        )
        return (
            is_named
            and bool(can_hold or not (memory_bytes or percent))
            and device.memory_bytes >= (memory_bytes or 0)
        )

    suitable = list(filter(suits, devices))
    least = 1 if gpus.count == "all" else gpus.count
    if discovery.is_needed and not any(sum(map(suits, own)) >= least for own in by_node):
        raise _never(gpus, "no node's resource slice has such devices")
    if percent:
        if len(sizes := {each.memory_bytes for each in suitable}) != 1:
            problem = "is a percentage of cards that differ in size, and a claim needs bytes"
            raise InvalidField("memory", problem, "Write a size, or name a model.")
        memory_bytes = request_of(gpus).bytes_of(*sizes)
    own = f'device.attributes["{DRA_DRIVER}"]'
    terms = [f"{own}.vendor == {json.dumps(vendor.name)}"]
    terms += [f"{own}.{named_by} in {json.dumps(ids)}"] * bool(ids)
    if gpus.model:
        models = sorted({each.text("model") for each in suitable}) or [gpus.model]
        terms.append(f"{own}.model in {json.dumps(models)}")
    more: dict[str, object] = {}
    is_shared = not devices or any(each.allow_multiple_allocations for each in devices)
    if hardware and not memory_bytes:
        terms.append(f'"profile" in {own}')
    elif memory_bytes and is_shared and not hardware:
        compute = {claims.COMPUTE: str(gpus.compute)} if gpus.compute else {}
        more["capacity"] = {"requests": {claims.MEMORY: str(memory_bytes), **compute}}
    elif memory_bytes:
        size = f'device.capacity["{DRA_DRIVER}"].memory.compareTo(quantity("{memory_bytes}"))'
        terms.append(f'"profile" in {own} && {size} >= 0')
    claim = _claim(
        gpus, DRA_DRIVER, selectors=[{"cel": {"expression": " && ".join(terms)}}], **more
    )
    if more and least > 1:
        claim["constraints"] = [{"distinctAttribute": f"{DRA_DRIVER}/id"}]
    return Asked(claim=claim, needs_scheduler=True)


def _by_variables(gpus: Gpus, vendor: Vendor, discovery: NodeDiscovery) -> Asked:
    """Ask through a runtime's variables. Nothing is booked, so the user names node and devices."""
    ids = _named_devices(gpus) or ["all"] * (gpus.count == "all")
    if discovery.is_needed and not (discovery.pinned and ids):
        raise _NotOffered
    if not (discovery.pinned and ids):
        problem = "with plain variables, nothing chooses a node or a device"
        raise InvalidField("devices", problem, "Give --node, and --device or --gpus all.")
    _allow_only(gpus, "a node without a device plugin", "devices", "overbook")
    if gpus.count != "all" and len(ids) < gpus.count:
        raise InvalidField("count", f"only {len(ids)} devices are named", "Name more.")
    if not vendor.injection.runtime_variable:
        problem = f"no variable is known that gives {vendor.title}'s devices to a container"
        raise InvalidField("vendor", problem, f"Set vendors.{vendor.name}.runtime_variable.")
    chosen, name = (
        ",".join(ids if gpus.count == "all" else ids[: gpus.count]),
        vendor.resources.runtime_class,
    )
    env = {vendor.injection.runtime_variable: chosen, **vendor.injection.runtime_env}
    return Asked(
        env=env | ({} if chosen == "all" else {"GPUYARD_DEVICES": chosen}),
        runtime_class=name if discovery.has_runtime_class(name) else None,
    )


MODES: dict[str, Callable[[Gpus, Vendor, NodeDiscovery], Asked]] = {
    "shares": _by_shares,
    "plugin": _by_plugin,
    "dra": _by_dra,
    "variables": _by_variables,
}


def ask(gpus: Gpus, mode: str, discovery: NodeDiscovery, rows: Vendors) -> Asked:
    """Ask in the first way and of the first vendor that can honour it.

    If none can, raise the first reason.
    """
    if gpus.vendor:
        checks.check_choice(gpus.vendor.lower(), "vendor", rows)
    vendors = [rows[gpus.vendor.lower()]] if gpus.vendor else list(rows.values())
    if not discovery.is_needed:
        vendors.sort(key=lambda each: not _is_present(each, discovery))
    refusals: list[GpuyardError] = []
    for name in MODES if discovery.is_needed else [mode]:
        # On a node that books its cards, variables would take them behind the plugin's back.
        for vendor in () if name == "variables" and refusals else vendors:
            try:
                with suppress(_NotOffered):
                    asked = MODES[name](gpus, vendor, discovery)
                    taint = asked.taint or vendor.resources.count
                    return replace(asked, vendor=vendor.name, taint=taint)
            except (InvalidField, NeverFits) as error:
                refusals.append(error)
    if refusals:
        raise refusals[0]
    where = f"node {discovery.pinned}" if discovery.pinned else "this cluster"
    raise NoDevices(
        f"{where} offers no {vendors[0].title + ' ' if gpus.vendor else ''}GPU",
        "Say how to ask with --cluster-devices, or name cards with --node and --device.",
    )


def pooled(asked: Mapping[str, Asked], owner: str, rows: Vendors) -> Mapping[str, Asked]:
    """Book once for the pod the whole cards that its containers name, since they may overlap."""
    vendors = {each.vendor for each in asked.values()}
    if len(asked) < 2 or len(vendors) > 1 or not all(x.card_ids for x in asked.values()):
        return asked
    names = rows[vendors.pop()].resources
    pool = {name: asked[name].card_ids for name in sorted(asked, key=lambda x: x != owner)}
    ids = dict.fromkeys(each for own in pool.values() for each in own)
    in_pod = {dns_label(name): own for name, own in pool.items()}
    common = {names.id_filter: ",".join(ids), POOL: json.dumps(in_pod)}
    # The others ask for one slot, without which the kubelet would not call the agent.
    counts = dict.fromkeys(pool, 1) | {next(iter(pool)): len(ids)}
    return {
        name: replace(
            each, limits={names.count: str(counts[name])}, annotations=each.annotations | common
        )
        for name, each in asked.items()
    }


def by_resources(
    resources: Mapping[str, str], discovery: NodeDiscovery, rows: Vendors
) -> Asked | None:
    """Return what these resources ask for, if devices, so that their plugin's variables stand."""
    for vendor in rows.values():
        if any(vendor.is_device_resource(x) and quantity(n) for x, n in resources.items()):
            name = vendor.resources.runtime_class
            return Asked(
                runtime_class=name if discovery.has_runtime_class(name) else None,
                vendor=vendor.name,
                taint=vendor.resources.count,
            )
    return None


def beside(asked: Asked, resources: Mapping[str, str], rows: Vendors) -> Asked:
    """Add `cluster_resources` to what `gpus` asks for, as HAMi's memory is added to a count."""
    for name in (each for each in resources if each in asked.limits):
        remedy = "Take it out of cluster_resources."
        raise InvalidField("count", f"is asked for as {name}, which is given too", remedy)
    may_be_a_share = any(map(rows[asked.vendor].is_device_resource, resources))
    return replace(asked, card_ids=()) if may_be_a_share else asked


def narrowed(asked: Asked, rows: Vendors) -> Asked:
    """Narrow a privileged container by variables, since it can open every device."""
    if not (named := asked.env.get("GPUYARD_DEVICES")):
        return asked
    # An index is the driver's, and CUDA would otherwise count the fastest card first.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if asked.vendor == "nvidia" else {}
    return replace(asked, env=asked.env | order | {rows[asked.vendor].selector_variable: named})


def _is_present(vendor: Vendor, discovery: NodeDiscovery) -> bool:
    return bool(_counted_as(vendor, discovery)) or any(
        d.text("vendor") == vendor.name for s in discovery.slices for d in s.spec.devices
    )
