"""Which free devices may serve one request together, and which such pools are tried first."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuyard.model.requests import Request
from gpuyard.model.units import GIB
from gpuyard.placement import layouts
from gpuyard.placement.filters import Rejection
from gpuyard.placement.host import IDLE, Host, Slot, Uses

Pool = Sequence[Slot]
_Family = tuple[str, bool, int | None]


class Search(Struct, frozen=True):
    """One request against one state of the host, after filtering."""

    host: Host
    request: Request
    count: int
    # Devices that could serve it some day, and those that can now.
    eligible: Pool
    free: Pool
    uses: Uses


def without_integrated(
    request: Request, count: int, eligible: Pool, rejections: dict[str, Rejection]
) -> Pool:
    """Leave out integrated devices, unless they are named or no discrete card could serve."""
    discrete = [slot for slot in eligible if not slot.device.unified_memory]
    if len(discrete) in (0, len(eligible)) or request.device_ids or request.include_ids:
        return eligible
    if not any(len(family) >= count for family in families_in(discrete, request).values()):
        return eligible
    for slot in eligible:
        if slot.device.unified_memory:
            reason = "integrated, and only used when named or when no discrete card could serve"
            rejections[slot.device.id] = Rejection(reason, permanent=True)
    return discrete


def family_of(slot: Slot, request: Request) -> _Family:
    """Return the key of the devices that one program can use together.

    It can use neither two vendors' devices nor cards beside MIG instances.
    """
    numa_node = slot.card.numa_node if request.one_numa_node else None
    return slot.device.vendor, slot.is_partition, numa_node


def families_in(slots: Pool, request: Request) -> dict[_Family, list[Slot]]:
    families: dict[_Family, list[Slot]] = {}
    for slot in slots:
        families.setdefault(family_of(slot, request), []).append(slot)
    return families


def suffices(search: Search, pool: Pool) -> bool:
    ids = {slot.device.id for slot in pool}
    return len(pool) >= search.count and ids.issuperset(search.request.include_ids)


def _alike(search: Search, family: Pool) -> Iterator[Pool]:
    """Yield pools of cards of one model, or of the smallest partitions that suffice."""
    if family[0].is_partition:
        # In whole GiB, since a card's last partition can be a few MiB short of the others.
        size = {slot.position: round((slot.capacity_bytes or 0) / GIB) for slot in family}
        largest = sorted(size.values())[: search.count][-1]
        included = search.request.include_ids
        smallest = [s for s in family if size[s.position] <= largest or s.device.id in included]
        yield [slot for slot in smallest if not slot.place] or _best_to_make(search, smallest)
    elif search.count == 1:
        yield family
    else:
        for name in dict.fromkeys(slot.device.name for slot in family):
            yield [slot for slot in family if slot.device.name == name]


def _best_to_make(search: Search, planned: Pool) -> Pool:
    """Choose the smallest profile, where it keeps the most larger ones possible."""
    least = min(slot.device.compute_units or 0 for slot in planned)
    planned = [slot for slot in planned if (slot.device.compute_units or 0) == least]
    scores = search.request.steps.scores
    if "least-held" in scores:  # The queue is looking for the place that is nearest to free.
        return planned
    best: dict[str, tuple[tuple[int, tuple[int, ...]], Slot]] = {}
    free = {
        card_id: [x.place for x in slots if x.place and search.uses.get(x.device.id, IDLE).idle]
        for card_id, slots in search.host.planned.items()
    }
    for slot in planned:
        assert slot.place
        harm = layouts.harm(slot.card, slot.place, free[slot.card.id])
        if slot.card.id not in best or harm < best[slot.card.id][0]:
            best[slot.card.id] = harm, slot
    # Between cards, one place of a large profile is worth more than any number of smaller ones.
    fewest = min(losses for (_, losses), _ in best.values())
    return [slot for (_, lost), slot in best.values() if lost == fewest or "spread" in scores]


def tiers(search: Search) -> Iterator[list[Pool]]:
    """Yield pools to choose within, most wanted first. A later tier serves if no earlier can."""
    request = search.request
    scopes = [search.free]
    if request.numa_node is not None:
        scopes.insert(0, [s for s in search.free if s.device.numa_node == request.numa_node])
    for scope in scopes:
        families = families_in(scope, request)
        # A size goes to a partition if one fits, which keeps whole cards for who needs them.
        # A percentage fits any partition, and would be far less than was meant.
        for partitions in (True, False) if request.memory_bytes else (False, True):
            kind = [family for (_, split, _), family in families.items() if split == partitions]
            yield [pool for family in kind for pool in _alike(search, family)]
            yield list(kind)
