"""Pods in the host's ledger, which has the last word on every grant."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.access.shares import NO_LIMITER
from gpuyard.backends.kubernetes.naming import Note
from gpuyard.clients.kube.objects import Metadata, Pod
from gpuyard.cluster import aliases, dialect
from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.kubelet import Assignment, Folders
from gpuyard.cluster.config import Config
from gpuyard.ledger import timings
from gpuyard.ledger.entries import Entry, Holder
from gpuyard.model.errors import GpuyardError, InvalidField
from gpuyard.model.names import DEFAULT_NAMESPACE
from gpuyard.model.requests import Grant, Request
from gpuyard.node import shares
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.allocator import place_together
from gpuyard.placement.host import OWN_HOLDER, Host, Uses
from gpuyard.placement.refusal import Refusal

Plan = tuple[Sequence[Request], Sequence[Grant]]
LIFELINE = "kube-agent"
# A pod's program is in an image that only the runtime can read.
_NOT_SEEN = "no process of it has yet been seen with the limiter"


def holder(folders: Folders, claim_users: Sequence[str] = ()) -> Holder:
    return Holder(
        lifeline=LIFELINE, pods_folder=f"{folders.kubelet_root}/pods", pods=tuple(claim_users)
    )


def priority_of(pod: Pod) -> int:
    with suppress(InvalidField):
        given = [dialect.priority_of(place, container) for place, container, _ in pod.members()]
        return max(filter(None, given), default=0)
    return 0


def _owner_of(pod: Pod) -> str:
    with suppress(InvalidField):
        return Note.on(pod).owner
    return ""


def _waiting_since(pod: Pod) -> float:
    """Return when the pod was made. One that ran before it was booked has no known wait."""
    created_at = pod.metadata.created_at if pod.status.phase == "Pending" else None
    return max(min(created_at or math.inf, time.time()), 0)


def book(
    ctx: NodeContext,
    host: Host,
    uid: str,
    meta: Metadata,
    pod: Pod,
    held_by: Holder,
    priority: int,
    plan: Callable[[Uses], Plan],
) -> Entry:
    """Book a pod, or a claim of it. The plan is made inside the transaction. Safe to repeat."""
    began_at = time.monotonic()
    with ctx.ledger.transaction() as ledger:
        if entry := ledger.entries.get(uid):
            return entry
        requests, grants = plan(observe(host, ledger.bookings()).uses)
        for container in {grant.container for grant in grants}:
            slots = (host.by_id.get(g.device_id) for g in grants if g.container == container)
            rows = (ctx.vendors.get(slot.device.vendor) for slot in slots if slot)
            is_held = any(row and row.limiter for row in rows)
            note = _NOT_SEEN if is_held else NO_LIMITER
            grants = shares.with_isolation(grants, container, note)
        entry = Entry(
            id=uid,
            name=meta.name
            if meta.namespace == DEFAULT_NAMESPACE
            else f"{meta.namespace}/{meta.name}",
            backend="kubernetes",
            owner_uid=ctx.uid,
            owner=_owner_of(pod) or meta.namespace,
            priority=priority,
            arrived_at=_waiting_since(pod),
            requests=tuple(requests),
            holder=held_by,
            grants=tuple(grants),
            granted_at=time.time(),
            weight=host.weigh(grants),
        )
        ledger.put(entry)
        timings.record(ctx.folder, time.monotonic() - began_at, ())
    ctx.ledger.keep_backup(entry)
    return entry


def _request_for(grant: Grant, pod: Pod) -> Request:
    container = pod.container(grant.container)
    percent = None if grant.whole else grant.compute_percent
    return Request(
        container=grant.container,
        role=grant.role,
        device_ids=(grant.planned_id,),
        needs_hardware=bool(grant.place),
        may_make_partitions=bool(grant.place),
        memory_bytes=None if grant.whole else grant.memory_bytes,
        compute_percent=percent,
        strict_compute=bool(percent) and dialect.caps_compute(container),
    )


def _placed(host: Host, uses: Uses, requests: Sequence[Request]) -> tuple[Grant, ...]:
    placed = place_together(host, uses, requests)
    if not isinstance(placed, Refusal):
        return placed
    named = [each for each in placed.request.device_ids if each in placed.rejections]
    why = "; ".join(f"{each}: {placed.rejections[each].reason}" for each in named)
    raise GpuyardError(f"no room for {placed.request.describe()} ({why or placed.describe()})")


def as_granted(host: Host, uses: Uses, pod: Pod, grants: Sequence[Grant]) -> Plan:
    """Place each device by its id, with the very amounts that were planned for it."""
    for grant in (each for each in grants if each.planned_id not in host.by_id):
        raise GpuyardError(f"its grant names {grant.planned_id}, which this node does not offer")
    requests = [_request_for(grant, pod) for grant in grants]
    return requests, _placed(host, uses, requests)


def as_running(host: Host, pod: Pod, grants: Sequence[Grant]) -> Plan:
    """Take the grants of a pod that another plugin has started, whether or not there is room."""
    known = [each for each in grants if each.device_id in host.by_id or each.whole]
    labels = {slot.device.id: slot.label for slot in host.slots}
    labelled = [replace(g, device_label=labels.get(g.device_id, g.device_id)) for g in known]
    return [_request_for(grant, pod) for grant in known], labelled


def cards_in_use(cards: Cards, pod: Pod, assigned: Sequence[Assignment]) -> list[Grant]:
    roles = pod.device_roles()
    return [
        Grant(
            container=each.container,
            role=roles[each.container],
            device_id=slot.device.id,
            card_id=slot.card.id,
            device_label="",
            memory_bytes=slot.device.bookable_bytes,
            compute_percent=None,
            isolation="exclusive",
            whole=True,
        )
        for each in assigned
        if each.container in roles
        for slot in cards.given_by_another(each.ids, each.nodes)
    ]


def as_whole_cards(
    host: Host, uses: Uses, cards: Cards, pod: Pod, assigned: Sequence[Assignment], config: Config
) -> Plan:
    """Choose devices for a pod without a grant: whole cards, and what it asks for by an alias."""
    counted = [each for each in assigned if each.resource in config.vendor_of]
    requests, grants = _idle_cards(host, uses, cards, pod, counted, config)
    roles, named = pod.device_roles(), {(each.container, each.resource) for each in assigned}
    by_alias = [
        request
        for place, container, _ in pod.members()
        for vendor in config.rows.values()
        for name, request in dialect.alias_requests(
            place, container, roles[container.name], vendor, config
        )
        if (container.name, name) in named
    ]
    host.book(beside := dict(uses), grants, OWN_HOLDER)
    return [*requests, *by_alias], [*grants, *_placed(host, beside, by_alias)]


def _idle_cards(
    host: Host, uses: Uses, cards: Cards, pod: Pod, assigned: Sequence[Assignment], config: Config
) -> Plan:
    """Choose the cards of the kubelet's ids that are idle, and others in place of the rest."""
    card_uses, roles = cards.uses(uses), pod.device_roles()
    requests, wishes, claimed = [], [], set()
    for each in sorted(assigned, key=lambda each: roles.get(each.container) == "init"):
        vendor, role = config.vendor_of[each.resource], roles.get(each.container, "main")
        request = Request(
            container=each.container,
            role=role,
            vendor=vendor,
            count=len(each.ids),
            steps=config.choosing(vendor).steps,
        )
        idle = [
            card_id
            for card_id in cards.named_by(each.ids & cards.by_slot_id.keys())
            if (card_id not in card_uses or card_uses[card_id].idle)
            and cards.host.by_id[card_id].card.health != "unhealthy"
            and (role == "init" or card_id not in claimed)
        ]
        claimed.update(idle)
        requests.append(request)
        wishes.append(replace(request, include_ids=tuple(idle)))
    chosen = place_together(cards.host, card_uses, wishes)
    if isinstance(chosen, Refusal):
        chosen = _placed(cards.host, card_uses, requests)
    return requests, _with_partitions(host, chosen)


def _with_partitions(host: Host, of_cards: Sequence[Grant]) -> list[Grant]:
    """Replace each partitioned card by all its partitions, or if it has none, by its largest."""
    grants: list[Grant] = []
    for grant in of_cards:
        every = Request(
            container=grant.container, role=grant.role, count=None, device_ids=(grant.card_id,)
        )
        if all(slot.place for slot in host.slots if slot.card.id == grant.card_id):
            every = replace(every, count=1, may_make_partitions=True)
        grants += _placed(host, {}, [every])
    return grants


def by_pod(assigned: Sequence[Assignment], config: Config) -> Mapping[str, list[Assignment]]:
    """Group by pod the assignments of the resources that gpuyard serves."""
    found: dict[str, list[Assignment]] = {}
    for each in (each for each in assigned if aliases.vendor_of(each.resource, config.rows)):
        found.setdefault(each.pod_uid, []).append(each)
    return found
