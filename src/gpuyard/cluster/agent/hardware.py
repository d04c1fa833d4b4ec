"""The node's cards over time. One that fails or vanishes stays listed, with its reason."""

import threading
import time

from msgspec.structs import replace

from gpuyard.cluster.config import Config
from gpuyard.cluster.service import log
from gpuyard.hardware.detection import read_host
from gpuyard.inputs.settings import Settings
from gpuyard.ledger.cordons import Cordons
from gpuyard.ledger.folder import StateFolder
from gpuyard.ledger.partition_records import PartitionRecords
from gpuyard.model.devices import Device, Inventory, Reading
from gpuyard.model.errors import GpuyardError
from gpuyard.system import procfs

# Links are slow to read. They come up late after a boot, and seldom change after that.
_MOST_LINKS_SECONDS = 600


class Hardware:
    def __init__(self, settings: Settings, config: Config) -> None:
        self._settings, self._config = settings, config
        self._marks, self._cordons = PartitionRecords(settings), Cordons(StateFolder(settings))
        # As it is offered, and as the drivers have it.
        self.inventory = self.found = Inventory(simulated=bool(settings.simulate))
        self._began_at = self._links_due_at = time.monotonic()
        # By card id: its latest real Xid, and until when that keeps it out of service.
        self._xids: dict[str, tuple[int, float]] = {}
        self._listener: tuple[threading.Thread, threading.Event] | None = None
        self._problems: set[str] = set()
        # A library that no longer matches its driver cannot be unloaded, so only a restart helps.
        self.mismatched_at: float | None = None

    def look(self) -> Inventory:
        before, now = self.found, time.monotonic()
        try:
            links = now >= self._links_due_at
            found = self._marks.shown_on(
                lambda: read_host(self._settings, links=links, slow_readings=False)
            )
            reasons = {each.vendor: each.reason for each in found.vendors if each.state != "found"}
            problems = {f"{v.vendor}: {v.reason}" for v in found.vendors if v.state == "broken"}
        except GpuyardError as error:
            found, problems = replace(before, devices=()), {error.cause}
            reasons = {card.vendor: error.cause for card in before.devices}
        excluded = self._config.exclude_devices
        cards = [c for c in found.devices if not {c.id, str(c.index)}.intersection(excluded)]
        cards = [self._with_xid(card) for card in _with_missing(cards, before, reasons)]
        topology = found.topology
        if now >= self._links_due_at:
            self._links_due_at = now + min(now - self._began_at, _MOST_LINKS_SECONDS)
        elif not found.simulated:
            topology = before.topology
        if [(c.id, c.health) for c in cards] != [(c.id, c.health) for c in before.devices]:
            self._links_due_at = now
        self.found = replace(found, devices=tuple(cards), topology=topology)
        self.inventory = self._cordons.shown_on(self.found)
        cards = list(self.inventory.devices)
        self._tell(
            problems | {f"{c.id}: {c.health_reason}" for c in cards if c.health == "unhealthy"}
        )
        is_mismatched = any("version mismatch" in each for each in problems)
        self.mismatched_at = (self.mismatched_at or now) if is_mismatched else None
        self._keep_listening()
        return self.inventory

    def without_ended(self) -> Inventory:
        """Return the latest inventory, less the processes that have ended since it was read."""

        def now(device: Device) -> Device:
            reading, root = device.reading, (self._settings.sysroot or "").rstrip("/")
            listed = reading.processes or ()
            ended = [each for each in listed if each.name and not procfs.stat(each.pid, root)]
            if ended:
                used_bytes = (reading.memory_used_bytes or 0) - sum(
                    x.memory_bytes or 0 for x in ended
                )
                left = tuple(each for each in listed if each not in ended)
                reading = replace(reading, processes=left, memory_used_bytes=max(used_bytes, 0))
            return replace(device, reading=reading, partitions=tuple(map(now, device.partitions)))

        found = self.inventory
        return found if found.simulated else replace(found, devices=tuple(map(now, found.devices)))

    def _tell(self, problems: set[str]) -> None:
        for problem in sorted(problems - self._problems):
            log.warning("%s", problem)
        for problem in sorted(self._problems - problems):
            log.info("no longer so: %s", problem)
        self._problems = problems

    def _with_xid(self, card: Device) -> Device:
        if card.id not in self._xids:
            return card
        xid, until = self._xids[card.id]
        if card.health == "unhealthy":
            self._note_xid(card.id, xid)
            return card
        if time.monotonic() < until:
            return replace(card, health="unhealthy", health_reason=f"Xid {xid}")
        del self._xids[card.id]
        return card

    def _note_xid(self, card_id: str, xid: int) -> None:
        self._xids[card_id] = xid, time.monotonic() + self._config.recovery_seconds

    def _keep_listening(self) -> None:
        """Listen for Xids, but not while a card awaits repair: an open NVML prevents a reset."""
        cards = [card for card in self.found.devices if card.vendor == "nvidia"]
        is_due = (
            cards
            and not self.inventory.simulated
            and all(
                card.health != "unhealthy" or card.health_reason.startswith("Xid ")
                for card in cards
            )
        )
        if self._listener and not is_due:
            self._listener[1].set()
        if is_due and not (self._listener and self._listener[0].is_alive()):
            from gpuyard.hardware.nvidia import xids

            stop = threading.Event()
            thread = threading.Thread(target=xids.listen, args=(self._note_xid, stop), daemon=True)
            thread.start()
            self._listener = thread, stop


def _with_missing(cards: list[Device], before: Inventory, reasons: dict[str, str]) -> list[Device]:
    """Add the cards that have vanished, as unhealthy.

    One that no longer answers has no id, so it is known by its index.
    """
    ids, known = {card.id for card in cards}, {card.id for card in before.devices}
    newcomers = {(card.vendor, card.index): card for card in cards if card.id not in known}
    for old in (card for card in before.devices if card.id not in ids):
        reason = reasons.get(old.vendor) or "its driver no longer lists it"
        if new := newcomers.get((old.vendor, old.index)):
            if new.health != "unhealthy":
                continue
            cards, reason = [card for card in cards if card is not new], new.health_reason
        cards = [*cards, replace(old, health="unhealthy", health_reason=reason, reading=Reading())]
    return sorted(cards, key=lambda card: (card.vendor != "nvidia", card.vendor, card.index))
