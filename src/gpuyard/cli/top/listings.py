"""The three lists under the cards: workloads, outside programs and the queue."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from gpuyard.backends.host.overview import Overview
from gpuyard.cli.top.drawing import UNKNOWN, Cell, Column, Line, Pen, Table, short_size
from gpuyard.cli.workload_tables import detail
from gpuyard.model.requests import at_peak
from gpuyard.model.statuses import Status
from gpuyard.model.units import format_ranges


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
    states: list[Cell] = [(x.state, "bad" if x.state == "unhealthy" else "plain") for x in statuses]
    is_all_running = all(status.state == "running" for status in statuses)
    compute = list(map(_compute, statuses))
    details: list[Cell] = [(detail(status), "faint") for status in statuses]
    columns = [
        Column("WORKLOAD", _plain(x.full_name for x in statuses), least=14),
        Column("OWNER", _plain(x.owner for x in statuses), least=7, rank=1),
        *([] if is_all_running else [Column("STATE", states, rank=2)]),
        Column("GPUS", _plain(map(_devices, statuses)), least=6, rank=1),
        Column(" USED", _plain(short_size(used) for used, _ in uses), right=True),
        Column("LIMIT", _plain(short_size(limit) for _, limit in uses), right=True),
        Column("", draw=gauge, least=5, most=10, rank=4),
        *([Column("COMPUTE", _plain(compute), right=True, rank=5)] if any(compute) else []),
        Column(
            "ISOLATION",
            [(x or UNKNOWN, "unused" if "none" in x else "plain") for x in isolations],
            least=9,
            rank=2,
        ),
        Column("TIME", _plain(map(_age, statuses)), right=True, rank=3),
        *([Column("DETAIL", details, least=12, rank=6)] if any(x for x, _ in details) else []),
    ]
    return Listing(pen, _items(statuses), columns)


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
    reasons = [status.message or "its turn has come" for status in statuses]
    # A sweep's equal requests have one reason.
    notes = ["as above" if x == y else x for x, y in zip(reasons, ["", *reasons], strict=False)]
    names = (f"{x.queue_position or UNKNOWN} {x.full_name}" for x in statuses)
    columns = [
        Column("QUEUE", _plain(names), least=14),
        Column("OWNER", _plain(x.owner for x in statuses), least=7, rank=1),
        Column("WAIT", _plain(map(_age, statuses)), right=True, rank=2),
        Column("WANTS", _plain(x.request for x in statuses), least=18, rank=3),
        Column("WHY", [(reason, "faint") for reason in reasons], least=28),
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


def _devices(status: Status) -> str:
    labels = dict.fromkeys(grant.device_label for grant in status.grants)
    if all(label.isdecimal() for label in labels):
        return format_ranges(map(int, labels)) or UNKNOWN
    return ",".join(labels)


def _age(status: Status) -> str:
    """Format a workload's age in minutes, so that its row is not sent again at every look."""
    seconds = (datetime.now(UTC) - (status.started_at or status.submitted_at)).total_seconds()
    hours, minutes = divmod(max(int(seconds), 0) // 60, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes or '<1'}m"
