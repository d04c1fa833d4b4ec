"""`cordon` and `uncordon`."""

import os
from collections.abc import Mapping, Sequence

import click

from gpuyard.cli.common import Options, complete_devices, say
from gpuyard.ledger.cordons import Cordon
from gpuyard.model.devices import Inventory
from gpuyard.model.errors import InvalidField, InvalidInput
from gpuyard.model.text import printable, valid_unicode
from gpuyard.node.context import NodeContext
from gpuyard.placement.resolve import find
from gpuyard.system.procfs import user_name

_LONGEST_REASON = 200
_cards_argument = click.argument(
    "cards", nargs=-1, required=True, metavar="ID...", shell_complete=complete_devices
)


@click.command()
@_cards_argument
@click.option("--reason", default="", metavar="TEXT", help="Shown to whoever waits for them.")
@click.pass_obj
def cordon(options: Options, cards: Sequence[str], reason: str) -> None:
    """Start nothing new on these cards. What runs on them stays."""
    if len(reason) > _LONGEST_REASON:
        raise InvalidInput("--reason: is too long", f"Use up to {_LONGEST_REASON} characters.")
    ctx = options.reconciled_context()
    inventory, reason = ctx.inventory(), printable(valid_unicode(reason.strip()))
    by = printable(valid_unicode(os.environ.get("SUDO_USER") or user_name(ctx.uid)))[:64]
    ids = [_card_id(inventory, word) for word in cards]
    _change(ctx, {each: Cordon(card_id=each, by=by, reason=reason) for each in ids})
    for entry in ctx.ledger.read().bookings():
        if labels := {x.device_label: None for x in entry.grants or () if x.card_id in ids}:
            say(f"{entry.title} is still running on GPU {','.join(labels)}")


@click.command()
@_cards_argument
@click.pass_obj
def uncordon(options: Options, cards: Sequence[str]) -> None:
    """Put cordoned cards back in service."""
    ctx = options.reconciled_context()
    inventory, cordoned = ctx.inventory(), ctx.cordons.read()
    # One that has left the host is still known by its id.
    ids = (word if word in cordoned else _card_id(inventory, word) for word in cards)
    _change(ctx, dict.fromkeys(ids))


def _card_id(inventory: Inventory, word: str) -> str:
    try:
        device = find(inventory, word, None, "card")
    except InvalidField as error:
        raise InvalidInput(error.problem, error.remedy) from None
    for card in (card for card in inventory.devices if device in card.partitions):
        raise InvalidInput(f"{word} is a partition", f"Name its card, {inventory.label(card)}.")
    return device.id


def _change(ctx: NodeContext, by_card_id: Mapping[str, Cordon | None]) -> None:
    with ctx.ledger.transaction() as ledger:
        ctx.cordons.change(by_card_id)
        ledger.changed = True
    for card_id in by_card_id:
        click.echo(printable(card_id))
