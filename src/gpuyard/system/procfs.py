"""Processes, identified so that a reused pid is never taken for its former owner."""

import os
import pwd
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

from gpuyard.system.sysfs import list_names, read_text

Liveness = Literal["alive", "dead", "unknown"]
# The kernel gives the initial PID namespace this fixed inode number.
_HOST_PID_NAMESPACE = "pid:[4026531836]"
# Inherited by all of a workload's processes, so that they can be found after a crash.
WORKLOAD_VARIABLE = "GPUYARD_WORKLOAD_ID"
ATTEMPT_VARIABLE = "GPUYARD_ATTEMPT"
# A workload may submit others. Their helpers descend from it but are no part of it.
KEEPER_NAME = "yard-keeper"
_HELPER_NAMES = (KEEPER_NAME, "yard-supervisor", "yard-parent", "yard-standby")
# Has the keeper of a job in the foreground look for a request to stop it.
STOP_SIGNAL = signal.SIGRTMIN
TERMINAL_STOPS = signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    threads: int
    start_ticks: int

    @property
    def exited(self) -> bool:
        # A process whose first thread has ended shows as a zombie while the others run on.
        return self.state in "ZX" and self.threads <= 1

    @property
    def is_helper(self) -> bool:
        return self.name in _HELPER_NAMES


def stat(pid: int, root: str = "") -> Stat | None:
    text = read_text(f"{root}/proc/{pid}/stat") or ""
    head, _, tail = text.rpartition(")")
    fields = tail.split()
    if len(fields) < 20:
        return None
    parent, session, threads, start_ticks = (int(fields[at]) for at in (1, 3, 17, 19))
    return Stat(pid, head.partition("(")[2], fields[0], parent, session, threads, start_ticks)


def all_processes() -> list[Stat]:
    found = (stat(int(name)) for name in list_names("/proc") if name.isdecimal())
    return [process for process in found if process]


def holders_of(path: str, name: str) -> Iterator[int]:
    """Yield the pids of this user's processes of that name which have the file open for reading."""
    for process in (each for each in all_processes() if each.name == name):
        folder = f"/proc/{process.pid}/fd"
        for fd in list_names(folder):
            with suppress(OSError):
                found = os.lstat(f"{folder}/{fd}")
                is_own_reader = found.st_uid == os.geteuid() and found.st_mode & 0o400
                if is_own_reader and os.path.samefile(f"{folder}/{fd}", path):
                    yield process.pid


def lineage(pid: int) -> Iterator[Stat]:
    """Yield the process, then each of its ancestors."""
    while pid > 1 and (process := stat(pid)):
        yield process
        pid = process.parent


def own_memory_bytes(pid: int) -> int:
    """Return a process's part of the RAM that cannot be dropped, so without the files it maps."""
    rows = (row.split() for row in (read_text(f"/proc/{pid}/smaps_rollup") or "").splitlines())
    kib = {row[0]: int(row[1]) for row in rows if row[0].startswith("Pss")}
    return (kib.get("Pss:", 0) - kib.get("Pss_File:", 0)) << 10


def belongs_to_workload(pid: int, workload_id: str) -> bool:
    """Whether the process has the workload's variable.

    False for another user's: it is unreadable.
    """
    environment = read_text(f"/proc/{pid}/environ") or ""
    return f"{WORKLOAD_VARIABLE}={workload_id}" in environment.split("\0")


@cache
def boot_id() -> str:
    return read_text("/proc/sys/kernel/random/boot_id") or ""


def pid_namespace(root: str = "") -> str:
    try:
        return os.readlink(f"{root}/proc/self/ns/pid")
    except OSError:
        return ""


def sees_host_pids(root: str = "") -> bool:
    return pid_namespace(root) == _HOST_PID_NAMESPACE


def user_name(uid: int) -> str:
    """Return a user's name.

    It is cached for up to a minute, since a listing asks once per workload, perhaps over a network.
    """
    return _user_name(uid, int(time.monotonic() // 60))


@lru_cache(256)
def _user_name(uid: int, minute: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return f"uid {uid}"


class ProcessId(Struct, frozen=True):
    pid: int
    start_ticks: int
    boot_id: str
    pid_namespace: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        process = stat(pid)
        return cls(pid, process.start_ticks if process else 0, boot_id(), pid_namespace())

    @property
    def is_local(self) -> bool:
        """Whether its pid means here what it meant where it was recorded."""
        return self.boot_id == boot_id() and self.pid_namespace == pid_namespace()

    def stat(self) -> Stat | None:
        """Return its state, if it is running and can be seen from here."""
        process = stat(self.pid) if self.is_local else None
        if process and process.start_ticks == self.start_ticks and not process.exited:
            return process
        return None

    def liveness(self) -> Liveness:
        if self.boot_id != boot_id():
            return "dead"
        if not self.is_local:
            # Only the host's namespace, with a procfs that hides nothing, sees into every other.
            if not sees_host_pids() or stat(1) is None:
                return "unknown"
            starts = {process.start_ticks for process in all_processes() if not process.exited}
            return "unknown" if self.start_ticks in starts else "dead"
        if self.stat():
            return "alive"
        return "unknown" if _is_hidden(self.pid) else "dead"

    def send(self, signal_number: int) -> None:
        if self.stat():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)


def _is_hidden(pid: int) -> bool:
    """Whether the process exists with no entry in procfs, as another user's under `hidepid`."""
    try:
        os.kill(pid, 0)
    except PermissionError:
        return stat(pid) is None
    except (ProcessLookupError, OverflowError):
        pass
    return False


def descendants(roots: Iterable[int], table: Iterable[Stat]) -> list[Stat]:
    """List the roots' descendants, with zombies, but not gpuyard's helpers and theirs."""
    children: dict[int, list[Stat]] = {}
    for process in table:
        if not process.is_helper:
            children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, ())]
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def processes_of(workload_id: str, main: ProcessId | None) -> list[Stat]:
    """Find a workload's processes without its parent: by session, by variable and by descent."""
    main_pid = None
    if main and main.is_local:
        # The kernel reuses no pid while a session of that number has members.
        current = stat(main.pid)
        if current is None or current.start_ticks == main.start_ticks:
            main_pid = main.pid
    table = all_processes()
    marked = [
        process
        for process in table
        if not process.is_helper
        and (
            main_pid in (process.pid, process.session)
            or belongs_to_workload(process.pid, workload_id)
        )
    ]
    found = {*marked, *descendants([process.pid for process in marked], table)}
    return [process for process in found if not process.exited]
