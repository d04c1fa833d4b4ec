"""`kube scheduler`: following the cluster, and serving the extender and the webhook."""

import asyncio
import gc
import ipaddress
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api, Follower
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish, wish_of
from gpuyard.cluster.scheduler import hiding, metrics, task_variables
from gpuyard.cluster.scheduler.controller import STEP_SECONDS, Controller
from gpuyard.cluster.scheduler.extender import BindArgs, Extender, FilterArgs, PreemptArgs
from gpuyard.cluster.scheduler.nodes import needs_of
from gpuyard.cluster.scheduler.patches import Review
from gpuyard.cluster.scheduler.webhook import Webhook
from gpuyard.cluster.service import in_background, log
from gpuyard.metrics.endpoint import Endpoint
from gpuyard.model.errors import ClusterError, InvalidField, InvalidInput, quote
from gpuyard.placement.cluster.fleet import Pod
from gpuyard.system.serving import listen

T = TypeVar("T")
# Without nodeCacheCapable a request carries whole nodes. A pod is at most 3 MiB.
_MOST_EXTENDER_BYTES, _MOST_REVIEW_BYTES = 32 << 20, 8 << 20
# A filter call waits this long to hear which node kube-scheduler chose for the pod before it.
_CHOICE_SECONDS = 0.1
_LEASE_SECONDS = 2
# The policy starts from this many of the pods that are already placed.
_PODS_TO_LEARN_FROM = 2048
# Go's clients keep a connection for 90 s, and do not repeat a POST on one that we have closed.
_KEEP_ALIVE_SECONDS = 120


def follow_cluster(api: Api, extender: Extender) -> None:
    """Follow the cluster's changes. Nodes come first, so that each pod is booked once."""
    state, controller, stop = extender.state, extender.controller, threading.Event()
    earlier: deque[tuple[str, Pod, Wish]] = deque(maxlen=_PODS_TO_LEARN_FROM)

    def pod_changed(pod: objects.Pod) -> None:
        controller.pod_changed(pod)
        if not extender.is_ready and pod.spec.node_name and len(earlier) < _PODS_TO_LEARN_FROM:
            with suppress(InvalidField):
                if (wish := wish_of(pod, extender.config)).requests:
                    earlier.append((pod.metadata.uid, needs_of(state.amounts_of(pod)), wish))

    def locked(work: Callable[[T], object]) -> Callable[[T], None]:
        def run(value: T) -> None:
            with extender.lock:
                work(value)

        return run

    def follow(path: str, follower: Follower[Any]) -> None:
        has_listed = threading.Event()

        def listed(uids: set[str]) -> None:
            follower.listed(uids)
            has_listed.set()

        own = Follower(
            kind=follower.kind,
            changed=locked(follower.changed),
            gone=locked(follower.gone),
            listed=locked(listed),
        )
        in_background(api.follow, path, {}, own, stop)
        has_listed.wait()

    quotas, budgets = state.quotas, state.budgets
    follow(
        "/apis/policy/v1/poddisruptionbudgets",
        Follower(
            kind=objects.Budget, changed=budgets.set, gone=budgets.remove, listed=budgets.keep
        ),
    )
    follow(
        "/api/v1/resourcequotas",
        Follower(kind=objects.Quota, changed=quotas.set, gone=quotas.remove, listed=quotas.keep),
    )
    follow(
        "/api/v1/nodes",
        Follower(
            kind=objects.Node,
            changed=state.node_changed,
            gone=lambda node: state.node_gone(node.metadata.name),
            listed=state.nodes_listed,
        ),
    )
    follow(
        "/api/v1/pods",
        Follower(
            kind=objects.Pod,
            changed=pod_changed,
            gone=controller.pod_gone,
            listed=controller.pods_listed,
        ),
    )
    with extender.lock:
        while earlier:
            extender.chooser.learn(*earlier.popleft())
        # A full collection of what a large cluster needs would hold a decision up for 100 ms.
        gc.freeze()
        extender.is_ready = True
        log.info(
            "ready: %d nodes with devices, %d pods", len(state.fleet.row_of), len(state.residents)
        )


def run_controller(api: Api, extender: Extender, lease_path: str | None) -> None:
    """Read the cluster, and keep acting on it. Without a lease this is the only replica."""
    follow_cluster(api, extender)
    if lease_path:
        in_background(_keep_following_lease, extender.controller, lease_path)
    else:
        with extender.lock:
            extender.controller.lead()
    while True:
        time.sleep(STEP_SECONDS)
        extender.controller.step()


def _keep_following_lease(controller: Controller, path: str) -> None:
    problem = ""
    while True:
        try:
            controller.follow_lease(path, socket.gethostname())
        except ClusterError as error:
            # kube-scheduler makes the lease when it first leads.
            if error.status != 404 and problem != (problem := error.cause):
                log.warning("cannot read %s: %s", path, problem)
        time.sleep(_LEASE_SECONDS)


def _lease_path(lease: str) -> str:
    namespace, _, name = lease.partition("/")
    if not (namespace and name):
        raise InvalidInput(f"--lease: {quote(lease)} is not possible", "Write NAMESPACE/NAME.")
    namespace, name = objects.segment(namespace), objects.segment(name)
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}"


def route(
    path: str,
    kind: type[T],
    answer: Callable[[T], object],
    awaits: Callable[[], "Future[None] | None"] = lambda: None,
    then: Callable[[], None] | None = None,
) -> Route:
    """Make a JSON route. An answer may be a future.

    `awaits` gives a future to wait for briefly first, and `then` runs once the reply is sent.
    """
    decoder = msgspec.json.Decoder(kind)

    async def afterwards(work: Callable[[], None]) -> None:
        work()  # On the loop: a thread would cost more than the work.

    async def handle(request: Request) -> Response:
        try:
            given = decoder.decode(await request.body())
            if earlier := awaits():
                await asyncio.wait([asyncio.wrap_future(earlier)], timeout=_CHOICE_SECONDS)
            if isinstance(reply := answer(given), Future):
                reply = await asyncio.shield(asyncio.wrap_future(reply))
        except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
            return PlainTextResponse(f"cannot read the request: {error}\n", 400)
        task = BackgroundTask(afterwards, then) if then else None
        return Response(msgspec.json.encode(reply), media_type="application/json", background=task)

    return Route(path, handle, methods=["POST"])


def _probes(extender: Extender) -> list[Route]:
    def probe(is_well: Callable[[], bool]) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return PlainTextResponse(*(("ok\n", 200) if is_well() else ("not ready\n", 503)))

        return handle

    return [
        Route("/healthz", probe(lambda: True)),
        Route("/readyz", probe(lambda: extender.is_ready)),
    ]


def extender_app(extender: Extender) -> Starlette:
    routes = [
        route(
            "/filter", FilterArgs, extender.filter, lambda: extender.choice, extender.prepare_next
        ),
        route("/prioritize", FilterArgs, extender.prioritize),
        route("/bind", BindArgs, extender.bind),
        route("/preempt", PreemptArgs, extender.preempt),
        *_admission(extender),
    ]
    return Starlette(routes=[*routes, *_probes(extender)], max_body_size=_MOST_EXTENDER_BYTES)


def _admission(extender: Extender) -> list[Route]:
    config, view = extender.config, extender.view
    return [
        route("/mutate", Review, Webhook(config, view).review),
        route("/hide", Review, lambda given: hiding.review(given, config, view)),
        route("/task", Review, task_variables.review),
    ]


def webhook_app(extender: Extender) -> Starlette:
    routes = [*_admission(extender), *_probes(extender)]
    return Starlette(routes=routes, max_body_size=_MOST_REVIEW_BYTES)


def server_for(app: Starlette, **tls: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
        **tls,
    )
    config.load()
    return uvicorn.Server(config)


def run(servers: Sequence[tuple[uvicorn.Server, socket.socket]]) -> None:
    async def serve_all() -> None:
        await asyncio.gather(*(server.serve([opened]) for server, opened in servers))

    asyncio.run(serve_all())


def serve(
    api: Api,
    config: Config,
    address: str,
    tls: tuple[str, str, str] | None,
    endpoint: Endpoint | None = None,
    lease: str | None = None,
) -> None:
    """Run the extender and the webhook. `tls` is the webhook's address, certificate and key."""
    lease_path = _lease_path(lease) if lease else None
    extender, opened = Extender(api, config), listen(address, "--listen")
    if not ipaddress.ip_address(opened.getsockname()[0]).is_loopback:
        raise InvalidInput(
            f"--listen: {address} is not on loopback, and whoever reaches it could bind pods",
            "Run it beside its kube-scheduler, on 127.0.0.1.",
        )
    servers = [(server_for(extender_app(extender)), opened)]
    if tls:
        try:
            secure = server_for(webhook_app(extender), ssl_certfile=tls[1], ssl_keyfile=tls[2])
        except (OSError, ssl.SSLError) as error:
            cause = f"cannot use {tls[1]} with {tls[2]}: {error}"
            raise InvalidInput(cause, "Give a certificate and its key, in PEM.") from None
        servers.append((secure, listen(tls[0], "--webhook-listen")))
    if endpoint:
        metrics.start(endpoint, extender)
    in_background(run_controller, api, extender, lease_path)
    run(servers)
