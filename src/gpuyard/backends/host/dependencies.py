"""`after` and `after_any`: jobs that wait for others to end, and keep no device meanwhile."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from graphlib import CycleError, TopologicalSorter

from gpuyard.backends.host import arrays, job_store, lifecycle, news
from gpuyard.backends.host.job_store import JobFiles
from gpuyard.backends.host.lifecycle import LockedJob
from gpuyard.backends.host.news import News
from gpuyard.backends.host.records import Need, Record
from gpuyard.model import names
from gpuyard.model.errors import GpuyardError, InvalidField, NotFound, StateError, quote, suggest
from gpuyard.model.statuses import Observation
from gpuyard.model.workloads import Workload
from gpuyard.node.context import NodeContext
from gpuyard.system.failures import state_errors

MOST_NEEDS = 1000
_LOCK_WAIT_SECONDS = 5
_PAST_TENSE = {"failed": "failed", "stopped": "was stopped", news.REMOVED: "was removed"}


def resolve(ctx: NodeContext, workload: Workload, own_name: str) -> tuple[Need, ...]:
    """Return the jobs that a workload names, or refuse it. This changes nothing."""
    namespace, needs = names.split(own_name)[0], {}
    for field in ("after_any", "after"):  # The stricter wins, for a job that both name.
        for text in getattr(workload, field):
            try:
                found = list(_named_by(ctx, text, namespace, own_name))
            except NotFound as error:
                raise InvalidField(field, error.cause, error.remedy) from None
            except InvalidField as error:
                raise InvalidField(field, error.problem, error.remedy) from None
            for entry in (record.entry for record in found):
                needs[entry.id] = Need(entry.name, entry.id, any_end=field == "after_any")
            if len(needs) > MOST_NEEDS:
                problem = f"names more than {MOST_NEEDS:,} workloads"
                raise InvalidField(field, problem, "Make them one array.")
            if cycle := _way_back(ctx, found, own_name):
                problem = f"would make a cycle: {' after '.join([own_name, *cycle])}"
                raise InvalidField(field, problem, "Leave one of them out.")
    return tuple(needs.values())


def is_known(ctx: NodeContext, text: str, own_name: str) -> bool:
    """Whether a name or a label still stands for any workload."""
    with suppress(NotFound):
        return any(_named_by(ctx, text, names.split(own_name)[0], own_name))
    return False


def check_can_be_met(ctx: NodeContext, own_name: str, needs: Sequence[Need]) -> None:
    """Refuse to rerun a job that would only fail again, for what it needs."""
    for need in (each for each in needs if not each.any_end):
        if (record := JobFiles(ctx, need.name).load_of(need.id)) and record.state in _PAST_TENSE:
            raise GpuyardError(
                f"{own_name} needs {need.name}, which {_PAST_TENSE[record.state]}",
                f"Rerun both: gpuyard rerun --failed {shlex.join([need.name, own_name])}",
            )


def in_order(ctx: NodeContext, keys: Sequence[str]) -> list[str]:
    """Sort jobs and tasks so that each comes after those that it was submitted to wait for."""
    whole = {key: JobFiles(ctx, key).origin for key in keys}
    earlier: dict[str, set[str]] = {files.name: set() for files in whole.values()}
    for name, found in earlier.items():
        with suppress(GpuyardError):
            workload = JobFiles(ctx, name).load_spec().workload
            for text in (*workload.after, *workload.after_any):
                with suppress(NotFound):
                    for record in _named_by(ctx, text, names.split(name)[0], name):
                        found.add(JobFiles(ctx, record.entry.name).origin.name)
    try:
        places = {name: at for at, name in enumerate(TopologicalSorter(earlier).static_order())}
    except CycleError:  # A label may have come to stand for later jobs too.
        return list(keys)
    return sorted(keys, key=lambda key: places[whole[key].name])


def _named_by(ctx: NodeContext, text: str, namespace: str, own_name: str) -> Iterator[Record]:
    if "=" in text:
        known = job_store.names(ctx, active=False)
        selector, has_any = names.parse_selector([text]), False
        for name in (x for x in known if names.split(x)[0] == namespace and x != own_name):
            with suppress(StateError):
                if (record := JobFiles(ctx, name).load()) and names.matches(
                    record.labels, selector
                ):
                    has_any = True
                    yield record
        if not has_any:
            raise NotFound(f"no workload of yours has {quote(text)}", "Submit those first.")
        return
    if "," in text or ":" in text:
        raise InvalidField("after", f"{quote(text)} is not one name", "Repeat it for each name.")
    key = names.qualify(text, namespace)
    if key == own_name or (names.split_task(key) or (key,))[0] == own_name:
        raise InvalidField("after", f"{own_name} would wait for itself", "Name another.")
    if names.split_task(key):
        array, position = arrays.Array.of_task(ctx, key)
        yield array.shown_at(position)
    elif record := JobFiles(ctx, key).load():
        yield record
    else:
        close = suggest(key, job_store.names(ctx, active=False))
        remedy = close if close.startswith("Did") else "Submit it first, without --rm."
        raise NotFound(f"you have no workload named {key}", remedy)


def _way_back(ctx: NodeContext, starts: Sequence[Record], own_name: str) -> list[str]:
    """Return a chain of waiting jobs that leads to `own_name`, which is being replaced or rerun."""
    if not JobFiles(ctx, own_name).exists():
        return []
    came_from = {record.entry.name: "" for record in starts}
    for record in (frontier := list(starts)):
        for need in () if record.ended else record.needs:
            if need.name == own_name:
                chain = [own_name, record.entry.name]
                while came_from[chain[-1]]:
                    chain.append(came_from[chain[-1]])
                return chain[::-1]
            if need.name not in came_from and (found := JobFiles(ctx, need.name).load_of(need.id)):
                came_from[need.name] = record.entry.name
                frontier.append(found)
    return []


def enqueue(job: LockedJob) -> None:
    """Put a job in the queue, once it is sure to hear of what it waits for.

    In this order, since `reconcile` mends only a job that the ledger lacks.
    """
    if job.record.needs:
        lifecycle.store_if_new(job)
        subscribe(job)
    if not job.record.ended:
        lifecycle.enqueue(job)


def subscribe(job: LockedJob) -> None:
    """Have a stored job hear of each end that it waits for, and take in those that have come."""
    ctx, name = job.ctx, job.files.name
    with state_errors(job.files.shown_path):
        for need in job.record.needs:
            files = JobFiles(ctx, need.name)
            with suppress(NotFound):
                if files.is_task:
                    queue_alone(ctx, need.name)
            news.subscribe(files, need.id, name)
            record = files.load_of(need.id) or _never_begun(ctx, need)
            if record is None or record.ended:
                news.send(ctx, News(name, need.id, record.state if record else news.REMOVED))
    # A task waits for what its array does, of which some may have gone since the array was told.
    told = (each for each in news.unheard(ctx) if each.dependant in (name, job.files.origin.name))
    _take_in(job, [each._replace(dependant=name) for each in told])


def _never_begun(ctx: NodeContext, need: Need) -> Record | None:
    """Return what stands for a task whose array has ended without it."""
    with suppress(NotFound):
        if names.split_task(need.name):
            array, position = arrays.Array.of_task(ctx, need.name)
            record = array.shown_at(position)
            return record if record.entry.id == need.id and record.ended else None
    return None


def queue_alone(ctx: NodeContext, name: str) -> None:
    """Make a pending task a job of its own in the queue, so that a command can act on it alone."""
    array, position = arrays.Array.of_task(ctx, name)
    if not array.may_begin(position):
        return
    # While it is locked, what the array waits for stays as it is.
    with array.files.locked(_LOCK_WAIT_SECONDS) if array.record.needs else nullcontext():
        array, position = arrays.Array.of_task(ctx, name)
        if array.may_begin(position) and (job := array.make_job(position)):
            try:
                enqueue(job)
            finally:
                job.let_go()


def hear_all(ctx: NodeContext) -> None:
    """Tell each dependant of the ends that concern it, and so on down a chain of failures."""
    is_moving = True
    while is_moving:
        is_moving, by_name = False, defaultdict(list)
        for each in news.unheard(ctx):
            by_name[each.dependant].append(each)
        for name, heard in by_name.items():
            with suppress(GpuyardError), (files := JobFiles(ctx, name)).locked() as is_ours:
                record = files.load()
                # Even if it needs nothing now: a crash may have kept that from the ledger.
                if record and record.state == "queued":
                    if not is_ours:
                        continue
                    _take_in(LockedJob(ctx, files, record), heard)
                for each in heard:
                    news.forget(ctx, each)
                is_moving = True


def _take_in(job: LockedJob, heard: Sequence[News]) -> None:
    """Let a dependant go on, or end it. The news may be forgotten once this has returned."""
    states: dict[str, str] = {}
    # An end that was announced counts before a later look that found the job gone.
    for each in sorted(heard, key=lambda each: each.state != news.REMOVED):
        states[each.job_id] = each.state
    for need in job.record.needs:
        state = states.get(need.id, "succeeded")
        if state != "succeeded" and not need.any_end:
            why = f"it needed {need.name}, which {_PAST_TENSE.get(state, state)}"
            lifecycle.finish(job, Observation("failed", why, 125, reason="dependency"))
            break
    else:
        if states:
            lifecycle.set_needs(job, tuple(x for x in job.record.needs if x.id not in states))
    for each in heard:
        news.forget(job.ctx, each)
