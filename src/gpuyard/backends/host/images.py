"""Keeping a container from the cards that its image says it cannot run on."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpuyard.backends.host.submission import Prepared
from gpuyard.images.compatibility import doubts
from gpuyard.model.containers import Container, ImageChoice
from gpuyard.model.devices import Device
from gpuyard.model.errors import UnfitImage
from gpuyard.node.context import NodeContext
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import Host
from gpuyard.placement.refusal import Refusal


def held_to(prepared: Prepared, name: str, card_ids: Collection[str]) -> Prepared:
    others = tuple(x.id for x in prepared.inventory.devices if x.id not in card_ids)
    entry = prepared.record.entry
    requests = tuple(
        replace(x, excluded_ids=(*x.excluded_ids, *others)) if x.container == name else x
        for x in entry.requests
    )
    record = replace(prepared.record, entry=replace(entry, requests=requests))
    return replace(prepared, record=record)


def idle_grant(prepared: Prepared, name: str) -> list[Device]:
    """List the cards that a container would get if all were idle and well, if it ever fits."""
    inventory = prepared.inventory
    well = {
        card.id: replace(
            card,
            health="healthy",
            partitions=tuple(replace(each, health="healthy") for each in card.partitions),
        )
        for card in inventory.devices
    }
    requests = [each for each in prepared.record.entry.requests if each.container == name]
    placed = place_together(Host(replace(inventory, devices=tuple(well.values()))), {}, requests)
    return [] if isinstance(placed, Refusal) else [well[grant.card_id] for grant in placed]


def fitted(
    ctx: NodeContext, prepared: Prepared, declared: Mapping[str, Mapping[str, str]]
) -> Prepared:
    """Keep each container to the cards that suit its image, whose variables `declared` has."""
    for _, container, _ in prepared.spec.workload.members() if ctx.settings.check_images else ():
        if (variables := declared.get(container.image or "")) is not None:
            prepared = _fitted(prepared, container, {**variables, **container.env})
    return prepared


def _fitted(prepared: Prepared, container: Container, env: Mapping[str, str]) -> Prepared:
    name, image, cards = container.name, container.image or "", prepared.inventory.devices
    found = {card.id: doubts(env, card) for card in cards}
    if not any(found.values()) or not (usual := idle_grant(prepared, name)):
        return prepared
    certain = {key: x for key, each in found.items() for x in each if x.is_certain}
    # What it declares is about one vendor, so the cards of another are no way out.
    vendors = {card.vendor for card in cards if card.id in certain}
    warnings = []
    if usual[0].vendor in vendors or any(card.id in certain for card in usual):
        fit = {card.id for card in cards if card.vendor in vendors and card.id not in certain}
        prepared = held_to(prepared, name, fit)
        ruled_out = [certain[card.id] for card in usual if card.id in certain]
        if not (usual := idle_grant(prepared, name)):
            doubt = (ruled_out or list(certain.values()))[0]
            remedy = f"{doubt.remedy} To try it anyway, set GPUYARD_CHECK_IMAGES=false."
            raise UnfitImage(f"{image} {doubt.problem}", remedy)
        warnings += [f"{image} {each.problem}. It gets other cards." for each in ruled_out]
    elif certain:
        prepared = held_to(prepared, name, found.keys() - certain.keys())
    warnings += [f"{image} {x.problem}. {x.remedy}" for card in usual for x in found[card.id]]
    if not warnings:
        return prepared
    choices = {each.container: each for each in prepared.images}
    choice = choices.get(name) or ImageChoice(container=name, asked=image, image=image)
    choices[name] = replace(choice, warnings=tuple(dict.fromkeys((*choice.warnings, *warnings))))
    return replace(prepared, images=tuple(choices.values()))
