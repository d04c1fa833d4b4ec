"""`Job`: one of the caller's own workloads, on any backend."""

from collections.abc import AsyncIterator, Generator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, get_args

from gpuyard.backends.interface import WorkloadHandle
from gpuyard.inputs.settings import PathArgument
from gpuyard.model import checks
from gpuyard.model.errors import InvalidField, WaitTimeout
from gpuyard.model.statuses import Observation, State, Status
from gpuyard.model.workloads import PRIORITY_LIMIT, parse_time_limit

if TYPE_CHECKING:
    from gpuyard.executors.commands import Command, Completed


class Job:
    """Holds no state, so any process of the owner can make one with `Yard.job`."""

    def __init__(self, handle: WorkloadHandle) -> None:
        self.name, self._handle = handle.name, handle

    def __repr__(self) -> str:
        return f"Job({self.name!r})"

    def status(self) -> Status:
        return self._handle.status()

    def wait(self, timeout_seconds: float | None = None) -> int | None:
        """Return its exit status, with 128 + N for signal N. None if nobody saw it end."""
        return self._wait(timeout_seconds, until_running=False).exit_code

    def wait_until_running(self, timeout_seconds: float | None = None) -> bool:
        """Return True once it is ready. False if it ends first, or is in a crash loop."""
        seen = self._wait(timeout_seconds, until_running=True)
        return seen.state == "running" or (seen.ended and seen.was_ready)

    def _wait(self, timeout_seconds: float | None, *, until_running: bool) -> Observation:
        if timeout_seconds is not None:
            checks.check_seconds(timeout_seconds, "timeout_seconds")
        for seen in self._handle.watch(timeout_seconds):
            is_settled = seen.state == "running" or seen.reason == "crash_loop"
            if seen.ended or seen.reason == "cannot_start" or (until_running and is_settled):
                return seen
        why = f" ({seen.message})" if seen.message else ""
        raise WaitTimeout(f"{self.name} is still {seen.state} after {timeout_seconds:g} s{why}")

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: datetime | None = None,
        timestamps: bool = False,
        container: str | None = None,
        previous: int = 0,
    ) -> Iterator[bytes]:
        """Yield stdout and stderr together, in chunks. `follow` goes on until the workload ends.

        `previous` counts attempts back from the current one.
        """
        from gpuyard.executors.commands import LogQuery

        query = LogQuery(follow, tail, since, timestamps, container, previous)
        return (chunk for chunk in self._handle.logs(query) if chunk)

    def logs_async(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: datetime | None = None,
        timestamps: bool = False,
        container: str | None = None,
        previous: int = 0,
    ) -> AsyncIterator[bytes]:
        """Do what `logs` does for `async for`. All reading is on a thread, and can be cancelled."""
        from gpuyard.executors.commands import LogQuery

        def chunks() -> Generator[bytes, None, None]:
            query = LogQuery(follow, tail, since, timestamps, container, previous)
            yield from self._handle.logs(query)

        return _without_blocking(chunks())

    def exec(
        self,
        command: Sequence[PathArgument],
        *,
        input: bytes | None = None,
        env: Mapping[str, str] | None = None,
        working_dir: str | None = None,
        user: str | None = None,
        container: str | None = None,
    ) -> "Completed":
        """Run a command in its container or beside a local job. Return its status and output."""
        from gpuyard.executors.commands import Command, checked_words

        if not isinstance(input, bytes | None):
            raise InvalidField("input", "is not bytes", "Encode it.")
        return self._handle.exec(
            Command(
                words=checked_words(command),
                container=container,
                env=checks.as_mapping(env or {}, "env", r"[^=]+"),
                working_dir=working_dir and checks.as_text(working_dir, "working_dir"),
                user=user and checks.as_text(user, "user", numbers=True),
                input=input,
            ),
        )

    def inspect(self) -> dict[str, Any]:
        """Return its status, its workload and its engine's view, as JSON data without secrets."""
        return self._handle.inspect()

    def resize(
        self, *, memory: str | None = None, compute: int | None = None, container: str | None = None
    ) -> None:
        """Change its share of each device while it runs. A `compute` of 0 gives that share up."""
        self._handle.resize(memory, compute, container)

    def stop(self, grace_seconds: float | None = None, *, reason: str | None = None) -> None:
        """Send SIGTERM to all its processes, then SIGKILL. Returns once its devices are free."""
        if reason:
            self._handle.stop_because(
                checks.as_text(reason, "reason"), _checked_grace(grace_seconds)
            )
        else:
            self._handle.stop(_checked_grace(grace_seconds))

    def hold(self, *, reason: str | None = None) -> None:
        """Keep it from starting until `release`. Of an array, the tasks that run go on."""
        self._handle.hold(checks.as_text(reason or "", "reason"))

    def release(self) -> None:
        self._handle.release()

    def update(self, *, priority: int | None = None, time_limit: str | None = None) -> None:
        """Change it in place. A time limit counts from its start, and can be "none"."""
        if priority is not None:
            checks.check_integer(priority, "priority", -PRIORITY_LIMIT, PRIORITY_LIMIT)
        if time_limit is not None:
            parse_time_limit(time_limit)
        self._handle.update(priority, time_limit)

    def rerun(self, *, failed: bool = False) -> int:
        """Queue it again as it was submitted, and return how many jobs or tasks will run.

        With `failed`, what has succeeded is left out.
        """
        return self._handle.rerun(only_failed=failed)

    def is_array(self) -> bool:
        return self._handle.is_array()

    def tasks(
        self, states: Sequence[State] | None = None, *, limit: int | None = None
    ) -> list[Status]:
        """Return the statuses of an array's tasks that have begun, in the order of their ids."""
        for state in checks.as_tuple(states or (), "states"):
            checks.check_choice(state, "states", get_args(State))
        if limit is not None:
            checks.check_integer(limit, "limit", 0, 1 << 60)
        return self._handle.tasks(states, limit)

    def remove(self, *, force: bool = False, grace_seconds: float | None = None) -> None:
        """Forget it, with its logs and containers. One that is running needs `force`."""
        self._handle.remove(force=force, grace_seconds=_checked_grace(grace_seconds))


def execute(job: Job, command: "Command") -> "Completed":
    """Run a command with the terminal's options too, which are no part of the public interface."""
    return job._handle.exec(command)


def _checked_grace(grace_seconds: float | None) -> float | None:
    if grace_seconds is not None:
        checks.check_seconds(grace_seconds, "grace_seconds")
    return grace_seconds


async def _without_blocking(chunks: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    """Read on a thread. `chunks` yields b"" when idle, so the thread is never stuck for long."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    reader = ThreadPoolExecutor(1, "gpuyard-logs")
    try:
        while (chunk := await asyncio.wrap_future(reader.submit(next, chunks, None))) is not None:
            if chunk:
                yield chunk
    finally:
        reader.submit(chunks.close)
        reader.shutdown(wait=False)
