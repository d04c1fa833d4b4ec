"""The node's pods: booking each, preparing its containers, and letting it go."""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.backends.kubernetes.annotations import GRANT, grants_of
from gpuyard.backends.kubernetes.pooling import as_used, pool_of
from gpuyard.clients.kube.objects import Pod
from gpuyard.cluster import hami
from gpuyard.cluster.agent import bookings, kubelet, specs
from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.events import Events
from gpuyard.cluster.agent.kubelet import Assignment, Folders
from gpuyard.cluster.agent.usage import UsageReports
from gpuyard.cluster.config import Config
from gpuyard.ledger.entries import Entry
from gpuyard.ledger.liveness import pod_is_gone
from gpuyard.model.errors import CannotStart, GpuyardError, InvalidField, StateError
from gpuyard.node import partitions, shares, strays
from gpuyard.node.context import NodeContext
from gpuyard.node.overuse import OveruseCheck
from gpuyard.node.owners import is_in_cgroups
from gpuyard.placement.host import Host, Uses
from gpuyard.system.sysfs import list_names, read_text

_NOT_BOOKED, _OVER, _BYPASSED = "GpuNotGranted", "GpuShareExceeded", "GpuPluginBypassed"
_OUTSIDE = "GpuOutsideGrant"
# The kubelet gives PreStartContainer 30 s.
_POD_WAIT_SECONDS, _CLAIM_WAIT_SECONDS = 10, 2
# A kubelet can fail for ever to remove a pod's folder.
_ORPHAN_SECONDS = 60


class Scene(Struct, frozen=True):
    """One look at the hardware, as the ledger and as the kubelet see it."""

    host: Host
    cards: Cards
    amd_addresses: Mapping[str, str] = {}


class Pods:
    def __init__(
        self,
        ctx: NodeContext,
        config: Config,
        folders: Folders,
        events: Events,
        wake: Callable[[], None],
    ) -> None:
        self._ctx, self._config, self._folders, self._events = ctx, config, folders, events
        self._wake = wake
        self._arrived = threading.Condition()
        # By the kubelet's UID, in the order of arrival.
        self._pods: dict[str, Pod] = {}
        self.has_listed = False
        self.booking = threading.RLock()
        self.usage = UsageReports(ctx, events)
        self._overuse_checks: dict[str, OveruseCheck] = {}
        # By entry id, the devices on which the latest look found it without a grant.
        self._was_astray: dict[str, set[str]] = {}
        # A pod that is gone keeps its booking until its containers are.
        self._gone_at: dict[str, float] = {}
        # What keeps any container from being prepared here, and until when that is believed.
        self._fault = "", 0.0

    @property
    def has_leavers(self) -> bool:
        return bool(self._gone_at)

    @property
    def fault(self) -> str:
        cause, until = self._fault
        return cause if time.monotonic() < until else ""

    def changed(self, pod: Pod) -> None:
        with self._arrived:
            old, self._pods[pod.local_uid] = self._pods.get(pod.local_uid), pod
            self._arrived.notify_all()
        if not old or old.status != pod.status:
            self._wake()

    def gone(self, pod: Pod) -> None:
        with self._arrived:
            self._pods.pop(pod.local_uid, None)
            if pod.has_ended:  # Its containers are known to be gone.
                self._gone_at[pod.local_uid] = -math.inf
        self._wake()

    def listed(self, uids: set[str]) -> None:
        with self._arrived:
            self._pods = {key: pod for key, pod in self._pods.items() if pod.metadata.uid in uids}
            self.has_listed = True
        self._wake()

    def live(self) -> dict[str, Pod]:
        with self._arrived:
            return {uid: pod for uid, pod in self._pods.items() if not pod.has_ended}

    def among(self, uids: Collection[str]) -> list[Pod]:
        """Return this node's live pods with these UIDs.

        It waits briefly, since the kubelet may know of one a moment before us.
        """
        with self._arrived:
            self._arrived.wait_for(
                lambda: not uids or self._pods.keys() & uids, _CLAIM_WAIT_SECONDS
            )
            return [pod for uid, pod in self.live().items() if uid in uids]

    def next_granted(self, scene: Scene, vendor: str, size: int, wait_seconds: float) -> list[str]:
        """Guess the cards of the container that the kubelet is admitting."""
        resource = self._config.rows[vendor].resources.count
        assigned = kubelet.assignments(self._folders) or ()
        done = {(each.pod_uid, each.container) for each in assigned if each.resource == resource}

        def guess() -> list[str]:
            for uid, pod in self.live().items():
                with suppress(InvalidField):
                    grants = (pod.status.phase != "Running" and grants_of(pod)) or ()
                    for _, container, _ in pod.members() if grants else ():
                        own = [g.card_id for g in grants if g.container == container.name]
                        own = [
                            x
                            for x in own
                            if (s := scene.cards.host.by_id.get(x)) and s.card.vendor == vendor
                        ]
                        if len(own) == size and (uid, container.name) not in done:
                            return own
            return []

        with self._arrived:
            return self._arrived.wait_for(guess, wait_seconds)

    def prepare(
        self, scene: Scene, starting: Sequence[Assignment], of_pod: Sequence[Assignment]
    ) -> None:
        """Book a pod, and write the specs of its starting containers.

        An init container and the one that reuses its ids cannot be told apart, so both are
        prepared.
        """
        uid = starting[0].pod_uid
        has_specs = all(os.path.exists(specs.path_of(self._folders, each)) for each in starting)
        if uid not in self._pods and has_specs and uid in self._ctx.ledger.read().entries:
            return  # A restart while the API server is away.
        with self._arrived:
            pod = self._arrived.wait_for(lambda: self._pods.get(uid), _POD_WAIT_SECONDS)
        if pod is None:
            raise GpuyardError(f"the API server has not shown the pod with UID {uid}")
        with self.booking, self.reporting(pod):
            entry = self._release_ended().get(uid) or self._book(scene, pod, of_pod)
            self._write(scene, entry, pod, starting)
        self._wake()

    def _write(self, scene: Scene, entry: Entry, pod: Pod, assigned: Sequence[Assignment]) -> None:
        for each in (each for each in assigned if each.cdi_name):
            with self.preparing():
                entry, inventory = partitions.provide(self._ctx, entry, scene.host.inventory)
                used = as_used(entry.grants or (), pool_of(pod.metadata.annotations))
                specs.write(
                    self._ctx,
                    self._folders,
                    inventory,
                    replace(entry, grants=tuple(used)),
                    each,
                    pod.container(each.container),
                    pod,
                )

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Pause the node after a failure that the next pod would meet too, such as a full disk."""
        try:
            yield
        except (CannotStart, StateError, OSError) as error:
            cause = (
                error.cause
                if isinstance(error, GpuyardError)
                else f"{error.filename}: {error.strerror}"
            )
            self._fault = cause, time.monotonic() + self._config.recovery_seconds
            raise GpuyardError(cause) from None
        self._fault = "", 0

    def sweep(self) -> None:
        entries = self._ctx.ledger.read().entries
        self.usage.track(entries.values())
        self.usage.close_all_but(entries)
        specs.sweep(self._folders, entries)
        shares.sweep(self._ctx)
        partitions.sweep(self._ctx)

    @contextmanager
    def reporting(self, pod: Pod) -> Iterator[None]:
        try:
            yield
        except GpuyardError as error:
            # One without a grant waits for an idle card.
            is_kept = pod.status.phase == "Running" or GRANT not in pod.metadata.annotations
            seconds = math.inf if is_kept else self._config.evict_after_seconds
            self._events.trouble(pod, _NOT_BOOKED, error.cause, seconds)
            raise
        self._events.clear(pod.local_uid, _NOT_BOOKED)

    def _book(self, scene: Scene, pod: Pod, assigned: Sequence[Assignment]) -> Entry:
        host, granted, by_hami = scene.host, grants_of(pod), hami.placed_on(pod)
        is_ours = any(each.cdi_name for each in assigned)

        def plan(uses: Uses) -> bookings.Plan:
            if granted:
                return bookings.as_granted(host, uses, pod, granted)
            placed = hami.grants_for(by_hami, host.inventory, scene.amd_addresses)
            if placed and is_ours:  # HAMi chose, and we are the first to start it.
                return bookings.as_granted(host, uses, pod, placed)
            if is_ours:
                return bookings.as_whole_cards(host, uses, scene.cards, pod, assigned, self._config)
            running = placed or bookings.cards_in_use(scene.cards, pod, assigned)
            return bookings.as_running(host, pod, running)

        return bookings.book(
            self._ctx,
            host,
            pod.local_uid,
            pod.metadata,
            pod,
            bookings.holder(self._folders),
            bookings.priority_of(pod),
            plan,
        )

    def _release_ended(self) -> dict[str, Entry]:
        """Release the pods that have ended, and return those that stay booked."""
        booked = {e.id: e for e in self._ctx.ledger.read().bookings() if e.pod_uids == (e.id,)}
        self.usage.track(booked.values())
        for uid, entry in list(booked.items()):
            pod = self._pods.get(uid)
            if pod.has_ended if pod else self.has_listed and self._has_left(entry):
                self._ctx.ledger.release(uid)
                del booked[uid]
        with self._arrived:
            self._gone_at = {uid: at for uid, at in self._gone_at.items() if uid in booked}
        return booked

    def _has_left(self, entry: Entry) -> bool:
        gone_seconds = time.monotonic() - self._gone_at.setdefault(entry.id, time.monotonic())
        if gone_seconds == math.inf or pod_is_gone(entry):
            return True
        cgroups = (read_text(f"/proc/{pid}/cgroup") or "" for pid in list_names("/proc"))
        return gone_seconds > _ORPHAN_SECONDS and not any(is_in_cgroups(entry, x) for x in cgroups)

    def reconcile(self, scene: Scene) -> None:
        """Bring the ledger in line with the pods.

        A grant is booked as soon as it is seen, so that no local job takes it during a pull.
        """
        with self.booking:
            booked, live = self._release_ended(), self.live()
            assigned = bookings.by_pod(kubelet.assignments(self._folders) or (), self._config)
            vendors = {card.vendor for card in scene.host.inventory.devices}
            for uid, pod in live.items() if vendors else ():
                own = assigned.get(uid, [])
                if (uid not in booked or uid in self._events) and (
                    own or not pod.spec.resource_claims
                ):
                    with suppress(GpuyardError), self.reporting(pod):
                        if self._is_bookable(scene, pod, own):
                            booked[uid] = self._book(scene, pod, own)
                            self._write(scene, booked[uid], pod, own if uid in self._events else ())
                self._check_plugin(pod, own)
            self.sweep()
        with self._arrived:
            pods = dict(self._pods)
        if self.has_listed:
            self.usage.report(pods)

    def _is_bookable(self, scene: Scene, pod: Pod, assigned: Sequence[Assignment]) -> bool:
        if pod.metadata.deletion_timestamp and not assigned:
            return False
        if grants_of(pod):
            return True
        if any(each.cdi_name for each in assigned):
            # Until its first container starts, the kubelet may still be admitting the others.
            return pod.local_uid in self._events or pod.status.phase == "Running"
        placed = hami.grants_for(hami.placed_on(pod), scene.host.inventory, scene.amd_addresses)
        return bool(assigned and (placed or bookings.cards_in_use(scene.cards, pod, assigned)))

    def _check_plugin(self, pod: Pod, assigned: Sequence[Assignment]) -> None:
        with suppress(InvalidField):
            if not all(each.cdi_name for each in assigned) and grants_of(pod):
                message = "another device plugin answered for it, so its grant does not hold"
                self._events.trouble(pod, _BYPASSED, message, 0)

    def check_shares(self, scene: Scene, entries: Sequence[Entry]) -> None:
        """Check each pod's use against the driver's figures, as a keeper does for a local job."""
        terms, live = self._ctx.settings.share_terms(), self.live()
        # A pod is booked before its image is pulled, which is no part of its mean.
        self.usage.sample(
            scene.host.inventory,
            {uid for uid, pod in live.items() if pod.status.phase == "Running"},
        )
        self._overuse_checks = {
            e.id: self._overuse_checks[e.id] for e in entries if e.id in self._overuse_checks
        }
        self._was_astray = {k: v for k, v in self._was_astray.items() if k in self._overuse_checks}
        for entry in () if self._ctx.settings.simulate else entries:
            if not (pod := next(filter(None, map(live.get, entry.pod_uids)), None)):
                continue
            overuse_check = self._overuse_checks.setdefault(
                entry.id, OveruseCheck(self._ctx, entry, terms)
            )
            overuse_check.check(entry, scene.host.inventory)
            if overuse_check.complaint:
                seconds = 0 if overuse_check.must_stop else math.inf
                self._events.trouble(pod, _OVER, overuse_check.complaint, seconds)
            else:
                self._events.clear(pod.local_uid, _OVER)
            self._check_strays(scene, pod, entry, entries)

    def _check_strays(self, scene: Scene, pod: Pod, entry: Entry, entries: Sequence[Entry]) -> None:
        """Evict a privileged pod that two looks in a row find on a device that another holds.

        A free device is not booked to it, since only the scheduler grants. It counts as in use.
        """
        inventory = scene.host.inventory
        astray = strays.stray_bytes(entry, entries, inventory)
        for device_id in self._was_astray.pop(entry.id, set()).intersection(astray):
            holders = [e for e in entries if any(g.device_id == device_id for g in e.grants or ())]
            if holders:
                facts = strays.describe(entry, inventory, device_id, astray[device_id])
                self._events.clear(pod.local_uid, _OVER)
                self._events.trouble(pod, _OUTSIDE, f"{facts}, and another workload holds it", 0)
        if astray:
            self._was_astray[entry.id] = set(astray)
