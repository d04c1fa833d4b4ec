"""`gpuyard web` and headless Chromium, in a network of their own."""

import shlex
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.cli import Cli
from tests.web.scene import USERS
from tests.web.server import Server

expect.set_options(timeout=30_000)
_FLAGS = "--disable-gpu", "--disable-quic", "--disable-background-networking"
_NAMESPACES = "--net", "--mount", "--uts"
# The users get their names from a file that only these processes see.
_SET_UP = (
    'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && mount --bind "$0" /etc/passwd '
    "&& hostname gpu1 && echo up && read never"
)


class Island:
    """The namespaces, and the browser in them."""

    def __init__(self, enter, browser):
        self.enter, self.browser = enter, browser

    def serve(self, cli, *flags, **options):
        inside = Cli(cli.folder, cli.env, [*self.enter, *cli.program])
        inside.started = cli.started
        return Server(inside, *flags, **options)

    @contextmanager
    def visits(self, cli):
        """Give a function that opens the page of a new server.

        A script's error or a foreign request fails the test.
        """
        context, faults = self.browser.new_context(locale="en-GB", timezone_id="Asia/Kolkata"), []

        def open_page(*flags, **options):
            server, page = self.serve(cli, *flags, **options), context.new_page()
            page.server = server
            page.set_viewport_size({"width": 1360, "height": 900})
            page.on("pageerror", faults.append)
            page.on("request", lambda x: x.url.startswith(server.url) or faults.append(x.url))
            page.goto(server.url)
            page.wait_for_selector("#week, #problem .notice")
            return page

        yield open_page
        context.close()
        assert faults == []


@contextmanager
def open_island(folder, network_path=None):
    """`network_path` is a lab host's network, to use in place of an empty one."""
    users = (f"{name}:x:{uid}:{uid}::/:/bin/false\n" for uid, name in USERS.items())
    (folder / "passwd").write_text("root:x:0:0::/root:/bin/sh\n" + "".join(users))
    start = "unshare", *_NAMESPACES
    if network_path:
        start = "nsenter", f"--net={network_path}", "unshare", *_NAMESPACES[1:]
    command = *start, "sh", "-c", _SET_UP, folder / "passwd"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder, sync_playwright() as playwright:
        assert holder.stdout.readline() == "up\n"
        enter = ["nsenter", "--target", str(holder.pid), *_NAMESPACES]
        launcher = folder / "chromium"
        launcher.write_text(
            f'#!/bin/sh\nexec {shlex.join([*enter, shutil.which("chromium")])} "$@"'
        )
        launcher.chmod(0o755)
        browser = playwright.chromium.launch(executable_path=launcher, args=list(_FLAGS))
        yield Island(enter, browser)
        browser.close()


def card(page, label):
    return page.locator("#now .card", has=page.get_by_role("heading", name=label, exact=True))


def row(page, label):
    return page.locator("#timeline").get_by_role("group", name=label, exact=True)


def texts(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]
