"""Pods that reach a node without a grant, as another scheduler's do. They get whole cards."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster.config import Config
from gpuyard.cluster.dialect import requests_of
from gpuyard.cluster.scheduler.quotas import Charge, least_charge
from gpuyard.model.errors import InvalidField
from gpuyard.model.requests import Grant, Request
from gpuyard.placement.allocator import place_together
from gpuyard.placement.filters import FILTERS
from gpuyard.placement.host import IDLE, Host, Slot, Uses
from gpuyard.placement.refusal import Refusal


def whole_requests(pod: Pod, config: Config) -> list[Request]:
    """Return the pod's requests as its agent will serve them."""
    try:
        asked = list(requests_of(pod, config))
    except InvalidField:
        return []
    return [replace(x, memory_bytes=None, memory_percent=None, compute_percent=None) for x in asked]


def likely_cards(host: Host, uses: Uses, requests: Sequence[Request]) -> Sequence[Grant]:
    """Return idle cards for the requests and, where too few are idle, the least used others."""
    left = dict(sorted(uses.items(), key=lambda item: -len(item[1].holders)))
    while isinstance(placed := place_together(host, left, requests), Refusal):
        if placed.permanent or not left:
            return ()
        left.popitem()
    return placed


def most_charge(requests: Sequence[Request], kinds: Iterable[Slot]) -> Charge:
    """Return the charge for the largest devices of these kinds that the requests could get."""
    slots, largest = list(kinds), []
    for request in requests:
        usable = (slot for slot in slots if not FILTERS["selected"](slot, IDLE, request))
        if size_bytes := max((slot.device.bookable_bytes or 0 for slot in usable), default=0):
            largest.append(replace(request, memory_bytes=size_bytes, compute_percent=100))
    return least_charge(largest)
