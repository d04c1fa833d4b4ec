"""What comes between a checked workload and its start: images, and a namesake's end."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.ledger.entries import Entry
from gpuyard.model.errors import CannotStart, EngineError, GpuyardError
from gpuyard.yard import detached, stopping
from gpuyard.yard.admission import waiting_holder
from gpuyard.yard.dry_run import change_by, dry_run
from gpuyard.yard.handle import Handle
from gpuyard.yard.records import Order, Record
from gpuyard.yard.site import Site
from gpuyard.yard.submission import Submission, submission_of

if TYPE_CHECKING:
    from gpuyard.backends.engine.images import OnProgress


def fetch_images(
    site: Site, submission: Submission, *, no_wait: bool, report: "OnProgress | None" = None
) -> Submission:
    """Before booking, so that no device idles during a pull. Gives the submission to go on with."""
    if submission.record.backend == "local":
        return submission
    from gpuyard.yard.containers.fitting import fitted
    from gpuyard.yard.containers.preparing import images_here, images_to_pull, pull

    declared = images_here(submission.order)
    if names := images_to_pull(submission.order, declared):
        if no_wait:
            dry_run(site, submission, no_wait=True, replacing=bool(submission.record.digest))
        declared |= {name: pull(site, submission.order, name, report) for name in names}
    return fitted(site, submission, declared)


@contextmanager
def making_way(
    site: Site,
    submission: Submission,
    *,
    no_wait: bool,
    report: "OnProgress | None" = None,
    tell: Callable[[str], None] = lambda message: None,
) -> Iterator[Submission | None]:
    """None if this very workload is queued or running. Otherwise its namesake is removed.

    If the new one then cannot start, replaced containers are started again.
    """
    name, change = submission.record.entry.name, change_by(site, submission)
    if change == "none":
        tell(f"{name} is unchanged")
        yield None
        return
    submission = fetch_images(site, submission, no_wait=no_wait, report=report)
    files = site.files.workload(name)
    old, old_order = files.load(), None
    if old and change == "replace":
        if no_wait:
            dry_run(site, submission, no_wait=True, replacing=True)  # Refuse before stopping it.
        tell(f"{name} has changed, and is replaced")
        with suppress(GpuyardError):
            old_order = files.load_order() if old.backend != "local" else None
            # Only the ledger knows of a resize.
            old = replace(old, entry=site.ledger.read().entries.get(old.entry.id, old.entry))

    def remove_old() -> None:
        if old:
            stopping.remove(Handle(site, name), old, may_abandon=old.backend == "local")

    with _standing_in(site, old.entry) if old and old.is_live else nullcontext():
        try:
            remove_old()
            yield submission
        except KeyboardInterrupt:
            if old and old_order:
                remove_old()
                if files.load() is None:
                    tell(_restore(site, old, old_order))
            raise
        except (CannotStart, EngineError) as error:
            if old and old_order and files.load() is None:
                error.remedy = f"{error.remedy} {_restore(site, old, old_order)}".strip()
            raise


@contextmanager
def _standing_in(site: Site, old: Entry) -> Iterator[None]:
    """Or whoever waits would get the devices between the old workload and the new."""
    entry_id = os.urandom(8).hex()
    held = tuple(grant.planned_id for grant in old.grants or ())
    entry = replace(
        old,
        id=entry_id,
        requests=tuple(replace(request, device_ids=held) for request in old.requests),
        holder=waiting_holder(entry_id),
        grants=None,
        stands_in=True,
    )
    with site.ledger.transaction() as ledger:
        lifeline = site.ledger.lifelines.hold(entry.holder.lifeline)
        ledger.put(entry)
    try:
        yield
    finally:
        site.ledger.release(entry_id)
        with suppress(OSError):  # A foreground run closes what it does not know.
            lifeline.close()


def _restore(site: Site, old: Record, order: Order) -> str:
    try:
        again = submission_of(site, order, old.backend, {}, detached=True)
        entry = replace(again.record.entry, requests=old.entry.requests)
        record = replace(again.record, entry=entry, digest=old.digest, terms=old.terms)
        again = replace(again, record=record)
        detached.submit(site, again, no_wait=False)
    except GpuyardError as error:
        return f"The previous {old.entry.name} did not start again: {error.cause}"
    return f"The previous {old.entry.name} was started again."
