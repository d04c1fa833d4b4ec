"""`Job`: one of the caller's own workloads."""

from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from gpuyard.backends.host import status, stop
from gpuyard.backends.host.handle import Handle
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.inputs.settings import PathArgument
from gpuyard.model import checks
from gpuyard.model.errors import GpuyardError, InvalidField, StateError
from gpuyard.model.statuses import Status
from gpuyard.node.context import NodeContext

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from gpuyard.yard.reaching import Command


class Job:
    """Holds no state, so any process of the owner can make one with `Yard.job`."""

    def __init__(self, ctx: NodeContext, name: str) -> None:
        self.name = name
        self._handle = Handle(ctx, name)

    def __repr__(self) -> str:
        return f"Job({self.name!r})"

    def status(self) -> Status:
        reconcile(self._handle.ctx)
        return status.get_status(self._handle.ctx, self.name)

    def wait(self, timeout_seconds: float | None = None) -> int | None:
        """The exit status, with 128 + N for signal N. None if it never ran or nobody saw it end."""
        return self._handle.wait(timeout_seconds, until_running=False).exit_code

    def wait_until_running(self, timeout_seconds: float | None = None) -> bool:
        """True once it has started and is ready. False if it ends first, or is in a crash loop."""
        record = self._handle.wait(timeout_seconds, until_running=True)
        if record.backend == "local":
            return record.started_at is not None
        return record.state == "running" or (record.ended and record.was_ready)

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: datetime | None = None,
        timestamps: bool = False,
        container: str | None = None,
    ) -> Iterator[bytes]:
        """Stdout and stderr together, in chunks. `follow` goes on until the workload ends."""
        _check_log_options(tail, since)
        chunks = self._log_chunks(follow, tail, since, timestamps, container)
        return (chunk for chunk in chunks if chunk)

    def _log_chunks(
        self,
        follow: bool,
        tail: int | None,
        since: datetime | None,
        timestamps: bool,
        container: str | None,
    ) -> Iterator[bytes]:
        from gpuyard.yard.reaching import log_chunks

        return log_chunks(self._handle, follow, tail, since, timestamps, container)

    def logs_async(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: datetime | None = None,
        timestamps: bool = False,
        container: str | None = None,
    ) -> AsyncIterator[bytes]:
        """The same for `async for`. All reading is done on a thread, and can be cancelled."""
        from gpuyard.yard.reaching import without_blocking

        def chunks() -> Generator[bytes, None, None]:
            _check_log_options(tail, since)
            yield from self._log_chunks(follow, tail, since, timestamps, container)

        return without_blocking(chunks())

    def exec(
        self,
        command: Sequence[PathArgument],
        *,
        input: bytes | None = None,
        env: Mapping[str, str] | None = None,
        working_dir: str | None = None,
        user: str | None = None,
        container: str | None = None,
    ) -> "CompletedProcess[bytes]":
        """Run a command in its container, or beside a local job, and give its status and output."""
        from gpuyard.yard.reaching import Command, checked_words

        if not isinstance(input, bytes | None):
            raise InvalidField("input", "is not bytes", "Encode it.")
        return self._execute(
            Command(
                words=checked_words(command),
                container=container,
                env=checks.as_mapping(env or {}, "env", r"[^=]+"),
                working_dir=working_dir and checks.as_text(working_dir, "working_dir"),
                user=user and checks.as_text(user, "user", numbers=True),
                input=input,
            ),
        )

    def _execute(self, command: "Command") -> "CompletedProcess[bytes]":
        from gpuyard.yard.reaching import execute

        return execute(self._handle, command)

    def inspect(self) -> dict[str, Any]:
        """Its status, its workload and what its engine says of it, as JSON data without secrets."""
        from gpuyard.model.secrets import masked

        found = {"status": to_builtins(self.status()), "engine": {}}
        if self._handle.record().backend != "local":
            from gpuyard.executors.engine.logs import engine_view

            found["engine"] = engine_view(self._handle.files)
        return {"workload": self._handle.files.load_description(), **masked(found)}

    def resize(
        self, *, memory: str | None = None, compute: int | None = None, container: str | None = None
    ) -> None:
        """Change its share of each device while it runs. A `compute` of 0 gives that share up."""
        from gpuyard.backends.host.resize import resize

        reconcile(self._handle.ctx)
        record = self._handle.record()
        if record.state == "queued" or record.if_cut_short:
            remedy = "Wait until it runs, or submit it again with the new size."
            raise GpuyardError(f"{self.name} has not started yet", remedy)
        resize(self._handle.ctx, record.entry, memory, compute, container)

    def stop(self, grace_seconds: float | None = None) -> None:
        """SIGTERM to all its processes, then SIGKILL. Returns once its devices are free."""
        if grace_seconds is not None:
            checks.check_seconds(grace_seconds, "grace_seconds")
        stop.stop(self._handle, self._handle.record(), grace_seconds, may_abandon=False)

    def remove(self, *, force: bool = False, grace_seconds: float | None = None) -> None:
        """Forget it, with its log and containers. One that is running needs `force`."""
        if force and grace_seconds is not None:
            self.stop(grace_seconds)
        try:
            record = self._handle.files.load()
        except StateError:
            record = None  # Damaged, and removing it is the remedy.
        else:
            record = record or self._handle.record()
        if record and record.is_live and not force:
            raise GpuyardError(f"{self.name} is running", "Stop it first, or add --force.")
        if record and not force:
            stop.ping(self._handle, record)
        stop.remove(self._handle, record, may_abandon=force)


def execute(job: Job, command: "Command") -> "CompletedProcess[bytes]":
    """With the terminal's options too, which are no part of the public interface."""
    return job._execute(command)


def _check_log_options(tail: int | None, since: datetime | None) -> None:
    if tail is not None:
        checks.check_integer(tail, "tail", 0, 1 << 60)
    if not isinstance(since, datetime | None):
        raise InvalidField("since", "is not a datetime")
