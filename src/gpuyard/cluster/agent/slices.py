"""The node's devices as ResourceSlices."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from gpuyard.backends.kubernetes.claims import COMPUTE, MEMORY
from gpuyard.backends.kubernetes.naming import DRA_API, DRA_DRIVER, dra_device_name
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Object, Wire
from gpuyard.model.devices import Place
from gpuyard.model.errors import ClusterError
from gpuyard.model.units import MIB
from gpuyard.placement.affinity import Level
from gpuyard.placement.host import Host, Slot

Json = dict[str, Any]
# Where shared counters go: Kubernetes 1.34 wants them in their devices' slice, and 1.35 in another.
Counting = Literal["together", "apart", "none"]
PATH = f"/apis/{DRA_API}/resourceslices"
_MOST_DEVICES, _MOST_CHARACTERS = 128, 64


class Offer(Struct, frozen=True):
    device: Json
    card_id: str
    # Of a partition that is made when a claim gets it.
    place: Place | None


class _Pool(Wire, kw_only=True):
    generation: int = 0


class _Spec(Wire, kw_only=True):
    pool: _Pool


class Published(Object, kw_only=True):
    spec: _Spec | None = None


def selector(node: str) -> dict[str, str]:
    return {"fieldSelector": f"spec.nodeName={node},spec.driver={DRA_DRIVER}"}


def _size(size_bytes: int) -> str:
    return str(size_bytes) if size_bytes % MIB else f"{size_bytes // MIB}Mi"


def _device(host: Host, slot: Slot) -> Json:
    device, card = slot.device, slot.card
    linked = next(group for group in host.affinity.groups[Level.LINK] if group >> slot.position & 1)
    facts: dict[str, str | int | None] = {
        "id": device.id,
        "vendor": device.vendor,
        "model": device.name,
        "index": device.index,
        "card": card.id,
        "profile": device.profile,
        "numaNode": card.numa_node,
        "resource.kubernetes.io/pcieRoot": host.inventory.topology.pcie_roots.get(card.id),
        "linkGroup": (linked & -linked).bit_length() - 1,
    }
    attributes = {
        name: {"int": value} if isinstance(value, int) else {"string": value[:_MOST_CHARACTERS]}
        for name, value in facts.items()
        if value is not None
    }
    found: Json = {"name": dra_device_name(device.id), "attributes": attributes}
    if slot.capacity_bytes:
        found["capacity"] = {MEMORY: {"value": _size(slot.capacity_bytes)}}
    if slot.capacity_bytes and not slot.is_partition:
        # A claim that names no memory takes all of it, and one that names no compute takes none.
        policy = {"default": "0", "validRange": {"min": "0", "max": "100", "step": "1"}}
        compute = {"value": str(max(slot.compute_percent, 100)), "requestPolicy": policy}
        found["capacity"][COMPUTE] = compute
        memory = found["capacity"][MEMORY]
        memory["requestPolicy"] = {"default": memory["value"], "validRange": {"min": "1Mi"}}
        # A server without consumable capacity drops this and the policies.
        found["allowMultipleAllocations"] = True
    return found


def devices_of(host: Host, closed_cards: Collection[str]) -> list[Offer]:
    usable = (
        x for x in host.slots if x.device.health != "unhealthy" and not x.device.partition_mode
    )
    return [
        Offer(_device(host, slot), slot.card.id, slot.place)
        for slot in usable
        if slot.card.id not in closed_cards
    ]


def _counters(places: Iterable[Place]) -> Json:
    slices = sorted({at for x in places for at in range(x.start, x.start + x.size)})
    return {f"memory-slice-{at}": {"value": "1"} for at in slices}


def contents(offers: Sequence[Offer], counting: Counting) -> Iterator[Json]:
    """Yield what each slice holds. Partitions yet to be made draw on their card's counters."""
    plain, by_card = [], dict[str, list[tuple[Json, Place]]]()
    for offer in offers:
        if offer.place:
            by_card.setdefault(offer.card_id, []).append((offer.device, offer.place))
        else:
            plain.append(offer.device)
    for planned in by_card.values() if counting == "none" else ():
        # Without counters they must not overlap, which leaves those of the smallest profile.
        taken: list[Place] = []
        for device, place in planned:
            if not any(map(place.overlaps, taken)):
                taken.append(place)
                plain.append(device)
    for start in range(0, len(plain), _MOST_DEVICES):
        yield {"devices": plain[start : start + _MOST_DEVICES]}
    for card_id, planned in () if counting == "none" else by_card.items():
        name = dra_device_name(card_id)
        counters = {
            "sharedCounters": [{"name": name, "counters": _counters(x for _, x in planned)}]
        }
        devices = [
            device | {"consumesCounters": [{"counterSet": name, "counters": _counters([place])}]}
            for device, place in planned
        ]
        parts: list[Json] = [counters, {"devices": devices}]
        yield from parts if counting == "apart" else [parts[0] | parts[1]]


def _slices(node: Object, held: Sequence[Json], generation: int) -> Iterator[Json]:
    name = node.metadata.name
    owner = {
        "apiVersion": "v1",
        "kind": "Node",
        "name": name,
        "uid": node.metadata.uid,
        "controller": True,
    }
    for each in held:
        yield {
            "metadata": {
                "generateName": f"{name[:40].rstrip('.-')}-gpuyard-",
                "ownerReferences": [owner],
            },
            "spec": {
                "driver": DRA_DRIVER,
                "nodeName": name,
                "pool": {"name": name, "generation": generation, "resourceSliceCount": len(held)},
                **each,
            },
        }


def _counting(api: Api, node: Object, offers: Sequence[Offer]) -> Counting:
    """Find by a dry run how the server takes counters.

    One without partitionable devices drops them and says nothing.
    """
    if not (planned := [each for each in offers if each.place][:1]):
        return "none"
    (trial,) = _slices(node, list(contents(planned, "together")), 1)
    try:
        answer = api.call("POST", PATH, trial, query={"dryRun": "All"})
    except ClusterError as error:
        if error.status != 422:
            raise
        return "apart"
    return "together" if b'"sharedCounters":' in answer else "none"


def publish(api: Api, node: Object, devices: Sequence[Offer]) -> list[str]:
    """Publish a new generation of slices, delete the old one, and return the new UIDs."""
    old: list[Published] = []
    try:
        api.list_into(PATH, selector(node.metadata.name), Published, old.append)
    except ClusterError as error:
        if devices or error.status != 404:
            raise
    generation = 1 + max((each.spec.pool.generation for each in old if each.spec), default=0)
    held = list(contents(devices, _counting(api, node, devices)))
    made = [api.create(PATH, each, Object) for each in _slices(node, held, generation)]
    for found in old:
        try:
            api.call("DELETE", f"{PATH}/{found.metadata.name}")
        except ClusterError as error:
            if error.status != 404:
                raise
    return [each.metadata.uid for each in made]
