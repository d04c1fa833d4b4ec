"""The search for the fewest and lowest pods whose end makes room on real cards."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from msgspec import Struct

from gpuyard.cluster.scheduler.arrangement import arrange, largest_first, shared_domains
from gpuyard.cluster.scheduler.chooser import pause
from gpuyard.cluster.scheduler.claims import Claim
from gpuyard.cluster.scheduler.nodes import NodeState
from gpuyard.cluster.scheduler.trial import Trial
from gpuyard.cluster.scheduler.victims import Removal
from gpuyard.cluster.scheduler.waiting import Waiter

Victims = frozenset[str]
_NOBODY: Victims = frozenset()
# As in kube-scheduler, the best of this many nodes will do.
_MOST_OPTIONS = 100
# On a node, all sets of victims of a size are tried while there are at most this many.
_MOST_SETS = 256
_MOST_RECONSIDERED = 32


class Cost(NamedTuple):
    """What victims cost. Less is better, field by field."""

    highest_priority: float
    pods: int
    priorities: int = 0
    # The cards that they hold, negated while more members need room.
    cards: float = 0
    age: float = 0


_FREE = Cost(-math.inf, 0)


class Room(Struct, frozen=True):
    """Seats for all of a claim's members, once the victims have gone."""

    trial: Trial
    victims: Victims


def make_room(begin: Callable[[], Trial], claim: Claim, removal: Removal) -> Room | None:
    """Seat all of the claim's members, each where that costs least. None if no victims would do."""
    trial = begin()
    domains: dict[tuple[str | None, ...], list[str]] = {}
    keys = shared_domains(claim.members) if claim.gang else []
    for node in trial.state.nodes.values():
        domains.setdefault(tuple(map(node.labels.get, keys)), []).append(node.name)
    searches = [_Search(begin(), claim, removal, names) for names in domains.values()]
    done = [search for search in searches if search.seat_all()]
    if not done:
        return None
    best = min(done, key=lambda search: search.cost_of(search.victims))
    return _without_needless(begin, claim, removal, best)


class _Option(Struct):
    cost: Cost
    victims: Victims
    # How many members were seated when it was worked out.
    seated: int


class _Search:
    def __init__(self, trial: Trial, claim: Claim, removal: Removal, names: Sequence[str]) -> None:
        self.trial, self._claim, self._removal, self._names = trial, claim, removal, names
        self._state = trial.state
        self.victims: set[str] = set()
        # Those that kube-scheduler insists on.
        self.required: set[str] = set()
        # For the current kind of member: the nodes yet to be tried, best last, and the tried ones.
        self._untried: list[tuple[Cost, str]] = []
        self._options: dict[str, _Option] = {}

    def seat_all(self) -> bool:
        kind = None
        for member in largest_first(self._claim.members):
            if kind != (kind := (member.shape, member.barred)):
                self._begin_kind(member)
            if not self._seat(member):
                return False
        return True

    def _begin_kind(self, member: Waiter) -> None:
        self._untried, self._options = sorted(self._bounds(member), reverse=True), {}
        # After a restart, a pod finds again the room that was made for it.
        self._untried.sort(key=lambda each: each[1] == member.nominated)

    def _bounds(self, member: Waiter) -> Iterator[tuple[Cost, str]]:
        """Yield the nodes that might serve, each with the least that it could cost."""
        capacity = self.trial.capacities(member, self._names)
        for node in map(self._state.nodes.__getitem__, self._names):
            if capacity.get(node.name):
                yield _FREE, node.name
            elif (pool := self._pool(node)) and self.trial.allows(member, node):
                pods = [node.pods[uid] for uid in pool]
                age = min(self._age(pod.created_at) for pod in pods)
                yield Cost(min(pod.priority for pod in pods), 1, age=age), node.name

    def _pool(self, node: NodeState) -> list[str]:
        return [x for x in node.pods if x not in self.trial.gone and self._removal.unit_of(x)]

    def _seat(self, member: Waiter) -> bool:
        trial = self.trial
        while name := self._cheapest(member):
            option, node = self._options.pop(name), self._state.nodes[name]
            if option.seated != len(trial.seats):
                self._try(member, node)
                continue
            emptier = {self._state.residents[uid].node for uid in option.victims}
            self.victims |= option.victims
            if option.victims:
                self.required.update(self._removal.required_on(member, node) or ())
            trial.gone |= {uid: self._state.residents[uid].node for uid in option.victims}
            trial.seat(member, node, trial.fit(member, node) or ())
            for changed in sorted((emptier | {name}).intersection(self._names)):
                self._options.pop(changed, None)
                self._untried.append((_FREE, changed))
            return True
        return False

    def _cheapest(self, member: Waiter) -> str | None:
        """Try nodes until no other can be cheaper, and name the cheapest."""
        untried, options, nodes = self._untried, self._options, self._state.nodes
        used = {*self._claim.near, *(seat.node for seat in self.trial.seats.values())}
        while untried:
            bound, name = untried[-1]
            best = min((option.cost[:2] for option in options.values()), default=None)
            # Only a gang has ties broken, by closeness.
            is_settled = best and (best < bound[:2] or (best == bound[:2] and not self._claim.gang))
            is_enough = len(options) >= _MOST_OPTIONS and name not in used
            if is_settled or is_enough:
                break
            self._try(member, nodes[untried.pop()[1]])
        levels = self._state.config.topology_labels
        domains = [{nodes[name].labels.get(level) for name in used} - {None} for level in levels]

        def order(name: str) -> tuple[object, ...]:
            cost, labels = options[name].cost, nodes[name].labels
            apart = [labels.get(x) not in known for x, known in zip(levels, domains, strict=True)]
            return cost[:4], name != member.nominated, name not in used, apart, cost.age, name

        return min(options, key=order, default=None)

    def _try(self, member: Waiter, node: NodeState) -> None:
        self._options.pop(node.name, None)
        if self.trial.allows(member, node) and not pause(node, member.wish):
            victims = self._victims_on(member, node)
            if victims is not None:
                option = _Option(self.cost_of(victims), victims, len(self.trial.seats))
                self._options[node.name] = option

    def _age(self, created_at: float | None) -> float:
        return -(created_at or 0) if self._removal.spares_older else created_at or 0

    def cost_of(self, victims: Collection[str]) -> Cost:
        if not victims:
            return _FREE
        pods, cards = [self._state.residents[uid] for uid in victims], 0.0
        for uid, pod in zip(victims, pods, strict=True):
            node = self._state.nodes[pod.node]
            cards += node.host.weigh(node.grants_of(uid)) if node.host else 0
        wants_more = len(self.trial.seats) + 1 < len(self._claim.members)
        return Cost(
            max(pod.priority for pod in pods),
            len(pods),
            sum(pod.priority for pod in pods),
            round(-cards if wants_more else cards, 6),
            max(self._age(pod.created_at) for pod in pods),
        )

    def _victims_on(self, member: Waiter, node: NodeState) -> Victims | None:
        trial, removal = self.trial, self._removal
        if node.name not in member.barred and trial.fit(member, node) is not None:
            return _NOBODY
        if (required := removal.required_on(member, node)) is None:
            return None
        required = [uid for uid in required if uid not in trial.gone]
        if not all(map(removal.unit_of, required)):
            return None

        def with_units(uids: Iterable[str]) -> Victims:
            units = (removal.unit_of(uid) or _NOBODY for uid in (*required, *uids))
            return _NOBODY.union(*units).difference(trial.gone)

        def makes_room(uids: Iterable[str]) -> bool:
            return trial.fit(member, node, with_units(uids)) is not None

        def is_allowed(victims: Victims) -> bool:
            return removal.allows(self.victims | victims)

        if required and makes_room(()):
            return with_units(()) if is_allowed(with_units(())) else None
        pool = [uid for uid in self._pool(node) if uid not in required]
        if trial.has_amounts(member, node, with_units(())):
            pool = [uid for uid in pool if node.grants_of(uid)]
        if not makes_room(pool):
            return None
        for highest in sorted({node.pods[uid].priority for uid in pool}):
            low = [uid for uid in pool if node.pods[uid].priority <= highest]
            if makes_room(low):
                low.sort(key=lambda uid: self.cost_of(with_units([uid])))
                found = self._fewest(member, node, low, makes_room, with_units, is_allowed)
                if found is not None:
                    return found
        return None

    def _fewest(
        self,
        member: Waiter,
        node: NodeState,
        pool: Sequence[str],
        makes_room: Callable[[Iterable[str]], bool],
        with_units: Callable[[Iterable[str]], Victims],
        is_allowed: Callable[[Victims], bool],
    ) -> Victims | None:
        """Return the fewest victims from a pool that is sorted by cost and is enough as a whole."""
        found: list[Victims] = []
        for size in range(1, len(pool) + 1):
            if any(len(each) < size for each in found):
                break
            if size > 1 and math.comb(len(pool), size) > _MOST_SETS:
                orders = self._orders_of_reprieve(member, node, pool)
                left = (with_units(_reprieve(order, [], makes_room)) for order in orders)
                found += filter(is_allowed, left)
                break
            sets = sorted(combinations(pool, size), key=lambda x: self.cost_of(with_units(x))[1:])
            working = (with_units(each) for each in sets if makes_room(each))
            if (first := next(filter(is_allowed, working), None)) is not None:
                found.append(first)
                if len(first) == size:
                    break
        return min(found, key=lambda each: self.cost_of(each)[1:], default=None)

    def _orders_of_reprieve(
        self, member: Waiter, node: NodeState, pool: Sequence[str]
    ) -> Iterator[list[str]]:
        """Yield an order of sparing pods for each card, in which that card's pods come last.

        Before them go the cards on which room would cost most, and on a card the smallest pods.
        """
        by_card: dict[str, list[str]] = {}
        for uid in sorted(pool, key=lambda x: sum(g.memory_bytes or 0 for g in node.grants_of(x))):
            for card_id in sorted({grant.card_id for grant in node.grants_of(uid)} or {""}):
                by_card.setdefault(card_id, []).append(uid)

        def price(card_id: str) -> int:
            def serves(going: Iterable[str]) -> bool:
                return self.trial.card_serves(member, node, card_id, frozenset(going))

            return len(_reprieve(by_card[card_id], [], serves))

        cards = [by_card[card_id] for card_id in sorted(by_card, key=price, reverse=True)]
        for last in cards:
            others = dict.fromkeys(uid for card in cards for uid in card if uid not in last)
            yield [*others, *last]


def _reprieve(
    order: Sequence[str], going: Sequence[str], makes_room: Callable[[Iterable[str]], bool]
) -> list[str]:
    """Spare each pod of `order` in turn if the room remains, and return those that must go.

    Pods are tried in halves, since most are spared.
    """
    if makes_room(going):
        return []
    if len(order) <= 1:
        return list(order)
    early, late = order[: len(order) // 2], order[len(order) // 2 :]
    first = _reprieve(early, [*going, *late], makes_room)
    return first + _reprieve(late, [*going, *first], makes_room)


def _without_needless(
    begin: Callable[[], Trial], claim: Claim, removal: Removal, search: _Search
) -> Room:
    """Spare the victims of a gang's early members for whom a later victim has made room too."""
    room, residents = Room(search.trial, frozenset(search.victims)), search.trial.state.residents
    units = {removal.unit_of(uid) or _NOBODY for uid in room.victims}
    if len(claim.members) == 1 or not 1 < len(units) <= _MOST_RECONSIDERED:
        return room
    nodes = room.trial.state.nodes.values()
    passed = (node.name for node in nodes if removal.required_on(claim.members[0], node) == ())
    names = sorted({*passed, *(seat.node for seat in room.trial.seats.values())})
    for unit in sorted(units, key=lambda x: (search.cost_of(x), sorted(x)), reverse=True):
        fewer = _NOBODY.union(*(units - {unit}))

        def begin_without(victims: Victims = fewer) -> Trial:
            trial = begin()
            trial.gone |= {uid: residents[uid].node for uid in victims}
            return trial

        if search.required <= fewer and (trial := arrange(begin_without, claim.members, (), names)):
            room = Room(trial, fewer)
            units.remove(unit)
    return room
