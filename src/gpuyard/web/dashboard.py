"""All that the page is sent. Each field is copied by name, so nothing else can reach it.

Times are whole seconds since the epoch, and a card is its position in `Dashboard.cards`.
"""

from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host.overview import Split
from gpuyard.ledger.periods import Totals
from gpuyard.model.statuses import TaskCounts
from gpuyard.model.text import printable

# Of a cluster with more, the page shows one node at a time.
MOST_CARDS_AT_ONCE = 32


class Holding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Its position in `Dashboard.running`.
    job: int
    is_whole: bool
    booked_bytes: int | None = None
    used_bytes: int | None = None
    compute_percent: int | None = None


class Card(Struct, frozen=True, kw_only=True, omit_defaults=True):
    label: str
    # Of a cluster.
    node: str = ""
    name: str
    memory: Split
    # With those of its partitions.
    holdings: list[Holding]
    partitions: list["Card"]
    outside_programs: list[str]
    utilization_percent: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    # Why it is out of service.
    problem: str = ""


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A workload that runs or waits, or an array."""

    name: str
    owner: str
    request: str
    message: str = ""
    # Those that it has, or on which it is expected.
    cards: tuple[int, ...] = ()
    kept_cards: tuple[int, ...] = ()
    position: int | None = None
    priority: int = 0
    preemptible: bool = False
    submitted_at: int | None = None
    starts_at: int | None = None
    start_is_firm: bool = False
    ends_at: int | None = None
    end_is_firm: bool = False
    idle_since: int | None = None
    tasks: TaskCounts | None = None


class Backlog(Struct, frozen=True, kw_only=True):
    """One user's waiters that are not listed one by one."""

    owner: str
    count: int
    starts_at: int | None
    ends_at: int | None


class Bar(Struct, array_like=True):
    """What has run on a card: one booking, or `count` brief ones of one user."""

    card: int
    owner: str
    name: str
    began_at: int
    ended_at: int
    count: int
    wait_seconds: int | None = None
    peak_memory_bytes: int | None = None
    utilization_percent: int | None = None


class Week(Struct, frozen=True, kw_only=True):
    since: int
    total: Totals
    users: list[Totals]
    # By user: how many GPUs they held on average, in each of the week's equal steps.
    held_gpus: dict[str, list[float]]


class Dashboard(Struct, frozen=True, kw_only=True):
    title: str
    now: int
    is_cluster: bool
    simulated: bool
    notices: list[str]
    cards: list[Card]
    running: list[Job]
    queue: list[Job]
    backlogs: list[Backlog]
    queue_length: int
    arrays: list[Job]
    array_count: int
    past: list[Bar] = []
    # Of a large cluster: the one node whose past that is, or empty until the page names one.
    past_node: str | None = None
    week: Week | None = None


class Reading(Struct, frozen=True):
    """One look. A large cluster's past is worked out only for the nodes that someone looks at."""

    dashboard: Dashboard
    past_by_node: Mapping[str, Callable[[], list[Bar]]] = {}

    def for_node(self, node: str) -> Dashboard:
        if not self.past_by_node:
            return self.dashboard
        return replace(self.dashboard, past=self.past_by_node.get(node, list)(), past_node=node)


def clipped(text: str, most_characters: int = 80) -> str:
    """Return text that anyone may have written, at a bounded length and with nothing invisible."""
    text = printable(text[: most_characters + 1])
    return text if len(text) <= most_characters else f"{text[: most_characters - 1]}…"
