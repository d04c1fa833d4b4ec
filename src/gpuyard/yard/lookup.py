"""Which backend has a workload: this host, or a cluster that is named, configured or remembered."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from gpuyard.backends import PLACES, runs_containers
from gpuyard.backends.host.backend import HostBackend
from gpuyard.backends.interface import WorkloadHandle
from gpuyard.backends.kubernetes import contexts
from gpuyard.model import names
from gpuyard.model.checks import check_choice
from gpuyard.model.errors import GpuyardError, InvalidInput, NotFound, StateError
from gpuyard.model.names import SELF
from gpuyard.model.statuses import Status
from gpuyard.model.workloads import KUBERNETES
from gpuyard.node.context import NodeContext
from gpuyard.system.procfs import user_name
from gpuyard.yard.job import Job

if TYPE_CHECKING:
    from gpuyard.backends.kubernetes.backend import KubernetesBackend

# Takes a cause and a remedy.
Warn = Callable[[str, str], None]
_MOST_AT_ONCE = 32


def _clusters(
    ctx: NodeContext, on: str | None, namespace: str | None, *, only_usual: bool
) -> Iterator[contexts.Place | None]:
    """Yield the clusters to look in. None stands for the kubeconfig's current context."""
    if on == KUBERNETES or (not on and ctx.settings.engine == KUBERNETES):
        yield None
    for place in () if on else contexts.remembered(ctx):
        is_usual = place.is_usual or place.namespace == names.DEFAULT_NAMESPACE
        is_meant = place.namespace == namespace if namespace else is_usual or not only_usual
        if is_meant and ctx.settings.context in (None, place.context):
            yield place


def _enter(
    ctx: NodeContext, place: contexts.Place | None, namespace: str | None
) -> "KubernetesBackend":
    contexts.require_libraries()
    from gpuyard.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(ctx, place, namespace)


def _how_to_forget(ctx: NodeContext, place: contexts.Place | None) -> str:
    return f"To stop asking that cluster, delete {contexts.shown_path(ctx, place)}" if place else ""


def find_job(ctx: NodeContext, name: str, on: str | None = None, user: str | None = None) -> Job:
    """Return the workload of that name. If it is nowhere, the job says so when it is used."""
    return Job(find_handle(ctx, name, on, user))


def find_handle(
    ctx: NodeContext, name: str, on: str | None, user: str | None = None
) -> WorkloadHandle:
    if user is not None:
        from gpuyard.yard.as_user import OthersHandle, account_of

        if on == KUBERNETES:
            raise InvalidInput("a user is for this host", "In a cluster, name the namespace.")
        if (account := account_of(user)).pw_uid != ctx.uid:
            return OthersHandle(ctx, name, account)
    if on is not None:
        check_choice(on, "on", PLACES)
    if name == SELF and ctx.settings.mirror:
        return _own_container(ctx, on)
    key, host = ctx.key_of(name), HostBackend(ctx)
    namespace = name.partition("/")[0] if "/" in name else ctx.settings.namespace
    places = list(_clusters(ctx, on, namespace, only_usual=True))
    if on != KUBERNETES and (not places or host.find(name)):
        return host.handle(name)
    found: dict[str, WorkloadHandle] = {}
    failures, short = [], names.split(key)[1]
    for place in places:
        try:
            cluster = _enter(ctx, place, namespace)
            if handle := cluster.find(short):
                found[cluster.title] = handle
            elif on:
                cause = f"there is no workload named {short} in the namespace {cluster.namespace}"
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
    return next(iter(found.values()), None) or host.handle(name)


def _own_container(ctx: NodeContext, on: str | None) -> WorkloadHandle:
    """Return the container or pod that gpuyard itself runs in."""
    where = on if on and runs_containers(on) else ctx.settings.engine
    if where == KUBERNETES or (where == "auto" and "KUBERNETES_SERVICE_HOST" in os.environ):
        contexts.require_libraries()
        from gpuyard.backends.kubernetes.own_pod import OwnPodHandle

        return OwnPodHandle(ctx)
    from gpuyard.backends.host.own_container import OwnContainerHandle

    return OwnContainerHandle(ctx, where)


def _in_clusters(
    ctx: NodeContext, on: str | None, namespace: str | None, warn: Warn, *, only_usual: bool
) -> Iterator[tuple["KubernetesBackend", Status]]:
    """Yield every cluster's workloads. One that was not named may fail with only a warning."""
    if on is not None:
        check_choice(on, "on", PLACES)
    asked = set()
    for place in _clusters(ctx, on, namespace, only_usual=only_usual):
        began = time.time()
        try:
            cluster = _enter(ctx, place, namespace)
            if cluster.title in asked:
                continue
            asked.add(cluster.title)
            found = cluster.statuses(include_ended=True)
        except GpuyardError as error:
            if on:
                raise
            warn(f"a cluster's workloads are left out: {error.cause}", _how_to_forget(ctx, place))
            continue
        if place and not found:
            contexts.forget_if_idle(ctx, place, began)
        yield from ((cluster, status) for status in found)


def list_everywhere(
    ctx: NodeContext, on: str | None, namespace: str | None, *, include_ended: bool, warn: Warn
) -> list[Status]:
    namespace = namespace or (ctx.settings.namespace if on else None)
    listed = (status for _, status in _in_clusters(ctx, on, namespace, warn, only_usual=False))
    remote = [each for each in listed if include_ended or not each.ended]
    # On a cluster's node, the ledger has its pods too.
    pod_names = {each.full_name for each in remote}
    local = [] if on == KUBERNETES else HostBackend(ctx).statuses(include_ended=include_ended)
    local = [x for x in local if x.backend != KUBERNETES or x.full_name not in pod_names]
    return sorted([*local, *remote], key=lambda status: status.submitted_at)


def select(
    statuses: Sequence[Status], namespace: str | None, selector: Mapping[str, str | None]
) -> list[Status]:
    in_namespace = (status for status in statuses if namespace in (None, status.namespace))
    return [status for status in in_namespace if names.matches(status.labels, selector)]


class Target(Struct, frozen=True):
    """A workload to act on. It is looked up late, so that one that fails spares the others."""

    key: str
    open: Callable[[], Job]
    # It was found in a listing, and another command may have removed it since.
    was_listed: bool = False


def named(
    ctx: NodeContext, given: Sequence[str], on: str | None, user: str | None = None
) -> list[Target]:
    by_key = {ctx.key_of(name): name for name in given}
    return [Target(key, partial(find_job, ctx, name, on, user)) for key, name in by_key.items()]


def selected(
    ctx: NodeContext,
    on: str | None,
    labels: Mapping[str, str | None],
    *,
    only_ended: bool,
    warn: Warn,
) -> list[Target]:
    """Return the workloads with these labels: in the current namespace, and the caller's own."""

    def is_meant(status: Status) -> bool:
        return names.matches(status.labels, labels) and (status.ended or not only_ended)

    def target(status: Status, handle: WorkloadHandle) -> Target:
        return Target(status.full_name, partial(Job, handle), was_listed=True)

    host = HostBackend(ctx)
    local = [] if on == KUBERNETES else host.statuses(include_ended=True)
    remote = _in_clusters(ctx, on, ctx.settings.namespace, warn, only_usual=True)
    return [
        *(
            target(x, host.handle(x.name))
            for x in local
            if x.namespace == ctx.namespace and is_meant(x)
        ),
        *(
            target(status, cluster.handle(status.name))
            for cluster, status in remote
            if status.owner == user_name(ctx.uid) and is_meant(status)
        ),
    ]


def needed_first(ctx: NodeContext, targets: Sequence[Target]) -> list[Target]:
    """Sort them so that each comes after those that it was submitted to wait for."""
    from gpuyard.backends.host.dependencies import in_order

    by_key = {target.key: target for target in targets}
    return [by_key[key] for key in in_order(ctx, list(by_key))]


def for_each(
    ctx: NodeContext, targets: Sequence[Target], act: Callable[[Job], None]
) -> list[GpuyardError]:
    """Act on each, and return the failures, since one spares the others.

    Waiters go first, or they would start meanwhile. The rest share their grace periods.
    """
    waiting: set[str] = set()
    with suppress(StateError):
        waiting = ctx.ledger.waiting_names(ctx.uid)
    failures = []

    def attempt(target: Target) -> None:
        try:
            act(target.open())
        except GpuyardError as error:
            if not (target.was_listed and isinstance(error, NotFound)):
                failures.append(error)

    others = [each for each in targets if each.key not in waiting]
    for target in (each for each in targets if each.key in waiting):
        attempt(target)
    if len(others) == 1:
        attempt(others[0])
    elif others:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            list(pool.map(attempt, others))
    return failures
