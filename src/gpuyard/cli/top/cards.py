"""Each device's memory, its history and its readings."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from gpuyard.backends.host.overview import DeviceView
from gpuyard.cli.top.drawing import UNKNOWN, Cell, Column, Line, Pen, Table, Tone, short_size
from gpuyard.model.devices import Inventory
from gpuyard.model.statuses import Status

_HISTORY_LOOKS = 60
_NARROWEST_CARD = 38
_GUTTER = 3


class Cards:
    def __init__(self, pen: Pen) -> None:
        self._pen = pen
        self.views: Sequence[DeviceView] = ()
        self._history: dict[str, deque[str]] = {}
        # By device id, the name of the waiter that it is kept for.
        self._kept: dict[str, str] = {}

    def take(self, views: Sequence[DeviceView], queue: Sequence[Status]) -> None:
        self._kept = {key: status.full_name for status in queue for key in status.kept_devices}
        for card in (view.device for view in views if view.device.partitions):
            if all(part.id in self._kept for part in card.partitions):
                self._kept[card.id] = self._kept[card.partitions[0].id]
        self.views, before, self._history = views, self._history, {}
        for device in (view.device for view in views):
            marks = self._history[device.id] = before.get(device.id, deque(maxlen=_HISTORY_LOOKS))
            percent, levels = device.reading.utilization_percent, self._pen.levels
            level = math.ceil(min(max(percent or 0, 0), 100) * (len(levels) - 1) / 100)
            marks.append(" " if percent is None else levels[level])

    def draw(self, width: int, height: int, marked_ids: Collection[str] = ()) -> list[Line]:
        """Draw the cards. To fit, they go side by side, then partitions fold in, then some go."""
        if not self.views:
            return []
        cards = [view for view in self.views if view.device.id == view.card.id]
        most_across = max((width + _GUTTER) // (_NARROWEST_CARD + _GUTTER - 1), 1)
        for views in (self.views, cards):
            for across in range(1, most_across + 1):
                if math.ceil(len(views) / across) < height:
                    return self._grid(views, across, width, marked_ids)
        shown = cards[: max(height - 2, 1) * most_across]
        more = f"{len(cards) - len(shown)} more: press c" * (len(shown) < len(cards))
        return [*self._grid(shown, most_across, width, marked_ids), [self._pen.span(more, "faint")]]

    def _grid(
        self, views: Sequence[DeviceView], across: int, width: int, marked_ids: Collection[str]
    ) -> list[Line]:
        each_width = (width + _GUTTER) // across - _GUTTER
        table = Table(self._pen, self._columns(views, each_width, marked_ids), each_width)
        down, gutter = math.ceil(len(views) / across), self._pen.span(" " * _GUTTER)
        rows = [[table.header()] * math.ceil(len(views) / down)]
        rows += [[table.row(at) for at in range(y, len(views), down)] for y in range(down)]
        return [[span for cell in row for span in (gutter, *cell)][1:] for row in rows]

    def _columns(
        self, views: Sequence[DeviceView], width: int, marked_ids: Collection[str]
    ) -> list[Column]:
        def figures(
            header: str, rank: int, text: Callable[[DeviceView], str], tone: Tone = "plain"
        ) -> Column:
            texts = list(map(text, views))
            cells: list[Cell] = [(x, "faint" if x in ("0", UNKNOWN) else tone) for x in texts]
            # No narrower than its usual figures, or the bars would jump as they change.
            return Column(
                header.rjust(4 if header in ("UTIL", "TEMP") else 5), cells, None, True, rank
            )

        def history(at: int, width: int) -> Line:
            marks = "".join(self._history[views[at].device.id])[-width:]
            return [self._pen.span(marks.rjust(width), "busy")]

        labels: list[Cell] = []
        for view in views:
            label = " " * (view.device.id != view.card.id) + view.label
            is_marked = view.device.id in marked_ids
            labels.append((f">{label}", "strong") if is_marked else (f" {label}", "plain"))
        return [
            Column(" GPU", labels),
            Column("NAME", [(_name(view), "plain") for view in views], rank=4, least=9),
            Column(
                "MEMORY",
                draw=lambda at, size: self._bar(views[at], size),
                least=max(width // 4, 11),
                most=64,
            ),
            figures("USED", 3, lambda x: short_size(x.memory.used_bytes), "used"),
            figures("UNUSED", 8, lambda x: short_size(x.memory.unused_bytes), "unused"),
            figures("OUTSIDE", 8, lambda x: short_size(x.memory.outside_bytes), "outside"),
            figures("FREE", 2, self._free),
            figures("TOTAL", 7, lambda x: short_size(x.memory.total_bytes)),
            Column("HISTORY", draw=history, rank=1, least=7, most=_HISTORY_LOOKS),
            figures("UTIL", 1, lambda x: _number(x.device.reading.utilization_percent, "%")),
            figures("TEMP", 5, lambda x: _number(x.device.reading.temperature_celsius, "C")),
            figures("POWER", 6, lambda x: _number(x.device.reading.power_watts, "W")),
        ]

    def _free(self, view: DeviceView) -> str:
        free = short_size(view.memory.free_bytes)
        return "kept" if view.device.id in self._kept and free != "0" else free

    def _bar(self, view: DeviceView, width: int) -> Line:
        device, memory = view.device, view.memory
        if device.health == "unhealthy":
            return [self._pen.span(f"unhealthy: {device.health_reason}", "bad", width)]
        if device.partition_mode and not device.partitions:
            return [self._pen.span("no partitions", "faint", width)]
        if not memory.total_bytes:
            return [self._pen.span("size unknown", "faint", width)]
        sizes = memory.used_bytes, memory.unused_bytes, memory.outside_bytes, memory.free_bytes
        bar = self._pen.bar([size or 0 for size in sizes], width)
        waiter, free = self._kept.get(device.id), bar[-1].text
        if waiter and free[0] == self._pen.fills[-1] and len(free) > len("kept"):
            bar[-1] = self._pen.span(f"kept for {waiter}", "unused", len(free))
        return bar


def legend(pen: Pen, *, is_short: bool) -> Line:
    words = "used", "unused" if is_short else "reserved but unused", "outside", "free"
    keys = (
        [*pen.bar([at == x for x in range(4)], 1), pen.span(f" {word}", "faint")]
        for at, word in enumerate(words)
    )
    return [span for key in keys for span in (pen.span("  "), *key)]


def faults(inventory: Inventory) -> Iterator[str]:
    for vendor in (each for each in inventory.vendors if each.state == "broken"):
        yield f"{vendor.vendor} is broken: {vendor.reason}"
    for card in inventory.devices:
        sick = [x for x in (card, *card.partitions) if x.health == "unhealthy"]
        for device in sick[:1] if card in sick else sick:
            yield f"GPU {inventory.label(device)} is unhealthy: {device.health_reason}"
    if not inventory.devices:
        yield "No GPU found. `gpuyard devices` says what was tried."


def _name(view: DeviceView) -> str:
    if view.device.id != view.card.id:
        return f" {view.device.profile or view.device.name.removeprefix(view.card.name).strip()}"
    name = view.device.name
    for brand in ("NVIDIA ", "GeForce ", "AMD ", "Instinct "):
        name = name.removeprefix(brand)
    return name


def _number(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"
