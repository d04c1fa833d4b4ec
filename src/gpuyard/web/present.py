"""The cards, the running work and the queue, from an overview."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime

from gpuyard.backends.host.overview import DeviceView, Overview
from gpuyard.model.requests import at_peak
from gpuyard.model.statuses import Status
from gpuyard.model.workloads import KUBERNETES
from gpuyard.web.dashboard import Backlog, Card, Dashboard, Holding, Job, clipped

# Listed are the head of the queue and each user's first few, so that no sweep hides anyone.
_HEAD, _EACH_USERS, _MOST_WAITERS = 40, 5, 120
_MOST_BACKLOGS = _MOST_ARRAYS = 40
_MOST_PROGRAMS = 8
_LONGEST_MESSAGE = 500
# A node's name can have 253 characters, and the card's number comes after it.
_LONGEST_LABEL = 300


class Rows:
    """Finds the card, by its position, that a device id belongs to."""

    def __init__(self, look: Overview) -> None:
        self.of_card = {card.id: at for at, card in enumerate(look.inventory.devices)}
        self._of_device = {view.device.id: self.of_card[view.card.id] for view in look.devices}

    def of(self, device_ids: Iterable[str]) -> tuple[int, ...]:
        found = set()
        for device_id in device_ids:
            if device_id in self._of_device:
                found.add(self._of_device[device_id])
            else:  # A partition that is yet to be made.
                found |= {at for x, at in self.of_card.items() if device_id.startswith(f"{x}-")}
        return tuple(sorted(found))


def present(look: Overview, title: str, *, is_cluster: bool) -> Dashboard:
    rows, running = Rows(look), [status for status in look.workloads if status.grants]
    listed, unlisted = _divided(look.queue)
    broken = (each for each in look.inventory.vendors if each.state == "broken")
    return Dashboard(
        title=clipped(title),
        now=round(time.time()),
        is_cluster=is_cluster,
        simulated=look.inventory.simulated,
        notices=[clipped(f"{each.vendor}: {each.reason}", _LONGEST_MESSAGE) for each in broken],
        cards=_cards(look.devices, running, is_cluster=is_cluster),
        running=[_job(status, rows, is_waiter=False) for status in running],
        queue=[_job(status, rows, is_waiter=True) for status in listed],
        backlogs=[_backlog(own) for own in list(unlisted.values())[:_MOST_BACKLOGS]],
        queue_length=len(look.queue),
        arrays=[_job(status, rows, is_waiter=True) for status in look.arrays[:_MOST_ARRAYS]],
        array_count=len(look.arrays),
    )


def _cards(
    views: Sequence[DeviceView], running: Sequence[Status], *, is_cluster: bool
) -> list[Card]:
    holdings: dict[str, list[Holding]] = {}
    for at, status in enumerate(running):
        # An init container that needs nothing beyond the others has no memory at the peak.
        for grant in (x for x in at_peak(status.grants) if x.role != "init" or x.memory_bytes):
            holding = Holding(
                job=at,
                is_whole=grant.whole and grant.device_id == grant.card_id,
                booked_bytes=grant.memory_bytes,
                used_bytes=grant.memory_used_bytes,
                compute_percent=grant.compute_percent,
            )
            for device_id in {grant.device_id, grant.card_id}:
                holdings.setdefault(device_id, []).append(holding)
    cards: list[Card] = []
    for view in views:
        device, reading = view.device, view.device.reading
        is_card, is_faulty = device.id == view.card.id, device.health == "unhealthy"
        card = Card(
            label=clipped(view.label, _LONGEST_LABEL),
            node=re.split("[:#]", view.label)[0] * is_cluster,
            name=clipped(device.name if is_card else device.profile or device.name),
            memory=view.memory,
            holdings=holdings.get(device.id, []),
            partitions=[],
            outside_programs=[clipped(each) for each in view.outside_programs[:_MOST_PROGRAMS]],
            utilization_percent=reading.utilization_percent,
            temperature_celsius=reading.temperature_celsius,
            power_watts=reading.power_watts,
            problem=clipped(device.health_reason or "unhealthy", _LONGEST_MESSAGE) * is_faulty,
        )
        (cards if is_card else cards[-1].partitions).append(card)
    return cards


def _divided(queue: Sequence[Status]) -> tuple[list[Status], dict[str, list[Status]]]:
    """Return the waiters to list, and by owner the others."""
    listed: list[Status] = []
    unlisted: dict[str, list[Status]] = {}
    counts: Counter[str] = Counter()
    for at, status in enumerate(queue):
        counts[status.owner] += 1
        if len(listed) < _MOST_WAITERS and (at < _HEAD or counts[status.owner] <= _EACH_USERS):
            listed.append(status)
        else:
            unlisted.setdefault(status.owner, []).append(status)
    return listed, unlisted


def _backlog(own: Sequence[Status]) -> Backlog:
    return Backlog(
        owner=clipped(own[0].owner),
        count=len(own),
        starts_at=_seconds(min((x.starts_at for x in own if x.starts_at), default=None)),
        ends_at=_seconds(max((x.ends_at for x in own if x.ends_at), default=None)),
    )


def _job(status: Status, rows: Rows, *, is_waiter: bool) -> Job:
    held_ids = (grant.card_id for grant in status.grants)
    starts_at = _seconds(status.starts_at if is_waiter else status.started_at)
    name, message = status.full_name, status.message
    if status.backend == KUBERNETES and status.namespace == status.owner:
        name = status.name  # The page has the owner beside it.
    if status.backend == KUBERNETES and (status.node or status.started_at or status.reason):
        # Once a pod is placed, its message can quote its image or its output.
        message = "it has begun, and its other tasks wait their turn" * bool(status.tasks)
    return Job(
        name=clipped(name),
        owner=clipped(status.owner),
        request=clipped(status.request),
        message=clipped(message, _LONGEST_MESSAGE),
        cards=rows.of(status.expected_devices if is_waiter else held_ids),
        kept_cards=rows.of(status.kept_devices),
        position=status.queue_position,
        priority=status.priority,
        preemptible=status.preemptible,
        submitted_at=_seconds(status.submitted_at),
        starts_at=starts_at,
        start_is_firm=status.start_is_firm,
        ends_at=_seconds(status.ends_at),
        end_is_firm=status.end_is_firm,
        idle_since=_seconds(status.idle_since),
        tasks=status.tasks,
    )


def _seconds(moment: datetime | None) -> int | None:
    return round(moment.timestamp()) if moment else None
