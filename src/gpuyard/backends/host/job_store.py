"""The owner's own files of each job: its record, its spec, its logs, and requests to its keeper.

Each job has a folder, and whichever process answers for the job holds a lock on that folder.
Only `lifecycle` writes a record.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import msgspec

from gpuyard.backends.host import records
from gpuyard.backends.host.records import RECORD_VERSION, Changes, Record
from gpuyard.executors.folder import LEFTOVERS, STDIN, JobFolder
from gpuyard.executors.interface import JobSpec
from gpuyard.model.errors import StateError
from gpuyard.model.names import DEFAULT_NAMESPACE, qualify, split_task
from gpuyard.model.text import to_json
from gpuyard.node.context import NodeContext
from gpuyard.node.user_folder import ACTIVE, FOLDER_FLAGS, GARBAGE, STARTED, WORKLOADS
from gpuyard.system.failures import state_errors
from gpuyard.system.sysfs import list_names, read_text

_STATUS, _SPEC, _SPARE, _DESCRIPTION = "status.json", "order.json", "spare", "workload.json"
# A request to stop it. It holds a grace period, or ABANDON, or nothing for the job's own period.
STOP = "stop"
# What its owner is to read of that request.
STOP_MESSAGE = "stop-message"
# End without waiting for the engine.
ABANDON = "abandon"
# There once its keeper has brought the record up to date.
WATCHED = "watched"
# Its `on_end` command, and a mark that this has yet to run for the coming end.
HOOK, HOOK_DUE = "hook.json", "hook-due"
HOOK_LOG = "hook.log"
DEPENDANTS = "dependants"
# In an array's folder: the name of the task that was last postponed.
POSTPONED = "postponed"
# In an array's folder, this has a folder for each task that has become a job.
_TASKS, _CHANGES = "tasks", "changes.json"
# Ends the name of garbage that an engine may still be adding to.
UNSURE = ".unsure"
_SPARE_MARGIN_BYTES = 4096
_WATCHED_SECONDS, _CLEARING_SECONDS = 10, 5


def leaf_of(name: str) -> str:
    return name.replace("/", "@")


def name_of(leaf: str) -> str:
    return leaf.replace("@", "/")


@lru_cache(256)
def _checked(name: str) -> str:
    return qualify(name, DEFAULT_NAMESPACE)


def _listed(ctx: NodeContext, index: str) -> list[str]:
    with state_errors(ctx.user_folder.shown_path):
        leaves = os.listdir(f"{ctx.user_folder.path}/{index}")
    # In one call, since there may be ten thousand.
    return name_of("\0".join(leaves)).split("\0") if leaves else []


def names(ctx: NodeContext, *, active: bool) -> list[str]:
    """List the caller's jobs. Active ones have an index, so history does not slow commands down.

    Only that index has the tasks of arrays.
    """
    return _listed(ctx, ACTIVE if active else WORKLOADS)


def started(ctx: NodeContext) -> list[str]:
    return _listed(ctx, STARTED)


def ended(ctx: NodeContext) -> Iterator[tuple[float, str]]:
    """Yield when each ended job ended, and its name, without reading a record."""
    for name in set(names(ctx, active=False)) - set(names(ctx, active=True)):
        yield JobFiles(ctx, name).saved_at(), name


def garbage(ctx: NodeContext) -> list[str]:
    """List the `LEFTOVERS` files of removed jobs."""
    folder = f"{ctx.user_folder.path}/{GARBAGE}"
    return [f"{folder}/{name}" for name in list_names(folder)]


class JobFiles(JobFolder):
    def __init__(self, ctx: NodeContext, name: str) -> None:
        name, self._ctx = _checked(name), ctx
        self._user_folder, leaf, task = ctx.user_folder, leaf_of(name), split_task(name)
        place = f"{leaf_of(task[0])}/{_TASKS}/{task[1]}" if task else leaf
        paths = self._user_folder.path, self._user_folder.shown_path
        super().__init__(name, *(f"{path}/{WORKLOADS}/{place}" for path in paths))
        self.lock_fd, self.is_task = -1, task is not None
        self._array = JobFiles(ctx, task[0]) if task else None
        self._marker = f"{self._user_folder.path}/{ACTIVE}/{leaf}"
        self._started_marker = f"{self._user_folder.path}/{STARTED}/{leaf}"

    @property
    def origin(self) -> "JobFiles":
        return self._array or self

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def try_lock(self, wait_seconds: float = 0) -> bool:
        """Take the lock. False if another process holds it, or if the job is gone."""
        deadline = time.monotonic() + wait_seconds
        while True:
            with state_errors(self.shown_path):
                try:
                    fd = os.open(self.path, FOLDER_FLAGS)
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
        """Close our copy of the lock. A forked child that has one keeps it."""
        if self.lock_fd >= 0:
            os.close(self.lock_fd)
            self.lock_fd = -1

    @contextmanager
    def locked(self, wait_seconds: float = 0) -> Iterator[bool]:
        try:
            yield self.try_lock(wait_seconds)
        finally:
            self.unlock()

    def make(self) -> bool:
        """Make the folder if it is not there, and lock it. False if another job has it."""
        deadline = time.monotonic() + _CLEARING_SECONDS
        while True:
            with state_errors(self.shown_path), suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            if self.try_lock():
                return True
            # Without a record, whoever has the lock is about to write one, or to remove the folder.
            if self.has_record() or time.monotonic() > deadline:
                return False
            time.sleep(0.005)

    def has_record(self) -> bool:
        return self.has(_STATUS)

    def clear(self) -> None:
        """Drop what an earlier job of this name has left, apart from its logs."""
        with state_errors(self.shown_path):
            for name in list_names(self.path):
                if name == _TASKS:
                    self._remove_tasks()
                elif not name.startswith(("output", _STATUS, LEFTOVERS)):
                    self.drop(name)

    def store_inputs(self, spec: JobSpec, *, stdin: bytes | None, sync: bool) -> None:
        """Store what the job was submitted with."""
        with state_errors(self.shown_path):
            self.write(_DESCRIPTION, to_json(spec.workload.described()))
            if stdin is not None:
                self.write(STDIN, stdin, sync=sync)
            self.write(_SPEC, to_json(spec), sync=sync)
            if spec.workload.array is not None:
                os.mkdir(f"{self.path}/{_TASKS}", 0o700)

    def mark_active(self) -> None:
        self._mark(self._marker)

    def mark_started(self) -> None:
        self._mark(self._started_marker)

    def _mark(self, marker: str) -> None:
        """Add a name to an index. A link costs a sweep far less than a new file for each task."""
        with state_errors(self.shown_path), suppress(FileExistsError):
            try:
                os.link(self.origin._marker, marker)
            except OSError:
                os.mknod(marker)

    def mark_queued(self) -> None:
        self.drop(WATCHED)
        with suppress(FileNotFoundError):
            os.unlink(self._started_marker)

    @property
    def is_active(self) -> bool:
        return os.path.exists(self._marker)

    def save(self, record: Record, *, sync: bool = True) -> None:
        """Store the record, and set space aside for the last one, which must fit on a full disk."""
        data, sync = msgspec.json.encode(record), sync and record.detached
        with state_errors(self.shown_path):
            with open(os.open(f"{self.path}/{_SPARE}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as f:
                f.write(b" " * (len(data) + _SPARE_MARGIN_BYTES))
            # After a power cut, a detached job must not be lost, nor look as if it never ran.
            self.write(_STATUS, data, sync=sync)
            if sync:
                os.fsync(self.lock_fd)

    def save_last(self, record: Record) -> None:
        with state_errors(self.shown_path):
            with open(os.open(f"{self.path}/{_SPARE}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as f:
                f.write(msgspec.json.encode(record))
                f.truncate()
            os.rename(f"{self.path}/{_SPARE}", f"{self.path}/{_STATUS}")

    def sync_record(self) -> None:
        with suppress(OSError), open(f"{self.path}/{_STATUS}", "rb") as file:
            os.fsync(file.fileno())

    def deactivate(self) -> None:
        """Drop an ended job from the indexes."""
        self.drop_stop_request()
        self.mark_queued()
        with suppress(FileNotFoundError):
            os.unlink(self._marker)

    def discard_leftovers(self, *, unsure: bool = False) -> None:
        """Make garbage of what the executor left. `unsure` if it may still be making something."""
        path = f"{self._user_folder.path}/{GARBAGE}/{os.urandom(8).hex()}{UNSURE * unsure}"
        with state_errors(self.shown_path), suppress(FileNotFoundError):
            os.rename(f"{self.path}/{LEFTOVERS}", path)

    def remove(self, *, kept: frozenset[str] = frozenset()) -> None:
        """Delete the job. `kept` names files that stay for the job that replaces it."""
        self.discard_leftovers()
        with state_errors(self.shown_path):
            # The status first: without it, what a crash leaves here is no job.
            for name in sorted(set(list_names(self.path)) - kept, key=lambda x: x != _STATUS):
                self._remove_tasks() if name == _TASKS else self.drop(name)
            self.deactivate()
            if not kept:
                with suppress(FileNotFoundError):
                    os.rmdir(self.path)

    def task_ids(self) -> list[int]:
        return [int(name) for name in list_names(f"{self.path}/{_TASKS}") if name.isdecimal()]

    def _remove_tasks(self) -> None:
        for task_id in list_names(f"{self.path}/{_TASKS}"):
            JobFiles(self._ctx, f"{self.name}[{task_id}]").remove()
        os.rmdir(f"{self.path}/{_TASKS}")

    def stop_request(self) -> str | None:
        return read_text(f"{self.path}/{STOP}")

    def stop_message(self) -> str | None:
        return read_text(f"{self.path}/{STOP_MESSAGE}")

    def drop_stop_request(self) -> None:
        self.drop(STOP)
        self.drop(STOP_MESSAGE)

    def log_path(self, record: Record) -> str | None:
        """Return the file that has the latest attempt's output, or an array's folder of tasks."""
        from gpuyard.executors import log_files

        if record.output:
            from gpuyard.model.arrays import output_of

            return output_of(record.output, record.task.id) if record.task else record.output
        name = _TASKS if record.array else log_files.name_of(record.attempt)
        is_written_here = record.detached and not record.containers and not record.needs
        return f"{self.shown_path}/{name}" if is_written_here or self.has(name) else None

    def hook_log_path(self) -> str | None:
        """Return the file with its hook's output and failure, if there was either."""
        with suppress(OSError):
            if os.stat(f"{self.path}/{HOOK_LOG}").st_size:
                return f"{self.shown_path}/{HOOK_LOG}"
        return None

    def load_changes(self) -> Changes | None:
        changes: Changes | None = self.load_json(_CHANGES, Changes) if self.has(_CHANGES) else None
        return changes

    def save_changes(self, changes: Changes) -> None:
        with state_errors(self.shown_path):
            self.write(_CHANGES, msgspec.json.encode(changes), sync=True)

    def with_changes(self, record: Record) -> Record:
        """Lay over a record what has been changed of its job, and first of that job's array."""
        for files in dict.fromkeys((self.origin, self)):
            if changes := files.load_changes():
                record = records.with_changes(record, changes)
        return record

    def wait_until_watched(self, seconds: float = _WATCHED_SECONDS) -> bool:
        """Wait for a moment until a keeper has the job, or its attempt is over. Else False."""
        deadline = time.monotonic() + seconds
        while os.path.exists(self._started_marker) and not self.has(WATCHED):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def saved_at(self) -> float:
        try:
            return os.stat(f"{self.path}/{_STATUS}").st_mtime
        except OSError:
            return 0

    def load(self) -> Record | None:
        with state_errors(self.shown_path):
            try:
                with open(f"{self.path}/{_STATUS}", "rb", buffering=0) as file:
                    return self.with_changes(self.decode(file.read()))
            except FileNotFoundError:
                return None

    def load_of(self, job_id: str) -> Record | None:
        """Return that job's record. None once it has been removed, or another job has its name."""
        record = self.load()
        return record if record and record.entry.id == job_id else None

    def decode(self, data: bytes) -> Record:
        try:
            record = records.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.damaged(_STATUS, error) from None
        if record.version > RECORD_VERSION:
            raise StateError(f"{self.name} was started by a newer gpuyard", "Upgrade gpuyard.")
        return record

    def open_last_record(self) -> int | None:
        """Open the file that will hold the last record, even if `--rm` deletes it at once."""
        try:
            return os.open(f"{self.path}/{_SPARE}", os.O_RDONLY)
        except FileNotFoundError:
            return None

    def load_spec(self) -> JobSpec:
        spec: JobSpec = self.origin.load_json(_SPEC, JobSpec)
        return spec

    def has_spec(self) -> bool:
        return self.origin.has(_SPEC)

    def load_description(self) -> Any:
        """Return the workload as it was submitted, with its secrets masked."""
        return self.origin.load_json(_DESCRIPTION, dict) if self.origin.has(_DESCRIPTION) else None

    def load_json(self, name: str, kind: type) -> Any:
        import json

        try:
            path = f"{self.path}/{name}"
            with state_errors(self.shown_path), suppress(FileNotFoundError), open(path, "rb") as f:
                return msgspec.convert(json.load(f), kind)
        except (ValueError, msgspec.ValidationError) as error:
            raise self.damaged(name, error) from None
        raise self.damaged(name, FileNotFoundError("it is missing"))
