"""Runner images in a cluster, where the pod must suit whichever node it lands on."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.backends.kubernetes.node_discovery import NodeDiscovery, published
from gpuyard.clients.kube.objects import Node
from gpuyard.images import runners
from gpuyard.images.catalogue import own_platform
from gpuyard.model.containers import Container, ImageChoice
from gpuyard.model.devices import Device
from gpuyard.model.errors import UnfitImage
from gpuyard.model.requests import NO_GPUS
from gpuyard.model.workloads import Workload
from gpuyard.node.context import NodeContext
from gpuyard.placement.filters import names_model

_ARCH_LABEL = "kubernetes.io/arch"
# A card, and the platform of its node.
Found = Sequence[tuple[Device, str]]


def _cards_of(node: Node) -> Found:
    architecture, devices = node.metadata.labels.get(_ARCH_LABEL), published(node)
    platform = f"linux/{architecture}" if architecture else own_platform()
    return [(card.as_device(), platform) for card in (devices.cards if devices else ())]


def resolved(
    ctx: NodeContext, workload: Workload, discovery: NodeDiscovery, *, is_here: bool
) -> tuple[Workload, tuple[ImageChoice, ...]]:
    """Choose images by what our agents publish. `is_here` means a pod pinned to this very host."""
    tags = {x.name: tag for _, x, _ in workload.members() if (tag := runners.parse(x.image or ""))}
    if not tags:
        return workload, ()
    cards = [each for node in discovery.nodes for each in _cards_of(node)]
    if is_here and not cards:
        cards = [(card, own_platform()) for card in ctx.inventory().devices]
    members = [container for _, container, _ in workload.members()]
    changed, choices = {}, []
    for container in (each for each in members if each.name in tags):
        tag, gpus = tags[container.name], container.gpus or NO_GPUS
        # One without devices shares the pull of one that has.
        askers = [x for x in (container, *members) if x.image == container.image and _has_gpus(x)]
        found, vendor = runners.Resolved(str(tag), "as written, since it asks for no device"), None
        if askers or tag.is_open:
            found, vendor = _for_all(tag, _narrowed(cards, (askers or [container])[0], tag))
        if vendor and _has_gpus(container):
            container = replace(container, gpus=replace(gpus, vendor=vendor))
        changed[container.name] = replace(container, image=found.image)
        choices.append(found.as_choice(container.name, tag))
    return replace(
        workload,
        containers=[changed.get(each.name, each) for each in workload.containers],
        init_containers=[changed.get(each.name, each) for each in workload.init_containers],
    ), tuple(choices)


def _has_gpus(container: Container) -> bool:
    return (container.gpus or NO_GPUS).count != 0


def _narrowed(cards: Found, container: Container, tag: runners.Tag) -> Found:
    gpus = container.gpus or NO_GPUS
    return [
        (card, platform)
        for card, platform in cards
        if (gpus.vendor or card.vendor).lower() == card.vendor
        and (not gpus.model or names_model(card.name, gpus.model))
        and tag.backend in (runners.ANY_BACKEND, runners.BACKENDS.get(card.vendor))
    ]


def _for_all(tag: runners.Tag, cards: Found) -> tuple[runners.Resolved, str | None]:
    """Return the image that suits all of the cards, with their vendor if they decided it."""
    by_image: dict[str, runners.Resolved] = {}
    # A large cluster has few kinds of card.
    kinds = {(x.name, x.runtime_version, x.variant, platform): x for x, platform in cards}
    for (*_, platform), card in kinds.items():
        found = runners.resolve(tag, card, platform)
        by_image[found.image] = found
    if len(by_image) == 1:
        return by_image.popitem()[1], cards[0][0].vendor
    why = "no node says that it has such cards"
    if by_image:
        why = f"the cards that it could get need {' and '.join(sorted(by_image))}"
    if tag.is_open:
        remedy = "Narrow them with --node, --vendor or --model, or write the whole tag."
        raise UnfitImage(f"{tag} cannot be resolved: {why}", remedy)
    return runners.Resolved(str(tag), f"as written, since {why}"), None
