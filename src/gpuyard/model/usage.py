"""What a workload used of its grants, and the advice that follows from it."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.requests import UNREQUESTED, Grant
from gpuyard.model.units import GIB, format_bytes

# What a suggested share has on top of the need. A sampled peak may have missed the true one.
_MARGIN_OVER_WANTED, _MARGIN_OVER_PEAK = 1.1, 1.25
# Fewer looks say too little of a job to advise a smaller share.
_FEWEST_SAMPLES = 12
_NOTABLE_GROWTH = 1.1


class GrantUsage(Struct, frozen=True, kw_only=True):
    """One container's use of one device. None means that it could not be measured."""

    container: str
    device_id: str
    peak_memory_bytes: int | None = None
    mean_utilization_percent: float | None = None
    # How many readings that mean is of.
    samples: int = 0
    # How many allocations the limiter refused, and the largest total that one would have made.
    refusals: int = 0
    wanted_bytes: int | None = None
    # The largest share that the device could give.
    device_bytes: int | None = None

    def with_peak(self, size_bytes: int | None) -> "GrantUsage":
        if size_bytes is None:
            return self
        return replace(self, peak_memory_bytes=max(size_bytes, self.peak_memory_bytes or 0))

    def with_utilization(self, percent: float | None) -> "GrantUsage":
        if percent is None:
            return self
        total = (self.mean_utilization_percent or 0) * self.samples + percent
        samples = self.samples + 1
        return replace(self, mean_utilization_percent=total / samples, samples=samples)

    def followed_by(self, later: "GrantUsage") -> "GrantUsage":
        """Join the figures of two periods. The limiter's own already cover both."""
        samples = self.samples + later.samples
        total = sum((each.mean_utilization_percent or 0) * each.samples for each in (self, later))
        return replace(
            self.with_peak(later.peak_memory_bytes),
            mean_utilization_percent=total / samples if samples else None,
            samples=samples,
            refusals=max(self.refusals, later.refusals),
            wanted_bytes=max(self.wanted_bytes or 0, later.wanted_bytes or 0) or None,
            device_bytes=later.device_bytes or self.device_bytes,
        )


def has_news(saved: Sequence[GrantUsage], latest: Sequence[GrantUsage]) -> bool:
    """Whether the peak, or the most that was refused, has grown enough to be worth saving early."""

    def totals(usage: Sequence[GrantUsage]) -> tuple[int, int]:
        return sum(x.peak_memory_bytes or 0 for x in usage), sum(x.wanted_bytes or 0 for x in usage)

    pairs = zip(totals(saved), totals(latest), strict=True)
    return any(new_bytes > old_bytes * _NOTABLE_GROWTH for old_bytes, new_bytes in pairs)


def advice_for(grants: Sequence[Grant], usage: Sequence[GrantUsage], *, succeeded: bool) -> str:
    """Suggest a better `--gpu-memory` for the next run, if any. The neediest device decides."""
    granted = {(grant.container, grant.device_id): grant.memory_bytes or 0 for grant in grants}
    usage = [x for x in usage if x.container != UNREQUESTED and granted.get(_key(x))]
    if refused := [each for each in usage if each.wanted_bytes]:
        worst = max(refused, key=lambda each: each.wanted_bytes or 0)
        return _advice_to_grow(worst, granted[_key(worst)])
    if not (succeeded and usage and all(each.samples >= _FEWEST_SAMPLES for each in usage)):
        return ""
    peak_bytes = max(each.peak_memory_bytes or 0 for each in usage)
    least_bytes = min(granted[_key(each)] for each in usage)
    enough_gib = math.ceil(peak_bytes * _MARGIN_OVER_PEAK / GIB)
    if not 0 < enough_gib * GIB <= least_bytes // 2:
        return ""
    used = f"used at most {format_bytes(peak_bytes)} of its {format_bytes(least_bytes)}"
    return f"{used}; --gpu-memory {enough_gib}Gi would leave room for others"


def _key(usage: GrantUsage) -> tuple[str, str]:
    return usage.container, usage.device_id


def _advice_to_grow(usage: GrantUsage, share_bytes: int) -> str:
    wanted_bytes = usage.wanted_bytes or 0
    if wanted_bytes <= share_bytes:
        return ""  # It has been resized since.
    refused = f"refused {format_bytes(wanted_bytes)} at its {format_bytes(share_bytes)} share"
    enough_gib = math.ceil(wanted_bytes * _MARGIN_OVER_WANTED / GIB)
    if usage.device_bytes and wanted_bytes > usage.device_bytes:
        return f"{refused}; the whole device has only {format_bytes(usage.device_bytes)}"
    if usage.device_bytes and enough_gib * GIB > usage.device_bytes:
        return f"{refused}; try a whole device"
    return f"{refused}; try --gpu-memory {enough_gib}Gi"
