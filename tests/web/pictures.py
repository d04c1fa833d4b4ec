"""`python -m tests.web.pictures [FOLDER]`, as root: make the manual's pictures anew.

FOLDER gets the whole page at each size and in each theme, to be looked at. The page's first choice
of font is Inter, which Debian has as fonts-inter.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from tests.support.cli import Cli
from tests.web.browser import open_island
from tests.web.scene import busy_host, write_host

DOCS = Path(__file__).parents[2] / "docs"
SIZES = {"phone": (390, 844), "desktop": (1360, 900)}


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
