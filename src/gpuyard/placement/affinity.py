"""How close devices are to each other. Sets of devices are bit masks over their positions."""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import combinations

from gpuyard.model.devices import Device, Link, Topology


class Level(IntEnum):
    """What all the devices of a group share, tightest first."""

    CARD = 0
    LINK = 1
    SWITCH = 2
    SWITCH_TREE = 3
    HOST_BRIDGE = 4
    NUMA_NODE = 5
    SOCKET = 6
    HOST = 7


_PCIE_LEVELS = {
    "pix": Level.SWITCH,
    "pxb": Level.SWITCH_TREE,
    "phb": Level.HOST_BRIDGE,
    "node": Level.NUMA_NODE,
}
# One fabric link outweighs any PCIe distance, and one card any number of links.
_LINK_WEIGHT = 1_000
_CARD_WEIGHT = 1_000_000


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in positions)


def bus_level(
    link: Link | None, topology: Topology, numa_a: int | None, numa_b: int | None
) -> Level:
    """Return the distance between two cards without any fabric."""
    if link and link.pcie in _PCIE_LEVELS:
        return _PCIE_LEVELS[link.pcie]
    if numa_a is None or numa_b is None:
        return Level.HOST
    if numa_a == numa_b:
        return Level.NUMA_NODE
    sockets = [node.socket for node in topology.numa_nodes if node.id in (numa_a, numa_b)]
    same_socket = len(sockets) == 2 and sockets[0] is not None and sockets[0] == sockets[1]
    return Level.SOCKET if same_socket else Level.HOST


class Affinity:
    """Pair weights and affinity groups. `cards[i]` is the card of the device at position i."""

    def __init__(self, cards: Sequence[Device], topology: Topology) -> None:
        distinct = list({card.id: card for card in cards}.values())
        number = {card.id: at for at, card in enumerate(distinct)}
        self.card_at = [number[card.id] for card in cards]
        self._numa_nodes = [card.numa_node for card in cards]
        members = [0] * len(distinct)
        for position, card_number in enumerate(self.card_at):
            members[card_number] |= 1 << position

        links = topology.by_pair()
        weights = [[_CARD_WEIGHT] * len(distinct) for _ in distinct]
        neighbours = [[0] * len(distinct) for _ in Level]
        for (a, card_a), (b, card_b) in combinations(enumerate(distinct), 2):
            link = links.get((card_a.id, card_b.id))
            level = bus_level(link, topology, card_a.numa_node, card_b.numa_node)
            weight = Level.HOST - level
            close = neighbours[level:]
            if link and link.fabric:
                weight += _LINK_WEIGHT * (link.fabric_links or 1)
                close.append(neighbours[Level.LINK])
            weights[a][b] = weights[b][a] = weight
            for adjacent in close:
                adjacent[a] |= 1 << b
                adjacent[b] |= 1 << a

        rows = [[row[card_number] for card_number in self.card_at] for row in weights]
        self.weights = [rows[card_number] for card_number in self.card_at]
        # Cliques, not components: on a partial mesh two neighbours of a card need not be linked.
        self.groups = [_groups(tuple(adjacent), tuple(members)) for adjacent in neighbours]
        self._breakable = {
            group for level in self.groups[: Level.HOST] for group in level if group.bit_count() > 1
        }

    def tightest_groups(self, free: int, required: int, count: int) -> tuple[Level, list[int]]:
        """Return the first level with groups that hold the request, and the free part of each."""
        for level in Level:
            holding = [
                group & free
                for group in self.groups[level]
                if group & required == required and (group & free).bit_count() >= count
            ]
            if holding:
                return level, holding
        return Level.HOST, []

    def strength(self, positions: Sequence[int]) -> int:
        weights = self.weights
        return sum([weights[a][b] for a, b in combinations(positions, 2)])

    def looseness(self, positions: Sequence[int]) -> tuple[Level, int, int]:
        """Return a set's level, its number of unlinked pairs, and its number of NUMA nodes."""
        chosen = mask_of(positions)
        nodes = {self._numa_nodes[at] for at in positions}
        unlinked = sum(self.weights[a][b] < _LINK_WEIGHT for a, b in combinations(positions, 2))
        return self.tightest_groups(chosen, chosen, len(positions))[0], unlinked, len(nodes)

    def damage(self, chosen: int, idle: int) -> tuple[int, int]:
        """Count the idle groups that a choice would break, and the idle devices left beside it."""
        broken = left = 0
        for group in self._breakable:
            if group & chosen & idle and (remaining := group & idle & ~chosen):
                broken += group & idle == group
                left += remaining.bit_count()
        return broken, left


@lru_cache(256)
def _groups(adjacent: tuple[int, ...], members: tuple[int, ...]) -> tuple[int, ...]:
    """Return the maximal groups of adjacent devices. Cached, since nodes are of few shapes."""
    cliques = _maximal_cliques(adjacent, 0, (1 << len(adjacent)) - 1, 0)
    return tuple(sum(members[at] for at in _positions(clique)) for clique in cliques)


def _positions(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def _maximal_cliques(
    adjacent: Sequence[int], clique: int, open_: int, closed: int
) -> Iterator[int]:
    """Yield the maximal cliques by Bron-Kerbosch with a pivot.

    That is linear on the nested groups of real machines.
    """
    if not open_:
        if not closed and clique:
            yield clique
        return
    pivot = (open_ | closed).bit_length() - 1
    for at in _positions(open_ & ~adjacent[pivot]):
        yield from _maximal_cliques(
            adjacent, clique | 1 << at, open_ & adjacent[at], closed & adjacent[at]
        )
        open_ &= ~(1 << at)
        closed |= 1 << at
