"""`devices`, `topology` and `snapshot`."""

import os
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click
import msgspec

from gpuyard.cli.common import Command, Options, format_option, kept_option, print_json, say
from gpuyard.hardware.detection import read_host
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.cordons import Cordons
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.partition_records import PartitionRecords
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import StateError
from gpuyard.model.requests import at_peak
from gpuyard.model.workloads import KUBERNETES

if TYPE_CHECKING:
    from gpuyard.backends.host.kept import Kept
    from gpuyard.cluster.overview import Cluster, Look


def _ledger_state(settings: Settings) -> tuple[dict[str, Any], Counter[str] | None, "Kept"]:
    """Return where the ledger is and, by device id, the bytes booked and who it is kept for."""
    folder = StateFolder(settings)
    state = {"folder": folder.root, "shared": folder.shared}
    booked: Counter[str] = Counter()
    kept: Kept = {}
    try:
        # Merely looking at the hardware creates no private state.
        if folder.shared or os.path.exists(folder.ledger_file):
            from gpuyard.backends.host.reconcile import reconcile
            from gpuyard.node.context import NodeContext

            view = reconcile(ctx := NodeContext(settings, may_fork=True))
            if view.queue():
                from gpuyard.backends.host.kept import kept_devices

                kept = kept_devices(ctx, view)
            for entry in view.bookings():
                for grant in at_peak(entry.grants or ()):
                    booked.update(
                        dict.fromkeys({grant.device_id, grant.card_id}, grant.memory_bytes or 0)
                    )
    except StateError as error:
        say(error.cause, error.remedy)
        return state, None, kept
    return state, booked, kept


def _devices_document(
    inventory: Inventory, state: dict[str, Any], booked: Counter[str] | None, kept: "Kept"
) -> dict[str, Any]:
    cards = msgspec.to_builtins(inventory.devices)
    for card in cards:
        for device in (card, *card["partitions"]):
            device["booked_bytes"] = None if booked is None else booked[device["id"]]
            device["kept_for"] = kept.get(device["id"])
    return {
        "simulated": inventory.simulated,
        "vendors": inventory.vendors,
        "devices": cards,
        "state": state,
    }


def cluster_options(command: Command) -> Command:
    """Add the options that turn a view of this host into one of a cluster."""
    for option in (
        kept_option(
            "--context", metavar="NAME", help="A kubeconfig's context. It implies --on kubernetes."
        ),
        kept_option("--on", type=click.Choice([KUBERNETES]), help="Show a cluster, not this host."),
    ):
        command = option(command)
    return command


def cluster_of(options: Options) -> "Cluster":
    from gpuyard.backends.kubernetes.contexts import require_libraries

    require_libraries()
    from gpuyard.cluster.overview import Cluster

    return Cluster(options.node_context())


def _show_host(settings: Settings, output_format: str, *, watch: bool) -> None:
    inventory = PartitionRecords(settings).shown_on(lambda: read_host(settings, links=False))
    inventory = Cordons(StateFolder(settings)).shown_on(inventory)
    state, booked, kept = _ledger_state(settings)
    if output_format == "json":
        print_json(_devices_document(inventory, state, booked, kept), one_line=watch)
        return
    from gpuyard.cli.hardware_tables import print_devices

    if watch and sys.stdout.isatty():
        click.clear()
    print_devices(inventory, booked, kept, state["folder"], shared=state["shared"])


def _show_cluster(look: "Look", output_format: str, *, watch: bool) -> None:
    if output_format == "json":
        booked = {(node.name, view.device.id): view.booked_bytes for node, view in look.views()}
        cards = []
        for node in look.nodes.values():
            for card in msgspec.to_builtins(node.inventory.devices):
                for device in (card, *card["partitions"]):
                    device |= {"node": node.name, "booked_bytes": booked[node.name, device["id"]]}
                cards.append(card)
        simulated = any(node.inventory.simulated for node in look.nodes.values())
        print_json({"simulated": simulated, "devices": cards}, one_line=watch)
        return
    from gpuyard.cli.hardware_tables import print_cluster_devices

    if watch and sys.stdout.isatty():
        click.clear()
    print_cluster_devices(look)


@click.command()
@cluster_options
@format_option
@click.option("-w", "--watch", is_flag=True, help="Repeat until Ctrl-C. JSON is one line a time.")
@click.option(
    "--interval",
    "interval_seconds",
    type=click.FloatRange(0.01, 86400),
    default=2,
    metavar="SECONDS",
    help="Time between two looks with --watch. Default 2.",
)
@click.pass_obj
def devices(options: Options, output_format: str, watch: bool, interval_seconds: float) -> None:
    """List the GPUs of this host or a cluster, their use and their bookings."""
    settings, cluster = options.settings(), options.on and cluster_of(options)
    while True:
        if cluster:
            _show_cluster(cluster.look(), output_format, watch=watch)
        else:
            _show_host(settings, output_format, watch=watch)
        if not watch:
            return
        time.sleep(interval_seconds)


@click.command()
@format_option
@click.pass_obj
def topology(options: Options, output_format: str) -> None:
    """Show how GPUs reach each other and the RDMA NICs."""
    inventory = read_host(options.settings(), slow_readings=False)
    if output_format == "table":
        from gpuyard.cli.hardware_tables import print_topology

        print_topology(inventory)
        return
    fields = ("id", "vendor", "index", "pci_address", "numa_node", "cpus")
    print_json(
        {
            "simulated": inventory.simulated,
            "vendors": inventory.vendors,
            "devices": [{key: getattr(card, key) for key in fields} for card in inventory.devices],
            **msgspec.structs.asdict(inventory.topology),
        }
    )


@click.command()
@click.option("--format", type=click.Choice(["json"]), expose_value=False, hidden=True)
@click.option("--mask", is_flag=True, help="Replace ids, names and addresses, as for a bug report.")
@click.pass_obj
def snapshot(options: Options, mask: bool) -> None:
    """Print this host as JSON that --simulate takes."""
    from gpuyard.hardware.snapshots import snapshot_document

    inventory = read_host(options.settings())
    if mask:
        from gpuyard.hardware.masking import masked

        inventory = masked(inventory)
    print_json(snapshot_document(inventory))
