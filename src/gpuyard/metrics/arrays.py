"""An array as one workload. A series for each task would swamp Prometheus within one sweep."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuyard.model.requests import Grant
from gpuyard.model.statuses import Status

if TYPE_CHECKING:
    from gpuyard.backends.host.overview import Overview

_SUMMED = "memory_bytes", "memory_used_bytes", "compute_percent", "compute_used_percent"


def folded_workloads(seen: "Overview") -> list[Status]:
    """Return the workloads that run, with each array's tasks summed under its name."""
    tasks: dict[tuple[str, str, str], list[Status]] = {}
    for status in seen.workloads:
        if status.array:
            tasks.setdefault((status.owner, status.namespace, status.array), []).append(status)
    starts = {(x.owner, x.namespace, x.name): x.started_at for x in seen.arrays}
    arrays = (
        replace(own[0], name=key[-1], started_at=starts.get(key), grants=_by_device(own))
        for key, own in tasks.items()
    )
    return [*(status for status in seen.workloads if not status.array), *arrays]


def _by_device(tasks: Iterable[Status]) -> tuple[Grant, ...]:
    grants: dict[tuple[str, str], list[Grant]] = {}
    for grant in (grant for task in tasks for grant in task.grants):
        grants.setdefault((grant.container, grant.device_id), []).append(grant)
    return tuple(map(_summed, grants.values()))


def _summed(grants: Sequence[Grant]) -> Grant:
    totals: dict[str, Any] = {}
    for field in _SUMMED:
        known = [value for grant in grants if (value := getattr(grant, field)) is not None]
        totals[field] = sum(known) if known else None
    return replace(grants[0], **totals)
