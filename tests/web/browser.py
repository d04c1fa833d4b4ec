"""`gpuyard web` and headless Chromium, in a network of their own."""

import shlex
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.cli import Cli
from tests.web.scene import USERS
from tests.web.server import Server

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
def open_island(folder):
    users = (f"{name}:x:{uid}:{uid}::/:/bin/false\n" for uid, name in USERS.items())
    (folder / "passwd").write_text("root:x:0:0::/root:/bin/sh\n" + "".join(users))
    command = "unshare", *_NAMESPACES, "sh", "-c", _SET_UP, folder / "passwd"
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
