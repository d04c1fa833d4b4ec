"""Playing the pending pods against the nodes, in kube-scheduler's order.

A pod that waits though it fits now has no forecast, since something else holds it.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.forecast.ends import Ends
from gpuyard.cluster.forecast.room import Holder, Room, Waiter
from gpuyard.cluster.node_cards import NodeCards
from gpuyard.cluster.scheduler.nodes import amounts_of
from gpuyard.model.requests import Grant
from gpuyard.queueing.interface import Expectation

MOST_WAITERS = 200
# Work is counted, not timed, so that every page foresees the same. A node's quick test counts 1.
_WORK_OF_A_PLACEMENT, _MOST_WORK, _MORE_WORK_PER_NODE = 25, 200_000, 300
# A pod this young may not have been tried yet.
_UNTRIED_SECONDS = 10
# One pod, or the members of a gang.
_Unit = Sequence[Waiter]
_Fit = tuple[Room, Sequence[Grant]]


class Foreseen(NamedTuple):
    expected: Expectation
    node: str | None = None


class Play:
    """Add the holders and then call `run`. `found` has each pod that is foreseen, by its key."""

    def __init__(self, nodes: Mapping[str, NodeCards], ends: Ends, now: float) -> None:
        self._rooms = {name: Room(x) for name, x in nodes.items() if x.inventory.devices}
        self._ends, self._now = ends, now
        self._due: list[tuple[float, int, str]] = []
        self._work_left = _MOST_WORK + _MORE_WORK_PER_NODE * len(self._rooms)
        # By a pod's terms: the nodes that admit it.
        self._admitting: dict[str, dict[str, Room]] = {}
        # By a pod's shape: those of them that have not refused it since they last got room.
        self._open: dict[Hashable, dict[str, Room]] = {}
        self._blocked_gang: _Unit | None = None
        self._has_guessed = False
        # The time and shape of each start for which there was more than one place.
        self._choices: set[tuple[float, Hashable]] = set()
        self.found: dict[int, Foreseen] = {}

    def add(
        self, key: int, node: str, pod: Pod | None, owner: str, grants: Sequence[Grant]
    ) -> None:
        """Add a holder of devices. One with no pod that can be read is taken never to end."""
        holder = self._holder(pod, owner, grants) if pod else Holder(grants, {})
        expected = Expectation(ends_at=holder.ends_at, end_is_firm=holder.end_is_firm)
        self.found[key] = Foreseen(expected)
        if room := self._rooms.get(node):
            self._hold(room, key, holder)

    def add_others(self, pods: Iterable[Pod]) -> None:
        """Add the pods that have no device, whose CPU and memory stay taken."""
        for at, pod in enumerate(pods, 1):
            if room := self._rooms.get(pod.spec.node_name):
                room.add(-at, Holder((), amounts_of(pod, frozenset())))

    def _holder(self, pod: Pod, owner: str, grants: Sequence[Grant]) -> Holder:
        end = self._ends.of(pod, owner, len({grant.device_id for grant in grants}), self._now)
        return Holder(grants, amounts_of(pod, frozenset()), *end)

    def _hold(self, room: Room, key: int, holder: Holder) -> None:
        room.add(key, holder)
        if holder.ends_at is not None:
            heapq.heappush(self._due, (holder.ends_at, key, room.name))

    def run(self, waiters: Iterable[Waiter], *, are_all: bool, guesses: bool) -> None:
        """Foresee the waiters' starts. Unless they `are_all` that wait, no start is firm.

        Without `guesses` it stops where no later start can be firm.
        """
        self._has_guessed = not are_all
        grouped: dict[Hashable, list[Waiter]] = {}
        for each in sorted(waiters, key=_turn):
            grouped.setdefault(each.gang or each.key, []).append(each)
        emptied = {name: room.emptied() for name, room in self._rooms.items()}
        head = list(grouped.values())[:MOST_WAITERS]
        units: list[_Unit] = [unit for unit in head if self._can_ever_start(unit, emptied)]
        terms_of = {waiter.shape: waiter.terms for unit in units for waiter in unit}
        self._open = {shape: dict(self._admitting[terms]) for shape, terms in terms_of.items()}
        freed: Sequence[Room] | None = None
        while (units := self._pass(units, freed)) and self._due:
            if self._has_guessed and not guesses:
                break
            freed = self._end_the_next()
            for shape, terms in terms_of.items():
                self._open[shape] |= {x.name: x for x in freed if x.name in self._admitting[terms]}
            self._work_left -= len(terms_of) + len(units)

    def _can_ever_start(self, unit: _Unit, emptied: Mapping[str, Room]) -> bool:
        """Whether it has its members, and fits beside the holders that never end."""
        if self._work_left <= 0 or (unit[0].gang and len(unit) < unit[0].gang.size):
            return False
        for waiter in (each for each in unit if each.terms not in self._admitting):
            rooms = self._rooms.items()
            self._admitting[waiter.terms] = {k: x for k, x in rooms if x.admits(waiter.pod)}
            self._work_left -= len(rooms)
        among = {x.shape: (emptied[name] for name in self._admitting[x.terms]) for x in unit}
        return bool(self._placed(unit, among))

    def _end_the_next(self) -> list[Room]:
        self._now, freed = self._due[0][0], {}
        while self._due and self._due[0][0] <= self._now:
            _, key, name = heapq.heappop(self._due)
            room = freed[name] = self._rooms[name]
            room.is_doubted |= not room.remove(key).end_is_firm
        return list(freed.values())

    def _pass(self, units: list[_Unit], freed: Sequence[Room] | None) -> list[_Unit]:
        """Start what fits, and return what is left."""
        left: list[_Unit] = []
        for at, unit in enumerate(units):
            if self._work_left <= 0:
                return []
            placed = self._try(unit, freed if unit is self._blocked_gang else None)
            if not placed and unit[0].gang:  # Room that comes free is held for it.
                self._blocked_gang = unit
                return left + units[at:]
            if not placed:
                left.append(unit)
                continue
            age_seconds = self._now - (unit[0].pod.metadata.created_at or 0)
            if freed is not None or age_seconds < _UNTRIED_SECONDS:
                for waiter, fit in zip(unit, placed, strict=True):
                    self._start(waiter, fit, [passed[0] for passed in left])
        return left

    def _try(self, unit: _Unit, freed: Sequence[Room] | None) -> list[_Fit]:
        """Place it if it fits. `freed` is what has changed since it last did not."""
        alike = {waiter.shape: waiter for waiter in unit}
        if freed is not None:
            has_gained = any(
                room.name in self._open[shape] and self._grants(waiter, room)
                for shape, waiter in alike.items()
                for room in freed
            )
            if not has_gained:
                return []
        if not (placed := self._placed(unit, {x: self._open[x].values() for x in alike})):
            for shape, waiter in alike.items():
                rooms = self._open[shape].items() if len(unit) > 1 else ()
                self._open[shape] = {k: room for k, room in rooms if self._grants(waiter, room)}
        return placed

    def _placed(self, unit: _Unit, among: Mapping[Hashable, Iterable[Room]]) -> list[_Fit]:
        """Return a node and grants for every member, or nothing. It books nothing."""
        searches = {x.shape: self._fits(x, among[x.shape]) for x in reversed(unit)}
        placed: list[_Fit] = []
        for waiter in unit:
            if not (fit := next(searches[waiter.shape], None)):
                break
            fit[0].add(waiter.key, Holder(fit[1], waiter.amounts))
            placed.append(fit)
        for waiter, (room, _) in zip(unit, placed, strict=False):
            room.remove(waiter.key)
        return placed if len(placed) == len(unit) else []

    def _fits(self, waiter: Waiter, rooms: Iterable[Room]) -> Iterator[_Fit]:
        """Yield a place for one such pod after another. The caller books each before the next."""
        for room in rooms:
            while grants := self._grants(waiter, room):
                yield room, grants

    def _grants(self, waiter: Waiter, room: Room) -> Sequence[Grant]:
        self._work_left -= 1
        if not room.may_fit(waiter):
            return ()
        self._work_left -= _WORK_OF_A_PLACEMENT
        return room.grants_for(waiter)

    def _start(self, waiter: Waiter, fit: _Fit, passed: Sequence[Waiter]) -> None:
        room, grants = fit
        is_firm = self._is_firm(waiter, room, passed)
        self._has_guessed |= not is_firm
        holder = self._holder(waiter.pod, waiter.owner, grants)
        self._hold(room, waiter.key, holder)
        if is_firm and self._had_choice(waiter, room):
            self._choices.add((self._now, waiter.shape))
        expected = Expectation(
            starts_at=self._now,
            start_is_firm=is_firm,
            ends_at=holder.ends_at,
            end_is_firm=is_firm and holder.end_is_firm,
            device_ids=tuple(dict.fromkeys(grant.card_id for grant in grants)),
        )
        self.found[waiter.key] = Foreseen(expected, room.name)

    def _is_firm(self, waiter: Waiter, room: Room, passed: Sequence[Waiter]) -> bool:
        is_doubted = self._has_guessed or room.is_doubted or not waiter.is_judged_whole
        if is_doubted or not self._choices <= {(self._now, waiter.shape)}:
            return False
        # One that is ahead would take the room first, if the pods in its way ended early.
        emptied = room.emptied()
        return not any(room.admits(x.pod) and self._grants(x, emptied) for x in passed)

    def _had_choice(self, started: Waiter, own: Room) -> bool:
        """Whether the scheduler's policy might have put it elsewhere, and so left other room."""
        is_whole = all(request.whole for request in started.wish.requests)
        rooms = (x for x in self._open[started.shape].values() if not (is_whole and x is own))
        return any(self._grants(started, room) for room in rooms)


def _turn(waiter: Waiter) -> tuple[int, float]:
    return -waiter.pod.spec.priority, waiter.pod.metadata.created_at or 0
