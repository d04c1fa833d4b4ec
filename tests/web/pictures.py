"""`python -m tests.web.pictures [FOLDER]`, as root: make the manual's pictures anew.

FOLDER gets the whole page at each size and in each theme, to be looked at. The page's first choice
of font is Inter, which Debian has as fonts-inter.
"""

import io
import os
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.terminal_theme import TerminalTheme

from gpuyard.cli.top.board import Board
from gpuyard.cli.top.drawing import Pen
from tests.support import overviews
from tests.support.cli import Cli
from tests.web.browser import open_island
from tests.web.scene import busy_host, write_host

DOCS = Path(__file__).parents[2] / "docs"
SIZES = {"phone": (390, 844), "desktop": (1360, 900)}
# Black, red, green, yellow, blue, magenta, cyan and white.
_COLOURS = "15181d", "f26d70", "4cc368", "d9b92e", "5b93ff", "cf7be0", "4bc0d9", "d9dde4"
_TERMINAL = (
    '<body style="margin:0"><pre style="display:inline-block; margin:0; padding:8px; '
    "background:{background}; color:{foreground}; font:15px/18px 'DejaVu Sans Mono'\">{code}</pre>"
)


def shoot_top(browser):
    board, now = Board(Pen()), datetime.now(UTC)
    ends_at = now + timedelta(minutes=200)
    for moment in range(12):
        look = overviews.busy_host(moment=moment)
        train, server, embedder, notebook, task = look.workloads
        workloads = (
            replace(train, ends_at=ends_at, end_is_firm=True),
            server,
            embedder,
            replace(notebook, idle_since=now - timedelta(minutes=41)),
            replace(task, ends_at=now + timedelta(minutes=35), preemptible=True),
        )
        waiter = replace(look.queue[0], starts_at=ends_at, start_is_firm=True)
        board.take(replace(look, workloads=workloads, queue=(waiter,)))
    console = Console(file=io.StringIO(), record=True, width=100)
    spans = (x for line in board.draw(100, 26) for x in (*line, Segment.line()))
    # Reversed text needs colours to swap.
    console.print(Segments(Segment.apply_style(spans, Style(color="white", bgcolor="black"))))
    colours = [tuple(bytes.fromhex(each)) for each in _COLOURS]
    theme = TerminalTheme(colours[0], colours[-1], colours)
    page = browser.new_page()
    page.set_content(console.export_html(theme=theme, code_format=_TERMINAL, inline_styles=True))
    page.locator("pre").screenshot(path=DOCS / "top.png")


def shoot_page(browser, url, folder):
    # Where it is late morning now.
    zone = f"Etc/GMT{(time.gmtime().tm_hour - 11 + 12) % 24 - 12:+d}"
    page = browser.new_page(locale="en-GB", timezone_id=zone)
    page.on("pageerror", print)
    page.goto(url)
    page.wait_for_selector("#week")
    for size, (width, height) in SIZES.items():
        page.set_viewport_size({"width": width, "height": height})
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            if folder:
                page.screenshot(path=f"{folder}/{size}-{scheme}.png", full_page=True)
    clip = {"x": 0, "y": 0, "width": width, "height": page.locator("#queue").bounding_box()["y"]}
    page.screenshot(path=DOCS / "web.png", full_page=True, clip=clip)


def main():
    with tempfile.TemporaryDirectory() as name, open_island(folder := Path(name)) as island:
        shoot_top(island.browser)
        snapshot = write_host(folder / "host.json")
        os.environ |= {"GPUYARD_HOME": f"{name}/state", "GPUYARD_CONFIG": os.devnull}
        busy_host(snapshot)
        server = island.serve(Cli(folder, os.environ | {"GPUYARD_SIMULATE": snapshot}))
        try:
            shoot_page(island.browser, server.url, sys.argv[1] if sys.argv[1:] else None)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
