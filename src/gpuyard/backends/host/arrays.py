"""Arrays: one waiter in the queue, which becomes a job for each task as its turn comes."""

import math
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.backends.host import daemon, job_store, lifecycle, programs, task_files
from gpuyard.backends.host.job_store import POSTPONED, JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.records import Record, TaskPlace
from gpuyard.backends.host.task_files import BEGUN, ENDS, PENDING
from gpuyard.executors.interface import ArrayTask
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.turns import Turn
from gpuyard.model.arrays import TaskIds, parse_array
from gpuyard.model.errors import InvalidInput, NotFound
from gpuyard.model.names import split_task, task_name
from gpuyard.model.statuses import STOPPED, Observation, Reason, TaskCounts
from gpuyard.node.context import NodeContext
from gpuyard.system.sysfs import read_text

# While this many wait as jobs of their own, as for a retry, no more are made.
_MOST_REQUEUED = 256
_LOCK_WAIT_SECONDS = 5
# An odd number, so that no two tasks of one array get the same entry id.
_ID_STRIDE = 0x9E3779B97F4A7C15


class Array:
    """One of the caller's arrays, as its files have it now."""

    def __init__(self, ctx: NodeContext, record: Record) -> None:
        assert record.array
        self.ctx, self.record, self.terms = ctx, record, record.array
        self.files = JobFiles(ctx, record.entry.name)
        self.ids: TaskIds = parse_array(record.array.ids)
        self.states = task_files.states(self.files)

    @classmethod
    def of_task(cls, ctx: NodeContext, name: str) -> tuple["Array", int]:
        """Return the array that has the task of that name, and the task's position in it."""
        array_name, task_id = split_task(name) or (name, 0)
        record = JobFiles(ctx, array_name).load()
        if not (record and record.array):
            raise NotFound(
                f"you have no array named {array_name}", "`gpuyard ps --all` lists them."
            )
        if (position := (array := cls(ctx, record)).ids.position_of(task_id)) is None:
            raise NotFound(f"{array_name} has no task {task_id}", f"It has {record.array.ids}.")
        return array, position

    def counts(self, bookings: Sequence[Entry]) -> TaskCounts:
        running = sum(each.array_id == self.record.entry.id for each in bookings)
        return task_files.counted(self.states, running)

    @property
    def has_too_many_failures(self) -> bool:
        most, earlier = self.terms.max_failures, self.terms.earlier_failures
        return most is not None and self.states.count(ENDS["failed"]) - earlier >= most

    @property
    def is_halted(self) -> bool:
        """Whether no more of its tasks may begin."""
        return self.has_too_many_failures or self.files.stop_request() is not None

    def postponed_task(self) -> Record | None:
        """Return a task that waits for an obstacle to pass, which the next would meet too."""
        name = read_text(f"{self.files.path}/{POSTPONED}")
        task = JobFiles(self.ctx, name).load() if name else None
        return task if task and task.reason == "postponed" and task.may_start else None

    def began_at(self) -> float | None:
        """Return when its first task started, as far as that one tells."""
        first = JobFiles(self.ctx, self.name_at(self.terms.first_position)).load()
        is_of_this_run = first and (first.started_at or 0) >= self.record.entry.arrived_at
        return first.started_at if first and is_of_this_run else None

    def may_begin(self, position: int) -> bool:
        return self.states[position : position + 1] == PENDING and not self.record.ended

    def name_at(self, position: int) -> str:
        return task_name(self.files.name, self.ids.id_at(position))

    def record_at(self, position: int) -> Record:
        """Return the record that a task has when it becomes a job."""
        array, task_id = self.record.entry, self.ids.id_at(position)
        entry = replace(
            array,
            id=f"{(int(array.id, 16) + (task_id + 1) * _ID_STRIDE) % 2**64:016x}",
            name=task_name(array.name, task_id),
            array_id=array.id,
            tasks_left=None,
            tasks=None,
            # Tasks that wait as jobs keep their order, and go before those that have yet to begin.
            arrived_at=array.arrived_at
            - math.ulp(array.arrived_at) * (len(self.states) - position),
            retries_at=0,
            turn=Turn(),
        )
        return replace(
            self.record,
            entry=entry,
            task=TaskPlace(id=task_id, position=position, round=self.record.attempt),
            state="queued",
            reason="",
            message="",
            exit_code=None,
            attempt=1,
            is_repeat=False,
            failures=0,
            ended_at=None,
            array=None,
            has_hook=False,
            digest="",
            remove_when_ended=False,
        )

    def shown_at(self, position: int) -> Record:
        """Return a task's record, or for one that is no job the record that stands for it."""
        stored = JobFiles(self.ctx, self.name_at(position)).load()
        is_pending = self.may_begin(position)
        if stored and not (is_pending and _is_of_earlier_round(stored, self.record)):
            return stored
        record = self.record_at(position)
        if is_pending or not self.record.ended:
            return record
        why = f"it never started: {self.record.message}"
        ended_at, reason = self.record.ended_at, self.record.reason
        return replace(record, state="stopped", reason=reason, message=why, ended_at=ended_at)

    def make_job(self, position: int) -> LockedJob | None:
        """Make a pending task a queued job, and return it locked. None if another process has."""
        record = self.record_at(position)
        files = JobFiles(self.ctx, record.entry.name)
        try:
            if files.make():
                old = files.load()
                if old is None or _is_of_earlier_round(old, self.record):
                    job = lifecycle.create_task(self.ctx, files, record, old)
                    task_files.set_state(self.files, position, BEGUN)
                    return job
                task_files.set_state(self.files, position, ENDS.get(old.state, BEGUN))
        except BaseException:
            files.unlock()
            raise
        files.unlock()
        return None

    def made_positions(self) -> list[int]:
        """List the positions of the tasks that have ever become jobs, in order."""
        found = map(self.ids.position_of, self.files.task_ids())
        return sorted(position for position in found if position is not None)

    def active_tasks(self) -> list[str]:
        """List the names of its tasks that are jobs, and have not ended."""
        prefix = f"{self.files.name}["
        return [name for name in job_store.names(self.ctx, active=True) if name.startswith(prefix)]

    def mend_states(self) -> None:
        """Set each byte that says "begun" from its task's record. A power cut can part the two."""
        for position in task_files.positions(self.states, BEGUN):
            with (files := JobFiles(self.ctx, self.name_at(position))).locked() as is_ours:
                record = files.load()
                if record is None and (is_ours or not files.exists()):
                    task_files.set_state(self.files, position, PENDING)
                elif is_ours and record and record.ended:
                    lifecycle.retire(self.ctx, files, record)
                elif is_ours:
                    files.mark_active()


def _is_of_earlier_round(task: Record, array: Record) -> bool:
    return bool(task.ended and task.task and task.task.round < array.attempt)


class Expansion:
    """An array in one scheduling pass: its counts, and the tasks that are next."""

    def __init__(self, array: Array, entry: Entry, bookings: Sequence[Entry]) -> None:
        self.array = array
        booked = {each.name for each in bookings if each.array_id == entry.id}
        self._counts = task_files.counted(array.states, len(booked))
        begun = array.states.count(BEGUN)
        pending = len(array.states) - self._counts.ended - begun
        # A task is booked a moment before it is a job.
        self._booked = {array.ids.position_of((split_task(x) or ("", -1))[1]) for x in booked}
        unmade = sum(x is not None and array.states[x : x + 1] == PENDING for x in self._booked)
        is_halted = array.is_halted
        is_backed_up = begun + unmade - len(booked) >= _MOST_REQUEUED
        self._left = 0 if is_halted or is_backed_up or array.postponed_task() else pending - unmade
        self.is_done = not (begun or booked) and (is_halted or not pending)
        self._taken = 0
        self._next = task_files.positions(array.states, PENDING)

    def counted_in(self, entry: Entry) -> Entry:
        """Return the array's entry with these counts, and with the tasks taken since last time."""
        turn = entry.turn
        while self._taken:
            turn, self._taken = turn.after_task(), self._taken - 1
        return replace(entry, tasks_left=self._left, tasks=self._counts, turn=turn)

    def take(self) -> Entry | None:
        """Return the next task's entry, and count it as running."""
        position = next((at for at in self._next if at not in self._booked), None)
        if position is None or self._left <= 0:
            return None
        counts, self._left = self._counts, self._left - 1
        self._taken += 1
        self._counts = replace(counts, queued=counts.queued - 1, running=counts.running + 1)
        return self.array.record_at(position).entry


def array_of(ctx: NodeContext, entry: Entry) -> Array | None:
    """Return the unended array that an entry stands for. Any member can write an entry."""
    with suppress(InvalidInput):
        record = JobFiles(ctx, entry.name).load_of(entry.id)
        return Array(ctx, record) if record and record.array and not record.ended else None
    return None


def take_back(ctx: NodeContext, files: JobFiles) -> None:
    """Make a locked task pending again that has no record, as after a start on a full disk."""
    with suppress(NotFound):
        array, position = Array.of_task(ctx, files.name)
        if array.states[position : position + 1] == BEGUN:
            task_files.set_state(array.files, position, PENDING)
    lifecycle.remove(ctx, files, None, keeps_logs=True)
    daemon.see_to_ends(ctx, is_task=True)


def finish_if_done(ctx: NodeContext, name: str) -> None:
    """End an array of which no task runs, waits or may still begin."""
    with (files := JobFiles(ctx, name)).locked(_LOCK_WAIT_SECONDS) as is_ours:
        record = files.load() if is_ours else None
        if record is None or record.ended:
            return
        array = Array(ctx, record)
        if BEGUN in array.states or array.active_tasks():
            return
        if array.is_halted or PENDING not in array.states:
            record = replace(record, script_has_changed=programs.has_changed(record.script))
            lifecycle.finish(LockedJob(ctx, files, record), _end_of(array))


def _end_of(array: Array) -> Observation:
    counts = array.counts(())
    facts = [f"{counts.failed:,} of {counts.total:,} tasks failed"] * bool(counts.failed)
    facts += [f"{counts.stopped:,} were stopped"] * bool(counts.stopped)
    facts += [f"{counts.queued:,} never started"] * bool(counts.queued)
    if counts.succeeded == counts.total:
        return Observation("succeeded", "", 0)
    if counts.failed and array.files.stop_request() is None:
        reason: Reason = "max_failures" if counts.queued else "error"
        return Observation("failed", "; ".join(facts), 1, reason)
    return replace(STOPPED, exit_code=1)


def task_of(ctx: NodeContext, record: Record) -> ArrayTask | None:
    """Return the id and the text of a job that is a task."""
    if not (record.task and (named := split_task(record.entry.name))):
        return None
    files = JobFiles(ctx, named[0])
    text = task_files.text_at(files, record.task.position) if record.has_texts else str(named[1])
    return ArrayTask(record.task.id, text)
