"""The logs in a job's folder, one for each attempt. native/parent/log.h describes their form."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

from gpuyard.executors.folder import JobFolder
from gpuyard.model.statuses import Observation
from gpuyard.model.units import format_bytes
from gpuyard.system.sysfs import list_names

KEPT_ATTEMPTS = 10
IDLE_SECONDS = 0.1
_CHUNK_BYTES = 1 << 16
_FILE_NAME = re.compile(r"output(?:-([0-9]+))?\.log(?:\.([0-9]+))?")


def name_of(attempt: int) -> str:
    return "output.log" if attempt == 1 else f"output-{attempt}.log"


def files_in(folder: JobFolder) -> dict[str, tuple[int, int]]:
    """Return each log file's attempt and the offset at which it begins, by its name."""
    found = filter(None, map(_FILE_NAME.fullmatch, list_names(folder.path)))
    return {match[0]: (int(match[1] or 1), int(match[2] or 0)) for match in found}


def latest_attempt(folder: JobFolder) -> int:
    """Return the last attempt that has a log, or 0."""
    return max((attempt for attempt, _ in files_in(folder).values()), default=0)


def attempt_to_show(seen: Observation) -> int:
    """Return the current attempt, or between two the last, whose output its owner is after."""
    has_run = seen.was_ready or (seen.exit_code is not None and seen.attempt > 1)
    return seen.attempt - (seen.state == "queued" and has_run)


def drop_oldest(folder: JobFolder, attempt: int) -> None:
    """Make room for this attempt's log, so that a crash loop does not fill the disk."""
    for name, (own_attempt, _) in files_in(folder).items():
        if own_attempt <= attempt - KEPT_ATTEMPTS:
            folder.drop(name)


def save(folder: JobFolder, attempt: int, chunks: Iterable[bytes]) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(f"{folder.path}/{name_of(attempt)}", flags, 0o600), "wb") as file:
        file.writelines(chunks)


def read(
    folder: JobFolder, attempt: int, tail: int | None, may_grow: Callable[[], bool]
) -> Iterator[bytes]:
    """Yield an attempt's log until it cannot grow, and b"" whenever none has come for a moment."""
    offset = 0 if tail is None else _start_of_last_lines(folder, attempt, tail)
    ends_line, dropped_bytes = True, 0
    while True:
        is_last = not may_grow()
        for start, file in _segments(folder, attempt):
            if start > offset:
                offset, dropped_bytes = start, dropped_bytes + start - offset
            file.seek(offset - start)
            while chunk := file.read(_CHUNK_BYTES):
                yield _note_of(dropped_bytes, ends_line) + chunk
                offset, ends_line, dropped_bytes = offset + len(chunk), chunk.endswith(b"\n"), 0
        if is_last:
            yield _note_of(dropped_bytes, ends_line)
            return
        time.sleep(IDLE_SECONDS)
        yield b""


def _note_of(dropped_bytes: int, is_at_line_start: bool) -> bytes:
    if not dropped_bytes:
        return b""
    note = f"[gpuyard: {format_bytes(dropped_bytes)} of output were dropped here]\n"
    return (note if is_at_line_start else f"\n{note}").encode()


def _segments(
    folder: JobFolder, attempt: int, *, newest_first: bool = False
) -> Iterator[tuple[int, BinaryIO]]:
    found = [(start, name) for name, (own, start) in files_in(folder).items() if own == attempt]
    for start, name in sorted(found, reverse=newest_first):
        path = f"{folder.path}/{name}"
        # It may just have been dropped. A link to the user's own file may lead to a device.
        if os.path.isfile(path):
            with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
                yield start, file


def _start_of_last_lines(folder: JobFolder, attempt: int, lines: int) -> int:
    is_at_end = True
    for start, file in _segments(folder, attempt, newest_first=True):
        end = file.seek(0, os.SEEK_END)
        if lines == 0:
            return start + end
        if is_at_end and end:  # A final newline ends the last line and starts none.
            end, is_at_end = end - 1, False
        while end > 0:
            chunk_start = max(end - _CHUNK_BYTES, 0)
            file.seek(chunk_start)
            chunk = file.read(end - chunk_start)
            at = len(chunk)
            while (at := chunk.rfind(b"\n", 0, at)) >= 0:
                lines -= 1
                if lines == 0:
                    return start + chunk_start + at + 1
            end = chunk_start
    return 0
