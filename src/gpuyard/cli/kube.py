"""`kube agent`, `kube scheduler` and `kube uninstall`."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from gpuyard.cli.common import Options
from gpuyard.cli.metrics import hami_names_option
from gpuyard.model.errors import GpuyardError, InvalidInput

if TYPE_CHECKING:
    from gpuyard.cluster.config import Config
    from gpuyard.metrics.endpoint import Endpoint

_cluster_config_option = click.option(
    "--cluster-config", metavar="FILE", help="The mode, split count, policy and more, in YAML."
)
_metrics_option = click.option("--metrics-listen", metavar="ADDRESS", help="Serve /metrics here.")


@click.group()
def kube() -> None:
    """The parts that share GPUs on Kubernetes. The Helm chart runs them."""


def _prepare(path: str | None) -> "Config":
    if not all(map(find_spec, ("cryptography", "grpc", "httpx2", "numpy", "starlette", "uvicorn"))):
        raise GpuyardError(
            "kube needs more libraries",
            "In gpuyard's source folder, run: pip install '.[kubernetes]'",
        )
    from gpuyard.cluster.config import read_config
    from gpuyard.system.serving import start_logging

    start_logging()
    return read_config(path)


def _endpoint(address: str | None, hami_names: tuple[str, ...]) -> "Endpoint | None":
    from gpuyard.metrics.endpoint import Endpoint
    from gpuyard.system.serving import listen

    if hami_names and not address:
        raise InvalidInput("--hami-names has no metrics to add to", "Give --metrics-listen too.")
    return Endpoint(listen(address, "--metrics-listen"), hami_names) if address else None


@kube.command()
@click.option("--node", required=True, metavar="NAME", help="This node's name in the cluster.")
@_cluster_config_option
@click.option("--health-listen", metavar="ADDRESS", help="Serve /healthz and /readyz here.")
@_metrics_option
@hami_names_option
@click.option("--host-root", default="", metavar="FOLDER", help="In a pod: where the host's / is.")
@click.option("--kubelet-root", default="/var/lib/kubelet", metavar="FOLDER", show_default=True)
@click.option(
    "--plugin-folder",
    default="/var/lib/kubelet/device-plugins",
    metavar="FOLDER",
    show_default=True,
)
@click.option("--cdi-folder", default="/var/run/cdi", metavar="FOLDER", show_default=True)
@click.option(
    "--daemon-set",
    metavar="NAMESPACE/NAME",
    help="Keep the history beside it, and clear the node when it no longer selects it.",
)
@click.pass_obj
def agent(
    options: Options,
    /,
    node: str,
    cluster_config: str | None,
    health_listen: str | None,
    metrics_listen: str | None,
    hami_names: tuple[str, ...],
    daemon_set: str | None,
    **folders: str,
) -> None:
    """Offer this node's cards to its kubelet, and book them for its pods."""
    if not node:
        raise InvalidInput("--node is empty", "Give the name that `kubectl get nodes` shows.")
    config = _prepare(cluster_config).for_node(node)
    from gpuyard.clients.kube.credentials import connect
    from gpuyard.cluster.agent.kubelet import Folders
    from gpuyard.cluster.agent.main import run

    paths = {name: path and os.path.abspath(path).rstrip("/") for name, path in folders.items()}
    endpoint = _endpoint(metrics_listen, hami_names)
    api, settings = connect(), options.settings()
    run(api, settings, config, node, Folders(**paths), health_listen, endpoint, daemon_set)


@kube.command()
@click.option("--listen", required=True, metavar="ADDRESS", help="The extender's, on loopback.")
@_cluster_config_option
@click.option("--webhook-listen", metavar="ADDRESS", help="Serve the webhook here, with TLS.")
@click.option("--tls-cert", metavar="FILE", help="The webhook's certificate.")
@click.option("--tls-key", metavar="FILE", help="Its key.")
@click.option(
    "--webhook-service", metavar="NAMESPACE/NAME", help="Or make both, and keep them in NAME-tls."
)
@click.option(
    "--runtime-class",
    "runtime_classes",
    multiple=True,
    metavar="NAME",
    help="With that, make this RuntimeClass if it is missing. Repeats.",
)
@click.option(
    "--lease",
    metavar="NAMESPACE/NAME",
    help="kube-scheduler's lease. Only the replica on its holder's host acts.",
)
@_metrics_option
@hami_names_option
def scheduler(
    listen: str,
    cluster_config: str | None,
    webhook_listen: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    webhook_service: str | None,
    runtime_classes: tuple[str, ...],
    lease: str | None,
    metrics_listen: str | None,
    hami_names: tuple[str, ...],
) -> None:
    """Choose nodes and devices for kube-scheduler, and admit pods."""
    tls = (webhook_listen, tls_cert, tls_key) if webhook_listen and tls_cert and tls_key else None
    if webhook_service and (tls_cert or tls_key or not webhook_listen):
        remedy = "Give --webhook-listen, and neither --tls-cert nor --tls-key."
        raise InvalidInput("--webhook-service makes the webhook's certificate", remedy)
    if runtime_classes and not webhook_service:
        raise InvalidInput("--runtime-class needs --webhook-service", "Give that too.")
    if not (tls or webhook_service) and (webhook_listen or tls_cert or tls_key):
        raise InvalidInput(
            "--webhook-listen, --tls-cert and --tls-key go together", "Give all three."
        )
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    config = _prepare(cluster_config)
    from gpuyard.clients.kube.credentials import connect
    from gpuyard.cluster.scheduler.server import serve

    api = connect()
    if webhook_listen and webhook_service:
        from gpuyard.cluster.scheduler.installation import Installation
        from gpuyard.cluster.service import in_background

        installation = Installation(api, webhook_service, runtime_classes)
        tls = webhook_listen, (path := installation.pem_path()), path
        in_background(installation.keep)
    serve(api, config, listen, tls, _endpoint(metrics_listen, hami_names), lease)


@kube.command(hidden=True)
@click.argument("namespace")
@click.argument("name")
def uninstall(namespace: str, name: str) -> None:
    """End the chart's agents and scheduler, and clear the nodes. `helm uninstall` runs it."""
    _prepare(None)
    from gpuyard.clients.kube.credentials import connect
    from gpuyard.cluster import uninstall

    uninstall.uninstall(connect(), namespace, name)
