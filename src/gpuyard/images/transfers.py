"""Saving, loading and copying images: several at once, each with its retries."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from gpuyard.images import archives, engine_loader, skopeo
from gpuyard.images.references import Reference
from gpuyard.images.skopeo import End, Steps, Tell
from gpuyard.model.errors import GpuyardError, InvalidInput

_POLL_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 30


class Transfer(Struct, frozen=True):
    title: str
    # The path or the name that the image has afterwards.
    result: str
    attempt: Callable[[Tell], Steps]


def save(
    name: Reference, source: End, folder: str, platform: str, archive_format: str, *, force: bool
) -> Transfer:
    path = os.path.join(folder, archives.file_name(name, platform))

    def attempt(tell: Tell) -> Steps:
        with suppress(InvalidInput, FileNotFoundError):
            if not force and archives.contents(path)[0].format == archive_format:
                return tell("is there already")
        destination = End(f"{archive_format}-archive:{archives.PARTIAL_FILE}:{name}")
        # An archive has no place for signatures.
        options = "--remove-signatures", *skopeo.platform_options(platform)
        with archives.writing(path) as work:
            yield from skopeo.copy(source, destination, options, tell, folder=work)
            # skopeo chooses by platform only where a tag has several.
            found = archives.contents(f"{work}/{archives.PARTIAL_FILE}")[0].platform
            if not is_for(found, platform):
                raise GpuyardError(f"it is only for {found}", f"Give --platform {found}.")
        return None

    return Transfer(str(name), path, attempt)


def is_for(found: str, platform: str) -> bool:
    return found.split("/")[:2] == platform.split("/")[:2]


def load(stored: archives.Stored, name: Reference, destination: End | str) -> Transfer:
    """Make the transfer of a stored image into a registry, or into the engine at an address."""

    def attempt(tell: Tell) -> Steps:
        # skopeo cannot be given a path that holds a colon.
        with open(stored.path, "rb") as file:
            fd = file.fileno()
            source = End(f"{stored.format}-archive:/proc/self/fd/{fd}:{stored.key}", fd=fd)
            copy_to = partial(skopeo.copy, source, options=(), tell=tell)
            if isinstance(destination, End):
                yield from copy_to(destination)
            else:
                yield from engine_loader.into_engine(destination, name, copy_to)

    return Transfer(stored.path, str(name), attempt)


def copy(name: Reference, source: End, destination: End, platform: str | None) -> Transfer:
    options = skopeo.platform_options(platform) if platform else ["--all"]
    result = destination.address.removeprefix("docker://")
    return Transfer(str(name), result, partial(skopeo.copy, source, destination, options))


def _with_retries(transfer: Transfer, retries: int, tell: Tell) -> Steps:
    tell(f"to {transfer.result}")
    for retry in range(retries):
        try:
            return (yield from transfer.attempt(tell))
        except skopeo.Failed as error:
            if error.remedy:
                raise
            pause_seconds = min(2**retry, _LONGEST_PAUSE_SECONDS)
            tell(f"{error.cause}; retry {retry + 1} of {retries} in {pause_seconds} s")
        due_at = time.monotonic() + pause_seconds
        while time.monotonic() < due_at:
            yield
    return (yield from transfer.attempt(tell))


def run(
    transfers: Sequence[Transfer],
    *,
    workers: int,
    retries: int,
    tell: Callable[[str, str], None],
    on_done: Callable[[Transfer], None],
) -> None:
    """Run the transfers. One that fails spares the others. `tell` takes a message and a remedy."""
    skopeo.program()
    waiting = deque(enumerate(transfers, 1))
    active: dict[Steps, tuple[Transfer, str]] = {}
    failed = 0

    def telling(label: str) -> Tell:
        return lambda text: tell(f"{label}: {text}", "")

    try:
        while waiting or active:
            while waiting and len(active) < workers:
                number, transfer = waiting.popleft()
                label = f"[{number}/{len(transfers)}] {transfer.title}"
                active[_with_retries(transfer, retries, telling(label))] = transfer, label
            for steps, (transfer, label) in list(active.items()):
                try:
                    next(steps)
                    continue
                except StopIteration:
                    on_done(transfer)
                except GpuyardError as error:
                    tell(f"{label} failed: {error.cause}", error.remedy)
                    failed += 1
                except OSError as error:
                    tell(f"{label} failed: {error}", "")
                    failed += 1
                del active[steps]
            time.sleep(_POLL_SECONDS)
    finally:
        for steps in active:
            steps.close()
    if failed:
        raise GpuyardError(f"{failed} of {len(transfers)} images failed")
