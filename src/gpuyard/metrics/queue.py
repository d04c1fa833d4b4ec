"""The metrics of a queue, on a host or in a cluster."""

import time
from collections.abc import Collection

from gpuyard.ledger.timings import Timings
from gpuyard.metrics import families
from gpuyard.metrics.page import Page


def add_waiting(page: Page, node: str, arrivals: Collection[float]) -> None:
    now = time.time()
    page.add(families.QUEUE_LENGTH, len(arrivals), node)
    page.add(families.LONGEST_WAIT, max(now - min(arrivals, default=now), 0), node)


def add_timings(page: Page, node: str, timings: Timings) -> None:
    page.add_durations(families.WAITS, timings.waits, node)
    page.add_durations(families.DECISIONS, timings.decisions, node)
