"""The order in which a gang tries nodes, so that its members end up close together."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

# A capacity may be too high, so a level's first domain can fail. Few more are worth a try.
_MOST_TRIED = 8


class Topology(Struct, frozen=True):
    # By node: how many members it has room for, and its labels.
    capacity: Mapping[str, int]
    labels: Mapping[str, Mapping[str, str]]
    # Labels whose equal values make a domain, closest first.
    levels: Sequence[str]

    def domains(self, count: int, near: Collection[str] = ()) -> Iterator[list[str]]:
        """Yield sets of nodes with room for `count` members, closest first, and last of all all.

        Within a level, those that need fewer nodes come first, and then the fuller ones. Each
        holds the nodes of `near`, where the gang has members already.
        """
        names = sorted(self.capacity)
        for level in (None, *self.levels):
            groups = self._split(names, level)
            groups.pop("", None)
            able = [
                group
                for group in groups.values()
                if self._total(group) >= count and set(near).issubset(group)
            ]
            able.sort(key=lambda group: (self._fewest_nodes(group, count), self._total(group)))
            yield from able[:_MOST_TRIED]
        if self._total(names) >= count:
            yield names

    def in_order(self, names: Sequence[str], lacking: Callable[[], int]) -> Iterator[str]:
        """Yield a domain's nodes for filling. `lacking` says how many members are left.

        At each level the next part is the smallest that takes them all, or else the largest.
        """
        return self._descend(names, [None, *self.levels], lacking)

    def _descend(
        self, names: Sequence[str], levels: Sequence[str | None], lacking: Callable[[], int]
    ) -> Iterator[str]:
        if not levels:
            yield from names
            return
        parts = sorted(self._split(names, levels[-1]).values(), key=self._total, reverse=True)
        while parts:
            at = 0
            while at + 1 < len(parts) and self._total(parts[at + 1]) >= max(lacking(), 1):
                at += 1
            yield from self._descend(parts.pop(at), levels[:-1], lacking)

    def _split(self, names: Iterable[str], level: str | None) -> dict[str, list[str]]:
        """Group nodes by a label's value, or with None each by itself."""
        groups: dict[str, list[str]] = {}
        for name in names:
            value = name if level is None else self.labels[name].get(level, "")
            groups.setdefault(value, []).append(name)
        return groups

    def _total(self, names: Iterable[str]) -> int:
        return sum(map(self.capacity.__getitem__, names))

    def _fewest_nodes(self, names: Iterable[str], count: int) -> int:
        sizes, used = sorted(map(self.capacity.__getitem__, names)), 0
        while count > 0:
            count, used = count - sizes.pop(), used + 1
        return used
