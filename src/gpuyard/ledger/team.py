"""Setting a server up for a team."""

import grp
import os

from gpuyard.inputs.rules import RULES_FILE
from gpuyard.inputs.settings import SHARED_FOLDER, Settings
from gpuyard.ledger import timings
from gpuyard.ledger.folder import NEIGHBOURS, READABLE, StateFolder
from gpuyard.ledger.ledger import Ledger
from gpuyard.model.errors import InvalidField, StateError, quote
from gpuyard.system.sysfs import read_text

# SQLite's locks and named pipes both stop at the edge of one host.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse.")
# The last is the node agent's hook.
_OWN_NAMES = {"ledger", "users", "simulated", RULES_FILE, "gpuyard-helper"}


def set_up(path: str | None, group: str | None) -> str:
    """Make the shared state folder, for a group or else for everyone. Safe to repeat."""
    path = path or SHARED_FOLDER
    try:
        gid = -1 if group is None else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise InvalidField(
            "group", f"there is no group {quote(group)}", "Create it with `groupadd` first."
        ) from None
    if kind := network_file_system(path):
        raise StateError(f"{path} is on {kind}", "The ledger needs a local disk.")
    mode = 0o2777 if group is None else 0o2770
    try:
        os.makedirs(path, exist_ok=True)
        if strange := set(os.listdir(path)) - _OWN_NAMES:
            raise StateError(
                f"{path} holds other files, such as {quote(min(strange))}",
                "Name an empty folder: members will be able to write to it.",
            )
        _grant(os.path.realpath(path), gid, mode | 0o1000)
        for parent, folders, files in os.walk(path):
            is_users = os.path.basename(parent) == "users"
            if is_users:
                folders.clear()  # Each is its owner's alone.
            if parent != path:
                extra = READABLE if f"/{NEIGHBOURS}/" in f"{parent}/" else 0
                _grant(parent, gid, mode | extra | (0o1000 if is_users else 0))
            for name in {"ledger.db", timings.FILE_NAME}.intersection(files):
                _grant(f"{parent}/{name}", gid, mode & 0o666)
        folder = StateFolder(Settings(home=path))
        folder.make_folder("users", sticky=True)
        folder.make_folder("simulated")
    except OSError as error:
        raise StateError(f"cannot set up {path}: {error.strerror}", "Run this with sudo.") from None
    Ledger(folder).read()
    return path


def _grant(path: str, gid: int, mode: int) -> None:
    # By descriptor: this runs as root in a folder where members can plant links.
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        os.fchown(fd, -1, gid)
        os.fchmod(fd, mode)
    finally:
        os.close(fd)


def network_file_system(path: str) -> str | None:
    kind = _file_system(path)
    return kind if kind.startswith(_NETWORK_FILE_SYSTEMS) else None


def _file_system(path: str) -> str:
    real = os.path.realpath(path) + "/"
    rows = [line.split() for line in (read_text("/proc/self/mounts") or "").splitlines()]
    holding = [row for row in rows if real.startswith(row[1].rstrip("/") + "/")]
    return max(reversed(holding), key=lambda row: len(row[1]))[2] if holding else ""
