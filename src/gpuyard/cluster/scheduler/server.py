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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api, Follower
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import Wish, wish_of
from gpuyard.cluster.scheduler import metrics, requeue, webhook
from gpuyard.cluster.scheduler.extender import BindArgs, Extender, FilterArgs, PreemptArgs
from gpuyard.cluster.scheduler.nodes import needs_of
from gpuyard.cluster.service import in_background, log
from gpuyard.metrics.endpoint import Endpoint
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.placement.cluster.fleet import Pod
from gpuyard.system.serving import listen

T = TypeVar("T")
# Without nodeCacheCapable a request carries whole nodes. A pod is at most 3 MiB.
_MOST_EXTENDER_BYTES, _MOST_REVIEW_BYTES = 32 << 20, 8 << 20
_BINDERS = 16
# The policy starts from this many of the pods that are already placed.
_PODS_TO_LEARN_FROM = 2048
# Go's clients keep a connection for 90 s, and do not repeat a POST on one that we have closed.
_KEEP_ALIVE_SECONDS = 120


def follow_cluster(api: Api, extender: Extender) -> None:
    """Follow the cluster's changes. Nodes come first, so that each pod is booked once."""
    state, stop = extender.state, threading.Event()
    earlier: deque[tuple[str, Pod, Wish]] = deque(maxlen=_PODS_TO_LEARN_FROM)

    def pod_changed(pod: objects.Pod) -> None:
        state.pod_changed(pod)
        if not extender.is_ready and len(earlier) < _PODS_TO_LEARN_FROM:
            with suppress(InvalidField):
                if (wish := wish_of(pod, extender.config)).requests:
                    earlier.append((pod.metadata.uid, needs_of(state.amounts_of(pod)), wish))

    def locked(work: Callable[[T], object]) -> Callable[[T], None]:
        def run(value: T) -> None:
            with extender.lock:
                work(value)

        return run

    def follow(path: str, query: dict[str, str], follower: Follower[Any]) -> None:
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
        in_background(api.follow, f"/api/v1/{path}", query, own, stop)
        has_listed.wait()

    quotas = state.quotas
    follow(
        "resourcequotas",
        {},
        Follower(kind=objects.Quota, changed=quotas.set, gone=quotas.remove, listed=quotas.keep),
    )
    follow(
        "nodes",
        {},
        Follower(
            kind=objects.Node,
            changed=state.node_changed,
            gone=lambda node: state.node_gone(node.metadata.name),
            listed=state.nodes_listed,
        ),
    )
    follow(
        "pods",
        {"fieldSelector": "spec.nodeName!="},
        Follower(
            kind=objects.Pod,
            changed=pod_changed,
            gone=lambda pod: state.pod_gone(pod.metadata.uid),
            listed=state.pods_listed,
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


def keep_requeueing(extender: Extender) -> None:
    while True:
        time.sleep(requeue.LOOK_SECONDS)
        extender.requeue_refused()


def route(
    path: str, kind: type[T], answer: Callable[[T], object], pool: ThreadPoolExecutor | None = None
) -> Route:
    """Make a JSON route. An answer that waits for the API server runs in `pool`."""
    decoder = msgspec.json.Decoder(kind)

    async def handle(request: Request) -> Response:
        try:
            given = decoder.decode(await request.body())
            if pool:
                reply = await asyncio.get_running_loop().run_in_executor(pool, answer, given)
            else:
                reply = answer(given)
        except (msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect) as error:
            return PlainTextResponse(f"cannot read the request: {error}\n", 400)
        return Response(msgspec.json.encode(reply), media_type="application/json")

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
        route("/filter", FilterArgs, extender.filter),
        route("/bind", BindArgs, extender.bind, ThreadPoolExecutor(_BINDERS)),
        route("/preempt", PreemptArgs, extender.preempt),
        _mutate(extender),
    ]
    return Starlette(routes=[*routes, *_probes(extender)], max_body_size=_MOST_EXTENDER_BYTES)


def _mutate(extender: Extender) -> Route:
    return route(
        "/mutate", webhook.Review, lambda x: webhook.review(x, extender.config, extender.view)
    )


def webhook_app(extender: Extender) -> Starlette:
    routes = [_mutate(extender), *_probes(extender)]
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
        metrics.start(endpoint, api, extender)
    in_background(follow_cluster, api, extender)
    in_background(keep_requeueing, extender)
    run(servers)
