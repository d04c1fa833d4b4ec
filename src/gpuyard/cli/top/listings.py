"""The lists under the cards: workloads, arrays, outside programs and the queue."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuyard.backends.host.overview import Overview
from gpuyard.cli import phrases
from gpuyard.cli.times import format_bound, format_guess, format_minutes, seconds_until
from gpuyard.cli.top.drawing import UNKNOWN, Cell, Column, Line, Pen, Table, Tone, short_size
from gpuyard.model.requests import at_peak
from gpuyard.model.statuses import Status, TaskCounts


class Item(Struct, frozen=True):
    """A row that the cursor can be on. An outside program has no status."""

    key: tuple[str, ...]
    device_ids: tuple[str, ...]
    status: Status | None = None


class Listing:
    def __init__(
        self, pen: Pen, items: Sequence[Item], columns: Sequence[Column], notes: Sequence[str] = ()
    ) -> None:
        self._pen, self.items, self._columns, self._notes = pen, items, columns, notes

    def draw(self, width: int, first: int, count: int, chosen: Item | None) -> list[Line]:
        table = Table(self._pen, self._columns, width - 1)
        shown = range(first, min(first + count, len(self.items)))
        header = [self._pen.span(" "), *table.header()]
        if len(shown) < len(self.items):
            place = f" {first + 1}-{shown.stop} of {len(self.items)}"
            text = "".join(span.text for span in header).rstrip()
            header = self._pen.ends((text, "strong"), [self._pen.span(place, "faint")], width)
        return [header, *(self._row(table, at, chosen) for at in shown)]

    def draw_with_notes(self, width: int, chosen: Item | None) -> list[Line]:
        """Draw the whole list, with the last column in full under each row."""
        table = Table(self._pen, self._columns[:-1], width - 1)
        lines = [[self._pen.span(" "), *table.header()]]
        for at, note in enumerate(self._notes):
            lines.append(self._row(table, at, chosen))
            lines += self._pen.wrap(note, width, "faint", 4)
        return lines

    def notes_are_cut(self, width: int) -> bool:
        if not self._notes:
            return False
        return Table(self._pen, self._columns, width - 1).widths[-1] < max(map(len, self._notes))

    def _row(self, table: Table, at: int, chosen: Item | None) -> Line:
        if self.items[at] is chosen:
            return [self._pen.span(">", "chosen"), *table.row(at, is_chosen=True)]
        return [self._pen.span(" "), *table.row(at)]


def listings(pen: Pen, look: Overview, wanted: str) -> list[Listing]:
    """Build the lists of the rows that have the `wanted` text. An empty list is left out."""

    def matching(statuses: Iterable[Status]) -> list[Status]:
        return [x for x in statuses if not wanted or wanted.lower() in _searched(x).lower()]

    found = (
        _workloads(pen, matching(look.workloads)),
        _arrays(pen, matching(look.arrays), look.workloads),
        _outside(pen, look, wanted),
        _queue(pen, matching(look.queue)),
    )
    return [listing for listing in found if listing.items]


def _searched(status: Status) -> str:
    labels = map("=".join, status.labels.items())
    return " ".join(
        [status.full_name, status.owner, status.state, *labels, *(status.command or ())]
    )


def _items(statuses: Sequence[Status]) -> list[Item]:
    return [
        Item(
            (status.owner, status.full_name),
            tuple(each for grant in status.grants for each in (grant.device_id, grant.card_id)),
            status,
        )
        for status in statuses
    ]


def _plain(texts: Iterable[str]) -> list[Cell]:
    return [(text, "plain") for text in texts]


def _if_any(header: str, texts: Iterable[str], rank: int, tone: Tone = "plain") -> list[Column]:
    """Return a column of figures, or none if no row has one."""
    cells: list[Cell] = [(text, tone) for text in texts]
    return [Column(header, cells, right=True, rank=rank)] if any(x for x, _ in cells) else []


def _state(status: Status) -> Cell:
    if status.state == "running" and status.preemptible:
        return "preemptible", "plain"
    return status.state, "bad" if status.state == "unhealthy" else "plain"


def _workloads(pen: Pen, statuses: Sequence[Status]) -> Listing:
    uses = list(map(_use, statuses))

    def gauge(at: int, width: int) -> Line:
        used_bytes, limit_bytes = uses[at]
        if used_bytes is None or not limit_bytes:
            return [pen.span(" " * width)]
        if used_bytes > limit_bytes:
            return [pen.span("over", "bad", width)]
        return pen.bar([used_bytes, limit_bytes - used_bytes, 0, 0], width)

    isolations = ("/".join(dict.fromkeys(g.isolation for g in x.grants)) for x in statuses)
    states = list(map(_state, statuses))
    is_all_running = all(state == "running" for state, _ in states)
    details: list[Cell] = [(phrases.activity(status), "faint") for status in statuses]
    columns = [
        Column("WORKLOAD", _plain(x.full_name for x in statuses), least=14, keeps_end=True),
        Column("OWNER", _plain(x.owner for x in statuses), least=7, rank=1),
        *([] if is_all_running else [Column("STATE", states, rank=2)]),
        Column("GPUS", _plain(map(phrases.devices, statuses)), least=6, rank=1),
        Column(" USED", _plain(short_size(used) for used, _ in uses), right=True),
        Column("LIMIT", _plain(short_size(limit) for _, limit in uses), right=True),
        Column("", draw=gauge, least=5, most=10, rank=5),
        *_if_any("COMPUTE", map(_compute, statuses), 6),
        Column(
            "ISOLATION",
            [(x or UNKNOWN, "unused" if "none" in x else "plain") for x in isolations],
            least=9,
            rank=3,
        ),
        Column("TIME", _plain(map(_age, statuses)), right=True, rank=4),
        *_if_any("LEFT", (phrases.time_left(x, format_minutes) for x in statuses), 2),
        *_if_any("IDLE", map(phrases.idle_time, statuses), 2, "unused"),
        *([Column("DETAIL", details, least=12, rank=7)] if any(x for x, _ in details) else []),
    ]
    return Listing(pen, _items(statuses), columns)


def _arrays(pen: Pen, statuses: Sequence[Status], running: Sequence[Status]) -> Listing:
    counts = [status.tasks or TaskCounts() for status in statuses]

    def bar(at: int, width: int) -> Line:
        tasks = counts[at]
        return pen.bar([tasks.ended, tasks.running, 0, tasks.queued], width)

    def item(array: Status) -> Item:
        key = array.owner, array.namespace, array.name
        tasks = _items([x for x in running if (x.owner, x.namespace, x.array) == key])
        return Item(key, tuple(each for task in tasks for each in task.device_ids), array)

    columns = [
        Column("ARRAY", _plain(x.full_name for x in statuses), least=14, keeps_end=True),
        Column("OWNER", _plain(x.owner for x in statuses), least=7, rank=1),
        Column("", draw=bar, least=5, most=20, rank=3),
        *_if_any("LEFT", (phrases.time_left(x, format_minutes) for x in statuses), 2),
        Column("TASKS", _plain(map(phrases.progress, counts)), least=36),
    ]
    return Listing(pen, list(map(item, statuses)), columns)


def _outside(pen: Pen, look: Overview, wanted: str) -> Listing:
    rows = [
        (view, program)
        for view in look.devices
        if not view.device.partitions
        for program in view.outside_programs
        if wanted.lower() in program.lower()
    ]
    items = [
        Item((view.label, program.partition(" (")[0]), (view.device.id, view.card.id))
        for view, program in rows
    ]
    texts: list[Cell] = [(f"GPU {view.label}: {program}", "outside") for view, program in rows]
    return Listing(pen, items, [Column("OUTSIDE GPUYARD", texts, least=15)])


def _queue(pen: Pen, statuses: Sequence[Status]) -> Listing:
    reasons = list(map(_why, statuses))
    # A sweep's equal requests have one reason.
    notes = ["as above" if x == y else x for x, y in zip(reasons, ["", *reasons], strict=False)]
    names = (f"{x.queue_position or UNKNOWN} {x.full_name}" for x in statuses)
    columns = [
        Column("QUEUE", _plain(names), least=14, keeps_end=True),
        Column("OWNER", _plain(x.owner for x in statuses), least=7, rank=1),
        Column("WAIT", _plain(map(_age, statuses)), right=True, rank=2),
        Column("STARTS", _plain(map(_start, statuses)), right=True, rank=1),
        Column("WANTS", _plain(x.request for x in statuses), least=18, rank=3),
        Column("WHY", [(reason, "faint") for reason in reasons], least=24),
    ]
    return Listing(pen, _items(statuses), columns, notes)


def _use(status: Status) -> tuple[int | None, int | None]:
    """Return a workload's used and granted bytes, over all its devices."""
    grants = at_peak(status.grants)
    used = [grant.memory_used_bytes for grant in grants if grant.memory_used_bytes is not None]
    return sum(used) if used else None, sum(grant.memory_bytes or 0 for grant in grants) or None


def _compute(status: Status) -> str:
    for grant in (each for each in status.grants if each.compute_percent and not each.whole):
        used = grant.compute_used_percent
        return f"{UNKNOWN if used is None else round(used)}/{grant.compute_percent}%"
    return ""


def _age(status: Status) -> str:
    is_waiting = status.state == "queued" and not status.tasks
    since = status.submitted_at if is_waiting else status.started_at or status.submitted_at
    return format_minutes(-seconds_until(since))


def _start(status: Status) -> str:
    if status.reason == "held":
        return "held"
    if not status.starts_at:
        return UNKNOWN
    seconds = seconds_until(status.starts_at)
    return (
        f"{format_bound(seconds)} firm"
        if status.start_is_firm
        else f"{format_guess(seconds)} guess"
    )


def _why(status: Status) -> str:
    mark = "preempted" if status.reason == "preempted" else "preemptible" * status.preemptible
    why = phrases.parking(status) or status.message or "its turn has come"
    return f"{mark}; {why}" if mark else why
