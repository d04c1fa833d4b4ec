"""`kube agent`: its start, its loop, its probes and its end."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api, Follower
from gpuyard.cluster.agent import departure, metrics, slices
from gpuyard.cluster.agent.agent import Agent
from gpuyard.cluster.agent.bookings import LIFELINE
from gpuyard.cluster.agent.history import HistoryWriter
from gpuyard.cluster.agent.kubelet import Folders
from gpuyard.cluster.config import Config
from gpuyard.cluster.service import in_background, log
from gpuyard.inputs.settings import Settings
from gpuyard.metrics.endpoint import Endpoint
from gpuyard.model.errors import GpuyardError, InvalidInput
from gpuyard.node.context import NodeContext
from gpuyard.system.serving import Reply, answer_gets, listen, plain

_TICK_SECONDS, _KUBELET_SECONDS, _STALLED_SECONDS = 0.5, 2, 120
# So that a burst of pods costs the Node a few patches.
_GATHER_SECONDS = 0.15


class _Loop:
    def __init__(self, config: Config) -> None:
        self._config, self.stop = config, threading.Event()
        self.agent: Agent | None = None
        self._ticked_at = time.monotonic()
        self._problems: dict[str, str] = {}

    def problem(self, path: str) -> str:
        now, plugins = time.monotonic(), self.agent.plugins.values() if self.agent else ()
        if now > self._ticked_at + _STALLED_SECONDS:
            return "the agent has stalled"
        patience_seconds = self._config.unregistered_seconds if path == "/healthz" else 0
        for plugin in plugins:
            if (lost_at := plugin.lost_at) is not None and now >= lost_at + patience_seconds:
                return f"{plugin.resource} is not registered with the kubelet"
        driver, mismatched_at = (
            (self.agent.driver, self.agent.hardware.mismatched_at) if self.agent else (None, None)
        )
        if driver and driver.lost_at is not None and now >= driver.lost_at + patience_seconds:
            return "the DRA driver is not registered with the kubelet"
        if mismatched_at is not None and now >= mismatched_at + self._config.unregistered_seconds:
            return "the loaded NVML no longer matches the driver"
        is_ready = self.agent and self.agent.pods.has_listed
        return "" if is_ready or path == "/healthz" else "the agent is starting"

    def attempt(self, name: str, work: Callable[[], None]) -> bool:
        """Do one piece of work, and return whether it succeeded.

        A repeated failure is logged once.
        """
        self._ticked_at = time.monotonic()
        try:
            work()
        except GpuyardError as error:
            if self._problems.get(name) != error.cause:
                log.warning("cannot %s: %s", name, str(error).replace("\n", ". "))
            self._problems[name] = error.cause
            return False
        self._problems.pop(name, None)
        return True

    def run(self, agent: Agent, ledger_file: str) -> None:
        self.agent, look_at, ask_at, seen = agent, 0.0, 0.0, None
        while not self.stop.is_set():
            now, is_due = time.monotonic(), agent.woken.is_set() or bool(agent.events)
            agent.woken.clear()
            if now >= look_at:
                look_at, is_due = now + self._config.look_seconds, True
                self.attempt("look at the devices", agent.look)
            if now >= ask_at:
                ask_at = now + _KUBELET_SECONDS
                agent.check_kubelet()
            # Local jobs announce themselves only in the ledger.
            if seen != (seen := _stamp(ledger_file)) or is_due or agent.pods.has_leavers:
                self.attempt("use the ledger", agent.reconcile)
                self.attempt("publish", agent.publish)
                self.attempt("publish resource slices", agent.publish_slices)
                self.attempt("send events", lambda: agent.events.send(agent.pods.live()))
                if agent.history:
                    self.attempt("write the history", agent.history.write_if_due)
            if agent.woken.wait(_TICK_SECONDS):
                time.sleep(_GATHER_SECONDS)
        self.attempt("publish", lambda: agent.publish(is_stopping=True))
        if agent.history:
            self.attempt("write the history", agent.history.write)
        if agent.driver:
            agent.driver.close()


def _stamp(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


def _answer_probes(opened: socket.socket, problem: Callable[[str], str]) -> None:
    def answer(path: str, encodings: str) -> Reply:
        if path not in ("/healthz", "/readyz"):
            return plain(404, "not found")
        return plain(503, found) if (found := problem(path)) else plain(200, "ok")

    answer_gets(opened, answer)


def run(
    api: Api,
    settings: Settings,
    config: Config,
    node: str,
    folders: Folders,
    health: str | None,
    endpoint: Endpoint | None,
    daemon_set: str | None,
) -> None:
    if folders.host_root and not (settings.sysroot or settings.simulate):
        settings = replace(settings, sysroot=folders.host_root)
    settings = replace(
        settings,
        vendors=settings.vendors | config.vendors,
        partition_devices=(*settings.partition_devices, *config.partition_devices),
    )
    loop = _Loop(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.stop.set())
    if health:
        in_background(_answer_probes, listen(health, "--health-listen"), loop.problem)

    sites: list[NodeContext] = []
    is_file = "/" in (settings.simulate or "")
    while is_file and not loop.attempt(
        "read the host yet", lambda: sites.append(NodeContext(settings))
    ):
        if loop.stop.wait(_TICK_SECONDS):
            return
    ctx = sites[0] if sites else NodeContext(settings)
    with ctx.ledger.transaction():
        if ctx.ledger.lifelines.is_held(LIFELINE):
            raise InvalidInput(f"another agent already uses {ctx.folder.root}", "Stop one of them.")
        ctx.ledger.lifelines.hold(LIFELINE)

    history = HistoryWriter(api, ctx, node, daemon_set) if daemon_set else None
    agent = Agent(api, ctx, config, node, folders, history)
    if endpoint:
        metrics.start(endpoint, ctx, node, agent, config)
    pods = Follower(
        kind=objects.Pod, changed=agent.pods.changed, gone=agent.pods.gone, listed=agent.pods.listed
    )
    nodes = Follower(
        kind=objects.Node, changed=agent.node_changed, gone=lambda _: None, listed=lambda _: None
    )
    for path, field, follower in (
        ("pods", "spec.nodeName", pods),
        ("nodes", "metadata.name", nodes),
    ):
        in_background(
            api.follow, f"/api/v1/{path}", {"fieldSelector": f"{field}={node}"}, follower, loop.stop
        )
    if agent.driver:
        own = Follower(
            kind=objects.Object,
            changed=lambda _: None,
            gone=lambda found: agent.slices_seen(found.metadata.uid.__eq__),
            listed=lambda uids: agent.slices_seen(lambda uid: uid not in uids),
        )
        in_background(api.follow, slices.PATH, slices.selector(node), own, loop.stop)
    log.info("serving node %s in %s mode", node, config.mode)
    loop.run(agent, ctx.folder.ledger_file)

    def leave() -> None:
        if daemon_set and departure.is_leaving(api, daemon_set, node):
            log.info("leaving node %s for good", node)
            loop.attempt("use the ledger", agent.reconcile)
            loop.attempt("clear the node", agent.unpublish)
            departure.remove_files(ctx, folders)

    loop.attempt("leave", leave)
