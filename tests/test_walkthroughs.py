"""The manual's walk-throughs, typed on a simulated server. They must print what the pages show.

The server is a set of namespaces with its own users, processes and /var/lib. A command that begins
with `sudo` is run by root, and any other by the user in its prompt, or else by ann.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import rich

from tests.support.kube import ROOT
from tests.support.team import ALICE, BOB, TEAM

USERS = {"ann": ALICE, "bo": BOB}
BOOT = """
for name in passwd group; do mount --bind "$0/$name" /etc/$name; done
mount -t tmpfs -o mode=755 tmpfs /var/lib
echo up
read end
"""
# A prompt, a command with any here-document, and its output.
STEP = re.compile(r"(\w*)\$ (.*<<END\n(?s:.*?)\nEND|.*)\n((?s:.*))")
# The notes that the host is simulated, and an array's progress.
LEFT_OUT = re.compile(r"simulated|\d+/\d+ done")


@pytest.fixture
def server(needs_root, public_python):
    """Give a function that runs a line as a user, and returns all that it printed."""
    folder = public_python / "server"
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").symlink_to(public_python / "python")
    (folder / "bin/gpuyard").write_text('#!/bin/sh\nexec python -m gpuyard "$@"\n')
    (folder / "bin/sudo").write_text('#!/bin/sh\nexec "$@"\n')
    accounts = [f"{name}:x:{uid}:{TEAM.gr_gid}::{folder}/{name}:" for name, uid in USERS.items()]
    (folder / "passwd").write_text("\n".join(["root:x:0:0::/root:", *accounts, ""]))
    (folder / "group").write_text(f"root:x:0:\nresearchers:x:{TEAM.gr_gid}:\n")
    for name, uid in (USERS | {"root": 0}).items():
        (folder / name).mkdir()
        shutil.copy(ROOT / "examples/train.py", folder / name)
        os.chown(folder / name, uid, uid)
    shutil.copytree(Path(rich.__file__).parent, folder / "packages/rich")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    env = {
        "PATH": f"{folder}/bin:{os.defpath}",
        "LANG": "C.UTF-8",
        "PYTHONHOME": str(public_python),
        "PYTHONPATH": str(folder / "packages"),
        "LD_LIBRARY_PATH": str(public_python / "lib"),
        "GPUYARD_CONFIG": os.devnull,
        "GPUYARD_SIMULATE": "dgx-h100",
    }
    boot = "unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "sh", "-ec", BOOT
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # Closing its stdin ends the namespace's first process, and with it all the others.
    with subprocess.Popen([*boot, folder], text=True, **pipes) as machine:
        assert machine.stdout.readline() == "up\n"
        spaces = Path(f"/proc/{machine.pid}/ns")
        enter = "nsenter", f"-m{spaces}/mnt", f"-n{spaces}/net", f"-p{spaces}/pid_for_children"

        def type_as(user, line):
            login = "setpriv", f"--reuid={user}", f"--regid={TEAM.gr_gid}", "--clear-groups"
            return subprocess.run(
                [*enter, *(() if user == "root" else login), "sh", "-c", f"cd\n{line}"],
                env=env | {"HOME": str(folder / user)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            ).stdout

        yield type_as
    shutil.rmtree(folder)


def steps(page):
    """Yield the user, the command and the output of each step on a page."""
    for block in re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(), re.S):
        for text in re.split(r"(?m)^(?=\w*\$ )", block)[1:]:
            user, line, shown = STEP.match(text).groups()
            yield "root" if line.startswith("sudo ") else user or "ann", line, shown


def words(text):
    """Split output into lines of words, without the parts that differ from run to run."""
    text = re.sub(r"\b(\d+[dhms])+\b", "DURATION", text)
    return [line.split() for line in text.splitlines() if line and not LEFT_OUT.search(line)]


def follow(server, page):
    walk = list(steps(page))
    assert len(walk) > 5
    for user, line, shown in walk:
        printed = server(user, line)
        assert words(printed) == words(shown), f"$ {line}\n{printed}"


def test_the_first_day(server):
    server("root", "gpuyard setup --group researchers")
    server("bo", "gpuyard run -d --name pretrain --gpus 7 --time-limit 2h -- python train.py 7200")
    follow(server, "docs/first-day.md")


def test_running_a_server_for_a_team(server):
    follow(server, "docs/team.md")
