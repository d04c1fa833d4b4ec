"""Who wants room: one pod that may preempt, or the members that a gang needs to start."""

from collections.abc import Sequence

from msgspec import Struct

from gpuyard.cluster.scheduler.membership import Gang
from gpuyard.cluster.scheduler.state import State
from gpuyard.cluster.scheduler.waiting import Waiter, Waiting


class Claim(Struct, frozen=True, kw_only=True):
    # A pod's UID, or a gang's key.
    key: str
    members: Sequence[Waiter]
    priority: int
    may_preempt: bool
    # Its place in line among equal priorities, as a time of day.
    since: float
    gang: Gang | None = None
    # The nodes on which its gang has members already.
    near: frozenset[str] = frozenset()

    @property
    def rank(self) -> tuple[int, float, str]:
        """Less goes first."""
        return -self.priority, self.since, self.key

    @property
    def title(self) -> str:
        return f"gang {self.key}" if self.gang else f"pod {self.members[0].pod.title}"


class NoClaim(Struct, frozen=True):
    """Why a gang cannot start, whatever room there is."""

    reason: str
    is_mistake: bool = False


def _claim(key: str, members: Sequence[Waiter], since: float, near: frozenset[str]) -> Claim:
    return Claim(
        key=key,
        members=members,
        priority=min(each.pod.spec.priority for each in members),
        may_preempt=all(each.pod.spec.preemption_policy != "Never" for each in members),
        since=since,
        gang=members[0].gang if key != members[0].uid else None,
        near=near,
    )


def claim_of_pod(waiter: Waiter) -> Claim:
    return _claim(waiter.uid, [waiter], waiter.created_at, frozenset())


def claim_of_gang(state: State, waiting: Waiting, key: str) -> Claim | NoClaim | None:
    """Return what the gang needs. None if enough of it has started, so that others come singly."""
    pending = waiting.gangs.get(key, {}).values()
    own = [each for each in pending if each.is_ours and each.uid not in state.reserved]
    if not own or not (gang := own[0].gang):
        return None
    placed = state.placed_members(gang).values()
    gangs = [each.gang for each in own] + [each.gang for each in placed]
    sizes = sorted({each.size for each in gangs if each})
    if len(sizes) > 1:
        listed = ", ".join(map(str, sizes[:-1]))
        return NoClaim(f"its members disagree on its size ({listed} and {sizes[-1]})", True)
    # A Job replaces a pod that failed, but not those that succeeded.
    owners = {uid for each in own for uid in each.pod.metadata.owner_uids}
    done = sum(not owners.isdisjoint(each) for each in waiting.succeeded.get(key, {}).values())
    if (lacking := gang.size - len(placed) - done) <= 0:
        return None
    ready = [each for each in own if each.is_valid and not each.pod.spec.scheduling_gates]
    if len(ready) < lacking:
        return NoClaim(f"it has {gang.size - lacking + len(ready)} of its {gang.size} members")
    members = sorted(ready, key=lambda each: (each.created_at, each.pod.metadata.name))[:lacking]
    since = min((each.created_at or 0 for each in placed), default=members[-1].created_at)
    return _claim(key, members, since, frozenset(each.node for each in placed))
