"""Runner images: each is resolved for one kind of card, and its request is held to that kind."""

from msgspec.structs import replace

from gpuyard.backends.host.images import held_to, idle_grant
from gpuyard.backends.host.scheduler import preview
from gpuyard.backends.host.submission import Prepared
from gpuyard.images import runners
from gpuyard.images.catalogue import own_platform
from gpuyard.model.containers import ImageChoice
from gpuyard.model.devices import Device
from gpuyard.model.errors import UnfitImage
from gpuyard.node.context import NodeContext


def resolved(ctx: NodeContext, prepared: Prepared) -> Prepared:
    """Choose an image for each runner. This comes before the pull, and so before the booking."""
    workload = prepared.spec.workload
    tags = {x.name: tag for _, x, _ in workload.members() if (tag := runners.parse(x.image or ""))}
    cards = {name: idle_grant(prepared, name) for name in tags}
    choices: dict[str, ImageChoice] = {}
    # Those without a device come last, and share the pull of one that has.
    for name in sorted(tags, key=lambda name: not cards[name]):
        asked = str(tag := tags[name])
        if cards[name]:
            prepared, found = _for_a_request(ctx, prepared, name, tag, cards[name][0])
        elif twin := next((each for each in choices.values() if each.asked == asked), None):
            found = runners.Resolved(twin.image, f"as for the container {twin.container}")
        elif not tag.is_open:
            found = runners.Resolved(asked, "as written, since it asks for no device")
        elif devices := prepared.inventory.devices:
            found = runners.resolve(tag, devices[0], own_platform())
        else:
            raise UnfitImage(
                f"{asked} is resolved for a card, and this host has none", "Name a build."
            )
        choices[name] = found.as_choice(name, tag)
    images = {name: choice.image for name, choice in choices.items()}
    statuses = (replace(x, image=images.get(x.name, x.image)) for x in prepared.record.containers)
    return replace(
        prepared,
        spec=replace(prepared.spec, workload=workload.with_images(images)),
        record=replace(prepared.record, containers=tuple(statuses)),
        images=tuple(choices.values()),
    )


def _for_a_request(
    ctx: NodeContext, prepared: Prepared, name: str, tag: runners.Tag, usual: Device
) -> tuple[Prepared, runners.Resolved]:
    by_card: dict[str, runners.Resolved] = {}
    failures: dict[str, UnfitImage] = {}
    for card in (usual, *prepared.inventory.devices):
        try:
            by_card[card.id] = runners.resolve(tag, card, own_platform())
        except UnfitImage as error:
            failures[card.id] = error
    possible = []
    for image in dict.fromkeys(each.image for each in by_card.values()):
        ids = {card_id for card_id, each in by_card.items() if each.image == image}
        if granted := idle_grant(held := held_to(prepared, name, ids), name):
            possible.append((held, by_card[granted[0].id]))
    if not possible:
        raise failures.get(usual.id) or UnfitImage(
            f"no one build of {tag} suits as many cards as {name} asks for", "Ask for fewer."
        )
    if len(possible) > 1:
        view = ctx.ledger.read()
        for held, found in possible:
            entry = held.record.entry
            if preview(ctx, view, held.inventory, entry).grants_of(entry) is not None:
                return held, found
    return possible[0]
