"""`rerun`: a job that has ended goes back to the queue, as it was submitted."""

from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from gpuyard.backends.host import arrays, daemon, dependencies, lifecycle, task_files
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.records import Changes, Need, Record
from gpuyard.backends.host.submission import (
    allowed_time_limit,
    check_can_fit,
    check_overbooking,
    check_priority,
)
from gpuyard.backends.host.task_files import ENDS, PENDING
from gpuyard.backends.host.waiting import check_may_wait
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.node.context import NodeContext

_LOCK_WAIT_SECONDS = 5


def rerun(ctx: NodeContext, name: str, *, only_failed: bool) -> int:
    """Queue a job again, or tasks of an array. Return how many jobs or tasks will run."""
    position = None
    if JobFiles(ctx, name).is_task:
        array, position = arrays.Array.of_task(ctx, name)
        name = array.files.name
    with (files := JobFiles(ctx, name)).locked(_LOCK_WAIT_SECONDS) as is_ours:
        record = files.load()
        if record and record.is_live:
            raise GpuyardError(f"{name} is {record.state}", "Wait for it, or stop it first.")
        if record is None or not is_ours:
            raise GpuyardError(f"{name} is in use", "Try again.")
        if not files.has_spec():
            cause = f"{name} has no stored command: it is a lease, or from an earlier release"
            raise GpuyardError(cause, "Submit it again.")
        if not record.ended and not (record.array and (only_failed or position is not None)):
            raise GpuyardError(f"{name} has not ended", "Wait for it, or stop it first.")
        if only_failed and record.state == "succeeded":
            return 0
        needs = record.needs
        if record.ended:
            with ctx.ledger.transaction() as ledger:
                check_may_wait(ctx, ledger, None, no_wait=False)
            needs = _needs_again(ctx, files, record)
            dependencies.check_can_be_met(ctx, name, needs)
            record = _under_todays_rules(ctx, files, record)
        count = 1
        if record.array:
            count = _reset_tasks(arrays.Array(ctx, record), position, only_failed=only_failed)
            if not count:
                return 0
            states, terms = task_files.states(files), record.array
            failures = states.count(ENDS["failed"])
            if record.ended:
                terms = replace(
                    terms, earlier_failures=failures, first_position=states.index(PENDING)
                )
            else:
                terms = replace(terms, earlier_failures=min(failures, terms.earlier_failures))
            record = replace(record, array=terms)
        lifecycle.reopen(job := LockedJob(ctx, files, record), needs)
        if record.ended:
            dependencies.enqueue(job)
        elif needs:
            dependencies.subscribe(job)
    daemon.ensure(ctx, "supervisor")
    return count


def _under_todays_rules(ctx: NodeContext, files: JobFiles, record: Record) -> Record:
    """Check it as a new submission is checked, and give it the time limit that one would get."""
    entry, changes = record.entry, files.load_changes() or Changes()
    asked = files.load_spec().workload.time_limit
    if (updated := changes.time_limit_seconds) is not UNSET:
        asked = "none" if updated is None else f"{updated:f}s"
    try:
        check_priority(ctx, entry.priority)
        limit_seconds = allowed_time_limit(ctx, asked, entry.requests)
    except InvalidField as error:
        cause = f"the {error.field.replace('_', ' ')} of {files.name} {error.problem}"
        raise GpuyardError(cause, "Lower it first, with `gpuyard update`.") from None
    check_overbooking(ctx, entry.requests)
    check_can_fit(ctx, ctx.inventory(), entry.requests, preemptible=entry.preemptible)
    return replace(record, entry=replace(entry, time_limit_seconds=limit_seconds))


def _needs_again(ctx: NodeContext, files: JobFiles, record: Record) -> tuple[Need, ...]:
    """Return what it is to wait for this time. What it has seen succeed may have been removed."""
    workload, still_needed = files.load_spec().workload, {need.name for need in record.needs}

    def kept(texts: Sequence[str]) -> list[str]:
        return [x for x in texts if x in still_needed or dependencies.is_known(ctx, x, files.name)]

    waits = replace(workload, after=kept(workload.after), after_any=kept(workload.after_any))
    return dependencies.resolve(ctx, waits, files.name)


def _reset_tasks(array: arrays.Array, position: int | None, *, only_failed: bool) -> int:
    """Make ended tasks pending again. With `only_failed`, all but those that succeeded."""
    states = [byte for state, byte in ENDS.items() if not (only_failed and state == "succeeded")]
    if position is None:
        return task_files.change_states(array.files, states, PENDING)
    state = array.states[position : position + 1]
    if state not in ENDS.values():
        raise GpuyardError(f"{array.name_at(position)} has not ended", "Wait for it, or stop it.")
    if state in states:
        task_files.set_state(array.files, position, PENDING)
    return int(state in states)
