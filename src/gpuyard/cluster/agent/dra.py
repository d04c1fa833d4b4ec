"""The DRA driver's socket, which the kubelet finds by itself, also after a restart."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from gpuyard.backends.kubernetes.naming import DRA_DRIVER, dra_device_name
from gpuyard.cluster.agent import wire
from gpuyard.cluster.agent.claims import Claims
from gpuyard.cluster.agent.pods import Scene
from gpuyard.cluster.agent.wire import Message, message
from gpuyard.cluster.service import log
from gpuyard.model.errors import GpuyardError

_WORKERS = 24
_HEALTH = {"unknown": 0, "healthy": 1, "unhealthy": 2}
# The kubelet takes a device's health for unknown after 30 s of silence.
_HEALTH_SECONDS = 10


class Driver:
    def __init__(
        self,
        claims: Claims,
        node: str,
        kubelet_root: str,
        scene: Callable[[], Scene],
        wake: Callable[[], None],
    ) -> None:
        self._claims, self._node, self._scene, self._wake = claims, node, scene, wake
        self._path = f"{kubelet_root}/plugins_registry/{DRA_DRIVER}.sock"
        self._server: grpc.Server | None = None
        self._workers = ThreadPoolExecutor(_WORKERS)
        self._changed = threading.Condition()
        self._health: Mapping[str, int] = {}
        # None once the kubelet has accepted it.
        self.lost_at: float | None = time.monotonic()

    def keep_serving(self) -> None:
        if self._server and os.path.exists(self._path):
            return
        self.close()
        server = grpc.server(self._workers, self._services())
        try:
            server.add_insecure_port(f"unix:{self._path}")
        except RuntimeError:
            raise GpuyardError(f"cannot listen on {self._path}", "Check --kubelet-root.") from None
        server.start()
        self._server = server

    def close(self) -> None:
        self.lost_at = self.lost_at or time.monotonic()
        if self._server:
            self._server.stop(0).wait()
            self._server = None
        with suppress(OSError):
            os.unlink(self._path)

    def report(self, scene: Scene) -> None:
        health = {
            dra_device_name(slot.device.id): max(
                _HEALTH[x.health] for x in (slot.device, slot.card)
            )
            for slot in scene.host.slots
        }
        with self._changed:
            if health != self._health:
                self._health = health
                self._changed.notify_all()

    def _services(self) -> list[grpc.GenericRpcHandler]:
        info = message(
            "PluginInfo", type="DRAPlugin", name=DRA_DRIVER, supported_versions=["v1.DRAPlugin"]
        )
        registration = {
            "GetInfo": ("Empty", lambda request, context: info),
            "NotifyRegistrationStatus": ("RegistrationStatus", self._registered),
        }
        plugin = {
            "NodePrepareResources": ("Claims", self._for_each(self._prepare, "PreparedClaims")),
            "NodeUnprepareResources": (
                "Claims",
                self._for_each(self._unprepare, "UnpreparedClaims"),
            ),
        }
        return [
            wire.service("pluginregistration.Registration", registration, {}),
            wire.service("k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", plugin, {}),
            wire.service(
                "v1alpha1.DRAResourceHealth", {}, {"NodeWatchResources": ("Empty", self._watch)}
            ),
        ]

    def _registered(self, status: Message, context: grpc.ServicerContext) -> Message:
        if status.plugin_registered:
            log.info("registered %s with the kubelet", DRA_DRIVER)
        else:
            log.warning("the kubelet refuses %s: %s", DRA_DRIVER, status.error)
        self.lost_at = None if status.plugin_registered else self.lost_at or time.monotonic()
        self._wake()
        return message("Empty")

    def _prepare(self, claim: Message) -> dict[str, object]:
        return {
            "devices": self._claims.prepare(self._scene(), claim.namespace, claim.name, claim.uid)
        }

    def _unprepare(self, claim: Message) -> dict[str, object]:
        self._claims.unprepare(claim.uid)
        return {}

    def _for_each(
        self, act: Callable[[Message], dict[str, object]], reply: str
    ) -> Callable[..., Message]:
        """Make a handler that applies `act` to each claim. A failure is that claim's answer."""

        def handle(request: Message, context: grpc.ServicerContext) -> Message:
            answers = []
            for claim in request.claims:
                try:
                    answer = act(claim)
                except GpuyardError as error:
                    answer = {"error": f"gpuyard: {error.cause}"}
                answers.append({"uid": claim.uid, "answer": answer})
            self._wake()
            return message(reply, claims=answers)

        return handle

    def _watch(self, request: Message, context: grpc.ServicerContext) -> Iterator[Message]:
        while context.is_active():
            sent, now = self._health, int(time.time())
            devices = [
                {
                    "device": {"pool_name": self._node, "device_name": name},
                    "health": health,
                    "last_updated_time": now,
                }
                for name, health in sent.items()
            ]
            yield message("Healths", devices=devices)
            with self._changed:
                if self._health is sent:
                    self._changed.wait(_HEALTH_SECONDS)
