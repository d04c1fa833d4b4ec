"""The owner's own files: commands, environments, logs, and the pids that get signalled.

Each workload has a folder, and whichever process answers for it holds a lock on that folder.
"""

import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.host.records import RECORD_VERSION, JobSpec, Record
from gpuyard.ledger.folder import StateFolder, state_errors
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import InvalidField, StateError
from gpuyard.model.names import DEFAULT_NAMESPACE, qualify
from gpuyard.model.statuses import State
from gpuyard.model.text import to_json, valid_unicode
from gpuyard.system.sysfs import list_names

_STATUS, _ORDER, _SPARE, LOG, STOP = "status.json", "order.json", "spare", "output.log", "stop"
_DESCRIPTION, DEPLOYMENT, UNSURE = "workload.json", "deployment.json", ".unsure"
# There once `exec` has started a process that is not its keeper's child.
HAS_GUESTS = "has-guests"
# In the stop file, in place of a grace period: end without waiting for the engine.
ABANDON = "abandon"
_SPARE_MARGIN_BYTES = 4096
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Charge(Struct, frozen=True):
    """A booked workload, whose files this process has locked."""

    files: "WorkloadFiles"
    record: Record
    lifeline: Lifeline

    @property
    def fds(self) -> list[int]:
        return [self.files.lock_fd, *self.lifeline.fds]


class OwnerFiles:
    def __init__(self, folder: StateFolder) -> None:
        with state_errors(folder.root):
            self.shown_path = f"{folder.make_folder('users', sticky=True)}/{os.geteuid()}"
            with suppress(FileExistsError):
                os.mkdir(self.shown_path, 0o700)
            self.fd = os.open(self.shown_path, _FOLDER_FLAGS)
            weakref.finalize(self, os.close, self.fd)
            found = os.fstat(self.fd)
            if found.st_uid != os.geteuid() or found.st_mode & 0o022:
                raise StateError(
                    f"{self.shown_path} is not yours alone, so nothing in it is trusted",
                    "Have an administrator move it away.",
                )
            # Through the descriptor, so that nobody can swap the folder after that check.
            self.path = f"/proc/self/fd/{self.fd}"
            for name in ("workloads", "active", "debris"):
                os.makedirs(f"{self.path}/{name}", 0o700, exist_ok=True)

    @property
    def is_deleted(self) -> bool:
        return not os.path.isdir(f"{self.path}/workloads")

    def names(self, *, active: bool) -> list[str]:
        """Active ones have an index, so that commands do not slow down as history grows."""
        with state_errors(self.shown_path):
            found = os.listdir(f"{self.path}/{'active' if active else 'workloads'}")
        return [name.replace("@", "/") for name in found]

    def ended(self) -> Iterator[tuple[float, str]]:
        """When, and the name. No record is read."""
        for name in set(self.names(active=False)) - set(self.names(active=True)):
            yield WorkloadFiles(self, name).saved_at(), name

    def debris(self) -> list[str]:
        """Deployments whose containers are still to be removed."""
        return [f"{self.path}/debris/{name}" for name in list_names(f"{self.path}/debris")]

    def workload(self, name: str) -> "WorkloadFiles":
        return WorkloadFiles(self, qualify(name, DEFAULT_NAMESPACE))


class WorkloadFiles:
    def __init__(self, owner: OwnerFiles, name: str) -> None:
        self.name = name
        name = name.replace("/", "@")
        self.path = f"{owner.path}/workloads/{name}"
        self.shown_path = f"{owner.shown_path}/workloads/{name}"
        self.lock_fd = -1
        self._owner = owner
        self._marker = f"{owner.path}/active/{name}"

    def try_lock(self, wait_seconds: float = 0) -> bool:
        """False if another process holds it, or if the workload is gone."""
        deadline = time.monotonic() + wait_seconds
        while True:
            with state_errors(self.shown_path):
                try:
                    fd = os.open(self.path, _FOLDER_FLAGS)
                except FileNotFoundError:
                    return False
                with suppress(BlockingIOError, FileNotFoundError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Its former holder may have removed it just before letting go.
                    if os.path.samestat(os.fstat(fd), os.stat(self.path)):
                        self.lock_fd = fd
                        return True
                os.close(fd)
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)

    def unlock(self) -> None:
        """Closes only our copy: a child that was handed the lock keeps it."""
        if self.lock_fd >= 0:
            os.close(self.lock_fd)
            self.lock_fd = -1

    @contextmanager
    def locked(self, wait_seconds: float = 0) -> Iterator[bool]:
        try:
            yield self.try_lock(wait_seconds)
        finally:
            self.unlock()

    def create(self, record: Record, spec: JobSpec) -> None:
        """Claim the name, and come back holding the lock."""
        with state_errors(self.shown_path):
            os.makedirs(self.path, 0o700, exist_ok=True)
        if not self.try_lock() or not self._is_free():
            self.unlock()
            raise InvalidField(
                "name",
                f"you already have a workload named {self.name}",
                f"Choose another name, or remove that one: gpuyard rm {self.name}",
            )
        try:
            with state_errors(self.shown_path):
                os.close(os.open(self._marker, os.O_CREAT | os.O_WRONLY, 0o600))
                self.write(_DESCRIPTION, to_json(spec.workload.described()))
                if record.detached:
                    self.write(_ORDER, to_json(spec), sync=True)
            self.save(record)
        except BaseException:
            self.remove()
            self.unlock()
            raise

    def _is_free(self) -> bool:
        """A foreground run that has ended leaves nothing worth keeping its name for."""
        with suppress(StateError):
            old = self.load()
            return old is None or (old.ended and not old.detached and old.backend == "local")
        return False

    def write(self, name: str, data: bytes, *, sync: bool = False) -> None:
        draft = f"{self.path}/{name}.{os.getpid()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            self.drop(os.path.basename(draft))
            raise
        os.rename(draft, f"{self.path}/{name}")

    def save(self, record: Record) -> None:
        """Also sets space aside for the last record, which must fit even on a full disk."""
        data = msgspec.json.encode(record)
        with state_errors(self.shown_path):
            with open(os.open(f"{self.path}/{_SPARE}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as f:
                f.write(b" " * (len(data) + _SPARE_MARGIN_BYTES))
            # After a power cut, a detached workload must not be lost, nor look as if it never ran.
            self.write(_STATUS, data, sync=record.detached)
            if record.detached:
                os.fsync(self.lock_fd)

    def finish(self, record: Record, state: State, exit_code: int | None, message: str) -> None:
        message = valid_unicode(message)[:1000]
        ended = replace(
            record, state=state, exit_code=exit_code, message=message, ended_at=time.time()
        )
        with state_errors(self.shown_path):
            with open(os.open(f"{self.path}/{_SPARE}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as f:
                f.write(msgspec.json.encode(ended))
                f.truncate()
            os.rename(f"{self.path}/{_SPARE}", f"{self.path}/{_STATUS}")
        self.retire(ended)

    def retire(self, record: Record) -> None:
        """Drop an ended workload from the index, and the environment that was stored for it."""
        if record.remove_when_ended:
            self.remove()
            return
        self.drop(_ORDER)
        self.drop(STOP)
        self.drop(HAS_GUESTS)
        self.forget()

    def drop(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{name}")

    def discard_deployment(self, *, unsure: bool = False) -> None:
        """`unsure` if the engine may still be making a container."""
        debris = f"{self._owner.path}/debris/{os.urandom(8).hex()}{UNSURE * unsure}"
        with state_errors(self.shown_path), suppress(FileNotFoundError):
            os.rename(f"{self.path}/{DEPLOYMENT}", debris)

    def remove(self) -> None:
        self.discard_deployment()
        with state_errors(self.shown_path):
            with suppress(FileNotFoundError):
                # The status first: without it, what a crash leaves here is no workload.
                for name in sorted(os.listdir(self.path), key=lambda name: name != _STATUS):
                    self.drop(name)
            self.forget()
            with suppress(FileNotFoundError):
                os.rmdir(self.path)

    def forget(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._marker)

    def saved_at(self) -> float:
        try:
            return os.stat(f"{self.path}/{_STATUS}").st_mtime
        except OSError:
            return 0

    def load(self) -> Record | None:
        with state_errors(self.shown_path):
            try:
                with open(f"{self.path}/{_STATUS}", "rb", buffering=0) as file:
                    return self.decode(file.read())
            except FileNotFoundError:
                return None

    def decode(self, data: bytes) -> Record:
        try:
            record = msgspec.json.decode(data, type=Record)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.damaged(_STATUS, error) from None
        if record.version > RECORD_VERSION:
            raise StateError(f"{self.name} was started by a newer gpuyard", "Upgrade gpuyard.")
        return record

    def open_last_record(self) -> int | None:
        """A descriptor that will hold the last record, even if `--rm` deletes it at once."""
        try:
            return os.open(f"{self.path}/{_SPARE}", os.O_RDONLY)
        except FileNotFoundError:
            return None

    def load_spec(self) -> JobSpec:
        spec: JobSpec = self._load_json(_ORDER, JobSpec)
        return spec

    def load_description(self) -> Any:
        """The workload as it was submitted, with its secrets masked."""
        exists = os.path.exists(f"{self.path}/{_DESCRIPTION}")
        return self._load_json(_DESCRIPTION, dict) if exists else None

    def _load_json(self, name: str, kind: type) -> Any:
        import json

        try:
            with open(f"{self.path}/{name}", "rb") as file:
                return msgspec.convert(json.load(file), kind)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise self.damaged(name, error) from None

    def damaged(self, name: str, error: Exception) -> StateError:
        return StateError(
            f"{self.shown_path}/{name} is damaged: {error}", f"Remove it: gpuyard rm {self.name}"
        )
