"""A pod in the foreground: its output, stdin, terminal, signals and exit status."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from gpuyard.backends.kubernetes.handle import PodHandle
from gpuyard.backends.kubernetes.status import OwnPod
from gpuyard.executors import terminal
from gpuyard.executors.output import STDOUT, Output
from gpuyard.model.errors import CannotStart, ClusterError, GpuyardError, NotFound

Tell = Callable[[str], None]


def run(job: PodHandle, *, stdin: bool, tty: bool, remove: bool, tell: Tell) -> int:
    """Follow the pod to its end, and return its exit status. What cannot start is removed."""
    pod = job.pod()
    _stop_at_signals(job, pod, tell)
    try:
        threading.Thread(target=_tell_of_waits, args=(job, pod, tell), daemon=True).start()
        try:
            _show_output(job, pod, tell, stdin=stdin, tty=tty)
        except ClusterError as error:
            if error.status in (401, 403):
                raise
            tell(f"its output is cut short: {error.cause}")
        pod, status = next(x for x in job.changes(pod) if x[1].ended or x[0].lasting_failure())
    except NotFound:
        raise CannotStart(f"{job.name} was removed before it ended") from None
    except BaseException:
        with suppress(GpuyardError):
            job.pods.remove(pod, 1)
        raise
    failure = pod.start_failure()
    if status.exit_code is None:
        failure = CannotStart(
            f"{job.name} did not run: {pod.lasting_failure() or status.message or status.state}"
        )
    if remove or (failure and not status.started_at):
        job.pods.remove(pod)
    if failure:
        raise failure
    is_plain = len(status.containers) == 1 and not (
        status.containers[0].oom_killed
        or pod.status.reason
        or pod.condition("DisruptionTarget").status
    )
    if status.state == "failed" and not is_plain:
        tell(status.message)
    return status.exit_code or 0


def _tell_of_waits(job: PodHandle, pod: OwnPod, tell: Tell) -> None:
    """Say why it waits: once while it is queued, and once while it starts."""
    told = set()
    with suppress(GpuyardError):
        for now, status in job.changes(pod):
            if status.state not in ("queued", "starting") or now.lasting_failure():
                return
            if status.message and status.state not in told:
                tell(f"{job.name} waits ({status.message})")
                told.add(status.state)


def _stop_at_signals(job: PodHandle, pod: OwnPod, tell: Tell) -> None:
    """Stop the pod at a signal, since Kubernetes passes none on."""
    seen: list[int] = []

    def act(is_first: bool) -> None:
        try:
            if is_first and (now := job.pods.find(pod.metadata.name)) and now.spec.node_name:
                job.pods.stop(pod, "asked")
            else:
                job.pods.delete(pod, 1)
        except GpuyardError as error:
            tell(f"{job.name} could not be stopped: {error.cause}")
            os._exit(128 + seen[-1])

    def handle(number: int, _: object) -> None:
        seen.append(number)
        if seen == [signal.SIGINT]:
            tell("stopping; Ctrl-C again removes it at once")
        # The interrupted code may hold the client's lock.
        threading.Thread(target=act, args=(len(seen) == 1,), daemon=True).start()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def _show_output(job: PodHandle, pod: OwnPod, tell: Tell, *, stdin: bool, tty: bool) -> None:
    roles, main = pod.note().containers, job.own_name(pod, None)
    lasting = [own for own, (_, role) in roles.items() if role != "init"]

    def lines(own: str) -> Iterator[list[Output]]:
        prefix = f"{roles[own][0]} | ".encode() if len(lasting) > 1 and own in lasting else b""
        for chunk in job.read_log(pod, own, follow=True):
            yield (
                [(STDOUT, prefix + line) for line in chunk.splitlines(keepends=True)]
                if prefix
                else [(STDOUT, chunk)]
            )

    def follow_quietly(own: str) -> None:
        with suppress(GpuyardError, OSError):  # The first reader reports it.
            terminal.relay(lines(own), None, None)

    others = [
        threading.Thread(target=follow_quietly, args=(x,), daemon=True)
        for x in lasting
        if x != main
    ]
    for thread in others:
        thread.start()
    for own in (own for own in roles if own not in lasting):
        terminal.relay(lines(own), None, None)
    if not ((stdin or tty) and _attach(job, pod, main, lines(main), tell, stdin=stdin, tty=tty)):
        terminal.relay(lines(main), None, None)
    for thread in others:
        thread.join()


def _attach(
    job: PodHandle,
    pod: OwnPod,
    own: str,
    log: Iterator[list[Output]],
    tell: Tell,
    *,
    stdin: bool,
    tty: bool,
) -> bool:
    """Attach, or return False if it has ended. Without a terminal the output comes from the log."""
    from gpuyard.backends.kubernetes.streams import Channels

    pod = next(
        x
        for x, status in job.changes(pod)
        if x.observed(own).has_log or status.ended or x.lasting_failure()
    )
    if not pod.observed(own).state.running:
        return False
    so_far = b"".join(job.read_log(pod, own, follow=False)) if tty else b""
    try:
        channels = Channels(job.pods.api, pod, own, (), stdin=stdin, tty=tty, output=tty)
    except ClusterError as error:
        if error.status in (401, 403):
            raise
        return False
    with closing(channels):
        terminal.write([(STDOUT, so_far)])
        if stdin and tty:
            # It has run since before the attach, and its log holds only finished lines.
            tell("attached; press Enter if no prompt shows")
        terminal.relay(
            channels.output() if tty else log,
            channels.feed if stdin else None,
            channels.resize if tty else None,
        )
    return True
