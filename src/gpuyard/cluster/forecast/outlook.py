"""A cluster's statuses with their expected starts and ends."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest

from msgspec.structs import replace

from gpuyard.backends.host.queue_status import moment
from gpuyard.cluster.forecast.ends import Ends
from gpuyard.cluster.forecast.play import Play
from gpuyard.cluster.forecast.room import Waiter
from gpuyard.cluster.overview import Look
from gpuyard.ledger.history import Ended
from gpuyard.model.errors import InvalidField
from gpuyard.model.statuses import Status


def foresee(look: Look, ended: Iterable[Ended], now: float, *, guesses: bool = True) -> None:
    """Add the forecast to a look's statuses. `ended` is the history that guesses rest on."""
    play, waiters = Play(look.nodes, Ends(ended), now), []
    for at, (status, pod) in enumerate(zip_longest(look.statuses, look.pods)):
        if status.state != "queued":
            play.add(at, status.node or "", pod, status.owner, status.grants)
        elif not pod.spec.scheduling_gates:
            with suppress(InvalidField):
                waiters.append(Waiter(at, status.owner, pod, look.config))
    if waiters := [waiter for waiter in waiters if waiter.wish.requests]:
        play.add_others(look.other_pods)
        play.run(waiters, are_all=look.has_all_pods, guesses=guesses)
    for at, (expected, node) in play.found.items():
        starts_at, ends_at = moment(expected.starts_at), moment(expected.ends_at)
        look.statuses[at] = replace(
            look.statuses[at],
            starts_at=starts_at,
            start_is_firm=expected.start_is_firm and bool(starts_at),
            ends_at=ends_at,
            end_is_firm=expected.end_is_firm and bool(ends_at),
            expected_devices=tuple(look.unique_id(node, each) for each in expected.device_ids),
        )
    tasks: dict[tuple[str, str | None], list[Status]] = {}
    for status in look.statuses:
        tasks.setdefault((status.namespace, status.array), []).append(status)
    look.arrays = [_array(x, tasks.get((x.namespace, x.name), ()), now) for x in look.arrays]


def with_firm_times(look: Look) -> Look:
    """Add only the times that need no history, which is too large to read for every command."""

    def firm(status: Status) -> Status:
        if not status.start_is_firm:
            status = replace(status, starts_at=None, expected_devices=())
        return status if status.end_is_firm else replace(status, ends_at=None)

    foresee(look, (), time.time(), guesses=False)
    look.statuses, look.arrays = list(map(firm, look.statuses)), list(map(firm, look.arrays))
    return look


def _array(array: Status, with_pods: Sequence[Status], now: float) -> Status:
    """Return an array with its next start and its last end. Its other tasks have no pods yet."""
    ends = [(task.ends_at.timestamp(), task) for task in with_pods if task.ends_at]
    if not (array.tasks and ends):
        return array
    waiting = [task for task in with_pods if task.state == "queued"]
    podless = max(array.tasks.queued - len(waiting), 0)
    starts = [(x.starts_at, x.start_is_firm) for x in waiting if x.starts_at]
    if starts:
        array = replace(array, starts_at=min(starts)[0], start_is_firm=min(starts)[1])
    elif podless and not waiting:
        array = replace(array, starts_at=moment(min(at for at, _ in ends)))
    spans = []
    for ends_at, task in ends:
        began = task.starts_at or task.started_at
        spans.append((began.timestamp() if began else now, ends_at))
    # The rest is taken to go on at the pace of those that are foreseen.
    last_at = max(to for _, to in spans)
    each_seconds = sum(to - since for since, to in spans) / len(spans)
    first_at = min(to for _, to in spans)
    at_once = sum(since < first_at for since, _ in spans) or 1
    unforeseen = podless + len(with_pods) - len(ends)
    return replace(
        array,
        ends_at=moment(last_at + math.ceil(unforeseen / at_once) * each_seconds),
        end_is_firm=not unforeseen and all(task.end_is_firm for task in with_pods),
    )
