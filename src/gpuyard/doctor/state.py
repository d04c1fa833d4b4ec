"""The state folder and the ledger in it. Nothing is made, mended or locked for writing."""

import os
import stat

from gpuyard.doctor.findings import Finding, Findings, Host, Status, some_of
from gpuyard.inputs.settings import SHARED_FOLDER
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.store import count_entries
from gpuyard.ledger.team import network_file_system
from gpuyard.model.errors import StateError
from gpuyard.model.units import format_bytes
from gpuyard.system.failures import FULL_DISK_REMEDY

_LEAST_FREE_BYTES = 1 << 20
# What every member writes to.
_COMMON_PARTS = ("ledger", "ledger/ledger.db", "ledger/holders", "users")
_ELSEWHERE = "name another folder with GPUYARD_HOME"
_SET_UP = "Run `sudo gpuyard setup --group GROUP` again, which mends it."


def nearest_existing(path: str) -> str:
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def _finding(status: Status, message: str, remedy: str = "") -> Finding:
    return Finding("state", status, message, remedy)


def check_folder(host: Host) -> Findings:
    folder = StateFolder(host.settings)
    existing = nearest_existing(folder.root)
    found = [*_of_disk(folder, existing), *_of_access(folder, existing)]
    if not folder.shared and folder.root != SHARED_FOLDER and os.path.isdir(SHARED_FOLDER):
        message = (
            f"your bookings are in {folder.root}, where those who share {SHARED_FOLDER} miss them"
        )
        found.append(_finding("warning", message, "Unset GPUYARD_HOME and the setting home."))
    kind = "shared" if folder.shared else "private"
    how = f"is {kind}" if existing == folder.root else "can be made"
    yield from found or [_finding("ok", f"{folder.root} {how}, on a local disk with room")]


def _of_disk(folder: StateFolder, existing: str) -> Findings:
    if kind := network_file_system(existing):
        message = f"{folder.root} is on {kind}, whose locks may not hold"
        remedy = f"The ledger needs a local disk: {_ELSEWHERE}."
        yield _finding("problem" if folder.shared else "warning", message, remedy)
    disk = os.statvfs(existing)
    free_bytes = disk.f_bavail * disk.f_frsize
    # A file system without a limit reports a total of 0.
    if disk.f_blocks and free_bytes < _LEAST_FREE_BYTES:
        message = f"the disk that holds {folder.root} has {format_bytes(free_bytes)} free"
        yield _finding("problem", message, FULL_DISK_REMEDY)
    elif disk.f_files and not disk.f_favail:
        message = f"the disk that holds {folder.root} has no inode free"
        yield _finding("problem", message, FULL_DISK_REMEDY)


def _of_access(folder: StateFolder, existing: str) -> Findings:
    if not os.path.isdir(existing):
        yield _finding("problem", f"{existing} is not a folder", f"Move it away, or {_ELSEWHERE}.")
        return
    if not os.access(existing, os.W_OK | os.X_OK):
        remedy = f"Check its owner and that it is not mounted read-only, or {_ELSEWHERE}."
        if folder.shared:
            remedy = "Ask to join the group that owns it, then log in again."
        yield _finding("problem", f"you cannot write to {existing}", remedy)
        return
    parts = [path for part in _COMMON_PARTS if os.path.exists(path := f"{folder.path}/{part}")]
    if closed := [path for path in parts if not os.access(path, os.R_OK | os.W_OK)]:
        remedy = _SET_UP if folder.shared else f"Run `sudo chown -R $USER {folder.root}`."
        yield _finding("problem", f"you cannot write to {some_of(closed)}", remedy)
    elif folder.shared:
        yield from _of_sharing(folder, parts)
    own = f"{folder.path}/users/{os.geteuid()}"
    if os.path.lexists(own):
        found = os.lstat(own)
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            yield _finding("problem", f"{own} is not a folder of yours", "Have root remove it.")
        elif found.st_mode & 0o077 and folder.shared:
            message = f"{own}, with your logs and environments, is open to others"
            yield _finding("problem", message, f"Run `chmod 700 {own}`.")


def _of_sharing(folder: StateFolder, parts: list[str]) -> Findings:
    root = os.stat(folder.root)
    needed = root.st_mode & 0o066

    def is_open(path: str) -> bool:
        found = os.stat(path)
        has_group = found.st_gid == root.st_gid or bool(needed & 0o002)
        return has_group and found.st_mode & needed == needed

    if closed := [path for path in parts if not is_open(path)]:
        yield _finding("problem", f"other members cannot write to {some_of(closed)}", _SET_UP)
    if not root.st_mode & stat.S_ISGID:
        yield _finding("warning", f"{folder.root} is shared, but lacks the setgid bit", _SET_UP)
    users = f"{folder.path}/users"
    if users in parts and not os.stat(users).st_mode & stat.S_ISVTX:
        message = f"{users} lacks the sticky bit, so members can replace each other's folders"
        yield _finding("problem", message, _SET_UP)


def check_ledger(host: Host) -> Findings:
    path = StateFolder(host.settings).ledger_file
    try:
        is_file = stat.S_ISREG(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        yield Finding("ledger", "skipped", "there is none until the first workload")
        return
    if not is_file:
        yield Finding("ledger", "problem", f"{path} is not a plain file", "Move it away.")
        return
    try:
        count = count_entries(path)
    except StateError as error:
        yield Finding("ledger", "problem", error.cause, error.remedy)
        return
    if count is None:
        message = f"{path} is locked, closed to you, or in the middle of a write"
        remedy = "Run `gpuyard ps`, which finishes a write. `lslocks` shows who holds a lock."
        yield Finding("ledger", "unchecked", message, remedy)
    else:
        entries = "1 entry" if count == 1 else f"{count} entries"
        yield Finding("ledger", "ok", f"{path} is sound, with {entries}")
