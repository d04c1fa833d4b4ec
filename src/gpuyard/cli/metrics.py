"""`metrics`."""

import signal
import socket
import sys

import click

from gpuyard.cli.common import Options

hami_names_option = click.option(
    "--hami-names",
    type=click.Choice(["current", "legacy"]),
    multiple=True,
    help="Add HAMi's metrics, under its current or its legacy names. Repeat it for both.",
)


@click.command()
@click.option("--listen", "address", default="127.0.0.1:9471", metavar="ADDRESS", show_default=True)
@click.option("--once", is_flag=True, help="Print one scrape, and listen nowhere.")
@click.option("--node", metavar="NAME", help="The `node` label. Default: this host's name.")
@hami_names_option
@click.pass_obj
def metrics(
    options: Options, address: str, once: bool, node: str | None, hami_names: tuple[str, ...]
) -> None:
    """Serve devices, workloads and the queue to Prometheus."""
    from gpuyard.metrics.endpoint import Endpoint
    from gpuyard.metrics.host import HostMetrics
    from gpuyard.system.serving import listen, log, start_logging

    start_logging()
    ctx = options.node_context()
    host = HostMetrics(ctx, node or socket.gethostname(), hami_names)
    if once:
        sys.stdout.buffer.write(host.scrape().text())
        return
    opened = listen(address, "--listen")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    name, port = opened.getsockname()[:2]
    log.info(
        "serving http://%s:%d/metrics from the %s ledger in %s",
        f"[{name}]" if ":" in name else name,
        port,
        "shared" if ctx.folder.shared else "private",
        ctx.folder.path,
    )
    Endpoint(opened, hami_names).serve(host.scrape)
