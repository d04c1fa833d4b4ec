"""The one allocator: filter, score, bind."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec.structs import replace

from gpuyard.model.requests import Grant, Isolation, Request
from gpuyard.placement.affinity import mask_of
from gpuyard.placement.binders import BINDERS, Choice
from gpuyard.placement.filters import (
    ALWAYS,
    EVEN_IF_OVERBOOKING,
    FILTERS,
    IGNORE_USE,
    Filter,
    Rejection,
    units_for,
)
from gpuyard.placement.host import IDLE, OWN_HOLDER, Host, Slot, Use, Uses
from gpuyard.placement.pools import (
    Pool,
    Search,
    families_in,
    family_of,
    suffices,
    tiers,
    without_integrated,
)
from gpuyard.placement.refusal import Refusal
from gpuyard.placement.scores import SCORES

_TAKEN_BY_ITSELF = Use(booked_whole=True, holders=(OWN_HOLDER,))


def place(
    host: Host, uses: Uses, request: Request, scored_on: Uses | None = None
) -> tuple[Grant, ...] | Refusal:
    """Return grants in device order, or why there are none. Scores judge `scored_on` if given."""
    if request.count == 0:
        return ()
    if host.planned and len(_singly(host, request)) > 1:
        return place_together(host, uses, [request], scored_on)
    rejections = reject(host, uses, request)
    if request.count is None:
        return _place_all(host, uses, request, _eligible(host, rejections), rejections)
    search = _search(host, uses, request, request.count, rejections)
    if len(search.free) >= search.count:
        chosen = _choose(search, uses if scored_on is None else scored_on)
        if chosen:
            return tuple(_grant(host.slots[at], uses, request) for at in sorted(chosen))
    return _refusal(search, rejections)


def fits(host: Host, uses: Uses, requests: Sequence[Request]) -> bool:
    """Whether `place_together` would succeed. For the usual request no devices are chosen."""
    if len(requests) != 1 or host.planned or requests[0].strict or not requests[0].count:
        return not isinstance(place_together(host, uses, requests), Refusal)
    request = requests[0]
    search = _search(host, uses, request, requests[0].count, reject(host, uses, request))
    return len(search.free) >= search.count and any(
        suffices(search, family) for family in families_in(search.free, request).values()
    )


def _eligible(host: Host, rejections: Mapping[str, Rejection]) -> Pool:
    never = {device_id for device_id, rejection in rejections.items() if rejection.permanent}
    return [slot for slot in host.slots if slot.device.id not in never] if never else host.slots


def _search(
    host: Host, uses: Uses, request: Request, count: int, rejections: dict[str, Rejection]
) -> Search:
    eligible = without_integrated(request, count, _eligible(host, rejections), rejections)
    free = [slot for slot in eligible if slot.device.id not in rejections]
    return Search(host, request, count, eligible, free, uses)


def place_together(
    host: Host, uses: Uses, requests: Sequence[Request], scored_on: Uses | None = None
) -> tuple[Grant, ...] | Refusal:
    """Place all of a workload's containers, or none."""
    if len(requests) == 1 and requests[0].role != "init" and not host.planned:
        return place(host, uses, requests[0], scored_on)
    if not (host.planned and any(each.may_make_partitions for each in requests)):
        return _in_turn(host, uses, requests, scored_on)
    # Partitions that are yet to be made overlap, so each is placed by itself, the largest first.
    by_size = sorted(requests, key=lambda each: -_least_bytes(host, each))
    singles = [single for each in by_size for single in _singly(host, each)]
    placed = _in_turn(host, uses, singles, scored_on)
    if not isinstance(placed, Refusal):
        return placed
    whole = next(each for each in requests if each.container == placed.request.container)
    placed = replace(placed, request=replace(placed.request, count=whole.count))
    if placed.permanent or len(singles) == 1:
        return placed
    is_sound = all(device.health != "unhealthy" for device in host.inventory.walk())
    if is_sound and isinstance(when_idle := _in_turn(host, {}, singles, None), Refusal):
        rule = "its partitions do not fit side by side"
        return replace(when_idle, request=placed.request, permanent=True, rule=rule)
    return placed


def _least_bytes(host: Host, request: Request) -> int:
    rejections = reject(host, {}, request)
    return min(
        (x.capacity_bytes or 0 for x in host.slots if x.device.id not in rejections), default=0
    )


def _singly(host: Host, request: Request) -> list[Request]:
    """Split a request that could have several partitions made into one each, of one vendor."""
    if not (request.may_make_partitions and request.count and request.count > 1):
        return [request]
    usable = (x for x in host.slots if x.place and not FILTERS["selected"](x, IDLE, request))
    if (slot := next(usable, None)) is None:
        return [request]
    single = replace(request, count=1, include_ids=(), vendor=slot.device.vendor)
    included = [replace(single, device_ids=(each,)) for each in request.include_ids]
    return included + [single] * (request.count - len(included))


def _in_turn(
    host: Host, uses: Uses, requests: Sequence[Request], scored_on: Uses | None
) -> tuple[Grant, ...] | Refusal:
    grants: tuple[Grant, ...] = ()
    for request in sorted(requests, key=lambda request: request.role == "init"):
        trial = dict(uses)
        beside = [
            grant
            for grant in grants
            if request.role != "init"
            or grant.role == "sidecar"
            or (grant.whole and grant.container == request.container)
        ]
        host.book(trial, beside, OWN_HOLDER)
        # All of its partitions are made at the start: one can be used again, but not cut anew.
        made = [grant for grant in grants if grant.place]
        for grant in made:
            others = set(host.with_overlapping(grant.device_id)) - {grant.device_id}
            trial |= {key: _TAKEN_BY_ITSELF for key in others if trial.get(key, IDLE).idle}
        first = next((grant for grant in grants if grant.container == request.container), None)
        if (
            first
            and request.one_numa_node
            and host.by_id[first.device_id].device.vendor == request.vendor
        ):
            numa_node = host.by_id[first.device_id].card.numa_node
            request = replace(request, numa_node=numa_node, strict=True)
        placed = place(host, trial, request, scored_on)
        if request.role == "init" and request.count and not request.device_ids:
            # On the devices of the main containers it costs nothing more.
            own = replace(request, device_ids=tuple(grant.device_id for grant in grants))
            reused = place(host, trial, own, scored_on)
            placed = placed if isinstance(reused, Refusal) else reused
        if isinstance(placed, Refusal):
            return placed
        grants += placed
    return grants


def reject(host: Host, uses: Uses, request: Request) -> dict[str, Rejection]:
    """Return the first reason against each device that has one."""
    rejections, slots, steps = _screen(host, request)
    return rejections | _filter(slots, steps, uses, request)


@lru_cache(64)
def _screen(host: Host, request: Request) -> tuple[dict[str, Rejection], Pool, list[Filter]]:
    """Run the filters that ignore use. Return their rejections, and the slots and filters left.

    The queue tries one request on many states of a host.
    """
    names = EVEN_IF_OVERBOOKING if request.overbook else ALWAYS.union(request.steps.filters)
    chosen = [name for name in FILTERS if name in names]
    rejections = _filter(host.slots, [FILTERS[x] for x in chosen if x in IGNORE_USE], {}, request)
    slots = [slot for slot in host.slots if slot.device.id not in rejections]
    return rejections, slots, [FILTERS[name] for name in chosen if name not in IGNORE_USE]


def _filter(
    slots: Pool, steps: Sequence[Filter], uses: Uses, request: Request
) -> dict[str, Rejection]:
    rejections = {}
    for slot in slots:
        use = uses.get(slot.device.id, IDLE)
        for step in steps:
            if rejection := step(slot, use, request):
                rejections[slot.device.id] = rejection
                break
    return rejections


def _place_all(
    host: Host, uses: Uses, request: Request, eligible: Pool, rejections: Mapping[str, Rejection]
) -> tuple[Grant, ...] | Refusal:
    """Grant every matching device that is not faulty."""
    wanted = [s for s in eligible if "unhealthy" not in (s.device.health, s.card.health)]
    if lacking := set(request.include_ids) - {slot.device.id for slot in wanted}:
        permanent = not lacking <= {slot.device.id for slot in eligible}
        rule = _must_include(host, sorted(lacking))
        return Refusal(
            host=host, request=request, rejections=rejections, permanent=permanent, rule=rule
        )
    if wanted and not any(slot.device.id in rejections for slot in wanted):
        return tuple(_grant(slot, uses, request) for slot in wanted)
    return Refusal(host=host, request=request, rejections=rejections, permanent=not eligible)


def _choose(search: Search, uses: Uses) -> Sequence[int]:
    host, request = search.host, search.request
    bind = BINDERS["affinity" if request.strict else request.steps.bind]
    if len(search.free) == search.count and not request.strict:
        families = families_in(search.free, request)
        is_enough = len(families) == 1 and suffices(search, search.free)
        return [slot.position for slot in search.free] if is_enough else ()
    for tier in tiers(search):
        found = []
        for pool in tier:
            if suffices(search, pool):
                choice = _choice(search, pool, uses)
                chosen = bind(choice)
                looseness = host.affinity.looseness(chosen)
                if not request.strict or looseness <= _ideal(search, pool[0]):
                    found.append((looseness, choice.cost(chosen), sorted(chosen)))
        if found:
            return min(found)[-1]
    return ()


def _choice(search: Search, pool: Pool, uses: Uses) -> Choice:
    host, request = search.host, search.request
    steps = [SCORES[name] for name in request.steps.scores]

    busy = Counter(s.card.id for s in host.slots if not uses.get(s.device.id, IDLE).idle)

    def use_of(slot: Slot) -> Use:
        use = uses.get(slot.device.id, IDLE)
        return replace(use, busy_siblings=busy[slot.card.id]) if slot.is_partition else use

    costs = {s.position: tuple([-step(s, use_of(s), request) for step in steps]) for s in pool}
    return Choice(
        candidates=sorted(costs, key=costs.__getitem__),
        required=tuple(host.by_id[device_id].position for device_id in request.include_ids),
        count=search.count,
        costs=costs,
        idle=mask_of(
            s.position for s in host.slots if use_of(s).idle and s.device.health != "unhealthy"
        ),
        affinity=host.affinity,
    )


def _ideal(search: Search, member: Slot) -> tuple[int, int, int]:
    """Return how tight a set the family of `member` could give if the host were idle."""
    family = families_in(search.eligible, search.request)[family_of(member, search.request)]
    return search.host.affinity.looseness(BINDERS["affinity"](_choice(search, family, {})))


def _refusal(search: Search, rejections: Mapping[str, Rejection]) -> Refusal:
    host, request = search.host, search.request
    possible, has_room = (
        any(suffices(search, family) for family in families_in(pool, request).values())
        for pool in (search.eligible, search.free)
    )
    available = search.free if possible else search.eligible
    ids, awaits_closer = {slot.device.id for slot in available}, False
    if lacking := [each for each in request.include_ids if each not in ids]:
        rule = _must_include(host, lacking)
    elif len(available) < search.count:
        rule = f"only {len(available)} could serve" if available and not possible else ""
    elif has_room:
        rule = "strict mode waits for devices that are as close together as this host allows"
        awaits_closer = True
    elif request.one_numa_node:
        rule = "the devices must be on one NUMA node"
    else:
        rule = "the devices must be of one vendor, and all cards or all partitions"
    return Refusal(
        host=host,
        request=request,
        rejections=rejections,
        permanent=not possible,
        rule=rule,
        awaits_closer=awaits_closer,
    )


def _must_include(host: Host, ids: Sequence[str]) -> str:
    labels = (host.by_id[each].label if each in host.by_id else each for each in ids)
    return f"it must include device {', '.join(labels)}"


def _grant(slot: Slot, uses: Uses, request: Request) -> Grant:
    whole = request.whole or slot.is_partition
    isolation: Isolation = "none"
    if whole and not (slot.shares_memory or request.overbook):
        isolation = "hardware" if slot.is_partition else "exclusive"
    units = None if whole else units_for(slot, uses.get(slot.device.id, IDLE), request)
    all_bytes = slot.capacity_bytes if slot.is_partition else slot.device.bookable_bytes
    return Grant(
        container=request.container,
        device_id=slot.device.id,
        memory_bytes=all_bytes if whole else request.bytes_of(slot.capacity_bytes or 0),
        compute_percent=None if whole else request.compute_percent,
        isolation=isolation,
        overbooks=request.overbook,
        isolation_note="it overbooks its devices" if request.overbook else "",
        whole=whole,
        card_id=slot.card.id,
        device_label=slot.label,
        role=request.role,
        strict_compute=not whole and request.caps_compute(masked=units is not None),
        compute_units=units,
        oversubscription=1 if whole else request.oversubscription,
        place=slot.place,
    )
