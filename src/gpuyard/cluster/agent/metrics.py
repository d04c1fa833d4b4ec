"""The node's metrics, with what only the agent knows of its cards."""

from msgspec.structs import replace

from gpuyard.cluster.agent.agent import Agent
from gpuyard.cluster.config import Config
from gpuyard.cluster.service import in_background
from gpuyard.metrics.endpoint import Endpoint
from gpuyard.metrics.host import HostMetrics
from gpuyard.model.devices import Device, Inventory, Reading
from gpuyard.node.context import NodeContext


def as_the_agent_sees(fresh: Inventory, known: Inventory, config: Config) -> Inventory:
    """Add the faults that the agent remembers, such as Xids, and leave out the excluded cards."""
    cards = {
        card.id: card
        for card in fresh.devices
        if {card.id, str(card.index)}.isdisjoint(config.exclude_devices)
    }
    for card in (each for each in known.devices if each.health == "unhealthy"):
        cards[card.id] = replace(cards.get(card.id) or _unread(card), health="unhealthy")
    return replace(fresh, devices=tuple(cards.values()))


def _unread(device: Device) -> Device:
    return replace(device, reading=Reading(), partitions=tuple(map(_unread, device.partitions)))


def start(endpoint: Endpoint, ctx: NodeContext, node: str, agent: Agent, config: Config) -> None:
    host = HostMetrics(
        ctx,
        node,
        endpoint.hami_names,
        component="agent",
        amend=lambda fresh: as_the_agent_sees(fresh, agent.hardware.found, config),
        cordoned_elsewhere=agent.cordoned_on_node,
    )
    in_background(endpoint.serve, host.scrape)
