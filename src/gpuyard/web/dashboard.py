"""All that the page is sent. Each field is copied by name, so nothing else can reach it.

Times are whole seconds since the epoch, and a card is its position in `Dashboard.cards`.
"""

from msgspec import Struct

from gpuyard.backends.host.overview import Split
from gpuyard.ledger.periods import Totals
from gpuyard.model.statuses import TaskCounts
from gpuyard.model.text import printable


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
    week: Week | None = None


def clipped(text: str, most_characters: int = 80) -> str:
    """Return text that anyone may have written, at a bounded length and with nothing invisible."""
    text = printable(text[: most_characters + 1])
    return text if len(text) <= most_characters else f"{text[: most_characters - 1]}…"
