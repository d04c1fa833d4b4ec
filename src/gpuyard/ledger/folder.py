"""The state folder, and files in it that every member of a team can use."""

import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from gpuyard.inputs.settings import Settings
from gpuyard.model.errors import StateError

# Mounted in containers, whose users can be anyone. The folders above it keep others out.
NEIGHBOURS = "ledger/neighbours"
READABLE = 0o055
DRAFT_PREFIX = ".new-"
_MOST_SEALED_BYTES = 4096


class StateFolder:
    """The state folder. `root` is what the settings name, and `path` is this host's part of it."""

    def __init__(self, settings: Settings) -> None:
        self.root = self.path = settings.state_root()
        if settings.simulate:
            from gpuyard.hardware.snapshots import simulated_folder

            self.path = simulated_folder(settings)
        self.ledger_file = f"{self.path}/ledger/ledger.db"

    @property
    def shared(self) -> bool:
        return self._folder_mode() != 0o700

    def _folder_mode(self) -> int:
        """Return the mode for a new folder: the root's if it is shared, without the sticky bit.

        Members must be able to replace files.
        """
        try:
            mode = stat.S_IMODE(os.stat(self.root).st_mode)
        except OSError:
            return 0o700
        return mode & ~stat.S_ISVTX if mode & 0o022 else 0o700

    def make_folder(self, relative: str, *, sticky: bool = False) -> str:
        os.makedirs(self.root, mode=0o700, exist_ok=True)
        path = self.root
        mode = self._folder_mode()
        for part in f"{self.path}/{relative}".removeprefix(self.root).strip("/").split("/"):
            path = f"{path}/{part}"
            is_sticky = sticky and path == f"{self.path}/{relative}" and mode != 0o700
            extra = READABLE if f"{path}/".startswith(f"{self.path}/{NEIGHBOURS}/") else 0
            self._publish(path, mode | extra | (stat.S_ISVTX if is_sticky else 0), stat.S_IFDIR)
        return path

    def make_file(self, path: str) -> None:
        self._publish(path, self._folder_mode() & 0o666, stat.S_IFREG)

    def make_pipe(self, path: str) -> None:
        """Make a named pipe that others may write to, but only its owner may read."""
        self._publish(path, self._folder_mode() & 0o622, stat.S_IFIFO)

    def _publish(self, path: str, mode: int, kind: int) -> None:
        """Make it under another name first, so that nobody meets it with the umask's mode."""
        if not os.path.lexists(path):
            draft = f"{os.path.dirname(path)}/{DRAFT_PREFIX}{os.urandom(6).hex()}"
            if kind == stat.S_IFDIR:
                os.mkdir(draft, 0o700)
            else:
                os.mknod(draft, kind | 0o600)
            try:
                self._share(draft, mode)
                (_rename_unless_taken if kind == stat.S_IFDIR else os.link)(draft, path)
            except OSError:
                if not os.path.lexists(path):
                    raise
            finally:
                with suppress(FileNotFoundError):
                    (os.rmdir if kind == stat.S_IFDIR else os.unlink)(draft)
        found = os.lstat(path)
        if stat.S_IFMT(found.st_mode) != kind:
            raise StateError(f"{path} is not what gpuyard put there", "Move it away.")
        # The root may have been opened to a team since this was made.
        if found.st_uid == os.geteuid() and stat.S_IMODE(found.st_mode) & mode != mode:
            with suppress(OSError):
                self._share(path, mode)

    def _share(self, path: str, mode: int) -> None:
        if mode & 0o070:
            with suppress(PermissionError):
                os.chown(path, -1, os.stat(self.root).st_gid)
        os.chmod(path, mode)


def read_sealed(path: str, is_trusted: Callable[[int], bool]) -> bytes:
    """Read a file that only a trusted owner can write. Any other reads as empty."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), open(path, "rb", opener=lambda p, _: os.open(p, flags)) as file:
        found = os.fstat(file.fileno())
        if stat.S_ISREG(found.st_mode) and not found.st_mode & 0o022 and is_trusted(found.st_uid):
            return file.read(_MOST_SEALED_BYTES)
    return b""


def write_sealed(path: str, data: bytes) -> None:
    """Replace a file that all may read. The caller holds a lock that covers its folder."""
    draft = f"{os.path.dirname(path)}/.draft"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(data)
    os.replace(draft, path)


def _rename_unless_taken(draft: str, path: str) -> None:
    """Rename a draft unless the path exists.

    A plain rename would replace an empty folder, which another command may just have entered.
    """
    parent = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        if not os.path.lexists(path):
            os.rename(draft, path)
    finally:
        os.close(parent)
