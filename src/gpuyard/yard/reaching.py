"""A workload's log and a command run beside it, whatever its backend."""

import os
import subprocess
import threading
from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from datetime import datetime
from typing import TYPE_CHECKING

from msgspec import Struct

from gpuyard.access.edits import edits_for, laid_over
from gpuyard.access.inheritance import without_parents_choices
from gpuyard.access.shares import with_libraries
from gpuyard.backends.host.handle import Handle
from gpuyard.backends.host.job_store import HAS_GUESTS, WorkloadFiles
from gpuyard.backends.host.records import Record
from gpuyard.backends.host.submission import plan_for
from gpuyard.executors import log_files
from gpuyard.executors.output import STDERR, STDOUT, Output
from gpuyard.executors.process import programs
from gpuyard.ledger.folder import state_errors
from gpuyard.model import checks
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.requests import Gpus
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import WORKLOAD_VARIABLE

if TYPE_CHECKING:
    from gpuyard.clients.engine.api import Api
    from gpuyard.executors.engine.group import EngineContainer

Completed = subprocess.CompletedProcess[bytes]


class Command(Struct, frozen=True, kw_only=True):
    words: tuple[str, ...]
    container: str | None = None
    env: Mapping[str, str] = {}
    working_dir: str | None = None
    user: str | None = None
    # Without a terminal's streams, `input` is its stdin and its output is returned.
    on_terminal: bool = False
    stdin: bool = False
    tty: bool = False
    input: bytes | None = None
    # For a terminal that is the caller's own: its keys, and what takes the output as it comes.
    keys: Iterable[bytes] | None = None
    show: Callable[[bytes], object] | None = None

    def exchange(
        self, output: Iterable[list[Output]], feed: Callable[[Iterable[bytes]], None]
    ) -> list[bytes]:
        """Stdout and stderr, unless they are shown. `show` first gets b"", once it has started."""
        if (given := self.keys if self.input is None else [self.input]) is not None:
            threading.Thread(target=feed, args=(given,), daemon=True).start()
        kept = {STDOUT: bytearray(), STDERR: bytearray()}
        if self.show:
            self.show(b"")
        for fd, data in (each for batch in output for each in batch):
            (self.show or kept[fd].extend)(data)
        return list(map(bytes, kept.values()))


def checked_words(command: Sequence[object]) -> tuple[str, ...]:
    words = checks.as_words(command, "command")
    if not words or not words[0]:
        raise InvalidField("command", "is missing", "Say what to run.")
    return words


def execute(handle: Handle, command: Command) -> Completed:
    record = handle.record_with(command.container)
    run = _in_container if record.backend != "local" else _beside_process
    return run(handle.ctx, handle.files, record, command)


def _beside_process(
    ctx: NodeContext, files: WorkloadFiles, record: Record, command: Command
) -> Completed:
    """With its devices, and where they were kept, its environment and folder."""
    if record.state != "running":
        raise GpuyardError(f"{files.name} is {record.state}, not running")
    if command.user:
        raise InvalidField("user", "the local backend cannot honour this", "Leave it out.")
    entry, inventory, form = record.entry, ctx.inventory(), record.terms.device_variables
    with state_errors(files.shown_path):
        files.write(HAS_GUESTS, b"")
    edits = edits_for(entry.grants or (), Gpus(), inventory, ctx.vendors, form)
    env, folder = laid_over(without_parents_choices(os.environ), edits.env, edits.unset), None
    if record.detached:
        spec = files.load_spec()
        planned = plan_for(ctx, record, spec, inventory)
        env, folder = laid_over(spec.caller.env, planned.env, planned.unset), planned.working_dir
    env |= command.env
    share = shares.load(ctx, entry, entry.requests[0].container)
    env |= with_libraries(env, share.variables(in_container=False) if share else {})
    is_piped = not command.on_terminal
    try:
        result = subprocess.run(
            command.words,
            env=env | {WORKLOAD_VARIABLE: record.entry.id},
            cwd=command.working_dir or folder,
            input=command.input or b"" if is_piped else None,
            capture_output=is_piped,
            check=False,
        )
    except OSError as error:
        if error.filename != command.words[0]:
            raise GpuyardError(f"cannot enter {error.filename}: {error.strerror}") from None
        raise programs.failure(command.words[0], error) from None
    result.returncode = result.returncode if result.returncode >= 0 else 128 - result.returncode
    return result


def _in_container(
    ctx: NodeContext, files: WorkloadFiles, record: Record, command: Command
) -> Completed:
    from gpuyard.executors.engine.logs import running_member

    deployment, member = running_member(files, record, command.container)
    return in_member(deployment.api, member, command)


def in_member(api: "Api", member: "Member", command: Command) -> Completed:
    from contextlib import closing

    from gpuyard.executors import terminal
    from gpuyard.executors.engine import streams

    execution = streams.Execution(
        api,
        member,
        command.words,
        stdin=command.stdin or command.input is not None,
        tty_size=terminal.size() if command.tty else None,
        env=command.env,
        working_dir=command.working_dir,
        user=command.user,
    )
    output = [b"", b""]
    with closing(execution.stream) as stream:
        if command.on_terminal:
            streams.relay(
                api,
                execution.path,
                stream,
                execution.output(),
                stdin=command.stdin,
                has_tty=command.tty,
            )
        else:
            output = command.exchange(execution.output(), stream.feed)
    return Completed(command.words, execution.exit_code(), *output)


def log_chunks(
    handle: Handle,
    follow: bool,
    tail: int | None,
    since: datetime | None,
    timestamps: bool,
    container: str | None,
) -> Iterator[bytes]:
    """An empty one comes whenever nothing else has for a moment."""
    record = handle.record_with(container)
    if record.backend != "local":
        from gpuyard.executors.engine.logs import read_log

        batches = read_log(
            handle.files,
            handle.latest_record,
            container,
            follow=follow,
            tail=tail,
            since=max(since.timestamp(), 0) if since else None,
            timestamps=timestamps,
        )
        return (b"".join([data for _, data in batch]) for batch in batches)
    if since or timestamps:
        field = "since" if since else "timestamps"
        raise InvalidField(field, "a local job's log has no times", "Leave it out.")
    if not record.detached:
        raise GpuyardError(
            f"{handle.name} has no log: in the foreground, output goes to the terminal",
            "Start it with --detach to keep one.",
        )
    return log_files.read(handle.files, handle.latest_record, follow=follow, tail=tail)


async def without_blocking(chunks: Generator[bytes, None, None]) -> AsyncIterator[bytes]:
    """`chunks` gives an empty one when idle, so its thread is never stuck once we are cancelled."""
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
