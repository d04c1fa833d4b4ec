"""The agent: it answers the kubelet, and keeps the ledger, the plugins and the Node in step."""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.backends.kubernetes import annotations
from gpuyard.clients.kube import objects
from gpuyard.clients.kube.api import MERGE_PATCH, Api
from gpuyard.cluster import hami
from gpuyard.cluster.agent import bookings, kubelet, node_annotations, slices
from gpuyard.cluster.agent.cards import Cards
from gpuyard.cluster.agent.claims import Claims
from gpuyard.cluster.agent.dra import Driver
from gpuyard.cluster.agent.events import Events
from gpuyard.cluster.agent.hardware import Hardware
from gpuyard.cluster.agent.kubelet import CDI_KIND, Assignment, Folders
from gpuyard.cluster.agent.plugin import Plugin
from gpuyard.cluster.agent.pods import Pods, Scene
from gpuyard.cluster.config import Choosing, Config
from gpuyard.cluster.service import in_background, log
from gpuyard.ledger.entries import Entry
from gpuyard.model.errors import GpuyardError, quote
from gpuyard.node.context import NodeContext
from gpuyard.node.usage import observe
from gpuyard.placement.host import Host

# The kubelet can hear of a pod a moment before we do.
_GRANT_WAIT_SECONDS = 0.2
_MOST_REMEMBERED_NAMES = 1024
_REPEAT_PATCH_SECONDS = 5


class Agent:
    def __init__(
        self, api: Api, ctx: NodeContext, config: Config, node: str, folders: Folders
    ) -> None:
        self._api, self._ctx, self._config, self._node, self._folders = (
            api,
            ctx,
            config,
            node,
            folders,
        )
        self.woken = threading.Event()
        self.events = Events(api, node, self.wake)
        self.pods = Pods(ctx, config, folders, self.events, self.wake)
        self.plugins: dict[str, Plugin] = {}
        self.hardware = Hardware(ctx.settings, config)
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
        self._patched: tuple[dict[str, str], float] = {}, 0
        self._issued: dict[frozenset[str], str] = {}
        self._own_ids: set[str] = set()
        # Vendors whose resource another plugin has, has been warned about, or has left at zero.
        self._contested: set[str] = set()
        self._warned: set[str] = set()
        self._dropped: set[str] = set()

    def wake(self) -> None:
        self.woken.set()

    def node_changed(self, node: objects.Node) -> None:
        before, self._on_node = self._on_node, node.metadata.annotations
        is_first, self._own_node = self._own_node is None, node
        if is_first or before != self._on_node:
            self.wake()

    def prefer(
        self, vendor: str, available: set[str], must_include: list[str], size: int
    ) -> list[str]:
        scene = self.scene()
        self._warn_of_foreign(vendor, {*available, *must_include})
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

    def allocate(self, vendor: str, ids: list[str]) -> str:
        """Answer `Allocate` with a new CDI name. The call names no pod, so it decides nothing."""
        self._warn_of_foreign(vendor, set(ids))
        if (choosing := self._choosing(vendor)).strict:
            self.scene().cards.check_strict(vendor, ids, choosing)
        self._issued.pop(frozenset(ids), None)
        name = self._issued[frozenset(ids)] = f"{CDI_KIND}=g{os.urandom(8).hex()}"
        if len(self._issued) > _MOST_REMEMBERED_NAMES:
            del self._issued[next(iter(self._issued))]
        return name

    def pre_start(self, vendor: str, ids: list[str]) -> None:
        wanted = self._config.rows[vendor].resources.count, frozenset(ids)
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

    def _warn_of_foreign(self, vendor: str, ids: set[str]) -> bool:
        foreign = sorted(ids - self._own_ids)
        if foreign and vendor not in self._warned:
            self._warned.add(vendor)
            self.events.about_node(
                "DevicePluginConflict",
                f"the kubelet has ids for {self._config.rows[vendor].resources.count} that are not "
                f"gpuyard's, such as {quote(foreign[0])}. Most likely another device plugin, the "
                "vendor's or HAMi's, has registered that name. Remove it from this node, and "
                "service resumes by itself.",
            )
        return bool(foreign)

    def check_kubelet(self) -> None:
        """Register again if the kubelet has dropped our ids, as when a second plugin leaves."""
        serving = [plugin for plugin in self.plugins.values() if plugin.lost_at is None]
        if not serving or (allocatable := kubelet.allocatable(self._folders)) is None:
            return
        for plugin in serving:
            vendor, ids = plugin.vendor.name, allocatable.get(plugin.vendor.resources.count, set())
            before = self._why_paused(plugin)
            if self._warn_of_foreign(vendor, ids):
                self._contested.add(vendor)
            elif ids:
                for each in (self._contested, self._warned, self._dropped):
                    each.discard(vendor)
            else:
                expects_ids = any(is_healthy for _, is_healthy, _ in plugin.offers)
                if vendor in self._contested or (expects_ids and vendor in self._dropped):
                    log.warning("the kubelet has dropped our ids, so we register again")
                    plugin.register_again()
                self._contested.discard(vendor)
                # Until it lists them again, the kubelet would fail any pod that it is sent.
                (self._dropped.add if expects_ids else self._dropped.discard)(vendor)
            if before != self._why_paused(plugin):
                self.wake()

    def _why_paused(self, plugin: Plugin, *, is_stopping: bool = False) -> str:
        resource = plugin.vendor.resources.count
        if is_stopping or plugin.lost_at is not None or not self.pods.has_listed:
            return "its agent is not serving the kubelet"
        if plugin.vendor.name in self._contested:
            return f"another device plugin has registered {resource}"
        if plugin.vendor.name in self._dropped:
            return f"its kubelet lists no {resource} yet"
        return f"it cannot prepare containers: {self.pods.fault}" if self.pods.fault else ""

    def cordoned_on_node(self) -> set[str]:
        return hami.cordoned_ids(self._on_node)

    def scene(self) -> Scene:
        inventory = hami.with_cordon(self.hardware.without_ended(), self._on_node)
        cards = Cards(inventory, self._config.split_count)
        return Scene(Host(inventory, self._config.sharing), cards, hami.addresses_of(self._on_node))

    def look(self) -> None:
        self.hardware.look()
        self.pods.check_shares(self.scene(), self._entries)

    def reconcile(self) -> None:
        scene = self.scene()
        self._own_ids.update(scene.cards.by_slot_id)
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
            self._offer(scene)
            self._texts[annotations.HOLDERS] = node_annotations.holders_text(
                scene.host, self._entries, uses
            )

    def _offer(self, scene: Scene) -> None:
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
        for name in dict.fromkeys(card.vendor for card in scene.cards.by_slot_id.values()):
            plugin = self.plugins.get(name) or Plugin(
                self._config.rows[name], self._folders.plugin_folder, self
            )
            plugin.offer(
                [
                    (slot_id, card.id not in closed, card.numa_node)
                    for slot_id, card in scene.cards.by_slot_id.items()
                    if card.vendor == name
                ]
            )
            if name not in self.plugins:
                self.plugins = {**self.plugins, name: plugin}
                in_background(plugin.keep_registered)

    def publish(self, *, is_stopping: bool = False) -> None:
        paused = {
            name: reason
            for name, plugin in self.plugins.items()
            if (reason := self._why_paused(plugin, is_stopping=is_stopping))
        }
        inventory = self.hardware.inventory
        texts = self._texts | {
            annotations.DEVICES: node_annotations.devices_text(inventory, self._config, paused)
        }
        if not inventory.devices and annotations.DEVICES not in self._on_node:
            return
        is_shown = texts.items() <= self._on_node.items()
        sent, sent_at = self._patched
        if texts != sent or not (is_shown or time.monotonic() < sent_at + _REPEAT_PATCH_SECONDS):
            # Through the status, since the right to patch a node would cover its taints too.
            path = f"/api/v1/nodes/{objects.segment(self._node)}/status"
            self._api.call(
                "PATCH", path, {"metadata": {"annotations": texts}}, content_type=MERGE_PATCH
            )
            self._patched = texts, time.monotonic()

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
