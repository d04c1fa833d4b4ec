"""DRA claims, booked in the same ledger and given the same edits as a device plugin's pods."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from gpuyard.backends.kubernetes.annotations import Holding
from gpuyard.backends.kubernetes.claims import COMPUTE, MEMORY, Claim
from gpuyard.backends.kubernetes.naming import DRA_DRIVER, collection, dra_device_name
from gpuyard.clients.kube.api import Api
from gpuyard.clients.kube.objects import Container, Pod, segment
from gpuyard.cluster.agent import bookings, specs
from gpuyard.cluster.agent.kubelet import CDI_KIND, Assignment, Folders
from gpuyard.cluster.agent.pods import Pods, Scene
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.liveness import pod_is_gone
from gpuyard.model.errors import ClusterError, GpuyardError
from gpuyard.model.names import split
from gpuyard.model.requests import Grant
from gpuyard.node import partitions
from gpuyard.node.context import NodeContext

# Stands for all of a claim's requests, whose own names are in lower case.
_ALL = "ALL"


class Claims:
    """The node's DRA claims. A grant's `container` is a request of the claim, or all of them."""

    def __init__(self, api: Api, ctx: NodeContext, node: str, folders: Folders, pods: Pods) -> None:
        self._api, self._ctx, self._node, self._folders, self._pods = (
            api,
            ctx,
            node,
            folders,
            pods,
        )

    def _read(self, namespace: str, name: str, uid: str) -> Claim | None:
        try:
            claim = self._api.get(
                f"{collection('ResourceClaim', namespace)}/{segment(name)}", Claim
            )
        except ClusterError as error:
            if error.status != 404:
                raise
            return None
        return claim if claim.metadata.uid == uid else None

    def prepare(self, scene: Scene, namespace: str, name: str, uid: str) -> list[dict[str, object]]:
        """Book a claim and write its CDI specs. A repeat makes again whatever a reboot has lost."""
        if (claim := self._read(namespace, name, uid)) is None:
            raise GpuyardError(f"there is no claim {namespace}/{name} with that UID")
        users = self._pods.among(claim.pod_uids)
        with self._pods.booking, ExitStack() as reporting:
            for pod in users:
                reporting.enter_context(self._pods.reporting(pod))
            by_request = self._is_used_by_request(users, namespace, name)
            entry = self._book(scene, claim, _grants(scene, claim, self._node, by_request), users)
            self._write(scene, entry, users)
        return [
            {
                "request_names": [] if grant.container == _ALL else [grant.container],
                "pool_name": self._node,
                "device_name": dra_device_name(grant.planned_id),
                "cdi_device_ids": [_assignment(uid, grant.container).cdi_name],
            }
            for grant in entry.grants or ()
        ]

    def _is_used_by_request(self, users: Sequence[Pod], namespace: str, name: str) -> bool:
        """Whether containers use the claim by request.

        A container with several claims is refused, since two sets of limits could not both hold in
        it.
        """
        booked = {split(e.name) for e in self._ctx.ledger.read().bookings() if e.holder.pods}
        requests = []
        for pod, container in _claiming(users, name):
            uses = pod.claims_of(container)
            ours = [request for own, request in uses if own == name or (namespace, own) in booked]
            if len(ours) > 1:
                raise GpuyardError(f"container {container.name} has several claims of this driver")
            requests += ours
        return any(requests)

    def _write(self, scene: Scene, entry: Entry, users: Sequence[Pod]) -> None:
        pod, container = next(_claiming(users, split(entry.name)[1]), (Pod(), Container()))
        # A partition that cannot be made again is this claim's trouble, and not the node's.
        entry, inventory = partitions.provide(self._ctx, entry, scene.host.inventory)
        with self._pods.preparing():
            for assigned in _assignments(entry):
                specs.write(self._ctx, self._folders, inventory, entry, assigned, container, pod)

    def _book(
        self, scene: Scene, claim: Claim, grants: Sequence[Grant], users: Sequence[Pod]
    ) -> Entry:
        """Book a claim, in place of any earlier allocation of it that differs."""
        old = self._ctx.ledger.read().entries.get(claim.metadata.uid)
        if old and _amounts(old.grants or ()) != _amounts(grants):
            self.unprepare(old.id)
        holder, pod = bookings.holder(self._folders, claim.pod_uids), users[0] if users else Pod()
        return bookings.book(
            self._ctx,
            scene.host,
            claim.metadata.uid,
            claim.metadata,
            pod,
            holder,
            0,
            lambda uses: bookings.as_granted(scene.host, uses, pod, grants),
        )

    def unprepare(self, uid: str) -> None:
        """Release a claim's booking, if it has one."""
        with self._pods.booking:
            with self._ctx.ledger.transaction() as ledger:
                if (entry := ledger.entries.get(uid)) and entry.holder.pods:
                    self._pods.usage.track([entry])
                    ledger.delete(uid)
            self._pods.sweep()

    def reconcile(self, scene: Scene) -> None:
        """Bring booked claims in line with their pods.

        A kubelet prepares a claim only for a pod's sandbox, and can forget to unprepare it.
        """
        for entry in (each for each in self._ctx.ledger.read().bookings() if each.holder.pods):
            paths = (specs.path_of(self._folders, each) for each in _assignments(entry))
            with suppress(GpuyardError):
                if pod_is_gone(entry):
                    self._pass_on(entry)
                elif not all(map(os.path.exists, paths)) or _lacks_partitions(scene, entry):
                    users = self._pods.among(entry.pod_uids)
                    with self._pods.booking:
                        if now := self._ctx.ledger.read().entries.get(entry.id):
                            self._write(scene, now, users)

    def _pass_on(self, entry: Entry) -> None:
        """Pass a claim to the pods that have joined it since, or release it if there are none."""
        claim = self._read(*split(entry.name), entry.id)
        if users := self._pods.among(claim.pod_uids if claim else ()):
            holder = bookings.holder(self._folders, [pod.local_uid for pod in users])
            self._ctx.ledger.amend(entry.id, lambda now: replace(now, holder=holder))
        else:
            self.unprepare(entry.id)


def _lacks_partitions(scene: Scene, entry: Entry) -> bool:
    present = {device.id for device in scene.host.inventory.walk()}
    return any(grant.place and grant.device_id not in present for grant in entry.grants or ())


def _claiming(pods: Sequence[Pod], name: str) -> Iterator[tuple[Pod, Container]]:
    """Yield the containers that use a claim, each pod's main ones first."""
    for pod in pods:
        for container in (*pod.spec.containers, *pod.spec.init_containers):
            if any(own == name for own, _ in pod.claims_of(container)):
                yield pod, container


def _assignment(uid: str, group: str) -> Assignment:
    return Assignment(uid, group, "", frozenset(), f"{CDI_KIND}=c{uid}-{group}")


def _assignments(entry: Entry) -> set[Assignment]:
    return {_assignment(entry.id, grant.container) for grant in entry.grants or ()}


def _amounts(grants: Sequence[Grant]) -> set[object]:
    return {
        (g.container, g.planned_id, g.whole or g.memory_bytes, g.compute_percent) for g in grants
    }


def _grants(scene: Scene, claim: Claim, node: str, by_request: bool) -> list[Grant]:
    slots = {dra_device_name(slot.device.id): slot for slot in scene.host.slots}
    grants: dict[tuple[str, int], Grant] = {}
    for result in (each for each in claim.results if each.driver == DRA_DRIVER):
        if result.pool != node or result.device not in slots:
            raise GpuyardError(f"its device {result.pool}/{result.device} is not on this node")
        if result.admin_access:
            raise GpuyardError("adminAccess is not offered")
        slot, group = slots[result.device], result.request.partition("/")[0] if by_request else _ALL
        if (group, slot.position) in grants:
            raise GpuyardError(f"it has {result.device} twice; add a distinctAttribute constraint")
        holding = Holding(whole=True, card_id=slot.card.id, place=slot.place)
        if claim.is_share(result) and not slot.place:
            holding = Holding(
                memory_bytes=result.consumed(MEMORY), compute_percent=result.consumed(COMPUTE)
            )
        grants[group, slot.position] = holding.as_grant(slot.device.id, group)
    if not (grants and claim.pod_uids):
        raise GpuyardError("it is not allocated to this driver, or not reserved for any pod")
    return [grants[key] for key in sorted(grants)]
