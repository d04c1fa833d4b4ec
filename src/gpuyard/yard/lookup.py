"""Where a workload is: on this host, or in a cluster that is named, configured or remembered."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import asdict

from gpuyard.backends.host import status
from gpuyard.backends.kubernetes import contexts
from gpuyard.model import names
from gpuyard.model.checks import check_choice
from gpuyard.model.errors import GpuyardError, InvalidField, InvalidInput, NotFound, StateError
from gpuyard.model.statuses import Status
from gpuyard.model.workloads import BACKENDS, KUBERNETES, Workload, changed_fields
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name
from gpuyard.yard.job import Job

if TYPE_CHECKING:
    from gpuyard.backends.kubernetes.handle import ClusterJob
    from gpuyard.backends.kubernetes.pods import Pods
    from gpuyard.backends.kubernetes.submission import Launch

# Takes a cause and a remedy.
Tell = Callable[[str, str], None]
_MOST_AT_ONCE = 32
# With `mirror`, the container or pod that gpuyard itself runs in.
SELF = "self"


class Placing(Struct, frozen=True):
    """Where in a cluster."""

    node: str | None = None
    queue: str | None = None
    node_selector: Mapping[str, str] | None = None


def for_cluster(
    ctx: NodeContext,
    workload: Workload,
    env: Mapping[str, str],
    on: str | None,
    placing: Placing,
    *,
    from_file: bool,
    stdin: bool = False,
    tty: bool = False,
) -> "Launch | None":
    """None if it runs on this host."""
    has_image = any(container.image for _, container, _ in workload.members())
    if on == KUBERNETES or (not on and has_image and ctx.settings.engine == KUBERNETES):
        contexts.require_libraries()
        from gpuyard.backends.kubernetes.submission import prepare

        return prepare(
            ctx, workload, env, from_file=from_file, stdin=stdin, tty=tty, **asdict(placing)
        )
    for field in changed_fields(placing):
        raise InvalidField(field, "is for a cluster", "Add --on kubernetes, or leave it out.")
    return None


def _clusters(
    ctx: NodeContext, on: str | None, namespace: str | None, *, only_usual: bool
) -> Iterator[tuple[contexts.Place | None, Callable[[], "Pods"]]]:
    """None stands for the kubeconfig's current context."""
    if on == KUBERNETES or (not on and ctx.settings.engine == KUBERNETES):
        yield None, lambda: contexts.current(ctx, namespace)[1]
    for place in () if on else contexts.remembered(ctx):
        is_usual = place.is_usual or place.namespace == names.DEFAULT_NAMESPACE
        is_meant = place.namespace == namespace if namespace else is_usual or not only_usual
        if is_meant and ctx.settings.context in (None, place.context):
            yield place, partial(contexts.enter, place)


def _how_to_forget(ctx: NodeContext, place: contexts.Place | None) -> str:
    return f"To stop asking that cluster, delete {contexts.shown_path(ctx, place)}" if place else ""


def find_job(ctx: NodeContext, name: str, on: str | None = None) -> Job:
    """If it is nowhere, a local one, which says so when it is used."""
    if on is not None:
        check_choice(on, "on", BACKENDS)
    if name == SELF and ctx.settings.mirror:
        from gpuyard.backends.host.own_container import own_job

        return own_job(ctx, on)
    key = ctx.key_of(name)
    namespace = name.partition("/")[0] if "/" in name else ctx.settings.namespace
    clusters = list(_clusters(ctx, on, namespace, only_usual=True))
    if on != KUBERNETES and (not clusters or _is_here(ctx, key)):
        return Job(ctx, key)
    found: dict[str, Job] = {}
    failures, short = [], names.split(key)[1]
    for place, enter in clusters:
        try:
            pods = enter()
            if (job := _job_in(pods, short)).exists():
                found[f"{pods.namespace} at {pods.api.address}"] = job
            elif on:
                cause = f"there is no workload named {short} in the namespace {pods.namespace}"
                raise NotFound(cause, "`gpuyard ps --all --on kubernetes` lists them.")
        except GpuyardError as error:
            if place:
                error.cause = f"{key} is not on this host, and {error.cause}"
                error.remedy = _how_to_forget(ctx, place)
            failures.append(error)
    if len(found) > 1:
        cause = f"there is a {short} in each of {', '.join(found)}"
        raise InvalidInput(cause, "Choose with --context and --namespace.")
    if failures and not found:
        raise failures[0]
    return next(iter(found.values()), None) or Job(ctx, key)


def _job_in(pods: "Pods", name: str, ctx: NodeContext | None = None) -> "ClusterJob":
    from gpuyard.backends.kubernetes.handle import ClusterJob

    return ClusterJob(pods, name)


def _is_here(ctx: NodeContext, key: str) -> bool:
    if os.path.exists(ctx.files.workload(key).path):
        return True
    entries = ctx.ledger.read().entries.values()
    return any(entry.name == key and not entry.holder.pods_folder for entry in entries)


def _in_clusters(
    ctx: NodeContext, on: str | None, namespace: str | None, tell: Tell, *, only_usual: bool
) -> Iterator[tuple["Pods", Status]]:
    """A cluster that was not asked for by name costs only a warning if it fails."""
    if on is not None:
        check_choice(on, "on", BACKENDS)
    asked = set()
    for place, enter in _clusters(ctx, on, namespace, only_usual=only_usual):
        began = time.time()
        try:
            pods = enter()
            if (where := (pods.api.address, pods.namespace)) in asked:
                continue
            asked.add(where)
            found = pods.statuses()
        except GpuyardError as error:
            if on:
                raise
            tell(f"a cluster's workloads are left out: {error.cause}", _how_to_forget(ctx, place))
            continue
        if place and not found:
            contexts.forget_if_idle(ctx, place, began)
        yield from ((pods, status) for status in found)


def list_everywhere(
    ctx: NodeContext, on: str | None, namespace: str | None, *, include_ended: bool, tell: Tell
) -> list[Status]:
    namespace = namespace or (ctx.settings.namespace if on else None)
    listed = (status for _, status in _in_clusters(ctx, on, namespace, tell, only_usual=False))
    remote = [each for each in listed if include_ended or not each.ended]
    # On a cluster's node, the ledger has its pods too.
    pod_names = {each.full_name for each in remote}
    local = [] if on == KUBERNETES else status.list_statuses(ctx, include_ended=include_ended)
    local = [x for x in local if x.backend != KUBERNETES or x.full_name not in pod_names]
    return sorted([*local, *remote], key=lambda status: status.submitted_at)


class Target(Struct, frozen=True):
    """A workload to act on. It is opened late, since a thread needs a site of its own."""

    key: str
    open: Callable[[NodeContext], Job]


def named(ctx: NodeContext, given: Sequence[str], on: str | None) -> list[Target]:
    by_key = {ctx.key_of(name): name for name in given}
    return [Target(key, partial(find_job, name=name, on=on)) for key, name in by_key.items()]


def selected(
    ctx: NodeContext,
    on: str | None,
    labels: Mapping[str, str | None],
    *,
    only_ended: bool,
    tell: Tell,
) -> list[Target]:
    """Never beyond the current namespace, and in a cluster only the caller's own."""

    def is_meant(status: Status) -> bool:
        return names.matches(status.labels, labels) and (status.ended or not only_ended)

    local = [] if on == KUBERNETES else status.list_statuses(ctx, include_ended=True)
    here = (x.full_name for x in local if x.namespace == ctx.namespace and is_meant(x))
    remote = _in_clusters(ctx, on, ctx.settings.namespace, tell, only_usual=True)
    return [
        *(Target(key, partial(Job, name=key)) for key in here),
        *(
            Target(status.full_name, partial(_job_in, pods, status.name))
            for pods, status in remote
            if status.owner == user_name(ctx.uid) and is_meant(status)
        ),
    ]


def for_each(
    ctx: NodeContext, targets: Sequence[Target], act: Callable[[Job], None]
) -> list[GpuyardError]:
    """Give the failures, since one spares the others.

    Waiters go first, or they would start meanwhile. The rest share their grace periods.
    """
    waiting: set[str] = set()
    with suppress(StateError):
        waiting = {entry.name for entry in ctx.ledger.read().queue()}
    failures = []

    def attempt(target: Target) -> None:
        try:
            act(target.open(ctx))
        except GpuyardError as error:
            failures.append(error)

    others = [each for each in targets if each.key not in waiting]
    for target in (each for each in targets if each.key in waiting):
        attempt(target)
    if len(others) == 1:
        attempt(others[0])
    elif others:
        from concurrent.futures import ThreadPoolExecutor

        ctx = NodeContext(ctx.settings)  # Threads must not fork.
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            list(pool.map(attempt, others))
    return failures
