"""`Yard`: all that the command line does, for Python."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import get_args

from gpuyard.backends.host import leases
from gpuyard.backends.host.reconcile import reconcile
from gpuyard.backends.interface import ClusterPlacement, Plan, Report, RunOptions, Submission
from gpuyard.executors.interface import Streams
from gpuyard.hardware.detection import read_host
from gpuyard.inputs.settings import PathArgument, load_settings
from gpuyard.model import checks
from gpuyard.model.arrays import check_texts
from gpuyard.model.containers import Container
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.parts import Mount
from gpuyard.model.requests import Gpus
from gpuyard.model.statuses import ENDED_STATES, State, Status
from gpuyard.model.workloads import PRIORITY_LIMIT, Workload
from gpuyard.node.context import NodeContext
from gpuyard.yard import filters, lookup, submit
from gpuyard.yard.job import Job
from gpuyard.yard.lease import Lease, lease_for

_ONE_DEVICE = Gpus()
# Jobs, their names, or labels as KEY=VALUE.
Jobs = Job | str | Sequence[Job | str]


class Yard:
    """This host's ledger and queue. Closing it releases its leases; jobs run on."""

    def __init__(
        self,
        *,
        simulate: PathArgument | None = None,
        home: PathArgument | None = None,
        sysroot: PathArgument | None = None,
        config: PathArgument | None = None,
        namespace: str | None = None,
        context: str | None = None,
    ) -> None:
        self._ctx = NodeContext(
            load_settings(
                config,
                simulate=simulate,
                home=home,
                sysroot=sysroot,
                namespace=namespace,
                context=context,
            )
        )
        self._leases: list[Lease] = []
        self._leases_lock = threading.Lock()

    def detect(self) -> Inventory:
        ctx = self._ctx
        return ctx.cordons.shown_on(ctx.partition_records.shown_on(lambda: read_host(ctx.settings)))

    def run(
        self,
        command: Sequence[PathArgument] = (),
        *,
        gpus: Gpus = _ONE_DEVICE,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        working_dir: PathArgument | None = None,
        priority: int = 0,
        no_wait: bool = False,
        time_limit: str | None = None,
        image: str | None = None,
        on: str | None = None,
        ports: Sequence[str] = (),
        mounts: Sequence[Mount] = (),
        labels: Mapping[str, str] | None = None,
        restart: str = "no",
        shm_size: str | None = None,
        node: str | None = None,
        queue: str | None = None,
        node_selector: Mapping[str, str] | None = None,
        output: PathArgument | None = None,
        cpus: float | str | None = None,
        memory: str | None = None,
        preemptible: bool = False,
        warn_signal: str | None = None,
        grace_seconds: float | None = None,
        array: str | None = None,
        each: PathArgument | Sequence[str] | None = None,
        max_parallel: int | None = None,
        max_failures: int | None = None,
        retries: int = 0,
        after: Jobs = (),
        after_any: Jobs = (),
        on_end: str | None = None,
    ) -> Job:
        """Start or queue a detached job. With an image, `command` follows its entrypoint.

        `each` is a file with a task on each line, or a list of the tasks' texts.
        """
        is_file = isinstance(each, str | os.PathLike | None)
        if not (is_file or each):
            raise InvalidField("each", "has no task", "Give at least one.")
        if not is_file:
            check_texts(checks.as_tuple(each, "each"), "each")
        for field, value, example in (
            ("time_limit", time_limit, "2h"),
            ("memory", memory, "16Gi"),
            ("array", array, "0-199"),
        ):
            if not isinstance(value, str | None):
                raise InvalidField(
                    field, f"{quote(value)} is not text", f'Write it as in "{example}".'
                )
        words = checks.as_words(command, "command")
        container = Container(
            image=image,
            command=() if image else words,
            args=words if image else (),
            env={} if env is None else env,
            working_dir=working_dir,  # type: ignore[arg-type]  # It turns paths into text.
            gpus=gpus,
            ports=ports,
            mounts=mounts,
            cpus=cpus,  # type: ignore[arg-type]
            memory=memory,
        )
        workload = Workload(
            name=name,
            containers=[container],
            priority=priority,
            time_limit=time_limit,
            labels={} if labels is None else labels,
            restart=restart,
            shm_size=shm_size,
            preemptible=preemptible,
            warn_signal=warn_signal,
            grace_seconds=grace_seconds,
            array=array,
            each=each if is_file else None,  # type: ignore[arg-type]
            tasks=() if is_file else each,  # type: ignore[arg-type]
            max_parallel=max_parallel,
            max_failures=max_failures,
            retries=retries,
            after=_names_of(after, "after"),
            after_any=_names_of(after_any, "after_any"),
            on_end=on_end,
        )
        options = RunOptions(
            env=os.environ,
            on=on,
            streams=Streams(
                output=None
                if output is None
                else checks.as_text(
                    os.fspath(output) if isinstance(output, os.PathLike) else output, "output"
                )
            ),
            no_wait=no_wait,
            placement=ClusterPlacement(node, queue, node_selector),
        )
        return _started(submit.plan(self._ctx, workload, options))

    def apply(
        self,
        workload: Workload | PathArgument,
        *,
        no_wait: bool = False,
        on: str | None = None,
        node: str | None = None,
        queue: str | None = None,
        node_selector: Mapping[str, str] | None = None,
    ) -> Job:
        """Like `run`. The same workload again changes nothing; a changed one replaces it."""
        placement = ClusterPlacement(node, queue, node_selector)
        return _started(self._applied(workload, on, placement, no_wait=no_wait))

    def plan(
        self,
        workload: Workload | PathArgument,
        *,
        on: str | None = None,
        node: str | None = None,
        queue: str | None = None,
        node_selector: Mapping[str, str] | None = None,
    ) -> Plan:
        """Return what `apply` would do now. Nothing is booked."""
        placement = ClusterPlacement(node, queue, node_selector)
        return self._applied(workload, on, placement, no_wait=False).preview()

    def _applied(
        self,
        workload: Workload | PathArgument,
        on: str | None,
        placement: ClusterPlacement,
        *,
        no_wait: bool,
    ) -> Submission:
        options = RunOptions(
            env=os.environ, on=on, no_wait=no_wait, is_applied=True, placement=placement
        )
        with _opened(workload) as read:
            return submit.plan(self._ctx, read, options)

    def reserve(
        self,
        gpus: Gpus = _ONE_DEVICE,
        *,
        name: str | None = None,
        priority: int = 0,
        time_limit: str | None = None,
        no_wait: bool = False,
        timeout_seconds: float | None = None,
    ) -> Lease:
        """Wait in the queue, then hold the devices for this process.

        A name that this process holds already gives the same lease.
        """
        if not isinstance(gpus, Gpus):
            raise InvalidField("gpus", f"{quote(gpus)} is not a Gpus", "Use Gpus(count=1).")
        if gpus.isolation == "library":
            problem = "cannot be promised for a lease, whose programs gpuyard does not start"
            raise InvalidField("isolation", problem, "Leave it out, or use Yard.run.")
        if name is not None:
            checks.check_name(name)
        if timeout_seconds is not None:
            checks.check_seconds(timeout_seconds, "timeout_seconds")
        checks.check_integer(priority, "priority", -PRIORITY_LIMIT, PRIORITY_LIMIT)
        reconcile(self._ctx)
        book = partial(
            leases.reserve,
            self._ctx,
            gpus,
            name=name,
            priority=priority,
            time_limit=time_limit,
            no_wait=no_wait,
            timeout_seconds=timeout_seconds,
        )
        lease = lease_for(self._ctx, gpus, name, book)
        with self._leases_lock:
            self._leases = [
                *(each for each in self._leases if each is not lease and not each.released),
                lease,
            ]
        return lease

    def ps(
        self,
        *,
        all: bool = False,
        namespace: str | None = None,
        labels: Mapping[str, str | None] | None = None,
        on: str | None = None,
        mine: bool = False,
        user: str | None = None,
        state: State | Sequence[State] = (),
    ) -> list[Status]:
        """List everyone's queued and running workloads, and with `all` your own ended ones.

        Asking for a `state` such as "failed" adds those too.
        """
        states = [state] if isinstance(state, str) else state or ()
        for each in checks.as_tuple(states, "state"):
            checks.check_choice(each, "state", get_args(State))
        owner = filters.owner_named(self._ctx, on, mine=mine, user=user)
        reconcile(self._ctx)
        ended = all or any(each in ENDED_STATES for each in states)
        found = lookup.list_everywhere(self._ctx, on, namespace, include_ended=ended, warn=_warn)
        return filters.narrowed(lookup.select(found, namespace, labels or {}), owner, states)

    def remove(
        self, *, labels: Mapping[str, str | None], force: bool = False, on: str | None = None
    ) -> list[str]:
        """Remove this namespace's workloads that have all these labels, and give their names."""
        if not labels or not isinstance(labels, Mapping):
            raise InvalidField("labels", "would select everything", "Give at least one.")
        reconcile(self._ctx)
        targets = lookup.selected(self._ctx, on, labels, only_ended=False, warn=_warn)
        if failures := lookup.for_each(self._ctx, targets, lambda job: job.remove(force=force)):
            raise failures[0]
        return [each.key for each in targets]

    def get(self, name: str, *, on: str | None = None) -> Status:
        return lookup.find_job(self._ctx, name, on).status()

    def job(self, name: str, *, on: str | None = None, user: str | None = None) -> Job:
        """Return a workload of the caller's, however it was started. Root may name a user."""
        reconcile(self._ctx)
        handle = lookup.find_handle(self._ctx, name, on, user)
        handle.check_own()
        return Job(handle)

    def close(self) -> None:
        while self._leases:
            self._leases.pop().release()

    def __enter__(self) -> "Yard":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


class _Warnings(Report):
    def warning(self, message: str) -> None:
        _warn(message.removesuffix("."), "")


def _names_of(jobs: Jobs, field: str) -> list[str]:
    given = checks.as_tuple([jobs] if isinstance(jobs, Job | str) else jobs, field)
    return [each.name if isinstance(each, Job) else checks.as_text(each, field) for each in given]


def _started(submission: Submission) -> Job:
    submit.start(submission, _Warnings())
    return Job(submission.handle())


def _warn(cause: str, remedy: str) -> None:
    import warnings

    warnings.warn(f"{cause}. {remedy}".strip(), RuntimeWarning, stacklevel=4)


@contextmanager
def _opened(workload: Workload | PathArgument) -> Iterator[Workload]:
    if isinstance(workload, Workload):
        yield workload
    elif isinstance(workload, str | os.PathLike):
        from gpuyard.inputs.workload_file import opened_workload

        with opened_workload(os.fspath(workload)) as read:
            yield read
    else:
        raise InvalidField("workload", f"{quote(workload)} is neither a Workload nor a path")
