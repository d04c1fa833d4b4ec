"""Running gpuyard as a user does."""

import glob
import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

GPUYARD = str(Path(sys.executable).with_name("gpuyard"))
# Runs until the file named by its argument exists.
UNTIL_FILE = ["sh", "-c", 'while [ ! -e "$0" ]; do sleep 0.05; done']


def as_gpustack(cli):
    """gpustack-runtime's command line, on the same host."""
    return Cli(cli.folder, cli.env, [sys.executable, "-m", "gpuyard.compat.gpustack"])


def eventually(check, seconds=60):
    """The first true result. The limit only catches a hang; it measures nothing."""
    began, asks = time.monotonic(), 0
    while True:
        asked_at = time.monotonic()
        if result := check():
            return result
        waited, asking_seconds, asks = (
            time.monotonic() - began,
            time.monotonic() - asked_at,
            asks + 1,
        )
        assert waited < seconds, "the condition never held"
        # Asking costs processor time, which is what a long wait is usually for.
        time.sleep(min(0.03 + waited / 20, 0.3) + min(asking_seconds, (asks - 1) / 10, 1))


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "X"


def is_running(pid):
    return process_state(pid) not in "ZX"


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def keeper_of(pid):
    """Of a job in the foreground. Checked, so that a test never signals another's process."""
    return checked_parent(pid, "yard-keeper")


def checked_parent(pid, name):
    parent = parent_of(pid)
    assert Path(f"/proc/{parent}/comm").read_text() == f"{name}\n"
    return parent


def parents_of(pid):
    """The parent of a detached job, and its standby."""
    parent = checked_parent(pid, "yard-parent")
    return [parent, checked_parent(parent, "yard-standby")]


def read_when_written(path):
    return eventually(lambda: path.exists() and path.read_text().strip())


class Cli:
    def __init__(self, folder, env, program=(GPUYARD,), **popen):
        self.folder = folder
        self.env = env
        self.program = list(program)
        self.popen = popen
        self.started = []

    def __call__(self, *arguments, status=0, **options):
        result = subprocess.run(
            [*self.program, *map(str, arguments)],
            **{"env": self.env, "cwd": self.folder, "text": True} | self.popen | options,
            capture_output=True,
            check=False,
        )
        assert "Traceback" not in str(result.stderr), result.stderr
        assert status in (None, result.returncode), (result.returncode, result.stderr)
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json").stdout)

    def start(self, *arguments, **options):
        defaults = {"env": self.env, "cwd": self.folder, "text": True, "start_new_session": True}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*self.program, *map(str, arguments)], **defaults | pipes | self.popen | options
        )
        self.started.append(process)
        return process

    def python(self, code, *arguments):
        """Run a script in this environment, and give the JSON that it prints."""
        script = Cli(self.folder, self.env, [sys.executable, "-c"])
        return json.loads(script(code, *arguments).stdout)

    def hold(self, name, *flags):
        """Submit a detached workload that runs until `finish`."""
        self("run", "-d", "--name", name, *flags, "--", *UNTIL_FILE, f"{name}.done")

    def finish(self, name):
        (self.folder / f"{name}.done").touch()
        self("wait", name)

    def granted(self, *flags):
        """Labels of the devices that a run would get now."""
        plan = json.loads(self("run", "--dry-run", *flags, "--", "true").stdout)
        return [grant["device_label"] for grant in plan["grants"]]

    def states(self, *flags):
        return {status["name"]: status["state"] for status in self.json("ps", *flags)}

    def until(self, name, state):
        def status():
            found = [each for each in self.json("ps", "--all") if each["name"] == name]
            # A record says "queued" a moment before its job has a place, and so a message.
            is_placed = found and (state != "queued" or found[0]["message"])
            return is_placed and found[0]["state"] == state and found[0]

        return eventually(status)

    def in_state(self, pattern):
        """At any depth. Path.glob would fail when a folder goes while it walks."""
        state = self.folder / "state"
        found = glob.glob(f"**/{pattern}", root_dir=state, recursive=True, include_hidden=True)
        return [state / each for each in found]

    def helpers(self, *names):
        """Pids of the helpers that have this test's own state folder open."""
        found, state = [], self.env.get("GPUYARD_HOME") or self.folder
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (folder / "comm").read_text().strip() in names and any(
                    os.path.realpath(fd).startswith(f"{state}/") for fd in (folder / "fd").iterdir()
                ):
                    found.append(int(folder.name))
        return found

    def suspend(self, pid):
        """Stop one of gpuyard's processes at a moment when it has no lock on the ledger."""
        (path,) = self.in_state("ledger.db")
        with closing(sqlite3.connect(path, timeout=60)) as ledger:
            ledger.execute("BEGIN EXCLUSIVE")
            os.kill(pid, signal.SIGSTOP)
            eventually(lambda: process_state(pid) == "T")

    def kill_keeper(self):
        """The one keeper of this test's detached jobs."""
        (pid,) = self.helpers("yard-keeper")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not is_running(pid))

    def clean_up(self):
        for process in self.started:
            with process:
                process.kill()
        if self.helpers("yard-keeper", "yard-supervisor", "yard-parent"):
            listed = self("ps", "--format", "json", status=None).stdout
            own = [each for each in json.loads(listed or "[]") if each["command"] is not None]
            if names := [f"{each['namespace']}/{each['name']}" for each in own]:
                self("stop", "--grace", "0", *names, status=None)
        # One may be waiting for an engine or for room on a disk, which this test never brings back.
        for pid in self.helpers("yard-keeper", "yard-supervisor"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
