"""What goes wrong. Only descendants of this process are ever signalled."""

import json
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gpuyard.system import procfs
from tests.soak.journal import note

CLIENT, SUPERVISOR, KEEPER = "soak-client", "yard-supervisor", procfs.KEEPER_NAME
PARENT, STANDBY = "yard-parent", "yard-standby"
# The keeper that a foreground run forks. The user's own has the same name.
OWN_KEEPER = f"{KEEPER} of a foreground run"
VICTIMS = CLIENT, SUPERVISOR, KEEPER, OWN_KEEPER, PARENT, STANDBY


def family():
    """Return each descendant by its pid. As a subreaper we keep those that detach, too."""
    children = {}
    for process in procfs.all_processes():
        children.setdefault(process.parent, []).append(process)
    found = list(children.pop(os.getpid(), ()))
    for process in found:
        found += children.pop(process.pid, ())
    return {process.pid: process for process in found}


def send(process, number=signal.SIGKILL):
    """Signal a process, and not another that has just been given its pid."""
    with suppress(ProcessLookupError):
        fd = os.pidfd_open(process.pid)
        try:
            if (now := procfs.stat(process.pid)) and now.start_ticks == process.start_ticks:
                signal.pidfd_send_signal(fd, number)
                return True
        finally:
            os.close(fd)
    return False


def role_of(process):
    with suppress(OSError):
        if process.name == KEEPER:
            title = Path(f"/proc/{process.pid}/cmdline").read_bytes()
            return OWN_KEEPER if title.startswith(f"{KEEPER} ".encode()) else KEEPER
    return process.name


def living(role):
    return [each for each in family().values() if not each.exited and role_of(each) == role]


def _outside_the_engine():
    """Return the descendants but for the lab's host, which has a mount namespace of its own."""
    own, found = os.readlink("/proc/self/ns/mnt"), []
    for process in family().values():
        with suppress(OSError):
            if process.exited or os.readlink(f"/proc/{process.pid}/ns/mnt") == own:
                found.append(process)
    return found


class Faults:
    def __init__(self, folder, dice, engine):
        self._folder, self._dice, self._engine = folder, dice, engine
        self._host = (folder / "host.json").read_text()
        self._lost = None
        # The standbys of the jobs that have lost one of their two parents.
        self._bereft = set()
        self.spared = set()
        self.counts = Counter()

    def _note(self, *words):
        note(self._folder / "journal", *words)

    def not_yet_caused(self):
        """Return the faults that every run must have, and that this one has not had."""
        wanted = "shutdown", "card lost", *(f"{role} killed" for role in VICTIMS)
        return [fault for fault in wanted if not self.counts[fault]]

    def kill_one(self, role):
        """Kill one process of that role, but never the last of a job's two parents."""
        found = [each for each in living(role) if each.pid not in self.spared]
        if role == PARENT:
            standbys = {each.pid for each in living(STANDBY)} - self._bereft
            found = [each for each in found if each.parent in standbys]
        elif role == STANDBY:
            standbys = {each.parent for each in living(PARENT)} - self._bereft
            found = [each for each in found if each.pid in standbys]
        if found and send(victim := self._dice.choice(found)):
            self.counts[f"{role} killed"] += 1
            if role in (PARENT, STANDBY):
                self._bereft.add(victim.parent if role == PARENT else victim.pid)

    def shut_down(self, grace_seconds):
        """End everything but the engine, as systemd does last: stop all, SIGTERM, then SIGKILL."""
        stopped = {}
        while True:
            # Until two looks in a row agree, since a process may fork just before it stops.
            seen = _outside_the_engine()
            moving = [x for x in seen if x.pid not in stopped or x.state not in "TDZX"]
            if not moving:
                break
            for process in moving:
                send(process, signal.SIGSTOP)
                stopped[process.pid] = process
        self._note("shutdown", "host", *stopped)
        for number in (signal.SIGTERM, signal.SIGCONT):
            for process in stopped.values():
                send(process, number)
        self.pause(grace_seconds)
        while left := [each for each in _outside_the_engine() if not each.exited]:
            for process in left:
                send(process)
        self._note("booted", "host")
        self.counts["shutdown"] += 1

    def crash_engine(self):
        self._note("lost", "engine")
        self.kill_one("dockerd")
        self.pause(1)
        self._engine.start_daemon()
        self._note("restoring", "engine")

    def lose_card(self):
        """Have a card report a fault or, every other time, vanish."""
        host = json.loads(self._host)
        card = self._dice.choice(host["devices"])
        if self.counts["card lost"] % 2:
            host["devices"].remove(card)
        card |= {"health": "unhealthy", "health_reason": "it has fallen off the bus"}
        self._set_host(json.dumps(host))
        self._lost = card["id"]
        self._note("lost", self._lost)
        self.counts["card lost"] += 1

    def restore_card(self):
        if self._lost:
            self._note("restoring", self._lost)
            self._set_host(self._host)
            self._lost = None

    def _set_host(self, text):
        (draft := self._folder / "host.new").write_text(text)
        draft.replace(self._folder / "host.json")

    def fill_disk(self, seconds):
        """Fill the disk, and take again what is freed, after a moment in which a write may pass."""
        path, deadline = self._folder / "disk/filler", time.monotonic() + seconds
        self._note("lost", "disk")
        with open(path, "wb", buffering=0) as filler:
            while time.monotonic() < deadline:
                with suppress(OSError):
                    while True:
                        filler.write(bytes(1 << 20))
                time.sleep(self._dice.uniform(0, 0.05))
        path.unlink()
        self._note("restoring", "disk")
        self.counts["disk filled"] += 1

    def pause(self, seconds):
        time.sleep(seconds)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
