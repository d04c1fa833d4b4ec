"""The cluster as it would be without some pods and with others. A trial changes nothing."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.chooser import largest_model, needs_no_agent, obstacle, with_models
from gpuyard.cluster.scheduler.nodes import Amounts, NodeState, left_of, times_within
from gpuyard.cluster.scheduler.quotas import Usage, charge_of_grants
from gpuyard.cluster.scheduler.state import State
from gpuyard.cluster.scheduler.waiting import Waiter
from gpuyard.model.requests import Grant, Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.cluster.fleet import Pod
from gpuyard.placement.cluster.shortfall import most_copies
from gpuyard.placement.host import Host, Use
from gpuyard.placement.refusal import Refusal

_NOBODY: frozenset[str] = frozenset()
_PLENTY = 1 << 53


class Seat(Struct, frozen=True):
    member: Waiter
    node: str
    grants: Sequence[Grant]


class Trial:
    """`gone` has the node of each pod that counts as absent, by UID. None is an idle cluster."""

    def __init__(self, state: State, gone: Mapping[str, str] | None) -> None:
        self.state, self.is_idle = state, gone is None
        self.gone = dict(gone or {})
        self.seats: dict[str, Seat] = {}
        self._by_node: dict[str, list[Seat]] = {}
        self._has_anti_affinity = False
        # What the trial adds to the quotas' usage.
        self._usage = Usage()
        # The latest quota that refused a member.
        self.excess = ""
        self.credit(self.gone)

    def credit(self, uids: Iterable[str]) -> None:
        """Take these pods out of the quotas' usage."""
        for resident in filter(None, map(self.state.residents.get, uids)):
            self._usage.add(resident.traits, resident.charge, -1)

    def allows(self, member: Waiter, node: NodeState) -> bool:
        """Whether the member could run on the node if that had room."""
        if not node.admits(member.pod):
            return False
        if not member.wish.requests or not obstacle(node, member.wish):
            return True
        return needs_no_agent(self.state, node, member.pod, member.wish)

    def fit(
        self, member: Waiter, node: NodeState, without: Set[str] = _NOBODY, at: Seat | None = None
    ) -> Sequence[Grant] | None:
        """Return the member's grants on the node, or None. With `at`, on that seat's devices."""
        if not (self.has_amounts(member, node, without) and self._suits_peers(member, node)):
            return None
        if not (node.host and member.wish.requests):
            return ()
        uses, too_large = self._uses(node, node.host, without), set[str]()
        while True:
            requests = with_models(self.state.fleet, member.wish, too_large)
            if at:
                requests = tuple(_pinned(each, at.grants) for each in requests)
            placed = place_together(node.host, uses, requests)
            if isinstance(placed, Refusal):
                return None
            if self._is_within_quota(member, placed, node.host):
                return placed
            too_large.add(largest_model(placed, node.host))

    def card_serves(self, member: Waiter, node: NodeState, card_id: str, without: Set[str]) -> bool:
        """Whether the card could be one of the devices of the member's first request."""
        if not (node.host and member.wish.requests):
            return False
        request = replace(member.wish.requests[0], count=1, device_ids=(card_id,))
        placed = place_together(node.host, self._uses(node, node.host, without), [request])
        return not isinstance(placed, Refusal)

    def seat(self, member: Waiter, node: NodeState, grants: Sequence[Grant]) -> None:
        seat = self.seats[member.uid] = Seat(member, node.name, grants)
        self._by_node.setdefault(node.name, []).append(seat)
        self._has_anti_affinity |= bool(member.pod.spec.affinity.pod_anti_affinity.required)
        if node.host:
            self._usage.add(member.traits, charge_of_grants(grants, node.host))

    def seat_again(self, seats: Iterable[Seat]) -> bool:
        """Seat members where another trial did. False if one no longer fits there."""
        for seat in seats:
            node = self.state.nodes.get(seat.node)
            if not node or not self.allows(seat.member, node):
                return False
            has_lost_agent = seat.grants and not node.host
            if has_lost_agent or (grants := self.fit(seat.member, node, at=seat)) is None:
                return False
            self.seat(seat.member, node, grants)
        return True

    def capacities(self, member: Waiter, names: Iterable[str]) -> dict[str, int]:
        """Return for the nodes that allow it how many such members each has room for, at most."""
        state = self.state
        shape = Pod(requests=with_models(state.fleet, member.wish))
        now, idle = (most_copies(state.fleet, shape, is_idle=x).tolist() for x in (False, True))
        emptier, found = set(self.gone.values()), {}
        most = 1 if self._repels_itself(member) else _PLENTY
        for node in map(state.nodes.__getitem__, names):
            count, row = most, state.fleet.row_of.get(node.name)
            if row is not None and member.wish.requests:
                count = min(count, (idle if self.is_idle or node.name in emptier else now)[row])
            if count and self.allows(member, node):
                count = min(count, times_within(member.amounts, self._free(member, node, _NOBODY)))
                if node.name in emptier and node.host and member.wish.requests:
                    count = self._count(member, node, node.host, count)
                found[node.name] = count
        return found

    def _count(self, member: Waiter, node: NodeState, host: Host, most: int) -> int:
        uses, requests = self._uses(node, host, _NOBODY), with_models(self.state.fleet, member.wish)
        for count in range(most):
            if isinstance(placed := place_together(host, uses, requests), Refusal):
                return count
            host.book(uses, placed, str(count))
        return most

    def has_amounts(self, member: Waiter, node: NodeState, without: Set[str] = _NOBODY) -> bool:
        return bool(times_within(member.amounts, self._free(member, node, without)))

    def _staying(self, keys: Iterable[str], without: Set[str]) -> Iterator[str]:
        return (key for key in keys if not (self.is_idle or key in self.gone or key in without))

    def _free(self, member: Waiter, node: NodeState, without: Set[str]) -> Amounts:
        taken = [node.pods[uid].amounts for uid in self._staying(node.pods, without)]
        taken += (seat.member.amounts for seat in self._by_node.get(node.name, ()))
        return left_of({**node.allocatable, **self._served(member, node)}, taken)

    def _served(self, member: Waiter, node: NodeState) -> dict[str, int]:
        """Return the totals of the agent's resources, of which a full node lists less."""
        totals = {}
        for name in (x for x in member.amounts if node.host and x in node.allocatable):
            if vendor := self.state.config.vendor_of.get(name):
                totals[name] = max(node.allocatable[name], node.slots.get(vendor, 0))
            elif name.partition("/")[0] in self.state.vendor_domains:
                totals[name] = _PLENTY
        return totals

    def _uses(self, node: NodeState, host: Host, without: Set[str]) -> dict[str, Use]:
        fleet, keys = self.state.fleet, node.keys()
        row, staying = fleet.row_of[node.name], sorted(self._staying(keys, without))
        if len(staying) == len(keys) and not self.is_idle:
            uses = dict(fleet.uses[row])
        else:
            uses = {} if self.is_idle else dict(fleet.node_at(row).outside)
            for key in staying:
                host.book(uses, node.grants_of(key), key)
        for seat in self._by_node.get(node.name, ()):
            host.book(uses, seat.grants, seat.member.uid)
        return uses

    def _is_within_quota(self, member: Waiter, grants: Sequence[Grant], host: Host) -> bool:
        quotas = self.state.quotas
        if not quotas.limit(member.traits.namespace):
            return True
        usages = [self._usage] if self.is_idle else [self._usage, quotas.used]
        excess = quotas.excess(member.traits, charge_of_grants(grants, host), *usages)
        self.excess = excess or self.excess
        return not excess

    @staticmethod
    def _repels_itself(member: Waiter) -> bool:
        terms = member.pod.spec.affinity.pod_anti_affinity.required
        return bool(member.host_ports) or any(matching.names_peer(x, member.pod) for x in terms)

    def _suits_peers(self, member: Waiter, node: NodeState) -> bool:
        """Whether host ports and required affinities allow it beside the members seated so far."""
        if any(member.host_ports & x.member.host_ports for x in self._by_node.get(node.name, ())):
            return False

        def is_with(seat: Seat, key: str) -> bool:
            value = node.labels.get(key)
            return value is not None and value == self.state.nodes[seat.node].labels.get(key)

        seats, affinity = self.seats.values(), member.pod.spec.affinity
        for seat in seats if self._has_anti_affinity or affinity.pod_anti_affinity.required else ():
            for one, other in ((member, seat.member), (seat.member, member)):
                for term in one.pod.spec.affinity.pod_anti_affinity.required:
                    if is_with(seat, term.topology_key) and matching.names_peer(term, other.pod):
                        return False
        for term in affinity.pod_affinity.required:
            named = [seat for seat in seats if matching.names_peer(term, seat.member.pod)]
            if named and not any(is_with(seat, term.topology_key) for seat in named):
                return False
        return True


def _pinned(request: Request, grants: Sequence[Grant]) -> Request:
    own = (grant.planned_id for grant in grants if grant.container == request.container)
    return replace(request, device_ids=tuple(own))
