"""Whose a process is that a driver lists."""

from collections.abc import Callable, Sequence
from functools import cache

from gpuyard.ledger.entries import Entry
from gpuyard.system import procfs
from gpuyard.system.sysfs import read_text

_Roots = dict[tuple[int, int], list[tuple[procfs.ProcessId, Entry]]]


class Owners:
    """For one look, in which the kernel is asked once about each process."""

    def __init__(self) -> None:
        self._finders: dict[tuple[str, ...], Callable[[int], Entry | None]] = {}

    def among(self, holders: Sequence[Entry]) -> Callable[[int], Entry | None]:
        """Return a function that tells which of the holders a pid belongs to."""
        key = tuple(entry.id for entry in holders)
        if key not in self._finders:
            roots = _roots_of(holders)
            self._finders[key] = cache(
                lambda pid: _by_descent(pid, roots) or _by_marks(pid, holders)
            )
        return self._finders[key]


def _roots_of(entries: Sequence[Entry]) -> _Roots:
    """Index the entries' first processes by pid and start, the latest entry first."""
    roots: _Roots = {}
    for entry in reversed(entries):
        for root in entry.holder.processes:
            roots.setdefault((root.pid, root.start_ticks), []).append((root, entry))
    return roots


def _by_descent(pid: int, roots: _Roots) -> Entry | None:
    for ancestor in procfs.lineage(pid) if roots else ():
        for root, entry in roots.get((ancestor.pid, ancestor.start_ticks), ()):
            if root.is_local:
                return entry
    return None


def _by_marks(pid: int, entries: Sequence[Entry]) -> Entry | None:
    # A container's processes are root's, but anyone can read which cgroup they are in.
    cgroups = read_text(f"/proc/{pid}/cgroup") or ""
    for entry in entries:
        if is_in_cgroups(entry, cgroups):
            return entry
    return next((entry for entry in entries if procfs.belongs_to_workload(pid, entry.id)), None)


def is_in_cgroups(entry: Entry, cgroups: str) -> bool:
    # systemd spells a pod's UID with underscores.
    pods = (*entry.pod_uids, *(uid.replace("-", "_") for uid in entry.pod_uids))
    return any(name in cgroups for name in (*entry.holder.containers, *pods))
