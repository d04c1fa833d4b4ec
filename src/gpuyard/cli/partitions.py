"""`partition list`, `create` and `delete`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from gpuyard.cli.common import Options, complete_devices, format_option, print_json
from gpuyard.model.errors import InvalidInput
from gpuyard.model.requests import MOST_DEVICES, Gpus
from gpuyard.model.units import format_bytes, format_ranges

if TYPE_CHECKING:
    from gpuyard.backends.host.manual_partitions import Listed, Listing


@click.group()
def partition() -> None:
    """MIG instances and other partitions. `run --isolation hardware` makes its own."""


@partition.command("list")
@format_option
@click.pass_obj
def list_partitions(options: Options, output_format: str) -> None:
    """List the partitions, and those that could be made now."""
    from gpuyard.backends.host.manual_partitions import listing

    found = listing(options.reconciled_context())
    (print_json if output_format == "json" else _print_listing)(found)


@partition.command()
@click.argument("profile", required=False)
@click.option("--gpu-memory", "memory", metavar="8Gi|25%", help="The smallest profile with this.")
@click.option("--count", type=click.IntRange(1, MOST_DEVICES), default=1, help="All, or none.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="ID",
    shell_complete=complete_devices,
    help="Choose only among these cards. Repeats.",
)
@format_option
@click.pass_obj
def create(
    options: Options,
    profile: str | None,
    memory: str | None,
    count: int,
    devices: Sequence[str],
    output_format: str,
) -> None:
    """Make a partition that stays until it is deleted, such as 3g.40gb, and print its id."""
    from gpuyard.backends.host import manual_partitions
    from gpuyard.cli.run_flags import naming_flags
    from gpuyard.model.errors import InvalidField

    if (profile is None) == (memory is None):
        raise InvalidInput("say how large it is", "Give either a profile or --gpu-memory.")
    ctx = options.reconciled_context()
    with naming_flags():
        try:
            gpus = Gpus(count=count, memory=memory, devices=devices, isolation="hardware")
            ids = manual_partitions.create(ctx, gpus, profile)
        except InvalidField as error:
            if error.field == "profile":
                raise InvalidInput(error.cause, error.remedy) from None
            raise error.under("gpus") from None
    if output_format == "json":
        print_json([each for each in manual_partitions.listing(ctx).partitions if each.id in ids])
    else:
        click.echo("\n".join(ids))


@partition.command()
@click.argument("names", metavar="ID...", nargs=-1, required=True, shell_complete=complete_devices)
@format_option
@click.pass_obj
def delete(options: Options, names: Sequence[str], output_format: str) -> None:
    """Destroy idle partitions that `partition create` made, and print their ids."""
    from gpuyard.backends.host import manual_partitions

    ctx = options.reconciled_context()
    inventory = ctx.inventory()
    ids = list(dict.fromkeys(manual_partitions.resolve_partition(inventory, x) for x in names))
    for device_id in ids:
        manual_partitions.delete(ctx, device_id)
        if output_format == "table":
            click.echo(device_id)
    if output_format == "json":
        print_json(ids)


def _row(each: "Listed") -> list[str | None]:
    slices = None if each.start is None else range(each.start, each.start + (each.size or 0))
    return [
        each.label,
        each.card_label,
        each.profile,
        format_bytes(each.memory_bytes) if each.memory_bytes else None,
        format_ranges(slices or ()),
        each.made_by,
        ", ".join(each.held_by),
        each.id,
    ]


def _print_listing(found: "Listing") -> None:
    from gpuyard.cli.hardware_tables import SIMULATED_NOTE
    from gpuyard.cli.tables import UNKNOWN, print_lines, print_notes, print_table

    print_table(
        ("INDEX", "CARD", "PROFILE", "MEMORY", "SLICES", "MADE BY", "HELD BY", "ID"),
        ([cell or UNKNOWN for cell in _row(each)] for each in found.partitions),
    )
    if found.profiles:
        print_lines([""])
        print_table(
            ("CARD", "PROFILE", "MEMORY", "SMS", "SIZE", "CAN START AT"),
            (
                (
                    each.card_label,
                    each.profile,
                    format_bytes(each.memory_bytes),
                    str(each.compute_units),
                    str(each.size),
                    format_ranges(each.free_starts) or UNKNOWN,
                )
                for each in found.profiles
            ),
        )
    notes = [f"None is made on {card_id}: {why}." for card_id, why in found.reasons.items()]
    print_notes(notes + [SIMULATED_NOTE] * found.simulated)
