"""Logs and commands, with gpustack-runtime's arguments and results."""

from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from io import BytesIO
from typing import Any

from gpuyard.compat.gpustack.deployer.streams import WorkloadExecStream
from gpuyard.compat.gpustack.errors import translating_errors
from gpuyard.executors.commands import Command, checked_words
from gpuyard.model import checks
from gpuyard.yard.job import Job, execute

Logs = Iterator[bytes] | bytes
AsyncLogs = AsyncIterator[bytes] | bytes
_LATEST_EPOCH_SECONDS = 1 << 36


def log_options(
    timestamps: bool, tail: int | None, since: int | None, follow: bool
) -> dict[str, Any]:
    if since:
        checks.check_integer(
            int(since) if type(since) is float else since, "since", 0, _LATEST_EPOCH_SECONDS
        )
    return {
        "timestamps": timestamps,
        "tail": None if isinstance(tail, int) and tail < 0 else tail,
        "since": datetime.fromtimestamp(since, UTC) if since else None,
        "follow": follow,
    }


def logs_of(job: Job, container: str | None, options: dict[str, Any]) -> Logs:
    """Return the log. When it is followed it comes line by line, which callers rely on."""
    chunks = job.logs(container=container, **options)

    def lines() -> Iterator[bytes]:
        with translating_errors():
            for chunk in chunks:
                yield from BytesIO(chunk)

    return lines() if options["follow"] else b"".join(chunks)


async def async_logs_of(job: Job, container: str | None, options: dict[str, Any]) -> AsyncLogs:
    async def lines() -> AsyncIterator[bytes]:
        with translating_errors():
            async for chunk in job.logs_async(container=container, **options):
                for line in BytesIO(chunk):
                    yield line

    return lines() if options["follow"] else b"".join([line async for line in lines()])


def exec_in(
    job: Job, container: str | None, detach: bool, command: list[str] | None, args: list[str] | None
) -> WorkloadExecStream | bytes:
    words = *checked_words(command or ["/bin/sh"]), *checks.as_words(args or (), "args")
    if not (detach and command):
        return WorkloadExecStream(job, Command(words=words, container=container))
    output = bytearray()
    execute(job, Command(words=words, container=container, show=output.extend))
    return bytes(output)
