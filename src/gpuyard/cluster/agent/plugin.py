"""The device plugin of one resource: its socket, its registration, and its list of ids."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

import grpc

from gpuyard.cluster.agent import wire
from gpuyard.cluster.agent.wire import Message, message
from gpuyard.cluster.service import log
from gpuyard.hardware.vendors import Vendor
from gpuyard.model.errors import GpuyardError

# An id, whether it is healthy, and its NUMA node.
Offer = tuple[str, bool, int | None]
_OPTIONS = {"pre_start_required": True, "get_preferred_allocation_available": True}
_WORKERS = 24
_CHECK_SECONDS, _RETRY_SECONDS, _REGISTER_SECONDS = 1, 0.1, 5
# A kubelet that learns late of an old stream's end would drop the new registration with it.
_SETTLE_SECONDS = 0.3


class Handler(Protocol):
    def prefer(
        self, resource: str, available: set[str], must_include: list[str], size: int
    ) -> list[str]: ...

    def allocate(self, resource: str, ids: list[str]) -> str:
        """Return the name of a CDI device that does not exist yet."""

    def pre_start(self, resource: str, ids: list[str]) -> None: ...

    def wake(self) -> None: ...


class Plugin:
    def __init__(self, vendor: Vendor, resource: str, path: str, handler: Handler) -> None:
        self.vendor, self.resource, self._path, self._handler = vendor, resource, path, handler
        self._kubelet_path = f"{os.path.dirname(path)}/kubelet.sock"
        self._changed = threading.Condition()
        self.offers: Sequence[Offer] = ()
        self._streams = 0
        self._must_register = True
        self._server: grpc.Server | None = None
        self._workers = ThreadPoolExecutor(_WORKERS)
        # None while the kubelet listens to us.
        self.lost_at: float | None = time.monotonic()

    def offer(self, offers: Sequence[Offer]) -> None:
        with self._changed:
            if offers != self.offers:
                self.offers = offers
                self._changed.notify_all()

    def register_again(self) -> None:
        with self._changed:
            self._must_register = True
            self._changed.notify_all()

    def keep_registered(self) -> None:
        """Keep the plugin registered for ever.

        A kubelet that restarts ends our stream and deletes our socket.
        """
        problem = ""
        while True:
            with self._changed:
                while self._streams and not self._must_register and os.path.exists(self._path):
                    self._changed.wait(_CHECK_SECONDS)
                self._must_register = False
            self._mark(self.lost_at or time.monotonic())
            try:
                self._register()
                log.info("registered %s with the kubelet", self.resource)
                self._mark(None)
                problem = ""
            except (OSError, RuntimeError, grpc.RpcError) as error:
                why = error.details() if isinstance(error, grpc.Call) else error
                if problem != (problem := str(why)):
                    log.warning("cannot register with %s: %s", self._kubelet_path, problem)
                is_waiting = isinstance(error, OSError)
                time.sleep(_RETRY_SECONDS if is_waiting else _CHECK_SECONDS)
                self._must_register = True

    def _mark(self, lost_at: float | None) -> None:
        if lost_at != self.lost_at:
            self.lost_at = lost_at
            self._handler.wake()

    def _register(self) -> None:
        if self._server:
            self._server.stop(0).wait()
            self._server = None
            time.sleep(_SETTLE_SECONDS)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(_REGISTER_SECONDS)
            probe.connect(self._kubelet_path)
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        server = grpc.server(self._workers, [self._service()])
        server.add_insecure_port(f"unix:{self._path}")
        server.start()
        self._server = server
        request = message(
            "Register",
            version="v1beta1",
            endpoint=os.path.basename(self._path),
            resource_name=self.resource,
            options=_OPTIONS,
        )
        method = "/v1beta1.Registration/Register"
        wire.call(self._kubelet_path, method, request, "Empty", _REGISTER_SECONDS)
        with self._changed:
            if not self._changed.wait_for(lambda: self._streams, _REGISTER_SECONDS):
                raise TimeoutError("the kubelet did not ask for our devices")

    def _service(self) -> grpc.GenericRpcHandler:
        methods = {
            "GetDevicePluginOptions": (
                "Empty",
                lambda request, context: message("Options", **_OPTIONS),
            ),
            "GetPreferredAllocation": ("Choices", _explained(self._prefer)),
            "Allocate": ("IdLists", _explained(self._allocate)),
            "PreStartContainer": ("Ids", _explained(self._pre_start)),
        }
        return wire.service(
            "v1beta1.DevicePlugin", methods, {"ListAndWatch": ("Empty", self._list)}
        )

    def _list(self, request: Message, context: grpc.ServicerContext) -> Iterator[Message]:
        def ended() -> None:
            with self._changed:
                self._streams -= 1
                self._changed.notify_all()

        with self._changed:
            if not context.add_callback(ended):
                return
            self._streams += 1
            self._changed.notify_all()
        sent = None
        while True:
            with self._changed:
                while self.offers is sent and context.is_active():
                    self._changed.wait()
                sent = self.offers
            if not context.is_active():
                return
            yield message("Devices", devices=list(map(_device, sent)))

    def _prefer(self, request: Message) -> Message:
        answers = [
            self._handler.prefer(self.resource, set(x.available), list(x.must_include), x.size)
            for x in request.containers
        ]
        return message("IdLists", containers=[{"ids": ids} for ids in answers])

    def _allocate(self, request: Message) -> Message:
        names = [self._handler.allocate(self.resource, list(x.ids)) for x in request.containers]
        return message("Allocations", containers=[{"cdi_devices": [{"name": x}]} for x in names])

    def _pre_start(self, request: Message) -> Message:
        self._handler.pre_start(self.resource, list(request.ids))
        return message("Empty")


def _device(offer: Offer) -> dict[str, Any]:
    name, is_healthy, numa_node = offer
    device: dict[str, Any] = {"id": name, "health": "Healthy" if is_healthy else "Unhealthy"}
    if numa_node is not None and numa_node >= 0:
        device["topology"] = {"nodes": [{"id": numa_node}]}
    return device


def _explained(method: Callable[[Message], Message]) -> Callable[..., Message]:
    def handle(request: Message, context: grpc.ServicerContext) -> Message:
        try:
            return method(request)
        except GpuyardError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpuyard: {error.cause}")

    return handle
