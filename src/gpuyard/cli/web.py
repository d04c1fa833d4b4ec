"""`web`."""

import signal
import sys

import click

from gpuyard.cli.common import Options
from gpuyard.cli.hardware import cluster_of, cluster_options
from gpuyard.model.errors import InvalidInput, quote


@click.command()
@click.option(
    "--listen",
    "address",
    default="127.0.0.1:9472",
    metavar="ADDRESS",
    show_default=True,
    help="HOST:PORT, or :PORT for every interface.",
)
@click.option(
    "--allow-host",
    "names",
    metavar="NAME",
    multiple=True,
    help="Another name under which browsers reach it, such as a proxy's. Repeat it for more.",
)
@cluster_options
@click.pass_obj
def web(options: Options, address: str, names: tuple[str, ...]) -> None:
    """Serve a read-only page of the GPUs, the queue and the week."""
    from gpuyard.system.serving import listen, log, start_logging
    from gpuyard.web.host import HostSource
    from gpuyard.web.server import OwnHosts, host_in, serve

    for name in (each for each in names if "*" in each or not host_in(each)):
        raise InvalidInput(
            f"--allow-host: {quote(name)} is no host name", "Write one such as gpus.example.org."
        )
    if options.on:
        cluster = cluster_of(options)
        from gpuyard.web.cluster import ClusterSource

        look = ClusterSource(cluster).look
    else:
        look = HostSource(options.settings()).look
    opened = listen(address, "--listen")
    hosts = OwnHosts.of(opened, [*names, address])
    start_logging()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    name, port = opened.getsockname()[:2]
    log.info("serving http://%s:%d/", f"[{name}]" if ":" in name else name, port)
    if not hosts.is_on_loopback:
        log.warning("there is no login: whoever can reach that address sees users' and jobs' names")
    serve(opened, hosts, look)
