"""The agent: it answers the kubelet, and keeps the ledger, the plugins and the Node in step."""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import Api
from gpuyard.cluster import aliases, hami
from gpuyard.cluster.agent import bookings, kubelet, node_annotations, offers, slices
from gpuyard.cluster.agent.capacity import listed_resources
from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.claims import Claims
from gpuyard.cluster.agent.dra import Driver
from gpuyard.cluster.agent.events import Events
from gpuyard.cluster.agent.hardware import Hardware
from gpuyard.cluster.agent.history import HistoryWriter
from gpuyard.cluster.agent.kubelet import CDI_KIND, Assignment, Folders
from gpuyard.cluster.agent.labels import labels_of
from gpuyard.cluster.agent.memory_use import MemoryUse
from gpuyard.cluster.agent.plugin import Plugin
from gpuyard.cluster.agent.pods import Pods, Scene
from gpuyard.cluster.autoscaling import SCALE_DOWN_DISABLED
from gpuyard.cluster.config import Choosing, Config
from gpuyard.cluster.marks import AGENT_LABEL, Marker, Marks, Patch
from gpuyard.cluster.service import in_background, log
from gpuyard.ledger.entries import Entry
from gpuyard.model.errors import GpuyardError, quote
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.host import Host, Uses

# The kubelet can hear of a pod a moment before we do.
_GRANT_WAIT_SECONDS = 0.2
_MOST_REMEMBERED_NAMES = 1024
_REPEAT_PATCH_SECONDS = 5


class Agent:
    def __init__(
        self,
        api: Api,
        ctx: NodeContext,
        config: Config,
        node: str,
        folders: Folders,
        history: HistoryWriter | None = None,
    ) -> None:
        self._api, self._ctx, self._config, self._node, self._folders = (
            api,
            ctx,
            config,
            node,
            folders,
        )
        self.woken, self.history = threading.Event(), history
        self.events = Events(api, node, self.wake)
        self.pods = Pods(ctx, config, folders, self.events, self.wake)
        # By resource.
        self.plugins: dict[str, Plugin] = {}
        self.hardware = Hardware(ctx.settings, config)
        self._memory = MemoryUse(ctx)
        self._own_node: objects.Node | None = None
        self._claims = Claims(api, ctx, node, folders, self.pods)
        self.driver = None
        if config.mode == "dra":
            self.driver = Driver(self._claims, node, folders.kubelet_root, self.scene, self.wake)
        # The devices that the slices should have, and those that they have.
        self._for_slices: list[slices.Offer] = []
        self._in_slices: list[slices.Offer] | None = None
        self._slice_uids: list[str] = []
        self._on_node: Mapping[str, str] = {}
        self._entries: Sequence[Entry] = ()
        self._busy_cards: Collection[str] = ()
        self._texts: dict[str, str] = {}
        self._resources: dict[str, int] = {}
        self._marker: Marker | None = None
        self._patched: tuple[Patch | None, float] = None, 0
        self._full_cards = offers.FullCards(config)
        self._withdrawn: set[str] = set()
        self._issued: dict[frozenset[str], str] = {}
        self._own_ids: set[str] = set()
        # Resources that another plugin has, has been warned about, or has left at zero.
        self._contested: set[str] = set()
        self._warned: set[str] = set()
        self._dropped: set[str] = set()

    def wake(self) -> None:
        self.woken.set()

    def node_changed(self, node: objects.Node) -> None:
        before, self._own_node, self._on_node = self._own_node, node, node.metadata.annotations
        if not before or _marked(before) != _marked(node):
            self.wake()

    def prefer(
        self, resource: str, available: set[str], must_include: list[str], size: int
    ) -> list[str]:
        self._warn_of_foreign(resource, {*available, *must_include})
        if not (vendor := self._config.vendor_of.get(resource)):
            return list(dict.fromkeys([*must_include, *sorted(available)]))[:size]
        scene = self.scene()
        seconds = _GRANT_WAIT_SECONDS if self._config.mode == "shared" else 0
        return scene.cards.prefer(
            vendor,
            available,
            must_include,
            size,
            granted=self.pods.next_granted(scene, vendor, size, seconds),
            busy=self._busy_cards,
            choosing=self._choosing(vendor),
        )

    def _choosing(self, vendor: str) -> Choosing:
        """Return how to choose a vendor's devices.

        It is strict only for whole cards. With shares the extender is strict, and a refusal here
        would fail a placed pod.
        """
        choosing = self._config.choosing(vendor)
        return choosing if self._config.mode == "whole" else replace(choosing, strict=False)

    def allocate(self, resource: str, ids: list[str]) -> str:
        """Answer `Allocate` with a new CDI name. The call names no pod, so it decides nothing."""
        self._warn_of_foreign(resource, set(ids))
        vendor = self._config.vendor_of.get(resource)
        if vendor and (choosing := self._choosing(vendor)).strict:
            self.scene().cards.check_strict(vendor, ids, choosing)
        self._issued.pop(frozenset(ids), None)
        name = self._issued[frozenset(ids)] = f"{CDI_KIND}=g{os.urandom(8).hex()}"
        if len(self._issued) > _MOST_REMEMBERED_NAMES:
            del self._issued[next(iter(self._issued))]
        return name

    def pre_start(self, resource: str, ids: list[str]) -> None:
        wanted = resource, frozenset(ids)
        assigned = kubelet.assignments(self._folders)
        if assigned is None:
            assigned = self._assignments_by_api()
        for of_pod in bookings.by_pod(assigned, self._config).values():
            if starting := [each for each in of_pod if (each.resource, each.ids) == wanted]:
                if any(each.cdi_name for each in starting):
                    self.pods.prepare(self.scene(), starting, of_pod)
                return
        raise GpuyardError(f"the kubelet does not say which container has {', '.join(ids)}")

    def _assignments_by_api(self) -> list[Assignment]:
        """List the assignments that the pod-resources API shows.

        Pods whose init containers ask for devices are left out. The API names no init container,
        and ids alone would take one for the container after it.
        """
        uids = {
            pod.title: uid
            for uid, pod in self.pods.live().items()
            if "init"
            not in {
                role for _, c, role in pod.members() if any("/" in x for x in c.resources.limits)
            }
        }
        return [
            Assignment(uids[title], container, resource, ids, self._issued[ids])
            for title, container, resource, ids in kubelet.listed(self._folders)
            if title in uids and ids in self._issued
        ]

    def _warn_of_foreign(self, resource: str, ids: set[str]) -> bool:
        foreign = sorted(ids - self._own_ids)
        if foreign and resource not in self._warned:
            self._warned.add(resource)
            self.events.about_node(
                "DevicePluginConflict",
                f"the kubelet has ids for {resource} that are not gpuyard's, such as "
                f"{quote(foreign[0])}. Most likely another device plugin, the vendor's or HAMi's, "
                "has registered that name. Remove it from this node, and service resumes by "
                "itself.",
            )
        return bool(foreign)

    def check_kubelet(self) -> None:
        """Register again if the kubelet has dropped our ids, as when a second plugin leaves."""
        serving = [plugin for plugin in self.plugins.values() if plugin.lost_at is None]
        if not serving or (allocatable := kubelet.allocatable(self._folders)) is None:
            return
        for plugin in serving:
            resource, ids = plugin.resource, allocatable.get(plugin.resource, set())
            before = self._why_paused(plugin)
            if self._warn_of_foreign(resource, ids):
                self._contested.add(resource)
            elif ids:
                for each in (self._contested, self._warned, self._dropped):
                    each.discard(resource)
            else:
                expects_ids = any(is_healthy for _, is_healthy, _ in plugin.offers)
                if resource in self._contested or (expects_ids and resource in self._dropped):
                    log.warning("the kubelet has dropped our ids, so we register again")
                    plugin.register_again()
                self._contested.discard(resource)
                # Until it lists them again, the kubelet would fail any pod that it is sent.
                (self._dropped.add if expects_ids else self._dropped.discard)(resource)
            if before != self._why_paused(plugin):
                self.wake()

    def _why_paused(self, plugin: Plugin, *, is_stopping: bool = False) -> str:
        if is_stopping or plugin.lost_at is not None or not self.pods.has_listed:
            return "its agent is not serving the kubelet"
        if plugin.resource in self._contested:
            return f"another device plugin has registered {plugin.resource}"
        if plugin.resource in self._dropped:
            return f"its kubelet lists no {plugin.resource} yet"
        return f"it cannot prepare containers: {self.pods.fault}" if self.pods.fault else ""

    def cordoned_on_node(self) -> set[str]:
        return hami.cordoned_ids(self._on_node)

    def scene(self) -> Scene:
        inventory = hami.with_cordon(self.hardware.without_ended(), self._on_node)
        cards = Cards(inventory, self._config.split_count)
        return Scene(Host(inventory, self._config.sharing), cards, hami.addresses_of(self._on_node))

    def look(self) -> None:
        self.hardware.look()
        self.pods.check_shares(scene := self.scene(), self._entries)
        self._memory.renew_if_due(self._entries, scene.host.inventory)

    def reconcile(self) -> None:
        scene = self.scene()
        # The kubelet must have its ids even if the ledger cannot be read.
        try:
            if self._own_node:  # It says which card HAMi means.
                self.pods.reconcile(scene)
                self._claims.reconcile(scene)
            self._entries = self._ctx.ledger.read().bookings()
        finally:
            scene = self.scene()
            uses = observe(scene.host, self._entries).uses
            self._busy_cards = {key for key, use in scene.cards.uses(uses).items() if not use.idle}
            self._offer(scene, uses)
            self._describe(scene, uses)

    def _describe(self, scene: Scene, uses: Uses) -> None:
        """Work out what the Node is to say of its bookings."""
        host, entries, config = scene.host, self._entries, self._config
        holders = node_annotations.holders_text(host, entries, uses, self._memory.used_bytes)
        self._texts = {annotations.HOLDERS: holders}
        booked_cards = sum(host.weigh(entry.grants or ()) for entry in entries)
        most_cards = config.autoscaler.keep_above * len(host.inventory.devices)
        if config.mode == "shared" and round(booked_cards, 6) > most_cards:
            self._texts[SCALE_DOWN_DISABLED] = "true"
        booked_uids = {entry.id for entry in entries}
        self._resources = listed_resources(
            host.inventory, config, self.pods.live(), booked_uids, self._busy_cards
        )

    def _free_slots_of_full_cards(self, scene: Scene, uses: Uses) -> set[str]:
        live = self.pods.live()
        full = self._full_cards.lasting(scene.host, uses, self._entries, live)
        assigned = kubelet.assignments(self._folders) if full else None
        if self._config.mode != "shared" or assigned is None:
            return set()
        return offers.free_slots(
            scene, full, [x for x in assigned if x.pod_uid in live], self._config
        )

    def _offer(self, scene: Scene, uses: Uses) -> None:
        closed = {card.id for card in scene.host.inventory.devices if card.health == "unhealthy"}
        if self._config.mode != "shared":
            # With no extender, only this keeps pods from a card that local work has.
            local = [entry for entry in self._entries if not entry.holder.pods_folder]
            of_pods = {
                g.card_id for e in self._entries if e.holder.pods_folder for g in e.grants or ()
            }
            closed |= {grant.card_id for entry in local for grant in entry.grants or ()}
            closed |= set(self._busy_cards) - of_pods
            closed |= {slot.card.id for slot in scene.cards.host.slots if slot.card.partition_mode}
        if self.driver:
            # Pods of a device plugin may still run here, which the scheduler cannot see.
            held = (e.grants or () for e in self._entries if not e.holder.pods)
            self._for_slices = slices.devices_of(
                scene.host, closed | {g.card_id for x in held for g in x}
            )
            self.driver.report(scene)
            self.driver.keep_serving()
            return
        self._withdrawn = self._free_slots_of_full_cards(scene, uses)
        offered = offers.offers_of(scene, self._config, closed, self._withdrawn)
        self._own_ids.update(name for own in offered.values() for name, _, _ in own)
        for resource in self.plugins | offered:
            plugin = self.plugins.get(resource) or self._plugin_for(resource)
            plugin.offer(offered.get(resource, []))
            if resource not in self.plugins:
                self.plugins = {**self.plugins, resource: plugin}
                in_background(plugin.keep_registered)

    def _plugin_for(self, resource: str) -> Plugin:
        vendor = aliases.vendor_of(resource, self._config.rows)
        assert vendor
        name = vendor.name if resource == vendor.resources.count else resource.partition("/")[2]
        return Plugin(vendor, resource, f"{self._folders.plugin_folder}/gpuyard-{name}.sock", self)

    def publish(self, *, is_stopping: bool = False) -> None:
        inventory, node = self.hardware.inventory, self._own_node
        # Until the pods are known, the amounts could be less than they request.
        if not (node and self.pods.has_listed):
            return
        if not inventory.devices and annotations.DEVICES not in self._on_node:
            return
        paused = {
            plugin.vendor.name: reason
            for plugin in reversed(self.plugins.values())
            if (reason := self._why_paused(plugin, is_stopping=is_stopping))
        }
        namespace = self.history.namespace if self.history else ""
        devices = node_annotations.devices_text(inventory, self._config, paused, namespace)
        wanted = Marks(
            labels=labels_of(inventory, self._config.rows) | {AGENT_LABEL: self._config.mode},
            annotations=self._texts | {annotations.DEVICES: devices},
            resources=self._resources,
        )
        self._marker = self._marker or Marker(node)
        patch = self._marker.patch(node, wanted)
        patch.resources |= self._fewer_slots(node, paused)
        sent, sent_at = self._patched
        is_recent = time.monotonic() < sent_at + _REPEAT_PATCH_SECONDS
        if patch != sent or not (is_recent or patch.is_shown_by(node)):
            patch.send(self._api, self._node)
            self._patched = patch, time.monotonic()

    def _fewer_slots(self, node: objects.Node, paused: Collection[str]) -> dict[str, int | None]:
        """Return the counts that have fallen by withdrawn slots, before the kubelet reports them.

        Meanwhile a scheduler could send more pods than the kubelet has slots for.
        """
        counts: dict[str, int | None] = {}
        for resource, plugin in self.plugins.items() if self._withdrawn else ():
            count = sum(is_healthy for _, is_healthy, _ in plugin.offers)
            listed = objects.quantity(node.status.allocatable.get(resource, 0)) or 0
            if plugin.vendor.name not in paused and count < listed:
                counts[resource] = count
        return counts

    def unpublish(self) -> None:
        """Take all that was published off the cluster."""
        if node := self._own_node:
            (self._marker or Marker(node)).patch(node, Marks()).send(self._api, self._node)
            slices.publish(self._api, node, [])

    def publish_slices(self) -> None:
        """Publish the ResourceSlices. Only DRA mode has any, so that no card is offered twice."""
        if not self._own_node or (self.driver and self.driver.lost_at is not None):
            return
        devices = [] if self.pods.fault else self._for_slices
        if self._in_slices != devices:
            self._in_slices, self._slice_uids = devices, []
            try:
                self._slice_uids = slices.publish(self._api, self._own_node, devices)
            except GpuyardError:
                self._in_slices = None
                raise

    def slices_seen(self, is_missing: Callable[[str], bool]) -> None:
        """Have the slices published again if any is gone. A kubelet deletes them when it starts."""
        if any(map(is_missing, self._slice_uids)):
            self._in_slices = None
            self.wake()


def _marked(node: objects.Node) -> tuple[object, ...]:
    return node.metadata.annotations, node.metadata.labels, node.status.allocatable
