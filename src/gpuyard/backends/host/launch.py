"""Workloads that run in the background."""

from contextlib import ExitStack, suppress

from msgspec.structs import replace

from gpuyard.backends.host import daemon
from gpuyard.backends.host.job_store import Charge, WorkloadFiles
from gpuyard.backends.host.keeper import Keeper
from gpuyard.backends.host.records import JobSpec, Record
from gpuyard.backends.host.scheduler import Booking, schedule_pass, with_partitions
from gpuyard.backends.host.submission import Submission, plan_for
from gpuyard.executors.process.plan import LocalPlan
from gpuyard.model.errors import GpuyardError, StateHindered
from gpuyard.node import partitions
from gpuyard.node.context import NodeContext
from gpuyard.placement.refusal import Refusal
from gpuyard.yard.postponing import postpone


def submit(ctx: NodeContext, submission: Submission, *, no_wait: bool) -> Refusal | None:
    """Start it now, or leave it to the supervisor and say why."""
    record = submission.record
    files = ctx.files.workload(record.entry.name)
    files.create(record, submission.spec)
    with ExitStack() as held:
        held.callback(files.unlock)

        def before_waiting(refusal: Refusal) -> None:
            if no_wait:
                raise refusal.error()
            # Stand in for the supervisor until it runs, or later arrivals would go first.
            held.callback(ctx.ledger.lifelines.hold(ctx.supervisor_lifeline).close)

        try:
            turn = schedule_pass(
                ctx, submission.inventory, own=record.entry, before_waiting=before_waiting
            )
        except BaseException:
            files.remove()
            raise
        if turn.bookings:
            start(ctx, files, record, submission.spec, turn.bookings[0], was_queued=False)
            if record.entry.time_limit_seconds:
                files.unlock()
                with suppress(GpuyardError):  # It runs, and its keeper has the limit too.
                    daemon.ensure_supervisor(ctx)
            return None
        files.unlock()
        daemon.ensure_supervisor(ctx)
        return turn.refused[record.entry.id]


def start(
    ctx: NodeContext,
    files: WorkloadFiles,
    record: Record,
    spec: JobSpec,
    booking: Booking,
    *,
    was_queued: bool,
) -> None:
    """Hand a booked workload, with its lock and lifeline, to a new keeper."""
    try:
        booking = with_partitions(ctx, booking)
        charge = Charge(files, replace(record, entry=booking.entry, message=""), booking.lifeline)
        if record.backend == "local":
            start_keeper(ctx, charge, plan_for(ctx, charge.record, spec, booking.inventory))
        else:
            from gpuyard.yard.containers.starting import start_now, start_queued

            (start_queued if was_queued else start_now)(ctx, charge, spec, booking.inventory)
    except GpuyardError as error:
        stored = files.load() if was_queued and isinstance(error, StateHindered) else None
        if stored and stored.state == "queued":
            postpone(ctx, files, stored, error.cause)
            return
        fail(ctx, files, error)
        partitions.sweep(ctx)
        raise
    finally:
        booking.lifeline.close()


def fail(ctx: NodeContext, files: WorkloadFiles, error: GpuyardError) -> None:
    """End a workload that never started, unless its keeper has already said so."""
    record = files.load()
    if record and record.state == "queued":
        ctx.ledger.release(
            record.entry.id, lambda: files.finish(record, "failed", 125, error.cause)
        )


def start_keeper(ctx: NodeContext, charge: Charge, plan: LocalPlan | None) -> None:
    """With no plan, the keeper adopts a workload that is already running."""
    if not ctx.may_fork:
        daemon.spawn(ctx, "keeper", charge.fds, (charge.record, plan))
        return

    def keep(ready: daemon.Ready) -> None:
        keeper = Keeper(ctx, charge)
        if plan is None:
            keeper.take_over(as_client=False)
        else:
            keeper.launch(charge.files.load_spec(), plan)
        ready()
        keeper.watch()

    daemon.fork_keeper(ctx, charge, keep)
