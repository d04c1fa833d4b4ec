"""Bringing the owner's files back in line with what runs, after any crash."""

from contextlib import suppress

from gpuyard.backends.host import daemon, garbage, job_store, lifecycle, records, revive
from gpuyard.backends.host.job_store import WATCHED, JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.pruning import prune
from gpuyard.backends.host.scheduler import release_orphans
from gpuyard.ledger.ledger import View
from gpuyard.model.errors import GpuyardError, StateError
from gpuyard.model.statuses import Observation
from gpuyard.node import partitions, shares
from gpuyard.node.context import NodeContext
from gpuyard.node.user_folder import NEWS
from gpuyard.system.sysfs import list_names

ENDED_WHILE_WAITING = Observation(
    "stopped", "its `gpuyard run` ended before its turn came", reason="client_killed"
)


def reconcile(ctx: NodeContext) -> View:
    """Do what every command does first, and return the ledger as it then is."""
    view = ctx.ledger.read()
    if settle_all(ctx, view) | hear_news(ctx):
        view = ctx.ledger.read()
    if release_orphans(ctx, view):
        view = ctx.ledger.read()
    prune(ctx)
    garbage.collect(ctx)
    shares.sweep(ctx, lambda: _unended_ids(ctx))
    partitions.sweep(ctx)
    with suppress(GpuyardError):
        revive.revive_supervisor(ctx, view)
    daemon.see_to_ends(ctx)
    return view


def hear_news(ctx: NodeContext) -> bool:
    """Tell dependants of the ends that they wait for. True if there was any."""
    if not list_names(f"{ctx.user_folder.path}/{NEWS}"):
        return False
    from gpuyard.backends.host import dependencies

    dependencies.hear_all(ctx)
    return True


def _unended_ids(ctx: NodeContext) -> set[str]:
    ids = set()
    for name in job_store.names(ctx, active=True):
        with suppress(StateError):
            if (record := JobFiles(ctx, name).load()) and not record.ended:
                ids.add(record.entry.id)
    return ids


def settle_all(ctx: NodeContext, view: View) -> bool:
    """See to each job that nobody answers for. True if there was any."""
    found = False
    unwatched: list[JobFiles] = []
    waiting = ctx.ledger.waiting_names(ctx.uid).difference(entry.name for entry in view.dead)
    for name in set(job_store.names(ctx, active=True)) - waiting:
        # One job's damaged files must not keep the owner from the others.
        with suppress(GpuyardError):
            found |= _settle(ctx, JobFiles(ctx, name), unwatched)
    _hand_to_keeper(ctx, unwatched)
    return found


def settle(ctx: NodeContext, files: JobFiles) -> None:
    unwatched: list[JobFiles] = []
    _settle(ctx, files, unwatched)
    _hand_to_keeper(ctx, unwatched)


def _hand_to_keeper(ctx: NodeContext, unwatched: list[JobFiles]) -> None:
    """Return once their records say what they do."""
    with suppress(GpuyardError):
        if unwatched:
            daemon.ensure(ctx, "keeper")
        for files in unwatched:
            if not files.wait_until_watched():
                break


def _settle(ctx: NodeContext, files: JobFiles, unwatched: list[JobFiles]) -> bool:
    with files.locked() as is_unattended:
        if not is_unattended:
            return False
        record = files.load()
        if record is None and files.is_task:
            from gpuyard.backends.host import arrays

            arrays.take_back(ctx, files)
        elif record is None:
            lifecycle.remove(ctx, files, None)
        elif record.ended:
            lifecycle.retire(ctx, files, record)
        elif record.is_live:
            return _settle_live(LockedJob(ctx, files, record), unwatched)
        elif record.detached:
            # The booking of a start that was cut short goes with its holder. An engine would
            # keep it, though none of its containers has begun.
            with ctx.ledger.transaction() as ledger:
                if (stored := ledger.get(record.entry.id)) and not ledger.is_orphan(stored):
                    return False
            files.mark_queued()
            from gpuyard.backends.host import dependencies

            dependencies.enqueue(LockedJob(ctx, files, record))
        else:
            files.discard_leftovers(unsure=True)
            lifecycle.finish(LockedJob(ctx, files, record), ENDED_WHILE_WAITING)
    return True


def _settle_live(job: LockedJob, unwatched: list[JobFiles]) -> bool:
    from gpuyard.backends.host import keeper

    ctx, entry = job.ctx, job.record.entry
    if not keeper.can_be_kept(job.record):
        return False
    # A job that has just started is about to be taken by the keeper, and its record is fresh.
    if not job.files.has(WATCHED) and ctx.ledger.lifelines.is_held(ctx.helper_lifeline("keeper")):
        job.files.mark_started()
        job.files.unlock()
        daemon.ensure(ctx, "keeper")
        return False
    if ctx.executor(entry.backend).alive(entry.id, records.handle_of(entry)) is False:
        try:
            task = keeper.recovered(job)
            has_ended = keeper.Keeper(job, task).finish_if_ended()
            task.close()
        finally:
            job.lifeline.close()
        if has_ended:
            return True
    job.files.drop(WATCHED)
    job.files.mark_started()
    unwatched.append(job.files)
    return True
