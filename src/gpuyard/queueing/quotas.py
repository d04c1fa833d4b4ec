"""Per-user caps. A card counts once, however many shares or partitions of it a user holds."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuyard.inputs.rules import Allowance, Rules
from gpuyard.ledger.entries import Entry
from gpuyard.model.devices import Device, Inventory
from gpuyard.model.requests import Grant, Request, at_peak
from gpuyard.model.units import format_bytes
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host, Use, Uses
from gpuyard.placement.refusal import Refusal
from gpuyard.system.procfs import user_name

Placed = tuple[Grant, ...] | Refusal


class Account:
    """What one user holds, against what they may."""

    def __init__(self, host: Host, uid: int, allowance: Allowance) -> None:
        self._host, self._uid, self.allowance = host, uid, allowance
        self._cards: set[str] = set()
        self.held_bytes = 0
        self._own_uses: dict[str, Use] = {}

    def add(self, grants: Sequence[Grant]) -> None:
        if self.allowance.is_capped:
            self._cards |= {grant.card_id for grant in grants}
            self.held_bytes += memory_of(grants)
            self._host.book(self._own_uses, grants, "its owner")

    def within_cap(self, uses: Uses, requests: Sequence[Request], placed: Placed) -> Placed:
        """Apply the cap to `placed`, the answer without one.

        If both stand in the way, name the cap.
        """
        if not self.allowance.is_capped:
            return placed
        if not isinstance(placed, Refusal):
            return self._narrowed(uses, requests, placed)
        # Would the cap stop it even if everyone else were gone?
        alone = place_together(self._host, self._own_uses, requests)
        if not isinstance(alone, Refusal):
            alone = self._narrowed(self._own_uses, requests, alone)
            return alone if isinstance(alone, Refusal) else placed
        idle = place_together(self._host, {}, requests)
        if isinstance(idle, Refusal):
            return placed
        cards = len(self._cards) + len({grant.card_id for grant in idle})
        return self._refusal(requests, cards, idle) or placed

    def _narrowed(
        self, uses: Uses, requests: Sequence[Request], placed: tuple[Grant, ...]
    ) -> Placed:
        """Place again on the owner's own or smaller devices, if the best ones are over the cap."""
        if not (refusal := self._excess(requests, placed)):
            return placed
        if any(request.count is None for request in requests):
            return refusal
        again = place_together(self._host, uses, small := list(map(self._small_enough, requests)))
        if self.allowance.devices is not None and not isinstance(again, Refusal):
            wanted = list(dict.fromkeys([*self._cards, *(grant.card_id for grant in again)]))
            allowed = wanted[: self.allowance.devices]
            others = [card.id for card in self._host.inventory.devices if card.id not in allowed]
            again = place_together(self._host, uses, [_without(each, others) for each in small])
        return refusal if isinstance(again, Refusal) or self._excess(requests, again) else again

    def _small_enough(self, request: Request) -> Request:
        if self.allowance.memory_bytes is None or not request.count:
            return request
        room_bytes = (self.allowance.memory_bytes - self.held_bytes) // request.count
        sizes = ((x.device.id, request.bytes_of(x.capacity_bytes or 0)) for x in self._host.slots)
        return _without(request, [key for key, size_bytes in sizes if size_bytes > room_bytes])

    def _excess(self, requests: Sequence[Request], grants: Sequence[Grant]) -> Refusal | None:
        return self._refusal(requests, len(self._cards | {x.card_id for x in grants}), grants)

    def has_room_for(self, entry: Entry) -> bool:
        """Whether the cap allows a booking as it is placed, or a waiter once others have gone."""
        if entry.grants is not None:
            return not self._excess(entry.requests, entry.grants)
        alone = place_together(self._host, self._own_uses, entry.requests)
        return not isinstance(self.within_cap(self._own_uses, entry.requests, alone), Refusal)

    def _refusal(
        self, requests: Sequence[Request], cards: int, grants: Sequence[Grant]
    ) -> Refusal | None:
        most_cards, most_bytes = self.allowance.devices, self.allowance.memory_bytes
        if grants and most_cards is not None and cards > most_cards:
            cap, held = f"{most_cards} device{'s' * (most_cards != 1)}", str(len(self._cards))
        elif grants and most_bytes is not None and self.held_bytes + memory_of(grants) > most_bytes:
            cap, held = f"{format_bytes(most_bytes)} of memory", format_bytes(self.held_bytes)
        else:
            return None
        rule = f"{user_name(self._uid)} may hold {cap} at once"
        if self._cards:
            rule = f"waits for its owner's other work: {rule}, and holds {held}"
        return self.refuse(requests, rule)

    def refuse(self, requests: Sequence[Request], rule: str) -> Refusal:
        return Refusal(
            host=self._host,
            request=requests[0],
            rejections={},
            permanent=not self._cards,
            rule=rule,
            is_capped=True,
        )


class Accounts(dict[int, Account]):
    """Each user's account, by uid. A cluster's pods have quotas of their own.

    Preemptible work may exceed a cap, and takes nothing from what its owner's other work may have.
    """

    def __init__(
        self, host: Host, rules: Rules, bookings: Iterable[Entry], *, with_preemptible: bool = False
    ) -> None:
        self._host, self._rules = host, rules
        for entry in bookings:
            if not entry.holder.pods_folder and (with_preemptible or not entry.preemptible):
                self[entry.owner_uid].add(entry.grants or ())

    def __missing__(self, uid: int) -> Account:
        return self.setdefault(uid, Account(self._host, uid, self._rules.of(uid)))


def memory_of(grants: Sequence[Grant]) -> int:
    return sum(grant.memory_bytes or 0 for grant in at_peak(grants))


def _without(request: Request, device_ids: Sequence[str]) -> Request:
    return replace(request, excluded_ids=(*request.excluded_ids, *device_ids))


def place_alone(
    inventory: Inventory,
    rules: Rules,
    uid: int,
    requests: Sequence[Request],
    preemptible: bool = False,
) -> Placed:
    """Place requests on an idle host.

    A card out of service does not hide that the cap is too low. Preemptible work has no cap.
    """
    host, allowance = Host(inventory), Allowance() if preemptible else rules.of(uid)
    placed = place_together(host, {}, requests)
    if allowance.is_capped and isinstance(placed, Refusal) and not placed.permanent:
        host = Host(replace(inventory, devices=tuple(map(_mended, inventory.devices))))
        if isinstance(mended := place_together(host, {}, requests), Refusal):
            return placed
        placed = mended
    return Account(host, uid, allowance).within_cap({}, requests, placed)


def _mended(device: Device) -> Device:
    return replace(device, health="healthy", partitions=tuple(map(_mended, device.partitions)))
