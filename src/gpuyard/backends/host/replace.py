"""What comes between a checked workload and its start: images, and a namesake's end."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.backends.host import launch, stop
from gpuyard.backends.host.dry_run import change_by, dry_run
from gpuyard.backends.host.handle import Handle
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.backends.host.scheduler import waiting_holder
from gpuyard.backends.host.submission import Submission, submission_of
from gpuyard.ledger.entries import Entry
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError
from gpuyard.node.context import NodeContext

if TYPE_CHECKING:
    from gpuyard.executors.engine.images import OnProgress


def fetch_images(
    ctx: NodeContext, submission: Submission, *, no_wait: bool, report: "OnProgress | None" = None
) -> Submission:
    """Before booking, so that no device idles during a pull. Gives the submission to go on with."""
    if submission.record.backend == "local":
        return submission
    from gpuyard.backends.host.images import fitted
    from gpuyard.executors.engine.prepare import images_here, images_to_pull, pull

    declared = images_here(submission.spec)
    if names := images_to_pull(submission.spec, declared):
        if no_wait:
            dry_run(ctx, submission, no_wait=True, replacing=bool(submission.record.digest))
        declared |= {name: pull(ctx, submission.spec, name, report) for name in names}
    return fitted(ctx, submission, declared)


@contextmanager
def making_way(
    ctx: NodeContext,
    submission: Submission,
    *,
    no_wait: bool,
    report: "OnProgress | None" = None,
    tell: Callable[[str], None] = lambda message: None,
) -> Iterator[Submission | None]:
    """None if this very workload is queued or running. Otherwise its namesake is removed.

    If the new one then cannot start, replaced containers are started again.
    """
    name, change = submission.record.entry.name, change_by(ctx, submission)
    if change == "none":
        tell(f"{name} is unchanged")
        yield None
        return
    submission = fetch_images(ctx, submission, no_wait=no_wait, report=report)
    files = ctx.files.workload(name)
    old, old_spec = files.load(), None
    if old and change == "replace":
        if no_wait:
            dry_run(ctx, submission, no_wait=True, replacing=True)  # Refuse before stopping it.
        tell(f"{name} has changed, and is replaced")
        with suppress(GpuyardError):
            old_spec = files.load_spec() if old.backend != "local" else None
            # Only the ledger knows of a resize.
            old = replace(old, entry=ctx.ledger.read().entries.get(old.entry.id, old.entry))

    def remove_old() -> None:
        if old:
            stop.remove(Handle(ctx, name), old, may_abandon=old.backend == "local")

    with _standing_in(ctx, old.entry) if old and old.is_live else nullcontext():
        try:
            remove_old()
            yield submission
        except KeyboardInterrupt:
            if old and old_spec:
                remove_old()
                if files.load() is None:
                    tell(_restore(ctx, old, old_spec))
            raise
        except (CannotStart, EngineError) as error:
            if old and old_spec and files.load() is None:
                error.remedy = f"{error.remedy} {_restore(ctx, old, old_spec)}".strip()
            raise


@contextmanager
def _standing_in(ctx: NodeContext, old: Entry) -> Iterator[None]:
    """Or whoever waits would get the devices between the old workload and the new."""
    entry_id = os.urandom(8).hex()
    held = tuple(grant.planned_id for grant in old.grants or ())
    entry = replace(
        old,
        id=entry_id,
        requests=tuple(replace(request, device_ids=held) for request in old.requests),
        holder=waiting_holder(entry_id),
        grants=None,
        is_placeholder=True,
    )
    with ctx.ledger.transaction() as ledger:
        lifeline = ctx.ledger.lifelines.hold(entry.holder.lifeline)
        ledger.put(entry)
    try:
        yield
    finally:
        ctx.ledger.release(entry_id)
        with suppress(OSError):  # A foreground run closes what it does not know.
            lifeline.close()


def _restore(ctx: NodeContext, old: Record, spec: JobSpec) -> str:
    try:
        again = submission_of(ctx, spec, old.backend, {}, detached=True)
        entry = replace(again.record.entry, requests=old.entry.requests)
        record = replace(again.record, entry=entry, digest=old.digest, terms=old.terms)
        again = replace(again, record=record)
        launch.submit(ctx, again, no_wait=False)
    except GpuyardError as error:
        return f"The previous {old.entry.name} did not start again: {error.cause}"
    return f"The previous {old.entry.name} was started again."
