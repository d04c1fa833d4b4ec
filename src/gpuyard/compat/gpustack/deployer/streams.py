"""A command on a terminal, as a stream."""

import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from gpuyard.executors.commands import Command
from gpuyard.yard.job import Job, execute

_CHUNK_BYTES = 1 << 16


class WorkloadExecStream:
    """A command's terminal. `read` gives b"" once the command has ended."""

    def __init__(self, job: Job, command: Command) -> None:
        self._socket, far_end = socket.socketpair()
        started: Future[None] = Future()

        def keys() -> Iterator[bytes]:
            with suppress(OSError):
                yield from iter(lambda: far_end.recv(_CHUNK_BYTES), b"")
            yield b"\x03\x04"  # Engines leave a command running when its client goes.

        def show(output: bytes) -> None:
            if not started.done():
                started.set_result(None)
            far_end.sendall(output)

        def run() -> None:
            try:
                execute(job, replace(command, stdin=True, tty=True, keys=keys(), show=show))
            except Exception as error:  # noqa: BLE001 - Later, the stream just ends.
                if not started.done():
                    started.set_exception(error)
            with far_end, suppress(OSError):
                far_end.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=run, name="gpuyard-exec", daemon=True).start()
        if error := started.exception():
            self.close()
            raise error

    @property
    def closed(self) -> bool:
        return self.fileno() < 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self, size: int = -1) -> bytes | None:
        return None if self.closed else self._socket.recv(_CHUNK_BYTES if size < 0 else size)

    def write(self, data: bytes) -> int:
        self._socket.sendall(data)
        return len(data)

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
