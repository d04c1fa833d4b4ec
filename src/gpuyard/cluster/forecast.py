"""When a cluster's pods will end and start, if nobody else arrives. No I/O.

The queue is played in kube-scheduler's order against devices, CPU, memory, selectors and taints.
A pod that waits though it fits by those has no forecast, since something else holds it.
"""

import heapq
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish, wish_of
from gpuyard.cluster.node_cards import NodeCards
from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.membership import Gang, gang_of
from gpuyard.cluster.scheduler.nodes import Amounts, amounts_of, left_of, shared_amounts
from gpuyard.ledger.history import Ended
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Status
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host, Use
from gpuyard.placement.refusal import Refusal
from gpuyard.queueing.estimates import SHORT_SECONDS
from gpuyard.queueing.interface import Expectation

# Work is counted, not timed, so that every page foresees the same.
_MOST_WAITERS, _MOST_TRIES = 200, 10_000
# A pod this young may not have been tried yet.
_UNTRIED_SECONDS = 10
_RECENT_RUNS = 20
# Devices are counted by their grants.
_COUNTED = "cpu", "memory", "pods"


class Tenant(Struct, frozen=True):
    """What holds or waits for devices. A local job has no pod, nor has one that cannot be read."""

    status: Status
    pod: Pod | None


class Foreseen(NamedTuple):
    expected: Expectation
    node: str | None = None


class Durations:
    """Guesses how long a pod will run from its owner's last runs."""

    def __init__(self, ended: Iterable[Ended]) -> None:
        self._runs: dict[str, list[Ended]] = {}
        for row in sorted((each for each in ended if each.count), key=lambda row: row.ended_at):
            self._runs.setdefault(row.user, []).append(row)

    def seconds(self, owner: str, devices: int, elapsed_seconds: float = 0) -> float:
        """Return the median of those that were longer than it has run, or else double."""
        runs = self._runs.get(owner, [])[-_RECENT_RUNS:]
        alike = [row for row in runs if row.devices == devices] or runs
        times = sorted(x for row in alike if (x := row.run_seconds / row.count) > elapsed_seconds)
        if times:
            return times[(len(times) - 1) // 2]
        seconds = float(SHORT_SECONDS)
        while seconds <= elapsed_seconds:
            seconds *= 2
        return seconds


class _Holder(Struct, frozen=True):
    grants: Sequence[Grant]
    amounts: Amounts
    # None for one that never ends, such as a Deployment's.
    ends_at: float | None = None
    end_is_firm: bool = False


class _Node:
    def __init__(self, cards: NodeCards) -> None:
        self.cards, self.name, self.taints = cards, cards.name, cards.node.spec.all_taints
        # By the tenant's position, and under negative keys the pods that have no device.
        self.holders: dict[int, _Holder] = {}
        # Whether an end that was only a guess has freed anything here.
        self.is_doubted = False
        self._room: tuple[dict[str, Use], Amounts] | None = None

    @cached_property
    def host(self) -> Host:
        return self.cards.host()

    def emptied(self) -> "_Node":
        """Return it with only the holders that never end."""
        empty = _Node(self.cards)
        empty.host = self.host
        empty.holders = {key: each for key, each in self.holders.items() if each.ends_at is None}
        return empty

    def set(self, key: int, holder: _Holder | None) -> None:
        self._room = None
        if holder:
            self.holders[key] = holder
        else:
            del self.holders[key]

    def room(self) -> tuple[dict[str, Use], Amounts]:
        """Return what stands on each device, and the CPU and memory that are left."""
        if self._room is None:
            uses = dict(self.cards.outside().outside)
            for key, holder in self.holders.items():
                self.host.book(uses, holder.grants, str(key))
            total = shared_amounts(tuple(self.cards.node.status.allocatable.items()))
            self._room = uses, left_of(total, (each.amounts for each in self.holders.values()))
        return self._room


class _Waiter:
    def __init__(self, key: int, status: Status, pod: Pod, config: Config) -> None:
        self.key, self.status, self.pod = key, status, pod
        self.wish: Wish = wish_of(pod, config)
        self.gang: Gang | None = gang_of(pod)
        self.amounts = _amounts(pod)
        spec = pod.spec
        terms = spec.node_selector, spec.affinity.node_affinity, spec.tolerations, self.wish.types
        nominated = pod.status.nominated_node_name
        # Equal for pods that fit the same nodes.
        self.shape: Hashable = self.wish.requests, repr((terms, self.amounts)), nominated

    @property
    def is_judged_whole(self) -> bool:
        """Whether nothing that the forecast leaves out can keep it from a node."""
        spec = self.pod.spec
        has_volume = any(volume.persistent_volume_claim for volume in spec.volumes)
        has_peers = spec.affinity.pod_affinity.required or matching.minds_neighbours(self.pod)
        return not (self.gang or has_volume or has_peers)


def _amounts(pod: Pod) -> Amounts:
    return {k: v for k, v in amounts_of(pod, frozenset()).items() if k in _COUNTED}


def forecast(
    nodes: Mapping[str, NodeCards],
    tenants: Sequence[Tenant],
    others: Iterable[Pod],
    config: Config,
    durations: Durations,
    now: float,
) -> dict[int, Foreseen]:
    """Return what is foreseen, by each tenant's position. `others` are the pods without devices."""
    run = _Forecast(nodes, durations, now)
    waiters = []
    for key, tenant in enumerate(tenants):
        if tenant.status.state != "queued":
            run.add_holder(key, tenant)
        elif tenant.pod and not tenant.pod.spec.scheduling_gates:
            with suppress(InvalidField):
                waiters.append(_Waiter(key, tenant.status, tenant.pod, config))
    if waiters := [each for each in waiters if each.wish.requests]:
        run.add_others(others)
        # An array's status has the time of its Job, but its pods queue by their own.
        waiters.sort(key=lambda x: (-x.pod.spec.priority, x.pod.metadata.created_at or 0))
        run.play(_units(waiters)[:_MOST_WAITERS])
    return run.found


def _units(waiters: Sequence[_Waiter]) -> list[list[_Waiter]]:
    """Group the waiters that start together, each group at the place of its first."""
    units: dict[Hashable, list[_Waiter]] = {}
    for waiter in waiters:
        units.setdefault(waiter.gang or waiter.key, []).append(waiter)
    return list(units.values())


class _Forecast:
    def __init__(self, nodes: Mapping[str, NodeCards], durations: Durations, now: float) -> None:
        self._nodes = {name: _Node(x) for name, x in nodes.items() if x.inventory.devices}
        self._durations, self._began_at, self._now = durations, now, now
        self._ends: list[tuple[float, int, str]] = []
        self._tries, self._has_guessed = 0, False
        # The time and shape of each start for which there was more than one place.
        self._choices: set[tuple[float, Hashable]] = set()
        # By node: the shapes that it has refused since it last got room.
        self._refused: dict[str, set[Hashable]] = {name: set() for name in self._nodes}
        self.found: dict[int, Foreseen] = {}

    def add_holder(self, key: int, tenant: Tenant) -> None:
        status, pod = tenant.status, tenant.pod
        holder = _Holder(status.grants, {})
        if pod:
            began_at = status.started_at.timestamp() if status.started_at else self._now
            holder = self._holder(pod, status.owner, status.grants, began_at)
            self.found[key] = Foreseen(
                Expectation(ends_at=holder.ends_at, end_is_firm=holder.end_is_firm)
            )
        if node := self._nodes.get(status.node or ""):
            self._hold(node, key, holder)

    def add_others(self, pods: Iterable[Pod]) -> None:
        for at, pod in enumerate(pods, 1):
            if node := self._nodes.get(pod.spec.node_name):
                node.set(-at, _Holder((), _amounts(pod)))

    def _holder(self, pod: Pod, owner: str, grants: Sequence[Grant], began_at: float) -> _Holder:
        limit_seconds, amounts = pod.spec.active_deadline_seconds, _amounts(pod)
        if firm_at := pod.metadata.deleted_by or (limit_seconds and began_at + limit_seconds):
            return _Holder(grants, amounts, max(firm_at, self._now), end_is_firm=True)
        if pod.spec.restart_policy == "Always":
            return _Holder(grants, amounts)
        devices = len({grant.device_id for grant in grants})
        seconds = self._durations.seconds(owner, devices, self._now - began_at)
        return _Holder(grants, amounts, began_at + seconds)

    def _hold(self, node: _Node, key: int, holder: _Holder) -> None:
        node.set(key, holder)
        if holder.ends_at is not None:
            heapq.heappush(self._ends, (holder.ends_at, key, node.name))

    def play(self, units: list[list[_Waiter]]) -> None:
        units = [unit for unit in units if not unit[0].gang or self._can_ever_start(unit)]
        nodes = list(self._nodes.values())
        while (units := self._pass(units, nodes)) and self._ends:
            self._now, freed = self._ends[0][0], {}
            while self._ends and self._ends[0][0] <= self._now:
                _, key, name = heapq.heappop(self._ends)
                node = freed[name] = self._nodes[name]
                node.is_doubted |= not node.holders[key].end_is_firm
                node.set(key, None)
                self._refused[name].clear()
            has_gang = any(unit[0].gang for unit in units)
            nodes = list((self._nodes if has_gang else freed).values())

    def _can_ever_start(self, gang: Sequence[_Waiter]) -> bool:
        """Whether it has its members, and fits beside the holders that never end."""
        emptied = [node.emptied() for node in self._nodes.values()]
        is_complete = gang[0].gang and len(gang) >= gang[0].gang.size
        return bool(is_complete and self._placed(gang, emptied))

    def _pass(self, units: list[list[_Waiter]], nodes: Sequence[_Node]) -> list[list[_Waiter]]:
        """Start what fits on these nodes, and return what is left."""
        left: list[list[_Waiter]] = []
        for at, unit in enumerate(units):
            first = unit[0]
            if self._tries >= _MOST_TRIES:
                return []
            if first.gang:
                placed = self._placed(unit, nodes)
            else:
                open_nodes = [x for x in nodes if first.shape not in self._refused[x.name]]
                placed = self._placed(unit, open_nodes)
                for node in () if placed else open_nodes:
                    self._refused[node.name].add(first.shape)
            if not placed:
                if first.gang:  # Room that comes free is held for it.
                    return left + units[at:]
                left.append(unit)
            elif self._now > self._began_at or self._is_untried(first):
                for waiter, (node, grants) in zip(unit, placed, strict=True):
                    self._start(waiter, node, grants, [passed[0] for passed in left])
                if not self._has_guessed and self._had_choice(first, placed[0][0], nodes):
                    self._choices.add((self._now, first.shape))
        return left

    def _had_choice(self, started: _Waiter, own: _Node, nodes: Sequence[_Node]) -> bool:
        """Whether the scheduler's policy might have put it elsewhere, and so left other room."""
        is_whole = all(request.whole for request in started.wish.requests)
        return any(self._grants(started, x) for x in nodes if not (is_whole and x is own))

    def _is_untried(self, waiter: _Waiter) -> bool:
        return self._now - (waiter.pod.metadata.created_at or 0) < _UNTRIED_SECONDS

    def _placed(
        self, unit: Sequence[_Waiter], nodes: Sequence[_Node]
    ) -> list[tuple[_Node, Sequence[Grant]]]:
        """Return a node and grants for every member, or nothing. It books nothing."""
        placed: list[tuple[_Node, Sequence[Grant]]] = []
        for waiter in unit:
            fits = ((node, found) for node in nodes if (found := self._grants(waiter, node)))
            if not (fit := next(fits, None)):
                break
            fit[0].set(waiter.key, _Holder(fit[1], waiter.amounts))
            placed.append(fit)
        for waiter, (node, _) in zip(unit, placed, strict=False):
            node.set(waiter.key, None)
        return placed if len(placed) == len(unit) else []

    def _grants(self, waiter: _Waiter, node: _Node) -> Sequence[Grant]:
        wish, cards = waiter.wish, node.cards
        if (
            waiter.pod.status.nominated_node_name not in ("", node.name)
            or not matching.admits(waiter.pod, node.name, cards.node.metadata.labels, node.taints)
            or not (cards.has_shares or all(request.whole for request in wish.requests))
        ):
            return ()
        self._tries += 1
        uses, free = node.room()
        if any(amount > free.get(name, 0) for name, amount in waiter.amounts.items() if amount):
            return ()
        requests = wish.requests
        if wish.types:
            models = (x.name for x in cards.inventory.walk() if wish.allows(x.vendor, x.name))
            allowed = tuple(sorted(set(models))) or ("",)
            requests = tuple(replace(request, models=allowed) for request in requests)
        placed = place_together(node.host, uses, requests)
        return () if isinstance(placed, Refusal) else placed

    def _start(
        self, waiter: _Waiter, node: _Node, grants: Sequence[Grant], passed: Sequence[_Waiter]
    ) -> None:
        is_firm = waiter.is_judged_whole and not (self._has_guessed or node.is_doubted)
        is_firm &= self._choices <= {(self._now, waiter.shape)}
        if is_firm and passed:
            # One that is ahead would take the room first, if the pods in its way ended early.
            emptied = node.emptied()
            is_firm = not any(self._grants(each, emptied) for each in passed)
        self._has_guessed |= not is_firm
        holder = self._holder(waiter.pod, waiter.status.owner, grants, self._now)
        self._hold(node, waiter.key, holder)
        expected = Expectation(
            starts_at=self._now,
            start_is_firm=is_firm,
            ends_at=holder.ends_at,
            end_is_firm=is_firm and holder.end_is_firm,
            device_ids=tuple(dict.fromkeys(grant.card_id for grant in grants)),
        )
        self.found[waiter.key] = Foreseen(expected, node.name)
