"""The backend that queues and runs workloads on this host."""

import os
import sys
from collections.abc import Callable
from functools import partial

from gpuyard.backends.host import daemon, launch, lifecycle, records, submission
from gpuyard.backends.host.job_store import HOOK, HOOK_DUE, JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.reconcile import ENDED_WHILE_WAITING
from gpuyard.backends.host.records import Changes
from gpuyard.backends.host.scheduler import Queued, schedule_pass
from gpuyard.backends.host.submission import Prepared
from gpuyard.backends.host.waiting import check_may_wait, wait_for_booking
from gpuyard.backends.interface import (
    Backend,
    Change,
    Place,
    Plan,
    Report,
    RunOptions,
    Submission,
    WorkloadHandle,
)
from gpuyard.ledger.ledger import Transaction
from gpuyard.ledger.lifelines import Lifeline
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.statuses import Status
from gpuyard.model.text import to_json
from gpuyard.model.units import MIB, format_bytes
from gpuyard.model.workloads import Workload, changed_fields
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.placement.refusal import Refusal
from gpuyard.system.failures import state_errors

_MOST_STDIN_BYTES = 64 * MIB


class HostBackend(Backend):
    def __init__(self, ctx: NodeContext) -> None:
        self._ctx = ctx

    def plan(self, workload: Workload, options: RunOptions) -> Submission:
        for field in changed_fields(options.placement):
            raise InvalidField(field, "is for a cluster", "Add --on kubernetes, or leave it out.")
        ctx = self._ctx
        prepared = submission.prepare(ctx, workload, options)
        if ctx.settings.runner_images and any(
            "runner:" in x.image for x in prepared.record.containers
        ):
            from gpuyard.backends.host.runner_images import resolved

            prepared = resolved(ctx, prepared)
        if options.is_applied:
            prepared = submission.with_digest(ctx, prepared)
        return _HostSubmission(ctx, prepared, options)

    def statuses(self, *, include_ended: bool) -> list[Status]:
        from gpuyard.backends.host.status import list_statuses

        return list_statuses(self._ctx, include_ended=include_ended)

    def find(self, name: str) -> WorkloadHandle | None:
        """Return anyone's workload or lease of that name. Pods on this node are the cluster's."""
        ctx, key = self._ctx, self._ctx.key_of(name)
        is_own = JobFiles(ctx, key).origin.exists()
        if is_own or any(not entry.holder.pods_folder for entry in ctx.ledger.named(key)):
            return self.handle(name)
        return None

    def handle(self, name: str) -> WorkloadHandle:
        """Return a handle that says why there is no such workload, if there is none."""
        from gpuyard.backends.host.handle import HostHandle

        return HostHandle(self._ctx, self._ctx.key_of(name))


class _HostSubmission(Submission):
    def __init__(self, ctx: NodeContext, prepared: Prepared, options: RunOptions) -> None:
        self._ctx, self._prepared, self._options = ctx, prepared, options
        self.name = prepared.record.entry.name

    def handle(self) -> WorkloadHandle:
        from gpuyard.backends.host.handle import HostHandle

        return HostHandle(self._ctx, self.name)

    def change(self) -> Change:
        return submission.change_by(self._ctx, self._prepared)

    def preview(self) -> Plan:
        from gpuyard.backends.host.dry_run import dry_run

        prepared = self._with_images(None)
        return dry_run(self._ctx, prepared, no_wait=self._options.no_wait)

    def _refuse_if_it_must_wait(self) -> None:
        if self._options.no_wait:
            from gpuyard.backends.host.dry_run import dry_run

            dry_run(self._ctx, self._prepared, no_wait=True)

    def _with_images(self, report: Report | None) -> Prepared:
        """Keep each container to the cards that suit its image. With `report`, pull it first."""
        ctx, prepared = self._ctx, self._prepared
        executor, pull = ctx.executor(prepared.record.backend), report.pulling if report else None
        if declared := executor.image_env(prepared.spec, pull, self._refuse_if_it_must_wait):
            from gpuyard.backends.host.images import fitted

            return fitted(ctx, prepared, declared)
        return prepared

    def _update(self) -> None:
        from gpuyard.backends.host import changes

        files, new = JobFiles(self._ctx, self.name), self._prepared.record.entry
        if old := files.load():
            terms = Changes(priority=new.priority, time_limit_seconds=new.time_limit_seconds)
            changes.apply(self._ctx, files, old, terms)

    def start(self, change: Change, report: Report) -> int | None:
        ctx, no_wait = self._ctx, self._options.no_wait
        if change == "none":
            return None
        if change == "update":
            self._update()
            return None
        # Before booking, so that no device idles during a pull.
        prepared = self._with_images(report)
        if ctx.settings.simulate:
            report.note(
                f"simulated host {os.path.basename(ctx.settings.simulate)}; no real GPU is used"
            )
        report.images(prepared.images)
        if not self._options.is_applied:
            return _start(ctx, prepared, report, no_wait=no_wait)
        from gpuyard.backends.host.replace import making_way

        # Before the namesake is removed, even one that has ended.
        if JobFiles(ctx, self.name).exists():
            self._refuse_if_it_must_wait()
        if change == "replace":
            report.replacing(self.name)

        def start_again(old: Prepared) -> None:
            _start(ctx, old, Report(), no_wait=False)

        with making_way(ctx, self.name, start_again, report):
            return _start(ctx, prepared, report, no_wait=no_wait)


def _start(ctx: NodeContext, prepared: Prepared, report: Report, *, no_wait: bool) -> int | None:
    stdin = _read_stdin() if prepared.spec.stores_stdin else None
    job = lifecycle.create(ctx, prepared.record, partial(_store_inputs, ctx, prepared, stdin))

    def on_queued(queued: Queued) -> None:
        name, expected = job.files.name, queued.expected
        if refusal := queued.refusal:
            place = Place(expected.position, expected.starts_at, expected.start_is_firm)
            wanted = "room" if refusal.request.count == 0 else refusal.request.describe()
            report.waiting(name, wanted, refusal.describe(), place)
        elif job.record.needs:
            report.note(f"{name} waits: {records.awaited(job.record)}")

    try:
        if not job.record.detached:
            return _run_in_foreground(job, prepared, report, on_queued, no_wait=no_wait)
        if queued := _submit(job, prepared, report, no_wait=no_wait):
            on_queued(queued)
        elif job.record.ended:
            report.note(f"{job.files.name} has ended: {job.record.message}")
        for note in shares.unexpected_notes(job.record.entry.grants or ()):
            report.note(f"its share is booked but not enforced: {note}")
        return None
    finally:
        job.let_go()


def _store_inputs(
    ctx: NodeContext, prepared: Prepared, stdin: bytes | None, files: JobFiles
) -> None:
    record, spec = prepared.record, prepared.spec
    if not record.detached:
        spec = ctx.executor(record.backend).detached(spec)
    files.store_inputs(spec, stdin=stdin, sync=record.detached)
    if prepared.hook:
        with state_errors(files.shown_path):
            files.write(HOOK, to_json(prepared.hook), sync=True)
            files.write(HOOK_DUE, b"")
    if record.entry.tasks_left:
        from gpuyard.backends.host import task_files

        task_files.create(files, record.entry.tasks_left, prepared.texts)


def _read_stdin() -> bytes:
    data = sys.stdin.buffer.read(_MOST_STDIN_BYTES + 1)
    if len(data) > _MOST_STDIN_BYTES:
        problem = f"stdin has more than the {format_bytes(_MOST_STDIN_BYTES)} that can be stored"
        raise InvalidField("interactive", problem, "Have the job read a file.")
    return data


def _submit(job: LockedJob, prepared: Prepared, report: Report, *, no_wait: bool) -> Queued | None:
    """Start a detached job now, or leave it to the supervisor and return why it waits."""
    ctx = job.ctx
    taken: list[Lifeline] = []

    def before_waiting(ledger: Transaction, refusal: Refusal | None) -> None:
        check_may_wait(ctx, ledger, refusal, no_wait=no_wait)
        # Taken in the same transaction, or later arrivals would go first until it runs.
        taken.extend(filter(None, [daemon.take(ctx, "supervisor")]))

    try:
        if job.record.needs:
            from gpuyard.backends.host import dependencies

            dependencies.subscribe(job)
            if job.record.ended:
                return None
        result = schedule_pass(
            ctx, prepared.inventory, own=job.record.entry, before_waiting=before_waiting
        )
    except BaseException:
        for lifeline in taken:
            lifeline.close()
        lifecycle.cancel(job)
        raise
    for booking in result.bookings:
        job.record, job.lifeline = records.booked(job.record, booking.entry), booking.lifeline
        launch.start_detached(job, prepared.spec, booking.inventory, was_queued=False)
        launch.hand_over(job)
        return None
    job.files.unlock()
    try:
        if taken:
            daemon.start(ctx, "supervisor", taken[0])
        else:
            daemon.ensure(ctx, "supervisor")
    except GpuyardError as error:  # It is in the queue, so to fail now would have it run twice.
        report.warning(f"{job.files.name} waits for your next gpuyard command: {error.cause}")
    return result.queued


def _run_in_foreground(
    job: LockedJob,
    prepared: Prepared,
    report: Report,
    on_queued: Callable[[Queued], None],
    *,
    no_wait: bool,
) -> int:
    from gpuyard.backends.host.foreground import HostForeground

    ctx, spec = job.ctx, prepared.spec
    try:
        booking = wait_for_booking(
            ctx,
            job.record.entry,
            prepared.inventory,
            no_wait=no_wait,
            on_queued=on_queued,
            tell=report.note,
        )
    except KeyboardInterrupt:
        lifecycle.finish(job, ENDED_WHILE_WAITING)
        raise
    except BaseException:
        lifecycle.cancel(job)
        raise
    job.record = records.booked(job.files.with_changes(job.record), booking.entry)
    job.lifeline = booking.lifeline
    plan = launch.prepared(job, spec, booking.inventory, was_queued=False)
    foreground = HostForeground(job, spec, report.note)
    wait_status = ctx.executor(job.record.backend).attach(plan, foreground)
    if job.record.remove_when_ended:
        job.let_go()
        foreground.remove()
    return wait_status
