"""Seats for all of a gang's members in the room that is free, on the closest nodes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from gpuyard.cluster.scheduler import matching
from gpuyard.cluster.scheduler.chooser import pause
from gpuyard.cluster.scheduler.trial import Trial
from gpuyard.cluster.scheduler.waiting import Waiter
from gpuyard.placement.cluster.closeness import Topology

_MOST_TIERS = 4


def largest_first(members: Iterable[Waiter]) -> list[Waiter]:
    def size(member: Waiter) -> tuple[int, int, float, int]:
        requests = member.wish.requests
        return (
            sum(each.count or 1 for each in requests if each.whole),
            sum((each.count or 1) * (each.memory_bytes or 0) for each in requests),
            sum((each.count or 1) * (each.memory_percent or 0) for each in requests),
            member.amounts.get("cpu", 0),
        )

    return sorted(members, key=size, reverse=True)


def shared_domains(members: Sequence[Waiter]) -> list[str]:
    """List the node labels on whose value the members' required affinity makes them agree."""
    terms = (
        (term, member)
        for member in members
        for term in member.pod.spec.affinity.pod_affinity.required
    )
    return sorted({x.topology_key for x, member in terms if matching.names_peer(x, member.pod)})


def arrange(
    begin: Callable[[], Trial],
    members: Sequence[Waiter],
    near: Collection[str] = (),
    names: Iterable[str] | None = None,
) -> Trial | None:
    """Return a trial in which all the members are seated, or None. `begin` makes a fresh one.

    Members without devices, such as a launcher, go beside the others or else anywhere.
    """
    first = begin()
    nodes, members = first.state.nodes, largest_first(members)
    close = [each for each in members if each.wish.requests] or members
    # The commonest kind of member measures the nodes.
    ((shape, count),) = Counter(each.shape for each in close).most_common(1)
    alike = [each for each in close if each.shape == shape]
    usable = list(nodes if names is None else names)
    capacity = first.capacities(alike[0], usable)
    if not first.is_idle:
        capacity |= dict.fromkeys(frozenset.intersection(*(x.barred for x in alike)), 0)
    if sum(capacity.values()) < count:
        return None
    known = {key for name in usable for key in nodes[name].labels}
    wanted = dict.fromkeys((*first.state.config.topology_labels, *shared_domains(members)))
    levels = [level for level in wanted if level in known]
    labels = {name: nodes[name].labels for name in usable}
    for tier in _by_liking(first, alike[0], usable):
        topology = Topology({name: capacity.get(name, 0) for name in tier}, labels, levels)
        for domain in topology.domains(count, near):
            trial, left = begin(), list(close)

            def lacking(left: list[Waiter] = left) -> int:
                return sum(each.shape == shape for each in left)

            order = topology.in_order(domain, lacking)
            if len(alike) == len(close):
                order = (name for name in order if capacity.get(name))
            _fill(trial, left, order)
            if not left:
                left = [each for each in members if each.uid not in trial.seats]
                _fill(trial, left, [*(seat.node for seat in trial.seats.values()), *nodes])
            if not left:
                return trial
    return None


def _by_liking(trial: Trial, member: Waiter, names: Sequence[str]) -> Iterator[list[str]]:
    """Yield the nodes that the member prefers most, then more and more of them."""
    nodes = [trial.state.nodes[name] for name in names]
    liking = {x.name: matching.liking(member.pod, x.name, x.labels, x.taints) for x in nodes}
    for least in sorted(set(liking.values()), reverse=True)[:-1][: _MOST_TIERS - 1]:
        yield [name for name in names if liking[name] >= least]
    yield list(names)


def _fill(trial: Trial, left: list[Waiter], names: Iterable[str]) -> None:
    """Seat as many as fit on each node in turn, and take them out of `left`."""
    for name in names if left else ():
        node, failed = trial.state.nodes[name], set()
        for member in list(left):
            is_closed = name in member.barred or (
                member.shape not in failed and pause(node, member.wish)
            )
            if member.shape in failed or (is_closed and not trial.is_idle):
                continue
            if trial.allows(member, node) and (grants := trial.fit(member, node)) is not None:
                trial.seat(member, node, grants)
                left.remove(member)
            else:
                failed.add(member.shape)
        if not left:
            return
