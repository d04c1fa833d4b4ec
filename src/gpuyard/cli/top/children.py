"""The child commands that do whatever could block, so that the keys never wait for it."""

import asyncio
import signal
import subprocess
import sys
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from typing import Any

import msgspec

from gpuyard.backends import PLACES
from gpuyard.backends.host.overview import Overview
from gpuyard.cli.common import Options
from gpuyard.model.statuses import Status
from gpuyard.model.text import valid_unicode

LOG_LINES = 1000
_LONGEST_ANSWER_BYTES = 1 << 28
_LOG_CHUNK_BYTES = 1 << 20
_CHECK_SECONDS = 0.05
_ANSWERS = msgspec.json.Decoder(Overview | str)


class Children:
    def __init__(self, options: Options) -> None:
        given = {"--simulate": options.simulate, "--config": options.config}
        flags = [f"{flag}={value}" for flag, value in given.items() if value is not None]
        self._program = [sys.executable, "-P", "-m", "gpuyard", *flags]
        self._feed: Process | None = None
        self._cluster = [f"--on={options.on}"] if options.on else []
        self._cluster += [f"--context={options.context}"] if options.context else []

    async def _start(self, *words: str, **details: Any) -> Process:
        details = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT, **details}
        return await asyncio.create_subprocess_exec(*self._program, *words, **details)

    async def look(self) -> Overview | str:
        """Return an overview, or why there is none. A feed that has ended is started again."""
        try:
            feed = self._feed = self._feed or await self._start(
                "top",
                "--feed",
                *self._cluster,
                stdin=PIPE,
                stderr=DEVNULL,
                limit=_LONGEST_ANSWER_BYTES,
            )
        except OSError as error:
            return _cannot_start(error)
        assert feed.stdin and feed.stdout
        feed.stdin.write(b"\n")
        if (line := await feed.stdout.readline()).endswith(b"\n"):
            return _decode(line)
        self._feed, status = None, await feed.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the look at this host failed ({how}). See: gpuyard devices"

    async def close(self) -> None:
        if self._feed:
            await _end(self._feed)

    def act(self, command: str, status: Status, *flags: str) -> Awaitable[str]:
        """Start a command now, and return its error to await. It goes on even if `top` ends."""
        words = [*self._program, command, *flags, *self._cluster, *_naming(status)]
        try:
            child = subprocess.Popen(
                words, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE, start_new_session=True
            )
        except OSError as error:
            return asyncio.sleep(0, _cannot_start(error))
        return asyncio.ensure_future(_error_of(child))

    async def log(self, status: Status) -> AsyncGenerator[bytes, None]:
        try:
            child = await self._start(
                "logs",
                "--follow",
                f"--tail={LOG_LINES}",
                *self._cluster,
                *_naming(status),
                limit=_LOG_CHUNK_BYTES,
            )
        except OSError as error:
            yield _cannot_start(error).encode()
            return
        try:
            while child.stdout and (chunk := await child.stdout.read(_LOG_CHUNK_BYTES)):
                yield chunk
        finally:
            await _end(child)


def _cannot_start(error: OSError) -> str:
    return f"cannot start a process: {error.strerror}"


async def _error_of(child: "subprocess.Popen[bytes]") -> str:
    while child.poll() is None:
        await asyncio.sleep(_CHECK_SECONDS)
    lines = child.communicate()[1].decode(errors="replace").removeprefix("gpuyard: ").splitlines()
    return (". ".join(lines) or f"exit status {child.returncode}") if child.returncode else ""


def _naming(status: Status) -> list[str]:
    place = status.backend if status.backend in PLACES else "local"  # As for a lease.
    return [f"--on={place}", f"--namespace={status.namespace}", "--", status.name]


def _decode(line: bytes) -> Overview | str:
    answer: Overview | str
    try:
        answer = _ANSWERS.decode(line)
    except msgspec.DecodeError:
        import json  # A command's argument is not UTF-8.

        answer = _ANSWERS.decode(valid_unicode(json.dumps(json.loads(line), ensure_ascii=False)))
    return answer


async def _end(child: Process) -> None:
    with suppress(ProcessLookupError):
        child.kill()
    # One that waits in a driver outlives the signal.
    with suppress(TimeoutError):
        await asyncio.wait_for(child.communicate(), 0.5)
