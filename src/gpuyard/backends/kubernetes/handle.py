"""The verbs of a workload in a cluster."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any

import msgspec

from gpuyard.backends.interface import WorkloadHandle
from gpuyard.backends.kubernetes.naming import STOPPED, WORKLOAD, dns_label
from gpuyard.backends.kubernetes.pods import Pods
from gpuyard.backends.kubernetes.status import OwnPod, first_failure, status_of
from gpuyard.clients.kube.objects import Pod
from gpuyard.executors.commands import Command, Completed, LogQuery
from gpuyard.model import checks
from gpuyard.model.errors import ClusterError, GpuyardError, InvalidField, NotFound
from gpuyard.model.names import qualify
from gpuyard.model.secrets import masked
from gpuyard.model.statuses import Observation, Status

# While a log is awaited, an empty chunk comes this often, at which its reader can give up.
_IDLE_SECONDS = 5
_STARTING_SECONDS = 30
# Takes a folder, assignments, "--" and a command.
_ENTER = (
    'cd -- "$1" || exit 125; while shift; [ "$1" != -- ]; do export "$1"; done; shift; exec "$@"'
)


class PodHandle(WorkloadHandle):
    def __init__(self, pods: Pods, name: str) -> None:
        self.name = qualify(name, pods.namespace)
        self.pods, self._pod_name = pods, dns_label(name)

    def exists(self) -> bool:
        pod = self.pods.find(self._pod_name)
        return pod is not None and WORKLOAD in pod.metadata.labels

    def pod(self) -> OwnPod:
        pod = self.pods.find(self._pod_name)
        if pod is None or WORKLOAD not in pod.metadata.labels:
            raise NotFound(
                f"there is no workload named {self.name}", "`gpuyard ps --all` lists them."
            )
        return pod

    def is_array(self) -> bool:
        return False

    def status(self) -> Status:
        return self.pods.status(self.pod())

    def changes(self, pod: OwnPod, seconds: float = math.inf) -> Iterator[tuple[OwnPod, Status]]:
        """Yield each state of the pod.

        Whatever would keep it after the workload's own end is stopped.
        """
        note = pod.note()
        for now in self.pods.follow(pod, seconds):
            if now is None:
                raise NotFound(f"{self.name} was removed")
            status = status_of(now, note, {})
            runs_on = any(now.observed(each.name).state.running for each in now.spec.containers)
            mains = (each for each in status.containers if each.role == "main")
            is_over = first_failure(status.containers) or all(x.state == "exited" for x in mains)
            if runs_on and is_over and STOPPED not in now.metadata.annotations:
                with suppress(ClusterError):
                    self.pods.stop(now, "ended")
            yield now, status

    def watch(self, seconds: float | None) -> Iterator[Observation]:
        for pod, status in self.changes(self.pod(), math.inf if seconds is None else seconds):
            is_unchecked = not any(each.readiness_probe for each in pod.spec.containers)
            has_run = all(each.started_at for each in status.containers if each.role == "main")
            was_ready = status.state == "succeeded" or (has_run and is_unchecked)
            yield Observation(
                status.state, status.message, status.exit_code, status.reason, was_ready=was_ready
            )

    def own_name(self, pod: OwnPod, container: str | None) -> str:
        """Return the pod's name for that container, or for the main one."""
        known = pod.note().containers
        if container is None:
            return next(own for own, (_, role) in known.items() if role == "main")
        by_name = {name: own for own, (name, _) in known.items()}
        checks.check_choice(container, "container", by_name)
        return by_name[container]

    def logs(self, query: LogQuery) -> Iterator[bytes]:
        pod = self.pod()
        own = self.own_name(pod, query.container)
        if query.container is None and not pod.observed(own).has_log:
            failure = first_failure(status_of(pod, pod.note(), {}).containers)
            own = self.own_name(pod, failure.name) if failure else own
        if query.previous:
            return self._earlier_log(pod, own, query)
        tail, since, timestamps = query.tail, query.since_epoch_seconds, query.timestamps
        return self.read_log(
            pod, own, follow=query.follow, tail=tail, since=since, timestamps=timestamps
        )

    def _earlier_log(self, pod: OwnPod, own: str, query: LogQuery) -> Iterator[bytes]:
        """Return the log from before the latest restart or, before that, from before the apply."""
        from gpuyard.backends.kubernetes.streams import LogReader

        # As on a host, an attempt is the previous one from the moment that a restart is due.
        name, containers = pod.note().containers[own][0], status_of(pod, pod.note(), {}).containers
        is_due = any(each.name == name and each.state == "restarting" for each in containers)
        has_earlier = is_due or pod.observed(own).restart_count > 0
        if query.previous == 1 and has_earlier:
            since, timestamps = query.since_epoch_seconds, query.timestamps
            reader = LogReader(
                self.pods.api, pod, own, tail=query.tail, since=since, timestamps=timestamps
            )
            return reader.read(follow=False, previous=not is_due)
        if query.previous == 1 + has_earlier:
            query.refuse_times("an earlier attempt's log has no times")
            if query.container:
                raise InvalidField("container", "only the main one's log is kept", "Leave it out.")
            if (saved := self.pods.replaced_log(pod, query.tail)) is not None:
                return iter([saved])
        remedy = "A pod keeps only the logs from before its latest restart and its apply."
        raise GpuyardError(f"{self.name} has no log of that attempt", remedy)

    def read_log(
        self,
        pod: OwnPod,
        own: str,
        *,
        follow: bool,
        tail: int | None = None,
        since: float | None = None,
        timestamps: bool = False,
    ) -> Iterator[bytes]:
        """Yield a container's log. A node keeps its latest attempt's, and the one before."""
        from gpuyard.backends.kubernetes.streams import LogReader

        reader = LogReader(self.pods.api, pod, own, tail=tail, since=since, timestamps=timestamps)
        is_init, read_restarts = pod.note().containers[own][1] == "init", 0
        while True:
            seen = pod.observed(own)
            has_passed = is_init and seen.state.terminated and not seen.state.terminated.exit_code
            is_last = not follow or pod.has_ended or has_passed or pod.lasting_failure()
            try:
                if seen.restart_count > read_restarts and tail is None:
                    yield from reader.read_previous()
                if seen.has_log:
                    yield from reader.read(follow=not is_last and bool(seen.state.running))
                    read_restarts = seen.restart_count
            except ClusterError as error:
                if follow and error.status == HTTPStatus.NOT_FOUND:
                    return
                if is_last or error.status in (401, 403):
                    raise
            if is_last:
                return
            yield b""
            try:
                pod = self._after(pod, own)
            except NotFound:
                return

    def _after(self, pod: OwnPod, own: str) -> OwnPod:
        """Return the pod once that container has changed, or else after a pause."""
        before = pod.observed(own)
        for pod, _ in self.changes(pod, 1 if before.state.running else _IDLE_SECONDS):  # noqa: B020
            if pod.observed(own) != before or pod.has_ended:
                break
        return pod

    def exec(self, command: Command) -> Completed:
        from gpuyard.backends.kubernetes.streams import Channels
        from gpuyard.executors import terminal

        pod = self.pod()
        own = self.own_name(pod, command.container)
        # On this host it would have started before `run --detach` returned.
        for pod, status in self.changes(pod, _STARTING_SECONDS):  # noqa: B020
            is_coming = status.state in ("queued", "starting") and not status.message
            if pod.observed(own).state.running or not is_coming:
                break
        if pod.has_ended or not pod.observed(own).state.running:
            raise GpuyardError(f"{self.name} is {status.state}, and {own} is not running")
        if command.user:
            raise InvalidField(
                "user", "Kubernetes runs a command as its container's user", "Leave it out."
            )
        words = command.words
        if command.working_dir or command.env:
            # Kubernetes offers neither. A shell does, and the user's words stay its arguments.
            assignments = map("=".join, command.env.items())
            words = "sh", "-c", _ENTER, "sh", command.working_dir or ".", *assignments, "--", *words
        stdin = command.stdin or command.input is not None
        output = [b"", b""]
        with closing(
            Channels(self.pods.api, pod, own, words, stdin=stdin, tty=command.tty)
        ) as channels:
            if command.on_terminal:
                terminal.relay(
                    channels.output(),
                    channels.feed if stdin else None,
                    channels.resize if command.tty else None,
                )
            else:
                output = command.exchange(channels.output(), channels.feed)
        return Completed(command.words, channels.exit_code(), *output)

    def inspect(self) -> dict[str, Any]:
        pod = self.pod()
        whole = msgspec.json.decode(self.pods.api.call("GET", pod.path))
        whole["metadata"].pop("managedFields", None)
        whole["metadata"]["annotations"] = (status := self.pods.status(pod)).annotations
        found = {"status": msgspec.to_builtins(status), "engine": {"pod": whole}}
        return {"workload": pod.note().described, **masked(found)}

    def resize(self, memory: str | None, compute: int | None, container: str | None) -> None:
        raise GpuyardError(
            "a pod's share cannot change while it runs", "Apply it with the new size."
        )

    def stop(self, grace_seconds: float | None) -> None:
        pod = self.pod()
        if pod.has_ended:
            return
        if not pod.spec.node_name:  # Only a kubelet can end a pod, and it has no log to keep.
            self.pods.remove(pod)
            return
        check_grace(pod, grace_seconds)
        self.pods.stop(pod, "asked")
        self.pods.until(pod, is_gone=False)

    def remove(self, *, force: bool, grace_seconds: float | None) -> None:
        pod = self.pod()
        if pod.spec.node_name and not (pod.has_ended or force):
            raise GpuyardError(f"{self.name} is running", "Stop it first, or add --force.")
        self.pods.remove(pod, whole_seconds(grace_seconds))


def whole_seconds(grace_seconds: float | None) -> int | None:
    """Round a grace period up. With 0 the server would forget a pod that its kubelet still runs."""
    return None if grace_seconds is None else max(math.ceil(grace_seconds), 1)


def check_grace(pod: Pod, grace_seconds: float | None) -> None:
    own_seconds = pod.spec.termination_grace_period_seconds
    if whole_seconds(grace_seconds) not in (None, own_seconds):
        problem = f"a pod keeps the {own_seconds} s that it was started with"
        raise InvalidField("grace_seconds", problem, "Leave it out.")
