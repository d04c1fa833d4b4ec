"""A detached workload writes straight to its log, so no helper's death can lose output."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from gpuyard.backends.host.job_store import LOG, WorkloadFiles
from gpuyard.backends.host.records import Record
from gpuyard.model.units import MIB
from gpuyard.system import libc

_RESERVE_BYTES = 16 * MIB
_CHUNK_BYTES = 1 << 16
_CHECK_SECONDS = 0.1


def open_log(files: WorkloadFiles) -> int:
    fd = os.open(f"{files.path}/{LOG}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    reserve_space(fd)
    return fd


def reserve_space(fd: int) -> None:
    """Keep room ahead of the workload, so that it can go on printing when the disk fills."""
    with suppress(OSError):
        disk = os.fstatvfs(fd)
        reserve_bytes = min(_RESERVE_BYTES, disk.f_bavail * disk.f_frsize // 32)
        libc.preallocate(fd, os.fstat(fd).st_size, reserve_bytes)


def return_space(fd: int) -> None:
    with suppress(OSError):
        os.ftruncate(fd, os.fstat(fd).st_size)


def read(
    files: WorkloadFiles, latest: Callable[[], Record | None], *, follow: bool, tail: int | None
) -> Iterator[bytes]:
    """An empty chunk comes whenever nothing else has for a moment."""
    while follow and (record := latest()) and record.state == "queued":
        yield _idle()
    with suppress(FileNotFoundError), open(f"{files.path}/{LOG}", "rb", buffering=0) as log:
        if tail is not None:
            log.seek(_start_of_last_lines(log, tail))
        while True:
            record = latest() if follow else None
            while chunk := log.read(_CHUNK_BYTES):
                yield chunk
            if record is None or record.ended:
                return
            yield _idle()


def _idle() -> bytes:
    time.sleep(_CHECK_SECONDS)
    return b""


def _start_of_last_lines(log: BinaryIO, lines: int) -> int:
    size = log.seek(0, os.SEEK_END)
    if lines == 0:
        return size
    end = size - 1  # A final newline ends the last line and starts none.
    while end > 0:
        start = max(end - _CHUNK_BYTES, 0)
        log.seek(start)
        chunk = log.read(end - start)
        at = len(chunk)
        while (at := chunk.rfind(b"\n", 0, at)) >= 0:
            lines -= 1
            if lines == 0:
                return start + at + 1
        end = start
    return 0
