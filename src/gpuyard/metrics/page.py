"""The samples of one scrape."""

from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from gpuyard.ledger.timings import Durations
from gpuyard.model.text import printable


class Family(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    kind: Literal["gauge", "counter", "histogram"] = "gauge"


class Page(Collector):
    def __init__(self) -> None:
        # Prometheus refuses a series that comes twice, so the later sample wins.
        self._values: dict[Family, dict[tuple[str, ...], float]] = {}
        self._histograms: list[Metric] = []

    def add(self, family: Family, value: float | None, *labels: str) -> None:
        """Add a sample, unless its value is unknown."""
        if value is not None:
            if not "".join(labels).isprintable():
                labels = tuple(map(printable, labels))
            self._values.setdefault(family, {})[labels] = value

    def add_durations(self, family: Family, durations: Durations, *labels: str) -> None:
        bounds = [*(str(float(each)) for each in durations.bounds_seconds), "+Inf"]
        buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
        metric = HistogramMetricFamily(family.name, family.help, labels=family.labels)
        metric.add_metric(list(map(printable, labels)), buckets, durations.total_microseconds / 1e6)
        self._histograms.append(metric)

    def collect(self) -> list[Metric]:
        return self._histograms

    def text(self) -> bytes:
        """Render the page. Plain samples bypass the library, which checks each label anew."""
        lines, written = [], cache(_written)
        for (name, help_text, keys, kind), values in self._values.items():
            lines.append(f"# HELP {name} {help_text}\n# TYPE {name} {kind}\n")
            lines += [f"{name}{written(keys, x)} {float(value)}\n" for x, value in values.items()]
        return "".join(lines).encode() + generate_latest(self)


def _written(keys: tuple[str, ...], labels: tuple[str, ...]) -> str:
    """Format printable labels. An empty one is the same as none."""
    escaped = (each.replace("\\", "\\\\").replace('"', '\\"') for each in labels)
    pairs = ",".join([f'{key}="{text}"' for key, text in zip(keys, escaped, strict=True) if text])
    return pairs and f"{{{pairs}}}"


def ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100
