"""The main view: what is shown of a look at each size, and where the cursor is."""

import os
from collections.abc import Sequence

from gpuyard.backends.host.overview import Overview
from gpuyard.cli.top.cards import Cards, faults, legend
from gpuyard.cli.top.drawing import Line, Pen
from gpuyard.cli.top.listings import Item, Listing, listings

_UNLIMITED_LINES = 1 << 20
_MOST_FAULTS = 2


class Board:
    def __init__(self, pen: Pen, cluster: str | None = None) -> None:
        self._pen, self._cluster = pen, cluster
        self._cards = Cards(pen)
        self.look: Overview | None = None
        self.wanted = ""
        self._listings: list[Listing] = []
        self._items: list[Item] = []
        self._cursor = 0
        # By the place of a listing: its first row in view.
        self._firsts: dict[int, int] = {}

    @property
    def chosen(self) -> Item | None:
        return self._items[self._cursor] if self._items else None

    def take(self, look: Overview) -> None:
        self.look = look
        self._cards.take(look.devices, look.queue)
        self.narrow(self.wanted)

    def narrow(self, wanted: str) -> None:
        """Show only the rows with this text. The cursor stays on its workload."""
        chosen, self.wanted = self.chosen, wanted
        self._listings = listings(self._pen, self.look, wanted) if self.look else []
        self._items = [item for listing in self._listings for item in listing.items]
        same = (at for at, item in enumerate(self._items) if chosen and item.key == chosen.key)
        self._cursor = next(same, self._cursor)
        self.move(0)

    def move(self, rows: int) -> None:
        self._cursor = max(min(self._cursor + rows, len(self._items) - 1), 0)

    def next_listing(self) -> None:
        starts = [self._items.index(listing.items[0]) for listing in self._listings]
        self._cursor = next((start for start in starts if start > self._cursor), 0)

    def draw(self, width: int, height: int) -> list[Line]:
        if not self.look:
            return [
                [self._pen.span(f"gpuyard: looking at {self._cluster or 'this host'}", "strong")]
            ]
        notes = list(faults(self.look.inventory))
        if len(notes) > _MOST_FAULTS:
            notes[_MOST_FAULTS - 1 :] = [f"{len(notes) - _MOST_FAULTS + 1} more faults: press c"]
        height -= 1 + len(notes)
        # The lists get up to half before any card has to give way.
        asked = sum(min(len(listing.items), 6) + 1 for listing in self._listings) or 1
        marked_ids = self.chosen.device_ids if self.chosen else ()
        cards = self._cards.draw(width, height - min(asked, height // 2), marked_ids)
        return [
            self._title(self.look, width),
            *cards,
            *([self._pen.span(note, "bad", width)] for note in notes),
            *self._lists(width, height - len(cards), self.chosen),
        ]

    def draw_cards(self, width: int) -> list[Line]:
        if not self.look:
            return []
        notes = (
            x for note in faults(self.look.inventory) for x in self._pen.wrap(note, width, "bad")
        )
        return [self._title(self.look, width), *self._cards.draw(width, _UNLIMITED_LINES), *notes]

    def draw_all(self, width: int) -> list[Line]:
        return [*self.draw_cards(width), *self._lists(width, _UNLIMITED_LINES, None)]

    def _title(self, look: Overview, width: int) -> Line:
        host = "simulated host" if look.inventory.simulated else os.uname().nodename.split(".")[0]
        title = f"{self._cluster or host}: {len(look.workloads)} running, {len(look.queue)} queued"
        key = legend(self._pen, is_short=width < 100) if look.devices and width >= 60 else []
        return self._pen.ends((title, "strong"), key, width)

    def _lists(self, width: int, height: int, chosen: Item | None) -> list[Line]:
        if not self._listings:
            text = f"Nothing has '{self.wanted}'." if self.wanted else "No workload runs or waits."
            return [[], [self._pen.span(text, "faint")]][-max(height, 1) :]
        shown = self._listings
        if height < 2 * len(shown):
            shown = [listing for listing in shown if chosen in listing.items] or shown
        asked = [len(listing.items) + 1 for listing in shown]
        heights = _shared(height, asked)
        spare = height - sum(heights)
        blocks = []
        for at, (listing, lines) in enumerate(zip(shown, heights, strict=True)):
            first = self._scrolled(at, listing, lines - 1)
            block = listing.draw(width, first, lines - 1, chosen)
            if spare > 0 and listing.notes_are_cut(width):
                longer = listing.draw_with_notes(width, chosen)
                if len(longer) - lines <= spare:
                    block, spare = longer, spare - (len(longer) - lines)
            blocks.append(block)
        gap: list[Line] = [[]] if spare >= len(blocks) else []
        return [line for block in blocks for line in (*gap, *block)]

    def _scrolled(self, place: int, listing: Listing, rows: int) -> int:
        first = self._firsts.get(place, 0)
        for at in (at for at, item in enumerate(listing.items) if item is self.chosen):
            first = max(min(first, at), at - rows + 1)
        first = self._firsts[place] = max(min(first, len(listing.items) - rows), 0)
        return first


def _shared(height: int, asked: Sequence[int]) -> list[int]:
    """Divide the height equally. What a short list leaves goes to the longer ones."""
    given = [0] * len(asked)
    for served, at in enumerate(sorted(range(len(asked)), key=asked.__getitem__)):
        given[at] = max(min(asked[at], height // (len(asked) - served)), 2)
        height -= given[at]
    return given
