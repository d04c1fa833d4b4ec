"""Root's hand on another user's workload. It acts through a child that has become that user.

So no process of root's ever reads a member's files or signals by them, and nothing of root's
environment or terminal reaches the helpers that the child may start.
"""

import json
import os
import pwd
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
from msgspec.structs import replace

from gpuyard.backends.host.backend import HostBackend
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.backends.interface import WorkloadHandle
from gpuyard.inputs.settings import Settings, private_folder
from gpuyard.model import errors
from gpuyard.model.errors import GpuyardError, InvalidField, quote
from gpuyard.model.statuses import Observation, Status
from gpuyard.model.text import to_json
from gpuyard.node.context import NodeContext

if TYPE_CHECKING:
    from gpuyard.executors.commands import LogQuery

_PATH = "/usr/local/bin:/usr/bin:/bin"
# What this Python may need to start, and to find gpuyard and the drivers.
_PASSED_ON = ("PYTHONHOME", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG")


def account_of(user: str) -> pwd.struct_passwd:
    """Find a user by name or uid. Work can outlast its owner's account, so any uid will do."""
    number = re.fullmatch(r"(?:uid )?([0-9]{1,9})", user)
    with suppress(KeyError, ValueError):
        return pwd.getpwuid(int(number[1])) if number else pwd.getpwnam(user)
    if not number:
        raise InvalidField("user", f"there is no user {quote(user)}", "See `gpuyard ps`.")
    return pwd.struct_passwd((f"uid {number[1]}", "", int(number[1]), int(number[1]), "", "/", ""))


class OthersHandle(WorkloadHandle):
    """Has the verbs that take a card back or order the queue, and a status."""

    def __init__(self, ctx: NodeContext, name: str, account: pwd.struct_passwd) -> None:
        if ctx.uid != 0:
            raise GpuyardError(f"only root can act on {account.pw_name}'s work", "Use sudo.")
        self.name, self._ctx, self._account = ctx.key_of(name), ctx, account

    def _call(self, verb: str, *arguments: object) -> Any:
        account, settings = self._account, self._ctx.settings
        own_home = None if settings.home == private_folder() else settings.home
        told = replace(settings, home=own_home, registry_user=None, registry_password=None)
        env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        groups = os.getgrouplist(account.pw_name, account.pw_gid)
        # They may have been taken out of the team's group since.
        if (found := os.stat(self._ctx.folder.root)).st_mode & 0o027 == 0o020:
            groups.append(found.st_gid)
        try:
            child = subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                input=to_json([told, self.name, verb, arguments]),
                capture_output=True,
                user=account.pw_uid,
                group=account.pw_gid,
                extra_groups=groups,
                env=env | {"PATH": _PATH, "HOME": account.pw_dir, "USER": account.pw_name},
                cwd="/",
                umask=0o022,
                start_new_session=True,
                check=False,
            )
        except OSError as error:
            problem = f"{account.pw_name} cannot run {sys.executable}: {error.strerror}"
            raise GpuyardError(problem, "Install gpuyard where every member can.") from None
        try:
            result, cause, remedy, is_missing = msgspec.json.decode(
                child.stdout, type=tuple[Any, str, str, bool]
            )
        except (msgspec.DecodeError, UnicodeDecodeError):
            last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise GpuyardError(f"gpuyard failed as {account.pw_name}: {last_line}") from None
        if cause:
            kind = errors.NotFound if is_missing else GpuyardError
            remedy = remedy.replace("ps --all", f"ps --user {account.pw_name.removeprefix('uid ')}")
            raise kind(f"as {account.pw_name}: {cause}", remedy)
        return result

    def status(self) -> Status:
        return msgspec.convert(self._call("status"), Status)

    def stop(self, grace_seconds: float | None) -> None:
        self.stop_because("", grace_seconds)

    def stop_because(self, reason: str, grace_seconds: float | None, *, by: str = "") -> None:
        self._call("stop_because", reason, grace_seconds)

    def hold(self, reason: str, *, by: str = "") -> None:
        self._call("hold", reason)

    def release(self, *, by: str = "") -> None:
        self._call("release")

    def update(self, priority: int | None, time_limit: str | None, *, by: str = "") -> None:
        self._call("update", priority, time_limit)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        owner = self._account.pw_name
        raise GpuyardError(f"{self.name} belongs to {owner}", f"Run that as {owner}.")

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        self._refuse()

    def logs(self, query: "LogQuery") -> Iterator[bytes]:
        self._refuse()

    exec = inspect = resize = remove = rerun = tasks = _refuse


def _act(settings: Settings, name: str, verb: str, arguments: list[Any]) -> object:
    ctx = NodeContext(settings)
    reconcile(ctx)
    handle = HostBackend(ctx).handle(name)
    handle.check_own()
    options = {} if verb == "status" else {"by": "root"}
    return getattr(handle, verb)(*arguments, **options)


def _main() -> None:
    settings, name, verb, arguments = json.load(sys.stdin)
    try:
        answer = _act(msgspec.convert(settings, Settings), name, verb, arguments), "", "", False
    except GpuyardError as error:
        answer = None, error.cause, error.remedy, isinstance(error, errors.NotFound)
    sys.stdout.buffer.write(to_json(answer))


if __name__ == "__main__":
    _main()
